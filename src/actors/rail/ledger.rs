//! Who owns each operation of a rail, and so who hears of its completion.

use std::time::Duration;

use slab::Slab;
use slog::debug;

use super::target::Target;
use crate::actors::context::Context;
use crate::actors::message::{Awaited, DeviceMsg, LoopbackMsg, Msg, Owners, Queue, SchedulerMsg, Ticket, WideNotice};
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Event, OpId, Operation, Refusal};
use crate::request::Promise;
use crate::table::Table;
use crate::telemetry::report::Activity;
use crate::wire::{BadPacket, Header, RailId};

pub(super) const LIVELY_FOR: Duration = Duration::from_micros(500);

#[derive(Clone, Copy)]
pub(super) enum Owner {
    Scheduler { ticket: Ticket, target: usize },
    Receiver(Awaited),
    Loopback(usize),
}

impl Default for Owner {
    fn default() -> Self {
        Self::Loopback(0)
    }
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
    /// When it last had an event.
    heard_at: Time,
    /// Of the operations that the provider holds, by id.
    owners: Table<Owner>,
}

impl Ledger {
    pub(super) fn new(rail: RailId) -> Self {
        Self {
            rail,
            targets: Slab::new(),
            posted: 0,
            traffic: Traffic::default(),
            heard_at: Time::default(),
            owners: Table::default(),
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

    #[inline(always)]
    pub(super) fn has_operations(&self) -> bool {
        self.owners.len() > 0
    }

    /// Whether it has had an event so lately that another is likely.
    pub(super) fn is_lively(&self, cx: &Context) -> bool {
        cx.now < self.heard_at.max(cx.spread_at) + LIVELY_FOR
    }

    /// Has `post` hand an operation to the provider, under the id that it is given.
    #[inline(always)]
    pub(super) fn post(&mut self, owner: Owner, post: impl FnOnce(OpId) -> Result<(), Refusal>) -> Result<(), Refusal> {
        post_for(&mut self.owners, owner, post)
    }

    /// The same for a stripe to the target at this place.
    #[inline(always)]
    pub(super) fn post_stripe(
        &mut self,
        at: usize,
        ticket: Ticket,
        post: impl FnOnce(OpId) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let target = &mut self.targets[at];
        post_for(&mut self.owners, Owner::Scheduler { ticket, target: at }, post)?;
        (self.posted, target.posted) = (self.posted + 1, target.posted + 1);
        target.retry.reset();
        Ok(())
    }

    /// Lets other rails have the writes that wait for a connection. Returns whether the target's queue is now empty.
    /// A tagged send has to stay, because its receive is posted on this path.
    pub(super) fn give_back_if_unconnected(&mut self, target: usize, cx: &mut Context) -> bool {
        let target = &mut self.targets[target];
        if target.is_unconnected(cx.now) {
            target.stripes.retain(|(operation, ticket)| {
                let is_write = matches!(operation, Operation::Write { .. });
                if is_write {
                    cx.tell_scheduler(SchedulerMsg::Unposted(*ticket));
                }
                !is_write
            });
        }
        target.stripes.is_empty()
    }

    /// What a fabric gives its events to.
    #[inline(always)]
    pub(super) fn reporter(&mut self, owners: &mut impl Owners, cx: &mut Context) -> impl FnMut(Event<'_>) {
        #[inline(always)]
        move |event| self.report(event, owners, cx)
    }

    #[inline(always)]
    fn report(&mut self, event: Event<'_>, owners: &mut impl Owners, cx: &mut Context) {
        (self.heard_at, cx.heard) = (cx.now, true);
        match event {
            Event::Packet(packet) => self.take_packet(packet, owners, cx),
            Event::Landed(notice) => self.landed(notice, owners, cx),
            Event::Completed(op, result) => self.completed(op, result, owners, cx),
            // The session replaces a lost packet, and the writer of a broken stripe asks for a fence.
            Event::Fault(error) => self.note_failure("the provider reported", error, cx),
        }
    }

    #[inline(never)]
    fn take_packet(&mut self, packet: &[u8], owners: &mut impl Owners, cx: &mut Context) {
        match Header::decode(packet) {
            Ok((header, body)) => {
                self.traffic.packet_bytes_received += packet.len() as u64;
                owners.take_packet(self.rail, header, body, cx);
            }
            Err(BadPacket::Damaged) => cx.tell_device(DeviceMsg::Stray),
            Err(BadPacket::Version(version)) => cx.tell_device(DeviceMsg::OtherVersion(version)),
        }
    }

    #[inline(always)]
    fn completed(&mut self, op: OpId, result: Result<()>, owners: &mut impl Owners, cx: &mut Context) {
        let owner = self.owners.remove(op.0 as usize);
        if let Owner::Scheduler { target, ticket } = *owner {
            let target = &mut self.targets[target];
            (self.posted, target.posted) = (self.posted - 1, target.posted - 1);
            target.retry.reset();
            if result.is_ok() {
                return owners.returned(ticket, true, cx);
            }
        }
        let owner = *owner;
        self.end_otherwise(owner, result, owners, cx);
    }

    #[inline(never)]
    fn end_otherwise(&mut self, owner: Owner, result: Result<()>, owners: &mut impl Owners, cx: &mut Context) {
        match result {
            Ok(()) => self.tell_owner(owner, true, owners, cx),
            Err(error) => {
                debug!(cx.log, "an operation failed: {error}");
                self.fail(owner, cx);
            }
        }
    }

    /// Most failures are a peer's or the network's, and pings tell of those. A limit of this host is passed on.
    #[cold]
    pub(super) fn note_failure(&self, what: &str, error: Error, cx: &mut Context) {
        debug!(cx.log, "{what}: {error}");
        if error.kind() == ErrorKind::Limit {
            cx.tell_device(DeviceMsg::Shortage(self.rail, error));
        }
    }

    #[inline(never)]
    fn landed(&mut self, notice: u64, owners: &mut impl Owners, cx: &mut Context) {
        let notice = WideNotice::from_bits(notice);
        self.traffic.stripes_received += 1 + u64::from(notice.joined);
        owners.landed(notice, self.rail, cx);
    }

    /// The owner hears of it later in the turn, by when the operation's slice has been dropped.
    #[cold]
    pub(super) fn fail(&mut self, owner: Owner, cx: &mut Context) {
        self.tell_owner(owner, false, &mut Queue, cx);
    }

    #[inline(always)]
    fn tell_owner(&mut self, owner: Owner, succeeded: bool, owners: &mut impl Owners, cx: &mut Context) {
        match owner {
            Owner::Scheduler { ticket, .. } => owners.returned(ticket, succeeded, cx),
            Owner::Receiver(awaited) if succeeded => self.landed(WideNotice::of(awaited.stripe).to_bits(), owners, cx),
            Owner::Receiver(awaited) => cx.tell_device(DeviceMsg::ReceiveFailed(self.rail, awaited.epoch)),
            Owner::Loopback(errand) => {
                cx.send(Msg::Loopback(LoopbackMsg::Returned { errand, rail: self.rail, succeeded }))
            }
        }
    }
}

#[inline(always)]
fn post_for(
    owners: &mut Table<Owner>,
    owner: Owner,
    post: impl FnOnce(OpId) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let (id, place) = owners.add();
    *place = owner;
    let result = post(OpId(id as u32));
    if result.is_err() {
        owners.remove(id);
    }
    result
}
