//! Moving messages.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::{MIXED, PLACEMENT, PLACEMENTS, PROTOCOL, PROTOCOLS, exchange, expect_no_warning};
use crate::harness::{Arena, Case, KIB, Lane, Link, MIB, Rank, Shape, drive, lines, wait_for};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![case!(a_message_of_one_gibibyte_arrives)];
    for protocol in PROTOCOLS {
        let placed = PLACEMENTS.map(|name| case!(mixed_sizes_cross_both_ways).variant(PLACEMENT, name));
        let others = [
            case!(the_layered_tcp_provider_works).variable("MULTIRAIL_PROVIDER", "tcp;ofi_rxm"),
            case!(every_size_up_to_64_mebibytes_arrives),
            case!(a_send_larger_than_its_receive_is_truncated),
            case!(a_send_that_is_cut_reports_what_fitted).version(8),
            case!(a_tag_that_runs_ahead_does_not_block_its_group),
            case!(an_end_that_runs_ahead_is_held_back_and_loses_nothing),
            case!(registration_overlaps_traffic_on_the_same_comm),
        ];
        cases.extend(placed.into_iter().chain(others).map(|case| case.variant(PROTOCOL, protocol)));
    }
    cases
}

fn mixed_sizes_cross_both_ways(rank: &Rank) {
    exchange(rank, &rank.init(), Shape::varied(4 * MIB), 300);
    expect_no_warning();
}

fn the_layered_tcp_provider_works(rank: &Rank) {
    exchange(rank, &rank.init(), Shape::varied(4 * MIB), 200);
    assert!(lines().iter().any(|line| line.contains("tcp;ofi_rxm")), "the log should name the provider in use");
}

fn every_size_up_to_64_mebibytes_arrives(rank: &Rank) {
    let link = rank.link(&rank.init(), 0);
    let around_powers = (0..=22).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    for len in around_powers.chain([16 * MIB + 127, 64 * MIB]) {
        let window = if len > MIB { 1 } else { 3 };
        for room in [len, len + 5000] {
            link.transfer(Shape { room, window, ..Shape::fixed(len) }, window);
        }
    }
    link.close();
}

fn a_message_of_one_gibibyte_arrives(rank: &Rank) {
    let link = rank.link(&rank.init(), 0);
    link.transfer(Shape { window: 1, ..Shape::fixed(1024 * MIB) }, 1);
    link.close();
}

fn a_send_larger_than_its_receive_is_truncated(rank: &Rank) {
    let link = rank.link(&rank.init(), 0);
    for (len, room) in [(1, 0), (64, 13), (4 * KIB, 4 * KIB - 1), (MIB, 0), (MIB, 5), (4 * MIB, MIB + 77)] {
        link.transfer(Shape { room, ..Shape::fixed(len) }, 10);
    }
    link.transfer(MIXED, 20);
    link.close();
    expect_no_warning();
}

/// The receive is known to the sender first: its advert is ahead of a message that comes the other way.
fn a_send_that_is_cut_reports_what_fitted(rank: &Rank) {
    let net = rank.init();
    let (link, back) = (rank.link(&net, 0), rank.link(&net, 1));
    for (len, room) in [(64, 13), (1, 0), (4 * KIB, 8 * KIB), (MIB, 0), (MIB, 5), (4 * MIB, MIB + 77), (MIB, MIB)] {
        let mut lane = Lane::new(link, Shape { room, ..Shape::fixed(len) });
        if rank.sends() {
            back.transfer(Shape::fixed(8), 1);
        }
        let request = link.post(lane.buffer(0), false).unwrap().expect("a request");
        if !rank.sends() {
            back.transfer(Shape::fixed(8), 1);
        }
        assert_eq!(wait_for("the message", || net.test(request).unwrap()), [len.min(room)], "{len} into {room}");
        lane.complete(len.min(room));
        lane.finish();
    }
    rank.barrier();
}

/// Steps a lane until it has been stuck for a while.
fn run_until_stuck(lane: &mut Lane) {
    let mut moved = Instant::now();
    wait_for("the lane to get stuck", || {
        while lane.step().unwrap() {
            moved = Instant::now();
        }
        (moved.elapsed() > Duration::from_millis(100)).then_some(())
    });
}

fn a_tag_that_runs_ahead_does_not_block_its_group(rank: &Rank) {
    const COUNT: usize = 60;
    let link = rank.link(&rank.init(), 0);
    for (width, len) in [(8, 256 * KIB), (2, 2 * KIB), (3, 256 * KIB)] {
        let shapes = (0..width).map(|part| Shape { tag: 100 * width - 7 * part, window: 32, ..Shape::varied(len) });
        let mut lanes: Vec<_> = shapes.map(|shape| Lane::new(link, shape)).collect();
        if rank.sends() {
            lanes.iter_mut().for_each(|lane| lane.goal = COUNT);
            // The last tag goes as far as it can while no group can be complete.
            lanes.reverse();
            run_until_stuck(&mut lanes[0]);
            drive(&mut lanes.iter_mut().collect::<Vec<_>>()).unwrap();
        } else {
            receive_groups(link, &mut lanes, COUNT);
        }
        lanes.into_iter().for_each(Lane::finish);
    }
    link.close();
}

/// Each receive takes one message from every lane. Only two are posted at a time.
fn receive_groups(link: Link, lanes: &mut [Lane], count: usize) {
    let mut requests = VecDeque::new();
    for done in 0..count {
        while requests.len() < 2 && done + requests.len() < count {
            let buffers: Vec<_> = lanes.iter_mut().map(|lane| lane.buffer(done + requests.len())).collect();
            requests.push_back(wait_for("irecv", || link.net.irecv(link.comm, &buffers, false).unwrap()));
        }
        let oldest = requests.pop_front().unwrap();
        let sizes = wait_for("a group", || link.net.test(oldest).unwrap());
        assert_eq!(sizes.len(), lanes.len());
        lanes.iter_mut().zip(sizes).for_each(|(lane, size)| lane.complete(size));
    }
}

fn an_end_that_runs_ahead_is_held_back_and_loses_nothing(rank: &Rank) {
    let link = rank.link(&rank.init(), 0);
    for (leader, len, count) in [(0, 4 * KIB, 5000), (0, 40 * KIB, 600), (1, 40 * KIB, 600)] {
        let mut lane = Lane::new(link, Shape { window: 512, ..Shape::fixed(len) });
        lane.goal = count;
        if rank.index == leader {
            run_until_stuck(&mut lane);
            assert!(lane.refusals > 0 && lane.posted() < count, "{} requests and no back-pressure", lane.posted());
        }
        rank.barrier();
        drive(&mut [&mut lane]).unwrap();
        lane.finish();
    }
    link.close();
    expect_no_warning();
}

fn registration_overlaps_traffic_on_the_same_comm(rank: &Rank) {
    let net = rank.init();
    let link = rank.link(&net, 0);
    let mut lane = Lane::new(link, MIXED);
    let (busy, other) = (lane.buffer(0).start, Arena::new(1, 64 * KIB));
    let registering = AtomicBool::new(true);
    thread::scope(|scope| {
        scope.spawn(|| {
            // One range is part of the buffers in use, so it may share their registration.
            for start in [busy, other.start].repeat(100) {
                let registration = net.register(link.comm, start, 64 * KIB).unwrap();
                net.deregister(link.comm, registration).unwrap();
            }
            registering.store(false, Ordering::Relaxed);
        });
        loop {
            lane.transfer(100).unwrap();
            let mine = registering.load(Ordering::Relaxed).into();
            rank.tell(mine);
            if rank.hear() | mine == 0 {
                break;
            }
        }
    });
    lane.finish();
    link.close();
    expect_no_warning();
}
