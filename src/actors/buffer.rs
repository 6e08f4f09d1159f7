//! Packet bodies that actors share, recycled so that steady traffic allocates nothing.

use std::collections::VecDeque;
use std::sync::Arc;

pub(crate) type Buffer = Arc<Vec<u8>>;

/// Pings and acks, of which a fault can queue many, are no longer.
const SHORT_MAX: usize = 512;

/// Keeps the buffers of short bodies apart from the others.
#[derive(Default)]
pub(super) struct Pool([Ring; 2]);

impl Pool {
    /// A buffer for a single use, whose body is likely to be within `len`. The pool takes it back once its other holders
    /// have dropped it.
    pub(super) fn filled(&mut self, len: usize, fill: impl FnOnce(&mut Vec<u8>)) -> Buffer {
        self.0[usize::from(len > SHORT_MAX)].filled(fill)
    }

    pub(super) fn copy(&mut self, bytes: &[u8]) -> Buffer {
        self.filled(bytes.len(), |buffer| buffer.extend_from_slice(bytes))
    }
}

/// Every buffer gets room for the largest body so far, and their number grows fourfold when they run out. So steady traffic
/// soon stops allocating, even on a busy machine whose stalls set new records.
#[derive(Default)]
struct Ring {
    /// Those that are free, or soon will be, oldest first.
    buffers: VecDeque<Buffer>,
    capacity: usize,
}

impl Ring {
    const BUFFERS_MAX: usize = 128;

    fn filled(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> Buffer {
        if self.buffers.front_mut().and_then(Arc::get_mut).is_none() {
            self.grow();
        }
        let mut buffer = self.buffers.pop_front().unwrap_or_default();
        let bytes = Arc::make_mut(&mut buffer);
        bytes.clear();
        bytes.reserve_exact(self.capacity);
        fill(bytes);
        self.capacity = self.capacity.max(bytes.len().max(SHORT_MAX).next_power_of_two());
        self.buffers.push_back(buffer.clone());
        buffer
    }

    /// Puts a free buffer first.
    #[cold]
    fn grow(&mut self) {
        if self.buffers.len() == Self::BUFFERS_MAX {
            self.buffers.pop_front();
        }
        for _ in 0..(3 * self.buffers.len()).clamp(1, Self::BUFFERS_MAX - self.buffers.len()) {
            self.buffers.push_front(Arc::new(Vec::with_capacity(self.capacity)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_that_is_still_held_is_never_refilled() {
        let mut pool = Ring::default();
        let held = Vec::from_iter((0..300_u32).map(|number| pool.filled(|it| it.extend(number.to_le_bytes()))));
        assert!(held.iter().zip(0_u32..).all(|(buffer, number)| **buffer == number.to_le_bytes()));
        assert_eq!(pool.buffers.len(), Ring::BUFFERS_MAX);
    }

    #[test]
    fn one_lap_after_a_large_body_every_buffer_has_room_for_it() {
        let mut pool = Ring::default();
        drop(Vec::from_iter((0..5).map(|_| pool.filled(|it| it.push(1)))));
        pool.filled(|it| it.resize(9000, 0));
        (0..pool.buffers.len()).for_each(|_| drop(pool.filled(|it| it.push(1))));
        assert!(pool.buffers.len() == 16 && pool.buffers.iter().all(|buffer| buffer.capacity() >= 9000));
    }
}
