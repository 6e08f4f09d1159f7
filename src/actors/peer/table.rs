//! All peers of a device: whose a packet is, when each sends and pings, and who waits for their acks.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use super::Peer;
use super::linger::Linger;
use super::path::Pace;
use crate::actors::context::Context;
use crate::actors::message::{Msg, PathId, Patience, SchedulerMsg, SenderMsg};
use crate::actors::peer_map::PeerMap;
use crate::actors::session::Session;
use crate::actors::time::Time;
use crate::error::Error;
use crate::slot::Promise;
use crate::telemetry::events::Event;
use crate::wire::{Header, Incarnation, PeerId, Process, RAILS_MAX};

/// The most peers that a device may have.
pub(in crate::actors) const PEERS_MAX: usize = 1 << 16;

#[derive(Default)]
pub(in crate::actors) struct Peers {
    /// Each has a session of the same id in the context.
    pub(in crate::actors) all: PeerMap<Peer>,
    /// By local rail.
    pub(super) path_failures: [u64; RAILS_MAX],
    by_incarnation: FxHashMap<Incarnation, PeerId>,
    last_id: PeerId,
    /// Those that have, or lately had, work.
    watched: Vec<PeerId>,
    ticked_at: Time,
    /// Means nothing while none is watched.
    tick_at: Time,
    flush_timers: BinaryHeap<Reverse<(Time, PeerId)>>,
    /// Callers who are about to wait for the acks of one peer, or of all.
    to_linger: Vec<(Option<PeerId>, Patience, Promise<()>)>,
    pub(super) lingers: Vec<Linger>,
}

impl Peers {
    pub(in crate::actors) fn find(&self, incarnation: Incarnation) -> Option<PeerId> {
        self.by_incarnation.get(&incarnation).copied()
    }

    pub(in crate::actors) fn add(
        &mut self,
        incarnation: Incarnation,
        process: Process,
        cx: &mut Context<'_>,
    ) -> PeerId {
        let id = self.all.free_id_after(self.last_id);
        self.last_id = id;
        self.all.insert(id, Peer::new(id, incarnation, process));
        self.by_incarnation.insert(incarnation, id);
        cx.local.sessions.all.insert(id, Session::new(cx.now));
        id
    }

    /// Those who wait for its ack get `error`.
    pub(in crate::actors) fn remove(
        &mut self,
        id: PeerId,
        error: &Error,
        cx: &mut Context<'_>,
    ) -> Option<(Peer, Session)> {
        let peer = self.all.remove(id)?;
        self.by_incarnation.remove(&peer.incarnation);
        cx.trace(|| Event::PeerGone(id, Box::new(peer.identity())));
        cx.tell_scheduler(SchedulerMsg::PeerDown(id, error.clone()));
        peer.forget_targets(cx);
        self.lingers.extract_if(.., |linger| linger.peer == id).for_each(|linger| linger.done.fail(error.clone()));
        Some((peer, cx.local.sessions.all.remove(id)?))
    }

    /// Checks that the packet belongs to a live session, and returns that.
    #[inline]
    pub(in crate::actors) fn take_ack(&mut self, header: &Header, cx: &mut Context<'_>) -> Option<PeerId> {
        let (id, sessions) = (header.to_session, &mut cx.local.sessions);
        self.all.get(id).filter(|peer| peer.incarnation == header.from && peer.bound == Some(header.from_session))?;
        sessions.all[id].take_ack(header.ack, cx.now, &mut sessions.pool).then_some(())?;
        sessions.touch(id);
        while let Some(stream) = cx.session(id).next_to_resume() {
            cx.send(Msg::Sender(stream, SenderMsg::Resume));
        }
        if !self.lingers.is_empty() {
            self.end_lingers(cx);
        }
        Some(id)
    }

    /// For a packet that has passed [`Self::take_ack`]. Returns whether the turn of its frames has come.
    #[inline]
    pub(in crate::actors) fn take_data(
        &mut self,
        path: PathId,
        header: &Header,
        body: &[u8],
        cx: &mut Context<'_>,
    ) -> bool {
        let (id, sessions) = (header.to_session, &mut cx.local.sessions);
        let is_next = sessions.all[id].take_packet(header.seq, body, cx.now, &mut sessions.pool);
        if is_next {
            self.all[id].follow(cx.own, path);
        }
        is_next
    }

    /// Answers `done` when one peer, or all, have acked what completed requests depend on.
    pub(in crate::actors) fn linger(&mut self, peer: Option<PeerId>, patience: Patience, done: Promise<()>) {
        self.to_linger.push((peer, patience, done));
    }

    #[inline]
    pub(in crate::actors) fn has_output(&self, cx: &Context<'_>) -> bool {
        cx.local.sessions.has_touched() || !self.to_linger.is_empty()
    }

    /// Sends what is due. Called when every message has been handled.
    pub(in crate::actors) fn flush(&mut self, cx: &mut Context<'_>) {
        while let Some(id) = cx.local.sessions.next_touched() {
            let Some(peer) = self.all.get_mut(id) else { continue };
            if !peer.watched && peer.has_work(cx) {
                peer.watched = true;
                if self.watched.is_empty() {
                    (self.ticked_at, self.tick_at) = (cx.now, cx.now + Pace::new(cx.tunables).tick);
                }
                self.watched.push(id);
            }
            let session = &cx.local.sessions.all[id];
            // With no request left, the caller may not come back to send what is put off.
            if session.flush_at <= cx.now || (session.owes_unsent() && !session.is_waited_on()) {
                peer.flush(cx);
            } else if session.flush_at < peer.timer_at {
                peer.timer_at = session.flush_at;
                self.flush_timers.push(Reverse((peer.timer_at, id)));
            }
        }
        // Only now has every send and close that came before these reached its session.
        while let Some((peer, patience, done)) = self.to_linger.pop() {
            let ids = peer.map_or_else(|| self.watched.clone(), |peer| vec![peer]);
            ids.into_iter().for_each(|id| self.start_linger(id, patience, &done, cx));
            done.keep(());
        }
    }

    #[inline]
    pub(in crate::actors) fn deadline(&self) -> Time {
        let flush = self.flush_timers.peek().map_or(Time::NEVER, |timer| timer.0.0);
        if self.watched.is_empty() { flush } else { flush.min(self.tick_at) }
    }

    pub(in crate::actors) fn on_time(&mut self, cx: &mut Context<'_>) {
        while let Some(&Reverse((at, id))) = self.flush_timers.peek().filter(|timer| timer.0.0 <= cx.now) {
            self.flush_timers.pop();
            if let Some(peer) = self.all.get_mut(id).filter(|peer| peer.timer_at == at) {
                peer.timer_at = Time::NEVER;
                cx.local.sessions.touch(id);
            }
        }
        if !self.watched.is_empty() && cx.now >= self.tick_at {
            let since = std::mem::replace(&mut self.ticked_at, cx.now);
            self.tick_at = cx.now + Pace::new(cx.tunables).tick;
            let Self { all, watched, path_failures, .. } = self;
            watched.retain(|&id| all.get_mut(id).is_some_and(|peer| peer.tick(since, path_failures, cx)));
            self.end_lingers(cx);
        }
    }
}
