//! The notes that the ranks of a group exchange. `docs/tagged.md` gives the layouts.

use super::ListenerId;
use super::codec::{fields, messages};

/// What a receive is matched against.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub(crate) context: u64,
    /// The sender's rank within the context, as the sender gives it.
    pub(crate) source: u32,
    pub(crate) tag: i32,
}
fields!(Envelope { context, source, tag });

messages! {
    /// A stream carries one rank's messages to another. `Go`, `Retracted` and `Credit` come back on it.
    Note
    /// The first note on a stream. It names the member that dialled.
    1 Hello { listener: ListenerId }
    /// The message follows, on credit.
    2 Message { envelope: Envelope }
    /// The same, but its sender waits for `Go`.
    3 Synchronous { envelope: Envelope, id: u64 }
    /// The message stays with its sender until `Go`.
    4 Offer { envelope: Envelope, id: u64, total: u64 }
    /// A receive has the message, and needs `len` bytes of it. Up to [`Note::PAYLOAD_MAX`] come as
    /// `Payload`. More come as a job, and both ends post their jobs in the order of these notes.
    5 Go { id: u64, len: u64 }
    /// The bytes for the oldest `Go` that asked for a payload follow, or none if they are on an accelerator.
    6 Payload {}
    /// Asks for a message back. There is no answer if it has been matched.
    7 Retract { id: u64 }
    8 Retracted { id: u64 }
    /// Gives back this much credit.
    9 Credit { cost: u64 }
    /// The next bytes of a `Message` or `Synchronous` that is too long for one note. That note brings the last of them.
    10 Part {}
}

impl Note {
    /// No note is longer than this, not counting the bytes that follow it.
    pub(crate) const LEN_MAX: usize = 40;

    /// The code of [`Self::Message`].
    pub(crate) const MESSAGE: u8 = 2;

    /// Fits a note on every rail.
    pub(crate) const PAYLOAD_MAX: usize = 512;

    /// How long a message may be to travel in notes: by default, and at most. MPI programs whose ranks both send before
    /// they receive count on the first.
    pub(crate) const COPIED_USUALLY: usize = 16 << 10;
    pub(crate) const COPIED_MAX: usize = 256 << 10;

    /// How much one rank may send another unasked, each message counted as [`Self::cost`].
    pub(crate) const CREDIT: u64 = 1 << 20;

    /// The most sends that one rank may have waiting for a match at another.
    pub(crate) const OFFERS_MAX: usize = 1 << 20;

    /// Charges for the message's place in the queues too.
    pub(crate) fn cost(len: usize) -> u64 {
        len as u64 + 256
    }

    /// Gives the note and the bytes that follow it.
    #[inline(always)]
    pub(crate) fn read(mut bytes: &[u8]) -> Option<(Self, &[u8])> {
        let note = Self::decode(*bytes.split_off_first()?, &mut bytes)?;
        let carries =
            matches!(note, Self::Message { .. } | Self::Synchronous { .. } | Self::Payload {} | Self::Part {});
        (carries || bytes.is_empty()).then_some((note, bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Frame, Header, PACKET_MIN};

    #[test]
    fn the_widest_notes_come_back_whole_and_no_part_of_one_is_a_note() {
        let (envelope, id) = (Envelope { context: u64::MAX, source: u32::MAX, tag: i32::MIN }, u64::MAX);
        for note in [
            Note::Hello { listener: ListenerId([0xfe; 8]) },
            Note::Message { envelope },
            Note::Synchronous { envelope, id },
            Note::Offer { envelope, id, total: id - 1 },
            Note::Go { id, len: id - 1 },
            Note::Payload {},
            Note::Retract { id },
            Note::Retracted { id },
            Note::Credit { cost: id },
            Note::Part {},
        ] {
            let mut bytes = Vec::new();
            note.encode(&mut bytes);
            assert!(bytes.len() <= Note::LEN_MAX);
            assert_eq!(Note::read(&bytes), Some((note, &[][..])));
            assert!((0..bytes.len()).all(|len| Note::read(&bytes[..len]).is_none()));
        }
        const { assert!(Header::LEN + Frame::LEN_MAX + Note::LEN_MAX + Note::PAYLOAD_MAX <= PACKET_MIN) };
    }

    #[test]
    fn a_message_has_the_documented_layout() {
        let envelope = Envelope { context: 300, source: 1, tag: -2 };
        let bytes = [Note::MESSAGE, 0x2c, 1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0xfe, 0xff, 0xff, 0xff, b'h', b'i'];
        assert_eq!(Note::read(&bytes), Some((Note::Message { envelope }, &b"hi"[..])));
    }
}
