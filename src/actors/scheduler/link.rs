//! The paths to one peer, and the choice of which carries the next stripe.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::RailUse;
use super::lane::Lane;
use super::transfer::{Stripe, Transfer};
use crate::actors::context::Context;
use crate::actors::message::{Carrier, PathId, Place, RailMsg, TargetId, Terms, Ticket, WideNotice};
use crate::actors::time::Time;
use crate::memory::LL128_LINE;
use crate::telemetry::events::Event;
use crate::wire::{Address, Epoch, Frame, Modes, Notice, PeerId, RAILS_MAX, RailId, RegionId, RemoteKey};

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
    /// Transfers by the slot that they fill.
    pub(super) by_slot: FxHashMap<Notice, usize>,
    /// It is in the scheduler's list of links to look at.
    pub(super) ready: bool,
    /// How long the peer has answered pings while no stripe got through.
    pub(super) stuck_for: Duration,
}

impl Link {
    pub(super) fn new(peer: PeerId, terms: Terms) -> Self {
        let (lanes, inbound, keys, queue, by_slot, ready, stuck_for) = Default::default();
        Self { peer, terms, lanes, inbound, keys, queue, by_slot, ready, stuck_for }
    }

    pub(super) fn lane(&self, path: PathId) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.path == path)
    }

    /// The least delay among the lanes that could take over the backlog of lane `at`.
    pub(super) fn delay_of_substitute(&self, at: usize, rails: &[RailUse], now: Time) -> Option<Duration> {
        let others = self.lanes.iter().filter(|lane| lane.path != self.lanes[at].path);
        let prompt = others.filter(|lane| lane.up && lane.is_prompt(now) && !lane.is_held(false, now));
        prompt.map(|lane| lane.round_trip.max(rails[lane.path.local.index()].delay / 4)).min()
    }

    /// Starts one stripe of `transfer`, a voided one first. False if no path has room for it.
    pub(super) fn start_stripe(&mut self, id: usize, transfer: &mut Transfer, cx: &mut Context<'_>) -> bool {
        let voided = transfer.voided();
        let Some((lane, len)) = self.choose(transfer, voided.map(|at| transfer.unconfirmed[at].len), cx) else {
            return false;
        };
        let at = voided.unwrap_or_else(|| self.cut(transfer, len, cx));
        let rail = self.lanes[lane].path.remote;
        let epoch = self.inbound[rail.index()].epoch;
        let round = self.lanes[lane].load(len, cx.now);
        transfer.unconfirmed[at].place = Some(Place { lane, epoch, round });
        transfer.unconfirmed[at].sent_at = cx.now;
        cx.trace(|| {
            let (stripe, rail) = (transfer.unconfirmed[at].notice, self.lanes[lane].path.local);
            Event::StripeSent { peer: self.peer, stripe, rail, len }
        });
        if self.terms.mode == Modes::TAGGED {
            transfer.unconfirmed[at].awaits_ready = true;
            let stripe = transfer.unconfirmed[at];
            let (offset, len) = (stripe.offset as u64, len as u64);
            cx.tell_peer(self.peer, Frame::Expect { stripe: stripe.notice, rail, epoch, offset, len });
        } else {
            self.lend(id, transfer, at, cx);
        }
        true
    }

    fn cut(&self, transfer: &mut Transfer, len: usize, cx: &mut Context<'_>) -> usize {
        let (number, offset) = (transfer.stripes_cut, transfer.cut);
        let notice = transfer
            .advert
            .slot
            .with_stripe(number, transfer.total_in_notice.is_some() && offset + len == transfer.len);
        let (place, sent_at, awaits_ready) = Default::default();
        transfer.unconfirmed.push(Stripe { number, notice, offset, len, place, sent_at, awaits_ready });
        transfer.stripes_cut += 1;
        transfer.cut += len;
        self.announce_if_cut(transfer, cx);
        transfer.unconfirmed.len() - 1
    }

    pub(super) fn announce_if_cut(&self, transfer: &Transfer, cx: &mut Context<'_>) {
        if let Some(job) =
            transfer.job.as_ref().filter(|_| transfer.cut == transfer.len && transfer.total_in_notice.is_none())
        {
            let (slot, total, stripes) = (transfer.advert.slot, job.buffer.len() as u64, transfer.stripes_cut);
            cx.tell_peer(self.peer, Frame::Sent { slot, total, stripes });
        }
    }

    /// Picks the lane on which the next stripe would arrive first, and that stripe's length. Each
    /// lane's share of a message is in proportion to its rate, so that they finish together.
    fn choose(&self, transfer: &Transfer, fixed_len: Option<usize>, cx: &Context<'_>) -> Option<(usize, usize)> {
        let keys = self.keys.get(&transfer.advert.region);
        let open = self.lanes.iter().enumerate().filter(|(_, lane)| self.is_open(lane, keys));
        let no_other = open.clone().all(|(_, lane)| lane.is_held(false, cx.now));
        let usable = open.filter(|(_, lane)| !lane.is_held(no_other, cx.now));
        let total_rate: f64 = usable.clone().map(|(_, lane)| lane.rate(cx.now)).sum();

        // A line must not span two rails, or its flag could land before its data.
        let most = (cx.tunables.stripe_max.min(self.terms.operation_max) / LL128_LINE).max(1) * LL128_LINE;
        let least = cx.tunables.stripe_min.min(most);
        let rest = transfer.len - transfer.cut;
        // A stripe cannot be cut again, so one that is too long for every lane must go all the same.
        let needed = fixed_len.filter(|&len| usable.clone().any(|(_, lane)| len <= lane.allowance(least))).unwrap_or(1);
        let offers = usable.filter(|(_, lane)| needed <= lane.allowance(least)).map(|(index, lane)| {
            let share = (transfer.len as f64 * lane.rate(cx.now) / total_rate) as usize;
            let share = share.min(lane.allowance(least) / 2).clamp(least, most).next_multiple_of(LL128_LINE);
            let len = fixed_len.unwrap_or(if rest < share + least / 2 && rest <= most { rest } else { share });
            let finish = if lane.wants_trial(len, cx.now) { 0.0 } else { lane.finish(len, cx.now) };
            (index, len, finish)
        });
        let sooner = |a: &(usize, usize, f64), b: &(usize, usize, f64)| a.2.total_cmp(&b.2);
        let has_room = |&(index, ..): &(usize, usize, f64)| self.lanes[index].has_room(needed, least);
        // While the best lane proves its rate, another stands in only if that delays nothing much.
        let stand_in = || offers.clone().filter(|it| has_room(it) && self.lanes[it.0].is_soon(it.2)).min_by(sooner);
        let (index, len, _) = offers.clone().min_by(sooner).filter(has_room).or_else(stand_in)?;
        (!self.lanes[index].is_full(least, cx.now)).then_some((index, len))
    }

    fn is_open(&self, lane: &Lane, keys: Option<&Keys>) -> bool {
        let rail = lane.path.remote.index();
        lane.up
            && self.inbound.get(rail).is_some_and(|it| !it.fencing && !it.address.as_bytes().is_empty())
            && (self.terms.mode == Modes::TAGGED || keys.is_some_and(|keys| keys[rail].is_some()))
    }

    /// Hands a stripe that has a place to its rail.
    pub(super) fn lend(&mut self, id: usize, transfer: &mut Transfer, at: usize, cx: &mut Context<'_>) {
        let stripe = transfer.unconfirmed[at];
        let source = transfer.job.as_ref().and_then(|job| job.buffer.part(stripe.offset, stripe.len));
        let (Some(place), Some(source)) = (stripe.place, source) else {
            unreachable!("a transfer keeps its job while it has a stripe to send");
        };
        let (notice, to) = (stripe.notice, self.target(place.lane));
        let carrier = if self.terms.mode == Modes::TAGGED {
            Carrier::Tagged(notice.tag(self.terms.incarnation, place.epoch))
        } else {
            let key = self.keys[&transfer.advert.region][to.rail.index()].expect("the lane was open");
            let base = key.base.wrapping_add(transfer.advert.offset).wrapping_add(stripe.offset as u64);
            let notice = WideNotice { stripe: notice, total: transfer.total_in_notice.unwrap_or(0) };
            Carrier::Write(RemoteKey { base, ..key }, (self.terms.mode == Modes::WRITE_NOTICE).then_some(notice))
        };
        let lane = &mut self.lanes[place.lane];
        if lane.address_given.replace(place.epoch) != Some(place.epoch) {
            cx.tell_rail(lane.path.local, RailMsg::Learn(to, self.inbound[to.rail.index()].address));
        }
        lane.lent += 1;
        transfer.lent += 1;
        let ticket = Ticket { transfer: id, stripe: notice, place };
        cx.tell_rail(lane.path.local, RailMsg::Stripe { to, ticket, source, carrier });
    }

    fn target(&self, lane: usize) -> TargetId {
        TargetId { peer: self.peer, rail: self.lanes[lane].path.remote, route: None }
    }

    /// Has the rail give back every stripe that it holds for this lane.
    pub(super) fn recall(&mut self, lane: usize, cx: &mut Context<'_>) {
        if self.lanes[lane].address_given.take().is_some() {
            cx.tell_rail(self.lanes[lane].path.local, RailMsg::Forget(self.target(lane)));
        }
    }

    /// Gives up on what the lane is carrying. Its stripes are sent again once the peer has fenced.
    pub(super) fn abandon(&mut self, lane: usize, cx: &mut Context<'_>) {
        self.recall(lane, cx);
        if self.lanes[lane].has_backlog() || self.lanes[lane].is_connecting(cx.now) {
            self.ask_fence(self.lanes[lane].path.remote, cx);
        }
    }

    /// Returns whether this was the first request in the rail's epoch.
    pub(super) fn ask_fence(&mut self, rail: RailId, cx: &mut Context<'_>) -> bool {
        let inbound = &mut self.inbound[rail.index()];
        let first = !std::mem::replace(&mut inbound.fencing, true);
        if first {
            cx.tell_peer(self.peer, Frame::Fence { rail, epoch: inbound.epoch });
        }
        first
    }
}
