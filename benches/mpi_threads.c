/* Two threads of each of two ranks stream 8 B messages on communicators of their own. Rank 0 prints the microseconds
 * for each message. */
#include <mpi.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>

enum { THREADS = 2, WINDOW = 64, ROUNDS = 2000 };

static int rank;

static void *stream(void *argument)
{
    MPI_Comm comm = *(MPI_Comm *) argument;
    MPI_Request requests[WINDOW];
    uint64_t numbers[WINDOW];

    for (uint64_t first = 0; first < WINDOW * ROUNDS; first += WINDOW) {
        for (int i = 0; i < WINDOW; i++) {
            numbers[i] = rank == 0 ? first + i : UINT64_MAX;
            if (rank == 0) {
                MPI_Isend(&numbers[i], 1, MPI_UINT64_T, 1, 0, comm, &requests[i]);
            } else {
                MPI_Irecv(&numbers[i], 1, MPI_UINT64_T, 0, 0, comm, &requests[i]);
            }
        }
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < WINDOW; i++) {
            if (numbers[i] != first + i) {
                fprintf(stderr, "message %lu is wrong\n", (unsigned long) (first + i));
                MPI_Abort(comm, 1);
            }
        }
    }
    return NULL;
}

int main(int count, char **arguments)
{
    MPI_Comm comms[THREADS];
    pthread_t threads[THREADS];
    int level;

    MPI_Init_thread(&count, &arguments, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 0; i < THREADS; i++) {
        MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
        MPI_Barrier(comms[i]);
    }
    double start = MPI_Wtime();
    for (int i = 0; i < THREADS; i++) {
        pthread_create(&threads[i], NULL, stream, &comms[i]);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        printf("%f\n", (MPI_Wtime() - start) * 1e6 / (THREADS * WINDOW * ROUNDS));
    }
    return MPI_Finalize();
}
