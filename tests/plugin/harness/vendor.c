/*
 * A stand-in for the libraries of CUDA, ROCm and Neuron, with two accelerators. Their memory is that of the stand-in
 * for libfabric. The variable VENDOR_QUIRKS holds any of the words that quirk() is asked for.
 */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_CONTEXT = 201, UNKNOWN = 999 };

/* A device's handle is not its ordinal, so that mixing them up shows. */
enum { FIRST_HANDLE = 40, GPUS = 2 };

static bool started;
static _Thread_local int retained;
static int flushes[GPUS];
static _Thread_local intptr_t context; /* A device's handle, or 0. */

static bool quirk(const char *word)
{
    const char *words = getenv("VENDOR_QUIRKS");
    return words && strstr(words, word);
}

static void *of_fabric(const char *name)
{
    void *found = dlsym(dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    /* tests/nixl/gpu.c has its own. */
    return found ? found : dlsym(RTLD_DEFAULT, name);
}

static int device_of(uintptr_t address)
{
    int (*ask)(uintptr_t) = of_fabric("strict_gpu_device");
    return ask ? ask(address) : -1;
}

/* For the tests: how often a GPU was flushed, or -1 if a context was not given back. */
int vendor_flushes(int gpu) { return retained || context ? -1 : flushes[gpu]; }
int vendor_started(void) { return started; }

int cuInit(unsigned flags) { return started = true, quirk("no-device") ? NO_DEVICE : 0; }
int cuDeviceGetCount(int *count) { return *count = GPUS, started ? 0 : NOT_INITIALIZED; }
int cuDeviceGet(int *handle, int ordinal) { return *handle = FIRST_HANDLE + ordinal, 0; }

int cuDeviceGetAttribute(int *answer, int question, int handle)
{
    if (handle < FIRST_HANDLE || quirk("old-driver"))
        return INVALID_VALUE;
    switch (question) {
    case 116: return *answer = !quirk("no-direct"), 0;
    case 117: return *answer = quirk("no-flush") ? 2 : 3, 0;
    case 124: return *answer = !quirk("no-dmabuf"), 0;
    }
    abort();
}

/* As the real one does, it succeeds for an address that it does not know. */
int cuPointerGetAttributes(unsigned count, const int *questions, int **answers, uint64_t address)
{
    int device = device_of(address);
    for (unsigned i = 0; i < count; i++)
        switch (questions[i]) {
        case 1: *(intptr_t *)answers[i] = device < 0 ? 0 : FIRST_HANDLE + device; break;
        case 2: *answers[i] = device < 0 ? 0 : 2; break;
        case 8: *answers[i] = quirk("managed"); break;
        case 9: *answers[i] = device < 0 ? -2 : device; break;
        default: abort();
        }
    return 0;
}

int cuCtxGetDevice(int *handle) { return *handle = context, context ? 0 : INVALID_CONTEXT; }
int cuDevicePrimaryCtxRetain(intptr_t *out, int handle) { return retained++, *out = handle, 0; }
int cuDevicePrimaryCtxRelease_v2(int handle) { return retained--, 0; }
int cuCtxPushCurrent_v2(intptr_t pushed) { return context = pushed, 0; }
int cuCtxPopCurrent_v2(intptr_t *out) { return *out = context, context = 0, 0; }

int cuFlushGPUDirectRDMAWrites(int target, int scope)
{
    if (target != 0 || scope != 100 || quirk("no-flush"))
        abort();
    if (!context || quirk("flush-fails"))
        return context ? UNKNOWN : INVALID_CONTEXT;
    flushes[context - FIRST_HANDLE]++;
    ((void (*)(void))of_fabric("strict_gpu_flush"))();
    return 0;
}

int hipInit(unsigned flags) { return cuInit(flags); }
int hipGetDeviceCount(int *count) { return cuDeviceGetCount(count); }

int hipGetDevice(int *ordinal) { return *ordinal = 0, 0; }
int hipSetDevice(int ordinal) { return ordinal < GPUS ? 0 : INVALID_VALUE; }

int hipPointerGetAttribute(int *answer, int question, uintptr_t address)
{
    return question == 9 && (*answer = device_of(address)) >= 0 ? 0 : INVALID_VALUE;
}

int hsa_system_get_info(int question, bool *answer) { return *answer = !quirk("no-dmabuf"), question != 0x204; }

int nrt_get_total_nc_count(uint32_t *count) { return *count = quirk("no-device") ? 0 : GPUS, 0; }
