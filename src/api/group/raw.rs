//! Tagged messages in memory that the caller goes on owning, and has not registered.

use std::ptr;
use std::sync::Arc;
use std::task::Waker;

use super::{Claimed, Group, Shared};
use crate::actors::Backing;
use crate::actors::{Call, Incoming, Loan, Outgoing, Pattern, Status};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Lease, Memory};
use crate::slot::Slot;
use crate::wire::{Envelope, Note, RegionId};

/// The most slots that a group keeps for later requests.
const SPARE_MAX: usize = 1024;

/// A lease on every address, so that a buffer which is only ever copied needs none of its own.
pub(super) fn anywhere() -> Arc<Lease> {
    let memory = Memory::foreign(RegionId::default(), ptr::null_mut(), usize::MAX);
    // SAFETY: it is never registered, and only `Group::post` makes slices of it, each of a range
    // that its caller vouches for.
    unsafe { Lease::new(memory, ptr::null_mut(), usize::MAX, None) }
}

impl Group {
    /// # Safety
    /// The range must stay readable, and unwritten, until the request has a result or the group is dropped.
    pub(crate) unsafe fn send_raw(
        &self,
        to: u32,
        envelope: Envelope,
        start: *const u8,
        len: usize,
        synchronous: bool,
    ) -> Result<RawRequest> {
        self.introduce(to)?;
        // SAFETY: the caller vouches for the range, and a send only reads it.
        unsafe { self.post(start.cast_mut(), len, |loan| Call::Send(Outgoing { to, envelope, synchronous, loan })) }
    }

    /// # Safety
    /// The range must stay writable, and untouched, until the request has a result or the group is dropped.
    pub(crate) unsafe fn recv_raw(&self, pattern: Pattern, start: *mut u8, len: usize) -> Result<RawRequest> {
        self.introduce_source(&pattern)?;
        // SAFETY: the caller vouches for the range.
        unsafe { self.post(start, len, |loan| Call::Receive(Incoming { pattern, loan })) }
    }

    /// # Safety
    /// As for [`Self::recv_raw`].
    pub(crate) unsafe fn recv_claimed_raw(&self, claimed: Claimed, start: *mut u8, len: usize) -> Result<RawRequest> {
        // SAFETY: the caller vouches for the range.
        unsafe { self.post(start, len, self.redeem(claimed)?) }
    }

    /// # Safety
    /// The range must be fit for the call until the request is over.
    unsafe fn post(&self, start: *mut u8, len: usize, call: impl FnOnce(Loan) -> Call) -> Result<RawRequest> {
        if len > 0 && (start.is_null() || start.addr().checked_add(len).is_none()) {
            return Err(Error::new(ErrorKind::InvalidInput, format!("{len} bytes at {start:p} cannot be a buffer")));
        }
        let shared = self.shared();
        let buffer = if len <= Note::PAYLOAD_MAX {
            self.anywhere.slice(start.expose_provenance(), len).unwrap_or_default()
        } else {
            // SAFETY: the caller vouches for the range, and the slice is gone before the request is over.
            unsafe { Lease::new(Memory::foreign(shared.engine.new_region_id(), start, len), start, len, None) }.whole()
        };
        let spare = shared.spare.try_lock().ok().and_then(|mut spare| spare.pop());
        let slot = spare.and_then(|mut slot| slot.recycle().then_some(slot)).unwrap_or_else(Slot::new);
        shared.tell(call(Loan { buffer, backing: Backing::Loose, promise: slot.promise() }));
        Ok(RawRequest { shared: shared.clone(), slot: Some(slot) })
    }
}

/// A send or receive that has been posted. Dropping it does not stop it.
pub(crate) struct RawRequest {
    shared: Arc<Shared>,
    /// `None` only while dropping.
    slot: Option<Slot<Status>>,
}

impl RawRequest {
    /// `Some` once the request is over and its buffer is free. Makes no progress.
    pub(crate) fn result(&self) -> Option<Result<Status>> {
        self.slot.as_ref().filter(|slot| slot.is_done()).map(|slot| slot.read(|status| *status))
    }

    /// Ends the request with [`ErrorKind::Cancelled`], unless it is matched first.
    pub(crate) fn cancel(&self) {
        self.slot.iter().filter(|slot| !slot.is_done()).for_each(|slot| self.shared.tell(Call::Cancel(slot.request())));
    }

    /// Returns whether the request is over. If not, `waker` is woken when it is, inside the actors' turn.
    pub(crate) fn notify(&self, waker: &Waker) -> bool {
        self.slot.as_ref().is_none_or(|slot| slot.is_done_or_wake(waker))
    }
}

impl Drop for RawRequest {
    fn drop(&mut self) {
        if let Some(mut spare) = self.shared.spare.try_lock().ok().filter(|spare| spare.len() < SPARE_MAX) {
            spare.extend(self.slot.take());
        }
    }
}
