/* Turns a failure into an MPI error code whose MPI_Error_string says what happened, and to whom. */
#include "shim.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "ompi/errhandler/errcode.h"

/* Codes cannot be freed. Later kinds of failure are plain MPI_ERR_OTHER, and are still printed. */
#define CODES_MAX 256

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int codes[CODES_MAX];
static int code_count;
static bool codes_allowed;

/* Open MPI's table of codes does not exist while the component starts. */
void shim_allow_error_codes(bool allowed)
{
    codes_allowed = allowed;
    code_count = 0;
}

static int known_code(const char *message)
{
    for (int i = 0; i < code_count; i++) {
        if (strncmp(ompi_mpi_errnum_get_string(codes[i]), message, MPI_MAX_ERROR_STRING - 1) == 0) {
            return codes[i];
        }
    }
    return MPI_SUCCESS;
}

static int new_code(const char *message)
{
    char cut[MPI_MAX_ERROR_STRING] = {0};
    int code = codes_allowed && code_count < CODES_MAX ? ompi_mpi_errcode_add(MPI_ERR_OTHER) : -1;

    if (code < 0) {
        return MPI_ERR_OTHER;
    }
    memcpy(cut, message, strnlen(message, sizeof cut - 1));
    ompi_mpi_errnum_add_string(code, cut, sizeof cut);
    return codes[code_count++] = code;
}

int shim_fail(uint32_t peer, const char *text)
{
    char who[64] = "", message[2048];
    int code;

    if (peer != MULTIRAIL_NO_PEER) {
        shim_describe_peer(peer, who, sizeof who);
    }
    snprintf(message, sizeof message, "multirail: %s%s%s", who, *who ? ": " : "", text);
    pthread_mutex_lock(&lock);
    code = known_code(message);
    if (code == MPI_SUCCESS) {
        /* The code may never reach the user: a buffered send has long returned, and a collective may swap it. */
        fprintf(stderr, "[rank %u] %s\n", (unsigned) OMPI_PROC_MY_NAME->vpid, message);
        code = new_code(message);
    }
    pthread_mutex_unlock(&lock);
    return code;
}
