//! The life of a stream: listening, connecting, and the closing handshake.
//!
//! Each end sends one `Close`, as its last frame. An id is free once both have, or the peer is
//! lost, and the caller has dropped its handle.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Device;
use super::fence::Exposure;
use super::liveness::PEERS_MAX;
use crate::actors::stream::{Remote, StreamMsg};
use crate::actors::{Context, Msg, SenderMsg};
use crate::error::{Error, ErrorKind};
use crate::memory::Lease;
use crate::slot::{Promise, Slot};
use crate::wire::{Frame, Invitation, ListenerId, PeerId, Refusal, StreamId};

/// The most stream ends that a device may have.
pub(crate) const STREAMS_MAX: usize = 1 << 16;
/// The most connections that may wait on one listener.
const BACKLOG_MAX: usize = 16 * 1024;

#[derive(Default)]
pub(super) struct Listener {
    backlog: VecDeque<StreamId>,
    acceptor: Option<Promise<StreamId>>,
}

/// The device's record of one end of a stream.
#[derive(Default)]
pub(super) struct End {
    sends: bool,
    /// `None` once nothing more can pass between the ends.
    pub(super) peer: Option<PeerId>,
    /// `None` until the peer has accepted.
    remote: Option<StreamId>,
    connecting: Option<(ListenerId, Promise<()>)>,
    waiting: bool,
    closed: bool,
    peer_closed: bool,
    dropped: bool,
    pub(super) exposure: Exposure,
}

impl Device {
    pub(super) fn end(&mut self, stream: StreamId) -> &mut End {
        &mut self.ends[usize::from(stream.0)]
    }

    fn open_end(&self, stream: StreamId) -> Option<&End> {
        self.ends.get(usize::from(stream.0)).filter(|end| !end.peer_closed)
    }

    /// Passes `stream` if it is a sender that `peer` has accepted.
    pub(super) fn sender(&self, peer: PeerId, stream: StreamId) -> Option<StreamId> {
        self.open_end(stream).filter(|end| end.sends && end.peer == Some(peer))?.remote.and(Some(stream))
    }

    /// Passes `stream` if it is a receiver that `peer` sends to.
    pub(super) fn receiver(&self, peer: PeerId, stream: StreamId) -> Option<StreamId> {
        (self.sender_to(stream)? == peer).then_some(stream)
    }

    pub(super) fn sender_to(&self, receiver: StreamId) -> Option<PeerId> {
        self.open_end(receiver).filter(|end| !end.sends)?.peer
    }

    pub(super) fn streams_of(&self, peer: PeerId) -> Vec<StreamId> {
        self.ends.iter().filter(|(_, end)| end.peer == Some(peer)).map(|(id, _)| StreamId(id as u16)).collect()
    }

    /// Says what depends on `peer`, for a person.
    pub(super) fn describe_waiting(&self, peer: PeerId) -> String {
        let waiting = || self.ends.iter().map(|(_, end)| end).filter(|end| end.peer == Some(peer) && end.waiting);
        let kinds = [
            (waiting().filter(|end| end.connecting.is_some()).count(), "connects"),
            (waiting().filter(|end| end.sends && end.connecting.is_none()).count(), "sends"),
            (waiting().filter(|end| !end.sends).count(), "receives"),
        ];
        let kinds = kinds.into_iter().filter(|&(count, _)| count > 0);
        let parts: Vec<_> = kinds
            .map(|(count, what)| format!("{what} on {count} connection{}", if count == 1 { "" } else { "s" }))
            .collect();
        match parts.is_empty() {
            true => "it has not acknowledged the last messages".into(),
            false => format!("waiting on it: {}", parts.join(", ")),
        }
    }

    pub(super) fn listen(&mut self, id: ListenerId, done: Promise<()>) {
        self.listeners.insert(id, Listener::default());
        done.keep(());
    }

    pub(super) fn unlisten(
        &mut self,
        id: ListenerId,
        accepting: Option<Slot<StreamId>>,
        done: Promise<()>,
        cx: &mut Context<'_>,
    ) {
        let untaken = accepting.filter(Slot::is_done).and_then(|slot| slot.read(|stream| *stream).ok());
        for stream in self.listeners.remove(&id).unwrap_or_default().backlog.into_iter().chain(untaken) {
            self.abandon(stream, cx);
        }
        done.keep(());
    }

    pub(super) fn accept(&mut self, id: ListenerId, accepted: Promise<StreamId>) {
        let Some(listener) = self.listeners.get_mut(&id) else { return };
        match listener.backlog.pop_front() {
            Some(stream) => accepted.keep(stream),
            None => listener.acceptor = Some(accepted),
        }
    }

    pub(super) fn connect(
        &mut self,
        to: Invitation,
        opened: Promise<StreamId>,
        accepted: Promise<()>,
        cx: &mut Context<'_>,
    ) {
        let known = self.by_incarnation.get(&to.incarnation).copied();
        let peer = known.or_else(|| self.add_peer(to.incarnation, to.process, cx));
        let Some(peer) = peer.filter(|_| self.ends.len() < STREAMS_MAX) else {
            let message = format!("a device takes at most {STREAMS_MAX} connections and {PEERS_MAX} peers");
            return opened.fail(Error::new(ErrorKind::Limit, message));
        };
        let stream = StreamId(self.ends.insert(End { sends: true, ..End::default() }) as u16);
        cx.send(Msg::Stream(stream, StreamMsg::StartSender));
        self.peers.get_mut(&peer).into_iter().for_each(|peer| peer.learn_rails(&self.own, to.rails.clone()));
        self.request_stream(stream, peer, (to.listener, accepted), cx);
        opened.keep(stream);
    }

    fn request_stream(
        &mut self,
        stream: StreamId,
        peer: PeerId,
        connecting: (ListenerId, Promise<()>),
        cx: &mut Context<'_>,
    ) {
        self.push(peer, &Frame::Connect { listener: connecting.0, sender: stream }, cx);
        self.end(stream).connecting = Some(connecting);
        self.attach(stream, peer);
        self.set_waiting(stream, true, cx);
        self.probe(peer, cx);
    }

    /// Takes the connects that are under way from a peer's record, so that they outlive it.
    pub(super) fn take_connects(
        &mut self,
        peer: PeerId,
        cx: &mut Context<'_>,
    ) -> Vec<(StreamId, (ListenerId, Promise<()>))> {
        let streams = self.streams_of(peer).into_iter();
        let connects: Vec<_> =
            streams.filter_map(|stream| Some((stream, self.end(stream).connecting.take()?))).collect();
        connects.iter().for_each(|&(stream, _)| self.detach(stream, cx));
        connects
    }

    pub(super) fn resume_connects(
        &mut self,
        peer: PeerId,
        connects: Vec<(StreamId, (ListenerId, Promise<()>))>,
        cx: &mut Context<'_>,
    ) {
        connects.into_iter().for_each(|(stream, connecting)| self.request_stream(stream, peer, connecting, cx));
    }

    pub(super) fn take_connect(&mut self, peer: PeerId, listener: ListenerId, sender: StreamId, cx: &mut Context<'_>) {
        let reason = match self.listeners.get_mut(&listener) {
            None => Refusal::NO_LISTENER,
            Some(listener) if listener.backlog.len() == BACKLOG_MAX => Refusal::BACKLOG_FULL,
            Some(_) if self.ends.len() == STREAMS_MAX => Refusal::STREAMS_FULL,
            Some(listener) => {
                let stream = StreamId(self.ends.insert(End { remote: Some(sender), ..End::default() }) as u16);
                cx.send(Msg::Stream(stream, StreamMsg::StartReceiver(Remote { peer, stream: sender })));
                match listener.acceptor.take() {
                    Some(accepted) => accepted.keep(stream),
                    None => listener.backlog.push_back(stream),
                }
                self.attach(stream, peer);
                return self.push(peer, &Frame::Accept { stream: sender, receiver: stream }, cx);
            }
        };
        self.push(peer, &Frame::Refuse { stream: sender, reason }, cx);
    }

    fn unaccepted(&mut self, peer: PeerId, stream: StreamId) -> Option<&mut End> {
        self.ends.get_mut(usize::from(stream.0)).filter(|end| end.peer == Some(peer) && end.remote.is_none())
    }

    pub(super) fn take_accept(
        &mut self,
        peer: PeerId,
        stream: StreamId,
        receiver: StreamId,
        cx: &mut Context<'_>,
    ) -> Option<()> {
        let eager_max = self.peers.get(&peer)?.session.eager_max();
        let end = self.unaccepted(peer, stream)?;
        end.remote = Some(receiver);
        cx.send(Msg::Sender(stream, SenderMsg::Accepted { remote: Remote { peer, stream: receiver }, eager_max }));
        end.connecting.take().into_iter().for_each(|(_, accepted)| accepted.keep(()));
        if end.closed {
            self.push(peer, &Frame::Close { stream: receiver }, cx);
        }
        self.set_waiting(stream, false, cx);
        Some(())
    }

    pub(super) fn take_refusal(
        &mut self,
        peer: PeerId,
        stream: StreamId,
        reason: Refusal,
        cx: &mut Context<'_>,
    ) -> Option<()> {
        self.unaccepted(peer, stream)?;
        let error = self.peers.get(&peer)?.error(&self.own, &format!("refused the connection: {}", reason.describe()));
        self.sever(stream, &error.with_kind(ErrorKind::Refused), cx);
        Some(())
    }

    /// Ends a stream with no handshake, because its other end is gone or never was.
    pub(super) fn sever(&mut self, stream: StreamId, error: &Error, cx: &mut Context<'_>) {
        self.detach(stream, cx);
        self.fail(stream, error.clone(), cx);
        self.fence_if_draining(stream, cx);
        self.free_if_done(stream, cx);
    }

    fn fail(&mut self, stream: StreamId, error: Error, cx: &mut Context<'_>) {
        if let Some((_, accepted)) = self.end(stream).connecting.take() {
            accepted.fail(error.clone());
            self.set_waiting(stream, false, cx);
        }
        cx.send(Msg::Stream(stream, StreamMsg::End(error)));
    }

    pub(super) fn take_close(&mut self, peer: PeerId, stream: StreamId, cx: &mut Context<'_>) -> Option<()> {
        self.sender(peer, stream).or(self.receiver(peer, stream))?;
        self.end(stream).peer_closed = true;
        if self.end(stream).closed {
            self.finish_handshake(stream, cx);
        } else {
            let error = self.peers.get(&peer)?.error(&self.own, "has closed the connection");
            self.fail(stream, error.with_kind(ErrorKind::Closed), cx);
        }
        Some(())
    }

    pub(super) fn close(&mut self, stream: StreamId, exposed: bool, cx: &mut Context<'_>) {
        let end = self.end(stream);
        end.closed = true;
        let (peer, remote, peer_closed) = (end.peer, end.remote, end.peer_closed);
        peer.and_then(|id| self.peers.get_mut(&id)).into_iter().for_each(|peer| peer.closing += 1);
        if let (Some(peer), Some(remote)) = (peer, remote) {
            self.push(peer, &Frame::Close { stream: remote }, cx);
        }
        if exposed {
            self.start_drain(stream, cx);
        }
        match (peer_closed, peer) {
            (true, _) => self.finish_handshake(stream, cx),
            (false, Some(_)) => {}
            (false, None) => {
                self.fence_if_draining(stream, cx);
                self.free_if_done(stream, cx);
            }
        }
    }

    fn finish_handshake(&mut self, stream: StreamId, cx: &mut Context<'_>) {
        self.detach(stream, cx);
        self.end_exposure(stream, cx);
    }

    pub(super) fn drop_stream(&mut self, stream: StreamId, flushed: Promise<()>, cx: &mut Context<'_>) {
        if let Some(peer) = self.end(stream).peer {
            self.linger(peer, &flushed, cx);
        }
        self.abandon(stream, cx);
        flushed.keep(());
    }

    fn abandon(&mut self, stream: StreamId, cx: &mut Context<'_>) {
        self.end(stream).dropped = true;
        self.fail(stream, Error::new(ErrorKind::Cancelled, "the connection was closed with the request in flight"), cx);
        self.free_if_done(stream, cx);
    }

    pub(super) fn free_if_done(&mut self, stream: StreamId, cx: &mut Context<'_>) {
        let end = self.end(stream);
        if end.dropped && end.closed && end.peer.is_none() && end.exposure == Exposure::None {
            self.ends.remove(usize::from(stream.0));
            cx.send(Msg::Stream(stream, StreamMsg::Stop));
        }
    }

    pub(super) fn revoke(&mut self, lease: &Arc<Lease>, cx: &mut Context<'_>) {
        for (id, _) in self.ends.iter().filter(|(_, end)| !end.closed) {
            cx.send(Msg::Stream(StreamId(id as u16), StreamMsg::Revoke(lease.clone())));
        }
    }

    pub(super) fn set_waiting(&mut self, stream: StreamId, waiting: bool, cx: &mut Context<'_>) {
        let end = &mut self.ends[usize::from(stream.0)];
        let Some(peer) = end.peer.and_then(|id| self.peers.get_mut(&id)) else { return };
        peer.waiting = peer.waiting + usize::from(waiting) - usize::from(std::mem::replace(&mut end.waiting, waiting));
        let id = peer.id;
        if !waiting {
            self.touch(id);
        } else if !peer.watched {
            self.watch(id, cx);
        }
    }

    fn attach(&mut self, stream: StreamId, peer: PeerId) {
        self.end(stream).peer = Some(peer);
        self.peers.get_mut(&peer).into_iter().for_each(|peer| peer.streams += 1);
    }

    fn detach(&mut self, stream: StreamId, cx: &mut Context<'_>) {
        self.set_waiting(stream, false, cx);
        let end = &mut self.ends[usize::from(stream.0)];
        if let Some(peer) = end.peer.take().and_then(|id| self.peers.get_mut(&id)) {
            peer.streams -= 1;
            peer.closing -= usize::from(end.closed);
        }
    }
}
