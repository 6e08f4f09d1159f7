//! Where messages meet receives and probes.

use super::dropped::Heir;
use super::peer::{Matched, Peer};
use super::{Group, Place};
use crate::actors::context::Context;
use crate::actors::message::{Claim, Dropped, Loan, Outgoing, Pattern, Status};
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind, Result};
use crate::wire::{Envelope, Note};

/// The most receives that a group may have posted, and the most messages that it may have claimed.
const RECEIVES_MAX: usize = 1 << 20;

/// A receive that no message has come for yet.
#[derive(Default)]
pub(super) struct Receive {
    pub(super) pattern: Pattern,
    pub(super) loan: Loan,
    /// The other member, if any, whose loss would fail it.
    pub(super) source: Option<usize>,
    pub(super) since: Time,
}

/// A message that no receive has yet.
pub(super) struct Arrival {
    pub(super) envelope: Envelope,
    pub(super) body: Body,
}

pub(super) enum Body {
    /// It has an id if its sender waits for the match.
    Copy {
        from: usize,
        id: Option<u64>,
        bytes: Box<[u8]>,
    },
    /// It stays even if its sender is lost, so that no later message is received in its place.
    Offered {
        from: usize,
        id: u64,
        total: usize,
    },
    /// From this rank to itself.
    Own(Outgoing),
    OwnCopy(Box<[u8]>),
    /// It is in the buffer of a dropped receive, or on its way there.
    Returned {
        total: usize,
        dropped: Box<Dropped>,
    },
}

impl Default for Arrival {
    fn default() -> Self {
        Self { envelope: Envelope::default(), body: Body::OwnCopy(Box::default()) }
    }
}

impl Arrival {
    pub(super) fn status(&self) -> Status {
        match &self.body {
            Body::Copy { bytes, .. } | Body::OwnCopy(bytes) => Status::whole(self.envelope, bytes.len()),
            Body::Offered { total, .. } | Body::Returned { total, .. } => Status::whole(self.envelope, *total),
            Body::Own(send) => send.status(),
        }
    }

    /// The rank that can retract it, and its id there.
    fn name(&self) -> Option<(usize, u64)> {
        match self.body {
            Body::Copy { from, id: Some(id), .. } | Body::Offered { from, id, .. } => Some((from, id)),
            _ => None,
        }
    }

    pub(super) fn abandon(self, error: Error, cx: &mut Context) {
        if let Body::Own(send) = self.body {
            send.loan.finish(Err(error), cx);
        }
    }
}

impl Group {
    /// Returns whether a message was waiting for it.
    #[inline(always)]
    pub(super) fn receive(&mut self, pattern: Pattern, loan: impl FnOnce() -> Loan, cx: &mut Context) -> bool {
        let source = self.source_of(&pattern);
        if let Some(arrival) = self.take_match(&pattern) {
            self.deliver(arrival, loan(), cx);
            return true;
        } else if self.posted.len() == RECEIVES_MAX {
            loan().finish(Err(too_many("posted receives")), cx);
        } else if let Err(error) = self.expect(source, |peer| peer.named += 1, cx) {
            loan().finish(Err(error), cx);
        } else {
            self.posted.push(
                #[inline(always)]
                |at| {
                    let loan = loan();
                    loan.promise.set_place(at);
                    Receive { pattern, loan, source, since: cx.now }
                },
            );
        }
        false
    }

    pub(super) fn probe(
        &mut self,
        pattern: &Pattern,
        claim: bool,
        cx: &mut Context,
    ) -> Result<Option<(Status, Option<Claim>)>> {
        let returned = self.returned.find(pattern).map(|(_, arrival)| arrival);
        let found = returned.or_else(|| self.unexpected.find(pattern).map(|at| self.unexpected.get(at)));
        let Some(status) = found.map(Arrival::status) else {
            // A caller who polls is waiting too, and must not do so for ever on a dead rank.
            return self.expect(self.source_of(pattern), |peer| peer.probed = true, cx).map(|()| None);
        };
        if claim && self.claimed.len() == RECEIVES_MAX {
            return Err(too_many("claimed messages"));
        }
        let claimed = claim.then(|| self.take_match(pattern)).flatten();
        Ok(Some((status, claimed.map(|arrival| Claim(self.claimed.insert(arrival))))))
    }

    #[inline(always)]
    fn take_match(&mut self, pattern: &Pattern) -> Option<Arrival> {
        if self.returned.is_empty() && self.unexpected.len() == 0 {
            return None;
        }
        self.search_match(*pattern)
    }

    #[inline(never)]
    fn search_match(&mut self, pattern: Pattern) -> Option<Arrival> {
        self.returned.take(&pattern).or_else(|| self.unexpected.find(&pattern).map(|at| self.take_unexpected(at)))
    }

    /// Watches a pattern's source, for the reason that `note` records. Fails if it is lost.
    #[inline(always)]
    fn expect(&mut self, source: Option<usize>, note: impl FnOnce(&mut Peer), cx: &mut Context) -> Result<()> {
        let Some(who) = source else { return Ok(()) };
        let (service, peer) = (self.service(), &mut self.peers[who]);
        if let Some(error) = &peer.failure {
            return Err(error.clone());
        } else if peer.inbound.is_none() {
            peer.dial(who, service, cx);
        }
        note(peer);
        peer.review(cx);
        Ok(())
    }

    pub(super) fn unpost(&mut self, at: usize, cx: &mut Context) -> Loan {
        let Receive { loan, source, .. } = self.posted.remove(at);
        self.retire(source, cx);
        loan
    }

    /// Takes the oldest receive that fits.
    pub(super) fn unpost_for(&mut self, envelope: Envelope, cx: &mut Context) -> Option<Loan> {
        let Receive { loan, source, .. } = std::mem::take(self.posted.take(envelope)?);
        self.retire(source, cx);
        Some(loan)
    }

    /// Follows the end of a posted receive.
    #[inline(always)]
    fn retire(&mut self, source: Option<usize>, cx: &mut Context) {
        if let Some(peer) = source.map(|who| &mut self.peers[who]) {
            peer.named -= 1;
            peer.review(cx);
        }
    }

    /// For a message in two pieces, of which the first is mostly empty. Returns `None` if the sender has gone beyond its credit.
    #[inline(always)]
    pub(super) fn take_copy(
        &mut self,
        from: usize,
        envelope: Envelope,
        id: Option<u64>,
        [first, last]: [&[u8]; 2],
        cx: &mut Context,
    ) -> Option<()> {
        let (peer, len) = (&mut self.peers[from], first.len() + last.len());
        peer.probed = false;
        peer.charged = Some(peer.charged + Note::cost(len)).filter(|&charged| charged <= Note::CREDIT)?;
        if let Some(&mut Receive { ref mut loan, source, .. }) = self.posted.take(envelope) {
            loan.fill_with_both(Status::whole(envelope, len), first, last, cx);
            self.retire(source, cx);
            self.release(from, len, id.map(|id| Note::Go { id, len: 0 }), cx);
        } else {
            self.keep(
                Arrival { envelope, body: Body::Copy { from, id, bytes: [first, last].concat().into() } },
                cx.now,
            );
        }
        Some(())
    }

    pub(super) fn arrive(&mut self, arrival: Arrival, cx: &mut Context) {
        match self.unpost_for(arrival.envelope, cx) {
            Some(loan) => self.deliver(arrival, loan, cx),
            None => self.keep(arrival, cx.now),
        }
    }

    fn keep(&mut self, arrival: Arrival, now: Time) {
        let at = self.unexpected.push(|_| arrival);
        let arrival = self.unexpected.get(at);
        if let Some((from, id)) = arrival.name() {
            self.peers[from].unmatched.insert(id, at);
        } else if let Body::Own(send) = &arrival.body {
            self.places.insert(send.loan.request(), (Place::Unexpected(at), now));
            self.own_waiting += 1;
        }
    }

    pub(super) fn take_unexpected(&mut self, at: usize) -> Arrival {
        let arrival = self.unexpected.remove(at);
        if let Some((from, id)) = arrival.name() {
            self.peers[from].unmatched.remove(&id);
        } else if let Body::Own(send) = &arrival.body {
            self.places.remove(&send.loan.request());
            self.own_waiting -= 1;
        }
        arrival
    }

    pub(super) fn deliver(&mut self, arrival: Arrival, mut loan: Loan, cx: &mut Context) {
        let whole = arrival.status();
        if matches!(arrival.body, Body::Offered { .. }) {
            loan.choose_buffer(whole.total);
        }
        let status = Status { len: whole.total.min(loan.buffer.len()), ..whole };
        match arrival.body {
            Body::Copy { from, id, bytes } => {
                loan.fill(status, &bytes, cx);
                self.release(from, bytes.len(), id.map(|id| Note::Go { id, len: 0 }), cx);
            }
            Body::Offered { from, id, .. } => self.fetch(from, id, status, loan, cx),
            Body::Own(send) => {
                loan.buffer.copy_from(&send.loan.buffer, status.len);
                // Programs expect a send to self to be over once its receive is, on whichever thread this runs.
                send.complete(cx);
                loan.finish(Ok(status), cx);
            }
            Body::Returned { dropped, .. } => self.heirs.push(Heir { loan, status, dropped }),
            Body::OwnCopy(bytes) => {
                self.own_cost -= Note::cost(bytes.len());
                loan.fill(status, &bytes, cx);
            }
        }
    }

    /// Frees the credit of a copy of `len` bytes, and gives its sender the answer that it waits for.
    #[inline(always)]
    fn release(&mut self, from: usize, len: usize, answer: Option<Note>, cx: &mut Context) {
        let peer = &mut self.peers[from];
        peer.freed += Note::cost(len);
        if let Some((link, answer)) = peer.inbound.as_ref().zip(answer) {
            link.tell(answer, cx);
        }
        peer.return_credit(answer.is_some(), cx);
    }

    fn fetch(&mut self, who: usize, id: u64, status: Status, loan: Loan, cx: &mut Context) {
        let (service, peer) = (self.service(), &mut self.peers[who]);
        let Some(link) = &mut peer.inbound else {
            return loan.finish(Err(peer.failure.clone().expect("a rank without its streams has failed")), cx);
        };
        let go = Note::Go { id, len: status.len as u64 };
        if status.len > Note::PAYLOAD_MAX {
            link.backlog.push_back(Matched { who, loan, status, go: Some(go), since: cx.now });
            link.post(service, &mut self.transfers, cx);
        } else {
            link.tell(go, cx);
            match status.len {
                0 => loan.finish(Ok(status), cx),
                _ => peer.awaited.push_back((loan, status, cx.now)),
            }
        }
        // The message may have been offered for want of credit.
        peer.return_credit(true, cx);
        peer.review(cx);
    }

    /// Answers a `Retract`, if the message is still unmatched.
    pub(super) fn give_back(&mut self, from: usize, id: u64, cx: &mut Context) -> Option<()> {
        let Some(&at) = self.peers[from].unmatched.get(&id) else { return Some(()) };
        match self.take_unexpected(at).body {
            Body::Copy { bytes, .. } => self.release(from, bytes.len(), Some(Note::Retracted { id }), cx),
            _ => self.peers[from].inbound.as_ref()?.tell(Note::Retracted { id }, cx),
        }
        Some(())
    }
}

#[cold]
fn too_many(what: &str) -> Error {
    Error::new(ErrorKind::Limit, format!("a group takes {RECEIVES_MAX} {what}"))
}
