//! What actors are asked from outside, and what they record for a trace.

use std::time::Duration;

use super::report::{Activity, Description, Identity};
use crate::request::{Promise, RequestId};
use crate::wire::{Notice, PeerId, RailId};

/// What the router can be asked. None of these changes what the actors do.
#[derive(Debug)]
pub(crate) enum Inspection {
    /// The slot can be read before it is done: it then lacks only the traffic of rails that have not answered.
    Report(Promise<Activity>),
    /// Keeps so many of the latest events from now on, or none. It `is_late` if requests may be open already.
    Trace {
        capacity: usize,
        is_late: bool,
    },
    Recording(Promise<Recording>),
}

#[derive(Clone, Debug)]
pub(crate) enum Event {
    Posted(RequestId, Description, Option<PeerId>),
    Finished {
        key: RequestId,
        succeeded: bool,
    },
    StripeSent {
        peer: PeerId,
        stripe: Notice,
        rail: RailId,
        len: usize,
    },
    /// It was confirmed, or else voided.
    StripeEnded {
        peer: PeerId,
        stripe: Notice,
        confirmed: bool,
    },
    Path {
        peer: PeerId,
        rail: RailId,
        up: bool,
    },
    Fence(RailId),
    /// It has the name, which no report can give any more.
    PeerGone(PeerId, Box<Identity>),
}

// The manual gives the memory that a trace takes.
const _: () = assert!(size_of::<(Duration, Event)>() <= 96);

/// A copy of a device's trace. Its times count from when the device was opened.
#[derive(Debug, Default)]
pub(crate) struct Recording {
    pub(crate) events: Vec<(Duration, Event)>,
    /// How many earlier ones have made room for them.
    pub(crate) dropped: u64,
    /// When it began, if that was after the device had opened.
    pub(crate) late_start: Option<Duration>,
    pub(crate) taken_at: Duration,
    pub(crate) rails: Vec<String>,
    pub(crate) peers: Vec<(PeerId, Identity)>,
}
