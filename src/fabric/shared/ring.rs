//! The two ends of a ring, which carries records once and in order.
//!
//! Each record has a slot. Bytes that do not fit there lie in one piece in a larger area, at a place that both ends
//! work out alike. The two sides are processes of one user, and trust each other to keep off what is not theirs.

use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use super::segment::{BYTES, INLINE, Presence, Ring, SLOTS, Segment, Slot};
use crate::wire::{Notice, PACKET_MAX};

/// A slot's header has the record's number, counted from 1, in its high half. Its low half is the length, and this bit.
const IS_CHUNK: u32 = 1 << 31;
const CACHE_LINE: u64 = 64;
/// The reader gives bytes back, and wakes the writer, once it has taken so much. A writer that has no room has more than this in the ring.
const GIVE_BACK: Position = Position { records: SLOTS as u64 / 4, bytes: 16 << 10 };
const _: () = assert!(2 * PACKET_MAX + (GIVE_BACK.bytes as usize) < BYTES);

/// What a ring carries.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    /// The body of a packet.
    Frames(&'a [u8]),
    /// Part of a large message, for this offset of an advertised receive.
    Chunk { slot: Notice, offset: u64, bytes: &'a [u8] },
}

/// Counted from the ring's start.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    records: u64,
    bytes: u64,
}

impl Position {
    /// Where `len` more bytes start, and the count after them.
    #[inline(always)]
    fn place(self, len: usize) -> (usize, u64) {
        let wraps = self.bytes as usize % BYTES + len > BYTES;
        let start = if wraps { self.bytes.next_multiple_of(BYTES as u64) } else { self.bytes };
        (start as usize % BYTES, start + (len as u64).next_multiple_of(CACHE_LINE))
    }
}

/// One ring, and what keeps it mapped.
struct Mapped {
    ring: NonNull<Ring>,
    segment: Arc<Segment>,
}

// SAFETY: it stands for a reference into the segment, which threads may share.
unsafe impl Send for Mapped {}

impl Deref for Mapped {
    type Target = Ring;

    #[inline(always)]
    fn deref(&self) -> &Ring {
        // SAFETY: the segment keeps it mapped.
        unsafe { self.ring.as_ref() }
    }
}

impl Mapped {
    #[inline(always)]
    fn slot(&self, at: Position) -> &Slot {
        &self.slots[at.records as usize % SLOTS]
    }

    #[inline(always)]
    fn area(&self, start: usize) -> *mut u8 {
        self.bytes.get().cast::<u8>().wrapping_add(start)
    }

    /// Follows a store that the peer may be waiting for. The fence pairs with that of [`announce_sleep`]: either the
    /// peer sees the store, or this sees it sleeping.
    #[inline(always)]
    fn wake_if(&self, sleeps: &AtomicBool) {
        fence(SeqCst);
        if sleeps.load(Relaxed) && sleeps.swap(false, Relaxed) {
            self.segment.wake_peer();
        }
    }
}

fn announce_sleep(sleeps: &AtomicBool) {
    if !sleeps.load(Relaxed) {
        sleeps.store(true, Relaxed);
    }
    fence(SeqCst);
}

/// Joins the channel as side 0, which has made it, or as side 1.
pub(super) fn join(segment: Segment, side: usize) -> (Reader, Writer) {
    let segment = Arc::new(segment);
    let mapped = |index| Mapped { ring: segment.ring(index).into(), segment: segment.clone() };
    let (at, given_back, taken, taken_when_full, is_joined) = Default::default();
    let writer = Writer { ring: mapped(side), peer_ring: mapped(1 - side), at, taken, taken_when_full, is_joined };
    writer.ring.flags.presence.store(Presence::Joined as u8, Release);
    (Reader { ring: mapped(1 - side), at, given_back }, writer)
}

pub(crate) struct Writer {
    ring: Mapped,
    peer_ring: Mapped,
    at: Position,
    /// What the reader had given back when that was last looked at.
    taken: Position,
    /// The same when a wait for room began.
    taken_when_full: Position,
    is_joined: bool,
}

impl Writer {
    /// Whether the peer has joined the channel, now or earlier.
    #[inline(always)]
    pub(crate) fn is_joined(&mut self) -> bool {
        if !self.is_joined {
            self.is_joined = self.peer().0 != Presence::Absent;
        }
        self.is_joined
    }

    /// With the ack that the peer gave to [`Self::close`], or 0.
    #[cold]
    pub(crate) fn peer(&self) -> (Presence, u64) {
        let flags = &self.peer_ring.flags;
        let all = [Presence::Absent, Presence::Joined, Presence::Exited];
        (
            all.get(usize::from(flags.presence.load(Acquire))).copied().unwrap_or(Presence::Left),
            flags.last_ack.load(Relaxed),
        )
    }

    /// What has been written stays for the peer to read.
    pub(crate) fn close(&self, why: Presence, ack: u64) {
        if self.ring.flags.presence.load(Relaxed) == Presence::Joined as u8 {
            self.ring.flags.last_ack.store(ack, Relaxed);
            self.ring.flags.presence.store(why as u8, Release);
            self.ring.segment.hang_up();
        }
    }

    fn latest_taken(&self) -> Position {
        Position { records: self.ring.taken.records.load(Acquire), bytes: self.ring.taken.bytes.load(Acquire) }
    }

    /// How many records have been written, and how many of them read.
    #[inline(always)]
    pub(crate) fn written(&self) -> u64 {
        self.at.records
    }

    pub(crate) fn read(&self) -> u64 {
        self.ring.taken.records.load(Acquire)
    }

    /// Follows a write that has found no room.
    pub(crate) fn await_room(&mut self) {
        self.taken_when_full = self.taken;
    }

    /// Since [`Self::await_room`], whatever has been written meanwhile.
    pub(crate) fn has_gained_room(&self) -> bool {
        self.latest_taken() != self.taken_when_full
    }

    /// Counts the room that the reader has given back. That costs a cache miss, so writing does not do it.
    pub(crate) fn refresh(&mut self) {
        self.taken = self.latest_taken();
    }

    /// Has the reader wake this side when it gives room back. False if it has done that already.
    pub(crate) fn may_sleep(&self) -> bool {
        announce_sleep(&self.ring.flags.writer_sleeps);
        !self.has_gained_room()
    }

    /// Follows each run of writes.
    #[inline(always)]
    pub(crate) fn wake_reader(&self) {
        self.ring.wake_if(&self.ring.flags.reader_sleeps);
    }

    /// False if there is no room.
    #[inline(always)]
    pub(crate) fn write_frames(&mut self, frames: &[u8]) -> bool {
        match frames.len() {
            len @ ..=INLINE => self.write(len as u32, 0, |inline, _| inline[..len].copy_from_slice(frames)),
            len => self.write(len as u32, len, |_, bytes| bytes.copy_from_slice(frames)),
        }
    }

    /// `fill` is given the `len` bytes to write. False if there is no room.
    pub(crate) fn write_chunk(&mut self, slot: Notice, offset: u64, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.write(len as u32 | IS_CHUNK, len, |inline, bytes| {
            fill(bytes);
            inline[..8].copy_from_slice(&offset.to_le_bytes());
            inline[8..12].copy_from_slice(&slot.0.to_le_bytes());
        })
    }

    #[inline(always)]
    fn write(&mut self, label: u32, len: usize, fill: impl FnOnce(&mut [u8; INLINE], &mut [u8])) -> bool {
        assert!(len <= PACKET_MAX);
        let (start, bytes) = self.at.place(len);
        let next = Position { records: self.at.records + 1, bytes };
        if next.records - self.taken.records > SLOTS as u64 || next.bytes - self.taken.bytes > BYTES as u64 {
            return false;
        }
        let slot = self.ring.slot(self.at);
        // SAFETY: both lie within the ring. The reader has given them back, and looks at neither before the header.
        unsafe { fill(&mut *slot.inline.get(), std::slice::from_raw_parts_mut(self.ring.area(start), len)) };
        slot.header.store(next.records << 32 | u64::from(label), Release);
        self.at = next;
        true
    }
}

pub(crate) struct Reader {
    ring: Mapped,
    at: Position,
    given_back: Position,
}

impl Reader {
    pub(super) fn socket(&self) -> &OwnedFd {
        &self.ring.segment.socket
    }

    /// The low half of the next record's header, if that has come.
    #[inline(always)]
    fn label(&self) -> Option<u32> {
        let header = self.ring.slot(self.at).header.load(Acquire);
        ((header >> 32) as u32 == (self.at.records + 1) as u32).then_some(header as u32)
    }

    #[inline(always)]
    pub(crate) fn has_record(&self) -> bool {
        self.label().is_some()
    }

    /// Has the writer wake this side at its next record. False if there is one already.
    pub(crate) fn may_sleep(&self) -> bool {
        announce_sleep(&self.ring.flags.reader_sleeps);
        !self.has_record()
    }

    /// Gives `take` the records that have come, but no more than one ring's worth, however fast the writer is.
    /// Returns false if one cannot be read.
    #[inline(always)]
    pub(crate) fn read(&mut self, mut take: impl FnMut(Record<'_>)) -> bool {
        let first = self.at;
        while let Some(label) = self.label() {
            let len = (label & !IS_CHUNK) as usize;
            // SAFETY: the header has come, so the writer keeps off the slot until it is given back.
            let inline = unsafe { &*self.ring.slot(self.at).inline.get() };
            let bytes = if label as usize <= INLINE {
                &inline[..len]
            } else if len <= PACKET_MAX {
                let start;
                (start, self.at.bytes) = self.at.place(len);
                // SAFETY: the same holds for the bytes, which `place` puts within the ring.
                unsafe { std::slice::from_raw_parts(self.ring.area(start), len) }
            } else {
                return false;
            };
            take(if label & IS_CHUNK == 0 { Record::Frames(bytes) } else { chunk(inline, bytes) });
            self.at.records += 1;
            if self.at.records - self.given_back.records >= GIVE_BACK.records
                || self.at.bytes - self.given_back.bytes >= GIVE_BACK.bytes
            {
                self.give_back();
                if self.at.records - first.records >= SLOTS as u64 || self.at.bytes - first.bytes >= BYTES as u64 {
                    break;
                }
            }
        }
        self.ring.taken.records.store(self.at.records, Release);
        true
    }

    #[inline(never)]
    fn give_back(&mut self) {
        self.given_back = self.at;
        self.ring.taken.records.store(self.at.records, Release);
        self.ring.taken.bytes.store(self.at.bytes, Release);
        self.ring.wake_if(&self.ring.flags.writer_sleeps);
    }
}

fn chunk<'a>(inline: &[u8; INLINE], bytes: &'a [u8]) -> Record<'a> {
    let [offset, slot] = [0, 1].map(|word| u64::from_le_bytes(inline.as_chunks().0[word]));
    Record::Chunk { slot: Notice(slot as u32), offset, bytes }
}
