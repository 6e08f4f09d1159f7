//! The loopback actor: reaches accelerator memory, which the CPU must not touch, by having a rail
//! read from itself. That delivers an eager message, or flushes what the rail has written.
//!
//! An errand belongs to no stream, so a message that came before an orderly close still arrives.

mod history;

use std::time::Duration;

use slab::Slab;

use self::history::History;
use crate::actors::buffer::Buffer;
use crate::actors::context::Context;
use crate::actors::message::{Backing, Delivery, DeviceMsg, Job, LoopbackMsg, RailMsg, revoked};
use crate::actors::survey::{Survey, Via};
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::fabric::Operation;
use crate::telemetry::report::{Kind, Wait};
use crate::wire::{RailId, RailSet};

/// How many path timeouts a flush that is not patient takes to fail.
const HASTY_TIMEOUTS: u32 = 5;

struct Errand {
    job: Job,
    /// For a fill: what fits of the message, and its whole length.
    message: Option<(Buffer, usize)>,
    /// For a receive that ends with its flush: the length of its message.
    settles: Option<usize>,
    /// The rails that hold a read, and those that are to make one.
    lent: RailSet,
    todo: RailSet,
    since: Time,
    tried_at: Time,
    fences: u32,
    give_up_at: Time,
    error: Option<Error>,
}

pub(super) struct Loopback {
    rails: usize,
    errands: Slab<Errand>,
    history: History,
    check_at: Time,
}

impl Loopback {
    pub(super) fn new(rails: usize) -> Self {
        let (errands, history) = Default::default();
        Self { rails, errands, history, check_at: Time::NEVER }
    }

    pub(super) fn handle(&mut self, msg: LoopbackMsg, cx: &mut Context) {
        match msg {
            LoopbackMsg::Fill { job, bytes, total, rail } => {
                self.start(job, Some((bytes, total)), RailSet::of(rail), cx.tunables.peer_timeout, cx);
            }
            LoopbackMsg::Delivered(delivery, rails) => self.history.remember(delivery, rails),
            LoopbackMsg::Settle { mut job, total, .. } if job.backing == Backing::FlushedByDriver => {
                match job.buffer.flush_by_driver() {
                    Ok(()) => job.received(total, cx),
                    Err(error) => job.fail(&error, cx),
                }
            }
            LoopbackMsg::Settle { job, total, rails } => {
                let id = self.start(job, None, rails, cx.tunables.peer_timeout, cx);
                self.errands[id].settles = Some(total);
                self.finish_if_over(id, cx);
            }
            LoopbackMsg::Flush { mut job, .. } if !job.buffer.is_on_accelerator() => job.sent(u64::MAX, cx),
            LoopbackMsg::Flush { job, patient } => {
                let rails = self.history.rails_of(Delivery::to(&job.buffer, usize::MAX));
                self.flush(job, rails.unwrap_or(RailSet::first(self.rails)), patient, cx);
            }
            LoopbackMsg::FlushAll { job, patient } => self.flush(job, RailSet::first(self.rails), patient, cx),
            LoopbackMsg::Revoke(lease) => {
                for (_, errand) in self.errands.iter_mut().filter(|(_, errand)| errand.job.buffer.is_of(&lease)) {
                    (errand.error, errand.fences) = (Some(revoked()), 0);
                }
            }
            LoopbackMsg::Returned { errand, rail, succeeded } => self.take_back(errand, rail, succeeded, cx),
        }
    }

    fn flush(&mut self, job: Job, rails: RailSet, patient: bool, cx: &mut Context) {
        let limit = if patient { cx.tunables.peer_timeout } else { Some(HASTY_TIMEOUTS * cx.tunables.path_timeout) };
        self.start(job, None, rails, limit, cx);
    }

    fn start(
        &mut self,
        job: Job,
        message: Option<(Buffer, usize)>,
        todo: RailSet,
        limit: Option<Duration>,
        cx: &mut Context,
    ) -> usize {
        let (lent, give_up_at) = (RailSet::default(), limit.map_or(Time::NEVER, |limit| cx.now + limit));
        let (settles, fences, error) = Default::default();
        let errand =
            Errand { job, message, settles, lent, todo, since: cx.now, tried_at: cx.now, fences, give_up_at, error };
        let id = self.errands.insert(errand);
        self.errands[id].lend(id, cx);
        self.check_at = self.check_at.min(cx.wake_at(cx.now + cx.tunables.path_timeout / 4));
        id
    }

    fn take_back(&mut self, id: usize, rail: RailId, succeeded: bool, cx: &mut Context) {
        let errand = &mut self.errands[id];
        errand.lent.remove(rail);
        match (&errand.message, succeeded) {
            (Some((_, total)), true) => {
                let delivery = Delivery::to(&errand.job.buffer, *total);
                self.history.remember(delivery, RailSet::of(rail));
            }
            // Any rail can deliver, but only the one that wrote can flush.
            (Some(_), false) => {
                errand.todo =
                    RailId::first(self.rails).cycle().nth(rail.index() + 1).map(RailSet::of).unwrap_or_default();
            }
            (None, false) if errand.settles.is_some() && errand.job.buffer.flush_by_driver().is_ok() => {}
            (None, false) => errand.todo.insert(rail),
            (None, true) => {}
        }
        self.finish_if_over(id, cx);
    }

    fn finish_if_over(&mut self, id: usize, cx: &mut Context) {
        let errand = &self.errands[id];
        if errand.lent.is_empty() && (errand.todo.is_empty() || errand.error.is_some()) {
            match self.errands.remove(id) {
                Errand { job, error: Some(error), todo, .. } if !todo.is_empty() => job.fail(&error, cx),
                Errand { mut job, message: Some((_, total)), .. } | Errand { mut job, settles: Some(total), .. } => {
                    job.received(total, cx)
                }
                Errand { mut job, .. } => job.sent(u64::MAX, cx),
            }
        }
    }

    /// A flush is shown as what it is to the caller: the end of a receive.
    pub(super) fn survey(&self, survey: &mut Survey) {
        for (_, errand) in &self.errands {
            let what = errand.job.describe(Kind::Receive);
            what.into_iter().for_each(|what| survey.add(what, Wait::Data, errand.since, Via::Nobody));
        }
    }

    pub(super) fn deadline(&self) -> Time {
        self.check_at
    }

    /// Repeats the reads that have failed, and fences those that hang.
    pub(super) fn on_time(&mut self, cx: &mut Context) {
        if cx.now < self.check_at {
            return;
        }
        for id in 0..self.errands.capacity() {
            let Some(errand) = self.errands.get_mut(id) else { continue };
            if cx.now >= errand.give_up_at {
                errand.error.get_or_insert_with(|| unreachable_memory(errand.message.is_some()));
            }
            // The wait grows, in case the rail is only slow.
            let hangs = cx.now.since(errand.tried_at) >= cx.tunables.path_timeout * (1 << errand.fences.min(3));
            if hangs && !errand.lent.is_empty() {
                (errand.tried_at, errand.fences) = (cx.now, errand.fences + u32::from(errand.error.is_none()));
                errand.lent.iter().for_each(|rail| cx.tell_device(DeviceMsg::Reset(rail)));
            } else if errand.lent.is_empty() && errand.error.is_none() {
                errand.lend(id, cx);
            }
            self.finish_if_over(id, cx);
        }
        self.check_at = if self.errands.is_empty() { Time::NEVER } else { cx.now + cx.tunables.path_timeout / 4 };
    }
}

impl Errand {
    fn lend(&mut self, id: usize, cx: &mut Context) {
        (self.lent, self.tried_at) = (std::mem::take(&mut self.todo), cx.now);
        for rail in self.lent.iter() {
            let buffer = &self.job.buffer;
            let operation = match &self.message {
                Some((bytes, _)) => {
                    Operation::Fill { bytes: bytes.clone(), target: buffer.part(0, bytes.len()).unwrap_or_default() }
                }
                None => Operation::Flush { target: buffer.clone() },
            };
            cx.tell_rail(rail, RailMsg::Read(id, operation));
        }
    }
}

fn unreachable_memory(fills: bool) -> Error {
    let what = match fills {
        true => "no rail could copy a message into accelerator memory",
        false => "a rail that wrote to accelerator memory could not read it back to flush it",
    };
    Error::new(ErrorKind::Fabric, format!("{what}; check that the links are up, and run `multirail doctor`"))
}
