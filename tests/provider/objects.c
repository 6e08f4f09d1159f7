/* Fabrics, domains, address vectors, completion queues and event queues. */
#include "strict.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/random.h>

struct domain *enter(struct domain *domain)
{
    RULE(!atomic_flag_test_and_set(&domain->busy), "two threads are in one domain");
    return domain;
}

void leave(struct domain **domain)
{
    atomic_flag_clear(&(*domain)->busy);
}

struct peer *find_peer(struct av *av, const struct sockaddr_in *name)
{
    for (size_t i = 0; i < av->count; i++)
        if (av->peers[i].live && !memcmp(&av->peers[i].name, name, sizeof *name))
            return &av->peers[i];
    return NULL;
}

static int av_insert(struct fid_av *fid, const void *address, size_t count, fi_addr_t *out, uint64_t flags,
                     void *context)
{
    struct av *av = (struct av *)fid;
    ENTER(av->domain);
    RULE(count == 1 && !flags, "only single, plain insertions are modelled");
    RULE(av->children || !efa_before(av->domain->profile, 2, 2), "an address is inserted with no endpoint bound");
    /* Every profile's address starts as a sockaddr_in does. */
    struct sockaddr_in name = {0};
    memcpy(&name, address, offsetof(struct sockaddr_in, sin_zero));
    *out = FI_ADDR_NOTAVAIL;
    if (name.sin_family != AF_INET || !name.sin_port)
        return 0;
    RULE(!find_peer(av, &name), "an address is inserted twice");
    for (size_t i = 0; i < av->forgotten_count; i++)
        RULE(memcmp(&av->forgotten[i], &name, sizeof name),
             "an address is inserted again, so its endpoint will take our messages for repeats");
    counters[ADDRESSES]++;
    size_t at = 0;
    while (at < av->count && av->peers[at].live)
        at++;
    if (at == av->count)
        av->peers = realloc(av->peers, ++av->count * sizeof *av->peers);
    av->peers[*out = at] = (struct peer){.name = name, .live = true};
    return 1;
}

static int av_remove(struct fid_av *fid, fi_addr_t *handle, size_t count, uint64_t flags)
{
    struct av *av = (struct av *)fid;
    ENTER(av->domain);
    RULE(count == 1 && *handle < av->count && av->peers[*handle].live, "an unknown address is removed");
    if (av->domain->profile->numbered && fi_version() == FI_VERSION(1, 22)) {
        for (size_t i = *handle + 1; i < av->count; i++)
            RULE(!av->peers[i].live, "an address is removed before a later one, which may have its number");
        av->domain->emptying = true;
    } else {
        RULE(!av->peers[*handle].users, "an address is removed with operations to it in flight");
        RULE(!efa_before(av->domain->profile, 2, 6), "an address is removed, which breaks one that reuses its number");
    }
    if (av->peers[*handle].sent_to && av->domain->profile->numbered) {
        av->forgotten = realloc(av->forgotten, (av->forgotten_count + 1) * sizeof *av->forgotten);
        av->forgotten[av->forgotten_count++] = av->peers[*handle].name;
    }
    counters[ADDRESSES]--;
    av->peers[*handle].live = false;
    return 0;
}

static int av_close(struct fid *fid)
{
    struct av *av = (struct av *)fid;
    ENTER(av->domain);
    RULE(!av->children, "an address vector is closed before its endpoints");
    av->domain->children--;
    av->domain->emptying = false;
    for (size_t i = 0; i < av->count; i++)
        counters[ADDRESSES] -= av->peers[i].live;
    free(av->peers);
    free(av->forgotten);
    free(av);
    return 0;
}

static int open_av(struct fid_domain *parent, struct fi_av_attr *attr, struct fid_av **out, void *context)
{
    static struct fi_ops base = {.close = av_close};
    static struct fi_ops_av calls = {.insert = av_insert, .remove = av_remove};
    struct av *av = NEW(av);
    *av = (struct av){.fid = {{FI_CLASS_AV, context, &base}, &calls}, .domain = (struct domain *)parent};
    av->domain->children++;
    *out = &av->fid;
    return 0;
}

static struct fi_cq_err_entry take(struct ops *line)
{
    struct op *op = TAILQ_FIRST(line);
    struct fi_cq_err_entry entry = op->entry;
    TAILQ_REMOVE(line, op, in_line);
    drop(op);
    return entry;
}

static ssize_t cq_read(struct fid_cq *fid, void *buffer, size_t room)
{
    struct cq *cq = (struct cq *)fid;
    ENTER(cq->domain);
    RULE(!cq->domain->emptying, "an endpoint goes on after one of its addresses is removed");
    RULE(!cq->domain->stale, "a domain is polled whose closed endpoint had a peer with work");
    RULE(!cq->doomed, "an endpoint goes on after a registration that it was using is closed");
    if (TAILQ_EMPTY(&cq->done))
        progress(cq);
    if (!TAILQ_EMPTY(&cq->failed))
        return -FI_EAVAIL;
    size_t count = 0;
    while (count < room && !TAILQ_EMPTY(&cq->done)) {
        struct fi_cq_err_entry it = take(&cq->done);
        ((struct fi_cq_data_entry *)buffer)[count++] =
            (struct fi_cq_data_entry){it.op_context, it.flags, it.len, NULL, it.data};
    }
    return count ? (ssize_t)count : -FI_EAGAIN;
}

static ssize_t cq_read_error(struct fid_cq *fid, struct fi_cq_err_entry *entry, uint64_t flags)
{
    struct cq *cq = (struct cq *)fid;
    ENTER(cq->domain);
    RULE(!entry->err_data_size || entry->err_data, "an error entry is not zeroed");
    if (TAILQ_EMPTY(&cq->failed))
        return -FI_EAGAIN;
    *entry = take(&cq->failed);
    return 1;
}

static int cq_control(struct fid *fid, int command, void *argument)
{
    struct cq *cq = (struct cq *)fid;
    RULE(command == FI_GETWAIT && cq->waitable, "a queue is asked for a wait object that it does not have");
    *(int *)argument = cq->epoll;
    return 0;
}

static int try_wait(struct fid_fabric *fabric, struct fid **fids, int count)
{
    struct cq *cq = (struct cq *)fids[0];
    ENTER(cq->domain);
    RULE(count == 1 && cq->waitable, "fi_trywait on a queue with no wait object");
    RULE(!(cq->domain->profile->layered && cq->lost_endpoint), "fi_trywait on a queue that has lost an endpoint");
    bool may_resume = cq->new_receives && !LIST_EMPTY(&cq->stalled);
    return TAILQ_EMPTY(&cq->done) && TAILQ_EMPTY(&cq->failed) && !may_resume ? 0 : -FI_EAGAIN;
}

static int cq_close(struct fid *fid)
{
    struct cq *cq = (struct cq *)fid;
    ENTER(cq->domain);
    RULE(!cq->children, "a queue is closed before its endpoints");
    TAILQ_CONCAT(&cq->done, &cq->failed, in_line);
    for (struct op *op; (op = TAILQ_FIRST(&cq->done));) {
        /* Nobody waits for these, so their contexts may be gone. */
        op->marked = false;
        take(&cq->done);
    }
    cq->domain->children--;
    close(cq->epoll);
    free(cq);
    return 0;
}

static int always_ready(void)
{
    static int fd;
    if (!fd)
        fd = eventfd(1, EFD_CLOEXEC);
    return fd;
}

static int open_cq(struct fid_domain *parent, struct fi_cq_attr *attr, struct fid_cq **out, void *context)
{
    static struct fi_ops base = {.close = cq_close, .control = cq_control};
    static struct fi_ops_cq calls = {.read = cq_read, .readerr = cq_read_error};
    struct domain *domain = (struct domain *)parent;
    RULE(attr->format == FI_CQ_FORMAT_DATA, "only FI_CQ_FORMAT_DATA is modelled");
    if (attr->wait_obj != FI_WAIT_NONE && !(attr->wait_obj == FI_WAIT_FD && domain->profile->wait_fd))
        return -FI_ENOSYS;
    struct cq *cq = NEW(cq);
    *cq = (struct cq){.fid = {{FI_CLASS_CQ, context, &base}, &calls}, .domain = domain,
                      .epoll = epoll_create1(EPOLL_CLOEXEC), .waitable = attr->wait_obj == FI_WAIT_FD};
    if (cq->waitable && !strcmp(domain->profile->provider, "cxi") && fi_version() < FI_VERSION(2, 1))
        epoll_ctl(cq->epoll, EPOLL_CTL_ADD, always_ready(), &(struct epoll_event){EPOLLIN});
    TAILQ_INIT(&cq->done);
    TAILQ_INIT(&cq->failed);
    domain->children++;
    *out = &cq->fid;
    return 0;
}

static ssize_t eq_read_error(struct fid_eq *fid, struct fi_eq_err_entry *entry, uint64_t flags)
{
    struct eq *eq = (struct eq *)fid;
    RULE(!entry->err_data_size || entry->err_data, "an error entry is not zeroed");
    if (!eq->errors)
        return -FI_EAGAIN;
    eq->errors--;
    *entry = (struct fi_eq_err_entry){.err = FI_EIO};
    return sizeof *entry;
}

static int eq_close(struct fid *fid)
{
    struct eq *eq = (struct eq *)fid;
    RULE(!eq->children, "an event queue is closed before its endpoints");
    eq->fabric->children--;
    free(eq);
    return 0;
}

static int open_eq(struct fid_fabric *parent, struct fi_eq_attr *attr, struct fid_eq **out, void *context)
{
    static struct fi_ops base = {.close = eq_close};
    static struct fi_ops_eq calls = {.readerr = eq_read_error};
    RULE(attr->wait_obj == FI_WAIT_NONE && !attr->flags, "only plain event queues are modelled");
    struct eq *eq = NEW(eq);
    *eq = (struct eq){.fid = {{FI_CLASS_EQ, context, &base}, &calls}, .fabric = (struct fabric *)parent};
    eq->fabric->children++;
    *out = &eq->fid;
    return 0;
}

static int domain_close(struct fid *fid)
{
    struct domain *domain = (struct domain *)fid;
    RULE(!domain->children, "a domain is closed before what was made from it");
    domain->fabric->children--;
    counters[DOMAINS]--;
    free(domain);
    return 0;
}

static int open_domain(struct fid_fabric *parent, struct fi_info *info, struct fid_domain **out, void *context)
{
    static struct fi_ops base = {.close = domain_close};
    static struct fi_ops_domain calls = {.av_open = open_av, .cq_open = open_cq, .endpoint = open_endpoint};
    struct fabric *fabric = (struct fabric *)parent;
    const struct profile *profile = fabric->profile;
    RULE(!(efa_before(profile, 2, 0) && option("kernel-runs")),
         "a domain is opened while a kernel runs, and frees accelerator memory");
    struct domain *domain = NEW(domain);
    *domain = (struct domain){
        .fid = {{FI_CLASS_DOMAIN, context, &base}, &calls, &mr_calls}, .fabric = fabric, .profile = profile,
        .ip = ((struct sockaddr_in *)info->src_addr)->sin_addr, .caps = info->caps,
        /* What is required holds whatever the caller has made of the entry. */
        .mr_mode = profile->mr_mode | (profile->mr_mode_if_offered & info->domain_attr->mr_mode)};
    if (getrandom(&domain->next_key, sizeof domain->next_key, 0) < 0)
        abort();
    fabric->children++;
    counters[DOMAINS]++;
    *out = &domain->fid;
    return 0;
}

static int fabric_close(struct fid *fid)
{
    RULE(!((struct fabric *)fid)->children, "a fabric is closed before its domains and event queues");
    free(fid);
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context)
{
    static struct fi_ops base = {.close = fabric_close};
    static struct fi_ops_fabric calls = {.domain = open_domain, .eq_open = open_eq, .trywait = try_wait};
    for (const struct profile *profile = profiles; profile->provider; profile++)
        if (!strcmp(profile->fabric, attr->name)) {
            struct fabric *fabric = NEW(fabric);
            *fabric = (struct fabric){{{FI_CLASS_FABRIC, context, &base}, &calls, attr->api_version}, profile};
            *out = &fabric->fid;
            return 0;
        }
    return -FI_ENODEV;
}
