//! How a group's streams begin and end, and who gets their notes.

use std::collections::VecDeque;

use super::Group;
use super::peer::{Link, Transfer};
use super::receiving::{Arrival, Body};
use crate::actors::context::Context;
use crate::actors::message::{DeviceMsg, Patience, Size, StreamEvent, answer};
use crate::error::{Error, ErrorKind, Result};
use crate::slot::{Promise, Slot};
use crate::wire::{ListenerId, Note, StreamId};

impl Group {
    pub(super) fn hear(&mut self, event: StreamEvent, cx: &mut Context<'_>) {
        match event {
            StreamEvent::Opened { token, stream, process, note_max, .. } => {
                let message_max = note_max - Note::LEN_MAX;
                let link = Link { stream, process, message_max, jobs: 0, backlog: VecDeque::new() };
                match token {
                    Some(who) => self.connected(who as usize, link, cx),
                    None => _ = self.strangers.insert(stream, link),
                }
            }
            StreamEvent::Refused { token, error } => self.lose(token as usize, &error, cx),
            StreamEvent::Done { token, result } => self.end_transfer(token as usize, result, cx),
            StreamEvent::Ended { stream, error } => match self.by_stream.get(&stream) {
                Some(&who) => self.lose(who, &error, cx),
                None => self.greet(stream, None, cx),
            },
        }
    }

    pub(super) fn read_note(&mut self, stream: StreamId, bytes: &[u8], cx: &mut Context<'_>) {
        match (self.by_stream.get(&stream), Note::read(bytes)) {
            (Some(&who), note) => {
                if note.and_then(|(note, payload)| self.take_note(who, stream, note, payload, cx)).is_none() {
                    self.breach(who, stream, cx);
                }
            }
            (None, Some((Note::Hello { listener }, _))) => self.greet(stream, Some(listener), cx),
            (None, _) => self.greet(stream, None, cx),
        }
    }

    fn connected(&mut self, who: usize, link: Link, cx: &mut Context<'_>) {
        let peer = &mut self.peers[who];
        if peer.failure.is_some() {
            return cx.tell_device(DeviceMsg::Release(link.stream));
        }
        link.tell(Note::Hello { listener: self.listener }, &mut self.pool, cx);
        self.by_stream.insert(link.stream, who);
        peer.outbound = Some(link);
        peer.review(cx);
        for send in std::mem::take(&mut peer.queued) {
            self.places.remove(&send.loan.request());
            self.send(send, cx);
        }
    }

    /// Makes a stranger the stream from the member with this listener, or lets it go.
    /// Does nothing to a stream that we have released.
    fn greet(&mut self, stream: StreamId, listener: Option<ListenerId>, cx: &mut Context<'_>) {
        let Some(link) = self.strangers.remove(&stream) else { return };
        match listener.map(|listener| self.peer_at(listener)).map(|who| (who, &mut self.peers[who])) {
            Some((who, peer)) if peer.inbound.is_none() && peer.failure.is_none() => {
                self.by_stream.insert(stream, who);
                peer.inbound = Some(link);
                peer.review(cx);
            }
            _ => cx.tell_device(DeviceMsg::Release(stream)),
        }
    }

    /// Returns `None` if the note breaks the protocol.
    fn take_note(
        &mut self,
        from: usize,
        stream: StreamId,
        note: Note,
        payload: &[u8],
        cx: &mut Context<'_>,
    ) -> Option<()> {
        let peer = &mut self.peers[from];
        let inbound = peer.inbound.as_ref().is_some_and(|link| link.stream == stream);
        match (note, inbound) {
            (Note::Message { envelope }, true) => self.take_copy(from, envelope, None, payload, cx),
            (Note::Synchronous { envelope, id }, true) => self.take_copy(from, envelope, Some(id), payload, cx),
            (Note::Offer { envelope, id, total }, true) => {
                let body = Body::Offered { from, id, total: total.try_into().ok()? };
                peer.probed = false;
                (peer.unmatched.len() < Note::OFFERS_MAX).then(|| self.arrive(Arrival { envelope, body }, cx))
            }
            (Note::Payload {}, true) => {
                peer.awaited.front().filter(|(_, status, _)| status.len == payload.len())?;
                peer.awaited.pop_front().map(|(loan, status, _)| loan.fill(status, payload, cx))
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

    fn end_transfer(&mut self, token: usize, result: Result<Size>, cx: &mut Context<'_>) {
        let Transfer { who, stream, status, promise, .. } = self.transfers.remove(token);
        match &result {
            Ok(size) if *size == (Size { len: status.len, total: status.total }) => {
                answer(promise, Ok(status), cx);
                let service = self.service();
                if let Some(link) = self.peers[who].link_mut(stream) {
                    link.jobs -= 1;
                    link.post(service, &mut self.transfers, &mut self.pool, cx);
                }
                return;
            }
            Ok(_) => self.breach(who, stream, cx),
            Err(error) => self.lose(who, error, cx),
        }
        // The job's own error may say only that we released its stream.
        answer(promise, Err(self.peers[who].failure.clone().expect("a rank without its streams has failed")), cx);
    }

    fn breach(&mut self, who: usize, stream: StreamId, cx: &mut Context<'_>) {
        if let Some(link) = self.peers[who].link_mut(stream) {
            let message = format!("peer {} broke the protocol of tagged messaging", link.process);
            let error = Error::of_peer(link.process.to_string(), Vec::new(), message);
            self.lose(who, &error, cx);
        }
    }

    /// Fails what depends on a rank. Its messages that have arrived whole can still be received.
    fn lose(&mut self, who: usize, cause: &Error, cx: &mut Context<'_>) {
        if self.peers[who].failure.is_some() {
            return;
        }
        let message = self.peers[who].rank.map_or_else(|| cause.to_string(), |rank| format!("rank {rank}: {cause}"));
        let error = match cause.peer() {
            Some(peer) => Error::of_peer(peer.into(), cause.rails().into(), message).with_kind(cause.kind()),
            None => Error::new(cause.kind(), message),
        };
        if self.peers[who].named > 0 {
            for at in self.posted.places(|receive| self.source_of(&receive.pattern) == Some(who)) {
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
    pub(super) fn part_with(&mut self, who: usize, error: &Error, flushed: &Promise<()>, cx: &mut Context<'_>) {
        let peer = &mut self.peers[who];
        peer.failure.get_or_insert_with(|| error.clone());
        for link in peer.take_links() {
            self.by_stream.remove(&link.stream);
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
