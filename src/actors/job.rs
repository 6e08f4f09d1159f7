//! A send or receive, from the caller's hand to its completion.

use std::sync::Arc;

use crate::error::Error;
use crate::memory::Slice;
use crate::slot::Promise;
use crate::wire::Tag;

/// The most buffers in one grouped receive.
pub(crate) const GROUP_MAX: usize = 8;

/// What each part of a request moved.
pub(crate) type Sizes = [Size; GROUP_MAX];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Size {
    /// The bytes that reached the receive buffer. For a send, the same as `total`.
    pub(crate) len: usize,
    /// The length of the message. More than `len` if it was truncated.
    pub(crate) total: usize,
}

/// One buffer of a request.
// Fields drop in this order, so a caller that sees its request done finds the buffer free.
#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) buffer: Slice,
    pub(crate) tag: Tag,
    /// The caller counts the clones of this to know how many jobs its stream has.
    pub(crate) ticket: Arc<()>,
    pub(crate) part: u8,
    pub(crate) promise: Promise<Sizes>,
}

impl Job {
    /// Completes a receive of a message of `total` bytes.
    pub(super) fn received(self, total: usize) {
        let (part, size) = (usize::from(self.part), Size { len: total.min(self.buffer.len()), total });
        self.release().keep_with(|sizes| sizes[part] = size);
    }

    pub(super) fn sent(self) {
        let total = self.buffer.len();
        self.received(total);
    }

    pub(super) fn fail(self, error: &Error) {
        self.release().fail(error.clone());
    }

    fn release(self) -> Promise<Sizes> {
        drop((self.buffer, self.ticket));
        self.promise
    }
}
