// What the rank program uses of nccl.h and cuda_runtime.h, so that one build serves every release.
#pragma once

#include <climits>
#include <cstddef>

using Comm = struct ncclComm *;
using Window = struct ncclWindow *;
using Stream = struct CUstream_st *;

constexpr int NCCL_UINT32 = 3;
constexpr int NCCL_SUM = 0;
constexpr int NCCL_WIN_COLL_SYMMETRIC = 1;
constexpr int CUDA_MEMCPY_DEFAULT = 4;
constexpr unsigned CUDA_STREAM_NON_BLOCKING = 1;

struct UniqueId {
    char bytes[128];
};

// ncclConfig_t as 2.18 has it, which later releases still take. INT_MIN leaves a value to NCCL.
struct CommConfig {
    size_t size = sizeof(CommConfig);
    unsigned magic = 0xcafebeef;
    unsigned version = 21800;
    int blocking = 1;
    int cluster_size = INT_MIN;
    int blocks_min = INT_MIN;
    int blocks_max = INT_MIN;
    const char *network = nullptr;
    int split_shares_resources = INT_MIN;
};

// ncclWaitSignalDesc_t.
struct SignalWait {
    int count;
    int peer;
    int signal = 0;
    int context = 0;
};

// The start of ncclDevCommRequirements, which NCCL completes with its defaults.
struct DeviceNeeds {
    size_t size = sizeof(DeviceNeeds);
    unsigned magic = 0xcafebeef;
    int version;
    void *lists[2] = {};
    bool multimem = false;
    int barriers = 1;
    int others[4] = {};
    bool force_gin = false;
    int gin_contexts = 2;
    int gin_signals = 8;
    int gin_counters = 8;
    enum { FULL = 1 } gin_connections = FULL;
    bool exclusive_contexts = false;
};

extern "C" {
int ncclGetVersion(int *version);
int ncclGetUniqueId(UniqueId *id);
int ncclCommInitRank(Comm *comm, int ranks, UniqueId id, int rank);
int ncclCommSplit(Comm parent, int colour, int key, Comm *comm, CommConfig *config);
int ncclCommDestroy(Comm comm);
int ncclCommAbort(Comm comm);
int ncclCommCount(Comm comm, int *ranks);
int ncclCommUserRank(Comm comm, int *rank);
int ncclCommGetAsyncError(Comm comm, int *error);
// 2.18 lacks it.
__attribute__((weak)) int ncclCommRegister(Comm comm, void *start, size_t len, void **handle);
// Only recent releases have these.
#define RECENT __attribute__((weak)) int
RECENT ncclMemAlloc(void **start, size_t len);
RECENT ncclCommWindowRegister(Comm comm, void *start, size_t len, Window *window, int flags);
RECENT ncclDevCommCreate(Comm comm, const DeviceNeeds *needs, void *device_comm);
RECENT ncclDevCommDestroy(Comm comm, const void *device_comm);
RECENT ncclPutSignal(const void *input, size_t count, int type, int peer, Window window, size_t offset, int signal,
                     int context, unsigned flags, Comm comm, Stream stream);
RECENT ncclSignal(int peer, int signal, int context, unsigned flags, Comm comm, Stream stream);
RECENT ncclWaitSignal(int count, SignalWait *waits, Comm comm, Stream stream);
const char *ncclGetErrorString(int result);
const char *ncclGetLastError(Comm comm);

int ncclGroupStart();
int ncclGroupEnd();
int ncclSend(const void *input, size_t count, int type, int peer, Comm comm, Stream stream);
int ncclRecv(void *output, size_t count, int type, int peer, Comm comm, Stream stream);
int ncclAllGather(const void *input, void *output, size_t count, int type, Comm comm, Stream stream);
int ncclAllReduce(const void *input, void *output, size_t count, int type, int op, Comm comm, Stream stream);
int ncclReduceScatter(const void *input, void *output, size_t count, int type, int op, Comm comm, Stream stream);
int ncclBroadcast(const void *input, void *output, size_t count, int type, int root, Comm comm, Stream stream);

int cudaSetDevice(int gpu);
int cudaMalloc(void **start, size_t len);
int cudaMemcpy(void *to, const void *from, size_t len, int kind);
int cudaStreamCreateWithFlags(Stream *stream, unsigned flags);
int cudaStreamQuery(Stream stream);
int cudaStreamSynchronize(Stream stream);
}
