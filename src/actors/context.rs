//! All of the world that an actor sees while it handles a message.

use std::collections::VecDeque;

use slog::Logger;

use crate::actors::buffer::Pool;
use crate::actors::early::Spares;
use crate::actors::identity::Identity;
use crate::actors::journal::Journal;
use crate::actors::message::{DeviceMsg, Msg, RailMsg, SchedulerMsg, TargetId};
use crate::actors::session::{Session, Sessions};
use crate::actors::shortage::Shortages;
use crate::actors::time::Time;
use crate::config::Tunables;
use crate::wire::{Frame, Note, PeerId, RailId};

/// Room for the messages that a stalled thread usually finds waiting, so that the queues seldom grow.
const QUEUE_START: usize = 64;

/// What the actors of one thread share.
pub(super) struct Context {
    /// When the last turn began. A caller's direct call comes at most a few milliseconds after that.
    pub(super) now: Time,
    /// No timer of any actor runs out before this.
    pub(super) deadline: Time,
    /// A rail has reported an event in this turn.
    pub(super) heard: bool,
    /// A quiet rail was due in this turn, and is to be read in the next.
    pub(super) has_put_off_poll: bool,
    /// When a packet that may take any path last left or came. Others are then to be expected on every rail.
    pub(super) spread_at: Time,
    /// The frames that are waiting are to leave before the next stripes, and not after them.
    pub(super) frames_lead: bool,
    /// Some peer has a channel of shared memory.
    pub(super) has_neighbours: bool,
    pub(super) own: Identity,
    pub(super) tunables: Tunables,
    /// The longest message that a stream copies.
    pub(super) eager_limit: usize,
    pub(super) log: Logger,
    pub(super) outbox: VecDeque<Msg>,
    /// Apart, because the others are delivered even while a rail is reading its completions.
    pub(super) to_rails: RailQueue,
    pub(super) sessions: Sessions,
    pub(super) shortages: Shortages,
    pub(super) spares: Spares,
    pub(super) journal: Journal,
}

#[derive(Default)]
pub(super) struct RailQueue {
    pub(super) messages: VecDeque<(RailId, RailMsg)>,
    /// For packets that have to wait, or to cross to another thread.
    pub(super) pool: Pool,
}

impl RailQueue {
    /// Queues a copy.
    #[inline(never)]
    pub(super) fn push_packet(&mut self, rail: RailId, to: TargetId, packet: &[u8]) {
        let copy = self.pool.copy(packet);
        self.messages.push_back((rail, RailMsg::Packet(to, copy)));
    }
}

impl Context {
    pub(super) fn new(own: Identity, tunables: Tunables, log: Logger) -> Self {
        let (now, heard, spread_at, has_neighbours, pool, sessions, shortages, spares, journal) = Default::default();
        let outbox = VecDeque::with_capacity(QUEUE_START);
        let to_rails = RailQueue { messages: VecDeque::with_capacity(QUEUE_START), pool };
        let deadline = Time::NEVER;
        Self {
            now,
            deadline,
            heard,
            has_put_off_poll: false,
            spread_at,
            frames_lead: false,
            has_neighbours,
            eager_limit: eager_limit(&own, &tunables),
            own,
            tunables,
            log,
            outbox,
            to_rails,
            sessions,
            shortages,
            spares,
            journal,
        }
    }

    #[inline(always)]
    pub(super) fn send(&mut self, msg: Msg) {
        self.outbox.push_back(msg);
    }

    #[cold]
    pub(super) fn tell_device(&mut self, msg: DeviceMsg) {
        self.send(Msg::Device(msg));
    }

    #[inline(never)]
    pub(super) fn tell_scheduler(&mut self, msg: SchedulerMsg) {
        self.send(Msg::Scheduler(msg));
    }

    #[inline(never)]
    pub(super) fn tell_rail(&mut self, rail: RailId, msg: RailMsg) {
        self.to_rails.messages.push_back((rail, msg));
    }

    /// Writes the frame into the peer's next packet. Does nothing if the peer is gone.
    #[inline(never)]
    pub(super) fn tell_peer(&mut self, peer: PeerId, frame: Frame) {
        self.sessions.push(peer, &frame, self.now);
    }

    /// The peer must exist.
    #[inline]
    pub(super) fn session(&mut self, peer: PeerId) -> &mut Session {
        &mut self.sessions.all[peer]
    }

    #[cold]
    pub(super) fn set_tunables(&mut self, tunables: Tunables) {
        (self.eager_limit, self.tunables) = (eager_limit(&self.own, &tunables), tunables);
    }

    /// The longest message that a group copies.
    #[inline(always)]
    pub(super) fn tagged_limit(&self) -> usize {
        self.tunables.eager_limit.unwrap_or(Note::COPIED_USUALLY)
    }

    /// The same for a one-sided write. Notes all take the session's path, so they are kept short.
    #[inline(always)]
    pub(super) fn note_limit(&self) -> usize {
        self.tunables.eager_limit.unwrap_or(8 << 10)
    }

    /// For an actor that sets a timer. Returns `at`.
    #[inline(always)]
    pub(super) fn wake_at(&mut self, at: Time) -> Time {
        self.deadline = self.deadline.min(at);
        at
    }
}

fn eager_limit(own: &Identity, tunables: &Tunables) -> usize {
    tunables.eager_limit.unwrap_or(match (own.batches, own.copies_more_alone()) {
        (true, _) => 32 << 10,
        (_, true) => 16 << 10,
        _ => 8 << 10,
    })
}
