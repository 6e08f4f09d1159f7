/* Numbers the processes. Those of this job have their rank in MPI_COMM_WORLD. Strangers, which come from
 * MPI_Comm_spawn and MPI_Comm_connect, follow in the order in which this process first uses them. */
#include "shim.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STRANGERS_MAX 65536

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static opal_process_name_t strangers[STRANGERS_MAX];
static uint32_t stranger_count;

static uint32_t world_size(void)
{
    return ompi_process_info.num_procs;
}

uint32_t shim_peers_max(void)
{
    return world_size() + STRANGERS_MAX;
}

static uint32_t number_stranger(opal_process_name_t name)
{
    uint32_t at = 0;

    pthread_mutex_lock(&lock);
    /* Open MPI drops a process with its last communicator, and may meet it again. */
    while (at < stranger_count && (strangers[at].jobid != name.jobid || strangers[at].vpid != name.vpid)) {
        at++;
    }
    if (at == stranger_count && at < STRANGERS_MAX) {
        strangers[stranger_count++] = name;
    }
    pthread_mutex_unlock(&lock);
    return at < STRANGERS_MAX ? world_size() + at : MULTIRAIL_NO_PEER;
}

int shim_peer(ompi_communicator_t *comm, int rank, uint32_t *peer)
{
    ompi_proc_t *proc = ompi_comm_peer_lookup(comm, rank);
    void **cached = &proc->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_MTL];

    if (proc->super.proc_name.jobid == OMPI_PROC_MY_NAME->jobid) {
        *peer = proc->super.proc_name.vpid;
        return OMPI_SUCCESS;
    }
    /* A stranger's number is never 0, which is what a new process holds. */
    *peer = (uintptr_t) __atomic_load_n(cached, __ATOMIC_ACQUIRE);
    if (*peer == 0) {
        *peer = number_stranger(proc->super.proc_name);
        if (*peer == MULTIRAIL_NO_PEER) {
            return shim_fail(MULTIRAIL_NO_PEER, "a rank can talk to at most 65536 processes of other jobs");
        }
        __atomic_store_n(cached, (void *) (uintptr_t) *peer, __ATOMIC_RELEASE);
    }
    return OMPI_SUCCESS;
}

static opal_process_name_t name_of(uint32_t peer)
{
    opal_process_name_t in_this_job = {.jobid = OMPI_PROC_MY_NAME->jobid, .vpid = peer};
    return peer < world_size() ? in_this_job : strangers[(peer - world_size()) % STRANGERS_MAX];
}

size_t shim_address_of(uint32_t peer, uint8_t *address)
{
    opal_process_name_t name = name_of(peer);
    uint8_t *published = NULL;
    size_t len = 0;
    int status;

    OPAL_MODEX_RECV(status, &mca_mtl_multirail_component.mtl_version, &name, &published, &len);
    if (status != OPAL_SUCCESS || published == NULL || len > MULTIRAIL_ADDRESS_MAX) {
        len = 0;
    } else {
        memcpy(address, published, len);
    }
    free(published);
    return len;
}

void shim_describe_peer(uint32_t peer, char *text, size_t room)
{
    opal_process_name_t name = name_of(peer);

    if (peer < world_size()) {
        snprintf(text, room, "rank %u of MPI_COMM_WORLD", (unsigned) name.vpid);
    } else {
        snprintf(text, room, "rank %u of job %u", (unsigned) name.vpid, (unsigned) name.jobid);
    }
}
