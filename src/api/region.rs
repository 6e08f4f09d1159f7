//! Registered memory that the caller owns.

use std::any::Any;
use std::fmt;
use std::ops::{Bound, Deref, DerefMut, RangeBounds};
use std::sync::Arc;

use super::Device;
use super::engine::Engine;
use crate::actors::{DeviceMsg, Msg};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Exclusive, Lease, Memory, Slice, SliceRef};
use crate::request::Promise;

/// Memory that is registered on every rail of one device. It derefs to its bytes.
///
/// An operation takes the region and gives it back, so nothing can look at bytes that are in
/// flight. To keep several operations going on one allocation, split it. The allocation is freed
/// when all of its parts have been dropped and the rails have let go of it.
pub struct Region {
    bytes: Exclusive,
    engine: Arc<Engine>,
}

/// Memory that is registered on every rail, until this is dropped.
pub(super) struct Registration {
    engine: Arc<Engine>,
    pub(super) memory: Arc<Memory>,
}

impl Registration {
    pub(super) fn new(engine: &Arc<Engine>, memory: Arc<Memory>) -> Result<Self> {
        // Providers refuse an empty range, and nothing can be moved to or from one.
        if memory.len() > 0 {
            engine.call(|done| DeviceMsg::Register(memory.clone(), done))?;
        }
        Ok(Self { engine: engine.clone(), memory })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let request = |done| DeviceMsg::Deregister(self.memory.id(), done);
        match self.memory.is_owned() {
            // The rails keep it alive until they are done.
            true => self.engine.executor.send(Msg::Device(request(Promise::unheeded()))),
            false => self.engine.call_from_drop(request),
        }
    }
}

impl Device {
    /// Registers `bytes` on every rail. That is slow on RDMA hardware, so keep regions and reuse them.
    pub fn register(&self, mut bytes: Vec<u8>) -> Result<Region> {
        // SAFETY: a vector's bytes stay put while it is moved, and only the region can reach them now.
        unsafe { self.register_foreign(bytes.as_mut_ptr(), bytes.len(), bytes) }
    }

    /// Registers host memory that is not a `Vec`, such as a mapping. `owner` is dropped, on any
    /// thread, once nothing can touch the memory any more.
    ///
    /// # Safety
    /// The `len` bytes at `start` must be initialised, readable and writable until `owner` is
    /// dropped, and until then nothing but the region may touch them.
    pub unsafe fn register_foreign(&self, start: *mut u8, len: usize, owner: impl Any + Send + Sync) -> Result<Region> {
        let engine = self.engine()?;
        let memory = Memory::held(engine.new_region_id(), start, len, Box::new(owner));
        let registration = Box::new(Registration::new(engine, memory.clone())?);
        // SAFETY: the memory holds `owner`, so it lasts as long as any slice, and is ours alone.
        let bytes = unsafe { Exclusive::new(Lease::new(memory, start, len, Some(registration)).whole()) };
        Ok(Region { bytes, engine: engine.clone() })
    }
}

impl Region {
    /// Keeps the bytes before `at`, and returns the rest as a region of its own. Nothing is copied.
    ///
    /// # Panics
    /// If `at` is past the end.
    pub fn split_off(&mut self, at: usize) -> Self {
        Self { bytes: self.bytes.split_off(at), engine: self.engine.clone() }
    }

    /// Splits it into regions of `len` bytes. The last may be shorter.
    ///
    /// # Panics
    /// If `len` is 0.
    pub fn into_chunks(mut self, len: usize) -> Vec<Self> {
        assert!(len > 0, "a chunk must not be empty");
        let mut chunks: Vec<_> = (0..self.len()).step_by(len).rev().map(|at| self.split_off(at)).collect();
        chunks.reverse();
        chunks
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    /// The slice for a request on `engine`.
    ///
    /// # Safety
    /// The region must be kept from the caller until that request is done. Dropping it is fine.
    #[inline(always)]
    pub(super) unsafe fn lend(&self, engine: &Arc<Engine>, range: impl RangeBounds<usize>) -> Result<Slice> {
        // SAFETY: the caller's promise.
        unsafe { self.borrow(engine, range) }.map(SliceRef::to_slice)
    }

    /// # Safety
    /// As [`Self::lend`], for the slices that are made of the result.
    #[inline(always)]
    pub(super) unsafe fn borrow(&self, engine: &Arc<Engine>, range: impl RangeBounds<usize>) -> Result<SliceRef<'_>> {
        if !Arc::ptr_eq(&self.engine, engine) {
            return Err(of_another_device());
        }
        let start = match range.start_bound() {
            Bound::Included(&at) => at,
            Bound::Excluded(&at) => at.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&at) => at.saturating_add(1),
            Bound::Excluded(&at) => at,
            Bound::Unbounded => self.len(),
        };
        // SAFETY: the caller's promise.
        let slice = end.checked_sub(start).and_then(|len| unsafe { self.bytes.lend(start, len) });
        slice.ok_or_else(|| out_of_range(start, end, self.bytes.len()))
    }
}

#[cold]
fn of_another_device() -> Error {
    Error::new(ErrorKind::InvalidInput, "the region is registered with another device")
}

#[cold]
fn out_of_range(start: usize, end: usize, len: usize) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("the range {start}..{end} does not lie within a region of {len} bytes"))
}

impl Deref for Region {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.bytes.as_ref()
    }
}

impl DerefMut for Region {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.bytes.as_mut()
    }
}

impl AsRef<[u8]> for Region {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.bytes.len()).finish()
    }
}
