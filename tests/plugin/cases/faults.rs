//! Rails and peers that fail. Each case has a bed of its own, and none judges speed.

use std::time::Duration;
use std::{process, thread};

use rustix::process::{Resource, Rlimit, Signal, getpid, getrlimit, kill_process, setrlimit};

use super::{PROTOCOL, PROTOCOLS};
use crate::harness::{
    Case, KIB, Lane, Link, MIB, REMOTE_ERROR, Rank, SYSTEM_ERROR, Shape, lines, pause, stream_during, wait_for,
    warnings,
};

const RAILS: usize = 4;
const PEER_TIMEOUT: &str = "MULTIRAIL_PEER_TIMEOUT";

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        case!(a_connection_is_made_while_the_first_rail_is_cut),
        case!(a_peer_stopped_for_less_than_the_timeout_is_not_dead).variable(PEER_TIMEOUT, "6s"),
        case!(a_job_suspended_for_longer_than_the_timeout_resumes).variable(PEER_TIMEOUT, "2s"),
        case!(peers_with_different_interfaces_use_those_that_they_share),
    ];
    cases.push(case!(a_silent_peer_is_warned_of_once_for_all_its_connections).variable(PEER_TIMEOUT, "1s"));
    cases.extend([0, 1].map(|rail| case!(a_sender_that_exits_just_after_a_cut_loses_nothing, rail)));
    cases.push(case!(an_exit_during_an_outage_outlasts_the_linger_time).variable("MULTIRAIL_LINGER", "100ms"));
    cases.extend([0, 1].map(|rail| case!(a_rail_that_drops_large_packets_is_left_and_the_mtu_is_named, rail)));
    cases.push(case!(a_tcp_rail_that_will_not_open_leaves_the_others_working));
    cases.push(case!(a_lack_of_descriptors_is_named_and_the_peer_is_not_blamed));
    for (victim, survivor) in [(1, "sender"), (0, "receiver")] {
        cases.push(case!(a_killed_peer_shows_without_a_timeout, survivor).victim(victim).variable(PEER_TIMEOUT, "off"));
    }
    for protocol in PROTOCOLS {
        let mut all = vec![case!(every_rail_carries_data), case!(an_outage_of_every_rail_loses_nothing)];
        for (fault, rail) in [("cut", 0), ("cut", 2), ("unplug", 0), ("unplug", 3)] {
            all.push(case!(a_rail_fails_and_returns_and_nothing_is_lost, fault, rail));
        }
        for (victim, survivor) in [(1, "sender"), (0, "receiver")] {
            let case = case!(a_killed_peer_is_named_in_a_remote_error, survivor);
            all.push(case.victim(victim).variable(PEER_TIMEOUT, "2s"));
        }
        cases.extend(all.into_iter().map(|case| case.variant(PROTOCOL, protocol)));
    }
    cases.into_iter().map(|case| case.on_bed(RAILS)).collect()
}

fn every_rail_carries_data(rank: &Rank) {
    stream_during(rank, rank.link(&rank.init(), 0), |_| rank.bed().await_data(0..rank.bed().rails()));
}

fn a_rail_fails_and_returns_and_nothing_is_lost(rank: &Rank, fault: &str, rail: usize) {
    let (bed, peer, name) = (rank.bed(), format!("pid {}", rank.peer_pid()), rank.bed().rail_name(0, rail));
    let expect_one_line = |change: &str| {
        let mut seen = Vec::new();
        wait_for("a line in the log", || {
            seen.extend(lines().into_iter().filter(|line| line.contains(&name)));
            seen.first().map(drop)
        });
        assert!(
            seen.len() == 1 && seen[0].contains(&peer),
            "after the {change}, expected one line with {peer}: {seen:#?}"
        );
    };
    stream_during(rank, rank.link(&rank.init(), 0), |progress| {
        bed.await_data(0..bed.rails());
        lines();
        bed.apply(fault, rail);
        progress.await_more();
        bed.await_data((0..bed.rails()).filter(|&other| other != rail));
        expect_one_line(fault);
        bed.apply("mend", rail);
        bed.await_data([rail]);
        expect_one_line("mend");
    });
}

fn a_rail_that_drops_large_packets_is_left_and_the_mtu_is_named(rank: &Rank, rail: usize) {
    let (bed, name) = (rank.bed(), rank.bed().rail_name(0, rail));
    stream_during(rank, rank.link(&rank.init(), 0), |progress| {
        bed.await_data(0..bed.rails());
        bed.apply("narrow", rail);
        let names_it = |line: &String| line.contains(&name) && line.contains("MTU");
        wait_for("a warning that names the MTU", || warnings().iter().any(names_it).then_some(()));
        progress.await_more();
        bed.apply("mend", rail);
        bed.await_data([rail]);
    });
}

fn a_connection_is_made_while_the_first_rail_is_cut(rank: &Rank) {
    let (net, bed) = (rank.init(), rank.bed());
    if rank.sends() {
        bed.apply("cut", 0);
    }
    rank.barrier();
    stream_during(rank, rank.link(&net, 0), |_| {
        bed.await_data(1..bed.rails());
        bed.apply("mend", 0);
        bed.await_data([0]);
    });
}

fn an_outage_of_every_rail_loses_nothing(rank: &Rank) {
    let bed = rank.bed();
    stream_during(rank, rank.link(&rank.init(), 0), |progress| {
        bed.await_data(0..bed.rails());
        (0..bed.rails()).for_each(|rail| bed.apply("cut", rail));
        thread::sleep(Duration::from_millis(1500));
        (0..bed.rails()).for_each(|rail| bed.apply("mend", rail));
        progress.await_more();
        bed.await_data(0..bed.rails());
    });
}

/// Small sends complete at once, and vanish if their rail is the one that is cut. The kernel cannot
/// deliver them, so they arrive only if `exit` waits while the plugin sends them again on the other.
fn a_sender_that_exits_just_after_a_cut_loses_nothing(rank: &Rank, rail: usize) {
    rank.set_variable("MULTIRAIL_INTERFACES", &rank.bed().interfaces(rank.index, 0..2));
    let mut lane = Lane::new(rank.link(&rank.init(), 0), Shape::fixed(KIB));
    lane.transfer(8).unwrap();
    if rank.sends() {
        rank.bed().apply("cut", rail);
    }
    rank.barrier();
    lane.transfer(8).unwrap();
    if rank.sends() {
        process::exit(0);
    }
    lane.finish();
}

fn an_exit_during_an_outage_outlasts_the_linger_time(rank: &Rank) {
    let (mut lane, bed) = (Lane::new(rank.link(&rank.init(), 0), Shape::fixed(KIB)), rank.bed());
    lane.transfer(8).unwrap();
    if rank.sends() {
        (0..bed.rails()).for_each(|rail| bed.apply("cut", rail));
        lane.transfer(8).unwrap();
        rank.barrier();
        process::exit(0);
    }
    rank.barrier();
    thread::sleep(Duration::from_secs(2));
    (0..bed.rails()).for_each(|rail| bed.apply("mend", rail));
    lane.transfer(8).unwrap();
    lane.finish();
}

fn a_lack_of_descriptors_is_named_and_the_peer_is_not_blamed(rank: &Rank) {
    let net = rank.init();
    if rank.sends() {
        // The first use opens the device.
        net.listen().unwrap();
        let mut handle = rank.invitation();
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..limit }).unwrap();
        let outcome = Link::connect(&net, &mut handle).err();
        setrlimit(Resource::Nofile, limit).unwrap();
        assert_eq!(outcome, Some(SYSTEM_ERROR));
        // One for each rail, and then the error.
        let lines = warnings();
        assert!(lines.len() == RAILS + 1 && lines[RAILS].contains("connect failed"), "{lines:#?}");
        let is_local = |line: &String| line.contains("this process cannot use") && line.contains("ulimit -n");
        assert!(lines.iter().all(is_local), "{lines:#?}");
    } else {
        rank.invite(&net);
    }
    rank.barrier();
}

fn a_tcp_rail_that_will_not_open_leaves_the_others_working(rank: &Rank) {
    let net = rank.init();
    if rank.sends() {
        assert!(
            std::process::Command::new("ip").args(["address", "flush", "dev", "rail0"]).status().unwrap().success()
        );
        net.listen().unwrap();
        let lines = warnings();
        assert!(lines.len() == 1 && lines[0].contains("cannot open rail0"), "{lines:#?}");
    }
    stream_during(rank, rank.link(&net, 0), |_| rank.bed().await_data(1..RAILS));
}

fn a_killed_peer_shows_without_a_timeout(rank: &Rank, survivor: &str) {
    a_killed_peer_is_named_in_a_remote_error(rank, survivor);
}

fn a_killed_peer_is_named_in_a_remote_error(rank: &Rank, survivor: &str) {
    let net = rank.init();
    let (link, peer) = (rank.link(&net, 0), rank.peer_pid());
    let mut lane = Lane::new(link, Shape::fixed(MIB));
    if rank.sends() != (survivor == "sender") {
        lane.goal = usize::MAX;
        while lane.done < 20 {
            wait_for("the stream to move", || lane.step().unwrap().then_some(()));
        }
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    assert_eq!(lane.run_to_failure(), REMOTE_ERROR);
    assert!(lane.done >= 10, "the failure came after {} messages, before the kill", lane.done);
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let last = warnings().pop().expect("a warning");
    let host = host.split('.').next().unwrap();
    assert!(last.contains(host) && last.contains(&format!("pid {peer}")), "{last}");
    lane.abort();
    link.close();
    net.finalize();
}

fn a_silent_peer_is_warned_of_once_for_all_its_connections(rank: &Rank) {
    let (net, peer) = (rank.init(), rank.peer_pid());
    let lanes = [(); 3].map(|()| Lane::new(rank.link(&net, 0), Shape::fixed(MIB)));
    rank.barrier();
    if rank.sends() {
        return rank.barrier();
    }
    (0..rank.bed().rails()).for_each(|rail| rank.bed().apply("cut", rail));
    warnings();
    let mut lanes = lanes.map(|mut lane| {
        lane.goal = 1;
        assert_eq!(lane.step(), Ok(true));
        lane
    });
    lanes.iter_mut().for_each(|lane| assert_eq!(lane.run_to_failure(), REMOTE_ERROR));
    let timeouts = Vec::from_iter(warnings().into_iter().filter(|text| text.contains("has not answered")));
    assert!(timeouts.len() == 1 && timeouts[0].contains(&format!("pid {peer}")), "{timeouts:#?}");
    rank.barrier();
}

/// Streams across a stop of the receiver, and perhaps of the sender too.
fn stream_across_pause(rank: &Rank, both: bool, length: Duration) {
    let pids = [rank.peer_pid(), process::id()];
    stream_during(rank, rank.link(&rank.init(), 0), |progress| {
        progress.await_more();
        assert!(pause(&pids[..=usize::from(both)], length).wait().unwrap().success());
        progress.await_more();
        rank.bed().await_data(0..rank.bed().rails());
    });
}

fn a_peer_stopped_for_less_than_the_timeout_is_not_dead(rank: &Rank) {
    stream_across_pause(rank, false, Duration::from_secs(3));
}

fn a_job_suspended_for_longer_than_the_timeout_resumes(rank: &Rank) {
    stream_across_pause(rank, true, Duration::from_secs(4));
}

fn peers_with_different_interfaces_use_those_that_they_share(rank: &Rank) {
    let bed = rank.bed();
    rank.set_variable("MULTIRAIL_INTERFACES", &bed.interfaces(rank.index, [[0, 1, 3], [1, 2, 3]][rank.index]));
    stream_during(rank, rank.link(&rank.init(), 0), |_| bed.await_data([1, 3]));
    for rail in [0, 2] {
        assert!(bed.bytes_sent(rail) < 256 * KIB, "rail{rail} carried {} bytes", bed.bytes_sent(rail));
    }
}
