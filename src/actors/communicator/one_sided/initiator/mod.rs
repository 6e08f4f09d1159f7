//! The side that asks for one-sided transfers: its requests, from their start to their answer.

mod batches;
mod links;
mod survey;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slog::warn;

use self::batches::Batch;
use self::links::{Channel, Link};
use super::GRACE;
use super::mover::Mover;
use crate::actors::context::Context;
use crate::actors::message::{LinkId, Transaction, revoked};
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::memory::Lease;
use crate::request::{Promise, RequestId};
use crate::wire::{PeerId, StreamId};

/// The most requests that may be open to one peer.
const REQUESTS_MAX: usize = 1 << 16;

struct Request {
    work: Transaction,
    link: LinkId,
    /// Its place among those that wait for a channel.
    place: u64,
    since: Time,
    bytes: u64,
    /// The memory that it uses.
    leases: Vec<Arc<Lease>>,
    /// `None` while it waits for one, and after that has been cut.
    channel: Option<StreamId>,
    batches: Vec<u64>,
    error: Option<Error>,
    /// When its channel is cut, unless it has ended.
    cut_at: Time,
}

impl Request {
    fn has_more_to_start(&self) -> bool {
        !self.work.runs.is_empty() || self.work.notice.is_some()
    }
}

#[derive(Default)]
pub(super) struct Initiator {
    requests: FxHashMap<RequestId, Request>,
    batches: FxHashMap<u64, Batch>,
    links: FxHashMap<LinkId, Link>,
    /// By the stream that we have dialled.
    channels: FxHashMap<StreamId, Channel>,
    /// The streams that targets have opened for reads: whose each is, and its channel once that is known.
    backs: FxHashMap<StreamId, (PeerId, Option<StreamId>)>,
    /// By token.
    dials: FxHashMap<u64, LinkId>,
    /// The streams of channels that were cut, until they are closed at both ends.
    closing: FxHashMap<StreamId, LinkId>,
    /// Each request's `cut_at`, soonest first.
    cuts: VecDeque<(Time, RequestId)>,
    /// Numbers requests, batches and dials.
    serial: u64,
    /// How many requests are open whose callers have been told that they are done, and who waits for there to be none.
    promised: usize,
    settlers: Vec<Promise<()>>,
}

impl Initiator {
    pub(super) fn start(&mut self, id: LinkId, work: Transaction, mover: &mut Mover, cx: &mut Context) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let full = || Error::new(ErrorKind::Limit, format!("{REQUESTS_MAX} one-sided requests are open to the peer"));
        let error = link.gone.clone().or_else(|| (link.requests == REQUESTS_MAX).then(full));
        let key = work.done.request();
        link.requests += 1;
        (self.serial, self.promised) = (self.serial + 1, self.promised + usize::from(work.is_promised));
        link.waiting.insert(self.serial, key);
        let bytes = work.runs.iter().flat_map(|run| &run.pieces).map(|piece| piece.len as u64).sum();
        let leases = work.runs.iter().filter_map(|run| run.buffer.lease().cloned()).collect();
        let (place, since, batches, cut_at) = (self.serial, cx.now, Vec::new(), Time::NEVER);
        let request = Request { work, link: id, place, since, bytes, leases, channel: None, batches, error, cut_at };
        cx.trace(|| request.posted());
        self.requests.insert(key, request);
        self.review(key, mover, cx);
    }

    /// It starts nothing more. If it had nothing more to start, it may still succeed.
    pub(super) fn abort(&mut self, key: RequestId, mover: &mut Mover, cx: &mut Context) {
        let error = self.requests.get(&key).filter(|request| request.has_more_to_start()).map(|_| Error::cancelled());
        self.wind_down(key, error, cx);
        self.review(key, mover, cx);
    }

    pub(super) fn settle(&mut self, done: Promise<()>) {
        if self.promised == 0 { done.keep(()) } else { self.settlers.push(done) }
    }

    fn end_promised(&mut self) {
        self.promised -= 1;
        if self.promised == 0 {
            self.settlers.drain(..).for_each(|settler| settler.keep(()));
        }
    }

    /// Gives the batches that are in flight a little time.
    fn wind_down(&mut self, key: RequestId, error: Option<Error>, cx: &mut Context) {
        let Some(request) = self.requests.get_mut(&key) else { return };
        request.error = request.error.take().or(error);
        if request.cut_at == Time::NEVER && !request.batches.is_empty() {
            request.cut_at = cx.wake_at(cx.now + GRACE);
            self.cuts.push_back((request.cut_at, key));
        }
    }

    pub(super) fn deadline(&self) -> Time {
        self.cuts.front().map_or(Time::NEVER, |&(at, _)| at)
    }

    pub(super) fn on_time(&mut self, mover: &mut Mover, cx: &mut Context) {
        while let Some(&(at, key)) = self.cuts.front().filter(|&&(at, _)| at <= cx.now) {
            self.cuts.pop_front();
            if self.requests.get(&key).is_some_and(|request| request.cut_at == at) {
                self.break_off(key, Error::cancelled(), mover, cx);
            }
        }
    }

    pub(super) fn evict(&mut self, lease: &Arc<Lease>, mover: &mut Mover, cx: &mut Context) {
        let users = self.requests.iter().filter(|(_, it)| it.leases.iter().any(|own| Arc::ptr_eq(own, lease)));
        let users = Vec::from_iter(users.map(|(&key, _)| key));
        users.into_iter().for_each(|key| self.break_off(key, revoked(), mover, cx));
    }

    /// Cuts its channel. It fails with `error`, unless the target has seen all of it through.
    fn break_off(&mut self, key: RequestId, error: Error, mover: &mut Mover, cx: &mut Context) {
        let Some(request) = self.requests.get_mut(&key) else { return };
        if request.has_more_to_start() || request.batches.iter().any(|batch| !self.batches[batch].is_answered) {
            request.error.get_or_insert(error);
        }
        let (channel, batches) = (request.channel.take(), request.batches.clone());
        channel.into_iter().for_each(|stream| self.close(stream, true, mover, cx));
        batches.into_iter().for_each(|batch| self.update_batch(batch, |it| it.is_answered = true));
        self.review(key, mover, cx);
    }

    /// Answers the request if it is over, and starts what can now start. Follows every change to one.
    fn review(&mut self, key: RequestId, mover: &mut Mover, cx: &mut Context) {
        let Some(request) = self.requests.get(&key) else { return };
        let (id, is_idle) = (request.link, request.batches.is_empty());
        let link = self.links.get_mut(&id).expect("a link outlasts its requests");
        if is_idle && (request.error.is_some() || !request.has_more_to_start()) {
            let Request { work, place, leases, channel, error, .. } =
                self.requests.remove(&key).expect("it was just found");
            link.forget(key, place);
            if let Some(error) = error.as_ref().filter(|_| work.is_promised && !link.has_lost_a_notice) {
                warn!(cx.log, "a notice was not delivered: {error}");
            }
            link.has_lost_a_notice = if work.is_promised { error.is_some() } else { link.has_lost_a_notice };
            channel.into_iter().for_each(|stream| self.vacate(stream, cx));
            cx.trace(|| survey::finished(key, error.is_none()));
            let Transaction { runs, hold, is_promised, done, .. } = work;
            drop((runs, leases, hold));
            if is_promised {
                self.end_promised();
            }
            done.answer(error.map_or(Ok(()), Err));
        } else if is_idle && request.channel.is_some() && request.work.runs.is_empty() && !link.notifying.contains(&key)
        {
            link.notifying.push_back(key);
        }
        self.advance(id, mover, cx);
    }
}
