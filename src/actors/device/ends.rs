//! Open streams, and how they close.
//!
//! Each end sends one `Close`, as its last frame. An id is free once both have, or the peer is
//! lost, and its owner has let go of it.

use std::sync::Arc;

use super::Device;
use super::connect::{Asker, Connecting};
use super::fence::Exposure;
use super::offers::Unconfirmed;
use crate::actors::context::Context;
use crate::actors::message::{
    AccessMsg, DeviceMsg, LoopbackMsg, Msg, Patience, Service, StreamEvent, StreamMsg, revoked,
};
use crate::actors::session::Need;
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::memory::Lease;
use crate::request::Promise;
use crate::wire::{Frame, PeerId, RegionId, StreamId};

/// The most stream ends that a device may have.
pub(crate) const STREAMS_MAX: usize = 1 << 16;

/// The device's record of one end of a stream.
#[derive(Default)]
pub(super) struct End {
    /// `None` once nothing more can pass between the ends.
    pub(super) peer: Option<PeerId>,
    /// `None` until the peer has accepted.
    pub(super) remote: Option<StreamId>,
    pub(super) connecting: Option<Connecting>,
    pub(super) unconfirmed: Option<Unconfirmed>,
    /// Its owner, if that is a service and has not been told that it has ended.
    pub(super) service: Option<Service>,
    /// It is opening, and its peer's session counts it as waiting.
    pub(super) waiting: bool,
    pub(super) closed: bool,
    pub(super) peer_closed: bool,
    pub(super) dropped: bool,
    /// The one-sided communicator is told when it is freed.
    pub(super) is_cut: bool,
    pub(super) exposure: Exposure,
    /// The regions that are being registered for its jobs. An answer can come after the end is
    /// freed, and must not be taken for that of a stream which has its id by then.
    pub(super) adopting: Vec<RegionId>,
    /// Why completed sends may not have arrived, if its peer was lost with some not acked.
    pub(super) unacked: Option<Error>,
}

impl Device {
    pub(super) fn end(&mut self, stream: StreamId) -> &mut End {
        &mut self.ends[usize::from(stream.0)]
    }

    /// The end, if it has been accepted and `peer` has not closed it.
    #[inline(always)]
    pub(super) fn open_end(&self, peer: PeerId, stream: StreamId) -> Option<&End> {
        self.ends
            .get(usize::from(stream.0))
            .filter(|end| end.peer == Some(peer) && end.remote.is_some() && !end.peer_closed)
    }

    /// Who takes the notes that `peer` sends on `stream`: a service, or nobody. `None` if there is no such stream.
    #[inline(always)]
    pub(in crate::actors) fn service_of(&self, peer: PeerId, stream: StreamId) -> Option<Option<Service>> {
        self.open_end(peer, stream).map(|end| end.service)
    }

    pub(super) fn streams_of(&self, peer: PeerId) -> Vec<StreamId> {
        self.ends.iter().filter(|(_, end)| end.peer == Some(peer)).map(|(id, _)| StreamId(id as u16)).collect()
    }

    /// Does nothing once the stream has ended.
    pub(super) fn send_note(&mut self, stream: StreamId, bytes: &[u8], flush_at: Time, cx: &mut Context) {
        if let End { peer: Some(peer), remote: Some(remote), closed: false, .. } = *self.end(stream) {
            let Some(mut session) = cx.sessions.writer(peer) else { return };
            let frame = Frame::Note { stream: remote, len: bytes.len() as u32 };
            session.push(&frame, bytes.len(), flush_at, cx.now).copy_from_slice(bytes);
        }
    }

    /// Ends a stream with no handshake, because its other end is gone or never was.
    pub(super) fn sever(&mut self, stream: StreamId, error: &Error, cx: &mut Context) {
        self.detach(stream, cx);
        self.fail(stream, error.clone(), cx);
        self.fence_if_draining(stream, cx);
        self.free_if_done(stream, cx);
    }

    /// Tells the end's owner, and has its actor wind up.
    pub(super) fn fail(&mut self, stream: StreamId, error: Error, cx: &mut Context) {
        self.release_if_unconfirmed(stream, &error, cx);
        if let Some(service) = self.end(stream).service.take() {
            cx.send(Msg::Service(service, StreamEvent::Ended { stream, error: error.clone() }));
        }
        if let Some(connecting) = self.end(stream).connecting.take() {
            self.set_waiting(stream, false, cx);
            match connecting.asker {
                Asker::Caller(accepted) => accepted.fail(error.clone()),
                Asker::Service(service, token) => {
                    self.end(stream).dropped = true;
                    cx.send(Msg::Service(service, StreamEvent::Refused { token, error: error.clone() }));
                }
            }
        }
        cx.send(Msg::Stream(stream, StreamMsg::End(error)));
    }

    pub(super) fn take_close(&mut self, peer: PeerId, stream: StreamId, cx: &mut Context) -> Option<()> {
        self.open_end(peer, stream)?;
        self.end(stream).peer_closed = true;
        if self.end(stream).closed {
            self.finish_handshake(stream, cx);
        } else {
            let error = self.peers.all.get(peer)?.error(&cx.own, "has closed the connection");
            self.fail(stream, error.with_kind(ErrorKind::Closed), cx);
        }
        Some(())
    }

    pub(super) fn close(&mut self, stream: StreamId, exposed: bool, cx: &mut Context) {
        // A service may write notes until it hears of the end, and none may follow the `Close`.
        if let Some(service) = self.end(stream).service.take() {
            cx.send(Msg::Service(service, StreamEvent::Ended { stream, error: revoked() }));
            return cx.tell_device(DeviceMsg::Close { stream, exposed });
        }
        let end = self.end(stream);
        end.closed = true;
        let (peer, remote, peer_closed) = (end.peer, end.remote, end.peer_closed);
        peer.and_then(|id| self.peers.all.get_mut(id)).into_iter().for_each(|peer| peer.closing += 1);
        peer.into_iter().for_each(|peer| cx.sessions.touch(peer));
        if let (Some(peer), Some(remote)) = (peer, remote) {
            cx.tell_peer(peer, Frame::Close { stream: remote });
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

    fn finish_handshake(&mut self, stream: StreamId, cx: &mut Context) {
        self.detach(stream, cx);
        self.end_exposure(stream, cx);
    }

    pub(super) fn drop_stream(&mut self, stream: StreamId, patience: Patience, flushed: Promise<()>, cx: &mut Context) {
        match self.end(stream).peer {
            Some(peer) => self.peers.linger(Some(peer), patience, flushed),
            None => flushed.answer(self.end(stream).unacked.take().map_or(Ok(()), Err)),
        }
        self.abandon(stream, cx);
    }

    pub(super) fn abandon(&mut self, stream: StreamId, cx: &mut Context) {
        let end = self.end(stream);
        (end.dropped, end.service) = (true, None);
        self.fail(stream, Error::new(ErrorKind::Cancelled, "the connection was closed with the request in flight"), cx);
        self.free_if_done(stream, cx);
    }

    pub(super) fn free_if_done(&mut self, stream: StreamId, cx: &mut Context) {
        let end = self.end(stream);
        if end.dropped && end.closed && end.peer.is_none() && end.exposure == Exposure::None {
            if self.ends.remove(usize::from(stream.0)).is_cut {
                cx.send(Msg::Access(AccessMsg::Freed(stream)));
            }
            cx.send(Msg::Stream(stream, StreamMsg::Stop));
        }
    }

    pub(super) fn revoke(&mut self, lease: &Arc<Lease>, cx: &mut Context) {
        for (id, _) in self.ends.iter().filter(|(_, end)| !end.closed) {
            cx.send(Msg::Stream(StreamId(id as u16), StreamMsg::Revoke(lease.clone())));
        }
        cx.send(Msg::Loopback(LoopbackMsg::Revoke(lease.clone())));
    }

    pub(super) fn set_waiting(&mut self, stream: StreamId, waiting: bool, cx: &mut Context) {
        let end = self.end(stream);
        if let Some(peer) = end.peer.filter(|_| std::mem::replace(&mut end.waiting, waiting) != waiting) {
            cx.sessions.count_waiting(peer, Need::Connect, waiting);
        }
    }

    pub(super) fn attach(&mut self, stream: StreamId, peer: PeerId) {
        self.end(stream).peer = Some(peer);
        self.peers.all.get_mut(peer).into_iter().for_each(|peer| peer.streams += 1);
    }

    pub(super) fn detach(&mut self, stream: StreamId, cx: &mut Context) {
        self.set_waiting(stream, false, cx);
        let end = &mut self.ends[usize::from(stream.0)];
        if let Some(peer) = end.peer.take().and_then(|id| self.peers.all.get_mut(id)) {
            peer.streams -= 1;
            peer.closing -= usize::from(end.closed);
        }
    }
}
