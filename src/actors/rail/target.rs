//! One remote endpoint, and the work that the provider has not yet taken for it.

use std::collections::VecDeque;
use std::time::Duration;

use crate::actors::buffer::Buffer;
use crate::actors::message::{TargetId, Ticket};
use crate::actors::time::Time;
use crate::fabric::{Destination, Operation};
use crate::wire::PACKET_WINDOW;

pub(super) struct QueuedPacket {
    pub(super) bytes: Buffer,
    pub(super) since: Time,
}

pub(super) struct Target {
    pub(super) id: TargetId,
    pub(super) destination: Destination,
    pub(super) packets: VecDeque<QueuedPacket>,
    pub(super) stripes: VecDeque<(Operation, Ticket)>,
    /// When the queue of stripes was last empty.
    queued_at: Time,
    /// Operations that the provider holds.
    pub(super) posted: usize,
    pub(super) retry: Retry,
    /// When it was forgotten, if it lives on only for its posted operations.
    pub(super) doomed: Option<Time>,
}

impl Target {
    /// The session sends again whatever is dropped for being over these limits.
    const PACKETS_MAX: usize = 2 * PACKET_WINDOW as usize;
    pub(super) const PACKET_AGE_MAX: Duration = Duration::from_secs(2);
    /// Longer than a connection takes that has lost no packet.
    const CONNECT_MAX: Duration = Duration::from_millis(50);

    pub(super) fn new(id: TargetId, destination: Destination) -> Self {
        let (packets, stripes, queued_at) = Default::default();
        Self { id, destination, packets, stripes, queued_at, posted: 0, retry: Retry::default(), doomed: None }
    }

    pub(super) fn queue_stripe(&mut self, operation: Operation, ticket: Ticket, now: Time) {
        if self.stripes.is_empty() {
            self.queued_at = now;
        }
        self.stripes.push_back((operation, ticket));
    }

    /// Whether the provider has long refused its stripes, although it holds none.
    pub(super) fn is_unconnected(&self, now: Time) -> bool {
        let refused_since = self.retry.refused_since.unwrap_or(now).max(self.queued_at);
        self.posted == 0 && now.since(refused_since) >= Self::CONNECT_MAX
    }

    pub(super) fn queue_packet(&mut self, packet: QueuedPacket) {
        if self.packets.len() == Self::PACKETS_MAX {
            self.packets.pop_front();
        }
        self.packets.push_back(packet);
    }
}

/// Paces the retries after `FI_EAGAIN`, which may mean a full queue or a dead peer: at once at
/// first, then ever more slowly, since on tcp each one is a connection attempt.
#[derive(Default)]
pub(super) struct Retry {
    refused_since: Option<Time>,
    pub(super) at: Time,
}

impl Retry {
    const PAUSE_MAX: Duration = Duration::from_millis(50);

    /// Returns when to try again.
    pub(super) fn refused(&mut self, now: Time) -> Time {
        let since = *self.refused_since.get_or_insert(now);
        self.at = now + (now.since(since) / 8).clamp(Duration::from_micros(2), Self::PAUSE_MAX);
        self.at
    }

    #[inline(always)]
    pub(super) fn reset(&mut self) {
        *self = Self::default();
    }
}
