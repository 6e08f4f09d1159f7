//! A send or receive, from its owner's hand to its completion.

use std::sync::Arc;

use crate::actors::context::Context;
use crate::actors::message::{DeviceMsg, Msg, Service, StreamEvent, StripeEvent, StripeWatch};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Lease, Slice};
use crate::request::{Promise, RequestId, Slot, Status};
use crate::table::refill;
use crate::telemetry::events::Event;
use crate::wire::{RegionId, StreamId, Tag};

/// The two sides of a send or receive. Its outcome is the slot's status.
pub(crate) type JobSlot = Slot<Sizing>;
pub(crate) type JobPromise = Promise<Sizing>;

/// What the slot of a receive of unknown size holds. Others hold the default.
#[derive(Debug, Default)]
pub(crate) struct Sizing {
    /// A longer message gets an empty buffer.
    pub(crate) limit: usize,
    pub(crate) region: RegionId,
    /// Made once the length of the message is known.
    pub(crate) buffer: Slice,
}

/// One buffer of a request.
///
/// On the data path a job is written once into the place where it waits, and completed there. That leaves a *spent* one,
/// like the default, which holds nothing.
// Fields drop in this order, so a caller that sees its request done finds the buffer free.
#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) buffer: Slice,
    pub(crate) tag: Tag,
    pub(crate) backing: Backing,
    pub(crate) reply: Reply,
}

/// A receive whose caller no longer wants it. Its message, if it gets one, belongs to the next receive.
#[derive(Debug)]
pub(crate) struct Dropped {
    pub(crate) slot: JobSlot,
    pub(crate) buffer: Slice,
}

impl Dropped {
    pub(in crate::actors) fn has_failed(&self) -> bool {
        self.slot.is_done() && self.slot.status().is_err()
    }
}

/// Where a job's memory stands with the rails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backing {
    /// Its owner has registered it.
    Registered,
    /// The same, and a receive of stripes completes only once the accelerator sees them. Each rail that wrote reads
    /// some back, and the vendor's driver stands in for one that cannot.
    FlushedByRails,
    FlushedByDriver,
    /// Its whole `Memory` is this job's alone, and the stream registers that if it needs to.
    Loose,
    /// The stream has done so, and undoes it when the job ends.
    Adopted,
    /// A receive with no buffer yet. Its [`Sizing`] says what it gets.
    Unsized,
    /// A tagged receive whose loose buffer takes the messages that fit it. Its [`Sizing`] has a registered one for longer ones.
    Staging,
}

/// Who hears how a job ended.
#[derive(Debug)]
pub(crate) enum Reply {
    Caller(JobPromise),
    /// The caller counts the clones of the ticket to know how many jobs its stream has.
    Counted(Arc<()>, JobPromise),
    /// The caller hears of each stripe too.
    Profiled(Arc<StripeWatch>, JobPromise),
    /// It gets [`StreamEvent::Done`] with this token.
    Service(Service, u64),
}

impl Default for Job {
    #[inline(always)]
    fn default() -> Self {
        Self::new(Slice::default(), Tag(0), Promise::unheeded())
    }
}

impl Job {
    /// For a caller's registered memory.
    #[inline(always)]
    pub(crate) fn new(buffer: Slice, tag: Tag, promise: JobPromise) -> Self {
        Self { buffer, tag, backing: Backing::Registered, reply: Reply::Caller(promise) }
    }

    /// Leaves it spent.
    #[inline(always)]
    pub(in crate::actors) fn take(&mut self) -> Self {
        std::mem::take(self)
    }

    /// Replaces one that is spent, and so has nothing to drop.
    #[inline(always)]
    pub(in crate::actors) fn refill(&mut self, job: Self) {
        debug_assert!(self.buffer.lease().is_none() && self.is_part_of(JobPromise::unheeded().request()));
        refill(self, job);
    }

    pub(in crate::actors) fn promise(&self) -> Option<&JobPromise> {
        match &self.reply {
            Reply::Caller(promise) | Reply::Counted(_, promise) | Reply::Profiled(_, promise) => Some(promise),
            Reply::Service(..) => None,
        }
    }

    pub(in crate::actors) fn is_part_of(&self, request: RequestId) -> bool {
        self.promise().is_some_and(|promise| promise.request() == request)
    }

    #[inline(always)]
    pub(in crate::actors) fn profile(&self, event: impl FnOnce() -> StripeEvent) {
        if let Reply::Profiled(watch, _) = &self.reply {
            watch.tell(event());
        }
    }

    /// Has loose memory registered. If that fails, the stream ends with the cause.
    #[inline(always)]
    pub(in crate::actors) fn adopt(&mut self, stream: StreamId, cx: &mut Context) {
        if self.backing == Backing::Loose
            && let Some(memory) = self.buffer.memory().filter(|memory| memory.len() > 0)
        {
            cx.tell_device(DeviceMsg::Adopt(memory.clone(), stream));
            self.backing = Backing::Adopted;
        }
    }

    /// Gives an unsized receive its buffer, for a message of `total` bytes.
    pub(in crate::actors) fn size_for(&mut self, total: usize) {
        let make = |sizing: &mut Sizing| {
            sizing.buffer = Lease::owned(sizing.region, vec![0; if total <= sizing.limit { total } else { 0 }]).whole();
            sizing.buffer.clone()
        };
        if self.backing == Backing::Unsized {
            self.buffer = self.promise().and_then(|promise| promise.with_value(make)).unwrap_or_default();
            self.backing = Backing::Loose;
        }
    }

    /// Completes a receive with the message that a dropped one got.
    pub(in crate::actors) fn inherit(mut self, dropped: Dropped, cx: &mut Context) {
        let made = dropped.slot.read(|sizing| std::mem::take(&mut sizing.buffer)).unwrap_or_default();
        let result = dropped.slot.status().map(|status| {
            self.size_for(status.total);
            let source = if made.len() > 0 { &made } else { &dropped.buffer };
            Status { len: self.buffer.copy_from(source, status.len), ..status }
        });
        self.promise().inspect(|promise| promise.set_number(dropped.slot.number()));
        self.finish(result, cx);
    }

    /// Completes a receive of a message of `total` bytes.
    #[inline(always)]
    pub(in crate::actors) fn received(&mut self, total: usize, cx: &mut Context) {
        let len = total.min(self.buffer.len());
        self.succeed(len, total, cx);
    }

    /// Completes a send into a receive of `room` bytes, or `u64::MAX` if that is not known. A caller hears how
    /// many bytes fitted, because NCCL 2.20 to 2.23 send the rest again.
    #[inline(always)]
    pub(in crate::actors) fn sent(&mut self, room: u64, cx: &mut Context) {
        let total = self.buffer.len();
        let len = if self.promise().is_some() { room.min(total as u64) as usize } else { total };
        self.succeed(len, total, cx);
    }

    pub(in crate::actors) fn fail(self, error: &Error, cx: &mut Context) {
        self.finish(Err(error.clone()), cx);
    }

    #[inline(always)]
    fn succeed(&mut self, len: usize, total: usize, cx: &mut Context) {
        match self {
            Self { buffer, backing: Backing::Registered, reply: Reply::Caller(promise), .. } => {
                buffer.release();
                complete(promise.take(), Ok(Status { len, total, ..Status::default() }), cx);
            }
            _ => self.take_and_finish(len, total, cx),
        }
    }

    #[inline(never)]
    fn take_and_finish(&mut self, len: usize, total: usize, cx: &mut Context) {
        self.take().finish(Ok(Status { len, total, ..Status::default() }), cx);
    }

    #[inline(never)]
    fn finish(self, result: Result<Status>, cx: &mut Context) {
        if self.backing == Backing::Adopted {
            cx.tell_device(DeviceMsg::Deregister(self.buffer.place().0, Promise::unheeded()));
        }
        drop(self.buffer);
        match self.reply {
            Reply::Service(service, token) => cx.send(Msg::Service(service, StreamEvent::Done { token, result })),
            Reply::Caller(promise) | Reply::Profiled(_, promise) => complete(promise, result, cx),
            Reply::Counted(ticket, promise) => {
                drop(ticket);
                complete(promise, result, cx);
            }
        }
    }
}

/// Every send and receive of a caller ends here, after its buffer has been dropped.
#[inline(always)]
pub(in crate::actors) fn complete(promise: JobPromise, result: Result<Status>, cx: &mut Context) {
    let (request, succeeded) = (promise.request(), result.is_ok());
    cx.trace(move || Event::Finished { key: request, succeeded });
    match result {
        Ok(status) => promise.complete(status),
        Err(error) => promise.fail(error),
    }
}

pub(crate) fn revoked() -> Error {
    Error::new(ErrorKind::Cancelled, "the connection was aborted: memory was deregistered while a request was using it")
}
