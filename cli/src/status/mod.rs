//! `multirail status`: what running processes are waiting for.

mod lines;
mod merge;
mod process;
mod rates;
mod text;
pub(crate) mod trace;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use multirail::monitoring::{Question, report};
use serde::{Deserialize, Serialize};

use self::process::Process;
use crate::Result;
use crate::console;

/// Between the two reports that rates come from.
const RATE_SPAN: Duration = Duration::from_millis(250);
const WATCH_PAUSE: Duration = Duration::from_secs(1);
/// A runtime gives its actors 2 s, so this is used up only if the whole process does not run.
const STATUS_PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The process to look at. Without it, all of your processes on this host that use multirail
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// Refresh every second, until interrupted or until no such process is left
    #[arg(long)]
    watch: bool,
    /// Print JSON in place of text. With --watch, one line for each refresh
    #[arg(long)]
    json: bool,
    /// Save what has been traced so far, for Perfetto. The job needs MULTIRAIL_TRACE_DIR
    #[arg(long, value_name = "FILE.json", conflicts_with_all = ["watch", "json"])]
    trace: Option<PathBuf>,
    /// Read the --json of many hosts from stdin, and name the rank, rail or cycle that the job waits for
    #[arg(long, conflicts_with_all = ["pid", "watch", "json", "trace"])]
    merge: bool,
}

/// What `--json` prints.
#[derive(Serialize, Deserialize)]
struct Listing<P = Vec<Seen>> {
    host: String,
    processes: P,
}

/// What one process has said.
#[derive(Serialize, Deserialize)]
struct Seen {
    pid: u32,
    inner_pid: u32,
    rank: Option<u32>,
    command: String,
    /// Why some or all of its runtimes are missing.
    error: Option<String>,
    runtimes: Vec<report::Runtime>,
}

impl Seen {
    fn of(process: &Process) -> Self {
        let (mut runtimes, mut error) = (Vec::<report::Runtime>::new(), None);
        for answer in process.ask(Question::Status, STATUS_PATIENCE) {
            let read =
                |bytes: Vec<u8>| serde_json::from_slice(&bytes).map_err(|it| format!("gave no valid report: {it}"));
            match answer.and_then(read) {
                Ok(runtime) => runtimes.push(runtime),
                Err(cause) => error = Some(cause),
            }
        }
        runtimes.sort_by_key(|runtime| runtime.number);
        let rank = runtimes.iter().find_map(|runtime| runtime.rank).or_else(|| process.rank());
        Self { pid: process.pid, inner_pid: process.inner_pid, rank, command: process.command.clone(), error, runtimes }
    }

    fn is_whole(&self) -> bool {
        let mut devices = self.runtimes.iter().flat_map(|runtime| &runtime.devices);
        let answered = |activity: &report::Activity| activity.rails.iter().all(|rail| rail.answered);
        self.error.is_none() && devices.all(|device| device.activity.as_ref().is_some_and(answered))
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if options.merge {
        return merge::run();
    }
    // A merge must be able to tell a host whose ranks are gone from one that did not answer.
    let processes = process::find(options.pid)
        .inspect_err(|_| _ = (options.json && options.pid.is_none()).then(|| show(&[], options)))?;
    if let Some(file) = &options.trace {
        return trace::save(&processes, file);
    }
    // One that is slow to answer is not asked twice before something is shown.
    let mut seen = at_once(&processes, |process| {
        let first = Seen::of(process);
        if !first.is_whole() {
            return first;
        }
        std::thread::sleep(RATE_SPAN);
        rates::between(&first, Seen::of(process))
    });
    while show(&seen, options)? && options.watch {
        std::thread::sleep(WATCH_PAUSE);
        let Ok(processes) = process::find(options.pid) else {
            console::note("nothing is left to watch");
            return Ok(());
        };
        seen = at_once(&processes, |process| match seen.iter().find(|before| before.pid == process.pid) {
            Some(before) => rates::between(before, Seen::of(process)),
            None => Seen::of(process),
        });
    }
    let silent: Vec<_> = seen.iter().filter(|seen| !seen.is_whole()).map(|seen| seen.pid.to_string()).collect();
    match silent.is_empty() || options.watch {
        true => Ok(()),
        false => Err(format!("no full answer from process {}", silent.join(", ")).into()),
    }
}

/// So that many that do not answer take no longer than one.
fn at_once<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().expect("asking does not panic")).collect()
    })
}

/// Returns whether the output still has a reader.
fn show(processes: &[Seen], options: &Options) -> Result<bool> {
    let listing = Listing { host: report::Identity::own().host, processes };
    let (mut stdout, words) = (std::io::stdout(), || console::harmless(&text::describe(processes)));
    let text = match (options.json, options.watch) {
        (true, true) => serde_json::to_string(&listing)? + "\n",
        (true, false) if stdout.is_terminal() => serde_json::to_string_pretty(&listing)? + "\n",
        (true, false) => lines::pack(&listing)?,
        (false, true) if stdout.is_terminal() => format!("\x1b[H\x1b[2J{}", words()),
        (false, true) => words() + "\n",
        (false, false) => words(),
    };
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true).map_err(|error| format!("cannot write the output: {error}").into()),
    }
}
