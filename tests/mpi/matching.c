/* MPI's rules, between ranks 0 and 1. The stock OFI MTL of Open MPI 4.1 breaks those of synchronous sends,
 * cancelled sends, restarted buffered sends and lower bounds. */
#include "check.h"

/* Empty, eager and striped. */
static const int sizes[] = {0, 8, 3 * MIB + 5};
#define EACH_SIZE(size) for (int at = 0, size; at < 3 && (size = sizes[at], true); at++)

enum { DATA, SIGNAL };

static bool was_cancelled(MPI_Request *request)
{
    MPI_Status status;
    int cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

void synchronous_send_completes_through_a_matched_probe(void)
{
    EACH_SIZE(size) {
        uint8_t *bytes = patterned(size, rank);
        MPI_Request request;
        MPI_Message message;
        MPI_Status status;
        int done;
        if (rank == 0) {
            MPI_Issend(bytes, size, MPI_BYTE, 1, DATA, WORLD, &request);
            MPI_Recv(NULL, 0, MPI_BYTE, 1, SIGNAL, WORLD, &status);
            MPI_Test(&request, &done, &status);
            CHECK(!done);
            MPI_Send(NULL, 0, MPI_BYTE, 1, SIGNAL, WORLD);
            MPI_Wait(&request, &status);
        } else if (rank == 1) {
            /* The message is here, and a plain probe does not match it. */
            MPI_Probe(0, DATA, WORLD, &status);
            MPI_Sendrecv(NULL, 0, MPI_BYTE, 0, SIGNAL, NULL, 0, MPI_BYTE, 0, SIGNAL, WORLD, &status);
            MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, &status);
            CHECK(status.MPI_SOURCE == 0 && status.MPI_TAG == DATA && count_of(&status) == size);
            MPI_Mrecv(bytes, size, MPI_BYTE, &message, &status);
            CHECK(message == MPI_MESSAGE_NULL && count_of(&status) == size && has_pattern(bytes, size, 0));
        }
        free(bytes);
    }
}

void unmatched_requests_can_be_cancelled(void)
{
    EACH_SIZE(size) {
        uint8_t *bytes = patterned(size, rank);
        MPI_Request request;
        int found;
        if (rank == 0) {
            MPI_Issend(bytes, size, MPI_BYTE, 1, DATA, WORLD, &request);
            CHECK(was_cancelled(&request));
        }
        MPI_Barrier(WORLD);
        MPI_Iprobe(0, DATA, WORLD, &found, MPI_STATUS_IGNORE);
        CHECK(!found);
        MPI_Irecv(bytes, size, MPI_BYTE, MPI_ANY_SOURCE, DATA, WORLD, &request);
        CHECK(was_cancelled(&request) && has_pattern(bytes, size, rank));
        MPI_Barrier(WORLD);
        free(bytes);
    }
}

/* Its request is complete at once, so the status says "not cancelled", and that has to be true. */
void cancelled_buffered_send_still_arrives(void)
{
    int size = MIB, room = size + MPI_BSEND_OVERHEAD + 4096;
    uint8_t *bytes = patterned(size, rank), *buffer = malloc(room);
    MPI_Request request;

    MPI_Buffer_attach(buffer, room);
    if (rank == 0) {
        MPI_Ibsend(bytes, size, MPI_BYTE, 1, DATA, WORLD, &request);
        CHECK(!was_cancelled(&request));
    }
    MPI_Barrier(WORLD);
    if (rank == 1) {
        MPI_Recv(bytes, size, MPI_BYTE, 0, DATA, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(bytes, size, 0));
    }
    MPI_Buffer_detach(&buffer, &room);
    free(buffer);
    free(bytes);
}

/* The first restart comes after the last message has gone, and the second while it waits. */
void restarted_buffered_send_carries_the_new_bytes(void)
{
    int size = MIB, room = 4 * size;
    uint8_t *bytes = malloc(size), *buffer = malloc(room);
    MPI_Request request;

    MPI_Buffer_attach(buffer, room);
    MPI_Bsend_init(bytes, size / sizeof(int), MPI_INT, 1, DATA, WORLD, &request);
    for (int round = 0, received = 0; round < 3; round++) {
        if (rank == 0) {
            uint8_t *fresh = patterned(size, round);
            memcpy(bytes, fresh, size);
            free(fresh);
            MPI_Start(&request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        for (; rank == 1 && round != 1 && received <= round; received++) {
            MPI_Recv(bytes, size, MPI_BYTE, 0, DATA, WORLD, MPI_STATUS_IGNORE);
            CHECK(has_pattern(bytes, size, received));
        }
        MPI_Barrier(WORLD);
    }
    MPI_Request_free(&request);
    MPI_Buffer_detach(&buffer, &room);
    free(buffer);
    free(bytes);
}

/* `count` ints, the first at `first` and the others `stride` apart, go by each kind of call. */
static void exchange_ints(int first, int stride, int count)
{
    int span = first + stride * count, one = 1, *ints = malloc(span * sizeof(int));
    MPI_Aint offset = first * sizeof(int);
    MPI_Datatype run, type;
    MPI_Request persistent, request;

    MPI_Type_vector(count, 1, stride, MPI_INT, &run);
    MPI_Type_create_hindexed(1, &one, &offset, run, &type);
    MPI_Type_commit(&type);
    if (rank == 0) {
        MPI_Send_init(ints, 1, type, 1, DATA, WORLD, &persistent);
    } else {
        MPI_Recv_init(ints, 1, type, 0, DATA, WORLD, &persistent);
    }
    for (int round = 0; round < 4; round++) {
        for (int at = 0; at < span; at++) {
            ints[at] = rank == 0 ? at * 4 + round : -1;
        }
        if (round < 2) {
            MPI_Start(&persistent);
            MPI_Wait(&persistent, MPI_STATUS_IGNORE);
        } else if (rank == 1) {
            MPI_Recv(ints, 1, type, 0, DATA, WORLD, MPI_STATUS_IGNORE);
        } else if (round == 2) {
            MPI_Send(ints, 1, type, 1, DATA, WORLD);
        } else {
            MPI_Isend(ints, 1, type, 1, DATA, WORLD, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        for (int at = 0; at < span && rank == 1; at++) {
            CHECK(ints[at] == (at >= first && (at - first) % stride == 0 ? at * 4 + round : -1));
        }
    }
    MPI_Request_free(&persistent);
    MPI_Type_free(&type);
    MPI_Type_free(&run);
    free(ints);
}

void lower_bounds_and_gaps_are_honoured(void)
{
    for (int stride = 1; stride <= 3 && rank < 2; stride += 2) {
        exchange_ints(5, stride, 7);
        exchange_ints(5, stride, 100000);
    }
}

void truncation_is_reported(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    EACH_SIZE(size) {
        uint8_t *bytes = patterned(size + 3, rank), beyond[3];
        MPI_Status status;
        memcpy(beyond, bytes + size, 3);
        if (rank == 0) {
            CHECK(MPI_Send(bytes, size + 3, MPI_BYTE, 1, DATA, WORLD) == MPI_SUCCESS);
        } else if (rank == 1) {
            CHECK(MPI_Recv(bytes, size, MPI_BYTE, 0, DATA, WORLD, &status) == MPI_ERR_TRUNCATE);
            CHECK(count_of(&status) == size && has_pattern(bytes, size, 0) && memcmp(beyond, bytes + size, 3) == 0);
        }
        free(bytes);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* With the highest tags, and ranks that differ from those of the world. */
void small_messages_do_not_overtake_large_ones(void)
{
    enum { MESSAGES = 12 };
    uint8_t *bytes[MESSAGES];
    MPI_Request requests[MESSAGES];
    MPI_Status status;
    MPI_Comm reversed;
    int *tag_max, found;

    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &tag_max, &found);
    CHECK(found && *tag_max == INT32_MAX);
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    for (int i = 0; i < MESSAGES; i++) {
        int size = sizes[2 - i % 3];
        bytes[i] = patterned(size, rank * 100 + i);
        requests[i] = MPI_REQUEST_NULL;
        if (rank == 0) {
            MPI_Isend(bytes[i], size, MPI_BYTE, ranks - 2, *tag_max - i, reversed, &requests[i]);
        } else if (rank == 1) {
            MPI_Recv(bytes[i], size, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, &status);
            CHECK(status.MPI_SOURCE == ranks - 1 && status.MPI_TAG == *tag_max - i && has_pattern(bytes[i], size, i));
        }
    }
    MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < MESSAGES; i++) {
        free(bytes[i]);
    }
    MPI_Comm_free(&reversed);
}

/* The two jobs both have a rank 0. */
void spawned_processes_are_reached(void)
{
    char *child_arguments[] = {(char *) __func__, NULL};
    MPI_Comm parent, both, merged;
    int place, count;

    MPI_Comm_get_parent(&parent);
    both = parent;
    if (parent == MPI_COMM_NULL) {
        MPI_Comm_spawn(program, child_arguments, 2, MPI_INFO_NULL, 0, WORLD, &both, MPI_ERRCODES_IGNORE);
    }
    MPI_Intercomm_merge(both, parent != MPI_COMM_NULL, &merged);
    MPI_Comm_rank(merged, &place);
    MPI_Comm_size(merged, &count);
    for (int step = 0; step < count; step++) {
        int to = (place + step) % count, from = (place + count - step) % count;
        uint8_t *bytes = patterned(MIB, place);
        MPI_Sendrecv_replace(bytes, MIB, MPI_BYTE, to, DATA, from, DATA, merged, MPI_STATUS_IGNORE);
        CHECK(has_pattern(bytes, MIB, from));
        free(bytes);
    }
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&both);
}
