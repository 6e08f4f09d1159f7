//! A round of every kind of message that NCCL sends. None of this allocates.

use std::ptr::null_mut;
use std::time::Duration;

use crate::table::{self, End, GROUP_MAX, Part};

/// How many messages a burst has.
const WINDOW: usize = 8;
const ROOM: usize = 3 << 19;
/// A job computes between its collectives, and meanwhile the runtime's threads take over and go to sleep.
const PAUSE: Duration = Duration::from_millis(3);
const STAMP: usize = size_of::<u64>();

const SMALL: [usize; WINDOW] = [8, 0, 8, 100, 1000, 8, 4096, 8];
/// More than the credit for eager messages, so that some wait for it.
const FULL: [usize; WINDOW] = [8 << 10; WINDOW];
/// One stripe, and two.
const LARGE: [usize; WINDOW] = [128 << 10, 20_000, 128 << 10, ROOM, 65_536, 20_000, 20_000, 20_000];
const MIXED: [usize; WINDOW] = [8, 128 << 10, 1000, 20_000, 20_000, 8, 8, 65_536];

#[derive(Clone, Copy, PartialEq)]
enum First {
    Receive,
    Send,
}

pub(crate) struct Traffic {
    sender: End,
    receiver: End,
    /// This message tells that what was posted before it has reached the other end.
    marker: Part,
    bursts: u64,
}

impl Traffic {
    pub(crate) fn connect() -> Self {
        let [sender, receiver] = table::connect(WINDOW * ROOM + STAMP);
        Self { sender, receiver, marker: Part { offset: WINDOW * ROOM, len: STAMP, tag: 99 }, bursts: 0 }
    }

    pub(crate) fn round(&mut self) {
        for first in [First::Receive, First::Send] {
            for (sizes, group) in [(SMALL, 1), (FULL, 1), (LARGE, 1), (SMALL, GROUP_MAX), (MIXED, 4)] {
                self.burst(sizes, group, first);
            }
        }
        std::thread::sleep(PAUSE);
    }

    /// Each receive takes `group` messages, with a tag for each, and has more room than they need.
    fn burst(&mut self, sizes: [usize; WINDOW], group: usize, first: First) {
        self.bursts += 1;
        let messages: [Part; WINDOW] =
            std::array::from_fn(|index| Part { offset: index * ROOM, len: sizes[index], tag: (index % group) as _ });
        let rooms = messages.map(|message| Part { len: ROOM, ..message });
        let stamped = || messages.iter().filter(|message| message.len >= STAMP);
        // SAFETY: the message lies in the memory, and nothing is in flight.
        stamped().for_each(|message| unsafe { stamp(self.sender, message).write_unaligned(self.stamp_of(message)) });

        let (mut sends, mut receives) = ([null_mut(); WINDOW], [null_mut(); WINDOW]);
        let mut post = |sending: bool| match sending {
            true => sends = messages.map(|message| self.sender.send(message)),
            false => {
                receives.iter_mut().zip(rooms.chunks(group)).for_each(|(it, parts)| *it = self.receiver.receive(parts))
            }
        };
        post(first == First::Send);
        for request in [self.receiver.receive(&[self.marker]), self.sender.send(self.marker)] {
            table::wait(request);
        }
        post(first == First::Receive);

        for (&request, parts) in receives.iter().zip(messages.chunks(group)) {
            assert!(table::wait(request).iter().zip(parts).all(|(&size, part)| size as usize == part.len));
        }
        sends.into_iter().for_each(|request| _ = table::wait(request));
        for message in stamped() {
            // SAFETY: as above.
            assert_eq!(unsafe { stamp(self.receiver, message).read_unaligned() }, self.stamp_of(message));
        }
    }

    fn stamp_of(&self, message: &Part) -> u64 {
        self.bursts << 32 | message.offset as u64
    }
}

/// The last word of a message.
fn stamp(end: End, message: &Part) -> *mut u64 {
    end.memory.wrapping_add(message.offset + message.len - STAMP).cast()
}
