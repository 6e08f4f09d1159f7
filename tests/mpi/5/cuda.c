/* Adds what Open MPI 5 needs to the stand-in for CUDA. Its memory is that of the stand-in for libfabric, on which the CPU faults. */
#include "../../plugin/harness/vendor.c"

enum { BUFFER_ID = 7, NOT_SUPPORTED = 801 };

/* The tests make one allocation at a time. */
static uint64_t allocations;
static size_t copied;

void *gpu_view(const void *address) { return ((void *(*)(const void *))of_fabric("strict_gpu_view"))(address); }
size_t gpu_bytes_copied(void) { return copied; }

int cuMemAlloc_v2(void **start, size_t len)
{
    allocations++;
    return *start = ((void *(*)(size_t, int, int))of_fabric("strict_gpu_alloc"))(len, 1, 0), 0;
}

int cuMemFree_v2(void *start) { return ((void (*)(void *))of_fabric("strict_gpu_free"))(start), 0; }
int cuPointerGetAttribute(uint64_t *answer, int question) { return *answer = allocations, question != BUFFER_ID; }
int cuMemcpyAsync(void *to, void *from, size_t len) { return memcpy(gpu_view(to), gpu_view(from), len), copied += len, 0; }
int cuCtxGetCurrent(intptr_t *out) { return *out = context, 0; }
int cuCtxSetCurrent(intptr_t set) { return context = set, 0; }

#define ANSWER(name, code) int name(void) { return code; }
ANSWER(cuMemGetAddressRange_v2, 0)
ANSWER(cuMemHostRegister_v2, 0)
ANSWER(cuMemHostUnregister, 0)
ANSWER(cuPointerSetAttribute, 0)
ANSWER(cuStreamCreate, 0)
ANSWER(cuStreamDestroy_v2, 0)
ANSWER(cuStreamSynchronize, 0)
ANSWER(cuDeviceCanAccessPeer, NOT_SUPPORTED)
ANSWER(cuDeviceGetPCIBusId, NOT_SUPPORTED)
ANSWER(cuEventCreate, NOT_SUPPORTED)
ANSWER(cuEventDestroy_v2, NOT_SUPPORTED)
ANSWER(cuEventQuery, NOT_SUPPORTED)
ANSWER(cuEventRecord, NOT_SUPPORTED)
