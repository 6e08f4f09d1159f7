//! What users are told when a rail, and not a peer, is at fault.

use super::World;
use super::flow::{Flow, Message};
use super::tests::{MESSAGE, RAIL, SECOND, spec};
use crate::ErrorKind;
use crate::actors::DeviceMsg;
use crate::fabric::sim::Cable;

/// Two nodes of two rails. Once `prepare` has run, node 0 connects and starts a stream of about 2 s on one rail.
fn start(prepare: impl FnOnce(&mut World)) -> World {
    let mut world = World::new(1);
    let nodes = [(); 2].map(|()| world.cluster.add_node(&spec(&[RAIL; 2])));
    prepare(&mut world);
    let messages = vec![Message { tag: 0, len: MESSAGE, room: MESSAGE, grouped: false }; 250];
    world.flows.push(Flow::open(&mut world.cluster, nodes, [8, 8], messages));
    world
}

fn run_short(world: &mut World, nics: &[usize]) {
    nics.iter().for_each(|&nic| world.cluster.network.lock().nics[nic].short_of_memory = true);
}

#[test]
fn a_rail_that_is_dead_from_the_start_is_logged_and_so_is_its_return() {
    let mut world = start(|world| world.set_cable(1..2, Cable::Cut));
    world.run_for(SECOND);
    assert_eq!(world.cluster.logged("rail1 to peer node1 (pid 1001) is down: it has never answered").len(), 1);
    assert!(world.cluster.logged("rail0 to peer").is_empty());
    world.set_cable(1..2, Cable::Whole);
    assert!(world.run(5 * SECOND, World::is_over) && world.flows[0].is_whole());
    assert_eq!(world.cluster.logged("rail1 to peer node1 (pid 1001) is up again").len(), 1);
}

#[test]
fn the_loss_of_a_peer_is_logged_with_what_led_up_to_it() {
    let mut world = start(|_| ());
    world.run_for(SECOND / 4);
    world.set_cable(1..2, Cable::Cut);
    world.run_for(SECOND / 2);
    world.set_cable(0..1, Cable::Cut);
    assert!(world.run(70 * SECOND, |world| world.flows[0].is_over(0)));
    let lines = world.cluster.logged("node0: what led up to the next error: 60.");
    let events = ["s ago, path down: rail1 to peer node1 (pid 1001)", "; 55.0 s ago, peer silent: node1 (pid 1001)"];
    assert!(lines.len() == 1 && events.iter().all(|event| lines[0].contains(event)), "{lines:#?}");
}

#[test]
fn a_device_that_is_closing_does_not_blame_the_peer_for_ending_the_session() {
    let mut world = start(|_| ());
    world.run_for(SECOND / 4);
    world.cluster.call(1, DeviceMsg::Farewell);
    world.run_for(SECOND / 4);
    let errors = world.flows[0].sides.each_ref().map(|side| side.error.as_ref().map(ToString::to_string));
    assert_eq!(errors, [Some("peer node1 (pid 1001) has exited".into()), None]);
}

#[test]
fn a_connect_that_no_rail_has_memory_for_fails_soon_and_blames_no_peer() {
    let mut world = start(|world| run_short(world, &[0, 1]));
    assert!(world.run(2 * SECOND, |world| world.flows[0].is_over(0)));
    let error = world.flows[0].sides[0].error.clone().unwrap();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::Limit, None));
    assert_eq!(error.to_string(), "this process cannot use rail0: a simulated limit");
    assert!(world.cluster.logged("has not answered").is_empty());
}

#[test]
fn one_rail_that_is_short_of_memory_is_named_once_and_the_other_carries_on() {
    let mut world = start(|world| run_short(world, &[1]));
    assert!(world.run(5 * SECOND, World::is_over) && world.flows[0].is_whole());
    assert_eq!(world.cluster.logged("this process cannot use rail1: a simulated limit").len(), 1);
}
