//! `getMrKey`, `iwrite`, `iwriteInline` and `iread`.
//!
//! They reach the device at the other end of the comm, whichever way the comm points. A request is done when its bytes
//! have landed, and requests land in any order.

use std::{ptr, slice};

use crate::api::{self, PeerMemory, Remote};
use crate::error::Result;
use crate::ffi::nccl::comm::{Comm, Request, Work};
use crate::ffi::nccl::memory::Registration;
use crate::ffi::nccl::status::{Failure, Outcome, Status, entry, put};
use crate::memory::SliceRef;

/// A one-sided transfer.
pub(in crate::ffi::nccl) struct Reaching {
    request: api::Request<Result<()>>,
    /// The request gives its outcome once, and a failed one may be tested again.
    outcome: Option<Result<()>>,
    pub(in crate::ffi::nccl) len: usize,
}

impl Reaching {
    pub(in crate::ffi::nccl) fn test(&mut self) -> Option<Result<()>> {
        self.outcome = self.outcome.take().or_else(|| self.request.test());
        self.outcome.clone()
    }
}

pub(super) unsafe extern "C" fn get_mr_key(registration: *const Registration, key: *mut u64) -> Status {
    // SAFETY: NCCL's contract.
    entry("getMrKey", || unsafe {
        put("mr_key", key, registration.as_ref().ok_or_else(|| Failure::null("mhandle"))?.key()?)
    })
}

/// # Safety
/// NCCL's contract.
unsafe fn start<T>(
    comm: *const Comm,
    len: usize,
    out: *mut *mut Request,
    buffer: impl FnOnce(&Comm) -> Outcome<T>,
    post: impl FnOnce(&PeerMemory, T) -> Result<api::Request<Result<()>>>,
) -> Outcome {
    // SAFETY: NCCL's contract.
    let comm = unsafe {
        put("request", out, ptr::null_mut())?;
        Comm::from_raw(comm)?
    };
    let buffer = buffer(comm)?;
    let work = |request| Work::OneSided(Reaching { request, outcome: None, len });
    let request = comm.start(1, |_, _| post(comm.peer_memory(), buffer).map(work))?;
    // SAFETY: `out` was written above.
    unsafe { out.write(request) };
    Ok(())
}

pub(super) unsafe extern "C" fn iwrite(
    comm: *const Comm,
    source: *mut u8,
    len: usize,
    registration: *const Registration,
    address: usize,
    key: u64,
    out: *mut *mut Request,
) -> Status {
    // SAFETY: NCCL's contract.
    entry("iwrite", || unsafe {
        let source = |comm: &Comm| Registration::slice(registration, comm, source, len).map(SliceRef::to_slice);
        start(comm, len, out, source, |peer, source| Ok(peer.write(source, address, key)))
    })
}

/// `source` is host memory, and is free again on return.
pub(super) unsafe extern "C" fn iwrite_inline(
    comm: *const Comm,
    source: *const u8,
    len: usize,
    address: usize,
    key: u64,
    out: *mut *mut Request,
) -> Status {
    let bytes = |_: &Comm| match len {
        0 => Ok(&[][..]),
        _ if source.is_null() => Err(Failure::null("src")),
        // SAFETY: by NCCL's contract there are `len` bytes.
        1..=Remote::INLINE_MAX => Ok(unsafe { slice::from_raw_parts(source, len) }),
        _ => {
            Err(Failure::argument(format!("{len} bytes is more than `max_write_inline_size`, {}", Remote::INLINE_MAX)))
        }
    };
    // SAFETY: NCCL's contract.
    entry("iwriteInline", || unsafe {
        start(comm, len, out, bytes, |peer, bytes| peer.write_inline(bytes, address, key))
    })
}

pub(super) unsafe extern "C" fn iread(
    comm: *const Comm,
    target: *mut u8,
    len: usize,
    registration: *const Registration,
    address: usize,
    key: u64,
    out: *mut *mut Request,
) -> Status {
    // SAFETY: NCCL's contract.
    entry("iread", || unsafe {
        let target = |comm: &Comm| Registration::slice(registration, comm, target, len).map(SliceRef::to_slice);
        start(comm, len, out, target, |peer, target| Ok(peer.read(target, address, key)))
    })
}
