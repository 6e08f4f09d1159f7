// CUDA's calls about GPUs and contexts.
#include "devices.h"

#include <cstdint>
#include <cstring>

#include "attach.h"
#include "memory.h"
#include "support.h"

struct Context {};

namespace {

constexpr int GPUS_MAX = 16;
constexpr int CONTEXT_DEPTH_MAX = 16;
constexpr int UUID_LEN = 16;

Context contexts[GPUS_MAX];

// A plain array, so that it outlasts the thread's destructors. Place 0 stays null.
thread_local Context *context_stack[CONTEXT_DEPTH_MAX + 1];
thread_local int context_depth;

// CUdevice_attribute. Those that are not listed are 0.
enum Attribute {
    MULTIPROCESSOR_COUNT = 16,
    COMPUTE_CAPABILITY_MAJOR = 75,
    COMPUTE_CAPABILITY_MINOR = 76,
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
    VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102,
    GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED = 110,
    GPU_DIRECT_RDMA_SUPPORTED = 116,
    GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117,
    DMA_BUF_SUPPORTED = 124,
};

// cudaDeviceProp, at the size of its shortest version.
struct Properties {
    char name[256];
    char uuid[UUID_LEN];
    char unused[16];
    size_t memory;
    char rest[712];
};

bool exists(int gpu) {
    return gpu >= 0 && size_t(gpu) < gpu_addresses().size();
}

int attribute(Attribute which) {
    switch (which) {
    case MULTIPROCESSOR_COUNT:
        return 108;
    case COMPUTE_CAPABILITY_MAJOR:
        return COMPUTE_CAPABILITY / 10;
    case COMPUTE_CAPABILITY_MINOR:
        return COMPUTE_CAPABILITY % 10;
    case MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        return 227 << 10;
    case VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case GPU_DIRECT_RDMA_SUPPORTED:
    case GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
        return 1;
    case DMA_BUF_SUPPORTED:
        return have_strict_memory();
    }
    return 0;
}

std::vector<std::string> read_addresses() {
    std::string list = getenv("STANDIN_GPUS") ?: "0000:fe:00.0";
    std::vector<std::string> addresses;
    for (char *rest = list.data(); rest;)
        addresses.push_back(strsep(&rest, ","));
    if (addresses.size() > GPUS_MAX)
        DIE("STANDIN_GPUS names more than %d GPUs", GPUS_MAX);
    return addresses;
}

} // namespace

const std::vector<std::string> &gpu_addresses() {
    // Never destroyed, like all of the stand-in's state: NCCL's threads may run while the process exits.
    static auto &addresses = *new std::vector(read_addresses());
    return addresses;
}

int find_gpu(const char *address) {
    // Callers write the domain with 4 or 8 digits, so it is left out.
    const char *bus = strchr(address, ':');
    for (int gpu = 0; bus && exists(gpu); gpu++)
        if (!strcasecmp(bus, strchr(gpu_addresses()[gpu].c_str(), ':')))
            return gpu;
    return -1;
}

bool have_nvlink() {
    return gpu_addresses().size() > 1;
}

Context *primary_context(int gpu) {
    return &contexts[gpu];
}

Context *current_context() {
    return context_stack[context_depth];
}

int current_gpu() {
    return current_context() ? current_context() - contexts : 0;
}

// ---- The library

NO_EFFECT(cuInit)
NO_EFFECT(cudaGetLastError)

API int cudaDriverGetVersion(int *version) {
    *version = 13000;
    return SUCCESS;
}
SAME_AS(cuDriverGetVersion, cudaDriverGetVersion)

API int cudaRuntimeGetVersion(int *version) {
    *version = 12090;
    return SUCCESS;
}

API const char *cudaGetErrorString() {
    return "an error of the stand-in GPU";
}

API int cuGetErrorString(int, const char **text) {
    *text = cudaGetErrorString();
    return SUCCESS;
}

// NCCL looks up many functions of the driver that it never calls here, and needs every lookup to succeed.
API int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t, int *found) {
    int (*unsupported)() = [] { return int(NOT_SUPPORTED); };
    *function = own_function(name) ?: (void *)unsupported;
    if (found)
        *found = SUCCESS;
    return SUCCESS;
}

API int cudaGetDriverEntryPointByVersion(const char *name, void **function, int, uint64_t flags, int *found) {
    return cudaGetDriverEntryPoint(name, function, flags, found);
}

API int cuGetProcAddress(const char *name, void **function) {
    return cudaGetDriverEntryPoint(name, function, 0, nullptr);
}

// ---- GPUs

NO_EFFECT(cudaDeviceSetLimit)
NO_EFFECT(cudaDeviceEnablePeerAccess)

API int cudaGetDeviceCount(int *count) {
    *count = gpu_addresses().size();
    return SUCCESS;
}
SAME_AS(cuDeviceGetCount, cudaGetDeviceCount)

API int cuDeviceGet(int *handle, int gpu) {
    *handle = gpu;
    return exists(gpu) ? SUCCESS : INVALID_DEVICE;
}

API int cudaDeviceGetAttribute(int *value, Attribute which) {
    *value = attribute(which);
    return SUCCESS;
}
SAME_AS(cuDeviceGetAttribute, cudaDeviceGetAttribute)

API int cudaDeviceGetPCIBusId(char *address, int len, int gpu) {
    snprintf(address, len, "%s", gpu_addresses().at(gpu).c_str());
    return SUCCESS;
}

API int cudaDeviceGetByPCIBusId(int *gpu, const char *address) {
    *gpu = find_gpu(address);
    return *gpu < 0 ? INVALID_DEVICE : SUCCESS;
}

API int cudaDeviceCanAccessPeer(int *can) {
    *can = have_nvlink();
    return SUCCESS;
}

API int cuDeviceGetUuid(char *uuid, int gpu) {
    memset(uuid, 0, UUID_LEN);
    snprintf(uuid, UUID_LEN, "%x%s", gpu, getenv("NCCL_HOSTID") ?: "");
    return SUCCESS;
}

API int cudaGetDeviceProperties(Properties *properties, int gpu) {
    *properties = {.name = {}, .uuid = {}, .unused = {}, .memory = 80ul << 30, .rest = {}};
    strcpy(properties->name, "stand-in");
    return cuDeviceGetUuid(properties->uuid, gpu);
}
SAME_AS(cudaGetDeviceProperties_v2, cudaGetDeviceProperties)

// ---- Contexts

NO_EFFECT(cuDevicePrimaryCtxRelease_v2)

API int cuDevicePrimaryCtxRetain(Context **context, int gpu) {
    if (!exists(gpu))
        return INVALID_DEVICE;
    *context = primary_context(gpu);
    return SUCCESS;
}

API int cuCtxGetCurrent(Context **context) {
    *context = current_context();
    return SUCCESS;
}

API int cuCtxGetDevice(int *gpu) {
    if (!current_context())
        return INVALID_CONTEXT;
    *gpu = current_gpu();
    return SUCCESS;
}

API int cuCtxPushCurrent_v2(Context *context) {
    if (!context)
        return INVALID_CONTEXT;
    if (context_depth == CONTEXT_DEPTH_MAX)
        DIE("a thread has pushed %d contexts without popping them", CONTEXT_DEPTH_MAX);
    context_stack[++context_depth] = context;
    return SUCCESS;
}

API int cuCtxPopCurrent_v2(Context **context) {
    if (!current_context())
        return INVALID_CONTEXT;
    if (context)
        *context = current_context();
    context_depth--;
    return SUCCESS;
}

// Replaces the top of the thread's stack, or with null removes it.
API int cuCtxSetCurrent(Context *context) {
    cuCtxPopCurrent_v2(nullptr);
    return context ? cuCtxPushCurrent_v2(context) : SUCCESS;
}

API int cudaSetDevice(int gpu) {
    return exists(gpu) ? cuCtxSetCurrent(primary_context(gpu)) : INVALID_DEVICE;
}

API int cudaGetDevice(int *gpu) {
    *gpu = current_gpu();
    return SUCCESS;
}
