//! What a device keeps for one peer, and how packets leave for it.

use std::fmt::Write;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::path::{Health, Pace, Path, route_of};
use super::session::Session;
use super::{Identity, pairing};
use crate::actors::buffer::{Buffer, Pool};
use crate::actors::rail::{RailMsg, TargetId};
use crate::actors::{Context, PathId, Time};
use crate::error::Error;
use crate::fabric::Route;
use crate::wire::{Address, Header, Incarnation, Kind, Modes, PeerId, Ping, Process, RegionId};

pub(super) struct Peer {
    pub(super) id: PeerId,
    pub(super) incarnation: Incarnation,
    pub(super) process: Process,
    /// The peer's name for the session, and the mode agreed. `None` until its first ping or pong.
    pub(super) bound: Option<(PeerId, Modes)>,
    pub(super) rails: Vec<Address>,
    pub(super) paths: Vec<Path>,
    /// The path that carries the session.
    pub(super) control: Option<usize>,
    pub(super) session: Session,
    /// The earliest entry that it has among the device's flush timers.
    pub(super) timer_at: Time,
    /// The regions whose keys it has been given.
    pub(super) regions: FxHashSet<RegionId>,
    /// Its streams: all of them, those with requests waiting, and those that wait for its `Close`.
    pub(super) streams: usize,
    pub(super) waiting: usize,
    pub(super) closing: usize,
    /// It is in the device's list of peers to look at on each tick.
    pub(super) watched: bool,
    /// It is to be pinged although nothing waits on it.
    pub(super) doubted: bool,
    /// When a frame last went either way.
    pub(super) used_at: Time,
    pub(super) answered_at: Option<Time>,
    /// How long it has left every ping unanswered while something depended on it.
    pub(super) silent_for: Duration,
}

impl Peer {
    pub(super) fn new(id: PeerId, incarnation: Incarnation, process: Process, now: Time) -> Self {
        Self {
            id,
            incarnation,
            process,
            bound: None,
            rails: Vec::new(),
            paths: Vec::new(),
            control: None,
            session: Session::new(),
            timer_at: Time::NEVER,
            regions: FxHashSet::default(),
            streams: 0,
            waiting: 0,
            closing: 0,
            watched: false,
            doubted: false,
            used_at: now,
            answered_at: None,
            silent_for: Duration::ZERO,
        }
    }

    /// Whether a request, open or completed, would be lost with this peer.
    pub(super) fn is_depended_on(&self) -> bool {
        self.waiting > 0 || self.session.owed().is_some()
    }

    pub(super) fn has_work(&self) -> bool {
        self.waiting + self.closing > 0 || self.session.has_unacked() || self.doubted
    }

    /// An error that says that this peer did `what`.
    pub(super) fn error(&self, own: &Identity, what: &str) -> Error {
        let rails = self.rails_tried(own).into_iter().map(String::from).collect();
        Error::of_peer(self.process.to_string(), rails, format!("peer {} {what}", self.process))
    }

    /// Adds paths for `rails`. A handle may have named only the first few.
    pub(super) fn learn_rails(&mut self, own: &Identity, rails: Vec<Address>) {
        if rails.len() > self.rails.len() {
            self.paths.iter_mut().for_each(|path| path.preferred = false);
            for (id, preferred) in pairing::candidates(own, &rails) {
                let at = self.find_or_add_path(id);
                self.paths[at].preferred = preferred;
            }
            self.rails = rails;
        }
    }

    /// Any pair that a ping came over can be answered, even if we would not have tried it.
    pub(super) fn path(&mut self, id: PathId) -> Option<usize> {
        (id.remote.index() < self.rails.len()).then(|| self.find_or_add_path(id))
    }

    fn find_or_add_path(&mut self, id: PathId) -> usize {
        self.paths.iter().position(|path| path.id == id).unwrap_or_else(|| {
            self.paths.push(Path::new(id, false));
            self.paths.len() - 1
        })
    }

    pub(super) fn header(&self, own: &Identity, kind: Kind, path: usize) -> Header {
        Header {
            kind,
            rail: self.paths[path].id.local,
            from: own.incarnation,
            to: self.incarnation,
            from_session: self.id,
            to_session: self.bound.map_or(PeerId(0), |(session, _)| session),
            seq: 0,
            ack: self.session.ack(),
        }
    }

    pub(super) fn emit(
        &mut self,
        path: usize,
        route: Route,
        header: Header,
        body: Option<Buffer>,
        cx: &mut Context<'_>,
    ) {
        let path = &mut self.paths[path];
        let to = TargetId { peer: self.id, rail: path.id.remote, route: Some(route) };
        if !std::mem::replace(&mut path.taught[route as usize], true) {
            cx.tell_rail(path.id.local, RailMsg::Learn(to, self.rails[to.rail.index()]));
        }
        cx.tell_rail(path.id.local, RailMsg::Packet(to, header, body));
    }

    /// Sends `ping` as a ping or as a pong.
    pub(super) fn emit_ping(
        &mut self,
        path: usize,
        header: Header,
        ping: Ping,
        own: &Identity,
        pool: &mut Pool,
        cx: &mut Context<'_>,
    ) {
        if ping.renew {
            cx.tell_rail(self.paths[path].id.local, RailMsg::RenewSpare);
        }
        let body = pool.filled(|bytes| ping.encode(&own.profile, bytes));
        self.emit(path, route_of(ping), header, Some(body), cx);
    }

    fn emit_data(&mut self, own: &Identity, path: usize, (seq, body): (u64, Buffer), cx: &mut Context<'_>) {
        let header = Header { seq, ..self.header(own, Kind::Data, path) };
        self.emit(path, self.paths[path].route, header, Some(body), cx);
    }

    /// Sends the frames that are waiting, or failing that the ack. With no path, they wait for one.
    pub(super) fn flush(&mut self, own: &Identity, cx: &mut Context<'_>) {
        let mut ack_due = self.session.flushed();
        let Some(path) = self.control else { return };
        while let Some(packet) = self.session.next_packet(cx.now) {
            self.emit_data(own, path, packet, cx);
            ack_due = false;
        }
        if ack_due {
            self.emit(path, self.paths[path].route, self.header(own, Kind::Ack, path), None, cx);
        }
    }

    /// Moves the session to `path`, and sends again there all that is not acked.
    pub(super) fn reroute(&mut self, own: &Identity, path: Option<usize>, cx: &mut Context<'_>) {
        self.control = path;
        if let Some(path) = path {
            self.session.repeat(cx.now).into_iter().for_each(|packet| self.emit_data(own, path, packet, cx));
            self.flush(own, cx);
        }
    }

    /// One side uses the path that the other has chosen, so that TCP's acks ride on our packets.
    pub(super) fn follow(&mut self, own: &Identity, id: PathId) {
        if own.incarnation > self.incarnation && self.control.is_some_and(|at| self.paths[at].id != id) {
            self.control =
                self.paths.iter().position(|path| path.id == id && path.health == Health::Up).or(self.control);
        }
    }

    pub(super) fn forget_targets(&self, cx: &mut Context<'_>) {
        for path in &self.paths {
            for route in [Route::Control, Route::Spare].into_iter().filter(|&route| path.taught[route as usize]) {
                let target = TargetId { peer: self.id, rail: path.id.remote, route: Some(route) };
                cx.tell_rail(path.id.local, RailMsg::Forget(target));
            }
        }
    }

    /// Whether a path that stands by is needed: one of its rails has no other that works.
    pub(super) fn needs(&self, path: usize, pace: &Pace, now: Time) -> bool {
        let id = self.paths[path].id;
        let works = |other: &Path| other.health == Health::Up && other.silence(now) < 2 * pace.path_timeout;
        let mut others = self.paths.iter().filter(|other| other.id != id && works(other));
        !others.clone().any(|other| other.id.local == id.local) || !others.any(|other| other.id.remote == id.remote)
    }

    /// The names of the local rails that have been tried.
    pub(super) fn rails_tried<'a>(&self, own: &'a Identity) -> Vec<&'a str> {
        let tried = |index| self.paths.iter().any(|path| path.id.local.index() == index);
        own.rails.iter().enumerate().filter(|&(index, _)| tried(index)).map(|(_, rail)| rail.name.as_str()).collect()
    }

    /// Names a path by its local rail, and by the remote one too where that is not enough.
    pub(super) fn describe_path(&self, own: &Identity, id: PathId) -> String {
        let mut text = format!("{} to peer {}", own.rails[id.local.index()].name, self.process);
        if self.paths.iter().any(|other| other.id.local == id.local && other.id != id) {
            _ = write!(text, ", its rail {},", id.remote.index());
        }
        text
    }
}
