//! Rails that answer pings and yet are no good, and rails that are slow or far and yet are.

use super::World;
use super::cluster::NodeSpec;
use super::flow::{Flow, Message};
use super::tests::{MESSAGE, MS, RAIL, SECOND, spec, streaming};
use crate::fabric::sim::Cable;

#[test]
fn a_cut_of_a_rail_with_a_short_queue_stalls_a_stream_for_under_50_ms() {
    for (nic, rails) in (0..4).map(|nic| (nic, 2)).chain((0..8).map(|nic| (nic, 4))) {
        let mut world = streaming([&spec(&vec![10.0 * RAIL; rails]); 2]);
        world.run_for(nic as u32 * MS);
        world.set_cable(nic..nic + 1, Cable::Cut);
        let (_, stall) = world.measure(SECOND);
        assert!(stall < 50 * MS, "NIC {nic} of {rails} rails: {stall:?}");
        world.set_cable(nic..nic + 1, Cable::Whole);
        world.finish_whole();
    }
}

#[test]
fn pauses_of_either_process_fail_no_fast_rail() {
    let mut world = streaming([&spec(&[RAIL; 2]); 2]);
    for (pause, node) in (1..40).flat_map(|step| [(step * 7 * MS, 0), (step * 7 * MS, 1)]) {
        world.cluster.nodes[node].paused_until = world.cluster.now + pause;
        world.run_for(pause + SECOND);
    }
    assert_eq!([world.cluster.logged(" is down"), world.cluster.logged(" is slow")].concat(), [""; 0]);
    world.finish_whole();
}

#[test]
fn a_rail_that_drops_large_packets_costs_one_short_stall_and_is_named_with_the_cause() {
    for (nic, backs_off) in [(0, true), (1, true), (2, false), (3, false)] {
        let mut world = streaming([&spec(&[RAIL; 2]); 2]);
        world.cluster.network.lock().backs_off = backs_off;
        world.set_cable(nic..nic + 1, Cable::PingsOnly);
        let ((_, stall), (speed, later_stall)) = (world.measure(SECOND), world.measure(60 * SECOND));
        assert!(stall < 500 * MS && later_stall < 50 * MS && speed > 0.97, "{nic}: {stall:?} {later_stall:?} {speed}");
        let path = format!("node0: rail{} to peer node1 (pid 1001)", nic % 2);
        let lines = world.cluster.logged(&path);
        assert!(lines.len() == 2 && lines[0].contains("is down") && lines[1].contains("MTU"), "{nic}: {lines:#?}");
        world.set_cable(nic..nic + 1, Cable::Whole);
        world.run_for(7 * SECOND);
        assert!(world.measure(SECOND).0 > 1.85);
        world.finish_whole();
    }
}

#[test]
fn a_rail_that_slows_a_hundredfold_is_left_at_once_and_used_again_when_it_recovers() {
    for nic in 0..2 {
        let mut world = streaming([&spec(&[RAIL; 2]); 2]);
        world.cluster.network.lock().nics[nic].rate = RAIL / 100.0;
        let ((_, stall), (speed, later_stall)) = (world.measure(SECOND), world.measure(30 * SECOND));
        assert!(stall.max(later_stall) < 500 * MS && speed > 0.9, "{nic}: {stall:?} {later_stall:?} {speed}");
        world.cluster.network.lock().nics[nic].rate = RAIL;
        world.run_for(3 * SECOND);
        assert!(world.measure(SECOND).0 > 1.85);
        let told = |what| world.cluster.logged(&format!("node0: rail{nic} to peer node1 (pid 1001) {what}")).len();
        assert_eq!([told("is slow"), told("has caught up"), world.cluster.logged("it carries").len()], [1, 1, 2]);
        world.finish_whole();
    }
}

#[test]
fn a_long_round_trip_is_no_failure() {
    for delays in [[300, 300], [300, 450], [900, 900]] {
        let mut world = World::new(1);
        let nodes = [(); 2].map(|()| world.cluster.add_node(&spec(&[RAIL; 2])));
        (0..4).for_each(|nic| world.cluster.network.lock().nics[nic].delay = delays[nic % 2] * MS);
        let messages = vec![Message { tag: 0, len: MESSAGE, room: MESSAGE, grouped: false }; 100];
        world.flows.push(Flow::open(&mut world.cluster, nodes, [8, 8], messages));
        assert!(world.run(delays[1] * 150 * MS, World::is_over) && world.flows[0].is_whole(), "{delays:?}");
        let sent: u64 = world.cluster.network.lock().nics.iter().map(|nic| nic.bytes_sent).sum();
        assert_eq!((world.cluster.logged(" is down"), sent), (vec![], 100 * MESSAGE as u64), "{delays:?}");
        world.wind_up();
    }
}

#[test]
fn an_all_to_all_on_slow_rails_fills_them_and_sends_nothing_twice() {
    // Bytes per second, at their true scale: 5 Mbit/s.
    const RATE: f64 = 625e3;
    for (ranks, len, count) in [(6, 1 << 20, 2), (14, 256 << 10, 1)] {
        let mut world = World::new(1);
        let nodes = Vec::from_iter((0..ranks).map(|_| world.cluster.add_node(&NodeSpec::plain(&[RATE; 2]))));
        for pair in nodes.iter().flat_map(|&from| nodes.iter().map(move |&to| [from, to])).filter(|it| it[0] != it[1]) {
            let messages = vec![Message { tag: 0, len, room: len, grouped: false }; count];
            world.flows.push(Flow::open(&mut world.cluster, pair, [count; 2], messages));
        }
        let each_sends = (ranks - 1) * count * len;
        let time_allowed = SECOND.mul_f64(each_sends as f64 / (2.0 * RATE) / 0.85);
        assert!(world.run(time_allowed, World::is_over) && world.flows.iter().all(Flow::is_whole), "{ranks}");
        let sent: u64 = world.cluster.network.lock().nics.iter().map(|nic| nic.bytes_sent).sum();
        assert_eq!((world.cluster.logged(" is down"), sent), (vec![], (ranks * each_sends) as u64));
        world.wind_up();
    }
}

#[test]
fn stuck_stripes_are_timed_as_closely_after_the_last_frame_as_before_it() {
    let mut world = streaming([&spec(&[RAIL]); 2]);
    (0..2).for_each(|nic| world.cluster.network.lock().nics[nic].delay = 20 * MS);
    world.run_for(SECOND);
    world.set_cable(0..1, Cable::PacketsOnly);
    world.run_for(2 * SECOND);
    assert!(world.cluster.count(0).stripes_voided > 0);
    world.set_cable(0..1, Cable::Whole);
    world.finish_whole();
}
