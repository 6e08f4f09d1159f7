//! The device's part of a report: rails, peers, connects and accepts, and the names for all the rest.

use std::cmp::Reverse;
use std::time::Duration;

use super::Device;
use super::connect::Asker;
use super::path::{Health, Path};
use super::peer::Peer;
use crate::actors::Time;
use crate::actors::survey::{Survey, Via};
use crate::telemetry::events::Recording;
use crate::telemetry::report::{self, Activity, Description, Identity, Kind, PEERS_LISTED_MAX, Wait};
use crate::wire::StreamId;

impl Peer {
    pub(super) fn identity(&self) -> Identity {
        Identity { host: self.process.host.clone(), pid: self.process.pid }
    }

    /// Pings that are merely on their way count for less than a second, and so do not decide the order.
    fn trouble(&self) -> (u64, bool) {
        (self.silent_for.as_secs(), self.paths.iter().any(|path| path.health == Health::Down))
    }
}

impl Device {
    pub(in crate::actors) fn survey(&self, survey: &mut Survey) {
        let plain = |kind| Description { kind, bytes: None, tag: None, rank: None };
        for (id, end) in &self.ends {
            let (Some(peer), stream) = (end.peer, Via::Stream(StreamId(id as u16))) else { continue };
            survey.peers.insert(stream, peer);
            let Some(connecting) = &end.connecting else { continue };
            match connecting.asker {
                Asker::Caller(_) => survey.add(plain(Kind::Connect), Wait::Connection, connecting.since, stream),
                Asker::Service(service, token) => _ = survey.peers.insert(Via::Dial(service, token), peer),
            }
        }
        for listener in self.listeners.values() {
            (0..listener.backlog.takers())
                .for_each(|_| survey.add(plain(Kind::Accept), Wait::Connect, listener.asked_at, Via::Nobody));
        }
    }

    /// Leaves the counts of bytes to those who keep them.
    pub(in crate::actors) fn report(&self, survey: Survey, now: Time) -> Activity {
        let stats = self.stats();
        let rails = stats.rails.into_iter().zip(self.wrote).map(|(rail, stripes_received)| report::Rail {
            name: rail.name,
            paths_up: rail.paths_up,
            paths_down: rail.paths_down,
            failovers: rail.path_failures,
            fences: rail.fences,
            stripes_received,
            ..report::Rail::default()
        });
        let waiting_on = |peer: &Peer| survey.counts.get(&Some(peer.id)).copied().unwrap_or(0);
        let mut peers: Vec<_> = self.peers.values().collect();
        peers.sort_by_cached_key(|peer| (Reverse(peer.trouble()), waiting_on(peer) == 0, peer.id));
        let silence = peers.iter().map(|peer| peer.silent_for).max().unwrap_or(Duration::ZERO);
        let peers = peers.into_iter().take(PEERS_LISTED_MAX).map(|peer| report::Peer {
            identity: peer.identity(),
            reached: peer.bound.is_some(),
            silence_seconds: peer.silent_for.as_secs_f64(),
            streams: peer.streams,
            requests: waiting_on(peer),
            unacknowledged: peer.session.owed().is_some(),
            paths: peer.paths.iter().filter_map(|path| self.report_path(path, now)).collect(),
        });
        let requests = survey.oldest.iter().map(|waiter| report::Request {
            what: waiter.what,
            waits_for: waiter.wait,
            age_seconds: now.since(waiter.since).as_secs_f64(),
            peer: waiter.peer.and_then(|id| self.peers.get(&id)).map(Peer::identity),
        });
        Activity {
            rails: rails.collect(),
            peers: peers.collect(),
            requests: requests.collect(),
            peer_count: stats.peers,
            request_count: survey.counts.values().sum(),
            longest_silence_seconds: silence.as_secs_f64(),
            streams: stats.streams,
            unmatched_messages: survey.unmatched,
            peers_lost: stats.peers_lost,
            stripes_voided: stats.stripes_voided,
            strays: stats.strays,
            stripes_of_open_receives: survey.stripes_landed,
            ..Activity::default()
        }
    }

    /// `None` for a pair of rails that only stands by.
    fn report_path(&self, path: &Path, now: Time) -> Option<report::Path> {
        let health = match path.health {
            Health::Untried => path.preferred.then_some(report::Health::Untried)?,
            Health::Up => report::Health::Up,
            Health::Down => report::Health::Down,
        };
        let (rail, remote_rail) = (self.own.rails[path.id.local.index()].name.clone(), path.id.remote.index());
        Some(report::Path { rail, remote_rail, health, silence_seconds: path.silence(now).as_secs_f64() })
    }

    pub(in crate::actors) fn with_names(&self, recording: Recording) -> Recording {
        let rails = self.own.rails.iter().map(|rail| rail.name.clone()).collect();
        Recording { rails, peers: self.peers.values().map(|peer| (peer.id, peer.identity())).collect(), ..recording }
    }
}
