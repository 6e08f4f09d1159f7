//! The data path: `isend`, `irecv` and `test`.
//!
//! Each call writes its output first, because that arrives holding stale bytes or, for `irecv`, the
//! hint that completion is optional. The hint is ignored: every receive completes when it has landed.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use super::comm::{Comm, End, Request, Starts, Work};
use super::memory::Registration;
use super::status::{Failure, Outcome, Size, Status, entry_with, put};
use crate::api::{GROUP_MAX, Receiver, Sender};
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
    // SAFETY: the same contract.
    unsafe { isend_v10(comm, start, size, tag, registration, ptr::null(), out) }
}

pub(super) unsafe extern "C" fn isend_v10<S: Size>(
    comm: *const Comm,
    start: *mut u8,
    size: S,
    tag: c_int,
    registration: *const Registration,
    profiler_handle: *const c_void,
    out: *mut *mut Request,
) -> Status {
    let body = move || {
        // SAFETY: NCCL's contract.
        let (comm, source) = unsafe {
            put("request", out, ptr::null_mut())?;
            let comm = Comm::from_raw(comm)?;
            (comm, Registration::slice(registration, comm, start, size)?)
        };
        let End::Send(sender) = &comm.end else { return Err(Failure::argument("the comm is one that receives")) };
        let request = match sender.send_small(&source, tag.cast_unsigned()) {
            Some(size) => Request::sent(size),
            None => start_send(comm, sender, source, tag.cast_unsigned(), profiler_handle)?,
        };
        // SAFETY: `out` was written above.
        unsafe { out.write(request) };
        Ok(())
    };
    // SAFETY: NCCL's contract.
    entry_with("isend", body, move |cause| unsafe { Comm::note_failure(comm, cause) })
}

/// NCCL's own set-up sends with no `profiler_handle`.
#[inline(never)]
fn start_send(
    comm: &Comm,
    sender: &Sender,
    source: Slice,
    tag: u32,
    profiler_handle: *const c_void,
) -> Outcome<*mut Request> {
    comm.start(1, |pending, _| {
        let Some(profile) = comm.profile.as_ref().filter(|_| !profiler_handle.is_null()) else {
            sender.post(pending, source, tag);
            return Ok(Work::Transfer);
        };
        let watch = profile.lock().watch(profiler_handle);
        let work = Work::Profiled(watch.send);
        sender.post_watched(pending, source, tag, watch);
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
    let body = move || {
        // SAFETY: NCCL's contract.
        let comm = unsafe {
            put("request", out, ptr::null_mut())?;
            Comm::from_raw(comm)?
        };
        let End::Receive(receiver) = &comm.end else { return Err(Failure::argument("the comm is one that sends")) };
        if !(1..=GROUP_MAX as c_int).contains(&count) {
            return Err(Failure::argument_with(move || {
                format!("a receive takes 1 to {GROUP_MAX} buffers, not {count}")
            }));
        }
        if starts.is_null() || sizes.is_null() || tags.is_null() {
            return Err(Failure::argument("`data`, `sizes` or `tags` is NULL"));
        }
        let arrays = Arrays { starts, sizes, tags, registrations };
        // SAFETY: by NCCL's contract each array that is not NULL has `count` elements.
        let request = unsafe {
            match count {
                1 => receive_one(comm, receiver, arrays),
                _ => receive_group(comm, receiver, arrays, count as usize),
            }
        }?;
        // SAFETY: `out` was written above.
        unsafe { out.write(request) };
        Ok(())
    };
    // SAFETY: NCCL's contract.
    entry_with("irecv", body, move |cause| unsafe { Comm::note_failure(comm, cause) })
}

/// The arguments of `irecv` that have an element for each buffer.
#[derive(Clone, Copy)]
struct Arrays<S> {
    starts: *const *mut u8,
    sizes: *const S,
    tags: *const c_int,
    /// May be NULL.
    registrations: *const *const Registration,
}

impl<S: Size> Arrays<S> {
    /// A buffer and its tag.
    ///
    /// # Safety
    /// Each array that is not NULL has this element, and a registration is as [`Registration::slice`] needs it.
    #[inline(always)]
    unsafe fn part(self, index: usize, comm: &Comm) -> Outcome<(Slice, u32)> {
        // SAFETY: the caller's promise.
        unsafe {
            let registration = if self.registrations.is_null() { ptr::null() } else { *self.registrations.add(index) };
            let slice = Registration::slice(registration, comm, *self.starts.add(index), *self.sizes.add(index))?;
            Ok((slice, (*self.tags.add(index)).cast_unsigned()))
        }
    }
}

/// # Safety
/// As [`Arrays::part`], for the first element.
#[inline(always)]
unsafe fn receive_one<S: Size>(comm: &Comm, receiver: &Receiver, arrays: Arrays<S>) -> Outcome<*mut Request> {
    // SAFETY: the caller's promise.
    let (target, tag) = unsafe { arrays.part(0, comm) }?;
    comm.start(1, |pending, starts| {
        let direct = target.is_on_accelerator();
        if direct {
            *starts = direct_starts([&target].into_iter());
        }
        receiver.post(pending, target, tag);
        Ok(if direct { Work::DirectReceive } else { Work::Transfer })
    })
}

/// # Safety
/// The same, for `count` elements.
#[inline(never)]
unsafe fn receive_group<S: Size>(
    comm: &Comm,
    receiver: &Receiver,
    arrays: Arrays<S>,
    count: usize,
) -> Outcome<*mut Request> {
    let mut parts: [(Slice, u32); GROUP_MAX] = Default::default();
    for (index, part) in parts[..count].iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *part = unsafe { arrays.part(index, comm) }?;
    }
    comm.start(count, |pending, starts| {
        *starts = direct_starts(parts.iter().map(|(slice, _)| slice));
        receiver.post_group(pending, parts.into_iter().take(count));
        Ok(if *starts == [0; GROUP_MAX] { Work::Transfer } else { Work::DirectReceive })
    })
}

#[inline(always)]
fn direct_starts<'a>(mut buffers: impl Iterator<Item = &'a Slice>) -> Starts {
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
            let report = |part, size| NonNull::new(sizes).into_iter().for_each(|it| it.add(part).write(size as c_int));
            done.write(Request::test(request, report)?.into());
        }
        Ok(())
    };
    // SAFETY: NCCL's contract.
    entry_with("test", body, move |cause| unsafe { Comm::note_failure(Request::comm(request), cause) })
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
