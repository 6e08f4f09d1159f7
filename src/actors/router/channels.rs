//! Hands what comes through shared memory to the actors that it is for.

use super::Router;
use crate::actors::context::Context;
use crate::actors::message::{Msg, PeerMsg};
use crate::actors::neighbours::{Neighbour, Neighbours};
use crate::fabric::shared::Record;
use crate::wire::{PeerId, RailId};

impl Router {
    #[inline(never)]
    pub(in crate::actors) fn poll_channels(&mut self, cx: &mut Context) {
        // A frame may bring a new neighbour while these are being read.
        let mut all = std::mem::take(&mut self.neighbours.all);
        for Neighbour { peer, reader, .. } in all.iter_mut().filter(|it| it.reader.has_record()) {
            self.deliver_queued(cx);
            let is_sound = reader.read(
                #[inline(always)]
                |record| self.take_record(*peer, record, cx),
            );
            if !is_sound {
                cx.send(Msg::Peer(*peer, PeerMsg::Breach("its shared memory is damaged")));
            }
        }
        let new = std::mem::replace(&mut self.neighbours.all, all);
        if !new.is_empty() {
            self.neighbours.all.extend(new);
        }
        if !cx.sessions.starved.is_empty() {
            Neighbours::feed_starved(cx, |peer| self.scheduler.wake(peer));
        }
        self.neighbours.tend(cx);
    }

    #[inline(always)]
    fn take_record(&mut self, peer: PeerId, record: Record<'_>, cx: &mut Context) {
        let Some(session) = cx.sessions.all.get_mut(peer) else { return };
        session.channel.iter_mut().for_each(|channel| channel.is_heard = true);
        (session.used_at, cx.heard) = (cx.now, true);
        match record {
            // The rail is only a hint for a message that is on its way to an accelerator.
            Record::Frames(body) => self.take_frames(peer, RailId::default(), body, cx),
            Record::Chunk { slot, offset, bytes } => {
                let receiver = self.streams.receiver(slot.stream()).filter(|it| it.is_fed_by(peer));
                if receiver.and_then(|receiver| receiver.take_chunk(slot, offset, bytes)).is_none() {
                    cx.send(Msg::Peer(peer, PeerMsg::Breach("it sent bytes that fit no receive")));
                    self.deliver_each(cx);
                }
            }
        }
    }

    /// Tells each session on a channel whether it needs the rails too.
    pub(super) fn note_stripes(&self, cx: &mut Context) {
        for Neighbour { peer, .. } in &self.neighbours.all {
            if let Some(channel) = cx.sessions.all.get_mut(*peer).and_then(|session| session.channel.as_mut()) {
                channel.has_stripes = self.scheduler.has_stripes_for(*peer);
            }
        }
    }
}
