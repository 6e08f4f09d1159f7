//! The communicators of a one-way stream. They match sends to receives, and leave the choice of rails to the scheduler.

mod landing;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

pub(in crate::actors) use receiver::Receiver;
pub(in crate::actors) use sender::Sender;

use crate::actors::context::Context;
use crate::actors::message::StreamMsg;
use crate::actors::session::Need;
use crate::error::Error;
use crate::wire::{PeerId, StreamId};

pub(in crate::actors) enum Stream {
    Sender(Box<Sender>),
    Receiver(Box<Receiver>),
}

impl Stream {
    /// `place` is where the router keeps the actor.
    pub(in crate::actors) fn handle(place: &mut Option<Self>, id: StreamId, msg: StreamMsg, cx: &mut Context<'_>) {
        match (msg, &mut *place) {
            (StreamMsg::StartSender, _) => *place = Some(Self::Sender(Box::new(Sender::new(id)))),
            (StreamMsg::StartReceiver(remote), _) => *place = Some(Self::Receiver(Box::new(Receiver::new(id, remote)))),
            (StreamMsg::Stop, _) => *place = None,
            (StreamMsg::End(error), Some(stream)) => stream.end(error, cx),
            (StreamMsg::Revoke(lease), Some(Self::Sender(sender))) => sender.revoke(lease, cx),
            (StreamMsg::Revoke(lease), Some(Self::Receiver(receiver))) => receiver.revoke(&lease, cx),
            (StreamMsg::Want(wanted), Some(Self::Sender(sender))) => sender.want(wanted, cx),
            (StreamMsg::Want(wanted), Some(Self::Receiver(receiver))) => receiver.want(wanted, cx),
            (StreamMsg::End(_) | StreamMsg::Revoke(_) | StreamMsg::Want(_), None) => {}
        }
    }

    fn end(&mut self, error: Error, cx: &mut Context<'_>) {
        match self {
            Self::Sender(sender) => sender.end(error, cx),
            Self::Receiver(receiver) => receiver.end(error, cx),
        }
    }
}

/// Takes out the first item that is `wanted`, which nearly always is the very first.
#[inline]
fn take_first<T>(queue: &mut VecDeque<T>, wanted: impl Fn(&T) -> bool) -> Option<T> {
    match wanted(queue.front()?) {
        true => queue.pop_front(),
        false => queue.remove(queue.iter().position(wanted)?),
    }
}

/// Keeps the session told whether a stream is waiting on its peer.
#[derive(Default)]
struct Waiting {
    /// The service that owns the stream expects something of the peer.
    wanted: bool,
    counted: bool,
}

impl Waiting {
    #[inline]
    fn set(&mut self, peer: PeerId, need: Need, has_jobs: bool, cx: &mut Context<'_>) {
        let waiting = has_jobs || self.wanted;
        if std::mem::replace(&mut self.counted, waiting) != waiting {
            cx.local.sessions.count_waiting(peer, need, waiting);
        }
    }
}
