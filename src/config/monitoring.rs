//! The settings of the status socket, metrics and traces.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

pub(super) const INTERVALS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(3600);
pub(super) const TRACE_EVENTS_MAX: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Monitoring {
    pub(crate) status: bool,
    pub(crate) metrics_dir: Option<String>,
    pub(crate) metrics_interval: Duration,
    /// The first port that is tried.
    pub(crate) metrics_address: Option<SocketAddr>,
    pub(crate) trace_dir: Option<String>,
    /// For each device.
    pub(crate) trace_events: usize,
}

impl Default for Monitoring {
    fn default() -> Self {
        let (metrics_dir, metrics_address, trace_dir) = Default::default();
        let metrics_interval = Duration::from_secs(15);
        Self { status: true, metrics_dir, metrics_interval, metrics_address, trace_dir, trace_events: 1 << 16 }
    }
}

impl Monitoring {
    pub(crate) fn is_any_on(&self) -> bool {
        self.status || self.metrics_dir.is_some() || self.metrics_address.is_some() || self.trace_dir.is_some()
    }
}

fn is_off(text: &str) -> bool {
    ["off", "no", "false", "0"].iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// A relative path would move with the application's working directory, and `on` would become a folder.
pub(super) fn folder(text: &str) -> Result<Option<String>, String> {
    match text {
        _ if is_off(text) => Ok(None),
        _ if text.starts_with('/') && !text.contains(char::is_control) => Ok(Some(text.into())),
        _ => Err("expected off, or the absolute path of a folder".into()),
    }
}

/// A host name is not taken, since looking one up could hold up the start of a job.
pub(super) fn address(text: &str) -> Result<Option<SocketAddr>, String> {
    let expected = |_| "expected off, or an IP address and a port, such as 127.0.0.1:9400 or [::]:9400".into();
    (!is_off(text)).then(|| text.parse().map_err(expected)).transpose()
}
