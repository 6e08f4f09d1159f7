// The stand-in's memory. What is freed is unmapped, so a late access by the plugin is a crash.
//
// GPU memory is ordinarily a shared mapping, which the CPU could read. With STANDIN_GPU_DIRECT=1 it comes from the
// strict provider of tests/provider instead: its addresses fault when the CPU touches them, and that provider's NICs
// can reach it.
#pragma once

#include <cstddef>
#include <optional>

// In place of a GPU's ordinal.
constexpr int HOST = -1;

struct Allocation {
    char *start = nullptr;
    size_t len = 0;
    int gpu = HOST;
    // The file that holds the bytes, which another process can map. -1 if there is none.
    int fd = -1;
    bool from_strict_provider = false;
    // It came from cuMemCreate, and so belongs to no context.
    bool is_virtual = false;
    // It is a second address of other memory, within a reservation.
    bool is_alias = false;
};

bool have_strict_memory();

// Each of these three gives null if it fails. Other processes can import what `allocate` gives.
char *allocate(size_t len, int gpu, bool is_virtual);
char *allocate_pinned(size_t len);
char *import_allocation(int fd, int gpu, bool is_virtual);

// Makes memory appear at reserved addresses too, until those are released.
void add_alias(char *start, const Allocation &original);

// False if the address is in no allocation.
bool release(void *address);

// The allocation that holds an address.
std::optional<Allocation> find_allocation(const void *address);

// Where the CPU finds the bytes that the GPU sees at an address. Null, and host memory, map to themselves.
char *gpu_view(const void *address);

template <class T> T *gpu_view_of(T *address) {
    return (T *)gpu_view((const void *)address);
}

// Lets the GPU see what NICs have written.
void flush_nic_writes();
