//! A quick verdict on a path that has been fast and steady: the other paths lap it.
//!
//! A lap is a round trip on another path that begins and ends while this one is silent. Laps do not
//! overlap, so a pause of either process counts as one at most, however long it is.

use std::time::Duration;

use crate::actors::time::Time;

/// The longest round trip of a fast path.
const FAST: Duration = Duration::from_millis(10);
/// A fast pong earns one point and a slow one costs several. A verdict needs enough of them.
const SLOW_COST: u32 = 4;
const POINTS_NEEDED: u32 = 50;
const POINTS_MAX: u32 = 200;
/// A path that was never lapped has failed after this many. Each lap that it once survived adds as many again.
const LAPS_MIN: u32 = 3;
/// The worst lag is halved after this many pongs.
const MEMORY: u32 = 4096;

#[derive(Default)]
pub(super) struct Laps {
    count: u32,
    last_ended_at: Time,
    points: u32,
    /// The most laps that it has been behind, and the pongs since.
    worst: u32,
    worst_age: u32,
}

impl Laps {
    /// Takes another path's pong, whose ping left at `sent_at`.
    pub(super) fn take_other(&mut self, sent_at: Time, silent_since: Time, now: Time) {
        if sent_at > silent_since && sent_at >= self.last_ended_at {
            (self.count, self.last_ended_at) = (self.count + 1, now);
        }
    }

    /// Takes a pong of its own.
    pub(super) fn take_own(&mut self, round_trip: Duration) {
        self.points = match round_trip <= FAST {
            true => (self.points + 1).min(POINTS_MAX),
            false => self.points.saturating_sub(SLOW_COST),
        };
        self.worst_age += 1;
        if self.worst_age == MEMORY {
            (self.worst, self.worst_age) = (self.worst / 2, 0);
        }
        self.end();
    }

    /// The silence is over, or means nothing any more.
    pub(super) fn end(&mut self) {
        let count = std::mem::take(&mut self.count);
        if count > 0 && count >= self.worst {
            (self.worst, self.worst_age) = (count, 0);
        }
    }

    pub(super) fn are_too_many(&self) -> bool {
        self.points >= POINTS_NEEDED && self.count >= LAPS_MIN * (self.worst + 1)
    }

    /// The path has failed, or changed its route. If the failure was a mistake, the same lag will not do again.
    pub(super) fn start_again(&mut self) {
        self.count = self.count.min(LAPS_MIN * (self.worst + 1));
        self.end();
        self.points = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn steady(round_trip: Duration) -> Laps {
        let mut laps = Laps::default();
        (0..POINTS_MAX).for_each(|_| laps.take_own(round_trip));
        laps
    }

    /// Takes pongs of another path, as the milliseconds at which each left and came back.
    fn verdict(laps: &mut Laps, pongs: impl IntoIterator<Item = (u32, u32)>) -> bool {
        let start = laps.last_ended_at;
        pongs.into_iter().for_each(|(left, back)| laps.take_other(start + left * MS, start, start + back * MS));
        laps.are_too_many()
    }

    fn prompt(count: u32) -> impl Iterator<Item = (u32, u32)> {
        (1..=count).map(|lap| (5 * lap, 5 * lap + 1))
    }

    #[test]
    fn three_laps_convict_a_fast_path_and_no_number_convicts_a_slow_or_new_one() {
        assert!(!verdict(&mut steady(MS), prompt(2)) && verdict(&mut steady(MS), prompt(3)));
        assert!(!verdict(&mut steady(2 * FAST), prompt(99)) && !verdict(&mut Laps::default(), prompt(99)));
    }

    #[test]
    fn pongs_that_a_pause_held_up_are_one_lap() {
        assert!(!verdict(&mut steady(MS), (1..20).map(|ping| (5 * ping, 100))));
    }

    #[test]
    fn a_path_that_has_lagged_is_given_longer_until_that_is_long_ago() {
        let mut laps = steady(MS);
        verdict(&mut laps, prompt(1));
        laps.take_own(FAST);
        assert!(!verdict(&mut laps, prompt(5)));
        (0..=3 * MEMORY).for_each(|_| laps.take_own(MS));
        assert!(verdict(&mut laps, prompt(3)));
    }
}
