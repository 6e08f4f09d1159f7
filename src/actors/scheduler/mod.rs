//! The scheduler actor: cuts transfers into stripes, and sees each one confirmed.
//!
//! A stripe is *unconfirmed* until the receiver's `Got`, and *lent* until its rail returns it. A
//! send completes when it has neither kind. An unconfirmed stripe is never sent again on the
//! sender's own say, since it may have landed and its buffer been reused. It waits for `Inbound`,
//! which proves that it has not landed and never will. Only one that was never posted needs no proof.

mod lane;
mod link;
mod recovery;
mod strikes;
mod survey;
#[cfg(test)]
mod tests;
mod transfer;

use std::collections::VecDeque;
use std::time::Duration;

use slab::Slab;

use self::lane::Lane;
use self::link::Link;
use self::transfer::{Stripe, Transfer};
use crate::actors::context::Context;
use crate::actors::message::{
    Job, Msg, PathId, PathState, REGIONS_MAX, Room, SchedulerMsg, SenderMsg, StreamMsg, Ticket, revoked,
};
use crate::actors::peer_map::PeerMap;
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::telemetry::events::Event;
use crate::wire::{Epoch, Frame, Modes, Notice, PeerId, RAILS_MAX, RailId, StreamId};

/// A transfer with more than this left takes turns with the others. Shorter ones go in order.
const TURN_MAX: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Scheduler {
    links: PeerMap<Link>,
    transfers: Slab<Transfer>,
    /// Links on which a stripe may now be able to start.
    ready: Vec<PeerId>,
    /// When to take cancelled transfers' buffers back by force, soonest first.
    recalls: VecDeque<(Time, PeerId)>,
    /// The stripe lists of finished transfers, kept for their memory.
    spare_lists: Vec<Vec<Stripe>>,
    /// By local rail.
    rails: [RailUse; RAILS_MAX],
}

/// What a local rail has carried, for all peers.
#[derive(Clone, Copy, Default)]
struct RailUse {
    bytes_sent: u64,
    /// From the start of its last confirmed stripe to the confirmation.
    delay: Duration,
}

impl Scheduler {
    pub(super) fn handle(&mut self, msg: SchedulerMsg, cx: &mut Context<'_>) {
        match msg {
            SchedulerMsg::Transfer { peer, stream, job, advert } => self.admit(peer, stream, job, advert, cx),
            SchedulerMsg::Cancel(stream, error) => self.cancel(stream, &error, cx),
            SchedulerMsg::Revoke(stream, lease) => {
                let uses = |it: &Transfer| it.stream == stream && it.job.iter().any(|job| job.buffer.is_of(&lease));
                if self.transfers.iter().any(|(_, transfer)| uses(transfer)) {
                    cx.send(Msg::Stream(stream, StreamMsg::End(revoked())));
                }
            }
            SchedulerMsg::Returned { ticket, sent } => self.take_back(ticket, sent, cx),
            SchedulerMsg::Unposted(ticket) => self.place_again(ticket, cx),
            SchedulerMsg::PeerUp(peer, terms) => self.links.insert(peer, Link::new(peer, terms)),
            SchedulerMsg::PeerDown(peer, error) => self.lose_peer(peer, &error, cx),
            SchedulerMsg::Path(peer, path, state) => self.update_path(peer, path, state, cx),
            SchedulerMsg::Count(mut stats, promise) => {
                stats.rails.iter_mut().zip(self.rails).for_each(|(rail, used)| rail.bytes_sent = used.bytes_sent);
                promise.keep(*stats);
            }
            SchedulerMsg::Answered { peer, path, round_trip, span } => {
                self.check_progress(peer, path, round_trip, span, cx)
            }
        }
    }

    /// Starts stripes. It must wait until every message has been handled, so that a stream's
    /// `Close` has cancelled its transfers before the `Inbound` that follows can restart them.
    pub(super) fn dispatch(&mut self, cx: &mut Context<'_>) {
        while let Some(peer) = self.ready.pop() {
            let Some(link) = self.links.get_mut(peer) else { continue };
            link.ready = false;
            while let Some(&id) = link.queue.front() {
                let transfer = &mut self.transfers[id];
                if !transfer.may_cut() && transfer.voided().is_none() {
                    transfer.queued = false;
                    link.queue.pop_front();
                } else if !link.start_stripe(id, transfer, cx) {
                    break;
                } else if transfer.len - transfer.cut > TURN_MAX {
                    link.queue.rotate_left(1);
                }
            }
        }
    }

    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn deadline(&self) -> Time {
        self.recalls.front().map_or(Time::NEVER, |&(at, _)| at)
    }

    fn wake(&mut self, peer: PeerId) {
        if let Some(link) = self.links.get_mut(peer).filter(|link| !link.ready && !link.queue.is_empty()) {
            link.ready = true;
            self.ready.push(peer);
        }
    }

    fn admit(&mut self, peer: PeerId, stream: StreamId, job: Job, advert: Room, cx: &mut Context<'_>) {
        let Some(link) = self.links.get_mut(peer) else {
            job.fail(&Error::new(ErrorKind::PeerLost, "the peer was lost as the send began"), cx);
            return cx.send(Msg::Sender(stream, SenderMsg::Settled));
        };
        let transfer = Transfer::new(link, stream, job, advert, self.spare_lists.pop().unwrap_or_default(), cx.now);
        link.announce_if_cut(&transfer, cx);
        let id = self.transfers.insert(transfer);
        link.by_slot.insert(advert.slot, id);
        self.review(id, cx);
        self.wake(peer);
    }

    /// Answers, queues or removes a transfer, as its state calls for. Follows every change to one.
    fn review(&mut self, id: usize, cx: &mut Context<'_>) {
        let transfer = &mut self.transfers[id];
        let mut link = self.links.get_mut(transfer.peer);
        transfer.answer(cx);
        if transfer.job.is_none() && transfer.unconfirmed.is_empty() {
            let transfer = self.transfers.remove(id);
            if let Some(link) = link {
                if link.by_slot.get(&transfer.advert.slot) == Some(&id) {
                    link.by_slot.remove(&transfer.advert.slot);
                }
                if transfer.queued {
                    link.queue.retain(|&other| other != id);
                }
            }
            self.spare_lists.push(transfer.unconfirmed);
            cx.send(Msg::Sender(transfer.stream, SenderMsg::Settled));
        } else if let Some(link) = link.as_mut().filter(|_| !transfer.queued) {
            if transfer.voided().is_some() {
                link.queue.push_front(id);
            } else if transfer.may_cut() {
                link.queue.push_back(id);
            } else {
                return;
            }
            transfer.queued = true;
        }
    }

    fn take_back(&mut self, ticket: Ticket, sent: bool, cx: &mut Context<'_>) {
        let transfer = &mut self.transfers[ticket.transfer];
        transfer.lent -= 1;
        if let Some(link) = self.links.get_mut(transfer.peer) {
            let Ticket { stripe, place, .. } = ticket;
            let rail = link.lanes[place.lane].path.remote;
            link.lanes[place.lane].lent -= 1;
            let open = transfer.find(stripe).is_some_and(|at| transfer.unconfirmed[at].place == Some(place));
            if open && !sent && link.ask_fence(rail, cx) {
                link.lanes[place.lane].note_failure(cx.now);
            } else if open && sent && link.terms.mode == Modes::WRITE {
                cx.tell_peer(transfer.peer, Frame::Wrote { stripe, rail, epoch: place.epoch });
            }
        }
        self.review(ticket.transfer, cx);
    }

    fn update_path(&mut self, peer: PeerId, path: PathId, state: PathState, cx: &mut Context<'_>) {
        let Some(link) = self.links.get_mut(peer) else { return };
        let lane = link.lane(path).unwrap_or_else(|| {
            link.lanes.push(Lane::new(path, cx.now));
            link.lanes.len() - 1
        });
        link.lanes[lane].up = state == PathState::Up;
        cx.trace(|| {
            (state != PathState::Retired).then(|| Event::Path { peer, rail: path.local, up: state == PathState::Up })
        });
        if state == PathState::Down {
            link.lanes[lane].strike(cx.now);
            link.abandon(lane, cx);
        }
        self.wake(peer);
    }

    /// Returns `None` if the frame refers to nothing that we know.
    pub(super) fn take_frame(&mut self, peer: PeerId, frame: Frame, cx: &mut Context<'_>) -> Option<()> {
        let link = self.links.get_mut(peer)?;
        match frame {
            Frame::Got { stripe } => self.confirm(peer, stripe, cx)?,
            Frame::Ready { stripe, rail, epoch } => self.send_awaited(peer, stripe, rail, epoch, cx),
            Frame::Inbound { rail, epoch, address } => self.start_epoch(peer, rail, epoch, address, cx)?,
            Frame::Key { region, rail, key } if link.keys.len() <= REGIONS_MAX => {
                link.keys.entry(region).or_default()[rail.index()] = Some(key);
            }
            Frame::Forget { region } => _ = link.keys.remove(&region),
            _ => return None,
        }
        self.wake(peer);
        Some(())
    }

    fn confirm(&mut self, peer: PeerId, notice: Notice, cx: &mut Context<'_>) -> Option<()> {
        let link = self.links.get_mut(peer)?;
        let id = *link.by_slot.get(&notice.slot_name())?;
        let transfer = &mut self.transfers[id];
        let at = transfer.find(notice)?;
        let place = transfer.unconfirmed[at].place?;
        let (lane, Stripe { len, sent_at, .. }) = (&mut link.lanes[place.lane], transfer.unconfirmed.remove(at));
        lane.confirm(len, place.round, cx.tunables.stripe_min, cx.now);
        cx.trace(|| Event::StripeEnded { peer, stripe: notice, confirmed: true });
        let rail = &mut self.rails[lane.path.local.index()];
        *rail = RailUse { bytes_sent: rail.bytes_sent + len as u64, delay: cx.now.since(sent_at) };
        link.stuck_for = Default::default();
        self.review(id, cx);
        Some(())
    }

    /// Does nothing if the stripe has been given up meanwhile.
    fn send_awaited(&mut self, peer: PeerId, notice: Notice, rail: RailId, epoch: Epoch, cx: &mut Context<'_>) {
        let Some(link) = self.links.get_mut(peer) else { return };
        let Some(&id) = link.by_slot.get(&notice.slot_name()) else { return };
        let transfer = &mut self.transfers[id];
        let Some(at) = transfer.find(notice) else { return };
        let stripe = &mut transfer.unconfirmed[at];
        let here = stripe.place.is_some_and(|it| it.epoch == epoch && link.lanes[it.lane].path.remote == rail);
        if here && stripe.awaits_ready && !link.inbound[rail.index()].fencing {
            stripe.awaits_ready = false;
            link.lend(id, transfer, at, cx);
        }
    }
}
