/* Two threads of one rank send themselves 8 B messages on communicators of their own, so that on two cores they contend
 * for nothing but the transport. It prints the microseconds for each message. */
#include <mpi.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>

enum { THREADS = 2, WINDOW = 64, ROUNDS = 5000 };

static void *stream(void *argument)
{
    MPI_Comm comm = *(MPI_Comm *) argument;
    MPI_Request requests[2 * WINDOW];
    uint64_t sent[WINDOW], received[WINDOW];

    for (uint64_t first = 1; first <= WINDOW * ROUNDS; first += WINDOW) {
        for (int i = 0; i < WINDOW; i++) {
            sent[i] = first + i;
            received[i] = 0;
            MPI_Irecv(&received[i], 1, MPI_UINT64_T, 0, 0, comm, &requests[2 * i]);
            MPI_Isend(&sent[i], 1, MPI_UINT64_T, 0, 0, comm, &requests[2 * i + 1]);
        }
        MPI_Waitall(2 * WINDOW, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < WINDOW; i++) {
            if (received[i] != first + i) {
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
    for (int i = 0; i < THREADS; i++) {
        MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
    }
    double start = MPI_Wtime();
    for (int i = 0; i < THREADS; i++) {
        pthread_create(&threads[i], NULL, stream, &comms[i]);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
    printf("%f\n", (MPI_Wtime() - start) * 1e6 / (THREADS * WINDOW * ROUNDS));
    return MPI_Finalize();
}
