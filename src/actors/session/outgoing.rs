//! The packets of a session that are not acked yet. Each is built once, in the buffer that it leaves from.

use crate::actors::time::Time;
use crate::wire::{Header, PACKET_MAX, PACKET_MEDIUM};

/// The most buffers of each size that a device keeps for its sessions to share.
const SPARES_MAX: usize = 128;
/// Enough for the frames of a few requests.
const SMALL: usize = 512;
/// The capacities of buffers. Only the pages that a packet has used take memory.
const SIZES: [usize; 3] = [SMALL, PACKET_MEDIUM, PACKET_MAX];
/// How many buffers of a size are made first.
const BATCH_MIN: usize = 16;
/// A ring that has grown beyond this is freed when it empties.
const PLACES_KEPT_MAX: usize = 128;

/// Buffers that no session holds.
///
/// They come in fixed sizes, so that none ever has to grow, and their number doubles when they run out. So steady
/// traffic soon stops allocating, even on a busy machine whose stalls set new records.
#[derive(Default)]
pub(in crate::actors) struct SpareBuffers([Stock; SIZES.len()]);

#[derive(Default)]
struct Stock {
    /// The last one in is the first one out, since it may still be in the cache.
    free: Vec<Vec<u8>>,
    made: usize,
}

impl SpareBuffers {
    fn take(&mut self, len: usize) -> Vec<u8> {
        let size = SIZES.partition_point(|&size| size < len);
        let Stock { free, made } = &mut self.0[size];
        if free.is_empty() {
            free.reserve(SPARES_MAX);
            free.resize_with((*made).clamp(BATCH_MIN, SPARES_MAX), || Vec::with_capacity(SIZES[size]));
            *made += free.len();
        }
        free.pop().unwrap_or_default()
    }

    fn give(&mut self, buffer: Vec<u8>) {
        let free = SIZES.iter().position(|&size| size == buffer.capacity()).map(|size| &mut self.0[size].free);
        if let Some(free) = free.filter(|free| free.len() < SPARES_MAX) {
            free.push(buffer);
        }
    }
}

#[derive(Default)]
pub(super) struct Packet {
    /// Empty in a place that has none.
    buffer: Vec<u8>,
    /// How much of that it uses: room for the header, and then frames.
    len: usize,
    pub(super) sent_at: Time,
    pub(super) way: Way,
}

/// Which path a packet takes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::actors) enum Way {
    /// The one that carries the session.
    #[default]
    Control,
    Any,
    /// It could take any, and has left on this one.
    Spread(u8),
}

impl Packet {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn bytes(&mut self) -> &mut [u8] {
        &mut self.buffer[..self.len]
    }

    #[inline(always)]
    pub(super) fn parts(&mut self) -> (&mut [u8], &mut Way) {
        (&mut self.buffer[..self.len], &mut self.way)
    }

    /// Makes it longer, and returns the new bytes to be filled.
    #[inline(always)]
    pub(super) fn extend(&mut self, count: usize, spares: &mut SpareBuffers) -> &mut [u8] {
        let (start, end) = (self.len, self.len + count);
        if end > self.buffer.len() {
            self.make_room(end, spares);
        }
        self.len = end;
        &mut self.buffer[start..end]
    }

    #[cold]
    fn make_room(&mut self, len: usize, spares: &mut SpareBuffers) {
        let usable = |buffer: &Vec<u8>| (2 * len).max(SMALL).min(buffer.capacity()).max(len).max(buffer.len());
        if self.buffer.capacity() < len {
            let old = std::mem::replace(&mut self.buffer, spares.take(len));
            self.buffer.resize(usable(&self.buffer), 0);
            let used = self.len.min(old.len());
            self.buffer[..used].copy_from_slice(&old[..used]);
            spares.give(old);
        }
        self.buffer.resize(usable(&self.buffer), 0);
    }
}

/// A ring whose places keep their buffers, so that an ack only moves its start.
#[derive(Default)]
pub(super) struct Outgoing {
    /// Its length is zero or a power of two.
    places: Vec<Packet>,
    first: usize,
    len: usize,
    /// The place of the newest, unless there is none.
    last: usize,
}

impl Outgoing {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn place(&self, index: usize) -> usize {
        (self.first + index) & self.places.len().wrapping_sub(1)
    }

    pub(super) fn oldest(&self) -> Option<&Packet> {
        (self.len > 0).then(|| &self.places[self.first])
    }

    /// Counted from the oldest.
    #[inline(always)]
    pub(super) fn get(&mut self, index: usize) -> &mut Packet {
        let place = self.place(index);
        &mut self.places[place]
    }

    /// There must be one.
    #[inline(always)]
    pub(super) fn newest(&mut self) -> &mut Packet {
        &mut self.places[self.last]
    }

    /// Adds a packet that has no frames yet.
    #[inline(always)]
    pub(super) fn begin(&mut self) -> &mut Packet {
        if self.len == self.places.len() {
            self.grow();
        }
        (self.last, self.len) = (self.place(self.len), self.len + 1);
        let packet = self.newest();
        (packet.len, packet.way) = (Header::LEN, Way::Control);
        packet
    }

    #[cold]
    fn grow(&mut self) {
        self.places.rotate_left(std::mem::take(&mut self.first));
        self.places.resize_with((4 * self.len).max(1), Packet::default);
    }

    /// An empty ring starts again at its first place, so that light traffic uses few buffers.
    #[inline(always)]
    pub(super) fn drop_oldest(&mut self, count: usize) {
        self.len -= count;
        self.first = if self.len == 0 { 0 } else { self.place(count) };
    }

    /// Gives up the buffers that hold no packet.
    pub(super) fn trim(&mut self, spares: &mut SpareBuffers) {
        for index in (self.len..self.places.len()).rev() {
            spares.give(std::mem::take(&mut self.get(index).buffer));
        }
        if self.len == 0 && self.places.len() > PLACES_KEPT_MAX {
            self.places = Vec::new();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn packets_keep_their_order_and_bytes_as_the_ring_wraps_grows_and_is_trimmed() {
        let (mut ring, mut model, spares) = (Outgoing::default(), VecDeque::new(), &mut SpareBuffers::default());
        let mut random = fastrand::Rng::with_seed(1);
        for number in 0..20_000u32 {
            match random.u8(..100) {
                0 => ring.trim(spares),
                1..4 => ring.drop_oldest(model.drain(..random.usize(..=model.len())).count()),
                _ => {
                    let packet = ring.begin();
                    packet.extend(4, spares).copy_from_slice(&number.to_le_bytes());
                    packet.extend(random.usize(..2 * SMALL), spares).fill(0xff);
                    model.push_back(number);
                }
            }
            assert_eq!(ring.len(), model.len());
            assert!((0..model.len()).all(|at| ring.get(at).bytes()[Header::LEN..][..4] == model[at].to_le_bytes()));
        }
        ring.drop_oldest(ring.len());
        ring.trim(spares);
        assert!(ring.places.iter().all(|place| place.buffer.capacity() == 0));
        assert!(spares.0.iter().all(|stock| stock.free.len() <= SPARES_MAX));
    }
}
