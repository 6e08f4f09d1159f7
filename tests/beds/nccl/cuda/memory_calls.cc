// CUDA's calls that allocate, share, describe and copy memory.
#include <cstdint>
#include <cstring>
#include <fcntl.h>
#include <string>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>

#include "devices.h"
#include "memory.h"
#include "streams.h"
#include "support.h"

namespace {

// CUmemorytype and cudaMemoryType.
enum MemoryType { UNKNOWN_MEMORY = 0, HOST_MEMORY = 1, DEVICE_MEMORY = 2 };

// CUpointer_attribute. Those that are not listed are an int of 0.
enum PointerAttribute { POINTER_CONTEXT = 1, POINTER_MEMORY_TYPE = 2, POINTER_DEVICE_ORDINAL = 9 };

// cudaPointerAttributes.
struct PointerAttributes {
    MemoryType type;
    int gpu;
    void *on_gpu;
    void *on_host;
};

// cudaIpcMemHandle_t, which is 64 bytes of the driver's choosing.
struct IpcHandle {
    int pid;
    int fd;
    char unused[56] = {};
};

// CUmemAllocationProp.
struct AllocationProperties {
    enum { PINNED = 1 } type = PINNED;
    enum { POSIX_DESCRIPTOR = 1 } handle_types = POSIX_DESCRIPTOR;
    enum Location { ON_DEVICE = 1, ON_HOST_NUMA = 3 } location;
    int location_id;
    char unused[16] = {};
};

// What this thread has created or imported, and has not yet reserved addresses for.
thread_local char *awaiting_addresses;

int deliver(char *start, void **out) {
    *out = start;
    return start ? SUCCESS : OUT_OF_MEMORY;
}

MemoryType type_of(const std::optional<Allocation> &allocation) {
    if (!allocation)
        return UNKNOWN_MEMORY;
    return allocation->gpu == HOST ? HOST_MEMORY : DEVICE_MEMORY;
}

int export_descriptor(int *fd, const void *address) {
    *fd = fcntl(find_allocation(address).value_or(Allocation{}).fd, F_DUPFD_CLOEXEC, 0);
    return *fd < 0 ? INVALID_VALUE : SUCCESS;
}

} // namespace

// ---- Plain allocations

NO_EFFECT(cudaHostRegister)
NO_EFFECT(cudaHostUnregister)
NO_EFFECT(cudaMemPoolCreate)
NO_EFFECT(cudaMemPoolSetAttribute)
NO_EFFECT(cudaMemPoolDestroy)

API int cudaMalloc(void **out, size_t len) {
    return deliver(allocate(len, current_gpu(), false), out);
}
SAME_AS(cudaMallocFromPoolAsync, cudaMalloc)

API int cudaHostAlloc(void **out, size_t len) {
    return deliver(allocate_pinned(len), out);
}
SAME_AS(cudaMallocHost, cudaHostAlloc)

API int cudaHostGetDevicePointer(void **out, void *on_host) {
    *out = on_host;
    return SUCCESS;
}

API int cudaFree(void *start) {
    return !start || release(start) ? SUCCESS : INVALID_VALUE;
}
SAME_AS(cudaFreeHost, cudaFree)

API int cudaFreeAsync(void *start, Stream *stream) {
    run_in_order(stream, [=] { release(start); });
    return SUCCESS;
}

API int cudaIpcGetMemHandle(IpcHandle *handle, void *address) {
    *handle = {.pid = getpid(), .fd = find_allocation(address).value().fd};
    return SUCCESS;
}

API int cudaIpcOpenMemHandle(void **out, IpcHandle handle) {
    std::string path = "/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.fd);
    int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
    char *start = import_allocation(fd, current_gpu(), false);
    close(fd);
    return deliver(start, out);
}
SAME_AS(cudaIpcCloseMemHandle, cudaFree)

// ---- Virtual memory
//
// NCCL mostly creates or imports memory, then reserves as many addresses, then maps the one to the other. So the memory
// is mapped at once, its address serves as its handle, and the thread's next reservation is given that address. Windows
// are mapped again, into one large reservation.

NO_EFFECT(cuMemSetAccess)
NO_EFFECT(cuMemRelease)

API int cuMemMap(char *start, size_t, size_t, void *handle) {
    if (start != handle)
        add_alias(start, find_allocation(handle).value());
    return SUCCESS;
}

API int cuMemUnmap(void *start) {
    if (find_allocation(start).value_or(Allocation{}).is_alias)
        release(start);
    return SUCCESS;
}

// A large reservation stays, since it holds nothing.
API int cuMemAddressFree(void *start) {
    release(start);
    return SUCCESS;
}

API int cuMemGetAllocationGranularity(size_t *len) {
    *len = 2 << 20;
    return SUCCESS;
}

API int cuMemCreate(void **handle, size_t len, const AllocationProperties *properties) {
    int gpu = properties->location == AllocationProperties::ON_DEVICE ? properties->location_id : HOST;
    awaiting_addresses = allocate(len, gpu, true);
    return deliver(awaiting_addresses, handle);
}

API int cuMemImportFromShareableHandle(void **handle, intptr_t fd) {
    awaiting_addresses = import_allocation(fd, current_gpu(), true);
    return deliver(awaiting_addresses, handle);
}

API int cuMemExportToShareableHandle(int *fd, void *handle) {
    return export_descriptor(fd, handle);
}

API int cuMemAddressReserve(void **start, size_t len, size_t alignment) {
    auto waiting = find_allocation(std::exchange(awaiting_addresses, nullptr));
    if (waiting && waiting->len == len)
        return deliver(waiting->start, start);
    void *reserved = mmap(nullptr, len + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return deliver(reserved == MAP_FAILED ? nullptr : (char *)round_up(long(reserved), alignment ?: 1), start);
}

API int cuMemRetainAllocationHandle(void **handle, void *address) {
    *handle = find_allocation(address).value_or(Allocation{}).start;
    return *handle ? SUCCESS : INVALID_VALUE;
}

API int cuMemGetAllocationPropertiesFromHandle(AllocationProperties *properties, void *handle) {
    int gpu = find_allocation(handle).value().gpu;
    if (gpu == HOST)
        *properties = {.location = AllocationProperties::ON_HOST_NUMA, .location_id = 0};
    else
        *properties = {.location = AllocationProperties::ON_DEVICE, .location_id = gpu};
    return SUCCESS;
}

// ---- What an address is

API int cudaPointerGetAttributes(PointerAttributes *out, void *address) {
    auto allocation = find_allocation(address);
    out->type = type_of(allocation);
    out->gpu = allocation.value_or(Allocation{}).gpu;
    out->on_gpu = allocation ? address : nullptr;
    out->on_host = out->type == DEVICE_MEMORY ? nullptr : address;
    return SUCCESS;
}

API int cuPointerGetAttribute(void *out, PointerAttribute which, void *address) {
    auto found = find_allocation(address);
    Allocation allocation = found.value_or(Allocation{});
    if (which == POINTER_CONTEXT)
        *(Context **)out = allocation.gpu == HOST || allocation.is_virtual ? nullptr : primary_context(allocation.gpu);
    else if (which == POINTER_MEMORY_TYPE)
        *(int *)out = type_of(found);
    else if (which == POINTER_DEVICE_ORDINAL)
        *(int *)out = allocation.gpu;
    else
        *(int *)out = 0;
    return found ? SUCCESS : INVALID_VALUE;
}

// Unlike the call for one attribute, this succeeds for any address.
API int cuPointerGetAttributes(unsigned count, const PointerAttribute *which, void **out, void *address) {
    for (unsigned i = 0; i < count; i++)
        cuPointerGetAttribute(out[i], which[i], address);
    return SUCCESS;
}

API int cuMemGetAddressRange(char **start, size_t *len, void *address) {
    if (!current_context())
        return INVALID_CONTEXT;
    auto allocation = find_allocation(address);
    if (!allocation)
        return NOT_FOUND;
    if (start)
        *start = allocation->start;
    if (len)
        *len = allocation->len;
    return SUCCESS;
}
SAME_AS(cuMemGetAddressRange_v2, cuMemGetAddressRange)

// ---- GPU Direct

// Gives a dmabuf.
API int cuMemGetHandleForAddressRange(int *fd, void *start, size_t len) {
    if (!current_context())
        return INVALID_CONTEXT;
    return (uintptr_t(start) | len) % getpagesize() ? INVALID_VALUE : export_descriptor(fd, start);
}

API int cuFlushGPUDirectRDMAWrites() {
    if (!current_context())
        return INVALID_CONTEXT;
    flush_nic_writes();
    return SUCCESS;
}

// ---- Copies

API int cudaMemcpy(void *to, const void *from, size_t len) {
    memcpy(gpu_view(to), gpu_view(from), len);
    return SUCCESS;
}

API int cudaMemcpyAsync(void *to, const char *from, size_t len, int, Stream *stream) {
    // Memory that CUDA does not know is the caller's again on return.
    if (find_allocation(from))
        run_in_order(stream, [=] { cudaMemcpy(to, from, len); });
    else
        run_in_order(stream, [=, copy = std::string(from, len)] { cudaMemcpy(to, copy.data(), len); });
    return SUCCESS;
}

API int cudaMemset(void *to, int byte, size_t len) {
    memset(gpu_view(to), byte, len);
    return SUCCESS;
}

API int cudaMemsetAsync(void *to, int byte, size_t len, Stream *stream) {
    run_in_order(stream, [=] { cudaMemset(to, byte, len); });
    return SUCCESS;
}
