//! Who owns each operation of a rail, and so who hears of its completion.

use std::time::Duration;

use slab::Slab;
use slog::debug;

use super::PacketSink;
use super::target::Target;
use crate::actors::context::Context;
use crate::actors::message::{Awaited, DeviceMsg, LoopbackMsg, Msg, ReceiverMsg, SchedulerMsg, Ticket, WideNotice};
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::fabric::{Event, OpId, Operation};
use crate::slot::Promise;
use crate::telemetry::report::Activity;
use crate::wire::{BadPacket, Header, RailId};

const LIVELY_FOR: Duration = Duration::from_micros(500);

pub(super) struct Op {
    pub(super) operation: Operation,
    pub(super) owner: Owner,
}

#[derive(Clone, Copy)]
pub(super) enum Owner {
    Scheduler { ticket: Ticket, target: usize },
    Receiver(Awaited),
    Loopback(usize),
}

#[derive(Default)]
pub(super) struct Traffic {
    pub(super) packet_bytes_sent: u64,
    packet_bytes_received: u64,
    stripes_received: u64,
}

pub(super) struct Ledger {
    pub(super) rail: RailId,
    pub(super) targets: Slab<Target>,
    /// Outbound operations that the provider holds, for all targets.
    pub(super) posted: usize,
    pub(super) traffic: Traffic,
    /// It has had an event so lately that another is likely.
    pub(super) lively_until: Time,
    ops: Slab<Op>,
}

impl Ledger {
    pub(super) fn new(rail: RailId) -> Self {
        Self {
            rail,
            targets: Slab::new(),
            posted: 0,
            traffic: Traffic::default(),
            lively_until: Time::default(),
            ops: Slab::new(),
        }
    }

    pub(super) fn add_traffic(&self, report: Promise<Activity>) {
        report.keep_with(|activity| {
            let (rail, own) = (&mut activity.rails[self.rail.index()], &self.traffic);
            (rail.packet_bytes_sent, rail.packet_bytes_received) = (own.packet_bytes_sent, own.packet_bytes_received);
            rail.stripes_received += own.stripes_received;
            rail.answered = true;
        });
    }

    pub(super) fn has_operations(&self) -> bool {
        !self.ops.is_empty()
    }

    pub(super) fn add(&mut self, op: Op) -> OpId {
        OpId(self.ops.insert(op) as u32)
    }

    pub(super) fn operation(&self, op: OpId) -> &Operation {
        &self.ops[op.0 as usize].operation
    }

    pub(super) fn posted(&mut self, target: usize) {
        self.posted += 1;
        self.targets[target].posted += 1;
        self.targets[target].retry.reset();
    }

    /// Lets other rails have the writes that wait for a connection. Returns whether the target's queue is now empty.
    /// A tagged send has to stay, because its receive is posted on this path.
    pub(super) fn give_back_if_unconnected(&mut self, target: usize, cx: &mut Context<'_>) -> bool {
        let target = &mut self.targets[target];
        if target.is_unconnected(cx.now) {
            target.stripes.retain(|op| match self.ops[op.0 as usize] {
                Op { operation: Operation::Write { .. }, owner: Owner::Scheduler { ticket, .. } } => {
                    self.ops.remove(op.0 as usize);
                    cx.tell_scheduler(SchedulerMsg::Unposted(ticket));
                    false
                }
                _ => true,
            });
        }
        target.stripes.is_empty()
    }

    pub(super) fn receive_posted(&self, op: OpId, cx: &mut Context<'_>) {
        if let Owner::Receiver(awaited) = self.ops[op.0 as usize].owner {
            cx.send(Msg::Receiver(awaited.stripe.stream(), ReceiverMsg::Posted(self.rail, awaited)));
        }
    }

    #[inline]
    pub(super) fn report(&mut self, event: Event<'_>, packets: &mut impl PacketSink, cx: &mut Context<'_>) {
        self.lively_until = cx.now + LIVELY_FOR;
        match event {
            Event::Packet(packet) => match Header::decode(packet) {
                Ok((header, body)) => {
                    self.traffic.packet_bytes_received += packet.len() as u64;
                    packets.take_packet(self.rail, &header, body, cx);
                }
                Err(BadPacket::Damaged) => cx.tell_device(DeviceMsg::Stray),
                Err(BadPacket::Version(version)) => cx.tell_device(DeviceMsg::OtherVersion(version)),
            },
            Event::Landed(notice) => self.landed(WideNotice::from_bits(notice), cx),
            Event::Completed(op, result) => {
                if let Owner::Scheduler { target, .. } = self.ops[op.0 as usize].owner {
                    self.posted -= 1;
                    self.targets[target].posted -= 1;
                    self.targets[target].retry.reset();
                }
                if let Err(error) = &result {
                    debug!(cx.log, "an operation failed: {error}");
                }
                self.finish(op, result.is_ok(), cx);
            }
            // The session replaces a lost packet, and the writer of a broken stripe asks for a fence.
            Event::Fault(error) => self.note_failure("the provider reported", error, cx),
        }
    }

    /// Most failures are a peer's or the network's, and pings tell of those. A limit of this host is passed on.
    #[cold]
    pub(super) fn note_failure(&self, what: &str, error: Error, cx: &mut Context<'_>) {
        debug!(cx.log, "{what}: {error}");
        if error.kind() == ErrorKind::Limit {
            cx.tell_device(DeviceMsg::Shortage(self.rail, error));
        }
    }

    fn landed(&mut self, notice: WideNotice, cx: &mut Context<'_>) {
        self.traffic.stripes_received += 1;
        cx.send(Msg::Receiver(notice.stripe.stream(), ReceiverMsg::Landed(notice, self.rail)));
    }

    /// Drops the operation's slice, and only then tells its owner.
    pub(super) fn finish(&mut self, op: OpId, succeeded: bool, cx: &mut Context<'_>) {
        let owner = self.ops.remove(op.0 as usize).owner;
        match owner {
            Owner::Scheduler { ticket, .. } => cx.tell_scheduler(SchedulerMsg::Returned { ticket, sent: succeeded }),
            Owner::Receiver(awaited) if succeeded => self.landed(WideNotice::of(awaited.stripe), cx),
            Owner::Receiver(awaited) => cx.tell_device(DeviceMsg::ReceiveFailed(self.rail, awaited.epoch)),
            Owner::Loopback(errand) => {
                cx.send(Msg::Loopback(LoopbackMsg::Returned { errand, rail: self.rail, succeeded }))
            }
        }
    }
}
