//! A device's queues of puts, and which stream or send belongs to which.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::super::denied;
use super::queue::{Need, Opened, Queue};
use crate::actors::context::Context;
use crate::actors::message::{DeviceMsg, Msg, PeerName, QueueId, QueueMsg, Service, StreamEvent, StreamMsg, revoked};
use crate::actors::survey::{Survey, Via};
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::memory::Lease;
use crate::request::Promise;
use crate::wire::{AccessNote, Denial, GrantId, StreamId};

struct Drain {
    queue: QueueId,
    end: u64,
    until: Time,
    done: Promise<()>,
}

#[derive(Default)]
pub(in super::super) struct Outbound {
    queues: FxHashMap<QueueId, Queue>,
    /// Those that have been closed, and wait for their sends to end.
    closing: Vec<QueueId>,
    /// By token. With no need, it is the dial of the queue's own stream.
    tokens: Slab<(QueueId, Option<Need>)>,
    /// Whose each stream is, and the grant if it is a door.
    streams: FxHashMap<StreamId, (QueueId, Option<GrantId>)>,
    drains: Vec<Drain>,
}

impl Outbound {
    pub(in super::super) fn handle(&mut self, id: QueueId, msg: QueueMsg, cx: &mut Context) {
        match (msg, self.queues.get_mut(&id)) {
            (QueueMsg::Open(to), _) => {
                let token = self.tokens.insert((id, None)) as u64;
                cx.tell_device(DeviceMsg::Dial { service: Service::PutSource, token, to: to.clone() });
                self.queues.insert(id, Queue::new(to));
            }
            (QueueMsg::Put(put), Some(queue)) => queue.push(put, cx),
            (QueueMsg::Drain(done), Some(queue)) => {
                let until = cx.wake_at(cx.now + cx.tunables.linger);
                self.drains.push(Drain { queue: id, end: queue.end(), until, done });
            }
            (QueueMsg::Close, Some(queue)) => {
                queue.fail(Error::new(ErrorKind::Cancelled, "the group was closed with the put in flight"), cx);
                self.closing.push(id);
            }
            (_, None) => {}
        }
        self.review(id, cx);
    }

    /// Starts what can now start, and lets go of what is over. Follows every change to a queue.
    fn review(&mut self, id: QueueId, cx: &mut Context) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        queue.advance(|need| self.tokens.insert((id, Some(need))) as u64, cx);
        if !self.drains.is_empty() {
            self.drains.extract_if(.., |it| it.queue == id && queue.is_through(it.end)).for_each(|it| it.done.keep(()));
        }
        if queue.has_failed() {
            self.streams.retain(|_, (owner, _)| *owner != id);
            if queue.is_empty() && self.closing.extract_if(.., |other| *other == id).count() > 0 {
                self.queues.remove(&id);
            }
        }
    }

    pub(in super::super) fn hear(&mut self, event: StreamEvent, cx: &mut Context) {
        let (id, failure) = match event {
            StreamEvent::Opened { token: None, .. } => unreachable!("it has no listener"),
            StreamEvent::Opened { token: Some(token), stream, remote, incarnation, process, note_max } => {
                let (id, need) = self.tokens.remove(token as usize);
                let Some(queue) = self.queues.get_mut(&id).filter(|queue| !queue.has_failed()) else {
                    return cx.tell_device(DeviceMsg::Release(stream));
                };
                let opened = Opened { stream, remote };
                if let (Some(Need::Door(grant)), Some(own)) = (need, queue.own) {
                    opened.write(AccessNote::Door { queue: own.remote.stream, grant }, None, cx);
                    queue.doors.entry(grant).or_default().stream = Some(stream);
                    self.streams.insert(stream, (id, Some(grant)));
                } else {
                    queue.name = PeerName { incarnation, process: process.into() };
                    (queue.own, queue.note_room) = (Some(opened), note_max - AccessNote::LEN_MAX);
                    self.streams.insert(stream, (id, None));
                    cx.send(Msg::Stream(stream, StreamMsg::Want(true)));
                }
                (id, None)
            }
            StreamEvent::Refused { token, error } => (self.tokens.remove(token as usize).0, Some(error)),
            StreamEvent::Done { token, result } => {
                let (id, need) = self.tokens.remove(token as usize);
                if let (Some(queue), Some(Need::Send(first))) = (self.queues.get_mut(&id), need) {
                    queue.sent(first, cx);
                }
                (id, result.err())
            }
            StreamEvent::Ended { stream, error } => {
                let Some((id, grant)) = self.streams.remove(&stream) else { return };
                // A window may go while the last word of its puts is on its way. The target knows if any were lost.
                let doors = self.queues.get_mut(&id).map(|queue| &mut queue.doors);
                let door = doors.zip(grant).and_then(|(doors, grant)| doors.remove(&grant));
                door.iter().for_each(|_| cx.tell_device(DeviceMsg::Release(stream)));
                let is_harmless = door.is_some_and(|door| door.is_ready) && error.kind() == ErrorKind::Closed;
                (id, Some(error).filter(|_| !is_harmless))
            }
        };
        if let (Some(queue), Some(error)) = (self.queues.get_mut(&id), failure) {
            // A target closes a door only to take back the memory of its window.
            let is_revoked = error.kind() == ErrorKind::Closed;
            queue.fail(if is_revoked { denied(&queue.name, Denial::UNKNOWN) } else { error }, cx);
        }
        self.review(id, cx);
    }

    /// Returns `None` if the note is out of place.
    pub(in super::super) fn take_note(&mut self, stream: StreamId, note: AccessNote, cx: &mut Context) -> Option<()> {
        let &(id, grant) = self.streams.get(&stream)?;
        let queue = self.queues.get_mut(&id)?;
        match (note, grant) {
            (AccessNote::Landed { batch: count }, None) => queue.take_landed(count, cx)?,
            (AccessNote::Go { .. }, Some(grant)) => queue.doors.get_mut(&grant)?.is_ready = true,
            (AccessNote::Denied { reason, .. }, _) => queue.fail(denied(&queue.name, reason), cx),
            _ => return None,
        }
        self.review(id, cx);
        Some(())
    }

    /// A send that uses the lease ends with its stream.
    pub(in super::super) fn evict(&mut self, lease: &Arc<Lease>, cx: &mut Context) {
        let users = self.queues.iter().filter(|(_, queue)| queue.sources().any(|source| source.is_of(lease)));
        for id in Vec::from_iter(users.map(|(&id, _)| id)) {
            self.queues.entry(id).and_modify(|queue| queue.fail(revoked(), cx));
            self.review(id, cx);
        }
    }

    pub(in super::super) fn deadline(&self) -> Time {
        self.drains.iter().map(|drain| drain.until).min().unwrap_or(Time::NEVER)
    }

    /// A drain that has run out ends its queue, since the sources of its puts are about to go.
    pub(in super::super) fn on_time(&mut self, cx: &mut Context) {
        for Drain { queue: id, done, .. } in Vec::from_iter(self.drains.extract_if(.., |it| it.until <= cx.now)) {
            let Some(queue) = self.queues.get_mut(&id) else { continue };
            let cause = format!("peer {} has not confirmed the last puts within timeouts.linger", queue.name);
            let error = Error::new(ErrorKind::PeerLost, cause);
            queue.fail(error.clone(), cx);
            self.review(id, cx);
            done.answer(Err(error));
        }
    }

    pub(in super::super) fn survey(&self, survey: &mut Survey) {
        let dials = self.tokens.iter().filter(|(_, (_, need))| need.is_none());
        let dials =
            FxHashMap::from_iter(dials.map(|(token, &(id, _))| (id, Via::Dial(Service::PutSource, token as u64))));
        self.queues.iter().for_each(|(id, queue)| queue.survey(dials.get(id).copied().unwrap_or(Via::Nobody), survey));
    }
}
