//! The paths to one peer, and the start of each stripe on one of them.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::RailUse;
use super::backlog::Backlog;
use super::choice::{Request, choose};
use super::copies::Copy;
use super::lane::{Bounds, Lane};
use super::transfer::{Stripe, Transfer};
use crate::actors::context::Context;
use crate::actors::message::{
    self, Carrier, DirectWrite, PathId, Place, RailMsg, Rails, StripeEvent, TargetId, Terms, Ticket, WideNotice, Write,
};
use crate::actors::time::Time;
use crate::hint::{expected, likely, unlikely};
use crate::table::Table;
use crate::telemetry::events::Event;
use crate::wire::{Address, Epoch, Frame, Modes, Notice, PeerId, Piece, RAILS_MAX, RailId, RegionId, RemoteKey};

/// A transfer with more than this left takes turns with the others. Shorter ones go in order.
pub(super) const TURN_MAX: usize = 8 << 20;

/// The writes whose confirmations wait for that of the next.
#[derive(Clone, Copy, Default)]
pub(super) struct Batch {
    /// Those that the writes have ended.
    messages: usize,
    bytes: usize,
}

impl Batch {
    /// The most that one packet's confirmations cover: half of what NCCL keeps in flight.
    const MESSAGES_MAX: usize = 4;
    const BYTES_MAX: usize = 2 << 20;

    #[inline(always)]
    pub(super) fn is_open(self) -> bool {
        self.bytes > 0
    }

    #[inline(always)]
    pub(super) fn messages_left(self) -> usize {
        Self::MESSAGES_MAX - self.messages
    }
}

/// One of the peer's inbound endpoints.
#[derive(Clone, Copy)]
pub(super) struct Inbound {
    pub(super) epoch: Epoch,
    pub(super) address: Address,
    /// We have asked for it to be replaced.
    pub(super) fencing: bool,
}

type Keys = [Option<RemoteKey>; RAILS_MAX];

/// Where the next stripe goes, and how long it is.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    lane: usize,
    pub(super) len: usize,
    pub(super) epoch: Epoch,
}

pub(super) struct Link {
    pub(super) peer: PeerId,
    pub(super) terms: Terms,
    /// Only ever appended to, so that a [`Place`] stays valid.
    pub(super) lanes: Vec<Lane>,
    /// By remote rail, as far as the peer has announced them.
    pub(super) inbound: Vec<Inbound>,
    pub(super) keys: FxHashMap<RegionId, Keys>,
    /// The region whose keys the lanes have, unless those may have changed.
    pub(super) aimed_at: Option<RegionId>,
    pub(super) backlog: Backlog,
    /// Messages that go through shared memory instead.
    pub(super) copies: VecDeque<Copy>,
    /// How many transfers it has.
    pub(super) transfers: usize,
    /// It is in the scheduler's list of links to look at.
    pub(super) ready: bool,
    pub(super) batch: Batch,
    /// How long the peer has answered pings while no stripe got through.
    pub(super) stuck_for: Duration,
}

impl Link {
    pub(super) fn new(peer: PeerId, terms: Terms) -> Self {
        let (lanes, inbound, keys, backlog, copies, transfers, ready, batch, stuck_for) = Default::default();
        Self { peer, terms, aimed_at: None, lanes, inbound, keys, backlog, copies, transfers, ready, batch, stuck_for }
    }

    pub(super) fn lane(&self, path: PathId) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.path == path)
    }

    /// Puts it among the `ready`, if it has work.
    #[inline(always)]
    pub(super) fn wake(&mut self, ready: &mut Vec<PeerId>) {
        if !(self.ready || self.backlog.is_empty() && self.copies.is_empty()) {
            self.ready = true;
            ready.push(self.peer);
        }
    }

    /// The least delay among the lanes that could take over the backlog of lane `at`.
    pub(super) fn delay_of_substitute(&self, at: usize, rails: &[RailUse], now: Time) -> Option<Duration> {
        let others = self.lanes.iter().filter(|lane| lane.path != self.lanes[at].path);
        let prompt = others.filter(|lane| lane.up && lane.is_prompt(now) && !lane.is_held(false, now));
        prompt.map(|lane| lane.round_trip.max(Duration::from_nanos(rails[lane.path.local.index()].delay / 4))).min()
    }

    /// Starts stripes for as long as a path has room.
    #[inline(always)]
    pub(super) fn start_stripes(&mut self, transfers: &mut Table<Transfer>, rails: &mut impl Rails, cx: &mut Context) {
        let bounds = Bounds::new(&self.terms, &cx.tunables);
        for lane in &mut self.lanes {
            let inbound = self.inbound.get(lane.path.remote.index()).filter(|it| !it.fencing && !it.address.is_none());
            lane.appraise(inbound.map(|it| it.epoch), bounds, cx.now);
        }
        while let Some(id) = self.backlog.first() {
            let is_fresh = likely(transfers[id].is_fresh());
            let may_join = is_fresh && transfers[id].next_queued.is_some() && cx.own.batches && self.terms.wide_notices;
            if may_join && self.start_joint_write(id, transfers, bounds, rails, cx).is_some() {
                continue;
            }
            let transfer = &mut transfers[id];
            let chosen =
                is_fresh.then(|| self.choose(transfer.advert.region, Request::whole(transfer.len, bounds), cx.now));
            match chosen {
                Some(None) => return,
                // Most messages are one stripe, for which the compiler makes code of its own here.
                Some(Some(choice)) if likely(choice.len == transfer.len) => {
                    let stripe = transfer.cut_whole(self.load(choice, cx.now), cx.now);
                    let all = Piece { from: 0, to: 0, len: stripe.len };
                    self.backlog.pop(transfer);
                    self.launch(id, transfer, stripe, all, rails, cx);
                }
                chosen => {
                    if !self.start_stripe(id, transfers, chosen.flatten(), bounds, rails, cx) {
                        return;
                    }
                }
            }
        }
    }

    /// Starts a stripe of the first transfer in the backlog, a voided one first. False if no path has room for it.
    #[inline(never)]
    fn start_stripe(
        &mut self,
        id: usize,
        transfers: &mut Table<Transfer>,
        chosen: Option<Choice>,
        bounds: Bounds,
        rails: &mut impl Rails,
        cx: &mut Context,
    ) -> bool {
        let transfer = &mut transfers[id];
        let (voided, mut started) = (transfer.voided(), None);
        if voided.is_some() || transfer.may_cut() {
            let request = Request::new(transfer, voided, &self.terms, bounds);
            let Some(choice) = chosen.or_else(|| self.choose(transfer.advert.region, request, cx.now)) else {
                return false;
            };
            let place = self.load(choice, cx.now);
            let stripe = match voided.map(|at| &mut transfer.unconfirmed[at]) {
                Some(stripe) => {
                    (stripe.place, stripe.sent_at) = (Some(place), cx.now);
                    *stripe
                }
                None => {
                    let stripe = transfer.cut_stripe(choice.len, place, cx.now);
                    self.announce_if_cut(transfer, cx);
                    stripe
                }
            };
            started = Some(stripe);
        }
        if !transfer.has_stripe_to_start() {
            self.backlog.pop(transfer);
        } else if transfer.len - transfer.cut > TURN_MAX {
            self.backlog.pop(transfer);
            self.backlog.push_back(id, transfers);
        }
        if let Some(stripe) = started {
            let transfer = &mut transfers[id];
            self.launch(id, transfer, stripe, transfer.first_piece(stripe.offset, stripe.len), rails, cx);
        }
        true
    }

    #[inline(always)]
    pub(super) fn choose(&mut self, region: RegionId, request: Request, now: Time) -> Option<Choice> {
        if unlikely(self.aimed_at != Some(region)) {
            self.aim_at(region);
        }
        let needs_key = self.terms.mode != Modes::TAGGED;
        let is_open = move |lane: &Lane| lane.outlook.epoch.is_some() && (lane.key.is_some() || !needs_key);
        let choice = |at, lane: &Lane, len| Some(Choice { lane: at, len, epoch: lane.outlook.epoch? });
        expected(match &self.lanes[..] {
            [lane] => choice(0, lane, request.len_on_only(lane, now).filter(|_| is_open(lane))?),
            lanes => choose(lanes, is_open, request, now).and_then(|(at, len)| choice(at, &lanes[at], len)),
        })
    }

    #[inline(never)]
    fn aim_at(&mut self, region: RegionId) {
        let keys = self.keys.get(&region).filter(|_| self.terms.mode != Modes::TAGGED);
        self.lanes.iter_mut().for_each(|lane| lane.key = keys.and_then(|keys| keys[lane.path.remote.index()]));
        self.aimed_at = Some(region);
    }

    #[inline(always)]
    fn load(&mut self, Choice { lane, len, epoch, .. }: Choice, now: Time) -> Place {
        Place { lane, epoch, round: self.lanes[lane].load(len, now) }
    }

    /// Sends a stripe that has a place, and this `first` piece. If its lane has no key, it goes by tagged send.
    #[inline(always)]
    fn launch(
        &mut self,
        id: usize,
        transfer: &mut Transfer,
        Stripe { notice, number, offset, len, place, .. }: Stripe,
        first: Piece,
        rails: &mut impl Rails,
        cx: &mut Context,
    ) {
        let Some(place) = place else { return };
        let (peer, PathId { local, remote }) = (self.peer, self.lanes[place.lane].path);
        let Some(key) = expected(self.lanes[place.lane].key) else {
            transfer.find(notice).into_iter().for_each(|at| transfer.unconfirmed[at].awaits_ready = true);
            note_start(transfer, notice, number, local, len, cx);
            let (offset, len) = (first.to as u64, len as u64);
            return cx.tell_peer(peer, Frame::Expect { stripe: notice, rail: remote, epoch: place.epoch, offset, len });
        };
        // The pieces of a stripe that has several are each placed from the start of the receive.
        let is_one_piece = first.len == len;
        let base =
            key.base.wrapping_add(transfer.advert.offset).wrapping_add(if is_one_piece { first.to as u64 } else { 0 });
        if cx.own.batches {
            let goes_on = transfer.may_cut();
            self.batch = self.batch_after(usize::from(!goes_on), len, goes_on || !self.backlog.is_empty());
        }
        let more = self.batch.is_open();
        let wide = WideNotice { stripe: notice, total: transfer.total_in_notice.unwrap_or(0), joined: 0, more };
        let write = Write {
            target: RemoteKey { base, ..key },
            notice: (self.terms.mode == Modes::WRITE_NOTICE).then_some(wide.to_bits()),
        };
        let (ticket, to) = (Ticket { transfer: id, stripe: notice, place, joined: 0 }, self.lend(transfer, place, cx));
        note_start(transfer, notice, number, local, len, cx);
        let source =
            transfer.job.buffer.borrow().part(first.from, first.len).expect("a transfer keeps its job while it sends");
        let stripe = DirectWrite { to, ticket, source, pieces: None, write };
        if !likely(is_one_piece && cx.to_rails.messages.is_empty() && rails.try_write(local, &stripe)) {
            self.tell_rail(transfer, stripe.ticket, (offset, len), Carrier::Write(stripe.write), cx);
        }
    }

    /// For a stripe whose receive is posted.
    pub(super) fn send_tagged(&mut self, id: usize, transfer: &mut Transfer, at: usize, cx: &mut Context) {
        let Stripe { notice, offset, len, place: Some(place), .. } = transfer.unconfirmed[at] else { return };
        let (ticket, tag) = (
            Ticket { transfer: id, stripe: notice, place, joined: 0 },
            notice.tag(self.terms.incarnation, place.epoch),
        );
        self.lend(transfer, place, cx);
        self.tell_rail(transfer, ticket, (offset, len), Carrier::Tagged(tag), cx);
    }

    #[inline(always)]
    pub(super) fn announce_if_cut(&self, transfer: &Transfer, cx: &mut Context) {
        if transfer.total_in_notice.is_none() && transfer.cut == transfer.len {
            let total = if transfer.layout.is_some() { transfer.len } else { transfer.job.buffer.len() } as u64;
            cx.tell_peer(self.peer, Frame::Sent { slot: transfer.advert.slot, total, stripes: transfer.stripes_cut });
        }
    }

    /// Counts a stripe that is about to be handed to its rail, and makes sure that the rail knows where to.
    #[inline(always)]
    fn lend(&mut self, transfer: &mut Transfer, place: Place, cx: &mut Context) -> TargetId {
        let (to, lane) = (self.target(place.lane), &mut self.lanes[place.lane]);
        (lane.lent, transfer.lent) = (lane.lent + 1, transfer.lent + 1);
        if unlikely(lane.address_given != Some(place.epoch)) {
            lane.address_given = Some(place.epoch);
            cx.tell_rail(lane.path.local, RailMsg::Learn(to, self.inbound[to.rail.index()].address));
        }
        to
    }

    /// Hands the stripe with this offset and length to its rail, as a message.
    #[inline(never)]
    fn tell_rail(
        &self,
        transfer: &Transfer,
        ticket: Ticket,
        (offset, len): (usize, usize),
        carrier: Carrier,
        cx: &mut Context,
    ) {
        let (first, buffer, lane) = (transfer.first_piece(offset, len), &transfer.job.buffer, ticket.place.lane);
        let pieces = transfer.layout.as_ref().filter(|_| first.len < len).map(|it| it.part(offset, len).collect());
        let source = if pieces.is_some() { Some(buffer.clone()) } else { buffer.part(first.from, len) };
        let source = source.expect("a transfer keeps its job while it has a stripe to send");
        let stripe = message::Stripe { to: self.target(lane), ticket, source, pieces, carrier };
        cx.tell_rail(self.lanes[lane].path.local, RailMsg::Stripe(stripe));
    }

    /// The batch after a write of `len` bytes that ends so many `messages`. It is empty if the write is to be confirmed at once.
    #[inline(always)]
    pub(super) fn batch_after(&self, messages: usize, len: usize, is_more_waiting: bool) -> Batch {
        let has_room = matches!(&self.lanes[..], [lane] if lane.has_room(1) && !lane.is_full());
        let batch = Batch { messages: self.batch.messages + messages, bytes: self.batch.bytes + len };
        let stays_open = is_more_waiting && has_room && batch.messages_left() > 0 && batch.bytes < Batch::BYTES_MAX;
        if stays_open && self.terms.wide_notices { batch } else { Batch::default() }
    }

    #[inline(always)]
    pub(super) fn target(&self, lane: usize) -> TargetId {
        TargetId { peer: self.peer, rail: self.lanes[lane].path.remote, route: None }
    }

    /// Tells the peer of a stripe that its rail has returned: that it is in doubt, or that it is written with no notice.
    #[inline(never)]
    pub(super) fn report_return(
        &mut self,
        transfer: &Transfer,
        stripe: Notice,
        place: Place,
        sent: bool,
        cx: &mut Context,
    ) {
        let rail = self.lanes[place.lane].path.remote;
        let is_open = transfer.find(stripe).is_some_and(|at| transfer.unconfirmed[at].place == Some(place));
        if is_open && sent {
            cx.tell_peer(self.peer, Frame::Wrote { stripe, rail, epoch: place.epoch });
        } else if is_open && self.ask_fence(rail, cx) {
            self.lanes[place.lane].note_failure(cx.now);
        }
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

/// Tells a trace and a profiler.
#[inline(always)]
pub(super) fn note_start(transfer: &Transfer, notice: Notice, number: u64, rail: RailId, len: usize, cx: &mut Context) {
    let peer = transfer.peer;
    cx.trace(move || Event::StripeSent { peer, stripe: notice, rail, len });
    transfer.job.profile(move || StripeEvent::Started { stripe: number, rail, len });
}
