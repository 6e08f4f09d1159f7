//! Stream requests for the C fronts: borrowed slices, tags and groups, and no allocation.
//!
//! The front keeps count: an end takes [`JOBS_MAX`](super::JOBS_MAX) sends or receive buffers at once, and fails more.

use std::sync::Arc;

use super::engine::{Engine, forked};
use super::stream::End;
use super::{Device, Receiver, Sender};
use crate::actors::{Backing, Job, JobPromise, JobSlot, LoopbackMsg, Msg, Patience, Reply, StripeWatch};
use crate::error::Result;
use crate::hint::likely;
use crate::memory::{Slice, SliceRef};
use crate::request::Slot;
use crate::wire::Tag;

/// The most buffers in one grouped receive.
pub(crate) const GROUP_MAX: usize = 8;

impl End {
    fn close_and_linger(&self) {
        let slot = Slot::new();
        self.close(Patience::Brief, slot.promise());
        self.engine.wait(&slot, None);
    }
}

impl Sender {
    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn pending(&self) -> Pending {
        Pending::new(&self.0)
    }

    /// Sends a message with no request, if it can complete now. Returns how much of it fits its receive.
    #[inline(always)]
    pub(crate) fn send_small(&self, source: SliceRef, tag: u32) -> Option<usize> {
        self.0.engine.send_small(self.0.id, Tag(tag), source)
    }

    /// Follows a [`Self::send_small`] that has given `None`.
    #[inline(always)]
    pub(crate) fn post(&self, pending: &mut Pending, source: SliceRef, tag: u32) {
        self.0.engine.send(self.0.id, source.len(), job(source, tag, &mut pending.start()));
    }

    /// The same, and `watch` hears of each stripe.
    pub(crate) fn post_watched(&self, pending: &mut Pending, source: SliceRef, tag: u32, watch: Arc<StripeWatch>) {
        let reply = Reply::Profiled(watch, pending.start());
        let job = || Job { buffer: source.to_slice(), tag: Tag(tag), backing: Backing::Registered, reply };
        self.0.engine.send(self.0.id, source.len(), job);
    }

    /// Fails what is in flight, and waits for the peer's ack while that answers. Post nothing after it.
    pub(crate) fn close_and_linger(&self) {
        self.0.close_and_linger();
    }
}

impl Receiver {
    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn pending(&self) -> Pending {
        Pending::new(&self.0)
    }

    /// A message is cut to fit.
    #[inline(always)]
    pub(crate) fn post(&self, pending: &mut Pending, target: SliceRef, tag: u32) {
        self.0.engine.receive(self.0.id, job(target, tag, &mut pending.start()));
    }

    /// One request for all of `parts`, at most [`GROUP_MAX`].
    pub(crate) fn post_group<'a>(&self, pending: &mut Pending, parts: impl Iterator<Item = (SliceRef<'a>, u32)>) {
        pending.start_group(parts, |(target, tag), promise| {
            self.0.engine.receive(self.0.id, || Job::new(target.to_slice(), Tag(tag), promise))
        });
    }

    /// Done once the accelerator sees what receives have delivered to `parts`, of which there are as
    /// many at most. Unless it is `patient`, a dead rail fails it soon.
    pub(crate) fn flush(&self, pending: &mut Pending, parts: impl Iterator<Item = Slice>, patient: bool) {
        pending.start_group(parts, |part, promise| {
            self.0
                .engine
                .executor
                .send(Msg::Loopback(LoopbackMsg::Flush { job: Job::new(part, Tag(0), promise), patient }));
        });
    }

    /// The same for whatever any rail has delivered to the accelerators that `parts` are on.
    pub(crate) fn flush_all(&self, pending: &mut Pending, parts: impl Iterator<Item = Slice>, patient: bool) {
        pending.start_group(parts, |part, promise| {
            self.0
                .engine
                .executor
                .send(Msg::Loopback(LoopbackMsg::FlushAll { job: Job::new(part, Tag(0), promise), patient }));
        });
    }

    /// As for a sender: the peer's last sends complete only when our acks have reached it.
    pub(crate) fn close_and_linger(&self) {
        self.0.close_and_linger();
    }
}

/// Makes a job when it is called. If it never is, the promise stays with its owner, whose drop fails the request.
#[inline(always)]
fn job(buffer: SliceRef, tag: u32, promise: &mut JobPromise) -> impl FnOnce() -> Job {
    #[inline(always)]
    move || Job::new(buffer.to_slice(), Tag(tag), promise.take())
}

/// Follows a request, and once that is over can follow another. Dropping it stops nothing.
pub(crate) struct Pending {
    engine: Arc<Engine>,
    /// A slot for each part.
    first: JobSlot,
    others: Vec<JobSlot>,
    /// How many of the others the request uses.
    others_used: usize,
}

impl Pending {
    fn new(end: &End) -> Self {
        Self { engine: end.engine.clone(), first: Slot::new(), others: Vec::new(), others_used: 0 }
    }

    #[inline(always)]
    fn start(&mut self) -> JobPromise {
        self.others_used = 0;
        self.first.restart()
    }

    /// `parts` is not empty.
    fn start_group<P>(&mut self, parts: impl Iterator<Item = P>, mut post: impl FnMut(P, JobPromise)) {
        for (index, part) in parts.enumerate() {
            self.others.resize_with(self.others.len().max(index), Slot::new);
            self.others_used = index;
            post(part, index.checked_sub(1).map_or(&mut self.first, |at| &mut self.others[at]).restart());
        }
    }

    /// Makes progress. `Some` once the request is over and its buffers are free. If it has
    /// succeeded, `report` gets each part and the bytes that it moved.
    #[inline(always)]
    pub(crate) fn test(&self, mut report: impl FnMut(usize, usize)) -> Option<Result<()>> {
        if likely(self.others_used == 0 && self.engine.is_ours()) {
            if !self.first.is_done() {
                self.engine.executor.assist_poller();
                self.first.is_done().then_some(())?;
            }
            if let Some(len) = self.first.plain_len() {
                report(0, len);
                return Some(Ok(()));
            }
        }
        self.test_all(report)
    }

    #[inline(never)]
    fn test_all(&self, mut report: impl FnMut(usize, usize)) -> Option<Result<()>> {
        let slots = || [&self.first].into_iter().chain(&self.others[..self.others_used]);
        if !self.engine.is_ours() {
            return Some(Err(forked()));
        } else if !slots().all(Slot::is_done) {
            self.engine.executor.assist_poller();
            slots().all(Slot::is_done).then_some(())?;
        }
        let report_all =
            |()| slots().enumerate().try_for_each(|(part, slot)| slot.status().map(|status| report(part, status.len)));
        Some(slots().try_for_each(|slot| slot.status().map(drop)).and_then(report_all))
    }
}
