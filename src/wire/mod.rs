//! Every byte that crosses the network. No I/O. `docs/wire.md` gives the layouts.
#![forbid(unsafe_code)]

mod address;

pub(crate) use address::Address;

/// The most rails that a device may have.
pub(crate) const RAILS_MAX: usize = 8;

/// The largest control packet, header included.
pub(crate) const PACKET_MAX: usize = 16 * 1024;

/// Names a registration. A device never uses one twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct RegionId(pub(crate) u64);

/// What a writer needs to reach a registration on one rail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RemoteKey {
    pub(crate) key: u64,
    /// The RMA address of the first byte: a virtual address, or 0 where the provider uses offsets.
    pub(crate) base: u64,
}
