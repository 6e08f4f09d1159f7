//! Services: communicators that are built on streams, and own them as a caller would.
//!
//! A service listens with `DeviceMsg::Serve` and connects with `DeviceMsg::Dial`. Either way it
//! gets [`StreamEvent::Opened`], and the stream is then its own until it says `DeviceMsg::Release`, once.
//! On a stream it can:
//!
//! - post jobs with `Reply::Service`, at most `Notice::SLOTS` at a time: sends on a stream that it
//!   dialled, receives on one that came to it. They get striping and failover like any other;
//! - send *notes* from either end, with `DeviceMsg::Note`, or until it hears [`StreamEvent::Ended`] straight into
//!   the session. They arrive once and in order, by a call of its `take_note`. Nothing limits them, so a service
//!   must keep credits of its own;
//! - say with `StreamMsg::Want` that it is waiting on the peer, which is then pinged and can time out.
//!
//! Jobs that are open when a stream ends or is released still get their [`StreamEvent::Done`].

use crate::actors::message::Remote;
use crate::error::{Error, Result};
use crate::request::Status;
use crate::wire::{Incarnation, Invitation, ListenerId, PeerId, Process, StreamId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Service {
    /// The two sides of one-sided transfers.
    Initiator,
    Target,
    /// The two sides of puts.
    PutSource,
    PutSink,
    /// One group of tagged messaging.
    Group(u32),
}

/// Whom a service dials.
#[derive(Clone, Debug)]
pub(crate) enum Callee {
    Invited(Box<Invitation>),
    /// A listener on a peer with which the service already has a stream.
    Known(PeerId, ListenerId),
    /// A listener on the peer of a stream that a caller owns.
    Beside(StreamId, ListenerId),
}

/// What a service is told of its streams.
#[derive(Debug)]
pub(crate) enum StreamEvent {
    /// `token` is the `Dial`'s, or `None` if the stream came to the service's listener.
    Opened {
        token: Option<u64>,
        stream: StreamId,
        remote: Remote,
        incarnation: Incarnation,
        process: Process,
        note_max: usize,
    },
    /// The `Dial` failed, and there is no stream to release.
    Refused { token: u64, error: Error },
    /// The job's buffer is free.
    Done { token: u64, result: Result<Status> },
    /// Comes at most once, after the stream's last note.
    Ended { stream: StreamId, error: Error },
}
