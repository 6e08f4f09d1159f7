//! The sessions of all peers, into which actors write their frames.
//!
//! Packets are the cost on tcp. Frames gather until the turn ends, and those that can wait a
//! little do, in the hope of sharing a packet.

use std::time::Duration;

use super::{Need, Payload, Session};

use crate::actors::buffer::Pool;
use crate::actors::peer_map::PeerMap;
use crate::actors::time::Time;
use crate::wire::{Frame, PeerId, RegionId};

/// Long enough for a caller who has just completed a receive to post the next, or to reply,
/// and for one who makes many connections to begin the next.
const PATIENCE: Duration = Duration::from_micros(30);
const FORGET_DELAY: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(in crate::actors) struct Sessions {
    pub(in crate::actors) all: PeerMap<Session>,
    pub(in crate::actors) pool: Pool,
    /// Those that may have something to send.
    touched: Vec<PeerId>,
}

impl Sessions {
    pub(in crate::actors) fn push(&mut self, peer: PeerId, frame: &Frame, now: Time) {
        let patient = match frame {
            Frame::Got { .. } | Frame::Connect { .. } | Frame::Accept { .. } => true,
            Frame::Offer { .. } | Frame::Confirm { .. } => true,
            // The first may ride on a reply. If a second comes before it has left, the sender is running short.
            Frame::Credit { .. } => self.all.get(peer).is_some_and(|session| !session.has_unsent()),
            _ => false,
        };
        self.push_with(peer, frame, Payload::Bytes(&[]), patient, now);
    }

    /// A `patient` frame waits a moment for company. Returns false if the peer is gone.
    #[inline(always)]
    pub(in crate::actors) fn push_with(
        &mut self,
        peer: PeerId,
        frame: &Frame,
        payload: Payload<'_>,
        patient: bool,
        now: Time,
    ) -> bool {
        let Some(session) = self.all.get_mut(peer) else { return false };
        let flush_at = match frame {
            Frame::Forget { .. } => now + FORGET_DELAY,
            _ if patient => now + PATIENCE,
            _ => now,
        };
        session.push(frame, payload, flush_at, &mut self.pool);
        session.used_at = now;
        touch(session, peer, &mut self.touched);
        true
    }

    /// Counts a stream that has begun, or ceased, to wait on the peer.
    #[inline]
    pub(in crate::actors) fn count_waiting(&mut self, peer: PeerId, need: Need, waiting: bool) {
        if let Some(session) = self.all.get_mut(peer) {
            let count = &mut session.waiting[need as usize];
            *count = if waiting { *count + 1 } else { *count - 1 };
            touch(session, peer, &mut self.touched);
        }
    }

    /// Whether a small message may be copied into the session. If the peer is gone it may be tried, and fails.
    #[inline]
    pub(in crate::actors) fn has_room(&self, peer: PeerId) -> bool {
        self.all.get(peer).is_none_or(Session::has_room)
    }

    /// Whether the peer needs the keys of `region`, and has not been given them.
    #[inline]
    pub(in crate::actors) fn lacks_keys(&self, peer: PeerId, region: RegionId) -> bool {
        self.all.get(peer).and_then(|session| session.regions.as_ref()).is_some_and(|known| !known.contains(&region))
    }

    /// Has the peer look at its session when the turn ends.
    #[inline]
    pub(in crate::actors) fn touch(&mut self, peer: PeerId) {
        self.all.get_mut(peer).into_iter().for_each(|session| touch(session, peer, &mut self.touched));
    }

    #[inline]
    pub(in crate::actors) fn has_touched(&self) -> bool {
        !self.touched.is_empty()
    }

    /// The peer may be gone by now.
    #[inline]
    pub(in crate::actors) fn next_touched(&mut self) -> Option<PeerId> {
        let peer = self.touched.pop()?;
        self.all.get_mut(peer).into_iter().for_each(|session| session.touched = false);
        Some(peer)
    }
}

#[inline(always)]
fn touch(session: &mut Session, peer: PeerId, touched: &mut Vec<PeerId>) {
    if !std::mem::replace(&mut session.touched, true) {
        touched.push(peer);
    }
}
