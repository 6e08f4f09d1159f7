//! A session turns packets that may be lost, repeated or overtaken into frames that are not.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::actors::buffer::{Buffer, Chunk, Pool};
use crate::actors::{Safeguard, Time};
use crate::memory::Slice;
use crate::wire::{Frame, Header, PACKET_MIN, PACKET_WINDOW};

/// How long an ack waits for a packet to ride on.
const ACK_DELAY: Duration = Duration::from_millis(2);
/// The most packets that may wait for a peer that is not taking them.
const BACKLOG_MAX: usize = 1 << 16;

/// The bytes that follow a frame.
#[derive(Clone, Copy)]
pub(super) enum Payload<'a> {
    Bytes(&'a [u8]),
    User(&'a Slice),
}

struct Outgoing {
    body: Buffer,
    sent_at: Time,
}

pub(super) struct Session {
    body_max: usize,
    /// From the oldest that is not acked. The first `sent` are out.
    outgoing: VecDeque<Outgoing>,
    /// The bytes of the last of them, until it is full or leaves. Empty if none is growing.
    growing: Vec<u8>,
    sent: usize,
    acked: u64,
    /// The packets before this one hold something that ends a request or a stream, on either side.
    owed: u64,
    /// How long the peer has answered pings without acking. `None` until a pong finds a packet out.
    stuck_for: Option<Duration>,
    received: u64,
    received_told: u64,
    /// Packets that overtook an earlier one. At most a window of them.
    early: BTreeMap<u64, Chunk>,
    /// When the frames or the ack that are waiting must leave.
    pub(super) flush_at: Time,
}

impl Session {
    pub(super) fn new() -> Self {
        let (outgoing, growing, sent, acked, owed, stuck_for, received, received_told, early) = Default::default();
        let (body_max, flush_at) = (PACKET_MIN - Header::LEN_MAX, Time::NEVER);
        Self { body_max, outgoing, growing, sent, acked, owed, stuck_for, received, received_told, early, flush_at }
    }

    pub(super) fn set_packet_max(&mut self, packet_max: usize) {
        self.body_max = packet_max - Header::LEN_MAX;
    }

    pub(super) fn eager_max(&self) -> usize {
        self.body_max - Frame::LEN_MAX
    }

    /// Queues a frame, and its payload. They leave by `flush_at`.
    pub(super) fn push(&mut self, frame: &Frame, payload: Payload<'_>, flush_at: Time, pool: &mut Pool) {
        let len_max = Frame::LEN_MAX
            + match payload {
                Payload::Bytes(bytes) => bytes.len(),
                Payload::User(slice) => slice.len(),
            };
        if self.growing.is_empty() || self.growing.len() + len_max > self.body_max {
            self.seal();
            let body;
            (body, self.growing) = pool.take_apart();
            self.outgoing.push_back(Outgoing { body, sent_at: Time::NEVER });
        }
        let body = &mut self.growing;
        frame.encode(body);
        match payload {
            Payload::Bytes(bytes) => body.extend_from_slice(bytes),
            Payload::User(slice) => slice.append_to(body),
        }
        if matches!(
            frame,
            Frame::Eager { .. } | Frame::Note { .. } | Frame::Close { .. } | Frame::Sent { .. } | Frame::Got { .. }
        ) {
            self.owed = self.acked + self.outgoing.len() as u64;
        }
        self.flush_at = self.flush_at.min(flush_at);
    }

    fn seal(&mut self) {
        if let Some(last) = self.outgoing.back_mut().filter(|_| !self.growing.is_empty()) {
            std::mem::swap(Arc::make_mut(&mut last.body), &mut self.growing);
        }
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.sent < self.outgoing.len()
    }

    pub(super) fn owes_unsent(&self) -> bool {
        self.owed > self.acked + self.sent as u64
    }

    pub(super) fn has_unacked(&self) -> bool {
        !self.outgoing.is_empty()
    }

    pub(super) fn is_overflowing(&self) -> bool {
        self.outgoing.len() > BACKLOG_MAX
    }

    /// What must be acked before this process may exit, if anything.
    pub(super) fn owed(&self) -> Option<u64> {
        (self.owed > self.acked).then_some(self.owed)
    }

    pub(super) fn acked(&self) -> u64 {
        self.acked
    }

    /// The next packet that the window lets out, and its number.
    pub(super) fn next_packet(&mut self, now: Time) -> Option<(u64, Buffer)> {
        if !self.has_unsent() || self.sent as u64 == PACKET_WINDOW {
            return None;
        } else if self.sent + 1 == self.outgoing.len() {
            self.seal();
        }
        let packet = &mut self.outgoing[self.sent];
        packet.sent_at = now;
        self.sent += 1;
        Some((self.acked + self.sent as u64 - 1, packet.body.clone()))
    }

    /// When the oldest packet that is not acked last left.
    pub(super) fn oldest_sent_at(&self) -> Time {
        self.outgoing.front().map_or(Time::NEVER, |packet| packet.sent_at)
    }

    /// Counts `span`, which ended with a pong. Returns the time without an ack, before and after.
    pub(super) fn note_unacked(&mut self, span: Duration) -> Range<Duration> {
        let before = self.stuck_for;
        self.stuck_for = (self.sent > 0).then(|| before.map_or(Duration::ZERO, |before| before + span));
        before.unwrap_or_default()..self.stuck_for.unwrap_or_default()
    }

    /// Every packet that is out, to be sent again.
    pub(super) fn repeat(&mut self, now: Time) -> Vec<(u64, Buffer)> {
        let out = self.outgoing.iter_mut().take(self.sent);
        let stamped = out.map(|packet| {
            packet.sent_at = now;
            packet.body.clone()
        });
        (self.acked..).zip(stamped).collect()
    }

    /// The ack for the header of a packet that is about to leave.
    pub(super) fn ack(&self) -> u64 {
        self.received
    }

    /// Notes a flush. True if the peer has yet to hear the present ack.
    pub(super) fn flushed(&mut self) -> bool {
        self.flush_at = Time::NEVER;
        std::mem::replace(&mut self.received_told, self.received) != self.received
    }

    /// Returns false if `ack` covers a packet that was never sent.
    pub(super) fn take_ack(&mut self, ack: u64, now: Time, pool: &mut Pool) -> bool {
        let count = ack.saturating_sub(self.acked) as usize;
        if count > self.sent {
            return false;
        }
        if count > 0 && self.sent as u64 == PACKET_WINDOW && self.has_unsent() {
            self.flush_at = now;
        }
        (0..count).map_while(|_| self.outgoing.pop_front()).for_each(|packet| pool.give(packet.body));
        self.stuck_for.take_if(|_| count > 0);
        self.sent -= count;
        self.acked += count as u64;
        true
    }

    /// Returns the packet if its turn has come. Then ask [`Self::next_early`] for those after it.
    pub(super) fn take_packet(&mut self, seq: u64, body: Chunk, now: Time) -> Option<Chunk> {
        match seq.checked_sub(self.received) {
            Some(0) => return Some(self.count(body, now)),
            Some(1..PACKET_WINDOW) => _ = self.early.insert(seq, body),
            None if !Safeguard::DuplicateCheck.is_on() => return Some(body),
            // A repeat needs no ack of its own: the pong that its sender waits for carries one.
            None | Some(_) => {}
        }
        None
    }

    pub(super) fn has_early(&self) -> bool {
        !self.early.is_empty()
    }

    pub(super) fn next_early(&mut self, now: Time) -> Option<Chunk> {
        let body = self.early.remove(&self.received)?;
        Some(self.count(body, now))
    }

    fn count(&mut self, body: Chunk, now: Time) -> Chunk {
        self.received += 1;
        let pressing = self.received - self.received_told >= PACKET_WINDOW / 4;
        self.flush_at = self.flush_at.min(if pressing { now } else { now + ACK_DELAY });
        body
    }
}
