//! What the scheduler does when stripes cannot finish: fences, stalls, cancellation and lost peers.

use std::cmp::Reverse;
use std::time::Duration;

use slog::debug;

use super::Scheduler;
use super::link::Inbound;
use crate::actors::context::Context;
use crate::actors::message::{DeviceMsg, Msg, PathId, PeerMsg, Ticket};
use crate::error::Error;
use crate::telemetry::events::Event;
use crate::wire::{Address, Epoch, PeerId, RailId, StreamId};

/// The most that one pong adds to a stall, so that a pause of the peer does not cause a fence.
const VOUCHED_MAX: Duration = Duration::from_millis(250);

impl Scheduler {
    /// Voids what was sent to the rail's earlier epochs. Returns `None` if the frame is out of turn.
    pub(super) fn start_epoch(
        &mut self,
        peer: PeerId,
        rail: RailId,
        epoch: Epoch,
        address: Address,
        cx: &mut Context,
    ) -> Option<()> {
        let link = self.links.get_mut(peer)?;
        let inbound = Inbound { epoch, address, fencing: false };
        if rail.index() == link.inbound.len() {
            link.inbound.push(inbound);
            return Some(());
        }
        *link.inbound.get_mut(rail.index()).filter(|old| old.epoch < epoch)? = inbound;
        link.keys.values_mut().for_each(|keys| keys[rail.index()] = None);
        for lane in 0..link.lanes.len() {
            if link.lanes[lane].path.remote == rail {
                link.recall(lane, cx);
            }
        }
        let mut ids = self.transfers.find_all(|transfer| transfer.peer == peer);
        // Each goes to the front of the queue, so the oldest, which its receiver waits for, goes last.
        ids.sort_by_key(|&id| Reverse(self.transfers[id].since));
        let mut voided = 0;
        for &id in &ids {
            let transfer = &mut self.transfers[id];
            for stripe in &mut transfer.unconfirmed {
                if let Some(place) = stripe.place.take_if(|place| link.lanes[place.lane].path.remote == rail) {
                    link.lanes[place.lane].unload(stripe.len, place.round, cx.now);
                    stripe.awaits_ready = false;
                    voided += 1;
                    let stripe = stripe.notice;
                    cx.trace(|| Event::StripeEnded { peer, stripe, confirmed: false });
                }
            }
            transfer.drop_voided_if_cancelled();
        }
        cx.tell_device(DeviceMsg::Voided(voided));
        ids.into_iter().for_each(|id| self.review(id, cx));
        Some(())
    }

    /// For a stripe that its rail never posted. A joint write is posted at once, or not made.
    pub(super) fn place_again(&mut self, Ticket { transfer: id, stripe, place, .. }: Ticket, cx: &mut Context) {
        let transfer = &mut self.transfers[id];
        let peer = transfer.peer;
        transfer.lent -= 1;
        if let Some(link) = self.links.get_mut(peer) {
            link.lanes[place.lane].lent -= 1;
            if let Some(open) =
                transfer.unconfirmed.iter_mut().find(|it| it.notice == stripe && it.place == Some(place))
            {
                open.place = None;
                link.lanes[place.lane].take_back(open.len, place.round, cx.now);
                cx.trace(|| Event::StripeEnded { peer, stripe, confirmed: false });
                transfer.drop_voided_if_cancelled();
            }
        }
        self.review(id, cx);
        self.wake(peer);
    }

    /// Catches what pings cannot: a path that carries packets, and stripes slowly or not at all.
    pub(super) fn check_progress(
        &mut self,
        peer: PeerId,
        answered: PathId,
        round_trip: Duration,
        span: Duration,
        cx: &mut Context,
    ) {
        let Some(link) = self.links.get_mut(peer) else { return };
        if let Some(at) = link.lane(answered) {
            link.lanes[at].note_round_trip(round_trip);
        }
        for at in 0..link.lanes.len() {
            let (substitute, lane) = (link.delay_of_substitute(at, &self.rails, cx.now), &mut link.lanes[at]);
            let rail_delay = Duration::from_nanos(self.rails[lane.path.local.index()].delay);
            if lane.stall(span.min(VOUCHED_MAX), rail_delay, cx.now) {
                lane.strike(cx.now);
            } else if substitute.is_some_and(|delay| lane.lags(cx.tunables.path_timeout, delay)) {
                lane.set_aside(cx.now);
            } else {
                continue;
            }
            debug!(cx.log, "stripes have stalled on {:?}", lane.path);
            cx.send(Msg::Peer(peer, PeerMsg::Doubt(lane.path)));
            link.abandon(at, cx);
        }
        let before = link.stuck_for;
        link.stuck_for = if link.transfers == 0 { Duration::ZERO } else { before + span };
        if link.stuck_for > before {
            cx.send(Msg::Peer(peer, PeerMsg::Stuck(before..link.stuck_for)));
        }
        self.judge_speeds(peer, cx);
        // A hold may have run out.
        self.wake(peer);
    }

    pub(super) fn cancel(&mut self, stream: StreamId, error: &Error, cx: &mut Context) {
        self.cancel_copies(stream, error, cx);
        let ids = self.transfers.find_all(|transfer| transfer.stream == stream);
        let recall_at = cx.wake_at(cx.now + cx.tunables.path_timeout);
        self.recalls.extend(ids.first().map(|&id| (recall_at, self.transfers[id].peer)));
        for id in ids {
            self.transfers[id].cancel(error);
            self.transfers[id].recall_at = recall_at;
            self.review(id, cx);
        }
    }

    /// Takes back the buffers of cancelled transfers that have not drained by themselves.
    pub(in crate::actors) fn on_time(&mut self, cx: &mut Context) {
        while let Some(&(_, peer)) = self.recalls.front().filter(|&&(at, _)| at <= cx.now) {
            self.recalls.pop_front();
            let overdue = self.transfers.find_all(|it| it.peer == peer && it.recall_at <= cx.now && it.needs_buffer());
            let Some(link) = self.links.get_mut(peer).filter(|_| !overdue.is_empty()) else { continue };
            (0..link.lanes.len()).for_each(|lane| link.abandon(lane, cx));
            for id in overdue {
                self.transfers[id].unconfirmed.iter_mut().for_each(|stripe| stripe.awaits_ready = false);
                self.review(id, cx);
            }
        }
    }

    pub(super) fn lose_peer(&mut self, peer: PeerId, error: &Error, cx: &mut Context) {
        let Some(mut link) = self.links.remove(peer) else { return };
        (0..link.lanes.len()).for_each(|lane| link.recall(lane, cx));
        for copy in link.copies {
            copy.job.fail(error, cx);
            self.settled.push(copy.stream);
        }
        for id in self.transfers.find_all(|transfer| transfer.peer == peer) {
            self.transfers[id].cancel(error);
            self.transfers[id].unconfirmed.clear();
            self.review(id, cx);
        }
    }
}
