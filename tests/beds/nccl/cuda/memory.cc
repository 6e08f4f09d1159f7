#include "memory.h"

#include <algorithm>
#include <dlfcn.h>
#include <map>
#include <mutex>
#include <sys/mman.h>
#include <unistd.h>

#include "support.h"

namespace {

// The functions of tests/provider/accelerator.c.
struct StrictProvider {
    char *(*allocate)(size_t len, int iface, int gpu);
    void (*alias)(void *start, void *original);
    void (*release)(void *start);
    char *(*view)(const void *address);
    int (*dmabuf)(const void *address);
    void (*flush)();
};

constexpr int FI_HMEM_CUDA = 1;

std::mutex &lock = *new std::mutex;
auto &allocations = *new std::map<const char *, Allocation>;

const StrictProvider *load_strict_provider() {
    void *library = dlopen("libfabric.so.1", RTLD_NOW);
    auto load = [&]<class Function>(Function &function, const char *name) {
        function = library ? (Function)dlsym(library, name) : nullptr;
        if (!function)
            DIE("STANDIN_GPU_DIRECT needs the libfabric.so.1 of tests/provider on LD_LIBRARY_PATH");
    };
    auto *provider = new StrictProvider;
    load(provider->allocate, "strict_gpu_alloc");
    load(provider->alias, "strict_gpu_alias");
    load(provider->release, "strict_gpu_free");
    load(provider->view, "strict_gpu_view");
    load(provider->dmabuf, "strict_gpu_dmabuf");
    load(provider->flush, "strict_gpu_flush");
    return provider;
}

const StrictProvider *strict() {
    static const StrictProvider *provider = setting("STANDIN_GPU_DIRECT", 0) ? load_strict_provider() : nullptr;
    return provider;
}

size_t whole_pages(size_t len) {
    return round_up(std::max<size_t>(len, 1), getpagesize());
}

char *map(size_t len, int flags, int fd) {
    void *start = mmap(nullptr, len, PROT_READ | PROT_WRITE, flags, fd, 0);
    return start == MAP_FAILED ? nullptr : (char *)start;
}

char *record(const Allocation &allocation) {
    std::lock_guard held(lock);
    if (allocation.start)
        allocations[allocation.start] = allocation;
    return allocation.start;
}

} // namespace

bool have_strict_memory() {
    return strict();
}

char *allocate(size_t len, int gpu, bool is_virtual) {
    Allocation made = {.len = whole_pages(len), .gpu = gpu, .is_virtual = is_virtual};
    if (gpu != HOST && strict()) {
        made.start = strict()->allocate(made.len, FI_HMEM_CUDA, gpu);
        made.fd = strict()->dmabuf(made.start);
        made.from_strict_provider = true;
    } else {
        made.fd = memfd_create("stand-in GPU", MFD_CLOEXEC);
        if (ftruncate(made.fd, made.len))
            DIE("cannot allocate %zu bytes: %m", made.len);
        made.start = map(made.len, MAP_SHARED, made.fd);
    }
    return record(made);
}

char *allocate_pinned(size_t len) {
    len = whole_pages(len);
    return record({.start = map(len, MAP_PRIVATE | MAP_ANONYMOUS, -1), .len = len});
}

char *import_allocation(int fd, int gpu, bool is_virtual) {
    size_t len = lseek(fd, 0, SEEK_END);
    return record({.start = map(len, MAP_SHARED, fd), .len = len, .gpu = gpu, .is_virtual = is_virtual});
}

void add_alias(char *start, const Allocation &original) {
    if (!original.from_strict_provider)
        DIE("a window needs STANDIN_GPU_DIRECT, and one GPU on each host");
    Allocation alias = original;
    alias.start = start;
    alias.is_alias = true;
    strict()->alias(start, original.start);
    record(alias);
}

bool release(void *address) {
    auto allocation = find_allocation(address);
    if (!allocation)
        return false;
    {
        std::lock_guard held(lock);
        allocations.erase(allocation->start);
    }
    if (allocation->from_strict_provider)
        strict()->release(allocation->start);
    else
        munmap(allocation->start, allocation->len);
    if (allocation->fd >= 0 && !allocation->is_alias)
        close(allocation->fd);
    return true;
}

std::optional<Allocation> find_allocation(const void *address) {
    std::lock_guard held(lock);
    auto above = allocations.upper_bound((const char *)address);
    if (above == allocations.begin())
        return std::nullopt;
    const Allocation &below = std::prev(above)->second;
    return address < below.start + below.len ? std::optional(below) : std::nullopt;
}

char *gpu_view(const void *address) {
    return strict() && address ? strict()->view(address) : (char *)address;
}

void flush_nic_writes() {
    if (strict())
        strict()->flush();
}
