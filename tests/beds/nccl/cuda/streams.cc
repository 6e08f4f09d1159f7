// CUDA's calls about streams, events and kernel launches.
#include "streams.h"

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <unistd.h>
#include <vector>

#include "../kernels/kernel.h"
#include "memory.h"
#include "support.h"

struct Stream {
    // The first is the one that is running.
    std::deque<std::function<void()>> jobs;
    std::condition_variable has_work;
    std::condition_variable went_idle;
    bool has_thread = false;
    bool destroyed = false;
};

namespace {

// A place in a stream.
struct Mark {
    bool passed = false;
    std::condition_variable on_passing;
};

struct Event {
    // Where it was last recorded. Waits that began earlier keep the mark that they began with.
    std::shared_ptr<Mark> mark;
};

// The `extra` argument of a launch, as NCCL fills it.
struct LaunchExtra {
    void *pointer_key;
    const char *arguments;
    void *size_key;
    const size_t *len;
};

// The start of CUlaunchConfig.
struct LaunchConfig {
    unsigned grid[3];
    unsigned block[3];
    unsigned shared_memory;
    Stream *stream;
};

// CUstreamBatchMemOpParams, as the operations on 64 bits have it.
struct WordOperation {
    enum { WAIT = 4, WRITE = 5 } kind;
    uint64_t *word;
    uint64_t value;
    enum { AT_LEAST = 0, EQUAL = 1 } flags;
    uint64_t unused[2];
};

// Guards every stream, event and mark.
std::mutex &lock = *new std::mutex;

// The handles 0, 1 and 2 name the default streams.
Stream *resolve(Stream *handle) {
    static auto *default_stream = new Stream;
    return uintptr_t(handle) > 2 ? handle : default_stream;
}

bool is_idle(Stream *handle) {
    std::lock_guard held(lock);
    return resolve(handle)->jobs.empty();
}

void serve(Stream *stream) {
    pthread_setname_np(pthread_self(), "stand-in GPU");
    std::unique_lock held(lock);
    while (true) {
        stream->has_work.wait(held, [&] { return !stream->jobs.empty() || stream->destroyed; });
        if (stream->jobs.empty())
            break;
        auto job = std::move(stream->jobs.front());
        held.unlock();
        job();
        held.lock();
        stream->jobs.pop_front();
        if (stream->jobs.empty())
            stream->went_idle.notify_all();
    }
    delete stream;
}

void enqueue(Stream *handle, std::function<void()> job) {
    std::lock_guard held(lock);
    Stream *stream = resolve(handle);
    stream->jobs.push_back(std::move(job));
    stream->has_work.notify_one();
    if (!stream->has_thread)
        std::thread(serve, stream).detach();
    stream->has_thread = true;
}

// Null if the event has happened, or was never recorded.
std::shared_ptr<Mark> pending_mark(Event *event) {
    std::lock_guard held(lock);
    return event->mark && !event->mark->passed ? event->mark : nullptr;
}

void wait_for(const std::shared_ptr<Mark> &mark) {
    std::unique_lock held(lock);
    mark->on_passing.wait(held, [&] { return mark->passed; });
}

int launch(Stream *stream, const LaunchExtra *extra) {
    if (!extra)
        DIE("this release of NCCL passes a kernel's arguments in a way that the stand-in does not read");
    std::vector<char> arguments(extra->arguments, extra->arguments + *extra->len);
    enqueue(stream, [arguments] { run_kernel(arguments.data()); });
    return SUCCESS;
}

} // namespace

void run_in_order(Stream *stream, std::function<void()> job) {
    if (is_idle(stream))
        job();
    else
        enqueue(stream, std::move(job));
}

// ---- Streams

NO_EFFECT(cudaDeviceSynchronize)
NO_EFFECT(cudaThreadExchangeStreamCaptureMode)

API int cudaStreamCreateWithFlags(Stream **stream) {
    *stream = new Stream;
    return SUCCESS;
}
SAME_AS(cudaStreamCreateWithPriority, cudaStreamCreateWithFlags)

API int cudaStreamDestroy(Stream *stream) {
    std::lock_guard held(lock);
    stream->destroyed = true;
    stream->has_work.notify_one();
    if (!stream->has_thread)
        delete stream;
    return SUCCESS;
}

API int cudaStreamSynchronize(Stream *handle) {
    std::unique_lock held(lock);
    Stream *stream = resolve(handle);
    stream->went_idle.wait(held, [&] { return stream->jobs.empty(); });
    return SUCCESS;
}

API int cudaStreamQuery(Stream *stream) {
    return is_idle(stream) ? SUCCESS : NOT_READY;
}

API int cudaStreamGetId(Stream *stream, uint64_t *id) {
    *id = uintptr_t(stream);
    return SUCCESS;
}

// No stream is ever being captured into a graph.
API int cudaStreamIsCapturing(Stream *, int *is_capturing) {
    *is_capturing = 0;
    return SUCCESS;
}
SAME_AS(cudaStreamGetCaptureInfo, cudaStreamIsCapturing)
SAME_AS(cudaStreamGetCaptureInfo_v2, cudaStreamIsCapturing)
SAME_AS(cudaStreamGetCaptureInfo_v3, cudaStreamIsCapturing)

API int cudaLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    enqueue(stream, [=] { function(argument); });
    return SUCCESS;
}

// A wait flushes nothing, so whoever raises the word must have made the data visible.
API int cuStreamBatchMemOp(Stream *stream, unsigned count, const WordOperation *operations) {
    for (const WordOperation &it : std::vector(operations, operations + count)) {
        if ((it.kind != WordOperation::WAIT && it.kind != WordOperation::WRITE) || it.flags > WordOperation::EQUAL)
            DIE("the streams lack memory operation %d with flags %#x", it.kind, it.flags);
        enqueue(stream, [it] {
            std::atomic_ref word(*gpu_view_of(it.word));
            if (it.kind == WordOperation::WRITE)
                word = it.value;
            else
                while (it.flags == WordOperation::EQUAL ? word != it.value : word < it.value)
                    usleep(setting("STANDIN_NAP", 0));
        });
    }
    return SUCCESS;
}

// ---- Events

API int cudaEventCreate(Event **event) {
    *event = new Event;
    return SUCCESS;
}
SAME_AS(cudaEventCreateWithFlags, cudaEventCreate)

API int cudaEventDestroy(Event *event) {
    delete event;
    return SUCCESS;
}

API int cudaEventRecord(Event *event, Stream *stream) {
    auto mark = std::make_shared<Mark>();
    {
        std::lock_guard held(lock);
        event->mark = mark;
    }
    run_in_order(stream, [mark] {
        std::lock_guard held(lock);
        mark->passed = true;
        mark->on_passing.notify_all();
    });
    return SUCCESS;
}

API int cudaEventQuery(Event *event) {
    return pending_mark(event) ? NOT_READY : SUCCESS;
}

API int cudaEventSynchronize(Event *event) {
    if (auto mark = pending_mark(event))
        wait_for(mark);
    return SUCCESS;
}

API int cudaStreamWaitEvent(Stream *stream, Event *event) {
    if (auto mark = pending_mark(event))
        enqueue(stream, [mark] { wait_for(mark); });
    return SUCCESS;
}

// ---- Kernels. Which one is launched does not matter, since its arguments say what to do.

NO_EFFECT(cudaFuncGetAttributes)
NO_EFFECT(cudaFuncSetAttribute)

API int cudaGetFuncBySymbol(void **function, void *symbol) {
    *function = symbol;
    return SUCCESS;
}

API int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
    *blocks = 1;
    return SUCCESS;
}

API int cuLaunchKernelEx(const LaunchConfig *config, void *, void **, const LaunchExtra *extra) {
    return launch(config->stream, extra);
}

API int cuLaunchKernel(void *, int, int, int, int, int, int, int, Stream *stream, void **, const LaunchExtra *extra) {
    return launch(stream, extra);
}
