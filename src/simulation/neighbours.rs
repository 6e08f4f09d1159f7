//! Nodes on one host: the random suites again, and what only shared memory does.

use super::cluster::{PROFILE, SHARES_MEMORY};
use super::flow::{Flow, Message, POISON};
use super::tests::{MS, RAIL, SECOND, check_seeds, spec};
use super::{World, group_scenario, one_sided, puts, requests, scenario};
use crate::actors::DeviceMsg;
use crate::fabric::sim::{Cable, Profile};
use crate::memory::Kind;

/// Several times what a ring holds.
const LONG: usize = 1 << 20;

#[test]
fn the_random_suites_pass_with_shared_memory_and_rails_mixed() {
    SHARES_MEMORY.set(true);
    for profile in [None, Some(Profile::Verbs)] {
        PROFILE.set(profile);
        check_seeds(8, |seed| _ = scenario::run(seed));
        check_seeds(40, requests::cancel_at_random);
        check_seeds(40, one_sided::move_pages_at_random);
        check_seeds(40, puts::put_at_random);
        check_seeds(40, |seed| _ = group_scenario::run(seed));
    }
}

/// Node 0 is about to send node 1 `count` long messages, between memories of these kinds.
fn neighbours(kinds: [Kind; 2], count: usize) -> World {
    SHARES_MEMORY.set(true);
    PROFILE.set(Some(Profile::Verbs));
    let mut world = World::new(1);
    let nodes = [(); 2].map(|()| world.cluster.add_node(&spec(&[100.0 * RAIL; 2])));
    let messages = vec![Message { tag: 0, len: LONG, room: LONG, grouped: false }; count];
    world.flows.push(Flow::open_on(&mut world.cluster, nodes, kinds, [2, 2], messages));
    world.flows[0].starts = [SECOND; 2];
    world.run_for(99 * MS);
    assert!(nodes.iter().all(|&node| world.cluster.count(node).peers_sharing_memory == 1));
    world.flows[0].starts = Default::default();
    world
}

#[test]
fn only_accelerator_memory_takes_the_rails_to_a_neighbour() {
    for kinds in [[Kind::Host; 2], [Kind::Host, Kind::Cuda(0)], [Kind::Cuda(0), Kind::Host]] {
        let mut world = neighbours(kinds, 5);
        assert!(world.run(60 * SECOND, World::is_over));
        let striped: u64 = world.cluster.count(0).rails.iter().map(|rail| rail.bytes_sent).sum();
        assert_eq!(striped, if kinds == [Kind::Host; 2] { 0 } else { 5 * LONG as u64 }, "{kinds:?}");
        world.finish_whole();
    }
}

#[test]
fn neighbours_wait_for_each_other_for_an_hour_with_every_rail_cut() {
    let mut world = neighbours([Kind::Host; 2], 5);
    world.flows[0].starts[0] = 3600 * SECOND;
    world.set_cable(0..4, Cable::Cut);
    assert!(!world.run(3599 * SECOND, World::is_over) && world.run(3 * SECOND, World::is_over));
    assert_eq!(world.cluster.logged("peer"), [""; 0]);
    world.finish_whole();
}

/// Runs until node 0 has put part of the first message into the ring, and node 1 has read it.
fn in_mid_copy() -> World {
    let mut world = neighbours([Kind::Host; 2], 1);
    let has_begun = |world: &World| {
        let mut bytes = Vec::new();
        world.flows[0].sides[1].lease.clone().whole().append_to(&mut bytes);
        bytes.iter().any(|&byte| byte != POISON)
    };
    assert!(world.run(MS, has_begun) && !world.flows[0].is_over(0));
    world
}

#[test]
fn a_neighbour_that_dies_in_mid_copy_is_named_at_once() {
    for dead in [0, 1] {
        let mut world = in_mid_copy();
        world.cluster.crash(dead);
        world.run_for(5 * MS);
        assert_eq!(world.cluster.logged(&format!("peer node{dead} (pid 100{dead}) is gone")).len(), 1);
        assert!(world.is_over());
    }
}

#[test]
fn a_device_that_closes_blames_no_neighbour() {
    let mut world = in_mid_copy();
    world.cluster.call(0, DeviceMsg::Farewell);
    world.run_for(5 * MS);
    assert_eq!(world.cluster.logged("is gone"), [""; 0]);
    assert!(world.flows[0].is_over(1));
}

#[test]
fn a_stopped_neighbour_is_waited_for_until_the_timeout() {
    for (stop, is_lost) in [(20 * SECOND, false), (90 * SECOND, true)] {
        let mut world = in_mid_copy();
        world.cluster.nodes[1].paused_until = world.cluster.now + stop;
        assert!(world.run(stop + SECOND, World::is_over));
        assert!(!world.cluster.logged("has not answered on shared memory for 5 s").is_empty());
        assert_eq!(
            !world.cluster.logged("for 60 s; waiting on it: sends on 1 connection; giving up").is_empty(),
            is_lost
        );
        if !is_lost {
            world.finish_whole();
        }
    }
}
