//! Hands packets, stripes and receives to the provider, and queues what it will not take yet.

use slog::debug;

use super::Rail;
use super::ledger::Owner;
use super::target::{QueuedPacket, Target};
use crate::actors::buffer::Buffer;
use crate::actors::context::Context;
use crate::actors::message::{Carrier, DirectWrite, Msg, ReceiverMsg, SchedulerMsg, Stripe, TargetId, Ticket, Write};
use crate::fabric::{Destination, Fabric, Operation, Refusal, Route};
use crate::hint::{expected, likely};

impl<F: Fabric + ?Sized> Rail<F> {
    /// For the control route. A packet that fails is not reported: it comes again, as a message.
    #[inline(always)]
    pub(super) fn try_packet(
        &mut self,
        to: TargetId,
        len: usize,
        send: impl FnOnce(&mut F, Destination) -> Result<(), Refusal>,
    ) -> bool {
        if self.recent.is_none_or(|(peer, rail, _)| peer != to.peer || rail != to.rail) {
            self.find_idle(to);
        }
        let Some((.., destination)) = self.recent else { return false };
        if let Err(refusal) = send(&mut self.fabric, destination) {
            return refused(refusal);
        }
        self.ledger.traffic.packet_bytes_sent += len as u64;
        true
    }

    /// Makes the target the recent one, unless it is unknown or has packets waiting.
    #[inline(never)]
    fn find_idle(&mut self, to: TargetId) {
        let target = self.index.get(to).map(|at| &self.ledger.targets[at]).filter(|target| target.packets.is_empty());
        self.recent = target.map(|target| (to.peer, to.rail, target.destination));
    }

    pub(super) fn send_packet(&mut self, to: TargetId, bytes: Buffer, cx: &mut Context) {
        self.recent = None;
        let Some(at) = self.index.get(to) else { return };
        self.ledger.targets[at].queue_packet(QueuedPacket { bytes, since: cx.now });
        self.start(at, cx);
    }

    /// As [`Self::try_packet`].
    #[inline(never)]
    pub(super) fn try_write(&mut self, stripe: &DirectWrite) -> bool {
        let Some(at) = expected(self.index.get(stripe.to)) else { return false };
        if !likely(self.is_next(stripe.to, at)) {
            return false;
        }
        let (fabric, to) = (&mut *self.fabric, self.ledger.targets[at].destination);
        match self.ledger.post_stripe(
            at,
            stripe.ticket,
            #[inline(always)]
            move |id| fabric.write(id, to, stripe.source, stripe.pieces, stripe.write.target, stripe.write.notice),
        ) {
            Ok(()) => true,
            Err(refusal) => refused(refusal),
        }
    }

    /// Whether a stripe for the target at this place need not wait.
    #[inline(always)]
    fn is_next(&self, to: TargetId, at: usize) -> bool {
        self.endpoints.may_send() && self.is_admitted(to) && self.ledger.targets[at].stripes.is_empty()
    }

    pub(super) fn send_stripe(&mut self, Stripe { to, ticket, source, pieces, carrier }: Stripe, cx: &mut Context) {
        let Some(at) = self.index.get(to) else {
            drop(source);
            return cx.tell_scheduler(SchedulerMsg::Returned { ticket, sent: false });
        };
        let (is_next, to) = (self.is_next(to, at), self.ledger.targets[at].destination);
        let operation = match carrier {
            Carrier::Write(Write { target, notice }) => Operation::Write { to, source, pieces, target, notice },
            Carrier::Tagged(tag) => Operation::Send { to, source, tag },
        };
        let owner = Owner::Scheduler { ticket, target: at };
        match if is_next {
            self.ledger.post_stripe(at, ticket, |id| self.fabric.post(id, &operation))
        } else {
            Err(Refusal::Again)
        } {
            Ok(()) => {}
            Err(Refusal::Again) => self.queue_stripe(at, operation, ticket, cx),
            Err(Refusal::Failed(error)) => {
                self.ledger.note_failure("a stripe was refused", error, cx);
                self.ledger.fail(owner, cx);
            }
        }
    }

    fn queue_stripe(&mut self, at: usize, operation: Operation, ticket: Ticket, cx: &mut Context) {
        let target = &mut self.ledger.targets[at];
        target.queue_stripe(operation, ticket, cx.now);
        if target.stripes.len() == 1 {
            cx.wake_at(target.retry.refused(cx.now));
            self.backed_up.push(at);
        }
    }

    /// Sends the packet that has just been queued, unless it has to wait its turn.
    fn start(&mut self, at: usize, cx: &mut Context) {
        if self.ledger.targets[at].packets.len() == 1 && !self.post_queue(at, cx) {
            self.backed_up.push(at);
        }
    }

    /// Returns whether the target's queue is now empty.
    pub(super) fn post_queue(&mut self, at: usize, cx: &mut Context) -> bool {
        let emptied = match self.ledger.targets[at].id.route {
            Some(route) => self.post_packets(at, route, cx),
            None => self.post_stripes(at, cx),
        };
        if !emptied {
            cx.wake_at(self.ledger.targets[at].retry.refused(cx.now));
        }
        emptied
    }

    fn post_packets(&mut self, at: usize, route: Route, cx: &mut Context) -> bool {
        match if route == Route::Spare { self.open_spare(cx.now) } else { Ok(()) } {
            Ok(()) => {}
            Err(Refusal::Again) => return false,
            Err(Refusal::Failed(error)) => {
                debug!(cx.log, "cannot open a spare endpoint: {error}");
                self.ledger.targets[at].packets.clear();
            }
        }
        while let Some(packet) = self.ledger.targets[at].packets.pop_front() {
            if cx.now.since(packet.since) < Target::PACKET_AGE_MAX && !self.post_packet(at, route, &packet.bytes, cx) {
                self.ledger.targets[at].packets.push_front(packet);
                return false;
            }
        }
        true
    }

    /// Returns false if it has to be tried again.
    fn post_packet(&mut self, at: usize, route: Route, packet: &[u8], cx: &mut Context) -> bool {
        let target = &mut self.ledger.targets[at];
        match self.fabric.send_packet(route, target.destination, packet) {
            Ok(()) => {
                target.retry.reset();
                self.ledger.traffic.packet_bytes_sent += packet.len() as u64;
            }
            Err(Refusal::Again) => return false,
            // The rail works without a spare endpoint, so what that lacks is no shortage.
            Err(Refusal::Failed(error)) if route == Route::Spare => debug!(cx.log, "a ping was lost: {error}"),
            Err(Refusal::Failed(error)) => self.ledger.note_failure("a packet was lost", error, cx),
        }
        true
    }

    fn post_stripes(&mut self, at: usize, cx: &mut Context) -> bool {
        while let Some((operation, ticket)) = self.ledger.targets[at].stripes.pop_front() {
            let may_send = self.endpoints.may_send() && self.is_admitted(self.ledger.targets[at].id);
            let owner = Owner::Scheduler { ticket, target: at };
            match may_send.then(|| self.ledger.post_stripe(at, ticket, |id| self.fabric.post(id, &operation))) {
                Some(Ok(())) => {}
                None | Some(Err(Refusal::Again)) => {
                    self.ledger.targets[at].stripes.push_front((operation, ticket));
                    return self.ledger.give_back_if_unconnected(at, cx);
                }
                Some(Err(Refusal::Failed(error))) => {
                    self.ledger.note_failure("a stripe was refused", error, cx);
                    self.ledger.fail(owner, cx);
                }
            }
        }
        true
    }

    /// For an operation of the inbound endpoint.
    pub(super) fn receive(&mut self, operation: Operation, owner: Owner, cx: &mut Context) {
        self.receives.push_back((operation, owner));
        self.post_receives(cx);
    }

    pub(super) fn post_receives(&mut self, cx: &mut Context) {
        while let Some(&(ref operation, owner)) = self.receives.front() {
            match (self.ledger.post(owner, |id| self.fabric.post(id, operation)), owner) {
                (Ok(()), Owner::Receiver(awaited)) => {
                    cx.send(Msg::Receiver(awaited.stripe.stream(), ReceiverMsg::Posted(self.ledger.rail, awaited)));
                }
                (Ok(()), _) => {}
                (Err(Refusal::Again), _) => {
                    cx.wake_at(self.receive_retry.refused(cx.now));
                    return;
                }
                (Err(Refusal::Failed(error)), _) => {
                    self.ledger.note_failure("a receive or read was refused", error, cx);
                    self.ledger.fail(owner, cx);
                }
            }
            self.receive_retry.reset();
            self.receives.pop_front();
        }
    }
}

/// The answer of a direct call whose work the provider has not taken.
#[cold]
fn refused(_: Refusal) -> bool {
    false
}
