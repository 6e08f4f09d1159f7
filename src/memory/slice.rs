//! Registered ranges, and the only code that reads or writes them with the CPU.

use std::any::Any;
use std::fmt;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Ordering};

use super::{DmaBuf, Kind};
use crate::wire::RegionId;

/// NCCL's LL128 protocol polls the last word of each aligned line of this many bytes.
pub(crate) const LL128_LINE: usize = 128;

/// Something that is kept only to be dropped at the right time.
type Held = Box<dyn Any + Send + Sync>;

/// A range that is registered with the rails as a whole.
#[derive(Debug)]
pub(crate) struct Memory {
    id: RegionId,
    start: usize,
    len: usize,
    kind: Kind,
    dmabuf: Option<DmaBuf>,
    owner: Option<Held>,
    /// It is an accelerator's that the rails cannot reach, and is not registered with them.
    is_staged: bool,
    /// Peers have been allowed to write to it, so it may change while it is being sent.
    open_to_peers: AtomicBool,
    /// For a registration that is kept between requests, the count of those that use it, or [`LAPSED`]. Otherwise 1.
    users: AtomicUsize,
}

/// The memory may have been freed, so its registration serves no further request.
const LAPSED: usize = usize::MAX;

impl Memory {
    /// Describes the caller's memory. Nothing may touch it without a [`Lease`].
    pub(crate) fn foreign(id: RegionId, start: *mut u8, len: usize) -> Arc<Self> {
        Self::foreign_on(Kind::Host, None, id, start, len)
    }

    /// The same, for memory that may be an accelerator's.
    pub(crate) fn foreign_on(
        kind: Kind,
        dmabuf: Option<DmaBuf>,
        id: RegionId,
        start: *mut u8,
        len: usize,
    ) -> Arc<Self> {
        Self::new(id, start, len, kind, dmabuf, None)
    }

    fn new(
        id: RegionId,
        start: *mut u8,
        len: usize,
        kind: Kind,
        dmabuf: Option<DmaBuf>,
        owner: Option<Held>,
    ) -> Arc<Self> {
        let open_to_peers = AtomicBool::new(false);
        Arc::new(Self {
            id,
            start: start.expose_provenance(),
            len,
            kind,
            dmabuf,
            owner,
            is_staged: false,
            open_to_peers,
            users: AtomicUsize::new(1),
        })
    }

    /// A lease on all of it, for the simulated fabric, which reaches memory as a NIC does: by key.
    #[cfg(all(any(test, fuzzing), not(multirail_loom)))]
    pub(crate) fn lease(self: &Arc<Self>) -> Arc<Lease> {
        assert!(self.is_owned(), "only memory that it keeps alive is safe to reach");
        Arc::new(Lease { memory: self.clone(), start: self.start, len: self.len, _registration: None })
    }

    /// Describes memory that lasts as long as `owner`.
    pub(crate) fn held(id: RegionId, start: *mut u8, len: usize, owner: Held) -> Arc<Self> {
        Self::new(id, start, len, Kind::Host, None, Some(owner))
    }

    /// Describes accelerator memory. With an `owner`, it lasts as long as that.
    pub(crate) fn on_accelerator(
        kind: Kind,
        is_staged: bool,
        id: RegionId,
        start: *mut u8,
        len: usize,
        owner: Option<Held>,
    ) -> Arc<Self> {
        let (start, open_to_peers) = (start.expose_provenance(), AtomicBool::new(false));
        Arc::new(Self {
            id,
            start,
            len,
            kind,
            dmabuf: None,
            owner,
            is_staged,
            open_to_peers,
            users: AtomicUsize::new(1),
        })
    }

    /// Counts one more request. False if the registration has lapsed.
    pub(crate) fn add_user(&self) -> bool {
        self.users.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |users| users.checked_add(1)).is_ok()
    }

    /// With no user left, its owner may free the memory although it is registered.
    pub(crate) fn remove_user(&self) {
        self.users.fetch_sub(1, Ordering::Relaxed);
    }

    /// Rules out further requests, unless one uses it now. Returns whether it has.
    pub(crate) fn lapse(&self) -> bool {
        let before = self.users.compare_exchange(0, LAPSED, Ordering::Relaxed, Ordering::Relaxed);
        matches!(before, Ok(_) | Err(LAPSED))
    }

    pub(crate) fn is_owned(&self) -> bool {
        self.owner.is_some()
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn dmabuf(&self) -> Option<&DmaBuf> {
        self.dmabuf.as_ref()
    }

    pub(crate) fn id(&self) -> RegionId {
        self.id
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

/// One holder's right to use part of a [`Memory`]. Several may share a cached registration.
#[derive(Debug)]
pub(crate) struct Lease {
    memory: Arc<Memory>,
    start: usize,
    len: usize,
    _registration: Option<Held>,
}

impl Lease {
    /// `registration` is dropped with the last slice.
    ///
    /// # Safety
    /// The range must stay valid for as long as a slice of the lease exists, and writable if it is
    /// received into. Unless it is [open to peers](Slice::open_to_peers), nothing else may write a part that is
    /// being sent, or touch one that is being received into.
    pub(crate) unsafe fn new(memory: Arc<Memory>, start: *mut u8, len: usize, registration: Option<Held>) -> Arc<Self> {
        let start = start.expose_provenance();
        assert!(start >= memory.start && len <= memory.len && start - memory.start <= memory.len - len);
        Arc::new(Self { memory, start, len, _registration: registration })
    }

    /// A lease on `bytes`, which are freed once the lease and every rail have let go.
    pub(crate) fn owned(id: RegionId, bytes: Vec<u8>) -> Arc<Self> {
        Self::owned_as(Kind::Host, id, bytes)
    }

    /// The simulation has host memory stand in for an accelerator's.
    pub(crate) fn owned_as(kind: Kind, id: RegionId, mut bytes: Vec<u8>) -> Arc<Self> {
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        let memory = Memory::new(id, start, len, kind, None, Some(Box::new(bytes)));
        Arc::new(Self { start: memory.start, memory, len, _registration: None })
    }

    pub(crate) fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    pub(crate) fn start(&self) -> usize {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn whole(self: Arc<Self>) -> Slice {
        Slice { start: self.start, len: self.len, lease: Some(self) }
    }

    /// Returns `None` if the range does not lie within the lease.
    #[inline(always)]
    pub(crate) fn slice(self: &Arc<Self>, offset: usize, len: usize) -> Option<Slice> {
        (offset.checked_add(len)? <= self.len).then(|| Slice {
            lease: Some(self.clone()),
            start: self.start + offset,
            len,
        })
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
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start)
    }

    /// The registration that holds this slice, and the slice's offset in it.
    #[inline(always)]
    pub(crate) fn place(&self) -> (RegionId, u64) {
        match &self.lease {
            Some(lease) => (lease.memory.id, (self.start - lease.memory.start) as u64),
            None => Default::default(),
        }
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
        self.cells(self.len).1[0].fetch_add(amount, Ordering::Release);
    }

    /// Returns `None` if the range does not lie within this slice.
    #[inline(always)]
    pub(crate) fn part(&self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self {
            lease: self.lease.clone(),
            start: self.start + offset,
            len,
        })
    }

    /// Whether it has bytes that only a NIC may touch.
    #[inline(always)]
    pub(crate) fn is_on_accelerator(&self) -> bool {
        self.len > 0 && self.memory().is_some_and(|memory| memory.kind != Kind::Host)
    }

    /// The same bytes as the simulation's NICs and accelerators reach them.
    #[cfg(all(any(test, fuzzing), not(multirail_loom)))]
    pub(crate) fn by_dma(&self) -> Self {
        let Some(lease) = self.lease.clone().filter(|_| self.is_on_accelerator()) else { return self.clone() };
        assert!(lease.memory.is_owned(), "only host memory that stands in for an accelerator's can be reached");
        let memory = Memory::held(lease.memory.id, self.as_ptr(), self.len, Box::new(lease));
        memory.lease().whole()
    }

    /// Call before peers may write to the slice while others read it, on the thread that will serve those reads.
    pub(crate) fn open_to_peers(&self) {
        self.memory().inspect(|memory| memory.open_to_peers.store(true, Ordering::Relaxed));
    }

    /// The bytes before the first aligned word of the first `len`, the words, and the bytes after them.
    ///
    /// They are atomics because a slice is not always ours alone. Peers may write a granted region while another
    /// reads it, and a GPU polls a receive buffer while it fills.
    #[inline(always)]
    fn cells(&self, len: usize) -> (&[AtomicU8], &[AtomicU64], &[AtomicU8]) {
        assert!(len <= self.len);
        if len == 0 {
            return Default::default();
        }
        // SAFETY: the lease keeps the range valid, and any eight bytes make a word. A relaxed load is sound on
        // read-only pages, and the lease vouches that what is received into is writable.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast::<AtomicU8>(), len).align_to() }
    }

    /// Copies the slice, which must not be on an accelerator, to `out`, which is as long.
    #[inline(always)]
    pub(crate) fn copy_to(&self, out: &mut [u8]) {
        let Some(memory) = self.memory().filter(|_| self.len > 0) else { return };
        assert!(memory.kind == Kind::Host, "the CPU must not read accelerator memory");
        if memory.open_to_peers.load(Ordering::Relaxed) {
            return self.copy_by_words(out);
        }
        // SAFETY: the lease keeps the range valid, and unwritten while it is being sent unless it is open to peers.
        out.copy_from_slice(unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) });
    }

    fn copy_by_words(&self, out: &mut [u8]) {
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
        if (self.start | bytes.len()).is_multiple_of(8) && !bytes.is_empty() {
            // SAFETY: as in `cells`, for a range that is whole words.
            store_words(unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), bytes.len() / 8) }, bytes);
        } else {
            self.fill_unaligned(bytes);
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
    fn fill_unaligned(&self, bytes: &[u8]) {
        let (head, words, tail) = self.cells(bytes.len());
        let (new_head, rest) = bytes.split_at(head.len());
        head.iter().zip(new_head).for_each(|(byte, &new)| byte.store(new, Ordering::Relaxed));
        store_words(words, rest);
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
            lease.slice(0, len + 6).unwrap().copy_by_words(&mut actual);
            assert_eq!(actual, [&[0; 3], &source[..], &[0; 3]].concat());
        }
    }

    #[test]
    fn fill_writes_exactly_what_fits_at_every_alignment() {
        let source: Vec<u8> = (1..=40).collect();
        for (offset, room, sent) in (0..9).flat_map(|a| (0..26).flat_map(move |b| [0, 7, 19, 40].map(|c| (a, b, c)))) {
            let lease = Lease::owned(RegionId(1), vec![0; 48]);
            let copied = lease.slice(offset, room).unwrap().fill_from(&source[..sent]);
            let (mut actual, mut expected) = (Vec::new(), vec![0; 48]);
            lease.slice(0, 48).unwrap().append_to(&mut actual);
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
