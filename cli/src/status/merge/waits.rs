//! Follows who waits for whom to its roots: a rank that waits for no other, or a cycle.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use multirail::monitoring::report::{Identity, Kind, Request};
use petgraph::Direction::Incoming;
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Bfs, EdgeRef, Reversed, Walker};

use super::job::{Job, Rank};
use super::{FINDINGS_MAX, count};
use crate::status::text::{self, SILENCE_MIN_SECONDS, age};

/// The most steps of a cycle that are printed.
const STEPS_MAX: usize = 4;
/// The most roots whose waiters are counted in full. Each count may visit the whole job.
const WEIGHED_MAX: usize = 64;

/// An edge leads from a rank to the peer that one of its requests waits for.
type Graph<'a> = DiGraph<&'a Identity, &'a Request>;

/// Those that most ranks wait for come first, but ranks that are stopped or gone before all others.
pub(super) fn roots(job: &Job) -> Vec<String> {
    let graph = graph_of(job);
    let is_healthy = |node| job.find(graph[node]).is_some_and(|rank| rank.trouble.is_none());
    let is_root = |group: &Vec<NodeIndex>| {
        let members = HashSet::<&NodeIndex>::from_iter(group);
        let is_idle = |node| is_healthy(node) && job.find(graph[node]).is_some_and(|rank| rank.waits.is_empty());
        let matters = !is_idle(group[0]) || graph.neighbors_directed(group[0], Incoming).next().is_some();
        matters && group.iter().flat_map(|&node| graph.neighbors(node)).all(|next| members.contains(&next))
    };
    let mut roots = Vec::from_iter(kosaraju_scc(&graph).into_iter().filter(is_root));
    let more = roots.len().saturating_sub(FINDINGS_MAX);
    let direct_waiters = |node| graph.neighbors_directed(node, Incoming).count();
    roots.sort_by_cached_key(|group| (is_healthy(group[0]), Reverse(group.len() + direct_waiters(group[0]))));

    let behind = |group: &[_]| Bfs::new(Reversed(&graph), group[0]).iter(Reversed(&graph)).count() - group.len();
    let mut weighed = Vec::from_iter(roots.iter().take(WEIGHED_MAX).map(|group| (group, behind(group))));
    weighed.sort_by_key(|&(group, behind)| (is_healthy(group[0]), Reverse(group.len() + behind)));
    let mut lines = Vec::new();
    for (group, behind) in weighed.into_iter().take(FINDINGS_MAX) {
        match graph.neighbors(group[0]).next() {
            None => lines.extend(describe_rank(job, graph[group[0]])),
            Some(_) => lines.extend(describe_cycle(job, &graph, group)),
        }
        lines.extend((behind > 0).then(|| format!("  {} behind that", count(behind, "rank") + verb(behind))));
    }
    lines.extend((more > 0).then(|| format!("and {} like these", count(more, "more root"))));
    lines
}

fn verb(subjects: usize) -> &'static str {
    if subjects == 1 { " waits" } else { " wait" }
}

/// A rank in trouble waits for nobody, so that it is always a root.
fn graph_of(job: &Job) -> Graph<'_> {
    let (mut graph, mut nodes) = (Graph::new(), HashMap::new());
    for rank in &job.ranks {
        let from = *nodes.entry(&rank.identity).or_insert_with(|| graph.add_node(&rank.identity));
        for request in rank.waits.iter().filter(|_| rank.trouble.is_none()) {
            let Some(peer) = &request.peer else { continue };
            let to = *nodes.entry(peer).or_insert_with(|| graph.add_node(peer));
            graph.add_edge(from, to, request);
        }
    }
    graph
}

fn describe_rank(job: &Job, identity: &Identity) -> Vec<String> {
    let name = job.name(identity);
    let state = match job.find(identity) {
        None if job.hosts.contains(&identity.host) => "is not in its host's report: it has ended, or was not asked",
        None => "is on a host that did not answer",
        Some(Rank { trouble: Some(trouble), .. }) => trouble,
        Some(rank) => match rank.waits.first() {
            Some(request) => return describe_wait(job, rank, request),
            None => "waits for nothing: its program is busy, or stuck outside multirail",
        },
    };
    vec![format!("{name} {state}")]
}

/// Walks along each rank's oldest wait until it comes round.
fn describe_cycle(job: &Job, graph: &Graph<'_>, group: &[NodeIndex]) -> Vec<String> {
    let (mut steps, mut seen, mut node) = (Vec::new(), HashMap::new(), group[0]);
    while *seen.entry(node).or_insert(steps.len()) == steps.len() {
        let oldest = graph.edges(node).max_by(|a, b| a.weight().age_seconds.total_cmp(&b.weight().age_seconds));
        let edge = oldest.expect("each rank of a cycle waits for another");
        steps.extend(job.find(graph[node]).map(|rank| (rank, *edge.weight())));
        node = edge.target();
    }
    let mut cycle = steps.split_off(seen[&node]);
    // The step that shows a mismatch or a silent peer is the one to read first.
    let telling = cycle.iter().position(|&(rank, request)| describe_wait(job, rank, request).len() > 1);
    cycle.rotate_left(telling.unwrap_or(0));
    let mut lines = vec![format!("{} in a cycle:", count(group.len(), "rank") + verb(group.len()))];
    let shown = cycle.iter().take(STEPS_MAX).flat_map(|&(rank, request)| describe_wait(job, rank, request));
    lines.extend(shown.map(|line| format!("  {line}")));
    lines.extend((cycle.len() > STEPS_MAX).then(|| format!("  and {} more", cycle.len() - STEPS_MAX)));
    lines
}

/// One line, and another for each hint at the cause.
fn describe_wait(job: &Job, rank: &Rank, request: &Request) -> Vec<String> {
    let peer = request.peer.as_ref().map_or("any rank".into(), |peer| job.name(peer));
    let label = match (request.what.communicator, request.what.tag) {
        (Some(communicator), Some(tag)) => format!(" (tag {tag}, communicator {communicator})"),
        (Some(communicator), None) => format!(" (any tag, communicator {communicator})"),
        (None, _) => String::new(),
    };
    let (name, what) = (job.name(&rank.identity), text::wait(request.waits_for, &peer));
    let mut lines = vec![format!("{name} has waited {} for {what}{label}", age(request.age_seconds))];

    let from_there = rank.unmatched.iter().find(|message| request.peer.is_none() || message.peer == request.peer);
    if let Some(message) = from_there.filter(|_| request.what.kind == Kind::TaggedReceive) {
        let from = message.peer.as_ref().map_or_else(|| format!("source {}", message.source), |peer| job.name(peer));
        let (tag, communicator) = (message.tag, message.communicator);
        lines.push(format!("  it holds an unmatched message from {from} with tag {tag}, communicator {communicator}"));
    }
    let sick = rank.sick_peers.iter().find(|peer| Some(&peer.identity) == request.peer.as_ref());
    if let Some(silent) = sick.filter(|peer| peer.silence_seconds >= SILENCE_MIN_SECONDS) {
        lines.push(format!("  no rail has brought it an answer from there for {}", age(silent.silence_seconds)));
    }
    lines
}
