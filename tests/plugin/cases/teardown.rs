//! Ending connections and processes, with and without good manners.

use std::time::Duration;
use std::{process, thread};

use super::{MIXED, PLACEMENT, PLACEMENTS, PROTOCOL, PROTOCOLS, expect_no_warning, expect_warning};
use crate::harness::{Case, KIB, Lane, MIB, REMOTE_ERROR, Rank, Shape, drive, pause, wait_for};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for protocol in PROTOCOLS {
        let all = [
            case!(an_abort_frees_its_buffers_and_spares_other_communicators, "sender"),
            case!(an_abort_frees_its_buffers_and_spares_other_communicators, "receiver"),
            case!(a_sender_that_exits_after_its_last_send_loses_nothing, 512 * KIB),
        ];
        cases.extend(all.map(|case| case.variant(PROTOCOL, protocol)));
    }
    for placement in PLACEMENTS {
        let case = case!(a_sender_that_exits_after_its_last_send_loses_nothing, KIB);
        cases.push(case.variant(PLACEMENT, placement));
    }
    cases.push(case!(messages_sent_before_a_close_arrive_and_later_receives_fail));
    cases
}

fn an_abort_frees_its_buffers_and_spares_other_communicators(rank: &Rank, quitter: &str) {
    let quits = rank.sends() == (quitter == "sender");
    let spared_net = rank.init();
    let spared_link = rank.link(&spared_net, 0);
    let mut spared = Lane::new(spared_link, MIXED);
    for round in 0..3 {
        let net = rank.init();
        let link = rank.link(&net, 0);
        let mut doomed = Lane::new(link, Shape::fixed(4 * MIB));
        doomed.goal = usize::MAX;
        spared.goal += 300;
        let mut failure = None;
        while failure.is_none() && !(quits && doomed.done > round && doomed.posted() == doomed.done + 8) {
            wait_for("traffic", || {
                let moved = doomed.step().map_err(|code| failure = Some(code)).unwrap_or(true);
                (spared.step().expect("the other communicator") | moved).then_some(())
            });
        }
        if quits {
            assert_eq!(failure, None);
        } else {
            assert_eq!(failure, Some(REMOTE_ERROR));
            assert_eq!(doomed.run_to_failure(), REMOTE_ERROR);
            expect_warning(&["pid"]);
        }

        // NCCL's order: deregister, free, close.
        let mut freed = doomed.abort();
        freed.blank_all();
        if rank.sends() {
            freed.forbid();
        }
        link.close();
        net.finalize();
        drive(&mut [&mut spared]).expect("the other communicator");
        rank.barrier();
        spared.transfer(50).expect("the other communicator");
        assert!(rank.sends() || freed.is_blank(), "a write after deregMr");
    }
    spared.finish();
    spared_link.close();
}

fn a_sender_that_exits_after_its_last_send_loses_nothing(rank: &Rank, len: usize) {
    const COUNT: usize = 24;
    let link = rank.link(&rank.init(), 0);
    let mut lane = Lane::new(link, Shape::fixed(len));
    lane.transfer(8).unwrap();
    let peer = rank.peer_pid();
    if rank.sends() {
        // While the receiver is stopped, not even the plugin's own thread takes anything in.
        let _helper = pause(&[peer], Duration::from_millis(500));
        lane.transfer(COUNT).unwrap();
        process::exit(0);
    }
    thread::sleep(Duration::from_millis(700));
    for _ in 0..COUNT {
        thread::sleep(Duration::from_millis(10));
        lane.transfer(1).unwrap();
    }
    lane.finish();
    link.close();
}

fn messages_sent_before_a_close_arrive_and_later_receives_fail(rank: &Rank) {
    let net = rank.init();
    let link = rank.link(&net, 0);
    let mut lane = Lane::new(link, Shape::fixed(100));
    let peer = rank.peer_pid();
    if rank.sends() {
        lane.transfer(4).unwrap();
        lane.finish();
        link.close();
        rank.barrier();
        return rank.barrier();
    }
    rank.barrier();
    lane.transfer(4).unwrap();
    expect_no_warning();
    assert_eq!(lane.run_to_failure(), REMOTE_ERROR);
    if let Some(request) = lane.oldest_request() {
        assert_eq!(wait_for("the same failure", || net.test(request).transpose()), Err(REMOTE_ERROR));
    }
    expect_warning(&["closed", &format!("pid {peer}")]);
    assert_eq!(lane.done, 4);
    lane.finish();
    link.close();
    rank.barrier();
}
