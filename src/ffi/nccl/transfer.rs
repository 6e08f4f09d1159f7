//! The data path: `isend`, `irecv` and `test`.
//!
//! Each call writes its output first, because that arrives holding stale bytes or, for `irecv`, the
//! hint that completion is optional. The hint is ignored: every receive completes when it has landed.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use parking_lot::Mutex;

use super::comm::{Comm, End, Request, Starts, Work};
use super::memory::Registration;
use super::profiler::Profile;
use super::status::{Failure, Outcome, Size, Status, entry_with, put};
use crate::api::{GROUP_MAX, Pending, Receiver, Sender, StripeWatch};
use crate::memory::SliceRef;

/// v9 differs only in the type of the size.
pub(super) unsafe extern "C" fn isend_v6<S: Size>(
    comm: *const Comm,
    start: *mut u8,
    size: S,
    tag: c_int,
    registration: *const Registration,
    out: *mut *mut Request,
) -> Status {
    // SAFETY: the same contract.
    unsafe { isend_v10(comm, start, size.widen(), tag, registration, ptr::null(), out) }
}

#[inline(never)]
pub(super) unsafe extern "C" fn isend_v10(
    comm: *const Comm,
    start: *mut u8,
    size: usize,
    tag: c_int,
    registration: *const Registration,
    profiler_handle: *const c_void,
    out: *mut *mut Request,
) -> Status {
    let send = move || {
        // SAFETY: NCCL's contract.
        let comm = unsafe { Comm::from_raw(comm) }?;
        // SAFETY: the same.
        let (source, tag) = (unsafe { Registration::slice(registration, comm, start, size) }?, tag.cast_unsigned());
        let End::Send(sender) = &comm.end else { return Err(Failure::argument("the comm is one that receives")) };
        match sender.send_small(source, tag) {
            Some(size) => Ok(Request::sent(size)),
            None => start_send(comm, sender, source, tag, profiler_handle),
        }
    };
    // SAFETY: NCCL's contract.
    entry_with("isend", move || unsafe { answer(out, send) }, move |cause| unsafe { Comm::note_failure(comm, cause) })
}

/// Gives the caller the request that `start` makes.
///
/// # Safety
/// `out` is NULL or valid for a write.
#[inline(always)]
unsafe fn answer(out: *mut *mut Request, start: impl FnOnce() -> Outcome<*mut Request>) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe {
        put("request", out, ptr::null_mut())?;
        out.write(start()?);
    }
    Ok(())
}

/// NCCL's own set-up sends with no `profiler_handle`.
#[inline(always)]
fn start_send(
    comm: &Comm,
    sender: &Sender,
    source: SliceRef,
    tag: u32,
    profiler_handle: *const c_void,
) -> Outcome<*mut Request> {
    if let Some(profile) = comm.profile.as_ref().filter(|_| !profiler_handle.is_null()) {
        return start_profiled_send(comm, profile, profiler_handle, move |pending, watch| {
            sender.post_watched(pending, source, tag, watch)
        });
    }
    comm.start(
        1,
        #[inline(always)]
        move |pending, _| {
            sender.post(pending, source, tag);
            Ok(Work::Transfer)
        },
    )
}

#[inline(never)]
fn start_profiled_send(
    comm: &Comm,
    profile: &Mutex<Profile>,
    handle: *const c_void,
    post: impl FnOnce(&mut Pending, Arc<StripeWatch>),
) -> Outcome<*mut Request> {
    comm.start(1, |pending, _| {
        let watch = profile.lock().watch(handle);
        let work = Work::Profiled(watch.send);
        post(pending, watch);
        Ok(work)
    })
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
    let mut wide = [0; GROUP_MAX];
    let sizes = if sizes.is_null() || !(1..=GROUP_MAX as c_int).contains(&count) {
        sizes.cast()
    } else {
        // SAFETY: by NCCL's contract the array has `count` elements.
        wide.iter_mut()
            .zip(unsafe { std::slice::from_raw_parts(sizes, count as usize) })
            .for_each(|(wide, size)| *wide = size.widen());
        wide.as_ptr()
    };
    // SAFETY: the same contract. Sizes that have not been widened are refused unread.
    unsafe { irecv_v10(comm, count, starts, sizes, tags, registrations, ptr::null(), out) }
}

#[inline(never)]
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
    let start = move || {
        // SAFETY: NCCL's contract.
        let comm = unsafe { Comm::from_raw(comm) }?;
        let End::Receive(receiver) = &comm.end else { return Err(Failure::argument("the comm is one that sends")) };
        if !(1..=GROUP_MAX as c_int).contains(&count) {
            return Err(Failure::argument_with(move || {
                format!("a receive takes 1 to {GROUP_MAX} buffers, not {count}")
            }));
        }
        if starts.is_null() || sizes.is_null() || tags.is_null() {
            return Err(Failure::argument("`data`, `sizes` or `tags` is NULL"));
        }
        // SAFETY: by NCCL's contract each array that is not NULL has `count` elements.
        unsafe {
            if count > 1 {
                return receive_group(comm, receiver, count as usize, starts, sizes, tags, registrations);
            }
            receive_one(comm, receiver, element(registrations, 0), *starts, *sizes, (*tags).cast_unsigned())
        }
    };
    // SAFETY: NCCL's contract.
    entry_with("irecv", move || unsafe { answer(out, start) }, move |cause| unsafe { Comm::note_failure(comm, cause) })
}

/// # Safety
/// `registrations` is NULL, or has this element.
#[inline(always)]
unsafe fn element(registrations: *const *const Registration, index: usize) -> *const Registration {
    // SAFETY: the caller's promise.
    if registrations.is_null() { ptr::null() } else { unsafe { *registrations.add(index) } }
}

/// # Safety
/// As [`Registration::slice`].
#[inline(always)]
unsafe fn receive_one(
    comm: &Comm,
    receiver: &Receiver,
    registration: *const Registration,
    start: *mut u8,
    size: usize,
    tag: u32,
) -> Outcome<*mut Request> {
    // SAFETY: the caller's promise.
    let target = unsafe { Registration::slice(registration, comm, start, size) }?;
    comm.start(
        1,
        #[inline(always)]
        move |pending, starts| {
            let direct = target.is_on_accelerator();
            if direct {
                *starts = direct_starts([target].into_iter());
            }
            receiver.post(pending, target, tag);
            Ok(if direct { Work::DirectReceive } else { Work::Transfer })
        },
    )
}

/// # Safety
/// The same for `count` buffers. Each array that is not NULL has as many elements.
#[inline(never)]
unsafe fn receive_group(
    comm: &Comm,
    receiver: &Receiver,
    count: usize,
    starts: *const *mut u8,
    sizes: *const usize,
    tags: *const c_int,
    registrations: *const *const Registration,
) -> Outcome<*mut Request> {
    let mut parts: [(SliceRef, u32); GROUP_MAX] = Default::default();
    for (at, part) in parts[..count].iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *part = unsafe {
            (
                Registration::slice(element(registrations, at), comm, *starts.add(at), *sizes.add(at))?,
                (*tags.add(at)).cast_unsigned(),
            )
        };
    }
    comm.start(count, |pending, starts| {
        *starts = direct_starts(parts.iter().map(|&(slice, _)| slice));
        receiver.post_group(pending, parts.into_iter().take(count));
        Ok(if *starts == [0; GROUP_MAX] { Work::Transfer } else { Work::DirectReceive })
    })
}

#[inline(always)]
fn direct_starts<'a>(mut buffers: impl Iterator<Item = SliceRef<'a>>) -> Starts {
    std::array::from_fn(|_| buffers.next().filter(|it| it.is_on_accelerator()).map_or(0, |it| it.as_ptr().addr()))
}

pub(super) unsafe extern "C" fn test(request: *mut Request, done: *mut c_int, sizes: *mut c_int) -> Status {
    match (Request::size_if_sent(request), NonNull::new(done)) {
        // SAFETY: NCCL's contract. Such a send is far shorter than an int can count.
        (Some(size), Some(done)) => unsafe {
            done.write(1);
            NonNull::new(sizes).into_iter().for_each(|sizes| sizes.write(size as c_int));
            Status::Success
        },
        // SAFETY: the same contract. With no `done`, the request is not looked at.
        (sent, _) => unsafe { test_open(if sent.is_some() { ptr::null_mut() } else { request }, done, sizes) },
    }
}

/// # Safety
/// As `test`, for a request that is NULL or in a comm's pool.
#[inline(never)]
unsafe extern "C" fn test_open(request: *mut Request, done: *mut c_int, sizes: *mut c_int) -> Status {
    let body = move || {
        // SAFETY: NCCL's contract, by which `sizes` is NULL or has room for each buffer of the request.
        unsafe {
            put("done", done, 0)?;
            let request = NonNull::new(request).ok_or_else(|| Failure::null("request"))?;
            // `Registration::slice` has let through only what fits an int.
            let report =
                move |part, size| NonNull::new(sizes).into_iter().for_each(|it| it.add(part).write(size as c_int));
            done.write(Request::test(request, report)?.into());
        }
        Ok(())
    };
    // SAFETY: NCCL's contract.
    entry_with("test", body, move |cause| unsafe { Comm::note_failure(Request::comm(request), cause) })
}
