//! One-sided transfers, as a service on streams.
//!
//! A request is cut into *batches* of pages. The target's application takes no part, but its actors do: they check each
//! batch against the grant. The batch then moves as one stream message, whose stripes are plain writes from page to page.
//! So a bad token is always an error (providers report a wrong key as success), failover is the streams', and no RMA
//! read is needed.
//!
//! A request has a stream to itself while it runs. Closing that takes its memory back, and harms no other request.
//!
//! Puts, in `puts`, reach the same grants with the same kind of message, but keep an order and save the round trip.

mod initiator;
mod mover;
mod puts;
mod target;

use std::time::Duration;

use self::initiator::Initiator;
use self::mover::Mover;
use self::puts::{Inbound, Outbound};
use self::target::Target;
use crate::actors::buffer::Buffer;
use crate::actors::context::Context;
use crate::actors::message::{AccessMsg, DeviceMsg, PeerName, Service, Side, StreamEvent};
use crate::actors::survey::Survey;
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::wire::{AccessNote, Denial, StreamId};

/// The most batches that a device has in flight to one peer. Each takes one slot of a stream.
const BATCHES_MAX: usize = 128;

/// How long batches have to end by themselves after an abort or a revocation. Then their stream is closed.
const GRACE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(in crate::actors) struct Access {
    /// It drops first, so that no copy is made after a request has been told that the runtime has stopped.
    mover: Mover,
    initiator: Initiator,
    target: Target,
    outbound: Outbound,
    inbound: Inbound,
}

impl Access {
    pub(in crate::actors) fn handle(&mut self, msg: AccessMsg, cx: &mut Context) {
        let Self { initiator, target, mover, outbound, inbound } = self;
        match msg {
            AccessMsg::Link(link, to) => initiator.link(link, to),
            AccessMsg::Unlink(link) => initiator.unlink(link, mover, cx),
            AccessMsg::Start(link, work) => initiator.start(link, *work, mover, cx),
            AccessMsg::Abort(slot) => initiator.abort(slot.request(), mover, cx),
            AccessMsg::Settle(done) => initiator.settle(done),
            AccessMsg::Queue(id, msg) => outbound.handle(id, msg, cx),
            AccessMsg::Freed(stream) => initiator.freed(stream, mover, cx),
            AccessMsg::Moved(Side::Initiator(batch), result) => initiator.moved(batch, result, mover, cx),

            AccessMsg::Grant(id, granted, done) => target.grant(id, granted, done),
            AccessMsg::Revoke(id, done) => {
                target.revoke(id, done, cx);
                inbound.shut_all(|grant, _| grant == id, target, cx);
            }
            AccessMsg::TakeNotice(id, promise) => target.with_notices(id, |notices| notices.ask(promise)),
            AccessMsg::ReturnNotice(id, slot) => target.with_notices(id, |notices| notices.take_back(&slot)),
            AccessMsg::TakeNotices(id, promise) => target.with_notices(id, |notices| promise.keep(notices.take_all())),
            AccessMsg::Moved(Side::Target(errand), result) => target.moved(errand, result, cx),

            AccessMsg::Evict(lease) => {
                initiator.evict(&lease, mover, cx);
                target.evict(&lease, mover, cx);
                outbound.evict(&lease, cx);
                inbound.shut_all(|_, window| window.is_of(&lease), target, cx);
            }
            AccessMsg::Stage(staging) => mover.stage(staging),
            AccessMsg::Copied(ticket, result) => mover.copied(ticket, result, cx),
        }
    }

    pub(in crate::actors) fn deadline(&self) -> Time {
        self.initiator.deadline().min(self.target.deadline()).min(self.outbound.deadline())
    }

    pub(in crate::actors) fn on_time(&mut self, cx: &mut Context) {
        self.initiator.on_time(&mut self.mover, cx);
        self.target.on_time(&mut self.mover, cx);
        self.outbound.on_time(cx);
    }

    pub(in crate::actors) fn survey(&self, survey: &mut Survey) {
        self.initiator.survey(survey);
        self.target.survey(survey);
        self.outbound.survey(survey);
    }

    /// `service` is the side that owns the stream.
    pub(in crate::actors) fn hear(&mut self, service: Service, event: StreamEvent, cx: &mut Context) {
        let (Self { initiator, target, mover, outbound, inbound }, of_target) = (self, service == Service::Target);
        match event {
            _ if service == Service::PutSource => outbound.hear(event, cx),
            _ if service == Service::PutSink => inbound.hear(event, target, cx),
            StreamEvent::Opened { token, stream, remote, incarnation, process, note_max } => {
                let name = PeerName { incarnation, process: process.into() };
                match (of_target, token) {
                    (true, None) => target.welcome(stream, remote.peer, name),
                    (true, Some(token)) => target.dialled(token, Some(stream), cx),
                    (false, None) => initiator.welcome(stream, remote.peer),
                    (false, Some(token)) => initiator.dialled(token, stream, remote.peer, name, note_max, mover, cx),
                }
            }
            StreamEvent::Refused { token, .. } if of_target => target.dialled(token, None, cx),
            StreamEvent::Refused { token, error } => initiator.refused(token, &error, mover, cx),
            StreamEvent::Ended { stream, .. } if of_target => target.ended(stream, mover, cx),
            StreamEvent::Ended { stream, error } => initiator.ended(stream, error, mover, cx),
            StreamEvent::Done { token, result } => mover.job_done(token as usize, result.map(drop), cx),
        }
    }

    pub(in crate::actors) fn take_note(
        &mut self,
        service: Service,
        stream: StreamId,
        mut rest: &[u8],
        cx: &mut Context,
    ) {
        let note = rest.split_off_first().and_then(|&code| AccessNote::decode(code, &mut rest));
        let taken = note.and_then(|note| match service {
            Service::Target => self.target.take_note(stream, note, rest, &mut self.mover, cx),
            Service::PutSource => self.outbound.take_note(stream, note, cx),
            Service::PutSink => self.inbound.take_note(stream, note, rest, &self.target, cx),
            _ => self.initiator.take_note(stream, note, &mut self.mover, cx),
        });
        if taken.is_none() {
            cx.tell_device(DeviceMsg::Stray);
        }
    }
}

/// `rest` adds what follows the note.
fn encode_note(note: AccessNote, rest: impl FnOnce(&mut Vec<u8>), cx: &mut Context) -> Buffer {
    cx.to_rails.pool.filled(usize::MAX, |buffer| {
        note.encode(buffer);
        rest(buffer);
    })
}

fn send_note(stream: StreamId, note: AccessNote, rest: impl FnOnce(&mut Vec<u8>), cx: &mut Context) {
    let buffer = encode_note(note, rest, cx);
    cx.tell_device(DeviceMsg::Note(stream, buffer));
}

fn denied(target: &PeerName, reason: Denial) -> Error {
    let message = format!("peer {target} refused a one-sided request: {}", reason.describe());
    let kind = if reason == Denial::BUSY { ErrorKind::Busy } else { ErrorKind::Denied };
    Error::of_peer(target.to_string(), Vec::new(), message).with_kind(kind)
}

fn say(stream: StreamId, note: AccessNote, cx: &mut Context) {
    send_note(stream, note, |_| (), cx);
}
