//! A session that has moved from the rails to a channel of shared memory.
//!
//! Once the peer has joined the channel, no new packet takes the rails. When those that did are acked, the rest follow
//! through the channel, so frames keep their order. A packet that is in the channel counts as acked: the peer can read it
//! even after this process has ended. Only a caller who asks whether its sends have arrived waits until they are read.

use super::Session;
use crate::fabric::shared::{Presence, Writer};
use crate::wire::Header;

pub(in crate::actors) struct Channel {
    pub(in crate::actors) writer: Writer,
    /// The records before this one hold something that a completed request depends on.
    promised: u64,
    /// Something waits for room in it, and the session is in the table's list of such.
    pub(in crate::actors) is_starved: bool,
    /// The peer has written to it since the last tick.
    pub(in crate::actors) is_heard: bool,
    /// Accelerator memory is on its way to the peer, which needs the rails.
    pub(in crate::actors) has_stripes: bool,
}

impl Session {
    pub(in crate::actors) fn add_channel(&mut self, writer: Writer) {
        self.channel =
            Some(Box::new(Channel { writer, promised: 0, is_starved: false, is_heard: false, has_stripes: false }));
    }

    #[inline(always)]
    pub(in crate::actors) fn has_joined_channel(&mut self) -> bool {
        self.channel.as_mut().is_some_and(|channel| channel.writer.is_joined())
    }

    /// The same, off the data path.
    pub(in crate::actors) fn shares_memory(&self) -> bool {
        self.channel.as_ref().is_some_and(|channel| channel.writer.peer().0 != Presence::Absent)
    }

    /// The count of records that the peer must read to have all completed sends, unless it has.
    pub(in crate::actors) fn unread(&self) -> Option<u64> {
        self.channel.as_ref().map(|channel| channel.promised).filter(|&records| !self.has_read(records))
    }

    pub(in crate::actors) fn has_read(&self, records: u64) -> bool {
        self.channel.as_ref().is_none_or(|channel| channel.writer.read() >= records)
    }

    /// Whether every frame from now on goes through the channel.
    #[inline(always)]
    pub(in crate::actors) fn is_shared(&mut self) -> bool {
        self.has_joined_channel() && self.sent == 0
    }

    /// Moves the packets that are waiting to a channel that the peer has joined. Returns whether some found no room.
    #[inline(always)]
    pub(in crate::actors) fn fill_channel(&mut self) -> bool {
        let Some(channel) = self.channel.as_mut().filter(|_| self.sent == 0 && self.outgoing.len() > 0) else {
            return false;
        };
        let (writer, mut is_fresh) = (&mut channel.writer, false);
        while self.outgoing.len() > 0 {
            if writer.write_frames(&self.outgoing.get(0).bytes()[Header::LEN..]) {
                self.outgoing.drop_oldest(1);
                self.acked += 1;
                channel.promised = if self.acked <= self.promised { writer.written() } else { channel.promised };
            } else if std::mem::replace(&mut is_fresh, true) {
                break;
            } else {
                writer.refresh();
            }
        }
        writer.wake_reader();
        self.outgoing.len() > 0
    }
}
