//! Whether callers send small messages one at a time, or in bursts that gain by sharing a packet.
//!
//! A send that is *held* stays open until a caller asks for progress. Any other leaves, and completes, at once.
//!
//! In a small collective, NCCL follows each send with an empty one, and tests its other requests in between. So once empty
//! sends have been seen, a burst stays open for a few more tests.

/// The most sends that a caller who polls may add to a burst before its tests start them.
const BURST_MAX: u64 = 32;
/// How many sends are not held after an attempt to make a burst has gained nothing.
const RESPITE: u32 = 30;
/// For how many tests a burst waits for an empty send, or a lone empty send for another.
const PATIENCE: u32 = 8;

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
    /// How many tests may yet pass in wait for an empty send, and whether one has been held.
    patience: u32,
    has_empty: bool,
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

    /// The same for an empty one.
    pub(super) fn holds_empty_send(&mut self) -> bool {
        let is_held = self.holds_send();
        if self.held > 0 {
            self.has_empty = true;
        } else if self.respite == 0 {
            (self.patience, self.bursts) = (PATIENCE, 1);
        }
        is_held
    }

    /// Notes that a caller asks for progress. True if it `polls` and may yet add to a burst: it has just done so, or an
    /// empty send is expected.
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
        } else if polls && self.patience > 0 && !(self.has_empty && self.sent > 1) {
            self.patience -= 1;
            return true;
        }
        let respite = if self.sent == 1 && self.bursts == 1 { RESPITE } else { 0 };
        let bursts = if self.sent > 1 { self.bursts.saturating_add(1) } else { 0 };
        let patience = if self.has_empty && bursts > 0 { PATIENCE } else { 0 };
        *self = Self { bursts, respite, patience, ..Self::default() };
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

    /// Sends a message, and an empty one after so many `tests`. Returns whether the two share a packet.
    fn send_pair(habit: &mut Habit, tests: u32) -> bool {
        let is_waiting = habit.holds_send() & (0..tests).fold(true, |all, _| habit.defers_progress(true) & all);
        habit.holds_empty_send();
        while habit.defers_progress(true) {}
        is_waiting
    }

    #[test]
    fn a_send_waits_a_few_tests_for_the_empty_one_that_follows_it() {
        let mut habit = Habit::default();
        assert!(!send_pair(&mut habit, 2));
        assert!((0..100).all(|_| send_pair(&mut habit, 2)));
    }

    #[test]
    fn an_empty_send_waits_for_another_and_the_second_for_no_third() {
        let mut habit = Habit::default();
        send_pair(&mut habit, 2);
        assert!(habit.holds_empty_send() && (0..PATIENCE).all(|_| habit.defers_progress(true)));
        assert!(habit.holds_empty_send() && habit.defers_progress(true) && !habit.defers_progress(true));
        assert!(habit.holds_empty_send() && habit.holds_send());
        assert!(habit.defers_progress(true) && !habit.defers_progress(true));
    }

    #[test]
    fn sends_seldom_wait_for_empty_ones_that_come_too_late() {
        let (mut habit, mut held) = (Habit::default(), 0);
        for _ in 0..1000 {
            held += u32::from(habit.respite == 0 && habit.bursts > 0);
            assert!(!send_pair(&mut habit, PATIENCE + 2));
        }
        assert!(held < 100, "{held}");
    }

    #[test]
    fn a_poller_that_never_stops_sending_gets_its_turns() {
        let mut habit = Habit::default();
        let turns = (0..1000).filter(|_| habit.holds_send() && !habit.defers_progress(true)).count();
        assert!(turns as u64 >= 1000 / BURST_MAX - 1, "{turns}");
    }
}
