//! What callers tell the tagged communicator.

use crate::actors::context::Context;
use crate::actors::message::{Backing, Dropped, JobPromise, JobSlot, complete};
use crate::error::Result;
use crate::memory::Slice;
use crate::request::{Promise, RequestId, Status};
use crate::wire::{Envelope, Invitation, ListenerId};

/// A call, and the group that it is for. No two groups of a device ever have the same number.
#[derive(Debug)]
pub(crate) struct GroupMsg(pub(crate) u32, pub(crate) Call);

/// What a group can be told by callers.
#[derive(Debug)]
pub(crate) enum Call {
    /// Starts the group, which takes messages from then on.
    Open(ListenerId, Promise<()>),
    /// Gives it its own rank. Comes before any send, receive or probe.
    Join(u32),
    /// Comes before any call that names this rank as a peer.
    Introduce(u32, Box<Invitation>),
    Send(Outgoing),
    Receive(Incoming),
    /// With `claim`, the message leaves the queues, and waits for `ReceiveClaimed`.
    Probe {
        pattern: Pattern,
        claim: bool,
        found: Promise<Option<(Status, Option<Claim>)>>,
    },
    ReceiveClaimed(Claim, Loan),
    /// Fails the request, unless it has been matched.
    Cancel(JobSlot),
    /// For a receive in this context.
    Dropped(u64, Box<Dropped>),
    /// Answered when every request is over, and peers have the completed sends or the linger time is up.
    Leave(Promise<()>),
}

/// Names a claimed message.
#[derive(Debug)]
pub(crate) struct Claim(pub(in crate::actors) usize);

/// Which messages a receive takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pattern {
    pub(crate) context: u64,
    pub(crate) source: Option<u32>,
    /// `None` matches every tag that is not negative.
    pub(crate) tag: Option<i32>,
    /// The rank in the group that `source` stands for. Its loss fails the receive.
    pub(crate) peer: Option<u32>,
}

impl Status {
    pub(in crate::actors) fn whole(envelope: Envelope, total: usize) -> Self {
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
    pub(crate) promise: JobPromise,
}

impl Default for Loan {
    /// A spent one, as for a [`Job`](super::Job).
    fn default() -> Self {
        Self { buffer: Slice::default(), backing: Backing::Registered, promise: Promise::unheeded() }
    }
}

impl Loan {
    pub(in crate::actors) fn request(&self) -> RequestId {
        self.promise.request()
    }

    /// Settles which buffer takes a message of `total` bytes that is not copied.
    pub(in crate::actors) fn choose_buffer(&mut self, total: usize) {
        if self.backing == Backing::Staging {
            let larger = self.promise.with_value(|sizing| std::mem::take(&mut sizing.buffer));
            match larger.filter(|_| total > self.buffer.len()) {
                Some(larger) => (self.buffer, self.backing) = (larger, Backing::Registered),
                None => self.backing = Backing::Loose,
            }
        }
    }

    #[inline(always)]
    pub(in crate::actors) fn finish(self, result: Result<Status>, cx: &mut Context) {
        drop(self.buffer);
        complete(self.promise, result, cx);
    }

    /// Completes a receive with as much of `bytes` as fits, and leaves the loan spent.
    #[inline(always)]
    pub(in crate::actors) fn fill(&mut self, status: Status, bytes: &[u8], cx: &mut Context) {
        self.fill_with_both(status, &[], bytes, cx);
    }

    /// The same for a message in two pieces.
    #[inline(always)]
    pub(in crate::actors) fn fill_with_both(&mut self, status: Status, first: &[u8], last: &[u8], cx: &mut Context) {
        let len = if first.is_empty() {
            self.buffer.fill_in_any_order(last)
        } else {
            let at = self.buffer.fill_in_any_order(first);
            at + self.buffer.part(at, self.buffer.len() - at).map_or(0, |rest| rest.fill_in_any_order(last))
        };
        self.buffer.release();
        complete(self.promise.take(), Ok(Status { len, ..status }), cx);
    }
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
    pub(in crate::actors) fn status(&self) -> Status {
        Status::whole(self.envelope, self.loan.buffer.len())
    }

    #[inline(always)]
    pub(in crate::actors) fn complete(self, cx: &mut Context) {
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
