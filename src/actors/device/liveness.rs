//! Which peers and paths are alive. No provider reports a cut link or a dead peer, so we ping.
//!
//! A path has failed only if it is silent while another to the same peer answers. When all are
//! silent it is the peer that is in question, and nothing is disturbed until its timeout.

use std::ops::Range;
use std::time::Duration;

use rustc_hash::FxHashMap;
use slog::{debug, info, warn};

use super::Device;
use super::path::{Health, Pace};
use super::peer::Peer;
use crate::actors::scheduler::{PathNews, SchedulerMsg};
use crate::actors::service::Service;
use crate::actors::{Context, PathId, Time};
use crate::error::Error;
use crate::telemetry::events::Event;
use crate::wire::{Incarnation, Kind, PeerId, Ping, Process, Profile};

/// The most peers that a device may have.
pub(super) const PEERS_MAX: usize = 1 << 16;
/// When a silent peer is first warned of, and how often after that.
const WARN_AFTER: Duration = Duration::from_secs(5);
const WARN_EVERY: Duration = Duration::from_secs(60);
/// How long a first connect to a peer waits for a shortage on every rail to pass.
const SHORTAGE_PATIENCE: Duration = Duration::from_secs(1);
/// When a peer that answers pings but takes no data is warned of. Even under a shorter peer
/// timeout, fences and fresh connections get this long to clear that.
const STUCK_MIN: Duration = Duration::from_secs(10);
/// The most that one pong adds to that time, so that a pause of the peer counts for little.
const STUCK_STEP_MAX: Duration = Duration::from_secs(2);
/// Pings stay brisk for this long after the last frame.
const BRISK_FOR: Duration = Duration::from_secs(1);
/// A peer with no streams is forgotten after between one and two of these.
const IDLE_MAX: Duration = Duration::from_secs(300);

impl Device {
    /// Returns `None` if there are too many.
    pub(super) fn add_peer(
        &mut self,
        incarnation: Incarnation,
        process: Process,
        cx: &mut Context<'_>,
    ) -> Option<PeerId> {
        (self.peers.len() < PEERS_MAX).then(|| self.insert_peer(incarnation, process, cx))
    }

    fn insert_peer(&mut self, incarnation: Incarnation, process: Process, cx: &mut Context<'_>) -> PeerId {
        self.last_peer.0 += 1;
        self.peers.insert(self.last_peer, Peer::new(self.last_peer, incarnation, process, cx.now));
        self.by_incarnation.insert(incarnation, self.last_peer);
        self.sweep_at = self.sweep_at.min(cx.now + IDLE_MAX);
        self.last_peer
    }

    /// Replaces a session that the peer no longer has. Connects carry over; streams cannot.
    ///
    /// If the peer has opened its next session, ours is bound to that before it sends anything.
    /// Otherwise its pings would open yet another, and each side would replace the other's for ever.
    pub(super) fn renew(&mut self, id: PeerId, opened: Option<(PeerId, Profile)>, cx: &mut Context<'_>) -> PeerId {
        let old = &self.peers[&id];
        let error = old.error(&self.own, "has given this process up for dead, or broken off the session");
        let (incarnation, process, rails) = (old.incarnation, old.process.clone(), old.rails.clone());
        let connects = self.take_connects(id, cx);
        self.lose(id, &error, cx);
        let id = self.insert_peer(incarnation, process, cx);
        self.peers.get_mut(&id).into_iter().for_each(|peer| peer.learn_rails(&self.own, rails.clone()));
        if let Some((session, profile)) = opened {
            self.bind(id, session, profile, cx);
        }
        connects.into_iter().for_each(|(stream, connecting)| self.request_stream(stream, id, connecting, cx));
        id
    }

    /// Declares a peer lost because it did `what`.
    pub(super) fn give_up(&mut self, id: PeerId, what: &str, cx: &mut Context<'_>) {
        let Some(peer) = self.peers.get(&id) else { return };
        if peer.is_depended_on() {
            let error = peer.error(&self.own, &format!("{what}; {}", self.describe_waiting(id)));
            warn!(cx.log, "{error}; giving up");
            self.lose(id, &error, cx);
        } else {
            self.lose(id, &peer.error(&self.own, what), cx);
        }
        self.counters.peers_lost += 1;
    }

    pub(super) fn lose(&mut self, id: PeerId, error: &Error, cx: &mut Context<'_>) {
        let Some(peer) = self.peers.remove(&id) else { return };
        debug!(cx.log, "session over: {error}");
        cx.trace(|| Event::PeerGone(id, Box::new(peer.identity())));
        self.by_incarnation.remove(&peer.incarnation);
        cx.tell_scheduler(SchedulerMsg::PeerDown(id, error.clone()));
        peer.forget_targets(cx);
        self.dismiss(id, cx);
        for region in &peer.regions {
            self.regions.get_mut(region).into_iter().for_each(|region| region.peers.retain(|&other| other != id));
        }
        for stream in if peer.streams > 0 { self.streams_of(id) } else { Vec::new() } {
            self.end(stream).unacked = peer.session.owed().map(|_| error.clone());
            self.sever(stream, error, cx);
        }
        self.fail_lingers(id, error);
    }

    pub(super) fn sweep(&mut self, cx: &mut Context<'_>) {
        let idle = self.peers.values().filter(|it| it.streams == 0 && cx.now.since(it.used_at) >= IDLE_MAX);
        let idle: Vec<_> =
            idle.map(|peer| (peer.id, peer.error(&self.own, "has had no connection for a while"))).collect();
        idle.into_iter().for_each(|(id, error)| self.lose(id, &error, cx));
        // No caller holds the streams of one-sided transfers, so only a ping finds a peer that crashed.
        let mut unheld = FxHashMap::<PeerId, usize>::default();
        for (_, end) in self.ends.iter().filter(|(_, end)| end.service == Some(Service::Access) || end.closed) {
            end.peer.into_iter().for_each(|peer| *unheld.entry(peer).or_default() += 1);
        }
        for (id, count) in unheld {
            let Some(peer) = self.peers.get_mut(&id).filter(|peer| peer.streams == count) else { continue };
            peer.doubted = true;
            if !peer.watched {
                self.watch(id, cx);
            }
        }
        self.sweep_at = if self.peers.is_empty() { Time::NEVER } else { cx.now + IDLE_MAX };
    }

    /// Puts a peer that is not watched on the list.
    pub(super) fn watch(&mut self, id: PeerId, cx: &mut Context<'_>) {
        self.peers.get_mut(&id).into_iter().for_each(|peer| peer.watched = true);
        self.watched.push(id);
        if self.tick_at == Time::NEVER {
            (self.ticked_at, self.tick_at) = (cx.now, cx.now + Pace::new(cx.tunables).tick);
        }
    }

    pub(super) fn tick(&mut self, cx: &mut Context<'_>) {
        let (pace, since) = (Pace::new(cx.tunables), std::mem::replace(&mut self.ticked_at, cx.now));
        let mut watched = std::mem::take(&mut self.watched);
        watched.retain(|&id| self.look_at(id, since, &pace, cx));
        watched.append(&mut self.watched);
        self.watched = watched;
        self.tick_at = if self.watched.is_empty() { Time::NEVER } else { cx.now + pace.tick };
        self.end_lingers(cx);
    }

    /// Returns whether the peer still needs watching.
    fn look_at(&mut self, id: PeerId, since: Time, pace: &Pace, cx: &mut Context<'_>) -> bool {
        self.judge_peer(id, since, cx);
        self.judge_paths(id, cx.now.since(since), pace, cx);
        self.probe(id, cx);
        let Some(peer) = self.peers.get_mut(&id) else { return false };
        if !peer.has_work() {
            peer.paths.iter_mut().for_each(|path| path.rest());
            peer.watched = peer.streams > 0 && peer.paths.iter().any(|it| it.preferred && it.health == Health::Down);
        }
        peer.watched
    }

    fn judge_peer(&mut self, id: PeerId, since: Time, cx: &mut Context<'_>) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        if peer.session.is_overflowing() {
            return self.give_up(id, "is not taking the messages that are queued for it", cx);
        }
        // Streams that are open but idle lose nothing by a silent peer, so they are left alone.
        if !(peer.is_depended_on() || peer.doubted || (peer.has_work() && peer.streams == peer.closing)) {
            peer.silent_for = Duration::ZERO;
            return;
        }
        let up = peer.paths.iter().filter(|path| path.health == Health::Up);
        let since = peer.answered_at.map_or(since, |at| at.max(since));
        let before = peer.silent_for;
        peer.silent_for += up.map(|path| path.silence(cx.now)).fold(cx.now.since(since), Duration::min);

        let warnings = |silence: Duration| (silence + WARN_EVERY - WARN_AFTER).as_secs() / WARN_EVERY.as_secs();
        let dead = cx.tunables.peer_timeout.is_some_and(|timeout| peer.silent_for >= timeout);
        let warning_due = warnings(peer.silent_for) > warnings(before) && peer.is_depended_on();
        let unmet = peer.answered_at.is_none() && peer.silent_for >= SHORTAGE_PATIENCE;
        if !(dead || warning_due || unmet) {
            return;
        }
        let (rails, seconds) = (peer.rails_tried(&self.own).join(" or "), peer.silent_for.as_secs_f64());
        let what = format!("has not answered on {rails} for {} s", (seconds * 10.0).floor() / 10.0);
        // A shortage has its own warning.
        match self.shortage_towards(id, cx.now) {
            Some(shortage) if dead || unmet => {
                self.lose(id, &shortage, cx);
                self.counters.peers_lost += 1;
            }
            None if dead => self.give_up(id, &what, cx),
            None if warning_due => {
                warn!(cx.log, "peer {} {what}; {}", self.peers[&id].process, self.describe_waiting(id));
            }
            _ => {}
        }
    }

    /// For a peer that answers pings while larger packets or stripes do not reach it.
    pub(super) fn judge_stuck(&mut self, id: PeerId, span: Range<Duration>, cx: &mut Context<'_>) {
        let Some(peer) = self.peers.get(&id).filter(|_| span.end >= STUCK_MIN) else { return };
        let what = format!(
            "answers pings, but no data has reached it for {} s (is the MTU alike all the way?)",
            span.end.as_secs()
        );
        if cx.tunables.peer_timeout.is_some_and(|timeout| span.end >= timeout) {
            self.give_up(id, &what, cx);
        } else if span.start < STUCK_MIN {
            warn!(cx.log, "peer {} {what}", peer.process);
        }
    }

    fn judge_paths(&mut self, id: PeerId, span: Duration, pace: &Pace, cx: &mut Context<'_>) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        let answering = peer.answered_at.is_some_and(|at| cx.now.since(at) <= 2 * pace.brisk);
        for at in 0..peer.paths.len() {
            let path = &mut peer.paths[at];
            let (health, news) = if path.health != Health::Up {
                // The scheduler has never heard of this one.
                if path.health == Health::Untried && path.preferred && answering && path.miss(span, pace, cx.now) {
                    path.health = Health::Down;
                    self.counters.rails[path.id.local.index()].path_failures += 1;
                    let path = peer.describe_path(&self.own, peer.paths[at].id);
                    warn!(cx.log, "{path} is down: it has never answered, so traffic stays on the other rails");
                }
                continue;
            } else if answering && path.miss(span, pace, cx.now) {
                (Health::Down, PathNews::Down)
            } else if !path.preferred && !peer.needs(at, pace, cx.now) {
                (Health::Untried, PathNews::Retired)
            } else {
                continue;
            };
            peer.paths[at].health = health;
            cx.tell_scheduler(SchedulerMsg::Path(id, peer.paths[at].id, news));
            if health == Health::Down {
                self.counters.rails[peer.paths[at].id.local.index()].path_failures += 1;
                let path = peer.describe_path(&self.own, peer.paths[at].id);
                warn!(cx.log, "{path} is down: it has stopped answering, so traffic moves to the other rails");
            }
            if peer.control == Some(at) {
                let up = peer.paths.iter().enumerate().filter(|(_, path)| path.health == Health::Up);
                let best = up.min_by_key(|(_, path)| path.silence(cx.now)).map(|(at, _)| at);
                peer.reroute(&self.own, best, cx);
            }
        }
    }

    /// Sends the pings that are due.
    pub(super) fn probe(&mut self, id: PeerId, cx: &mut Context<'_>) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        let (pace, now) = (Pace::new(cx.tunables), cx.now);
        let suspicious = peer.paths.iter().any(|path| path.health == Health::Up && !path.silence(now).is_zero());
        let brisk = suspicious || peer.session.has_unacked() || now.since(peer.used_at) < BRISK_FOR;
        let pause = if brisk { pace.brisk } else { pace.slow };
        let short = peer.paths.iter().any(|path| path.preferred && path.silence(now) >= pace.path_timeout);
        for at in 0..peer.paths.len() {
            let wanted = match peer.paths[at].health {
                Health::Up => peer.has_work(),
                _ => peer.paths[at].preferred || (short && peer.needs(at, &pace, now)),
            };
            let lasting_loss = self.own.rails[peer.paths[at].id.local.index()].lasting_loss;
            for ping in wanted.then(|| peer.paths[at].pings(pause, lasting_loss, &pace, now)).into_iter().flatten() {
                peer.emit_ping(at, peer.header(&self.own, Kind::Ping, at), ping, &self.own, &mut self.pool, cx);
            }
        }
    }

    /// Takes a pong, whose ack has been counted.
    pub(super) fn answered(&mut self, id: PeerId, path: PathId, ping: Ping, cx: &mut Context<'_>) -> Option<()> {
        let (peer, pace) = (self.peers.get_mut(&id)?, Pace::new(cx.tunables));
        let at = peer.path(path)?;
        let works = peer.paths[at].answered(ping, &pace, cx.now);
        let span = peer.answered_at.replace(cx.now).map_or(Duration::ZERO, |at| cx.now.since(at).min(STUCK_STEP_MAX));
        let stuck = peer.session.note_unacked(span);
        peer.doubted = false;
        if std::mem::take(&mut peer.silent_for) >= WARN_AFTER {
            info!(cx.log, "peer {} is answering again", peer.process);
        }
        let health = peer.paths[at].health;
        if works && health != Health::Up && (peer.paths[at].preferred || peer.needs(at, &pace, cx.now)) {
            peer.paths[at].health = Health::Up;
            cx.tell_scheduler(SchedulerMsg::Path(id, path, PathNews::Up));
            if health == Health::Down {
                info!(cx.log, "{} is up again", peer.describe_path(&self.own, path));
            }
        }
        // A packet that a later ping has overtaken by this much is lost or stuck. Waiting for such
        // proof, rather than for a timer, sends nothing again to a peer that is merely stopped.
        let overtaken = peer.session.oldest_sent_at() + pace.brisk < Time(ping.stamp);
        if works && peer.paths[at].health == Health::Up && (overtaken || peer.control.is_none()) {
            peer.reroute(&self.own, Some(at), cx);
        }
        cx.tell_scheduler(SchedulerMsg::Answered(id, span));
        self.judge_stuck(id, stuck, cx);
        Some(())
    }
}
