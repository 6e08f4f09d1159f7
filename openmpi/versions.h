/* All that differs between Open MPI 4.1 and 5. */
#pragma once

#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "opal/datatype/opal_convertor.h"

#if OMPI_MAJOR_VERSION == 4

#include "opal/mca/pmix/pmix.h"

#define MODEX_EVERYWHERE OPAL_PMIX_GLOBAL
#define COMMUNICATOR_ID(comm) ((comm)->c_contextid)
/* opal_convertor_need_buffers covers it. */
#define IS_ON_ACCELERATOR(convertor) false
#define INIT_PARAMETERS bool progress_threads, bool mpi_threads
#define DECLINE_ACCELERATOR_MEMORY() ((void) 0)

#elif OMPI_MAJOR_VERSION == 5

#include "opal/mca/pmix/pmix-internal.h"

#define MODEX_EVERYWHERE PMIX_GLOBAL
/* The same on all ranks, since the module does not offer the extended ids of MPI Sessions. */
#define COMMUNICATOR_ID(comm) ompi_comm_get_local_cid(comm)
#define IS_ON_ACCELERATOR(convertor) opal_convertor_on_device(convertor)
#define INIT_PARAMETERS bool progress_threads, bool mpi_threads, bool *accelerator_support
#define DECLINE_ACCELERATOR_MEMORY() (*accelerator_support = false)

#else
#error "multirail's component needs Open MPI 4.1 or 5"
#endif
