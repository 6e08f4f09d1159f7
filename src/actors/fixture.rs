//! A context in which a unit test drives one actor by hand.

use std::time::Duration;

use slog::{Discard, Logger, o};

use crate::actors::context::Context;
use crate::actors::identity::{Identity, RailIdentity};
use crate::actors::message::{Backing, Job, JobSlot, Msg, RailMsg, Reply};
use crate::actors::session::Session;
use crate::actors::time::Time;
use crate::config::Tunables;
use crate::memory::{Lease, Slice};
use crate::request::Slot;
use crate::wire::{
    Address, Frame, Header, Incarnation, Modes, PACKET_MAX, PeerId, Process, Profile, RailId, RegionId, Tag,
};

pub(super) struct Fixture {
    pub(super) cx: Context,
}

/// A device that has rail `n` on subnet `n`.
pub(super) fn profile(host: u8, rails: u8) -> Profile {
    let rails = (0..rails).map(|subnet| Address::new(&[subnet, host]).unwrap()).collect();
    let process = Process::new(b"host", host.into());
    Profile {
        modes: Modes::WRITE_NOTICE,
        packet_max: PACKET_MAX as u64,
        part_max: PACKET_MAX as u64,
        operation_max: 1 << 30,
        process,
        rails,
    }
}

/// A job on `len` bytes that are all `byte`, its buffer, and where its answer goes.
pub(super) fn job(tag: u32, byte: u8, len: usize) -> (Job, Slice, JobSlot) {
    let (buffer, slot) = (Lease::owned(RegionId(1), vec![byte; len]).whole(), Slot::new());
    let reply = Reply::Caller(slot.promise());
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
        let own = Identity {
            incarnation: Incarnation([1; 8]),
            profile,
            costly_packets: false,
            pieces_max: 1,
            batches: false,
            rails,
            other_subnets: Vec::new(),
        };
        let cx = Context::new(own, Tunables::default(), Logger::root(Discard, o!()));
        Self { cx: Context { now: Time(1), ..cx } }
    }

    /// With a session whose frames [`Self::frames`] gives.
    pub(super) fn with_session(rails: u8, peer: PeerId) -> Self {
        let mut fixture = Self::new(rails);
        fixture.cx.sessions.all.insert(peer, Session::new(fixture.cx.now));
        fixture.cx.sessions.all[peer].set_packet_max(PACKET_MAX);
        fixture
    }

    pub(super) fn wait(&mut self, span: Duration) {
        self.cx.now = self.cx.now + span;
    }

    /// Each of these three takes what has been sent since it was last asked.
    pub(super) fn messages(&mut self) -> Vec<Msg> {
        self.cx.outbox.drain(..).collect()
    }

    pub(super) fn rail_messages(&mut self) -> Vec<(RailId, RailMsg)> {
        self.cx.to_rails.messages.drain(..).collect()
    }

    pub(super) fn frames(&mut self, peer: PeerId) -> Vec<Frame> {
        let (session, mut frames) = (&mut self.cx.sessions.all[peer], Vec::new());
        while let Some((seq, packet)) = session.next_packet(self.cx.now) {
            frames.extend(Frame::read_all(&packet.bytes()[Header::LEN..]).0.into_iter().map(|(frame, _)| frame));
            session.take_ack(seq + 1, self.cx.now);
        }
        frames
    }
}
