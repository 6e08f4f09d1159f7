/* What the files of the shim share. The shim knows Open MPI's types, and nothing of the protocol. */
#pragma once

#include "versions.h"

#include "ompi/mca/mtl/mtl.h"
#include "ompi/proc/proc.h"

#include "multirail.h"

/* buffered.c */
void shim_take_buffered_sends(void);

/* buffers.c */
typedef struct {
    multirail_memory_t memory;
    opal_convertor_t *convertor;
    /* The packed bytes, if the user's are not one run that the rails can take. */
    void *staging;
} shim_buffer_t;

/* `peer` is NULL if it is not known. Free `staging` in any case. */
int shim_prepare_send(shim_buffer_t *buffer, uint64_t communicator, const ompi_proc_t *peer);
int shim_prepare_receive(shim_buffer_t *buffer, uint64_t communicator, const ompi_proc_t *peer);
int shim_unpack(shim_buffer_t *buffer, size_t len);

/* component.c */
extern mca_mtl_base_component_t mca_mtl_multirail_component;
extern multirail_rank_t *shim_rank;

/* errors.c */
int shim_fail(uint32_t peer, const char *text);
void shim_allow_error_codes(bool allowed);

/* hooks.c */
void shim_open_hooks(void);
void shim_watch_memory(bool watches);
bool shim_is_memory_watched(void);

/* peers.c */
uint32_t shim_peers_max(void);
int shim_peer(const ompi_proc_t *proc, uint32_t *peer);
size_t shim_address_of(uint32_t peer, uint8_t *address);
void shim_describe_peer(uint32_t peer, char *text, size_t room);

/* transfer.c */
void shim_offer_transfers(mca_mtl_base_module_t *module);
int shim_progress(void);
