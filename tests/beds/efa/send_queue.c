/* The ibv_wr_* calls, with which a program builds a batch of work and hands it to the NIC. */
#include "fake_efa.h"

static struct work *newest_work(struct ibv_qp_ex *qp) {
    return ((struct queue_pair *)qp)->batch_last;
}

static void start_batch(struct ibv_qp_ex *verbs) {
    struct queue_pair *qp = (struct queue_pair *)verbs;
    qp->batch_first = NULL;
    qp->batch_last = NULL;
    qp->batch_size = 0;
}

static void abort_batch(struct ibv_qp_ex *verbs) {
    struct queue_pair *qp = (struct queue_pair *)verbs;
    while (qp->batch_first) {
        struct work *work = qp->batch_first;
        qp->batch_first = work->next;
        free(work);
    }
}

static int submit_batch(struct ibv_qp_ex *verbs) {
    struct queue_pair *qp = (struct queue_pair *)verbs;
    if (qp->batch_size > qp->free_send_slots) {
        abort_batch(verbs);
        return ENOMEM;
    }
    if (qp->batch_size > 0) {
        qp->free_send_slots -= qp->batch_size;
        lock_tables();
        submit_work(qp->batch_first, qp->batch_last);
        unlock_tables();
    }
    return 0;
}

/* ---- Each of these adds work to the batch. */

static void add_work(struct ibv_qp_ex *verbs, enum ibv_wc_opcode opcode, uint32_t key, uint64_t address) {
    struct queue_pair *qp = (struct queue_pair *)verbs;
    struct work *work = malloc(sizeof *work);
    *work = (struct work){
        .qp = qp,
        .id = verbs->wr_id,
        .opcode = opcode,
        .posted_ms = now_ms(),
        .remote_key = key,
        .remote_address = address,
    };
    if (qp->batch_last)
        qp->batch_last->next = work;
    else
        qp->batch_first = work;
    qp->batch_last = work;
    qp->batch_size++;
}

static void set_immediate(struct ibv_qp_ex *qp, __be32 immediate) {
    newest_work(qp)->has_immediate = true;
    newest_work(qp)->immediate = immediate;
}

static void add_send(struct ibv_qp_ex *qp) {
    add_work(qp, IBV_WC_SEND, 0, 0);
}

static void add_send_with_immediate(struct ibv_qp_ex *qp, __be32 immediate) {
    add_send(qp);
    set_immediate(qp, immediate);
}

static void add_read(struct ibv_qp_ex *qp, uint32_t key, uint64_t address) {
    add_work(qp, IBV_WC_RDMA_READ, key, address);
}

static void add_write(struct ibv_qp_ex *qp, uint32_t key, uint64_t address) {
    add_work(qp, IBV_WC_RDMA_WRITE, key, address);
}

static void add_write_with_immediate(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, __be32 immediate) {
    add_write(qp, key, address);
    set_immediate(qp, immediate);
}

/* ---- Each of these fills in the newest work. */

static void set_destination(struct ibv_qp_ex *qp, struct ibv_ah *handle, uint32_t number, uint32_t qkey) {
    struct work *work = newest_work(qp);
    work->remote_nic = ((struct address_handle *)handle)->nic;
    work->remote_qp = number;
    work->remote_qkey = qkey;
}

static void set_buffers(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *buffers) {
    if (count > SEND_SGES_MAX)
        die("work has more buffers than the NIC takes");
    newest_work(qp)->buffer_count = count;
    memcpy(newest_work(qp)->buffers, buffers, count * sizeof *buffers);
}

static void set_buffer(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, uint32_t length) {
    set_buffers(qp, 1, &(struct ibv_sge){.addr = address, .length = length, .lkey = key});
}

static void set_inline_data(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *parts) {
    struct work *work = newest_work(qp);
    size_t length = 0;
    for (size_t i = 0; i < count; i++) {
        if (length + parts[i].length > INLINE_MAX)
            die("work has more inline data than the NIC takes");
        memcpy(work->inline_data + length, parts[i].addr, parts[i].length);
        length += parts[i].length;
    }
    work->is_inline = true;
    set_buffer(qp, 0, (uintptr_t)work->inline_data, length);
}

void set_send_operations(struct ibv_qp_ex *qp) {
    qp->wr_start = start_batch;
    qp->wr_abort = abort_batch;
    qp->wr_complete = submit_batch;
    qp->wr_send = add_send;
    qp->wr_send_imm = add_send_with_immediate;
    qp->wr_rdma_read = add_read;
    qp->wr_rdma_write = add_write;
    qp->wr_rdma_write_imm = add_write_with_immediate;
    qp->wr_set_ud_addr = set_destination;
    qp->wr_set_sge = set_buffer;
    qp->wr_set_sge_list = set_buffers;
    qp->wr_set_inline_data_list = set_inline_data;
}

/* The older ibv_post_send, which libfabric 1.17 uses. */
int post_sends(struct ibv_qp *verbs, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(verbs);
    *refused = request;
    start_batch(qp);
    for (; request; request = request->next) {
        qp->wr_id = request->wr_id;
        add_send(qp);
        set_destination(qp, request->wr.ud.ah, request->wr.ud.remote_qpn, request->wr.ud.remote_qkey);
        set_buffers(qp, request->num_sge, request->sg_list);
        if (request->send_flags & IBV_SEND_INLINE) {
            struct ibv_data_buf parts[SEND_SGES_MAX];
            for (int i = 0; i < request->num_sge; i++)
                parts[i] = (struct ibv_data_buf){(void *)request->sg_list[i].addr, request->sg_list[i].length};
            set_inline_data(qp, request->num_sge, parts);
        }
    }
    return submit_batch(qp);
}
