//! The buffer of a request as the shim describes it, and how that gets registered.

use super::context::Context;
use crate::api::{Buffer, COPIED_MAX, Lent};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Slice;

/// `multirail_memory_t`.
#[repr(C)]
pub(super) struct Memory {
    /// Host memory. Beside a GPU's it has [`COPIED_MAX`] bytes for a receive, and none for a send.
    start: *mut u8,
    len: usize,
    /// Its registration may be kept, because the shim will report when it is unmapped.
    is_watched: bool,
    gpu: Gpu,
}

/// `multirail_gpu_t`: memory that [`Gpu::is_reached`]. It has no bytes, or more than [`COPIED_MAX`].
#[repr(C)]
pub(super) struct Gpu {
    start: *mut u8,
    len: usize,
    allocation: u64,
}

const _: () = assert!(size_of::<Memory>() == 48 && COPIED_MAX == 262_144, "as in multirail.h");

impl Gpu {
    /// # Safety
    /// As for [`Memory::lend`].
    unsafe fn lend(&self, context: &Context) -> Option<Slice> {
        let Self { start, len, allocation } = *self;
        // SAFETY: the caller's promise.
        unsafe { context.reuse.lend(Buffer { start, len, is_written: true, allocation: Some(allocation) }) }
    }

    /// Registers it, if the rails take it.
    pub(super) fn is_reached(&self, context: &Context) -> bool {
        // SAFETY: the slice is dropped unused.
        unsafe { self.lend(context) }.is_some()
    }
}

impl Memory {
    /// # Safety
    /// The memory must be fit for its request until that is over.
    #[inline(always)]
    pub(super) unsafe fn lend(&self, context: &Context, is_written: bool) -> Result<Lent> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.is_watched || self.gpu.len > 0 {
                true => self.lend_registered(context, is_written),
                false => context.group.lend(self.start, self.len),
            }
        }
    }

    /// # Safety
    /// The same.
    #[inline(never)]
    unsafe fn lend_registered(&self, context: &Context, is_written: bool) -> Result<Lent> {
        let Self { start, len, .. } = *self;
        // SAFETY: the caller's promise.
        let loose = || unsafe { context.group.lend(start, len) };
        if self.gpu.len == 0 {
            // SAFETY: the same.
            let kept = unsafe { context.reuse.lend(Buffer { start, len, is_written, allocation: None }) };
            return kept.map(Lent::registered).map_or_else(loose, Ok);
        }
        let refused = || Error::new(ErrorKind::Fabric, "the rails no longer take a buffer of GPU memory");
        // SAFETY: the same.
        let gpu = unsafe { self.gpu.lend(context) }.ok_or_else(refused)?;
        Ok(if is_written { loose()?.or_if_longer(gpu) } else { Lent::registered(gpu) })
    }
}
