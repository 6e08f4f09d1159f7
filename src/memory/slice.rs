//! Parts of registered ranges, and the only code that reads or writes them with the CPU.

use std::fmt;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use super::{Lease, Memory};
use crate::wire::RegionId;

/// NCCL's LL128 protocol polls the last word of each aligned line of this many bytes.
pub(crate) const LL128_LINE: usize = 128;

/// Up to this many bytes are copied with no call.
const FEW_WORDS_LEN: usize = 32;

impl Lease {
    pub(crate) fn whole(self: Arc<Self>) -> Slice {
        Slice { start: self.start(), len: self.len(), lease: Some(self) }
    }

    /// Returns `None` if the range does not lie within the lease.
    #[inline(always)]
    pub(crate) fn slice(self: &Arc<Self>, offset: usize, len: usize) -> Option<Slice> {
        self.borrow_all().part(offset, len).map(SliceRef::to_slice)
    }

    /// The same for a range that is given by its address.
    #[inline(always)]
    pub(crate) fn borrow_at(self: &Arc<Self>, start: usize, len: usize) -> Option<SliceRef<'_>> {
        let room = self.len().checked_sub(start.checked_sub(self.start())?)?;
        (len <= room).then_some(SliceRef { lease: Some(self), start, len })
    }

    #[inline(always)]
    pub(crate) fn borrow_all(self: &Arc<Self>) -> SliceRef<'_> {
        SliceRef { lease: Some(self), start: self.start(), len: self.len() }
    }
}

/// A [`Slice`] that borrows its lease, for use within one call. It costs nothing to pass on or to drop.
#[derive(Clone, Copy, Default)]
pub(crate) struct SliceRef<'a> {
    lease: Option<&'a Arc<Lease>>,
    start: usize,
    len: usize,
}

impl<'a> SliceRef<'a> {
    #[inline(always)]
    pub(crate) fn to_slice(self) -> Slice {
        Slice { lease: self.lease.cloned(), start: self.start, len: self.len }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start)
    }

    /// The registration that holds it, and its offset in that.
    #[inline(always)]
    pub(crate) fn place(self) -> (RegionId, u64) {
        match self.lease.map(|lease| lease.memory()) {
            Some(memory) => (memory.id(), (self.start - memory.as_ptr().addr()) as u64),
            None => Default::default(),
        }
    }

    /// Returns `None` if the range does not lie within it.
    #[inline(always)]
    pub(crate) fn part(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self { lease: self.lease, start: self.start + offset, len })
    }

    /// Whether it has bytes that only a NIC may touch.
    #[inline(always)]
    pub(crate) fn is_on_accelerator(self) -> bool {
        self.lease.is_some_and(|lease| lease.is_on_accelerator()) && self.len > 0
    }

    /// The bytes before the first aligned word of the first `len`, the words, and the bytes after them.
    ///
    /// They are atomics because a slice is not always ours alone. Peers may write a granted region while another
    /// reads it, and a GPU polls a receive buffer while it fills.
    #[inline(always)]
    fn cells(self, len: usize) -> (&'a [AtomicU8], &'a [AtomicU64], &'a [AtomicU8]) {
        assert!(len <= self.len);
        if len == 0 {
            return Default::default();
        }
        // SAFETY: the lease keeps the range valid, and any eight bytes make a word. A relaxed load is sound on
        // read-only pages, and the lease vouches that what is received into is writable.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast::<AtomicU8>(), len).align_to() }
    }

    /// Copies its bytes, which must not be on an accelerator, to `out`, which is as long.
    #[inline(always)]
    pub(crate) fn copy_to(self, out: &mut [u8]) {
        let Some(lease) = self.lease.filter(|_| self.len > 0) else { return };
        assert!(!lease.is_on_accelerator(), "the CPU must not read accelerator memory");
        if lease.memory().open_to_peers.load(Ordering::Relaxed) {
            return self.copy_by_words(out);
        }
        // SAFETY: the lease keeps the range valid, and unwritten while it is being sent unless it is open to peers.
        out.copy_from_slice(unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) });
    }

    #[inline(never)]
    fn copy_by_words(self, out: &mut [u8]) {
        assert_eq!(out.len(), self.len);
        // SAFETY: the lease keeps the range valid, and `out` is as long and ours alone.
        if unsafe { copy_in_bulk(self.as_ptr(), out.as_mut_ptr(), self.len) } {
            return;
        }
        let (head, words, tail) = self.cells(self.len);
        let (new_head, rest) = out.split_at_mut(head.len());
        let (new_words, new_tail) = rest.as_chunks_mut::<8>();
        new_head.iter_mut().zip(head).for_each(|(new, byte)| *new = byte.load(Ordering::Relaxed));
        new_words.iter_mut().zip(words).for_each(|(new, word)| *new = word.load(Ordering::Relaxed).to_ne_bytes());
        new_tail.iter_mut().zip(tail).for_each(|(new, byte)| *new = byte.load(Ordering::Relaxed));
    }
}

/// Part of a [`Lease`], lent to the runtime. The default is empty and needs no registration.
#[derive(Clone, Default)]
pub(crate) struct Slice {
    lease: Option<Arc<Lease>>,
    start: usize,
    len: usize,
}

impl Slice {
    #[inline(always)]
    pub(crate) fn borrow(&self) -> SliceRef<'_> {
        SliceRef { lease: self.lease.as_ref(), start: self.start, len: self.len }
    }

    /// Lets go of its lease, and leaves it empty.
    #[inline(always)]
    pub(crate) fn release(&mut self) {
        self.len = 0;
        drop(self.lease.take());
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start)
    }

    /// The registration that holds this slice, and the slice's offset in it.
    #[inline(always)]
    pub(crate) fn place(&self) -> (RegionId, u64) {
        self.borrow().place()
    }

    pub(crate) fn memory(&self) -> Option<&Arc<Memory>> {
        self.lease.as_deref().map(Lease::memory)
    }

    pub(crate) fn lease(&self) -> Option<&Arc<Lease>> {
        self.lease.as_ref()
    }

    /// Whether its bytes have to go through host memory to reach the rails.
    pub(crate) fn is_staged(&self) -> bool {
        self.memory().is_some_and(|memory| memory.is_staged)
    }

    pub(crate) fn is_of(&self, lease: &Arc<Lease>) -> bool {
        self.lease.as_ref().is_some_and(|own| Arc::ptr_eq(own, lease))
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        (self.start, self.len) == (other.start, other.len) && other.lease().is_some_and(|lease| self.is_of(lease))
    }

    /// Whether it is one aligned `u64`.
    pub(crate) fn is_word(&self) -> bool {
        self.len == size_of::<u64>() && self.start.is_multiple_of(size_of::<u64>())
    }

    /// Adds to the word that it is, on the host. Whoever sees the sum sees all that this thread wrote before.
    pub(crate) fn add(&self, amount: u64) {
        assert!(self.is_word() && !self.is_on_accelerator(), "the CPU adds only to words of host memory");
        self.borrow().cells(self.len).1[0].fetch_add(amount, Ordering::Release);
    }

    /// Returns `None` if the range does not lie within this slice.
    #[inline(always)]
    pub(crate) fn part(&self, offset: usize, len: usize) -> Option<Self> {
        self.borrow().part(offset, len).map(SliceRef::to_slice)
    }

    /// Whether it has bytes that only a NIC may touch.
    #[inline(always)]
    pub(crate) fn is_on_accelerator(&self) -> bool {
        self.borrow().is_on_accelerator()
    }

    /// The same bytes as the simulation's NICs and accelerators reach them.
    #[cfg(all(any(test, fuzzing), not(multirail_loom)))]
    pub(crate) fn by_dma(&self) -> Self {
        let Some(lease) = self.lease.clone().filter(|_| self.is_on_accelerator()) else { return self.clone() };
        assert!(lease.memory().is_owned(), "only host memory that stands in for an accelerator's can be reached");
        let memory = Memory::held(lease.memory().id(), self.as_ptr(), self.len, Box::new(lease));
        memory.lease().whole()
    }

    /// Call before peers may write to the slice while others read it, on the thread that will serve those reads.
    pub(crate) fn open_to_peers(&self) {
        self.memory().inspect(|memory| memory.open_to_peers.store(true, Ordering::Relaxed));
    }

    /// Copies the slice, which must not be on an accelerator, to `out`, which is as long.
    #[inline(always)]
    pub(crate) fn copy_to(&self, out: &mut [u8]) {
        self.borrow().copy_to(out);
    }

    /// The same, to the end of `out`.
    pub(crate) fn append_to(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.resize(start + self.len, 0);
        self.copy_to(&mut out[start..]);
    }

    /// Copies as much of `bytes` as fits, and returns how much that was. The slice must not be on an accelerator.
    ///
    /// Under NCCL's LL protocols a GPU polls the buffer and takes a flag as proof of the bytes before it. LL's flag
    /// shares a word with its data, and LL128's is the last word of each line. `memcpy` would promise neither order.
    #[inline(always)]
    pub(crate) fn fill_from(&self, bytes: &[u8]) -> usize {
        assert!(bytes.is_empty() || !self.is_on_accelerator(), "the CPU must not write accelerator memory");
        let bytes = &bytes[..bytes.len().min(self.len)];
        if (self.start | bytes.len()).is_multiple_of(8) && (1..=FEW_WORDS_LEN).contains(&bytes.len()) {
            // SAFETY: as in `cells`, for a range that is whole words.
            let words = unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), bytes.len() / 8) };
            store_words(&words[..1], bytes);
            store_words(&words[1..], &bytes[8..]);
        } else {
            self.fill_in_order(bytes);
        }
        bytes.len()
    }

    /// The same, where nobody looks before all have landed.
    #[inline(always)]
    pub(crate) fn fill_in_any_order(&self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.len);
        // SAFETY: the lease keeps the range valid and writable, and `bytes` is borrowed, so it lies elsewhere.
        let is_copied = !self.is_on_accelerator() && unsafe { copy_in_bulk(bytes.as_ptr(), self.as_ptr(), len) };
        if is_copied { len } else { self.fill_from(bytes) }
    }

    #[inline(never)]
    fn fill_in_order(&self, bytes: &[u8]) {
        let (head, words, tail) = self.borrow().cells(bytes.len());
        let (new_head, rest) = bytes.split_at(head.len());
        head.iter().zip(new_head).for_each(|(byte, &new)| byte.store(new, Ordering::Relaxed));
        store_many_words(words, rest);
        tail.iter().zip(&rest[8 * words.len()..]).for_each(|(byte, &new)| byte.store(new, Ordering::Relaxed));
    }

    /// Copies as much of the first `len` bytes of `source` as fits, and returns how much that was.
    pub(crate) fn copy_from(&self, source: &Self, len: usize) -> usize {
        /// Small enough to stay in the cache.
        const PIECE: usize = 16 * 1024;
        let len = len.min(source.len).min(self.len);
        let mut bytes = Vec::with_capacity(len.min(PIECE));
        for offset in (0..len).step_by(PIECE) {
            let piece = |slice: &Self| slice.part(offset, PIECE.min(len - offset)).unwrap_or_default();
            bytes.clear();
            piece(source).append_to(&mut bytes);
            piece(self).fill_from(&bytes);
        }
        len
    }
}

/// Copies as relaxed atomic accesses to each byte would, if the CPU has a faster way to do so. Says whether it has copied.
///
/// # Safety
/// Both ranges are valid, and do not overlap.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn copy_in_bulk(from: *const u8, to: *mut u8, len: usize) -> bool {
    /// The instruction is slow to start.
    const LEN_MIN: usize = 2048;
    if len >= LEN_MIN {
        // SAFETY: the caller's promise. Unlike `memcpy`, it lets the compiler assume nothing about other writers.
        unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _,
                options(nostack, preserves_flags),
            );
        }
    }
    len >= LEN_MIN
}

/// # Safety
/// It does nothing.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn copy_in_bulk(_from: *const u8, _to: *mut u8, _len: usize) -> bool {
    false
}

#[inline(always)]
fn store_words(words: &[AtomicU64], bytes: &[u8]) {
    for (word, &new) in words.iter().zip(bytes.as_chunks::<8>().0) {
        // On x86 every store is a release, and the test would cost more than it saves.
        let is_flag = cfg!(target_arch = "x86_64") || (word.as_ptr().addr() + 8) % LL128_LINE == 0;
        word.store(u64::from_ne_bytes(new), if is_flag { Ordering::Release } else { Ordering::Relaxed });
    }
}

/// As [`store_words`], but two at a time. x86 keeps such stores in order, and tears no word of an aligned one.
#[cfg(target_arch = "x86_64")]
fn store_many_words(words: &[AtomicU64], bytes: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128};
    let (head, rest) = words.split_at((words.as_ptr().addr() / 8 % 2).min(words.len()));
    let ((lines, tail), rest_bytes) = (rest.as_chunks::<8>(), &bytes[8 * head.len()..]);
    store_words(head, bytes);
    for (line, new) in lines.iter().zip(rest_bytes.as_chunks::<64>().0) {
        // SAFETY: both are 64 bytes, and the line is aligned. The compiler can assume nothing about its other users.
        unsafe {
            let [a, b, c, d] = [0, 1, 2, 3].map(|at| _mm_loadu_si128(new.as_ptr().cast::<__m128i>().add(at)));
            std::arch::asm!(
                "movdqa [{to}], {a}", "movdqa [{to} + 16], {b}", "movdqa [{to} + 32], {c}", "movdqa [{to} + 48], {d}",
                to = in(reg) line.as_ptr(), a = in(xmm_reg) a, b = in(xmm_reg) b, c = in(xmm_reg) c, d = in(xmm_reg) d,
                options(nostack, preserves_flags),
            );
        }
    }
    store_words(tail, &rest_bytes[64 * lines.len()..]);
}

#[cfg(not(target_arch = "x86_64"))]
use store_words as store_many_words;

impl fmt::Debug for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (region, offset) = self.place();
        write!(f, "region {}[{offset}..+{}]", region.0, self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_and_long_copies_in_any_order_move_exactly_their_bytes() {
        for len in [1, 2047, 2048, 5001] {
            let (source, lease) =
                (Vec::from_iter((0..len).map(|at| at as u8 | 1)), Lease::owned(RegionId(1), vec![0; len + 6]));
            lease.slice(3, len).unwrap().fill_in_any_order(&source);
            let mut actual = vec![9; len + 6];
            lease.borrow_all().copy_by_words(&mut actual);
            assert_eq!(actual, [&[0; 3], &source[..], &[0; 3]].concat());
        }
    }

    #[test]
    fn fill_writes_exactly_what_fits_at_every_alignment() {
        let source: Vec<u8> = (1..=200).collect();
        for (offset, room, sent) in (0..17).flat_map(|a| (0..170).flat_map(move |b| [0, 7, 19, 200].map(|c| (a, b, c))))
        {
            let lease = Lease::owned(RegionId(1), vec![0; 192]);
            let copied = lease.slice(offset, room).unwrap().fill_from(&source[..sent]);
            let (mut actual, mut expected) = (Vec::new(), vec![0; 192]);
            lease.slice(0, 192).unwrap().append_to(&mut actual);
            expected[offset..offset + copied].copy_from_slice(&source[..copied]);
            assert_eq!((copied, actual), (room.min(sent), expected));
        }
    }

    #[test]
    fn append_copies_exactly_a_slice_that_is_open_to_peers_at_every_alignment() {
        let bytes: Vec<u8> = (1..=48).collect();
        let lease = Lease::owned(RegionId(1), bytes.clone());
        lease.clone().whole().open_to_peers();
        for (offset, len) in (0..9).flat_map(|offset| (0..26).map(move |len| (offset, len))) {
            let mut out = vec![0];
            lease.slice(offset, len).unwrap().append_to(&mut out);
            assert_eq!(out, [&[0], &bytes[offset..offset + len]].concat());
        }
    }

    #[test]
    fn ranges_outside_the_lease_are_refused() {
        let lease = Lease::owned(RegionId(1), vec![0; 16]);
        assert!(lease.slice(9, 8).is_none() && lease.slice(usize::MAX, 2).is_none());
        assert!(lease.slice(8, 8).unwrap().part(1, 8).is_none());
    }
}
