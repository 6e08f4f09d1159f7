//! How long a path that keeps failing is left out.

use std::time::Duration;

use crate::actors::time::Time;

/// The hold after a second strike. Each further one doubles it.
const HOLD_MIN: Duration = Duration::from_millis(250);
const HOLD_MAX: Duration = Duration::from_secs(32);
/// A hold this old gives way when there is no other path.
const HOLD_IF_LAST: Duration = Duration::from_millis(100);
/// One strike is forgiven for each such time without a new one.
const DECAY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Strikes {
    count: u32,
    last_at: Time,
    /// When the hold of the last strike ends.
    free_at: Time,
}

impl Strikes {
    pub(super) fn add(&mut self, now: Time) {
        let free_for = now.since(self.free_at);
        let forgiven = (free_for.as_secs() / DECAY.as_secs()).min(self.count.into()) as u32;
        (self.count, self.last_at) = ((self.count - forgiven + 1).min(10), now);
        self.free_at = now + self.hold();
    }

    /// For a strike that must hold the path even if it is the first.
    pub(super) fn add_with_hold(&mut self, now: Time) {
        self.add(now);
        self.count = self.count.max(2);
        self.free_at = now + self.hold();
    }

    /// By how much the path's timeouts are lengthened, so that one that is merely slow gets through in the end.
    pub(super) fn patience(&self) -> u32 {
        1 << self.count.min(2)
    }

    /// How long after its last strike the path stays out of use. The first strike is free.
    fn hold(&self) -> Duration {
        self.count.checked_sub(2).map_or(Duration::ZERO, |doublings| (HOLD_MIN * (1 << doublings)).min(HOLD_MAX))
    }

    #[inline(always)]
    pub(super) fn is_held(&self, no_other: bool, now: Time) -> bool {
        now < self.free_at && (!no_other || now < self.last_at + HOLD_IF_LAST)
    }
}
