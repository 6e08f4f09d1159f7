/*
 * A stand-in for libfabric.so.1 with the providers efa, efa-direct, cxi and verbs;ofi_rxm. Each has the attributes
 * of the real one and keeps its rules, on any IPv4 interface, over TCP sockets. A call that breaks a rule aborts the
 * process. What a peer can cause, such as a stale key, is an error completion. docs/providers.md lists the rules.
 *
 * The variable STRICT_FABRIC holds any of these words:
 *   release-1.17   that version: no endpoint options, dmabuf or efa-direct
 *   release-1.22   that version, and likewise release-2.1 and release-2.5: efa's older rules for vectors and queues
 *                  On 1.22 and 2.3 cxi states an old API, and before 2.1 its wait descriptor is always ready
 *   kernel-runs    an accelerator's kernel waits for data, so freeing its memory would never return
 *   close-fails    no endpoint can be closed
 *   old-nic        EFA without ordered writes; efa emulates them, and efa-direct needs FI_RX_CQ_DATA
 *   no-hmem        built without accelerators
 *   calls-cuda     FI_OPT_CUDA_API_PERMITTED cannot be turned off
 *   memlock        registrations count against RLIMIT_MEMLOCK
 *   posted-writes  an accelerator sees a NIC's writes only once that NIC has read from one, or after strict_gpu_flush
 */
#pragma once
#define _GNU_SOURCE

#include <netinet/in.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

/* From libfabric 2, under names that clash with no release's headers. */
#define MR_DMABUF (1ULL << 40)
#define MR_NOCACHE (1ULL << 60)
enum { OPT_CUDA_API = 10, OPT_SHARED_MEMORY, OPT_MAX_MSG, OPT_MAX_TAGGED, OPT_MAX_RMA, OPT_INJECT_MSG = 16 };
enum { OPT_EMULATED_WRITE = -(0xefa << 16) + 2, OPT_ORDERED_WRITE = -(0xefa << 16) + 6 };
struct dmabuf {
    int fd;
    uint64_t offset;
    size_t len;
    char *base;
};

struct profile {
    const char *provider, *fabric;
    uint64_t caps, mode;
    int mr_mode, mr_mode_if_offered;
    uint32_t address_format;
    size_t address_len, key_size, cq_data_size, inject_max, send_max, rma_max, depth;
    unsigned tag_bits;
    bool efa, wait_fd, writedata;
    bool numbered;       /* It numbers messages for each address, and has operations of its own that can fail. */
    bool shared_memory;  /* Used for peers on this host, unless it is turned off. */
    bool known_writers;  /* RMA needs its initiator in the target's address vector. */
    bool pins_writable;  /* Whatever access is asked for. */
    bool layered;        /* ofi_rxm: FI_EAGAIN until connected, and no waiting on a queue that lost an endpoint. */
    bool cached_keys;    /* A key that it picks names the memory, so it is the same for the next registration. */
    bool reports_cancel; /* Otherwise a closing endpoint drops its work without a word. */
};

struct fabric {
    struct fid_fabric fid;
    const struct profile *profile;
    int children;
};

#define CONTEXT_BUCKETS 1021

struct domain {
    struct fid_domain fid;
    struct fabric *fabric;
    const struct profile *profile;
    struct in_addr ip;
    uint64_t caps, next_key;
    int mr_mode, children;
    atomic_flag busy;
    bool emptying; /* efa 1.22: addresses are being removed, so their vector and its endpoint may only be closed. */
    bool stale; /* efa 1.22: its lists hold a peer of an endpoint that has closed. */
    LIST_HEAD(, mr) mrs;
    LIST_HEAD(, op) contexts[CONTEXT_BUCKETS];
};

struct mr {
    struct fid_mr fid;
    LIST_ENTRY(mr) in_domain;
    struct domain *domain;
    struct ep *ep;
    char *start;
    size_t len;
    uint64_t access, key;
    int iface;
    bool enabled, uncached;
};

struct peer {
    struct sockaddr_in name;
    bool live, sent_to;
    int users;
};

struct av {
    struct fid_av fid;
    struct domain *domain;
    struct peer *peers;
    struct sockaddr_in *forgotten; /* Removed after something numbered was sent to them. */
    size_t count, forgotten_count;
    int children;
    bool was_bound;
};

struct eq {
    struct fid_eq fid;
    struct fabric *fabric;
    int errors, children;
};

TAILQ_HEAD(ops, op);

struct cq {
    struct fid_cq fid;
    struct domain *domain;
    struct ops done, failed;
    LIST_HEAD(, link) stalled;
    void *repeat; /* The context of a failure that is to be reported again. */
    int epoll, children, doomed;
    bool waitable, lost_endpoint, new_receives;
};

struct ep {
    struct fid_ep fid;
    struct domain *domain;
    struct av *av;
    struct cq *cq;
    struct eq *eq;
    struct sockaddr_in name;
    uint64_t caps, mode, order;
    struct ops receives;
    LIST_HEAD(, link) links;
    size_t sending, receiving, completions;
    int children;
    bool enabled, shared_memory, calls_cuda;
    bool doomed; /* It has lost a registration that was in use, and may only be closed. */
};

enum verb { SEND, SEND_TAGGED, WRITE, READ, ANSWER, RECEIVE, RECEIVE_TAGGED, LANDED };

struct header {
    uint32_t verb, status, has_data;
    uint64_t len, where, key, data; /* `where` is a tag or a remote address. */
    struct sockaddr_in from;
};

/* A posted operation until its completion is read, or an answer on its way. */
struct op {
    TAILQ_ENTRY(op) in_line;
    LIST_ENTRY(op) by_context;
    struct header header;
    struct ep *ep; /* Null once it has ended. */
    struct mr *mr;
    fi_addr_t peer;
    char *buffer;
    struct fi_cq_err_entry entry;
    bool marked, repeated;
    char copy[];
};

/* info.c */
extern const struct profile profiles[];
bool option(const char *word);
bool efa_before(const struct profile *profile, int major, int minor);
_Noreturn void breach(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define RULE(kept, ...) ((kept) ? (void)0 : breach(__VA_ARGS__))
#define NEW(type) ((struct type *)calloc(1, sizeof(struct type)))

/* objects.c */
struct domain *enter(struct domain *domain);
void leave(struct domain **domain);
/* Starts every call on a domain's objects. */
#define ENTER(which) __attribute__((cleanup(leave))) struct domain *entered = enter(which)
struct peer *find_peer(struct av *av, const struct sockaddr_in *name);

/* endpoint.c */
int open_endpoint(struct fid_domain *parent, struct fi_info *info, struct fid_ep **out, void *context);

/* work.c */
extern struct fi_ops_msg msg_calls;
extern struct fi_ops_tagged tagged_calls;
extern struct fi_ops_rma rma_calls;
struct op *new_op(enum verb verb, size_t room);
void finish(struct op *op, int error);
void drop(struct op *op);

/* memory.c */
extern struct fi_ops_mr mr_calls;
struct mr *check_local(struct ep *ep, const void *start, size_t len, void *descriptor, uint64_t access);
char *check_remote(struct ep *ep, const struct header *header);

/* network.c */
int listen_on(struct ep *ep);
int transmit(struct ep *ep, struct op *op, const struct sockaddr_in *to);
void progress(struct cq *cq);
void hang_up(struct ep *ep);

/* accelerator.c */
enum { GPU_PAGE = 64 << 10 };
enum counter { REGISTRATIONS, DMABUFS, READS, GPU_WRITES, ORDERED_ENDPOINTS, DOMAINS, ADDRESSES, PINNINGS, COUNTERS };
extern atomic_long counters[COUNTERS];
void *strict_gpu_view(void *address);
int iface_of(const void *address);
bool has_cuda_context(void);
void check_dmabuf(const struct dmabuf *dmabuf);
char *dma_source(struct domain *domain, char *address);
char *dma_sink(char *address);
void dma_written(struct domain *domain, char *address, size_t len);
void dma_drain(struct domain *domain);
int strict_gpu_device(const void *address);
