//! The suites again under the rules of each hardware provider, and what only those providers do.

use super::cluster::PROFILE;
use super::flow::{Flow, Message};
use super::tests::{self, MESSAGE, MS, RAIL, SECOND, check_seeds, spec};
use super::{World, group_scenario, requests, scenario};
use crate::actors::DeviceMsg;
use crate::fabric::sim::{Cable, Profile};
use crate::memory::{Kind, Lease};
use crate::wire::RegionId;

fn run_suites(profile: Profile) {
    PROFILE.set(Some(profile));
    check_seeds(4, |seed| _ = scenario::run(seed));
    check_seeds(40, requests::cancel_at_random);
    check_seeds(40, super::one_sided::move_pages_at_random);
    check_seeds(40, super::puts::put_at_random);
    check_seeds(100, |seed| _ = group_scenario::run(seed));
    tests::any_rail_can_fail_in_any_way_and_comes_back_despite_tcp_backoff();
    tests::a_rail_that_passes_only_pings_is_left_out();
    tests::a_flapping_rail_is_held_back();
    tests::striping_matches_unequal_rails_and_follows_a_change_within_a_second();
    tests::an_outage_a_stop_and_a_suspension_are_all_survived();
    tests::a_live_peer_that_posts_nothing_for_an_hour_is_not_dead();
    tests::a_dead_peer_is_warned_of_then_named_and_harms_no_other();
    tests::a_connect_to_a_dead_peer_fails_unless_the_timeout_is_off();
}

#[test]
fn the_suites_pass_under_efa() {
    run_suites(Profile::Efa);
}

#[test]
fn the_suites_pass_under_efa_direct() {
    run_suites(Profile::EfaDirect);
}

#[test]
fn the_suites_pass_under_cxi() {
    run_suites(Profile::Cxi);
}

#[test]
fn the_suites_pass_under_verbs() {
    run_suites(Profile::Verbs);
}

/// Node 0 has four rails, and is about to send `count` messages from the host to node 1's accelerator.
fn to_accelerator(len: usize, count: usize) -> World {
    PROFILE.set(Some(Profile::Verbs));
    let mut world = World::new(1);
    let nodes = [(); 2].map(|()| world.cluster.add_node(&spec(&[RAIL; 4])));
    let messages = vec![Message { tag: 0, len, room: MESSAGE, grouped: false }; count];
    world.flows.push(Flow::open_on(&mut world.cluster, nodes, [Kind::Host, Kind::Cuda(0)], [1, 1], messages));
    world
}

impl World {
    fn flushes(&self) -> u64 {
        self.cluster.network.lock().nics.iter().map(|nic| nic.flushes).sum()
    }
}

#[test]
fn a_flush_reads_only_on_the_rails_that_delivered() {
    for (len, rails) in [(0, 0), (8, 1), (200, 1), (MESSAGE, 4)] {
        let mut world = to_accelerator(len, 10);
        world.flows[0].starts = [100 * MS; 2];
        world.run_for(100 * MS);
        assert!(world.run(SECOND, World::is_over) && world.flows[0].is_whole());
        assert_eq!(world.flushes(), 10 * rails, "messages of {len} bytes");
        world.wind_up();
    }
}

#[test]
fn an_early_message_reaches_the_accelerator_through_another_rail_if_its_own_has_died() {
    for alive in 4..8 {
        let mut world = to_accelerator(8, 1);
        world.flows[0].starts[1] = SECOND;
        world.run_for(SECOND);
        world.set_cable(4..8, Cable::Cut);
        world.set_cable(alive..alive + 1, Cable::Whole);
        assert!(world.run(5 * SECOND, World::is_over) && world.flows[0].is_whole());
    }
}

#[test]
fn a_receive_that_no_rail_can_deliver_fails_at_the_peer_timeout() {
    let mut world = to_accelerator(8, 1);
    world.flows[0].starts[1] = SECOND;
    world.run_for(SECOND);
    world.set_cable(4..8, Cable::Cut);
    assert!(!world.run(59 * SECOND, World::is_over) && world.run(4 * SECOND, World::is_over));
    assert!(world.flows[0].sides[1].error.as_ref().unwrap().to_string().contains("accelerator memory"));
}

#[test]
fn a_message_that_comes_after_a_revocation_is_ended_by_the_next() {
    let mut world = to_accelerator(8, 1);
    world.flows[0].starts[0] = SECOND;
    world.run_for(SECOND);
    world.cluster.network.lock().faults.cq_error = 1.0;
    for _ in 0..2 {
        world.flows[0].revoke(&mut world.cluster, 1);
        world.run_for(50 * MS);
    }
    assert!(world.run(SECOND, World::is_over) && world.flows[0].sides[1].error.is_some());
}

#[test]
fn under_efa_a_peer_holds_few_of_the_packets_that_follow_a_loss() {
    PROFILE.set(Some(Profile::Efa));
    let mut world = World::new(1);
    let nodes = [(); 2].map(|()| world.cluster.add_node(&spec(&[RAIL])));
    let messages = vec![Message { tag: 0, len: MESSAGE, room: MESSAGE, grouped: false }];
    world.flows.push(Flow::open(&mut world.cluster, nodes, [1, 1], messages));
    world.flows[0].starts[0] = 4 * 3600 * SECOND;
    for (cable, seconds) in [(Cable::Whole, 1), (Cable::Cut, 5), (Cable::Whole, 4 * 3600)] {
        world.set_cable(0..1, cable);
        world.run_for(seconds * SECOND);
    }
    assert!(world.run(SECOND, World::is_over) && world.flows[0].is_whole());
    let withheld: u64 = world.cluster.network.lock().nics.iter().map(|nic| nic.withheld).sum();
    assert!((1..300).contains(&withheld), "{withheld}");
}

#[test]
fn under_efa_a_peer_that_gave_us_up_during_a_cut_can_be_connected_to_again() {
    PROFILE.set(Some(Profile::Efa));
    let mut world = World::new(1);
    let nodes = [(); 2].map(|()| world.cluster.add_node(&spec(&[RAIL])));
    let messages = vec![Message { tag: 0, len: MESSAGE, room: MESSAGE, grouped: false }];
    world.flows.push(Flow::open(&mut world.cluster, nodes, [1, 1], messages.clone()));
    world.flows[0].starts[0] = 3600 * SECOND;
    for (cable, seconds) in [(Cable::Whole, 1), (Cable::Cut, 70), (Cable::Whole, 1)] {
        world.set_cable(0..1, cable);
        world.run_for(seconds * SECOND);
    }
    assert!(world.flows[0].sides[1].error.is_some());
    world.flows.push(Flow::open(&mut world.cluster, nodes, [1, 1], messages));
    assert!(world.run(5 * SECOND, |world| world.flows[1].is_whole()));
}

#[test]
fn a_registration_that_one_rail_refuses_is_undone_on_the_others() {
    let mut world = World::new(1);
    let node = world.cluster.add_node(&spec(&[RAIL; 4]));
    world.cluster.network.lock().nics[2].refuses_memory = true;
    let memory = Lease::owned(RegionId(1), vec![0; 64]).memory().clone();
    let slot = world.cluster.ask(node, |done| DeviceMsg::Register(memory, done));
    assert!(world.run(SECOND, |_| slot.is_done()) && slot.read(|()| ()).is_err());
    assert!(world.cluster.network.lock().nics.iter().all(|nic| nic.holds_nothing()));
}

#[test]
#[should_panic(expected = "the CPU must not write accelerator memory")]
fn the_cpu_cannot_write_accelerator_memory() {
    Lease::owned_as(Kind::Rocm(0), RegionId(1), vec![0; 8]).whole().fill_from(&[1]);
}

#[test]
#[should_panic(expected = "the CPU must not read accelerator memory")]
fn the_cpu_cannot_read_accelerator_memory() {
    Lease::owned_as(Kind::Neuron(0), RegionId(1), vec![0; 8]).whole().append_to(&mut Vec::new());
}
