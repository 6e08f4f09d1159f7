//! Traffic through the NCCL table, between two copies of a plugin.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Duration;

use crate::arena::Arena;
use crate::lockstep::{Tests, VISIT, Workload};
use crate::plugin::{Comm, HANDLE_BYTES, Plugin, Request, meet};
use crate::{ENDS, Result, clock};

/// How many messages are in flight, and how many receives each connection has posted. NCCL's proxy has as many steps.
const WINDOW: usize = 8;
/// Of a NIC of 400 Gbit/s.
const BYTES_PER_NANOSECOND: usize = 50;

pub(crate) fn open_ends(folder: &Path) -> Result<[Plugin; 2]> {
    let [sender, receiver] = ENDS.map(|end| Plugin::open(Some(&folder.join(end)), 0, "plugin"));
    Ok([sender?, receiver?])
}

/// Messages in one direction. Message `n` takes connection `n % connections`, and slot `n % WINDOW` of the arenas.
pub(crate) struct Flow<'a> {
    sender: &'a Plugin,
    receiver: &'a Plugin,
    /// The sending and the receiving end of each. All share two arenas.
    connections: Vec<(Comm, Comm)>,
    size: usize,
    sends: VecDeque<Request>,
    receives: VecDeque<Request>,
    posted: usize,
    arrived: usize,
}

impl<'a> Flow<'a> {
    pub(crate) fn connect(sender: &'a Plugin, receiver: &'a Plugin, connections: usize, size: usize) -> Result<Self> {
        let (source, target) = (Arena::new(size)?, Arena::new(size)?);
        let connect = |_| -> Result<_> {
            let mut handle = [0; HANDLE_BYTES];
            let listener = receiver.listen(&mut handle)?;
            let (outbound, inbound) =
                meet(|| sender.try_connect(&mut handle), || receiver.try_accept(&listener), || Ok(()))?;
            receiver.close_listener(listener)?;
            Ok((sender.register(outbound, source.clone())?, receiver.register(inbound, target.clone())?))
        };
        let connections = (0..connections).map(connect).collect::<Result<_>>()?;
        let (sends, receives) = Default::default();
        let mut flow = Self { sender, receiver, connections, size, sends, receives, posted: 0, arrived: 0 };
        flow.post_receives()?;
        Ok(flow)
    }

    /// Posts sends until `due` have been, and takes those that have completed.
    fn send(&mut self, due: usize, tests: &mut Tests) -> Result<()> {
        while self.posted < due && self.sends.len() < WINDOW {
            let (comm, slot) = (&self.connections[self.posted % self.connections.len()].0, self.posted % WINDOW);
            // SAFETY: the slot's last send has completed, and a message has room for the stamp.
            unsafe { stamp(comm, self.size, slot).write_unaligned(self.posted) };
            let Some(request) = self.sender.try_send(comm, self.size, slot)? else { break };
            self.sends.push_back(request);
            self.posted += 1;
            clock::advance(Duration::from_nanos((self.size / BYTES_PER_NANOSECOND) as u64));
        }
        while let Some(oldest) = self.sends.front()
            && tests.note(self.sender.test(oldest)?).is_some()
        {
            self.sends.pop_front();
        }
        clock::advance(VISIT);
        Ok(())
    }

    fn post_receives(&mut self) -> Result<()> {
        while self.receives.len() < WINDOW * self.connections.len() {
            let number = self.arrived + self.receives.len();
            let comm = &self.connections[number % self.connections.len()].1;
            let Some(request) = self.receiver.try_receive(comm, self.size, number % WINDOW)? else { break };
            self.receives.push_back(request);
        }
        Ok(())
    }

    /// Takes the messages that have come. With none on its way it still tests once, since the end may owe an ack.
    fn receive(&mut self, tests: &mut Tests) -> Result<u32> {
        let (before, due) = (self.arrived, self.posted.max(self.arrived + 1));
        while let Some(oldest) = self.receives.front().filter(|_| self.arrived < due)
            && let Some(size) = tests.note(self.receiver.test(oldest)?)
        {
            // SAFETY: the receive has completed, and no later message for its slot has been sent.
            let number = unsafe { stamp(&self.connections[0].1, self.size, self.arrived % WINDOW).read_unaligned() };
            if (usize::try_from(size)?, number) != (self.size, self.arrived) {
                return Err(format!("message {} arrived as number {number}, with {size} bytes", self.arrived).into());
            }
            self.receives.pop_front();
            self.arrived += 1;
        }
        clock::advance(VISIT);
        Ok((self.arrived - before) as u32)
    }
}

/// The last word of a message holds its number.
fn stamp(comm: &Comm, size: usize, slot: usize) -> *mut usize {
    comm.arena.address(size, slot).wrapping_add(size - size_of::<usize>()).cast()
}

/// A window of messages is kept in flight.
pub(crate) struct Stream<'a>(pub(crate) Flow<'a>);

impl Workload for Stream<'_> {
    fn step(&mut self, tests: &mut Tests) -> Result<u32> {
        self.0.post_receives()?;
        self.0.send(self.0.arrived + WINDOW, tests)?;
        self.0.receive(tests)
    }

    /// A stream keeps the rhythm of batches that it has fallen into, so every count starts from an empty window.
    fn warmed_up(&mut self) -> Result<()> {
        let (flow, tests) = (&mut self.0, &mut Tests::default());
        while flow.arrived < flow.posted || !flow.sends.is_empty() {
            flow.send(flow.posted, tests)?;
            flow.receive(tests)?;
        }
        flow.post_receives()?;
        flow.receive(tests).map(drop)
    }
}

/// Each message is answered before the next is sent.
pub(crate) struct PingPong<'a> {
    pub(crate) forth: Flow<'a>,
    pub(crate) back: Flow<'a>,
}

impl Workload for PingPong<'_> {
    /// An end replaces its receive as it answers.
    fn step(&mut self, tests: &mut Tests) -> Result<u32> {
        let Self { forth, back } = self;
        back.post_receives()?;
        forth.send(back.arrived + 1, tests)?;
        let pings = forth.receive(tests)?;
        forth.post_receives()?;
        back.send(forth.arrived, tests)?;
        Ok(pings + back.receive(tests)?)
    }
}

/// After the warm-up nothing is sent, and each test of the oldest receive counts as a message.
pub(crate) struct Idle<'a> {
    pub(crate) stream: Stream<'a>,
    pub(crate) quiet: bool,
}

impl Workload for Idle<'_> {
    fn step(&mut self, tests: &mut Tests) -> Result<u32> {
        if self.quiet { self.stream.0.receive(tests).map(|_| 1) } else { self.stream.step(tests) }
    }

    fn warmed_up(&mut self) -> Result<()> {
        self.quiet = true;
        self.stream.warmed_up()
    }
}
