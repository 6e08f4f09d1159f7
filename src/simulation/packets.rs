//! What messages cost in packets.

use super::World;
use super::cluster::NodeSpec;
use super::flow::{Flow, Message};
use super::tests::{MS, SECOND};
use crate::memory::Kind;

const COUNT: usize = 500;

/// Two nodes on a fast rail, with a stream each way. Its receives are posted, and nothing has been sent.
fn connected(len: usize) -> World {
    connected_with_room(len, len, true)
}

fn connected_with_room(len: usize, room: usize, wide_notice: bool) -> World {
    let mut spec = NodeSpec::plain(&[50e9]);
    spec.abilities.wide_notice = wide_notice;
    let mut world = World::new(1);
    let [one, other] = [(); 2].map(|()| world.cluster.add_node(&spec));
    for nodes in [[one, other], [other, one]] {
        let messages = vec![Message { tag: 0, len, room, grouped: false }; COUNT];
        let mut flow = Flow::open(&mut world.cluster, nodes, [8, 8], messages);
        flow.allowed = 0;
        world.flows.push(flow);
    }
    world.run_for(SECOND);
    world
}

fn packets_sent(world: &World) -> u64 {
    world.cluster.network.lock().packets_sent
}

fn deliver(world: &mut World, flow: usize, count: usize) {
    world.flows[flow].allowed += count;
    assert!(world.run(SECOND, |world| world.flows[flow].sides[1].succeeded == world.flows[flow].allowed));
}

#[test]
fn adverts_acks_and_credit_ride_on_the_replies_of_a_ping_pong() {
    for len in [8, 2048, 8192] {
        let mut world = connected(len);
        let before = packets_sent(&world);
        (0..2 * COUNT).for_each(|turn| deliver(&mut world, turn % 2, 1));
        let packets = packets_sent(&world) - before;
        assert!(packets < 2 * COUNT as u64 + 10, "{len} bytes: {packets} packets");
    }
}

#[test]
fn a_wide_notice_saves_the_packet_that_gives_the_length_of_a_short_message() {
    let [narrow, wide] = [false, true].map(|wide_notice| {
        let mut world = connected_with_room(16 << 10, 32 << 10, wide_notice);
        let before = packets_sent(&world);
        (0..COUNT).for_each(|_| deliver(&mut world, 0, 1));
        packets_sent(&world) - before
    });
    // Pings come on top of the one packet that has the `Got` and the next advert.
    assert!(wide < COUNT as u64 * 11 / 10 && narrow > wide + COUNT as u64 * 9 / 10, "{narrow} packets, and {wide}");
}

#[test]
fn credit_waits_for_a_reply_only_until_half_is_owed() {
    let mut world = connected(8192);
    // After these, the receiver keeps its adverts.
    (0..64).for_each(|_| deliver(&mut world, 0, 1));
    let answers_at_once = [2, 4].map(|count| {
        world.run_for(10 * MS);
        let before = packets_sent(&world);
        deliver(&mut world, 0, count);
        packets_sent(&world) - before - count as u64
    });
    assert_eq!(answers_at_once, [0, 1]);
}

/// In a small collective of many ranks, nearly all sends are empty.
#[test]
fn a_small_send_from_an_accelerator_arrives_as_soon_as_one_from_the_host() {
    const EMPTY: usize = 40;
    let [host, accelerator] = [Kind::Host, Kind::Cuda(0)].map(|kind| {
        let (mut world, mut spec) = (World::new(1), NodeSpec::plain(&[50e9]));
        spec.abilities.accelerator = true;
        let nodes = [(); 2].map(|()| world.cluster.add_node(&spec));
        let message = |len| Message { tag: 0, len, room: 1024, grouped: false };
        let round = [message(8)].into_iter().chain([message(0); EMPTY]);
        let messages = round.cycle().take(6 * (1 + EMPTY)).collect();
        let mut flow = Flow::open_on(&mut world.cluster, nodes, [kind, Kind::Host], [8, 2], messages);
        flow.allowed = 0;
        world.flows.push(flow);
        world.run_for(SECOND);
        deliver(&mut world, 0, 1);
        let times = [(); 5].map(|()| {
            (0..EMPTY).for_each(|_| deliver(&mut world, 0, 1));
            let start = world.cluster.now;
            deliver(&mut world, 0, 1);
            world.cluster.now - start
        });
        times.into_iter().max().unwrap()
    });
    assert!(accelerator < host * 5 / 4, "{accelerator:?}, and {host:?} from the host");
}
