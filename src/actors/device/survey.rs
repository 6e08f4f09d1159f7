//! The device's part of a report: rails, peers, connects and accepts, and the names for all the rest.

use super::Device;
use super::connect::Asker;
use crate::actors::context::Context;
use crate::actors::message::Stats;
use crate::actors::survey::{Survey, Via};
use crate::telemetry::events::Recording;
use crate::telemetry::report::{self, Activity, Description, Kind, Wait};
use crate::wire::{PeerId, StreamId};

impl Device {
    pub(in crate::actors) fn survey(&self, survey: &mut Survey) {
        let plain = |kind| Description::new(kind, None);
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

    /// All but what the scheduler counts.
    pub(super) fn stats(&self) -> Stats {
        let mut stats = Stats { streams: self.ends.len(), ..self.counters.clone() };
        self.peers.count(&mut stats);
        stats
    }

    /// Leaves the counts of bytes to those who keep them.
    pub(in crate::actors) fn report(&self, survey: Survey, cx: &Context) -> Activity {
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
        let identity = |id: Option<PeerId>| Some(self.peers.all.get(id?)?.identity());
        let requests = survey.oldest.iter().map(|waiter| report::Request {
            what: waiter.what,
            waits_for: waiter.wait,
            age_seconds: cx.now.since(waiter.since).as_secs_f64(),
            peer: identity(waiter.peer),
        });
        let unmatched = survey
            .messages
            .iter()
            .map(|(it, via)| report::Message { peer: identity(survey.peers.get(via).copied()), ..it.clone() });
        Activity {
            rails: rails.collect(),
            peers: self.peers.report(&survey, cx),
            requests: requests.collect(),
            unmatched: unmatched.collect(),
            history: cx.journal.history(),
            peer_count: stats.peers,
            request_count: survey.counts.values().sum(),
            longest_silence_seconds: self.peers.longest_silence().as_secs_f64(),
            streams: stats.streams,
            unmatched_messages: survey.unmatched,
            peers_lost: stats.peers_lost,
            stripes_voided: stats.stripes_voided,
            strays: stats.strays,
            stripes_of_open_receives: survey.stripes_landed,
            ..Activity::default()
        }
    }

    pub(in crate::actors) fn with_names(&self, recording: Recording) -> Recording {
        let rails = self.counters.rails.iter().map(|rail| rail.name.clone()).collect();
        Recording {
            rails,
            peers: self.peers.all.values().map(|peer| (peer.id, peer.identity())).collect(),
            ..recording
        }
    }
}
