//! How a group's streams begin and end, and who gets their notes.

use std::collections::VecDeque;

use super::Group;
use super::peer::{Link, Transfer};
use super::receiving::{Arrival, Body};
use crate::actors::context::Context;
use crate::actors::message::{DeviceMsg, Patience, Status, StreamEvent, complete};
use crate::error::{Error, ErrorKind, Result};
use crate::request::{Promise, Slot};
use crate::wire::{Envelope, ListenerId, Note, SPREAD_MIN, StreamId};

impl Group {
    pub(super) fn hear(&mut self, event: StreamEvent, cx: &mut Context) {
        match event {
            StreamEvent::Opened { token, stream, remote, process, note_max, .. } => {
                let message_max = note_max - Note::LEN_MAX;
                let link = Link { stream, remote, process, message_max, jobs: 0, backlog: VecDeque::new() };
                match token {
                    Some(who) => self.connected(who as usize, link, cx),
                    None => _ = self.strangers.insert(stream, link),
                }
            }
            StreamEvent::Refused { token, error } => self.lose(token as usize, &error, cx),
            StreamEvent::Done { token, result } => self.end_transfer(token as usize, result, cx),
            StreamEvent::Ended { stream, error } => match self.by_stream.get(stream.0.into()) {
                Some(who) => self.lose(who, &error, cx),
                None => self.greet(stream, None, cx),
            },
        }
    }

    #[inline(always)]
    pub(super) fn read_note(&mut self, stream: StreamId, bytes: &[u8], cx: &mut Context) {
        let Some(who) = self.by_stream.get(stream.0.into()) else { return self.read_hello(stream, bytes, cx) };
        // With its code known, the common note gets machine code of its own.
        let understood = match bytes.first() {
            Some(&Note::MESSAGE) => self.take_note(who, stream, bytes, cx),
            _ => self.take_rare_note(who, stream, bytes, cx),
        };
        if understood.is_none() {
            self.breach(who, stream, cx);
        }
    }

    #[cold]
    fn read_hello(&mut self, stream: StreamId, bytes: &[u8], cx: &mut Context) {
        match Note::read(bytes) {
            Some((Note::Hello { listener }, _)) => self.greet(stream, Some(listener), cx),
            _ => self.greet(stream, None, cx),
        }
    }

    #[inline(never)]
    fn take_rare_note(&mut self, from: usize, stream: StreamId, bytes: &[u8], cx: &mut Context) -> Option<()> {
        self.take_note(from, stream, bytes, cx)
    }

    fn connected(&mut self, who: usize, link: Link, cx: &mut Context) {
        let peer = &mut self.peers[who];
        if peer.failure.is_some() {
            return cx.tell_device(DeviceMsg::Release(link.stream));
        }
        link.tell(Note::Hello { listener: self.listener }, cx);
        self.by_stream.insert(link.stream.0.into(), who);
        peer.outbound = Some(link);
        peer.review(cx);
        for send in std::mem::take(&mut peer.queued) {
            self.places.remove(&send.loan.request());
            self.send(send, cx);
        }
    }

    /// Makes a stranger the stream from the member with this listener, or lets it go.
    /// Does nothing to a stream that we have released.
    fn greet(&mut self, stream: StreamId, listener: Option<ListenerId>, cx: &mut Context) {
        let Some(link) = self.strangers.remove(&stream) else { return };
        match listener.map(|listener| self.peer_at(listener)).map(|who| (who, &mut self.peers[who])) {
            Some((who, peer)) if peer.inbound.is_none() && peer.failure.is_none() => {
                self.by_stream.insert(stream.0.into(), who);
                peer.inbound = Some(link);
                peer.review(cx);
            }
            _ => cx.tell_device(DeviceMsg::Release(stream)),
        }
    }

    /// Returns `None` if the note breaks the protocol.
    #[inline(always)]
    fn take_note(&mut self, from: usize, stream: StreamId, bytes: &[u8], cx: &mut Context) -> Option<()> {
        let ((note, payload), peer) = (Note::read(bytes)?, &mut self.peers[from]);
        let inbound = peer.inbound.as_ref().is_some_and(|link| link.stream == stream);
        if payload.len() >= SPREAD_MIN && cx.own.spreads_packets() && !cx.has_neighbours {
            cx.spread_at = cx.now;
        }
        match (note, inbound) {
            (Note::Message { envelope }, true) if peer.parts.is_empty() => {
                self.take_copy(from, envelope, None, [&[], payload], cx)
            }
            (Note::Message { envelope }, true) => self.take_last_part(from, envelope, None, payload, cx),
            (Note::Synchronous { envelope, id }, true) => self.take_last_part(from, envelope, Some(id), payload, cx),
            (Note::Part {}, true) => {
                if peer.parts.is_empty() {
                    peer.parts = std::mem::take(&mut self.spare_parts);
                }
                (Note::cost(peer.parts.len() + payload.len()) <= Note::CREDIT).then(|| peer.parts.extend(payload))
            }
            (Note::Offer { envelope, id, total }, true) => {
                let body = Body::Offered { from, id, total: total.try_into().ok()? };
                peer.probed = false;
                (peer.unmatched.len() < Note::OFFERS_MAX).then(|| self.arrive(Arrival { envelope, body }, cx))
            }
            (Note::Payload {}, true) => {
                peer.awaited.front().filter(|(_, status, _)| [status.len, 0].contains(&payload.len()))?;
                peer.awaited.pop_front().map(|(mut loan, status, _)| loan.fill(status, payload, cx))
            }
            (Note::Retract { id }, true) => self.give_back(from, id, cx),
            (Note::Go { id, len }, false) => self.go(from, id, len.try_into().ok()?, cx),
            (Note::Retracted { id }, false) => self.retracted(from, id, cx),
            (Note::Credit { cost }, false) => peer.spent.checked_sub(cost).map(|spent| peer.spent = spent),
            _ => None,
        }?;
        self.peers[from].review(cx);
        Some(())
    }

    #[inline(never)]
    fn take_last_part(
        &mut self,
        from: usize,
        envelope: Envelope,
        id: Option<u64>,
        last: &[u8],
        cx: &mut Context,
    ) -> Option<()> {
        if self.peers[from].parts.is_empty() {
            return self.take_copy(from, envelope, id, [&[], last], cx);
        }
        let mut parts = std::mem::take(&mut self.peers[from].parts);
        let taken = self.take_copy(from, envelope, id, [&parts, last], cx);
        parts.clear();
        self.spare_parts = parts;
        taken
    }

    fn end_transfer(&mut self, token: usize, result: Result<Status>, cx: &mut Context) {
        let Transfer { who, stream, status, promise, .. } = self.transfers.remove(token);
        match &result {
            Ok(size) if (size.len, size.total) == (status.len, status.total) => {
                complete(promise, Ok(status), cx);
                let service = self.service();
                if let Some(link) = self.peers[who].link_mut(stream) {
                    link.jobs -= 1;
                    link.post(service, &mut self.transfers, cx);
                }
                return;
            }
            Ok(_) => self.breach(who, stream, cx),
            Err(error) => self.lose(who, error, cx),
        }
        // The job's own error may say only that we released its stream.
        complete(promise, Err(self.peers[who].failure.clone().expect("a rank without its streams has failed")), cx);
    }

    fn breach(&mut self, who: usize, stream: StreamId, cx: &mut Context) {
        if let Some(link) = self.peers[who].link_mut(stream) {
            let message = format!("peer {} broke the protocol of tagged messaging", link.process);
            let error = Error::of_peer(link.process.to_string(), Vec::new(), message);
            self.lose(who, &error, cx);
        }
    }

    /// Fails what depends on a rank. Its messages that have arrived whole can still be received.
    fn lose(&mut self, who: usize, cause: &Error, cx: &mut Context) {
        if self.peers[who].failure.is_some() {
            return;
        }
        let message = self.peers[who].rank.map_or_else(|| cause.to_string(), |rank| format!("rank {rank}: {cause}"));
        let error = match cause.peer() {
            Some(peer) => Error::of_peer(peer.into(), cause.rails().into(), message).with_kind(cause.kind()),
            None => Error::new(cause.kind(), message),
        };
        if self.peers[who].named > 0 {
            for at in self.posted.places(|receive| receive.source == Some(who)) {
                self.unpost(at, cx).finish(Err(error.clone()), cx);
            }
        }
        let parted = Slot::new();
        let flushed = parted.promise();
        self.part_with(who, &error, &flushed, cx);
        flushed.keep(());
        self.peers[who].parted = (cause.kind() == ErrorKind::PeerLost).then_some(parted);
    }

    /// Closes a rank's streams, and holds `flushed` back until it has what was sent on them.
    pub(super) fn part_with(&mut self, who: usize, error: &Error, flushed: &Promise<()>, cx: &mut Context) {
        let peer = &mut self.peers[who];
        peer.failure.get_or_insert_with(|| error.clone());
        for link in peer.take_links() {
            self.by_stream.remove(link.stream.0.into());
            cx.tell_device(DeviceMsg::Drop(link.stream, Patience::Linger, flushed.split()));
            link.backlog.into_iter().for_each(|matched| matched.loan.finish(Err(error.clone()), cx));
        }
        let sends = peer.queued.drain(..).chain(peer.offers.drain().map(|(_, send)| send)).map(|send| send.loan);
        for loan in sends.chain(peer.awaited.drain(..).map(|(loan, ..)| loan)) {
            self.places.remove(&loan.request());
            loan.finish(Err(error.clone()), cx);
        }
    }
}
