//! The sessions of all peers, into which actors write their frames.
//!
//! Packets are the cost on tcp. Frames gather until the turn ends, and those that can wait a
//! little do, in the hope of sharing a packet.

use std::time::Duration;

use super::outgoing::SpareBuffers;
use super::{Need, Session};
use crate::actors::message::Rails;
use crate::actors::peer_map::PeerMap;
use crate::actors::time::Time;
use crate::wire::{Frame, PeerId, RegionId};

/// Long enough for a caller who has just completed a receive to post the next, or to reply,
/// and for one who makes many connections to begin the next.
pub(in crate::actors) const PATIENCE: Duration = Duration::from_micros(30);
const FORGET_DELAY: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(in crate::actors) struct Sessions {
    pub(in crate::actors) all: PeerMap<Session>,
    spares: SpareBuffers,
    /// Those that may have something to send.
    touched: Vec<PeerId>,
    /// Those that wait for room in their channels.
    pub(in crate::actors) starved: Vec<PeerId>,
}

/// One session, with what it takes to queue frames on it.
pub(in crate::actors) struct Writer<'a> {
    pub(in crate::actors) session: &'a mut Session,
    peer: PeerId,
    spares: &'a mut SpareBuffers,
    touched: &'a mut Vec<PeerId>,
}

impl Writer<'_> {
    #[inline(always)]
    pub(in crate::actors) fn reborrow(&mut self) -> Writer<'_> {
        Writer { session: self.session, peer: self.peer, spares: self.spares, touched: self.touched }
    }

    /// Queues a frame that must leave by `flush_at`. Returns the room for the `payload` bytes that follow it.
    #[inline(always)]
    pub(in crate::actors) fn push(&mut self, frame: &Frame, payload: usize, flush_at: Time, now: Time) -> &mut [u8] {
        if flush_at <= now || flush_at < self.session.timer_at {
            self.touch();
        }
        (self.session.flush_at, self.session.used_at) = (self.session.flush_at.min(flush_at), now);
        self.session.push(frame, payload, self.spares)
    }

    /// Queues a frame that is due now, whose `payload` bytes `fill` writes. Given `rails`, its packet leaves at once if it can.
    #[inline(always)]
    pub(in crate::actors) fn send(
        &mut self,
        frame: &Frame,
        payload: usize,
        fill: impl FnOnce(&mut [u8]),
        rails: Option<&mut impl Rails>,
        now: Time,
    ) {
        self.session.used_at = now;
        fill(self.session.push(frame, payload, self.spares));
        let is_plain = self.session.watched && self.session.channel.is_none();
        if !rails.is_some_and(
            #[inline(always)]
            |rails| is_plain && self.session.flush_on_course(self.peer, rails, now),
        ) {
            self.session.flush_at = self.session.flush_at.min(now);
            self.touch();
        }
    }

    /// Lets any packet have the buffers that this session is not using. The next one taken is then still in the cache.
    #[inline(never)]
    pub(in crate::actors) fn trim(&mut self) {
        self.session.outgoing.trim(self.spares);
    }

    /// Has the peer look at its session when the turn ends.
    #[inline(always)]
    fn touch(&mut self) {
        if !self.session.touched {
            self.session.touched = true;
            self.touched.push(self.peer);
        }
    }

    /// Follows a packet from the peer, which may have made an ack or other packets due.
    #[inline(always)]
    pub(in crate::actors) fn touch_unless_timed(&mut self) {
        if self.session.flush_at < self.session.timer_at {
            self.touch();
        }
    }
}

impl Sessions {
    /// `None` if the peer is gone.
    #[inline(always)]
    pub(in crate::actors) fn writer(&mut self, peer: PeerId) -> Option<Writer<'_>> {
        Some(Writer { session: self.all.get_mut(peer)?, peer, spares: &mut self.spares, touched: &mut self.touched })
    }

    /// For a frame that no bytes follow. Does nothing if the peer is gone.
    #[inline(always)]
    pub(in crate::actors) fn push(&mut self, peer: PeerId, frame: &Frame, now: Time) {
        let Some(mut writer) = self.writer(peer) else { return };
        let flush_at = match frame {
            Frame::Connect { .. } | Frame::Accept { .. } => now + PATIENCE,
            Frame::Offer { .. } | Frame::Confirm { .. } => now + PATIENCE,
            // The first may ride on a reply. If a second comes before it has left, the sender is running short.
            Frame::Credit { .. } if !writer.session.has_unsent() => now + PATIENCE,
            Frame::Forget { .. } => now + FORGET_DELAY,
            _ => now,
        };
        writer.push(frame, 0, flush_at, now);
    }

    /// Counts a stream that has begun, or ceased, to wait on the peer.
    #[inline(never)]
    pub(in crate::actors) fn count_waiting(&mut self, peer: PeerId, need: Need, waiting: bool) {
        let Some(mut writer) = self.writer(peer) else { return };
        let count = &mut writer.session.waiting[need as usize];
        *count = if waiting { *count + 1 } else { *count - 1 };
        writer.session.have_waits_changed = true;
        if !writer.session.watched || writer.session.owes_unsent() {
            writer.touch();
        }
    }

    /// Whether the peer needs the keys of `region`, and has not been given them.
    pub(in crate::actors) fn lacks_keys(&self, peer: PeerId, region: RegionId) -> bool {
        let known = self.all.get(peer).and_then(|session| session.regions.as_ref());
        region != RegionId::NONE && known.is_some_and(|known| !known.contains(&region))
    }

    /// Has the peer look at its session when the turn ends.
    pub(in crate::actors) fn touch(&mut self, peer: PeerId) {
        self.writer(peer).into_iter().for_each(|mut writer| writer.touch());
    }

    #[inline(always)]
    pub(in crate::actors) fn has_touched(&self) -> bool {
        !self.touched.is_empty()
    }

    /// The session is `None` if the peer is gone by now.
    #[inline(always)]
    pub(in crate::actors) fn next_touched(&mut self) -> Option<(PeerId, Option<&mut Session>)> {
        let peer = self.touched.pop()?;
        let mut session = self.all.get_mut(peer);
        session.iter_mut().for_each(|session| session.touched = false);
        Some((peer, session))
    }

    /// Has the peer looked at again when its channel has more room.
    #[cold]
    pub(in crate::actors) fn await_room(&mut self, peer: PeerId) {
        if let Some(channel) = self.all[peer].channel.as_mut().filter(|channel| !channel.is_starved) {
            channel.is_starved = true;
            channel.writer.await_room();
            self.starved.push(peer);
        }
    }
}
