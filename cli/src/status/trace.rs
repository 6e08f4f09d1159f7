//! `multirail trace`: records a running process for Perfetto.

use std::path::{Path, PathBuf};
use std::time::Duration;

use multirail::monitoring::{self, Question};
use multirail::units::{format_duration, parse_duration};

use super::process::{self, Process};
use super::{STATUS_PATIENCE, at_once};
use crate::{Result, console};

const TRACE_PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The process to record. Without it, all of your processes on this host that use multirail
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// How long to record
    #[arg(long, value_name = "DURATION", default_value = "2s")]
    #[arg(value_parser = |text: &str| parse_duration(text, Duration::from_millis(1)..=Duration::from_secs(3600)))]
    time: Duration,
    /// Where to save the trace
    #[arg(long, value_name = "FILE.json", default_value = "multirail-trace.json")]
    output: PathBuf,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let processes = process::find(options.pid)?;
    let tell_all = |question| at_once(&processes, |process| process.ask(question, STATUS_PATIENCE));
    // One that has not begun fails again below, with its reason.
    if tell_all(Question::Record).iter().flatten().any(Result::is_ok) {
        console::note(format_args!("recording for {}", format_duration(options.time)));
        std::thread::sleep(options.time);
    }
    let saved = save(&processes, &options.output);
    tell_all(Question::Rest);
    saved
}

/// Saves what there is even if some have not answered, since that is when a trace is wanted.
pub(super) fn save(processes: &[Process], file: &Path) -> Result<()> {
    let (mut events, mut failures) = (Vec::new(), Vec::new());
    for (process, answers) in processes.iter().zip(at_once(processes, |it| it.ask(Question::Trace, TRACE_PATIENCE))) {
        for answer in answers {
            match answer {
                Ok(bytes) => events.extend(bytes),
                Err(cause) => failures.push(format!("process {} {cause}", process.pid)),
            }
        }
    }
    if !events.is_empty() {
        let failed = |error| format!("cannot write {}: {error}", file.display());
        std::fs::write(file, monitoring::trace_document(&events)).map_err(failed)?;
        console::note(format_args!("the trace is in {}", file.display()));
    }
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n").into()) }
}
