//! Whether a path that passes small pings also passes packets of full size, which a wrong MTU drops.

use std::time::Duration;

use crate::actors::time::Time;

/// The longest pause between full-size pings. On tcp each one that is dropped costs the spare endpoint its connection.
const PAUSE_MAX: Duration = Duration::from_secs(30);

/// Lasts until a full-size ping is answered. One is sent only in reply to a small pong.
#[derive(Default)]
pub(super) struct Doubt {
    first_sent_at: Option<Time>,
    sent_at: Option<Time>,
    is_told: bool,
}

impl Doubt {
    /// How long full-size pings have gone unanswered.
    pub(super) fn silence(&self, now: Time) -> Duration {
        self.first_sent_at.map_or(Duration::ZERO, |at| now.since(at))
    }

    /// Whether another is due, which it takes as sent.
    pub(super) fn send(&mut self, pause_min: Duration, now: Time) -> bool {
        let pause = (self.silence(now) / 16).min(PAUSE_MAX).max(pause_min);
        let due = self.sent_at.is_none_or(|at| now.since(at) >= pause);
        if due {
            self.sent_at = Some(now);
            self.first_sent_at.get_or_insert(now);
        }
        due
    }

    /// Takes the pong of a small ping that left at `sent_at`. True once, when size has proved to be the cause.
    pub(super) fn blames_size(&mut self, sent_at: Time, patience: Duration) -> bool {
        let is_news = !self.is_told && self.silence(sent_at) >= patience;
        self.is_told |= is_news;
        is_news
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn size_is_blamed_once_and_only_by_a_small_ping_that_left_long_after_a_full_one() {
        let (mut doubt, second) = (Doubt::default(), Duration::from_secs(1));
        let at = |seconds: u32| Time::default() + seconds * second;
        assert!(!doubt.blames_size(at(5), second), "no full-size ping has left");
        assert!(doubt.send(second, at(6)) && !doubt.send(second, at(6)));
        assert_eq!([5, 6, 7, 8].map(|seconds| doubt.blames_size(at(seconds), second)), [false, false, true, false]);
    }
}
