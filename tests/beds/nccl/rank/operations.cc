#include "operations.h"

#include <algorithm>
#include <unistd.h>
#include <vector>

namespace {

constexpr size_t WORD_LEN = sizeof(uint32_t);
// What the output holds beforehand, and must still hold for GUARD_WORDS after the result.
constexpr uint32_t UNTOUCHED = 0xdeadbeef;
constexpr size_t GUARD_WORDS = 64;

// One run of an operation, at one rank.
struct Call : Gpu, Communicator {
    // In words.
    size_t count;

    int next() const { return (rank + 1) % ranks; }
    int previous() const { return (rank + ranks - 1) % ranks; }
    int root() const { return round % ranks; }

    // A word of some rank's input.
    uint32_t word(int owner, size_t index) const { return (index + 1) * 2654435761u + owner * 40503u + round * 977u; }

    uint32_t sum(size_t index) const {
        uint32_t total = 0;
        for (int owner = 0; owner < ranks; owner++)
            total += word(owner, index);
        return total;
    }

    void send(int peer, size_t offset) const {
        CHECK(ncclSend(input + offset, count, NCCL_UINT32, peer, handle, stream));
    }

    void receive(int peer, size_t offset) const {
        CHECK(ncclRecv(output + offset, count, NCCL_UINT32, peer, handle, stream));
    }
};

enum Blocks { ONE_BLOCK, BLOCK_PER_RANK };

} // namespace

struct Operation {
    const char *name;
    Blocks input, output;
    void (*start)(const Call &call);
    uint32_t (*expected)(const Call &call, size_t index);
};

namespace {

void start_send_and_receive(const Call &call) {
    CHECK(ncclGroupStart());
    call.send(call.next(), 0);
    call.receive(call.previous(), 0);
    CHECK(ncclGroupEnd());
}

// Round a ring, once the next rank has signalled that its output is ready.
void start_put(const Call &call) {
    if (!call.window)
        throw std::invalid_argument("a put needs the step `window` first");
    SignalWait ready = {.count = 1, .peer = call.next()}, filled = {.count = 1, .peer = call.previous()};
    CHECK(ncclSignal(call.previous(), 0, 0, 0, call.handle, call.stream));
    CHECK(ncclWaitSignal(1, &ready, call.handle, call.stream));
    CHECK(ncclPutSignal(call.input, call.count, NCCL_UINT32, call.next(), call.window, 0, 0, 0, 0, call.handle,
                        call.stream));
    CHECK(ncclWaitSignal(1, &filled, call.handle, call.stream));
}

// From rank 0 to rank 1.
void start_one_way(const Call &call) {
    if (call.rank == 0)
        call.send(1, 0);
    if (call.rank == 1)
        call.receive(0, 0);
}

void start_all_to_all(const Call &call) {
    CHECK(ncclGroupStart());
    for (int peer = 0; peer < call.ranks; peer++) {
        call.send(peer, peer * call.count);
        call.receive(peer, peer * call.count);
    }
    CHECK(ncclGroupEnd());
}

void start_all_reduce(const Call &call) {
    CHECK(ncclAllReduce(call.input, call.output, call.count, NCCL_UINT32, NCCL_SUM, call.handle, call.stream));
}

void start_all_gather(const Call &call) {
    CHECK(ncclAllGather(call.input, call.output, call.count, NCCL_UINT32, call.handle, call.stream));
}

void start_reduce_scatter(const Call &call) {
    CHECK(ncclReduceScatter(call.input, call.output, call.count, NCCL_UINT32, NCCL_SUM, call.handle, call.stream));
}

void start_broadcast(const Call &call) {
    CHECK(ncclBroadcast(call.input, call.output, call.count, NCCL_UINT32, call.root(), call.handle, call.stream));
}

// One from each rank, in a group.
void start_broadcasts(const Call &call) {
    CHECK(ncclGroupStart());
    for (int root = 0; root < call.ranks; root++)
        CHECK(ncclBroadcast(call.input, call.output + root * call.count, call.count, NCCL_UINT32, root, call.handle,
                            call.stream));
    CHECK(ncclGroupEnd());
}

const Operation OPERATIONS[] = {
    {"sendrecv", ONE_BLOCK, ONE_BLOCK, start_send_and_receive,
     [](const Call &call, size_t i) { return call.word(call.previous(), i); }},
    {"put", ONE_BLOCK, ONE_BLOCK, start_put, [](const Call &call, size_t i) { return call.word(call.previous(), i); }},
    {"oneway", ONE_BLOCK, ONE_BLOCK, start_one_way,
     [](const Call &call, size_t i) { return call.rank == 1 ? call.word(0, i) : UNTOUCHED; }},
    {"alltoall", BLOCK_PER_RANK, BLOCK_PER_RANK, start_all_to_all,
     [](const Call &call, size_t i) { return call.word(i / call.count, call.rank * call.count + i % call.count); }},
    {"allreduce", ONE_BLOCK, ONE_BLOCK, start_all_reduce, [](const Call &call, size_t i) { return call.sum(i); }},
    {"allgather", ONE_BLOCK, BLOCK_PER_RANK, start_all_gather,
     [](const Call &call, size_t i) { return call.word(i / call.count, i % call.count); }},
    {"reducescatter", BLOCK_PER_RANK, ONE_BLOCK, start_reduce_scatter,
     [](const Call &call, size_t i) { return call.sum(call.rank * call.count + i); }},
    {"broadcast", ONE_BLOCK, ONE_BLOCK, start_broadcast,
     [](const Call &call, size_t i) { return call.word(call.root(), i); }},
    {"broadcasts", ONE_BLOCK, BLOCK_PER_RANK, start_broadcasts,
     [](const Call &call, size_t i) { return call.word(i / call.count, i % call.count); }},
};

size_t words_in(Blocks blocks, const Call &call) {
    return blocks == BLOCK_PER_RANK ? call.count * call.ranks : call.count;
}

Call make_call(const Operation &operation, const Gpu &gpu, const Communicator &comm, size_t len) {
    Call call = {gpu, comm, len / WORD_LEN};
    size_t words = std::max(words_in(operation.input, call), words_in(operation.output, call));
    if (len % WORD_LEN || words + GUARD_WORDS > BUFFER_LEN / WORD_LEN)
        throw std::invalid_argument(std::to_string(len) + " bytes are not whole words, or do not fit the buffers");
    return call;
}

void copy_words(uint32_t *to, const uint32_t *from, size_t words) {
    CHECK(cudaMemcpy(to, from, words * WORD_LEN, CUDA_MEMCPY_DEFAULT));
}

} // namespace

void check(int result, const char *call) {
    if (result)
        throw CallFailed(call + (" gave error " + std::to_string(result)) + ": " + ncclGetLastError(nullptr));
}

const Operation &find_operation(const std::string &name) {
    for (const Operation &operation : OPERATIONS)
        if (name == operation.name)
            return operation;
    throw std::invalid_argument("there is no step or operation called " + name);
}

void start(const Operation &operation, const Gpu &gpu, const Communicator &comm, size_t len) {
    operation.start(make_call(operation, gpu, comm, len));
}

void finish(const Gpu &gpu, const Communicator &comm) {
    while (gpu.polls && cudaStreamQuery(gpu.stream)) {
        int error = 0;
        CHECK(ncclCommGetAsyncError(comm.handle, &error));
        check(error, "ncclCommGetAsyncError");
        usleep(200);
    }
    CHECK(cudaStreamSynchronize(gpu.stream));
}

void run_verified(const Operation &operation, const Gpu &gpu, Communicator &comm, size_t len) {
    Call call = make_call(operation, gpu, comm, len);
    comm.round++;
    size_t result_words = words_in(operation.output, call);
    std::vector<uint32_t> input(words_in(operation.input, call));
    std::vector<uint32_t> output(result_words + GUARD_WORDS, UNTOUCHED);
    for (size_t i = 0; i < input.size(); i++)
        input[i] = call.word(call.rank, i);
    copy_words(gpu.input, input.data(), input.size());
    copy_words(gpu.output, output.data(), output.size());

    operation.start(call);
    finish(gpu, comm);

    copy_words(output.data(), gpu.output, output.size());
    for (size_t i = 0; i < output.size(); i++) {
        uint32_t expected = i < result_words ? operation.expected(call, i) : UNTOUCHED;
        if (output[i] == expected)
            continue;
        char text[200];
        snprintf(text, sizeof text, "WRONG DATA in %s of %zu bytes, round %d: word %zu is %#x, not %#x", operation.name,
                 len, call.round, i, output[i], expected);
        throw std::runtime_error(text);
    }
}

bool any_rank_says(bool yes, const Gpu &gpu, const Communicator &comm) {
    uint32_t votes = yes;
    copy_words(gpu.input, &votes, 1);
    start_all_reduce({gpu, comm, 1});
    finish(gpu, comm);
    copy_words(&votes, gpu.output, 1);
    if (votes < yes || votes > uint32_t(comm.ranks))
        throw std::runtime_error("WRONG DATA in a vote: " + std::to_string(votes));
    return votes;
}
