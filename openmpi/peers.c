/* Numbers the processes. Those of this job have their rank in MPI_COMM_WORLD. Strangers, which come from
 * MPI_Comm_spawn and MPI_Comm_connect, follow in the order in which this process first uses them. */
#include "shim.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STRANGERS_MAX 65536
#define PLACES (2 * STRANGERS_MAX)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static opal_process_name_t strangers[STRANGERS_MAX];
static uint32_t stranger_count;
/* A hash table of the strangers' numbers, in which 0 is a free place. Only a writer needs the lock. */
static uint32_t numbers[PLACES];

static uint32_t world_size(void)
{
    return ompi_process_info.num_procs;
}

uint32_t shim_peers_max(void)
{
    return world_size() + STRANGERS_MAX;
}

static opal_process_name_t name_of(uint32_t peer)
{
    opal_process_name_t in_this_job = {.jobid = OMPI_PROC_MY_NAME->jobid, .vpid = peer};
    return peer < world_size() ? in_this_job : strangers[(peer - world_size()) % STRANGERS_MAX];
}

/* Gives the stranger's number, or 0 and the place where that belongs. */
static uint32_t find(opal_process_name_t name, uint32_t *place)
{
    for (*place = (name.jobid * 40503u + name.vpid) % PLACES;; *place = (*place + 1) % PLACES) {
        uint32_t peer = __atomic_load_n(&numbers[*place], __ATOMIC_ACQUIRE);
        if (peer == 0 || (name_of(peer).jobid == name.jobid && name_of(peer).vpid == name.vpid)) {
            return peer;
        }
    }
}

/* Gives 0 if there are too many. */
static uint32_t number_stranger(opal_process_name_t name)
{
    uint32_t place;

    pthread_mutex_lock(&lock);
    uint32_t peer = find(name, &place);
    if (peer == 0 && stranger_count < STRANGERS_MAX) {
        peer = world_size() + stranger_count;
        strangers[stranger_count++] = name;
        __atomic_store_n(&numbers[place], peer, __ATOMIC_RELEASE);
    }
    pthread_mutex_unlock(&lock);
    return peer;
}

int shim_peer(const ompi_proc_t *proc, uint32_t *peer)
{
    opal_process_name_t name = proc->super.proc_name;
    uint32_t place;

    if (name.jobid == OMPI_PROC_MY_NAME->jobid) {
        *peer = name.vpid;
    } else if ((*peer = find(name, &place)) == 0 && (*peer = number_stranger(name)) == 0) {
        return shim_fail(MULTIRAIL_NO_PEER, "a rank can talk to at most 65536 processes of other jobs");
    }
    return OMPI_SUCCESS;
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
