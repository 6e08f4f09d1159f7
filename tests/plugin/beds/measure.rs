//! What `scripts/test-beds --measure` prints: how long a cut rail stalls a checked stream, how soon a killed peer
//! shows, and the memory that two rails take.
//! These are figures and not tests, so only a crash, a hang or a wrong byte counts as a failure.

use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Signal, getpid, kill_process};

use super::{Efa, Nic, on_verbs};
use crate::harness::{self, Case, KIB, Lane, REMOTE_ERROR, Rank, RdmaBed, Shape, stream_shape_during};

/// Starts a line of a rank's output that holds a figure.
const MARK: &str = "figure: ";
const STREAM: Shape = Shape::fixed(256 * KIB);
/// Longer than the efa bed's give-up time, so that what happens then is measured too.
const CUT_TIME: Duration = Duration::from_secs(7);
const CALM_TIME: Duration = Duration::from_secs(1);

/// The memory's, one for each rail that can be cut, and one for each rank that can be killed.
pub(crate) fn cases(bed: RdmaBed) -> Vec<Case> {
    let efa = Efa { provider: "efa", nic: Nic::Write, give_up_ms: "6000", reorders: false };
    let cases = [
        // Poisoning writes to all that is allocated, which would make all of it resident.
        Case::new("measure::memory", memory).variable("GLIBC_TUNABLES", ""),
        Case::new("measure::stall::0", |rank| stall(rank, 0)),
        Case::new("measure::stall::1", |rank| stall(rank, 1)),
        Case::new("measure::kill::0", |rank| kill(rank, 0)).victim(0),
        Case::new("measure::kill::1", |rank| kill(rank, 1)).victim(1),
    ];
    cases.map(|case| if bed == RdmaBed::Efa { efa.apply(case) } else { on_verbs(case) }).into()
}

fn status_megabytes(field: &str) -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}

fn memory(rank: &Rank) {
    let (before, bed) = (status_megabytes("VmRSS:"), rank.bed());
    let net = rank.init();
    stream_shape_during(rank, rank.link(&net, 0), STREAM, |_| bed.await_data(0..2));
    let [resident, shared, peak] = ["VmRSS:", "RssShmem:", "VmHWM:"].map(status_megabytes);
    let side = if rank.sends() { "sender" } else { "receiver" };
    println!(
        "{MARK}{side} with two rails: {resident:.0} MB resident (peak {peak:.0}), of which {before:.0} before the \
         plugin was loaded and {shared:.0} shared"
    );
    rank.barrier();
}

fn stall(rank: &Rank, rail: usize) {
    let bed = rank.bed();
    stream_shape_during(rank, rank.link(&rank.init(), 0), STREAM, |progress| {
        let longest_stall_during = |time| {
            thread::sleep(time);
            // A stall is known only once it has ended.
            progress.await_more();
            progress.take_longest_stall().as_millis()
        };
        bed.await_data(0..2);
        progress.take_longest_stall();
        let before = longest_stall_during(CALM_TIME);
        bed.apply("cut", rail);
        let cut = longest_stall_during(CUT_TIME);
        bed.apply("mend", rail);
        bed.await_data([rail]);
        let after = longest_stall_during(Duration::ZERO);
        println!("{MARK}longest stall in ms: {before} before the cut, {cut} during it, {after} after the mend");
    });
}

fn kill(rank: &Rank, victim: usize) {
    let mut lane = Lane::new(rank.link(&rank.init(), 0), STREAM);
    lane.transfer(20).unwrap();
    rank.barrier();
    if rank.index == victim {
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    let start = Instant::now();
    assert_eq!(lane.run_to_failure(), REMOTE_ERROR);
    println!("{MARK}the error came after {} ms", start.elapsed().as_millis());
    lane.abort();
}

/// Prints the figures that a run gives, or why it failed.
fn report(title: &str, case: &Case) -> Option<String> {
    let output = harness::run(case).map_err(|failure| println!("{title}: FAILED: {failure}")).ok()?;
    let figures = Vec::from_iter(output.lines().filter_map(|line| line.strip_prefix(MARK)));
    figures.iter().for_each(|figure| println!("{title}: {figure}"));
    figures.first().map(|figure| figure.to_string())
}

pub(crate) fn main(bed: RdmaBed, runs: usize) -> ExitCode {
    let cases = cases(bed);
    let others = [("memory", 0), ("killed sender", 3), ("killed receiver", 4)];
    let has_others = others.map(|(title, case)| report(title, &cases[case])).iter().all(Option::is_some);
    let during_cut = |figure: String| figure.split(", ").nth(1)?.split(' ').next()?.parse::<u64>().ok();
    let one_run = |run| report(&format!("run {}, rail {}", run + 1, run % 2), &cases[1 + run % 2]);
    let mut stalls = Vec::from_iter((0..runs).filter_map(one_run).filter_map(during_cut));
    stalls.sort();
    if let [least, .., most] | [least @ most] = stalls[..] {
        println!("stall during a cut, in ms: least {least}, median {}, most {most}", stalls[stalls.len() / 2]);
    }
    println!("{} of {runs} runs failed", runs - stalls.len());
    if has_others && stalls.len() == runs { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
