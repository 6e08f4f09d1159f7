//! Measures multirail beside raw libfabric in one run. `docs/performance.md` gives the method.

// These are the `multirail bench` command's, of which only a part is needed here.
#[allow(dead_code)]
#[path = "../../cli/src/bench/arena.rs"]
mod arena;
#[allow(dead_code)]
#[path = "../../cli/src/console.rs"]
mod console;
#[path = "../../cli/src/bench/logger.rs"]
mod logger;
// Its tests, which are left out here, have an import.
#[allow(unused_imports)]
#[path = "../../cli/src/pattern.rs"]
mod pattern;
#[allow(dead_code)]
#[path = "../../cli/src/bench/plugin.rs"]
mod plugin;
#[path = "../../cli/src/bench/watchdog.rs"]
mod watchdog;

mod endpoint;
mod exchange;
mod handoff;
mod nccl;
mod processes;
mod puts;
mod raw;
mod rows;
mod session;

use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum, value_parser};
use multirail::units::parse_duration;

use crate::processes::Side;
use crate::rows::Row;

/// A failure is only ever shown, so its message is all there is to it.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SMOKE_RUN: [&str; 3] =
    ["--pairs=1", "--time=1ms", "--rows=lat-8,lat-8-in-128k,rate-8,bw-128k,bw-1m,put-8,puts-7k,handoff-8"];

/// Measures multirail beside raw libfabric, between two processes.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench versus_raw --")]
struct Options {
    /// Which rows to measure [default: all]
    #[arg(long, value_name = "ROW,...", value_delimiter = ',', ignore_case = true)]
    rows: Vec<Row>,

    /// How many interleaved runs each contender gets in each row
    #[arg(long, value_name = "COUNT", default_value_t = 7, value_parser = value_parser!(u16).range(1..=1000))]
    pairs: u16,

    /// Roughly how long one run takes
    #[arg(long, value_name = "DURATION", default_value = "300ms")]
    #[arg(value_parser = |text: &str| parse_duration(text, Duration::from_millis(1)..=Duration::from_secs(60)))]
    time: Duration,

    /// Run inside these two network namespaces in place of over loopback; needs root
    #[arg(long, value_name = "A,B", value_parser = two_names)]
    netns: Option<[String; 2]>,

    /// Pin only the measuring threads, so that multirail's own may take other cores
    #[arg(long)]
    spread: bool,

    /// `cargo bench` passes this, and `cargo test` does not.
    #[arg(long, hide = true)]
    bench: bool,

    #[arg(long, hide = true)]
    side: Option<Side>,

    /// Makes one run of `handoff-8`.
    #[arg(long, hide = true)]
    alone: bool,
}

impl Options {
    fn rows(&self) -> &[Row] {
        if self.rows.is_empty() { Row::value_variants() } else { &self.rows }
    }

    fn rows_between_processes(&self) -> Vec<Row> {
        self.rows().iter().copied().filter(|&row| row != Row::Handoff).collect()
    }
}

fn two_names(text: &str) -> std::result::Result<[String; 2], &'static str> {
    match text.split(',').collect::<Vec<_>>()[..] {
        [a, b] if !a.is_empty() && !b.is_empty() => Ok([a.into(), b.into()]),
        _ => Err("expected the names of two namespaces, such as bed-a,bed-b"),
    }
}

fn measure(options: &Options, arguments: &[String]) -> Result<()> {
    if options.bench && core_affinity::get_core_ids().is_none_or(|cores| cores.len() < 2) {
        return Err("measuring needs two cores".into());
    }
    // With no row of their own, the two processes still print the heading.
    processes::supervise(options, arguments)?;
    if options.rows().contains(&Row::Handoff) { handoff::compare(options, arguments) } else { Ok(()) }
}

fn main() -> ExitCode {
    let mut arguments: Vec<String> = std::env::args().skip(1).collect();
    if !arguments
        .iter()
        .any(|argument| ["--bench", "--alone"].contains(&argument.as_str()) || argument.starts_with("--side="))
    {
        // Under `cargo test` the arguments are meant for the test harness.
        if arguments.iter().any(|argument| argument == "--list") {
            return ExitCode::SUCCESS;
        }
        console::note("a smoke run: it takes no arguments, and its figures mean nothing; `cargo bench` measures");
        arguments = SMOKE_RUN.map(String::from).into();
    }
    let options = Options::parse_from(std::iter::once("versus_raw").chain(arguments.iter().map(String::as_str)));
    let outcome = match options.side {
        Some(side) => session::run(&options, side).map_err(|error| format!("{}: {error}", side.name()).into()),
        None if options.alone => handoff::run_alone(&options),
        None => measure(&options, &arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            console::note(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}
