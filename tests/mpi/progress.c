/* What a rank may count on though it never waits, or leaves messages behind. Between ranks 0 and 1. */
#include "check.h"

#include <malloc.h>
#include <unistd.h>

void buffered_sends_alone_get_their_space_back(void)
{
    enum { LEN = 400, HELD = 4, ROOM = HELD * (LEN + MPI_BSEND_OVERHEAD) };
    uint8_t *bytes = patterned(LEN, 0);
    void *space = malloc(ROOM);
    MPI_Request request;
    int room;

    MPI_Buffer_attach(space, ROOM);
    MPI_Barrier(WORLD);
    for (int i = 0; i < 20 * HELD; i++) {
        if (rank == 0 && i % 2 == 0) {
            MPI_Bsend(bytes, LEN, MPI_BYTE, 1, 0, WORLD);
        } else if (rank == 0) {
            MPI_Ibsend(bytes, LEN, MPI_BYTE, 1, 0, WORLD, &request);
            MPI_Request_free(&request);
        } else if (rank == 1) {
            MPI_Recv(bytes, LEN, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK(has_pattern(bytes, LEN, 0));
        }
        usleep(2000);
    }
    MPI_Buffer_detach(&space, &room);
    free(space);
    free(bytes);
}

void freed_requests_do_not_pile_up(void)
{
    size_t before = mallinfo2().uordblks;
    MPI_Request request;
    static int nothing;

    /* Kept, these would take over 100 MB. */
    for (int i = 0; i < 100000; i++) {
        MPI_Irecv(&nothing, 0, MPI_INT, 0, 0, MPI_COMM_SELF, &request);
        MPI_Request_free(&request);
        MPI_Isend(&nothing, 0, MPI_INT, 0, 0, MPI_COMM_SELF, &request);
        MPI_Request_free(&request);
    }
    CHECK(mallinfo2().uordblks < before + 30 * MIB);
}

void leftover_messages_do_not_reach_a_new_communicator(void)
{
    for (int round = 0; round < 3; round++) {
        int value = round;
        MPI_Comm comm;
        MPI_Comm_dup(WORLD, &comm);
        for (int i = 0; i < 3 && rank == 0; i++) {
            MPI_Send(&value, 1, MPI_INT, 1, 0, comm);
        }
        if (rank == 1) {
            MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, MPI_STATUS_IGNORE);
            CHECK(value == round);
        }
        MPI_Comm_free(&comm);
    }
}

void both_ranks_can_send_up_to_the_eager_limit_before_they_receive(void)
{
    int limit = getenv("MULTIRAIL_EAGER_LIMIT") ? atoi(getenv("MULTIRAIL_EAGER_LIMIT")) : 16384;

    for (int len = limit; len > 0 && rank < 2; len -= 1021) {
        uint8_t *bytes = patterned(len, rank);
        MPI_Send(bytes, len, MPI_BYTE, !rank, 0, WORLD);
        MPI_Recv(bytes, len, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(bytes, len, !rank));
        free(bytes);
    }
}
