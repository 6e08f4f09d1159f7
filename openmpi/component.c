/* The component's life: selection, start and end. */
#include "shim.h"

#include <stdio.h>
#include <string.h>

#include "opal/runtime/opal_progress.h"

multirail_rank_t *shim_rank;

/* Below ob1's 20, so that naming this MTL is not enough to displace that PML. */
#define DEFAULT_PRIORITY 15
static int priority = DEFAULT_PRIORITY;

static bool has_freed_a_comm;

/* Peers are looked up at first use, so there is nothing to do as they come and go. */
static int ignore_procs(mca_mtl_base_module_t *mtl, size_t count, ompi_proc_t **procs)
{
    return OMPI_SUCCESS;
}

static int del_comm(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm)
{
    __atomic_store_n(&has_freed_a_comm, true, __ATOMIC_RELAXED);
    return OMPI_SUCCESS;
}

/* The first communicator comes when the PML has been chosen. One whose id may have been another's comes before the
 * barrier that opens it to sends, so messages that bear its id were left over by one that has been freed. */
static int add_comm(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm)
{
    shim_take_buffered_sends();
    if (!HAS_VALID_ID(comm)) {
        return shim_fail(MULTIRAIL_NO_PEER, "the launcher has given a communicator an id that does not fit 64 bits");
    } else if (comm != MPI_COMM_WORLD && HAS_REUSED_ID(comm) && __atomic_load_n(&has_freed_a_comm, __ATOMIC_RELAXED)) {
        return multirail_mpi.discard(shim_rank, COMMUNICATOR_ID(comm));
    }
    return OMPI_SUCCESS;
}

static int stop(void)
{
    shim_watch_memory(false);
    if (shim_rank != NULL) {
        opal_progress_unregister(shim_progress);
        shim_allow_error_codes(false);
        multirail_mpi.stop(shim_rank);
        shim_rank = NULL;
    }
    return OMPI_SUCCESS;
}

static int finalize(mca_mtl_base_module_t *mtl)
{
    return stop();
}

static mca_mtl_base_module_t module = {
    .mtl_max_contextid = INT_MAX,
    .mtl_max_tag = INT_MAX,
    .mtl_flags = MODULE_FLAGS,
    .mtl_add_procs = ignore_procs,
    .mtl_del_procs = ignore_procs,
    .mtl_add_comm = add_comm,
    .mtl_del_comm = del_comm,
    .mtl_finalize = finalize,
};

static mca_mtl_base_module_t *start(INIT_PARAMETERS)
{
    const multirail_host_t host = {.address_of = shim_address_of, .fail = shim_fail, .has_gpus = HAS_GPUS()};
    uint8_t address[MULTIRAIL_ADDRESS_MAX];
    size_t len;
    int status;

    ANNOUNCE_GPUS(host.has_gpus);
    shim_open_hooks();
    shim_rank = multirail_mpi.start(&host, OMPI_PROC_MY_NAME->vpid, shim_peers_max(), address, &len);
    if (shim_rank == NULL) {
        return NULL;
    }
    OPAL_MODEX_SEND(status, MODEX_EVERYWHERE, &mca_mtl_multirail_component.mtl_version, address, len);
    if (status != OPAL_SUCCESS || opal_progress_register(shim_progress) != OPAL_SUCCESS) {
        shim_fail(MULTIRAIL_NO_PEER, "Open MPI did not take this rank's address or its progress function");
        stop();
        return NULL;
    }
    shim_allow_error_codes(true);
    shim_watch_memory(true);
    return &module;
}

/* Whether the job names it: in the `mtl` parameter, or by giving it a priority. */
static bool is_asked_for(void)
{
    const char **names = NULL;

    mca_base_var_get_value(mca_base_var_find("ompi", "mtl", NULL, NULL), &names, NULL, NULL);
    return priority != DEFAULT_PRIORITY || (names && *names && **names != '^' && strstr(*names, "multirail"));
}

static int query(mca_base_module_t **offered, int *offered_priority)
{
    if (!is_asked_for()) {
        *offered = NULL;
        return OMPI_ERR_NOT_AVAILABLE;
    }
    shim_offer_transfers(&module);
    *offered = (mca_base_module_t *) &module;
    *offered_priority = priority;
    return OMPI_SUCCESS;
}

/* Open MPI calls this first. Nothing later is safe in another major version, whose structures differ. */
static int register_parameters(void)
{
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int len, major = 0;

    PMPI_Get_library_version(version, &len);
    if (sscanf(version, "Open MPI v%d", &major) != 1 || major != OMPI_MAJOR_VERSION) {
        if (is_asked_for()) {
            fprintf(stderr, "multirail: this component was built for Open MPI %d, and the job runs on %d: build it again "
                    "with MPICC set to this job's mpicc\n", OMPI_MAJOR_VERSION, major);
        }
        return OMPI_ERR_NOT_AVAILABLE;
    }
    if (OBJ_CLASS(ompi_communicator_t)->cls_sizeof != sizeof(ompi_communicator_t) ||
        OBJ_CLASS(ompi_request_t)->cls_sizeof != sizeof(ompi_request_t) ||
        OBJ_CLASS(opal_convertor_t)->cls_sizeof != sizeof(opal_convertor_t)) {
        if (is_asked_for()) {
            fprintf(stderr, "multirail: this component was built for an Open MPI whose structures differ from this job's: "
                    "build it again with MPICC set to this job's mpicc\n");
        }
        return OMPI_ERR_NOT_AVAILABLE;
    }
    mca_base_component_var_register(&mca_mtl_multirail_component.mtl_version, "priority",
                                    "Priority of the multirail MTL", MCA_BASE_VAR_TYPE_INT, NULL, 0, 0,
                                    OPAL_INFO_LVL_9, MCA_BASE_VAR_SCOPE_READONLY, &priority);
    return OMPI_SUCCESS;
}

mca_mtl_base_component_t mca_mtl_multirail_component = {
    .mtl_version = {
        MCA_MTL_BASE_VERSION_2_0_0,
        .mca_component_name = "multirail",
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION),
        .mca_close_component = stop,
        .mca_query_component = query,
        .mca_register_component_params = register_parameters,
    },
    .mtl_init = start,
};
