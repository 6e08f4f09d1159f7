//! `iflush`: makes an accelerator see what the NICs have written to its memory.
//!
//! Unlike the other calls it has no way to say "try again": a NULL request means that the flush is done.

use std::ffi::c_int;
use std::ptr;
use std::sync::Weak;

use super::comm::{Comm, End, Request};
use super::logger::LOG;
use super::memory::Registration;
use super::status::{Failure, Status, entry, put};
use crate::api::{GROUP_MAX, Pending, Receiver};
use crate::config::Flush;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Driver, Kind, Slice};

/// A flush by reads.
pub(super) struct Flushing {
    stage: Stage,
    /// For when a rail that has written can no longer read.
    fallback: Option<&'static dyn Driver>,
    memories: Memories,
}

enum Stage {
    /// The stream had no room. No slice is kept, since `deregMr` would wait for a `test` that may never come.
    Deferred(Vec<(Weak<Registration>, *mut u8, usize)>),
    Posted(Pending),
    Failed(Error),
}

/// Where each buffer is.
type Memories = [Kind; GROUP_MAX];

pub(super) unsafe extern "C" fn iflush(
    comm: *const Comm,
    count: c_int,
    starts: *const *mut u8,
    sizes: *const c_int,
    registrations: *const *const Registration,
    out: *mut *mut Request,
) -> Status {
    entry("iflush", || {
        // SAFETY: NCCL's contract.
        let comm = unsafe {
            put("request", out, ptr::null_mut())?;
            Comm::from_raw(comm)?
        };
        let End::Receive(receiver) = &comm.end else { return Err(Failure::argument("the comm is one that sends")) };
        let Some(direct) = comm.device().direct().ok().filter(|direct| direct.flush != Flush::Off) else {
            return Ok(());
        };
        if !(0..=GROUP_MAX as c_int).contains(&count) {
            return Err(Failure::argument(format!("a flush takes up to {GROUP_MAX} buffers, not {count}")));
        }
        if starts.is_null() || sizes.is_null() || registrations.is_null() {
            return Err(Failure::argument("`data`, `sizes` or `mhandles` is NULL"));
        }
        let (mut parts, mut used) = ([(); GROUP_MAX].map(|()| (ptr::null(), Slice::default())), 0);
        for i in 0..count as usize {
            // SAFETY: by NCCL's contract each array has `count` elements.
            parts[used] = unsafe {
                let registration = *registrations.add(i);
                (registration, Registration::slice(registration, comm, *starts.add(i), *sizes.add(i))?)
            };
            used += usize::from(parts[used].1.is_on_accelerator());
        }
        let memories = parts.each_ref().map(|(_, slice)| slice.memory().map_or(Kind::Host, |memory| memory.kind()));
        if used == 0 {
            return Ok(());
        } else if direct.flush == Flush::Cuda {
            return Ok(by_driver(direct.driver, &memories)?);
        }
        let (parts, fallback) = (&parts[..used], Some(direct.driver).filter(|driver| driver.can_flush()));
        let defer = |(registration, slice): &(_, Slice)| {
            // SAFETY: NCCL's contract; and one that gave a slice with bytes is not NULL.
            (unsafe { Registration::downgrade(*registration) }, slice.as_ptr(), slice.len())
        };
        let request = comm.start_flush(|| {
            let posted = receiver.flush(parts.iter().map(|(_, slice)| slice.clone()), fallback.is_none());
            let stage = posted.map_or_else(|| Stage::Deferred(parts.iter().map(defer).collect()), Stage::Posted);
            Flushing { stage, fallback, memories }
        })?;
        // SAFETY: `out` was written above.
        unsafe { out.write(request) };
        Ok(())
    })
}

fn by_driver(driver: &dyn Driver, memories: &Memories) -> Result<()> {
    let is_new = |&(at, memory): &(usize, &Kind)| *memory != Kind::Host && !memories[..at].contains(memory);
    memories.iter().enumerate().filter(is_new).try_for_each(|(_, &memory)| driver.flush(memory))
}

impl Flushing {
    /// `Some` once the accelerator sees the data, or once it is certain that this cannot be promised.
    pub(super) fn test(&mut self, end: &End) -> Option<Result<()>> {
        if let (Stage::Deferred(_), End::Receive(receiver)) = (&self.stage, end) {
            self.post(receiver);
        }
        let error = match &mut self.stage {
            Stage::Deferred(_) => return None,
            Stage::Failed(error) => return Some(Err(error.clone())),
            Stage::Posted(pending) => match pending.test(|_, _| ())? {
                Ok(()) => return Some(Ok(())),
                Err(error) => error,
            },
        };
        // These two are no fault of a rail, and a forked child must not call CUDA.
        let fallback = self.fallback.filter(|_| !matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Stopped));
        let Some(driver) = fallback else { return Some(Err(error)) };
        if let Err(second) = by_driver(driver, &self.memories) {
            let both = Error::new(second.kind(), format!("{error}; and {second}"));
            self.stage = Stage::Failed(both.clone());
            return Some(Err(both));
        }
        slog::info!(LOG, "flushed through {}, because {error}", driver.vendor());
        Some(Ok(()))
    }

    fn post(&mut self, receiver: &Receiver) {
        let Stage::Deferred(parts) = &self.stage else { return };
        // These are held until the flush is posted, so that a `deregMr` finds it there and ends it.
        let held: Option<Vec<_>> = parts.iter().map(|(registration, ..)| registration.upgrade()).collect();
        let slices: Option<Vec<_>> = held.as_ref().and_then(|held| {
            held.iter().zip(parts).map(|(it, &(_, start, len))| it.region()?.slice_at(start, len).ok()).collect()
        });
        let Some(slices) = slices else {
            let message = "the memory was deregistered with a flush in flight";
            return self.stage = Stage::Failed(Error::new(ErrorKind::Cancelled, message));
        };
        if let Some(pending) = receiver.flush(slices.into_iter(), self.fallback.is_none()) {
            self.stage = Stage::Posted(pending);
        }
    }
}
