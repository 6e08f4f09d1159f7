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

    /// `buffer` is used again once its other holders have dropped it.
    fn give(&mut self, buffer: Buffer) {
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
