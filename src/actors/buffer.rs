//! Packet bodies that actors share, recycled so that steady traffic allocates nothing.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

pub(crate) type Buffer = Arc<Vec<u8>>;

/// Part of a received packet.
#[derive(Debug)]
pub(crate) struct Chunk {
    pub(super) buffer: Buffer,
    pub(super) range: Range<usize>,
}

impl Chunk {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }

    /// `range` is relative to this chunk.
    pub(super) fn part(&self, range: Range<usize>) -> Self {
        Self { buffer: self.buffer.clone(), range: self.range.start + range.start..self.range.start + range.end }
    }
}

/// Buffers that are free, or soon will be, oldest first.
#[derive(Default)]
pub(super) struct Pool(VecDeque<Buffer>);

impl Pool {
    const BUFFERS_MAX: usize = 128;

    /// An empty buffer that nothing else refers to.
    pub(super) fn take(&mut self) -> Buffer {
        if let Some(bytes) = self.0.front_mut().and_then(Arc::get_mut) {
            bytes.clear();
            return self.0.pop_front().unwrap_or_default();
        }
        Buffer::default()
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
        let mut buffer = self.take();
        fill(Arc::make_mut(&mut buffer));
        self.give(buffer.clone());
        buffer
    }
}
