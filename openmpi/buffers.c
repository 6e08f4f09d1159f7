/* From a convertor to the memory that a message leaves from or lands in: the user's own, or a packed copy. */
#include "shim.h"

#include <stdlib.h>

static bool may_need_registration(size_t len, const ompi_proc_t *peer)
{
    return len > multirail_mpi.unregistered_max(shim_rank, peer != NULL && OPAL_PROC_ON_LOCAL_NODE(peer->super.proc_flags));
}

/* Short messages, and those within this process, are copied by the CPU. */
static bool goes_straight(shim_buffer_t *buffer, uint64_t communicator, const ompi_proc_t *peer, multirail_gpu_t gpu)
{
    if (gpu.len <= MULTIRAIL_COPIED_MAX || peer == NULL || peer == ompi_proc_local() ||
        !FIND_ALLOCATION(gpu.start, &gpu.allocation) || !multirail_mpi.reaches(shim_rank, communicator, &gpu)) {
        return false;
    }
    buffer->memory.gpu = gpu;
    return true;
}

/* If GPU memory goes straight to the rails, the host still has `room` for a message that is short. */
static int prepare(shim_buffer_t *buffer, opal_convertor_t *convertor, uint64_t communicator, const ompi_proc_t *peer,
                   size_t room)
{
    multirail_memory_t *memory = &buffer->memory;
    size_t len = convertor->local_size;

    if (len > 0 && !opal_convertor_need_buffers(convertor)) {
        opal_convertor_get_offset_pointer(convertor, 0, &memory->start);
        if (!IS_ON_GPU(convertor)) {
            memory->len = len;
            memory->is_watched = may_need_registration(len, peer) && shim_is_memory_watched();
            return OMPI_SUCCESS;
        }
        len = goes_straight(buffer, communicator, peer, (multirail_gpu_t){memory->start, len}) ? room : len;
    }
    memory->start = buffer->staging = len > 0 ? malloc(len) : NULL;
    memory->len = len;
    return len == 0 || buffer->staging != NULL ? OMPI_SUCCESS : MPI_ERR_NO_MEM;
}

static int pack(shim_buffer_t *buffer, opal_convertor_t *convertor, uint64_t communicator, const ompi_proc_t *peer)
{
    int error = prepare(buffer, convertor, communicator, peer, 0);
    struct iovec bytes = {buffer->staging, convertor->local_size};
    uint32_t count = 1;
    size_t packed = bytes.iov_len;

    if (buffer->staging != NULL &&
        (opal_convertor_pack(convertor, &bytes, &count, &packed) < 0 || packed != convertor->local_size)) {
        return MPI_ERR_TYPE;
    }
    return error;
}

/* For a contiguous send Open MPI 4.1 fills in only a few fields, with the lower bound already added. It has then not
 * looked whether the bytes are on a GPU, which preparing a convertor does. */
int shim_prepare_send(shim_buffer_t *buffer, uint64_t communicator, const ompi_proc_t *peer)
{
    opal_convertor_t bytes, *given = buffer->convertor;

    if (given->flags & CONVERTOR_SEND) {
        return pack(buffer, given, communicator, peer);
    }
    OBJ_CONSTRUCT(&bytes, opal_convertor_t);
    opal_convertor_copy_and_prepare_for_send(ompi_proc_local()->super.proc_convertor, &opal_datatype_uint1,
                                             given->local_size, given->pBaseBuf, 0, &bytes);
    int error = pack(buffer, &bytes, communicator, peer);
    OBJ_DESTRUCT(&bytes);
    return error;
}

int shim_prepare_receive(shim_buffer_t *buffer, uint64_t communicator, const ompi_proc_t *peer)
{
    return prepare(buffer, buffer->convertor, communicator, peer, MULTIRAIL_COPIED_MAX);
}

/* More than the staging holds has gone straight to the GPU. */
int shim_unpack(shim_buffer_t *buffer, size_t len)
{
    struct iovec bytes = {buffer->staging, len};
    uint32_t count = 1;

    if (buffer->staging == NULL || len == 0 || len > buffer->memory.len) {
        return OMPI_SUCCESS;
    }
    return opal_convertor_unpack(buffer->convertor, &bytes, &count, &len) < 0 ? MPI_ERR_TYPE : OMPI_SUCCESS;
}
