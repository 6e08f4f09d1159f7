//! The peer actor: one remote device. It sends its session's packets, and judges its paths and its life.

mod doubt;
mod lag;
mod laps;
mod linger;
mod liveness;
mod neighbour;
mod packets;
mod path;
mod report;
mod table;
#[cfg(test)]
mod tests;

use std::fmt::Write;
use std::time::Duration;

pub(super) use self::table::{Intake, PEERS_MAX, Peers};

use self::path::{Health, Pace, Path};
use crate::actors::context::Context;
use crate::actors::identity::Identity;
use crate::actors::message::{PathId, PeerMsg, RailMsg, SchedulerMsg, TargetId, Terms};
use crate::actors::session::Session;
use crate::actors::time::Time;
use crate::error::Error;
use crate::fabric::Route;
use crate::wire::{Address, Incarnation, Modes, PeerId, Process, Profile, RailSet};

/// On one tcp rail, a long message moves about a tenth faster in writes of this size than in one.
const LONE_RAIL_WRITE_MAX: u64 = 512 << 10;

pub(super) struct Peer {
    pub(super) id: PeerId,
    pub(super) incarnation: Incarnation,
    own_incarnation: Incarnation,
    pub(super) process: Process,
    /// The peer's name for the session. `None` until its first ping or pong.
    pub(super) bound: Option<PeerId>,
    pub(super) rails: Vec<Address>,
    /// Its streams: all of them, and those that wait for its `Close`.
    pub(super) streams: usize,
    pub(super) closing: usize,
    /// It is to be pinged although nothing waits on it.
    pub(super) doubted: bool,
    /// Our rails whose present inbound endpoint and keys it has not been told of.
    pub(super) untold: RailSet,
    paths: Vec<Path>,
    /// The path that carries the session.
    control: Option<usize>,
    /// The path of the last packet that could take any.
    spread_to: usize,
    answered_at: Option<Time>,
    /// How long it has left every ping unanswered while something depended on it.
    silent_for: Duration,
    /// Its present silence has had a warning.
    is_reported: bool,
    /// At the last tick.
    was_waited_on: bool,
    /// It has been sent a probe through its channel, and not been heard since.
    is_probed: bool,
}

impl Peer {
    fn new(id: PeerId, incarnation: Incarnation, process: Process, own: &Identity) -> Self {
        let (bound, rails, streams, closing, doubted, untold, paths, control, answered_at, silent_for) =
            Default::default();
        Self {
            id,
            incarnation,
            own_incarnation: own.incarnation,
            process,
            bound,
            rails,
            streams,
            closing,
            doubted,
            untold,
            paths,
            control,
            answered_at,
            silent_for,
            spread_to: 0,
            is_reported: false,
            was_waited_on: false,
            is_probed: false,
        }
    }

    pub(super) fn handle(&mut self, msg: PeerMsg, cx: &mut Context) {
        match msg {
            PeerMsg::Breach(how) => self.give_up(&format!("broke the protocol: {how}"), cx),
            PeerMsg::Stuck(span) => {
                // Pongs are the clock of a stall, so pings must stay brisk.
                cx.session(self.id).used_at = cx.now;
                self.judge_stuck(span, cx);
            }
            PeerMsg::Speed { path, is_slow, own, best } => self.tell_speed(path, is_slow, [own, best], cx),
            PeerMsg::Refused(path) => self.take_refusal(path, cx),
            PeerMsg::Doubt(id) => self.paths.iter_mut().filter(|path| path.id == id).for_each(Path::doubt),
            PeerMsg::Send(frame) => cx.tell_peer(self.id, frame),
        }
    }

    /// Starts the session. False if the two sides have no way to move a stripe.
    pub(super) fn bind(&mut self, session: PeerId, profile: Profile, cx: &mut Context) -> bool {
        let ours = &cx.own.profile;
        let Some(mode) = ours.modes.agree(profile.modes) else { return false };
        (self.bound, self.process) = (Some(session), profile.process);
        self.learn_rails(&cx.own, profile.rails);
        let session = &mut cx.sessions.all[self.id];
        session.set_packet_max(ours.packet_max.min(profile.packet_max) as usize);
        session.part_max = ours.part_max.min(profile.part_max) as usize;
        session.regions = (mode != Modes::TAGGED).then(Default::default);
        let wide_notices = ours.modes.agree_on_wide_notices(profile.modes);
        let write_max = if cx.own.batches && mode != Modes::TAGGED { LONE_RAIL_WRITE_MAX } else { u64::MAX };
        let operation_max = ours.operation_max.min(profile.operation_max).min(write_max) as usize;
        let pieces_max = if mode == Modes::TAGGED { 1 } else { cx.own.pieces_max };
        cx.tell_scheduler(SchedulerMsg::PeerUp(
            self.id,
            Terms { incarnation: self.incarnation, mode, wide_notices, operation_max, pieces_max },
        ));
        true
    }

    fn has_work(&self, session: &Session) -> bool {
        session.is_waited_on()
            || session.has_unacked()
            || self.closing > 0
            || self.doubted
            || session.unread().is_some()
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
            for (id, preferred) in own.paths_to(&rails) {
                let at = self.find_or_add_path(id);
                self.paths[at].preferred = preferred;
            }
            self.rails = rails;
        }
    }

    /// Any pair that a ping came over can be answered, even if we would not have tried it.
    fn path(&mut self, id: PathId) -> Option<usize> {
        (id.remote.index() < self.rails.len()).then(|| self.find_or_add_path(id))
    }

    fn find_or_add_path(&mut self, id: PathId) -> usize {
        self.paths.iter().position(|path| path.id == id).unwrap_or_else(|| {
            self.paths.push(Path::new(id, false));
            self.paths.len() - 1
        })
    }

    fn forget_targets(&self, cx: &mut Context) {
        for path in &self.paths {
            for route in [Route::Control, Route::Spare].into_iter().filter(|&route| path.address_given[route as usize])
            {
                let target = TargetId { peer: self.id, rail: path.id.remote, route: Some(route) };
                cx.tell_rail(path.id.local, RailMsg::Forget(target));
            }
        }
    }

    /// Whether a path that stands by is needed: one of its rails has no other that works.
    fn needs(&self, path: usize, pace: &Pace, now: Time) -> bool {
        let id = self.paths[path].id;
        let works = |other: &Path| other.health == Health::Up && other.silence(now) < 2 * other.timeout(pace);
        let mut others = self.paths.iter().filter(|other| other.id != id && works(other));
        !others.clone().any(|other| other.id.local == id.local) || !others.any(|other| other.id.remote == id.remote)
    }

    /// The names of the local rails that have been tried.
    fn rails_tried<'a>(&self, own: &'a Identity) -> Vec<&'a str> {
        let tried = |index| self.paths.iter().any(|path| path.id.local.index() == index);
        own.rails.iter().enumerate().filter(|&(index, _)| tried(index)).map(|(_, rail)| rail.name.as_str()).collect()
    }

    /// Names a path by its local rail, and by the remote one too where that is not enough.
    fn describe_path(&self, own: &Identity, id: PathId) -> String {
        let mut text = format!("{} to peer {}", own.rails[id.local.index()].name, self.process);
        if self.paths.iter().any(|other| other.id.local == id.local && other.id != id) {
            _ = write!(text, ", its rail {},", id.remote.index());
        }
        text
    }
}
