/* What the cases share. Each is an ordinary MPI program, and knows nothing of multirail. */
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define MIB ((size_t) 1 << 20)

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: rank %d: failed: %s\n", __FILE__, __LINE__, rank, #condition); \
            MPI_Abort(WORLD, 1); \
        } \
    } while (0)

extern int rank, ranks;
/* The program's path, and the words after the case's name. */
extern char *program, **arguments;

/* Bytes that depend on `seed` and on their place. The caller frees them. */
uint8_t *patterned(size_t len, unsigned seed);
bool has_pattern(const uint8_t *bytes, size_t len, unsigned seed);
int count_of(const MPI_Status *status);

/* matching.c */
void synchronous_send_completes_through_a_matched_probe(void);
void unmatched_requests_can_be_cancelled(void);
void cancelled_buffered_send_still_arrives(void);
void restarted_buffered_send_carries_the_new_bytes(void);
void lower_bounds_and_gaps_are_honoured(void);
void truncation_is_reported(void);
void small_messages_do_not_overtake_large_ones(void);
void spawned_processes_are_reached(void);

/* progress.c */
void buffered_sends_alone_get_their_space_back(void);
void freed_requests_do_not_pile_up(void);
void leftover_messages_do_not_reach_a_new_communicator(void);
void both_ranks_can_send_up_to_the_eager_limit_before_they_receive(void);

/* registration.c */
void one_buffer_serves_many_messages(void);
void buffers_with_new_pages_carry_their_new_bytes(void);

/* stuck.c */
void a_token_circles_for_ever(void);
void rank_1_waits_for_the_wrong_tag(void);

/* threads.c */
void threads_exchange_at_once(void);

/* faults.c */
void killed_peer_is_named(void);
void frozen_peer_is_named(void);
void sender_that_dies_in_mid_copy_is_named(void);
void receiver_that_dies_in_mid_copy_is_named(void);
void refused_buffered_send_gives_its_space_back(void);
void job_outlives_a_cut_rail(void);
