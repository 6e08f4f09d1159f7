//! The protocol, as state machines with no lock, thread or clock. `docs/architecture.md` has the map.
//!
//! An actor takes one typed message and a `Context`, and puts messages in that context. No actor names another.
//! An [`ActorSet`] holds the actors of one thread and carries messages between them. Actors rely on it
//! for two things: one actor's messages to another keep their order, packets apart; and the scheduler starts
//! stripes only when every message on its thread has been handled.
#![forbid(unsafe_code)]

// The actors.
mod communicator;
mod device;
mod loopback;
mod neighbours;
mod peer;
mod rail;
mod scheduler;

// What runs them.
mod router;
mod set;

// What they share.
mod buffer;
mod context;
mod early;
#[cfg(test)]
mod fixture;
mod identity;
mod journal;
mod message;
mod peer_map;
mod safeguard;
mod session;
mod shortage;
mod strikes;
mod survey;
mod time;
mod waitlist;

pub(crate) use self::device::STREAMS_MAX;
pub(crate) use self::identity::Identity;
pub(crate) use self::message::{
    AccessMsg, Backing, Call, Callee, Claim, Condition, DeviceMsg, Dropped, Gate, Granted, GroupMsg, Incoming, Job,
    JobPromise, JobSlot, LinkId, Loan, LoopbackMsg, Msg, OfferId, Outgoing, Patience, Pattern, Put, PutData, QueueId,
    QueueMsg, ReceiverMsg, Reply, Run, SenderMsg, Signal, Sizing, StagedCopy, Staging, StripeEvent, StripeWatch,
    Transaction, Verb, WindowTerms,
};
pub use self::message::{Notice, Page, PeerName, RailStats, Rights, Stats, Status};
#[cfg(all(test, not(multirail_loom)))]
pub(crate) use self::safeguard::{REMOVED, Safeguard};
pub(crate) use self::set::{ActorSet, Surroundings};
