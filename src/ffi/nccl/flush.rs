//! `iflush`: makes an accelerator see what the NICs have written to its memory.
//!
//! Unlike the other calls it has no way to say "try again": a NULL request means that the flush is done.

use std::ffi::c_int;
use std::ptr;

use super::comm::{Comm, End, Request};
use super::logger::LOG;
use super::memory::Registration;
use super::status::{Failure, Outcome, Size, Status, entry_with, put};
use super::unflushed::Span;
use crate::api::{GROUP_MAX, Pending};
use crate::config::Flush;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Driver, Kind, Slice};

/// A flush by reads.
pub(super) struct Flushing {
    /// Set if the fallback has failed too.
    failure: Option<Error>,
    /// For when a rail that has written can no longer read.
    fallback: Option<&'static dyn Driver>,
    memories: Memories,
}

/// Where each buffer is.
type Memories = [Kind; GROUP_MAX];

/// The buffers in accelerator memory that a call names. Their registrations can be trusted, and their addresses cannot.
#[derive(Default)]
struct Buffers<'a> {
    count: usize,
    named: [Span; GROUP_MAX],
    registrations: [Option<&'a Registration>; GROUP_MAX],
    /// The first byte of each registration. A read of any address pushes a rail's writes to that accelerator.
    probes: [Slice; GROUP_MAX],
}

impl Buffers<'_> {
    /// # Safety
    /// `registration` is NULL, or came from `regMr` and is not deregistered while `self` lives.
    unsafe fn add(&mut self, comm: &Comm, registration: *const Registration, start: *mut u8, size: c_int) -> Outcome {
        let len = size.bytes()?;
        // SAFETY: the caller's promise.
        let (probe, registration) = unsafe {
            (
                Registration::slice(registration, comm, Registration::start(registration), len.min(1))?.to_slice(),
                registration.as_ref(),
            )
        };
        if probe.is_on_accelerator() {
            let at = self.count;
            (self.named[at], self.registrations[at], self.probes[at]) = ((start.addr(), len), registration, probe);
            self.count += 1;
        }
        Ok(())
    }

    /// What the receives that are to be flushed have filled. `None` if that is not known, or is too many buffers.
    fn received(&self, comm: &Comm) -> Option<[Option<Slice>; GROUP_MAX]> {
        let (mut parts, mut found) = (<[Option<Slice>; GROUP_MAX]>::default(), 0);
        comm.take_unflushed(&self.named[..self.count], |span| {
            if let Some(slice) = self.registrations.iter().flatten().find_map(|registration| registration.find(span)) {
                if let Some(place) = parts.get_mut(found) {
                    *place = Some(slice);
                }
                found += 1;
            }
        });
        (self.count..=GROUP_MAX).contains(&found).then_some(parts)
    }
}

pub(super) unsafe extern "C" fn iflush(
    comm: *const Comm,
    count: c_int,
    starts: *const *mut u8,
    sizes: *const c_int,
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
        let Some(direct) = comm.device().direct().ok().filter(|direct| direct.flush != Flush::Off) else {
            return Ok(());
        };
        if !(0..=GROUP_MAX as c_int).contains(&count) {
            return Err(Failure::argument(format!("a flush takes up to {GROUP_MAX} buffers, not {count}")));
        }
        if starts.is_null() || sizes.is_null() || registrations.is_null() {
            return Err(Failure::argument("`data`, `sizes` or `mhandles` is NULL"));
        }
        let mut buffers = Buffers::default();
        for i in 0..count as usize {
            // SAFETY: by NCCL's contract each array has `count` elements.
            unsafe { buffers.add(comm, *registrations.add(i), *starts.add(i), *sizes.add(i))? };
        }
        let memories = buffers.probes.each_ref().map(|slice| slice.memory().map_or(Kind::Host, |memory| memory.kind()));
        if buffers.count == 0 {
            return Ok(());
        } else if direct.flush == Flush::Cuda {
            return Ok(by_driver(direct.driver, &memories)?);
        }
        let (received, fallback) = (buffers.received(comm), Some(direct.driver).filter(|driver| driver.can_flush()));
        let request = comm.start_flush(|pending| {
            match received {
                Some(parts) => receiver.flush(pending, parts.into_iter().flatten(), fallback.is_none()),
                None => receiver.flush_all(pending, buffers.probes.into_iter().take(buffers.count), fallback.is_none()),
            }
            Flushing { failure: None, fallback, memories }
        })?;
        // SAFETY: `out` was written above.
        unsafe { out.write(request) };
        Ok(())
    };
    // SAFETY: NCCL's contract.
    entry_with("iflush", body, |cause| unsafe { Comm::note_failure(comm, cause) })
}

fn by_driver(driver: &dyn Driver, memories: &Memories) -> Result<()> {
    let is_new = |&(at, memory): &(usize, &Kind)| *memory != Kind::Host && !memories[..at].contains(memory);
    memories.iter().enumerate().filter(is_new).try_for_each(|(_, &memory)| driver.flush(memory))
}

impl Flushing {
    /// `Some` once the accelerator sees the data, or once it is certain that this cannot be promised.
    pub(super) fn test(&mut self, pending: &Pending) -> Option<Result<()>> {
        if let Some(failure) = &self.failure {
            return Some(Err(failure.clone()));
        }
        let Err(error) = pending.test(|_, _| ())? else { return Some(Ok(())) };
        // These two are no fault of a rail, and a forked child must not call CUDA.
        let fallback = self.fallback.filter(|_| !matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Stopped));
        let Some(driver) = fallback else { return Some(Err(error)) };
        if let Err(second) = by_driver(driver, &self.memories) {
            let both = Error::new(second.kind(), format!("{error}; and {second}"));
            self.failure = Some(both.clone());
            return Some(Err(both));
        }
        slog::info!(LOG, "flushed through {}, because {error}", driver.vendor());
        Some(Ok(()))
    }
}
