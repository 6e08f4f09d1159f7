//! What the scheduler knows of one path: its rate, its backlog and its health.

use std::time::Duration;

use super::gauge::Gauge;
use crate::actors::message::{PathId, Terms};
use crate::actors::strikes::Strikes;
use crate::actors::time::Time;
use crate::config::Tunables;
use crate::memory::LL128_LINE;
use crate::wire::{Epoch, RemoteKey};

/// The rate of a path that has carried nothing yet, in bytes per second, and the weight of that guess.
const RATE_GUESS: f64 = 125e6;
const GUESS_WEIGHT: Duration = Duration::from_micros(200);
/// So light that the guess allows nothing beyond two stripes, however short. More could flood a slow path with resends.
const GUESS_WEIGHT_AFTER_FAULT: Duration = Duration::from_micros(2);
/// Older measurements fade with this time constant, so the rate follows a change within a second.
const MEMORY: Duration = Duration::from_millis(60);
/// A path is given no more than it can carry in this time. That bounds the delay of its pings,
/// what a fault puts in doubt, and how long another path's stripes wait when they move here.
const HORIZON: Duration = Duration::from_millis(12);
/// A path keeps up with its backlog if it confirms something this often. It loses its trust at twice this.
const PROMPT: Duration = Duration::from_millis(25);
/// An unused path gets a stripe at least this often, or it would never be found to have sped up.
const TRIAL_PAUSE_MIN: Duration = Duration::from_millis(100);
/// For a short stripe the pause is this many times longer.
const SHORT_TRIAL_DELAY: f64 = 4.0;
/// A backlog under this share of the shortest full stripe is not measured. Its time is all distance, and says nothing of the rate.
const TINY_SHARE: usize = 16;
/// A stripe that took this much longer than the peer's pongs account for is not measured. The peer
/// was stopped, which says nothing about the path, and would leave it looking too slow to try.
const UNVOUCHED_MAX: Duration = Duration::from_millis(100);
/// How long a path may deliver nothing while its peer answers pings. It doubles with each strike.
const STALL_MAX: Duration = Duration::from_secs(1);
/// How long one stripe may go missing while others get through. A provider can lose a stripe that it
/// has reported as sent, when its connection is reset, and carry on over a new one.
const MISSING_MAX: Duration = Duration::from_secs(4);
/// The most time that a slow rate may promise for a backlog.
const DUE_MAX: Duration = Duration::from_secs(4);
/// How long a path that is still connecting is passed over, if there is another.
const CONNECT_PAUSE: Duration = Duration::from_millis(100);
/// A path's rate is trusted once it has carried this many of the shortest stripes within [`MEMORY`].
const TRUST_STRIPES: usize = 32;

/// The bounds on the length of a stripe. The last of a message may be shorter.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub(super) least: usize,
    pub(super) most: usize,
}

impl Bounds {
    #[inline(always)]
    pub(super) fn new(terms: &Terms, tunables: &Tunables) -> Self {
        // A line must not span two rails, or its flag could land before its data.
        let most = (tunables.stripe_max.min(terms.operation_max) / LL128_LINE).max(1) * LL128_LINE;
        Self { least: tunables.stripe_min.min(most), most }
    }
}

/// What a lane can take at one moment. Lengths are in bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Outlook {
    pub(super) rate: f64,
    /// The epoch of the remote endpoint, if the path is up and that takes stripes.
    pub(super) epoch: Option<Epoch>,
    /// With this backlog it is full.
    full: usize,
    /// The longest stripe that it should get, so that a slow path keeps several within its horizon.
    pub(super) stripe_max: usize,
    /// The most backlog that it may have. Until it is trusted, that doubles with each round trip.
    pub(super) allowance: usize,
}

pub(super) struct Lane {
    pub(super) path: PathId,
    pub(super) up: bool,
    /// The epoch whose address the rail has been given.
    pub(super) address_given: Option<Epoch>,
    /// Stripes that the rail holds.
    pub(super) lent: usize,
    /// That of its last pong.
    pub(super) round_trip: Duration,
    /// The seconds that distance adds to its times: twice the shortest round trip, or 0 before the first. Queues do
    /// not count, or a backlog would make room for more of itself.
    flight: f64,
    /// Bytes that have been sent, and neither confirmed nor voided.
    backlog: usize,
    /// Faded sums of the bytes confirmed, and of the seconds spent with a backlog.
    bytes: f64,
    seconds: f64,
    /// Its rate has held under load. A single stripe can pass a slow link at full speed, in its buffers.
    is_trusted: bool,
    /// Seconds spent with a backlog since the last confirmation, up to `counted_until`.
    unconfirmed_for: f64,
    counted_until: Time,
    confirmed_at: Time,
    stalled: Duration,
    /// The backlog is watched in rounds. One ends when all that was loaded before it is unloaded.
    round: u32,
    earlier_backlog: usize,
    round_age: Duration,
    /// How long the round would take at the rate that was known at its start.
    round_due: Duration,
    /// A stripe has failed since the last confirmation.
    failed: bool,
    connecting_until: Time,
    strikes: Strikes,
    pub(super) gauge: Gauge,
    /// For the region that its link is aimed at.
    pub(super) key: Option<RemoteKey>,
    /// As of the last [`Self::appraise`].
    pub(super) outlook: Outlook,
}

impl Lane {
    pub(super) fn new(path: PathId, now: Time) -> Self {
        let seconds = GUESS_WEIGHT.as_secs_f64();
        Self {
            path,
            up: true,
            address_given: None,
            lent: 0,
            round_trip: Duration::ZERO,
            flight: 0.0,
            backlog: 0,
            bytes: RATE_GUESS * seconds,
            seconds,
            is_trusted: false,
            unconfirmed_for: 0.0,
            counted_until: now,
            confirmed_at: now,
            stalled: Duration::ZERO,
            round: 0,
            earlier_backlog: 0,
            round_age: Duration::ZERO,
            round_due: Duration::ZERO,
            failed: false,
            connecting_until: now,
            strikes: Strikes::default(),
            gauge: Gauge::default(),
            key: None,
            outlook: Outlook::default(),
        }
    }

    /// Bytes per second. It sinks while a backlog goes unconfirmed.
    #[inline(always)]
    fn rate(&self, now: Time) -> f64 {
        self.bytes / (self.seconds + self.busy(now))
    }

    #[inline(always)]
    fn busy(&self, now: Time) -> f64 {
        match now > self.counted_until && self.backlog > 0 {
            true => self.unconfirmed_for + now.seconds_since(self.counted_until),
            false => self.unconfirmed_for,
        }
    }

    pub(super) fn is_slow(&self) -> bool {
        self.up && self.gauge.is_slow
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.backlog > 0
    }

    /// Comes before stripes are placed. Loading them changes nothing in the outlook.
    #[inline(always)]
    pub(super) fn appraise(&mut self, epoch: Option<Epoch>, Bounds { least, most }: Bounds, now: Time) {
        let rate = self.rate(now);
        let within = |seconds: f64| (rate * (seconds + self.flight)) as i64 as usize;
        let allowance = if self.is_trusted { usize::MAX } else { (self.bytes as usize).max(2 * least) };
        self.outlook = Outlook {
            rate,
            epoch: epoch.filter(|_| self.up),
            full: within(HORIZON.as_secs_f64()).max(4 * least),
            stripe_max: within(HORIZON.as_secs_f64() / 2.0).min(allowance / 2).max(least).min(most),
            allowance,
        };
    }

    /// In how many seconds a stripe of `len` bytes would have arrived.
    #[inline(always)]
    pub(super) fn finish(&self, len: usize) -> f64 {
        (self.backlog + len) as i64 as f64 / self.outlook.rate
    }

    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        self.backlog >= self.outlook.full
    }

    #[inline(always)]
    pub(super) fn is_soon(&self, seconds: f64) -> bool {
        seconds < HORIZON.as_secs_f64() + self.flight
    }

    #[inline(always)]
    pub(super) fn has_room(&self, len: usize) -> bool {
        self.backlog + len <= self.outlook.allowance
    }

    pub(super) fn note_round_trip(&mut self, round_trip: Duration) {
        self.round_trip = round_trip;
        let flight = 2.0 * round_trip.as_secs_f64();
        self.flight = if self.flight == 0.0 { flight } else { self.flight.min(flight) };
    }

    /// A trial takes at most a twentieth of the time, however slow the path. A short stripe shows less of its rate, so it
    /// takes the trial only if no full one has come for it.
    #[inline(always)]
    pub(super) fn wants_trial(&self, len: usize, stripe_min: usize, now: Time) -> bool {
        let idle = now.seconds_since(self.counted_until) / if len < stripe_min { SHORT_TRIAL_DELAY } else { 1.0 };
        let is_due = || idle >= 20.0 * self.finish(len.max(stripe_min));
        self.backlog == 0 && idle >= TRIAL_PAUSE_MIN.as_secs_f64() && is_due()
    }

    /// The length of the stripe that its gauge wants to time, if that can go now without delaying its message much.
    #[inline(always)]
    pub(super) fn challenge(&self) -> Option<usize> {
        // After a fault its own rate is only a guess.
        let rate = || self.outlook.rate.min(self.gauge.capacity().unwrap_or_default());
        self.gauge.challenge().filter(|&len| self.backlog == 0 && self.is_soon(len as f64 / rate()))
    }

    #[inline(always)]
    pub(super) fn round(&self) -> u32 {
        self.round
    }

    /// Returns the round, which goes with the stripe until it is unloaded.
    #[inline(always)]
    pub(super) fn load(&mut self, len: usize, now: Time) -> u32 {
        if now > self.counted_until {
            (self.unconfirmed_for, self.counted_until) = (self.busy(now), now);
        }
        self.backlog += len;
        self.round
    }

    #[inline(always)]
    pub(super) fn confirm(&mut self, len: usize, round: u32, stripe_min: usize, now: Time) {
        let busy = self.busy(now);
        let is_vouched =
            busy <= UNVOUCHED_MAX.as_secs_f64() || busy <= (4 * self.stalled + UNVOUCHED_MAX).as_secs_f64();
        if self.backlog >= stripe_min / TINY_SHARE && is_vouched {
            if now > self.confirmed_at {
                let fade = (-now.seconds_since(self.confirmed_at) / (MEMORY.as_secs_f64() + self.flight)).exp();
                (self.bytes, self.seconds) = (self.bytes * fade, (self.seconds * fade).max(1e-9));
            }
            (self.bytes, self.seconds) = (self.bytes + len as i64 as f64, self.seconds + busy);
            self.gauge.add(len, busy);
            let is_in_time = busy <= 2.0 * PROMPT.as_secs_f64() + self.flight;
            self.is_trusted = is_in_time && (self.is_trusted || self.bytes as usize >= TRUST_STRIPES * stripe_min);
        }
        (self.confirmed_at, self.failed) = (now, false);
        self.unload(len, round, now);
    }

    /// Without [`Self::confirm`], leaves the rate alone: a lost stripe says nothing about it.
    #[inline(always)]
    pub(super) fn unload(&mut self, len: usize, round: u32, now: Time) {
        self.backlog -= len;
        self.earlier_backlog -= if round == self.round { 0 } else { len };
        (self.counted_until, self.unconfirmed_for, self.stalled) = (now, 0.0, Duration::ZERO);
    }

    /// For a stripe that waited in vain for a connection. That is no progress, so a stall goes on.
    pub(super) fn take_back(&mut self, len: usize, round: u32, now: Time) {
        let stalled = self.stalled;
        self.unload(len, round, now);
        (self.stalled, self.connecting_until) = (stalled, now + CONNECT_PAUSE);
    }

    pub(super) fn is_connecting(&self, now: Time) -> bool {
        now < self.connecting_until
    }

    /// Counts `span`, in which the peer was answering. True if the path has now stalled.
    /// `rail_delay` is how long its local rail takes over a stripe, behind those for other peers.
    pub(super) fn stall(&mut self, span: Duration, rail_delay: Duration, now: Time) -> bool {
        let has_work = self.backlog + self.lent > 0 || self.is_connecting(now);
        self.stalled = if has_work { self.stalled + span } else { Duration::ZERO };
        self.round_age += span;
        if self.earlier_backlog == 0 {
            (self.round, self.earlier_backlog, self.round_age) =
                (self.round.wrapping_add(1), self.backlog, Duration::ZERO);
            let seconds = self.backlog as f64 * self.seconds / self.bytes;
            self.round_due = Duration::from_secs_f64(seconds.min(DUE_MAX.as_secs_f64()));
        }
        // A new TCP connection takes some six round trips to deliver its first stripe.
        let slack = 8 * self.round_trip + 2 * self.round_due.max(rail_delay.min(DUE_MAX));
        let patience = self.strikes.patience();
        let stalled = self.stalled >= STALL_MAX * patience + slack || self.round_age >= MISSING_MAX * patience + slack;
        if stalled {
            (self.stalled, self.round_age) = Default::default();
        }
        stalled
    }

    /// Whether it could take over another path's backlog: it is idle, or keeps up with its own.
    pub(super) fn is_prompt(&self, now: Time) -> bool {
        self.backlog == 0 || (self.is_trusted && self.busy(now) < PROMPT.as_secs_f64() + self.flight)
    }

    /// Whether its backlog is so late that a prompt path of this `delay` should carry it instead.
    pub(super) fn lags(&self, path_timeout: Duration, delay: Duration) -> bool {
        // A cut path that holds up the confirmations is found first.
        let patience = (path_timeout * 5 / 4).max(4 * self.round_due).max(8 * delay);
        self.earlier_backlog > 0 && self.round_age >= patience
    }

    /// One failure is no mark against the path: a fence for another peer's sake causes that.
    pub(super) fn note_failure(&mut self, now: Time) {
        if std::mem::replace(&mut self.failed, true) {
            self.strike(now);
        }
    }

    /// After a fault the rate is unknown again.
    pub(super) fn strike(&mut self, now: Time) {
        self.strikes.add(now);
        self.forget_rate();
    }

    /// For a path that lags. It is held for long enough to be tested with full-size pings.
    pub(super) fn set_aside(&mut self, now: Time) {
        self.strikes.add_with_hold(now);
        self.gauge.add_stall(self.busy(now));
        self.forget_rate();
        self.round_age = Duration::ZERO;
    }

    fn forget_rate(&mut self) {
        let seconds = GUESS_WEIGHT_AFTER_FAULT.as_secs_f64();
        (self.bytes, self.seconds, self.is_trusted) = (RATE_GUESS * seconds, seconds, false);
    }

    #[inline(always)]
    pub(super) fn is_held(&self, no_other: bool, now: Time) -> bool {
        self.strikes.is_held(no_other, now) || (!no_other && self.is_connecting(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::RailId;

    const STRIPE_MIN: usize = 64 << 10;

    fn lane_after_a_fault() -> Lane {
        let mut lane = Lane::new(PathId { local: RailId::default(), remote: RailId::default() }, Time::default());
        lane.strike(Time::default());
        lane.appraise(None, Bounds { least: STRIPE_MIN, most: STRIPE_MIN }, Time::default());
        lane
    }

    #[test]
    fn a_tiny_stripe_does_not_make_its_path_look_slow() {
        let (mut lane, later) = (lane_after_a_fault(), Time::default() + Duration::from_micros(100));
        let (before, round) = (lane.rate(Time::default()), lane.load(8, Time::default()));
        lane.confirm(8, round, STRIPE_MIN, later);
        assert_eq!(lane.rate(later), before);
    }

    #[test]
    fn a_path_that_was_measured_as_very_slow_gets_no_long_stripe_on_a_guess() {
        let (mut lane, now) = (lane_after_a_fault(), Time::default());
        lane.gauge.add(STRIPE_MIN, 0.1);
        lane.gauge.judge(Some(RATE_GUESS), 1 << 30, now);
        assert_eq!([lane.gauge.challenge(), lane.challenge()], [Some(4 * STRIPE_MIN), None]);
    }

    #[test]
    fn a_full_stripe_is_offered_the_trial_of_an_idle_path_before_a_short_one() {
        let (lane, lens) = (lane_after_a_fault(), [8, 7 << 10, STRIPE_MIN]);
        let takers =
            |pauses| lens.map(|len| lane.wants_trial(len, STRIPE_MIN, Time::default() + TRIAL_PAUSE_MIN * pauses));
        assert_eq!([takers(2), takers(5)], [[false, false, true], [true; 3]]);
    }
}
