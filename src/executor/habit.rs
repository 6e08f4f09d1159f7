//! Whether callers send small messages one at a time, or in bursts that gain by sharing a packet.
//!
//! A send that is *held* stays open until a caller asks for progress. Any other leaves, and completes, at once.

/// The most sends that a caller who polls may add to a burst before its tests start them.
const BURST_MAX: u64 = 32;
/// How many sends are not held after an attempt to make a burst has gained nothing.
const RESPITE: u32 = 30;

#[derive(Default)]
pub(super) struct Habit {
    /// Since progress was last made for a caller.
    sent: u64,
    held: u64,
    /// What `held` was when a caller last asked.
    held_when_asked: u64,
    /// For how many rounds in a row sends have come in bursts.
    bursts: u32,
    respite: u32,
}

impl Habit {
    /// Notes a small send.
    #[inline(always)]
    pub(super) fn holds_send(&mut self) -> bool {
        self.sent += 1;
        if self.respite > 0 {
            self.respite -= 1;
        } else if self.sent > 1 || self.bursts > 0 {
            self.held += 1;
            return true;
        }
        false
    }

    /// Notes that a caller asks for progress. True if it `polls` and has just added to a burst, as it may again.
    #[inline(always)]
    pub(super) fn defers_progress(&mut self, polls: bool) -> bool {
        if self.sent == 0 {
            return false;
        } else if self.held == 0 {
            self.sent = 0;
            return false;
        }
        self.end_round_unless(polls)
    }

    #[inline(never)]
    fn end_round_unless(&mut self, polls: bool) -> bool {
        if polls && self.held < BURST_MAX && std::mem::replace(&mut self.held_when_asked, self.held) < self.held {
            return true;
        }
        let respite = if self.sent == 1 && self.bursts == 1 { RESPITE } else { 0 };
        let bursts = if self.sent > 1 { self.bursts.saturating_add(1) } else { 0 };
        *self = Self { bursts, respite, ..Self::default() };
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sends_of_a_ping_pong_are_never_held() {
        let mut habit = Habit::default();
        assert!((0..100).all(|_| !habit.holds_send() && !habit.defers_progress(true)));
    }

    #[test]
    fn a_caller_that_waits_for_each_send_is_seldom_held() {
        let mut habit = Habit::default();
        let held = (0..1000).filter(|_| habit.holds_send() && !habit.defers_progress(false)).count();
        assert!(held < 100, "{held}");
    }

    #[test]
    fn a_poller_that_tests_after_each_send_still_fills_its_window_before_a_turn() {
        let mut habit = Habit::default();
        assert!(!habit.holds_send());
        for _ in 0..10 {
            assert!((0..8).all(|_| habit.holds_send() && habit.defers_progress(true)));
            assert!(!habit.defers_progress(true));
        }
    }

    #[test]
    fn a_poller_that_never_stops_sending_gets_its_turns() {
        let mut habit = Habit::default();
        let turns = (0..1000).filter(|_| habit.holds_send() && !habit.defers_progress(true)).count();
        assert!(turns as u64 >= 1000 / BURST_MAX - 1, "{turns}");
    }
}
