// Plugins of somebody else's: a tuner that changes nothing, and a profiler that adds up the network's events.
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr int NETWORK_EVENT = 1 << 7;
constexpr int64_t INFINIBAND_V1 = 1 << 16 | 1;

// ncclProfilerNetIbDescr_v1_t.
struct Stripe {
    uint8_t type;
    alignas(8) int device;
    uint64_t id;
    int opcode;
    int queue_pair;
    size_t len;
};

// ncclProfilerEventDescr_v4_t, as a network event has it.
struct Event {
    uint8_t type;
    void *parent;
    int rank;
    int64_t kind;
    const Stripe *stripe;
};

std::atomic<long> bytes, open_events;
// Their addresses serve as the handles of events.
char of_network, of_nccl;

int succeed() {
    return 0;
}

int start_profiler(void **context, int *mask) {
    *context = &of_nccl;
    *mask = NETWORK_EVENT;
    return 0;
}

int start_event(void *, void **handle, const Event *event) {
    *handle = event->type == NETWORK_EVENT ? &of_network : &of_nccl;
    if (event->type == NETWORK_EVENT) {
        if (event->kind != INFINIBAND_V1 || event->stripe->type != 1 || event->parent != &of_nccl)
            abort();
        bytes += event->stripe->len;
        open_events++;
    }
    return 0;
}

int stop_event(void *handle) {
    open_events -= handle == &of_network;
    return 0;
}

int report() {
    printf("stand-in profiler: %ld bytes in stripes, %ld events open\n", bytes.load(), open_events.load());
    return 0;
}

} // namespace

extern "C" {
const void *ncclProfiler_v4[] = {"stand-in",         (void *)start_profiler, (void *)start_event,
                                 (void *)stop_event, (void *)succeed,        (void *)report};
const void *ncclTunerPlugin_v4[] = {"stand-in", (void *)succeed, (void *)succeed, (void *)succeed};
}
