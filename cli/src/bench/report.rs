//! The figures of a sweep, as a table or as JSON.

use std::time::Duration;

use multirail::units::format_size;
use serde::{Deserialize, Serialize};

use super::plugin::Plugin;
use crate::console::{self, Align};

#[derive(Serialize)]
pub(super) struct Report {
    plugin: String,
    file: Option<String>,
    abi: u32,
    device: String,
    window: usize,
    pub(super) results: Vec<Row>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Row {
    pub(super) size_bytes: usize,
    pub(super) latency_us: f64,
    latency_p99_us: f64,
    pub(super) bandwidth_gbps: f64,
    messages_per_second: f64,
    messages_verified: usize,
}

impl Row {
    /// From at least one round trip, and a stream of `streamed` messages that took `time`.
    pub(super) fn new(size: usize, mut trips: Vec<Duration>, streamed: usize, time: Duration) -> Self {
        trips.sort_unstable();
        let one_way_us = |percent: usize| trips[(trips.len() * percent).div_ceil(100) - 1].as_nanos() as f64 / 2e3;
        let messages_per_second = streamed as f64 / time.as_secs_f64();
        Self {
            size_bytes: size,
            latency_us: one_way_us(50),
            latency_p99_us: one_way_us(99),
            bandwidth_gbps: messages_per_second * size as f64 * 8.0 / 1e9,
            messages_per_second,
            messages_verified: 2 * trips.len() + streamed,
        }
    }
}

impl Report {
    pub(super) fn new(plugin: &Plugin, window: usize) -> Self {
        let (name, device) = (plugin.name.clone(), plugin.device_name.clone());
        Self { plugin: name, file: plugin.file.clone(), abi: plugin.abi, device, window, results: Vec::new() }
    }

    /// Tells two builds of one plugin apart.
    pub(super) fn label(&self) -> String {
        self.file.as_ref().map_or(self.plugin.clone(), |file| format!("{} in {file}", self.plugin))
    }

    fn to_table(&self) -> String {
        let (Self { abi, device, window, results, .. }, plugin) = (self, self.label());
        let heading = ["size", "latency us", "p99 us", "Gbit/s", "messages/s", "verified"].map(String::from);
        let cells = |row: &Row| {
            [
                format_size(row.size_bytes),
                format!("{:.2}", row.latency_us),
                format!("{:.2}", row.latency_p99_us),
                format!("{:.3}", row.bandwidth_gbps),
                format!("{:.0}", row.messages_per_second),
                row.messages_verified.to_string(),
            ]
        };
        let title = format!("plugin {plugin} (ABI v{abi}), device {device}, window {window}");
        titled_table(&title, heading, results.iter().map(cells))
    }

    fn to_ratios(&self, first: &Self) -> String {
        let cells = |(row, base): (&Row, &Row)| {
            let latency = format!("{:.2}x", row.latency_us / base.latency_us);
            [
                format_size(row.size_bytes),
                latency,
                format!("{:.2}x", row.messages_per_second / base.messages_per_second),
            ]
        };
        let (title, heading) = (format!("{} over {}", self.label(), first.label()), ["size", "latency", "bandwidth"]);
        titled_table(&title, heading.map(String::from), self.results.iter().zip(&first.results).map(cells))
    }
}

fn titled_table<const N: usize>(title: &str, heading: [String; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let table = console::table(&[heading].into_iter().chain(rows).collect::<Vec<_>>(), Align::Right);
    console::harmless(&format!("{title}\n\n{table}"))
}

/// A table for each plugin, and then the ratios of each to the first.
pub(super) fn to_text(reports: &[Report]) -> String {
    let ratios = reports.iter().skip(1).map(|report| report.to_ratios(&reports[0]));
    reports.iter().map(Report::to_table).chain(ratios).collect::<Vec<_>>().join("\n")
}

pub(super) fn to_json(reports: &[Report]) -> serde_json::Result<String> {
    let text = match reports {
        [only] => serde_json::to_string_pretty(only),
        several => serde_json::to_string_pretty(several),
    };
    Ok(text? + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latency_is_half_a_round_trip_and_bandwidth_is_in_bits() {
        let trips = (1..=100).rev().map(Duration::from_micros).collect();
        let row = Row::new(1_000_000, trips, 500, Duration::from_secs(2));
        assert_eq!((row.latency_us, row.latency_p99_us), (25.0, 49.5));
        assert_eq!((row.bandwidth_gbps, row.messages_per_second, row.messages_verified), (2.0, 250.0, 700));
    }
}
