//! Starting a tagged send or receive, and following it, for every front.

use std::sync::Arc;
use std::task::Waker;

use super::{COPIED_MAX, Group, Lent, Shared};
use crate::actors::{Backing, Call, Dropped, Incoming, JobPromise, JobSlot, Loan, Pattern, Status};
use crate::api::engine::forked;
use crate::api::request::Wait;
use crate::error::Result;
use crate::memory::{Slice, SliceRef};
use crate::wire::Envelope;

/// The most slots that a group keeps for later requests.
const SPARE_MAX: usize = 1024;

impl Group {
    /// Sends a message with no request, if it can complete now. `to` has been introduced.
    #[inline(always)]
    pub(super) fn send_small(&self, to: u32, envelope: Envelope, bytes: SliceRef) -> Option<()> {
        let Shared { ref engine, id, .. } = **self.shared();
        (bytes.len() <= COPIED_MAX).then_some(())?;
        engine.executor.visit_to_send()?.call(
            #[inline(always)]
            move |actors| actors.send_tagged(id, to, envelope, bytes),
        )
    }

    /// A request that has succeeded already.
    pub(super) fn done(&self, status: Status) -> RawRequest {
        let (slot, promise) = self.new_slot();
        promise.complete(status);
        self.follow(slot)
    }

    /// The pattern's source has been introduced.
    #[inline(always)]
    pub(super) fn post_receive(&self, pattern: Pattern, lent: impl FnOnce() -> Lent) -> RawRequest {
        let (shared, (slot, mut promise)) = (self.shared(), self.new_slot());
        let (id, promise) = (shared.id, &mut promise);
        let loan = move || lent().into_loan(promise.take());
        match shared.engine.executor.visit() {
            Some(visit) => visit.call(
                #[inline(always)]
                move |actors| actors.receive_tagged(id, pattern, loan),
            ),
            None => shared.tell(Call::Receive(Incoming { pattern, loan: loan() })),
        }
        self.follow(slot)
    }

    #[inline(never)]
    pub(super) fn post(&self, lent: Lent, call: impl FnOnce(Loan) -> Call) -> RawRequest {
        let (slot, promise) = self.new_slot();
        self.shared().tell(call(lent.into_loan(promise)));
        self.follow(slot)
    }

    #[inline(always)]
    fn new_slot(&self) -> (JobSlot, JobPromise) {
        let shared = self.shared();
        let mut slot = shared.spare.try_lock().and_then(|mut spare| spare.pop()).unwrap_or_else(JobSlot::new);
        let promise = slot.restart();
        slot.take_number();
        (slot, promise)
    }

    #[inline(always)]
    fn follow(&self, slot: JobSlot) -> RawRequest {
        RawRequest { shared: self.shared().clone(), slot: Some(slot), unclaimed: None }
    }
}

impl Lent {
    #[inline(always)]
    fn into_loan(self, promise: JobPromise) -> Loan {
        let Self { buffer, mut backing, larger } = self;
        if let Some(larger) = larger {
            promise.with_value(|sizing| sizing.buffer = larger);
            backing = Backing::Staging;
        }
        Loan { buffer, backing, promise }
    }
}

/// A send or receive that has been posted. Dropping it does not stop it.
pub(crate) struct RawRequest {
    shared: Arc<Shared>,
    /// `None` only at its end.
    slot: Option<JobSlot>,
    /// The context and buffer of a receive whose message goes to the next one if this is dropped.
    unclaimed: Option<(u64, Slice)>,
}

impl RawRequest {
    /// For a receive in `context`, into `buffer`.
    #[inline(always)]
    pub(super) fn passing_on(mut self, context: u64, buffer: Slice) -> Self {
        self.unclaimed = Some((context, buffer));
        self
    }

    #[inline(always)]
    pub(crate) fn is_done(&self) -> bool {
        self.slot.as_ref().is_none_or(JobSlot::is_done)
    }

    /// `Some` once the request is over and its buffer is free. Makes no progress.
    #[inline(always)]
    pub(crate) fn result(&self) -> Option<Result<Status>> {
        self.slot.as_ref().filter(|slot| slot.is_done()).map(JobSlot::status)
    }

    /// Ends the request with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), unless it is matched first.
    pub(crate) fn cancel(&self) {
        self.slot.iter().filter(|slot| !slot.is_done()).for_each(|slot| self.shared.tell(Call::Cancel(slot.clone())));
    }

    /// Returns whether the request is over. If not, `waker` is woken when it is, inside the actors' turn.
    pub(crate) fn notify(&self, waker: &Waker) -> bool {
        self.slot.as_ref().is_none_or(|slot| slot.is_done_or_wake(waker))
    }

    #[inline(always)]
    pub(in crate::api) fn is_over(&self, wait: Wait<'_>) -> bool {
        self.slot.as_ref().is_none_or(|slot| wait.until_over(&self.shared.engine, slot))
    }

    /// For a request that is over.
    #[inline(always)]
    pub(in crate::api) fn finish(&mut self) -> Result<Status> {
        self.unclaimed = None;
        let slot = self.slot.take().filter(|_| self.shared.engine.is_ours()).ok_or_else(forked)?;
        let status = slot.status();
        self.shared.recycle(slot);
        status
    }

    #[inline(never)]
    fn abandon(&mut self) {
        match (self.slot.take(), self.unclaimed.take()) {
            (Some(slot), Some((context, buffer))) => {
                self.shared.tell(Call::Dropped(context, Box::new(Dropped { slot, buffer })));
            }
            (Some(slot), None) => self.shared.recycle(slot),
            (None, _) => {}
        }
    }
}

impl Drop for RawRequest {
    #[inline(always)]
    fn drop(&mut self) {
        if self.slot.is_some() {
            self.abandon();
        }
    }
}

impl Shared {
    #[inline(always)]
    fn recycle(&self, slot: JobSlot) {
        if slot.is_plain()
            && let Some(mut spare) = self.spare.try_lock()
            && spare.len() < SPARE_MAX
        {
            spare.push(slot);
        }
    }
}
