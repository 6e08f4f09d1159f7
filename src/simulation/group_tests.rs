//! What tagged messaging promises.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::cluster::{Cluster, NodeSpec, SHARES_MEMORY};
use super::group::Ranks;
use super::tests::check_seeds;
use super::{group_scenario, heap};
use crate::actors::Pattern;
use crate::actors::{DeviceMsg, Msg};
use crate::error::ErrorKind;
use crate::fabric::sim::Cable;
use crate::wire::{Envelope, Note, Notice, StreamId};

const ANY: Pattern = Pattern { context: 0, source: None, tag: None, peer: None };
const SECOND: Duration = Duration::from_secs(1);

fn ranks(count: usize) -> Ranks {
    let mut cluster = Cluster::new(1);
    (0..count).for_each(|_| _ = cluster.add_node(&NodeSpec::plain(&[1e8, 1e8])));
    Ranks::new(cluster)
}

fn send(ranks: &mut Ranks, from: usize, to: usize, tag: i32, len: usize) -> usize {
    ranks.send(from, to, Envelope { context: 0, source: from as u32, tag }, len, false)
}

fn from(rank: usize, tag: i32) -> Pattern {
    Pattern { source: Some(rank as u32), tag: Some(tag), peer: Some(rank as u32), ..ANY }
}

fn exchange(ranks: &mut Ranks, sender: usize, receiver: usize, len: usize) {
    for request in [ranks.receive(receiver, from(sender, 0), len), send(ranks, sender, receiver, 0, len)] {
        assert_eq!(ranks.wait(request).unwrap().len, len);
    }
}

#[test]
fn matching_follows_the_model_under_random_faults() {
    check_seeds(4, |seed| _ = group_scenario::run(seed));
}

#[test]
fn the_random_runs_receive_and_cancel_plenty() {
    let (received, cancelled): (Vec<_>, Vec<_>) = (0..20).map(group_scenario::run).unzip();
    assert!(received.iter().sum::<usize>() > 400 && cancelled.iter().sum::<usize>() > 20);
}

#[test]
fn a_small_ping_pong_costs_one_packet_each_way() {
    let mut ranks = ranks(2);
    let start = ranks.cluster.now;
    let mut bounce = |rounds: usize| {
        (0..2 * rounds).for_each(|turn| exchange(&mut ranks, turn % 2, 1 - turn % 2, 8));
        ranks.cluster.network.lock().packets_sent
    };
    // Long enough for credit to go back twice.
    let (before, after) = (bounce(10), bounce(2500));
    // Every 5 ms each rank pings both rails.
    let (packets, pings_and_pongs) = (after - before, 8 * ((ranks.cluster.now - start).as_millis() as u64 / 5 + 1));
    assert!((5000..5010 + pings_and_pongs).contains(&packets), "5000 messages took {packets} packets");
}

#[test]
fn a_flood_of_unexpected_messages_takes_bounded_memory_and_blocks_no_other() {
    let (mut ranks, count, len) = (ranks(2), 2000, 8000);
    let awaited = ranks.receive(1, from(0, 1), len);
    let flood: Vec<_> = (0..count).map(|_| send(&mut ranks, 0, 1, 0, len)).collect();
    send(&mut ranks, 0, 1, 1, len);
    let before = heap::live();
    assert_eq!(ranks.wait(awaited).unwrap().tag, 1);
    // The sender's packets and both ends' queues count too, but not the 16 MB that were sent.
    assert!(heap::live() - before < 6 << 20, "the flood holds {} bytes", heap::live() - before);
    assert_eq!(flood.iter().filter(|&&send| ranks.is_done(send)).count() as u64, Note::CREDIT / Note::cost(len));

    for send in flood {
        let receive = ranks.receive(1, ANY, len);
        assert!(ranks.wait(receive).is_ok() && ranks.wait(send).is_ok());
    }
    let on_credit_again = send(&mut ranks, 0, 1, 0, len);
    assert!(ranks.wait(on_credit_again).is_ok());
    ranks.wind_up();
}

#[test]
fn more_large_messages_than_a_stream_has_slots_finish_in_any_order() {
    let (mut ranks, count) = (ranks(2), 3 * Notice::SLOTS as i32);
    let len = |tag| 9000 + tag as usize;
    let sends: Vec<_> = (0..count).map(|tag| send(&mut ranks, 0, 1, tag, len(tag))).collect();
    ranks.run_for(SECOND);
    let receives: Vec<_> = (0..count).rev().map(|tag| (tag, ranks.receive(1, from(0, tag), 10_000))).collect();
    assert!(receives.into_iter().all(|(tag, receive)| ranks.wait(receive).unwrap().len == len(tag)));
    assert!(sends.into_iter().all(|send| ranks.wait(send).is_ok()));
    ranks.wind_up();
}

#[test]
fn a_large_message_uses_every_rail_and_survives_the_loss_of_one() {
    let (mut ranks, len) = (ranks(2), 8 << 20);
    let requests = [ranks.receive(1, ANY, len), send(&mut ranks, 0, 1, 0, len)];
    let both_in_use = |ranks: &Ranks| ranks.cluster.network.lock().nics[..2].iter().all(|it| it.bytes_sent > 1 << 20);
    assert!(ranks.run(SECOND, both_in_use) && !ranks.is_done(requests[0]));
    ranks.cluster.network.lock().nics[0].cable = Cable::Cut;
    assert!(requests.into_iter().all(|request| ranks.wait(request).unwrap().len == len));
}

/// Streams messages of 100 KiB over four rails like tcp's for `span`. Gives their rate, and the longest wait for one.
fn stream_medium(ranks: &mut Ranks, span: Duration) -> (f64, Duration) {
    let (len, start, mut longest) = (100 << 10, ranks.cluster.now, Duration::ZERO);
    let post = |ranks: &mut Ranks| [ranks.receive(1, ANY, len), send(ranks, 0, 1, 0, len)];
    let (mut open, mut count) = (VecDeque::from_iter((0..4).map(|_| post(ranks))), 0);
    while let Some(requests) = open.pop_front() {
        let before = ranks.cluster.now;
        assert!(requests.into_iter().all(|request| ranks.wait(request).unwrap().len == len));
        (longest, count) = (longest.max(ranks.cluster.now - before), count + 1);
        open.extend((ranks.cluster.now < start + span).then(|| post(ranks)));
    }
    ((count * len) as f64 / (ranks.cluster.now - start).as_secs_f64(), longest)
}

#[test]
fn medium_messages_fill_every_rail_with_packets_and_leave_one_that_is_sick() {
    const RATE: f64 = 25e6;
    for (cable, rate) in [(Cable::Cut, RATE), (Cable::PingsOnly, RATE), (Cable::Whole, RATE / 100.0)] {
        let (mut cluster, mut spec) = (Cluster::new(1), NodeSpec::plain(&[RATE; 4]));
        spec.abilities.costly_packets = true;
        (0..2).for_each(|_| _ = cluster.add_node(&spec));
        cluster.network.lock().nics.iter_mut().for_each(|nic| nic.packets_left_at = Some(Duration::ZERO));
        let mut ranks = Ranks::new(cluster);
        let (healthy, _) = stream_medium(&mut ranks, SECOND / 2);
        assert!(healthy > 0.9 * 4.0 * RATE, "{healthy}");
        assert!(ranks.cluster.count(0).rails.iter().all(|rail| rail.bytes_sent == 0), "some went as stripes");

        let mut network = ranks.cluster.network.lock();
        (network.nics[2].cable, network.nics[2].rate) = (cable, rate);
        drop(network);
        let ((_, stall), (sick, _)) = (stream_medium(&mut ranks, SECOND), stream_medium(&mut ranks, SECOND));
        assert!(stall < SECOND / 2 && sick > 0.85 * 3.0 * RATE, "{cable:?}: {stall:?}, {sick}");
    }
}

#[test]
fn credit_rides_on_the_last_part_of_a_reply() {
    const MESSAGES: u64 = 400;
    let (mut cluster, mut spec) = (Cluster::new(1), NodeSpec::plain(&[50e9; 4]));
    (spec.abilities.costly_packets, spec.abilities.packet_max) = (true, crate::wire::PACKET_MAX);
    (0..2).for_each(|_| _ = cluster.add_node(&spec));
    let mut ranks = Ranks::new(cluster);
    [0, 1].into_iter().for_each(|rank| exchange(&mut ranks, rank, 1 - rank, 8));
    ranks.run_for(SECOND);
    let before = ranks.cluster.network.lock().packets_sent;
    (0..MESSAGES as usize).for_each(|turn| exchange(&mut ranks, turn % 2, 1 - turn % 2, 100_000));
    let packets = ranks.cluster.network.lock().packets_sent - before;
    // Each takes two parts. Credit alone would add a packet for every third message.
    assert!(packets < 2 * MESSAGES + MESSAGES / 5, "{packets}");
}

#[test]
fn short_and_long_messages_share_a_full_channel_and_none_waits_for_a_timer() {
    SHARES_MEMORY.set(true);
    let mut ranks = ranks(2);
    [0, 1].into_iter().for_each(|rank| exchange(&mut ranks, rank, 1 - rank, 8));
    ranks.cluster.sloth = Duration::from_micros(200);
    for _ in 0..100 {
        let mut requests = Vec::new();
        for len in [(); 6].map(|()| ranks.cluster.pick([8, 1000, 16 << 10, 1 << 20])) {
            let sender = usize::from(ranks.cluster.rng.u8(..4) == 0);
            requests.extend([ranks.receive(1 - sender, ANY, len), send(&mut ranks, sender, 1 - sender, 0, len)]);
            let pause = Duration::from_micros(ranks.cluster.rng.u64(..40));
            ranks.run_for(pause);
        }
        assert!(ranks.run(SECOND / 50, |ranks| requests.iter().all(|&request| ranks.is_done(request))));
        assert!(requests.into_iter().all(|request| ranks.wait(request).is_ok()));
    }
}

#[test]
fn leaving_succeeds_only_if_a_neighbour_has_read_the_completed_sends() {
    SHARES_MEMORY.set(true);
    for (stop, dies, expected) in [
        (SECOND, false, None),
        (SECOND, true, Some(ErrorKind::PeerLost)),
        (9 * SECOND, false, Some(ErrorKind::PeerLost)),
    ] {
        let mut ranks = ranks(2);
        exchange(&mut ranks, 0, 1, 8);
        ranks.run_for(SECOND);
        ranks.cluster.nodes[1].paused_until = ranks.cluster.now + stop;
        let unread = send(&mut ranks, 0, 1, 0, 8);
        assert!(ranks.wait(unread).is_ok());
        dies.then(|| ranks.cluster.crash(1));
        ranks.run_for(SECOND / 10);
        ranks.leave(0);
        assert!(ranks.run(6 * SECOND, |ranks| ranks.has_left(0)));
        assert_eq!(ranks.left_with(0), expected);
    }
}

#[test]
fn a_dead_rank_fails_what_waits_on_it_and_nothing_else() {
    for known in [true, false] {
        let mut ranks = ranks(4);
        (0..3).filter(|_| known).for_each(|rank| exchange(&mut ranks, rank, 3, 8));
        ranks.run_for(SECOND);
        ranks.cluster.crash(3);
        let wildcard = ranks.receive(0, ANY, 8);
        let waiting = [ranks.receive(0, from(3, 0), 8), send(&mut ranks, 1, 3, 0, 100_000)];
        assert!(ranks.probe(2, from(3, 0), false).unwrap().is_none());
        let errors = waiting.map(|request| ranks.wait(request).unwrap_err());
        ranks.run_for(SECOND);
        for error in errors.into_iter().chain([ranks.probe(2, from(3, 0), false).unwrap_err()]) {
            assert_eq!(error.kind(), ErrorKind::PeerLost);
            assert!(error.peer().unwrap().contains("node3") && error.to_string().starts_with("rank 3: "), "{error}");
        }
        send(&mut ranks, 1, 0, 5, 8);
        assert_eq!(ranks.wait(wildcard).unwrap().source, 1);
        ranks.wind_up();
    }
}

#[test]
fn leaving_reports_a_completed_send_that_was_lost_with_its_rank_long_before() {
    let mut ranks = ranks(3);
    [0, 2].into_iter().for_each(|rank| exchange(&mut ranks, rank, 1, 8));
    ranks.run_for(SECOND);
    ranks.cluster.crash(1);
    // Rank 2 loses the same peer, but had nothing on its way there.
    ranks.receive(2, from(1, 0), 8);
    let lost = send(&mut ranks, 0, 1, 0, 8);
    ranks.wait(lost).unwrap();
    ranks.run_for(200 * SECOND);
    ranks.wind_up();
    assert_eq!([0, 2].map(|rank| ranks.left_with(rank)), [Some(ErrorKind::PeerLost), None]);
}

#[test]
fn a_rank_that_breaks_the_protocol_is_given_up() {
    let note = |note: Note, payload: usize| {
        let mut bytes = Vec::new();
        note.encode(&mut bytes);
        [bytes, vec![0; payload]].concat()
    };
    let beyond_credit = vec![note(Note::Message { envelope: Envelope::default() }, 8000); 200];
    let singles = [
        vec![99],
        note(Note::Payload {}, 4),
        note(Note::Go { id: 1, len: 0 }, 0),
        note(Note::Hello { listener: Default::default() }, 0),
    ];
    for notes in singles.map(|note| vec![note]).into_iter().chain([beyond_credit]) {
        let mut ranks = ranks(2);
        let (first, receive) = (send(&mut ranks, 0, 1, 0, 8), ranks.receive(1, from(0, 1), 8));
        ranks.wait(first).unwrap();
        for bytes in notes {
            // The first stream of rank 0 is the one that it dialled.
            ranks.cluster.send(0, Msg::Device(DeviceMsg::Note(StreamId(0), Arc::new(bytes))));
        }
        assert!(ranks.wait(receive).unwrap_err().to_string().contains("broke the protocol"));
        ranks.wind_up();
    }
}
