//! How streams begin: listening, accepting and connecting.

use rustc_hash::FxHashSet;

use super::Device;
use super::ends::{End, STREAMS_MAX};
use crate::actors::context::Context;
use crate::actors::message::{Callee, Condition, Msg, Remote, SenderMsg, Service, StreamEvent, StreamMsg};
use crate::actors::peer::PEERS_MAX;
use crate::actors::time::Time;
use crate::actors::waitlist::Waitlist;
use crate::error::{Error, ErrorKind, Result};
use crate::request::{Promise, Slot};
use crate::wire::{Frame, ListenerId, PeerId, Refusal, StreamId};

/// The most connections that may wait on one listener.
const BACKLOG_MAX: usize = 16 * 1024;

#[derive(Default)]
pub(super) struct Listener {
    /// If it has one, that gets every stream at once.
    service: Option<Service>,
    pub(super) backlog: Waitlist<StreamId>,
    /// The streams that join the backlog when their senders confirm them.
    pub(super) unconfirmed: FxHashSet<StreamId>,
    /// What an offer must have.
    pub(super) condition: Option<Condition>,
    /// For the next caller who finds the backlog empty.
    failure: Option<Error>,
    /// When a caller last asked for a stream.
    pub(super) asked_at: Time,
}

impl Listener {
    /// Tells the caller who would have had a connection why it has come to nothing.
    pub(super) fn fail_one_accept(&mut self, error: Error) {
        match self.backlog.next_taker() {
            Some(taker) => taker.fail(error),
            None => self.failure = Some(error),
        }
    }
}

/// A connect that the peer has not answered.
pub(super) struct Connecting {
    listener: ListenerId,
    pub(super) asker: Asker,
    pub(super) since: Time,
}

impl Connecting {
    pub(super) fn new(listener: ListenerId, asker: Asker, since: Time) -> Self {
        Self { listener, asker, since }
    }
}

pub(super) enum Asker {
    Caller(Promise<()>),
    Service(Service, u64),
}

impl Device {
    pub(super) fn listen(&mut self, id: ListenerId, service: Option<Service>) {
        self.listeners.insert(id, Listener { service, ..Listener::default() });
    }

    pub(super) fn unlisten(&mut self, id: ListenerId, cx: &mut Context) {
        let closed = Error::new(ErrorKind::Cancelled, "the listener has been closed");
        let listener = self.listeners.remove(&id).unwrap_or_default();
        for stream in listener.backlog.close(&closed).into_iter().chain(listener.unconfirmed) {
            self.abandon(stream, cx);
        }
    }

    pub(super) fn accept(&mut self, id: ListenerId, accepted: Promise<StreamId>, now: Time) {
        if let Some(listener) = self.listeners.get_mut(&id) {
            match listener.failure.take_if(|_| listener.backlog.len() == 0) {
                Some(error) => accepted.fail(error),
                None => listener.backlog.ask(accepted),
            }
            listener.asked_at = now;
        }
    }

    pub(super) fn unaccept(&mut self, id: ListenerId, slot: &Slot<StreamId>, cx: &mut Context) {
        match self.listeners.get_mut(&id) {
            Some(listener) => listener.backlog.take_back(slot),
            None => slot.read(|stream| *stream).into_iter().for_each(|stream| self.abandon(stream, cx)),
        }
    }

    pub(super) fn connect(&mut self, to: Callee, asker: Asker, cx: &mut Context) -> Result<StreamId> {
        let (stream, peer, listener) = self.open_sender(to, cx)?;
        self.request_stream(stream, peer, Connecting::new(listener, asker, cx.now), cx);
        Ok(stream)
    }

    /// Makes the sending end, and finds whom it is to ask for a stream.
    pub(super) fn open_sender(&mut self, to: Callee, cx: &mut Context) -> Result<(StreamId, PeerId, ListenerId)> {
        let full =
            || Error::new(ErrorKind::Limit, format!("a device takes {STREAMS_MAX} connections and {PEERS_MAX} peers"));
        if self.ends.len() == STREAMS_MAX {
            return Err(full());
        }
        let (peer, listener) = match to {
            Callee::Known(peer, listener) if self.peers.all.get(peer).is_some() => (peer, listener),
            Callee::Known(..) => return Err(Error::new(ErrorKind::PeerLost, "the peer was lost as the connect began")),
            Callee::Beside(stream, listener) => {
                let peer = self.ends.get(usize::from(stream.0)).and_then(|end| end.peer);
                (peer.ok_or_else(|| Error::new(ErrorKind::Closed, "the connection to the peer has ended"))?, listener)
            }
            Callee::Invited(to) => {
                let known = self.peers.find(to.incarnation);
                let peer = known.or_else(|| self.add_peer(to.incarnation, to.process.clone(), cx)).ok_or_else(full)?;
                self.peers.all.get_mut(peer).into_iter().for_each(|peer| peer.learn_rails(&cx.own, to.rails.clone()));
                (peer, to.listener)
            }
        };
        let stream = StreamId(self.ends.insert(End::default()) as u16);
        cx.send(Msg::Stream(stream, StreamMsg::StartSender));
        Ok((stream, peer, listener))
    }

    pub(super) fn request_stream(&mut self, stream: StreamId, peer: PeerId, connecting: Connecting, cx: &mut Context) {
        let (listener, sender) = (connecting.listener, stream);
        let frame = match self.condition_of(stream) {
            Some(condition) => Frame::Offer { listener, sender, condition: condition.code },
            None => Frame::Connect { listener, sender },
        };
        cx.tell_peer(peer, frame);
        self.end(stream).connecting = Some(connecting);
        self.attach(stream, peer);
        self.set_waiting(stream, true, cx);
        self.peers.all[peer].probe(cx);
    }

    /// Takes the connects that are under way from a peer's record, so that they outlive it.
    pub(super) fn take_connects(&mut self, peer: PeerId, cx: &mut Context) -> Vec<(StreamId, Connecting)> {
        let streams = self.streams_of(peer).into_iter();
        let connects: Vec<_> =
            streams.filter_map(|stream| Some((stream, self.end(stream).connecting.take()?))).collect();
        connects.iter().for_each(|&(stream, _)| self.detach(stream, cx));
        connects
    }

    pub(super) fn take_connect(&mut self, peer: PeerId, listener: ListenerId, sender: StreamId, cx: &mut Context) {
        if let Some(stream) = self.open_receiver(peer, listener, sender, cx) {
            self.deliver(listener, stream, peer, cx);
        }
    }

    /// Makes the receiving end and tells the peer, or else refuses it.
    pub(super) fn open_receiver(
        &mut self,
        peer: PeerId,
        listener: ListenerId,
        sender: StreamId,
        cx: &mut Context,
    ) -> Option<StreamId> {
        let reason = match self.listeners.get(&listener) {
            None => Refusal::NO_LISTENER,
            Some(listener) if listener.backlog.len() + listener.unconfirmed.len() >= BACKLOG_MAX => {
                Refusal::BACKLOG_FULL
            }
            Some(_) if self.ends.len() == STREAMS_MAX => Refusal::STREAMS_FULL,
            Some(_) => {
                let stream = StreamId(self.ends.insert(End { remote: Some(sender), ..End::default() }) as u16);
                let credit = cx.session(peer).eager_credit();
                cx.send(Msg::Stream(stream, StreamMsg::StartReceiver(Remote { peer, stream: sender }, credit)));
                self.attach(stream, peer);
                cx.tell_peer(peer, Frame::Accept { stream: sender, receiver: stream });
                return Some(stream);
            }
        };
        cx.tell_peer(peer, Frame::Refuse { stream: sender, reason });
        None
    }

    /// Hands a new receiving end to whoever accepts on the listener.
    pub(super) fn deliver(&mut self, listener: ListenerId, stream: StreamId, peer: PeerId, cx: &mut Context) {
        let Some(listener) = self.listeners.get_mut(&listener) else { return };
        match listener.service {
            Some(service) => self.give_to(service, None, stream, peer, cx),
            None => listener.backlog.offer(stream),
        }
    }

    fn give_to(&mut self, service: Service, token: Option<u64>, stream: StreamId, peer: PeerId, cx: &mut Context) {
        self.end(stream).service = Some(service);
        let (incarnation, process) = (self.peers.all[peer].incarnation, self.peers.all[peer].process.clone());
        let note_max = cx.session(peer).eager_max();
        let remote = Remote { peer, stream: self.end(stream).remote.expect("the stream has been accepted") };
        cx.send(Msg::Service(service, StreamEvent::Opened { token, stream, remote, incarnation, process, note_max }));
    }

    pub(super) fn unaccepted(&mut self, peer: PeerId, stream: StreamId) -> Option<&mut End> {
        self.ends.get_mut(usize::from(stream.0)).filter(|end| end.peer == Some(peer) && end.remote.is_none())
    }

    pub(super) fn take_accept(
        &mut self,
        peer: PeerId,
        stream: StreamId,
        receiver: StreamId,
        cx: &mut Context,
    ) -> Option<()> {
        let eager_max = cx.session(peer).eager_max();
        let end = self.unaccepted(peer, stream)?;
        end.remote = Some(receiver);
        let credit = cx.session(peer).eager_credit();
        cx.send(Msg::Sender(
            stream,
            SenderMsg::Accepted { remote: Remote { peer, stream: receiver }, eager_max, credit },
        ));
        match (end.connecting.take().map(|connecting| connecting.asker), end.closed) {
            (Some(Asker::Caller(accepted)), _) => accepted.keep(()),
            (Some(Asker::Service(service, token)), _) => self.give_to(service, Some(token), stream, peer, cx),
            (None, true) => cx.tell_peer(peer, Frame::Close { stream: receiver }),
            (None, false) => {}
        }
        self.set_waiting(stream, false, cx);
        Some(())
    }

    pub(super) fn take_refusal(
        &mut self,
        peer: PeerId,
        stream: StreamId,
        reason: Refusal,
        cx: &mut Context,
    ) -> Option<()> {
        self.unaccepted(peer, stream)?;
        let error = self.peers.all.get(peer)?.error(&cx.own, &format!("refused the connection: {}", reason.describe()));
        self.sever(stream, &error.with_kind(ErrorKind::Refused), cx);
        Some(())
    }
}
