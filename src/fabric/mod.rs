//! What a rail needs from a network. `ofi` provides it with libfabric, `sim` in memory.
//! `shared` is no fabric, but the way round one for two devices on one host.
//!
//! A [`Fabric`] is one NIC, with up to four endpoints.
//!
//! | Endpoint | Touches | Lifetime |
//! |---|---|---|
//! | control | the fabric's own packet buffers; sends and receives packets | as long as the fabric |
//! | [`Endpoint::Spare`] | packet buffers of its own; only sends packets | replaceable; starts closed |
//! | [`Endpoint::Outbound`] | user memory that is being sent | replaceable; starts open |
//! | [`Endpoint::Inbound`] | user memory that is being received into | replaceable; starts open |
//!
//! Closing an endpoint is the only way to be sure that the network has let go of user memory.
//! Inbound and outbound are apart so that fencing what arrives never puts what leaves in doubt,
//! which would make one fence set off the next across the whole job.

pub(crate) mod ofi;
pub(crate) mod shared;

#[cfg(all(any(test, fuzzing), not(multirail_loom)))]
pub(crate) mod sim;

use std::os::fd::RawFd;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::memory::{Memory, Slice, SliceRef};
use crate::wire::{Address, Piece, RegionId, RemoteKey};

/// A remote endpoint that [`Fabric::resolve`] has made known. Valid from every local endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Destination(pub(crate) u64);

/// The caller's name for a posted [`Operation`]: a small index, unique among those in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OpId(pub(crate) u32);

/// The endpoints that can be closed and opened again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Endpoint {
    Spare,
    Outbound,
    Inbound,
}

impl Endpoint {
    /// In the order in which they index arrays.
    pub(crate) const ALL: [Self; 3] = [Self::Spare, Self::Outbound, Self::Inbound];
}

/// Which local endpoint a packet leaves from. It always goes to a control endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Route {
    Control,
    /// A way round a connection that is stuck in TCP's back-off after a cut.
    Spare,
}

impl Route {
    /// `None` is the control endpoint.
    #[inline(always)]
    pub(crate) fn endpoint(self) -> Option<Endpoint> {
        (self == Self::Spare).then_some(Endpoint::Spare)
    }
}

pub(crate) const PIECES_MAX: usize = 4;

/// What a rail can do. Fixed for its life.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Abilities {
    /// The largest packet, at most [`crate::wire::PACKET_MAX`].
    pub(crate) packet_max: usize,
    /// Each packet and operation is a system call, so it pays to copy more, and to wait longer, to make fewer.
    pub(crate) costly_packets: bool,
    /// The largest [`Operation`].
    pub(crate) operation_max: usize,
    /// The most pieces of an [`Operation::Write`]: 1 to [`PIECES_MAX`]. Its target takes as many.
    pub(crate) pieces_max: usize,
    /// [`Operation::Write`] works without a notice.
    pub(crate) write: bool,
    /// [`Operation::Write`] works with a notice, and survives either end closing under it.
    pub(crate) write_notice: bool,
    /// A notice has 64 bits. Otherwise only the low 32 may be set.
    pub(crate) wide_notice: bool,
    /// [`Operation::Send`] and [`Operation::Receive`] work, with 48-bit tags.
    pub(crate) tagged: bool,
    /// Accelerator memory can be registered, and [`Operation::Fill`] and [`Operation::Flush`] work.
    pub(crate) accelerator: bool,
    /// A write lands only if its target has resolved the writer's [`Fabric::outbound_address`].
    pub(crate) known_writers: bool,
    /// Once a packet is lost, its destination holds all later ones from that endpoint for good, and
    /// delivers none.
    pub(crate) lasting_loss: bool,
    /// The address bits that are equal within this rail's subnet. [`Address::NONE`] if it has none.
    pub(crate) subnet_mask: Address,
}

/// A transfer of registered user memory. Never empty.
#[derive(Clone, Debug)]
pub(crate) enum Operation {
    /// Outbound: an RMA write to `target.base`. With a notice, the target gets [`Event::Landed`]
    /// and completion means only that `source` is free. Without, completion means delivered.
    /// If there are `pieces`, only those are written, each from its offset in `source` to its offset from the base.
    Write { to: Destination, source: Slice, pieces: Option<Box<[Piece]>>, target: RemoteKey, notice: Option<u64> },
    /// Outbound: a tagged send, into a receive of the same size that is already posted.
    Send { to: Destination, source: Slice, tag: u64 },
    /// Inbound: a tagged receive from anyone.
    Receive { target: Slice, tag: u64 },
    /// Inbound: the fabric copies `bytes`, which fit a packet and are as long as `target`, to a
    /// buffer of its own, and reads that into `target` from the endpoint to itself.
    Fill { bytes: Arc<Vec<u8>>, target: Slice },
    /// Inbound: the fabric reads a little of `target` from the endpoint to itself. A read cannot
    /// pass the NIC's earlier writes on the bus, so the accelerator then sees them all.
    Flush { target: Slice },
}

/// Why a call did nothing.
#[derive(Debug)]
pub(crate) enum Refusal {
    /// No room, or no connection yet. May last for ever if the destination is dead.
    Again,
    Failed(Error),
}

/// Something that the completion queue reported.
#[derive(Debug)]
pub(crate) enum Event<'a> {
    /// A packet arrived at the control endpoint. Its buffer is posted again after the call.
    Packet(&'a [u8]),
    /// A peer's write with this notice is complete in local memory.
    Landed(u64),
    /// The operation is over, and the fabric has dropped its [`Slice`]. A receive that was not
    /// filled exactly is an error.
    Completed(OpId, Result<()>),
    /// An error that belongs to no operation: a lost packet, a broken incoming write, or a failure of
    /// the provider's own work.
    Fault(Error),
}

/// One NIC. Only its rail actor calls it, from one thread at a time. No call blocks.
///
/// Dropping it closes every endpoint before any registration or buffer is let go, and aborts the
/// process if one that touches user memory cannot be closed.
pub(crate) trait Fabric: Send + 'static {
    fn abilities(&self) -> Abilities;

    /// Where peers send packets.
    fn control_address(&self) -> Address;

    /// Where peers send data. [`Address::NONE`] while that endpoint is closed.
    fn inbound_address(&self) -> Address;

    /// Where stripes leave from. [`Address::NONE`] while that endpoint is closed.
    fn outbound_address(&self) -> Address;

    /// Makes a remote endpoint known. The bytes come from the network, so they are checked.
    /// Resolving one address twice is allowed, and then takes two calls of [`Self::forget`].
    fn resolve(&mut self, address: &Address) -> Result<Destination>;

    /// Undoes [`Self::resolve`]. Packets to it may be in flight, but no [`Operation`] is.
    fn forget(&mut self, destination: Destination);

    /// Registers `memory` for sending and receiving, and holds it until [`Self::deregister`].
    /// Works while an endpoint is closed.
    fn register(&mut self, memory: &Arc<Memory>) -> Result<()>;

    /// The key for writes through the present inbound endpoint.
    fn key(&self, region: RegionId) -> Option<RemoteKey>;

    /// Does nothing if `region` is unknown. No operation on it is in flight.
    fn deregister(&mut self, region: RegionId);

    /// Copies the packet and sends it. It may be lost, repeated or
    /// overtaken. A destination that takes nothing cannot use up the buffers of the others.
    fn send_packet(&mut self, route: Route, to: Destination, packet: &[u8]) -> Result<(), Refusal>;

    /// The same by the control route, for the first `len` bytes of `buffer`. It may keep a clone in place of a copy.
    fn lend_packet(&mut self, to: Destination, buffer: &Arc<Vec<u8>>, len: usize) -> Result<(), Refusal> {
        self.send_packet(Route::Control, to, &buffer[..len])
    }

    /// Whether a fresh attempt has found that the control endpoint `to` no longer exists. Silence is no such evidence.
    /// The caller repeats this, and sends packets there, for as long as it wants to know. It fails if a limit of
    /// this host prevents the attempt.
    fn is_refused(&mut self, to: Destination) -> Result<bool>;

    /// Starts `operation`, and holds a clone of its slice until [`Event::Completed`].
    fn post(&mut self, id: OpId, operation: &Operation) -> Result<(), Refusal>;

    /// The same for an [`Operation::Write`], from borrowed parts.
    fn write(
        &mut self,
        id: OpId,
        to: Destination,
        source: SliceRef,
        pieces: Option<&[Piece]>,
        target: RemoteKey,
        notice: Option<u64>,
    ) -> Result<(), Refusal> {
        self.post(
            id,
            &Operation::Write { to, source: source.to_slice(), pieces: pieces.map(Box::from), target, notice },
        )
    }

    /// Makes progress, and says whether [`Self::poll`] has something to do. That then needs no system call to report it.
    fn has_events(&mut self) -> bool;

    /// Makes progress and reports one batch of events.
    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>));

    /// Closes `endpoint`, if it is open, and empties the completion queue into `sink`. Every
    /// operation on that endpoint is reported as completed or failed before this returns. After
    /// it, nothing that used the endpoint touches memory or causes an event, though peers may
    /// find its address in use for a while.
    ///
    /// An error means that this cannot be promised, so no buffer may go back to its owner.
    fn close(&mut self, endpoint: Endpoint, sink: &mut dyn FnMut(Event<'_>)) -> Result<()>;

    /// Opens a closed endpoint, under a new address. Opening the inbound endpoint gives every
    /// region a new key, so that a stale writer gets nowhere even if the address happens to repeat.
    /// Only efa-direct, whose addresses do not repeat, keeps its keys.
    ///
    /// [`Refusal::Again`] means that another thread is at work on it. It stays closed until a later call succeeds.
    fn open(&mut self, endpoint: Endpoint) -> Result<(), Refusal>;

    /// A descriptor that turns readable when [`Self::poll`] has work, if the provider has one.
    /// It is valid for the life of the fabric.
    fn wait_fd(&self) -> Option<RawFd>;

    /// Arms [`Self::wait_fd`]. False means that there is work, so poll again rather than sleep.
    fn may_sleep(&mut self) -> bool;
}
