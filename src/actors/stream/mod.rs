//! The communicators of a one-way stream. They match sends to receives, and leave the choice of rails to the scheduler.

mod early;
mod landing;
mod receiver;
mod sender;

use std::collections::VecDeque;
use std::sync::Arc;

pub(super) use early::Spares;
pub(super) use receiver::Receiver;
pub(crate) use receiver::ReceiverMsg;
pub(super) use sender::Sender;
pub(crate) use sender::SenderMsg;

use super::{Context, DeviceMsg};
use crate::error::{Error, ErrorKind};
use crate::memory::Lease;
use crate::wire::{PeerId, StreamId};

/// What either end of a stream can be told.
#[derive(Debug)]
pub(crate) enum StreamMsg {
    StartSender,
    StartReceiver(Remote),
    /// Take no more work, and fail what is in flight as soon as its buffer is safe.
    End(Error),
    /// End, if any request uses this lease.
    Revoke(Arc<Lease>),
    /// Nothing refers to this end any more.
    Stop,
}

/// The other end of a stream.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Remote {
    pub(super) peer: PeerId,
    pub(super) stream: StreamId,
}

pub(super) enum Stream {
    Sender(Box<Sender>),
    Receiver(Box<Receiver>),
}

impl Stream {
    /// `place` is where the stage keeps the actor.
    pub(super) fn handle(place: &mut Option<Self>, id: StreamId, msg: StreamMsg, cx: &mut Context<'_>) {
        match (msg, &mut *place) {
            (StreamMsg::StartSender, _) => *place = Some(Self::Sender(Box::new(Sender::new(id)))),
            (StreamMsg::StartReceiver(remote), _) => *place = Some(Self::Receiver(Box::new(Receiver::new(id, remote)))),
            (StreamMsg::Stop, _) => *place = None,
            (StreamMsg::End(error), Some(stream)) => stream.end(error, cx),
            (StreamMsg::Revoke(lease), Some(Self::Sender(sender))) => sender.revoke(lease, cx),
            (StreamMsg::Revoke(lease), Some(Self::Receiver(receiver))) => receiver.revoke(&lease, cx),
            (StreamMsg::End(_) | StreamMsg::Revoke(_), None) => {}
        }
    }

    fn end(&mut self, error: Error, cx: &mut Context<'_>) {
        match self {
            Self::Sender(sender) => sender.end(error, cx),
            Self::Receiver(receiver) => receiver.end(error, cx),
        }
    }
}

pub(super) fn revoked() -> Error {
    Error::new(ErrorKind::Cancelled, "the connection was aborted: memory was deregistered while a request was using it")
}

/// Takes out the first item that is `wanted`, which nearly always is the very first.
#[inline]
fn take_first<T>(queue: &mut VecDeque<T>, wanted: impl Fn(&T) -> bool) -> Option<T> {
    match wanted(queue.front()?) {
        true => queue.pop_front(),
        false => queue.remove(queue.iter().position(wanted)?),
    }
}

/// Keeps the device told whether a stream is waiting on its peer. Only then is the peer pinged.
#[derive(Default)]
struct Waiting(bool);

impl Waiting {
    fn set(&mut self, stream: StreamId, waiting: bool, cx: &mut Context<'_>) {
        if std::mem::replace(&mut self.0, waiting) != waiting {
            cx.tell_device(DeviceMsg::Waiting { stream, waiting });
        }
    }
}
