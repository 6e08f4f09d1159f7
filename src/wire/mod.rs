//! Every byte that crosses the network. No I/O. `docs/wire.md` gives the layouts.
#![forbid(unsafe_code)]

mod access;
mod address;
mod codec;
mod frame;
mod group;
mod handle;
mod ids;
mod packet;
#[cfg(test)]
mod tests;

pub(crate) use access::{
    ACCESS_LISTENER, AccessNote, BATCH_BYTES_MAX, Denial, NOTICE_MAX, PUT_LISTENER, Piece, RETURN_LISTENER, Voucher,
};
pub(crate) use address::{Address, Subnet};
pub(crate) use frame::{Advert, Frame, Refusal};
pub(crate) use group::{Envelope, Note};
pub(crate) use handle::Invitation;
pub(crate) use ids::{
    Epoch, GrantId, Incarnation, ListenerId, Notice, PeerId, RailId, RailSet, RegionId, RemoteKey, StreamId, Tag,
};
pub(crate) use packet::{BadPacket, Header, Kind, Modes, Ping, Process, Profile};

/// Starts every packet and handle, in every version, followed by [`VERSION`].
const MAGIC: [u8; 4] = *b"MRAL";

/// Peers work together only if theirs are equal.
pub(crate) const VERSION: u8 = 7;

/// The most rails that a device may have.
pub(crate) const RAILS_MAX: usize = 8;

/// The largest packet of any device, header included. It holds a message of 64 KiB.
pub(crate) const PACKET_MAX: usize = (64 << 10) + 256;

/// The largest on a device of several rails, or while a session has a backlog. It holds a message of 16 KiB.
pub(crate) const PACKET_MEDIUM: usize = (16 << 10) + 256;

/// A shorter packet takes the path that carries its session.
pub(crate) const SPREAD_MIN: usize = 4 << 10;

/// The size of packet that every rail must be able to carry.
pub(crate) const PACKET_MIN: usize = 1024;

/// The most packets that a session may have sent and not had acked.
pub(crate) const PACKET_WINDOW: u64 = 128;

/// The bytes of eager messages, each counted as [`eager_cost`], that a stream may send unasked, given the
/// largest packet of its session.
pub(crate) fn eager_credit(packet_max: usize) -> u64 {
    if packet_max > PACKET_MEDIUM { 512 << 10 } else { 64 << 10 }
}

/// Charges for the bookkeeping too, so that empty messages are not free.
pub(crate) fn eager_cost(len: usize) -> u64 {
    len as u64 + 64
}
