//! The names that peers use for things, each a type of its own.

use super::RAILS_MAX;
use super::codec::{Field, Out, fields};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($int:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub(crate) struct $name(pub(crate) $int);
        fields!($name { 0 });
    )*};
}

ids! {
    /// Random, and new each time that a device is opened.
    Incarnation([u8; 8]);
    /// One device's name for its session with a peer. Counts up from 1; 0 is "not known yet".
    PeerId(u32);
    /// Random, so that a handle cannot reach a later listener.
    ListenerId([u8; 8]);
    /// Random, so that a token cannot be guessed, nor reach a later grant.
    GrantId([u8; 8]);
    /// One end of a stream. Used again only after both ends have sent `Close`.
    StreamId(u16);
    /// How many times an endpoint of a rail has been replaced.
    Epoch(u32);
    /// Names a registration. A device never uses one twice.
    RegionId(u64);
    /// A send goes to the oldest receive on its stream that has the same tag.
    Tag(u32);
    /// The 32 bits that arrive with a stripe: stream (16), slot (8), generation (1), ends (1), stripe (6).
    Notice(u32);
}

impl RegionId {
    /// No registration has it.
    pub(crate) const NONE: Self = Self(0);
}

impl Notice {
    /// The most receives that a stream may have advertised.
    pub(crate) const SLOTS: usize = 256;

    /// How far a transfer may run ahead of its oldest stripe that has not landed. Half of what
    /// the stripe field can count, so that a repeat is told from a new stripe.
    pub(crate) const STRIPE_WINDOW: u64 = 32;

    /// Names a slot. Its `generation` differs from that of its last use.
    pub(crate) fn new(stream: StreamId, slot: u8, generation: bool) -> Self {
        Self(u32::from(stream.0) << 16 | u32::from(slot) << 8 | u32::from(generation) << 7)
    }

    pub(crate) fn generation(self) -> bool {
        self.0 & 128 != 0
    }

    pub(crate) fn stream(self) -> StreamId {
        StreamId((self.0 >> 16) as u16)
    }

    pub(crate) fn slot(self) -> usize {
        usize::from((self.0 >> 8) as u8)
    }

    /// What the advert called this stripe's slot.
    pub(crate) fn slot_name(self) -> Self {
        Self(self.0 & !127)
    }

    /// Names a stripe of this slot. It `ends` its message if it is the last, and the receiver can tell the length.
    pub(crate) fn with_stripe(self, number: u64, ends: bool) -> Self {
        Self(self.slot_name().0 | u32::from(ends) << 6 | (number & 63) as u32)
    }

    /// Names the only stripe of this slot's message.
    pub(crate) fn of_whole_message(self) -> Self {
        self.with_stripe(0, true)
    }

    /// Such a stripe stands in for the `Sent` frame, which would cost a packet.
    pub(crate) fn ends_message(self) -> bool {
        self.0 & 64 != 0
    }

    /// How many stripes this one comes after stripe `base`, modulo 64.
    pub(crate) fn stripes_after(self, base: u64) -> u64 {
        u64::from(self.0).wrapping_sub(base) & 63
    }

    /// The 48-bit tag of a stripe that moves by tagged send. The top bits keep a send that was
    /// meant for a closed endpoint from matching at another that has its address.
    pub(crate) fn tag(self, receiver: Incarnation, epoch: Epoch) -> u64 {
        let salt = u16::from_le_bytes([receiver.0[0], receiver.0[1]]).wrapping_add(epoch.0 as u16);
        u64::from(salt) << 32 | u64::from(self.0)
    }
}

/// A rail's place in its device. Always less than [`RAILS_MAX`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct RailId(u8);

impl RailId {
    pub(crate) fn first(count: usize) -> impl Iterator<Item = Self> + Clone {
        (0..count.min(RAILS_MAX) as u8).map(Self)
    }

    pub(crate) fn index(self) -> usize {
        usize::from(self.0)
    }
}

impl Field for RailId {
    #[inline(always)]
    fn put(&self, out: &mut impl Out) {
        self.0.put(out);
    }

    #[inline(always)]
    fn take(input: &mut &[u8]) -> Option<Self> {
        u8::take(input).map(Self).filter(|rail| rail.index() < RAILS_MAX)
    }
}

/// What a writer needs to reach a registration on one rail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RemoteKey {
    pub(crate) key: u64,
    /// The RMA address of the first byte: a virtual address, or 0 where the provider uses offsets.
    pub(crate) base: u64,
}
fields!(RemoteKey { key, base });

/// Some of a device's rails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RailSet(u8);

impl RailSet {
    pub(crate) fn of(rail: RailId) -> Self {
        Self(1 << rail.index())
    }

    /// The first `count`, which is 1 to [`RAILS_MAX`].
    pub(crate) fn first(count: usize) -> Self {
        Self(u8::MAX >> (RAILS_MAX - count))
    }

    pub(crate) fn insert(&mut self, rail: RailId) {
        self.0 |= Self::of(rail).0;
    }

    pub(crate) fn remove(&mut self, rail: RailId) {
        self.0 &= !Self::of(rail).0;
    }

    pub(crate) fn contains(self, rail: RailId) -> bool {
        self.0 & Self::of(rail).0 != 0
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = RailId> {
        RailId::first(RAILS_MAX).filter(move |&rail| self.contains(rail))
    }
}
