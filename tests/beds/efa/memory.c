/* Memory registration. No key is given out twice, and no page is really pinned. */
#include "fake_efa.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/uio.h>

/* verbs.h wraps it in a macro. */
#undef ibv_reg_mr

/* The kernel counts a page once for each registration that holds it, and so does this. */
static atomic_size_t pinned_bytes;

bool is_registered(uint32_t key, uint32_t pd, uint64_t start, uint64_t length, uint32_t access) {
    if (length == 0)
        return true;
    const struct shared_mr *mr = &tables->mrs[key % MRS_MAX];
    bool allowed = mr->owner && mr->key == key && mr->pd == pd && (mr->access & access) == access;
    return allowed && start >= mr->start && start + length <= mr->start + mr->length;
}

static struct iovec pages_of(void *start, size_t length) {
    uintptr_t page = getpagesize();
    uintptr_t first = (uintptr_t)start / page * page;
    uintptr_t end = ((uintptr_t)start + length + page - 1) / page * page;
    return (struct iovec){(void *)first, end - first};
}

/* Fails where pinning would, and makes the pages resident as pinning does. Returns 0 or an errno. */
static int pin(struct iovec pages, bool writable) {
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
    if (settings.memlock)
        getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur == 0)
        return EPERM;
    int error = 0;
    if ((pinned_bytes += pages.iov_len) > limit.rlim_cur)
        error = ENOMEM;
    else if (madvise(pages.iov_base, pages.iov_len, writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ))
        error = EFAULT;
    if (error)
        pinned_bytes -= pages.iov_len;
    return error;
}

static bool nic_supports(unsigned access) {
    if (access & IBV_ACCESS_REMOTE_WRITE)
        return settings.generation >= WITH_RDMA_WRITE;
    return !(access & IBV_ACCESS_REMOTE_READ) || settings.generation >= WITH_RDMA_READ;
}

/* Gives `mr` the next key whose place in the table is free, and puts it there. */
static bool enter_in_table(struct shared_mr *mr) {
    bool entered = false;
    lock_tables();
    for (int tries = 0; tries < MRS_MAX && !entered; tries++) {
        mr->key = ++tables->last_key;
        entered = !tables->mrs[mr->key % MRS_MAX].owner;
    }
    if (entered)
        tables->mrs[mr->key % MRS_MAX] = *mr;
    unlock_tables();
    return entered;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, UNUSED uint64_t iova, unsigned access) {
    if (!nic_supports(access))
        return fail_with(EOPNOTSUPP);
    if (length == 0 || (access & IBV_ACCESS_REMOTE_WRITE && !(access & IBV_ACCESS_LOCAL_WRITE)))
        return fail_with(EINVAL);
    int error = pin(pages_of(start, length), access & IBV_ACCESS_LOCAL_WRITE);
    if (error)
        return fail_with(error);
    struct shared_mr shared = {
        .owner = getpid(), .pd = pd->handle, .access = access, .start = (uintptr_t)start, .length = length};
    if (!enter_in_table(&shared)) {
        pinned_bytes -= pages_of(start, length).iov_len;
        return fail_with(ENOMEM);
    }
    struct ibv_mr *mr = malloc(sizeof *mr);
    *mr = (struct ibv_mr){
        .context = pd->context,
        .pd = pd,
        .addr = start,
        .length = length,
        .handle = shared.key,
        .lkey = shared.key,
        .rkey = shared.key,
    };
    return mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, start, length, (uintptr_t)start, access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    lock_tables();
    tables->mrs[mr->lkey % MRS_MAX].owner = 0;
    unlock_tables();
    pinned_bytes -= pages_of(mr->addr, mr->length).iov_len;
    free(mr);
    return 0;
}

struct ibv_mr *ibv_reg_dmabuf_mr(UNUSED struct ibv_pd *pd, UNUSED uint64_t offset, UNUSED size_t length,
                                 UNUSED uint64_t iova, UNUSED int fd, UNUSED int access) {
    return fail_with(EOPNOTSUPP);
}

int efadv_query_mr(UNUSED struct ibv_mr *mr, UNUSED struct efadv_mr_attr *attributes, UNUSED uint32_t size) {
    return EOPNOTSUPP;
}
