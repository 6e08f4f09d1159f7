//! The rail actor: the only one that touches a [`Fabric`].
//!
//! It posts packets and stripes, queues what the provider refuses (per target, so a dead peer
//! blocks no other), reports completions to their owners, and replaces endpoints.

mod ledger;
mod replace;
mod target;
mod writers;

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use slog::debug;

use self::ledger::{Ledger, Op, Owner};
use self::replace::Endpoints;
use self::target::{QueuedPacket, Retry, Target};
use self::writers::Acquaintance;
use crate::actors::context::Context;
use crate::actors::message::{Carrier, DeviceMsg, Msg, PathId, PeerMsg, RailMsg, SchedulerMsg, TargetId, Ticket};
use crate::actors::time::Time;
use crate::fabric::{Fabric, OpId, Operation, Refusal, Route};
use crate::memory::Slice;
use crate::wire::{Address, Header, PeerId, RailId, RegionId};

/// How often a quiet rail is polled while others share its thread. On tcp each poll is a system call.
const QUIET_POLL_PAUSE: Duration = Duration::from_micros(10);

/// Takes a rail's packets while they lie in the provider's buffers.
pub(super) trait PacketSink {
    fn take_packet(&mut self, rail: RailId, header: &Header, body: &[u8], cx: &mut Context<'_>);
}

/// Turns each packet into a message.
pub(super) struct Copies;

impl PacketSink for Copies {
    fn take_packet(&mut self, rail: RailId, header: &Header, body: &[u8], cx: &mut Context<'_>) {
        let copy = cx.local.sessions.pool.filled(|bytes| bytes.extend_from_slice(body));
        cx.send(Msg::Packet(rail, *header, copy));
    }
}

pub(super) struct Rail {
    fabric: Box<dyn Fabric>,
    ledger: Ledger,
    endpoints: Endpoints,
    /// Places in `ledger.targets`.
    index: FxHashMap<TargetId, usize>,
    /// The targets that have a queue.
    backed_up: Vec<usize>,
    /// What the inbound endpoint has yet to take.
    receives: VecDeque<OpId>,
    receive_retry: Retry,
    regions: FxHashSet<RegionId>,
    head: Vec<u8>,
    /// No other rail shares its thread.
    alone: bool,
    poll_at: Time,
    /// `None` if the provider takes writes from anyone.
    acquaintances: Option<FxHashMap<PeerId, Acquaintance>>,
}

impl Rail {
    pub(super) fn new(id: RailId, fabric: Box<dyn Fabric>, alone: bool) -> Self {
        Self {
            acquaintances: fabric.abilities().known_writers.then(FxHashMap::default),
            fabric,
            ledger: Ledger::new(id),
            endpoints: Endpoints::default(),
            index: FxHashMap::default(),
            backed_up: Vec::new(),
            receives: VecDeque::new(),
            receive_retry: Retry::default(),
            regions: FxHashSet::default(),
            head: Vec::new(),
            alone,
            poll_at: Time::default(),
        }
    }

    #[inline]
    pub(super) fn handle(&mut self, msg: RailMsg, cx: &mut Context<'_>) {
        match msg {
            RailMsg::Learn(id, address) => self.learn(id, &address, cx),
            RailMsg::Forget(id) => self.forget(id, cx),
            RailMsg::Packet(to, header, body) => {
                let Some(&at) = self.index.get(&to) else { return };
                let packet = QueuedPacket { header, body, since: cx.now };
                let is_next = to.route == Some(Route::Control) && self.ledger.targets[at].packets.is_empty();
                if !(is_next && self.send_packet(at, Route::Control, &packet, cx)) {
                    self.ledger.targets[at].queue_packet(packet);
                    self.start(at, cx);
                }
            }
            RailMsg::Knock(to) => self.knock(to, cx),
            RailMsg::RenewSpare => self.renew_spare(cx),
            RailMsg::Stripe { to, ticket, source, carrier } => self.queue_stripe(to, ticket, source, carrier, cx),
            RailMsg::Receive(awaited, target) if awaited.epoch == self.endpoints.epoch => {
                let operation = Operation::Receive { target, tag: awaited.tag };
                self.receives.push_back(self.ledger.add(Op { operation, owner: Owner::Receiver(awaited) }));
                self.post_receives(cx);
            }
            // The sender is about to learn that its stripe is void.
            RailMsg::Receive(..) => {}
            RailMsg::Read(errand, operation) => {
                let op = self.ledger.add(Op { operation, owner: Owner::Loopback(errand) });
                if self.endpoints.may_receive() {
                    self.receives.push_back(op);
                    self.post_receives(cx);
                } else {
                    self.ledger.finish(op, false, cx);
                }
            }
            RailMsg::Admit { peer, writer, life, address } => self.admit(peer, writer, life, &address, cx),
            RailMsg::Admitted(to, life) => self.admitted(to, life),
            RailMsg::Dismiss(peer) => self.dismiss(peer),
            RailMsg::Reset => self.reset_inbound(cx),
            RailMsg::Register(memory) => {
                let (region, result) = (memory.id(), self.fabric.register(&memory));
                self.regions.extend(result.is_ok().then_some(region));
                let key = result.map(|()| self.fabric.key(region));
                cx.tell_device(DeviceMsg::Registered { rail: self.ledger.rail, region, key });
            }
            RailMsg::Deregister(region, done) => {
                self.regions.remove(&region);
                self.fabric.deregister(region);
                done.keep(());
            }
            RailMsg::Sync(done) => done.keep(()),
            RailMsg::Report(promise) => self.ledger.add_traffic(promise),
        }
    }

    /// Reads the completion queue, then does whatever that or the time has made possible.
    #[inline]
    pub(super) fn poll(&mut self, packets: &mut impl PacketSink, cx: &mut Context<'_>) {
        if cx.now < self.ledger.lively_until || cx.now >= self.poll_at || self.ledger.has_operations() {
            let ledger = &mut self.ledger;
            self.fabric.poll(&mut |event| ledger.report(event, packets, cx));
            self.poll_at = cx.now + if self.alone { Duration::ZERO } else { QUIET_POLL_PAUSE };
        }
        self.tend_endpoints(cx);
        if !self.backed_up.is_empty() {
            let mut backed_up = std::mem::take(&mut self.backed_up);
            backed_up.retain(|&at| cx.now < self.ledger.targets[at].retry.at || !self.post_queue(at, cx));
            self.backed_up = backed_up;
        }
        if !self.receives.is_empty() && cx.now >= self.receive_retry.at {
            self.post_receives(cx);
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        let retries = self.backed_up.iter().map(|&at| self.ledger.targets[at].retry.at);
        let receives = (!self.receives.is_empty()).then_some(self.receive_retry.at);
        retries.chain(receives).fold(self.endpoints.deadline, Time::min)
    }

    pub(super) fn wait_fd(&self) -> Option<RawFd> {
        self.fabric.wait_fd()
    }

    pub(super) fn may_sleep(&mut self) -> bool {
        self.fabric.may_sleep()
    }

    fn learn(&mut self, id: TargetId, address: &Address, cx: &mut Context<'_>) {
        self.forget(id, cx);
        match self.fabric.resolve(address) {
            Ok(destination) => _ = self.index.insert(id, self.ledger.targets.insert(Target::new(id, destination))),
            // Its packets go unanswered and its stripes fail, so the path falls out of use.
            Err(error) => self.ledger.note_failure("an address was refused", error, cx),
        }
    }

    fn forget(&mut self, id: TargetId, cx: &mut Context<'_>) {
        let Some(at) = self.index.remove(&id) else { return };
        self.backed_up.retain(|&other| other != at);
        for op in std::mem::take(&mut self.ledger.targets[at].stripes) {
            self.ledger.finish(op, false, cx);
        }
        self.ledger.targets[at].doomed = Some(cx.now);
        self.endpoints.doomed.push(at);
        self.tend_endpoints(cx);
    }

    fn knock(&mut self, to: TargetId, cx: &mut Context<'_>) {
        let path = PathId { local: self.ledger.rail, remote: to.rail };
        match self.index.get(&to).map(|&at| self.fabric.is_refused(self.ledger.targets[at].destination)) {
            Some(Ok(true)) => cx.send(Msg::Peer(to.peer, PeerMsg::Refused(path))),
            Some(Err(error)) => self.ledger.note_failure("could not look for a peer", error, cx),
            Some(Ok(false)) | None => {}
        }
    }

    fn queue_stripe(&mut self, to: TargetId, ticket: Ticket, source: Slice, carrier: Carrier, cx: &mut Context<'_>) {
        let Some(&at) = self.index.get(&to) else {
            drop(source);
            return cx.tell_scheduler(SchedulerMsg::Returned { ticket, sent: false });
        };
        let to = self.ledger.targets[at].destination;
        let operation = match carrier {
            Carrier::Write(target, notice) => {
                Operation::Write { to, source, target, notice: notice.map(|it| it.to_bits()) }
            }
            Carrier::Tagged(tag) => Operation::Send { to, source, tag },
        };
        let op = self.ledger.add(Op { operation, owner: Owner::Scheduler { ticket, target: at } });
        self.ledger.targets[at].queue_stripe(op, cx.now);
        self.start(at, cx);
    }

    /// Posts what has just been queued, unless it has to wait its turn.
    fn start(&mut self, at: usize, cx: &mut Context<'_>) {
        let target = &self.ledger.targets[at];
        if target.packets.len() + target.stripes.len() == 1 && !self.post_queue(at, cx) {
            self.backed_up.push(at);
        }
    }

    /// Returns whether the target's queue is now empty.
    fn post_queue(&mut self, at: usize, cx: &mut Context<'_>) -> bool {
        let emptied = match self.ledger.targets[at].id.route {
            Some(route) => self.post_packets(at, route, cx),
            None => self.post_stripes(at, cx),
        };
        if !emptied {
            self.ledger.targets[at].retry.refused(cx.now);
        }
        emptied
    }

    fn post_packets(&mut self, at: usize, route: Route, cx: &mut Context<'_>) -> bool {
        match if route == Route::Spare { self.open_spare(cx.now) } else { Ok(()) } {
            Ok(()) => {}
            Err(Refusal::Again) => return false,
            Err(Refusal::Failed(error)) => {
                debug!(cx.log, "cannot open a spare endpoint: {error}");
                self.ledger.targets[at].packets.clear();
            }
        }
        while let Some(packet) = self.ledger.targets[at].packets.pop_front() {
            if cx.now.since(packet.since) < Target::PACKET_AGE_MAX && !self.send_packet(at, route, &packet, cx) {
                self.ledger.targets[at].packets.push_front(packet);
                return false;
            }
        }
        true
    }

    /// Returns false if it has to be tried again.
    #[inline]
    fn send_packet(&mut self, at: usize, route: Route, packet: &QueuedPacket, cx: &mut Context<'_>) -> bool {
        let (target, body) = (&mut self.ledger.targets[at], packet.body.as_deref().map_or(&[][..], Vec::as_slice));
        self.head.clear();
        packet.header.encode(&mut self.head);
        match self.fabric.send_packet(route, target.destination, &self.head, body) {
            Ok(()) => {
                target.retry.reset();
                self.ledger.traffic.packet_bytes_sent += (self.head.len() + body.len()) as u64;
            }
            Err(Refusal::Again) => return false,
            // The rail works without a spare endpoint, so what that lacks is no shortage.
            Err(Refusal::Failed(error)) if route == Route::Spare => debug!(cx.log, "a ping was lost: {error}"),
            Err(Refusal::Failed(error)) => self.ledger.note_failure("a packet was lost", error, cx),
        }
        true
    }

    fn post_stripes(&mut self, at: usize, cx: &mut Context<'_>) -> bool {
        while let Some(&op) = self.ledger.targets[at].stripes.front() {
            let may_send = self.endpoints.may_send() && self.is_admitted(self.ledger.targets[at].id);
            match may_send.then(|| self.fabric.post(op, self.ledger.operation(op))) {
                Some(Ok(())) => self.ledger.posted(at),
                None | Some(Err(Refusal::Again)) => return self.ledger.give_back_if_unconnected(at, cx),
                Some(Err(Refusal::Failed(error))) => {
                    self.ledger.note_failure("a stripe was refused", error, cx);
                    self.ledger.finish(op, false, cx);
                }
            }
            self.ledger.targets[at].stripes.pop_front();
        }
        true
    }

    fn post_receives(&mut self, cx: &mut Context<'_>) {
        while let Some(&op) = self.receives.front() {
            match self.fabric.post(op, self.ledger.operation(op)) {
                Ok(()) => self.ledger.receive_posted(op, cx),
                Err(Refusal::Again) => return self.receive_retry.refused(cx.now),
                Err(Refusal::Failed(error)) => {
                    self.ledger.note_failure("a receive or read was refused", error, cx);
                    self.ledger.finish(op, false, cx);
                }
            }
            self.receive_retry.reset();
            self.receives.pop_front();
        }
    }
}
