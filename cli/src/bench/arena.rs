//! The memory of one direction, in which every message of a round has a slot of its own.

use std::io;
use std::ptr::null_mut;

use multirail::units::format_size;

use crate::Result;

const ROUND_BYTES_MAX: usize = 64 << 20;
const ROUND_MESSAGES_MAX: usize = 8192;
/// NCCL's buffers are aligned at least so.
const SLOT_ALIGN: usize = 128;

/// It is never unmapped, because after a failure the plugin may still be writing to it. A clone is the same memory.
#[derive(Clone)]
pub(super) struct Arena {
    start: *mut u8,
    len: usize,
}

/// How many messages of `size` bytes a round may have.
pub(super) fn slots(size: usize) -> usize {
    (ROUND_BYTES_MAX / stride(size)).clamp(1, ROUND_MESSAGES_MAX)
}

pub(super) fn stride(size: usize) -> usize {
    size.max(1).next_multiple_of(SLOT_ALIGN)
}

impl Arena {
    /// Room for a round of any size up to `size_max`.
    pub(super) fn new(size_max: usize) -> Result<Self> {
        let len = (stride(size_max) * ROUND_MESSAGES_MAX).min(ROUND_BYTES_MAX).max(stride(size_max));
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping aliases nothing.
        let start = unsafe { libc::mmap(null_mut(), len, access, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            let cause = io::Error::last_os_error();
            return Err(
                format!("cannot allocate {} for messages: {cause}; try a lower --max-size", format_size(len)).into()
            );
        }
        Ok(Self { start: start.cast(), len })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Where slot `index` begins when messages have `size` bytes.
    pub(super) fn address(&self, size: usize, index: usize) -> *mut u8 {
        assert!((index + 1) * stride(size) <= self.len, "the slot lies outside the arena");
        self.start.wrapping_add(index * stride(size))
    }

    /// # Safety
    ///
    /// No request on this arena is in flight.
    pub(super) unsafe fn slot(&mut self, size: usize, index: usize) -> &mut [u8] {
        // SAFETY: `address` has checked the range, and the caller vouches that the plugin is done with it.
        unsafe { std::slice::from_raw_parts_mut(self.address(size, index), size) }
    }
}
