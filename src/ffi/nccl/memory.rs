//! `regMr` and `deregMr`.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::comm::Comm;
use super::status::{Failure, Outcome, Size, Status, entry, put};
use crate::api::{Device, RawRegion};
use crate::memory::Slice;

/// `NCCL_PTR_HOST`.
pub(super) const POINTER_HOST: c_int = 1;

/// What NCCL holds as `mhandle`. It serves every comm of its device.
pub(super) struct Registration {
    device: Device,
    /// `None` for an empty range, which still gets a handle, since NCCL takes NULL for failure.
    region: Option<RawRegion>,
}

impl Registration {
    /// The part of a registration that a request on `comm` names. An empty part needs no registration.
    ///
    /// # Safety
    /// `registration` is NULL, or came from [`reg_mr`] and is not deregistered during the call.
    pub(super) unsafe fn slice(
        registration: *const Self,
        comm: &Comm,
        start: *mut u8,
        size: impl Size,
    ) -> Outcome<Slice> {
        const LEN_MAX: usize = c_int::MAX as usize;
        let len = size.bytes()?;
        if len == 0 {
            return Ok(Slice::default());
        }
        if len > LEN_MAX {
            return Err(Failure::argument(format!("{len} bytes is too large: `test` can report at most {LEN_MAX}")));
        }
        // SAFETY: the caller's promise.
        let Some(Self { device, region: Some(region) }) = (unsafe { registration.as_ref() }) else {
            let message = format!("{len} bytes at {start:p} are not registered: `mhandle` is NULL or empty");
            return Err(Failure::argument(message));
        };
        // Each device numbers its own regions, so another would take this one for different memory.
        if !ptr::eq(device.info(), comm.device().info()) {
            return Err(Failure::argument(format!("`mhandle` belongs to another device, {}", device.info().name)));
        }
        Ok(region.slice_at(start, len)?)
    }
}

pub(super) unsafe extern "C" fn reg_mr<S: Size>(
    comm: *const Comm,
    start: *mut u8,
    size: S,
    kind: c_int,
    out: *mut *mut Registration,
) -> Status {
    entry("regMr", || {
        // SAFETY: NCCL's contract.
        let comm = unsafe {
            put("mhandle", out, ptr::null_mut())?;
            Comm::from_raw(comm)?
        };
        if kind != POINTER_HOST {
            return Err(Failure::argument(format!("memory of type {kind} is not supported, only host memory")));
        }
        let region = match size.bytes()? {
            0 => None,
            // SAFETY: NCCL keeps the range until `deregMr` returns, and leaves a part alone while a request has it.
            len => Some(unsafe { comm.device().register_raw(start, len, crate::memory::Kind::Host, None)? }),
        };
        // SAFETY: `out` was written above.
        unsafe { out.write(Box::into_raw(Box::new(Registration { device: comm.device().clone(), region }))) };
        Ok(())
    })
}

/// NCCL frees the memory next, even with requests in flight, so dropping the region ends all access to it.
pub(super) unsafe extern "C" fn dereg_mr(_comm: *const c_void, registration: *mut Registration) -> Status {
    entry("deregMr", || {
        // NULL is what a failed `regMr` leaves for teardown.
        if !registration.is_null() {
            // SAFETY: by NCCL's contract this came from `reg_mr`, and is not used again.
            drop(unsafe { Box::from_raw(registration) });
        }
        Ok(())
    })
}
