//! Packets that arrive: which session they belong to, and who gets their frames.

use super::Device;
use super::path::route_of;
use crate::actors::buffer::Chunk;
use crate::actors::rail::{Awaited, RailMsg, TargetId};
use crate::actors::scheduler::{SchedulerMsg, Terms};
use crate::actors::{Context, Msg, PathId, ReceiverMsg, SenderMsg};
use crate::error::{Error, ErrorKind};
use crate::wire::{Frame, Frames, Header, Kind, Notice, PeerId, Ping, Profile, RailId};

impl Device {
    pub(in crate::actors) fn take_packet(&mut self, rail: RailId, header: Header, body: Chunk, cx: &mut Context<'_>) {
        let path = PathId { local: rail, remote: header.rail };
        // Another process may have had this address, or have it on another network.
        let taken = (header.to == self.own.incarnation).then(|| match header.kind {
            Kind::Ping => self.take_ping(path, header, body.bytes(), cx),
            Kind::Pong => self.take_pong(path, header, body.bytes(), cx),
            Kind::Data => self.take_data(path, header, body, cx),
            Kind::Ack => self.take_ack(header, cx).map(drop),
            Kind::Forgotten | Kind::Exited => self.take_parting(header, cx),
        });
        self.counters.strays += u64::from(taken.flatten().is_none());
    }

    /// Checks that the packet belongs to a live session, and returns that.
    fn take_ack(&mut self, header: Header, cx: &mut Context<'_>) -> Option<PeerId> {
        let id = header.to_session;
        let peer = self.peers.get_mut(&id).filter(|peer| peer.incarnation == header.from)?;
        peer.bound.filter(|&(session, _)| session == header.from_session)?;
        peer.session.take_ack(header.ack, cx.now, &mut self.pool).then_some(())?;
        self.touch(id);
        if !self.lingers.is_empty() {
            self.end_lingers(cx);
        }
        Some(id)
    }

    /// A ping opens a session, replaces one that the peer has forgotten, or is told that we have.
    fn take_ping(&mut self, path: PathId, header: Header, body: &[u8], cx: &mut Context<'_>) -> Option<()> {
        let (ping, profile) = Ping::decode(body)?;
        let opening = header.to_session == PeerId(0);
        let known = self.by_incarnation.get(&header.from).copied();
        let id = match known.map(|id| (id, self.peers[&id].bound)) {
            Some((id, Some((session, _)))) if opening && session < header.from_session => {
                self.renew(id, Some((header.from_session, Profile::decode(profile)?)), cx)
            }
            Some((_, Some((session, _)))) if opening && session > header.from_session => return None,
            Some((id, _)) => id,
            None => self.add_peer(header.from, Profile::decode(profile)?.process, cx)?,
        };
        let current = opening || header.to_session == id;
        if self.peers[&id].bound.is_none() {
            let profile = Profile::decode(profile)?;
            self.peers.get_mut(&id)?.learn_rails(&self.own, profile.rails.clone());
            if current {
                self.bind(id, header.from_session, profile, cx);
            }
        }

        let peer = self.peers.get_mut(&id)?;
        let at = peer.path(path)?;
        let pong = Header { to_session: header.from_session, ..peer.header(&self.own, Kind::Pong, at) };
        if current && peer.bound.is_none_or(|(session, _)| session == header.from_session) {
            peer.emit_ping(at, pong, ping, &self.own, &mut self.pool, cx);
        } else {
            let forgotten = Header { kind: Kind::Forgotten, from_session: header.to_session, ack: 0, ..pong };
            // The cut that ended the session may have left our spare endpoint stuck as well.
            if ping.renew {
                cx.tell_rail(path.local, RailMsg::RenewSpare);
            }
            peer.emit(at, route_of(ping), forgotten, None, cx);
        }
        self.take_ack(header, cx);
        Some(())
    }

    fn take_pong(&mut self, path: PathId, header: Header, body: &[u8], cx: &mut Context<'_>) -> Option<()> {
        let (ping, profile) = Ping::decode(body)?;
        let id = header.to_session;
        let unbound = self.peers.get(&id).filter(|peer| peer.incarnation == header.from)?.bound.is_none();
        if unbound && !self.bind(id, header.from_session, Profile::decode(profile)?, cx) {
            let message = format!(
                "peer {} and this process have no protocol in common; set MULTIRAIL_PROTOCOL alike at both ends",
                self.peers[&id].process
            );
            self.lose(id, &Error::new(ErrorKind::Refused, message), cx);
            return Some(());
        }
        self.take_ack(header, cx)?;
        self.answered(id, path, ping, cx)
    }

    /// Starts the session. False if the two sides have no way to move a stripe.
    pub(super) fn bind(&mut self, id: PeerId, session: PeerId, profile: Profile, cx: &mut Context<'_>) -> bool {
        let ours = &self.own.profile;
        let (Some(peer), Some(mode)) = (self.peers.get_mut(&id), ours.modes.agree(profile.modes)) else { return false };
        peer.bound = Some((session, mode));
        peer.process = profile.process;
        peer.session.set_packet_max(ours.packet_max.min(profile.packet_max) as usize);
        peer.learn_rails(&self.own, profile.rails);
        let operation_max = ours.operation_max.min(profile.operation_max) as usize;
        cx.tell_scheduler(SchedulerMsg::PeerUp(id, Terms { incarnation: peer.incarnation, mode, operation_max }));
        for rail in self.own.rail_ids() {
            self.push(id, &self.inbound[rail.index()].frame(rail), cx);
        }
        self.introduce_to(id, cx);
        self.probe(id, cx);
        true
    }

    fn take_parting(&mut self, header: Header, cx: &mut Context<'_>) -> Option<()> {
        let id = self.take_ack(header, cx)?;
        if header.kind == Kind::Forgotten {
            self.renew(id, None, cx);
        } else {
            let error = self.peers[&id].error(&self.own, "has exited");
            self.lose(id, &error, cx);
        }
        Some(())
    }

    fn take_data(&mut self, path: PathId, header: Header, body: Chunk, cx: &mut Context<'_>) -> Option<()> {
        let id = self.take_ack(header, cx)?;
        let peer = self.peers.get_mut(&id)?;
        let mut next = peer.session.take_packet(header.seq, body, cx.now);
        if next.is_some() {
            peer.used_at = cx.now;
            peer.follow(&self.own, path);
        }
        let has_early = peer.session.has_early();
        while let Some(body) = next {
            let mut frames = Frames::new(body.bytes());
            for (frame, bytes) in &mut frames {
                let taken = self.route(id, path.local, frame, || body.part(bytes), cx);
                self.counters.strays += u64::from(taken.is_none());
            }
            // What follows a lost frame cannot be trusted to mean what it says.
            if frames.is_damaged() {
                self.give_up(id, "broke the protocol: it sent a frame that cannot be read", cx);
            }
            next = if has_early { self.peers.get_mut(&id)?.session.next_early(cx.now) } else { None };
        }
        Some(())
    }

    /// Returns `None` if the frame refers to nothing that this peer has.
    fn route(
        &mut self,
        peer: PeerId,
        via: RailId,
        frame: Frame,
        bytes: impl FnOnce() -> Chunk,
        cx: &mut Context<'_>,
    ) -> Option<()> {
        match frame {
            Frame::Connect { listener, sender } => self.take_connect(peer, listener, sender, cx),
            Frame::Offer { listener, sender, condition } => self.take_offer(peer, listener, sender, condition, cx),
            Frame::Mismatch { stream, condition } => self.take_mismatch(peer, stream, condition, cx)?,
            Frame::Confirm { stream } => self.take_confirmation(peer, stream, cx)?,
            Frame::Accept { stream, receiver } => self.take_accept(peer, stream, receiver, cx)?,
            Frame::Refuse { stream, reason } => self.take_refusal(peer, stream, reason, cx)?,
            Frame::Close { stream } => self.take_close(peer, stream, cx)?,
            Frame::Advert { stream, advert } => {
                cx.send(Msg::Sender(self.sender(peer, stream)?, SenderMsg::Advert(advert)))
            }
            Frame::Credit { stream, arrived, released } => {
                cx.send(Msg::Sender(self.sender(peer, stream)?, SenderMsg::Credit { arrived, released }));
            }
            Frame::Demand { stream, adverts } => {
                cx.send(Msg::Receiver(self.receiver(peer, stream)?, ReceiverMsg::Demand(adverts)));
            }
            Frame::Eager { stream, tag, floor, .. } => {
                cx.send(Msg::Receiver(
                    self.receiver(peer, stream)?,
                    ReceiverMsg::Eager { tag, floor, bytes: bytes(), via },
                ));
            }
            Frame::Sent { slot, total, stripes } => {
                cx.send(Msg::Receiver(self.receiver(peer, slot.stream())?, ReceiverMsg::Sent { slot, total, stripes }));
            }
            // If the epoch is over, the sender takes the stripe as void and so must we.
            Frame::Wrote { stripe, rail, epoch } => {
                self.receiver(peer, stripe.stream())?;
                if self.inbound.get(rail.index())?.epoch == epoch {
                    self.wrote[rail.index()] += 1;
                    self.landed(stripe, rail, cx);
                }
            }
            Frame::Expect { stripe, rail, epoch, offset, len } => {
                let awaited = Awaited { stripe, epoch, tag: stripe.tag(self.own.incarnation, epoch) };
                self.inbound.get(rail.index())?;
                let expect = ReceiverMsg::Expect { rail, awaited, offset, len };
                cx.send(Msg::Receiver(self.receiver(peer, stripe.stream())?, expect));
            }
            Frame::Note { stream, .. } => self.take_note(peer, stream, bytes(), cx)?,
            Frame::Withdraw { stream, slot } => {
                cx.send(Msg::Sender(self.sender(peer, stream)?, SenderMsg::Withdraw(slot)))
            }
            Frame::Withdrawn { slot } => {
                cx.send(Msg::Receiver(self.receiver(peer, slot.stream())?, ReceiverMsg::Withdrawn(slot)))
            }
            Frame::Length { slot, total } => {
                cx.send(Msg::Receiver(self.receiver(peer, slot.stream())?, ReceiverMsg::Length { slot, total }))
            }
            Frame::Place { stream, slot, region, len } => {
                cx.send(Msg::Sender(self.sender(peer, stream)?, SenderMsg::Place { slot, region, len }))
            }
            Frame::Fence { rail, epoch } => self.fence(rail, epoch, cx),
            Frame::Outbound { rail, life, address } => self.take_outbound(peer, rail, life, address, cx),
            Frame::Admitted { rail, writer, life } => {
                self.take_admitted(TargetId { peer, rail, route: None }, writer, life, cx)?
            }
            Frame::Got { .. }
            | Frame::Ready { .. }
            | Frame::Inbound { .. }
            | Frame::Key { .. }
            | Frame::Forget { .. } => {
                cx.tell_scheduler(SchedulerMsg::Frame(peer, frame));
            }
        }
        Some(())
    }

    /// Stripes pass through here so that each `Got` is in the session before the `Inbound` that
    /// ends its epoch.
    pub(super) fn landed(&mut self, stripe: Notice, rail: RailId, cx: &mut Context<'_>) {
        match self.sender_to(stripe.stream()) {
            Some(peer) => {
                self.push(peer, &Frame::Got { stripe }, cx);
                cx.send(Msg::Receiver(stripe.stream(), ReceiverMsg::Landed(stripe, rail)));
            }
            None => self.counters.strays += 1,
        }
    }

    pub(super) fn ready(&mut self, rail: RailId, awaited: Awaited, cx: &mut Context<'_>) {
        if let Some(peer) = self.sender_to(awaited.stripe.stream()) {
            self.push(peer, &Frame::Ready { stripe: awaited.stripe, rail, epoch: awaited.epoch }, cx);
        }
    }
}
