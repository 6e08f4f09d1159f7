/* Jobs of two ranks in which something breaks. */
#include "check.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

static void check_names_rank_1(int code, int pid)
{
    char text[MPI_MAX_ERROR_STRING], process[32];
    int len, class;

    MPI_Error_class(code, &class);
    MPI_Error_string(code, text, &len);
    printf("the error is: %s\n", text);
    snprintf(process, sizeof process, "pid %d", pid);
    CHECK(class == MPI_ERR_OTHER && strstr(text, "rank 1 of MPI_COMM_WORLD") && strstr(text, process));
}

/* Rank 0 has a receive and a large send open when rank 1 goes. No job can finalize after that. */
static void lose_peer(int signal, const char *name)
{
    uint8_t *bytes = patterned(MIB, 0);
    MPI_Request receive, send;
    int pid = getpid(), unsent;

    MPI_Bcast(&pid, 1, MPI_INT, 1, WORLD);
    if (rank == 1) {
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        raise(signal);
        pause();
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Irecv(&unsent, 1, MPI_INT, 1, 1, WORLD, &receive);
    MPI_Isend(bytes, MIB, MPI_BYTE, 1, 1, WORLD, &send);
    MPI_Send(NULL, 0, MPI_BYTE, 1, 0, WORLD);
    check_names_rank_1(MPI_Wait(&receive, MPI_STATUS_IGNORE), pid);
    check_names_rank_1(MPI_Wait(&send, MPI_STATUS_IGNORE), pid);
    check_names_rank_1(MPI_Ssend(bytes, 8, MPI_BYTE, 1, 2, WORLD), pid);
    printf("passed: %s\n", name);
    fflush(stdout);
    if (signal == SIGSTOP) {
        kill(pid, SIGKILL);
    }
    _exit(0);
}

void killed_peer_is_named(void)
{
    lose_peer(SIGKILL, __func__);
}

void frozen_peer_is_named(void)
{
    lose_peer(SIGSTOP, __func__);
}

static void die(int unused)
{
    raise(SIGKILL);
}

/* For ranks that share memory. Rank 1 dies when the copy reaches the middle of its buffer. */
static void lose_peer_in_mid_copy(bool is_sender, const char *name)
{
    size_t len = 8 * MIB;
    uint8_t *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int pid = getpid();

    MPI_Bcast(&pid, 1, MPI_INT, 1, WORLD);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    /* By then the ranks have left the rails. */
    for (int i = 0; i < 20; i++) {
        usleep(5000);
        MPI_Barrier(WORLD);
    }
    if (rank == 1) {
        memset(bytes, 1, len);
        mprotect(bytes + len / 2, 4096, PROT_NONE);
        signal(SIGSEGV, die);
    }
    int code = (rank == 1) == is_sender ? MPI_Send(bytes, len, MPI_BYTE, 1 - rank, 0, WORLD)
                                        : MPI_Recv(bytes, len, MPI_BYTE, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(rank == 0 && bytes[len / 2 - 1] == is_sender && bytes[len / 2] == 0);
    check_names_rank_1(code, pid);
    printf("passed: %s\n", name);
    fflush(stdout);
    _exit(0);
}

void sender_that_dies_in_mid_copy_is_named(void)
{
    lose_peer_in_mid_copy(true, __func__);
}

void receiver_that_dies_in_mid_copy_is_named(void)
{
    lose_peer_in_mid_copy(false, __func__);
}

/* For ranks that disagree on contexts, so that every send between them is refused at once. They cannot finalize. */
void refused_buffered_send_gives_its_space_back(void)
{
    int size = MIB + 2 * MPI_BSEND_OVERHEAD, other = 1 - rank;
    void *space = malloc(size), *bytes = patterned(MIB, 0);
    MPI_Request request;

    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Buffer_attach(space, size);
    CHECK(MPI_Bsend(bytes, MIB, MPI_BYTE, other, 0, WORLD) != MPI_SUCCESS);
    CHECK(MPI_Bsend(NULL, 0, MPI_BYTE, other, 0, WORLD) != MPI_SUCCESS);
    CHECK(MPI_Ibsend(bytes, MIB, MPI_BYTE, other, 0, WORLD, &request) != MPI_SUCCESS);
    /* There is room for only one message. */
    CHECK(MPI_Bsend(bytes, MIB, MPI_BYTE, rank, 0, WORLD) == MPI_SUCCESS);
    CHECK(MPI_Recv(memset(bytes, 0, MIB), MIB, MPI_BYTE, rank, 0, WORLD, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    CHECK(has_pattern(bytes, MIB, 0));
    alarm(30);
    MPI_Buffer_detach(&space, &size);
    printf("passed: %s\n", __func__);
    fflush(stdout);
    _exit(0);
}

/* Between namespaces the arguments are railbed's path and the bed's name. The efa and verbs beds need none. */
static const char *rail_command(const char *verb, int rail)
{
    static char command[4096];

    if (arguments[0] == NULL) {
        snprintf(command, sizeof command, "rail %s %d", verb, rail);
    } else if (strcmp(verb, "sent") == 0) {
        snprintf(command, sizeof command, "cat /sys/class/net/rail%d/statistics/tx_bytes", rail);
    } else {
        snprintf(command, sizeof command, "'%s' %s %s %d", arguments[0], verb, arguments[1], rail);
    }
    return command;
}

/* Only rank 0 counts. */
static size_t bytes_sent(int rail)
{
    size_t count = 0;

    if (rank == 0) {
        FILE *output = popen(rail_command("sent", rail), "r");
        CHECK(output != NULL && fscanf(output, "%zu", &count) == 1 && pclose(output) == 0);
    }
    return count;
}

/* Both ways at once, with small and medium messages behind the large one. Rank 0 runs `command` meanwhile. */
static void swap(const char *command)
{
    enum { MEDIUM = 150000 };
    static uint8_t medium[MEDIUM];
    static unsigned round;
    size_t size = 8 * MIB;
    unsigned other = 1 - rank, own_seed = ++round * 2 + rank, their_seed;
    uint8_t *out = patterned(size, own_seed), *in = calloc(size, 1);
    MPI_Request requests[2];

    MPI_Irecv(in, size, MPI_BYTE, other, 0, WORLD, &requests[0]);
    MPI_Isend(out, size, MPI_BYTE, other, 0, WORLD, &requests[1]);
    for (int i = 0; i < 3; i++) {
        MPI_Sendrecv(&own_seed, 1, MPI_UNSIGNED, other, 0, &their_seed, 1, MPI_UNSIGNED, other, 0, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK(their_seed == round * 2 + other);
        if (i == 0 && rank == 0 && command != NULL) {
            CHECK(system(command) == 0);
        }
        MPI_Sendrecv(out, MEDIUM, MPI_BYTE, other, 1, medium, MEDIUM, MPI_BYTE, other, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(medium, MEDIUM, their_seed));
    }
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK(has_pattern(in, size, their_seed));
    free(out);
    free(in);
}

/* Until `rail` has carried more than pings and a socket's backlog could explain. */
static void swap_until_used(int rail)
{
    size_t goal = bytes_sent(rail) + 10 * MIB;

    for (int used = false; !used;) {
        swap(NULL);
        used = bytes_sent(rail) >= goal;
        MPI_Bcast(&used, 1, MPI_INT, 0, WORLD);
    }
}

/* Each of two rails is cut in turn, so one cut hits the rail of the small messages, and the second works only if the
 * first rail has come back. */
void job_outlives_a_cut_rail(void)
{
    for (int rail = 0; rail < 2; rail++) {
        swap_until_used(rail);
        swap(rail_command("cut", rail));
        swap_until_used(1 - rail);
        swap(rail_command("mend", rail));
        swap_until_used(rail);
    }
}
