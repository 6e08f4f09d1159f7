//! `listen`, `connect`, `accept` and the three closes.
//!
//! `accept` gives a comm only after the peer's `connect` has, so that where several race both ends keep the same one.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::{ptr, thread};

use super::comm::{Comm, End};
use super::lifecycle::Plugin;
use super::setup::{self, ATTEMPTS, Attempt, Id, LISTENERS};
use super::status::{Failure, Status, entry, put};
use crate::api::Handle;

/// The 128 bytes that NCCL carries from `listen` to `connect`, at any alignment.
#[repr(C, packed)]
pub(super) struct NetHandle {
    listener: [u8; Handle::LEN],
    /// Set on the connecting side, between one call of `connect` and the next.
    attempt: Id,
}

const _: () = assert!(size_of::<NetHandle>() == 128);

pub(super) unsafe extern "C" fn listen_v11(context: Id, index: c_int, handle: *mut NetHandle, out: *mut Id) -> Status {
    entry("listen", || {
        // SAFETY: NCCL's contract.
        unsafe { put("listenComm", out, Id::NONE)? };
        let listener = Plugin::get()?.device(index)?.0.listen()?;
        listener.require(setup::condition(context)?);
        let id = Id::fresh();
        // SAFETY: NCCL's contract; `out` was written above.
        unsafe {
            put("handle", handle, NetHandle { listener: listener.handle().to_bytes(), attempt: Id::NONE })?;
            out.write(id);
        }
        LISTENERS.insert(id, context, Arc::new(listener));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn connect_v11(
    context: Id,
    index: c_int,
    handle: *mut NetHandle,
    out: *mut *mut Comm,
    _device_handle: *mut c_void,
) -> Status {
    entry("connect", || {
        // SAFETY: NCCL's contract.
        let handle = unsafe {
            put("sendComm", out, ptr::null_mut())?;
            handle.as_mut().ok_or_else(|| Failure::null("handle"))?
        };
        let known = handle.attempt;
        let id = match known {
            Id::NONE => Id::for_attempt(context, &handle.listener),
            _ if known.is_for_attempt(context, &handle.listener) => known,
            _ => {
                let message = "the handle is damaged: it names a connection that this communicator is not making";
                return Err(Failure::argument(message));
            }
        };
        handle.attempt = Id::NONE;
        let offer = match ATTEMPTS.remove(id) {
            Some(attempt) => attempt.offer,
            None => {
                let device = Plugin::get()?.device(index)?.0;
                device.offer(&Handle::from_bytes(&handle.listener)?, setup::condition(context)?)?
            }
        };
        match offer.test()? {
            // SAFETY: `out` was written above.
            Some(sender) => unsafe { out.write(Comm::open(End::Send(sender))) },
            None => {
                ATTEMPTS.insert(id, context, Attempt { offer, caller: thread::current().id() });
                handle.attempt = id;
            }
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn accept_v6(listener: Id, out: *mut *mut Comm) -> Status {
    entry("accept", || {
        // SAFETY: NCCL's contract.
        unsafe { put("recvComm", out, ptr::null_mut())? };
        let listener =
            LISTENERS.get(listener).ok_or_else(|| Failure::argument("`listenComm` is not an open listener"))?;
        if let Some(receiver) = listener.try_accept()? {
            // SAFETY: `out` was written above.
            unsafe { out.write(Comm::open(End::Receive(receiver))) };
        }
        Ok(())
    })
}

/// `closeSend` and `closeRecv`. Any error would make NCCL leak its other connections.
pub(super) unsafe extern "C" fn close(comm: *mut Comm) -> Status {
    entry("close", || {
        if !comm.is_null() {
            // SAFETY: by NCCL's contract this came from `Comm::open`, and is not used again.
            let comm = unsafe { Box::from_raw(comm) };
            if matches!(comm.end, End::Send(_)) {
                setup::reclaim_attempts_of_this_thread();
            }
        }
        Ok(())
    })
}

pub(super) extern "C" fn close_listen(listener: Id) -> Status {
    entry("closeListen", || {
        drop(LISTENERS.remove(listener));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn listen_v6(index: c_int, handle: *mut NetHandle, out: *mut Id) -> Status {
    // SAFETY: the same contract.
    unsafe { listen_v11(Id::NONE, index, handle, out) }
}

pub(super) unsafe extern "C" fn connect_v6(index: c_int, handle: *mut NetHandle, out: *mut *mut Comm) -> Status {
    // SAFETY: the same contract.
    unsafe { connect_v11(Id::NONE, index, handle, out, ptr::null_mut()) }
}

pub(super) unsafe extern "C" fn connect_v7(
    index: c_int,
    handle: *mut NetHandle,
    out: *mut *mut Comm,
    _device_handle: *mut c_void,
) -> Status {
    // SAFETY: the same contract.
    unsafe { connect_v6(index, handle, out) }
}

pub(super) unsafe extern "C" fn connect_v10(
    index: c_int,
    _config: *const c_void,
    handle: *mut NetHandle,
    out: *mut *mut Comm,
    _device_handle: *mut c_void,
) -> Status {
    // SAFETY: the same contract.
    unsafe { connect_v6(index, handle, out) }
}

pub(super) unsafe extern "C" fn accept_v7(listener: Id, out: *mut *mut Comm, _device_handle: *mut c_void) -> Status {
    // SAFETY: the same contract.
    unsafe { accept_v6(listener, out) }
}
