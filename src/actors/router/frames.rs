//! Hands a rail's events to their owners, and each frame of a packet to the actor that it names.

use super::Router;
use crate::actors::context::Context;
use crate::actors::message::{DeviceMsg, Msg, Owners, PathId, PeerMsg, Service, Ticket, WideNotice};
use crate::actors::peer::Intake;
use crate::hint::likely;
use crate::wire::{Frame, Header, Kind, PeerId, RailId};

impl Owners for Router {
    #[inline(always)]
    fn take_packet(&mut self, rail: RailId, header: Header, body: &[u8], cx: &mut Context) {
        // What the rail reported earlier comes first.
        self.deliver_queued(cx);
        let (path, peer) = (PathId { local: rail, remote: header.rail }, header.to_session);
        if header.kind != Kind::Data || header.to != cx.own.incarnation {
            return self.take_other_packet(path, header, body, cx);
        }
        let Some(intake) = self.device.peers.take_data(path, &header, body, cx) else {
            return cx.tell_device(DeviceMsg::Stray);
        };
        if intake != Intake::OutOfTurn {
            self.take_frames(peer, rail, body, cx);
        }
        if intake == Intake::NextWithEarly {
            self.take_early_packets(peer, rail, cx);
        }
    }

    #[inline(always)]
    fn landed(&mut self, notice: WideNotice, rail: RailId, cx: &mut Context) {
        self.deliver_queued(cx);
        match self.streams.receiver(notice.stripe.stream()) {
            Some(receiver) => receiver.take_stripe(notice, rail, cx),
            None => cx.tell_device(DeviceMsg::Stray),
        }
    }

    #[inline(always)]
    fn returned(&mut self, ticket: Ticket, sent: bool, cx: &mut Context) {
        self.deliver_queued(cx);
        self.scheduler.take_back(ticket, sent, cx);
    }
}

impl Router {
    #[cold]
    fn take_other_packet(&mut self, path: PathId, header: Header, body: &[u8], cx: &mut Context) {
        let taken = match header.kind {
            // Another process may have had this address, or have it on another network.
            _ if header.to != cx.own.incarnation => None,
            Kind::Data => None,
            Kind::Ack => self.device.peers.take_ack(&header, cx).map(drop),
            Kind::Ping => self.device.take_ping(path, &header, body, cx),
            Kind::Pong => self.device.take_pong(path, &header, body, cx),
            Kind::Forgotten | Kind::Exited => self.device.take_parting(&header, cx),
        };
        if taken.is_none() {
            cx.tell_device(DeviceMsg::Stray);
        }
    }

    #[cold]
    fn take_early_packets(&mut self, peer: PeerId, via: RailId, cx: &mut Context) {
        while let Some(body) = cx.sessions.all.get_mut(peer).and_then(|session| session.next_early(cx.now)) {
            cx.sessions.touch(peer);
            self.take_frames(peer, via, &body, cx);
        }
    }

    /// All that follows from one frame happens before the next is read.
    #[inline(always)]
    pub(super) fn take_frames(&mut self, peer: PeerId, via: RailId, mut body: &[u8], cx: &mut Context) {
        // With its code a constant, each of the common frames gets machine code of its own.
        while let Some((&code, rest)) = body.split_first() {
            body = match code {
                Frame::EAGER => {
                    let rest = self.take_frame(Frame::EAGER, peer, via, rest, cx);
                    self.follow_frame(peer, rest, cx)
                }
                Frame::NOTE => {
                    let rest = self.take_frame(Frame::NOTE, peer, via, rest, cx);
                    self.follow_frame(peer, rest, cx)
                }
                _ => self.take_control_frames(peer, via, body, cx),
            };
        }
    }

    /// Takes frames up to the next that carries a message, and returns the rest.
    #[inline(never)]
    fn take_control_frames<'a>(&mut self, peer: PeerId, via: RailId, mut body: &'a [u8], cx: &mut Context) -> &'a [u8] {
        while let Some((&code, rest)) = body.split_first() {
            let rest = match code {
                Frame::ADVERT => self.take_frame(Frame::ADVERT, peer, via, rest, cx),
                Frame::GOT => self.take_frame(Frame::GOT, peer, via, rest, cx),
                Frame::EAGER | Frame::NOTE => break,
                _ => self.take_rare_frame(code, peer, via, rest, cx),
            };
            body = self.follow_frame(peer, rest, cx);
        }
        body
    }

    /// Delivers what a frame has caused. Returns as much of the `rest` as is still to be read.
    #[inline(always)]
    fn follow_frame<'a>(&mut self, peer: PeerId, rest: Option<&'a [u8]>, cx: &mut Context) -> &'a [u8] {
        match rest {
            Some(rest) if likely(cx.outbox.is_empty()) => rest,
            _ => {
                if self.deliver_after_frame(peer, rest.is_some(), cx) {
                    rest.unwrap_or_default()
                } else {
                    &[]
                }
            }
        }
    }

    /// Returns whether the peer is still there.
    #[inline(never)]
    fn deliver_after_frame(&mut self, peer: PeerId, was_readable: bool, cx: &mut Context) -> bool {
        if !was_readable {
            // What follows a lost frame cannot be trusted to mean what it says.
            cx.send(Msg::Peer(peer, PeerMsg::Breach("it sent a frame that cannot be read")));
        }
        self.deliver_each(cx);
        cx.sessions.all.get(peer).is_some()
    }

    #[cold]
    fn take_rare_frame<'a>(
        &mut self,
        code: u8,
        peer: PeerId,
        via: RailId,
        rest: &'a [u8],
        cx: &mut Context,
    ) -> Option<&'a [u8]> {
        self.take_frame(code, peer, via, rest, cx)
    }

    /// Takes the frame that began with `code`. Returns what follows it, or `None` if it cannot be read.
    #[inline(always)]
    fn take_frame<'a>(
        &mut self,
        code: u8,
        peer: PeerId,
        via: RailId,
        mut rest: &'a [u8],
        cx: &mut Context,
    ) -> Option<&'a [u8]> {
        let (frame, payload) = Frame::read(code, &mut rest)?;
        if self.route(peer, via, frame, payload, cx).is_none() {
            cx.tell_device(DeviceMsg::Stray);
        }
        Some(rest)
    }

    /// Returns `None` if the frame refers to nothing that this peer has.
    #[inline(always)]
    fn route(&mut self, peer: PeerId, via: RailId, frame: Frame, payload: &[u8], cx: &mut Context) -> Option<()> {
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
            | Frame::Place { stream, .. } => {
                return self.streams.sender(stream)?.take_frame(peer, frame, &mut self.scheduler, cx);
            }
            Frame::Got { stream, stripe } => {
                if let Some(id) = self.scheduler.confirm(peer, stream, stripe, cx)?
                    && let Some(sender) = self.streams.sender(id)
                {
                    sender.settle(cx);
                }
                return Some(());
            }
            Frame::Ready { .. } | Frame::Inbound { .. } | Frame::Key { .. } | Frame::Forget { .. } => {
                return self.scheduler.take_frame(peer, frame, cx);
            }
            Frame::Note { stream, .. } => {
                match self.device.service_of(peer, stream)? {
                    Some(Service::Group(id)) => self.groups.take_note(id, stream, payload, cx),
                    Some(service) => self.access.take_note(service, stream, payload, cx),
                    None => {}
                }
                return Some(());
            }
            _ => return self.device.take_frame(peer, frame, cx),
        };
        self.streams.receiver(receiver).filter(|it| it.is_fed_by(peer))?.take_frame(frame, payload, via, cx);
        Some(())
    }
}
