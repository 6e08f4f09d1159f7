//! Whether a message that may be copied, but is not tiny, is better sent as a stripe.
//!
//! | Rails | Alone | In a stream of them |
//! |---|---|---|
//! | One | A write if it is long and has its advert, since copies take time | Copied, if several can share a packet |
//! | Several | The same | Stripes, since copies all take the session's path |
//!
//! Each reason to hold one back ends by itself, whatever the receiver's caller does. So a send that may go blind does.

use crate::actors::identity::Identity;
use crate::actors::session::Session;

/// Shorter messages are always copied.
pub(super) const MEDIUM_MIN: usize = 4 << 10;
/// Up to this, copying a lone message takes less time than the confirmation of a stripe. A stripe that goes by tagged
/// send also waits a round trip, which takes longer than any copy.
const LONE_MAX: usize = 16 << 10;
/// With several rails, how much may be copied with no pause in which all of it is acked.
const RUN_MAX: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Copy,
    /// The next one may be a stripe, so adverts must keep coming.
    CopyThisOne,
    Stripe,
}

#[derive(Default)]
pub(super) struct MediumMessages {
    has_several_rails: bool,
    /// A packet holds just one message of [`LONE_MAX`].
    has_narrow_packets: bool,
    has_writes: bool,
    /// The bytes copied since all were last acked.
    run: usize,
    /// The session's packets before this one hold them.
    end: u64,
}

impl MediumMessages {
    pub(super) fn new(own: &Identity) -> Self {
        Self {
            has_several_rails: own.rails.len() > 1,
            has_narrow_packets: own.copies_more_alone(),
            has_writes: own.profile.modes.has_writes(),
            ..Self::default()
        }
    }

    /// `transfers` are those of the stream that are under way.
    #[inline(never)]
    pub(super) fn judge(&mut self, len: usize, has_advert: bool, transfers: usize, acked: u64) -> Verdict {
        if acked >= self.end {
            self.run = 0;
        }
        // In a ping-pong, the last transfer's confirmation may come after the reply.
        let is_long_and_alone = self.has_writes && len > LONE_MAX && self.run == 0 && transfers <= 1;
        let is_streaming = match self.has_several_rails {
            true => transfers > 0 || self.run + len > RUN_MAX,
            false => self.has_narrow_packets && len > LONE_MAX / 2 && (transfers > 0 || self.run > 0),
        };
        if (is_long_and_alone && has_advert) || is_streaming {
            Verdict::Stripe
        } else if is_long_and_alone || self.has_several_rails {
            Verdict::CopyThisOne
        } else {
            Verdict::Copy
        }
    }

    /// Follows a copy.
    pub(super) fn note(&mut self, len: usize, session: &Session) {
        (self.run, self.end) = (self.run + len, session.end());
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Copy, CopyThisOne, Stripe};
    use super::*;

    const LONG: usize = 2 * LONE_MAX;

    fn on_one_rail() -> MediumMessages {
        MediumMessages { has_writes: true, ..MediumMessages::default() }
    }

    #[test]
    fn on_one_rail_only_a_long_message_that_is_alone_becomes_a_stripe() {
        let judge = |len, has_advert, transfers| on_one_rail().judge(len, has_advert, transfers, 0);
        assert_eq!([judge(LONG, true, 1), judge(LONG, false, 0)], [Stripe, CopyThisOne]);
        assert_eq!([judge(LONG, true, 2), judge(LONE_MAX, true, 0)], [Copy, Copy]);
        assert_eq!(MediumMessages { run: LONG, end: 1, ..on_one_rail() }.judge(LONG, true, 0, 0), Copy);
    }

    #[test]
    fn without_writes_a_long_message_that_is_alone_is_copied() {
        assert_eq!(MediumMessages { has_writes: false, ..on_one_rail() }.judge(LONG, true, 0, 0), Copy);
    }

    #[test]
    fn a_stream_of_messages_that_cannot_share_a_packet_goes_in_stripes() {
        let judge = |len, transfers| {
            MediumMessages { has_narrow_packets: true, ..on_one_rail() }.judge(len, true, transfers, 0)
        };
        assert_eq!([judge(LONE_MAX, 0), judge(LONE_MAX, 1), judge(MEDIUM_MIN, 1)], [Copy, Stripe, Copy]);
    }

    #[test]
    fn on_several_rails_copying_stops_until_the_stream_has_drained() {
        let mut full = MediumMessages { has_several_rails: true, run: RUN_MAX, end: 5, ..on_one_rail() };
        let verdicts = [(0, 4), (1, 5), (0, 5)].map(|(transfers, acked)| full.judge(LONE_MAX, false, transfers, acked));
        assert_eq!(verdicts, [Stripe, Stripe, CopyThisOne]);
    }
}
