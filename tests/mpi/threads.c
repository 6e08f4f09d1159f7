/* Several threads of every rank pass messages round the ring at once. */
#include "check.h"

#include <pthread.h>

enum { THREADS = 4, ROUNDS = 120 };

typedef struct {
    pthread_t thread;
    int index;
    MPI_Comm own;
} worker_t;

static int size_in(int round)
{
    static const int sizes[] = {0, 8, 1000, 8192, 8193, 70000, 300001};
    return sizes[round % 7];
}

static unsigned seed_of(int sender, int thread, int round)
{
    return (sender * THREADS + thread) * ROUNDS + round;
}

/* A cancel races with the message, and with other threads that poll. It must arrive exactly once. */
static void receive_despite_cancel(uint8_t *bytes, int size, int from, int tag, MPI_Comm comm, MPI_Status *status)
{
    MPI_Request request;
    int cancelled;

    MPI_Irecv(bytes, size, MPI_BYTE, from, tag, comm, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, status);
    MPI_Test_cancelled(status, &cancelled);
    if (cancelled) {
        MPI_Recv(bytes, size, MPI_BYTE, from, tag, comm, status);
    }
}

static void *work(void *argument)
{
    const worker_t *worker = argument;
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks, tag = worker->index;

    for (int round = 0; round < ROUNDS; round++) {
        /* Half of the traffic shares one communicator, where only the tags keep the threads apart. */
        MPI_Comm comm = round % 2 ? WORLD : worker->own;
        int size = size_in(round), sum;
        uint8_t *out = patterned(size, seed_of(rank, tag, round)), *in = calloc(size + 1, 1);
        MPI_Request send;
        MPI_Message message;
        MPI_Status status;

        (round % 5 ? MPI_Isend : MPI_Issend)(out, size, MPI_BYTE, next, tag, comm, &send);
        if (round % 3 == 0) {
            MPI_Recv(in, size, MPI_BYTE, MPI_ANY_SOURCE, tag, comm, &status);
        } else if (round % 3 == 1) {
            MPI_Mprobe(previous, tag, comm, &message, &status);
            MPI_Mrecv(in, size, MPI_BYTE, &message, &status);
        } else {
            receive_despite_cancel(in, size, previous, tag, comm, &status);
        }
        CHECK(status.MPI_SOURCE == previous && status.MPI_TAG == tag && count_of(&status) == size);
        CHECK(has_pattern(in, size, seed_of(previous, tag, round)));
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        if (round % 10 == 0) {
            MPI_Allreduce(&round, &sum, 1, MPI_INT, MPI_SUM, worker->own);
            CHECK(sum == round * ranks);
        }
        free(out);
        free(in);
    }
    return NULL;
}

void threads_exchange_at_once(void)
{
    worker_t workers[THREADS];

    for (int i = 0; i < THREADS; i++) {
        workers[i].index = i;
        MPI_Comm_dup(WORLD, &workers[i].own);
    }
    for (int i = 0; i < THREADS; i++) {
        CHECK(pthread_create(&workers[i].thread, NULL, work, &workers[i]) == 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(workers[i].thread, NULL);
    }
    for (int i = 0; i < THREADS; i++) {
        MPI_Comm_free(&workers[i].own);
    }
}
