/* Registrations, and the checks of descriptors and keys against them. */
#include "strict.h"

#include <stdio.h>
#include <sys/resource.h>

#define REMOTE (FI_REMOTE_READ | FI_REMOTE_WRITE)

static atomic_size_t pinned;

/* As the kernel does when it pins: all of the range must be mapped with these rights. */
static bool may_pin(uintptr_t start, uintptr_t end, bool writable)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    uintptr_t from, to;
    char rights[5];
    while (start < end && fscanf(maps, "%lx-%lx %4s%*[^\n]", &from, &to, rights) == 3)
        if (from <= start && start < to && rights[0] == 'r' && (!writable || rights[1] == 'w'))
            start = to;
    fclose(maps);
    return start >= end;
}

static int pin(const struct mr *mr)
{
    struct rlimit limit;
    bool writable = mr->domain->profile->pins_writable || mr->access & (FI_RECV | FI_READ | FI_REMOTE_WRITE);
    if (!may_pin((uintptr_t)mr->start, (uintptr_t)mr->start + mr->len, writable))
        return -FI_EFAULT;
    if (option("memlock") && !getrlimit(RLIMIT_MEMLOCK, &limit) && pinned + mr->len > limit.rlim_cur)
        return -FI_ENOMEM;
    pinned += mr->len;
    return 0;
}

static struct mr *find_key(struct domain *domain, uint64_t key)
{
    struct mr *mr;
    LIST_FOREACH(mr, &domain->mrs, in_domain)
        if (mr->access & REMOTE && mr->key == key)
            break;
    return mr;
}

static int mr_bind(struct fid *fid, struct fid *other, uint64_t flags)
{
    struct mr *mr = (struct mr *)fid;
    struct ep *ep = (struct ep *)other;
    RULE(mr->domain->mr_mode & FI_MR_ENDPOINT, "a registration is bound without FI_MR_ENDPOINT");
    RULE(other->fclass == FI_CLASS_EP && ep->enabled && ep->domain == mr->domain && !mr->ep,
         "a registration is bound twice, or to no enabled endpoint of its domain");
    (mr->ep = ep)->children++;
    return 0;
}

static void switch_on(struct mr *mr)
{
    mr->enabled = true;
    if (mr->access & REMOTE)
        mr->fid.key = mr->key;
}

static int mr_enable(struct fid *fid, int command, void *argument)
{
    RULE(command == FI_ENABLE && ((struct mr *)fid)->ep, "a registration is enabled before it is bound");
    switch_on((struct mr *)fid);
    return 0;
}

/* Whether the NIC is done with a registration that closes while `ep` uses it, so that `ep` may be closed later. */
static bool fences(const struct mr *mr, const struct ep *ep)
{
    const struct profile *profile = mr->domain->profile;
    bool closes_safely = profile->layered ? mr->uncached : profile->numbered && !efa_before(profile, 2, 5);
    return closes_safely && ep->cq->children == 1;
}

static int mr_close(struct fid *fid)
{
    struct mr *mr = (struct mr *)fid;
    ENTER(mr->domain);
    struct ep *user = NULL;
    struct op *op;
    for (size_t i = 0; i < CONTEXT_BUCKETS; i++)
        LIST_FOREACH(op, &mr->domain->contexts[i], by_context)
            if (op->mr == mr) {
                /* A bound registration has to go before its endpoint, whatever is in flight. */
                RULE(mr->ep || fences(mr, op->ep), "a registration is closed while an operation uses it");
                op->mr = NULL;
                user = op->ep;
            }
    if (user && mr->domain->profile->layered) {
        /* The NIC fails the operation, and with it the connection. */
        hang_up(user);
    } else if (user) {
        user->cq->doomed += !user->doomed;
        user->doomed = true;
    }
    if (mr->ep)
        mr->ep->children--;
    if (mr->iface == FI_HMEM_SYSTEM)
        pinned -= mr->len;
    else
        dma_drain(mr->domain);
    LIST_REMOVE(mr, in_domain);
    mr->domain->children--;
    counters[REGISTRATIONS]--;
    free(mr);
    return 0;
}

static void locate(struct mr *mr, const struct fi_mr_attr *attr, uint64_t flags)
{
    struct domain *domain = mr->domain;
    uint64_t known = MR_DMABUF | (domain->profile->layered ? MR_NOCACHE : 0);
    RULE(attr->iov_count == 1 && !attr->offset && !(flags & ~known), "a registration has stray attributes");
    if (flags & MR_DMABUF) {
        const struct dmabuf *dmabuf = (const struct dmabuf *)attr->mr_iov;
        RULE(domain->fabric->fid.api_version >= FI_VERSION(1, 20), "FI_MR_DMABUF is absent");
        check_dmabuf(dmabuf);
        mr->start = dmabuf->base + dmabuf->offset;
        mr->len = dmabuf->len;
    } else {
        mr->start = attr->mr_iov->iov_base;
        mr->len = attr->mr_iov->iov_len;
    }
    RULE(mr->len, "an empty range is registered");
    RULE(mr->iface == iface_of(mr->start) && mr->iface == iface_of(mr->start + mr->len - 1),
         "memory of interface %d is registered as %d", iface_of(mr->start), mr->iface);
    RULE(mr->iface == FI_HMEM_SYSTEM || domain->caps & FI_HMEM, "FI_HMEM was not asked for");
    /* EFA ignores the number of a Neuron device. */
    RULE(mr->iface == FI_HMEM_SYSTEM || mr->iface == FI_HMEM_NEURON ||
             attr->device.cuda == strict_gpu_device(mr->start),
         "memory of device %d is registered as %d's", strict_gpu_device(mr->start), attr->device.cuda);
}

static int mr_open(struct fid *parent, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **out)
{
    static struct fi_ops base = {.close = mr_close, .bind = mr_bind, .control = mr_enable};
    struct domain *domain = (struct domain *)parent;
    ENTER(domain);
    struct mr made = {.fid = {{FI_CLASS_MR, attr->context, &base}, NULL, FI_KEY_NOTAVAIL}, .domain = domain,
                      .access = attr->access, .iface = attr->iface, .key = attr->requested_key,
                      .uncached = flags & MR_NOCACHE};
    locate(&made, attr, flags);
    /* The real providers ask CUDA about the range. */
    if (made.iface == FI_HMEM_CUDA && !has_cuda_context())
        return -FI_EIO;
    if (domain->mr_mode & FI_MR_PROV_KEY && domain->profile->cached_keys) {
        made.key = (uintptr_t)made.start;
    } else if (domain->mr_mode & FI_MR_PROV_KEY) {
        made.key = domain->next_key++ & UINT64_MAX >> (64 - 8 * domain->profile->key_size);
    } else {
        RULE(made.key <= UINT32_MAX, "key %#lx is too wide", made.key);
        RULE(!(made.access & REMOTE && find_key(domain, made.key)), "a key is used twice");
    }
    int status = made.iface == FI_HMEM_SYSTEM ? pin(&made) : 0;
    if (status)
        return status;
    struct mr *mr = memcpy(NEW(mr), &made, sizeof made);
    mr->fid.mem_desc = mr;
    if (!(domain->mr_mode & FI_MR_ENDPOINT))
        switch_on(mr);
    LIST_INSERT_HEAD(&domain->mrs, mr, in_domain);
    domain->children++;
    counters[REGISTRATIONS]++;
    counters[DMABUFS] += !!(flags & MR_DMABUF);
    *out = &mr->fid;
    return 0;
}

struct fi_ops_mr mr_calls = {.regattr = mr_open};

static bool covers(const struct mr *mr, uint64_t offset, size_t len)
{
    return offset <= mr->len && len <= mr->len - offset;
}

struct mr *check_local(struct ep *ep, const void *start, size_t len, void *descriptor, uint64_t access)
{
    struct mr *mr;
    if (!descriptor) {
        RULE(!(ep->domain->mr_mode & FI_MR_LOCAL) && iface_of(start) == FI_HMEM_SYSTEM, "a buffer has no descriptor");
        return NULL;
    }
    LIST_FOREACH(mr, &ep->domain->mrs, in_domain)
        if (mr == descriptor)
            break;
    RULE(mr, "a descriptor belongs to no open registration of this domain");
    RULE(mr->enabled && (!mr->ep || mr->ep == ep), "a descriptor is not enabled on this endpoint");
    RULE(covers(mr, (uintptr_t)start - (uintptr_t)mr->start, len), "a descriptor does not cover its buffer");
    RULE(mr->access & access, "a descriptor lacks access %#lx", access);
    RULE(mr->iface != FI_HMEM_CUDA || !ep->calls_cuda, "the endpoint is free to call CUDA");
    return mr;
}

/* Null if the key is not good here, which a peer can bring about by being late. */
char *check_remote(struct ep *ep, const struct header *header)
{
    struct mr *mr = find_key(ep->domain, header->key);
    RULE(header->key != FI_KEY_NOTAVAIL, "a key was read before its registration was enabled");
    if (!mr || (mr->ep && mr->ep != ep))
        return NULL;
    uint64_t offset = header->where - (ep->domain->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)mr->start : 0);
    RULE(mr->enabled && covers(mr, offset, header->len),
         "remote address %#lx is outside its registration", header->where);
    RULE(mr->access & (header->verb == READ ? FI_REMOTE_READ : FI_REMOTE_WRITE), "a key lacks that remote access");
    RULE(mr->iface != FI_HMEM_CUDA || !ep->calls_cuda, "the endpoint is free to call CUDA");
    return mr->start + offset;
}
