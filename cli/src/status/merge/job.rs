//! The ranks of a job, with as much of each report as a merge needs.

use std::collections::{BTreeSet, HashMap, HashSet};

use multirail::monitoring::report::{Health, Identity, Message, Peer, Request};

use super::count;
use crate::status::text::SILENCE_MIN_SECONDS;
use crate::status::{Listing, Seen};

/// A request that is younger than this is no sign of a hang.
const AGE_MIN_SECONDS: f64 = 1.0;

#[derive(Default)]
pub(super) struct Job {
    pub(super) ranks: Vec<Rank>,
    places: HashMap<Identity, usize>,
    /// Each process, as its host's report has it.
    added: HashSet<(String, u32, Identity)>,
    /// A name that several processes go by.
    pub(super) ambiguous: Option<Identity>,
    /// Those that have reported.
    pub(super) hosts: BTreeSet<String>,
    /// Those that any rank has a peer on.
    peers_hosts: BTreeSet<String>,
}

/// A process that has reported, or that its host has reported on.
pub(super) struct Rank {
    pub(super) identity: Identity,
    pub(super) number: Option<u32>,
    /// Why it has not said all. It follows the rank's name.
    pub(super) trouble: Option<String>,
    /// The requests that have waited long, oldest first within each device.
    pub(super) waits: Vec<Request>,
    pub(super) unmatched: Vec<Message>,
    /// Those that are silent, or have a path that is down or slow.
    pub(super) sick_peers: Vec<Peer>,
    /// The names of the rails of each device.
    pub(super) rails: Vec<Vec<String>>,
}

impl Job {
    pub(super) fn add(&mut self, Listing { host, processes }: Listing) {
        processes.into_iter().for_each(|seen| self.add_process(&host, seen));
        self.hosts.insert(host);
    }

    fn add_process(&mut self, host: &str, seen: Seen) {
        let told = seen.runtimes.iter().find_map(|runtime| runtime.identity.clone());
        let identity = told.unwrap_or_else(|| Identity { host: host.into(), pid: seen.inner_pid });
        // A launcher may run the command once for each rank of a host.
        if !self.added.insert((host.into(), seen.pid, identity.clone())) {
            return;
        }
        let place = self.places.entry(identity.clone()).or_insert(self.ranks.len());
        if *place < self.ranks.len() {
            self.ambiguous = Some(identity.clone());
            *place = if seen.error.is_some() { self.ranks.len() } else { *place };
        }
        self.hosts.insert(identity.host.clone());
        let (waits, unmatched, sick_peers, rails) = Default::default();
        let mut rank = Rank { identity, number: seen.rank, trouble: seen.error, waits, unmatched, sick_peers, rails };
        for device in seen.runtimes.into_iter().flat_map(|runtime| runtime.devices) {
            let Some(activity) = device.activity else {
                let error = device.error.unwrap_or_default();
                rank.trouble.get_or_insert(format!("has no report of device {}: {error}", device.name));
                continue;
            };
            self.peers_hosts.extend(activity.peers.iter().map(|peer| peer.identity.host.clone()));
            rank.waits.extend(activity.requests.into_iter().filter(|request| request.age_seconds >= AGE_MIN_SECONDS));
            rank.unmatched.extend(activity.unmatched);
            rank.sick_peers.extend(activity.peers.into_iter().filter(is_sick));
            rank.rails.push(activity.rails.into_iter().map(|rail| rail.name).collect());
        }
        self.ranks.push(rank);
    }

    pub(super) fn find(&self, identity: &Identity) -> Option<&Rank> {
        self.places.get(identity).map(|&at| &self.ranks[at])
    }

    pub(super) fn name(&self, identity: &Identity) -> String {
        let number = self.find(identity).and_then(|rank| rank.number);
        number.map_or_else(|| identity.to_string(), |number| format!("rank {number} on {identity}"))
    }

    pub(super) fn silent_hosts(&self) -> Vec<String> {
        self.peers_hosts.difference(&self.hosts).cloned().collect()
    }

    pub(super) fn summary(&self) -> String {
        let waiting = self.ranks.iter().filter(|rank| !rank.waits.is_empty()).count();
        let (ranks, hosts) = (count(self.ranks.len(), "rank"), count(self.hosts.len(), "host"));
        format!("{ranks} on {hosts}, {waiting} with a request older than {AGE_MIN_SECONDS} s")
    }
}

fn is_sick(peer: &Peer) -> bool {
    peer.silence_seconds >= SILENCE_MIN_SECONDS || peer.paths.iter().any(|it| it.slow || it.health == Health::Down)
}
