//! Tagged messages in memory that the caller goes on owning, and has not registered.

use std::ptr;
use std::sync::Arc;

use super::{Claimed, Group, RawRequest};
use crate::actors::{Backing, Call, Outgoing, Pattern, Status};
use crate::api::engine::forked;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Lease, Memory, Slice};
use crate::wire::{Envelope, Note, RegionId};

/// No longer message is copied into packets, whatever the settings of either side.
pub(crate) const COPIED_MAX: usize = Note::COPIED_MAX;

/// A lease on every address, so that a buffer which is only ever copied needs none of its own.
pub(super) fn anywhere() -> Arc<Lease> {
    let memory = Memory::foreign(RegionId::NONE, ptr::null_mut(), usize::MAX);
    // SAFETY: it is never registered, and only this file makes slices of it, each of a range that its caller vouches for.
    unsafe { Lease::new(memory, ptr::null_mut(), usize::MAX, None) }
}

/// The buffer of one request.
pub(crate) struct Lent {
    pub(super) buffer: Slice,
    pub(super) backing: Backing,
    /// For a receive: GPU memory, which takes a message that is too long for `buffer`.
    pub(super) larger: Option<Slice>,
}

impl Lent {
    /// A send from GPU memory must be longer than [`COPIED_MAX`], and go to another rank.
    pub(crate) fn registered(buffer: Slice) -> Self {
        Self { buffer, backing: Backing::Registered, larger: None }
    }

    /// For a receive from another rank, whose host buffer has [`COPIED_MAX`] bytes.
    pub(crate) fn or_if_longer(self, larger: Slice) -> Self {
        Self { larger: Some(larger), ..self }
    }
}

impl Group {
    /// The longest message that the rails carry in packets, under the default settings.
    pub(crate) fn copied_max(&self) -> usize {
        if self.shared().engine.identity.spreads_packets() { COPIED_MAX } else { Note::COPIED_USUALLY }
    }

    /// Host memory that is registered only if its message turns out to need that, and only for that time.
    ///
    /// # Safety
    /// Until its request has a result or the group is dropped, the range must stay readable and unwritten for a send, or
    /// writable and untouched for a receive.
    #[inline(always)]
    pub(crate) unsafe fn lend(&self, start: *mut u8, len: usize) -> Result<Lent> {
        // SAFETY: the caller's promise.
        let copied = unsafe { self.lend_to_copy(start, len) }?;
        let buffer = if len <= Note::PAYLOAD_MAX {
            copied
        } else {
            let memory = Memory::foreign(self.shared().engine.new_region_id(), start, len);
            // SAFETY: the caller vouches for the range, and the slice is gone before the request is over.
            unsafe { Lease::new(memory, start, len, None) }.whole()
        };
        Ok(Lent { buffer, backing: Backing::Loose, larger: None })
    }

    /// # Safety
    /// The range must be fit for its use while the slice lives.
    #[inline(always)]
    unsafe fn lend_to_copy(&self, start: *mut u8, len: usize) -> Result<Slice> {
        if !self.shared().engine.is_ours() {
            return Err(forked());
        } else if len > 0 && (start.is_null() || start.addr().checked_add(len).is_none()) {
            return Err(no_buffer(start, len));
        }
        Ok(self.anywhere.slice(start.expose_provenance(), len).unwrap_or_default())
    }

    /// Sends a message with no request, if it can complete now. Returns whether it has. It is never held for a burst.
    ///
    /// # Safety
    /// The range must be readable host memory.
    #[inline(always)]
    pub(crate) unsafe fn send_now(&self, to: u32, envelope: Envelope, start: *const u8, len: usize) -> Result<bool> {
        self.introduce(to)?;
        // SAFETY: the caller's promise, and a send only reads it.
        let (bytes, shared) = (unsafe { self.lend_to_copy(start.cast_mut(), len) }?, self.shared());
        let visit = shared.engine.executor.visit();
        Ok(visit
            .and_then(|visit| visit.call(|actors| actors.send_tagged(shared.id, to, envelope, bytes.borrow())))
            .is_some())
    }

    #[inline(always)]
    pub(crate) fn send_lent(&self, to: u32, envelope: Envelope, lent: Lent, synchronous: bool) -> Result<RawRequest> {
        self.introduce(to)?;
        if !synchronous && self.send_small(to, envelope, lent.buffer.borrow()).is_some() {
            let len = lent.buffer.len();
            return Ok(self.done(Status { source: envelope.source, tag: envelope.tag, len, total: len }));
        }
        Ok(self.post(lent, |loan| Call::Send(Outgoing { to, envelope, synchronous, loan })))
    }

    #[inline(always)]
    pub(crate) fn recv_lent(&self, pattern: Pattern, lent: Lent) -> Result<RawRequest> {
        self.introduce_source(&pattern)?;
        Ok(self.post_receive(pattern, || lent))
    }

    pub(crate) fn recv_claimed_lent(&self, claimed: Claimed, lent: Lent) -> Result<RawRequest> {
        Ok(self.post(lent, self.redeem(claimed)?))
    }
}

#[cold]
fn no_buffer(start: *mut u8, len: usize) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("{len} bytes at {start:p} cannot be a buffer"))
}
