//! Memory that is registered once, and serves many one-sided requests at a time.

use std::any::Any;
use std::fmt;
use std::iter::once;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use super::engine::Engine;
use super::grant::Permit;
use super::request::Stop;
use super::{Device, Notice, Region, Request, Rights, Token};
use crate::actors::Granted;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Hold, Holds, Slice};
use crate::request::Slot;

/// Memory that tasks share, such as a KV cache. Clones are the same pool.
///
/// Views, requests and peers' requests each hold only the bytes that they use. Bytes that are being written have one
/// holder, and others may have many. Whatever would break that rule fails with [`ErrorKind::Busy`], and leaves those bytes
/// as they were.
///
/// The memory is freed when the last clone, view, grant and request is gone.
#[derive(Clone)]
pub struct Pool {
    bytes: Slice,
    holds: Holds,
    engine: Arc<Engine>,
}

impl Device {
    /// Registers `bytes` on every rail, as a pool.
    pub fn pool(&self, bytes: Vec<u8>) -> Result<Pool> {
        self.register(bytes).map(Region::into_pool)
    }

    /// Makes a pool of CUDA or ROCm memory. `owner` is dropped, on any thread, once nothing can touch the memory.
    ///
    /// With [`Builder::gpu_direct`](super::Builder::gpu_direct) and a provider that can, the NICs reach it directly.
    /// Otherwise pages go through pinned host memory. It has no views, and peers' requests take no holds on it.
    ///
    /// # Safety
    /// The `len` bytes at `start` must stay allocated until `owner` is dropped.
    pub unsafe fn gpu_pool(&self, start: *mut u8, len: usize, owner: impl Any + Send + Sync) -> Result<Pool> {
        // SAFETY: the caller's promise.
        let bytes = unsafe { self.lease_gpu(start, len, Some(Arc::new(owner))) }?.whole();
        Ok(Pool { bytes, holds: Holds::default(), engine: self.engine()?.clone() })
    }
}

impl Region {
    /// Makes it a pool. Nothing is copied, or registered again.
    pub fn into_pool(self) -> Pool {
        // SAFETY: the region is dropped, so its bytes are never seen through it again.
        let bytes = unsafe { self.lend(self.engine(), ..) }.expect("a region has all of its own bytes");
        Pool { bytes, holds: Holds::default(), engine: self.engine().clone() }
    }
}

impl Pool {
    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Shows `range`, and keeps it from being written meanwhile.
    pub fn view(&self, range: Range<usize>) -> Result<View> {
        self.view_as(range, false)
    }

    /// Lets `range` be changed, and keeps everything else off it meanwhile.
    pub fn view_mut(&self, range: Range<usize>) -> Result<ViewMut> {
        self.view_as(range, true).map(ViewMut)
    }

    fn view_as(&self, range: Range<usize>, writes: bool) -> Result<View> {
        let invalid = |message| Error::new(ErrorKind::InvalidInput, message);
        if self.bytes.is_on_accelerator() {
            return Err(invalid("a pool of GPU memory has no views".into()));
        }
        let bytes = range.end.checked_sub(range.start).and_then(|len| self.bytes.part(range.start, len));
        let outside = || invalid(format!("the range {range:?} does not lie within a pool of {} bytes", self.size()));
        Ok(View { bytes: bytes.ok_or_else(outside)?, _hold: self.hold(once(range), writes)? })
    }

    /// Ends once nothing holds any byte of `range`. A request that has been dropped lets go within a second.
    pub fn released(&self, range: Range<usize>) -> Request<()> {
        let slot = Slot::new();
        let promise = slot.promise();
        let waiting = self.holds.when_free(range, move || promise.keep(()));
        Request::new(&self.engine, slot, Stop::Never, |_| drop(waiting))
    }

    /// Opens the pool to peers. It stays in use here too, and may have several grants.
    pub fn grant(&self, rights: Rights) -> Result<PoolGrant> {
        let holds = (!self.bytes.is_on_accelerator()).then(|| self.holds.clone());
        Permit::new(&self.engine, Granted { window: None, region: self.bytes.clone(), rights, base: 0, holds })
            .map(PoolGrant)
    }

    /// All of it, for a request on `engine` that [holds](Self::hold) the parts that it uses.
    pub(super) fn lend(&self, engine: &Arc<Engine>) -> Result<Slice> {
        let foreign = || Error::new(ErrorKind::InvalidInput, "the pool is registered with another device");
        Arc::ptr_eq(&self.engine, engine).then(|| self.bytes.clone()).ok_or_else(foreign)
    }

    pub(super) fn hold(&self, ranges: impl Iterator<Item = Range<usize>>, writes: bool) -> Result<Hold> {
        self.holds.take(ranges, writes).map_err(|offset| {
            let state = if writes { "in use" } else { "being written" };
            Error::new(
                ErrorKind::Busy,
                format!("offset {offset} of the pool is {state}, by a view, a request or a peer"),
            )
        })
    }
}

/// Bytes of a [`Pool`] that nothing writes while this lasts.
pub struct View {
    bytes: Slice,
    _hold: Hold,
}

/// Bytes of a [`Pool`] that nothing else uses while this lasts.
pub struct ViewMut(View);

impl Deref for View {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        if self.bytes.len() == 0 {
            return &[];
        }
        // SAFETY: the slice keeps the bytes alive, and the hold keeps views, requests and peers from writing them.
        unsafe { std::slice::from_raw_parts(self.bytes.as_ptr(), self.bytes.len()) }
    }
}

impl Deref for ViewMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for ViewMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        if self.0.bytes.len() == 0 {
            return &mut [];
        }
        // SAFETY: the slice keeps the bytes alive, and its hold is the only one on them.
        unsafe { std::slice::from_raw_parts_mut(self.0.bytes.as_ptr(), self.0.bytes.len()) }
    }
}

/// Lets holders of its [`Token`] reach a [`Pool`]. Dropping it revokes it.
pub struct PoolGrant(Permit);

impl PoolGrant {
    /// What a peer needs to reach the pool.
    pub fn token(&self) -> Token {
        self.0.token().clone()
    }

    /// Gives the next notice. The pages of its request have moved by then, and are not held any more.
    pub fn notice(&self) -> Request<Result<Notice>> {
        self.0.notice(|result| result)
    }

    /// Refuses further pages, and ends when those under way have. That takes under a second, whatever peers do.
    pub fn revoke(self) -> Request<()> {
        self.0.revoke(())
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("size", &self.size()).finish()
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("len", &self.len()).finish()
    }
}

impl fmt::Debug for ViewMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ViewMut").field("len", &self.len()).finish()
    }
}

impl fmt::Debug for PoolGrant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolGrant").finish_non_exhaustive()
    }
}
