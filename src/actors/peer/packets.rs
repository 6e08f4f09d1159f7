//! How a peer's packets leave: their headers, and the path that they take.

use super::Peer;
use super::path::{Health, route_of};
use crate::actors::context::{Context, RailQueue};
use crate::actors::message::{PathId, Queue, RailMsg, Rails, TargetId};
use crate::actors::session::{Course, Packet, Session, Way};
use crate::actors::time::Time;
use crate::fabric::Route;
use crate::fabric::shared::Presence;
use crate::wire::{Header, Kind, PeerId, Ping, RailId, SPREAD_MIN};

impl Peer {
    #[inline(always)]
    pub(super) fn header(&self, kind: Kind, path: usize, ack: u64) -> Header {
        Header {
            kind,
            rail: self.paths[path].id.local,
            from: self.own_incarnation,
            to: self.incarnation,
            from_session: self.id,
            to_session: self.bound.unwrap_or(PeerId(0)),
            seq: 0,
            ack,
        }
    }

    /// The session is given it whenever the control path or its route may have changed.
    pub(super) fn course(&self) -> Option<Course> {
        let at = self.control.filter(|&at| self.paths[at].route == Route::Control && self.bound.is_some())?;
        Some(Course { header: self.header(Kind::Data, at, 0), remote: self.paths[at].id.remote })
    }

    /// Gives the path's rail the peer's address, unless it has it.
    fn target(&mut self, path: usize, route: Route, queue: &mut RailQueue) -> TargetId {
        let path = &mut self.paths[path];
        let to = TargetId { peer: self.id, rail: path.id.remote, route: Some(route) };
        if !std::mem::replace(&mut path.address_given[route as usize], true) {
            queue.messages.push_back((path.id.local, RailMsg::Learn(to, self.rails[to.rail.index()])));
        }
        to
    }

    #[inline(never)]
    fn queue(&mut self, path: usize, route: Route, packet: &[u8], queue: &mut RailQueue) {
        let to = self.target(path, route, queue);
        queue.push_packet(self.paths[path].id.local, to, packet);
    }

    /// Where to offer a packet for `path`, unless it has to go as a message.
    #[inline(always)]
    fn direct_way(&self, path: usize, queue: &RailQueue) -> Option<(RailId, TargetId)> {
        let (PathId { local, remote }, route) = (self.paths[path].id, self.paths[path].route);
        let to = TargetId { peer: self.id, rail: remote, route: Some(Route::Control) };
        (route == Route::Control && queue.messages.is_empty()).then_some((local, to))
    }

    #[inline(always)]
    fn emit(&mut self, path: usize, packet: &mut Packet, rails: &mut impl Rails, queue: &mut RailQueue) {
        if !self.direct_way(path, queue).is_some_and(|(rail, to)| packet.try_send(rail, to, rails)) {
            self.queue(path, self.paths[path].route, packet.bytes(), queue);
        }
    }

    /// Sends `ping` as a ping or as a pong.
    pub(super) fn emit_ping(&mut self, path: usize, header: Header, ping: Ping, cx: &mut Context) {
        let local = self.paths[path].id.local;
        if ping.renew {
            cx.tell_rail(local, RailMsg::RenewSpare);
        }
        let padded = if ping.full { cx.session(self.id).packet_max() } else { 0 };
        let packet = cx.to_rails.pool.filled(padded, |bytes| {
            bytes.extend(header.to_bytes());
            ping.encode(&cx.own.profile, bytes);
            bytes.resize(padded.max(bytes.len()), 0);
        });
        let to = self.target(path, route_of(ping), &mut cx.to_rails);
        cx.tell_rail(local, RailMsg::Packet(to, packet));
    }

    /// Answers with a pong if the ping is of the `current` session, or else says that its session is forgotten.
    pub(in crate::actors) fn answer_ping(
        &mut self,
        path: PathId,
        header: &Header,
        ping: Ping,
        current: bool,
        cx: &mut Context,
    ) -> Option<()> {
        let at = self.path(path)?;
        let pong = Header { to_session: header.from_session, ..self.header(Kind::Pong, at, cx.session(self.id).ack()) };
        if current && self.bound.is_none_or(|session| session == header.from_session) {
            self.emit_ping(at, pong, ping, cx);
        } else {
            let forgotten = Header { kind: Kind::Forgotten, from_session: header.to_session, ack: 0, ..pong };
            // The cut that ended the session may have left our spare endpoint stuck as well.
            if ping.renew {
                cx.tell_rail(path.local, RailMsg::RenewSpare);
            }
            self.queue(at, route_of(ping), &forgotten.to_bytes(), &mut cx.to_rails);
        }
        Some(())
    }

    /// Sends the frames that are waiting by the rails, or failing that the ack. With no path, they wait for one.
    pub(super) fn flush(&mut self, session: &mut Session, now: Time, rails: &mut impl Rails, queue: &mut RailQueue) {
        let mut ack_due = session.flushed();
        let Some(path) = self.control else { return };
        loop {
            let ack = session.ack();
            let Some((seq, packet)) = session.next_packet(now) else { break };
            let path =
                if packet.way == Way::Control { path } else { self.spread(&mut packet.way, now).unwrap_or(path) };
            Header { seq, ..self.header(Kind::Data, path, ack) }.write_to(packet.bytes());
            self.emit(path, packet, rails, queue);
            ack_due = false;
        }
        if ack_due {
            self.emit_ack(path, session, rails, queue);
        }
    }

    /// The paths that keep up take turns.
    #[inline(never)]
    fn spread(&mut self, way: &mut Way, now: Time) -> Option<usize> {
        let mut others = (1..=self.paths.len()).map(|step| (self.spread_to + step) % self.paths.len());
        self.spread_to = others.find(|&at| self.paths[at].takes_spread_packets(now))?;
        *way = Way::Spread(self.spread_to as u8);
        Some(self.spread_to)
    }

    #[inline(never)]
    pub(super) fn emit_ack(&mut self, path: usize, session: &Session, rails: &mut impl Rails, queue: &mut RailQueue) {
        let packet = self.header(Kind::Ack, path, session.ack()).to_bytes();
        if !self.direct_way(path, queue).is_some_and(|(rail, to)| rails.try_packet(rail, to, &packet)) {
            self.queue(path, self.paths[path].route, &packet, queue);
        }
    }

    /// Moves the session to `path`, and sends again there all that is not acked.
    pub(super) fn reroute(&mut self, path: Option<usize>, cx: &mut Context) {
        self.control = path;
        cx.session(self.id).course = self.course();
        let Some(path) = path else { return };
        self.paths[path].lag.excuse(cx.now);
        let session = &mut cx.sessions.all[self.id];
        let header = self.header(Kind::Data, path, session.ack());
        session.repeat(cx.now, |seq, packet| {
            Header { seq, ..header }.write_to(packet);
            self.queue(path, self.paths[path].route, packet, &mut cx.to_rails);
        });
        if session.has_joined_channel() {
            return cx.sessions.touch(self.id);
        }
        self.flush(session, cx.now, &mut Queue, &mut cx.to_rails);
    }

    /// Sends what is waiting, and then says on every path that this device is closing.
    pub(in crate::actors) fn bid_farewell(&mut self, cx: &mut Context) {
        let session = &mut cx.sessions.all[self.id];
        match session.has_joined_channel() {
            true => _ = session.fill_channel(),
            false => self.flush(session, cx.now, &mut Queue, &mut cx.to_rails),
        }
        session.channel.iter().for_each(|channel| channel.writer.close(Presence::Exited, session.ack()));
        for path in 0..self.paths.len() {
            if self.paths[path].health == Health::Up {
                let header = self.header(Kind::Exited, path, session.ack());
                self.queue(path, self.paths[path].route, &header.to_bytes(), &mut cx.to_rails);
            }
        }
    }

    /// One side uses the path that the other has chosen, so that TCP's acks ride on our packets. One of `len` bytes
    /// may have taken any path.
    pub(super) fn follow(&mut self, id: PathId, len: usize, session: &mut Session) {
        if self.control.is_some_and(|at| self.paths[at].id != id)
            && self.own_incarnation > self.incarnation
            && len < SPREAD_MIN
        {
            self.control =
                self.paths.iter().position(|path| path.id == id && path.health == Health::Up).or(self.control);
            session.course = self.course();
        }
    }
}
