//! The scheduler actor: cuts transfers into stripes, and sees each one confirmed.
//!
//! A stripe is *unconfirmed* until the receiver's `Got`, and *lent* until its rail returns it. A
//! send completes when it has neither kind. An unconfirmed stripe is never sent again on the
//! sender's own say, since it may have landed and its buffer been reused. It waits for `Inbound`,
//! which proves that it has not landed and never will. Only one that was never posted needs no proof.

mod backlog;
mod choice;
mod copies;
mod gauge;
mod joint;
mod lane;
mod link;
mod recovery;
mod slots;
mod survey;
#[cfg(test)]
mod tests;
mod transfer;

use std::collections::VecDeque;

use self::copies::Copy;
use self::lane::Lane;
use self::link::Link;
use self::slots::Slots;
use self::transfer::{Stripe, Transfer};
use crate::actors::context::Context;
use crate::actors::message::{
    Job, Layout, Msg, PathId, PathState, Queue, REGIONS_MAX, Rails, Room, SchedulerMsg, Stats, StreamMsg, StripeEvent,
    Ticket, Transfers, revoked,
};
use crate::actors::peer_map::PeerMap;
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::hint::{expected, likely, unlikely};
use crate::table::{Table, refill};
use crate::telemetry::events::Event;
use crate::wire::{Epoch, Frame, Modes, Notice, PeerId, RAILS_MAX, RailId, StreamId};

#[derive(Default)]
pub(super) struct Scheduler {
    links: PeerMap<Link>,
    transfers: Table<Transfer>,
    slots: Slots,
    /// Links on which a stripe may now be able to start.
    ready: Vec<PeerId>,
    /// The stream of each transfer that has ended, until the router has told its sender.
    settled: Vec<StreamId>,
    /// When to take cancelled transfers' buffers back by force, soonest first.
    recalls: VecDeque<(Time, PeerId)>,
    /// By local rail.
    rails: [RailUse; RAILS_MAX],
    bytes_copied: u64,
}

/// What a local rail has carried, for all peers.
#[derive(Clone, Copy, Default)]
struct RailUse {
    bytes_sent: u64,
    /// The nanoseconds from the start of its last confirmed stripe to the confirmation.
    delay: u64,
}

impl Transfers for Scheduler {
    #[inline(always)]
    fn start(&mut self, peer: PeerId, stream: StreamId, job: &mut Job, advert: Room, cx: &mut Context) {
        match likely(cx.outbox.is_empty()) {
            true => self.admit(peer, stream, job, advert, None, cx),
            false => Queue.start(peer, stream, job, advert, cx),
        }
    }
}

impl Scheduler {
    pub(super) fn handle(&mut self, msg: SchedulerMsg, cx: &mut Context) {
        match msg {
            SchedulerMsg::Transfer { peer, stream, mut job, advert, layout } => {
                self.admit(peer, stream, &mut job, advert, layout, cx)
            }
            SchedulerMsg::Cancel(stream, error) => self.cancel(stream, &error, cx),
            SchedulerMsg::Revoke(stream, lease) => {
                let uses = |it: &Transfer| it.stream == stream && it.job.buffer.is_of(&lease);
                let copies = |it: &Copy| it.stream == stream && it.job.buffer.is_of(&lease);
                if self.transfers.iter().any(uses) || self.links.values().any(|it| it.copies.iter().any(copies)) {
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
            if !link.backlog.is_empty() {
                link.start_stripes(&mut self.transfers, rails, cx);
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
    pub(super) fn work(&self) -> usize {
        self.ready.len() + self.settled.len()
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
        self.links.get(peer).is_some_and(|link| link.transfers > 0 || link.lanes.iter().any(|lane| lane.lent > 0))
    }

    pub(super) fn wake(&mut self, peer: PeerId) {
        self.links.get_mut(peer).into_iter().for_each(|link| link.wake(&mut self.ready));
    }

    /// Leaves the job spent.
    #[inline(always)]
    fn admit(
        &mut self,
        peer: PeerId,
        stream: StreamId,
        job: &mut Job,
        advert: Room,
        layout: Option<Box<Layout>>,
        cx: &mut Context,
    ) {
        let Some(link) = self.links.get_mut(peer) else {
            job.take().fail(&Error::new(ErrorKind::PeerLost, "the peer was lost as the send began"), cx);
            return self.settled.push(stream);
        };
        if unlikely(advert.wants_copy()) {
            link.copies.push_back(Copy { stream, job: job.take(), advert, layout, since: cx.now, done: 0 });
            return link.wake(&mut self.ready);
        }
        let (id, transfer) = self.transfers.add();
        (transfer.peer, transfer.stream) = (peer, stream);
        refill(&mut transfer.layout, layout);
        transfer.begin(job, advert, link.terms.wide_notices, cx.now);
        link.transfers += 1;
        if unlikely(transfer.len == 0) {
            link.announce_if_cut(transfer, cx);
            return self.review(id, cx);
        }
        self.slots.insert(stream, advert.slot, id);
        link.backlog.push_back(id, &mut self.transfers);
        link.wake(&mut self.ready);
    }

    /// Answers, queues or removes a transfer, as its state calls for. Follows every change to one.
    #[inline(never)]
    fn review(&mut self, id: usize, cx: &mut Context) {
        let link = self.links.get_mut(self.transfers[id].peer);
        self.settled.extend(review(id, &mut self.transfers, link, cx));
    }

    #[inline(always)]
    pub(super) fn take_back(&mut self, ticket: Ticket, sent: bool, cx: &mut Context) {
        let mut next = Some(ticket);
        while let Some(ticket) = next {
            next = ticket.next_joined(&self.transfers);
            self.take_one_back(ticket, sent, cx);
        }
    }

    #[inline(always)]
    fn take_one_back(&mut self, Ticket { transfer: id, stripe, place, .. }: Ticket, sent: bool, cx: &mut Context) {
        let transfer = &mut self.transfers[id];
        transfer.lent -= 1;
        if let Some(link) = self.links.get_mut(transfer.peer) {
            link.lanes[place.lane].lent -= 1;
            if !sent || link.terms.mode == Modes::WRITE {
                link.report_return(transfer, stripe, place, sent, cx);
            }
        }
        if transfer.may_end() {
            self.review(id, cx);
        }
    }

    fn update_path(&mut self, peer: PeerId, path: PathId, state: PathState, cx: &mut Context) {
        let Some(link) = self.links.get_mut(peer) else { return };
        let lane = link.lane(path).unwrap_or_else(|| {
            link.aimed_at = None;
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
    pub(super) fn take_frame(&mut self, peer: PeerId, frame: Frame, cx: &mut Context) -> Option<()> {
        let link = self.links.get_mut(peer)?;
        link.aimed_at = None;
        match frame {
            Frame::Ready { stream, stripe, rail, epoch } => {
                _ = self.send_awaited(peer, stream, stripe, (rail, epoch), cx)
            }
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

    /// The transfer that has this stripe unconfirmed, and the stripe's place in its list.
    #[inline(always)]
    fn find(&mut self, peer: PeerId, stream: StreamId, notice: Notice) -> Option<(usize, usize)> {
        let id = expected(self.slots.get(stream, notice))?;
        let transfer = expected(self.transfers.peek(id)).filter(|transfer| likely(transfer.peer == peer))?;
        Some((id, expected(transfer.find(notice))?))
    }

    /// For a `Got`. If that ends a transfer, it gives the sender that has to be told, in place of [`Self::next_settled`].
    #[inline(always)]
    pub(super) fn confirm(
        &mut self,
        peer: PeerId,
        stream: StreamId,
        notice: Notice,
        cx: &mut Context,
    ) -> Option<Option<StreamId>> {
        let (id, at) = self.find(peer, stream, notice)?;
        let (link, transfer) = (self.links.get_mut(peer)?, &mut self.transfers[id]);
        let Stripe { number, place, len, sent_at, .. } = transfer.unconfirmed[at];
        let place = expected(place)?;
        match at + 1 == transfer.unconfirmed.len() {
            true => transfer.unconfirmed.truncate(at),
            false => _ = transfer.unconfirmed.remove(at),
        }
        let lane = &mut link.lanes[place.lane];
        lane.confirm(len, place.round, cx.tunables.stripe_min, cx.now);
        let rail = &mut self.rails[lane.path.local.index()];
        *rail = RailUse { bytes_sent: rail.bytes_sent + len as u64, delay: cx.now.0 - sent_at.0 };
        link.stuck_for = Default::default();
        transfer.job.profile(move || StripeEvent::Confirmed { stripe: number });
        cx.trace(move || Event::StripeEnded { peer, stripe: notice, confirmed: true });
        let settled = review(id, &mut self.transfers, Some(link), cx);
        if !link.backlog.is_empty() {
            link.wake(&mut self.ready);
        }
        Some(settled)
    }

    /// Does nothing if the stripe has been given up meanwhile.
    fn send_awaited(
        &mut self,
        peer: PeerId,
        stream: StreamId,
        notice: Notice,
        (rail, epoch): (RailId, Epoch),
        cx: &mut Context,
    ) -> Option<()> {
        let (id, at) = self.find(peer, stream, notice)?;
        let (link, transfer) = (self.links.get_mut(peer)?, &mut self.transfers[id]);
        let stripe = &mut transfer.unconfirmed[at];
        let here = stripe.place.is_some_and(|it| it.epoch == epoch && link.lanes[it.lane].path.remote == rail);
        if here && stripe.awaits_ready && !link.inbound[rail.index()].fencing {
            stripe.awaits_ready = false;
            link.send_tagged(id, transfer, at, cx);
        }
        Some(())
    }
}

/// [`Scheduler::review`], for a transfer whose link is at hand, or gone. Gives its stream if it has ended.
#[inline(always)]
fn review(id: usize, transfers: &mut Table<Transfer>, link: Option<&mut Link>, cx: &mut Context) -> Option<StreamId> {
    let transfer = &mut transfers[id];
    transfer.answer(cx);
    if transfer.is_answered && transfer.unconfirmed.is_empty() {
        if let Some(link) = link {
            link.transfers -= 1;
            if transfer.is_queued {
                link.backlog.remove(id, transfers);
            }
        }
        let transfer = transfers.remove(id);
        transfer.end();
        return Some(transfer.stream);
    } else if let Some(link) = link.filter(|_| !transfer.is_queued) {
        if transfer.voided().is_some() {
            link.backlog.push_front(id, transfers);
        } else if transfer.may_cut() {
            link.backlog.push_back(id, transfers);
        }
    }
    None
}
