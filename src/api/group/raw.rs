//! Tagged messages in memory that the caller goes on owning, and has not registered.

use std::ptr;
use std::sync::Arc;

use super::{Claimed, Group, RawRequest};
use crate::actors::{Backing, Call, Outgoing, Pattern, Status};
use crate::api::engine::forked;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Lease, Memory, Slice};
use crate::wire::{Envelope, Note, RegionId};

/// A lease on every address, so that a buffer which is only ever copied needs none of its own.
pub(super) fn anywhere() -> Arc<Lease> {
    let memory = Memory::foreign(RegionId::default(), ptr::null_mut(), usize::MAX);
    // SAFETY: it is never registered, and only `Group::lend` makes slices of it, each of a range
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
        let buffer = unsafe { self.lend(start.cast_mut(), len) }?;
        if !synchronous && self.send_small(to, envelope, &buffer).is_some() {
            return Ok(self.done(Status { source: envelope.source, tag: envelope.tag, len, total: len }));
        }
        Ok(self.post(buffer, Backing::Loose, |loan| Call::Send(Outgoing { to, envelope, synchronous, loan })))
    }

    /// # Safety
    /// The range must stay writable, and untouched, until the request has a result or the group is dropped.
    pub(crate) unsafe fn recv_raw(&self, pattern: Pattern, start: *mut u8, len: usize) -> Result<RawRequest> {
        self.introduce_source(&pattern)?;
        // SAFETY: the caller vouches for the range.
        let buffer = unsafe { self.lend(start, len) }?;
        Ok(self.post_receive(pattern, buffer, Backing::Loose))
    }

    /// # Safety
    /// As for [`Self::recv_raw`].
    pub(crate) unsafe fn recv_claimed_raw(&self, claimed: Claimed, start: *mut u8, len: usize) -> Result<RawRequest> {
        let call = self.redeem(claimed)?;
        // SAFETY: the caller vouches for the range.
        Ok(self.post(unsafe { self.lend(start, len) }?, Backing::Loose, call))
    }

    /// # Safety
    /// The range must be fit for a request until that is over.
    unsafe fn lend(&self, start: *mut u8, len: usize) -> Result<Slice> {
        if !self.shared().engine.is_ours() {
            return Err(forked());
        } else if len > 0 && (start.is_null() || start.addr().checked_add(len).is_none()) {
            return Err(Error::new(ErrorKind::InvalidInput, format!("{len} bytes at {start:p} cannot be a buffer")));
        } else if len <= Note::PAYLOAD_MAX {
            return Ok(self.anywhere.slice(start.expose_provenance(), len).unwrap_or_default());
        }
        let memory = Memory::foreign(self.shared().engine.new_region_id(), start, len);
        // SAFETY: the caller vouches for the range, and the slice is gone before the request is over.
        Ok(unsafe { Lease::new(memory, start, len, None) }.whole())
    }
}
