//! A path's capacity as an operator sees it, and the verdict that it has fallen far behind the others to its peer.
//!
//! The rate that places stripes is forgotten at each fault, and follows every burst. This one is slower and steadier.
//!
//! Where a host is the limit, and not its rails, a short stripe waits for the long ones beside it. Its path then looks
//! slow, and so keeps getting short ones. A path that is under suspicion therefore gets a *challenge*: one stripe that is
//! several times as long. If that takes little more time, the measurement says nothing against the path.

use std::time::Duration;

use crate::actors::time::Time;
use crate::memory::LL128_LINE;

/// The seconds of work that make one measurement.
const SPAN: f64 = 0.1;
/// A path is slow once it is this many times behind the best, in so many measurements in a row, over so long a time.
/// A thread that gets no CPU for a while makes its path look as bad for less.
const FAR_BEHIND: f64 = 8.0;
const SLOW_AFTER: (u32, Duration) = (5, Duration::from_secs(5));
/// It has caught up once it is within this many times.
const CAUGHT_UP: f64 = 3.0;
const CAUGHT_UP_AFTER: (u32, Duration) = (2, Duration::ZERO);
/// A challenge is this many times as long as the path's average stripe, and is passed at this many times its capacity.
const CHALLENGE_LEN: u64 = 4;
const CHALLENGE_RATE: f64 = 2.0;
/// Each challenge delays a message on a path that really is slow, so one that has that verdict gets them only this often.
const CHALLENGE_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Gauge {
    /// Of the measurement that is under way.
    bytes: u64,
    seconds: f64,
    stripes: u64,
    has_passed_challenge: bool,
    /// The length of the challenge that is wanted or under way, or 0, and when the last was called for.
    challenge: usize,
    challenged_at: Time,
    /// What this path, and the average other one, had carried when that began.
    own_before: u64,
    others_before: u64,
    /// Bytes per second, in the last measurement.
    measured: Option<f64>,
    pub(super) is_slow: bool,
    /// How many measurements in a row have spoken against that verdict, and when the first did.
    dissent: Option<(u32, Time)>,
}

impl Gauge {
    #[inline(always)]
    pub(super) fn add(&mut self, bytes: usize, seconds: f64) {
        (self.bytes, self.seconds, self.stripes) =
            (self.bytes + bytes as u64, self.seconds + seconds, self.stripes + 1);
        if bytes == self.challenge {
            self.end_challenge(seconds);
        }
    }

    /// For time in which a backlog made no progress.
    pub(super) fn add_stall(&mut self, seconds: f64) {
        self.seconds += seconds;
    }

    #[inline(always)]
    pub(super) fn challenge(&self) -> Option<usize> {
        (self.challenge > 0).then_some(self.challenge)
    }

    #[cold]
    fn end_challenge(&mut self, seconds: f64) {
        let len = std::mem::take(&mut self.challenge) as f64;
        self.has_passed_challenge = self.measured.is_some_and(|rate| len >= CHALLENGE_RATE * rate * seconds);
    }

    /// Before the first measurement is whole, it gives what there is of it.
    pub(super) fn capacity(&self) -> Option<f64> {
        self.measured.or((self.seconds > 0.0).then(|| self.bytes as f64 / self.seconds))
    }

    pub(super) fn is_due(&self) -> bool {
        self.seconds >= SPAN
    }

    pub(super) fn carried(&self) -> u64 {
        self.own_before + self.bytes
    }

    /// Ends a measurement, and returns whether the verdict has changed. `best` is the capacity of the best other path,
    /// and `others` what the average one has carried.
    pub(super) fn judge(&mut self, best: Option<f64>, others: u64, now: Time) -> bool {
        // The path that small messages favour measures their latency, while the idle ones keep their old figures.
        let is_shunned = 2 * self.bytes < others.saturating_sub(self.others_before);
        (self.own_before, self.others_before) = (self.carried(), others);
        let stripe_len = self.bytes / std::mem::take(&mut self.stripes).max(1);
        let has_passed = std::mem::take(&mut self.has_passed_challenge);
        let own = *self.measured.insert(std::mem::take(&mut self.bytes) as f64 / std::mem::take(&mut self.seconds));
        let disagrees = best.is_some_and(|best| match self.is_slow {
            true => own * CAUGHT_UP >= best || has_passed,
            false => own * FAR_BEHIND < best && is_shunned && !has_passed,
        });
        let (count, since) = self.dissent.map_or((1, now), |(count, since)| (count + 1, since));
        let (count_needed, time_needed) = if self.is_slow { CAUGHT_UP_AFTER } else { SLOW_AFTER };
        let changes = disagrees && count >= count_needed && now.since(since) >= time_needed;
        (self.is_slow, self.dissent) = (self.is_slow != changes, (disagrees && !changes).then_some((count, since)));

        self.challenge = 0;
        if self.dissent.is_some() || (self.is_slow && now.since(self.challenged_at) >= CHALLENGE_PAUSE) {
            self.challenge = ((CHALLENGE_LEN * stripe_len) as usize).next_multiple_of(LL128_LINE);
            self.challenged_at = now;
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict after each measurement, beside a best path of 100 bytes per second that carries `theirs` each time.
    fn verdicts(rates: &[usize], pause_ms: u64, theirs: u64) -> String {
        let (mut gauge, mut now) = (Gauge::default(), Time::default());
        let judge = |(&rate, turn): (&usize, u64)| {
            now = now + Duration::from_millis(pause_ms);
            gauge.add(rate, 1.0);
            gauge.judge(Some(100.0), turn * theirs, now);
            if gauge.is_slow { 'S' } else { '.' }
        };
        rates.iter().zip(1..).map(judge).collect()
    }

    #[test]
    fn a_path_is_slow_only_after_a_long_run_of_bad_measurements_and_clear_after_two_good_ones() {
        assert_eq!(verdicts(&[1, 1, 1, 1, 20, 1, 1, 1, 1, 1, 20, 20, 50, 1, 50, 50], 2000, 100), ".........SSSSSS.");
        assert_eq!(verdicts(&[1; 12], 500, 100), "..........SS");
    }

    #[test]
    fn a_path_that_carries_nearly_everything_is_not_slow_beside_the_old_figures_of_idle_ones() {
        assert_eq!(verdicts(&[5; 8], 2000, 1), "........");
    }
}
