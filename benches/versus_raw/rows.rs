//! What is measured, and how the figures are summed up.

use std::time::Duration;

use clap::ValueEnum;

use crate::exchange::{Exchange, Shape};
use crate::puts::{TOKEN_BYTES, TOKENS};
use crate::raw::Verb;

pub(crate) const HEADING: &str =
    "row            unit  against    multirail   baseline   ratio  difference  range of ratios\n";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Row {
    #[value(name = "lat-8")]
    Latency,
    #[value(name = "lat-8-in-128k")]
    LatencyInLargeReceives,
    #[value(name = "rate-8")]
    Rate,
    #[value(name = "bw-128k")]
    Bandwidth128K,
    #[value(name = "bw-1m")]
    Bandwidth1M,
    #[value(name = "bw-16m")]
    Bandwidth16M,
    #[value(name = "put-8")]
    Put8,
    #[value(name = "put-4k")]
    Put4K,
    #[value(name = "put-16k")]
    Put16K,
    #[value(name = "put-32k")]
    Put32K,
    #[value(name = "put-64k")]
    Put64K,
    #[value(name = "put-128k")]
    Put128K,
    #[value(name = "put-1m")]
    Put1M,
    #[value(name = "puts-7k")]
    Tokens,
    #[value(name = "handoff-8")]
    Handoff,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Measure {
    Latency,
    Rate,
    Bandwidth,
}

#[derive(Clone, Copy)]
pub(crate) enum Contender {
    Stream,
    Puts,
    Raw(Verb),
}

impl Contender {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Stream => "stream",
            Self::Puts => "puts",
            Self::Raw(verb) => verb.name(),
        }
    }
}

impl Row {
    pub(crate) fn name(self) -> String {
        self.to_possible_value().expect("no row is hidden").get_name().into()
    }

    pub(crate) fn shape(self) -> Shape {
        let filling = |size| Shape { size, room: size };
        match self {
            Self::Latency | Self::Rate | Self::Handoff | Self::Put8 => filling(8),
            Self::Put4K => filling(4 << 10),
            Self::Put16K => filling(16 << 10),
            Self::Put32K => filling(32 << 10),
            Self::Put64K => filling(64 << 10),
            Self::Tokens => filling(TOKENS * TOKEN_BYTES),
            Self::LatencyInLargeReceives => Shape { size: 8, room: 128 << 10 },
            Self::Bandwidth128K | Self::Put128K => filling(128 << 10),
            Self::Bandwidth1M | Self::Put1M => filling(1 << 20),
            Self::Bandwidth16M => filling(16 << 20),
        }
    }

    pub(crate) fn measure(self) -> Measure {
        match self {
            Self::Latency | Self::LatencyInLargeReceives | Self::Handoff => Measure::Latency,
            Self::Put8 | Self::Put4K | Self::Put16K | Self::Put32K | Self::Put64K | Self::Put128K | Self::Put1M => {
                Measure::Latency
            }
            Self::Rate => Measure::Rate,
            Self::Bandwidth128K | Self::Bandwidth1M | Self::Bandwidth16M | Self::Tokens => Measure::Bandwidth,
        }
    }

    pub(crate) fn exchange(self) -> Exchange {
        if self.measure() == Measure::Latency { Exchange::PingPong } else { Exchange::Stream }
    }

    /// What it measures, and against what.
    pub(crate) fn contenders(self) -> (Contender, &'static [Contender]) {
        match self.measure() {
            _ if self.name().starts_with("put") => (Contender::Puts, &[Contender::Stream]),
            Measure::Bandwidth => (Contender::Stream, &[Contender::Raw(Verb::Tagged), Contender::Raw(Verb::Writedata)]),
            _ => (Contender::Stream, &[Contender::Raw(Verb::Tagged)]),
        }
    }

    /// The result of a run of `count` messages, in the row's unit.
    pub(crate) fn figure(self, count: usize, elapsed: Duration) -> f64 {
        let per_second = count as f64 / elapsed.as_secs_f64();
        match self.measure() {
            // Its one process is its own peer, so there is no way back.
            Measure::Latency if self == Self::Handoff => 1e6 / per_second,
            Measure::Latency => 1e6 / per_second / 2.0,
            Measure::Rate => per_second / 1e3,
            Measure::Bandwidth => per_second * self.shape().size as f64 / 1e9,
        }
    }

    /// A line under [`HEADING`]. The figures at one index are a pair.
    pub(crate) fn line(self, baseline: &str, ours: &[f64], raw: &[f64]) -> String {
        let unit = match self.measure() {
            Measure::Latency => "us",
            Measure::Rate => "k/s",
            Measure::Bandwidth => "GB/s",
        };
        let ratios = sorted(ours.iter().zip(raw).map(|(ours, raw)| ours / raw).collect());
        let (least, most) = (ratios[0], ratios[ratios.len() - 1]);
        let differences: Vec<_> = ours.iter().zip(raw).map(|(ours, raw)| ours - raw).collect();
        let [ours, raw, ratio, difference] = [ours, raw, &ratios, &differences].map(median);
        let name = self.name();
        let figures = format!("{ours:>10.3} {raw:>10.3} {ratio:>7.3} {difference:>+11.3}");
        format!("{name:<14} {unit:<5} {baseline:<9} {figures}  {least:.2} to {most:.2}\n")
    }
}

fn sorted(mut figures: Vec<f64>) -> Vec<f64> {
    figures.sort_by(f64::total_cmp);
    figures
}

fn median(figures: &[f64]) -> f64 {
    let figures = sorted(figures.to_vec());
    figures[(figures.len() - 1) / 2].midpoint(figures[figures.len() / 2])
}
