//! All peers of a device: whose a packet is, when each sends and pings, and who waits for their acks.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Peer;
use super::linger::Linger;
use super::path::{Pace, Path};
use crate::actors::context::Context;
use crate::actors::message::{Msg, PathId, Patience, Rails, SchedulerMsg, SenderMsg};
use crate::actors::peer_map::PeerMap;
use crate::actors::session::{Course, Session};
use crate::actors::time::Time;
use crate::error::Error;
use crate::fabric::shared::Presence;
use crate::hint::{likely, unlikely};
use crate::request::Promise;
use crate::telemetry::events::Event;
use crate::wire::{Header, Incarnation, PeerId, Ping, Process, RAILS_MAX};

/// The most peers that a device may have.
pub(in crate::actors) const PEERS_MAX: usize = 1 << 16;

/// What has become of a packet of frames.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::actors) enum Intake {
    /// It has been kept for later, or is a repeat.
    OutOfTurn,
    Next,
    /// And packets that overtook it may follow.
    NextWithEarly,
}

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

    pub(in crate::actors) fn add(&mut self, incarnation: Incarnation, process: Process, cx: &mut Context) -> PeerId {
        let id = self.all.free_id_after(self.last_id);
        self.last_id = id;
        self.all.insert(id, Peer::new(id, incarnation, process, &cx.own));
        self.by_incarnation.insert(incarnation, id);
        cx.sessions.all.insert(id, Session::new(cx.now));
        id
    }

    /// Those who wait for its ack get `error`.
    pub(in crate::actors) fn remove(&mut self, id: PeerId, error: &Error, cx: &mut Context) -> Option<(Peer, Session)> {
        let peer = self.all.remove(id)?;
        self.by_incarnation.remove(&peer.incarnation);
        cx.trace(|| Event::PeerGone(id, Box::new(peer.identity())));
        cx.tell_scheduler(SchedulerMsg::PeerDown(id, error.clone()));
        peer.forget_targets(cx);
        self.lingers.extract_if(.., |linger| linger.peer == id).for_each(|linger| linger.done.fail(error.clone()));
        let session = cx.sessions.all.remove(id)?;
        session.channel.iter().for_each(|channel| channel.writer.close(Presence::Left, session.ack()));
        Some((peer, session))
    }

    /// The peer of a packet, if that belongs to a live session.
    #[inline(never)]
    fn sender_of(&mut self, to: PeerId, from: Incarnation, from_session: PeerId) -> Option<&mut Peer> {
        self.all.get_mut(to).filter(|peer| peer.incarnation == from && peer.bound == Some(from_session))
    }

    /// For a packet with no frames. Returns its session, if that is live.
    pub(in crate::actors) fn take_ack(&mut self, header: &Header, cx: &mut Context) -> Option<PeerId> {
        self.sender_of(header.to_session, header.from, header.from_session)?;
        let mut writer = cx.sessions.writer(header.to_session)?;
        writer.session.take_ack(header.ack, cx.now).then(|| writer.touch_unless_timed())?;
        self.release_waiters(header.to_session, cx);
        Some(header.to_session)
    }

    /// For a pong whose ack has been taken. One that laps a path has that judged at the end of this turn.
    pub(in crate::actors) fn take_pong(
        &mut self,
        id: PeerId,
        path: PathId,
        ping: Ping,
        cx: &mut Context,
    ) -> Option<()> {
        let peer = &mut self.all[id];
        peer.answered(path, ping, cx)?;
        if peer.paths.iter().any(Path::is_lapped) && self.quick_pause(cx).is_some() {
            self.tick_at = cx.wake_at(cx.now);
        }
        Some(())
    }

    /// `None` if the packet belongs to no live session.
    #[inline(always)]
    pub(in crate::actors) fn take_data(
        &mut self,
        path: PathId,
        header: &Header,
        body: &[u8],
        cx: &mut Context,
    ) -> Option<Intake> {
        let mut writer = cx.sessions.writer(header.to_session)?;
        let is_on_course = writer.session.course.as_ref().is_some_and(|Course { header: own, remote }| {
            (own.to, own.to_session, own.rail, *remote) == (header.from, header.from_session, path.local, path.remote)
        });
        let peer = if likely(is_on_course) {
            None
        } else {
            Some(self.sender_of(header.to_session, header.from, header.from_session)?)
        };
        likely(writer.session.take_ack(header.ack, cx.now)).then_some(())?;
        let mut intake = Intake::OutOfTurn;
        if writer.session.take_packet(header.seq, body, cx.now, &mut cx.to_rails.pool) {
            if let Some(peer) = peer {
                peer.follow(path, body.len(), writer.session);
            }
            intake = if writer.session.has_early() { Intake::NextWithEarly } else { Intake::Next };
        }
        writer.touch_unless_timed();
        if unlikely(writer.session.has_blocked() || !self.lingers.is_empty()) {
            self.release_waiters(header.to_session, cx);
        }
        Some(intake)
    }

    /// Lets those go on who have waited for an ack.
    #[inline(never)]
    pub(in crate::actors) fn release_waiters(&mut self, id: PeerId, cx: &mut Context) {
        while let Some(stream) = cx.session(id).next_to_resume() {
            cx.send(Msg::Sender(stream, SenderMsg::Resume));
        }
        if !self.lingers.is_empty() {
            self.end_lingers(cx);
        }
    }

    /// Answers `done` when one peer, or all, have acked what completed requests depend on.
    pub(in crate::actors) fn linger(&mut self, peer: Option<PeerId>, patience: Patience, done: Promise<()>) {
        self.to_linger.push((peer, patience, done));
    }

    /// Sends what is due. Called when every message has been handled.
    #[inline(always)]
    pub(in crate::actors) fn flush(&mut self, rails: &mut impl Rails, cx: &mut Context) {
        while let Some((id, session)) = cx.sessions.next_touched() {
            let Some(session) = session else { continue };
            debug_assert_eq!(session.course, self.all[id].course());
            if session.has_joined_channel() {
                self.flush_channel(id, rails, cx);
                continue;
            }
            let is_watched = session.watched;
            // With no request left, the caller may not come back to send what is put off.
            if session.flush_at <= cx.now || (session.owes_unsent() && !session.is_waited_on()) {
                if !(cx.to_rails.messages.is_empty() && session.flush_on_course(id, rails, cx.now)) {
                    self.flush_off_course(id, rails, cx);
                }
            } else if session.flush_at < session.timer_at {
                self.set_flush_timer(id, cx);
            }
            if !is_watched {
                self.watch_if_needed(id, cx);
            }
        }
    }

    #[inline(never)]
    fn flush_off_course(&mut self, id: PeerId, rails: &mut impl Rails, cx: &mut Context) {
        self.all[id].flush(&mut cx.sessions.all[id], cx.now, rails, &mut cx.to_rails);
    }

    /// Writing to a channel costs little, so no frame waits for company.
    #[inline(never)]
    fn flush_channel(&mut self, id: PeerId, rails: &mut impl Rails, cx: &mut Context) {
        let (session, peer) = (&mut cx.sessions.all[id], &mut self.all[id]);
        let lacks_room = session.fill_channel();
        if let (true, Some(path)) = (session.flushed(), peer.control) {
            peer.emit_ack(path, session, rails, &mut cx.to_rails);
        }
        let (needs_watching, has_waiters) = (!session.watched && peer.has_work(session), session.has_blocked());
        if needs_watching {
            self.watch(id, cx);
        }
        if has_waiters || !self.lingers.is_empty() {
            self.release_waiters(id, cx);
        }
        if lacks_room {
            cx.sessions.await_room(id);
        }
    }

    #[inline(never)]
    fn set_flush_timer(&mut self, id: PeerId, cx: &mut Context) {
        let session = cx.session(id);
        let at = session.flush_at;
        session.timer_at = at;
        self.flush_timers.push(Reverse((cx.wake_at(at), id)));
    }

    #[cold]
    fn watch_if_needed(&mut self, id: PeerId, cx: &mut Context) {
        if self.all[id].has_work(cx.session(id)) {
            self.watch(id, cx);
        }
    }

    #[cold]
    fn watch(&mut self, id: PeerId, cx: &mut Context) {
        cx.session(id).watched = true;
        if self.watched.is_empty() {
            (self.ticked_at, self.tick_at) = (cx.now, cx.wake_at(cx.now + Pace::new(&cx.tunables).tick));
        }
        self.watched.push(id);
    }

    #[inline(always)]
    pub(in crate::actors) fn lingers_to_start(&self) -> usize {
        self.to_linger.len()
    }

    /// Follows a flush: only then has every send and close that came before these reached its session.
    pub(in crate::actors) fn start_lingers(&mut self, cx: &mut Context) {
        while let Some((peer, patience, done)) = self.to_linger.pop() {
            let ids = peer.map_or_else(|| self.watched.clone(), |peer| vec![peer]);
            ids.into_iter().for_each(|id| self.start_linger(id, patience, &done, cx));
            done.keep(());
        }
    }

    pub(in crate::actors) fn deadline(&self) -> Time {
        let flush = self.flush_timers.peek().map_or(Time::NEVER, |timer| timer.0.0);
        if self.watched.is_empty() { flush } else { flush.min(self.tick_at) }
    }

    /// Whether a request waits on a peer, or a peer's frames have yet to leave.
    pub(in crate::actors) fn is_any_awaited(&self, cx: &Context) -> bool {
        self.watched.iter().filter_map(|&id| cx.sessions.all.get(id)).any(|it| it.is_waited_on() || it.has_unsent())
    }

    fn quick_pause(&self, cx: &Context) -> Option<Duration> {
        let mut peers = self.watched.iter().filter_map(|&id| self.all.get(id));
        let pause = Pace::new(&cx.tunables).quick(peers.clone().map(Peer::paths_up).sum())?;
        peers.any(|peer| peer.wants_quick_pings(cx)).then_some(pause)
    }

    pub(in crate::actors) fn on_time(&mut self, cx: &mut Context) {
        // Timers that an earlier one has replaced go at once, so that they need no turn of their own.
        while let Some(&Reverse((at, id))) = self.flush_timers.peek() {
            match cx.sessions.all.get_mut(id).filter(|session| session.timer_at == at) {
                Some(_) if at > cx.now => break,
                Some(session) => {
                    session.timer_at = Time::NEVER;
                    cx.sessions.touch(id);
                }
                None => {}
            }
            self.flush_timers.pop();
        }
        if !self.watched.is_empty() && cx.now >= self.tick_at {
            let since = std::mem::replace(&mut self.ticked_at, cx.now);
            let (pace, quick) = (Pace::new(&cx.tunables), self.quick_pause(cx));
            self.tick_at = cx.now + quick.unwrap_or(pace.tick);
            let Self { all, watched, path_failures, .. } = self;
            watched.retain(|&id| all.get_mut(id).is_some_and(|peer| peer.tick(since, quick, path_failures, cx)));
            self.end_lingers(cx);
        }
    }
}
