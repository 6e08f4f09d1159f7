//! A context in which a unit test drives one actor by hand.

use std::time::Duration;

use slog::{Discard, Logger, o};

use crate::actors::context::{Context, Local};
use crate::actors::identity::{Identity, RailIdentity};
use crate::actors::message::{Backing, Job, Moved, Msg, RailMsg, Reply};
use crate::actors::session::Session;
use crate::actors::time::Time;
use crate::config::Tunables;
use crate::memory::{Lease, Slice};
use crate::slot::Slot;
use crate::wire::{
    Address, Frame, Frames, Incarnation, Modes, PACKET_MAX, PeerId, Process, Profile, RailId, RegionId, Tag,
};

pub(super) struct Fixture {
    pub(super) now: Time,
    pub(super) own: Identity,
    pub(super) tunables: Tunables,
    pub(super) local: Local,
    log: Logger,
}

/// A device that has rail `n` on subnet `n`.
pub(super) fn profile(host: u8, rails: u8) -> Profile {
    let rails = (0..rails).map(|subnet| Address::new(&[subnet, host]).unwrap()).collect();
    let process = Process::new(b"host", host.into());
    Profile { modes: Modes::WRITE_NOTICE, packet_max: PACKET_MAX as u64, operation_max: 1 << 30, process, rails }
}

/// A job on `len` bytes that are all `byte`, its buffer, and where its answer goes.
pub(super) fn job(tag: u32, byte: u8, len: usize) -> (Job, Slice, Slot<Moved>) {
    let (buffer, slot) = (Lease::owned(RegionId(1), vec![byte; len]).whole(), Slot::new());
    let reply = Reply::Caller { ticket: Default::default(), made: false, promise: slot.promise() };
    (Job { buffer: buffer.clone(), tag: Tag(tag), backing: Backing::Registered, reply }, buffer, slot)
}

impl Fixture {
    pub(super) fn new(rails: u8) -> Self {
        let rail = |index| RailIdentity {
            name: format!("rail{index}"),
            subnet_mask: Address::new(&[255, 0]).unwrap(),
            inbound: Address::NONE,
            outbound: None,
            lasting_loss: false,
        };
        let (profile, rails) = (profile(1, rails), (0..rails).map(rail).collect());
        let own = Identity { incarnation: Incarnation([1; 8]), profile, rails, other_subnets: Vec::new() };
        Self {
            now: Time(1),
            own,
            tunables: Tunables::default(),
            local: Local::default(),
            log: Logger::root(Discard, o!()),
        }
    }

    /// With a session whose frames [`Self::frames`] gives.
    pub(super) fn with_session(rails: u8, peer: PeerId) -> Self {
        let mut fixture = Self::new(rails);
        fixture.local.sessions.all.insert(peer, Session::new(fixture.now));
        fixture.local.sessions.all[peer].set_packet_max(PACKET_MAX);
        fixture
    }

    pub(super) fn cx(&mut self) -> Context<'_> {
        Context { now: self.now, own: &self.own, tunables: &self.tunables, log: &self.log, local: &mut self.local }
    }

    pub(super) fn wait(&mut self, span: Duration) {
        self.now = self.now + span;
    }

    /// Each of these three takes what has been sent since it was last asked.
    pub(super) fn messages(&mut self) -> Vec<Msg> {
        self.local.outbox.drain(..).collect()
    }

    pub(super) fn rail_messages(&mut self) -> Vec<(RailId, RailMsg)> {
        self.local.to_rails.drain(..).collect()
    }

    pub(super) fn frames(&mut self, peer: PeerId) -> Vec<Frame> {
        let (sessions, mut frames) = (&mut self.local.sessions, Vec::new());
        while let Some((seq, body)) = sessions.all[peer].next_packet(self.now) {
            frames.extend(Frames::new(&body).map(|(frame, _)| frame));
            sessions.all[peer].take_ack(seq + 1, self.now, &mut sessions.pool);
        }
        frames
    }
}
