//! Random nodes, and random faults of the network between them.

use std::time::Duration;

use super::cluster::{Cluster, NodeSpec, PROFILE};
use crate::fabric::sim::{Cable, Faults};
use crate::wire::{Address, PACKET_MAX};

impl Cluster {
    pub(crate) fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.rng.usize(..N)]
    }

    /// Adds nodes that differ in every way that they can and still work together.
    pub(crate) fn populate(&mut self, nodes: usize, peer_timeout: Duration) {
        self.populate_with(nodes, peer_timeout, |_| ());
    }

    /// The same, but for what `adjust` changes.
    pub(crate) fn populate_with(&mut self, nodes: usize, peer_timeout: Duration, adjust: fn(&mut NodeSpec)) {
        let (one_plane, subnets_known) = (self.rng.u8(..4) == 0, self.rng.u8(..3) > 0);
        for _ in 0..nodes {
            // Every node has plane 0, somewhere among its rails.
            let mut spec = NodeSpec::plain(&[]);
            for plane in (0..4).filter(|&plane| plane == 0 || self.rng.u8(..3) > 0).collect::<Vec<u8>>() {
                spec.rails.push((if one_plane { 0 } else { plane }, self.pick([5e4, 2e5, 2e5, 1e6])));
            }
            self.rng.shuffle(&mut spec.rails);
            spec.apart = self.rng.bool();
            let (abilities, tunables) = (&mut spec.abilities, &mut spec.tunables);
            let (write, notice) = self.pick([(true, true), (true, true), (true, true), (true, false), (false, false)]);
            abilities.write &= write || !abilities.tagged;
            abilities.write_notice &= notice;
            abilities.wide_notice &= self.rng.u8(..3) > 0;
            abilities.packet_max = match self.pick([1024, 4096, 16 * 1024, PACKET_MAX]) {
                PACKET_MAX if PROFILE.get().is_none() => PACKET_MAX,
                size => size.min(abilities.packet_max),
            };
            abilities.costly_packets = self.rng.bool();
            abilities.operation_max = abilities.operation_max.min(self.pick([300, 2048, usize::MAX, usize::MAX]));
            abilities.subnet_mask = if subnets_known { abilities.subnet_mask } else { Address::NONE };
            (tunables.eager_limit, tunables.stripe_min) =
                (Some(self.pick([0, 100, 1000, 8192, 64 << 10])), self.pick([256, 1000, 2048]));
            tunables.stripe_max = self.pick([2048, 1 << 20]);
            (tunables.peer_timeout, tunables.linger) = (Some(peer_timeout), peer_timeout);
            adjust(&mut spec);
            self.add_node(&spec);
        }
        self.sloth = Duration::from_micros(self.pick([0, 50, 3000]));
        let mut net = self.network.lock();
        (net.backs_off, net.refuses) = (self.rng.bool(), self.rng.bool());
    }

    /// Starts loss, duplication, delay and the like.
    pub(crate) fn unsettle(&mut self) {
        let chances = [(); 6].map(|()| self.pick([0.0, 0.0, 0.01, 0.15]));
        let [loss, duplication, again, cq_error, open_failure, address_reuse] = chances;
        let delay_max = Duration::from_micros(self.pick([0, 300, 20_000, 400_000]));
        self.network.lock().faults =
            Faults { loss, duplication, again, cq_error: cq_error / 3.0, open_failure, address_reuse, delay_max };
    }

    /// Harms one or all of a node's cables, or mends them.
    pub(crate) fn tamper(&mut self) {
        let harm = self.pick([Cable::Cut, Cable::Cut, Cable::Deaf, Cable::Mute, Cable::PacketsOnly, Cable::PingsOnly]);
        let nics = &self.nodes[self.rng.usize(..self.nodes.len())].nics;
        let (nics, cable) = match self.rng.u8(..10) {
            0..5 => (&nics[self.rng.usize(..nics.len())..][..1], harm),
            5 => (&nics[..], harm),
            _ => (&nics[..], Cable::Whole),
        };
        nics.iter().for_each(|&nic| self.network.lock().nics[nic].cable = cable);
    }

    /// Ends every fault.
    pub(crate) fn calm(&mut self) {
        let mut net = self.network.lock();
        net.faults = Faults::default();
        net.nics.iter_mut().for_each(|nic| nic.cable = Cable::Whole);
    }

    /// Lets everything time out, and checks that nothing at all is left.
    pub(crate) fn check_empty(&mut self) {
        self.idle_for(Duration::from_secs(1300));
        for node in (0..self.nodes.len()).filter(|&node| self.is_alive(node)).collect::<Vec<_>>() {
            let stats = self.count(node);
            assert_eq!((stats.streams, stats.peers), (0, 0), "node {node} has streams or peers left");
        }
        assert!(self.network.lock().nics.iter().all(|nic| nic.holds_nothing()), "a rail has something left");
    }
}
