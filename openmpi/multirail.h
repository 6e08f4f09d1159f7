/* The functions of the Rust half. src/ffi/mpi/abi.rs declares the same, and says what each does. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MULTIRAIL_NO_PEER UINT32_MAX
#define MULTIRAIL_ADDRESS_MAX 8192
#define MULTIRAIL_COPIED_MAX 262144

typedef struct multirail_rank multirail_rank_t;
typedef struct multirail_claim multirail_claim_t;

typedef struct {
    size_t (*address_of)(uint32_t peer, uint8_t *address);
    int (*fail)(uint32_t peer, const char *text);
    bool has_gpus;
} multirail_host_t;

typedef struct {
    uint64_t communicator;
    uint32_t peer;
    int32_t source;
    int32_t tag;
    bool any_tag;
} multirail_label_t;

typedef struct {
    void *start;
    size_t len;
    uint64_t allocation;
} multirail_gpu_t;

typedef struct {
    void *start;
    size_t len;
    bool is_watched;
    multirail_gpu_t gpu;
} multirail_memory_t;

typedef struct {
    void *request;
    size_t len;
    size_t total;
    int32_t source;
    int32_t tag;
    int error;
    bool cancelled;
} multirail_outcome_t;

_Static_assert(sizeof(multirail_label_t) == 24 && sizeof(multirail_outcome_t) == 40, "as in abi.rs");
_Static_assert(sizeof(multirail_memory_t) == 48, "as in memory.rs");

extern const struct {
    multirail_rank_t *(*start)(const multirail_host_t *host, uint32_t own, uint32_t peers, uint8_t *address,
                               size_t *address_len);
    void (*stop)(multirail_rank_t *rank);
    int (*send_now)(multirail_rank_t *rank, const multirail_label_t *label, const void *start, size_t len, bool *is_sent);
    int (*send)(multirail_rank_t *rank, const multirail_label_t *label, const multirail_memory_t *memory,
                bool synchronous, void *request);
    int (*receive)(multirail_rank_t *rank, const multirail_label_t *label, const multirail_memory_t *memory,
                   void *request);
    int (*probe)(multirail_rank_t *rank, const multirail_label_t *label, bool *found, multirail_outcome_t *outcome,
                 multirail_claim_t **claim);
    int (*receive_claimed)(multirail_rank_t *rank, multirail_claim_t *claim, const multirail_memory_t *memory,
                           void *request);
    int (*cancel)(multirail_rank_t *rank, uint64_t communicator, void *request);
    int (*discard)(multirail_rank_t *rank, uint64_t communicator);
    size_t (*unregistered_max)(multirail_rank_t *rank, bool is_local);
    bool (*reaches)(multirail_rank_t *rank, uint64_t communicator, const multirail_gpu_t *gpu);
    void (*unmapped)(multirail_rank_t *rank, const void *start, size_t len);
    size_t (*poll)(multirail_rank_t *rank, multirail_outcome_t *outcomes, size_t room);
} multirail_mpi;
