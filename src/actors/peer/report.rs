//! What peers tell an operator: their part of a device's counters and reports, and which paths are slow.

use std::cmp::Reverse;
use std::time::Duration;

use slog::warn;

use super::path::{Health, Path};
use super::{Peer, Peers};
use crate::actors::context::Context;
use crate::actors::message::{PathId, Stats};
use crate::actors::survey::Survey;
use crate::telemetry::report::{self, PEERS_LISTED_MAX, format_rate};

impl Peer {
    pub(in crate::actors) fn identity(&self) -> report::Identity {
        report::Identity { host: self.process.host.clone(), pid: self.process.pid }
    }

    pub(super) fn tell_speed(&self, path: PathId, is_slow: bool, rates: [f64; 2], cx: &mut Context) {
        let (name, [own, best]) = (self.describe_path(&cx.own, path), rates.map(format_rate));
        let (verdict, event) = if is_slow { ("is slow", "slow") } else { ("has caught up", "fast") };
        warn!(cx.log, "{name} {verdict}: it carries {own}, and the best other path {best}");
        cx.journal.remember(format!("path {event}: {name}"));
    }

    /// Pings that are merely on their way count for less than a second, and so do not decide the order.
    fn trouble(&self) -> (u64, bool) {
        (self.silent_for.as_secs(), self.paths.iter().any(|path| path.health == Health::Down))
    }
}

impl Peers {
    pub(in crate::actors) fn count(&self, stats: &mut Stats) {
        stats.peers = self.all.len();
        stats.rails.iter_mut().zip(self.path_failures).for_each(|(rail, failures)| rail.path_failures = failures);
        for path in self.all.values().flat_map(|peer| &peer.paths) {
            let rail = &mut stats.rails[path.id.local.index()];
            rail.paths_up += usize::from(path.health == Health::Up);
            rail.paths_down += usize::from(path.health == Health::Down);
        }
    }

    pub(in crate::actors) fn longest_silence(&self) -> Duration {
        self.all.values().map(|peer| peer.silent_for).max().unwrap_or_default()
    }

    /// Those in trouble come first.
    pub(in crate::actors) fn report(&self, survey: &Survey, cx: &Context) -> Vec<report::Peer> {
        let waiting_on = |peer: &Peer| survey.counts.get(&Some(peer.id)).copied().unwrap_or(0);
        let speed = |peer: &Peer, path: &Path| survey.speeds.get(&(peer.id, path.id)).copied().unwrap_or_default();
        let is_slow = |peer: &Peer| peer.paths.iter().any(|path| speed(peer, path).1);
        let mut peers: Vec<_> = self.all.values().collect();
        peers.sort_by_cached_key(|peer| (Reverse(peer.trouble()), !is_slow(peer), waiting_on(peer) == 0, peer.id));
        let describe = |peer: &Peer| report::Peer {
            identity: peer.identity(),
            rank: survey.ranks.get(&peer.id).copied(),
            reached: peer.bound.is_some(),
            shares_memory: cx.sessions.all[peer.id].shares_memory(),
            silence_seconds: peer.silent_for.as_secs_f64(),
            streams: peer.streams,
            requests: waiting_on(peer),
            unacknowledged: cx.sessions.all[peer.id].may_lose_sends(),
            paths: peer.paths.iter().filter_map(|path| report_path(path, speed(peer, path), cx)).collect(),
        };
        peers.into_iter().take(PEERS_LISTED_MAX).map(describe).collect()
    }
}

/// `None` for a pair of rails that only stands by.
fn report_path(path: &Path, (capacity, slow): (Option<f64>, bool), cx: &Context) -> Option<report::Path> {
    let health = match path.health {
        Health::Untried => path.preferred.then_some(report::Health::Untried)?,
        Health::Up => report::Health::Up,
        Health::Down => report::Health::Down,
    };
    let (rail, remote_rail) = (cx.own.rails[path.id.local.index()].name.clone(), path.id.remote.index());
    Some(report::Path {
        rail,
        remote_rail,
        health,
        silence_seconds: path.silence(cx.now).as_secs_f64(),
        capacity_bytes_per_second: capacity,
        round_trip_seconds: (!path.round_trip.is_zero()).then_some(path.round_trip.as_secs_f64()),
        failures: path.failures,
        slow,
    })
}
