//! `regMr`, `regMrDmaBuf` and `deregMr`.

use std::ffi::{c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::{io, ptr};

use once_cell::sync::OnceCell;

use super::comm::Comm;
use super::status::{Failure, Outcome, Size, Status, entry, entry_that_may_fail, put};
use super::unflushed::Span;
use crate::api::{Device, Permit, RawRegion};
use crate::error::{Error, ErrorKind};
use crate::memory::{DmaBuf, Kind, Slice, SliceRef, Vendor};

/// `NCCL_PTR_HOST`.
pub(super) const POINTER_HOST: c_int = 1;
/// RCCL calls its GPUs' memory by this name too.
const POINTER_CUDA: c_int = 2;
const POINTER_DMABUF: c_int = 4;
/// Only in Neuron's table, which has no flag for dmabuf.
const POINTER_NEURON: c_int = 4;

/// What NCCL holds as `mhandle`. It serves every comm of its device.
pub(super) struct Registration {
    device: Device,
    range: (usize, usize),
    /// Once its key has been asked for. It drops before `region`.
    exposed: OnceCell<Permit>,
    /// `None` for an empty range, which still gets a handle, since NCCL takes NULL for failure.
    region: Option<RawRegion>,
}

impl Registration {
    /// The part of a registration that a request on `comm` names. An empty part needs no registration.
    ///
    /// # Safety
    /// `registration` is NULL, or came from [`reg_mr`] and is not deregistered during `'a`.
    #[inline(always)]
    pub(super) unsafe fn slice<'a>(
        registration: *const Self,
        comm: &Comm,
        start: *mut u8,
        len: usize,
    ) -> Outcome<SliceRef<'a>> {
        const LEN_MAX: usize = c_int::MAX as usize;
        if len == 0 {
            return Ok(SliceRef::default());
        }
        if len > LEN_MAX {
            return Err(Failure::argument_with(move || match len as isize {
                size @ ..0 => format!("the size {size} is negative"),
                _ => format!("{len} bytes is too large: `test` can report at most {LEN_MAX}"),
            }));
        }
        // SAFETY: the caller's promise.
        let Some(Self { device, region: Some(region), .. }) = (unsafe { registration.as_ref() }) else {
            let message = move || format!("{len} bytes at {start:p} are not registered: `mhandle` is NULL or empty");
            return Err(Failure::argument_with(message));
        };
        // Each device numbers its own regions, so another would take this one for different memory.
        if !device.is(comm.device()) {
            return Err(Failure::argument_with(|| {
                format!("`mhandle` belongs to another device, {}", device.info().name)
            }));
        }
        Ok(region.borrow_at(start, len)?)
    }

    /// The bytes at this address, if the registration has them all.
    pub(super) fn find(&self, (start, len): Span) -> Option<Slice> {
        let (first, total) = self.range;
        let is_inside =
            start.checked_sub(first).and_then(|offset| offset.checked_add(len)).is_some_and(|end| end <= total);
        self.region().filter(|_| is_inside)?.slice_at(ptr::without_provenance_mut(start), len).ok()
    }

    /// Where the registration begins, or NULL if there is none.
    ///
    /// # Safety
    /// As for [`Self::slice`].
    pub(super) unsafe fn start(registration: *const Self) -> *mut u8 {
        // SAFETY: the caller's promise.
        ptr::without_provenance_mut(unsafe { registration.as_ref() }.map_or(0, |registration| registration.range.0))
    }

    /// Opens the memory to one-sided transfers, which nothing can reach it by before.
    pub(super) fn key(&self) -> Outcome<u64> {
        let (start, len) = (ptr::without_provenance_mut(self.range.0), self.range.1);
        let whole = || self.region().map_or(Ok(Slice::default()), |region| region.slice_at(start, len));
        let permit = self.exposed.get_or_try_init(|| self.device.expose(whole()?, self.range.0))?;
        // It is random, so a stale one reaches nothing.
        Ok(u64::from_le_bytes(permit.token().grant().0))
    }

    pub(super) fn region(&self) -> Option<&RawRegion> {
        self.region.as_ref()
    }
}

/// What NCCL may register on `device`, as `ptrSupport`.
pub(super) fn pointer_kinds(device: &Device) -> c_int {
    device.direct().map_or(POINTER_HOST, |direct| {
        POINTER_HOST | pointer_kind(direct.driver.vendor()) | if direct.dmabuf { POINTER_DMABUF } else { 0 }
    })
}

fn pointer_kind(vendor: Vendor) -> c_int {
    match vendor {
        Vendor::Cuda | Vendor::Rocm => POINTER_CUDA,
        Vendor::Neuron => POINTER_NEURON,
    }
}

/// Where the `len` bytes at `start` are, given the type that the caller says they have.
fn locate(device: &Device, start: *mut u8, len: usize, pointer: c_int) -> Outcome<Kind> {
    if pointer == POINTER_HOST {
        return Ok(Kind::Host);
    }
    let refuse = |why: &str| Failure::argument(format!("memory of type {pointer} is not supported, {why}"));
    let driver = device.direct().map_err(|why| refuse(&format!("only host memory: {why}")))?.driver;
    if pointer != pointer_kind(driver.vendor()) {
        return Err(refuse(&format!("only host memory and {}'s", driver.vendor())));
    }
    Ok(driver.locate_range(start.addr(), len)?)
}

/// NCCL closes its descriptor on return, and a fence needs one to register again.
fn keep_dmabuf(device: &Device, kind: Kind, fd: RawFd, offset: u64) -> Outcome<DmaBuf> {
    if kind == Kind::Host || !device.direct().is_ok_and(|direct| direct.dmabuf) {
        return Err(Failure::argument("a dmabuf is taken only for GPU memory, and where `ptrSupport` offers that"));
    }
    // SAFETY: this call takes any number, and touches no memory.
    match unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3) } {
        // SAFETY: the descriptor is new, and so is nobody else's.
        copy @ 0.. => Ok(DmaBuf { fd: unsafe { OwnedFd::from_raw_fd(copy) }, offset }),
        _ => {
            let cause = io::Error::last_os_error();
            let (kind, hint) = match cause.raw_os_error() {
                Some(libc::EMFILE) => (ErrorKind::Limit, "; each registration holds one, so raise `ulimit -n`"),
                _ => (ErrorKind::InvalidInput, ""),
            };
            Err(Error::new(kind, format!("cannot keep the dmabuf's descriptor {fd}: {cause}{hint}")).into())
        }
    }
}

/// `None` for an empty range. A `dmabuf` is an offset and a descriptor, of which -1 stands for none, as it does in NCCL.
///
/// # Safety
/// The range must stay until the region is dropped, and a part must be left alone while a request has it.
pub(super) unsafe fn region(
    device: &Device,
    start: *mut u8,
    len: usize,
    pointer: c_int,
    (offset, fd): (u64, RawFd),
) -> Outcome<Option<RawRegion>> {
    if len == 0 {
        return Ok(None);
    }
    let kind = locate(device, start, len, pointer)?;
    let dmabuf = (fd != -1).then(|| keep_dmabuf(device, kind, fd, offset)).transpose()?;
    // SAFETY: the caller's promise.
    Ok(Some(unsafe { device.register_raw(start, len, kind, dmabuf)? }))
}

/// # Safety
/// NCCL's contract.
unsafe fn register(
    comm: *const Comm,
    start: *mut u8,
    size: impl Size,
    pointer: c_int,
    dmabuf: (u64, RawFd),
    out: *mut *const Registration,
) -> Outcome {
    // SAFETY: NCCL's contract.
    let device = unsafe {
        put("mhandle", out, ptr::null())?;
        Comm::from_raw(comm)?.device().clone()
    };
    let range = (start.addr(), size.bytes()?);
    // SAFETY: NCCL keeps the range until `deregMr` returns, and leaves a part alone while a request has it.
    let region = unsafe { region(&device, start, range.1, pointer, dmabuf)? };
    // SAFETY: `out` was written above.
    unsafe { out.write(Box::into_raw(Box::new(Registration { device, range, exposed: OnceCell::new(), region }))) };
    Ok(())
}

pub(super) unsafe extern "C" fn reg_mr<S: Size>(
    comm: *const Comm,
    start: *mut u8,
    size: S,
    pointer: c_int,
    out: *mut *const Registration,
) -> Status {
    // SAFETY: the same contract.
    entry_that_may_fail("regMr", || unsafe { register(comm, start, size, pointer, (0, -1), out) })
}

pub(super) unsafe extern "C" fn reg_mr_dma_buf(
    comm: *const Comm,
    start: *mut u8,
    size: usize,
    pointer: c_int,
    offset: u64,
    fd: RawFd,
    out: *mut *const Registration,
) -> Status {
    // SAFETY: the same contract.
    entry_that_may_fail("regMrDmaBuf", || unsafe { register(comm, start, size, pointer, (offset, fd), out) })
}

/// NCCL frees the memory next, even with requests in flight, so dropping the region ends all access to it.
pub(super) unsafe extern "C" fn dereg_mr(_comm: *const c_void, registration: *const Registration) -> Status {
    entry("deregMr", || {
        // NULL is what a failed `regMr` leaves for teardown.
        if !registration.is_null() {
            // SAFETY: by NCCL's contract this came from `register`, and is not used again.
            drop(unsafe { Box::from_raw(registration.cast_mut()) });
        }
        Ok(())
    })
}
