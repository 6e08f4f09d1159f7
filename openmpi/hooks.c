/* Reports each unmapping of memory, so that registrations can be kept. Open MPI's hooks see the calls. */
#include "shim.h"

#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "opal/mca/memory/base/base.h"
#include "opal/mca/patcher/patcher.h"
#include "opal/memoryhooks/memory.h"
#include "opal/runtime/opal_params.h"

#define NEEDED (OPAL_MEMORY_FREE_SUPPORT | OPAL_MEMORY_MUNMAP_SUPPORT)

static bool is_open, has_hooks, is_watching;
/* How many calls of `report` are under way, and how many trials it has seen. */
static unsigned reporters;
static volatile unsigned trials;

/* That which `free` calls. It is not the program's if a preloaded library has one too. */
static int (*munmap_of_libc)(void *, size_t);

static void report(void *start, size_t len, void *unused, bool from_allocator)
{
    if (len == 0) {
        __atomic_add_fetch(&trials, 1, __ATOMIC_RELAXED);
        return;
    }
    __atomic_add_fetch(&reporters, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&is_watching, __ATOMIC_SEQ_CST)) {
        multirail_mpi.unmapped(shim_rank, start, len);
    }
    __atomic_sub_fetch(&reporters, 1, __ATOMIC_RELEASE);
}

/* Makes a call that unmaps nothing. */
static bool is_hooked(int (*unmap)(void *, size_t))
{
    unsigned before = trials;
    int error = errno;

    unmap(NULL, 0);
    errno = error;
    return trials != before;
}

/* Open MPI's own hook overlooks the pages that MREMAP_FIXED replaces. */
__attribute__((noinline)) static void *report_and_remap(void *start, size_t len, size_t new_len, int flags, void *to)
{
    opal_mem_hooks_release_hook(start, len, true);
    if (flags & MREMAP_FIXED) {
        opal_mem_hooks_release_hook(to, new_len, true);
    }
    return (void *) syscall(SYS_mremap, start, len, new_len, flags, flags & MREMAP_FIXED ? to : NULL);
}

static void *hook_of_mremap(void *start, size_t len, size_t new_len, int flags, void *to)
{
    OPAL_PATCHER_BEGIN;
    void *result = report_and_remap(start, len, new_len, flags, to);
    OPAL_PATCHER_END;
    return result;
}

/* This rewrites libc's code, so it comes before multirail starts a thread. */
void shim_open_hooks(void)
{
    void *glibc = dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD), *libc = glibc != NULL ? glibc : RTLD_DEFAULT;
    uintptr_t mremap_of_libc = (uintptr_t) dlsym(libc, "mremap");

    munmap_of_libc = dlsym(libc, "munmap");
    is_open = opal_leave_pinned != 0 && mca_base_framework_open(&opal_memory_base_framework, 0) == OPAL_SUCCESS;
    /* The trial keeps us from displacing the hook of a library that has displaced Open MPI's. */
    has_hooks = is_open && (opal_mem_hooks_support_level() & NEEDED) == NEEDED &&
                opal_mem_hooks_register_release(report, NULL) == OPAL_SUCCESS && is_hooked(munmap_of_libc) &&
                opal_patcher->patch_address != NULL &&
                opal_patcher->patch_address(mremap_of_libc, (uintptr_t) hook_of_mremap) == OPAL_SUCCESS;
}

/* Watching ends before the rank does. */
void shim_watch_memory(bool watches)
{
    __atomic_store_n(&is_watching, watches && has_hooks, __ATOMIC_SEQ_CST);
    if (is_open && !watches) {
        while (__atomic_load_n(&reporters, __ATOMIC_SEQ_CST) > 0) {
            sched_yield();
        }
        opal_mem_hooks_unregister_release(report);
        mca_base_framework_close(&opal_memory_base_framework);
        is_open = false;
    }
}

/* UCX and libfabric rewrite the same code, at any time, and then Open MPI hears nothing more. So each use tries it. */
bool shim_is_memory_watched(void)
{
    if (!is_watching || !__atomic_load_n(&has_hooks, __ATOMIC_RELAXED)) {
        return false;
    } else if (is_hooked(munmap) && is_hooked(munmap_of_libc)) {
        return true;
    }
    __atomic_store_n(&has_hooks, false, __ATOMIC_RELAXED);
    multirail_mpi.unmapped(shim_rank, NULL, SIZE_MAX);
    return false;
}
