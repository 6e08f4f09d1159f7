//! Eager messages that came before their receive, kept so that steady traffic allocates nothing.

use std::collections::VecDeque;
use std::ops::Range;

use crate::wire::Tag;

/// The most memory that a device keeps for streams that have no early message at the moment.
const SPARE_BYTES_MAX: usize = 4 << 20;

/// The stream's credit bounds what it holds. It has memory only while it holds something.
#[derive(Default)]
pub(super) struct Early {
    /// Oldest first, each with its place in `bytes`.
    messages: VecDeque<(Tag, Range<usize>)>,
    /// Has holes where messages have been taken.
    bytes: Vec<u8>,
    held: usize,
}

/// The memory of [`Early`]s that have emptied.
#[derive(Default)]
pub(super) struct Spares {
    all: Vec<Early>,
    bytes: usize,
}

impl Early {
    pub(super) fn len(&self) -> usize {
        self.messages.len()
    }

    pub(super) fn push(&mut self, tag: Tag, bytes: &[u8], spares: &mut Spares) {
        if self.messages.is_empty() {
            *self = spares.all.pop().unwrap_or_default();
            spares.bytes -= self.footprint();
        } else if self.bytes.len() + bytes.len() > self.bytes.capacity() && self.bytes.len() >= 2 * self.held {
            self.close_holes();
        }
        self.messages.push_back((tag, self.bytes.len()..self.bytes.len() + bytes.len()));
        self.bytes.extend_from_slice(bytes);
        self.held += bytes.len();
    }

    fn close_holes(&mut self) {
        let mut end = 0;
        for (_, place) in &mut self.messages {
            self.bytes.copy_within(place.clone(), end);
            *place = end..end + place.len();
            end = place.end;
        }
        self.bytes.truncate(end);
    }

    /// The oldest message with this tag. Its bytes last until the next call. Follow it with [`Self::tidy`].
    pub(super) fn take(&mut self, tag: Tag) -> Option<&[u8]> {
        let at = self.messages.iter().position(|message| message.0 == tag)?;
        let (_, place) = self.messages.remove(at)?;
        self.held -= place.len();
        Some(&self.bytes[place])
    }

    pub(super) fn tidy(&mut self, spares: &mut Spares) {
        if self.messages.is_empty() {
            self.bytes.clear();
            let empty = std::mem::take(self);
            if spares.bytes + empty.footprint() <= SPARE_BYTES_MAX {
                spares.bytes += empty.footprint();
                spares.all.push(empty);
            }
        }
    }

    fn footprint(&self) -> usize {
        self.bytes.capacity() + self.messages.capacity() * size_of::<(Tag, Range<usize>)>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_is_never_taken_does_not_make_it_grow() {
        let (mut early, spares) = (Early::default(), &mut Spares::default());
        early.push(Tag(1), b"stays", spares);
        for round in 0..10_000 {
            let message = vec![round as u8; round % 100];
            early.push(Tag(2), &message, spares);
            assert_eq!(early.take(Tag(2)), Some(&message[..]));
            early.tidy(spares);
        }
        assert!(early.footprint() < 1024 && early.take(Tag(1)) == Some(b"stays"));
    }
}
