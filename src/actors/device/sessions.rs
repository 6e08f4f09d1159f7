//! How sessions begin and end, and the frames that are the device's own.

use std::time::Duration;

use rustc_hash::FxHashMap;
use slog::{debug, warn};

use super::Device;
use crate::actors::context::Context;
use crate::actors::message::{Msg, NeighbourMsg, PathId, RailMsg, Service, TargetId};
use crate::actors::peer::PEERS_MAX;
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::fabric::shared::Presence;
use crate::request::Promise;
use crate::wire::{Frame, Header, Incarnation, Kind, PeerId, Ping, Process, Profile};

/// A peer with no streams is forgotten after between one and two of these.
const IDLE_MAX: Duration = Duration::from_secs(300);

impl Device {
    /// Returns `None` if there are too many.
    pub(super) fn add_peer(&mut self, incarnation: Incarnation, process: Process, cx: &mut Context) -> Option<PeerId> {
        self.sweep_at = self.sweep_at.min(cx.wake_at(cx.now + IDLE_MAX));
        (self.peers.all.len() < PEERS_MAX).then(|| self.peers.add(incarnation, process, cx))
    }

    /// A ping opens a session, replaces one that the peer has forgotten, or is told that we have.
    pub(in crate::actors) fn take_ping(
        &mut self,
        path: PathId,
        header: &Header,
        body: &[u8],
        cx: &mut Context,
    ) -> Option<()> {
        let (ping, profile) = Ping::decode(body)?;
        let opening = header.to_session == PeerId(0);
        let id = match self.peers.find(header.from).map(|id| (id, self.peers.all[id].bound)) {
            Some((id, Some(session))) if opening && session < header.from_session => {
                self.renew(id, Some((header.from_session, Profile::decode(profile)?)), cx)
            }
            Some((_, Some(session))) if opening && session > header.from_session => return None,
            Some((id, _)) => id,
            None => self.add_peer(header.from, Profile::decode(profile)?.process, cx)?,
        };
        let current = opening || header.to_session == id;
        if self.peers.all[id].bound.is_none() {
            let profile = Profile::decode(profile)?;
            self.peers.all[id].learn_rails(&cx.own, profile.rails.clone());
            if current {
                self.bind(id, header.from_session, profile, cx);
            }
        }
        self.peers.all[id].answer_ping(path, header, ping, current, cx)?;
        self.peers.take_ack(header, cx);
        self.tell_untold(id, cx);
        Some(())
    }

    pub(in crate::actors) fn take_pong(
        &mut self,
        path: PathId,
        header: &Header,
        body: &[u8],
        cx: &mut Context,
    ) -> Option<()> {
        let (ping, profile) = Ping::decode(body)?;
        let id = header.to_session;
        let unbound = self.peers.all.get(id).filter(|peer| peer.incarnation == header.from)?.bound.is_none();
        if unbound && !self.bind(id, header.from_session, Profile::decode(profile)?, cx) {
            let message = format!(
                "peer {} and this process have no protocol in common; set MULTIRAIL_PROTOCOL alike at both ends",
                self.peers.all[id].process
            );
            self.lose(id, &Error::new(ErrorKind::Refused, message), cx);
            return Some(());
        }
        self.peers.take_ack(header, cx)?;
        self.tell_untold(id, cx);
        self.peers.take_pong(id, path, ping, cx)
    }

    /// Starts the session with our rails' addresses. False if the two sides have no way to move a stripe.
    fn bind(&mut self, id: PeerId, session: PeerId, profile: Profile, cx: &mut Context) -> bool {
        let bound = self.peers.all[id].bind(session, profile, cx);
        if bound {
            cx.own.rail_ids().for_each(|rail| cx.tell_peer(id, self.inbound[rail.index()].frame(rail)));
            self.introduce_to(id, cx);
            self.peers.all[id].probe(cx);
            cx.send(Msg::Neighbours(NeighbourMsg::Meet(id, self.peers.all[id].incarnation)));
        }
        bound
    }

    pub(in crate::actors) fn take_parting(&mut self, header: &Header, cx: &mut Context) -> Option<()> {
        let id = self.peers.take_ack(header, cx)?;
        // Its channel says the same, but only after all that is in it.
        if !cx.session(id).has_joined_channel() {
            self.part(id, header.kind == Kind::Exited, cx);
        }
        Some(())
    }

    /// For a channel that has ended, and been read to its end.
    pub(super) fn take_hang_up(&mut self, id: PeerId, cx: &mut Context) {
        let Some(session) = cx.sessions.all.get_mut(id) else { return };
        let Some((presence, ack)) = session.channel.as_ref().map(|channel| channel.writer.peer()) else { return };
        session.take_ack(ack, cx.now);
        self.peers.release_waiters(id, cx);
        match presence {
            Presence::Absent => cx.session(id).channel = None,
            // It is our own farewell that has hung up.
            Presence::Joined if self.has_left => {}
            Presence::Joined => self.peers.all[id].take_hang_up(cx),
            Presence::Exited | Presence::Left => self.part(id, presence == Presence::Exited, cx),
        }
    }

    /// For a peer that has exited, or else has forgotten the session.
    fn part(&mut self, id: PeerId, has_exited: bool, cx: &mut Context) {
        if self.has_left {
            // The peer is only answering our own farewell, and is not to blame for the requests that now fail.
        } else if has_exited {
            self.lose(id, &self.peers.all[id].error(&cx.own, "has exited").into_exit(), cx);
        } else {
            self.renew(id, None, cx);
        }
    }

    /// Returns `None` if the frame refers to nothing that this peer has.
    pub(in crate::actors) fn take_frame(&mut self, peer: PeerId, frame: Frame, cx: &mut Context) -> Option<()> {
        match frame {
            Frame::Connect { listener, sender } => self.take_connect(peer, listener, sender, cx),
            Frame::Offer { listener, sender, condition } => self.take_offer(peer, listener, sender, condition, cx),
            Frame::Mismatch { stream, condition } => self.take_mismatch(peer, stream, condition, cx)?,
            Frame::Confirm { stream } => self.take_confirmation(peer, stream, cx)?,
            Frame::Accept { stream, receiver } => self.take_accept(peer, stream, receiver, cx)?,
            Frame::Refuse { stream, reason } => self.take_refusal(peer, stream, reason, cx)?,
            Frame::Close { stream } => self.take_close(peer, stream, cx)?,
            Frame::Fence { rail, epoch } => self.fence(rail, epoch, cx),
            Frame::Outbound { rail, life, address } => self.take_outbound(peer, rail, life, address, cx),
            Frame::Admitted { rail, writer, life } => {
                self.take_admitted(TargetId { peer, rail, route: None }, writer, life, cx)?
            }
            Frame::Share {} => {
                let (from, theirs) = (self.peers.all[peer].incarnation, self.peers.all[peer].bound?);
                cx.send(Msg::Neighbours(NeighbourMsg::Accept { peer, from, theirs }));
            }
            Frame::Probe {} => cx.tell_peer(peer, Frame::Alive {}),
            Frame::Alive {} => self.peers.release_waiters(peer, cx),
            _ => return None,
        }
        Some(())
    }

    /// Sends to every peer that has a session.
    pub(super) fn broadcast(&self, frame: Frame, cx: &mut Context) {
        self.peers.all.values().filter(|peer| peer.bound.is_some()).for_each(|peer| cx.tell_peer(peer.id, frame));
    }

    /// Replaces a session that the peer no longer has. Connects carry over; streams cannot.
    ///
    /// If the peer has opened its next session, ours is bound to that before it sends anything.
    /// Otherwise its pings would open yet another, and each side would replace the other's for ever.
    fn renew(&mut self, id: PeerId, opened: Option<(PeerId, Profile)>, cx: &mut Context) -> PeerId {
        let old = &self.peers.all[id];
        let error = old.error(&cx.own, "has given this process up for dead, or broken off the session");
        let (incarnation, process, rails) = (old.incarnation, old.process.clone(), old.rails.clone());
        let connects = self.take_connects(id, cx);
        self.lose(id, &error, cx);
        let id = self.peers.add(incarnation, process, cx);
        self.peers.all[id].learn_rails(&cx.own, rails);
        if let Some((session, profile)) = opened {
            self.bind(id, session, profile, cx);
        }
        connects.into_iter().for_each(|(stream, connecting)| self.request_stream(stream, id, connecting, cx));
        id
    }

    pub(super) fn give_up(&mut self, id: PeerId, error: &Error, missed: bool, cx: &mut Context) {
        if let Some(peer) = self.peers.all.get(id) {
            if missed {
                cx.journal.untold().inspect(|history| warn!(cx.log, "what led up to the next error: {history}"));
                warn!(cx.log, "{error}; giving up");
            }
            cx.journal.remember_told(format!("peer lost: {}", peer.process), missed);
            self.counters.peers_lost += 1;
            self.lose(id, error, cx);
        }
    }

    fn lose(&mut self, id: PeerId, error: &Error, cx: &mut Context) {
        let Some((peer, session)) = self.peers.remove(id, error, cx) else { return };
        debug!(cx.log, "session over: {error}");
        self.dismiss(id, cx);
        for region in session.regions.iter().flatten() {
            self.regions.get_mut(region).into_iter().for_each(|region| region.peers.retain(|&other| other != id));
        }
        for stream in if peer.streams > 0 { self.streams_of(id) } else { Vec::new() } {
            self.end(stream).unacked = session.may_lose_sends().then(|| error.clone());
            self.sever(stream, error, cx);
        }
    }

    /// Forgets the peers that have long had no stream.
    pub(super) fn sweep(&mut self, cx: &mut Context) {
        let unused = |id| cx.now.since(cx.sessions.all[id].used_at) >= IDLE_MAX;
        let idle = self.peers.all.values().filter(|peer| peer.streams == 0 && unused(peer.id));
        let idle: Vec<_> =
            idle.map(|peer| (peer.id, peer.error(&cx.own, "has had no connection for a while"))).collect();
        idle.into_iter().for_each(|(id, error)| self.lose(id, &error, cx));
        // No caller holds the streams of one-sided transfers, so only a ping finds a peer that crashed.
        let mut unheld = FxHashMap::<PeerId, usize>::default();
        for (_, end) in self.ends.iter().filter(|(_, end)| {
            matches!(end.service, Some(Service::Initiator | Service::Target | Service::PutSink)) || end.closed
        }) {
            end.peer.into_iter().for_each(|peer| *unheld.entry(peer).or_default() += 1);
        }
        for (id, count) in unheld {
            let Some(peer) = self.peers.all.get_mut(id).filter(|peer| peer.streams == count) else { continue };
            peer.doubted = true;
            cx.sessions.touch(id);
        }
        self.sweep_at = if self.peers.all.len() == 0 { Time::NEVER } else { cx.now + IDLE_MAX };
    }

    pub(super) fn bid_farewell(&mut self, done: Promise<()>, cx: &mut Context) {
        self.has_left = true;
        self.peers.all.values_mut().for_each(|peer| peer.bid_farewell(cx));
        cx.own.rail_ids().for_each(|rail| cx.tell_rail(rail, RailMsg::Sync(done.split())));
        done.keep(());
    }
}
