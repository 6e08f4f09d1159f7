//! Whether a path keeps up with the others to its peer, and so may take a share of the session's packets.
//!
//! Frames are read in order, so one path that lags would hold up all. Pings queue behind packets, and so show the lag.

use std::time::Duration;

use crate::actors::strikes::Strikes;
use crate::actors::time::Time;

/// A ping is overtaken if one that left this much later has been answered on another path.
const LEAD_MIN: Duration = Duration::from_millis(1);
/// If its own answer then takes this much longer, that was not just the order in which the rails were read.
const LAG_MAX: Duration = Duration::from_millis(2);

/// How long one cause of lag is taken to last.
const EXCUSED_FOR: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Lag {
    overtaken_at: Option<Time>,
    excused_until: Time,
    strikes: Strikes,
}

impl Lag {
    /// Another path has answered the ping that left at `theirs`, while one that left this path at `own` is still out.
    pub(super) fn take_other(&mut self, theirs: Time, own: Time, now: Time) {
        if theirs >= own + LEAD_MIN {
            self.overtaken_at.get_or_insert(now);
        }
    }

    pub(super) fn take_own(&mut self, now: Time) {
        if self.overtaken_at.take().is_some_and(|at| now.since(at) > LAG_MAX) && now >= self.excused_until {
            self.strikes.add_with_hold(now);
            self.excused_until = now + EXCUSED_FOR;
        }
    }

    /// For a path that has held a packet up until it was sent again. That has cost the session far more than a lag.
    pub(super) fn fail(&mut self, now: Time) {
        (0..3).for_each(|_| self.strikes.add_with_hold(now));
    }

    /// For a path that is given all the packets that others have lost.
    pub(super) fn excuse(&mut self, now: Time) {
        self.excused_until = now + EXCUSED_FOR;
    }

    /// No ping is awaited any more.
    pub(super) fn end(&mut self) {
        self.overtaken_at = None;
    }

    pub(super) fn keeps_up(&self, now: Time) -> bool {
        self.overtaken_at.is_none() && !self.strikes.is_held(false, now)
    }
}
