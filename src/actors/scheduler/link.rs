//! The paths to one peer, and the start of each stripe on one of them.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::RailUse;
use super::choice::{Request, choose};
use super::copies::Copy;
use super::lane::Lane;
use super::transfer::{Stripe, Transfer};
use crate::actors::context::Context;
use crate::actors::message::{
    self, Carrier, PathId, Place, RailMsg, Rails, StripeEvent, TargetId, Terms, Ticket, WideNotice,
};
use crate::actors::time::Time;
use crate::telemetry::events::Event;
use crate::wire::{Address, Epoch, Frame, Modes, Notice, PeerId, RAILS_MAX, RailId, RegionId, RemoteKey};

/// The most that one packet's confirmations cover: half of what NCCL keeps in flight.
const BATCH_MESSAGES_MAX: usize = 4;
const BATCH_BYTES_MAX: usize = 2 << 20;

/// One of the peer's inbound endpoints.
#[derive(Clone, Copy)]
pub(super) struct Inbound {
    pub(super) epoch: Epoch,
    pub(super) address: Address,
    /// We have asked for it to be replaced.
    pub(super) fencing: bool,
}

type Keys = [Option<RemoteKey>; RAILS_MAX];

pub(super) struct Link {
    pub(super) peer: PeerId,
    pub(super) terms: Terms,
    /// Only ever appended to, so that a [`Place`] stays valid.
    pub(super) lanes: Vec<Lane>,
    /// By remote rail, as far as the peer has announced them.
    pub(super) inbound: Vec<Inbound>,
    pub(super) keys: FxHashMap<RegionId, Keys>,
    /// Transfers that have a stripe to start.
    pub(super) queue: VecDeque<usize>,
    /// Messages that go through shared memory instead.
    pub(super) copies: VecDeque<Copy>,
    /// Transfers by the slot that they fill.
    pub(super) by_slot: FxHashMap<Notice, usize>,
    /// It is in the scheduler's list of links to look at.
    pub(super) ready: bool,
    /// The messages that have ended, and the bytes of stripes, since the last stripe that was to be confirmed at once.
    batch: (usize, usize),
    /// How long the peer has answered pings while no stripe got through.
    pub(super) stuck_for: Duration,
}

impl Link {
    pub(super) fn new(peer: PeerId, terms: Terms) -> Self {
        let (lanes, inbound, keys, queue, copies, by_slot, ready, batch, stuck_for) = Default::default();
        Self { peer, terms, lanes, inbound, keys, queue, copies, by_slot, ready, batch, stuck_for }
    }

    pub(super) fn lane(&self, path: PathId) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.path == path)
    }

    /// Puts it among the `ready`, if it has work.
    #[inline(always)]
    pub(super) fn wake(&mut self, ready: &mut Vec<PeerId>) {
        if !(self.ready || self.queue.is_empty() && self.copies.is_empty()) {
            self.ready = true;
            ready.push(self.peer);
        }
    }

    /// The least delay among the lanes that could take over the backlog of lane `at`.
    pub(super) fn delay_of_substitute(&self, at: usize, rails: &[RailUse], now: Time) -> Option<Duration> {
        let others = self.lanes.iter().filter(|lane| lane.path != self.lanes[at].path);
        let prompt = others.filter(|lane| lane.up && lane.is_prompt(now) && !lane.is_held(false, now));
        prompt
            .map(|lane| lane.round_trip.max(Duration::from_secs_f64(rails[lane.path.local.index()].delay / 4.0)))
            .min()
    }

    /// Starts one stripe of `transfer`, a voided one first. False if no path has room for it.
    #[inline(always)]
    pub(super) fn start_stripe(
        &mut self,
        id: usize,
        transfer: &mut Transfer,
        rails: &mut impl Rails,
        cx: &mut Context,
    ) -> bool {
        let (voided, keys) = (transfer.voided(), self.keys.get(&transfer.advert.region));
        let request = Request::new(transfer, voided, &self.terms, &cx.tunables);
        let Some((lane, len)) = choose(&self.lanes, self.open_lanes(keys), request, cx.now) else { return false };
        let path = self.lanes[lane].path;
        let (epoch, key) = (self.inbound[path.remote.index()].epoch, keys.and_then(|keys| keys[path.remote.index()]));
        let place = Some(Place { lane, epoch, round: self.lanes[lane].load(len, cx.now) });
        let at = voided.unwrap_or_else(|| self.cut(transfer, len, cx));
        let stripe = &mut transfer.unconfirmed[at];
        (stripe.place, stripe.sent_at) = (place, cx.now);
        let (peer, notice) = (self.peer, stripe.notice);
        cx.trace(move || Event::StripeSent { peer, stripe: notice, rail: path.local, len });
        let started = || StripeEvent::Started { stripe: stripe.number, rail: path.local, len };
        transfer.job.iter().for_each(|job| job.profile(started));
        if self.terms.mode == Modes::TAGGED {
            stripe.awaits_ready = true;
            let offset = stripe.offset;
            let (offset, len) = (transfer.first_piece(offset, len).to as u64, len as u64);
            cx.tell_peer(peer, Frame::Expect { stripe: notice, rail: path.remote, epoch, offset, len });
        } else {
            self.lend(id, transfer, at, key, rails, cx);
        }
        true
    }

    #[inline(always)]
    fn cut(&self, transfer: &mut Transfer, len: usize, cx: &mut Context) -> usize {
        let (number, offset) = (transfer.stripes_cut, transfer.cut);
        let ends = transfer.total_in_notice.is_some() && offset + len == transfer.len;
        let (notice, (place, sent_at, awaits_ready)) =
            (transfer.advert.slot.with_stripe(number, ends), Default::default());
        transfer.unconfirmed.push(Stripe { number, notice, offset, len, place, sent_at, awaits_ready });
        transfer.stripes_cut += 1;
        transfer.cut += len;
        self.announce_if_cut(transfer, cx);
        transfer.unconfirmed.len() - 1
    }

    #[inline(always)]
    pub(super) fn announce_if_cut(&self, transfer: &Transfer, cx: &mut Context) {
        if transfer.total_in_notice.is_none()
            && transfer.cut == transfer.len
            && let Some(job) = &transfer.job
        {
            let (slot, total, stripes) = (
                transfer.advert.slot,
                if transfer.layout.is_some() { transfer.len } else { job.buffer.len() } as u64,
                transfer.stripes_cut,
            );
            cx.tell_peer(self.peer, Frame::Sent { slot, total, stripes });
        }
    }

    /// The lanes on which a stripe could reach a region with these keys.
    #[inline(always)]
    fn open_lanes(&self, keys: Option<&Keys>) -> impl Fn(&Lane) -> bool {
        move |lane| {
            let rail = lane.path.remote.index();
            lane.up
                && self.inbound.get(rail).is_some_and(|it| !it.fencing && !it.address.is_none())
                && (self.terms.mode == Modes::TAGGED || keys.is_some_and(|keys| keys[rail].is_some()))
        }
    }

    /// Hands a stripe that has a place to its rail. With no `key` it goes by tagged send.
    #[inline(always)]
    pub(super) fn lend(
        &mut self,
        id: usize,
        transfer: &mut Transfer,
        at: usize,
        key: Option<RemoteKey>,
        rails: &mut impl Rails,
        cx: &mut Context,
    ) {
        let Stripe { notice, offset, len, place, .. } = transfer.unconfirmed[at];
        let first = transfer.first_piece(offset, len);
        let pieces = transfer.layout.as_ref().filter(|_| first.len < len).map(|it| it.part(offset, len).collect());
        let (start, place_there) = if pieces.is_some() { (None, 0) } else { (Some(first.from), first.to) };
        let buffer = transfer.job.as_ref().map(|job| &job.buffer);
        let source =
            buffer.and_then(|buffer| start.map_or_else(|| Some(buffer.clone()), |from| buffer.part(from, len)));
        let (Some(place), Some(source)) = (place, source) else {
            unreachable!("a transfer keeps its job while it has a stripe to send");
        };
        let carrier = match key {
            None => Carrier::Tagged(notice.tag(self.terms.incarnation, place.epoch)),
            Some(key) => {
                let base = key.base.wrapping_add(transfer.advert.offset).wrapping_add(place_there as u64);
                let more = cx.own.batches && self.joins_batch(transfer, len, cx);
                let notice = WideNotice { stripe: notice, total: transfer.total_in_notice.unwrap_or(0), more };
                Carrier::Write(RemoteKey { base, ..key }, (self.terms.mode == Modes::WRITE_NOTICE).then_some(notice))
            }
        };
        let to = self.target(place.lane);
        let lane = &mut self.lanes[place.lane];
        if lane.address_given.replace(place.epoch) != Some(place.epoch) {
            cx.tell_rail(lane.path.local, RailMsg::Learn(to, self.inbound[to.rail.index()].address));
        }
        lane.lent += 1;
        transfer.lent += 1;
        let ticket = Ticket { transfer: id, stripe: notice, place };
        rails.send_stripe(lane.path.local, message::Stripe { to, ticket, source, pieces, carrier }, cx);
    }

    /// Whether the confirmation of a stripe of `len` bytes may wait for that of the next.
    #[inline(always)]
    fn joins_batch(&mut self, transfer: &Transfer, len: usize, cx: &Context) -> bool {
        let ([lane], least) = (&self.lanes[..], cx.tunables.stripe_min) else { return false };
        let goes_on = transfer.may_cut();
        let has_next = (self.queue.len() > 1 || goes_on) && lane.has_room(1, least) && !lane.is_full(least, cx.now);
        self.batch = (self.batch.0 + usize::from(!goes_on), self.batch.1 + len);
        let joins = has_next && self.batch.0 < BATCH_MESSAGES_MAX && self.batch.1 < BATCH_BYTES_MAX;
        if !joins {
            self.batch = (0, 0);
        }
        joins && self.terms.wide_notices
    }

    #[inline(always)]
    fn target(&self, lane: usize) -> TargetId {
        TargetId { peer: self.peer, rail: self.lanes[lane].path.remote, route: None }
    }

    /// Has the rail give back every stripe that it holds for this lane.
    pub(super) fn recall(&mut self, lane: usize, cx: &mut Context) {
        if self.lanes[lane].address_given.take().is_some() {
            cx.tell_rail(self.lanes[lane].path.local, RailMsg::Forget(self.target(lane)));
        }
    }

    /// Gives up on what the lane is carrying. Its stripes are sent again once the peer has fenced.
    pub(super) fn abandon(&mut self, lane: usize, cx: &mut Context) {
        self.recall(lane, cx);
        if self.lanes[lane].has_backlog() || self.lanes[lane].is_connecting(cx.now) {
            self.ask_fence(self.lanes[lane].path.remote, cx);
        }
    }

    /// Returns whether this was the first request in the rail's epoch.
    pub(super) fn ask_fence(&mut self, rail: RailId, cx: &mut Context) -> bool {
        let inbound = &mut self.inbound[rail.index()];
        let first = !std::mem::replace(&mut inbound.fencing, true);
        if first {
            cx.tell_peer(self.peer, Frame::Fence { rail, epoch: inbound.epoch });
        }
        first
    }
}
