//! A slice that has one holder, who may therefore see it as plain bytes.

use super::{Slice, SliceRef};

pub(crate) struct Exclusive(Slice);

impl Exclusive {
    /// # Safety
    /// The bytes are initialised, and from now on nothing else touches them.
    pub(crate) unsafe fn new(slice: Slice) -> Self {
        Self(slice)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn split_off(&mut self, at: usize) -> Self {
        let len = self.len();
        let parts = self.0.part(0, at).zip(self.0.part(at, len.saturating_sub(at)));
        let (head, tail) = parts.unwrap_or_else(|| panic!("cannot split a region of {len} bytes at {at}"));
        self.0 = head;
        Self(tail)
    }

    /// # Safety
    /// While the result or a part of it may be written through, `self` is not seen as bytes at all;
    /// while it may be read through, `self` is not seen as mutable bytes.
    #[inline]
    pub(crate) unsafe fn lend(&self, offset: usize, len: usize) -> Option<SliceRef<'_>> {
        self.0.borrow().part(offset, len)
    }
}

impl AsRef<[u8]> for Exclusive {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        if self.len() == 0 {
            return &[];
        }
        // SAFETY: the slice keeps the bytes alive, and `new` and `lend` promise that nothing writes them.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.len()) }
    }
}

impl AsMut<[u8]> for Exclusive {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        if self.len() == 0 {
            return &mut [];
        }
        // SAFETY: the slice keeps the bytes alive, and `new` and `lend` promise that nothing else uses them.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr(), self.len()) }
    }
}
