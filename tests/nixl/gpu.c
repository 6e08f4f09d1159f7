/*
 * Adds copies to the stand-in for CUDA and ROCm, and memory for when libfabric is the real one. The CPU faults on that
 * memory. A copy is made only when its stream is waited for, and aborts unless its host end is pinned.
 * Waiting fails as it does while the application captures a graph, unless the thread has opted out of captures.
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../plugin/harness/vendor.c"

enum { RANGES_MAX = 64, COPIES_MAX = 1024, NON_BLOCKING = 1, CAPTURE_RELAXED = 2 };

struct range {
    char *start, *view;
    size_t len;
};

struct stream {
    int count;
    struct range copies[COPIES_MAX];
};

static struct range allocations[RANGES_MAX], pinned;
static int allocated;
static _Atomic long copied;
static _Thread_local int capture_mode;

static bool holds(const struct range *range, const char *start, size_t len)
{
    return start >= range->start && start + len <= range->start + range->len;
}

void *strict_gpu_alloc(size_t len, int interface, int gpu)
{
    int file = memfd_create("gpu", MFD_CLOEXEC);
    if (allocated == RANGES_MAX || ftruncate(file, len))
        abort();
    allocations[allocated] = (struct range){mmap(NULL, len, PROT_NONE, MAP_SHARED, file, 0),
                                            mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), len};
    close(file);
    return allocations[allocated++].start;
}

void *strict_gpu_view(char *address)
{
    for (int i = 0; i < allocated; i++)
        if (holds(&allocations[i], address, 1))
            return allocations[i].view + (address - allocations[i].start);
    return NULL;
}

int strict_gpu_device(uintptr_t address) { return strict_gpu_view((char *)address) ? 1 : -1; }

/* For the tests. */
void *gpu_alloc(size_t len, int interface) { return ((void *(*)(size_t, int, int))of_fabric("strict_gpu_alloc"))(len, interface, 1); }
void *gpu_view(const char *address) { return ((void *(*)(const char *))of_fabric("strict_gpu_view"))(address); }
long gpu_bytes_copied(void) { return copied; }

static int pin(char *start, size_t len, unsigned flags) { return pinned = (struct range){start, NULL, len}, 0; }
static int unpin(char *start) { return start == pinned.start ? pinned.len = 0 : INVALID_VALUE; }

static int create(struct stream **out, unsigned flags)
{
    return flags == NON_BLOCKING && (*out = calloc(1, sizeof **out)) ? 0 : INVALID_VALUE;
}

static int enqueue(char *to, char *from, size_t len, char *host, struct stream *stream)
{
    if (!to || !from || !holds(&pinned, host, len) || stream->count == COPIES_MAX)
        abort();
    stream->copies[stream->count++] = (struct range){to, from, len};
    return 0;
}

static int to_gpu(char *to, char *from, size_t len, struct stream *stream) { return enqueue(gpu_view(to), from, len, from, stream); }
static int to_host(char *to, char *from, size_t len, struct stream *stream) { return enqueue(to, gpu_view(from), len, to, stream); }

static int synchronize(struct stream *stream)
{
    if (quirk("copy-fails") || capture_mode != CAPTURE_RELAXED)
        return UNKNOWN;
    for (int i = 0; i < stream->count; i++) {
        memcpy(stream->copies[i].start, stream->copies[i].view, stream->copies[i].len);
        copied += stream->copies[i].len;
    }
    return stream->count = 0;
}

static int exchange_capture_mode(int *mode)
{
    int old = capture_mode;
    capture_mode = *mode;
    return *mode = old, 0;
}

static int destroy(struct stream *stream) { return free(stream), 0; }

/* CUDA needs a context to be current. */
int cuMemHostRegister_v2(char *start, size_t len, unsigned flags) { return context ? pin(start, len, flags) : INVALID_CONTEXT; }
int cuStreamCreate(struct stream **out, unsigned flags) { return context ? create(out, flags) : INVALID_CONTEXT; }

#define EXPORT(name, function) extern __typeof__(function) name __attribute__((alias(#function)))
EXPORT(cuMemHostUnregister, unpin);
EXPORT(cuMemcpyHtoDAsync_v2, to_gpu);
EXPORT(cuMemcpyDtoHAsync_v2, to_host);
EXPORT(cuStreamSynchronize, synchronize);
EXPORT(cuStreamDestroy_v2, destroy);
EXPORT(cuThreadExchangeStreamCaptureMode, exchange_capture_mode);
EXPORT(hipHostRegister, pin);
EXPORT(hipHostUnregister, unpin);
EXPORT(hipStreamCreateWithFlags, create);
EXPORT(hipMemcpyHtoDAsync, to_gpu);
EXPORT(hipMemcpyDtoHAsync, to_host);
EXPORT(hipStreamSynchronize, synchronize);
EXPORT(hipStreamDestroy, destroy);
EXPORT(hipThreadExchangeStreamCaptureMode, exchange_capture_mode);
