//! Windows, puts and signals, in GPU memory on the strict provider. The GPU sees what a NIC has written only after a flush.

use std::os::unix::process::ExitStatusExt;

use super::gpu_direct::{on_two_rails, through_a_cut_rail, with_flushes_needed};
use super::since;
use crate::harness::{Case, Job};
use crate::provider::PROVIDERS;

/// Those that take the RMA table. Earlier ones take GIN alone.
const WITH_RMA: [&str; 2] = ["2.30.7", "2.32.7"];

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    cases.extend(on_each!(three_hosts_put_round_a_ring, WITH_RMA, WITH_RMA));
    cases.extend(on_each!(a_device_communicator_gets_gin, WITH_RMA, WITH_RMA));
    cases.extend(on_each!(gin_13_serves_a_device_communicator, ["2.30.4"], [""; 0]));
    cases.extend(on_each!(gin_11_registers_a_window, ["2.29.7"], [""; 0]));
    cases.extend(on_each!(without_gpu_direct_nccl_is_told_why_and_collectives_work, since("2.28.9"), ["2.32.7"]));
    cases.extend(on_each!(a_put_to_a_killed_rank_ends_the_job, WITH_RMA, [""; 0]));
    for (release, provider) in WITH_RMA.into_iter().flat_map(|release| PROVIDERS.map(|it| (release, it))) {
        let name = format!("{}::{provider}", name_of!(puts_survive_a_cut_rail));
        let case = Case::new(&name, release, |job| puts_survive_a_cut_rail(job, provider)).in_namespaces();
        cases.push(case.usual_if([("2.30.7", "efa-direct"), ("2.32.7", "cxi")].contains(&(release, provider))));
    }
    cases
}

fn three_hosts_put_round_a_ring(job: Job) {
    with_flushes_needed(on_two_rails(job, "efa")).hosts(3).run("init window put:1048576 destroy");
}

/// The window is registered with GIN only when that is first used.
fn a_device_communicator_gets_gin(job: Job) {
    let ranks = on_two_rails(job, "efa").run("init window devcomm put:1000 destroy");
    ranks.expect_line(&["devCommCreate: creating"]);
}

fn gin_13_serves_a_device_communicator(job: Job) {
    let ranks = on_two_rails(job, "efa").run("init window devcomm destroy");
    ranks.expect_line(&["Assigned GIN plugin multirail"]);
}

/// That release goes on to launch a kernel that the stand-in lacks.
fn gin_11_registers_a_window(job: Job) {
    let mut ranks = on_two_rails(job, "efa").start("init window wait-for-stop");
    ranks.wait_until("both have a window", |ranks| {
        (0..2).all(|rank| ranks.find_line(&[&format!("rank {rank} did window")]).is_some())
    });
    ranks.expect_line(&["Assigned GIN plugin multirail"]);
}

fn without_gpu_direct_nccl_is_told_why_and_collectives_work(job: Job) {
    job.run("init allreduce:4 destroy").expect_line(&["RMA and GIN are not offered", "has no GPU Direct"]);
}

fn puts_survive_a_cut_rail(job: Job, provider: &str) {
    through_a_cut_rail(job, provider, "init window loop:put:4194308 destroy");
}

/// NCCL keeps the error of a put to itself, and its stream would wait for ever.
fn a_put_to_a_killed_rank_ends_the_job(job: Job) {
    let job = on_two_rails(job, "efa").variable("MULTIRAIL_PEER_TIMEOUT", "4s");
    let mut ranks = job.start("init window put:4 barrier never-poll wait-for-stop put:4");
    ranks.wait_until("rank 1 is done", |ranks| ranks.find_line(&["rank 1 did barrier"]).is_some());
    ranks.kill(1);
    ranks.stop_looping();
    assert_eq!(ranks.wait_for_ends()[0].signal(), Some(libc::SIGABRT));
    ranks.expect_line(&["multirail: RMA test failed", &format!("pid {}", ranks.pids()[1])]);
}
