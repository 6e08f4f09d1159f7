//! What the scheduler knows of one path: its rate, its backlog and its health.

use std::time::Duration;

use crate::actors::message::PathId;
use crate::actors::time::Time;
use crate::wire::Epoch;

/// The rate of a path that has carried nothing yet, in bytes per second, and the weight of that guess.
const RATE_GUESS: f64 = 125e6;
const GUESS_WEIGHT: Duration = Duration::from_micros(200);
/// Older measurements fade with this time constant, so the rate follows a change within a second.
const MEMORY: Duration = Duration::from_millis(60);
/// A path is given no more than it can carry in this time. That bounds the delay of its pings, and
/// what a fault puts in doubt.
const HORIZON: Duration = Duration::from_millis(25);
/// An unused path gets a stripe at least this often, or it would never be found to have sped up.
const TRIAL_PAUSE_MIN: Duration = Duration::from_millis(100);
/// A stripe that took this much longer than the peer's pongs account for is not measured. The peer
/// was stopped, which says nothing about the path, and would leave it looking too slow to try.
const UNVOUCHED_MAX: Duration = Duration::from_millis(100);
/// How long a path may deliver nothing while its peer answers pings. It doubles with each strike.
const STALL_MAX: Duration = Duration::from_secs(1);
/// How long one stripe may go missing while others get through. A provider can lose a stripe that it
/// has reported as sent, when its connection is reset, and carry on over a new one.
const MISSING_MAX: Duration = Duration::from_secs(4);
/// The hold after a second strike. Each further one doubles it.
const HOLD_MIN: Duration = Duration::from_millis(250);
const HOLD_MAX: Duration = Duration::from_secs(32);
/// A hold this old gives way when there is no other path.
const HOLD_IF_LAST: Duration = Duration::from_millis(100);
/// How long a path that is still connecting is passed over, if there is another.
const CONNECT_PAUSE: Duration = Duration::from_millis(100);
/// One strike is forgiven for each such time without a new one.
const STRIKE_DECAY: Duration = Duration::from_secs(10);

pub(super) struct Lane {
    pub(super) path: PathId,
    pub(super) up: bool,
    /// The epoch whose address the rail has been given.
    pub(super) address_given: Option<Epoch>,
    /// Stripes that the rail holds.
    pub(super) lent: usize,
    /// Bytes that have been sent, and neither confirmed nor voided.
    backlog: usize,
    /// Faded sums of the bytes confirmed, and of the seconds spent with a backlog.
    bytes: f64,
    seconds: f64,
    /// Time spent with a backlog since the last confirmation, up to `counted_until`.
    unconfirmed_for: Duration,
    counted_until: Time,
    confirmed_at: Time,
    stalled: Duration,
    /// The backlog is watched in rounds. One ends when all that was loaded before it is unloaded.
    round: u32,
    earlier_backlog: usize,
    round_age: Duration,
    /// A stripe has failed since the last confirmation.
    failed: bool,
    connecting_until: Time,
    strikes: u32,
    struck_at: Time,
}

impl Lane {
    pub(super) fn new(path: PathId, now: Time) -> Self {
        let seconds = GUESS_WEIGHT.as_secs_f64();
        Self {
            path,
            up: true,
            address_given: None,
            lent: 0,
            backlog: 0,
            bytes: RATE_GUESS * seconds,
            seconds,
            unconfirmed_for: Duration::ZERO,
            counted_until: now,
            confirmed_at: now,
            stalled: Duration::ZERO,
            round: 0,
            earlier_backlog: 0,
            round_age: Duration::ZERO,
            failed: false,
            connecting_until: now,
            strikes: 0,
            struck_at: now,
        }
    }

    /// Bytes per second. It sinks while a backlog goes unconfirmed.
    pub(super) fn rate(&self, now: Time) -> f64 {
        self.bytes / (self.seconds + self.busy(now).as_secs_f64())
    }

    fn busy(&self, now: Time) -> Duration {
        self.unconfirmed_for + if self.backlog > 0 { now.since(self.counted_until) } else { Duration::ZERO }
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.backlog > 0
    }

    /// In how many seconds a stripe of `len` bytes would have arrived.
    pub(super) fn finish(&self, len: usize, now: Time) -> f64 {
        (self.backlog + len) as f64 / self.rate(now)
    }

    pub(super) fn is_full(&self, stripe_min: usize, now: Time) -> bool {
        self.backlog >= 4 * stripe_min && self.finish(0, now) >= HORIZON.as_secs_f64()
    }

    /// A trial takes at most a twentieth of the time, however slow the path.
    pub(super) fn wants_trial(&self, len: usize, now: Time) -> bool {
        let idle = now.since(self.counted_until);
        self.backlog == 0 && idle >= TRIAL_PAUSE_MIN && idle.as_secs_f64() >= 20.0 * self.finish(len, now)
    }

    /// Returns the round, which goes with the stripe until it is unloaded.
    pub(super) fn load(&mut self, len: usize, now: Time) -> u32 {
        (self.unconfirmed_for, self.counted_until) = (self.busy(now), now);
        self.backlog += len;
        self.round
    }

    pub(super) fn confirm(&mut self, len: usize, round: u32, now: Time) {
        let busy = self.busy(now);
        if busy <= 4 * self.stalled + UNVOUCHED_MAX {
            let fade = (-now.since(self.confirmed_at).as_secs_f64() / MEMORY.as_secs_f64()).exp();
            self.bytes = self.bytes * fade + len as f64;
            self.seconds = (self.seconds * fade + busy.as_secs_f64()).max(1e-9);
        }
        (self.confirmed_at, self.failed) = (now, false);
        self.unload(len, round, now);
    }

    /// Without [`Self::confirm`], leaves the rate alone: a lost stripe says nothing about it.
    pub(super) fn unload(&mut self, len: usize, round: u32, now: Time) {
        self.backlog -= len;
        self.earlier_backlog -= if round == self.round { 0 } else { len };
        (self.counted_until, self.unconfirmed_for, self.stalled) = (now, Duration::ZERO, Duration::ZERO);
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
    pub(super) fn stall(&mut self, span: Duration, now: Time) -> bool {
        let has_work = self.backlog + self.lent > 0 || self.is_connecting(now);
        self.stalled = if has_work { self.stalled + span } else { Duration::ZERO };
        self.round_age += span;
        if self.earlier_backlog == 0 {
            (self.round, self.earlier_backlog, self.round_age) =
                (self.round.wrapping_add(1), self.backlog, Duration::ZERO);
        }
        let patience = 1 << self.strikes.min(2);
        let stalled = self.stalled >= STALL_MAX * patience || self.round_age >= MISSING_MAX * patience;
        if stalled {
            (self.stalled, self.round_age) = Default::default();
        }
        stalled
    }

    /// One failure is no mark against the path: a fence for another peer's sake causes that.
    pub(super) fn note_failure(&mut self, now: Time) {
        if std::mem::replace(&mut self.failed, true) {
            self.strike(now);
        }
    }

    pub(super) fn strike(&mut self, now: Time) {
        let free_for = now.since(self.struck_at + self.hold());
        let forgiven = (free_for.as_secs() / STRIKE_DECAY.as_secs()).min(self.strikes.into()) as u32;
        (self.strikes, self.struck_at) = ((self.strikes - forgiven + 1).min(10), now);
    }

    /// How long after its last strike the path stays out of use. The first strike is free.
    fn hold(&self) -> Duration {
        self.strikes.checked_sub(2).map_or(Duration::ZERO, |doublings| (HOLD_MIN * (1 << doublings)).min(HOLD_MAX))
    }

    pub(super) fn is_held(&self, no_other: bool, now: Time) -> bool {
        let hold = if no_other { self.hold().min(HOLD_IF_LAST) } else { self.hold() };
        now.since(self.struck_at) < hold || (!no_other && self.is_connecting(now))
    }
}
