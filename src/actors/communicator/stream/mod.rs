//! The communicators of a one-way stream. They match sends to receives, and leave the choice of rails to the scheduler.

mod landing;
mod medium;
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
use crate::hint::expected;
use crate::wire::{PeerId, StreamId};

pub(in crate::actors) enum Stream {
    Sender(Box<Sender>),
    Receiver(Box<Receiver>),
}

/// A device's stream ends, by id.
#[derive(Default)]
pub(in crate::actors) struct Streams(Vec<Option<Stream>>);

impl Streams {
    pub(in crate::actors) fn handle(&mut self, id: StreamId, msg: StreamMsg, cx: &mut Context) {
        let at = usize::from(id.0);
        self.0.resize_with(self.0.len().max(at + 1), || None);
        let place = &mut self.0[at];
        match (msg, &mut *place) {
            (StreamMsg::StartSender, _) => *place = Some(Stream::Sender(Box::new(Sender::new(id)))),
            (StreamMsg::StartReceiver(remote, credit), _) => {
                *place = Some(Stream::Receiver(Box::new(Receiver::new(id, remote, credit))));
            }
            (StreamMsg::Stop, _) => *place = None,
            (StreamMsg::End(error), Some(stream)) => stream.end(error, cx),
            (StreamMsg::Revoke(lease), Some(Stream::Sender(sender))) => sender.revoke(lease, cx),
            (StreamMsg::Revoke(lease), Some(Stream::Receiver(receiver))) => receiver.revoke(&lease, cx),
            (StreamMsg::Want(wanted), Some(Stream::Sender(sender))) => sender.want(wanted, cx),
            (StreamMsg::Want(wanted), Some(Stream::Receiver(receiver))) => receiver.want(wanted, cx),
            (StreamMsg::End(_) | StreamMsg::Revoke(_) | StreamMsg::Want(_), None) => {}
        }
    }

    #[inline(always)]
    pub(in crate::actors) fn sender(&mut self, id: StreamId) -> Option<&mut Sender> {
        expected(match expected(self.0.get_mut(usize::from(id.0)))? {
            Some(Stream::Sender(sender)) => Some(sender),
            _ => None,
        })
    }

    #[inline(always)]
    pub(in crate::actors) fn receiver(&mut self, id: StreamId) -> Option<&mut Receiver> {
        expected(match expected(self.0.get_mut(usize::from(id.0)))? {
            Some(Stream::Receiver(receiver)) => Some(receiver),
            _ => None,
        })
    }

    pub(in crate::actors) fn iter(&self) -> impl Iterator<Item = &Stream> {
        self.0.iter().flatten()
    }
}

impl Stream {
    fn end(&mut self, error: Error, cx: &mut Context) {
        match self {
            Self::Sender(sender) => sender.end(error, cx),
            Self::Receiver(receiver) => receiver.end(error, cx),
        }
    }
}

/// Takes out the first item that is `wanted`, which nearly always is the very first.
#[inline(always)]
fn take_first<T>(queue: &mut VecDeque<T>, wanted: impl Fn(&T) -> bool) -> Option<T> {
    find_first(queue, wanted)?;
    queue.pop_front()
}

/// Moves that item to the front. Those that it passes are not `wanted`, so none that is changes places with it.
#[inline(always)]
fn find_first<T>(queue: &mut VecDeque<T>, wanted: impl Fn(&T) -> bool) -> Option<&T> {
    if !wanted(queue.front()?) {
        bring_to_front(queue, wanted)?;
    }
    queue.front()
}

#[cold]
fn bring_to_front<T>(queue: &mut VecDeque<T>, wanted: impl Fn(&T) -> bool) -> Option<()> {
    let item = queue.remove(queue.iter().position(wanted)?)?;
    queue.push_front(item);
    Some(())
}

/// Keeps the session told whether a stream is waiting on its peer.
#[derive(Default)]
struct Waiting {
    /// The service that owns the stream expects something of the peer.
    wanted: bool,
    counted: bool,
}

impl Waiting {
    #[inline(always)]
    fn set(&mut self, peer: PeerId, need: Need, has_jobs: bool, cx: &mut Context) {
        if has_jobs && self.counted {
            return;
        }
        let waiting = has_jobs || self.wanted;
        if self.counted != waiting {
            self.counted = waiting;
            cx.sessions.count_waiting(peer, need, waiting);
        }
    }
}
