//! The packets of a session that are not acked yet. Each is built once, in the buffer that it leaves from.

use std::sync::Arc;

use crate::actors::message::{Rails, TargetId};
use crate::actors::time::Time;
use crate::hint::likely;
use crate::wire::{Header, PACKET_MAX, PACKET_MEDIUM, RailId};

/// The most buffers of each size that a device keeps for its sessions to share.
const SPARES_MAX: usize = 128;
/// Enough for the frames of a few requests.
const SMALL: usize = 512;
/// The capacities of buffers. Only the pages that a packet has used take memory.
const SIZES: [usize; 3] = [SMALL, PACKET_MEDIUM, PACKET_MAX];
/// From this length, lending a packet to its rail takes less time than copying it.
const LENT_MIN: usize = 4 << 10;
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
pub(in crate::actors) struct Packet {
    /// Empty in a place that has none, and while it is lent.
    buffer: Vec<u8>,
    /// Holds the buffer while a provider may be reading it, so that nothing changes it meanwhile.
    lent: Arc<Vec<u8>>,
    /// How much of that it uses: room for the header, and then frames.
    len: usize,
    pub(super) sent_at: Time,
    pub(in crate::actors) way: Way,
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

    /// One that has left must be taken back first.
    #[inline(always)]
    pub(in crate::actors) fn bytes(&mut self) -> &mut [u8] {
        &mut self.buffer[..self.len]
    }

    /// Returns whether the rail has taken it.
    #[inline(always)]
    pub(in crate::actors) fn try_send(&mut self, rail: RailId, to: TargetId, rails: &mut impl Rails) -> bool {
        if likely(self.len < LENT_MIN) {
            rails.try_packet(rail, to, self.bytes())
        } else {
            self.try_lend(rail, to, rails)
        }
    }

    #[inline(never)]
    fn try_lend(&mut self, rail: RailId, to: TargetId, rails: &mut impl Rails) -> bool {
        std::mem::swap(&mut self.buffer, Arc::make_mut(&mut self.lent));
        let is_sent = rails.try_lent_packet(rail, to, &self.lent, self.len);
        if !is_sent {
            self.take_back();
        }
        is_sent
    }

    /// Ends a loan. If the provider still has the buffer, it keeps that one, and the packet goes on in a copy.
    pub(super) fn take_back(&mut self) {
        if !self.lent.is_empty() {
            self.buffer = std::mem::take(Arc::make_mut(&mut self.lent));
        }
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
        self.take_back();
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
            let packet = self.get(index);
            packet.take_back();
            spares.give(std::mem::take(&mut packet.buffer));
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
    use crate::actors::message::DirectWrite;
    use crate::wire::PeerId;

    /// A provider whose socket is stuck, so that it keeps what it is lent.
    impl Rails for Vec<Arc<Vec<u8>>> {
        fn try_packet(&mut self, _: RailId, _: TargetId, _: &[u8]) -> bool {
            false
        }

        fn try_lent_packet(&mut self, _: RailId, _: TargetId, buffer: &Arc<Vec<u8>>, _: usize) -> bool {
            self.push(buffer.clone());
            self.len() < 3
        }

        fn try_write(&mut self, _: RailId, _: &DirectWrite) -> bool {
            false
        }
    }

    #[test]
    fn a_packet_that_a_provider_still_reads_stays_as_it_was_when_it_is_repeated_or_its_place_is_used_again() {
        let (mut ring, mut held, spares) =
            (Outgoing::default(), Vec::<Arc<Vec<u8>>>::new(), &mut SpareBuffers::default());
        let to = TargetId { peer: PeerId(0), rail: RailId::default(), route: None };
        for byte in 1..=3 {
            let packet = ring.begin();
            packet.extend(LENT_MIN, spares).fill(byte);
            assert_eq!(packet.try_send(to.rail, to, &mut held), byte < 3);
            if byte == 2 {
                packet.take_back();
            }
            // The second is repeated, and the third was refused.
            if byte > 1 {
                assert_eq!(packet.bytes()[Header::LEN..], [byte; LENT_MIN]);
                packet.bytes().fill(0);
            }
            ring.drop_oldest(1);
        }
        assert!(held.iter().zip(1..).all(|(buffer, byte)| buffer[Header::LEN..][..LENT_MIN] == [byte; LENT_MIN]));
    }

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
