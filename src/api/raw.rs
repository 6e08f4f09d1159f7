//! Registering memory that the caller goes on owning.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::Device;
use super::engine::Engine;
use super::region::Registration;
use crate::actors::{AccessMsg, DeviceMsg, Msg};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Cache, DmaBuf, Kind, Lease, Memory, Slice};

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
}

/// Dropping it aborts the streams that have requests on it, and waits until nothing can touch it.
pub(crate) struct RawRegion {
    engine: Arc<Engine>,
    lease: Arc<Lease>,
}

impl RawRegion {
    pub(crate) fn slice_at(&self, start: *mut u8, len: usize) -> Result<Slice> {
        let slice = start.addr().checked_sub(self.lease.start()).and_then(|offset| self.lease.slice(offset, len));
        slice.ok_or_else(|| {
            let (base, size) = (self.lease.start(), self.lease.len());
            let message = format!("{len} bytes at {start:p} lie outside the {size} bytes registered at {base:#x}");
            Error::new(ErrorKind::InvalidInput, message)
        })
    }
}

impl Drop for RawRegion {
    fn drop(&mut self) {
        if !self.engine.is_ours() {
            return;
        }
        if Arc::strong_count(&self.lease) > 1 {
            self.engine.executor.send(Msg::Access(AccessMsg::Evict(self.lease.clone())));
            self.engine.executor.send(Msg::Device(DeviceMsg::Revoke(self.lease.clone())));
        }
        // This needs no peer: if the stripes do not drain within the path timeout, the rails fence.
        while Arc::strong_count(&self.lease) > 1 {
            self.engine.executor.hand_over();
            thread::sleep(Duration::from_micros(100));
        }
        fence(Ordering::Acquire);
    }
}
