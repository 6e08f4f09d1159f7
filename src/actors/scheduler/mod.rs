//! The scheduler actor: cuts transfers into stripes, and sees each one confirmed.
//!
//! A stripe is *unconfirmed* until the receiver's `Got`, and *lent* until its rail returns it. A
//! send completes when it has neither kind. An unconfirmed stripe is never sent again on the
//! sender's own say, since it may have landed and its buffer been reused. It waits for `Inbound`,
//! which proves that it has not landed and never will. Only one that was never posted needs no proof.

mod choice;
mod copies;
mod gauge;
mod lane;
mod link;
mod recovery;
mod survey;
#[cfg(test)]
mod tests;
mod transfer;

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use slab::Slab;

use self::copies::Copy;
use self::lane::Lane;
use self::link::Link;
use self::transfer::{Stripe, Transfer};
use crate::actors::context::Context;
use crate::actors::message::{
    Job, Layout, Msg, PathId, PathState, Queue, REGIONS_MAX, Rails, Room, SchedulerMsg, Stats, StreamMsg, StripeEvent,
    Ticket, Transfers, revoked,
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
    /// The stream of each transfer that has ended, until the router has told its sender.
    settled: Vec<StreamId>,
    /// When to take cancelled transfers' buffers back by force, soonest first.
    recalls: VecDeque<(Time, PeerId)>,
    /// The stripe lists of finished transfers, kept for their memory.
    spare_lists: Vec<Vec<Stripe>>,
    /// By local rail.
    rails: [RailUse; RAILS_MAX],
    bytes_copied: u64,
}

/// What a local rail has carried, for all peers.
#[derive(Clone, Copy, Default)]
struct RailUse {
    bytes_sent: u64,
    /// The seconds from the start of its last confirmed stripe to the confirmation.
    delay: f64,
}

impl Transfers for Scheduler {
    #[inline(always)]
    fn start(&mut self, peer: PeerId, stream: StreamId, job: Job, advert: Room, cx: &mut Context) {
        match cx.outbox.is_empty() {
            true => self.admit(peer, stream, job, advert, None, cx),
            false => Queue.start(peer, stream, job, advert, cx),
        }
    }
}

impl Scheduler {
    pub(super) fn handle(&mut self, msg: SchedulerMsg, cx: &mut Context) {
        match msg {
            SchedulerMsg::Transfer { peer, stream, job, advert } => self.admit(peer, stream, job, advert, None, cx),
            SchedulerMsg::Scatter { peer, stream, job, advert, layout } => {
                self.admit(peer, stream, job, advert, Some(layout), cx)
            }
            SchedulerMsg::Cancel(stream, error) => self.cancel(stream, &error, cx),
            SchedulerMsg::Revoke(stream, lease) => {
                let uses = |it: &Transfer| it.stream == stream && it.job.iter().any(|job| job.buffer.is_of(&lease));
                let copies = |it: &Copy| it.stream == stream && it.job.buffer.is_of(&lease);
                if self.transfers.iter().any(|(_, it)| uses(it))
                    || self.links.values().any(|it| it.copies.iter().any(copies))
                {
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
                promise.keep(Stats { bytes_copied: self.bytes_copied, ..*stats });
            }
            SchedulerMsg::Answered { peer, path, round_trip, span } => {
                self.check_progress(peer, path, round_trip, span, cx)
            }
        }
    }

    /// Starts stripes. It must wait until every message has been handled, so that a stream's
    /// `Close` has cancelled its transfers before the `Inbound` that follows can restart them.
    #[inline(never)]
    pub(super) fn dispatch(&mut self, rails: &mut impl Rails, cx: &mut Context) {
        while let Some(peer) = self.ready.pop() {
            let Some(link) = self.links.get_mut(peer) else { continue };
            link.ready = false;
            while let Some(&id) = link.queue.front() {
                let transfer = &mut self.transfers[id];
                if transfer.has_stripe_to_start() && !link.start_stripe(id, transfer, rails, cx) {
                    break;
                } else if !transfer.has_stripe_to_start() {
                    transfer.queued = false;
                    link.queue.pop_front();
                } else if transfer.len - transfer.cut > TURN_MAX {
                    link.queue.rotate_left(1);
                }
            }
            if !link.copies.is_empty() {
                self.copy(peer, cx);
            }
        }
    }

    #[inline(always)]
    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        self.ready.len() | self.settled.len() != 0
    }

    /// A sender that is to be told that one of its transfers is over.
    #[inline(always)]
    pub(super) fn next_settled(&mut self) -> Option<StreamId> {
        self.settled.pop()
    }

    pub(super) fn deadline(&self) -> Time {
        self.recalls.front().map_or(Time::NEVER, |&(at, _)| at)
    }

    pub(super) fn has_stripes_for(&self, peer: PeerId) -> bool {
        self.links.get(peer).is_some_and(|link| !link.by_slot.is_empty() || link.lanes.iter().any(|lane| lane.lent > 0))
    }

    pub(super) fn wake(&mut self, peer: PeerId) {
        self.links.get_mut(peer).into_iter().for_each(|link| link.wake(&mut self.ready));
    }

    #[inline(never)]
    fn admit(
        &mut self,
        peer: PeerId,
        stream: StreamId,
        job: Job,
        advert: Room,
        layout: Option<Box<Layout>>,
        cx: &mut Context,
    ) {
        let Some(link) = self.links.get_mut(peer) else {
            job.fail(&Error::new(ErrorKind::PeerLost, "the peer was lost as the send began"), cx);
            return self.settled.push(stream);
        };
        if advert.wants_copy() {
            link.copies.push_back(Copy { stream, job, advert, layout, since: cx.now, done: 0 });
            return link.wake(&mut self.ready);
        }
        let (place, list) = (self.transfers.vacant_entry(), self.spare_lists.pop().unwrap_or_default());
        let id = place.key();
        let transfer = place.insert(Transfer::new(link, stream, job, advert, layout, list, cx.now));
        if transfer.len == 0 {
            link.announce_if_cut(transfer, cx);
            return self.review(id, cx);
        }
        transfer.queued = true;
        link.by_slot.insert(advert.slot, id);
        link.queue.push_back(id);
        link.wake(&mut self.ready);
    }

    /// Answers, queues or removes a transfer, as its state calls for. Follows every change to one.
    #[inline(never)]
    fn review(&mut self, id: usize, cx: &mut Context) {
        let transfer = &mut self.transfers[id];
        let link = self.links.get_mut(transfer.peer);
        transfer.answer(cx);
        if transfer.job.is_none() && transfer.unconfirmed.is_empty() {
            if let Some(link) = link {
                if let Entry::Occupied(entry) = link.by_slot.entry(transfer.advert.slot)
                    && *entry.get() == id
                {
                    entry.remove();
                }
                if transfer.queued {
                    link.queue.retain(|&other| other != id);
                }
            }
            self.settled.push(transfer.stream);
            self.spare_lists.push(self.transfers.remove(id).unconfirmed);
        } else if let Some(link) = link.filter(|_| !transfer.queued) {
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

    #[inline(always)]
    pub(super) fn take_back(&mut self, Ticket { transfer: id, stripe, place }: Ticket, sent: bool, cx: &mut Context) {
        let transfer = &mut self.transfers[id];
        transfer.lent -= 1;
        if let Some(link) = self.links.get_mut(transfer.peer) {
            let rail = link.lanes[place.lane].path.remote;
            link.lanes[place.lane].lent -= 1;
            let is_open = || transfer.find(stripe).is_some_and(|at| transfer.unconfirmed[at].place == Some(place));
            if !sent && is_open() && link.ask_fence(rail, cx) {
                link.lanes[place.lane].note_failure(cx.now);
            } else if sent && link.terms.mode == Modes::WRITE && is_open() {
                cx.tell_peer(transfer.peer, Frame::Wrote { stripe, rail, epoch: place.epoch });
            }
        }
        if transfer.may_end() {
            self.review(id, cx);
        }
    }

    fn update_path(&mut self, peer: PeerId, path: PathId, state: PathState, cx: &mut Context) {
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
    #[inline(always)]
    pub(super) fn take_frame(&mut self, peer: PeerId, frame: Frame, cx: &mut Context) -> Option<()> {
        if let Frame::Got { stripe } = frame {
            return self.confirm(peer, stripe, cx);
        }
        let link = self.links.get_mut(peer)?;
        match frame {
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

    #[inline(never)]
    fn confirm(&mut self, peer: PeerId, notice: Notice, cx: &mut Context) -> Option<()> {
        let link = self.links.get_mut(peer)?;
        let id = *link.by_slot.get(&notice.slot_name())?;
        let transfer = &mut self.transfers[id];
        let at = transfer.find(notice)?;
        let Stripe { place, len, sent_at, .. } = transfer.unconfirmed[at];
        let place = place?;
        let confirmed = || StripeEvent::Confirmed { stripe: transfer.unconfirmed[at].number };
        transfer.job.iter().for_each(|job| job.profile(confirmed));
        match at + 1 == transfer.unconfirmed.len() {
            true => transfer.unconfirmed.truncate(at),
            false => _ = transfer.unconfirmed.remove(at),
        }
        let lane = &mut link.lanes[place.lane];
        lane.confirm(len, place.round, cx.tunables.stripe_min, cx.now);
        cx.trace(move || Event::StripeEnded { peer, stripe: notice, confirmed: true });
        let rail = &mut self.rails[lane.path.local.index()];
        *rail = RailUse { bytes_sent: rail.bytes_sent + len as u64, delay: cx.now.seconds_since(sent_at) };
        link.stuck_for = Default::default();
        let has_more = !link.queue.is_empty() || transfer.cut < transfer.len;
        self.review(id, cx);
        if has_more {
            self.wake(peer);
        }
        Some(())
    }

    /// Does nothing if the stripe has been given up meanwhile.
    fn send_awaited(&mut self, peer: PeerId, notice: Notice, rail: RailId, epoch: Epoch, cx: &mut Context) {
        let Some(link) = self.links.get_mut(peer) else { return };
        let Some(&id) = link.by_slot.get(&notice.slot_name()) else { return };
        let transfer = &mut self.transfers[id];
        let Some(at) = transfer.find(notice) else { return };
        let stripe = &mut transfer.unconfirmed[at];
        let here = stripe.place.is_some_and(|it| it.epoch == epoch && link.lanes[it.lane].path.remote == rail);
        if here && stripe.awaits_ready && !link.inbound[rail.index()].fencing {
            stripe.awaits_ready = false;
            link.lend(id, transfer, at, None, &mut Queue, cx);
        }
    }
}
