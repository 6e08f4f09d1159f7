//! When frames leave, and waiting for them to have arrived.
//!
//! Packets are the cost on tcp. Frames gather until the turn ends, and those that can wait a
//! little do, in the hope of sharing a packet.

use std::cmp::Reverse;
use std::time::Duration;

use slog::warn;

use super::Device;
use super::path::Health;
use super::session::Payload;
use crate::actors::rail::RailMsg;
use crate::actors::stream::Remote;
use crate::actors::{Context, Job, Time};
use crate::error::{Error, ErrorKind};
use crate::slot::Promise;
use crate::wire::{Frame, Kind, PeerId};

/// Long enough for a caller who has just completed a receive to post the next, or to reply,
/// and for one who makes many connections to begin the next.
const PATIENCE: Duration = Duration::from_micros(30);
const FORGET_DELAY: Duration = Duration::from_millis(2);

const UNACKED: &str = "has not acknowledged the last messages; they may be lost";

/// A caller who waits for a peer's ack.
pub(super) struct Linger {
    peer: PeerId,
    owed: u64,
    until: Time,
    done: Promise<()>,
}

impl Device {
    pub(super) fn push(&mut self, peer: PeerId, frame: &Frame, cx: &mut Context<'_>) {
        let patient = match frame {
            Frame::Got { .. } | Frame::Connect { .. } | Frame::Accept { .. } => true,
            Frame::Offer { .. } | Frame::Confirm { .. } => true,
            // The first may ride on a reply. If a second comes before it has left, the sender is running short.
            Frame::Credit { .. } => self.peers.get(&peer).is_some_and(|peer| !peer.session.has_unsent()),
            _ => false,
        };
        self.push_with(peer, frame, Payload::Bytes(&[]), patient, cx);
    }

    /// Sends to every peer that has a session.
    pub(super) fn broadcast(&mut self, frame: &Frame, cx: &mut Context<'_>) {
        let bound: Vec<_> = self.peers.values().filter(|peer| peer.bound.is_some()).map(|peer| peer.id).collect();
        bound.into_iter().for_each(|peer| self.push(peer, frame, cx));
    }

    /// The send is complete once it has been copied: the session keeps the copy until it is acked.
    pub(in crate::actors) fn push_eager(&mut self, to: Remote, floor: u64, job: Job, cx: &mut Context<'_>) {
        let frame = Frame::Eager { stream: to.stream, tag: job.tag, floor, len: job.buffer.len() as u16 };
        match self.push_with(to.peer, &frame, Payload::User(&job.buffer), false, cx) {
            true => job.sent(cx),
            false => job.fail(&Error::new(ErrorKind::PeerLost, "the peer was lost as the send began"), cx),
        }
    }

    /// Returns false if the peer is gone.
    pub(super) fn push_with(
        &mut self,
        id: PeerId,
        frame: &Frame,
        payload: Payload<'_>,
        patient: bool,
        cx: &mut Context<'_>,
    ) -> bool {
        let Some(peer) = self.peers.get_mut(&id) else { return false };
        let delay = match frame {
            Frame::Forget { .. } => FORGET_DELAY,
            _ if patient => PATIENCE,
            _ => Duration::ZERO,
        };
        peer.session.push(frame, payload, cx.now + delay, &mut self.pool);
        peer.used_at = cx.now;
        if !peer.watched {
            self.watch(id, cx);
        }
        self.touch(id);
        true
    }

    pub(super) fn touch(&mut self, peer: PeerId) {
        if self.touched.last() != Some(&peer) {
            self.touched.push(peer);
        }
    }

    pub(in crate::actors) fn has_output(&self) -> bool {
        !self.touched.is_empty() || !self.to_linger.is_empty()
    }

    /// Sends what is due. Called when every message has been handled.
    pub(in crate::actors) fn flush(&mut self, cx: &mut Context<'_>) {
        // Only now has every send and close that came before these reached its session.
        while let Some((peer, done)) = self.to_linger.pop() {
            peer.map_or_else(|| self.watched.clone(), |peer| vec![peer])
                .into_iter()
                .for_each(|id| self.linger(id, &done, cx));
            done.keep(());
        }
        for &id in &self.touched {
            let Some(peer) = self.peers.get_mut(&id) else { continue };
            // With no request left, the caller may not come back to send what is put off.
            if peer.session.flush_at <= cx.now || (peer.waiting == 0 && peer.session.owes_unsent()) {
                peer.flush(&self.own, cx);
            } else if peer.session.flush_at < peer.timer_at {
                peer.timer_at = peer.session.flush_at;
                self.flush_timers.push(Reverse((peer.timer_at, id)));
            }
        }
        self.touched.clear();
    }

    pub(super) fn fire_flush_timers(&mut self, now: Time) {
        while let Some(&Reverse((at, id))) = self.flush_timers.peek().filter(|timer| timer.0.0 <= now) {
            self.flush_timers.pop();
            if let Some(peer) = self.peers.get_mut(&id).filter(|peer| peer.timer_at == at) {
                peer.timer_at = Time::NEVER;
                self.touch(id);
            }
        }
    }

    /// Holds `done` back until the peer has acked what completed requests depend on. The time that
    /// the peer has been silent counts, so closing many streams to a dead one waits only once.
    fn linger(&mut self, id: PeerId, done: &Promise<()>, cx: &mut Context<'_>) {
        let Some(peer) = self.peers.get(&id) else { return };
        let left = cx.tunables.linger.saturating_sub(peer.silent_for);
        match peer.session.owed() {
            Some(_) if left.is_zero() => done.split().fail(peer.error(&self.own, UNACKED)),
            Some(owed) => self.lingers.push(Linger { peer: id, owed, until: cx.now + left, done: done.split() }),
            None => {}
        }
    }

    /// A peer that is owed something is watched, so a tick comes to end a wait that runs out.
    pub(super) fn end_lingers(&mut self, cx: &mut Context<'_>) {
        let acked =
            |linger: &Linger| self.peers.get(&linger.peer).is_none_or(|peer| peer.session.acked() >= linger.owed);
        for linger in self.lingers.extract_if(.., |linger| acked(linger) || cx.now >= linger.until) {
            if acked(&linger) {
                linger.done.keep(());
            } else {
                let error = self.peers[&linger.peer].error(&self.own, UNACKED);
                warn!(cx.log, "{error}");
                linger.done.fail(error);
            }
        }
    }

    pub(super) fn fail_lingers(&mut self, peer: PeerId, error: &Error) {
        self.lingers.extract_if(.., |linger| linger.peer == peer).for_each(|linger| linger.done.fail(error.clone()));
    }

    pub(super) fn bid_farewell(&mut self, done: Promise<()>, cx: &mut Context<'_>) {
        for peer in self.peers.values_mut() {
            peer.flush(&self.own, cx);
            for path in 0..peer.paths.len() {
                if peer.paths[path].health == Health::Up {
                    peer.emit(path, peer.paths[path].route, peer.header(&self.own, Kind::Exited, path), None, cx);
                }
            }
        }
        self.own.rail_ids().for_each(|rail| cx.tell_rail(rail, RailMsg::Sync(done.split())));
        done.keep(());
    }
}
