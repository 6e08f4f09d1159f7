//! Large messages for a peer on this host, which are copied through its channel in chunks.
//!
//! The channel loses nothing, so a send completes with its last chunk, and can be cancelled at once.

use super::Scheduler;
use super::link::TURN_MAX;
use crate::actors::context::Context;
use crate::actors::message::{Job, Layout, Room};
use crate::actors::time::Time;
use crate::error::Error;
use crate::fabric::shared::Writer;
use crate::wire::{Frame, PeerId, Piece, StreamId};

/// The receiver copies one out while the sender copies the next in.
const CHUNK_MAX: usize = 16 << 10;

pub(super) struct Copy {
    pub(super) stream: StreamId,
    pub(super) job: Job,
    pub(super) advert: Room,
    pub(super) layout: Option<Box<Layout>>,
    pub(super) since: Time,
    /// The bytes that are in the channel, or have been.
    pub(super) done: usize,
}

impl Copy {
    fn total(&self) -> usize {
        self.layout.as_deref().map_or(self.job.buffer.len(), Layout::len)
    }

    fn left(&self) -> usize {
        (if self.layout.is_some() { self.total() } else { self.total().min(self.advert.len as usize) }) - self.done
    }

    /// Returns false if the channel is full before the end.
    fn write(&mut self, writer: &mut Writer, copied: &mut u64) -> bool {
        while let len @ 1.. = self.left().min(CHUNK_MAX) {
            let piece = self.layout.as_ref().and_then(|layout| layout.part(self.done, len).next());
            let Piece { from, to, len } = piece.unwrap_or(Piece { from: self.done, to: self.done, len });
            let source = self.job.buffer.part(from, len).expect("a piece lies within its buffer");
            if !writer.write_chunk(self.advert.slot, to as u64, len, |room| source.copy_to(room)) {
                return false;
            }
            writer.wake_reader();
            self.done += len;
            *copied += len as u64;
        }
        true
    }
}

impl Scheduler {
    /// Fills the peer's channel once. Frames go first, so that they wait for no large message.
    #[inline(never)]
    pub(super) fn copy(&mut self, peer: PeerId, cx: &mut Context) {
        let (Some(link), Some(session)) = (self.links.get_mut(peer), cx.sessions.all.get_mut(peer)) else { return };
        session.channel.iter_mut().for_each(|channel| channel.writer.refresh());
        let is_full = session.has_joined_channel() && session.fill_channel();
        while let Some(copy) = link.copies.front_mut().filter(|_| !is_full)
            && let Some(channel) = &mut cx.session(peer).channel
            && copy.write(&mut channel.writer, &mut self.bytes_copied)
            && let Some(mut copy) = link.copies.pop_front()
        {
            cx.tell_peer(peer, Frame::Sent { slot: copy.advert.slot, total: copy.total() as u64, stripes: 0 });
            self.settled.push(copy.stream);
            copy.job.sent(copy.advert.len, cx);
        }
        if let Some(copy) = link.copies.front() {
            let is_long = copy.left() > TURN_MAX;
            link.copies.rotate_left(usize::from(is_long));
            cx.sessions.await_room(peer);
        }
        cx.sessions.touch(peer);
    }

    pub(super) fn cancel_copies(&mut self, stream: StreamId, error: &Error, cx: &mut Context) {
        for link in self.links.values_mut() {
            while let Some(copy) =
                link.copies.iter().position(|it| it.stream == stream).and_then(|at| link.copies.remove(at))
            {
                copy.job.fail(error, cx);
                self.settled.push(stream);
            }
        }
    }
}
