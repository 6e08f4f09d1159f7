//! One round of messages. Buffers are filled before its clock starts and checked after it stops.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use multirail::units::format_size;
use serde::{Deserialize, Serialize};

use super::arena;
use super::channel::{Channel, Message};
use super::plugin::{Comm, HANDLE_BYTES, Plugin, Request, meet};
use super::watchdog::Watchdog;
use crate::{Result, pattern};

/// The size of the reply that ends a stream.
const RECEIPT_BYTES: usize = 8;

/// The leader chooses and times the rounds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Leader,
    Follower,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Traffic {
    /// Each message is answered with one of the same size before the next is sent.
    PingPong,
    /// A window of messages is kept in flight, and only the last is answered.
    Stream,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Round {
    pub(super) traffic: Traffic,
    pub(super) size: usize,
    pub(super) count: usize,
}

/// A connection in each direction between the two processes.
pub(super) struct Link<'a> {
    plugin: Plugin,
    channel: &'a Channel,
    watchdog: &'a Watchdog,
    role: Role,
    window: usize,
    outbound: Lane,
    inbound: Lane,
}

/// One direction, and its part in the present round.
struct Lane {
    comm: Comm,
    /// The number of the round's first message. No two messages of a sweep, in either direction, share one.
    first: u64,
    size: usize,
    count: usize,
    done: usize,
    in_flight: VecDeque<Request>,
}

impl Lane {
    fn new(comm: Comm, sender: Role) -> Self {
        let first = if sender == Role::Leader { 0 } else { 1 << 62 };
        Self { comm, first, size: 0, count: 0, done: 0, in_flight: VecDeque::new() }
    }

    fn begin(&mut self, (size, count): (usize, usize)) {
        (self.first, self.size, self.count, self.done) = (self.first + self.count as u64, size, count, 0);
    }

    /// Visits each slot of the round with the number of its message, until `visit` finds something.
    fn find_in_slots<T>(&mut self, mut visit: impl FnMut(&mut [u8], u64) -> Option<T>) -> Option<T> {
        assert!(self.in_flight.is_empty(), "the plugin still has buffers");
        // SAFETY: nothing is in flight, as just checked.
        (0..self.count)
            .find_map(|index| visit(unsafe { self.comm.arena.slot(self.size, index) }, self.first + index as u64))
    }

    fn write_slots(&mut self, write: fn(&mut [u8], u64)) {
        self.find_in_slots(|slot, message| {
            write(slot, message);
            None::<()>
        });
    }

    /// Posts what the window allows of the first `limit` messages.
    fn post(
        &mut self,
        limit: usize,
        window: usize,
        post: impl Fn(&Comm, usize, usize) -> Result<Option<Request>>,
    ) -> Result<()> {
        while self.in_flight.len() < window && self.done + self.in_flight.len() < limit {
            let Some(request) = post(&self.comm, self.size, self.done + self.in_flight.len())? else { break };
            self.in_flight.push_back(request);
        }
        Ok(())
    }

    /// Tests the oldest request only, as NCCL does. Gives its size if it is done.
    fn reap(&mut self, plugin: &Plugin) -> Result<Option<i32>> {
        let Some(oldest) = self.in_flight.front() else { return Ok(None) };
        let size = plugin.test(oldest)?;
        if size.is_some() {
            self.in_flight.pop_front();
            self.done += 1;
        }
        Ok(size)
    }
}

impl<'a> Link<'a> {
    pub(super) fn connect(
        plugin: Plugin,
        channel: &'a Channel,
        watchdog: &'a Watchdog,
        role: Role,
        size_max: usize,
        window: usize,
    ) -> Result<Self> {
        if window > plugin.requests_max() {
            let (abi, most) = (plugin.abi, plugin.requests_max());
            return Err(format!("--window {window} is too large: ABI v{abi} allows {most} requests in flight").into());
        }
        watchdog.begin("swapping handles with the other process");
        let mut ours = [0; HANDLE_BYTES];
        let listener = plugin.listen(&mut ours)?;
        channel.send(&Message::Hello { plugin: plugin.name.clone(), handle: ours.into() })?;
        let (name, mut theirs) = channel.expect(|message| match message {
            Message::Hello { plugin, handle } => Some((plugin, <[u8; HANDLE_BYTES]>::try_from(handle).ok()?)),
            _ => None,
        })?;
        if name != plugin.name {
            return Err(channel.fault(format!("runs the plugin `{name}`, but this one runs `{}`", plugin.name)).into());
        }

        watchdog.begin("connecting through the plugin");
        let mut peer_connected = false;
        let heed = || {
            if channel.has_news() {
                let in_turn = !peer_connected;
                peer_connected =
                    channel.expect(|message| (in_turn && matches!(message, Message::Ready)).then_some(true))?;
            }
            Ok(())
        };
        let (outbound, inbound) = meet(|| plugin.try_connect(&mut theirs), || plugin.try_accept(&listener), heed)?;
        plugin.close_listener(listener)?;
        channel.send(&Message::Ready)?;
        if !peer_connected {
            channel.expect(|message| matches!(message, Message::Ready).then_some(()))?;
        }

        watchdog.begin("registering memory");
        let other = if role == Role::Leader { Role::Follower } else { Role::Leader };
        let outbound = Lane::new(plugin.register(outbound, arena::Arena::new(size_max)?)?, role);
        let inbound = Lane::new(plugin.register(inbound, arena::Arena::new(size_max)?)?, other);
        Ok(Self { plugin, channel, watchdog, role, window, outbound, inbound })
    }

    /// Runs a round as the leader. Adds the time of each round trip to `trips`, and gives the time of the whole.
    pub(super) fn lead(&mut self, round: Round, trips: &mut Vec<Duration>) -> Result<Duration> {
        self.channel.send(&Message::Round(round))?;
        self.prepare(round);
        trips.reserve(self.inbound.count);
        self.channel.expect(|message| matches!(message, Message::Ready).then_some(()))?;

        let start = Instant::now();
        let mut last = start;
        for reply in 1..=self.inbound.count {
            let sends = if round.traffic == Traffic::PingPong { reply } else { round.count };
            self.drive(sends, reply, |link| link.inbound.done == reply)?;
            let now = Instant::now();
            trips.push(now - std::mem::replace(&mut last, now));
        }
        self.drain()?;

        // The follower's checking would compete for memory and cores, so it waits until the clock has stopped.
        self.channel.send(&Message::Verify)?;
        self.verify()?;
        self.channel.expect(|message| matches!(message, Message::Verified).then_some(()))?;
        Ok(last - start)
    }

    /// Runs a round that the leader has announced.
    pub(super) fn follow(&mut self, round: Round) -> Result<()> {
        self.prepare(round);
        self.channel.send(&Message::Ready)?;
        if round.traffic == Traffic::PingPong {
            // Posting the next receive along with each reply keeps it off the path that is timed.
            for ping in 1..=round.count {
                self.drive(ping - 1, ping, |link| link.inbound.done == ping)?;
            }
        } else {
            self.drive(0, round.count, |link| link.inbound.done == round.count)?;
        }
        if !self.drain()? {
            self.channel.expect(|message| matches!(message, Message::Verify).then_some(()))?;
        }
        self.verify()?;
        self.channel.send(&Message::Verified)
    }

    pub(super) fn close(self) -> Result<()> {
        self.watchdog.begin("closing the plugin's connections");
        self.plugin.close(self.outbound.comm, self.inbound.comm)
    }

    fn prepare(&mut self, Round { traffic, size, count }: Round) {
        let what = if traffic == Traffic::PingPong { "latency" } else { "bandwidth" };
        self.watchdog.begin(format!("measuring {what} with messages of {}", format_size(size)));
        let forth = (size, count);
        let back = if traffic == Traffic::PingPong { forth } else { (size.min(RECEIPT_BYTES), 1) };
        let (outbound, inbound) = if self.role == Role::Leader { (forth, back) } else { (back, forth) };
        self.outbound.begin(outbound);
        self.outbound.write_slots(pattern::fill);
        self.inbound.begin(inbound);
        self.inbound.write_slots(pattern::spoil);
    }

    fn verify(&mut self) -> Result<()> {
        let size = format_size(self.inbound.size);
        match self.inbound.find_in_slots(|slot, message| pattern::first_wrong(slot, message)) {
            Some(offset) => {
                Err(format!("wrong data: a message of {size} differs from what was sent at byte {offset}").into())
            }
            None => Ok(()),
        }
    }

    /// Finishes the round's sends. Tells whether the leader's `Verify` came first, as it may when they complete late.
    fn drain(&mut self) -> Result<bool> {
        let mut overtaken = false;
        while self.outbound.done < self.outbound.count {
            if !self.step(self.outbound.count, 0)? && self.channel.has_news() {
                let in_turn = self.role == Role::Follower && !overtaken;
                overtaken =
                    self.channel.expect(|message| (in_turn && matches!(message, Message::Verify)).then_some(true))?;
            }
        }
        Ok(overtaken)
    }

    /// Works on the round's first `sends` sends and `receives` receives until `finished`.
    fn drive(&mut self, sends: usize, receives: usize, finished: impl Fn(&Self) -> bool) -> Result<()> {
        while !finished(self) {
            // In mid-round the peer has nothing to say but that it has failed.
            if !self.step(sends, receives)? && self.channel.has_news() {
                return self.channel.expect(|_| None);
            }
        }
        Ok(())
    }

    /// One pass like that of NCCL's proxy thread, which also yields when nothing moved. Tells whether something did.
    fn step(&mut self, sends: usize, receives: usize) -> Result<bool> {
        let plugin = &self.plugin;
        self.inbound.post(receives, self.window, |comm, size, index| plugin.try_receive(comm, size, index))?;
        self.outbound.post(sends, self.window, |comm, size, index| plugin.try_send(comm, size, index))?;
        let (sent, received) = (self.outbound.reap(plugin)?, self.inbound.reap(plugin)?);
        if let Some(size) = received.filter(|&size| usize::try_from(size) != Ok(self.inbound.size)) {
            return Err(format!("wrong size: a message of {} bytes was reported as {size}", self.inbound.size).into());
        }
        let moved = sent.is_some() || received.is_some();
        if moved {
            self.watchdog.moved()
        } else {
            std::thread::yield_now()
        }
        Ok(moved)
    }
}
