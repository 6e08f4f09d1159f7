//! Registering memory that the caller goes on owning.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::Device;
use super::engine::Engine;
use super::region::Registration;
use crate::actors::{AccessMsg, DeviceMsg, Msg};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Cache, DmaBuf, Kind, Lease, Memory, Slice, SliceRef};

/// How often a region that is being dropped is revoked again. A revocation ends only the work that
/// is there, and a message that was on its way can start more: a read into accelerator memory.
const REVOKE_EVERY: Duration = Duration::from_millis(50);

impl Engine {
    fn cache(&self) -> MutexGuard<'_, Cache<Registration>> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Device {
    /// Registers a range on every rail, or shares the registration that it has.
    ///
    /// # Safety
    /// The range must be of this `kind`, and stay readable and writable until the region is dropped. While a request is
    /// open, nothing else may write what it sends, or touch what it receives into.
    pub(crate) unsafe fn register_raw(
        &self,
        start: *mut u8,
        len: usize,
        kind: Kind,
        dmabuf: Option<DmaBuf>,
    ) -> Result<RawRegion> {
        let engine = self.engine()?.clone();
        if start.addr().checked_add(len).is_none() || (start.is_null() && len > 0) {
            return Err(Error::new(ErrorKind::InvalidInput, format!("cannot register {len} bytes at {start:p}")));
        }
        let cached = engine.cache().find(start.addr(), len).filter(|it| it.memory.kind() == kind);
        let registration = match cached {
            Some(registration) => registration,
            None => {
                let memory = Memory::foreign_on(kind, dmabuf, engine.new_region_id(), start, len);
                Arc::new(Registration::new(&engine, memory)?)
            }
        };
        engine.cache().insert(start.addr(), len, &registration);
        // SAFETY: the caller vouches for the range until the region's drop, which outlasts all slices.
        let lease = unsafe { Lease::new(registration.memory.clone(), start, len, Some(Box::new(registration))) };
        Ok(RawRegion { engine, lease })
    }

    /// For one-sided transfers only, since the memory may be staged.
    ///
    /// # Safety
    /// The range must stay allocated until the region is dropped.
    pub(crate) unsafe fn register_raw_gpu(&self, start: *mut u8, len: usize) -> Result<RawRegion> {
        // SAFETY: the caller vouches for the range until the region's drop, which outlasts all slices.
        Ok(RawRegion { lease: unsafe { self.lease_gpu(start, len, None) }?, engine: self.engine()?.clone() })
    }
}

/// Dropping it aborts the streams that have requests on it, and waits until nothing can touch it.
pub(crate) struct RawRegion {
    engine: Arc<Engine>,
    lease: Arc<Lease>,
}

impl RawRegion {
    pub(crate) fn slice_at(&self, start: *mut u8, len: usize) -> Result<Slice> {
        self.borrow_at(start, len).map(SliceRef::to_slice)
    }

    #[inline(always)]
    pub(crate) fn borrow_at(&self, start: *mut u8, len: usize) -> Result<SliceRef<'_>> {
        self.lease.borrow_at(start.addr(), len).ok_or_else(|| self.lacks(start, len))
    }

    pub(super) fn whole(&self) -> Slice {
        self.lease.clone().whole()
    }

    pub(crate) fn downgrade(&self) -> Weak<Lease> {
        Arc::downgrade(&self.lease)
    }

    #[cold]
    fn lacks(&self, start: *mut u8, len: usize) -> Error {
        let (base, size) = (self.lease.start(), self.lease.len());
        let message = format!("{len} bytes at {start:p} lie outside the {size} bytes registered at {base:#x}");
        Error::new(ErrorKind::InvalidInput, message)
    }
}

impl Drop for RawRegion {
    fn drop(&mut self) {
        if !self.engine.is_ours() {
            return;
        }
        if Arc::strong_count(&self.lease) > 1 {
            self.engine.executor.send(Msg::Access(AccessMsg::Evict(self.lease.clone())));
        }
        let mut revoked_at = None::<Instant>;
        // This needs no peer: if the stripes do not drain within the path timeout, the rails fence.
        while Arc::strong_count(&self.lease) > 1 {
            if revoked_at.is_none_or(|at| at.elapsed() >= REVOKE_EVERY) {
                self.engine.executor.send(Msg::Device(DeviceMsg::Revoke(self.lease.clone())));
                revoked_at = Some(Instant::now());
            }
            self.engine.executor.hand_over();
            thread::sleep(Duration::from_micros(100));
        }
        fence(Ordering::Acquire);
    }
}

#[cfg(all(test, not(multirail_loom)))]
mod tests {
    use super::*;
    use crate::actors::{Backing, Job, ReceiverMsg, Reply};
    use crate::request::Slot;
    use crate::wire::Tag;
    use crate::{Config, Runtime};

    #[test]
    fn dropping_a_region_ends_work_that_starts_after_the_first_revocation() {
        let mut config = Config::default();
        config.set("transport.interfaces", "lo").unwrap();
        let runtime = Runtime::new(config, slog::Logger::root(slog::Discard, slog::o!())).unwrap();
        let device = &runtime.devices()[0];
        let listener = device.listen().unwrap();
        let (connecting, receiver) = (device.connect(&listener.handle()), listener.accept().wait().unwrap());
        let _sender = connecting.wait().unwrap();

        let (start, slot) = (vec![0u8; 64].leak().as_mut_ptr(), Slot::new());
        // SAFETY: the bytes are never freed, and nothing else touches them.
        let region = unsafe { device.register_raw(start, 64, Kind::Host, None) }.unwrap();
        let reply = Reply::Caller(slot.promise());
        let job = Job { buffer: region.slice_at(start, 64).unwrap(), tag: Tag(0), backing: Backing::Registered, reply };
        let dropping = thread::spawn(|| drop(region));
        thread::sleep(2 * REVOKE_EVERY);
        device.engine().unwrap().executor.send(Msg::Receiver(receiver.0.id, ReceiverMsg::Receive(job)));
        let posted = Instant::now();
        while !dropping.is_finished() {
            assert!(posted.elapsed() < Duration::from_secs(30), "the drop hangs");
            thread::sleep(REVOKE_EVERY);
        }
    }
}
