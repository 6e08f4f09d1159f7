//! All of the world that an actor sees while it handles a message.

use std::collections::VecDeque;

use slog::Logger;

use crate::actors::early::Spares;
use crate::actors::identity::Identity;
use crate::actors::journal::Journal;
use crate::actors::message::{DeviceMsg, Msg, RailMsg, SchedulerMsg};
use crate::actors::session::{Session, Sessions};
use crate::actors::shortage::Shortages;
use crate::actors::time::Time;
use crate::config::Tunables;
use crate::wire::{Frame, PeerId, RailId};

pub(super) struct Context<'a> {
    pub(super) now: Time,
    pub(super) own: &'a Identity,
    pub(super) tunables: &'a Tunables,
    pub(super) log: &'a Logger,
    pub(super) local: &'a mut Local,
}

/// What the actors of one thread write to.
#[derive(Default)]
pub(super) struct Local {
    pub(super) outbox: VecDeque<Msg>,
    /// Apart, because the others are delivered even while a rail is reading its completions.
    pub(super) to_rails: VecDeque<(RailId, RailMsg)>,
    pub(super) sessions: Sessions,
    pub(super) shortages: Shortages,
    pub(super) spares: Spares,
    pub(super) journal: Journal,
}

impl Context<'_> {
    #[inline(always)]
    pub(super) fn send(&mut self, msg: Msg) {
        self.local.outbox.push_back(msg);
    }

    #[inline(always)]
    pub(super) fn tell_device(&mut self, msg: DeviceMsg) {
        self.send(Msg::Device(msg));
    }

    #[inline(always)]
    pub(super) fn tell_scheduler(&mut self, msg: SchedulerMsg) {
        self.send(Msg::Scheduler(msg));
    }

    #[inline(always)]
    pub(super) fn tell_rail(&mut self, rail: RailId, msg: RailMsg) {
        self.local.to_rails.push_back((rail, msg));
    }

    /// Writes the frame into the peer's next packet. Does nothing if the peer is gone.
    #[inline]
    pub(super) fn tell_peer(&mut self, peer: PeerId, frame: Frame) {
        self.local.sessions.push(peer, &frame, self.now);
    }

    /// The peer must exist.
    #[inline]
    pub(super) fn session(&mut self, peer: PeerId) -> &mut Session {
        &mut self.local.sessions.all[peer]
    }
}
