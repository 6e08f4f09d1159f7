//! A report as Prometheus metrics. They are made when somebody looks, so the data path keeps none.

use std::fmt;
use std::time::SystemTime;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;

use super::report::{Activity, Path, Rail, Runtime};

/// The most hosts that a device names as silent, or gives the paths to. Only these labels come from outside.
const HOSTS_MAX: usize = 8;
const SILENCE_MIN_SECONDS: f64 = 1.0;

/// A name, a type, a help text, and how to read the value.
type Metric<T> = (&'static str, MetricType, &'static str, fn(&T) -> f64);

#[rustfmt::skip]
const OF_DEVICE: &[Metric<Activity>] = &[
    ("peers", Gauge, "Peers that the device has a session with.", |it| it.peer_count as f64),
    ("streams", Gauge, "Open ends of streams.", |it| it.streams as f64),
    ("waiting_requests", Gauge, "Requests that are not over.", |it| it.request_count as f64),
    ("oldest_request_seconds", Gauge, "The longest wait among them.", |it| it.requests.first().map_or(0.0, |it| it.age_seconds)),
    ("unmatched_messages", Gauge, "Messages that have come before their receive.", |it| it.unmatched_messages as f64),
    ("longest_silence_seconds", Gauge, "The longest silence of a peer that is waited on.", |it| it.longest_silence_seconds),
    ("stripe_received_bytes", Counter, "Bytes of large messages received.", |it| it.stripe_bytes_received as f64),
    ("peers_lost", Counter, "Peers given up for dead.", |it| it.peers_lost as f64),
    ("stripes_voided", Counter, "Stripes that a peer's fence made void.", |it| it.stripes_voided as f64),
    ("strays", Counter, "Packets, frames and completions that were ignored.", |it| it.strays as f64),
];

#[rustfmt::skip]
const OF_RAIL: &[Metric<Rail>] = &[
    ("rail_up", Gauge, "Whether the rail's thread answered.", |it| f64::from(it.answered)),
    ("rail_paths_up", Gauge, "Paths from the rail that are in use.", |it| it.paths_up as f64),
    ("rail_paths_down", Gauge, "Paths from the rail that have failed and not come back.", |it| it.paths_down as f64),
    ("rail_paths_slow", Gauge, "Paths in use that are far behind the others to their peer.", |it| it.paths_slow as f64),
    ("rail_failovers", Counter, "Failures of a path from the rail.", |it| it.failovers as f64),
    ("rail_fences", Counter, "Replacements of the rail's inbound endpoint.", |it| it.fences as f64),
    ("rail_stripe_sent_bytes", Counter, "Bytes of large messages delivered.", |it| it.stripe_bytes_sent as f64),
];

/// These are left out while a rail does not answer, since a counter that falls looks like a restart.
#[rustfmt::skip]
const OF_ANSWERING_RAIL: &[Metric<Rail>] = &[
    ("rail_stripes_received", Counter, "Stripes that have landed.", |it| it.stripes_received as f64),
    ("rail_packet_sent_bytes", Counter, "Bytes of packets sent, small messages included.", |it| it.packet_bytes_sent as f64),
    ("rail_packet_received_bytes", Counter, "Bytes of packets received.", |it| it.packet_bytes_received as f64),
];

#[rustfmt::skip]
const OF_PATH: &[Metric<Path>] = &[
    ("path_capacity_bytes_per_second", Gauge, "What the path has lately delivered while busy, or 0.", |it| it.capacity_bytes_per_second.unwrap_or(0.0)),
    ("path_round_trip_seconds", Gauge, "That of its last ping, or 0.", |it| it.round_trip_seconds.unwrap_or(0.0)),
    ("path_failures", Counter, "How often it has failed.", |it| it.failures.into()),
];

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
struct Family {
    name: &'static str,
    kind: MetricType,
    help: &'static str,
    samples: Vec<(Labels, f64)>,
}

#[derive(Debug)]
struct Families(Vec<Family>);

/// In Prometheus's text format. `slot` tells apart the runtimes of a host.
pub(super) fn encode(runtime: &Runtime, slot: usize) -> String {
    let mut registry = Registry::with_prefix("multirail");
    registry.register_collector(Box::new(Families::of(runtime, slot)));
    let mut text = String::new();
    text::encode_registry(&mut text, &registry).expect("a string takes whatever is written");
    // The crate writes OpenMetrics, in which a counter is described without its suffix. node_exporter
    // reads only the older format, and would take every counter as untyped.
    let counters = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
    counters.fold(text.clone(), |text, name| text.replace(&format!(" {name} "), &format!(" {name}_total ")))
}

/// The crate writes label values as they are. Spaces go too, so that no value can pass for a metric's name above.
fn escaped(value: &str) -> String {
    value.replace(|c: char| c.is_control() || c == ' ', "?").replace('\\', "\\\\").replace('"', "\\\"")
}

fn with(labels: &Labels, name: &'static str, value: &str) -> Labels {
    labels.iter().cloned().chain([(name, escaped(value))]).collect()
}

impl Families {
    fn of(runtime: &Runtime, slot: usize) -> Self {
        let (mut all, own) = (Self(Vec::new()), vec![("slot", slot.to_string())]);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        all.add("pid", Gauge, "The process that has this slot.", &own, std::process::id().into());
        all.add("report_timestamp_seconds", Gauge, "When these figures were taken.", &own, now);
        runtime.rank.inspect(|&rank| all.add("rank", Gauge, "Its rank, as its launcher gave it.", &own, rank.into()));
        for device in &runtime.devices {
            let labels = with(&own, "device", &device.name);
            all.add("device_up", Gauge, "Whether the device answered.", &labels, device.activity.is_some().into());
            device.activity.iter().for_each(|activity| all.add_activity(activity, &labels));
        }
        all
    }

    fn add_activity(&mut self, activity: &Activity, device: &Labels) {
        self.add_table(OF_DEVICE, device, activity);
        for rail in &activity.rails {
            let labels = with(device, "rail", &rail.name);
            self.add_table(OF_RAIL, &labels, rail);
            self.add_table(if rail.answered { OF_ANSWERING_RAIL } else { &[] }, &labels, rail);
        }
        self.add_silences(activity, device);
        self.add_paths(activity, device);
    }

    /// To one peer on each host, always the same so that its counters never fall. Hosts in trouble come first.
    fn add_paths(&mut self, activity: &Activity, device: &Labels) {
        let mut named = Vec::new();
        for peer in &activity.peers {
            let labels = with(device, "host", &peer.identity.host);
            if named.len() < HOSTS_MAX && !named.contains(&labels) {
                let neighbours = activity.peers.iter().filter(|other| other.identity.host == peer.identity.host);
                for path in &neighbours.min_by_key(|other| other.identity.pid).unwrap_or(peer).paths {
                    let labels = with(&with(&labels, "rail", &path.rail), "remote_rail", &path.remote_rail.to_string());
                    self.add_table(OF_PATH, &labels, path);
                }
                named.push(labels);
            }
        }
    }

    fn add_silences(&mut self, activity: &Activity, device: &Labels) {
        let mut named = Vec::new();
        for peer in activity.peers.iter().filter(|peer| peer.silence_seconds >= SILENCE_MIN_SECONDS) {
            let labels = with(device, "host", &peer.identity.host);
            if named.len() < HOSTS_MAX && !named.contains(&labels) {
                let help = "How long a peer on this host has been silent while it was waited on.";
                self.add("peer_silence_seconds", Gauge, help, &labels, peer.silence_seconds);
                named.push(labels);
            }
        }
    }

    fn add_table<T>(&mut self, table: &[Metric<T>], labels: &Labels, source: &T) {
        table.iter().for_each(|&(name, kind, help, read)| self.add(name, kind, help, labels, read(source)));
    }

    fn add(&mut self, name: &'static str, kind: MetricType, help: &'static str, labels: &Labels, value: f64) {
        match self.0.iter_mut().find(|family| family.name == name) {
            Some(family) => family.samples.push((labels.clone(), value)),
            None => self.0.push(Family { name, kind, help, samples: vec![(labels.clone(), value)] }),
        }
    }
}

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for Family { name, kind, help, samples } in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, value) in samples {
                let mut sample = family.encode_family(labels)?;
                match kind {
                    Counter => sample.encode_counter::<Labels, _, f64>(value, None)?,
                    _ => sample.encode_gauge(value)?,
                }
            }
        }
        Ok(())
    }
}
