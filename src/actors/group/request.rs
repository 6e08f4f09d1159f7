//! Sends and receives, as callers hand them in.

use super::Pattern;
use crate::actors::{Backing, Context};
use crate::error::Result;
use crate::memory::Slice;
use crate::slot::{Promise, RequestId};
use crate::telemetry::events::{Event, Key};
use crate::wire::Envelope;

/// Describes a tagged message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it.
    pub source: u32,
    /// The tag that it was sent with.
    pub tag: i32,
    /// The bytes that reached the receive buffer. For a send or a probe, the same as `total`.
    pub len: usize,
    /// The length of the message. More than `len` if it was truncated.
    pub total: usize,
}

impl Status {
    pub(super) fn whole(envelope: Envelope, total: usize) -> Self {
        Self { source: envelope.source, tag: envelope.tag, len: total, total }
    }
}

/// A request's buffer, and who hears when that is free again.
// Fields drop in this order, so a caller that sees its request done finds the buffer free.
#[derive(Debug)]
pub(crate) struct Loan {
    pub(crate) buffer: Slice,
    /// Does not matter for up to `Note::PAYLOAD_MAX` bytes, which are only ever copied.
    pub(crate) backing: Backing,
    pub(crate) promise: Promise<Status>,
}

impl Loan {
    pub(super) fn request(&self) -> RequestId {
        self.promise.request()
    }

    pub(super) fn finish(self, result: Result<Status>, cx: &mut Context<'_>) {
        drop(self.buffer);
        answer(self.promise, result, cx);
    }

    /// Completes a receive with as much of `bytes` as fits.
    pub(super) fn fill(self, status: Status, bytes: &[u8], cx: &mut Context<'_>) {
        let len = self.buffer.fill_from(bytes);
        self.finish(Ok(Status { len, ..status }), cx);
    }
}

/// Every request ends here, after its buffer has been dropped.
pub(super) fn answer(promise: Promise<Status>, result: Result<Status>, cx: &mut Context<'_>) {
    cx.trace(|| Event::Finished { key: Key::Caller(promise.request(), 0), succeeded: result.is_ok() });
    promise.answer(result);
}

/// A send.
#[derive(Debug)]
pub(crate) struct Outgoing {
    pub(crate) to: u32,
    pub(crate) envelope: Envelope,
    /// It may not complete before a receive has the message.
    pub(crate) synchronous: bool,
    pub(crate) loan: Loan,
}

impl Outgoing {
    pub(super) fn status(&self) -> Status {
        Status::whole(self.envelope, self.loan.buffer.len())
    }

    pub(super) fn complete(self, cx: &mut Context<'_>) {
        let status = self.status();
        self.loan.finish(Ok(status), cx);
    }
}

/// A receive.
#[derive(Debug)]
pub(crate) struct Incoming {
    pub(crate) pattern: Pattern,
    pub(crate) loan: Loan,
}
