/*
 * Carries out posted work. Work that cannot be done yet, because a NIC is cut or no receive is posted, stays in the
 * queue. Its keys are checked at each attempt, so a write that waited for a mend lands late unless its key has gone.
 */
#include "fake_efa.h"

#include <signal.h>
#include <sys/uio.h>
#include <time.h>

enum { RETRY_INTERVAL_US = 500, RNR_TIMEOUT_MS = 1 };

/* This process's work on all NICs, oldest first. */
static struct work *queue, **queue_end = &queue;

double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static uint32_t length_of(const struct work *work) {
    uint32_t length = 0;
    for (size_t i = 0; i < work->buffer_count; i++)
        length += work->buffers[i].length;
    return length;
}

/* What the initiator's NIC checks before anything leaves it. */
static enum status check_at_initiator(const struct work *work) {
    uint32_t pd = work->qp->shared->pd;
    uint32_t access = work->opcode == IBV_WC_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0;
    for (size_t i = 0; i < work->buffer_count && !work->is_inline; i++) {
        const struct ibv_sge *buffer = &work->buffers[i];
        if (!is_registered(buffer->lkey, pd, buffer->addr, buffer->length, access))
            return BAD_LOCAL_KEY;
    }
    if (length_of(work) > (work->opcode == IBV_WC_SEND ? MTU : RDMA_SIZE_MAX))
        return BAD_LENGTH;
    return tables->pds[pd].address_handles[work->remote_nic] ? SUCCESS : BAD_ADDRESS_HANDLE;
}

static enum status check_links(const struct work *work) {
    if (!links[work->qp->nic]->cut && !links[work->remote_nic]->cut)
        return SUCCESS;
    return now_ms() - work->posted_ms > settings.give_up_ms ? UNRESPONSIVE_REMOTE : NOT_YET;
}

static bool knows_initiator(const struct shared_qp *target, const struct work *work) {
    return tables->pds[target->pd].address_handles[work->qp->nic] > 0;
}

static bool consumes_receive(const struct shared_qp *target, const struct work *work) {
    return work->opcode == IBV_WC_SEND || (work->has_immediate && !target->takes_unsolicited_writes);
}

static enum status check_at_target(const struct shared_qp *target, const struct work *work) {
    if (!target->owner || target->qkey != work->remote_qkey)
        return BAD_REMOTE_QP;
    if (work->opcode != IBV_WC_SEND) {
        uint32_t access = work->opcode == IBV_WC_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
        if (!knows_initiator(target, work))
            return UNKNOWN_PEER;
        if (!is_registered(work->remote_key, target->pd, work->remote_address, length_of(work), access))
            return BAD_REMOTE_ADDRESS;
    }
    if (!consumes_receive(target, work) || target->head != target->tail)
        return SUCCESS;
    if (kill(target->owner, 0))
        return BAD_REMOTE_QP;
    bool retries = work->qp->shared->rnr_retry == RNR_RETRY_FOREVER || now_ms() - work->posted_ms < RNR_TIMEOUT_MS;
    return retries ? NOT_YET : RECEIVER_NOT_READY;
}

static enum status check_receive(const struct shared_qp *target, const struct ibv_sge *buffer, uint32_t length) {
    if (length > buffer->length)
        return BAD_LENGTH;
    bool registered = is_registered(buffer->lkey, target->pd, buffer->addr, length, IBV_ACCESS_LOCAL_WRITE);
    return registered ? SUCCESS : BAD_LOCAL_KEY;
}

static enum status copy(const struct work *work, pid_t target, uint64_t address) {
    struct iovec local[SEND_SGES_MAX];
    for (size_t i = 0; i < work->buffer_count; i++)
        local[i] = (struct iovec){(void *)work->buffers[i].addr, work->buffers[i].length};
    struct iovec remote = {(void *)address, length_of(work)};
    bool reads = work->opcode == IBV_WC_RDMA_READ;
    errno = 0;
    ssize_t copied = (reads ? process_vm_readv : process_vm_writev)(target, local, work->buffer_count, &remote, 1, 0);
    if (copied == (ssize_t)remote.iov_len) {
        links[reads ? (int)work->remote_nic : work->qp->nic]->bytes_sent += copied;
        return SUCCESS;
    }
    if (errno == ESRCH)
        return BAD_REMOTE_QP;
    fprintf(stderr, "fake-efa: opcode %d touches registered memory that is unmapped\n", work->opcode);
    return BAD_REMOTE_ADDRESS;
}

/* Moves the bytes, and gives the target its completion if it is due one. */
static enum status deliver(struct shared_qp *target, const struct work *work) {
    bool sends = work->opcode == IBV_WC_SEND;
    bool consumes = consumes_receive(target, work);
    const struct receive *receive = &target->receives[target->head % RECEIVE_QUEUE_MAX];
    enum status received = sends ? check_receive(target, &receive->buffer, length_of(work)) : SUCCESS;
    if (received == SUCCESS) {
        enum status copied = copy(work, target->owner, sends ? receive->buffer.addr : work->remote_address);
        if (copied != SUCCESS)
            return copied;
    }
    struct completion completion = {
        .id = consumes ? receive->id : 0,
        .length = length_of(work),
        .immediate = work->immediate,
        .flags = work->has_immediate ? IBV_WC_WITH_IMM : 0,
        .qp = work->remote_qp,
        .source_qp = work->qp->verbs.qp_base.qp_num,
        .address_handle = knows_initiator(target, work) ? work->qp->nic : NO_ADDRESS_HANDLE,
        .opcode = sends ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
        .status = received,
        .source_nic = work->qp->nic,
        .unsolicited = !consumes,
    };
    target->head += consumes;
    if (sends || work->has_immediate)
        push_completion(target->receive_cq, completion);
    return received == SUCCESS ? SUCCESS : BAD_REMOTE_LENGTH;
}

static enum status attempt(const struct work *work) {
    struct shared_qp *target = &tables->qps[work->remote_nic][work->remote_qp % QPS_MAX];
    enum status status = check_at_initiator(work);
    if (status == SUCCESS)
        status = check_links(work);
    if (status == SUCCESS)
        status = check_at_target(target, work);
    return status == SUCCESS ? deliver(target, work) : status;
}

static void complete(const struct work *work, enum status status) {
    struct completion completion = {
        .id = work->id,
        .length = length_of(work),
        .qp = work->qp->verbs.qp_base.qp_num,
        .opcode = work->opcode,
        .status = status,
    };
    if (status != SUCCESS && settings.log)
        fprintf(stderr, "fake-efa[%d]: opcode %d of %u B, from NIC %d QP %d to NIC %u QP %u: status %d\n", getpid(),
                work->opcode, completion.length, work->qp->nic, completion.qp, work->remote_nic, work->remote_qp,
                status);
    push_completion(work->qp->shared->send_cq, completion);
}

static void remove_from_queue(struct work **place) {
    struct work *work = *place;
    *place = work->next;
    if (!work->next)
        queue_end = place;
    free(work);
}

static void carry_out_work(void) {
    for (struct work **place = &queue; *place;) {
        enum status status = settings.reorder && random() % 2 ? NOT_YET : attempt(*place);
        if (status == NOT_YET) {
            place = &(*place)->next;
        } else {
            complete(*place, status);
            remove_from_queue(place);
        }
    }
}

void submit_work(struct work *first, struct work *last) {
    *queue_end = first;
    queue_end = &last->next;
    carry_out_work();
}

void discard_work(const struct queue_pair *qp) {
    for (struct work **place = &queue; *place;) {
        if ((*place)->qp == qp)
            remove_from_queue(place);
        else
            place = &(*place)->next;
    }
}

void retry_waiting_work(void) {
    if (!__atomic_load_n(&queue, __ATOMIC_RELAXED))
        return;
    lock_tables();
    carry_out_work();
    unlock_tables();
}

/* A NIC goes on whether or not the program calls it. */
static void *retry_forever(UNUSED void *argument) {
    for (;;) {
        retry_waiting_work();
        usleep(RETRY_INTERVAL_US);
    }
    return NULL;
}

void start_nic_thread(void) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, retry_forever, NULL))
        die("cannot start the NIC's thread");
}
