//! A send, from the caller's hand to its match.

use super::peer::Matched;
use super::receiving::{Arrival, Body};
use super::{Group, Place, SELF};
use crate::actors::context::Context;
use crate::actors::message::{Outgoing, Queue, Rails};
use crate::error::{Error, ErrorKind};
use crate::hint::unlikely;
use crate::memory::SliceRef;
use crate::request::RequestId;
use crate::wire::{Envelope, Note, SPREAD_MIN};

impl Group {
    /// Copies a message into the session, if there is credit for it. Returns whether it did.
    #[inline(always)]
    pub(super) fn send_small(
        &mut self,
        who: usize,
        envelope: Envelope,
        bytes: SliceRef,
        rails: Option<&mut impl Rails>,
        cx: &mut Context,
    ) -> bool {
        let (peer, len) = (&mut self.peers[who], bytes.len());
        let Some(link) = peer.outbound.as_ref().filter(|link| link.copies(len, cx) && has_credit(len, peer.spent))
        else {
            return false;
        };
        peer.spent += Note::cost(len);
        link.tell_message(Note::Message { envelope }, bytes, rails, cx);
        if unlikely(len >= SPREAD_MIN) {
            peer.add_credit_to_packet(cx);
        }
        true
    }

    pub(super) fn send(&mut self, send: Outgoing, cx: &mut Context) {
        let (service, who, envelope, len) =
            (self.service(), self.who_is(send.to), send.envelope, send.loan.buffer.len());
        if !send.synchronous && self.send_small(who, envelope, send.loan.buffer.borrow(), Queue::NO_RAILS, cx) {
            return send.complete(cx);
        } else if who == SELF {
            return self.send_to_self(send, cx);
        }
        let peer = &mut self.peers[who];
        if let Some(error) = &peer.failure {
            return send.loan.finish(Err(error.clone()), cx);
        } else if peer.queued.len() + peer.offers.len() == Note::OFFERS_MAX {
            return send.refuse(cx);
        }
        let Some(link) = &peer.outbound else {
            self.places.insert(send.loan.request(), (Place::Queued(who), cx.now));
            peer.queued.push_back(send);
            return peer.dial(who, service, cx);
        };

        // With no credit the envelope still goes, since a posted receive may be waiting for it.
        let copied = link.copies(len, cx) && has_credit(len, peer.spent);
        peer.spent += if copied { Note::cost(len) } else { 0 };
        let id = peer.last_id + 1;
        match copied {
            true => {
                link.tell_message(Note::Synchronous { envelope, id }, send.loan.buffer.borrow(), Queue::NO_RAILS, cx)
            }
            false => link.tell(Note::Offer { envelope, id, total: len as u64 }, cx),
        }
        peer.last_id = id;
        self.places.insert(send.loan.request(), (Place::Offered(who, id), cx.now));
        peer.offers.insert(id, send);
        peer.review(cx);
    }

    fn send_to_self(&mut self, send: Outgoing, cx: &mut Context) {
        let (envelope, len) = (send.envelope, send.loan.buffer.len());
        let body = if self.posted.find(envelope).is_some() {
            Body::Own(send)
        } else if !send.synchronous && len <= cx.tagged_limit() && has_credit(len, self.own_cost) {
            let mut bytes = Vec::with_capacity(len);
            send.loan.buffer.append_to(&mut bytes);
            self.own_cost += Note::cost(len);
            send.complete(cx);
            Body::OwnCopy(bytes.into())
        } else if self.own_waiting < Note::OFFERS_MAX {
            Body::Own(send)
        } else {
            return send.refuse(cx);
        };
        self.arrive(Arrival { envelope, body }, cx);
    }

    /// Returns `None` if there is no such offer, or it is shorter than `len`.
    pub(super) fn go(&mut self, who: usize, id: u64, len: usize, cx: &mut Context) -> Option<()> {
        let (service, peer) = (self.service(), &mut self.peers[who]);
        let wanted = peer.offers.get(&id)?.loan.buffer.part(0, len)?;
        let (link, send) = (peer.outbound.as_mut()?, peer.offers.remove(&id)?);
        self.places.remove(&send.loan.request());
        if len > Note::PAYLOAD_MAX {
            link.backlog.push_back(Matched { who, status: send.status(), loan: send.loan, go: None, since: cx.now });
            link.post(service, &mut self.transfers, cx);
            return Some(());
        } else if len > 0 {
            // It has been truncated to too little for a job, and the CPU cannot read it.
            let readable = if wanted.is_on_accelerator() { SliceRef::default() } else { wanted.borrow() };
            link.tell_with(Note::Payload {}, readable, cx);
        }
        drop(wanted);
        send.complete(cx);
        Some(())
    }

    pub(super) fn unqueue(&mut self, who: usize, request: RequestId, cx: &mut Context) {
        let queued = &mut self.peers[who].queued;
        if let Some(send) = queued.iter().position(|it| it.loan.request() == request).and_then(|at| queued.remove(at)) {
            send.loan.finish(Err(Error::cancelled()), cx);
        }
    }

    pub(super) fn retract(&mut self, who: usize, id: u64, cx: &mut Context) {
        if let Some(link) = &self.peers[who].outbound {
            link.tell(Note::Retract { id }, cx);
        }
    }

    pub(super) fn retracted(&mut self, who: usize, id: u64, cx: &mut Context) -> Option<()> {
        let send = self.peers[who].offers.remove(&id)?;
        self.places.remove(&send.loan.request());
        send.loan.finish(Err(Error::cancelled()), cx);
        Some(())
    }
}

#[inline(always)]
fn has_credit(len: usize, spent: u64) -> bool {
    spent + Note::cost(len) <= Note::CREDIT
}

impl Outgoing {
    fn refuse(self, cx: &mut Context) {
        let message = format!("{} sends are already waiting for a match at rank {}", Note::OFFERS_MAX, self.to);
        self.loan.finish(Err(Error::new(ErrorKind::Limit, message)), cx);
    }
}
