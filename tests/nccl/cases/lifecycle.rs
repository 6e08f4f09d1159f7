//! Communicators that are split, aborted and made again, and peers that die.

use std::os::unix::process::ExitStatusExt;

use super::{RECENT, RELEASES, since};
use crate::harness::{Case, Job, Ranks};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    cases.extend(on_each!(split_communicators_work_beside_their_parent, RELEASES, RECENT));
    // On 2.23, an abort with work in flight hangs on NCCL's own Socket transport too.
    cases.extend(on_each!(a_job_starts_again_after_an_abort_in_flight, since("2.26.2"), RECENT));
    cases.extend(on_each!(a_killed_peer_is_a_remote_error, since("2.28.9"), RECENT));
    cases.extend(on_each!(a_killed_peer_ends_the_rank_where_nccl_hides_errors, ["2.26.2", "2.27.7"], RECENT));
    cases.extend(on_each!(abort_on_error_ends_a_rank_that_never_polls, RELEASES, ["2.30.7"]));
    cases
}

/// The last steps use a child whose parent, and the owner of its connections, has gone.
fn split_communicators_work_beside_their_parent(job: Job) {
    job.run(
        "init split allreduce:8196 destroy allreduce:8196 \
         split-sharing sendrecv:8196 swap destroy allreduce:8196 destroy",
    );
}

fn a_job_starts_again_after_an_abort_in_flight(job: Job) {
    job.start("init allreduce:4 barrier 0@post:allreduce:4194304 abort init allreduce:1048576 destroy").finish();
}

/// Kills rank 1 while the two are busy.
fn lose_a_peer(job: Job, steps: &str) -> Ranks {
    let mut ranks = job.variable("MULTIRAIL_PEER_TIMEOUT", "4s").start(steps);
    ranks.wait_for_laps(1);
    ranks.kill(1);
    ranks
}

fn a_killed_peer_is_a_remote_error(job: Job) {
    let mut ranks = lose_a_peer(job, "init loop-to-error:allreduce:33554432 abort");
    ranks.finish();
    ranks.expect_line(&["ncclCommGetAsyncError gave error 6", &format!("pid {}", ranks.pids()[1])]);
}

/// These releases drop an error from the plugin's data path, so that even a rank that polls would wait for ever.
fn a_killed_peer_ends_the_rank_where_nccl_hides_errors(job: Job) {
    expect_abort(lose_a_peer(job, "init loop:allreduce:33554432"));
}

/// NCCL leaves the kernel spinning after an error, so such a rank would wait on its stream for ever.
fn abort_on_error_ends_a_rank_that_never_polls(job: Job) {
    expect_abort(lose_a_peer(job.variable("OFI_NCCL_ABORT_ON_ERROR", "1"), "init never-poll loop:allreduce:33554432"));
}

fn expect_abort(mut ranks: Ranks) {
    assert_eq!(ranks.wait_for_ends()[0].signal(), Some(libc::SIGABRT));
    ranks.expect_line(&["multirail", &format!("pid {}", ranks.pids()[1])]);
}
