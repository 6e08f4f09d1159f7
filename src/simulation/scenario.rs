//! One random run: a few nodes, streams between them, a spell of faults, and what must hold after.

use std::time::Duration;

use fastrand::Rng;

use super::World;
use super::cluster::NodeSpec;
use super::flow::{Flow, Message};
use crate::actors::{DeviceMsg, Patience};
use crate::wire::VERSION;

/// How long the streams get, once faults have stopped. Far less than TCP's back-off can last.
const RECOVERY_MAX: Duration = Duration::from_secs(40);

struct Scenario {
    world: World,
    rng: Rng,
    /// How long faults last.
    spell: Duration,
    peer_timeout: Duration,
    /// The timeout is so short that a live peer may be given up.
    hasty: bool,
    /// Streams are long, and most of their messages are alike.
    uniform: bool,
    /// By flow: an end was closed, or its node crashed, so it need not deliver everything.
    broken: Vec<bool>,
}

/// Panics if a guarantee is broken. Returns a digest of what happened.
pub(super) fn run(seed: u64) -> (u64, u64) {
    let world = play(seed, false, |_| ());
    let bytes = world.flows.iter().map(|flow| flow.bytes_received).sum();
    (bytes, world.cluster.network.lock().packets_sent)
}

/// The same on nodes that have one tcp rail each. Returns how many joint writes they made.
pub(super) fn run_with_joint_writes(seed: u64) -> u64 {
    let world = play(seed, true, |spec| {
        let abilities = &mut spec.abilities;
        (abilities.write, abilities.write_notice, abilities.wide_notice) = (true, true, true);
        (abilities.costly_packets, abilities.operation_max) = (true, usize::MAX);
        (spec.rails, spec.apart, spec.tunables.eager_limit) = (vec![(0, 1e7)], false, Some(100));
    });
    world.cluster.network.lock().writes_in_pieces
}

fn play(seed: u64, uniform: bool, adjust: fn(&mut NodeSpec)) -> World {
    let mut rng = Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let spell = Duration::from_millis(if rng.u8(..20) == 0 { rng.u64(3000..20_000) } else { rng.u64(50..2000) });
    let hasty = rng.u8(..8) == 0;
    let peer_timeout = if hasty { Duration::from_millis(500) } else { 2 * spell + Duration::from_secs(8) };
    let mut scenario =
        Scenario { world: World::new(seed), rng, spell, peer_timeout, hasty, uniform, broken: Vec::new() };
    let nodes = scenario.pick([2, 2, 2, 3]);
    scenario.world.cluster.populate_with(nodes, peer_timeout, adjust);
    scenario.misbehave();
    scenario.recover();
    scenario.leave();
    scenario.world.wind_up();
    scenario.world
}

impl Scenario {
    fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.rng.usize(..N)]
    }

    fn open_flow(&mut self, nodes: [usize; 2], count: usize) {
        let (tags, size_max, mut group) = (self.pick([1, 1, 3, 50]), self.pick([300, 4000, 12_000]), 0);
        let mut message = |_| {
            let len = self.rng.usize(..=size_max) >> self.pick([0, 0, 0, 2, 6, 20]);
            let room = self.pick([len, len, size_max, size_max, len / 3]);
            group = if group < 3 && self.rng.u8(..4) == 0 { group + 1 } else { 0 };
            Message { tag: self.rng.u32(..tags), len, room, grouped: group > 0 }
        };
        let mut messages: Vec<_> = (0..count).map(&mut message).collect();
        if self.uniform {
            let (len, room) = (self.pick([200, 600, 600]), self.pick([600, 600, 1000, 150]));
            let alike = |other: Message| [Message { len, room, grouped: false, ..other }; 8].into_iter().chain([other]);
            messages = messages.into_iter().flat_map(alike).collect();
        }
        let depths = [self.rng.usize(1..10), self.rng.usize(4..10)];
        let mut flow = Flow::open(&mut self.world.cluster, nodes, depths, messages);
        flow.starts = [(); 2].map(|()| self.world.cluster.now + Duration::from_millis(self.pick([0, 0, 0, 20, 300])));
        self.world.flows.push(flow);
        self.broken.push(self.hasty || !nodes.iter().all(|&node| self.world.cluster.is_alive(node)));
        // A handle is given out only once its listener exists.
        let paused_until = self.world.cluster.nodes[nodes[1]].paused_until;
        *self.broken.last_mut().unwrap() |= paused_until > self.world.cluster.now;
    }

    fn misbehave(&mut self) {
        self.world.cluster.unsettle();
        let (steps, nodes) = (self.rng.u32(4..24), self.world.cluster.nodes.len());
        for step in 0..steps {
            if step < 2 || self.rng.u8(..5) == 0 {
                let (from, count) = (self.rng.usize(..nodes), self.rng.usize(1..40));
                let to = if self.rng.u8(..10) == 0 { from } else { (from + self.rng.usize(1..nodes)) % nodes };
                self.open_flow([from, to], count);
            }
            // Faults come soon after a stream starts, when it has the most in flight.
            let (pause, head_start) = (self.spell / steps, self.rng.f64().powi(3));
            self.world.run_for(pause.mul_f64(head_start));
            self.strike(pause * (steps - step));
            self.world.run_for(pause.mul_f64(1.0 - head_start));
        }
    }

    fn strike(&mut self, left: Duration) {
        let World { cluster, flows } = &mut self.world;
        let (node, flow, side) =
            (self.rng.usize(..cluster.nodes.len()), self.rng.usize(..flows.len()), self.rng.usize(..2));
        match self.rng.u8(..100) {
            0..60 => cluster.tamper(),
            60..66 => cluster.nodes[node].paused_until = cluster.now + left.mul_f64(self.rng.f64()),
            66..72 => self.broken[flow] |= flows[flow].close(cluster, side),
            72..78 => {
                flows[flow].revoke(cluster, side);
                self.broken[flow] = true;
            }
            78 => {
                cluster.crash(node);
                let on_node = flows.iter().map(|flow| flow.sides.iter().any(|side| side.node == node));
                self.broken.iter_mut().zip(on_node).for_each(|(broken, on_node)| *broken |= on_node);
            }
            79..84 => {
                let noise = (0..self.rng.usize(..80)).map(|_| self.rng.u8(..4));
                cluster.network.lock().inject(
                    cluster.nodes[node].nics[0],
                    b"MRAL".iter().copied().chain([VERSION]).chain(noise).collect(),
                );
            }
            _ => {}
        }
    }

    fn recover(&mut self) {
        self.world.cluster.calm();
        self.finish();

        // Whatever they made of each other meanwhile, live nodes can connect again.
        if self.world.cluster.is_alive(0)
            && self.world.cluster.is_alive(1)
            && !(self.hasty && self.world.cluster.network.lock().backs_off)
        {
            self.world.run_for(if self.hasty { Duration::from_secs(3) } else { Duration::ZERO });
            self.open_flow([0, 1], 5);
            *self.broken.last_mut().unwrap() = false;
            self.finish();
        }
    }

    fn finish(&mut self) {
        self.world.run(Duration::from_millis(300), World::is_over);
        let over = self.world.run(RECOVERY_MAX + self.peer_timeout, World::is_over);
        for (index, (flow, broken)) in self.world.flows.iter().zip(&self.broken).enumerate() {
            let sides = flow.sides.each_ref().map(|side| (side.node, side.succeeded, &side.error));
            let (count, open) = (flow.messages.len(), !(flow.is_over(0) && flow.is_over(1)));
            assert!(over || !open, "flow {index} of {count} messages hung: {sides:?}");
            assert!(*broken || flow.is_whole(), "flow {index} of {count} messages failed: {sides:?}");
        }
    }

    /// A sender exits straight after its last send has completed, on a lossy network.
    fn leave(&mut self) {
        if self.hasty || self.rng.bool() || !self.world.cluster.is_alive(0) || !self.world.cluster.is_alive(1) {
            return;
        }
        self.world.cluster.network.lock().faults.loss = 0.1;
        self.open_flow([1, 0], 10);
        self.world.run(Duration::from_millis(300), World::is_over);
        assert!(self.world.run(RECOVERY_MAX, |world| world.flows.last().is_some_and(|flow| flow.is_over(0))));
        for request in [|done| DeviceMsg::Flush(Patience::Full, done), DeviceMsg::Farewell] {
            let slot = self.world.cluster.ask(1, request);
            assert!(self.world.run(self.peer_timeout + RECOVERY_MAX, |_| slot.is_done()), "exit hung");
        }
        self.world.cluster.crash(1);
        self.world.cluster.network.lock().faults.loss = 0.0;
        self.finish();
    }
}
