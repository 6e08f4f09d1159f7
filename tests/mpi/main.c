/* Runs the cases that its first argument names, with commas between. scripts/mpi-test launches it. */
#include "check.h"

char *program, **arguments;

#define CASE(name) {#name, name}

static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(synchronous_send_completes_through_a_matched_probe),
    CASE(unmatched_requests_can_be_cancelled),
    CASE(cancelled_buffered_send_still_arrives),
    CASE(restarted_buffered_send_carries_the_new_bytes),
    CASE(lower_bounds_and_gaps_are_honoured),
    CASE(truncation_is_reported),
    CASE(small_messages_do_not_overtake_large_ones),
    CASE(spawned_processes_are_reached),
    CASE(buffered_sends_alone_get_their_space_back),
    CASE(freed_requests_do_not_pile_up),
    CASE(leftover_messages_do_not_reach_a_new_communicator),
    CASE(both_ranks_can_send_up_to_the_eager_limit_before_they_receive),
    CASE(one_buffer_serves_many_messages),
    CASE(buffers_with_new_pages_carry_their_new_bytes),
    CASE(a_token_circles_for_ever),
    CASE(rank_1_waits_for_the_wrong_tag),
    CASE(threads_exchange_at_once),
    CASE(killed_peer_is_named),
    CASE(frozen_peer_is_named),
    CASE(sender_that_dies_in_mid_copy_is_named),
    CASE(receiver_that_dies_in_mid_copy_is_named),
    CASE(refused_buffered_send_gives_its_space_back),
    CASE(job_outlives_a_cut_rail),
};

int main(int argc, char **argv)
{
    size_t known = sizeof cases / sizeof *cases;
    char *rest = argc > 1 ? argv[1] : "";
    /* Below MPI_THREAD_MULTIPLE Open MPI's own locks are off, which is the harder test for the rest. */
    int wanted = strstr(rest, "threads") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, given;

    MPI_Init_thread(NULL, NULL, wanted, &given);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(argc > 1 && given >= wanted);
    program = argv[0];
    arguments = argv + 2;
    for (char *name; (name = strsep(&rest, ",")) != NULL;) {
        size_t at = 0;
        while (at < known && strcmp(cases[at].name, name) != 0) {
            at++;
        }
        CHECK(at < known);
        cases[at].run();
        MPI_Barrier(WORLD);
        if (rank == 0) {
            printf("passed: %s\n", name);
            fflush(stdout);
        }
    }
    return MPI_Finalize();
}
