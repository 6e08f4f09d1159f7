//! Reports, for a person.

use multirail::monitoring::report::{
    Activity, Device, Health, Kind, Message, Path, Peer, Rail, Request, Runtime, Wait, format_rate,
};
use multirail::units::format_size;

use super::Seen;
use crate::console::{self, Align};

/// The most peers, and the most requests, that are shown for a device. The JSON has more.
const ROWS_MAX: usize = 10;
/// The most peers whose paths are shown in full, and the most rare events.
const DETAILED_MAX: usize = 2;
const INCIDENTS_MAX: usize = 5;
/// A ping that has been out for less than this is merely on its way.
pub(super) const SILENCE_MIN_SECONDS: f64 = 1.0;

pub(super) fn describe(processes: &[Seen]) -> String {
    processes.iter().map(process).collect::<Vec<_>>().join("\n")
}

fn process(seen: &Seen) -> String {
    let rank = seen.rank.map_or(String::new(), |rank| format!(", rank {rank}"));
    let error = seen.error.as_ref().map_or(String::new(), |error| format!(" {error}"));
    let runtimes: String = seen.runtimes.iter().map(|it| runtime(it, seen.runtimes.len() > 1)).collect();
    format!("process {} ({}{rank}){error}\n{runtimes}", seen.pid, seen.command)
}

fn runtime(runtime: &Runtime, one_of_several: bool) -> String {
    let prefix = if one_of_several { format!("runtime {}, ", runtime.number) } else { String::new() };
    let mut lines: Vec<_> =
        runtime.metrics_address.iter().map(|at| format!("metrics at http://{at}/metrics\n")).collect();
    lines.extend(runtime.devices.iter().map(device));
    lines.extend(runtime.devices.is_empty().then(|| "its first device is still opening, or failed to\n".into()));
    lines.iter().map(|line| format!("{prefix}{line}")).collect()
}

fn device(device: &Device) -> String {
    let Device { name, provider, protocol, placement, .. } = device;
    let body = device.activity.as_ref().map_or_else(|| device.error.clone().unwrap_or_default(), activity);
    let body: String = body.lines().map(|line| format!("  {line}").trim_end().to_owned() + "\n").collect();
    format!("device {name} (provider {provider}, protocol {protocol}, placement {placement})\n{body}")
}

fn activity(activity: &Activity) -> String {
    let rails = activity.rails.iter().map(rail);
    let detailed = activity.peers.iter().take(DETAILED_MAX);
    let paths = Vec::from_iter(detailed.flat_map(|peer| peer.paths.iter().map(move |it| path(peer, it))));
    let mut parts = vec![
        table(["rail", "sending", "receiving", "health", "failovers"], rails, activity.rails.len()),
        table(["peer", "rank", "health", "requests", "paths"], activity.peers.iter().map(peer), activity.peer_count),
        table(["path", "to", "capacity", "round trip", "failures"], paths.iter().cloned(), paths.len()),
        table(
            ["request", "size", "tag", "comm", "age", "waits for"],
            activity.requests.iter().map(request),
            activity.request_count,
        ),
        table(
            ["unmatched message from", "size", "tag", "comm"],
            activity.unmatched.iter().take(ROWS_MAX).map(message),
            activity.unmatched.len().min(ROWS_MAX),
        ),
    ];
    if activity.request_count == 0 {
        parts.push("no request is waiting\n".into());
    }
    let counts = [
        ("messages that no receive has matched", activity.unmatched_messages as u64),
        ("peers lost", activity.peers_lost),
    ];
    parts.push(
        counts.iter().filter(|(_, count)| *count > 0).map(|(what, count)| format!("{what}: {count}\n")).collect(),
    );
    let recent = &activity.history[activity.history.len().saturating_sub(INCIDENTS_MAX)..];
    parts.push(recent.iter().map(|it| format!("{} ago, {}\n", age(it.age_seconds), it.what)).collect());
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>, count: usize) -> String {
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows.take(ROWS_MAX)).collect();
    match count {
        0 => String::new(),
        1..=ROWS_MAX => console::table(&rows, Align::Left),
        _ => format!("{}and {} more\n", console::table(&rows, Align::Left), count - ROWS_MAX),
    }
}

fn rail(rail: &Rail) -> [String; 5] {
    let health = match (rail.paths_up, rail.paths_down) {
        _ if !rail.answered => "its thread does not answer".into(),
        (0, 0) => "unused".into(),
        (up, 0) if rail.paths_slow == up => "SLOW".into(),
        (up, 0) if rail.paths_slow > 0 => format!("SLOW on {} of {up} paths", rail.paths_slow),
        (_, 0) => "up".into(),
        (0, _) => "DOWN".into(),
        (up, down) => format!("DOWN on {down} of {} paths", up + down),
    };
    let received = rail.bytes_received_per_second;
    let about = if rail.stripes_received > 0 && received.is_some_and(|rate| rate > 0.0) { "~" } else { "" };
    let received = format!("{about}{}", rate(received));
    [rail.name.clone(), rate(rail.bytes_sent_per_second), received, health, rail.failovers.to_string()]
}

fn peer(peer: &Peer) -> [String; 5] {
    let silent = peer.silence_seconds >= SILENCE_MIN_SECONDS;
    let health = match (peer.reached, silent) {
        (false, _) => format!("NOT REACHED for {}", age(peer.silence_seconds)),
        (true, true) if peer.unacknowledged => format!("SILENT for {}, owes an ack", age(peer.silence_seconds)),
        (true, true) => format!("SILENT for {}", age(peer.silence_seconds)),
        (true, false) if peer.requests > 0 => "answering".into(),
        (true, false) => "idle".into(),
    };
    let paths = peer.paths.iter().map(|path| match path.health {
        Health::Up if path.silence_seconds >= SILENCE_MIN_SECONDS => format!("{} silent", path.rail),
        Health::Up if path.slow => format!("{} SLOW", path.rail),
        Health::Up => format!("{} up", path.rail),
        Health::Down => format!("{} DOWN", path.rail),
        Health::Untried => format!("{} unanswered", path.rail),
    });
    let paths =
        peer.shares_memory.then(|| "shared memory".into()).into_iter().chain(paths).collect::<Vec<_>>().join(", ");
    [peer.identity.to_string(), or_dash(peer.rank), health, peer.requests.to_string(), paths]
}

fn path(peer: &Peer, path: &Path) -> [String; 5] {
    let round_trip = path.round_trip_seconds.map(|seconds| format!("{:.2} ms", seconds * 1e3));
    let capacity = rate(path.capacity_bytes_per_second);
    [path.rail.clone(), peer.identity.to_string(), capacity, or_dash(round_trip), path.failures.to_string()]
}

fn message(message: &Message) -> [String; 4] {
    let on = message.peer.as_ref().map_or(String::new(), |peer| format!(" on {peer}"));
    let (source, size) = (format!("rank {}{on}", message.source), format_size(message.bytes as usize));
    [source, size, message.tag.to_string(), message.communicator.to_string()]
}

fn request(request: &Request) -> [String; 6] {
    let what = &request.what;
    let peer = match (what.rank, &request.peer) {
        (Some(rank), Some(peer)) => format!("rank {rank} on {peer}"),
        (Some(rank), None) => format!("rank {rank}"),
        (None, Some(peer)) => peer.to_string(),
        (None, None) if what.kind == Kind::TaggedReceive => "any rank".into(),
        (None, None) => "a peer".into(),
    };
    let no_tag = if what.kind == Kind::TaggedReceive { "any" } else { "-" };
    let size = what.bytes.map_or("-".into(), |bytes| format_size(bytes as usize));
    [
        what.kind.words().into(),
        size,
        what.tag.map_or(no_tag.into(), |tag| tag.to_string()),
        or_dash(what.communicator),
        age(request.age_seconds),
        wait(request.waits_for, &peer),
    ]
}

/// Follows the words "waits for".
pub(super) fn wait(wait: Wait, peer: &str) -> String {
    match wait {
        Wait::Connect => format!("{peer} to connect"),
        Wait::Connection => format!("a connection to {peer}"),
        Wait::Send => format!("{peer} to send"),
        Wait::Receive => format!("{peer} to post a receive"),
        Wait::Path => format!("a free path to {peer}"),
        Wait::Data => format!("the transfer with {peer} to end"),
        Wait::Fence => "the fabric to let go of its buffer; it has failed".into(),
    }
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn rate(bytes_per_second: Option<f64>) -> String {
    or_dash(bytes_per_second.map(format_rate))
}

pub(super) fn age(seconds: f64) -> String {
    match seconds {
        7200.0.. => format!("{:.1} h", seconds / 3600.0),
        120.0.. => format!("{:.1} min", seconds / 60.0),
        1.0.. => format!("{seconds:.1} s"),
        _ => format!("{:.0} ms", seconds * 1e3),
    }
}
