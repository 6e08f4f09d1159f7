//! The values that messages carry.

use std::time::Duration;

use crate::fabric::Route;
use crate::memory::Slice;
use crate::wire::{
    Address, Advert, Epoch, Incarnation, Modes, Notice, PeerId, Piece, RailId, RegionId, RemoteKey, StreamId,
};

/// The most registrations that a device may have.
pub(in crate::actors) const REGIONS_MAX: usize = 1 << 20;

/// A local rail and a rail of the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PathId {
    pub(crate) local: RailId,
    pub(crate) remote: RailId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PathState {
    Up,
    Down,
    /// It works, but a better path has taken its place.
    Retired,
}

/// How long to wait for a peer's acks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    /// As `Linger`, but only while the peer answers. For a close that may be an abort.
    Brief,
    /// For the linger time.
    Linger,
    /// Longer where a completed send depends on it: until the peer is dead. For when the device is about to stop.
    Full,
}

/// What the device and its peer have agreed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub(in crate::actors) incarnation: Incarnation,
    pub(in crate::actors) mode: Modes,
    pub(in crate::actors) wide_notices: bool,
    pub(in crate::actors) operation_max: usize,
    /// The most pieces that one stripe may have.
    pub(in crate::actors) pieces_max: usize,
}

/// The other end of a stream.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Remote {
    pub(in crate::actors) peer: PeerId,
    pub(in crate::actors) stream: StreamId,
}

/// Names a remote endpoint, and for packets also the local one that they leave from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TargetId {
    pub(in crate::actors) peer: PeerId,
    pub(in crate::actors) rail: RailId,
    /// `None` for the inbound endpoint, which takes stripes.
    pub(in crate::actors) route: Option<Route>,
}

/// How long frames wait for a stripe that is said to be right behind the last.
pub(in crate::actors) const BATCH_PATIENCE: Duration = Duration::from_micros(500);

/// What the receiver learns when a stripe lands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WideNotice {
    pub(in crate::actors) stripe: Notice,
    /// If the stripe ends its message, the length of that. Zero means that it is the length of the receive.
    pub(in crate::actors) total: u32,
    /// So many further messages have landed with it, whole and with the same `total`, in the receives that were advertised next.
    pub(in crate::actors) joined: u8,
    /// Another stripe is right behind it, so its `Got` can wait for that one's.
    pub(in crate::actors) more: bool,
}

impl WideNotice {
    pub(in crate::actors) const TOTAL_MAX: u32 = u32::MAX >> 3;
    pub(in crate::actors) const JOINED_MAX: u8 = 3;

    pub(in crate::actors) fn of(stripe: Notice) -> Self {
        Self { stripe, total: 0, joined: 0, more: false }
    }

    pub(in crate::actors) fn from_bits(bits: u64) -> Self {
        let (total, joined) = ((bits >> 32) as u32 & Self::TOTAL_MAX, (bits >> 61) as u8 & Self::JOINED_MAX);
        Self { stripe: Notice(bits as u32), total, joined, more: bits >> 63 == 1 }
    }

    pub(in crate::actors) fn to_bits(self) -> u64 {
        u64::from(self.more) << 63
            | u64::from(self.joined) << 61
            | u64::from(self.total) << 32
            | u64::from(self.stripe.0)
    }
}

/// A part of a large message, as its rail gets it.
#[derive(Debug)]
pub(crate) struct Stripe {
    pub(in crate::actors) to: TargetId,
    pub(in crate::actors) ticket: Ticket,
    pub(in crate::actors) source: Slice,
    /// As in [`Operation::Write`](crate::fabric::Operation::Write).
    pub(in crate::actors) pieces: Option<Box<[Piece]>>,
    pub(in crate::actors) carrier: Carrier,
}

/// How a stripe travels.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Carrier {
    Write(Write),
    Tagged(u64),
}

/// Where an RMA write goes, and the bits of its [`WideNotice`] if the provider carries one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Write {
    pub(in crate::actors) target: RemoteKey,
    pub(in crate::actors) notice: Option<u64>,
}

/// A stripe that will come by tagged send.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Awaited {
    pub(in crate::actors) stripe: Notice,
    pub(in crate::actors) epoch: Epoch,
    pub(in crate::actors) tag: u64,
}

/// A rail's answer to `Reset`.
#[derive(Debug)]
pub(crate) struct Reopened {
    pub(in crate::actors) rail: RailId,
    pub(in crate::actors) epoch: Epoch,
    pub(in crate::actors) address: Address,
    pub(in crate::actors) keys: Vec<(RegionId, Option<RemoteKey>)>,
}

/// The part of an advert that says where the message goes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Room {
    /// Counts the stream's adverts.
    pub(in crate::actors) number: u64,
    pub(in crate::actors) slot: Notice,
    pub(in crate::actors) region: RegionId,
    pub(in crate::actors) offset: u64,
    pub(in crate::actors) len: u64,
}

impl Room {
    #[inline(always)]
    pub(in crate::actors) fn new(number: u64, Advert { slot, region, offset, len, .. }: Advert) -> Self {
        Self { number, slot, region, offset, len }
    }

    /// Whether it can be reached only through shared memory.
    #[inline(always)]
    pub(in crate::actors) fn wants_copy(&self) -> bool {
        self.region == RegionId::NONE && self.len > 0
    }
}

/// Comes back from the rail with a stripe, to say which it was.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    pub(in crate::actors) transfer: usize,
    pub(in crate::actors) stripe: Notice,
    pub(in crate::actors) place: Place,
    /// So many further transfers have their only stripe in the same write.
    pub(in crate::actors) joined: u8,
}

/// Where a stripe was sent. It is posted at each place at most once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::actors) struct Place {
    pub(in crate::actors) lane: usize,
    pub(in crate::actors) epoch: Epoch,
    pub(in crate::actors) round: u32,
}

/// The bytes that one receive got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Delivery((RegionId, u64), usize);

impl Delivery {
    /// For a message of `total` bytes.
    pub(in crate::actors) fn to(buffer: &Slice, total: usize) -> Self {
        Self(buffer.place(), total.min(buffer.len()))
    }
}

/// The caller's name for an offer. It never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OfferId(pub(crate) u64);

/// Something that the callers at both ends must have alike.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Condition {
    pub(crate) code: u64,
    /// Given our code and another, says how the peer differs, in words that follow its name.
    pub(crate) explain: fn(u64, u64) -> String,
}
