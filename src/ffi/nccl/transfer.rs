//! The data path: `isend`, `irecv` and `test`.
//!
//! Each call writes its output first, because that arrives holding stale bytes or, for `irecv`, the
//! hint that completion is optional. The hint is ignored: every receive completes when it has landed.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use super::comm::{Comm, End, Request, Work};
use super::memory::Registration;
use super::status::{Failure, Size, Status, entry_with, put};
use crate::api::GROUP_MAX;
use crate::memory::Slice;

/// v9 differs only in the type of the size.
pub(super) unsafe extern "C" fn isend_v6<S: Size>(
    comm: *const Comm,
    start: *mut u8,
    size: S,
    tag: c_int,
    registration: *const Registration,
    out: *mut *mut Request,
) -> Status {
    let body = || {
        // SAFETY: NCCL's contract.
        let (comm, source) = unsafe {
            put("request", out, ptr::null_mut())?;
            let comm = Comm::from_raw(comm)?;
            (comm, Registration::slice(registration, comm, start, size)?)
        };
        let End::Send(sender) = &comm.end else { return Err(Failure::argument("the comm is one that receives")) };
        let request = comm.start(1, |pending| {
            sender.post(pending, source, tag.cast_unsigned());
            Ok(Work::Transfer)
        })?;
        // SAFETY: `out` was written above.
        unsafe { out.write(request) };
        Ok(())
    };
    // SAFETY: NCCL's contract.
    entry_with("isend", body, |cause| unsafe { Comm::note_failure(comm, cause) })
}

/// v9 differs only in the type of the sizes.
pub(super) unsafe extern "C" fn irecv_v6<S: Size>(
    comm: *const Comm,
    count: c_int,
    starts: *const *mut u8,
    sizes: *const S,
    tags: *const c_int,
    registrations: *const *const Registration,
    out: *mut *mut Request,
) -> Status {
    let body = || {
        // SAFETY: NCCL's contract.
        let comm = unsafe {
            put("request", out, ptr::null_mut())?;
            Comm::from_raw(comm)?
        };
        let End::Receive(receiver) = &comm.end else { return Err(Failure::argument("the comm is one that sends")) };
        if !(1..=GROUP_MAX as c_int).contains(&count) {
            return Err(Failure::argument(format!("a receive takes 1 to {GROUP_MAX} buffers, not {count}")));
        }
        if starts.is_null() || sizes.is_null() || tags.is_null() {
            return Err(Failure::argument("`data`, `sizes` or `tags` is NULL"));
        }
        let mut parts: [(Slice, u32); GROUP_MAX] = Default::default();
        let parts = &mut parts[..count as usize];
        for (i, part) in parts.iter_mut().enumerate() {
            // SAFETY: by NCCL's contract each array that is not NULL has `count` elements.
            *part = unsafe {
                let registration = if registrations.is_null() { ptr::null() } else { *registrations.add(i) };
                (
                    Registration::slice(registration, comm, *starts.add(i), *sizes.add(i))?,
                    (*tags.add(i)).cast_unsigned(),
                )
            };
        }
        let request = comm.start(parts.len(), |pending| {
            let work = work_of(parts);
            receiver.post(pending, parts.iter_mut().map(std::mem::take));
            Ok(work)
        })?;
        // SAFETY: `out` was written above.
        unsafe { out.write(request) };
        Ok(())
    };
    // SAFETY: NCCL's contract.
    entry_with("irecv", body, |cause| unsafe { Comm::note_failure(comm, cause) })
}

#[inline]
fn work_of(parts: &[(Slice, u32)]) -> Work {
    if !parts.iter().any(|(slice, _)| slice.is_on_accelerator()) {
        return Work::Transfer;
    }
    let direct = |at: usize| parts.get(at).filter(|(slice, _)| slice.is_on_accelerator());
    Work::DirectReceive(std::array::from_fn(|at| direct(at).map_or(0, |(slice, _)| slice.as_ptr().addr())))
}

pub(super) unsafe extern "C" fn test(request: *mut Request, done: *mut c_int, sizes: *mut c_int) -> Status {
    let body = || {
        // SAFETY: NCCL's contract, by which `sizes` is NULL or has room for each buffer of the request.
        unsafe {
            put("done", done, 0)?;
            let request = NonNull::new(request).ok_or_else(|| Failure::null("request"))?;
            // `Registration::slice` has let through only what fits an int.
            let report = |part, size| NonNull::new(sizes).into_iter().for_each(|it| it.add(part).write(size as c_int));
            done.write(Request::test(request, report)?.into());
        }
        Ok(())
    };
    // SAFETY: NCCL's contract.
    entry_with("test", body, |cause| unsafe { Comm::note_failure(Request::comm(request), cause) })
}

pub(super) unsafe extern "C" fn isend_v10(
    comm: *const Comm,
    start: *mut u8,
    size: usize,
    tag: c_int,
    registration: *const Registration,
    _profiler_handle: *const c_void,
    out: *mut *mut Request,
) -> Status {
    // SAFETY: the same contract.
    unsafe { isend_v6(comm, start, size, tag, registration, out) }
}

pub(super) unsafe extern "C" fn irecv_v10(
    comm: *const Comm,
    count: c_int,
    starts: *const *mut u8,
    sizes: *const usize,
    tags: *const c_int,
    registrations: *const *const Registration,
    _profiler_handles: *const c_void,
    out: *mut *mut Request,
) -> Status {
    // SAFETY: the same contract.
    unsafe { irecv_v6(comm, count, starts, sizes, tags, registrations, out) }
}
