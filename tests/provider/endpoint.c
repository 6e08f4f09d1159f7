/* An endpoint's life, and its options. */
#include "strict.h"

static int set_option(struct fid *fid, int level, int name, const void *value, size_t len)
{
    struct ep *ep = (struct ep *)fid;
    const struct profile *profile = ep->domain->profile;
    RULE(!ep->enabled, "an option is set on an endpoint that is enabled");
    RULE(level == FI_OPT_ENDPOINT && len == sizeof(bool), "option %d is set with %zu bytes", name, len);
    bool on = *(const bool *)value;
    if (option("release-1.17"))
        return -FI_ENOPROTOOPT;
    if (name == OPT_CUDA_API && !option("calls-cuda") && !profile->layered)
        ep->calls_cuda = on;
    else if (name == OPT_SHARED_MEMORY && profile->efa)
        ep->shared_memory &= on;
    else if (name == OPT_ORDERED_WRITE && profile->efa && !option("old-nic"))
        counters[ORDERED_ENDPOINTS] += on;
    else
        return name == OPT_CUDA_API || profile->efa ? -FI_EOPNOTSUPP : -FI_ENOPROTOOPT;
    return 0;
}

static int get_option(struct fid *fid, int level, int name, void *value, size_t *len)
{
    const struct profile *profile = ((struct ep *)fid)->domain->profile;
    if (!profile->efa || option("release-1.17") || (name == OPT_MAX_TAGGED && !profile->tag_bits))
        return -FI_ENOPROTOOPT;
    RULE(*len == (name == OPT_EMULATED_WRITE ? sizeof(bool) : sizeof(size_t)),
         "option %d is read as %zu bytes", name, *len);
    switch (name) {
    case OPT_EMULATED_WRITE: *(bool *)value = option("old-nic") && !profile->known_writers; return 0;
    case OPT_MAX_MSG:
    case OPT_MAX_TAGGED: *(size_t *)value = profile->send_max; return 0;
    case OPT_MAX_RMA: *(size_t *)value = profile->rma_max; return 0;
    case OPT_INJECT_MSG: *(size_t *)value = profile->inject_max; return 0;
    default: return -FI_ENOPROTOOPT;
    }
}

static int bind_to(struct fid *fid, struct fid *other, uint64_t flags)
{
    struct ep *ep = (struct ep *)fid;
    RULE(!ep->enabled, "an endpoint is bound after it is enabled");
    if (other->fclass == FI_CLASS_AV) {
        if (((struct av *)other)->was_bound && efa_before(ep->domain->profile, 2, 2))
            return -FI_ENOSYS;
        (ep->av = (struct av *)other)->children++;
        ep->av->was_bound = true;
    } else if (other->fclass == FI_CLASS_EQ) {
        (ep->eq = (struct eq *)other)->children++;
    } else {
        RULE(other->fclass == FI_CLASS_CQ && flags == (FI_SEND | FI_RECV), "only one queue for both ways is modelled");
        (ep->cq = (struct cq *)other)->children++;
        RULE((ep->cq->children == 1 && !ep->cq->lost_endpoint) || !efa_before(ep->domain->profile, 2, 3),
             "endpoints share a queue, where one that closes leaves completions that point to it");
    }
    return 0;
}

static int enable(struct fid *fid, int command, void *argument)
{
    struct ep *ep = (struct ep *)fid;
    ENTER(ep->domain);
    RULE(command == FI_ENABLE && ep->av && ep->cq && !ep->enabled,
         "an endpoint is enabled twice, or before it is bound");
    RULE(!ep->shared_memory, "an endpoint may use shared memory, which closing it does not stop");
    int status = listen_on(ep);
    ep->enabled = !status;
    return status;
}

static int get_name(struct fid *fid, void *name, size_t *len)
{
    struct ep *ep = (struct ep *)fid;
    size_t room = *len;
    RULE(ep->enabled, "an endpoint is asked its name before it is enabled");
    if (room < (*len = ep->domain->profile->address_len))
        return -FI_ETOOSMALL;
    memcpy(memset(name, 0, *len), &ep->name, offsetof(struct sockaddr_in, sin_zero));
    return 0;
}

static int close_endpoint(struct fid *fid)
{
    struct ep *ep = (struct ep *)fid;
    ENTER(ep->domain);
    RULE(!ep->children, "an endpoint is closed before the registrations that are bound to it");
    if (option("close-fails"))
        return -FI_EBUSY;
    if (ep->av && ep->domain->profile->numbered && fi_version() == FI_VERSION(1, 22))
        for (size_t i = 0; i < ep->av->count; i++)
            ep->domain->stale |= ep->av->peers[i].live && ep->av->peers[i].users;
    ep->enabled = false;
    hang_up(ep);
    for (struct op *op; (op = TAILQ_FIRST(&ep->receives));) {
        TAILQ_REMOVE(&ep->receives, op, in_line);
        finish(op, FI_ECANCELED);
    }
    if (ep->av)
        ep->av->children--;
    if (ep->eq)
        ep->eq->children--;
    if (ep->cq) {
        ep->cq->children--;
        ep->cq->doomed -= ep->doomed;
        ep->cq->lost_endpoint = true;
    }
    ep->domain->children--;
    free(ep);
    return 0;
}

int open_endpoint(struct fid_domain *parent, struct fi_info *info, struct fid_ep **out, void *context)
{
    static struct fi_ops base = {.close = close_endpoint, .bind = bind_to, .control = enable};
    static struct fi_ops_ep options = {.getopt = get_option, .setopt = set_option};
    static struct fi_ops_cm names = {.getname = get_name};
    struct domain *domain = (struct domain *)parent;
    ENTER(domain);
    struct ep *ep = NEW(ep);
    *ep = (struct ep){
        .fid = {{FI_CLASS_EP, context, &base}, &options, &names, &msg_calls, &rma_calls, &tagged_calls},
        .domain = domain, .caps = info->caps, .mode = info->mode | domain->profile->mode,
        .order = info->tx_attr->msg_order,
        /* ofi_rxm calls CUDA to copy a message, and never for RMA. */
        .calls_cuda = !domain->profile->layered || info->caps & FI_TAGGED,
        .shared_memory = domain->profile->shared_memory && info->caps & FI_LOCAL_COMM};
    TAILQ_INIT(&ep->receives);
    domain->children++;
    *out = &ep->fid;
    return 0;
}
