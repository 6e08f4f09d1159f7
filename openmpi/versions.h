/* All that differs between the major versions of Open MPI. */
#pragma once

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "opal/datatype/opal_convertor.h"

#if OMPI_MAJOR_VERSION == 4

#include "opal/mca/pmix/pmix.h"

#define MODEX_EVERYWHERE OPAL_PMIX_GLOBAL
#define MODULE_FLAGS 0
#define COMMUNICATOR_ID(comm) ((comm)->c_contextid)
#define HAS_VALID_ID(comm) true
#define HAS_REUSED_ID(comm) true
#define INIT_PARAMETERS bool progress_threads, bool mpi_threads
/* Its GPU memory is always packed: opal_convertor_need_buffers covers it. */
#define HAS_GPUS() false
#define ANNOUNCE_GPUS(has_gpus) ((void) 0)
#define IS_ON_GPU(convertor) false
#define FIND_ALLOCATION(start, allocation) false

#elif OMPI_MAJOR_VERSION == 5 || OMPI_MAJOR_VERSION == 6

#include "opal/mca/accelerator/base/base.h"
#include "opal/mca/pmix/pmix-internal.h"

#define MODEX_EVERYWHERE PMIX_GLOBAL
#define MODULE_FLAGS MCA_MTL_BASE_FLAG_SUPPORTS_EXT_CID
/* A communicator that is made from a group, as in MPI Sessions, has another index on each rank. The launcher gives it an
 * id in two parts, which is never used again. Each part has 32 bits in practice, and the first is not 0. */
#define COMMUNICATOR_ID(comm) \
    (OMPI_COMM_IS_GLOBAL_INDEX(comm) ? (uint64_t) ompi_comm_get_local_cid(comm) \
                                     : (comm)->c_contextid.cid_base << 32 | (comm)->c_contextid.cid_sub.u64)
#define HAS_VALID_ID(comm) \
    (OMPI_COMM_IS_GLOBAL_INDEX(comm) || \
     ((comm)->c_contextid.cid_base - 1 < UINT32_MAX && (comm)->c_contextid.cid_sub.u64 <= UINT32_MAX))
#define HAS_REUSED_ID(comm) OMPI_COMM_IS_GLOBAL_INDEX(comm)
#define INIT_PARAMETERS bool progress_threads, bool mpi_threads, bool *accelerator_support
#define HAS_GPUS() (strcmp(opal_accelerator_base_selected_component.base_version.mca_component_name, "null") != 0)
#define ANNOUNCE_GPUS(has_gpus) (*accelerator_support = (has_gpus))
#define IS_ON_GPU(convertor) opal_convertor_on_device(convertor)
#define FIND_ALLOCATION(start, allocation) \
    (opal_accelerator.get_buffer_id(MCA_ACCELERATOR_NO_DEVICE_ID, start, allocation) == OPAL_SUCCESS)

#else
#error "multirail's component needs Open MPI 4.1, 5 or 6"
#endif

#if OMPI_MAJOR_VERSION < 6
#define FREE_BUFFERED_SPACE(comm, space) mca_pml_base_bsend_request_free(space)
#else
#define FREE_BUFFERED_SPACE(comm, space) mca_pml_base_bsend_request_free(comm, space)
#endif
