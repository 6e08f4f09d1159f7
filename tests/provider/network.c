/*
 * The network: each operation is a header and its bytes on a TCP connection, and ends with the target's answer.
 * An untagged send has no answer, which after a cut could stay in TCP's back-off while the other direction works.
 * Some operations linger, and are overtaken, unless the endpoint has asked for that order.
 */
#include "strict.h"

#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/param.h>
#include <sys/socket.h>

enum { EVENTS_MAX = 64, STEPS_MAX = 32, STEP_LEN_MAX = 1 << 20 };

struct link {
    LIST_ENTRY(link) in_endpoint, in_stalled;
    struct ep *ep;
    struct sockaddr_in to; /* Zero unless this end connected. */
    int fd;
    uint32_t events;
    bool listens, connected, stalled, may_overtake;
    struct ops sending, waiting;
    size_t sent, posts;
    /* What is arriving. `got` counts the header too. */
    struct header header;
    size_t got;
    struct op *receive;
};

static void watch(struct link *link)
{
    uint32_t events = (link->stalled ? 0 : EPOLLIN) | (link->connected && TAILQ_EMPTY(&link->sending) ? 0 : EPOLLOUT);
    if (events != link->events)
        epoll_ctl(link->ep->cq->epoll, EPOLL_CTL_MOD, link->fd, &(struct epoll_event){link->events = events, {link}});
}

static struct link *adopt(struct ep *ep, int fd, bool connected)
{
    struct link *link = NEW(link);
    *link = (struct link){.ep = ep, .fd = fd, .events = EPOLLIN, .connected = connected};
    TAILQ_INIT(&link->sending);
    TAILQ_INIT(&link->waiting);
    LIST_INSERT_HEAD(&ep->links, link, in_endpoint);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    epoll_ctl(ep->cq->epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){link->events, {link}});
    watch(link);
    return link;
}

static void stall(struct link *link, bool stalled)
{
    if (stalled && !link->stalled)
        LIST_INSERT_HEAD(&link->ep->cq->stalled, link, in_stalled);
    if (!stalled && link->stalled)
        LIST_REMOVE(link, in_stalled);
    link->stalled = stalled;
}

static void sever(struct link *link, int error)
{
    /* The target of an emulated write has an operation of its own, whose failure belongs to no completion queue. */
    struct ep *ep = link->ep;
    if (ep->enabled && ep->domain->profile->numbered && link->got >= sizeof link->header && link->header.verb == WRITE) {
        RULE(ep->eq, "an internal operation has failed on an endpoint with no event queue");
        ep->eq->errors++;
    }
    TAILQ_CONCAT(&link->waiting, &link->sending, in_line);
    for (struct op *op; (op = TAILQ_FIRST(&link->waiting));) {
        TAILQ_REMOVE(&link->waiting, op, in_line);
        op->header.verb == ANSWER ? drop(op) : finish(op, error);
    }
    if (link->receive)
        finish(link->receive, error);
    stall(link, false);
    LIST_REMOVE(link, in_endpoint);
    epoll_ctl(link->ep->cq->epoll, EPOLL_CTL_DEL, link->fd, NULL);
    close(link->fd);
    free(link);
}

void hang_up(struct ep *ep)
{
    while (!LIST_EMPTY(&ep->links))
        sever(LIST_FIRST(&ep->links), FI_ECANCELED);
}

static int open_socket(struct domain *domain)
{
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr = domain->ip};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && bind(fd, (struct sockaddr *)&own, sizeof own)) {
        close(fd);
        return -1;
    }
    return fd;
}

int listen_on(struct ep *ep)
{
    int fd = open_socket(ep->domain);
    if (fd < 0)
        return -FI_ENODEV;
    listen(fd, SOMAXCONN);
    getsockname(fd, (struct sockaddr *)&ep->name, &(socklen_t){sizeof ep->name});
    adopt(ep, fd, true)->listens = true;
    return 0;
}

static size_t body_len(const struct header *header)
{
    return header->verb == READ ? 0 : header->len;
}

/* Returns false if the connection has broken. */
static bool push(struct link *link)
{
    for (struct op *op; link->connected && (op = TAILQ_FIRST(&link->sending));) {
        size_t head = MIN(link->sent, sizeof op->header), body = link->sent - head, len = body_len(&op->header);
        struct iovec parts[] = {{(char *)&op->header + head, sizeof op->header - head},
                                {len ? dma_source(link->ep->domain, op->buffer) + body : NULL, len - body}};
        ssize_t sent = sendmsg(link->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
        RULE(sent >= 0 || errno != EFAULT, "a buffer is gone while it is being sent");
        if (sent < 0)
            return errno == EAGAIN;
        if ((link->sent += sent) < sizeof op->header + len)
            break;
        link->sent = 0;
        TAILQ_REMOVE(&link->sending, op, in_line);
        if (op->header.verb == ANSWER)
            drop(op);
        else if (op->header.verb == SEND)
            finish(op, 0);
        else
            TAILQ_INSERT_TAIL(&link->waiting, op, in_line);
    }
    return true;
}

static struct link *link_to(struct ep *ep, const struct sockaddr_in *to)
{
    struct link *link;
    LIST_FOREACH(link, &ep->links, in_endpoint)
        if (!memcmp(&link->to, to, sizeof *to))
            return link;
    int fd = open_socket(ep->domain);
    if (fd < 0)
        return NULL;
    /* A failure shows as an event on the socket. */
    (void)!connect(fd, (const struct sockaddr *)to, sizeof *to);
    link = adopt(ep, fd, false);
    link->to = *to;
    return link;
}

int transmit(struct ep *ep, struct op *op, const struct sockaddr_in *to)
{
    struct link *link = link_to(ep, to);
    if (!link || (!link->connected && ep->domain->profile->layered))
        return -FI_EAGAIN;
    struct op *last = TAILQ_LAST(&link->sending, ops);
    bool ordered = ep->order & FI_ORDER_SAW && op->header.verb == SEND && last && last->header.verb == WRITE;
    if (link->may_overtake && last && !ordered && !(last == TAILQ_FIRST(&link->sending) && link->sent))
        TAILQ_INSERT_BEFORE(last, op, in_line);
    else
        TAILQ_INSERT_TAIL(&link->sending, op, in_line);
    /* One that lingers goes at the next progress, if not behind the next operation. */
    link->may_overtake = !link->may_overtake && ++link->posts % 3 == 0;
    if (link->may_overtake || push(link))
        watch(link);
    else
        sever(link, FI_EIO);
    return 0;
}

static struct op *match(struct ep *ep, const struct header *header)
{
    struct op *op;
    TAILQ_FOREACH(op, &ep->receives, in_line)
        if (op->header.verb == (header->verb == SEND ? RECEIVE : RECEIVE_TAGGED) && op->header.where == header->where) {
            TAILQ_REMOVE(&ep->receives, op, in_line);
            break;
        }
    return op;
}

/* Where the arriving bytes belong, and how many fit. Asked anew at each step, since a registration may close. */
static char *target(struct link *link, size_t *room)
{
    struct header *header = &link->header;
    struct op *op = header->verb == ANSWER ? TAILQ_FIRST(&link->waiting) : link->receive;
    if (op) {
        *room = op->header.len;
        return op->buffer;
    }
    if (!header->status && link->ep->domain->profile->known_writers && !find_peer(link->ep->av, &header->from))
        header->status = FI_EHOSTUNREACH;
    char *start = header->status ? NULL : check_remote(link->ep, header);
    if (!start && !header->status)
        header->status = FI_EACCES;
    *room = start ? header->len : 0;
    return start;
}

/* `wanted` is what a read asks for, or null. */
static void answer(struct link *link, char *wanted)
{
    struct op *op = new_op(ANSWER, wanted ? link->header.len : 0);
    op->header.status = link->header.status;
    if (wanted) {
        memcpy(op->copy, dma_source(link->ep->domain, wanted), op->header.len = link->header.len);
        counters[READS]++;
    }
    TAILQ_INSERT_TAIL(&link->sending, op, in_line);
}

static void arrived(struct link *link, char *start, size_t room)
{
    struct header *header = &link->header;
    struct ep *ep = link->ep;
    if (start && body_len(header))
        dma_written(ep->domain, start, MIN(room, header->len));
    if (header->verb == ANSWER) {
        struct op *op = TAILQ_FIRST(&link->waiting);
        TAILQ_REMOVE(&link->waiting, op, in_line);
        finish(op, header->status);
        return;
    }
    if (header->verb != SEND)
        answer(link, header->verb == READ ? start : NULL);
    if (link->receive) {
        link->receive->entry.len = MIN(room, header->len);
        finish(link->receive, header->len > room ? FI_ETRUNC : 0);
        link->receive = NULL;
    } else if (start && header->has_data) {
        /* The length stays 0, since not every provider gives it. */
        struct op *landed = new_op(LANDED, 0);
        landed->ep = ep;
        landed->entry.flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
        landed->entry.data = header->data;
        finish(landed, 0);
    }
}

/* Returns false if the connection has broken. */
static bool pull(struct link *link)
{
    struct header *header = &link->header;
    for (int step = 0; step < STEPS_MAX; step++) {
        char waste[4096], *into = (char *)header + link->got;
        size_t len = sizeof *header - link->got;
        if (link->got >= sizeof *header) {
            /* A message with no receive holds up those behind it. */
            if ((header->verb == SEND || header->verb == SEND_TAGGED) && !link->receive)
                stall(link, !(link->receive = match(link->ep, header)));
            if (link->stalled)
                break;
            size_t room, done = link->got - sizeof *header;
            char *start = target(link, &room);
            if (done == body_len(header)) {
                arrived(link, start, room);
                link->got = 0;
                continue;
            }
            into = done < room ? dma_sink(start) + done : waste;
            len = MIN(header->len - done, done < room ? MIN(room - done, STEP_LEN_MAX) : sizeof waste);
        }
        ssize_t got = recv(link->fd, into, len, 0);
        RULE(got >= 0 || errno != EFAULT, "a buffer is gone while it is being received into");
        if (got <= 0)
            return got < 0 && errno == EAGAIN;
        link->got += got;
        /* No event would come for what is whole, so that must not wait for the next call. */
        if (link->got == sizeof *header + body_len(header))
            step--;
        else if (link->got > sizeof *header)
            break;
    }
    return true;
}

static void serve(struct link *link, uint32_t events)
{
    if (link->listens) {
        for (int fd; (fd = accept4(link->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;)
            adopt(link->ep, fd, true);
        return;
    }
    link->connected |= !!(events & EPOLLOUT);
    if (pull(link) && !(link->stalled && events & (EPOLLERR | EPOLLHUP)) && push(link))
        watch(link);
    else
        sever(link, FI_EIO);
}

void progress(struct cq *cq)
{
    for (struct link *next, *link = cq->new_receives ? LIST_FIRST(&cq->stalled) : NULL; link; link = next) {
        next = LIST_NEXT(link, in_stalled);
        serve(link, 0);
    }
    cq->new_receives = false;
    struct epoll_event events[EVENTS_MAX];
    for (int i = epoll_wait(cq->epoll, events, EVENTS_MAX, 0); i-- > 0;)
        if (events[i].data.ptr)
            serve(events[i].data.ptr, events[i].events);
}
