//! Which peers and paths are alive. No provider reports a cut link, so we ping.
//!
//! A path has failed only if it is silent while another to the same peer answers. When all are
//! silent it is the peer that is in question, and nothing is disturbed until its timeout, unless
//! every path is refused.

use std::ops::Range;
use std::time::Duration;

use slog::warn;

use super::Peer;
use super::neighbour::needs_no_rail;
use super::path::{Health, Pace, Path};
use crate::actors::context::Context;
use crate::actors::message::{DeviceMsg, PathId, PathState, RailMsg, SchedulerMsg, TargetId};
use crate::actors::session::Writer;
use crate::actors::time::Time;
use crate::error::Error;
use crate::fabric::Route;
use crate::wire::{Kind, Ping};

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
/// For how many path timeouts only small pings must pass before the MTU is blamed.
const SIZE_VERDICT_TIMEOUTS: u32 = 5;
/// An ack is this late only if a path is at fault, or the peer gets no CPU.
const ACK_WAIT_MAX: Duration = Duration::from_millis(12);
/// Pings stay brisk for this long after the last frame.
const BRISK_FOR: Duration = Duration::from_secs(1);

impl Peer {
    /// One tick, the last of which was at `since`. Counts failed paths by rail. Returns whether it still needs watching.
    pub(super) fn tick(
        &mut self,
        since: Time,
        quick: Option<Duration>,
        failures: &mut [u64],
        cx: &mut Context,
    ) -> bool {
        cx.sessions.writer(self.id).iter_mut().for_each(Writer::trim);
        if needs_no_rail(cx.session(self.id)) {
            return self.tick_as_neighbour(since, cx);
        }
        let up = self.paths.iter().filter(|path| path.health == Health::Up);
        let unanswered = cx.now.since(self.answered_at.map_or(since, |at| at.max(since)));
        self.judge_silence(up.map(|path| path.silence(cx.now)).fold(unanswered, Duration::min), None, cx);
        self.judge_paths(cx.now.since(since), quick.is_some(), failures, cx);
        self.probe(cx);
        // A program that computes between short exchanges would pay for pings that have nothing to find.
        // Its ticks come late, and each finds a new request waiting.
        let session = &mut cx.sessions.all[self.id];
        let is_late = quick.is_some_and(|pause| cx.now.since(since) > pause + pause / 4);
        let has_computed = std::mem::take(&mut session.have_waits_changed) && is_late;
        let was_waited_on = std::mem::replace(&mut self.was_waited_on, session.is_waited_on());
        let has_waited = was_waited_on && session.is_waited_on() && !has_computed;
        let is_held_up = has_waited || session.unacked_for(cx.now) >= ACK_WAIT_MAX;
        if let Some(pause) = quick.filter(|_| is_held_up && self.wants_quick_pings(cx)) {
            self.probe_quickly(pause, cx);
        }
        if self.silent_for >= Pace::new(&cx.tunables).brisk {
            self.knock(cx);
        }
        let session = cx.session(self.id);
        if !self.has_work(session) {
            self.paths.iter_mut().for_each(|path| path.rest());
            session.watched = self.streams > 0 && self.paths.iter().any(|it| it.preferred && it.health == Health::Down);
        }
        session.watched
    }

    /// Declares the peer lost because it did `what`.
    pub(super) fn give_up(&self, what: &str, cx: &mut Context) {
        self.give_up_as(what, |error| error, cx);
    }

    pub(super) fn give_up_as(&self, what: &str, mark: fn(Error) -> Error, cx: &mut Context) {
        let missed = cx.session(self.id).is_depended_on();
        let what = if missed { format!("{what}; {}", self.describe_waiting(cx)) } else { what.into() };
        cx.tell_device(DeviceMsg::PeerLost { peer: self.id, error: mark(self.error(&cx.own, &what)), missed });
    }

    /// Says what depends on the peer, for a person.
    fn describe_waiting(&self, cx: &mut Context) -> String {
        let kinds = cx.session(self.id).waiting.into_iter().zip(["connects", "sends", "receives"]);
        let parts: Vec<_> = kinds
            .filter(|&(count, _)| count > 0)
            .map(|(count, what)| format!("{what} on {count} connection{}", if count == 1 { "" } else { "s" }))
            .collect();
        match parts.is_empty() {
            true => "it has not acknowledged the last messages".into(),
            false => format!("waiting on it: {}", parts.join(", ")),
        }
    }

    /// Counts a further `silence`, on the rails unless another `way` is named.
    pub(super) fn judge_silence(&mut self, silence: Duration, way: Option<&str>, cx: &mut Context) {
        // Streams that are open but idle lose nothing by a silent peer, so they are left alone.
        let depended_on = cx.session(self.id).is_depended_on();
        if !(depended_on || self.doubted || (self.has_work(cx.session(self.id)) && self.streams == self.closing)) {
            self.silent_for = Duration::ZERO;
            return;
        }
        let before = self.silent_for;
        self.silent_for += silence;

        let warnings = |silence: Duration| (silence + WARN_EVERY - WARN_AFTER).as_secs() / WARN_EVERY.as_secs();
        let dead = cx.tunables.peer_timeout.is_some_and(|timeout| self.silent_for >= timeout);
        let warning_due = warnings(self.silent_for) > warnings(before) && depended_on;
        let unmet = self.answered_at.is_none() && self.silent_for >= SHORTAGE_PATIENCE;
        if !(dead || warning_due || unmet) {
            return;
        }
        let rails = way.map_or_else(|| self.rails_tried(&cx.own).join(" or "), String::from);
        let what =
            format!("has not answered on {rails} for {} s", (self.silent_for.as_secs_f64() * 10.0).floor() / 10.0);
        // A shortage has its own warning.
        match self.shortage(cx).filter(|_| way.is_none()) {
            Some(error) if dead || unmet => cx.tell_device(DeviceMsg::PeerLost { peer: self.id, error, missed: false }),
            None if dead => self.give_up(&what, cx),
            None if warning_due => {
                let waiting = self.describe_waiting(cx);
                warn!(cx.log, "peer {} {what}; {waiting}", self.process);
                self.is_reported = true;
                cx.journal.remember(format!("peer silent: {}", self.process));
            }
            _ => {}
        }
    }

    fn shortage(&self, cx: &Context) -> Option<Error> {
        cx.shortages.on_all(self.paths.iter().map(|path| path.id.local), cx.now)
    }

    /// Has the rails look for evidence that the peer is gone, or that this host is at fault.
    fn knock(&self, cx: &mut Context) {
        for Path { id, .. } in self.paths.iter().filter(|path| path.health == Health::Up) {
            let target = TargetId { peer: self.id, rail: id.remote, route: Some(Route::Control) };
            cx.tell_rail(id.local, RailMsg::Knock(target));
        }
    }

    /// Only paths that were working count. Another may lead to the wrong host, and one refusal may be a firewall's.
    pub(super) fn take_refusal(&mut self, path: PathId, cx: &mut Context) {
        let Some(path) = self.paths.iter_mut().find(|it| it.id == path && it.health == Health::Up) else { return };
        path.refused_at = Some(cx.now);
        let is_refused = |path: &Path| path.refused_at.is_some_and(|at| cx.now.since(at) < cx.tunables.path_timeout);
        if !self.silent_for.is_zero() && self.paths.iter().filter(|path| path.health == Health::Up).all(is_refused) {
            let rails = self.rails_tried(&cx.own).join(" or ");
            self.give_up_as(
                &format!("is gone: nothing listens at its address on {rails} any more"),
                Error::into_final,
                cx,
            );
        }
    }

    /// Whether it has been silent for long enough to be kept from new endpoints, as `device/fence.rs` explains.
    pub(in crate::actors) fn is_silent(&self, cx: &Context) -> bool {
        self.silent_for >= cx.tunables.path_timeout / 2
    }

    /// For a peer that answers pings while larger packets or stripes do not reach it.
    pub(super) fn judge_stuck(&self, span: Range<Duration>, cx: &mut Context) {
        if span.end >= SHORTAGE_PATIENCE {
            self.knock(cx);
        }
        if span.end < STUCK_MIN {
            return;
        }
        let seconds = span.end.as_secs();
        let what = format!("answers pings, but no data has reached it for {seconds} s (is the MTU alike all the way?)");
        let overdue = cx.tunables.peer_timeout.is_some_and(|timeout| span.end >= timeout);
        let dead = overdue || cx.session(self.id).is_overflowing();
        match self.shortage(cx) {
            Some(error) if dead => cx.tell_device(DeviceMsg::PeerLost { peer: self.id, error, missed: false }),
            None if dead => self.give_up(&what, cx),
            None if span.start < STUCK_MIN => warn!(cx.log, "peer {} {what}", self.process),
            _ => {}
        }
    }

    fn judge_paths(&mut self, span: Duration, is_quick: bool, failures: &mut [u64], cx: &mut Context) {
        let pace = &Pace::new(&cx.tunables);
        let answering = self.answered_at.is_some_and(|at| cx.now.since(at) <= 2 * pace.brisk);
        for at in 0..self.paths.len() {
            let path = &mut self.paths[at];
            let (id, was_up) = (path.id, path.health == Health::Up);
            let is_expected = was_up || (path.health == Health::Untried && path.preferred);
            let state = if is_expected && answering && path.miss(span, is_quick, pace, cx.now) {
                path.health = Health::Down;
                path.failures = path.failures.saturating_add(1);
                failures[id.local.index()] += 1;
                let why = match was_up {
                    true => "it has stopped answering, so traffic moves to the other rails",
                    false => "it has never answered, so traffic stays on the other rails",
                };
                let name = self.describe_path(&cx.own, id);
                warn!(cx.log, "{name} is down: {why}");
                cx.journal.remember(format!("path down: {name}"));
                PathState::Down
            } else if was_up && !path.preferred && !self.needs(at, pace, cx.now) {
                self.paths[at].health = Health::Untried;
                PathState::Retired
            } else {
                continue;
            };
            if was_up {
                cx.tell_scheduler(SchedulerMsg::Path(self.id, id, state));
            }
            if self.control == Some(at) {
                let up = self.paths.iter().enumerate().filter(|(_, path)| path.health == Health::Up);
                self.reroute(up.min_by_key(|(_, path)| path.silence(cx.now)).map(|(at, _)| at), cx);
            } else if was_up && state == PathState::Down {
                // It may have carried the session until the peer left it and we followed.
                self.reroute(self.control, cx);
            }
        }
    }

    /// Sends the pings that are due.
    pub(in crate::actors) fn probe(&mut self, cx: &mut Context) {
        let (pace, now, has_work) = (Pace::new(&cx.tunables), cx.now, self.has_work(cx.session(self.id)));
        let suspicious = self.paths.iter().any(|path| path.health == Health::Up && !path.silence(now).is_zero());
        let session = cx.session(self.id);
        let brisk = suspicious || session.has_unacked() || now.since(session.used_at) < BRISK_FOR;
        let pause = if brisk { pace.brisk } else { pace.slow };
        let short = self.paths.iter().any(|path| path.preferred && path.silence(now) >= path.timeout(&pace));
        for at in 0..self.paths.len() {
            let wanted = match self.paths[at].health {
                Health::Up => has_work,
                _ => self.paths[at].preferred || (short && self.needs(at, &pace, now)),
            };
            let lasting_loss = cx.own.rails[self.paths[at].id.local.index()].lasting_loss;
            for ping in wanted.then(|| self.paths[at].pings(pause, lasting_loss, &pace, now)).into_iter().flatten() {
                self.send_ping(at, ping, cx);
            }
        }
    }

    pub(super) fn paths_up(&self) -> u32 {
        self.paths.iter().filter(|path| path.health == Health::Up).count() as u32
    }

    /// Whether data moves, and has another path to move to.
    pub(super) fn wants_quick_pings(&self, cx: &Context) -> bool {
        let session = &cx.sessions.all[self.id];
        let uses_rails = session.channel.as_ref().is_none_or(|channel| channel.has_stripes);
        self.paths_up() > 1 && uses_rails && self.has_work(session) && cx.now.since(session.used_at) < BRISK_FOR
    }

    fn probe_quickly(&mut self, pause: Duration, cx: &mut Context) {
        let pace = Pace::new(&cx.tunables);
        for at in 0..self.paths.len() {
            if let Some(ping) = self.paths[at].quick_ping(pause, &pace, cx.now) {
                self.send_ping(at, ping, cx);
            }
        }
    }

    fn send_ping(&mut self, at: usize, ping: Ping, cx: &mut Context) {
        let header = self.header(Kind::Ping, at, cx.session(self.id).ack());
        self.emit_ping(at, header, ping, cx);
    }

    /// Takes a pong, whose ack has been counted.
    pub(super) fn answered(&mut self, path: PathId, ping: Ping, cx: &mut Context) -> Option<()> {
        let (at, pace) = (self.path(path)?, Pace::new(&cx.tunables));
        let works = self.paths[at].answered(ping, &pace, cx.now);
        cx.session(self.id).course = self.course();
        self.paths.iter_mut().filter(|other| other.id != path).for_each(|other| other.other_answered(ping, cx.now));
        let span = self.answered_at.replace(cx.now).map_or(Duration::ZERO, |at| cx.now.since(at).min(STUCK_STEP_MAX));
        let stuck = cx.session(self.id).note_unacked(span);
        self.note_life(cx);
        if works {
            self.test_size(at, ping, cx);
        }
        let Path { health, round_trip, .. } = self.paths[at];
        let is_proven = works && self.paths[at].doubt.is_none();
        if is_proven && health != Health::Up && (self.paths[at].preferred || self.needs(at, &pace, cx.now)) {
            self.paths[at].health = Health::Up;
            cx.tell_scheduler(SchedulerMsg::Path(self.id, path, PathState::Up));
            if health == Health::Down {
                let name = self.describe_path(&cx.own, path);
                warn!(cx.log, "{name} is up again");
                cx.journal.remember(format!("path up: {name}"));
            }
        }
        // A packet that a later ping has overtaken by this much is lost or stuck. Waiting for such
        // proof, rather than for a timer, sends nothing again to a peer that is merely stopped.
        let delay = self.control.map_or(Duration::ZERO, |control| self.paths[control].round_trip);
        let overtaken = cx.session(self.id).is_overtaken(Time(ping.stamp), pace.brisk + delay);
        if works && self.paths[at].health == Health::Up && (overtaken || self.control.is_none()) {
            let spread = cx.session(self.id).path_of_oldest().inspect(|&path| self.paths[path].lag.fail(cx.now));
            spread.or(self.control).into_iter().for_each(|path| self.paths[path].doubt());
            self.reroute(Some(at), cx);
        }
        cx.tell_scheduler(SchedulerMsg::Answered { peer: self.id, path, round_trip, span });
        self.judge_stuck(stuck, cx);
        Some(())
    }

    pub(super) fn note_life(&mut self, cx: &mut Context) {
        self.doubted = false;
        self.silent_for = Duration::ZERO;
        if std::mem::take(&mut self.is_reported) {
            warn!(cx.log, "peer {} is answering again", self.process);
            cx.journal.remember(format!("peer back: {}", self.process));
        }
    }

    /// Follows a pong on a path that is in doubt. The last path is not tested: small packets are better than none.
    fn test_size(&mut self, at: usize, pong: Ping, cx: &mut Context) {
        let (id, pace) = (self.paths[at].id, Pace::new(&cx.tunables));
        let is_last = !self.paths.iter().any(|other| other.id != id && other.health == Health::Up);
        let path = &mut self.paths[at];
        path.doubt.take_if(|_| is_last);
        let patience = SIZE_VERDICT_TIMEOUTS * path.timeout(&pace);
        if path.doubt.as_mut().is_some_and(|doubt| doubt.blames_size(Time(pong.stamp), patience)) {
            let what = "passes small packets and drops large ones, so it stays out of use";
            warn!(cx.log, "{} {what}: make the MTU alike all the way", self.describe_path(&cx.own, id));
        }
        if let Some(ping) = self.paths[at].full_ping(&pace, cx.now) {
            self.send_ping(at, ping, cx);
        }
    }
}
