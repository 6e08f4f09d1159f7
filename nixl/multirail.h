// The Rust half of the back end, as src/ffi/nixl/abi.rs defines it. An int is one of NIXL's status codes.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

struct multirail_agent;
struct multirail_memory;
struct multirail_transfer;

struct multirail_list_t {
    const void *start;
    size_t len;
};

// Laid out as NIXL's descriptor with metadata, so that its lists are passed on as they are.
struct multirail_range_t {
    uintptr_t start;
    size_t len;
    uint64_t device;
    multirail_memory *memory;
};

struct multirail_sink_t {
    void *context;
    void (*take)(void *context, multirail_list_t name, multirail_list_t text);
};

struct multirail_nixl_t {
    int (*check_release)();
    int (*start)(multirail_list_t name, multirail_list_t device, multirail_agent **out);
    int (*stop)(multirail_agent *agent);
    void (*address)(multirail_agent *agent, multirail_sink_t sink);
    int (*add_peer)(multirail_agent *agent, multirail_list_t name, multirail_list_t address);
    int (*connect)(multirail_agent *agent, multirail_list_t name);
    int (*remove_peer)(multirail_agent *agent, multirail_list_t name);
    int (*register_memory)(multirail_agent *agent, uintptr_t start, size_t len, bool on_gpu, multirail_memory **out);
    int (*deregister)(multirail_memory *memory);
    void (*token)(const multirail_memory *memory, multirail_sink_t sink);
    multirail_memory *(*load_own)(const multirail_memory *memory);
    int (*load)(multirail_list_t token, uintptr_t start, multirail_memory **out);
    void (*unload)(multirail_memory *loaded);
    int (*prepare)(multirail_agent *agent, multirail_list_t peer, bool writes, multirail_list_t local,
                   multirail_list_t remote, multirail_transfer **out);
    int (*post)(multirail_agent *agent, multirail_transfer *transfer, const multirail_list_t *notice);
    int (*test)(multirail_transfer *transfer);
    int (*release)(multirail_transfer *transfer);
    int (*notify)(multirail_agent *agent, multirail_list_t peer, multirail_list_t text);
    int (*take_notices)(multirail_agent *agent, multirail_sink_t sink);
};

extern const multirail_nixl_t multirail_nixl;
}
