// The operations that a rank can run, and what each must deliver.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "nvidia.h"

// A call of NCCL's or CUDA's has returned an error.
struct CallFailed : std::runtime_error {
    using runtime_error::runtime_error;
};

void check(int result, const char *call);
#define CHECK(call) check(call, #call)

// The size of each of the two buffers.
constexpr size_t BUFFER_LEN = 64 << 20;

// What all of a rank's communicators share.
struct Gpu {
    Stream stream = nullptr;
    uint32_t *input = nullptr;
    uint32_t *output = nullptr;
    // Whether the rank asks NCCL for errors while it waits. PyTorch does, and many programs do not.
    bool polls = true;
};

struct Communicator {
    Comm handle = nullptr;
    int rank = 0;
    int ranks = 0;
    // How many operations have been verified. Each has other data, so that stale bytes show.
    int round = 0;
    // That of the output, after the step `window`.
    Window window = nullptr;
};

struct Operation;

// One of sendrecv, put, oneway, alltoall, allreduce, allgather, reducescatter, broadcast and broadcasts.
const Operation &find_operation(const std::string &name);

// In all of these, `len` is the bytes that NCCL's count stands for: one rank's block, where there is one for each.

// Puts an operation on the stream, with whatever is in the buffers.
void start(const Operation &operation, const Gpu &gpu, const Communicator &comm, size_t len);

// Waits until the stream is empty.
void finish(const Gpu &gpu, const Communicator &comm);

// Runs an operation, and checks every word of its result.
void run_verified(const Operation &operation, const Gpu &gpu, Communicator &comm, size_t len);

// Whether any rank says yes. Every rank must ask.
bool any_rank_says(bool yes, const Gpu &gpu, const Communicator &comm);
