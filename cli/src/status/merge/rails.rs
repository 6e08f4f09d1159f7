//! Finds the rails that paths which are down or slow have in common.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use multirail::monitoring::report::{Health, Path, Peer, format_rate};

use super::count;
use super::job::{Job, Rank};

/// A host, and the name of its rail.
type End<'a> = (&'a str, &'a str);

/// For a far end whose own report does not tell which of its devices is meant.
const UNNAMED: [&str; 8] = ["rail #0", "rail #1", "rail #2", "rail #3", "rail #4", "rail #5", "rail #6", "rail #7"];

struct Sick<'a> {
    near: End<'a>,
    far: End<'a>,
    path: &'a Path,
    peer: &'a Peer,
}

/// A line for each rail, the one with most such paths first. Each path counts for one of its ends.
pub(super) fn sick(job: &Job) -> Vec<String> {
    let all = Vec::from_iter(job.ranks.iter().flat_map(|rank| paths_of(job, rank)));
    let mut counts = BTreeMap::<End<'_>, usize>::new();
    all.iter().flat_map(|sick| [sick.near, sick.far]).for_each(|end| *counts.entry(end).or_default() += 1);
    let mut blamed = BTreeMap::<End<'_>, Vec<&Sick<'_>>>::new();
    for sick in &all {
        let end =
            std::cmp::max_by_key(sick.near, sick.far, |end| (counts[end], !UNNAMED.contains(&end.1), Reverse(*end)));
        blamed.entry(end).or_default().push(sick);
    }
    let mut blamed = Vec::from_iter(blamed);
    blamed.sort_by_key(|(_, paths)| Reverse(paths.len()));
    blamed.iter().map(|(end, paths)| describe(*end, paths)).collect()
}

fn paths_of<'a>(job: &'a Job, rank: &'a Rank) -> impl Iterator<Item = Sick<'a>> {
    rank.sick_peers.iter().flat_map(move |peer| {
        let devices = job.find(&peer.identity).map(|far| &far.rails);
        let rails = devices.and_then(|all| all.first().filter(|&first| all.iter().all(|other| other == first)));
        peer.paths.iter().filter(|path| path.slow || path.health == Health::Down).map(move |path| {
            let far_rail = rails.and_then(|rails| rails.get(path.remote_rail)).map(String::as_str);
            let far_rail = far_rail.or(UNNAMED.get(path.remote_rail).copied()).unwrap_or("a rail");
            Sick { near: (&rank.identity.host, &path.rail), far: (&peer.identity.host, far_rail), path, peer }
        })
    })
}

fn describe(end: End<'_>, paths: &[&Sick<'_>]) -> String {
    let others = BTreeSet::from_iter(paths.iter().map(|sick| if sick.near == end { sick.far.0 } else { sick.near.0 }));
    let to = match others.first().filter(|_| others.len() == 1) {
        Some(host) => host.to_string(),
        None => count(others.len(), "host"),
    };
    let down = paths.iter().filter(|sick| sick.path.health == Health::Down).count();
    let mut states = Vec::from_iter((down > 0).then(|| format!("down on {}", count(down, "path"))));
    if let Some(slow) = paths.iter().find(|sick| sick.path.health != Health::Down) {
        let capacity = |path: &Path| path.capacity_bytes_per_second.unwrap_or_default();
        let [own, best] =
            [capacity(slow.path), slow.peer.paths.iter().map(capacity).fold(0.0, f64::max)].map(format_rate);
        states.push(format!("slow on {} ({own}, beside {best})", count(paths.len() - down, "path")));
    }
    format!("{} of {} is {} to {to}", end.1, end.0, states.join(" and "))
}
