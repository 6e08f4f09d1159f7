//! Connects that count only once their caller has confirmed them.
//!
//! NCCL before 2.27 starts several connects for one shared connection, each to a listener of its own. Either side
//! keeps the first that it is given and forgets the others, so only one side may choose. An *offer* therefore reaches
//! no `accept` until the connecting side has confirmed it. Until then both ends belong to their devices, which free
//! them when the offer fails, is withdrawn, or loses its listener.

use super::Device;
use super::connect::{Asker, Connecting};
use crate::actors::context::Context;
use crate::actors::message::{Callee, Condition, OfferId};
use crate::error::{Error, ErrorKind};
use crate::request::Promise;
use crate::wire::{Frame, Invitation, ListenerId, PeerId, StreamId};

/// Where a stream end is listed until it is confirmed.
#[derive(Clone, Copy)]
pub(super) enum Unconfirmed {
    Sender(OfferId),
    Receiver(ListenerId),
}

impl Device {
    pub(super) fn offer(
        &mut self,
        id: OfferId,
        to: Box<Invitation>,
        condition: Condition,
        accepted: Promise<()>,
        cx: &mut Context,
    ) {
        match self.open_sender(Callee::Invited(to), cx) {
            Ok((stream, peer, listener)) => {
                self.end(stream).unconfirmed = Some(Unconfirmed::Sender(id));
                self.offers.insert(id, (stream, condition));
                self.request_stream(stream, peer, Connecting::new(listener, Asker::Caller(accepted), cx.now), cx);
            }
            Err(error) => accepted.fail(error),
        }
    }

    /// Gives the caller the stream, unless the offer has failed since the peer accepted it.
    pub(super) fn confirm(&mut self, id: OfferId, cx: &mut Context) -> Option<StreamId> {
        let (stream, _) = *self.offers.get(&id)?;
        let end = self.end(stream);
        let (peer, receiver) = end.peer.zip(end.remote)?;
        end.unconfirmed = None;
        self.offers.remove(&id);
        cx.tell_peer(peer, Frame::Confirm { stream: receiver });
        Some(stream)
    }

    pub(super) fn withdraw_offer(&mut self, id: OfferId, cx: &mut Context) {
        if let Some(&(stream, _)) = self.offers.get(&id) {
            self.abandon(stream, cx);
        }
    }

    pub(super) fn require(&mut self, id: ListenerId, condition: Condition) {
        self.listeners.get_mut(&id).into_iter().for_each(|listener| listener.condition = Some(condition));
    }

    /// `None` unless the stream is a sender that is not confirmed.
    pub(super) fn condition_of(&self, stream: StreamId) -> Option<Condition> {
        let Unconfirmed::Sender(id) = self.ends.get(usize::from(stream.0))?.unconfirmed? else { return None };
        self.offers.get(&id).map(|&(_, condition)| condition)
    }

    fn mismatch(&self, peer: PeerId, ours: Condition, theirs: u64) -> Error {
        let message = format!("peer {} {}", self.peers.all[peer].process, (ours.explain)(ours.code, theirs));
        Error::new(ErrorKind::Config, message)
    }

    pub(super) fn take_mismatch(
        &mut self,
        peer: PeerId,
        stream: StreamId,
        theirs: u64,
        cx: &mut Context,
    ) -> Option<()> {
        self.unaccepted(peer, stream)?;
        let error = self.mismatch(peer, self.condition_of(stream)?, theirs);
        self.sever(stream, &error, cx);
        Some(())
    }

    pub(super) fn take_offer(
        &mut self,
        peer: PeerId,
        listener: ListenerId,
        sender: StreamId,
        theirs: u64,
        cx: &mut Context,
    ) {
        if let Some(ours) = self.listeners.get(&listener).and_then(|it| it.condition).filter(|it| it.code != theirs) {
            let error = self.mismatch(peer, ours, theirs);
            self.listeners.get_mut(&listener).into_iter().for_each(|listener| listener.fail_one_accept(error.clone()));
            return cx.tell_peer(peer, Frame::Mismatch { stream: sender, condition: ours.code });
        }
        let Some(stream) = self.open_receiver(peer, listener, sender, cx) else { return };
        self.end(stream).unconfirmed = Some(Unconfirmed::Receiver(listener));
        self.listeners.get_mut(&listener).into_iter().for_each(|listener| _ = listener.unconfirmed.insert(stream));
        // Otherwise an accept would wait for ever on a peer that dies now.
        self.set_waiting(stream, true, cx);
    }

    pub(super) fn take_confirmation(&mut self, peer: PeerId, stream: StreamId, cx: &mut Context) -> Option<()> {
        self.open_end(peer, stream)?;
        let Unconfirmed::Receiver(listener) = self.end(stream).unconfirmed? else { return None };
        self.end(stream).unconfirmed = None;
        self.listeners.get_mut(&listener)?.unconfirmed.remove(&stream);
        self.set_waiting(stream, false, cx);
        self.deliver(listener, stream, peer, cx);
        Some(())
    }

    /// For an end that has failed. If it was not confirmed, no caller holds it, so its id is given up here.
    pub(super) fn release_if_unconfirmed(&mut self, stream: StreamId, error: &Error, cx: &mut Context) {
        match self.end(stream).unconfirmed.take() {
            None => return,
            Some(Unconfirmed::Sender(id)) => _ = self.offers.remove(&id),
            Some(Unconfirmed::Receiver(listener)) => {
                self.set_waiting(stream, false, cx);
                if let Some(listener) = self.listeners.get_mut(&listener) {
                    listener.unconfirmed.remove(&stream);
                    if error.kind() == ErrorKind::PeerLost {
                        listener.fail_one_accept(error.clone());
                    }
                }
            }
        }
        self.end(stream).dropped = true;
    }
}
