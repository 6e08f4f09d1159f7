//! The figures of a sweep, as a table or as JSON.

use std::time::Duration;

use multirail::units::format_size;
use serde::{Deserialize, Serialize};

use super::plugin::Plugin;
use crate::console::{self, Align};

#[derive(Serialize)]
pub(super) struct Report {
    plugin: String,
    abi: u32,
    device: String,
    window: usize,
    pub(super) results: Vec<Row>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Row {
    size_bytes: usize,
    latency_us: f64,
    latency_p99_us: f64,
    bandwidth_gbps: f64,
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
        Self { plugin: name, abi: plugin.abi, device, window, results: Vec::new() }
    }

    pub(super) fn to_table(&self) -> String {
        let Self { plugin, abi, device, window, results } = self;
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
        let table =
            console::table(&[heading].into_iter().chain(results.iter().map(cells)).collect::<Vec<_>>(), Align::Right);
        console::harmless(&format!("plugin {plugin} (ABI v{abi}), device {device}, window {window}\n\n{table}"))
    }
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
