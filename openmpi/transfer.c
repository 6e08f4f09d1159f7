/* Sends, receives and probes, and the statuses that they end with. */
#include "shim.h"

#include <stdlib.h>

#include "ompi/mca/pml/base/pml_base_bsend.h"
#include "ompi/message/message.h"
#include "ompi/proc/proc.h"
#include "opal/runtime/opal_progress.h"

#define OUTCOMES_PER_POLL 32
#define UNPOLLED_MAX 1024

enum kind { SEND, BLOCKING_SEND, RECEIVE };

typedef struct {
    mca_mtl_request_t super;
    enum kind kind;
    uint64_t communicator;
    shim_buffer_t buffer;
    /* A blocking send has no request of Open MPI's to complete. */
    int error;
    bool done;
} request_t;

/* The requests that this thread has begun since it last polled. */
static _Thread_local unsigned unpolled;

/* Open MPI does not clear a request, and its first fields are already in use. */
static request_t *begin(mca_mtl_request_t *base, enum kind kind, ompi_communicator_t *comm, opal_convertor_t *convertor)
{
    request_t *request = (request_t *) base;

    /* A program that frees its requests and never waits would otherwise pile up the finished ones. */
    if (++unpolled > UNPOLLED_MAX) {
        while (shim_progress() > 0) {
        }
    }
    *request = (request_t){.super = *base, .kind = kind, .communicator = COMMUNICATOR_ID(comm)};
    request->buffer.convertor = convertor;
    return request;
}

/* Once a request is posted, another thread may complete it, so only a failed one is touched. */
static int posted(request_t *request, int error)
{
    if (error != OMPI_SUCCESS) {
        free(request->buffer.staging);
    }
    return error;
}

static void complete(const multirail_outcome_t *outcome)
{
    request_t *request = outcome->request;
    int error = outcome->error;

    if (request->kind == RECEIVE && error == OMPI_SUCCESS) {
        error = shim_unpack(&request->buffer, outcome->len);
        error = outcome->total > outcome->len ? MPI_ERR_TRUNCATE : error;
    }
    free(request->buffer.staging);
    if (request->kind == BLOCKING_SEND) {
        request->error = error;
        __atomic_store_n(&request->done, true, __ATOMIC_RELEASE);
        return;
    }
    ompi_status_public_t *status = &request->super.ompi_req->req_status;
    if (request->kind == RECEIVE) {
        status->MPI_SOURCE = outcome->source;
        status->MPI_TAG = outcome->tag;
        status->_ucount = outcome->len;
    }
    status->MPI_ERROR = error;
    status->_cancelled = outcome->cancelled;
    request->super.completion_callback(&request->super);
}

/* The only place where requests complete. Below MPI_THREAD_MULTIPLE no other thread may touch them. */
int shim_progress(void)
{
    multirail_outcome_t outcomes[OUTCOMES_PER_POLL];
    size_t count = multirail_mpi.poll(shim_rank, outcomes, OUTCOMES_PER_POLL);

    unpolled = 0;
    for (size_t i = 0; i < count; i++) {
        complete(&outcomes[i]);
    }
    return (int) count;
}

static int post_send(request_t *request, ompi_communicator_t *comm, int to, int tag, mca_pml_base_send_mode_t mode)
{
    multirail_label_t label = {.communicator = request->communicator, .source = ompi_comm_rank(comm), .tag = tag};
    const ompi_proc_t *peer = ompi_comm_peer_lookup(comm, to);
    const multirail_memory_t *memory = &request->buffer.memory;
    bool synchronous = mode == MCA_PML_BASE_SEND_SYNCHRONOUS, is_sent = false;
    int error = shim_peer(peer, &label.peer);

    if (error == OMPI_SUCCESS) {
        error = shim_prepare_send(&request->buffer, label.communicator, peer);
    }
    if (error == OMPI_SUCCESS && request->kind == BLOCKING_SEND && !synchronous && memory->gpu.len == 0) {
        error = multirail_mpi.send_now(shim_rank, &label, memory->start, memory->len, &is_sent);
    }
    if (is_sent) {
        complete(&(multirail_outcome_t){.request = request});
    } else if (error == OMPI_SUCCESS) {
        error = multirail_mpi.send(shim_rank, &label, memory, synchronous, request);
    }
    return posted(request, error);
}

static int mtl_isend(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int to, int tag,
                     opal_convertor_t *convertor, mca_pml_base_send_mode_t mode, bool blocking, mca_mtl_request_t *base)
{
    /* By now the PML has copied a buffered message into the attached space, which it frees only on completion. */
    void *space = mode == MCA_PML_BASE_SEND_BUFFERED && convertor->local_size > 0 ? convertor->pBaseBuf : NULL;
    int error = post_send(begin(base, SEND, comm, convertor), comm, to, tag, mode);

    if (error != OMPI_SUCCESS && space != NULL) {
        FREE_BUFFERED_SPACE(comm, space);
    }
    return error;
}

static int mtl_send(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int to, int tag, opal_convertor_t *convertor,
                    mca_pml_base_send_mode_t mode)
{
    request_t request = {.kind = BLOCKING_SEND, .communicator = COMMUNICATOR_ID(comm), .buffer.convertor = convertor};
    int error = post_send(&request, comm, to, tag, mode);

    if (error != OMPI_SUCCESS) {
        return error;
    }
    /* A rank that only sends must hear of its credit. The other components need no turn for that. */
    shim_progress();
    while (!__atomic_load_n(&request.done, __ATOMIC_ACQUIRE)) {
        opal_progress();
    }
    return request.error;
}

static const ompi_proc_t *source_of(ompi_communicator_t *comm, int from)
{
    return from == MPI_ANY_SOURCE ? NULL : ompi_comm_peer_lookup(comm, from);
}

static int select_messages(ompi_communicator_t *comm, int from, int tag, multirail_label_t *label)
{
    *label = (multirail_label_t){COMMUNICATOR_ID(comm), MULTIRAIL_NO_PEER, from, tag, tag == MPI_ANY_TAG};
    return from == MPI_ANY_SOURCE ? OMPI_SUCCESS : shim_peer(source_of(comm, from), &label->peer);
}

static int mtl_irecv(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int from, int tag,
                     opal_convertor_t *convertor, mca_mtl_request_t *base)
{
    request_t *request = begin(base, RECEIVE, comm, convertor);
    multirail_label_t label;
    int error = select_messages(comm, from, tag, &label);

    if (error == OMPI_SUCCESS) {
        error = shim_prepare_receive(&request->buffer, label.communicator, source_of(comm, from));
    }
    if (error == OMPI_SUCCESS) {
        error = multirail_mpi.receive(shim_rank, &label, &request->buffer.memory, request);
    }
    return posted(request, error);
}

/* With a `message`, the match is taken out of the queue and kept there. */
static int probe(ompi_communicator_t *comm, int from, int tag, int *matched, ompi_message_t *message,
                 ompi_status_public_t *status)
{
    multirail_label_t label;
    multirail_outcome_t outcome;
    multirail_claim_t *claim;
    bool found = false;
    int error = select_messages(comm, from, tag, &label);

    if (error == OMPI_SUCCESS) {
        error = multirail_mpi.probe(shim_rank, &label, &found, &outcome, message != NULL ? &claim : NULL);
    }
    *matched = found;
    if (!found) {
        /* A program may do nothing but probe, while the message that it wants waits for one of its other requests. */
        opal_progress();
        return error;
    }
    if (message != NULL) {
        message->comm = comm;
        message->req_ptr = claim;
        message->peer = outcome.source;
        message->count = outcome.total;
    }
    if (status != MPI_STATUS_IGNORE) {
        status->MPI_SOURCE = outcome.source;
        status->MPI_TAG = outcome.tag;
        status->_ucount = outcome.total;
        status->_cancelled = false;
    }
    return OMPI_SUCCESS;
}

static int mtl_iprobe(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int from, int tag, int *matched,
                      ompi_status_public_t *status)
{
    return probe(comm, from, tag, matched, NULL, status);
}

static int mtl_improbe(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int from, int tag, int *matched,
                       ompi_message_t **message, ompi_status_public_t *status)
{
    /* Allocated first, because a claimed message cannot be put back. */
    ompi_message_t *holder = ompi_message_alloc();

    if (holder == NULL) {
        return MPI_ERR_NO_MEM;
    }
    int error = probe(comm, from, tag, matched, holder, status);
    if (*matched) {
        /* The user may free the communicator before receiving the message. */
        OBJ_RETAIN(comm);
    } else {
        ompi_message_return(holder);
    }
    *message = *matched ? holder : MPI_MESSAGE_NULL;
    return error;
}

static int mtl_imrecv(mca_mtl_base_module_t *mtl, opal_convertor_t *convertor, ompi_message_t **message,
                      mca_mtl_request_t *base)
{
    ompi_communicator_t *comm = (*message)->comm;
    multirail_claim_t *claim = (*message)->req_ptr;
    request_t *request = begin(base, RECEIVE, comm, convertor);
    int error = shim_prepare_receive(&request->buffer, request->communicator, source_of(comm, (*message)->peer));

    if (error != OMPI_SUCCESS) {
        return error;
    }
    ompi_message_return(*message);
    *message = MPI_MESSAGE_NULL;
    /* The request holds it now. */
    OBJ_RELEASE(comm);
    return posted(request, multirail_mpi.receive_claimed(shim_rank, claim, &request->buffer.memory, request));
}

static int mtl_cancel(mca_mtl_base_module_t *mtl, mca_mtl_request_t *base, int flag)
{
    request_t *request = (request_t *) base;

    /* A buffered send is complete from the start, so its status could not tell of a cancel that won later.
     * A persistent request that was never started is complete too, and nothing of ours in it is set. */
    if (REQUEST_COMPLETE(base->ompi_req)) {
        return OMPI_SUCCESS;
    }
    return multirail_mpi.cancel(shim_rank, request->communicator, request);
}

void shim_offer_transfers(mca_mtl_base_module_t *module)
{
    module->mtl_request_size = sizeof(request_t) - sizeof(mca_mtl_request_t);
    module->mtl_send = mtl_send;
    module->mtl_isend = mtl_isend;
    module->mtl_irecv = mtl_irecv;
    module->mtl_iprobe = mtl_iprobe;
    module->mtl_improbe = mtl_improbe;
    module->mtl_imrecv = mtl_imrecv;
    module->mtl_cancel = mtl_cancel;
}
