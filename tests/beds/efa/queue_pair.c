/* Queue pairs: making and destroying them, and posting receives. */
#include "fake_efa.h"

/* This process's, by NIC and number. */
static struct queue_pair *queue_pairs[NICS_MAX][QPS_MAX];

/* A slot of the send queue is taken until its completion has been polled. */
void free_send_slot(int nic, int qp) {
    queue_pairs[nic][qp]->free_send_slots++;
}

struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attributes,
                                  struct efadv_qp_init_attr *efa_attributes, uint32_t size) {
    if (attributes->cap.max_send_wr > SEND_QUEUE_MAX || attributes->cap.max_recv_wr > RECEIVE_QUEUE_MAX)
        return fail_with(EINVAL);
    int nic = nic_of(context);
    bool has_flags = size > offsetof(struct efadv_qp_init_attr, flags);

    lock_tables();
    int number = claim_entry(tables->qps[nic], sizeof(struct shared_qp), QPS_MAX);
    if (number < 0) {
        unlock_tables();
        return fail_with(ENOMEM);
    }
    struct shared_qp *shared = &tables->qps[nic][number];
    shared->pd = attributes->pd->handle;
    shared->send_cq = cq_index(attributes->send_cq);
    shared->receive_cq = cq_index(attributes->recv_cq);
    shared->takes_unsolicited_writes = has_flags && efa_attributes->flags & EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV;
    shared->rnr_retry = RNR_RETRY_FOREVER;
    shared->qkey = 0;
    shared->head = 0;
    shared->tail = 0;
    unlock_tables();

    struct queue_pair *qp = calloc(1, sizeof *qp);
    qp->shared = shared;
    qp->nic = nic;
    qp->free_send_slots = attributes->cap.max_send_wr;
    qp->verbs.qp_base = (struct ibv_qp){
        .context = context,
        .qp_context = attributes->qp_context,
        .pd = attributes->pd,
        .send_cq = attributes->send_cq,
        .recv_cq = attributes->recv_cq,
        .qp_num = number,
        .qp_type = attributes->qp_type,
    };
    set_send_operations(&qp->verbs);
    queue_pairs[nic][number] = qp;
    return &qp->verbs.qp_base;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp) {
    return &((struct queue_pair *)qp)->verbs;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask) {
    struct shared_qp *shared = ((struct queue_pair *)qp)->shared;
    if (mask & IBV_QP_QKEY)
        shared->qkey = attributes->qkey;
    if (mask & IBV_QP_RNR_RETRY)
        shared->rnr_retry = attributes->rnr_retry;
    return 0;
}

int ibv_query_qp_data_in_order(UNUSED struct ibv_qp *qp, UNUSED enum ibv_wr_opcode opcode, UNUSED uint32_t flags) {
    return settings.in_order ? IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES : 0;
}

/* This keeps libfabric off its direct data path, which writes the NIC's rings itself. */
int efadv_query_qp_wqs(UNUSED struct ibv_qp *qp, UNUSED struct efadv_wq_attr *send_queue,
                       UNUSED struct efadv_wq_attr *receive_queue, UNUSED uint32_t size) {
    return EOPNOTSUPP;
}

/* Its work and its completions vanish, which is kinder than the hardware. */
int ibv_destroy_qp(struct ibv_qp *verbs) {
    struct queue_pair *qp = (struct queue_pair *)verbs;
    lock_tables();
    discard_work(qp);
    discard_completions(qp->shared->send_cq, verbs->qp_num);
    discard_completions(qp->shared->receive_cq, verbs->qp_num);
    qp->shared->owner = 0;
    unlock_tables();
    free(qp);
    return 0;
}

int post_receives(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
    struct shared_qp *shared = ((struct queue_pair *)qp)->shared;
    lock_tables();
    for (; request && shared->tail - shared->head < RECEIVE_QUEUE_MAX; request = request->next) {
        struct receive *receive = &shared->receives[shared->tail++ % RECEIVE_QUEUE_MAX];
        receive->id = request->wr_id;
        receive->buffer = request->num_sge ? request->sg_list[0] : (struct ibv_sge){0};
    }
    unlock_tables();
    if (!request)
        return 0;
    *refused = request;
    return ENOMEM;
}
