//! The real actors on a simulated network, in virtual time. One seed decides a whole run.
//!
//! `MULTIRAIL_TEST_SEEDS=FIRST..END cargo test --lib random_faults` runs a range, or replays one.
#![cfg_attr(fuzzing, allow(dead_code, reason = "the fuzz targets use only a part"))]

mod answer;
#[cfg(test)]
mod causes;
mod cluster;
mod flow;
pub(crate) mod fuzz;
#[cfg(test)]
mod group;
#[cfg(test)]
mod group_model;
#[cfg(test)]
mod group_scenario;
#[cfg(test)]
mod group_tests;
#[cfg(test)]
mod heap;
#[cfg(test)]
mod neighbours;
#[cfg(test)]
mod one_sided;
#[cfg(test)]
mod packets;
#[cfg(test)]
mod profiles;
#[cfg(test)]
mod puts;
#[cfg(test)]
mod random_faults;
#[cfg(test)]
mod requests;
#[cfg(test)]
mod scenario;
#[cfg(test)]
mod sick_rails;
#[cfg(test)]
mod tests;

use std::time::Duration;

use self::cluster::Cluster;
use self::flow::Flow;

/// A cluster, and the applications on it.
struct World {
    cluster: Cluster,
    flows: Vec<Flow>,
}

impl World {
    fn new(seed: u64) -> Self {
        Self { cluster: Cluster::new(seed), flows: Vec::new() }
    }

    fn tend(&mut self, node: usize) {
        self.flows.iter_mut().for_each(|flow| flow.tend(&mut self.cluster, node));
    }

    /// Runs for at most `span`. Returns whether `done` came true first.
    fn run(&mut self, span: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let until = self.cluster.now + span;
        (0..self.cluster.nodes.len()).for_each(|node| self.tend(node));
        while !done(self) {
            let Some(node) = self.cluster.step(until) else { return false };
            self.tend(node);
        }
        true
    }

    fn run_for(&mut self, span: Duration) {
        self.run(span, |_| false);
    }

    fn is_over(&self) -> bool {
        self.flows
            .iter()
            .all(|flow| (0..2).all(|side| flow.is_over(side) || !self.cluster.is_alive(flow.sides[side].node)))
    }

    /// Closes everything, and checks that in time nothing at all is left.
    #[cfg(test)]
    fn wind_up(&mut self) {
        for flow in &mut self.flows {
            assert!(flow.close(&mut self.cluster, 0) && flow.close(&mut self.cluster, 1));
        }
        let closed = |world: &Self| world.flows.iter().all(|flow| flow.is_closed(0) && flow.is_closed(1));
        assert!(self.run(Duration::from_secs(600), closed), "closing hung");
        self.cluster.check_empty();
        self.flows.iter().for_each(Flow::check_released);
    }
}
