//! A snapshot of a device's counters and health.

use serde::Serialize;

use super::path::Health;
use super::{Device, Identity};
use crate::actors::Context;
use crate::actors::scheduler::SchedulerMsg;
use crate::slot::Promise;

/// What a device has now, and what has happened to it since it was opened.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The peers that it has a session with.
    pub peers: usize,
    /// The ends of streams that it has, its own included.
    pub streams: usize,
    /// In the order of the device's rails.
    pub rails: Vec<RailStats>,
    /// Peers that were given up for dead.
    pub peers_lost: u64,
    /// Stripes that a peer's fence made void. They were sent again, unless cancelled.
    pub stripes_voided: u64,
    /// Packets, frames and completions that made no sense or came too late, and were ignored.
    pub strays: u64,
}

/// The health of one rail.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct RailStats {
    /// The interface.
    pub name: String,
    /// The paths from it to peers' rails that are in use.
    pub paths_up: usize,
    /// Those that have failed and not come back.
    pub paths_down: usize,
    /// How often a path from it has failed.
    pub path_failures: u64,
    /// How often its inbound endpoint has been replaced to stop late writes.
    pub fences: u64,
    /// The bytes of stripes that it has delivered. Eager messages are not counted.
    pub bytes_sent: u64,
}

impl Stats {
    pub(super) fn new(own: &Identity) -> Self {
        let rails = own.rails.iter().map(|rail| RailStats { name: rail.name.clone(), ..RailStats::default() });
        Self { rails: rails.collect(), ..Self::default() }
    }
}

impl Device {
    pub(super) fn take_stats(&self, promise: Promise<Stats>, cx: &mut Context<'_>) {
        cx.tell_scheduler(SchedulerMsg::Count(Box::new(self.stats()), promise));
    }

    /// All but what the scheduler counts.
    pub(super) fn stats(&self) -> Stats {
        let mut stats = Stats { peers: self.peers.len(), streams: self.ends.len(), ..self.counters.clone() };
        for path in self.peers.values().flat_map(|peer| &peer.paths) {
            let rail = &mut stats.rails[path.id.local.index()];
            rail.paths_up += usize::from(path.health == Health::Up);
            rail.paths_down += usize::from(path.health == Health::Down);
        }
        stats
    }
}
