/* Takes buffered sends over from the cm PML, for two reasons. It looks for room in the attached buffer before it frees
 * that of sends that are over. And when it starts a request of MPI_Bsend_init it forgets the user's buffer, so every
 * later start sends the bytes of the first. */
#include "shim.h"

#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/pml/pml.h"

typedef struct {
    ompi_request_t super;
    const void *buffer;
    size_t count;
    ompi_datatype_t *type;
    int to;
    int tag;
} shim_buffered_send_t;

static OBJ_CLASS_INSTANCE(shim_buffered_send_t, ompi_request_t, NULL, NULL);

static mca_pml_base_module_isend_init_fn_t init_in_pml;
static mca_pml_base_module_isend_fn_t isend_in_pml;
static mca_pml_base_module_send_fn_t send_in_pml;

static void make_room(mca_pml_base_send_mode_t mode)
{
    while (mode == MCA_PML_BASE_SEND_BUFFERED && shim_progress() > 0) {
    }
}

static int isend(const void *buffer, size_t count, ompi_datatype_t *type, int to, int tag,
                 mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **request)
{
    make_room(mode);
    return isend_in_pml(buffer, count, type, to, tag, mode, comm, request);
}

static int blocking_send(const void *buffer, size_t count, ompi_datatype_t *type, int to, int tag,
                         mca_pml_base_send_mode_t mode, ompi_communicator_t *comm)
{
    make_room(mode);
    return send_in_pml(buffer, count, type, to, tag, mode, comm);
}

/* The request stays complete throughout, since a buffered send is done with the user's buffer at once. */
static int start(size_t count, ompi_request_t **requests)
{
    for (size_t i = 0; i < count; i++) {
        shim_buffered_send_t *send = (shim_buffered_send_t *) requests[i];
        int error = mca_pml.pml_send(send->buffer, send->count, send->type, send->to, send->tag,
                                     MCA_PML_BASE_SEND_BUFFERED, send->super.req_mpi_object.comm);
        if (error != OMPI_SUCCESS) {
            return error;
        }
        send->super.req_state = OMPI_REQUEST_ACTIVE;
    }
    return OMPI_SUCCESS;
}

static int release(ompi_request_t **request)
{
    shim_buffered_send_t *send = (shim_buffered_send_t *) *request;

    OMPI_DATATYPE_RELEASE(send->type);
    OBJ_RELEASE(send->super.req_mpi_object.comm);
    OMPI_REQUEST_FINI(&send->super);
    OBJ_RELEASE(send);
    *request = MPI_REQUEST_NULL;
    return OMPI_SUCCESS;
}

static int init(const void *buffer, size_t count, ompi_datatype_t *type, int to, int tag, mca_pml_base_send_mode_t mode,
                ompi_communicator_t *comm, ompi_request_t **request)
{
    if (mode != MCA_PML_BASE_SEND_BUFFERED) {
        return init_in_pml(buffer, count, type, to, tag, mode, comm, request);
    }
    shim_buffered_send_t *send = OBJ_NEW(shim_buffered_send_t);
    if (send == NULL) {
        return MPI_ERR_NO_MEM;
    }
    OMPI_REQUEST_INIT(&send->super, true);
    send->super.req_type = OMPI_REQUEST_PML;
    send->super.req_status = ompi_status_empty;
    send->super.req_start = start;
    send->super.req_free = release;
    send->super.req_mpi_object.comm = comm;
    OBJ_RETAIN(comm);
    OMPI_DATATYPE_RETAIN(type);
    send->buffer = buffer;
    send->count = count;
    send->type = type;
    send->to = to;
    send->tag = tag;
    *request = &send->super;
    return OMPI_SUCCESS;
}

/* Does nothing the second time. */
void shim_take_buffered_sends(void)
{
    if (mca_pml.pml_isend == isend) {
        return;
    }
    init_in_pml = mca_pml.pml_isend_init;
    isend_in_pml = mca_pml.pml_isend;
    send_in_pml = mca_pml.pml_send;
    mca_pml.pml_isend_init = init;
    mca_pml.pml_isend = isend;
    mca_pml.pml_send = blocking_send;
}
