//! The protocol, as state machines with no lock, thread or clock. `docs/architecture.md` has the map.
//!
//! An actor takes one typed message and a [`Context`], and puts messages in that context. A
//! [`Stage`] holds the actors of one thread and carries messages between them. Actors rely on it
//! for two things: messages between two threads, or within one, keep their order; and the
//! scheduler starts stripes only when every message on its thread has been handled.
#![forbid(unsafe_code)]

mod access;
mod buffer;
mod device;
pub(crate) mod group;
mod job;
mod journal;
mod loopback;
mod rail;
mod scheduler;
mod service;
mod stage;
mod stream;
mod survey;
mod time;
mod waitlist;

use std::collections::VecDeque;

use slog::Logger;

pub(crate) use access::{AccessMsg, Transaction, Verb};
pub use access::{Page, Rights};
pub(crate) use device::{Condition, DeviceMsg, Identity, OfferId, STREAMS_MAX};
pub use device::{RailStats, Stats};
pub(crate) use job::{Backing, Job, Moved, Reply};
pub(crate) use loopback::LoopbackMsg;
pub(crate) use stage::{Inspection, Stage, Surroundings};
pub(crate) use stream::{ReceiverMsg, SenderMsg};

use self::group::GroupMsg;
use self::journal::Journal;
use self::rail::RailMsg;
use self::scheduler::SchedulerMsg;
use self::service::{News, Service};
use self::stream::{Spares, StreamMsg};
use self::time::Time;
use crate::config::Tunables;
use crate::wire::{Frame, PeerId, RailId, StreamId};

/// A message, with the actor that it is for.
#[derive(Debug)]
pub(crate) enum Msg {
    Device(DeviceMsg),
    Scheduler(SchedulerMsg),
    Rail(RailId, RailMsg),
    Stream(StreamId, StreamMsg),
    Sender(StreamId, SenderMsg),
    Receiver(StreamId, ReceiverMsg),
    Service(Service, News),
    Loopback(LoopbackMsg),
    Access(AccessMsg),
    Group(GroupMsg),
    Inspect(Inspection),
}

// Up to this size a move is a few instructions, and beyond it a call.
const _: () = assert!(size_of::<Msg>() <= 128);

/// A local rail and a rail of the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PathId {
    pub(crate) local: RailId,
    pub(crate) remote: RailId,
}

/// All of the world that an actor sees while it handles a message.
struct Context<'a> {
    now: Time,
    tunables: &'a Tunables,
    log: &'a Logger,
    outbox: &'a mut VecDeque<Msg>,
    spares: &'a mut Spares,
    journal: &'a mut Journal,
}

impl Context<'_> {
    #[inline(always)]
    fn send(&mut self, msg: Msg) {
        self.outbox.push_back(msg);
    }

    #[inline(always)]
    fn tell_device(&mut self, msg: DeviceMsg) {
        self.send(Msg::Device(msg));
    }

    #[inline(always)]
    fn tell_scheduler(&mut self, msg: SchedulerMsg) {
        self.send(Msg::Scheduler(msg));
    }

    #[inline(always)]
    fn tell_rail(&mut self, rail: RailId, msg: RailMsg) {
        self.send(Msg::Rail(rail, msg));
    }

    fn tell_peer(&mut self, peer: PeerId, frame: Frame) {
        self.tell_device(DeviceMsg::Frame(peer, frame));
    }
}

/// A safeguard that a test can take out, to show that the simulation would notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Safeguard {
    Fence,
    DuplicateCheck,
}

impl Safeguard {
    #[cfg(not(test))]
    fn is_on(self) -> bool {
        true
    }

    #[cfg(test)]
    fn is_on(self) -> bool {
        REMOVED.get() != Some(self)
    }
}

#[cfg(test)]
thread_local! {
    pub(crate) static REMOVED: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}
