//! The actors' clock, which stands still while the process does.

use std::ops::Add;
use std::time::Duration;

/// Nanoseconds of running time since the device was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(pub(crate) u64);

impl Time {
    /// Stands for "no deadline", so that deadlines combine with `min`.
    pub(crate) const NEVER: Self = Self(u64::MAX);

    /// Adds a span of seconds at most to the present, which cannot overflow.
    #[inline(always)]
    pub(crate) fn soon(self, span: Duration) -> Self {
        Self(self.0 + span.as_nanos() as u64)
    }

    /// Zero if `earlier` is not.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// The same in seconds, for the data path, where making a `Duration` costs too much.
    #[inline(always)]
    pub(crate) fn seconds_since(self, earlier: Self) -> f64 {
        self.0.saturating_sub(earlier.0) as i64 as f64 * 1e-9
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline(always)]
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

/// Turns the time of day into [`Time`]. Whatever passes after a deadline has been missed by more
/// than [`Self::LATENESS_MAX`] is left out: the process was stopped, starved or inside a long call,
/// so it could not have heard a peer, and must not blame one.
#[derive(Default)]
pub(super) struct Clock {
    skipped: u64,
}

impl Clock {
    const LATENESS_MAX: Duration = Duration::from_millis(25);

    /// `elapsed` is in nanoseconds, and `last` is what the previous call returned.
    #[inline(always)]
    pub(super) fn advance(&mut self, elapsed: u64, last: Time, deadline: Time) -> Time {
        let now = elapsed as i64 - self.skipped as i64;
        if now < last.0 as i64 || now as u64 > deadline.0 {
            self.skip(elapsed, last, deadline)
        } else {
            Time(now as u64)
        }
    }

    #[cold]
    fn skip(&mut self, elapsed: u64, last: Time, deadline: Time) -> Time {
        let unskipped = Time(elapsed.saturating_sub(self.skipped)).max(last);
        let now = unskipped.min(deadline.max(last) + Self::LATENESS_MAX);
        self.skipped += unskipped.0 - now.0;
        now
    }
}

/// How many times a caller who finds no events may leave without a turn, and so without reading the clock.
///
/// That follows the caller's pace, so that timers run some [`Self::SPAN_MAX`] late at most, except once as it slows down.
#[derive(Default)]
pub(super) struct Glances {
    left: u32,
    allowed: u32,
    ran_out: bool,
}

impl Glances {
    /// One less than a power of two.
    const COUNT_MAX: u32 = 63;
    const SPAN_MAX: Duration = Duration::from_micros(100);

    /// False if a turn is due.
    #[inline(always)]
    pub(super) fn take_one(&mut self) -> bool {
        self.left = self.left.wrapping_sub(1);
        if self.left == u32::MAX {
            (self.left, self.ran_out) = (0, true);
            return false;
        }
        true
    }

    /// For when there is work for a turn.
    #[inline(always)]
    pub(super) fn end(&mut self) {
        self.left = 0;
    }

    /// Follows a turn at `now`. The one before was at `last`.
    #[inline(always)]
    pub(super) fn restart(&mut self, last: Time, now: Time, deadline: Time) {
        let ran_out = std::mem::take(&mut self.ran_out);
        if now >= last.soon(Self::SPAN_MAX) {
            self.allowed = 0;
        } else if ran_out {
            self.allowed = (2 * self.allowed + 1) & Self::COUNT_MAX;
        }
        self.left = if deadline < now.soon(Self::SPAN_MAX) { 0 } else { self.allowed };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The longest time between turns, and how many calls there were for each, once the pace is known.
    fn turns_of_a_caller(pause: Duration, deadline: Time) -> (Duration, u32) {
        let (mut glances, mut now, mut last, mut longest, mut turns) =
            (Glances::default(), Time(0), Time(0), Duration::ZERO, 0);
        for _ in 0..10_000 {
            now = now + pause;
            if !glances.take_one() {
                glances.restart(last, now, deadline);
                (longest, last, turns) = (longest.max(now.since(last)), now, turns + 1);
            }
        }
        (longest, 10_000 / turns)
    }

    #[test]
    fn a_caller_who_slows_down_loses_its_glances_even_if_events_cause_every_turn() {
        let mut glances = Glances { allowed: Glances::COUNT_MAX, ..Glances::default() };
        glances.restart(Time(0), Time(0) + 2 * Glances::SPAN_MAX, Time::NEVER);
        assert!(!glances.take_one());
    }

    #[test]
    fn only_a_quick_caller_with_no_timer_near_goes_without_turns() {
        let [quick, middling, slow] = [100, 30_000, 200_000].map(Duration::from_nanos);
        assert!(turns_of_a_caller(quick, Time::NEVER).1 > 50);
        assert!(turns_of_a_caller(middling, Time::NEVER).0 <= 2 * Glances::SPAN_MAX);
        assert_eq!(turns_of_a_caller(slow, Time::NEVER), (slow, 1));
        assert_eq!(turns_of_a_caller(quick, Time(0) + Glances::SPAN_MAX / 2), (quick, 1));
    }
}
