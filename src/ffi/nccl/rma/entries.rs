//! The entries of the tables. A `_vN` suffix is that of the first table with the signature.

use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::{ptr, slice};

use slog::info;

use super::super::lifecycle::Plugin;
use super::super::logger::{self, LOG, LogFunction};
use super::super::memory;
use super::super::setup::{self, Id, LISTENERS};
use super::super::status::{Failure, Outcome, Status, entry, entry_that_may_fail, entry_with, put};
use super::group::{Group, Place};
use crate::api::Handle;

const RANKS_MAX: c_int = 1 << 20;
const SIGNAL_INCREMENT: u32 = 1;
const SIGNAL_ADD: u32 = 2;

/// # Safety
/// `group` is NULL, or came from [`connect`] or [`create_context_v14`] and stays open for `'a`.
unsafe fn open<'a>(group: *const Group) -> Outcome<&'a Group> {
    // SAFETY: the caller's promise.
    unsafe { group.as_ref() }.ok_or_else(|| Failure::null("collComm"))
}

/// NCCL passes quietly to its next choice if this fails, and most jobs never ask for what it offers. So it is no warning.
pub(super) unsafe extern "C" fn init(context: *mut Id, _comm_id: u64, log: Option<LogFunction>) -> Status {
    logger::install(log);
    let obstacle = Plugin::get().map_or(Some("the net plugin has not started".into()), Plugin::rma_obstacle);
    if let Some(why) = obstacle {
        info!(LOG, "RMA and GIN are not offered: {why}");
        return Status::InvalidUsage;
    }
    // SAFETY: NCCL's contract.
    entry_that_may_fail("RMA init", || unsafe { put("ctx", context, Id::fresh()) })
}

pub(super) extern "C" fn finalize(context: Id) -> Status {
    entry("RMA finalize", || {
        setup::reclaim(context);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    // SAFETY: NCCL's contract.
    entry("RMA devices", || unsafe { put("ndev", count, Plugin::get()?.devices.physical_count() as c_int) })
}

pub(super) unsafe extern "C" fn listen(
    context: Id,
    index: c_int,
    handle: *mut [u8; Handle::LEN],
    out: *mut Id,
) -> Status {
    entry("RMA listen", || {
        let (listener, id) = (Plugin::get()?.device(index)?.0.listen()?, Id::fresh());
        // SAFETY: NCCL's contract, by which `handle` has room for 128 bytes.
        unsafe {
            put("handle", handle, listener.handle().to_bytes())?;
            put("listenComm", out, id)?;
        }
        LISTENERS.insert(id, context, Arc::new(listener));
        Ok(())
    })
}

/// The context may be the net plugin's, so it is not looked at.
pub(super) unsafe extern "C" fn connect(
    _context: Id,
    handles: *const *const [u8; Handle::LEN],
    ranks: c_int,
    rank: c_int,
    listener: Id,
    out: *mut *const Group,
) -> Status {
    entry("RMA connect", || {
        // SAFETY: NCCL's contract.
        unsafe { put("collComm", out, ptr::null())? };
        if ranks > RANKS_MAX || !(0..ranks).contains(&rank) {
            return Err(Failure::argument(format!(
                "there is no rank {rank} of {ranks}; a group has at most {RANKS_MAX}"
            )));
        } else if handles.is_null() {
            return Err(Failure::null("handles"));
        }
        let read = |(owner, &handle): (usize, &*const [u8; Handle::LEN])| -> Outcome<Handle> {
            // SAFETY: NCCL's contract.
            let bytes = unsafe { handle.as_ref() }.ok_or_else(|| Failure::null(&format!("handles[{owner}]")))?;
            Ok(Handle::from_bytes(bytes).map_err(|error| error.about(&format!("rank {owner}")))?)
        };
        // SAFETY: by NCCL's contract there is one for each rank.
        let handles = unsafe { slice::from_raw_parts(handles, ranks as usize) };
        let handles = handles.iter().enumerate().map(read).collect::<Outcome<_>>()?;
        let listener =
            LISTENERS.get(listener).ok_or_else(|| Failure::argument("`listenComm` is not an open listener"))?;
        let group = Group::join(&listener, handles, rank as usize, Plugin::get()?.config.tunables.peer_timeout)?;
        // SAFETY: `out` was written above.
        unsafe { out.write(Arc::into_raw(Arc::new(group))) };
        Ok(())
    })
}

pub(super) unsafe extern "C" fn close_group(group: *const Group) -> Status {
    entry("closeColl", || {
        // SAFETY: by NCCL's contract this came from `connect`, and is not used again.
        (!group.is_null()).then(|| unsafe { Arc::from_raw(group) }).inspect(|group| group.close());
        Ok(())
    })
}

pub(super) unsafe extern "C" fn create_context_v14(
    group: *const Group,
    _config: *const c_void,
    out: *mut *const Group,
) -> Status {
    // SAFETY: NCCL's contract, by which `group` came from `connect` and is open.
    entry("createContext", || unsafe {
        put("rmaCtx", out, open(group)?)?;
        Arc::increment_strong_count(group);
        Ok(())
    })
}

/// In proxy mode NCCL makes the device's handle itself.
pub(super) unsafe extern "C" fn create_context_v13(
    group: *const Group,
    config: *const c_void,
    out: *mut *const Group,
    _device_handle: *mut c_void,
) -> Status {
    // SAFETY: the same contract.
    unsafe { create_context_v14(group, config, out) }
}

/// NCCL then frees the memory from which it puts single values, before it deregisters that.
pub(super) unsafe extern "C" fn destroy_context(context: *const Group) -> Status {
    entry("destroyContext", || {
        // SAFETY: by NCCL's contract this came from `create_context_v14`, which counted it, and is not used again.
        (!context.is_null()).then(|| unsafe { Arc::from_raw(context) }).inspect(|group| group.drain());
        Ok(())
    })
}

/// The flags are hints that are safe to ignore: all data is flushed before its signal, and each signal reads its word.
pub(super) unsafe extern "C" fn register_dmabuf_v14(
    group: *const Group,
    start: *mut u8,
    len: usize,
    pointer: c_int,
    offset: u64,
    fd: RawFd,
    _flags: u64,
    out: *mut Id,
) -> Status {
    // SAFETY: NCCL's contract, by which the memory stays until it is deregistered or its group is closed.
    entry_that_may_fail("regMrSym", || unsafe {
        put("mhandle", out, Id::NONE)?;
        let group = open(group)?;
        out.write(group.register(memory::region(&group.device, start, len, pointer, (offset, fd))?)?);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn register_v14(
    group: *const Group,
    start: *mut u8,
    len: usize,
    pointer: c_int,
    flags: u64,
    out: *mut Id,
) -> Status {
    // SAFETY: the same contract.
    unsafe { register_dmabuf_v14(group, start, len, pointer, 0, -1, flags, out) }
}

/// A kernel's handle is the same as the host's.
pub(super) unsafe extern "C" fn register_dmabuf_v11(
    group: *const Group,
    start: *mut u8,
    len: usize,
    pointer: c_int,
    offset: u64,
    fd: RawFd,
    flags: u64,
    out: *mut Id,
    for_kernels: *mut Id,
) -> Status {
    // SAFETY: the same contract, and a success has written `out`.
    unsafe {
        let status = register_dmabuf_v14(group, start, len, pointer, offset, fd, flags, out);
        if status == Status::Success && !for_kernels.is_null() {
            for_kernels.write(out.read());
        }
        status
    }
}

pub(super) unsafe extern "C" fn register_v11(
    group: *const Group,
    start: *mut u8,
    len: usize,
    pointer: c_int,
    flags: u64,
    out: *mut Id,
    for_kernels: *mut Id,
) -> Status {
    // SAFETY: the same contract.
    unsafe { register_dmabuf_v11(group, start, len, pointer, 0, -1, flags, out, for_kernels) }
}

pub(super) unsafe extern "C" fn deregister(group: *const Group, window: Id) -> Status {
    // SAFETY: NCCL's contract.
    entry("deregMrSym", || if window == Id::NONE { Ok(()) } else { unsafe { open(group) }?.deregister(window) })
}

/// Runs an entry of the data path, which gives one value.
///
/// # Safety
/// NCCL's contract.
#[inline(always)]
unsafe fn call<T>(
    name: &str,
    group: *const Group,
    out: *mut T,
    none: T,
    body: impl FnOnce(&Group) -> Outcome<T>,
) -> Status {
    // SAFETY: NCCL's contract; `out` is written a second time only if the first has succeeded.
    let body = || unsafe {
        put("the result", out, none)?;
        out.write(body(open(group)?)?);
        Ok(())
    };
    // SAFETY: NCCL's contract.
    entry_with(name, body, |cause| unsafe { group.as_ref() }.into_iter().for_each(|group| group.note_failure(cause)))
}

/// The place of a signal, and what it adds there.
fn signal(place: Place, value: u64, operation: u32) -> Outcome<Option<(Place, u64)>> {
    match operation {
        SIGNAL_INCREMENT => Ok(Some((place, 1))),
        SIGNAL_ADD => Ok(Some((place, value))),
        _ => Err(Failure::argument(format!("signal operation {operation} is neither 1 (increment) nor 2 (add)"))),
    }
}

/// Defines a version's entry, given the arguments that it has beyond those of every version: before `$first`, and before
/// the request. None of them matters here. Every signal is strong, and puts leave together at the next progress.
macro_rules! versions {
    (put $name:ident($($context:ty)?; $($last:ty),*)) => {
        pub(super) unsafe extern "C" fn $name(
            group: *const Group, $(_: $context,)?
            from: u64, source: Id, len: usize, to: u64, target: Id, rank: u32,
            $(_: $last,)* out: *mut Id,
        ) -> Status {
            // SAFETY: NCCL's contract.
            unsafe { call("iput", group, out, Id::NONE, |it| it.put((source, from), (target, to), len, rank, None)) }
        }
    };
    (put_signal $name:ident($($context:ty)?; $($last:ty),*)) => {
        pub(super) unsafe extern "C" fn $name(
            group: *const Group, $(_: $context,)?
            from: u64, source: Id, len: usize, to: u64, target: Id, rank: u32,
            at: u64, signals: Id, value: u64, operation: u32,
            $(_: $last,)* out: *mut Id,
        ) -> Status {
            let body = |it: &Group| it.put((source, from), (target, to), len, rank, signal((signals, at), value, operation)?);
            // SAFETY: NCCL's contract.
            unsafe { call("iputSignal", group, out, Id::NONE, body) }
        }
    };
    (get $name:ident($context:ty; $($last:ty),*)) => {
        pub(super) unsafe extern "C" fn $name(
            group: *const Group, _: $context,
            from: u64, source: Id, len: usize, to: u64, target: Id, rank: u32,
            $(_: $last,)* out: *mut Id,
        ) -> Status {
            // SAFETY: NCCL's contract.
            unsafe { call("iget", group, out, Id::NONE, |it| it.get((source, from), (target, to), len, rank)) }
        }
    };
}

versions!(put put_v11(;));
versions!(put put_v13(c_int;));
versions!(put put_v15(c_int; u32));
versions!(put_signal put_signal_v11(;));
versions!(put_signal put_signal_v13(c_int;));
versions!(put_signal put_signal_v14(c_int; bool));
versions!(put_signal put_signal_v15(c_int; bool, u32));
versions!(get get_v13(c_int;));
versions!(get get_v15(c_int; u32));

pub(super) unsafe extern "C" fn flush(
    group: *const Group,
    _context: c_int,
    _signals: Id,
    rank: u32,
    out: *mut Id,
) -> Status {
    // SAFETY: NCCL's contract.
    unsafe { call("RMA iflush", group, out, Id::NONE, |group| group.flush(rank)) }
}

pub(super) unsafe extern "C" fn test(group: *const Group, request: Id, done: *mut c_int) -> Status {
    // SAFETY: NCCL's contract.
    unsafe { call("RMA test", group, done, 0, |group| group.test(request).map(c_int::from)) }
}

pub(super) unsafe extern "C" fn progress(group: *const Group) -> Status {
    // SAFETY: NCCL's contract.
    entry("rmaProgress", || unsafe { open(group) }?.progress())
}

pub(super) unsafe extern "C" fn query_last_error(group: *const Group, has_failed: *mut bool) -> Status {
    // SAFETY: NCCL's contract.
    entry("queryLastError", || unsafe { put("hasError", has_failed, open(group)?.has_failed()) })
}
