//! Devices on a simulated network, and the event loop that stands in for their threads.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use arc_swap::ArcSwap;
use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use slog::{Drain, Level, Logger};

use crate::actors::{
    ActorSet, Call, DeviceMsg, GroupMsg, Identity, Job, Msg, Outgoing, ReceiverMsg, Reply, SenderMsg, Stats, Status,
    Surroundings,
};
use crate::config::Tunables;
use crate::executor::{Actors, Rest};
use crate::fabric::shared::Broker;
use crate::fabric::sim::{self, Keys, Profile, SharedNetwork, SimFabric};
use crate::fabric::{Abilities, Fabric};
use crate::memory::Kind;
use crate::request::{Promise, Slot};
use crate::wire::{Envelope, Incarnation, Process};

/// What a turn takes, so that time passes even for an actor set that is never idle.
const TURN: Duration = Duration::from_micros(1);

/// Prints the log, and the messages that come to each actor set from outside it.
static TRACE: LazyLock<bool> = LazyLock::new(|| std::env::var_os("MULTIRAIL_TEST_TRACE").is_some());

thread_local! {
    /// The provider that every node of this thread's simulations has, in place of a plain one.
    pub(crate) static PROFILE: Cell<Option<Profile>> = const { Cell::new(None) };
    /// All nodes but the third are on one host. Their channels are real, since memory and sockets take no time.
    pub(crate) static SHARES_MEMORY: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone, Debug)]
pub(crate) struct NodeSpec {
    /// Each rail's plane, and its rate in bytes per second.
    pub(crate) rails: Vec<(u8, f64)>,
    pub(crate) abilities: Abilities,
    pub(crate) keys: Keys,
    /// Each rail has an actor set of its own, as in the dedicated placement.
    pub(crate) apart: bool,
    pub(crate) tunables: Tunables,
}

impl NodeSpec {
    /// Rails that can do everything, each on a subnet of its own, unless [`PROFILE`] is set.
    pub(crate) fn plain(rates: &[f64]) -> Self {
        Self {
            rails: (0..).zip(rates.iter().copied()).collect(),
            abilities: PROFILE.get().map_or_else(sim::plain, Profile::abilities),
            keys: PROFILE.get().map(Profile::keys).unwrap_or_default(),
            apart: false,
            tunables: Tunables::default(),
        }
    }
}

struct Seat {
    actors: ActorSet<dyn Fabric>,
    mailbox: VecDeque<Msg>,
    wake_at: Option<Duration>,
    /// It has not gone to sleep, or a neighbour has woken it since.
    is_awake: bool,
}

pub(crate) struct Node {
    /// Empty once it has crashed or exited.
    seats: Vec<Seat>,
    pub(crate) identity: Identity,
    pub(crate) nics: Vec<usize>,
    has_accelerator: bool,
    pub(crate) paused_until: Duration,
}

pub(crate) struct Cluster {
    pub(crate) network: SharedNetwork,
    pub(crate) nodes: Vec<Node>,
    pub(crate) now: Duration,
    pub(crate) rng: Rng,
    /// The most that a thread may take to notice work.
    pub(crate) sloth: Duration,
    /// The lines logged at info level or above.
    pub(crate) log: Arc<Mutex<Vec<String>>>,
    /// By NIC: its node and seat.
    owners: Vec<(usize, usize)>,
    wakes: BinaryHeap<Reverse<(Duration, usize, usize)>>,
    /// Keeps its brokers from those of other runs.
    host: String,
}

impl Cluster {
    pub(crate) fn new(seed: u64) -> Self {
        let (nodes, now, sloth, log, owners, wakes) = Default::default();
        let host = format!("multirail-simulation-{}", fastrand::u64(..));
        Self {
            network: SharedNetwork::new(seed),
            nodes,
            now,
            rng: Rng::with_seed(!seed),
            sloth,
            log,
            owners,
            wakes,
            host,
        }
    }

    pub(crate) fn add_node(&mut self, spec: &NodeSpec) -> usize {
        let (index, first_nic) = (self.nodes.len(), self.owners.len());
        let mut rails = Vec::new();
        for (rail, &(plane, rate)) in spec.rails.iter().enumerate() {
            let fabric: Box<dyn Fabric> =
                Box::new(SimFabric::new(&self.network, plane, rate, spec.abilities, spec.keys));
            rails.push((format!("rail{rail}"), fabric));
            self.owners.push((index, if spec.apart { 1 + rail } else { 0 }));
        }
        let process = Process::new(format!("node{index}").as_bytes(), 1000 + index as u32);
        let incarnation = Incarnation(self.rng.u64(..).to_le_bytes());
        let identity = Identity::new(incarnation, process, &rails).unwrap();
        let host = if index == 2 { format!("{}-far", self.host) } else { self.host.clone() };
        let broker = SHARES_MEMORY.get().then(|| Broker::new(&host, incarnation).unwrap());
        let log = Logger::root(Recorder(self.log.clone(), index), slog::o!());
        let around = Surroundings { tunables: Arc::new(ArcSwap::from_pointee(spec.tunables)), log };
        let sets =
            ActorSet::build(&identity, rails.into_iter().map(|rail| rail.1).collect(), broker, spec.apart, &around);
        let seats = sets
            .into_iter()
            .map(|actors| Seat { actors, mailbox: VecDeque::new(), wake_at: None, is_awake: false })
            .collect();
        let nics = (first_nic..self.owners.len()).collect();
        self.nodes.push(Node {
            seats,
            identity,
            nics,
            has_accelerator: spec.abilities.accelerator,
            paused_until: Duration::ZERO,
        });
        index
    }

    /// Mostly an accelerator's memory, if the node's rails take that.
    pub(crate) fn kind_for(&mut self, node: usize) -> Kind {
        if self.nodes[node].has_accelerator && self.rng.u8(..3) > 0 { Kind::Cuda(0) } else { Kind::Host }
    }

    pub(crate) fn is_alive(&self, node: usize) -> bool {
        !self.nodes[node].seats.is_empty()
    }

    pub(crate) fn crash(&mut self, node: usize) {
        self.nodes[node].seats.iter_mut().for_each(|seat| seat.actors.halt());
        self.nodes[node].seats.clear();
    }

    pub(crate) fn send(&mut self, node: usize, msg: Msg) {
        self.send_to_seat(node, 0, msg);
    }

    pub(crate) fn ask<T: Default>(&mut self, node: usize, request: impl FnOnce(Promise<T>) -> DeviceMsg) -> Slot<T> {
        let slot = Slot::new();
        self.send(node, Msg::Device(request(slot.promise())));
        slot
    }

    /// For when no traffic needs tending meanwhile.
    pub(crate) fn call<T: Default>(&mut self, node: usize, request: impl FnOnce(Promise<T>) -> DeviceMsg) -> T {
        let slot = self.ask(node, request);
        let until = self.now + Duration::from_secs(600);
        while !slot.is_done() {
            assert!(self.step(until).is_some(), "node {node} did not answer a call");
        }
        slot.read(std::mem::take).unwrap()
    }

    pub(crate) fn count(&mut self, node: usize) -> Stats {
        self.call(node, DeviceMsg::Count)
    }

    fn send_to_seat(&mut self, node: usize, seat: usize, msg: Msg) {
        if let Some(place) = self.nodes[node].seats.get_mut(seat) {
            place.mailbox.push_back(msg);
            self.stir(node, seat);
        }
    }

    fn stir(&mut self, node: usize, seat: usize) {
        let at = self.now + self.sloth.mul_f64(self.rng.f64().powi(4));
        self.wake(node, seat, at);
    }

    /// Stirs the nodes that a neighbour has woken, as their threads' `poll` would.
    fn stir_woken(&mut self) {
        for node in 0..self.nodes.len() {
            let Some(Seat { actors, is_awake: false, .. }) = self.nodes[node].seats.first() else { continue };
            // SAFETY: the seat's broker keeps it open.
            let fd = unsafe { BorrowedFd::borrow_raw(actors.wait_fds().pop().flatten().unwrap()) };
            if poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1) {
                self.nodes[node].seats[0].is_awake = true;
                self.stir(node, 0);
            }
        }
    }

    fn wake(&mut self, node: usize, seat: usize, at: Duration) {
        if let Some(place) = self.nodes[node].seats.get_mut(seat).filter(|it| it.wake_at.is_none_or(|old| at < old)) {
            place.wake_at = Some(at);
            self.wakes.push(Reverse((at, node, seat)));
        }
    }

    /// Runs until some node has taken a turn, and returns it; or until `until`. An actor set gets a turn
    /// only for a message, an event or its own deadline, so a forgotten timer shows as a hang.
    pub(crate) fn step(&mut self, until: Duration) -> Option<usize> {
        loop {
            if SHARES_MEMORY.get() {
                self.stir_woken();
            }
            let network = self.network.clone();
            let mut net = network.lock();
            for nic in net.stirred.drain(..) {
                self.stir(self.owners[nic].0, self.owners[nic].1);
            }
            let wake = self.wakes.peek().map_or(Duration::MAX, |wake| wake.0.0);
            let arrival = net.next_arrival().unwrap_or(Duration::MAX);
            self.now = self.now.max(wake.min(arrival).min(until));
            net.now = self.now;
            if wake.min(arrival) > until {
                return None;
            } else if arrival <= wake {
                net.deliver_next();
                continue;
            }
            drop(net);
            let Reverse((at, node, seat)) = self.wakes.pop()?;
            let due = self.nodes[node].seats.get_mut(seat).and_then(|it| it.wake_at.take_if(|wake| *wake == at));
            if due.is_some() && self.now < self.nodes[node].paused_until {
                self.wake(node, seat, self.nodes[node].paused_until);
            } else if due.is_some() {
                self.turn(node, seat);
                return Some(node);
            }
        }
    }

    pub(crate) fn idle_for(&mut self, span: Duration) {
        let until = self.now + span;
        while self.step(until).is_some() {}
    }

    fn turn(&mut self, node: usize, seat: usize) {
        let is_alone = self.nodes[node].seats.len() == 1;
        let Seat { actors, mailbox, is_awake, .. } = &mut self.nodes[node].seats[seat];
        if *TRACE {
            mailbox.iter().for_each(|msg| eprintln!("{:?} node{node}: {msg:?}", self.now));
        }
        let (now, mut outgoing) = (self.now.as_nanos() as u64, Vec::new());
        let mut turn = |actors: &mut ActorSet<dyn Fabric>| actors.turn(now, &mut |to, msg| outgoing.push((to, msg)));
        // Half of the time, a node that has one thread is run as by a busy caller, who calls it where that is allowed.
        if is_alone && self.rng.bool() {
            let set_up = mailbox.iter().rposition(|msg| !is_request(msg)).map_or(0, |last| last + 1);
            mailbox.drain(..set_up).for_each(|msg| actors.post(msg));
            turn(actors);
            mailbox.drain(..).for_each(|msg| call(actors, msg));
            _ = actors.glance() && actors.turn_briefly();
        }
        mailbox.drain(..).for_each(|msg| actors.post(msg));
        turn(actors);
        let rest = actors.rest();
        *is_awake = rest == Rest::Busy;
        match rest {
            Rest::Busy => self.wake(node, seat, self.now + TURN),
            Rest::For(span) => self.wake(node, seat, self.now + span.max(TURN)),
            Rest::UntilWoken => {}
        }
        outgoing.into_iter().for_each(|(to, msg)| self.send_to_seat(node, to, msg));
    }

    pub(crate) fn logged(&self, text: &str) -> Vec<String> {
        self.log.lock().unwrap().iter().filter(|line| line.contains(text)).cloned().collect()
    }
}

fn is_request(msg: &Msg) -> bool {
    matches!(
        msg,
        Msg::Sender(_, SenderMsg::Send(_))
            | Msg::Receiver(_, ReceiverMsg::Receive(_))
            | Msg::Group(GroupMsg(_, Call::Send(_) | Call::Receive(_)))
    )
}

/// Does with a request what the fronts do.
fn call(actors: &mut ActorSet<dyn Fabric>, msg: Msg) {
    match msg {
        msg if !actors.takes_calls() => actors.post(msg),
        Msg::Sender(id, SenderMsg::Send(job)) => match (actors.send_small(id, job.tag, job.buffer.borrow()), job) {
            (Some(len), Job { buffer, reply: Reply::Caller(promise) | Reply::Counted(_, promise), .. }) => {
                promise.complete(Status { len, total: buffer.len(), ..Status::default() });
            }
            (_, job) => actors.send(id, || job),
        },
        Msg::Receiver(id, ReceiverMsg::Receive(job)) => actors.receive(id, || job),
        Msg::Group(GroupMsg(id, Call::Receive(receive))) => actors.receive_tagged(id, receive.pattern, || receive.loan),
        Msg::Group(GroupMsg(id, Call::Send(Outgoing { to, envelope, synchronous: false, loan })))
            if actors.send_tagged(id, to, envelope, loan.buffer.borrow()).is_some() =>
        {
            let (Envelope { source, tag, .. }, len) = (envelope, loan.buffer.len());
            loan.promise.complete(Status { source, tag, len, total: len });
        }
        msg => actors.post(msg),
    }
}

struct Recorder(Arc<Mutex<Vec<String>>>, usize);

impl Drain for Recorder {
    type Ok = ();
    type Err = slog::Never;

    fn log(&self, record: &slog::Record<'_>, _: &slog::OwnedKVList) -> Result<(), slog::Never> {
        if *TRACE {
            eprintln!("node{}: {}", self.1, record.msg());
        }
        if record.level().is_at_least(Level::Info) {
            self.0.lock().unwrap().push(format!("node{}: {}", self.1, record.msg()));
        }
        Ok(())
    }
}
