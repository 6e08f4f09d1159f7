//! A send or receive, from its owner's hand to its completion.

use std::sync::Arc;

use crate::actors::context::Context;
use crate::actors::message::{DeviceMsg, Msg, Service, StreamEvent};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Lease, Slice};
use crate::size_slot::SizePromise;
use crate::slot::{Promise, RequestId, Slot};
use crate::wire::{RegionId, StreamId, Tag};

/// What a request moved.
#[derive(Debug, Default)]
pub(crate) struct Moved {
    pub(crate) size: Size,
    /// The buffer that was made for a receive of unknown size.
    pub(crate) made: Slice,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Size {
    /// The bytes that reached the receive buffer. For a send, the same as `total`.
    pub(crate) len: usize,
    /// The length of the message. More than `len` if it was truncated.
    pub(crate) total: usize,
}

/// One buffer of a request.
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
pub(crate) struct Dropped<T> {
    pub(crate) slot: Slot<T>,
    pub(crate) buffer: Slice,
}

impl<T> Dropped<T> {
    pub(in crate::actors) fn has_failed(&self) -> bool {
        self.slot.is_done() && self.slot.read(|_| ()).is_err()
    }
}

/// Where a job's memory stands with the rails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backing {
    /// Its owner has registered it.
    Registered,
    /// Its whole `Memory` is this job's alone, and the stream registers that if it needs to.
    Loose,
    /// The stream has done so, and undoes it when the job ends.
    Adopted,
    /// A receive with no buffer yet. It gets one as long as its message, or none if that is over `limit`.
    Unsized { region: RegionId, limit: usize },
}

/// Who hears how a job ended.
#[derive(Debug)]
pub(crate) enum Reply {
    /// The caller counts the clones of `ticket` to know how many jobs its stream has.
    Caller { ticket: Arc<()>, made: bool, promise: Promise<Moved> },
    /// A C front, which hears only how many bytes moved.
    Poller(SizePromise),
    /// It gets [`StreamEvent::Done`] with this token.
    Service(Service, u64),
}

impl Job {
    pub(in crate::actors) fn is_part_of(&self, request: RequestId) -> bool {
        matches!(&self.reply, Reply::Caller { promise, .. } if promise.request() == request)
    }

    /// Has loose memory registered. If that fails, the stream ends with the cause.
    pub(in crate::actors) fn adopt(&mut self, stream: StreamId, cx: &mut Context<'_>) {
        if let Some(memory) = self.buffer.memory().filter(|it| self.backing == Backing::Loose && it.len() > 0) {
            cx.tell_device(DeviceMsg::Adopt(memory.clone(), stream));
            self.backing = Backing::Adopted;
        }
    }

    /// Gives an unsized receive its buffer, for a message of `total` bytes.
    pub(in crate::actors) fn size_for(&mut self, total: usize) {
        if let Backing::Unsized { region, limit } = self.backing {
            self.buffer = Lease::owned(region, vec![0; if total <= limit { total } else { 0 }]).whole();
            self.backing = Backing::Loose;
        }
    }

    /// For a send that has met a receive of `room` bytes. A C front hears how many of its bytes fitted, because
    /// NCCL 2.20 to 2.23 send the rest again.
    pub(in crate::actors) fn meet(&mut self, room: u64) {
        if let Reply::Poller(promise) = &mut self.reply {
            promise.limit_to(room);
        }
    }

    /// Completes a receive of a message of `total` bytes.
    pub(in crate::actors) fn received(self, total: usize, cx: &mut Context<'_>) {
        let size = Size { len: total.min(self.buffer.len()), total };
        self.finish(Ok(size), cx);
    }

    /// Completes a receive with the message that a dropped one got.
    pub(in crate::actors) fn inherit(mut self, dropped: Dropped<Moved>, cx: &mut Context<'_>) {
        let result = dropped.slot.read(std::mem::take).map(|Moved { size, made }| {
            self.size_for(size.total);
            let source = if made.len() > 0 { &made } else { &dropped.buffer };
            Size { len: self.buffer.copy_from(source, size.len), ..size }
        });
        if let Reply::Caller { promise, .. } = &self.reply {
            promise.set_number(dropped.slot.number());
        }
        self.finish(result, cx);
    }

    pub(in crate::actors) fn sent(self, cx: &mut Context<'_>) {
        let total = self.buffer.len();
        self.received(total, cx);
    }

    pub(in crate::actors) fn fail(self, error: &Error, cx: &mut Context<'_>) {
        self.finish(Err(error.clone()), cx);
    }

    #[inline]
    fn finish(self, result: Result<Size, Error>, cx: &mut Context<'_>) {
        cx.trace(|| self.finished(result.is_ok()));
        if self.backing == Backing::Adopted {
            cx.tell_device(DeviceMsg::Deregister(self.buffer.place().0, Promise::unheeded()));
        }
        match self.reply {
            Reply::Service(service, token) => {
                drop(self.buffer);
                cx.send(Msg::Service(service, StreamEvent::Done { token, result }));
            }
            Reply::Poller(promise) => {
                drop(self.buffer);
                promise.answer(result.map(|size| size.len));
            }
            Reply::Caller { ticket, made, promise } => {
                let made = Some(self.buffer).filter(|_| made).unwrap_or_default();
                drop(ticket);
                promise.answer(result.map(|size| Moved { size, made }));
            }
        }
    }
}

pub(crate) fn revoked() -> Error {
    Error::new(ErrorKind::Cancelled, "the connection was aborted: memory was deregistered while a request was using it")
}
