//! Owns every actor but the rails, and calls the one that a message or a frame is for.

mod inspect;

use std::collections::VecDeque;

use crate::actors::buffer::Buffer;
use crate::actors::communicator::one_sided::Access;
use crate::actors::communicator::stream::{Receiver, Sender, Stream};
use crate::actors::communicator::tagged::Groups;
use crate::actors::context::Context;
use crate::actors::device::Device;
use crate::actors::identity::Identity;
use crate::actors::loopback::Loopback;
use crate::actors::message::{DeviceMsg, Msg, PathId, PeerMsg, ReceiverMsg, Service};
use crate::actors::rail::PacketSink;
use crate::actors::scheduler::Scheduler;
use crate::actors::time::Time;
use crate::wire::{Frame, Frames, Header, Kind, PeerId, RailId, StreamId};

pub(super) struct Router {
    device: Device,
    scheduler: Scheduler,
    streams: Vec<Option<Stream>>,
    loopback: Loopback,
    access: Access,
    groups: Groups,
    /// Those that came as messages. They wait here so that none is read between two frames of another.
    packets: VecDeque<(RailId, Header, Buffer)>,
}

impl Router {
    pub(super) fn new(own: &Identity) -> Self {
        let (scheduler, streams, access, groups, packets) = Default::default();
        Self {
            device: Device::new(own),
            scheduler,
            streams,
            loopback: Loopback::new(own.rails.len()),
            access,
            groups,
            packets,
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.device.deadline().min(self.scheduler.deadline()).min(self.loopback.deadline())
    }

    pub(super) fn on_time(&mut self, cx: &mut Context<'_>) {
        self.device.on_time(cx);
        self.scheduler.on_time(cx);
        self.loopback.on_time(cx);
    }

    /// Handles every message, and only then starts stripes.
    #[inline]
    pub(super) fn run(&mut self, cx: &mut Context<'_>) {
        loop {
            self.deliver_all(cx);
            if let Some((rail, header, body)) = self.packets.pop_front() {
                self.take_packet(rail, &header, &body, cx);
            } else if self.scheduler.has_ready() {
                self.scheduler.dispatch(cx);
            } else {
                return;
            }
        }
    }

    /// Sends the frames that are due.
    #[inline]
    pub(super) fn flush(&mut self, cx: &mut Context<'_>) {
        if self.device.peers.has_output(cx) {
            self.device.peers.flush(cx);
        }
    }

    /// Whether a packet has left it something to do.
    #[inline]
    pub(super) fn has_work(&self) -> bool {
        !self.packets.is_empty() || self.scheduler.has_ready()
    }

    #[inline(always)]
    fn deliver_all(&mut self, cx: &mut Context<'_>) {
        if !cx.local.outbox.is_empty() {
            self.deliver_each(cx);
        }
    }

    fn deliver_each(&mut self, cx: &mut Context<'_>) {
        while let Some(msg) = cx.local.outbox.pop_front() {
            match msg {
                Msg::Sender(id, msg) => {
                    if let Some(sender) = self.sender(id) {
                        sender.handle(msg, cx);
                    }
                }
                Msg::Receiver(id, msg) => match self.receiver(id) {
                    Some(receiver) => receiver.handle(msg, cx),
                    None if matches!(msg, ReceiverMsg::Landed(..)) => cx.tell_device(DeviceMsg::Stray),
                    None => {}
                },
                Msg::Stream(id, msg) => Stream::handle(self.stream(id), id, msg, cx),
                Msg::Scheduler(msg) => self.scheduler.handle(msg, cx),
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
                Msg::Service(Service::Access, event) => self.access.hear(event, cx),
            }
        }
    }

    fn take_data(&mut self, path: PathId, header: &Header, body: &[u8], cx: &mut Context<'_>) -> Option<()> {
        let peer = self.device.peers.take_ack(header, cx)?;
        if self.device.peers.take_data(path, header, body, cx) {
            self.take_frames(peer, path.local, body, cx);
            while let Some(body) = cx.local.sessions.all.get_mut(peer).and_then(|it| it.next_early(cx.now)) {
                self.take_frames(peer, path.local, &body, cx);
            }
        }
        Some(())
    }

    /// All that follows from one frame happens before the next is read.
    fn take_frames(&mut self, peer: PeerId, via: RailId, body: &[u8], cx: &mut Context<'_>) {
        let mut frames = Frames::new(body);
        for (frame, payload) in &mut frames {
            if self.route(peer, via, frame, &body[payload], cx).is_none() {
                cx.tell_device(DeviceMsg::Stray);
            }
            if !cx.local.outbox.is_empty() {
                self.deliver_each(cx);
                if cx.local.sessions.all.get(peer).is_none() {
                    return;
                }
            }
        }
        // What follows a lost frame cannot be trusted to mean what it says.
        if frames.is_damaged() {
            cx.send(Msg::Peer(peer, PeerMsg::Breach("it sent a frame that cannot be read")));
            self.deliver_each(cx);
        }
    }

    /// Returns `None` if the frame refers to nothing that this peer has.
    #[inline(always)]
    fn route(&mut self, peer: PeerId, via: RailId, frame: Frame, payload: &[u8], cx: &mut Context<'_>) -> Option<()> {
        let receiver = match frame {
            Frame::Eager { stream, .. } | Frame::Demand { stream, .. } => stream,
            Frame::Sent { slot, .. } | Frame::Withdrawn { slot } | Frame::Length { slot, .. } => slot.stream(),
            // The sender takes the stripes of an epoch that is over as void, and so must we.
            Frame::Expect { rail, epoch, .. } | Frame::Wrote { rail, epoch, .. }
                if !self.device.is_current(rail, epoch)? =>
            {
                return Some(());
            }
            Frame::Expect { stripe, .. } => stripe.stream(),
            Frame::Wrote { stripe, rail, .. } => {
                self.device.count_write(rail);
                stripe.stream()
            }
            Frame::Advert { stream, .. }
            | Frame::Credit { stream, .. }
            | Frame::Withdraw { stream, .. }
            | Frame::Place { stream, .. } => return self.sender(stream)?.take_frame(peer, frame, cx),
            Frame::Got { .. }
            | Frame::Ready { .. }
            | Frame::Inbound { .. }
            | Frame::Key { .. }
            | Frame::Forget { .. } => {
                return self.scheduler.take_frame(peer, frame, cx);
            }
            Frame::Note { stream, .. } => {
                match self.device.service_of(peer, stream)? {
                    Some(Service::Group(id)) => self.groups.take_note(id, stream, payload, cx),
                    Some(Service::Access) => self.access.take_note(stream, payload, cx),
                    None => {}
                }
                return Some(());
            }
            _ => return self.device.take_frame(peer, frame, cx),
        };
        self.receiver(receiver).filter(|it| it.is_fed_by(peer))?.take_frame(frame, payload, via, cx);
        Some(())
    }

    #[inline]
    fn sender(&mut self, id: StreamId) -> Option<&mut Sender> {
        match self.streams.get_mut(usize::from(id.0))? {
            Some(Stream::Sender(sender)) => Some(sender),
            _ => None,
        }
    }

    #[inline]
    fn receiver(&mut self, id: StreamId) -> Option<&mut Receiver> {
        match self.streams.get_mut(usize::from(id.0))? {
            Some(Stream::Receiver(receiver)) => Some(receiver),
            _ => None,
        }
    }

    fn stream(&mut self, id: StreamId) -> &mut Option<Stream> {
        let at = usize::from(id.0);
        if at >= self.streams.len() {
            self.streams.resize_with(at + 1, || None);
        }
        &mut self.streams[at]
    }
}

impl PacketSink for Router {
    fn take_packet(&mut self, rail: RailId, header: &Header, body: &[u8], cx: &mut Context<'_>) {
        // What the rail reported earlier comes first.
        self.deliver_all(cx);
        let path = PathId { local: rail, remote: header.rail };
        let taken = match header.kind {
            // Another process may have had this address, or have it on another network.
            _ if header.to != cx.own.incarnation => None,
            Kind::Data => self.take_data(path, header, body, cx),
            Kind::Ack => self.device.peers.take_ack(header, cx).map(drop),
            Kind::Ping => self.device.take_ping(path, header, body, cx),
            Kind::Pong => self.device.take_pong(path, header, body, cx),
            Kind::Forgotten | Kind::Exited => self.device.take_parting(header, cx),
        };
        if taken.is_none() {
            cx.tell_device(DeviceMsg::Stray);
        }
    }
}
