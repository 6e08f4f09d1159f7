//! A snapshot of a device's counters and health.

use serde::Serialize;

/// What a device has now, and what has happened to it since it was opened.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The peers that it has a session with.
    pub peers: usize,
    /// Those of them that it reaches through shared memory.
    pub peers_sharing_memory: usize,
    /// The bytes of large messages and one-sided requests that it has sent to those.
    pub bytes_copied: u64,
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
