/* Checks what is posted, and follows it to its completion. */
#include "strict.h"

static const struct {
    uint64_t capability, access;
} needs[] = {
    [SEND] = {FI_MSG, FI_SEND},    [SEND_TAGGED] = {FI_TAGGED, FI_SEND},    [WRITE] = {FI_RMA, FI_WRITE},
    [RECEIVE] = {FI_MSG, FI_RECV}, [RECEIVE_TAGGED] = {FI_TAGGED, FI_RECV}, [READ] = {FI_RMA, FI_READ},
};

static bool receives(enum verb verb)
{
    return verb == RECEIVE || verb == RECEIVE_TAGGED;
}

struct op *new_op(enum verb verb, size_t room)
{
    struct op *op = calloc(1, sizeof *op + room);
    op->header.verb = verb;
    op->buffer = op->copy;
    op->peer = FI_ADDR_NOTAVAIL;
    return op;
}

static void hold_context(struct ep *ep, struct op *op, void **context)
{
    __auto_type bucket = &ep->domain->contexts[(uintptr_t)context % CONTEXT_BUCKETS];
    struct op *other;
    LIST_FOREACH(other, bucket, by_context)
        RULE(other->entry.op_context != context, "a context is used again while it is in flight");
    LIST_INSERT_HEAD(bucket, op, by_context);
    op->entry.op_context = context;
    /* Under FI_CONTEXT2 all of it is the provider's, which keeps pointers there. */
    op->marked = ep->mode & FI_CONTEXT2;
    for (size_t i = 0; op->marked && i < sizeof(struct fi_context2) / sizeof *context; i++)
        context[i] = op;
}

void drop(struct op *op)
{
    void **context = op->entry.op_context;
    for (size_t i = 0; op->marked && i < sizeof(struct fi_context2) / sizeof *context; i++)
        RULE(context[i] == op, "a context is overwritten while it is in flight");
    if (context && !op->repeated)
        LIST_REMOVE(op, by_context);
    free(op);
}

static void count(struct op *op, int change)
{
    if (op->header.verb != LANDED)
        *(receives(op->header.verb) ? &op->ep->receiving : &op->ep->sending) += change;
    if (op->peer != FI_ADDR_NOTAVAIL)
        op->ep->av->peers[op->peer].users += change;
}

void finish(struct op *op, int error)
{
    struct ep *ep = op->ep;
    count(op, -1);
    op->ep = NULL;
    op->mr = NULL;
    op->entry.err = error;
    bool unasked = !op->entry.op_context && op->header.verb != LANDED;
    if (error && ep->enabled && ep->domain->profile->numbered && efa_before(ep->domain->profile, 2, 2))
        ep->cq->repeat = op->entry.op_context;
    if (ep->enabled ? unasked && !error : unasked || !ep->domain->profile->reports_cancel)
        drop(op);
    else if (error)
        TAILQ_INSERT_TAIL(&ep->cq->failed, op, in_line);
    else if (++ep->completions % 5 == 0) /* No order of completions has been asked for. */
        TAILQ_INSERT_HEAD(&ep->cq->done, op, in_line);
    else
        TAILQ_INSERT_TAIL(&ep->cq->done, op, in_line);
}

static void check_limits(struct ep *ep, const struct header *what)
{
    const struct profile *profile = ep->domain->profile;
    uint64_t capability = needs[what->verb].capability;
    RULE(ep->enabled && !ep->doomed, "work is posted on an endpoint that cannot take any");
    RULE(ep->caps & capability, "an operation needs capability %#lx, which was not asked for", capability);
    RULE(what->len <= (capability == FI_RMA ? profile->rma_max : profile->send_max),
         "%lu bytes are too many", what->len);
    RULE(capability != FI_TAGGED || what->where <= UINT64_MAX >> (64 - profile->tag_bits),
         "tag %#lx has reserved bits", what->where);
    RULE(!what->has_data || profile->writedata, "writedata is absent");
    RULE(!what->has_data || what->data <= UINT64_MAX >> (64 - 8 * profile->cq_data_size), "the CQ data is too wide");
    RULE(!(what->has_data && ep->mode & FI_RX_CQ_DATA), "under FI_RX_CQ_DATA, writedata uses up a receive");
}

/* Old efa reports a failure for each packet of a message. The worst time for the next is just after a new post. */
static void repeat_failure(struct cq *cq)
{
    struct op *op = new_op(SEND, 0);
    op->entry = (struct fi_cq_err_entry){.op_context = cq->repeat, .err = FI_EIO};
    op->repeated = true;
    cq->repeat = NULL;
    TAILQ_INSERT_TAIL(&cq->failed, op, in_line);
}

/* With no context it is an injection. */
static ssize_t post(struct fid_ep *fid, struct header what, const void *buffer, void *descriptor, fi_addr_t peer,
                    void *context)
{
    struct ep *ep = (struct ep *)fid;
    ENTER(ep->domain);
    check_limits(ep, &what);
    struct mr *mr = context ? check_local(ep, buffer, what.len, descriptor, needs[what.verb].access) : NULL;
    bool inward = receives(what.verb);
    RULE(inward || (peer < ep->av->count && ep->av->peers[peer].live), "the destination is not in the address vector");
    RULE(!inward || peer == FI_ADDR_UNSPEC, "directed receives were not asked for");
    if ((inward ? ep->receiving : ep->sending) == ep->domain->profile->depth)
        return -FI_EAGAIN;

    struct op *op = new_op(what.verb, context ? 0 : what.len);
    op->header = what;
    op->header.from = ep->name;
    op->ep = ep;
    op->mr = mr;
    op->entry.flags = needs[what.verb].capability | needs[what.verb].access;
    if (context) {
        op->buffer = (char *)buffer;
        op->peer = inward ? FI_ADDR_NOTAVAIL : peer;
        hold_context(ep, op, context);
    } else {
        memcpy(op->copy, buffer, what.len);
    }
    count(op, 1);
    if (ep->cq->repeat)
        repeat_failure(ep->cq);
    if (inward) {
        TAILQ_INSERT_TAIL(&ep->receives, op, in_line);
        ep->cq->new_receives = true;
        return 0;
    }
    ep->av->peers[peer].sent_to |= what.verb == SEND || what.verb == SEND_TAGGED;
    int status = transmit(ep, op, &ep->av->peers[peer].name);
    if (status) {
        count(op, -1);
        drop(op);
    }
    return status;
}

static void *given(void *context)
{
    RULE(context, "an operation has no context");
    return context;
}

static ssize_t inject(struct fid_ep *fid, const void *buffer, size_t len, fi_addr_t to)
{
    RULE(len <= ((struct ep *)fid)->domain->profile->inject_max, "%zu bytes are too many to inject", len);
    RULE(iface_of(buffer) == FI_HMEM_SYSTEM, "accelerator memory is injected");
    return post(fid, (struct header){SEND, .len = len}, buffer, NULL, to, NULL);
}

static ssize_t send_plain(struct fid_ep *fid, const void *buffer, size_t len, void *desc, fi_addr_t to, void *context)
{
    return post(fid, (struct header){SEND, .len = len}, buffer, desc, to, given(context));
}

static ssize_t receive_plain(struct fid_ep *fid, void *buffer, size_t len, void *desc, fi_addr_t from, void *context)
{
    return post(fid, (struct header){RECEIVE, .len = len}, buffer, desc, from, given(context));
}

static ssize_t send_tagged(struct fid_ep *fid, const void *buffer, size_t len, void *desc, fi_addr_t to, uint64_t tag,
                           void *context)
{
    return post(fid, (struct header){SEND_TAGGED, .len = len, .where = tag}, buffer, desc, to, given(context));
}

static ssize_t receive_tagged(struct fid_ep *fid, void *buffer, size_t len, void *desc, fi_addr_t from, uint64_t tag,
                              uint64_t ignore, void *context)
{
    RULE(!ignore, "wildcard tags are not modelled");
    return post(fid, (struct header){RECEIVE_TAGGED, .len = len, .where = tag}, buffer, desc, from, given(context));
}

static ssize_t read_remote(struct fid_ep *fid, void *buffer, size_t len, void *desc, fi_addr_t from, uint64_t address,
                           uint64_t key, void *context)
{
    return post(fid, (struct header){READ, .len = len, .where = address, .key = key}, buffer, desc, from,
                given(context));
}

static ssize_t write_remote(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags)
{
    const struct fi_rma_iov *target = message->rma_iov;
    RULE(message->iov_count == 1 && message->rma_iov_count == 1 && message->msg_iov->iov_len == target->len,
         "a write must have one part, as long at both ends");
    RULE(!(flags & ~(FI_COMPLETION | FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE)), "flags %#lx are not modelled", flags);
    RULE(flags & (FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE), "neither end of a write can tell when it has landed");
    struct header what = {WRITE, .has_data = !!(flags & FI_REMOTE_CQ_DATA), .len = target->len, .where = target->addr,
                          .key = target->key, .data = message->data};
    void *descriptor = message->desc ? message->desc[0] : NULL;
    return post(fid, what, message->msg_iov->iov_base, descriptor, message->addr, given(message->context));
}

struct fi_ops_msg msg_calls = {.recv = receive_plain, .send = send_plain, .inject = inject};
struct fi_ops_tagged tagged_calls = {.recv = receive_tagged, .send = send_tagged};
struct fi_ops_rma rma_calls = {.read = read_remote, .writemsg = write_remote};
