/*
 * GDRCopy, over the memory of accelerator.c. libgdrapi.so.2 is a link to this library. Its reads flush nothing, so a
 * signal that does not wait for a flush is seen before its data.
 */
#include "strict.h"

#include <errno.h>

struct pinning {
    char *start, *mapping;
    size_t len;
};

static int connection;

void *gdr_open(void)
{
    return option("no-gdrdrv") ? NULL : &connection;
}

int gdr_pin_buffer(void *gdr, char *start, size_t len, uint64_t token, uint32_t space, struct pinning **out)
{
    RULE(gdr == &connection && !token && !space, "gdr_pin_buffer has wrong arguments");
    RULE((uintptr_t)start % GPU_PAGE == 0 && len % GPU_PAGE == 0, "GDRCopy pins only whole pages of the GPU");
    if (iface_of(start) != FI_HMEM_CUDA || option("pin-fails"))
        return EINVAL;
    *out = NEW(pinning);
    **out = (struct pinning){.start = start, .len = len};
    counters[PINNINGS]++;
    return 0;
}

/* As on most machines, a mapping over PCIe cannot be asked for. */
int gdr_pin_buffer_v2(void *gdr, char *start, size_t len, uint32_t flags, struct pinning **out)
{
    return flags ? EINVAL : gdr_pin_buffer(gdr, start, len, 0, 0, out);
}

int gdr_unpin_buffer(void *gdr, struct pinning *it)
{
    RULE(!it->mapping && iface_of(it->start) == FI_HMEM_CUDA, "a page is unpinned while mapped, or after it was freed");
    free(it);
    counters[PINNINGS]--;
    return 0;
}

int gdr_map(void *gdr, struct pinning *it, void **out, size_t len)
{
    RULE(!it->mapping && len == it->len, "a pinning is mapped twice, or in part");
    *out = it->mapping = strict_gpu_view(it->start);
    return 0;
}

int gdr_unmap(void *gdr, struct pinning *it, void *start, size_t len)
{
    RULE(start == it->mapping && len == it->len, "gdr_unmap is not given what gdr_map gave");
    it->mapping = NULL;
    return 0;
}

static uint64_t *word_in(struct pinning *it, char *place, size_t len)
{
    RULE(it->mapping && (size_t)(place - it->mapping) <= it->len - len, "a copy lies outside its mapping");
    RULE(len == sizeof(uint64_t) && (uintptr_t)place % len == 0, "only an aligned word is copied whole");
    return (uint64_t *)place;
}

int gdr_copy_from_mapping(struct pinning *it, uint64_t *to, void *from, size_t len)
{
    *to = __atomic_load_n(word_in(it, from, len), __ATOMIC_ACQUIRE);
    return 0;
}

int gdr_copy_to_mapping(struct pinning *it, void *to, const uint64_t *from, size_t len)
{
    __atomic_store_n(word_in(it, to, len), *from, __ATOMIC_RELEASE);
    return 0;
}
