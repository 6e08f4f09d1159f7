//! The table of settings. Files, variables, `Config::set`, printing and suggestions all work from it.

use std::ops::RangeInclusive;
use std::time::Duration;

use slog::FilterLevel;

use super::monitoring;
use super::schema::name_of;
use super::units::{format_duration, format_size, parse_duration, parse_size};
use super::{AbortOnError, AvType, Config, FabricOptions, Flush, Placement, Progress, Protocol};
use crate::wire::RAILS_MAX;

/// One setting: its names, and how its value is read and shown.
pub(super) struct Setting {
    /// `section.name`
    pub(super) key: &'static str,
    pub(super) variable: &'static str,
    pub(super) shape: Shape,
    /// Stores a value, or changes nothing and says what was expected.
    pub(super) read: fn(&mut Config, &str) -> Result<(), String>,
    /// The value in a form that `read` takes.
    pub(super) show: fn(&Config) -> String,
}

/// What a value looks like in TOML. Any of them may also be given as a string.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    Text,
    List,
    /// A list whose items may be lists.
    Groups,
    /// A list of tables.
    Rules,
    /// A boolean or a number, which needs no quotes.
    Bare,
}

impl Setting {
    pub(super) fn section_and_name(&self) -> (&'static str, &'static str) {
        self.key.split_once('.').expect("every key has a section")
    }
}

pub(super) const STRIPE_MIN: &str = "transport.stripe_min";
pub(super) const STRIPE_MAX: &str = "transport.stripe_max";
pub(super) const LOG_LEVEL: &str = "log.level";
const PROVIDERS_MAX: usize = 16;
const CONTEXTS_MAX: usize = 64;
pub(super) const COPIES_MAX: usize = 16;
pub(super) const EAGER_MAX: usize = 64 << 10;
pub(super) const STRIPE_SIZES: RangeInclusive<usize> = 128..=1 << 30;

/// Entries of one section stay together, because they are printed in this order.
pub(super) const SETTINGS: &[Setting] = &[
    Setting {
        key: "transport.provider",
        variable: "MULTIRAIL_PROVIDER",
        shape: Shape::List,
        read: |config, text| providers(text).map(|value| config.provider = value),
        show: |config| config.provider.as_deref().unwrap_or("auto").into(),
    },
    Setting {
        key: "transport.protocol",
        variable: "MULTIRAIL_PROTOCOL",
        shape: Shape::Text,
        read: |config, text| choice(text, Protocol::NAMES).map(|value| config.protocol = value),
        show: |config| config.protocol.to_string(),
    },
    Setting {
        key: "transport.interfaces",
        variable: "MULTIRAIL_INTERFACES",
        shape: Shape::List,
        read: |config, text| text.parse().map(|value| config.interfaces = value),
        show: |config| config.interfaces.to_string(),
    },
    Setting {
        key: "transport.shared_memory",
        variable: "MULTIRAIL_SHARED_MEMORY",
        shape: Shape::Bare,
        read: |config, text| choice(text, BOOLEANS).map(|value| config.shared_memory = value),
        show: |config| config.shared_memory.to_string(),
    },
    Setting {
        key: "transport.eager_limit",
        variable: "MULTIRAIL_EAGER_LIMIT",
        shape: Shape::Text,
        read: |config, text| {
            or_auto(text, |text| parse_size(text, 0..=EAGER_MAX)).map(|value| config.tunables.eager_limit = value)
        },
        show: |config| config.tunables.eager_limit.map_or("auto".into(), format_size),
    },
    Setting {
        key: STRIPE_MIN,
        variable: "MULTIRAIL_STRIPE_MIN",
        shape: Shape::Text,
        read: |config, text| parse_size(text, STRIPE_SIZES).map(|value| config.tunables.stripe_min = value),
        show: |config| format_size(config.tunables.stripe_min),
    },
    Setting {
        key: STRIPE_MAX,
        variable: "MULTIRAIL_STRIPE_MAX",
        shape: Shape::Text,
        read: |config, text| parse_size(text, STRIPE_SIZES).map(|value| config.tunables.stripe_max = value),
        show: |config| format_size(config.tunables.stripe_max),
    },
    Setting {
        key: "runtime.placement",
        variable: "MULTIRAIL_PLACEMENT",
        shape: Shape::Text,
        read: |config, text| choice(text, Placement::NAMES).map(|value| config.placement = value),
        show: |config| config.placement.to_string(),
    },
    Setting {
        key: "runtime.pin",
        variable: "MULTIRAIL_PIN",
        shape: Shape::Bare,
        read: |config, text| choice(text, BOOLEANS).map(|value| config.pin = value),
        show: |config| config.pin.to_string(),
    },
    Setting {
        key: "timeouts.peer",
        variable: "MULTIRAIL_PEER_TIMEOUT",
        shape: Shape::Text,
        read: |config, text| peer_timeout(text).map(|value| config.tunables.peer_timeout = value),
        show: |config| config.tunables.peer_timeout.map_or("off".into(), format_duration),
    },
    Setting {
        key: "timeouts.path",
        variable: "MULTIRAIL_PATH_TIMEOUT",
        shape: Shape::Text,
        read: |config, text| parse_duration(text, PATH_TIMEOUTS).map(|value| config.tunables.path_timeout = value),
        show: |config| format_duration(config.tunables.path_timeout),
    },
    Setting {
        key: "timeouts.linger",
        variable: "MULTIRAIL_LINGER",
        shape: Shape::Text,
        read: |config, text| parse_duration(text, LINGERS).map(|value| config.tunables.linger = value),
        show: |config| format_duration(config.tunables.linger),
    },
    Setting {
        key: "fabric.progress",
        variable: "MULTIRAIL_PROGRESS",
        shape: Shape::Text,
        read: |config, text| choice(text, Progress::NAMES).map(|value| config.fabric.progress = value),
        show: |config| name_of(Progress::NAMES, &config.fabric.progress).into(),
    },
    Setting {
        key: "fabric.av_type",
        variable: "MULTIRAIL_AV_TYPE",
        shape: Shape::Text,
        read: |config, text| choice(text, AvType::NAMES).map(|value| config.fabric.av_type = value),
        show: |config| name_of(AvType::NAMES, &config.fabric.av_type).into(),
    },
    Setting {
        key: "fabric.cq_batch",
        variable: "MULTIRAIL_CQ_BATCH",
        shape: Shape::Bare,
        read: |config, text| count(text, FabricOptions::CQ_BATCH_MAX).map(|value| config.fabric.cq_batch = value),
        show: |config| config.fabric.cq_batch.to_string(),
    },
    Setting {
        key: "topology.groups",
        variable: "MULTIRAIL_GROUPS",
        shape: Shape::Groups,
        read: |config, text| text.parse().map(|value| config.topology.groups = value),
        show: |config| config.topology.groups.to_string(),
    },
    Setting {
        key: "topology.rails",
        variable: "MULTIRAIL_DEVICE_RAILS",
        shape: Shape::Text,
        read: |config, text| or_auto(text, |text| count(text, RAILS_MAX)).map(|value| config.topology.rails = value),
        show: |config| config.topology.rails.map_or("auto".into(), |rails| rails.to_string()),
    },
    Setting {
        key: "topology.copies",
        variable: "MULTIRAIL_DEVICE_COPIES",
        shape: Shape::Bare,
        read: |config, text| count(text, COPIES_MAX).map(|value| config.topology.copies = value),
        show: |config| config.topology.copies.to_string(),
    },
    Setting {
        key: "topology.latency",
        variable: "MULTIRAIL_LATENCY",
        shape: Shape::Text,
        read: |config, text| or_auto(text, latency).map(|value| config.topology.latency = value),
        show: |config| config.topology.latency.map_or("auto".into(), format_duration),
    },
    Setting {
        key: "gpu.direct",
        variable: "MULTIRAIL_GPU_DIRECT",
        shape: Shape::Bare,
        read: |config, text| choice(text, BOOLEANS).map(|value| config.gpu.direct = value),
        show: |config| config.gpu.direct.to_string(),
    },
    Setting {
        key: "gpu.dmabuf",
        variable: "MULTIRAIL_GPU_DMABUF",
        shape: Shape::Bare,
        read: |config, text| choice(text, BOOLEANS).map(|value| config.gpu.dmabuf = value),
        show: |config| config.gpu.dmabuf.to_string(),
    },
    Setting {
        key: "gpu.flush",
        variable: "MULTIRAIL_GPU_FLUSH",
        shape: Shape::Text,
        read: |config, text| choice(text, Flush::NAMES).map(|value| config.gpu.flush = value),
        show: |config| name_of(Flush::NAMES, &config.gpu.flush).into(),
    },
    Setting {
        key: "ec2.instance_type",
        variable: "MULTIRAIL_INSTANCE_TYPE",
        shape: Shape::Text,
        read: |config, text| text.parse().map(|value| config.instance_type = value),
        show: |config| config.instance_type.to_string(),
    },
    Setting {
        key: "nccl.abort_on_error",
        variable: "MULTIRAIL_ABORT_ON_ERROR",
        shape: Shape::Text,
        read: |config, text| choice(text, AbortOnError::NAMES).map(|value| config.nccl.abort_on_error = value),
        show: |config| name_of(AbortOnError::NAMES, &config.nccl.abort_on_error).into(),
    },
    Setting {
        key: "nccl.rma",
        variable: "MULTIRAIL_RMA",
        shape: Shape::Bare,
        read: |config, text| choice(text, BOOLEANS).map(|value| config.nccl.rma = value),
        show: |config| config.nccl.rma.to_string(),
    },
    Setting {
        key: "nccl.rules",
        variable: "MULTIRAIL_RULES",
        shape: Shape::Rules,
        read: |config, text| text.parse().map(|value| config.nccl.rules = value),
        show: |config| config.nccl.rules.to_string(),
    },
    Setting {
        key: "mpi.contexts",
        variable: "MULTIRAIL_MPI_CONTEXTS",
        shape: Shape::Bare,
        read: |config, text| count(text, CONTEXTS_MAX).map(|value| config.mpi_contexts = value),
        show: |config| config.mpi_contexts.to_string(),
    },
    Setting {
        key: "monitoring.status",
        variable: "MULTIRAIL_STATUS",
        shape: Shape::Bare,
        read: |config, text| choice(text, BOOLEANS).map(|value| config.monitoring.status = value),
        show: |config| config.monitoring.status.to_string(),
    },
    Setting {
        key: "monitoring.metrics_dir",
        variable: "MULTIRAIL_METRICS_DIR",
        shape: Shape::Text,
        read: |config, text| monitoring::folder(text).map(|value| config.monitoring.metrics_dir = value),
        show: |config| config.monitoring.metrics_dir.as_deref().unwrap_or("off").into(),
    },
    Setting {
        key: "monitoring.metrics_interval",
        variable: "MULTIRAIL_METRICS_INTERVAL",
        shape: Shape::Text,
        read: |config, text| {
            parse_duration(text, monitoring::INTERVALS).map(|value| config.monitoring.metrics_interval = value)
        },
        show: |config| format_duration(config.monitoring.metrics_interval),
    },
    Setting {
        key: "monitoring.metrics_address",
        variable: "MULTIRAIL_METRICS_ADDRESS",
        shape: Shape::Text,
        read: |config, text| monitoring::address(text).map(|value| config.monitoring.metrics_address = value),
        show: |config| config.monitoring.metrics_address.map_or("off".into(), |address| address.to_string()),
    },
    Setting {
        key: "monitoring.trace_dir",
        variable: "MULTIRAIL_TRACE_DIR",
        shape: Shape::Text,
        read: |config, text| monitoring::folder(text).map(|value| config.monitoring.trace_dir = value),
        show: |config| config.monitoring.trace_dir.as_deref().unwrap_or("off").into(),
    },
    Setting {
        key: "monitoring.trace_events",
        variable: "MULTIRAIL_TRACE_EVENTS",
        shape: Shape::Bare,
        read: |config, text| {
            count(text, monitoring::TRACE_EVENTS_MAX).map(|value| config.monitoring.trace_events = value)
        },
        show: |config| config.monitoring.trace_events.to_string(),
    },
    Setting {
        key: LOG_LEVEL,
        variable: "MULTIRAIL_LOG_LEVEL",
        shape: Shape::Text,
        read: |config, text| log_level(text).map(|value| config.tunables.log_level = value),
        show: |config| name_of(LOG_LEVELS, &config.tunables.log_level).into(),
    },
];

/// The upper end keeps every deadline far from the end of the clock.
const PEER_TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(500)..=Duration::from_secs(1000 * 3600);
const PATH_TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(50)..=Duration::from_secs(60);
const LINGERS: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_secs(600);

const BOOLEANS: &[(&str, bool)] = &[
    ("true", true),
    ("false", false),
    ("yes", true),
    ("no", false),
    ("on", true),
    ("off", false),
    ("1", true),
    ("0", false),
];

const LOG_LEVELS: &[(&str, FilterLevel)] = &[
    ("off", FilterLevel::Off),
    ("error", FilterLevel::Error),
    ("warn", FilterLevel::Warning),
    ("info", FilterLevel::Info),
    ("debug", FilterLevel::Debug),
];

fn choice<T: Copy>(text: &str, names: &[(&str, T)]) -> Result<T, String> {
    match names.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)) {
        Some(&(_, value)) => Ok(value),
        None => Err(format!("expected one of {}", names.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", "))),
    }
}

pub(super) fn count(text: &str, most: usize) -> Result<usize, String> {
    let number = text.parse().ok().filter(|number| (1..=most).contains(number));
    number.ok_or_else(|| format!("expected a whole number from 1 to {most}"))
}

fn or_auto<T>(text: &str, read: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    read(text).map(Some).map_err(|expected| format!("{expected}, or auto"))
}

/// The range ends below a second, so that microseconds without their unit are refused.
fn latency(text: &str) -> Result<Duration, String> {
    parse_duration(text, Duration::ZERO..=Duration::from_millis(100))
        .map_err(|_| "expected a duration from 0s to 100ms, with its unit (us, ms)".into())
}

/// Only libfabric knows which providers exist, so only the form of the names is checked here.
fn providers(text: &str) -> Result<Option<String>, String> {
    let text = text.to_ascii_lowercase();
    if text == "auto" {
        return Ok(None);
    }
    let (sign, list) = text.split_at(usize::from(text.starts_with('^')));
    let names: Vec<_> = list.split(',').map(str::trim).collect();
    let is_part =
        |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-'));
    let is_name = |name: &&str| name.len() <= 64 && *name != "auto" && name.split(';').all(is_part);
    if names.len() > PROVIDERS_MAX || !names.iter().all(is_name) {
        return Err(format!(
            "expected auto, or up to {PROVIDERS_MAX} libfabric providers with commas between, such as efa, cxi, verbs, \
             tcp or `tcp;ofi_rxm`; a `^` before the first leaves them out"
        ));
    }
    Ok(Some(format!("{sign}{}", names.join(","))))
}

fn peer_timeout(text: &str) -> Result<Option<Duration>, String> {
    // Not `0`, which could as well mean "at once".
    if ["off", "none", "never", "no", "false"].iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return Ok(None);
    }
    parse_duration(text, PEER_TIMEOUTS).map(Some).map_err(|expected| format!("{expected}, or off"))
}

fn log_level(text: &str) -> Result<FilterLevel, String> {
    choice(if text.eq_ignore_ascii_case("warning") { "warn" } else { text }, LOG_LEVELS)
}
