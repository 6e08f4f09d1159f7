//! Every message between actors, by the actor that takes it. Those between peers are in `wire`.

mod direct;
mod job;
mod layout;
mod one_sided;
mod parts;
mod profile;
mod puts;
mod service;
mod stats;
mod tagged;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub(in crate::actors) use self::direct::{DirectWrite, Owners, Queue, Rails, Transfers};
pub(in crate::actors) use self::job::complete;
pub(crate) use self::job::{Backing, Dropped, Job, JobPromise, JobSlot, Reply, Sizing, revoked};
pub(crate) use self::layout::Layout;
pub(crate) use self::one_sided::{AccessMsg, Gate, Granted, LinkId, Run, Side, StagedCopy, Staging, Transaction, Verb};
pub use self::one_sided::{Notice, Page, PeerName, Rights};
pub(crate) use self::parts::*;
pub(crate) use self::profile::{StripeEvent, StripeWatch};
pub(crate) use self::puts::{Put, PutData, QueueId, QueueMsg, Signal, WindowTerms};
pub(crate) use self::service::{Callee, Service, StreamEvent};
pub use self::stats::{RailStats, Stats};
pub(crate) use self::tagged::{Call, Claim, GroupMsg, Incoming, Loan, Outgoing, Pattern};
pub use crate::request::Status;
pub(crate) use crate::telemetry::events::Inspection;

use crate::actors::buffer::Buffer;
use crate::error::{Error, Result};
use crate::fabric::Operation;
use crate::memory::{Lease, Memory, Slice};
use crate::request::{Promise, RequestId, Slot};
use crate::telemetry::report::Activity;
use crate::wire::{
    Address, Epoch, Frame, Header, Incarnation, Invitation, ListenerId, PeerId, RailId, RailSet, RegionId, RemoteKey,
    StreamId,
};

/// A message, with the actor that it is for.
#[derive(Debug)]
pub(crate) enum Msg {
    Device(DeviceMsg),
    /// A packet that could not be handled where it lay.
    Packet(RailId, Header, Buffer),
    Peer(PeerId, PeerMsg),
    Scheduler(SchedulerMsg),
    Rail(RailId, RailMsg),
    Neighbours(NeighbourMsg),
    Stream(StreamId, StreamMsg),
    Sender(StreamId, SenderMsg),
    Receiver(StreamId, ReceiverMsg),
    Service(Service, StreamEvent),
    Loopback(LoopbackMsg),
    Access(AccessMsg),
    Group(GroupMsg),
    Inspect(Inspection),
    /// Has changed settings take effect, and makes for a turn.
    Wake,
}

// Up to this size a move is a few instructions, and beyond it a call.
const _: () = assert!(size_of::<Msg>() <= 128);

/// What the device can be told.
#[derive(Debug)]
pub(crate) enum DeviceMsg {
    // From the caller.
    Listen(ListenerId, Promise<()>),
    Unlisten(ListenerId),
    Accept(ListenerId, Promise<StreamId>),
    /// Undoes an `Accept` whose caller has gone.
    Unaccept(ListenerId, Slot<StreamId>),
    /// `opened` is answered at once, and `accepted` when the peer has.
    Connect {
        to: Box<Invitation>,
        opened: Promise<StreamId>,
        accepted: Promise<()>,
    },
    /// A connect that needs a `Confirm`, as `offers.rs` explains. `accepted` is answered when the peer has.
    Offer {
        id: OfferId,
        to: Box<Invitation>,
        condition: Condition,
        accepted: Promise<()>,
    },
    /// The listener takes only offers that have this condition.
    Require(ListenerId, Condition),
    /// Answered with the stream, unless the offer has failed meanwhile.
    Confirm(OfferId, Promise<Option<StreamId>>),
    /// Does nothing to an offer that has been confirmed.
    WithdrawOffer(OfferId),
    /// Closes the stream and gives up its id. Answered like `Flush`, for the stream's peer.
    Drop(StreamId, Patience, Promise<()>),
    Register(Arc<Memory>, Promise<()>),
    /// No slice of the region is left.
    Deregister(RegionId, Promise<()>),
    /// Ends every stream that has a request on the lease.
    Revoke(Arc<Lease>),
    /// Answered when peers have acked what completed requests depend on.
    Flush(Patience, Promise<()>),
    /// Tells every peer that this device is closing.
    Farewell(Promise<()>),
    Count(Promise<Stats>),

    // From services, which `service.rs` explains.
    Serve(ListenerId, Service),
    Unserve(ListenerId),
    Dial {
        service: Service,
        token: u64,
        to: Callee,
    },
    /// At most the stream's `note_max` bytes.
    Note(StreamId, Buffer),
    /// The same for one that can wait a moment to share a packet.
    PatientNote(StreamId, Buffer),
    Release(StreamId),
    /// The same, answered with `AccessMsg::Freed` once no stripe of the stream can land any more.
    Cut(StreamId),

    // From peers, streams and the scheduler.
    /// The peer counts as dead. If it was `missed`, a request depended on it.
    PeerLost {
        peer: PeerId,
        error: Error,
        missed: bool,
    },
    /// The peer's channel has ended, and all that was in it has been read.
    HungUp(PeerId),
    /// Gives the peer the region's keys, unless it has them.
    ShareKeys(PeerId, RegionId),
    /// Registers the memory of one of the stream's jobs, and ends the stream if that fails.
    Adopt(Arc<Memory>, StreamId),
    /// The stream sends nothing more. It is `exposed` if stripes could still land in its buffers.
    Close {
        stream: StreamId,
        exposed: bool,
    },
    Voided(u64),
    /// Fences the rail, to end a read that hangs.
    Reset(RailId),
    /// Something arrived that refers to nothing, or makes no sense.
    Stray,

    // From rails.
    OtherVersion(u8),
    ReceiveFailed(RailId, Epoch),
    Registered {
        rail: RailId,
        region: RegionId,
        key: Result<Option<RemoteKey>>,
    },
    Reopened(Box<Reopened>),
    /// The rail has run into a limit of this host.
    Shortage(RailId, Error),
    /// The rail has a new outbound endpoint, which peers must know.
    Relocated(RailId, Epoch, Box<Address>),
}

/// What a peer's state machine can be told, apart from its packets.
#[derive(Debug)]
pub(crate) enum PeerMsg {
    /// From the scheduler: the path has fallen far behind the `best` other, or has caught up. Both are bytes per second.
    Speed { path: PathId, is_slow: bool, own: f64, best: f64 },
    /// The peer broke the protocol in this way.
    Breach(&'static str),
    /// The peer answers pings but no stripe reaches it: for this long before, and by now.
    Stuck(Range<Duration>),
    /// Nothing listens at the far end of this path.
    Refused(PathId),
    /// Stripes do not get through this path in time, so it must show that it carries full-size packets.
    Doubt(PathId),
    /// From a rail, which may be on another thread. Other actors use `Context::tell_peer`.
    Send(Frame),
}

/// What the actor for shared memory can be told.
#[derive(Debug)]
pub(crate) enum NeighbourMsg {
    /// A session has begun with this device, which may be on this host.
    Meet(PeerId, Incarnation),
    /// The device `from` has offered a channel for the session that it calls `theirs`.
    Accept { peer: PeerId, from: Incarnation, theirs: PeerId },
}

/// What a rail can be told.
#[derive(Debug)]
pub(crate) enum RailMsg {
    /// Replaces whatever the target meant before, as if by `Forget`.
    Learn(TargetId, Address),
    /// Drops the target's queue, and takes back its stripes within a bounded time.
    Forget(TargetId),
    Packet(TargetId, Buffer),
    /// Looks whether the target still exists, and if it is seen not to, tells its peer `Refused`. Repeat it for that.
    Knock(TargetId),
    /// Replaces the spare endpoint, unless that was done a moment ago.
    RenewSpare,
    Stripe(Stripe),
    Receive(Awaited, Slice),
    /// A `Fill` or a `Flush`, for this errand of the loopback actor.
    Read(usize, Operation),
    /// Lets a peer's outbound endpoint write, and tells the peer.
    Admit {
        peer: PeerId,
        writer: RailId,
        life: Epoch,
        address: Box<Address>,
    },
    /// The target knows this life of our outbound endpoint.
    Admitted(TargetId, Epoch),
    /// Undoes both of those.
    Dismiss(PeerId),
    /// The fence: replaces the inbound endpoint, and answers `Reopened`.
    Reset,
    Register(Arc<Memory>),
    Deregister(RegionId, Promise<()>),
    /// Answers once everything sent before it has been handled.
    Sync(Promise<()>),
    /// Adds its traffic to a report that the router has filled.
    Report(Promise<Activity>),
}

/// What the scheduler can be told.
#[derive(Debug)]
pub(crate) enum SchedulerMsg {
    Transfer {
        peer: PeerId,
        stream: StreamId,
        job: Job,
        advert: Room,
        /// For a message whose bytes lie in pieces.
        layout: Option<Box<Layout>>,
    },
    /// Fails the stream's transfers, unless they have been delivered.
    Cancel(StreamId, Error),
    /// Ends the stream if one of its transfers uses this lease.
    Revoke(StreamId, Arc<Lease>),
    /// The rail has let go of a stripe. Unless it was `sent`, it may or may not land.
    Returned {
        ticket: Ticket,
        sent: bool,
    },
    /// The rail has let go of a stripe that the provider never took, so it will not land.
    Unposted(Ticket),
    PeerUp(PeerId, Terms),
    PeerDown(PeerId, Error),
    Path(PeerId, PathId, PathState),
    /// Adds the scheduler's counters to the device's.
    Count(Box<Stats>, Promise<Stats>),
    /// A ping came back over `path`, and the peer has been answering for `span` since the last.
    Answered {
        peer: PeerId,
        path: PathId,
        round_trip: Duration,
        span: Duration,
    },
}

/// What either end of a stream can be told.
#[derive(Debug)]
pub(crate) enum StreamMsg {
    StartSender,
    /// With the credit that its sender has.
    StartReceiver(Remote, u64),
    /// Take no more work, and fail what is in flight as soon as its buffer is safe.
    End(Error),
    /// End, if any request uses this lease.
    Revoke(Arc<Lease>),
    /// Whether the service that owns it expects something of the peer.
    Want(bool),
    /// Nothing refers to this end any more.
    Stop,
}

/// What the sending end can be told.
#[derive(Debug)]
pub(crate) enum SenderMsg {
    /// Only after `Accepted`.
    Send(Job),
    /// Sends pieces of the job's buffer to their places in a receive, whose advert has come.
    Scatter(Job, Box<Layout>),
    Accepted {
        remote: Remote,
        eager_max: usize,
        credit: u64,
    },
    /// Fails the request's send, unless that has begun.
    Cancel(RequestId),
    /// The session has had an ack, and so may have room again.
    Resume,
}

/// What the receiving end can be told.
#[derive(Debug)]
pub(crate) enum ReceiverMsg {
    Receive(Job),
    Landed(WideNotice, RailId),
    /// The rail has posted the receive for this stripe.
    Posted(RailId, Awaited),
    /// Fails the request's receive, if the sender gives its advert back unused.
    Cancel(RequestId),
    /// Means nothing once `closed` is set, since the id may be another stream's by then.
    Dropped {
        receive: Box<Dropped>,
        closed: Arc<AtomicBool>,
    },
    /// The stream has ended and nothing more can land, so the buffers may go back.
    Fenced,
}

/// What the loopback actor can be told.
#[derive(Debug)]
pub(crate) enum LoopbackMsg {
    /// Completes a receive with an eager message, which came on `rail`. `bytes` is what fits of its `total`.
    Fill { job: Job, bytes: Buffer, total: usize, rail: RailId },
    /// Stripes have filled this much of a receive, over these rails.
    Delivered(Delivery, RailSet),
    /// The same for a receive that is not complete until the accelerator sees its `total` bytes.
    Settle { job: Job, total: usize, rails: RailSet },
    /// Completes the job once the accelerator sees all that was delivered to its buffer.
    Flush { job: Job, patient: bool },
    /// The same, for all that any rail has delivered to the accelerator that has the job's buffer.
    FlushAll { job: Job, patient: bool },
    /// Fails the errands that use this lease.
    Revoke(Arc<Lease>),
    /// The rail has let go of the errand's buffer.
    Returned { errand: usize, rail: RailId, succeeded: bool },
}
