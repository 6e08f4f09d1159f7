//! Whether one pair of rails works, judged by pings alone.

use std::time::Duration;

use super::doubt::Doubt;
use super::lag::Lag;
use super::laps::Laps;
use crate::actors::message::PathId;
use crate::actors::time::Time;
use crate::config::Tunables;
use crate::fabric::Route;
use crate::wire::Ping;

/// The longest pause between pings that are going unanswered, and between those of a quiet peer.
const PAUSE_MAX: Duration = Duration::from_secs(1);

/// How many path timeouts a path has for its first answer, which may need a connection to be made.
const FIRST_ANSWER_TIMEOUTS: u32 = 4;

/// The most that a pong counts for as a round trip. One that took longer was held up.
const ROUND_TRIP_MAX: Duration = Duration::from_secs(4);

/// The least pause between quick pings, and what each path that is watched adds to it at least. So a device
/// sends no more than a thousand a second.
const QUICK_MIN: Duration = Duration::from_millis(4);
const QUICK_PER_PATH: Duration = Duration::from_millis(1);
/// Whoever sets a longer path timeout than this default asks for patience, and gets no quick verdicts.
const QUICK_TIMEOUT_MAX: Duration = Duration::from_millis(200);

/// The timers of liveness. All follow from the two timeouts.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) path_timeout: Duration,
    /// Between looks at the peers that have work.
    pub(super) tick: Duration,
    /// Between pings while data moves.
    pub(super) brisk: Duration,
    /// Between pings while requests only wait.
    pub(super) slow: Duration,
}

impl Pace {
    pub(super) fn new(tunables: &Tunables) -> Self {
        let path_timeout = tunables.path_timeout;
        let slow = tunables.peer_timeout.map_or(PAUSE_MAX, |timeout| (timeout / 8).min(PAUSE_MAX));
        let brisk = (path_timeout / 4).min(slow);
        Self { path_timeout, tick: brisk / 2, brisk, slow }
    }

    /// Between the pings that count [`Laps`], with so many `paths` watched. `None` if they would gain nothing.
    pub(super) fn quick(&self, paths: u32) -> Option<Duration> {
        let pause = QUICK_MIN.max(paths * QUICK_PER_PATH);
        (pause <= self.tick && self.path_timeout <= QUICK_TIMEOUT_MAX).then_some(pause)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    /// Not in use, and not known to have failed.
    Untried,
    Up,
    Down,
}

/// The pings that have left from one local endpoint.
#[derive(Clone, Copy, Default)]
struct Probe {
    sent_at: Option<Time>,
    unanswered_since: Option<Time>,
}

impl Probe {
    fn silence(&self, now: Time) -> Duration {
        self.unanswered_since.map_or(Duration::ZERO, |since| now.since(since))
    }

    /// Sends one, if `pause` has passed since the last.
    fn send(&mut self, pause: Duration, now: Time) -> bool {
        let due = self.sent_at.is_none_or(|at| now.since(at) >= pause);
        if due {
            self.sent_at = Some(now);
            self.unanswered_since.get_or_insert(now);
        }
        due
    }
}

pub(super) struct Path {
    pub(super) id: PathId,
    pub(super) preferred: bool,
    pub(super) health: Health,
    /// Where its packets leave from.
    pub(super) route: Route,
    /// By route: the rail has been given the peer's address.
    pub(super) address_given: [bool; 2],
    pub(super) refused_at: Option<Time>,
    /// That of the last pong, with any queue on the way.
    pub(super) round_trip: Duration,
    pub(super) failures: u32,
    pub(super) doubt: Option<Doubt>,
    probes: [Probe; 2],
    laps: Laps,
    pub(super) lag: Lag,
    /// How long it has been silent while another path answered.
    missed: Duration,
    /// When it last failed or changed its route. Pings from before then prove nothing.
    judged_at: Time,
}

impl Path {
    pub(super) fn new(id: PathId, preferred: bool) -> Self {
        let (address_given, refused_at, round_trip, doubt, probes, laps, lag, missed, judged_at) = Default::default();
        Self {
            id,
            preferred,
            health: Health::Untried,
            route: Route::Control,
            address_given,
            refused_at,
            round_trip,
            failures: 0,
            doubt,
            probes,
            laps,
            lag,
            missed,
            judged_at,
        }
    }

    /// How long its present route has left a ping unanswered.
    pub(super) fn silence(&self, now: Time) -> Duration {
        self.probes[self.route as usize].silence(now)
    }

    /// How long it may be silent while another path answers.
    pub(super) fn timeout(&self, pace: &Pace) -> Duration {
        pace.path_timeout + 2 * self.round_trip
    }

    pub(super) fn doubt(&mut self) {
        self.doubt.get_or_insert_default();
    }

    /// The full-size ping that is due after a small one's pong, which it takes as sent.
    pub(super) fn full_ping(&mut self, pace: &Pace, now: Time) -> Option<Ping> {
        let due = self.doubt.as_mut()?.send(pace.brisk + self.round_trip, now);
        due.then_some(Ping { stamp: now.0, spare: self.route == Route::Spare, renew: false, full: true })
    }

    /// The pings that are due, which it takes as sent. `pause` is the pace while all is well.
    ///
    /// After a cut, a TCP connection retries ever more rarely, up to two minutes apart. So a silent
    /// path is also tried from the spare endpoint, which is replaced until it gets through.
    ///
    /// Under `lasting_loss` the control endpoint may never get through again, and each ping from it
    /// then stays in the peer's memory. So those slow down without limit: some 250 in a month.
    pub(super) fn pings(
        &mut self,
        pause: Duration,
        lasting_loss: bool,
        pace: &Pace,
        now: Time,
    ) -> impl Iterator<Item = Ping> + use<> {
        let silence = self.silence(now);
        // TCP gets the time for one retransmission. Where a loss lasts, there is none to wait for.
        let patience = if lasting_loss { self.timeout(pace) } else { 2 * self.timeout(pace) };
        let lost = silence >= patience || self.health == Health::Down;
        let pause = match silence {
            Duration::ZERO => pause,
            _ if self.health == Health::Up && !lost => pace.brisk,
            _ => (silence / 16).clamp(pace.brisk, PAUSE_MAX),
        };
        let mut control_pause = if self.route == Route::Spare { PAUSE_MAX } else { pause };
        if lasting_loss {
            control_pause = control_pause.max(self.probes[Route::Control as usize].silence(now) / 16);
        }
        let control = self.probes[Route::Control as usize].send(control_pause, now);
        let spare = (lost || self.route == Route::Spare) && self.probes[Route::Spare as usize].send(pause, now);
        let pings = [(control, false), (spare, true)].into_iter().filter(|&(due, _)| due);
        pings.map(move |(_, spare)| Ping { stamp: now.0, spare, renew: spare && lost, full: false })
    }

    /// The quick ping that is due, which it takes as sent. A few follow one that is lost, so that TCP repeats it at once.
    pub(super) fn quick_ping(&mut self, pause: Duration, pace: &Pace, now: Time) -> Option<Ping> {
        let is_wanted = self.health == Health::Up && self.silence(now) < pace.tick;
        let due = is_wanted && self.probes[self.route as usize].send(pause, now);
        due.then_some(Ping { stamp: now.0, spare: self.route == Route::Spare, renew: false, full: false })
    }

    /// Takes the pong of another path.
    pub(super) fn other_answered(&mut self, ping: Ping, now: Time) {
        if let (Health::Up, Some(since)) = (self.health, self.probes[self.route as usize].unanswered_since) {
            self.laps.take_other(Time(ping.stamp), since, now);
            self.lag.take_other(Time(ping.stamp), since, now);
        }
    }

    pub(super) fn takes_spread_packets(&self, now: Time) -> bool {
        self.health == Health::Up && self.route == Route::Control && self.doubt.is_none() && self.lag.keeps_up(now)
    }

    /// Takes a pong, and returns whether it shows that the present route works. One that a cut held
    /// up does not: the other direction may be in its own back-off still.
    pub(super) fn answered(&mut self, ping: Ping, pace: &Pace, now: Time) -> bool {
        if Time(ping.stamp) < self.judged_at {
            return false;
        }
        let route = route_of(ping);
        self.probes[route as usize].unanswered_since = None;
        let control_is_stuck = self.probes[Route::Control as usize].silence(now) >= self.timeout(pace);
        if route != self.route && (route == Route::Control || control_is_stuck) {
            (self.route, self.judged_at) = (route, Time(ping.stamp));
            self.laps.start_again();
        }
        if route == self.route {
            self.round_trip = now.since(Time(ping.stamp)).min(ROUND_TRIP_MAX);
            self.laps.take_own(self.round_trip);
            self.lag.take_own(now);
            self.doubt.take_if(|_| ping.full);
            if self.full_silence(now).is_zero() {
                self.missed = Duration::ZERO;
            }
        }
        route == self.route
    }

    fn full_silence(&self, now: Time) -> Duration {
        self.doubt.as_ref().map_or(Duration::ZERO, |doubt| doubt.silence(now))
    }

    /// The spare endpoint does not count, since it falls silent whenever either side replaces its own for another path.
    pub(super) fn is_lapped(&self) -> bool {
        self.route == Route::Control && self.laps.are_too_many()
    }

    /// Counts `span`, in which the peer answered on some path. True if this one has now failed.
    pub(super) fn miss(&mut self, span: Duration, is_quick: bool, pace: &Pace, now: Time) -> bool {
        self.missed += span.min(self.silence(now).max(self.full_silence(now)));
        let patience = if self.health == Health::Untried { FIRST_ANSWER_TIMEOUTS } else { 1 };
        let failed = (is_quick && self.is_lapped()) || self.missed >= patience * self.timeout(pace);
        if failed {
            self.laps.start_again();
            (self.judged_at, self.doubt) = (now, Some(Doubt::default()));
        }
        failed
    }

    /// The peer has no more work, so its silence from now on means nothing.
    pub(super) fn rest(&mut self) {
        if self.health == Health::Up {
            self.probes[self.route as usize].unanswered_since = None;
            self.laps.end();
            self.lag.end();
            (self.missed, self.doubt) = (Duration::ZERO, None);
        }
    }
}

pub(super) fn route_of(ping: Ping) -> Route {
    if ping.spare { Route::Spare } else { Route::Control }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn laps_fail_a_path_only_while_it_uses_the_control_endpoint() {
        for route in [Route::Control, Route::Spare] {
            let pace = Pace::new(&Tunables::default());
            let mut path = Path::new(PathId { local: Default::default(), remote: Default::default() }, true);
            (path.health, path.route) = (Health::Up, route);
            let mut now = Time::default();
            for step in 0..104 {
                now = now + QUICK_MIN;
                let ping = path.quick_ping(QUICK_MIN, &pace, now).unwrap();
                if step < 100 { _ = path.answered(ping, &pace, now) } else { path.other_answered(ping, now) }
            }
            assert_eq!(path.miss(QUICK_MIN, true, &pace, now), route == Route::Control);
        }
    }

    #[test]
    fn a_pong_that_a_cut_held_up_does_not_revive_the_path() {
        let (pace, at) = (Pace::new(&Tunables::default()), |ms| Time::default() + Duration::from_millis(ms));
        let mut path = Path::new(PathId { local: Default::default(), remote: Default::default() }, true);
        path.health = Health::Up;
        let before = path.pings(pace.brisk, false, &pace, at(10)).next().unwrap();
        assert!(path.miss(pace.path_timeout, false, &pace, at(300)));
        let after = path.pings(pace.brisk, false, &pace, at(400)).next().unwrap();
        assert_eq!([before, after].map(|ping| path.answered(ping, &pace, at(700))), [false, true]);
    }
}
