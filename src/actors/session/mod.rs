//! A session turns packets that may be lost, repeated or overtaken into frames that are not.

mod channel;
mod outgoing;
mod table;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use rustc_hash::FxHashSet;

pub(super) use self::outgoing::{Packet, Way};
pub(super) use self::table::{PATIENCE, Sessions, Writer};

use self::channel::Channel;
use self::outgoing::{Outgoing, SpareBuffers};
use crate::actors::buffer::{Buffer, Pool};
use crate::actors::message::{Rails, TargetId};
use crate::actors::safeguard::Safeguard;
use crate::actors::time::Time;
use crate::fabric::Route;
use crate::hint::{expected, likely};
use crate::wire::{
    Frame, Header, Kind, PACKET_MEDIUM, PACKET_MIN, PACKET_WINDOW, PeerId, RailId, RegionId, StreamId, eager_credit,
};

/// How long an ack waits for a packet to ride on.
const ACK_DELAY: Duration = Duration::from_millis(2);
/// The longest frame that joins a part of a message, although that is longer than other packets may be.
const RIDER_MAX: usize = 64;
/// With this many packets not acked, no more are of the largest size. That bounds how long pings wait on a slow path.
const BACKLOG_LARGE: usize = 16;
/// With this many, small messages wait in their streams.
const BACKLOG_FULL: usize = 8 * PACKET_WINDOW as usize;
/// The most packets that may wait for a peer that answers pings and yet acks nothing.
const BACKLOG_MAX: usize = 1 << 16;

/// Why a stream waits on its peer. Only while one does is the peer pinged.
#[derive(Clone, Copy)]
pub(in crate::actors) enum Need {
    Connect,
    Send,
    Receive,
}

/// How packets pass while they take the control endpoint of the session's path. With it they need not visit the peer actor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::actors) struct Course {
    /// For a packet of frames, but for its numbers.
    pub(in crate::actors) header: Header,
    pub(in crate::actors) remote: RailId,
}

#[derive(Default)]
pub(in crate::actors) struct Session {
    /// Its peer keeps this up to date.
    pub(in crate::actors) course: Option<Course>,
    packet_max: usize,
    /// The longest packet that is one part of a message, and may take any path.
    pub(in crate::actors) part_max: usize,
    /// From the oldest that is not acked. The first `sent` are out, and the last grows until it is full or leaves.
    outgoing: Outgoing,
    sent: usize,
    acked: u64,
    /// The packets before this one hold something that ends a request or a stream, on either side.
    owed: u64,
    /// The same without the ends of streams: what a completed request at either end depends on.
    promised: u64,
    /// The senders that wait for room, oldest first.
    blocked: VecDeque<StreamId>,
    /// How long the peer has answered pings without acking. `None` until a pong finds a packet out.
    stuck_for: Option<Duration>,
    /// When an ack last made progress, and how often the packets have been repeated since.
    acked_at: Time,
    repeats: u32,
    received: u64,
    received_told: u64,
    /// Packets that overtook an earlier one. At most a window of them.
    early: BTreeMap<u64, Buffer>,
    /// When the frames or the ack that are waiting must leave.
    pub(in crate::actors) flush_at: Time,
    /// The earliest entry that it has among the peers' flush timers.
    pub(in crate::actors) timer_at: Time,
    /// Its peer is among those to look at on each tick.
    pub(in crate::actors) watched: bool,
    /// When a frame last went either way.
    pub(in crate::actors) used_at: Time,
    /// The streams that wait on the peer, by [`Need`].
    pub(in crate::actors) waiting: [usize; 3],
    /// One has begun or ceased to since the peer's last tick.
    pub(in crate::actors) have_waits_changed: bool,
    /// The regions whose keys the peer has been given. `None` while it has no use for keys.
    pub(in crate::actors) regions: Option<FxHashSet<RegionId>>,
    /// For a peer on this host, from when shared memory has been offered.
    pub(in crate::actors) channel: Option<Box<Channel>>,
    /// It is in the table's list of sessions to flush.
    touched: bool,
}

impl Session {
    pub(in crate::actors) fn new(now: Time) -> Self {
        Self { packet_max: PACKET_MIN, flush_at: Time::NEVER, timer_at: Time::NEVER, used_at: now, ..Self::default() }
    }

    pub(in crate::actors) fn is_waited_on(&self) -> bool {
        self.waiting[0] | self.waiting[1] | self.waiting[2] != 0
    }

    /// Whether a request, open or completed, would be lost with the peer.
    pub(in crate::actors) fn is_depended_on(&self) -> bool {
        self.is_waited_on() || self.may_lose_sends()
    }

    pub(in crate::actors) fn may_lose_sends(&self) -> bool {
        self.owed().is_some() || self.unread().is_some()
    }

    pub(in crate::actors) fn set_packet_max(&mut self, packet_max: usize) {
        self.packet_max = packet_max;
    }

    pub(in crate::actors) fn packet_max(&self) -> usize {
        self.packet_max
    }

    pub(in crate::actors) fn eager_max(&self) -> usize {
        self.packet_max - Header::LEN - Frame::LEN_MAX
    }

    pub(in crate::actors) fn eager_credit(&self) -> u64 {
        eager_credit(self.packet_max)
    }

    /// Queues a frame, and returns the room for the `payload` bytes that follow it.
    #[inline(always)]
    fn push(&mut self, frame: &Frame, payload: usize, spares: &mut SpareBuffers) -> &mut [u8] {
        let (count, len) = (self.outgoing.len(), frame.len() + payload);
        let fits = self.sent < count && {
            let grown = self.outgoing.newest().len() + len;
            grown <= PACKET_MIN || grown <= self.packet_max_now() || (len <= RIDER_MAX && self.is_part(grown))
        };
        let (end, packet) = match fits {
            true => (self.end(), self.outgoing.newest()),
            false => (self.end() + 1, self.outgoing.begin()),
        };
        match frame {
            Frame::Eager { .. } | Frame::Note { .. } | Frame::Sent { .. } | Frame::Got { .. } => {
                (self.owed, self.promised) = (end, end);
            }
            Frame::Close { .. } => self.owed = end,
            _ => {}
        }
        let (mut head, room) = packet.extend(len, spares).split_at_mut(frame.len());
        frame.encode(&mut head);
        room
    }

    /// Whether the newest packet is a part of a message, and still could be with `len` bytes.
    fn is_part(&mut self, len: usize) -> bool {
        self.outgoing.newest().way == Way::Any && len <= self.part_max
    }

    pub(in crate::actors) fn has_unsent(&self) -> bool {
        self.sent < self.outgoing.len()
    }

    pub(in crate::actors) fn owes_unsent(&self) -> bool {
        self.owed > self.acked + self.sent as u64
    }

    pub(in crate::actors) fn has_unacked(&self) -> bool {
        self.outgoing.len() > 0
    }

    pub(in crate::actors) fn unacked_for(&self, now: Time) -> Duration {
        self.outgoing.oldest().filter(|_| self.sent > 0).map_or(Duration::ZERO, |packet| now.since(packet.sent_at))
    }

    pub(in crate::actors) fn is_overflowing(&self) -> bool {
        self.outgoing.len() > BACKLOG_MAX
    }

    #[inline(always)]
    fn packet_max_now(&self) -> usize {
        if self.outgoing.len() < BACKLOG_LARGE { self.packet_max } else { self.packet_max.min(PACKET_MEDIUM) }
    }

    /// For a message of up to [`Self::eager_max`] bytes.
    #[inline(always)]
    pub(in crate::actors) fn has_room(&self, len: usize) -> bool {
        self.outgoing.len() < BACKLOG_LARGE
            || (self.outgoing.len() < BACKLOG_FULL && Header::LEN + Frame::LEN_MAX + len <= PACKET_MEDIUM)
    }

    pub(in crate::actors) fn block(&mut self, stream: StreamId) {
        self.blocked.push_back(stream);
    }

    pub(in crate::actors) fn has_blocked(&self) -> bool {
        !self.blocked.is_empty()
    }

    /// A sender that has waited for room. They go on only once there is plenty, since all are woken together.
    pub(in crate::actors) fn next_to_resume(&mut self) -> Option<StreamId> {
        (self.outgoing.len() <= BACKLOG_FULL / 2).then(|| self.blocked.pop_front()).flatten()
    }

    pub(in crate::actors) fn promised(&self) -> u64 {
        self.promised
    }

    /// The number of the next packet that will be begun.
    pub(in crate::actors) fn end(&self) -> u64 {
        self.acked + self.outgoing.len() as u64
    }

    /// What must be acked before this process may exit, if anything.
    pub(in crate::actors) fn owed(&self) -> Option<u64> {
        (self.owed > self.acked).then_some(self.owed)
    }

    pub(in crate::actors) fn acked(&self) -> u64 {
        self.acked
    }

    /// Lets the packet that the last frame went into take any path.
    pub(in crate::actors) fn spread_last(&mut self) {
        self.outgoing.newest().way = Way::Any;
    }

    /// The path of the oldest packet that is not acked, unless that is the session's own.
    pub(in crate::actors) fn path_of_oldest(&self) -> Option<usize> {
        if let Way::Spread(path) = self.outgoing.oldest()?.way { Some(path.into()) } else { None }
    }

    /// The next packet that the window lets out, and its number. It starts with room for its header.
    #[inline(always)]
    pub(in crate::actors) fn next_packet(&mut self, now: Time) -> Option<(u64, &mut Packet)> {
        if !self.has_unsent() || self.sent as u64 == PACKET_WINDOW {
            return None;
        }
        let (seq, packet) = (self.acked + self.sent as u64, self.outgoing.get(self.sent));
        self.sent += 1;
        packet.sent_at = now;
        Some((seq, packet))
    }

    /// Flushes, if that means one packet, which takes the course and which its rail takes now. Returns whether it has.
    #[inline(never)]
    pub(in crate::actors) fn flush_on_course(&mut self, peer: PeerId, rails: &mut impl Rails, now: Time) -> bool {
        let is_one = self.sent + 1 == self.outgoing.len() && (self.sent as u64) < PACKET_WINDOW;
        let Some(course) = expected(self.course.as_ref().filter(|_| is_one)) else { return false };
        let packet = self.outgoing.newest();
        packet.sent_at = now;
        if packet.way != Way::Control {
            return false;
        }
        Header { kind: Kind::Data, seq: self.acked + self.sent as u64, ack: self.received, ..course.header }
            .write_to(packet.bytes());
        let to = TargetId { peer, rail: course.remote, route: Some(Route::Control) };
        let is_sent = packet.try_send(course.header.rail, to, rails);
        if likely(is_sent) {
            self.sent += 1;
            self.flushed();
        }
        is_sent
    }

    /// Whether the oldest packet is lost or stuck, given that a ping that left at `ping_at` has been answered.
    /// Acks that still come show a queue and no loss, and `patience` doubles with each repeat, so that
    /// repeats cannot flood a slow path.
    pub(in crate::actors) fn is_overtaken(&self, ping_at: Time, patience: Duration) -> bool {
        let lead = |packet: &Packet| ping_at.since(packet.sent_at.max(self.acked_at));
        self.sent > 0
            && self.outgoing.oldest().is_some_and(|packet| lead(packet) > patience * (1 << self.repeats.min(3)))
    }

    /// Counts `span`, which ended with a pong. Returns the time without an ack, before and after.
    pub(in crate::actors) fn note_unacked(&mut self, span: Duration) -> Range<Duration> {
        let before = self.stuck_for;
        self.stuck_for = (self.sent > 0).then(|| before.map_or(Duration::ZERO, |before| before + span));
        before.unwrap_or_default()..self.stuck_for.unwrap_or_default()
    }

    /// Gives `send` every packet that is out, and its number.
    pub(in crate::actors) fn repeat(&mut self, now: Time, mut send: impl FnMut(u64, &mut [u8])) {
        self.repeats += u32::from(self.sent > 0);
        for index in 0..self.sent {
            let packet = self.outgoing.get(index);
            packet.take_back();
            (packet.sent_at, packet.way) = (now, Way::Control);
            send(self.acked + index as u64, packet.bytes());
        }
    }

    /// The ack for the header of a packet that is about to leave.
    pub(in crate::actors) fn ack(&self) -> u64 {
        self.received
    }

    /// Notes a flush. True if the peer has yet to hear the present ack.
    pub(in crate::actors) fn flushed(&mut self) -> bool {
        self.flush_at = Time::NEVER;
        std::mem::replace(&mut self.received_told, self.received) != self.received
    }

    /// Returns false if `ack` covers a packet that was never sent.
    #[inline(always)]
    pub(in crate::actors) fn take_ack(&mut self, ack: u64, now: Time) -> bool {
        if ack <= self.acked {
            return true;
        }
        let count = (ack - self.acked) as usize;
        if count > self.sent {
            return false;
        }
        if self.has_unsent() && (self.sent as u64 == PACKET_WINDOW || self.channel.is_some()) {
            self.flush_at = now;
        }
        self.outgoing.drop_oldest(count);
        (self.stuck_for, self.acked_at, self.repeats) = (None, now, 0);
        (self.sent, self.acked) = (self.sent - count, ack);
        true
    }

    /// Returns whether the packet's turn has come. Then ask [`Self::next_early`] for those after it.
    #[inline(always)]
    pub(in crate::actors) fn take_packet(&mut self, seq: u64, body: &[u8], now: Time, pool: &mut Pool) -> bool {
        if seq != self.received {
            return self.take_out_of_turn(seq, body, pool);
        }
        self.count(now);
        true
    }

    #[cold]
    fn take_out_of_turn(&mut self, seq: u64, body: &[u8], pool: &mut Pool) -> bool {
        match seq.checked_sub(self.received) {
            Some(..PACKET_WINDOW) => _ = self.early.insert(seq, pool.copy(body)),
            None if !Safeguard::DuplicateCheck.is_on() => return true,
            // A repeat needs no ack of its own: the pong that its sender waits for carries one.
            None | Some(_) => {}
        }
        false
    }

    pub(in crate::actors) fn has_early(&self) -> bool {
        !self.early.is_empty()
    }

    pub(in crate::actors) fn next_early(&mut self, now: Time) -> Option<Buffer> {
        self.early.remove(&self.received).inspect(|_| self.count(now))
    }

    #[inline(always)]
    fn count(&mut self, now: Time) {
        self.received += 1;
        self.used_at = now;
        let pressing = self.received - self.received_told >= PACKET_WINDOW / 4;
        self.flush_at = self.flush_at.min(if pressing { now } else { now.soon(ACK_DELAY) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Time = Time(0);

    /// A session with this many packets queued, each of one frame.
    fn with_packets(count: usize) -> Session {
        let (mut session, spares) = (Session::new(NOW), &mut SpareBuffers::default());
        let bytes = vec![0; session.eager_max()];
        let frame = Frame::Note { stream: Default::default(), len: bytes.len() as u32 };
        (0..count).for_each(|_| session.push(&frame, bytes.len(), spares).copy_from_slice(&bytes));
        session
    }

    #[test]
    fn packets_come_out_once_and_in_order_however_they_arrive() {
        let (mut session, pool, mut taken) = (Session::new(NOW), &mut Pool::default(), Vec::new());
        for seq in [2, 0, 0, 3, 2, 1, 3, 4 + PACKET_WINDOW] {
            if session.take_packet(seq, &[seq as u8], NOW, pool) {
                taken.push(seq as u8);
                taken.extend(std::iter::from_fn(|| session.next_early(NOW)).map(|body| body[0]));
            }
        }
        assert_eq!((taken, session.ack(), session.early.len()), (vec![0, 1, 2, 3], 4, 0));
    }

    #[test]
    fn a_full_window_holds_packets_back_until_an_ack() {
        let mut session = with_packets(PACKET_WINDOW as usize + 5);
        assert_eq!(std::iter::from_fn(|| session.next_packet(NOW).map(drop)).count() as u64, PACKET_WINDOW);
        session.flushed();
        assert!(session.take_ack(2, NOW) && session.flush_at == NOW);
        let numbers: Vec<_> = std::iter::from_fn(|| session.next_packet(NOW).map(|(seq, ..)| seq)).collect();
        assert_eq!(numbers, [PACKET_WINDOW, PACKET_WINDOW + 1]);
    }

    #[test]
    fn a_message_is_owed_and_repeated_until_it_is_acked() {
        let (mut session, mut repeated) = (with_packets(2), Vec::new());
        assert!(!session.take_ack(1, NOW), "nothing has left yet");
        while session.next_packet(NOW).is_some() {}
        assert!(session.take_ack(1, NOW) && session.is_depended_on());
        session.repeat(NOW, |seq, _| repeated.push(seq));
        assert_eq!(repeated, [1]);
        assert!(session.take_ack(2, NOW) && !session.is_depended_on());
    }
}
