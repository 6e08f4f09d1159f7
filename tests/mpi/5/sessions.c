/* A program that never calls MPI_Init. Its ranks make unequal numbers of communicators, so their local ids differ. */
#include "../check.h"

#define COMMUNICATORS 4

static MPI_Comm from_set(MPI_Session session, const char *set, const char *tag)
{
    MPI_Group group;
    MPI_Comm comm;

    MPI_Group_from_session_pset(session, set, &group);
    MPI_Comm_create_from_group(group, tag, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Group_free(&group);
    return comm;
}

/* Sends on each communicator in one order, and receives in the other. */
static void pass_round(MPI_Comm *comms, size_t len)
{
    MPI_Request sends[COMMUNICATORS];
    uint8_t *out[COMMUNICATORS], *in = malloc(len);
    int before = (rank + ranks - 1) % ranks;

    for (int i = 0; i < COMMUNICATORS; i++) {
        out[i] = patterned(len, i * ranks + rank);
        MPI_Isend(out[i], len, MPI_BYTE, (rank + 1) % ranks, 0, comms[i], &sends[i]);
    }
    for (int i = COMMUNICATORS - 1; i >= 0; i--) {
        MPI_Recv(in, len, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, comms[i], MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, len, i * ranks + before));
    }
    MPI_Waitall(COMMUNICATORS, sends, MPI_STATUSES_IGNORE);
    for (int i = 0; i < COMMUNICATORS; i++) {
        free(out[i]);
    }
    free(in);
}

int main(void)
{
    MPI_Session session;
    MPI_Comm comms[COMMUNICATORS], own = MPI_COMM_NULL;

    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    comms[0] = from_set(session, "mpi://WORLD", "first");
    MPI_Comm_rank(comms[0], &rank);
    MPI_Comm_size(comms[0], &ranks);
    if (rank == 0) {
        own = from_set(session, "mpi://SELF", "own");
    }
    comms[1] = from_set(session, "mpi://WORLD", "second");
    MPI_Comm_dup(comms[1], &comms[2]);
    comms[3] = from_set(session, "mpi://WORLD", "freed");
    MPI_Comm_free(&comms[3]);
    comms[3] = from_set(session, "mpi://WORLD", "third");

    pass_round(comms, 8);
    pass_round(comms, MIB);
    MPI_Barrier(comms[0]);
    for (int i = 0; i < COMMUNICATORS; i++) {
        MPI_Comm_free(&comms[i]);
    }
    if (rank == 0) {
        MPI_Comm_free(&own);
    }
    MPI_Session_finalize(&session);
    printf("passed: sessions\n");
    return 0;
}
