use std::ops::Range;
use std::panic::{RefUnwindSafe, catch_unwind};
use std::time::Duration;

use super::cluster::NodeSpec;
use super::flow::{Flow, Message};
use super::{World, heap, scenario};
use crate::ErrorKind;
use crate::actors::{DeviceMsg, Patience, REMOVED, Safeguard};
use crate::fabric::sim::Cable;
use crate::wire::Address;

pub(super) const MS: Duration = Duration::from_millis(1);
pub(super) const SECOND: Duration = Duration::from_secs(1);
/// Bytes per second. Rates and sizes here are a hundredth of a real rail's, which keeps the times.
pub(super) const RAIL: f64 = 1.25e6;
pub(super) const MESSAGE: usize = 10 * 1024;

/// Runs 2,000 seeds, or those of `MULTIRAIL_TEST_SEEDS`; of a range, only one in `sparsity`.
pub(super) fn check_seeds(sparsity: usize, run: impl Fn(u64) + RefUnwindSafe) {
    let text = std::env::var("MULTIRAIL_TEST_SEEDS").unwrap_or("0..2000".into());
    let number = |text: &str| text.parse::<u64>().expect("MULTIRAIL_TEST_SEEDS is SEED or FIRST..END");
    let seeds = text
        .split_once("..")
        .map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end));
    let breaks = |&seed: &u64| catch_unwind(|| run(seed)).inspect_err(|_| eprintln!("seed {seed} failed")).is_err();
    let failed: Vec<_> = seeds.step_by(sparsity).filter(breaks).take(8).collect();
    assert!(failed.is_empty(), "replay one with MULTIRAIL_TEST_SEEDS: {failed:?}");
}

/// Under these seeds stripes are resent over slow NICs, whose queues must not grow without end.
#[test]
fn streams_recover_from_a_spell_that_floods_slow_rails() {
    [83_388, 96_414, 104_373].into_iter().for_each(|seed| _ = scenario::run(seed));
}

fn run_in_bounded_memory(seed: u64) {
    let peak = heap::peak_of(|| _ = scenario::run(seed));
    assert!(peak < 16 << 20, "the run needed {peak} bytes");
}

#[test]
fn random_faults_break_no_guarantee() {
    check_seeds(1, run_in_bounded_memory);
}

#[test]
fn random_faults_break_no_guarantee_of_joint_writes() {
    assert!((0..20).map(scenario::run_with_joint_writes).sum::<u64>() > 200, "too few to show anything");
    check_seeds(8, |seed| _ = scenario::run_with_joint_writes(seed));
}

#[test]
fn long_queues_of_pings_take_little_memory() {
    [9958, 28_018, 125_864].into_iter().for_each(run_in_bounded_memory);
}

#[test]
fn a_seed_replays_exactly() {
    assert!((0..20).all(|seed| scenario::run(seed) == scenario::run(seed)));
    assert_ne!(scenario::run(1), scenario::run(2));
}

fn is_caught(removed: Safeguard, complaint: &str) -> bool {
    REMOVED.set(Some(removed));
    let mut panics = (0..300).filter_map(|seed| catch_unwind(|| scenario::run(seed)).err());
    panics.any(|panic| panic.downcast_ref::<String>().is_some_and(|text| text.contains(complaint)))
}

#[test]
fn the_simulation_catches_a_removed_fence() {
    assert!(is_caught(Safeguard::Fence, "wrote to a buffer that was given back"));
}

#[test]
fn the_simulation_catches_a_removed_duplicate_check() {
    assert!(is_caught(Safeguard::DuplicateCheck, "wrong"));
}

pub(super) fn spec(rates: &[f64]) -> NodeSpec {
    let mut spec = NodeSpec::plain(rates);
    (spec.tunables.stripe_min, spec.tunables.eager_limit) = (640, Some(80));
    spec
}

/// Node 0 streams to node 1 for longer than any test runs.
pub(super) fn streaming(specs: [&NodeSpec; 2]) -> World {
    let mut world = World::new(1);
    let nodes = specs.map(|spec| world.cluster.add_node(spec));
    world.cluster.network.lock().backs_off = true;
    let messages = vec![Message { tag: 0, len: MESSAGE, room: MESSAGE, grouped: false }; 200_000];
    world.flows.push(Flow::open(&mut world.cluster, nodes, [8, 8], messages));
    world.run_for(SECOND);
    world
}

impl World {
    /// Runs for `span`. Returns the stream's speed in rails, and its longest stall.
    pub(super) fn measure(&mut self, span: Duration) -> (f64, Duration) {
        let (end, before, mut stall) = (self.cluster.now + span, self.flows[0].bytes_received, Duration::ZERO);
        while self.cluster.now < end {
            let (since, bytes) = (self.cluster.now, self.flows[0].bytes_received);
            self.run(end - since, |world| world.flows[0].bytes_received > bytes);
            stall = stall.max(self.cluster.now - since);
        }
        ((self.flows[0].bytes_received - before) as f64 / span.as_secs_f64() / RAIL, stall)
    }

    pub(super) fn set_cable(&mut self, nics: Range<usize>, cable: Cable) {
        self.cluster.network.lock().nics[nics].iter_mut().for_each(|nic| nic.cable = cable);
    }

    pub(super) fn finish_whole(mut self) {
        self.flows[0].wind_down();
        assert!(self.run(60 * SECOND, World::is_over) && self.flows[0].is_whole());
        self.wind_up();
    }
}

#[test]
pub(super) fn any_rail_can_fail_in_any_way_and_comes_back_despite_tcp_backoff() {
    let mut sendrecv = spec(&[RAIL; 4]);
    (sendrecv.abilities.write, sendrecv.abilities.write_notice) = (!sendrecv.abilities.tagged, false);
    for (nic, cable, spec) in
        [(0, Cable::Cut, &spec(&[RAIL; 4])), (1, Cable::Mute, &sendrecv), (7, Cable::Deaf, &spec(&[RAIL; 4]))]
    {
        let mut world = streaming([spec, spec]);
        world.set_cable(nic..nic + 1, cable);
        let ((_, stall), (degraded, _)) = (world.measure(SECOND), world.measure(13 * SECOND));
        world.set_cable(nic..nic + 1, Cable::Whole);
        world.run_for(3 * SECOND);
        let (mended, _) = world.measure(SECOND);
        assert!(stall <= 500 * MS && degraded > 2.8 && mended > 3.7, "{cable:?}: {stall:?} {degraded} {mended}");
        // With no subnets to go by, a rail has several paths, so the peer's rail is named too.
        let theirs = if spec.abilities.subnet_mask == Address::NONE {
            format!(", its rail {},", nic % 4)
        } else {
            String::new()
        };
        let path = format!("node0: rail{} to peer node1 (pid 1001){theirs} is", nic % 4);
        assert_eq!(
            [" down", " up again", ""].map(|news| world.cluster.logged(&(path.clone() + news)).len()),
            [1, 1, 2]
        );
        world.finish_whole();
    }
}

#[test]
pub(super) fn a_rail_that_passes_only_pings_is_left_out() {
    let mut world = streaming([&spec(&[RAIL; 3]); 2]);
    world.set_cable(1..2, Cable::PacketsOnly);
    world.run_for(20 * SECOND);
    let (speed, _) = world.measure(20 * SECOND);
    assert!(speed > 1.6, "{speed}");
    world.set_cable(1..2, Cable::Whole);
    world.finish_whole();
}

#[test]
fn a_rail_that_is_slow_to_connect_holds_up_no_other() {
    let mut world = streaming([&spec(&[RAIL; 2]); 2]);
    world.cluster.network.lock().nics[1].connected_at = world.cluster.now + 3 * SECOND;
    let (_, stall) = world.measure(3 * SECOND);
    assert!(stall < 150 * MS, "{stall:?}");
    world.run_for(2 * SECOND);
    assert!(world.measure(SECOND).0 > 1.85);
    world.finish_whole();
}

#[test]
fn a_stripe_that_is_lost_without_a_word_is_sent_again_while_others_keep_its_path_busy() {
    let mut world = streaming([&spec(&[RAIL]); 2]);
    world.cluster.network.lock().nics[0].loses_stripe = true;
    world.run_for(5 * SECOND);
    assert!(world.cluster.count(0).stripes_voided > 0);
    world.finish_whole();
}

#[test]
fn a_peer_that_only_pings_can_reach_is_warned_of_and_given_up() {
    for (eager_limit, backs_off) in [(80, true), (15 * 1024, true), (15 * 1024, false)] {
        let mut spec = spec(&[RAIL]);
        spec.tunables.eager_limit = Some(eager_limit);
        let mut world = World::new(1);
        let nodes = [(); 2].map(|()| world.cluster.add_node(&spec));
        world.cluster.network.lock().backs_off = backs_off;
        world.set_cable(0..1, Cable::PingsOnly);
        let messages = vec![Message { tag: 0, len: MESSAGE, room: MESSAGE, grouped: false }];
        world.flows.push(Flow::open(&mut world.cluster, nodes, [1, 1], messages));
        let over = world.run(130 * SECOND, World::is_over);
        assert!(over && world.flows[0].sides[1].error.is_some(), "{eager_limit}: {:?}", world.cluster.logged(""));
        assert_eq!(world.cluster.logged("node1 (pid 1001) answers pings, but no data has reached it").len(), 2);
    }
}

#[test]
fn a_flush_in_the_same_turn_as_a_send_waits_for_its_ack() {
    let mut world = World::new(1);
    let nodes = [(); 2].map(|()| world.cluster.add_node(&spec(&[RAIL])));
    let messages = vec![Message { tag: 0, len: 8, room: 8, grouped: false }];
    world.flows.push(Flow::open(&mut world.cluster, nodes, [1, 1], messages));
    world.flows[0].starts[0] = SECOND;
    world.run_for(SECOND);
    world.cluster.crash(1);
    world.tend(0);
    let flushed = world.cluster.ask(0, |done| DeviceMsg::Flush(Patience::Linger, done));
    assert!(!world.run(4 * SECOND, |_| flushed.is_done()) && world.run(2 * SECOND, |_| flushed.is_done()));
    assert!(world.flows[0].sides[0].succeeded == 1 && flushed.read(|()| ()).is_err());
}

#[test]
fn an_exit_waits_for_a_stopped_peer_and_an_abort_does_not() {
    let mut world = World::new(1);
    let nodes = [(); 2].map(|()| world.cluster.add_node(&spec(&[RAIL])));
    let messages = vec![Message { tag: 0, len: 8, room: 8, grouped: false }];
    world.flows.push(Flow::open(&mut world.cluster, nodes, [1, 1], messages));
    world.flows[0].starts[0] = SECOND;
    world.run_for(SECOND);
    world.cluster.nodes[1].paused_until = 50 * SECOND;
    world.tend(0);
    let [brief, full] =
        [Patience::Brief, Patience::Full].map(|it| world.cluster.ask(0, |done| DeviceMsg::Flush(it, done)));
    assert!(world.run(500 * MS, |_| brief.is_done()) && !world.run(48 * SECOND, |_| full.is_done()));
    assert!(world.run(2 * SECOND, |_| full.is_done()) && full.read(|()| ()).is_ok());
    world.cluster.crash(0);
    assert!(world.run(SECOND, World::is_over) && world.flows[0].is_whole());
}

#[test]
fn a_flood_of_small_sends_to_a_stopped_peer_is_held_back_and_then_all_arrives() {
    let (mut world, spec) = (World::new(1), NodeSpec::plain(&[1e9]));
    let nodes = [(); 2].map(|()| world.cluster.add_node(&spec));
    for _ in 0..200 {
        let messages = vec![Message { tag: 0, len: 8192, room: 8192, grouped: false }; 7];
        world.flows.push(Flow::open(&mut world.cluster, nodes, [1, 1], messages));
    }
    world.flows.iter_mut().for_each(|flow| flow.starts = [SECOND, 10 * SECOND]);
    world.run_for(SECOND);
    world.cluster.nodes[1].paused_until = 5 * SECOND;
    let sent = |world: &World| world.flows.iter().map(|flow| flow.sides[0].succeeded).sum::<usize>();
    world.run_for(3 * SECOND);
    assert!((1000..=1024).contains(&sent(&world)), "{}", sent(&world));
    assert!(world.run(5 * SECOND, |world| sent(world) == 1400), "they go on with no receive posted");
    world.run_for(5 * SECOND);
    assert!(world.run(10 * SECOND, World::is_over) && world.flows.iter().all(Flow::is_whole));
}

#[test]
fn a_peer_that_every_path_refuses_is_dead_at_once_and_a_stopped_one_is_not() {
    let mut world = streaming([&spec(&[RAIL; 2]); 2]);
    world.cluster.network.lock().refuses = true;
    world.cluster.nodes[1].paused_until = world.cluster.now + 3 * SECOND;
    world.run_for(4 * SECOND);
    assert!(world.measure(SECOND).0 > 1.85);
    world.cluster.crash(1);
    assert!(world.run(500 * MS, |world| world.flows[0].is_over(0)));
    let error = world.flows[0].sides[0].error.clone().unwrap();
    assert!(error.kind() == ErrorKind::PeerLost && error.to_string().contains("node1 (pid 1001) is gone"), "{error}");
}

#[test]
fn one_fence_serves_for_every_receive_that_is_aborted_while_its_sender_is_silent() {
    let mut world = streaming([&spec(&[RAIL; 2]); 2]);
    let messages = world.flows[0].messages[..1000].to_vec();
    (0..20).for_each(|_| world.flows.push(Flow::open(&mut world.cluster, [0, 1], [2, 2], messages.clone())));
    world.run_for(SECOND);
    let start = world.cluster.now;
    world.cluster.nodes[0].paused_until = start + 5 * SECOND;
    for flow in 1..=20 {
        world.flows[flow].revoke(&mut world.cluster, 1);
        assert!(world.run(SECOND, |world| world.flows[flow].is_over(1)));
    }
    let took = world.cluster.now - start;
    let fences = Vec::from_iter(world.cluster.count(1).rails.iter().map(|rail| rail.fences));
    assert!(took < SECOND && fences == [1, 1], "{took:?} and {fences:?}");
    world.run_for(6 * SECOND);
    assert!(world.measure(SECOND).0 > 1.85);
    world.finish_whole();
}

#[test]
fn aborting_64_receives_from_a_silent_peer_costs_a_healthy_stream_no_more_than_what_it_has_in_flight() {
    let spec = spec(&[RAIL; 2]);
    let mut world = streaming([&spec; 2]);
    let (silent, messages) = (world.cluster.add_node(&spec), world.flows[0].messages[..1000].to_vec());
    let (undisturbed, _) = world.measure(2 * SECOND);
    (0..64).for_each(|_| world.flows.push(Flow::open(&mut world.cluster, [silent, 1], [2, 2], messages.clone())));
    world.run_for(SECOND);
    world.cluster.nodes[silent].paused_until = world.cluster.now + 9 * SECOND;
    world.run_for(SECOND);
    let (start, before) = (world.cluster.now, world.flows[0].bytes_received);
    for flow in 1..=64 {
        world.flows[flow].revoke(&mut world.cluster, 1);
        assert!(world.run(start + SECOND - world.cluster.now, |world| world.flows[flow].is_over(1)));
    }
    world.run_for(start + SECOND - world.cluster.now);
    let speed = (world.flows[0].bytes_received - before) as f64 / RAIL;
    assert!(
        speed > undisturbed - (8 * MESSAGE) as f64 / RAIL,
        "{speed} rails in that second, and {undisturbed} before"
    );
    world.run_for(9 * SECOND);
    world.finish_whole();
}

#[test]
pub(super) fn a_flapping_rail_is_held_back() {
    let mut world = streaming([&spec(&[RAIL; 2]); 2]);
    let flap = |world: &mut World| {
        let before = world.cluster.network.lock().nics[1].bytes_sent;
        for (cable, span) in [(Cable::Cut, 500 * MS), (Cable::Whole, 2500 * MS)] {
            world.set_cable(1..2, cable);
            world.run_for(span);
        }
        world.cluster.network.lock().nics[1].bytes_sent - before
    };
    let carried: Vec<_> = (0..8).map(|_| flap(&mut world)).collect();
    assert!(carried[0] > 0 && carried[7] == 0, "{carried:?}");
    world.run_for(33 * SECOND);
    assert!(world.measure(SECOND).0 > 1.85);
    world.finish_whole();
}

#[test]
pub(super) fn striping_matches_unequal_rails_and_follows_a_change_within_a_second() {
    let rates = [2.0, 1.0, 0.5, 0.25].map(|rate| rate * RAIL);
    let mut world = streaming([&spec(&rates); 2]);
    let (before, _) = world.measure(SECOND);
    (0..4).for_each(|nic| world.cluster.network.lock().nics[nic].rate = rates[3 - nic]);
    world.run_for(SECOND);
    let (after, _) = world.measure(SECOND);
    assert!(before.min(after) > 0.95 * 3.75, "{before} {after}");
}

#[test]
fn rails_in_another_order_with_no_subnets_to_go_by_find_each_other() {
    let (mut ours, mut theirs) = (spec(&[RAIL; 4]), spec(&[RAIL; 3]));
    theirs.rails = vec![(2, RAIL), (9, RAIL), (0, RAIL)];
    (ours.abilities.subnet_mask, theirs.abilities.subnet_mask) = (Address::NONE, Address::NONE);
    let mut world = streaming([&ours, &theirs]);
    let (speed, _) = world.measure(SECOND);
    assert!(speed > 1.85 && world.cluster.count(0).rails.iter().map(|rail| rail.paths_up).eq([1, 0, 1, 0]), "{speed}");
}

#[test]
pub(super) fn an_outage_a_stop_and_a_suspension_are_all_survived() {
    let mut world = streaming([&spec(&[RAIL; 2]); 2]);
    world.set_cable(0..2, Cable::Cut);
    world.run_for(55 * SECOND);
    world.set_cable(0..2, Cable::Whole);
    world.run_for(10 * SECOND);
    assert!(world.measure(SECOND).0 > 1.85);

    let failures = world.cluster.logged("is down").len();
    for (nodes, span) in [(1..2, 59 * SECOND), (0..2, 3600 * SECOND)] {
        let until = world.cluster.now + span;
        world.cluster.nodes[nodes].iter_mut().for_each(|node| node.paused_until = until);
        world.run_for(span + SECOND);
        assert!(world.measure(SECOND).0 > 1.85);
    }
    assert_eq!(world.cluster.logged("is down").len(), failures);
    world.finish_whole();
}

#[test]
pub(super) fn a_live_peer_that_posts_nothing_for_an_hour_is_not_dead() {
    for late_side in 0..2 {
        let mut world = World::new(1);
        let nodes = [(); 2].map(|()| world.cluster.add_node(&spec(&[RAIL; 2])));
        let messages = vec![Message { tag: 0, len: MESSAGE, room: MESSAGE, grouped: false }];
        world.flows.push(Flow::open(&mut world.cluster, nodes, [1, 1], messages));
        world.flows[0].starts[late_side] = 3600 * SECOND;
        world.run_for(3600 * SECOND);
        assert!(world.run(SECOND, World::is_over) && world.flows[0].is_whole());
        assert_eq!(world.cluster.logged(""), [""; 0]);
    }
}

#[test]
pub(super) fn a_dead_peer_is_warned_of_then_named_and_harms_no_other() {
    for (dead, waiting) in [(1, "sends on 1 connection"), (0, "receives on 1 connection")] {
        let mut world = streaming([&spec(&[RAIL; 2]); 2]);
        let (alive, third) = (1 - dead, world.cluster.add_node(&spec(&[RAIL; 2])));
        let messages = world.flows[0].messages.clone();
        world.flows.push(Flow::open(&mut world.cluster, [third, alive], [8, 8], messages));
        world.cluster.crash(dead);
        world.run_for(5200 * MS);
        let peer = format!("node{dead} (pid 100{dead})");
        assert_eq!(world.cluster.logged(&format!("{peer} has not answered on rail0 or rail1 for 5 s")).len(), 1);
        assert!(!world.run(54 * SECOND, |world| world.flows[0].is_over(alive)));
        assert!(world.run(SECOND, |world| world.flows[0].is_over(alive)));
        let error = world.flows[0].sides[alive].error.clone().unwrap();
        assert_eq!((error.kind(), error.peer(), error.rails().len()), (ErrorKind::PeerLost, Some(&*peer), 2));
        assert!(error.to_string().contains("for 60 s") && error.to_string().contains(waiting), "{error}");
        world.flows.swap(0, 1);
        assert!(world.measure(SECOND).0 > 1.85);
        world.flows[0].wind_down();
        assert!(world.run(SECOND, World::is_over) && world.flows[0].is_whole());
    }
}

#[test]
pub(super) fn a_connect_to_a_dead_peer_fails_unless_the_timeout_is_off() {
    for timeout in [Some(2 * SECOND), None] {
        let (mut world, mut spec) = (World::new(1), spec(&[RAIL]));
        spec.tunables.peer_timeout = timeout;
        let nodes = [(); 2].map(|()| world.cluster.add_node(&spec));
        world.cluster.crash(1);
        let messages = vec![Message { tag: 0, len: 1, room: 1, grouped: false }];
        world.flows.push(Flow::open(&mut world.cluster, nodes, [1, 1], messages));
        assert_eq!(world.run(timeout.map_or(600 * SECOND, |it| it + 100 * MS), World::is_over), timeout.is_some());
        assert!(!world.cluster.logged("node1 (pid 1001) has not answered on rail0").is_empty());
        assert!(!world.cluster.logged("connects on 1 connection").is_empty());
    }
}

#[test]
fn peers_with_no_protocol_in_common_refuse_clearly() {
    let (mut writes, mut tagged) = (spec(&[RAIL]), spec(&[RAIL]));
    (writes.abilities.tagged, tagged.abilities.write, tagged.abilities.write_notice) = (false, false, false);
    let error = streaming([&writes, &tagged]).flows[0].sides[0].error.clone().unwrap();
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("MULTIRAIL_PROTOCOL"), "{error}");
}

#[test]
fn stray_packets_and_another_version_are_counted_and_harm_nothing() {
    let mut world = streaming([&spec(&[RAIL; 2]); 2]);
    let before = world.cluster.count(1).strays;
    for packet in
        [&b""[..], b"noise", b"MRAL\x07\x01", b"MRAL\x08", b"MRAL\x08", &[b"MRAL\x07\x01\0", &[0; 48][..]].concat()]
    {
        world.cluster.network.lock().inject(2, packet.to_vec());
    }
    world.run_for(SECOND);
    assert_eq!((before, world.cluster.count(1).strays, world.cluster.logged("wire version 8").len()), (0, 6, 1));
    world.finish_whole();
}

#[test]
fn a_long_stream_under_repeated_cuts_holds_no_more_memory_at_the_end() {
    let mut world = streaming([&spec(&[RAIL; 2]); 2]);
    world.cluster.network.lock().reserve_ports(10_000);
    let mut rounds = |count| {
        for round in 0..count {
            world.set_cable(round % 2..round % 2 + 1, Cable::Cut);
            world.run_for(SECOND);
            world.set_cable(0..2, Cable::Whole);
            world.run_for(3 * SECOND);
        }
        world.cluster.log.lock().unwrap().clear();
        heap::live()
    };
    let (early, late) = (rounds(10), rounds(30));
    assert!(late - early < 32 * 1024, "{early} then {late}");
}

#[test]
fn ten_thousand_peers_take_linear_memory_and_are_silent_when_idle() {
    let (mut world, spec) = (World::new(1), spec(&[RAIL; 2]));
    let centre = world.cluster.add_node(&spec);
    let message = Message { tag: 0, len: 1000, room: 1000, grouped: false };
    let mut heap_at = Vec::new();
    for peer in 0..10_000 {
        if peer % 2500 == 0 {
            heap_at.push(heap::live());
        }
        let node = world.cluster.add_node(&spec);
        let mut flow = Flow::open(&mut world.cluster, [node, centre], [1, 1], vec![message]);
        while !flow.is_whole() {
            let node = world.cluster.step(Duration::MAX).unwrap();
            flow.tend(&mut world.cluster, node);
        }
        world.flows.push(flow);
    }
    heap_at.push(heap::live());
    let quarters: Vec<_> = heap_at.windows(2).map(|pair| (pair[1] - pair[0]) / 2500).collect();
    assert!(quarters[3] < 2 * quarters[0], "bytes for each peer and its node, by quarter: {quarters:?}");

    world.cluster.idle_for(SECOND);
    let packets = world.cluster.network.lock().packets_sent;
    world.cluster.idle_for(3600 * SECOND);
    assert_eq!(world.cluster.network.lock().packets_sent, packets);
    assert_eq!(world.cluster.count(centre).peers, 10_000);

    let before = heap::live();
    world.cluster.call(centre, |done| DeviceMsg::Flush(Patience::Full, done));
    world.cluster.crash(centre);
    let each = (before - heap::live()) / 10_000;
    eprintln!("the device held {each} bytes for each peer; by quarter, with the peers' own: {quarters:?}");
    assert!(each < 8 * 1024, "{each}");
}
