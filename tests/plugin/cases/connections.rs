//! Making connections, and failing to.

use std::process::{self, Command};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Signal, getpid, kill_process};

use super::{MIXED, PLACEMENT, PLACEMENTS, PROTOCOL, PROTOCOLS, exchange, expect_no_warning, expect_warning};
use crate::harness::{
    Case, Handle, INVALID_ARGUMENT, INVALID_USAGE, KIB, Lane, Link, Net, REMOTE_ERROR, Rank, Shape, drive,
    multirail_command, pause, wait_for,
};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        case!(one_listener_accepts_many),
        case!(racing_connects_leave_both_ends_with_one_connection).version(10),
        case!(connects_that_lose_a_race_leave_nothing_behind).version(10),
        case!(a_connect_outlives_the_close_of_another_comm),
        case!(an_accept_fails_if_its_peer_dies_half_way).variable("MULTIRAIL_PEER_TIMEOUT", "2s").victim(0),
        case!(connecting_to_a_closed_listener_fails),
        case!(damaged_handles_are_refused_and_harm_nothing).alone(),
        case!(finalize_reclaims_what_its_context_abandoned_and_nothing_else),
    ];
    let by_ll = case!(ranks_that_differ_get_an_error_at_both_ends, "NCCL_P2P_LL_THRESHOLD", "4096");
    cases.extend([
        case!(ranks_that_differ_get_an_error_at_both_ends, "NCCL_PROTO", "LL128").version(8),
        case!(ranks_that_differ_get_an_error_at_both_ends, "NCCL_PROTO", "LL,Simple").version(12),
        by_ll.variable("NCCL_NET_SHARED_BUFFERS", "0"),
        case!(ranks_that_spell_one_choice_differently_connect),
    ]);
    for protocol in PROTOCOLS {
        cases.push(case!(peers_with_different_protocols_understand_each_other, protocol));
        cases.push(case!(descriptors_and_threads_stay_flat_under_churn).variant(PROTOCOL, protocol));
    }
    cases.extend(PLACEMENTS.map(|name| case!(one_thread_connects_to_itself).alone().variant(PLACEMENT, name)));
    cases
}

fn one_thread_connects_to_itself(rank: &Rank) {
    let net = rank.init();
    let (listener, mut handle) = net.listen().unwrap();
    let (original, mut sender, mut receiver) = (handle.bytes, None, None);
    let (sender, receiver) = wait_for("both ends", || {
        sender = sender.or_else(|| net.connect(&mut handle).unwrap());
        receiver = receiver.or_else(|| net.accept(listener).unwrap());
        sender.zip(receiver)
    });
    assert_eq!(handle.bytes, original, "a finished connect leaves nothing in the handle");

    let links = [Link::new(&net, sender, true), Link::new(&net, receiver, false)];
    let mut lanes = links.map(|link| Lane::new(link, MIXED));
    lanes.iter_mut().for_each(|lane| lane.goal = 100);
    drive(&mut lanes.each_mut()).unwrap();
    lanes.into_iter().for_each(Lane::finish);
    links.into_iter().for_each(Link::close);
    net.close_listen(listener).unwrap();
    expect_no_warning();
}

fn one_listener_accepts_many(rank: &Rank) {
    let net = rank.init();
    let (handle, listener) =
        if rank.sends() { (Some(rank.invitation()), None) } else { (None, Some(rank.invite(&net))) };
    let links = [(); 5].map(|()| {
        let link = match listener {
            Some(listener) => Link::accept(&net, listener),
            None => Link::connect(&net, &mut handle.clone().unwrap()).unwrap(),
        };
        // Keeps the order of the connections the same at both ends.
        rank.barrier();
        link
    });
    if let Some(listener) = listener {
        assert_eq!(net.accept(listener), Ok(None));
        net.close_listen(listener).unwrap();
    }
    // One tag for all, so that only the connection keeps the messages apart.
    let mut lanes = [0, 1, 2, 3, 4].map(|index| Lane::new(links[index], Shape::varied(100 * KIB + index)));
    lanes.iter_mut().for_each(|lane| lane.goal = 40);
    drive(&mut lanes.each_mut()).unwrap();
    lanes.into_iter().for_each(Lane::finish);
    links.into_iter().for_each(Link::close);
}

/// Makes one shared comm as NCCL before 2.27 does: each side polls eight attempts in turn, keeps the first that
/// succeeds, and never calls the others again. The two sides start at opposite ends of the list.
fn race(rank: &Rank, net: &Net, settle: Duration) -> Link {
    if rank.sends() {
        let mut handles = [(); 8].map(|()| rank.invitation());
        let early = handles.iter_mut().find_map(|handle| net.connect(handle).unwrap());
        thread::sleep(settle);
        let poll = || early.or_else(|| handles.iter_mut().find_map(|handle| net.connect(handle).unwrap()));
        return Link::new(net, wait_for("a connect", poll), true);
    }
    let listeners = [(); 8].map(|()| rank.invite(net));
    thread::sleep(settle);
    let comm = wait_for("an accept", || listeners.iter().rev().find_map(|&listener| net.accept(listener).unwrap()));
    listeners.into_iter().for_each(|listener| net.close_listen(listener).unwrap());
    Link::new(net, comm, false)
}

fn racing_connects_leave_both_ends_with_one_connection(rank: &Rank) {
    let net = rank.init();
    for settle in [200, 50, 0, 0, 1, 0] {
        let link = race(rank, &net, Duration::from_millis(settle));
        link.transfer(MIXED, 10);
        rank.barrier();
        link.close();
    }
    expect_no_warning();
}

fn connects_that_lose_a_race_leave_nothing_behind(rank: &Rank) {
    let net = rank.init();
    let links = [(); 20].map(|()| race(rank, &net, Duration::from_millis(2)));
    wait_for("the losers' streams to go", || (open_streams() == links.len()).then_some(()));
    rank.barrier();
    links.into_iter().for_each(Link::close);
    wait_for("the winners' streams to go", || (open_streams() == 0).then_some(()));
    rank.barrier();
    expect_no_warning();
}

/// The ends of streams that this process has, as `multirail status` counts them.
fn open_streams() -> usize {
    let mut status = Command::new(multirail_command().unwrap());
    let output = status.args(["status", "--json", &process::id().to_string()]).output().unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let streams =
        report.pointer("/processes/0/runtimes/0/devices/0/activity/streams").and_then(serde_json::Value::as_u64);
    streams.unwrap_or_else(|| panic!("no count of streams in {report:#}")) as usize
}

fn a_connect_outlives_the_close_of_another_comm(rank: &Rank) {
    let net = rank.init();
    let other = rank.link(&net, 0);
    if rank.sends() {
        let mut handle = rank.invitation();
        // A stopped peer cannot answer, so the connection is certain to stay half made.
        let mut helper = pause(&[rank.peer_pid()], Duration::from_millis(500));
        assert_eq!(net.connect(&mut handle), Ok(None));
        other.close();
        helper.wait().unwrap();
        Link::connect(&net, &mut handle).unwrap().transfer(MIXED, 20);
    } else {
        let listener = rank.invite(&net);
        rank.peer_pid();
        Link::accept(&net, listener).transfer(MIXED, 20);
    }
}

fn an_accept_fails_if_its_peer_dies_half_way(rank: &Rank) {
    let net = rank.init();
    if rank.sends() {
        let mut handle = rank.invitation();
        let mut helper = pause(&[rank.peer_pid()], Duration::from_millis(200));
        assert_eq!(net.connect(&mut handle), Ok(None));
        helper.wait().unwrap();
        rank.tell(0);
        rank.barrier();
        kill_process(getpid(), Signal::KILL).unwrap();
    } else {
        let (listener, peer) = (rank.invite(&net), rank.peer_pid());
        rank.hear();
        wait_for("the connect to arrive", || (open_streams() == 1).then_some(()));
        rank.barrier();
        assert_eq!(wait_for("accept to end", || net.accept(listener).transpose()), Err(REMOTE_ERROR));
        expect_warning(&[&format!("pid {peer}"), "connects on 1 connection"]);
    }
}

fn connecting_to_a_closed_listener_fails(rank: &Rank) {
    let net = rank.init();
    if rank.sends() {
        let mut handle = rank.invitation();
        let peer = rank.peer_pid();
        assert_eq!(Link::connect(&net, &mut handle).err(), Some(REMOTE_ERROR));
        expect_warning(&["connect", "listen", &format!("pid {peer}")]);
    } else {
        net.close_listen(rank.invite(&net)).unwrap();
        rank.peer_pid();
    }
    exchange(rank, &net, MIXED, 10);
}

fn damaged_handles_are_refused_and_harm_nothing(rank: &Rank) {
    const VERSION_AT: usize = 4;
    let net = rank.init();
    let (listener, mut good) = net.listen().unwrap();
    for bit in 0..128 * 8 {
        let mut handle = good.clone();
        handle.bytes[bit / 8] ^= 1 << (bit % 8);
        // Another wire version may put its checksum elsewhere, so that byte is taken at its word.
        let (code, word) = if bit / 8 == VERSION_AT { (REMOTE_ERROR, "version") } else { (INVALID_ARGUMENT, "handle") };
        assert_eq!(net.connect(&mut handle), Err(code), "bit {bit}");
        expect_warning(&[word]);
    }
    let mut random = fastrand::Rng::with_seed(7);
    let noise = (0..200).map(|round| {
        let mut bytes = [0; 128];
        random.fill(&mut bytes[..if round % 2 == 0 { 120 } else { 128 }]);
        bytes
    });
    for bytes in noise.chain([[0; 128], [0xff; 128]]) {
        assert_eq!(net.connect(&mut Handle::new(bytes)), Err(INVALID_ARGUMENT));
        expect_warning(&["handle"]);
    }

    assert_eq!(net.accept(listener), Ok(None));
    wait_for("the good handle", || {
        net.accept(listener).unwrap();
        net.connect(&mut good).unwrap()
    });
}

fn finalize_reclaims_what_its_context_abandoned_and_nothing_else(rank: &Rank) {
    let (aborted, spared) = (rank.init(), rank.init());
    if rank.sends() {
        let [mut abandoned, mut half_made, mut wanted] = [(); 3].map(|()| rank.invitation());
        // A stopped peer cannot answer, so both connections are certain to stay half made.
        let mut helper = pause(&[rank.peer_pid()], Duration::from_secs(1));
        assert_eq!((aborted.connect(&mut half_made), spared.connect(&mut wanted)), (Ok(None), Ok(None)));
        aborted.finalize();
        assert_eq!(spared.connect(&mut half_made), Err(INVALID_ARGUMENT));
        helper.wait().unwrap();
        assert_eq!(Link::connect(&spared, &mut abandoned).err(), Some(REMOTE_ERROR));
        Link::connect(&spared, &mut wanted).unwrap().transfer(MIXED, 20);
    } else {
        let [abandoned, _, wanted] = [&aborted, &spared, &spared].map(|net| rank.invite(net));
        aborted.finalize();
        assert_eq!(spared.accept(abandoned), Err(INVALID_ARGUMENT));
        rank.peer_pid();
        Link::accept(&spared, wanted).transfer(MIXED, 20);
    }
    spared.finalize();
}

/// Rank 0 has the variable, and rank 1 the plugin's own choice.
fn ranks_that_differ_get_an_error_at_both_ends(rank: &Rank, variable: &str, value: &str) {
    if rank.sends() {
        rank.set_variable(variable, value);
    }
    let (net, peer) = (rank.init(), rank.peer_pid());
    let outcome = if rank.sends() {
        Link::connect(&net, &mut rank.invitation()).map(|link| link.comm)
    } else {
        let listener = rank.invite(&net);
        wait_for("accept to end", || net.accept(listener).transpose())
    };
    assert_eq!(outcome, Err(INVALID_USAGE));
    expect_warning(&[&format!("pid {peer}"), variable, value]);
    rank.barrier();
}

fn ranks_that_spell_one_choice_differently_connect(rank: &Rank) {
    rank.set_variable("NCCL_PROTO", ["Simple", "^LL,ll128"][rank.index]);
    exchange(rank, &rank.init(), MIXED, 5);
    expect_no_warning();
}

fn peers_with_different_protocols_understand_each_other(rank: &Rank, first: &str) {
    let second = PROTOCOLS.into_iter().find(|&protocol| protocol != first).unwrap();
    rank.set_variable(PROTOCOL, [first, second][rank.index]);
    exchange(rank, &rank.init(), MIXED, 100);
}

fn descriptors_and_threads_stay_flat_under_churn(rank: &Rank) {
    let churn = |rounds| {
        for _ in 0..rounds {
            let net = rank.init();
            exchange(rank, &net, Shape { window: 2, ..Shape::fixed(100 * KIB) }, 2);
            net.finalize();
        }
        // Neither rank may exit while the other counts its sockets.
        let counts = ["fd", "task"].map(|name| fs::read_dir(format!("/proc/self/{name}")).unwrap().count());
        rank.barrier();
        counts
    };
    let ([descriptors, threads], [descriptors_after, threads_after]) = (churn(10), churn(200));
    assert!(descriptors_after <= descriptors, "{descriptors} descriptors became {descriptors_after}");
    assert_eq!(threads_after, threads);
    expect_no_warning();
}
