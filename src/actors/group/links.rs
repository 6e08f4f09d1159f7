//! How a group's streams begin and end, and who gets their notes.

use std::collections::VecDeque;

use super::Group;
use super::peer::{Link, Transfer};
use super::receiving::{Arrival, Body};
use crate::actors::job::Size;
use crate::actors::service::News;
use crate::actors::{Context, DeviceMsg};
use crate::error::{Error, Result};
use crate::slot::Promise;
use crate::wire::{Note, StreamId};

impl Group {
    pub(super) fn hear(&mut self, news: News, cx: &mut Context<'_>) {
        match news {
            News::Opened { token, stream, process, note_max, .. } => {
                let message_max = note_max - Note::LEN_MAX;
                let link = Link { stream, process, message_max, jobs: 0, backlog: VecDeque::new() };
                match token {
                    Some(rank) => self.connected(rank as u32, link, cx),
                    None => _ = self.strangers.insert(stream, link),
                }
            }
            News::Refused { token, error } => self.lose(token as u32, &error, cx),
            News::Note { stream, bytes } => match (self.ranks.get(&stream), Note::decode(bytes.bytes())) {
                (Some(&rank), note) => {
                    if note.and_then(|(note, payload)| self.take_note(rank, stream, note, payload, cx)).is_none() {
                        self.breach(rank, stream, cx);
                    }
                }
                (None, Some((Note::Hello { rank }, _))) => self.greet(stream, Some(rank), cx),
                (None, _) => self.greet(stream, None, cx),
            },
            News::Done { token, result } => self.end_transfer(token as usize, result, cx),
            News::Ended { stream, error } => match self.ranks.get(&stream) {
                Some(&rank) => self.lose(rank, &error, cx),
                None => self.greet(stream, None, cx),
            },
        }
    }

    fn connected(&mut self, rank: u32, link: Link, cx: &mut Context<'_>) {
        let Some(peer) = self.peers.get_mut(&rank).filter(|peer| peer.failure.is_none()) else {
            return cx.tell_device(DeviceMsg::Release(link.stream));
        };
        link.tell(Note::Hello { rank: self.rank }, &mut self.pool, cx);
        self.ranks.insert(link.stream, rank);
        peer.outbound = Some(link);
        peer.review(cx);
        for send in std::mem::take(&mut peer.queued) {
            self.places.remove(&send.loan.request());
            self.send(send, cx);
        }
    }

    /// Makes a stranger the stream from `rank`, or lets it go. Does nothing to a stream that we have released.
    fn greet(&mut self, stream: StreamId, rank: Option<u32>, cx: &mut Context<'_>) {
        let Some(link) = self.strangers.remove(&stream) else { return };
        match rank.map(|rank| (rank, self.peers.entry(rank).or_default())) {
            Some((rank, peer)) if peer.inbound.is_none() && peer.failure.is_none() => {
                self.ranks.insert(stream, rank);
                peer.inbound = Some(link);
                peer.review(cx);
            }
            _ => cx.tell_device(DeviceMsg::Release(stream)),
        }
    }

    /// Returns `None` if the note breaks the protocol.
    fn take_note(
        &mut self,
        from: u32,
        stream: StreamId,
        note: Note,
        payload: &[u8],
        cx: &mut Context<'_>,
    ) -> Option<()> {
        let peer = self.peers.get_mut(&from)?;
        let inbound = peer.inbound.as_ref().is_some_and(|link| link.stream == stream);
        match (note, inbound) {
            (Note::Message { envelope }, true) => self.take_copy(from, envelope, None, payload, cx),
            (Note::Synchronous { envelope, id }, true) => self.take_copy(from, envelope, Some(id), payload, cx),
            (Note::Offer { envelope, id, total }, true) => {
                let body = Body::Offered { from, id, total: total.try_into().ok()? };
                peer.probed = false;
                (peer.unmatched.len() < Note::OFFERS_MAX).then(|| self.arrive(Arrival { envelope, body }, cx))
            }
            (Note::Payload, true) => {
                peer.awaited.front().filter(|(_, status)| status.len == payload.len())?;
                peer.awaited.pop_front().map(|(loan, status)| loan.fill(status, payload))
            }
            (Note::Retract { id }, true) => self.give_back(from, id, cx),
            (Note::Go { id, len }, false) => self.go(from, id, len.try_into().ok()?, cx),
            (Note::Retracted { id }, false) => self.retracted(from, id),
            (Note::Credit { cost }, false) => peer.spent.checked_sub(cost).map(|spent| peer.spent = spent),
            _ => None,
        }?;
        self.peers.get_mut(&from).map(|peer| peer.review(cx))
    }

    fn end_transfer(&mut self, token: usize, result: Result<Size>, cx: &mut Context<'_>) {
        let Transfer { rank, stream, status, promise } = self.transfers.remove(token);
        match &result {
            Ok(size) if *size == (Size { len: status.len, total: status.total }) => {
                promise.keep(status);
                let service = self.service();
                if let Some(link) = self.peers.get_mut(&rank).and_then(|peer| peer.link_mut(stream)) {
                    link.jobs -= 1;
                    link.post(service, &mut self.transfers, &mut self.pool, cx);
                }
                return;
            }
            Ok(_) => self.breach(rank, stream, cx),
            Err(error) => self.lose(rank, error, cx),
        }
        // The job's own error may say only that we released its stream.
        promise.fail(self.peers[&rank].failure.clone().expect("a rank without its streams has failed"));
    }

    fn breach(&mut self, rank: u32, stream: StreamId, cx: &mut Context<'_>) {
        if let Some(link) = self.peers.get_mut(&rank).and_then(|peer| peer.link_mut(stream)) {
            let message = format!("peer {} broke the protocol of tagged messaging", link.process);
            let error = Error::of_peer(link.process.to_string(), Vec::new(), message);
            self.lose(rank, &error, cx);
        }
    }

    /// Fails what depends on a rank. Its messages that have arrived whole can still be received.
    fn lose(&mut self, rank: u32, cause: &Error, cx: &mut Context<'_>) {
        if self.peers.get(&rank).is_none_or(|peer| peer.failure.is_some()) {
            return;
        }
        let message = format!("rank {rank}: {cause}");
        let error = match cause.peer() {
            Some(peer) => Error::of_peer(peer.into(), cause.rails().into(), message).with_kind(cause.kind()),
            None => Error::new(cause.kind(), message),
        };
        if self.peers[&rank].named > 0 {
            for at in self.posted.places(|receive| receive.pattern.peer == Some(rank)) {
                self.unpost(at, cx).finish(Err(error.clone()));
            }
        }
        self.part_with(rank, &error, &Promise::unheeded(), cx);
    }

    /// Closes a rank's streams, and holds `flushed` back until it has what was sent on them.
    pub(super) fn part_with(&mut self, rank: u32, error: &Error, flushed: &Promise<()>, cx: &mut Context<'_>) {
        let Some(peer) = self.peers.get_mut(&rank) else { return };
        peer.failure.get_or_insert_with(|| error.clone());
        for link in peer.take_links() {
            self.ranks.remove(&link.stream);
            cx.tell_device(DeviceMsg::Drop(link.stream, flushed.split()));
            link.backlog.into_iter().for_each(|matched| matched.loan.finish(Err(error.clone())));
        }
        let sends = peer.queued.drain(..).chain(peer.offers.drain().map(|(_, send)| send)).map(|send| send.loan);
        for loan in sends.chain(peer.awaited.drain(..).map(|(loan, _)| loan)) {
            self.places.remove(&loan.request());
            loan.finish(Err(error.clone()));
        }
    }
}
