//! Owns every actor but the rails, and calls the one that a message or a frame is for.

mod channels;
mod frames;
mod inspect;

use std::collections::VecDeque;

use crate::actors::buffer::Buffer;
use crate::actors::communicator::one_sided::Access;
use crate::actors::communicator::stream::Streams;
use crate::actors::communicator::tagged::Groups;
use crate::actors::context::Context;
use crate::actors::device::Device;
use crate::actors::identity::Identity;
use crate::actors::loopback::Loopback;
use crate::actors::message::{DeviceMsg, Job, Loan, Msg, Owners, Pattern, Rails, ReceiverMsg, Service};
use crate::actors::neighbours::Neighbours;
use crate::actors::scheduler::Scheduler;
use crate::actors::time::Time;
use crate::fabric::shared::Broker;
use crate::hint::unlikely;
use crate::memory::SliceRef;
use crate::wire::{Envelope, Header, RailId, StreamId, Tag};

pub(super) struct Router {
    device: Device,
    scheduler: Scheduler,
    streams: Streams,
    loopback: Loopback,
    access: Access,
    groups: Groups,
    pub(super) neighbours: Neighbours,
    /// Those that came as messages. They wait here so that none is read between two frames of another.
    packets: VecDeque<(RailId, Header, Buffer)>,
}

impl Router {
    pub(super) fn new(own: &Identity, broker: Option<Broker>) -> Self {
        let (scheduler, streams, access, groups, packets) = Default::default();
        Self {
            device: Device::new(own),
            scheduler,
            streams,
            loopback: Loopback::new(own.rails.len()),
            access,
            groups,
            neighbours: Neighbours::new(broker),
            packets,
        }
    }

    pub(super) fn deadline(&self) -> Time {
        self.device.deadline().min(self.scheduler.deadline()).min(self.loopback.deadline()).min(self.access.deadline())
    }

    pub(super) fn is_awaited(&self, cx: &Context) -> bool {
        self.groups.has_receives() || self.device.peers.is_any_awaited(cx)
    }

    pub(super) fn on_time(&mut self, cx: &mut Context) {
        self.note_stripes(cx);
        self.device.on_time(cx);
        self.scheduler.on_time(cx);
        self.loopback.on_time(cx);
        self.access.on_time(cx);
    }

    /// Handles every message, and only then starts stripes.
    #[inline(always)]
    pub(super) fn run(&mut self, rails: &mut impl Rails, cx: &mut Context) {
        loop {
            self.deliver_queued(cx);
            if let Some(id) = self.scheduler.next_settled() {
                self.streams.sender(id).into_iter().for_each(|sender| sender.settle(cx));
            } else if !self.packets.is_empty() {
                self.take_queued_packet(cx);
            } else if !self.scheduler.has_ready() {
                return;
            } else if cx.frames_lead {
                self.flush_ahead(rails, cx);
            } else {
                self.scheduler.dispatch(rails, cx);
            }
        }
    }

    /// Sends the frames that are due.
    #[inline(always)]
    pub(super) fn flush(&mut self, rails: &mut impl Rails, cx: &mut Context) {
        self.device.peers.flush(rails, cx);
    }

    #[inline(never)]
    fn flush_ahead(&mut self, rails: &mut impl Rails, cx: &mut Context) {
        cx.frames_lead = false;
        self.flush(rails, cx);
    }

    #[inline(always)]
    pub(super) fn start_lingers(&mut self, cx: &mut Context) {
        if self.device.peers.lingers_to_start() > 0 {
            self.device.peers.start_lingers(cx);
        }
    }

    /// Zero unless a packet or a direct call has left it something to do.
    #[inline(always)]
    pub(super) fn work(&self) -> usize {
        self.scheduler.work() + self.packets.len() + self.device.peers.lingers_to_start()
    }

    #[inline(never)]
    fn take_queued_packet(&mut self, cx: &mut Context) {
        if let Some((rail, header, body)) = self.packets.pop_front() {
            self.take_packet(rail, header, &body, cx);
        }
    }

    #[inline(always)]
    fn deliver_queued(&mut self, cx: &mut Context) {
        if unlikely(!cx.outbox.is_empty()) {
            self.deliver_each(cx);
        }
    }

    #[inline(never)]
    fn deliver_each(&mut self, cx: &mut Context) {
        while let Some(msg) = cx.outbox.pop_front() {
            self.deliver(msg, cx);
        }
    }

    #[inline(always)]
    fn deliver(&mut self, msg: Msg, cx: &mut Context) {
        match msg {
            Msg::Sender(id, msg) => {
                if let Some(sender) = self.streams.sender(id) {
                    sender.handle(msg, &mut self.scheduler, cx);
                }
            }
            Msg::Receiver(id, msg) => match self.streams.receiver(id) {
                Some(receiver) => receiver.handle(msg, cx),
                None if matches!(msg, ReceiverMsg::Landed(..)) => cx.tell_device(DeviceMsg::Stray),
                None => {}
            },
            Msg::Stream(id, msg) => self.streams.handle(id, msg, cx),
            Msg::Scheduler(msg) => self.scheduler.handle(msg, cx),
            Msg::Neighbours(msg) => self.neighbours.handle(msg, cx),
            Msg::Wake => {}
            Msg::Rail(rail, msg) => cx.tell_rail(rail, msg),
            Msg::Packet(rail, header, body) => self.packets.push_back((rail, header, body)),
            Msg::Peer(id, msg) => {
                if let Some(peer) = self.device.peers.all.get_mut(id) {
                    peer.handle(msg, cx);
                }
            }
            Msg::Device(msg) => self.device.handle(msg, cx),
            Msg::Inspect(inspection) => self.inspect(inspection, cx),
            Msg::Loopback(msg) => self.loopback.handle(msg, cx),
            Msg::Group(msg) => self.groups.handle(msg, cx),
            Msg::Service(Service::Group(id), event) => self.groups.hear(id, event, cx),
            Msg::Access(msg) => self.access.handle(msg, cx),
            Msg::Service(service, event) => self.access.hear(service, event, cx),
        }
    }
}

/// Callers' messages as calls, for when no other is queued. [`ActorSet`](super::ActorSet) explains each.
impl Router {
    #[inline(always)]
    pub(super) fn send_small(
        &mut self,
        id: StreamId,
        tag: Tag,
        bytes: SliceRef,
        rails: Option<&mut impl Rails>,
        cx: &mut Context,
    ) -> Option<usize> {
        self.streams.sender(id)?.send_small(tag, bytes, rails, cx)
    }

    #[inline(always)]
    pub(super) fn send(&mut self, id: StreamId, job: impl FnOnce() -> Job, cx: &mut Context) {
        if let Some(sender) = self.streams.sender(id) {
            sender.send(job, &mut self.scheduler, cx);
        }
    }

    #[inline(always)]
    pub(super) fn receive(&mut self, id: StreamId, job: impl FnOnce() -> Job, cx: &mut Context) -> bool {
        let Some(receiver) = self.streams.receiver(id) else { return false };
        receiver.receive(job, cx)
    }

    #[inline(always)]
    pub(super) fn send_tagged(
        &mut self,
        id: u32,
        to: u32,
        envelope: Envelope,
        bytes: SliceRef,
        rails: Option<&mut impl Rails>,
        cx: &mut Context,
    ) -> bool {
        self.groups.send_small(id, to, envelope, bytes, rails, cx)
    }

    #[inline(always)]
    pub(super) fn receive_tagged(
        &mut self,
        id: u32,
        pattern: Pattern,
        loan: impl FnOnce() -> Loan,
        cx: &mut Context,
    ) -> bool {
        self.groups.receive(id, pattern, loan, cx)
    }
}
