//! Packets, and the destinations that they go to.

use super::super::posting::{INJECT_RUN_MAX, SENDS_PER_DESTINATION_MAX, SENDS_SHARED_MAX};
use super::*;
use crate::error::ErrorKind;
use crate::wire::PACKET_MAX;

/// Sends until the destination, which is not being polled, takes no more.
fn saturate(side: &mut Side, route: Route, to: Destination, len: usize) {
    let (packet, mut refusals) = (vec![7; len], 0);
    eventually(|| {
        refusals = if taken(side.fabric.send_packet(route, to, &packet)) { 0 } else { refusals + 1 };
        if refusals > 0 {
            side.poll();
        }
        refusals == 10
    });
}

#[test]
fn packets_of_every_size_arrive_intact_by_both_routes() {
    for kind in and_hardware(&ALL) {
        let mut pair = Pair::open(kind);
        let to = pair.control();
        pair.a.reopen(Endpoint::Spare).unwrap();
        let sizes = [0, 1, 32, 33, 64, 65, 128, 129, 4096, 4097, pair.a.fabric.abilities().packet_max];
        let mut sent: Vec<_> = sizes.into_iter().cycle().take(1000).map(noise).collect();
        for (packet, route) in sent.iter().zip([Route::Control, Route::Spare].into_iter().cycle()) {
            pair.send(route, to, packet);
        }
        pair.until(|pair| pair.b.seen.packets.len() >= sent.len());
        sent.sort();
        pair.b.seen.packets.sort();
        assert!(pair.b.seen.packets == sent);
        assert!(pair.a.seen.faults.is_empty() && pair.b.seen.faults.is_empty());
    }
}

#[test]
fn a_fabric_reaches_itself() {
    for kind in and_hardware(&TCP) {
        let mut side = Side::open(kind);
        let to = side.fabric.resolve(&side.fabric.control_address()).unwrap();
        eventually(|| {
            side.poll();
            taken(side.fabric.send_packet(Route::Control, to, b"to me"))
        });
        eventually(|| {
            side.poll();
            side.seen.packets == [b"to me"]
        });
    }
}

#[test]
fn a_packet_that_cannot_be_sent_is_refused() {
    let mut pair = Pair::open(Kind::Native);
    let to = pair.control();
    let mut fails =
        |route, to, len| matches!(pair.a.fabric.send_packet(route, to, &vec![0; len + 1]), Err(Refusal::Failed(_)));
    assert!(fails(Route::Control, to, PACKET_MAX));
    assert!(fails(Route::Spare, to, 1));
    assert!(fails(Route::Control, Destination(99), 1));
}

#[test]
fn malformed_addresses_are_refused() {
    for kind in and_hardware(&[Kind::Native, Kind::Rxm, Kind::Shm]) {
        let mut side = Side::open(kind);
        let own = side.fabric.control_address().as_bytes().to_vec();
        let mut wrong = vec![vec![], own[..own.len() - 1].to_vec(), [&own[..], &[1]].concat(), vec![0xff; own.len()]];
        if kind != Kind::Shm {
            wrong.push([&own[..2], &[0, 0], &own[4..]].concat());
        }
        for bytes in wrong {
            // Where each endpoint has its own vector, the provider first sees an address when it is used.
            let error = match side.fabric.resolve(&Address::new(&bytes).unwrap()) {
                Err(error) => error,
                Ok(to) => match side.fabric.send_packet(Route::Control, to, &[0]) {
                    Err(Refusal::Failed(error)) if matches!(kind, Kind::Efa | Kind::Verbs) => error,
                    other => panic!("{kind:?} {bytes:?}: {other:?}"),
                },
            };
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{kind:?} {bytes:?}: {error}");
        }
    }
}

#[test]
fn an_address_resolved_twice_takes_two_forgets() {
    for kind in and_hardware(&ALL) {
        let mut pair = Pair::open(kind);
        let (first, second) = (pair.control(), pair.control());
        pair.a.fabric.forget(first);
        pair.deliver(Route::Control, second);
        pair.a.fabric.forget(second);
        assert!(matches!(pair.a.fabric.send_packet(Route::Control, second, &[]), Err(Refusal::Failed(_))));
    }
}

#[test]
fn forgetting_at_any_stage_of_a_connection_leaves_the_address_usable() {
    for (kind, stage) in and_hardware(&TCP).flat_map(|kind| (0..6).map(move |stage| (kind, stage))) {
        let mut pair = Pair::open(kind);
        for len in [8, pair.a.fabric.abilities().packet_max, 8] {
            let to = pair.control();
            for _ in 0..=stage {
                taken(pair.a.fabric.send_packet(Route::Control, to, &vec![1; len]));
                pair.run(stage.min(1));
            }
            taken(pair.a.fabric.send_packet(Route::Control, to, &vec![1; len]));
            pair.a.fabric.forget(to);
        }
        let to = pair.control();
        pair.deliver(Route::Control, to);
    }
}

#[test]
fn a_destination_forgotten_with_a_backlog_still_gets_it() {
    for kind in TCP {
        let mut pair = Pair::open(kind);
        let to = pair.control();
        pair.deliver(Route::Control, to);
        let last = vec![9; pair.a.fabric.abilities().packet_max];
        saturate(&mut pair.a, Route::Control, to, last.len());
        pair.send(Route::Control, to, &last);
        pair.a.fabric.forget(to);
        pair.until(|pair| pair.b.seen.packets.last().is_some_and(|packet| *packet == last));
    }
}

#[test]
fn small_packets_to_a_stalled_destination_meet_back_pressure() {
    let mut pair = Pair::open(Kind::Native);
    let to = pair.control();
    pair.deliver(Route::Control, to);
    // With no poll, no buffer comes back.
    let limit = (SENDS_PER_DESTINATION_MAX + 1) * (INJECT_RUN_MAX + 1);
    assert!((0..limit).any(|_| !taken(pair.a.fabric.send_packet(Route::Control, to, &[1]))));
    pair.deliver(Route::Control, to);
}

#[test]
fn stalled_destinations_leave_buffers_for_the_others() {
    let mut pair = Pair::open(Kind::Native);
    let mut stalled = Vec::new();
    for _ in 0..=SENDS_SHARED_MAX / SENDS_PER_DESTINATION_MAX as usize {
        let to = pair.control();
        pair.deliver(Route::Control, to);
        stalled.push((to, std::mem::replace(&mut pair.b, Side::open(Kind::Native))));
    }
    for &(to, _) in &stalled {
        saturate(&mut pair.a, Route::Control, to, PACKET_MAX);
    }
    let to = pair.control();
    for _ in 0..10 {
        pair.send(Route::Control, to, &[3; PACKET_MAX]);
    }
    pair.until(|pair| pair.b.seen.packets.len() == 10);
}

#[test]
fn closing_the_spare_endpoint_gives_its_buffers_back() {
    for kind in and_hardware(&NETWORKED) {
        let mut pair = Pair::open(kind);
        let to = pair.control();
        for _ in 0..3 {
            pair.a.reopen(Endpoint::Spare).unwrap();
            let len = pair.a.fabric.abilities().packet_max;
            pair.send(Route::Spare, to, &vec![5; len]);
            saturate(&mut pair.a, Route::Spare, to, len);
            pair.a.close(Endpoint::Spare);
        }
        pair.deliver(Route::Control, to);
        assert!(pair.a.seen.faults.is_empty(), "{:?}", pair.a.seen.faults);
    }
}

#[test]
fn a_packet_that_strays_to_a_data_endpoint_holds_up_nothing() {
    let mut pair = Pair::open(Kind::Native);
    let (control, inbound) = (pair.control(), pair.inbound());
    pair.send(Route::Control, inbound, b"stray");
    pair.until(|pair| !pair.b.seen.faults.is_empty());
    pair.deliver(Route::Control, control);
    // More at once than there are receives, so that the connection has to wait for one.
    for _ in 0..1000 {
        assert!(taken(pair.a.fabric.send_packet(Route::Control, control, &[1])));
    }
    pair.until(|pair| pair.b.seen.packets.len() == 1001);
}

#[test]
fn peers_that_stop_in_the_middle_of_a_packet_leave_receives_for_the_others() {
    let mut pair = Pair::open(Kind::Native);
    let mut stopped = Vec::new();
    for route in [Route::Control, Route::Spare].repeat(6) {
        // As when the peer's first ping by that route is answered.
        match route {
            Route::Control => _ = pair.b.fabric.resolve(&pair.a.fabric.control_address()).unwrap(),
            Route::Spare => [&mut pair.a, &mut pair.b].into_iter().for_each(|side| side.replace(Endpoint::Spare)),
        }
        let to = pair.control();
        pair.deliver(route, to);
        // Its socket fills up in the middle of a packet, and it never sends the rest.
        saturate(&mut pair.a, route, to, PACKET_MAX - 1);
        stopped.push(std::mem::replace(&mut pair.a, Side::open(Kind::Native)));
        (0..1000).for_each(|_| pair.b.poll());
        pair.b.seen.packets.clear();
    }
    let to = pair.control();
    pair.deliver(Route::Control, to);
}
