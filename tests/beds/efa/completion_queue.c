/* Completion queues, and the channels on which a program sleeps until one has an entry. */
#include "fake_efa.h"

#include <sys/socket.h>

struct completion_queue {
    struct ibv_cq_ex verbs;
    struct efadv_cq efa;
    int index;
    struct completion current; /* the entry that was polled last */
};

/* Its descriptor is a datagram socket, and each event is one byte. */
struct channel {
    struct ibv_comp_channel verbs;
    struct ibv_cq *cq;
};

int cq_index(const struct ibv_cq *cq) {
    return ((const struct completion_queue *)cq)->index;
}

/* ---- The NIC's side */

static int waking_socket = -1;

static void open_waking_socket(void) {
    waking_socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (waking_socket < 0)
        die("cannot open a socket");
}

void push_completion(int index, struct completion completion) {
    struct shared_cq *cq = &tables->cqs[index];
    if (cq->tail - cq->head == CQ_ENTRIES)
        die("a completion queue overflowed");
    cq->entries[cq->tail % CQ_ENTRIES] = completion;
    cq->tail++;
    if (cq->armed) {
        cq->armed = false;
        struct sockaddr_un address = channel_address(index);
        sendto(waking_socket, "", 1, MSG_DONTWAIT, (struct sockaddr *)&address, sizeof address);
    }
}

void discard_completions(int index, uint32_t qp) {
    struct shared_cq *cq = &tables->cqs[index];
    for (uint32_t i = cq->head; i != cq->tail; i++)
        cq->entries[i % CQ_ENTRIES].discarded |= cq->entries[i % CQ_ENTRIES].qp == qp;
}

/* ---- Channels */

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return NULL;
    struct channel *channel = malloc(sizeof *channel);
    *channel = (struct channel){.verbs = {.context = context, .fd = fd}};
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    close(channel->fd);
    free(channel);
    return 0;
}

int arm_cq(struct ibv_cq *cq, UNUSED int solicited_only) {
    lock_tables();
    tables->cqs[cq_index(cq)].armed = true;
    unlock_tables();
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context) {
    char event;
    if (read(channel->fd, &event, 1) != 1)
        return -1;
    *cq = ((struct channel *)channel)->cq;
    *context = (*cq)->cq_context;
    return 0;
}

void ibv_ack_cq_events(UNUSED struct ibv_cq *cq, UNUSED unsigned count) {}

/* ---- Polling */

static struct completion *current(struct ibv_cq_ex *cq) {
    return &((struct completion_queue *)cq)->current;
}

static enum ibv_wc_status verbs_status(enum status status) {
    if (status == SUCCESS)
        return IBV_WC_SUCCESS;
    return status == RECEIVER_NOT_READY ? IBV_WC_RNR_RETRY_EXC_ERR : IBV_WC_GENERAL_ERR;
}

static int next_poll(struct ibv_cq_ex *cq) {
    struct shared_cq *shared = &tables->cqs[cq_index(ibv_cq_ex_to_cq(cq))];
    struct completion *entry = current(cq);
    do {
        if (shared->head == shared->tail)
            return ENOENT;
        *entry = shared->entries[shared->head % CQ_ENTRIES];
        shared->head++;
    } while (entry->discarded);
    if (!(entry->opcode & IBV_WC_RECV))
        free_send_slot(nic_of(cq->context), entry->qp);
    cq->wr_id = entry->id;
    cq->status = verbs_status(entry->status);
    return 0;
}

static int start_poll(struct ibv_cq_ex *cq, UNUSED struct ibv_poll_cq_attr *attributes) {
    /* Otherwise half of all work would wait for the NIC's thread. */
    if (settings.reorder)
        retry_waiting_work();
    return next_poll(cq);
}

static void end_poll(UNUSED struct ibv_cq_ex *cq) {}

#define DEFINE_READER(type, field)                                                                                     \
    static type read_##field(struct ibv_cq_ex *cq) {                                                                   \
        return current(cq)->field;                                                                                     \
    }

DEFINE_READER(enum ibv_wc_opcode, opcode)
DEFINE_READER(uint32_t, status)
DEFINE_READER(uint32_t, length)
DEFINE_READER(__be32, immediate)
DEFINE_READER(uint32_t, qp)
DEFINE_READER(uint32_t, source_qp)
DEFINE_READER(unsigned, flags)
DEFINE_READER(uint32_t, address_handle)

/* EFA reports the sender's address only if the receiver has no handle for it. */
static int read_source_gid(struct efadv_cq *cq, union ibv_gid *gid) {
    const struct completion *entry = &CONTAINER_OF(cq, struct completion_queue, efa)->current;
    if (entry->address_handle != NO_ADDRESS_HANDLE)
        return -ENOENT;
    *gid = gid_of(entry->source_nic);
    return 0;
}

static bool is_unsolicited(struct efadv_cq *cq) {
    return CONTAINER_OF(cq, struct completion_queue, efa)->current.unsolicited;
}

/* ---- Making and destroying */

static int claim_cq(void) {
    lock_tables();
    int index = claim_entry(tables->cqs, sizeof *tables->cqs, CQS_MAX);
    if (index >= 0) {
        tables->cqs[index].head = 0;
        tables->cqs[index].tail = 0;
        tables->cqs[index].armed = false;
    }
    unlock_tables();
    return index;
}

struct ibv_cq_ex *efadv_create_cq(struct ibv_context *context, struct ibv_cq_init_attr_ex *attributes,
                                  UNUSED struct efadv_cq_init_attr *efa_attributes, UNUSED uint32_t size) {
    static pthread_once_t opened = PTHREAD_ONCE_INIT;
    pthread_once(&opened, open_waking_socket);
    int index = claim_cq();
    if (index < 0)
        return fail_with(ENOMEM);
    struct completion_queue *cq = calloc(1, sizeof *cq);
    cq->index = index;
    cq->efa = (struct efadv_cq){.wc_read_sgid = read_source_gid, .wc_is_unsolicited = is_unsolicited};
    cq->verbs = (struct ibv_cq_ex){
        .context = context,
        .channel = attributes->channel,
        .cq_context = attributes->cq_context,
        .cqe = attributes->cqe,
        .start_poll = start_poll,
        .next_poll = next_poll,
        .end_poll = end_poll,
        .read_opcode = read_opcode,
        .read_vendor_err = read_status,
        .read_byte_len = read_length,
        .read_imm_data = read_immediate,
        .read_qp_num = read_qp,
        .read_src_qp = read_source_qp,
        .read_wc_flags = read_flags,
        .read_slid = read_address_handle,
    };
    if (attributes->channel) {
        ((struct channel *)attributes->channel)->cq = ibv_cq_ex_to_cq(&cq->verbs);
        struct sockaddr_un address = channel_address(index);
        if (bind(attributes->channel->fd, (struct sockaddr *)&address, sizeof address))
            die("cannot bind a channel to its completion queue");
    }
    return &cq->verbs;
}

struct efadv_cq *efadv_cq_from_ibv_cq_ex(struct ibv_cq_ex *cq) {
    return &((struct completion_queue *)cq)->efa;
}

/* This keeps libfabric off its direct data path, which writes the NIC's rings itself. */
int efadv_query_cq(UNUSED struct ibv_cq *cq, UNUSED struct efadv_cq_attr *attributes, UNUSED uint32_t size) {
    return EOPNOTSUPP;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    lock_tables();
    tables->cqs[cq_index(cq)].owner = 0;
    unlock_tables();
    free(cq);
    return 0;
}
