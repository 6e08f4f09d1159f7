//! What a runtime says of itself. This is also the JSON of `multirail status`, which `docs/monitoring.md` describes.
#![allow(missing_docs, reason = "only our own binary sees these types, and the manual describes each field")]

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::wire::Process;

/// The most peers that a report lists.
pub(crate) const PEERS_LISTED_MAX: usize = 256;
/// The most requests that a report lists.
pub(crate) const REQUESTS_LISTED_MAX: usize = 64;
/// The most unmatched messages that a report lists.
pub(crate) const MESSAGES_LISTED_MAX: usize = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Runtime {
    /// Counts from 0 within its process.
    pub number: u32,
    pub version: String,
    /// As its peers know it.
    pub identity: Option<Identity>,
    /// As the launcher's variables give it.
    pub rank: Option<u32>,
    pub uptime_seconds: f64,
    pub metrics_address: Option<String>,
    /// Those that have been opened, in that order.
    pub devices: Vec<Device>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    pub provider: String,
    pub protocol: String,
    pub placement: String,
    /// Why there is no `activity`.
    pub error: Option<String>,
    pub activity: Option<Activity>,
}

/// What a device's actors have now.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    pub rails: Vec<Rail>,
    /// Those in trouble come first, then those that are waited on.
    pub peers: Vec<Peer>,
    /// Oldest first.
    pub requests: Vec<Request>,
    /// Tagged messages that no receive has matched, oldest first within each group.
    pub unmatched: Vec<Message>,
    /// Oldest first.
    pub history: Vec<Incident>,
    /// These three count what is not listed too.
    pub peer_count: usize,
    pub request_count: usize,
    pub longest_silence_seconds: f64,
    pub streams: usize,
    /// Messages that have come, and that no receive has matched.
    pub unmatched_messages: usize,
    pub peers_lost: u64,
    pub stripes_voided: u64,
    pub strays: u64,
    /// Not by rail, because a write does not tell its target how long it was.
    pub stripe_bytes_received: u64,
    /// Those that have landed for receives that are still open, and so are not yet among those bytes.
    pub stripes_of_open_receives: u64,
    pub stripe_max: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Rail {
    pub name: String,
    pub paths_up: usize,
    pub paths_down: usize,
    /// These are among those that are up.
    pub paths_slow: usize,
    pub failovers: u64,
    pub fences: u64,
    pub stripe_bytes_sent: u64,
    pub stripes_received: u64,
    pub packet_bytes_sent: u64,
    pub packet_bytes_received: u64,
    /// If its thread has not answered, the three counts above are short.
    pub answered: bool,
    /// The command fills these two in, from two reports.
    pub bytes_sent_per_second: Option<f64>,
    pub bytes_received_per_second: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub host: String,
    pub pid: u32,
}

impl Identity {
    /// This process.
    pub fn own() -> Self {
        let Process { host, pid } = Process::new(rustix::system::uname().nodename().to_bytes(), std::process::id());
        Self { host, pid }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.host, self.pid)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    #[serde(flatten)]
    pub identity: Identity,
    /// In a group, if a request has named it.
    pub rank: Option<u32>,
    /// It has answered at least once.
    pub reached: bool,
    /// It is on this host, and only accelerator memory takes the rails to it.
    #[serde(default)]
    pub shares_memory: bool,
    pub silence_seconds: f64,
    pub streams: usize,
    pub requests: usize,
    /// It has yet to acknowledge something that a completed request depends on.
    pub unacknowledged: bool,
    pub paths: Vec<Path>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Path {
    pub rail: String,
    pub remote_rail: usize,
    pub health: Health,
    pub silence_seconds: f64,
    /// What it has lately delivered while it had stripes to carry.
    pub capacity_bytes_per_second: Option<f64>,
    pub round_trip_seconds: Option<f64>,
    #[serde(default)]
    pub failures: u32,
    /// It is far behind the other paths to the peer.
    #[serde(default)]
    pub slow: bool,
}

/// A tagged message that has come.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    /// The sender's rank in the communicator.
    pub source: u32,
    pub tag: i32,
    pub communicator: u64,
    pub bytes: u64,
    pub peer: Option<Identity>,
}

/// A rare event, such as the loss of a path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Incident {
    pub age_seconds: f64,
    pub what: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Untried,
    Up,
    Down,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    #[serde(flatten)]
    pub what: Description,
    pub waits_for: Wait,
    /// Since it began to wait for that.
    pub age_seconds: f64,
    pub peer: Option<Identity>,
}

/// A request as its caller knows it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Description {
    pub kind: Kind,
    pub bytes: Option<u64>,
    pub tag: Option<i64>,
    /// The other end's rank in a group.
    pub rank: Option<u32>,
    /// That of a tagged request which is not matched yet.
    pub communicator: Option<u64>,
}

impl Description {
    pub(crate) fn new(kind: Kind, bytes: Option<u64>) -> Self {
        Self { kind, bytes, tag: None, rank: None, communicator: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Send,
    Receive,
    Connect,
    Accept,
    TaggedSend,
    TaggedReceive,
    Write,
    Read,
    /// A batch of a peer's one-sided request.
    Page,
}

impl Kind {
    pub fn words(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Receive => "receive",
            Self::Connect => "connect",
            Self::Accept => "accept",
            Self::TaggedSend => "tagged send",
            Self::TaggedReceive => "tagged receive",
            Self::Write => "one-sided write",
            Self::Read => "one-sided read",
            Self::Page => "one-sided page",
        }
    }
}

/// What a request waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wait {
    /// A connect, from any peer.
    Connect,
    /// The peer's answer to a connect.
    Connection,
    /// The peer's application to send.
    Send,
    /// The peer's application to post a receive.
    Receive,
    /// A path with room for a stripe.
    Path,
    /// Bytes that are under way.
    Data,
    /// It has failed, and the fabric can still touch its buffer.
    Fence,
}

/// As people speak of links: `9.4 Gbit/s`.
pub fn format_rate(bytes_per_second: f64) -> String {
    match bytes_per_second * 8.0 {
        bits @ 1e9.. => format!("{:.1} Gbit/s", bits / 1e9),
        bits @ 1e6.. => format!("{:.1} Mbit/s", bits / 1e6),
        bits => format!("{:.1} kbit/s", bits / 1e3),
    }
}
