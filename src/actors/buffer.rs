//! Packet bodies that actors share, recycled so that steady traffic allocates nothing.

use std::collections::VecDeque;
use std::sync::Arc;

pub(crate) type Buffer = Arc<Vec<u8>>;

/// Buffers that are free, or soon will be, oldest first.
#[derive(Default)]
pub(super) struct Pool(VecDeque<Buffer>);

impl Pool {
    const BUFFERS_MAX: usize = 128;
    /// Enough for the frames of a few requests.
    const CAPACITY_MIN: usize = 512;

    /// An empty buffer that nothing else refers to, and apart from it the memory that it had.
    /// Writing to a shared buffer takes atomic operations, and to that memory none.
    #[inline]
    pub(super) fn take_apart(&mut self) -> (Buffer, Vec<u8>) {
        let Some(mut bytes) = self.0.front_mut().and_then(Arc::get_mut).map(std::mem::take) else {
            return (Buffer::default(), Vec::with_capacity(Self::CAPACITY_MIN));
        };
        bytes.clear();
        (self.0.pop_front().unwrap_or_default(), bytes)
    }

    /// `buffer` is used again once its other holders have dropped it.
    pub(super) fn give(&mut self, buffer: Buffer) {
        if self.0.len() == Self::BUFFERS_MAX {
            self.0.pop_front();
        }
        self.0.push_back(buffer);
    }

    /// A buffer for a single use.
    pub(super) fn filled(&mut self, fill: impl FnOnce(&mut Vec<u8>)) -> Buffer {
        let buffer = match self.0.front_mut().and_then(Arc::get_mut) {
            Some(bytes) => {
                bytes.clear();
                fill(bytes);
                self.0.pop_front().unwrap_or_default()
            }
            None => {
                let mut bytes = Vec::with_capacity(Self::CAPACITY_MIN);
                fill(&mut bytes);
                Arc::new(bytes)
            }
        };
        self.give(buffer.clone());
        buffer
    }
}
