/* Protection domains, and the address handles in them. */
#include "fake_efa.h"

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    lock_tables();
    int index = claim_entry(tables->pds, sizeof *tables->pds, PDS_MAX);
    if (index >= 0)
        memset(tables->pds[index].address_handles, 0, sizeof tables->pds[index].address_handles);
    unlock_tables();
    if (index < 0)
        return fail_with(ENOMEM);
    struct ibv_pd *pd = malloc(sizeof *pd);
    *pd = (struct ibv_pd){.context = context, .handle = index};
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    lock_tables();
    tables->pds[pd->handle].owner = 0;
    unlock_tables();
    free(pd);
    return 0;
}

static void count_address_handle(const struct address_handle *handle, int change) {
    lock_tables();
    tables->pds[handle->verbs.handle].address_handles[handle->nic] += change;
    unlock_tables();
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attributes) {
    for (int nic = 0; nic < NICS_MAX; nic++) {
        if (memcmp(attributes->grh.dgid.raw, gid_of(nic).raw, sizeof(union ibv_gid)))
            continue;
        struct address_handle *handle = malloc(sizeof *handle);
        *handle = (struct address_handle){{.context = pd->context, .pd = pd, .handle = pd->handle}, nic};
        count_address_handle(handle, 1);
        return &handle->verbs;
    }
    return fail_with(EINVAL);
}

int ibv_destroy_ah(struct ibv_ah *handle) {
    count_address_handle((struct address_handle *)handle, -1);
    free(handle);
    return 0;
}

/* A handle's number is that of the NIC that it leads to. */
int efadv_query_ah(struct ibv_ah *handle, struct efadv_ah_attr *attributes, UNUSED uint32_t size) {
    attributes->ahn = ((struct address_handle *)handle)->nic;
    return 0;
}
