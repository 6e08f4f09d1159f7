/*
 * A stand-in for the parts of libibverbs and libefa that libfabric's efa provider calls. scripts/efa-bed preloads it,
 * and ../README.md lists its settings.
 *
 * What a real NIC keeps in its own memory is here a set of tables that all processes of a bed map. The process that
 * posts work also moves the bytes, with process_vm_readv and process_vm_writev. So, as on hardware, the target's CPU
 * takes no part.
 */
#pragma once
#define _GNU_SOURCE

#include <errno.h>
#include <infiniband/efadv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#define UNUSED __attribute__((unused))
#define CONTAINER_OF(pointer, type, field) ((type *)((char *)(pointer) - offsetof(type, field)))

enum {
    NICS_MAX = 8,
    QPS_MAX = 256, /* for each NIC */
    CQS_MAX = 512,
    PDS_MAX = 512,
    MRS_MAX = 1 << 16,
    SEND_QUEUE_MAX = 4096,
    RECEIVE_QUEUE_MAX = 32768,
    CQ_ENTRIES = 1 << 17,
    SEND_SGES_MAX = 2,
    INLINE_MAX = 32,
    MTU = 8928,
    RDMA_SIZE_MAX = 1 << 30,
    /* In a completion, in place of an address handle: the receiver has none for the sender. */
    NO_ADDRESS_HANDLE = 0xffff,
    /* This many retries mean that a send waits for a receive without end. */
    RNR_RETRY_FOREVER = 7,
};

/* Each can do what the one before it can. */
enum generation { SENDS_ONLY, WITH_RDMA_READ, WITH_RDMA_WRITE, WITH_UNSOLICITED_WRITE };

/* How work ends, in the numbers that EFA's firmware reports and libfabric decodes. */
enum status {
    NOT_YET = -1, /* ours: the work stays in the queue */
    SUCCESS = 0,
    BAD_ADDRESS_HANDLE = 4,
    BAD_LOCAL_KEY = 5,
    BAD_LENGTH = 6,
    BAD_REMOTE_ADDRESS = 7,
    BAD_REMOTE_QP = 9,
    RECEIVER_NOT_READY = 10,
    BAD_REMOTE_LENGTH = 11,
    UNRESPONSIVE_REMOTE = 13,
    UNKNOWN_PEER = 14,
};

/* ---- Shared by the processes of a bed. An entry whose `owner`, a pid, is 0 is free. */

struct shared_pd {
    pid_t owner;
    int address_handles[NICS_MAX]; /* how many lead to each NIC */
};

struct shared_mr {
    pid_t owner;
    uint32_t pd, access, key;
    uint64_t start, length;
};

struct completion {
    uint64_t id;
    uint32_t length, immediate, flags;
    uint16_t qp, source_qp, address_handle;
    uint8_t opcode, status, source_nic;
    bool unsolicited; /* it consumed no receive */
    bool discarded;   /* its queue pair has been destroyed */
};

struct shared_cq {
    pid_t owner;
    bool armed; /* the next completion wakes the channel */
    _Atomic uint32_t head, tail;
    struct completion entries[CQ_ENTRIES];
};

struct receive {
    uint64_t id;
    struct ibv_sge buffer;
};

struct shared_qp {
    pid_t owner;
    uint32_t pd, send_cq, receive_cq, qkey, rnr_retry;
    bool takes_unsolicited_writes;
    uint32_t head, tail;
    struct receive receives[RECEIVE_QUEUE_MAX];
};

struct tables {
    bool initialised;
    pthread_mutex_t lock;
    uint32_t last_key;
    struct shared_pd pds[PDS_MAX];
    struct shared_mr mrs[MRS_MAX]; /* by key, modulo MRS_MAX */
    struct shared_cq cqs[CQS_MAX];
    struct shared_qp qps[NICS_MAX][QPS_MAX];
};

/* The file `nicN` of a bed. The `rail` script and the tests know this layout. */
struct link {
    _Atomic uint64_t bytes_sent;
    _Atomic uint8_t cut;
};

/* ---- Private to a process */

struct settings {
    int nics;
    enum generation generation;
    int give_up_ms;
    bool reorder, in_order, memlock, log;
};

struct address_handle {
    struct ibv_ah verbs;
    int nic;
};

/* A send, read or write that has been posted and has not completed. */
struct work {
    struct work *next;
    struct queue_pair *qp;
    uint64_t id;
    enum ibv_wc_opcode opcode;
    double posted_ms;
    uint32_t remote_nic, remote_qp, remote_qkey, remote_key;
    uint64_t remote_address;
    bool has_immediate, is_inline;
    uint32_t immediate;
    size_t buffer_count;
    struct ibv_sge buffers[SEND_SGES_MAX];
    char inline_data[INLINE_MAX];
};

struct queue_pair {
    struct ibv_qp_ex verbs;
    struct shared_qp *shared;
    int nic;
    atomic_int free_send_slots;
    /* The work between ibv_wr_start and ibv_wr_complete. */
    struct work *batch_first, *batch_last;
    int batch_size;
};

/* state.c */
extern struct settings settings;
extern struct tables *tables;
extern struct link *links[NICS_MAX];
void join_bed(void);
void lock_tables(void);
void unlock_tables(void);
int claim_entry(void *table, size_t entry_size, int count);
struct sockaddr_un channel_address(int cq);
void *fail_with(int error);
__attribute__((noreturn)) void die(const char *why);

/* nic.c. The last two need the lock. */
void start_nic_thread(void);
double now_ms(void);
void retry_waiting_work(void);
void submit_work(struct work *first, struct work *last);
void discard_work(const struct queue_pair *qp);

/* device.c */
int nic_of(const struct ibv_context *context);
union ibv_gid gid_of(int nic);

/* memory.c. It needs the lock. */
bool is_registered(uint32_t key, uint32_t pd, uint64_t start, uint64_t length, uint32_t access);

/* completion_queue.c. The last two need the lock. */
int cq_index(const struct ibv_cq *cq);
int arm_cq(struct ibv_cq *cq, int solicited_only);
void push_completion(int cq, struct completion completion);
void discard_completions(int cq, uint32_t qp);

/* queue_pair.c */
int post_receives(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);
void free_send_slot(int nic, int qp);

/* send_queue.c */
void set_send_operations(struct ibv_qp_ex *qp);
int post_sends(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused);
