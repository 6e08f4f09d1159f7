/* Jobs that never end, for `multirail status --merge` to explain. */
#include "check.h"

#include <unistd.h>

static void tell_pid(void)
{
    MPI_Barrier(WORLD);
    printf("rank %d has pid %d\n", rank, (int) getpid());
    fflush(stdout);
}

/* Each rank waits for the one before it alone, so a stopped rank holds up the others in a chain. */
void a_token_circles_for_ever(void)
{
    uint8_t *bytes = patterned(MIB, 0);

    tell_pid();
    for (int turn = 0;; turn = (turn + 1) % ranks) {
        if (rank == turn) {
            MPI_Send(bytes, MIB, MPI_BYTE, (rank + 1) % ranks, 0, WORLD);
        } else if (rank == (turn + 1) % ranks) {
            MPI_Recv(bytes, MIB, MPI_BYTE, turn, 0, WORLD, MPI_STATUS_IGNORE);
        }
    }
}

void rank_1_waits_for_the_wrong_tag(void)
{
    int value = 0;

    tell_pid();
    if (rank == 0) {
        MPI_Send(&value, 1, MPI_INT, 1, 5, WORLD);
    }
    MPI_Recv(&value, 1, MPI_INT, rank == 0 ? 1 : rank - 1, 7, WORLD, MPI_STATUS_IGNORE);
}
