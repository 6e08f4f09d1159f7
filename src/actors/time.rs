//! The actors' clock, which stands still while the process does.

use std::ops::Add;
use std::time::Duration;

/// Nanoseconds of running time since the device was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(pub(crate) u64);

impl Time {
    /// Stands for "no deadline", so that deadlines combine with `min`.
    pub(crate) const NEVER: Self = Self(u64::MAX);

    /// Zero if `earlier` is not.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

/// Turns the time of day into [`Time`]. Whatever passes after a deadline has been missed by more
/// than [`Self::LATENESS_MAX`] is left out: the process was stopped, starved or inside a long call,
/// so it could not have heard a peer, and must not blame one.
#[derive(Default)]
pub(super) struct Clock {
    now: Time,
    skipped: u64,
}

impl Clock {
    const LATENESS_MAX: Duration = Duration::from_millis(25);

    pub(super) fn advance(&mut self, elapsed: Duration, deadline: Time) -> Time {
        let unskipped = (elapsed.as_nanos() as u64).saturating_sub(self.skipped).max(self.now.0);
        self.now = Time(unskipped).min(deadline.max(self.now) + Self::LATENESS_MAX);
        self.skipped += unskipped - self.now.0;
        self.now
    }

    pub(super) fn now(&self) -> Time {
        self.now
    }
}
