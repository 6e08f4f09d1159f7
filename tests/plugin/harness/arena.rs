//! Message buffers with guards between them, and the bytes that messages hold.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use super::{KIB, MIB, Pointer, Vendor};

/// Odd, so that slots come at every alignment.
const GUARD: usize = 131;
const PAGE: usize = 4 * KIB;
static BLANK: [u8; PAGE] = [0xe1; PAGE];

/// Each page of a message is its own window on this, so that filling and checking run at the speed of a copy.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; MIB + PAGE];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

/// The same in every rank.
pub(super) fn hash(value: impl Hash) -> usize {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish() as usize
}

fn content(seed: usize, page: usize, len: usize) -> &'static [u8] {
    &NOISE[hash((seed, page)) % MIB..][..len]
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.chunks(PAGE).all(|page| page == &BLANK[..page.len()])
}

fn blank(bytes: &mut [u8]) {
    bytes.fill(BLANK[0]);
}

/// A mapping of equal slots. Whatever holds no message is blank, so a stray or late write shows.
pub(crate) struct Arena {
    pub(crate) start: Pointer,
    pub(crate) len: usize,
    room: usize,
    /// Where the CPU finds the bytes. Apart from `start` on an accelerator.
    view: Pointer,
    /// For `regMr`.
    pub(crate) pointer_kind: i32,
}

impl Arena {
    pub(crate) fn new(slots: usize, room: usize) -> Self {
        Self::on(None, slots, room)
    }

    /// On the vendor's accelerator, if there is one.
    pub(crate) fn on(vendor: Option<Vendor>, slots: usize, room: usize) -> Self {
        let len = slots * (room + GUARD) + GUARD;
        let on_host = || {
            let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            // SAFETY: a new mapping, wherever there is room.
            let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
            assert_ne!(start, libc::MAP_FAILED, "cannot map {len} bytes");
            (Pointer(start as usize), Pointer(start as usize))
        };
        let (start, view) = vendor.map_or_else(on_host, |vendor| vendor.allocate(len));
        let mut arena = Self { start, len, room, view, pointer_kind: vendor.map_or(1, |vendor| vendor.pointer_kind) };
        arena.blank_all();
        arena
    }

    pub(crate) fn slot(&self, slot: usize) -> Pointer {
        Pointer(self.start.0 + GUARD + slot * (self.room + GUARD))
    }

    pub(crate) fn fill(&mut self, slot: usize, len: usize, seed: usize) {
        for (page, bytes) in self.bytes(self.slot(slot), len).chunks_mut(PAGE).enumerate() {
            bytes.copy_from_slice(content(seed, page, bytes.len()));
        }
    }

    /// Checks that the slot holds exactly this message, between intact guards.
    pub(crate) fn check(&mut self, slot: usize, len: usize, seed: usize) -> Result<(), String> {
        let bytes = self.bytes(Pointer(self.slot(slot).0 - GUARD), self.room + 2 * GUARD);
        let (before, rest) = bytes.split_at(GUARD);
        let (message, after) = rest.split_at(len);
        for (page, bytes) in message.chunks(PAGE).enumerate() {
            let expected = content(seed, page, bytes.len());
            if bytes != expected {
                let good = bytes.iter().zip(expected).take_while(|(a, b)| a == b).count();
                return Err(format!("is wrong at byte {} of {len}", page * PAGE + good));
            }
        }
        (is_blank(before) && is_blank(after)).then_some(()).ok_or_else(|| format!("overran its {len} bytes"))
    }

    pub(crate) fn copy(&mut self, slot: usize, len: usize) -> Vec<u8> {
        self.bytes(self.slot(slot), len).to_vec()
    }

    /// What signals have added to one of its first words, which began blank.
    pub(crate) fn added_to_word(&self, word: usize) -> u64 {
        assert!(8 * word + 8 <= self.len);
        // SAFETY: the word is in the mapping, and aligned.
        let word = unsafe { AtomicU64::from_ptr((self.view.0 + 8 * word) as *mut u64) };
        word.load(Ordering::Acquire).wrapping_sub(u64::from_ne_bytes([BLANK[0]; 8]))
    }

    pub(super) fn blank(&mut self, slot: usize, len: usize) {
        blank(self.bytes(self.slot(slot), len));
    }

    pub(super) fn slot_is_blank(&mut self, slot: usize) -> bool {
        is_blank(self.bytes(self.slot(slot), self.room))
    }

    pub(crate) fn blank_all(&mut self) {
        blank(self.bytes(self.start, self.len));
    }

    pub(crate) fn is_blank(&mut self) -> bool {
        is_blank(self.bytes(self.start, self.len))
    }

    /// From now on, touching the arena is a crash.
    pub(crate) fn forbid(&mut self) {
        // SAFETY: the mapping is ours.
        assert_eq!(unsafe { libc::mprotect(self.start.0 as _, self.len, libc::PROT_NONE) }, 0);
    }

    fn bytes(&mut self, start: Pointer, len: usize) -> &mut [u8] {
        assert!(start.0 >= self.start.0 && start.0 + len <= self.start.0 + self.len);
        // SAFETY: the range is in the mapping, and callers keep off the slots that the plugin has.
        unsafe { slice::from_raw_parts_mut((self.view.0 + (start.0 - self.start.0)) as *mut u8, len) }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // An accelerator's memory stays, so that its addresses are not taken for the host's.
        if self.view == self.start {
            // SAFETY: the mapping is ours, and has been deregistered.
            unsafe { libc::munmap(self.start.0 as _, self.len) };
        }
    }
}
