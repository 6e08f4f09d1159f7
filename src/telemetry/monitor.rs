//! A runtime's status socket, metrics and trace file, from its first open device to its end.
//!
//! Each has a thread of its own, so that a file system that hangs does not take the status with
//! it. None of them can fail the job: what cannot be set up is a warning.

use std::cell::Cell;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Once, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use slog::{Logger, info, warn};

use super::devices::{Devices, Watched, hold};
use super::events::Inspection;
use super::janitor::Janitor;
use super::server::{Stop, serve};
use super::socket::{self, Question};
use super::textfile::Textfile;
use super::{http, metrics, report, trace};
use crate::config::Monitoring;
use crate::credentials::is_own_user;

/// How long the end of a runtime waits for these threads. Only a file system that hangs uses it up.
const STOP_PATIENCE: Duration = Duration::from_secs(20);
/// Where launchers put the rank. The innermost launcher comes first.
const RANK_VARIABLES: [&str; 5] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

/// The rank of a process that has these variables.
pub fn launcher_rank(variable: impl Fn(&str) -> Option<String>) -> Option<u32> {
    RANK_VARIABLES.iter().find_map(|name| variable(name)?.parse().ok())
}

static RUNTIMES: AtomicU32 = AtomicU32::new(0);

pub(crate) struct Monitor {
    settings: Monitoring,
    log: Logger,
    /// The process that started it, or 0. A forked child must not even take the lock.
    owner: AtomicU32,
    running: Mutex<Option<Running>>,
    failure: Once,
}

#[derive(Clone, Copy)]
enum Tracing {
    Off,
    OnDemand,
    Always,
}

struct Running {
    number: u32,
    devices: Arc<Devices>,
    stop: Arc<Stop>,
    threads: Vec<JoinHandle<()>>,
    /// Nothing is sent. Each thread drops its sender as it ends.
    ended: (mpsc::Sender<()>, mpsc::Receiver<()>),
}

impl Monitor {
    pub(crate) fn new(settings: Monitoring, log: Logger) -> Self {
        Self { settings, log, owner: AtomicU32::new(0), running: Mutex::new(None), failure: Once::new() }
    }

    /// Starts what the settings ask for, the first time. Call it before a device is opened.
    pub(crate) fn start(&self) {
        let pid = std::process::id();
        if !self.settings.is_any_on() || ![0, pid].contains(&self.owner.load(Ordering::Acquire)) {
            return;
        }
        let mut running = hold(&self.running);
        if self.owner.swap(pid, Ordering::AcqRel) == 0 {
            *running = self.launch().inspect_err(|error| warn!(self.log, "monitoring is off: {error}")).ok();
        }
    }

    pub(crate) fn watch(&self, device: Watched) {
        if let Some(running) = self.is_ours().then(|| hold(&self.running)).as_deref().and_then(Option::as_ref) {
            if self.settings.trace_dir.is_some() {
                (device.ask)(Inspection::Trace { capacity: self.settings.trace_events, is_late: false });
            }
            running.devices.add(device);
        }
    }

    /// Writes the trace and takes everything down, while the devices still answer. `join` is for a
    /// caller who will go on running, rather than exit.
    pub(crate) fn close(&self, join: bool) {
        let running = self.is_ours().then(|| hold(&self.running).take()).flatten();
        let Some(Running { stop, threads, ended: (own, ended), .. }) = running else { return };
        stop.set();
        drop(own);
        if ended.recv_timeout(STOP_PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
            warn!(self.log, "not waiting any longer for the metrics or the trace to be written");
        } else if join {
            threads.into_iter().for_each(|thread| _ = thread.join());
        }
    }

    /// Writes the trace at the first failure, which may end the process with no exit handlers.
    pub(crate) fn note_failure(&self) {
        let Some(folder) = self.settings.trace_dir.as_ref().filter(|_| self.is_ours()) else { return };
        self.failure.call_once(|| {
            let running = hold(&self.running).as_ref().map(|it| (it.number, it.devices.clone()));
            let Some((number, devices)) = running else { return };
            let ((ended, wait), folder, log) = (mpsc::channel::<()>(), folder.clone(), self.log.clone());
            // On a thread, since the fault may have hung the file system too.
            _ = thread::Builder::new().name("multirail-trace".into()).spawn(move || {
                let _ended = ended;
                crate::executor::block_signals();
                save_trace(&folder, number, &devices, &log);
            });
            _ = wait.recv_timeout(STOP_PATIENCE);
        });
    }

    fn is_ours(&self) -> bool {
        self.owner.load(Ordering::Acquire) == std::process::id()
    }

    fn launch(&self) -> io::Result<Running> {
        let (Monitoring { status, metrics_dir, metrics_address, metrics_interval, trace_dir, trace_events, .. }, log) =
            (self.settings.clone(), &self.log);
        let stop = Arc::new(Stop::new()?);
        let web = metrics_address.and_then(|first| {
            let refused = |error: &_| warn!(log, "cannot serve metrics on {first}: {error}");
            let (listener, address) = http::listen(first).inspect_err(refused).ok()?;
            info!(log, "metrics are at http://{address}/metrics");
            Some((listener, address, if first.port() == 0 { 0 } else { address.port() - first.port() }))
        });
        let number = RUNTIMES.fetch_add(1, Ordering::Relaxed);
        let devices = Arc::new(Devices::new(report::Runtime {
            number,
            version: env!("CARGO_PKG_VERSION").into(),
            identity: Some(report::Identity::own()),
            rank: launcher_rank(|name| std::env::var(name).ok()),
            metrics_address: web.as_ref().map(|(_, address, _)| address.to_string()),
            ..report::Runtime::default()
        }));
        let mut running = Running { number, devices, stop, threads: Vec::new(), ended: mpsc::channel() };

        let tracing = if trace_dir.is_some() { Tracing::Always } else { Tracing::Off };
        match status.then(socket::Listener::open) {
            Some(Ok(listener)) => running.spawn("status", log, move |devices, stop, _| {
                let (listener, tracing) = (listener, Cell::new(tracing));
                let answer =
                    |line: &[u8]| socket::answer(line, |question| body(question, devices, &tracing, trace_events));
                serve(&listener.socket, stop, is_own_user, answer);
            }),
            Some(Err(error)) => {
                warn!(log, "`multirail status` cannot see this process: no socket can be made: {error}")
            }
            None => {}
        }
        if let Some((listener, _, slot)) = web {
            running.spawn("http", log, move |devices, stop, _| {
                let metrics = || metrics::encode(&devices.report(), slot.into());
                serve(&listener, stop, |_| true, |request| http::answer(request, metrics));
            });
        }
        if let Some(folder) = metrics_dir {
            running.spawn("file", log, move |devices, stop, log| {
                write_metrics(Path::new(&folder), metrics_interval, devices, stop, log);
            });
        }
        if let Some(folder) = trace_dir {
            running.spawn("trace", log, move |devices, stop, log| {
                _ = std::fs::create_dir_all(&folder).inspect_err(|error| warn!(log, "cannot make {folder}: {error}"));
                while !stop.wait(None) {}
                save_trace(&folder, number, devices, log);
            });
        }
        Ok(running)
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.close(false);
        // What is left now is a forked child's, whose handles name threads that it does not have.
        std::mem::forget(std::mem::take(&mut self.running));
    }
}

impl Running {
    fn spawn(&mut self, name: &str, log: &Logger, work: impl FnOnce(&Devices, &Stop, &Logger) + Send + 'static) {
        let (devices, stop, ended, own_log) =
            (self.devices.clone(), self.stop.clone(), self.ended.0.clone(), log.clone());
        let thread = thread::Builder::new().name(format!("multirail-{name}")).spawn(move || {
            let _ended = ended;
            crate::executor::block_signals();
            work(&devices, &stop, &own_log);
        });
        self.threads.extend(thread.inspect_err(|error| warn!(log, "cannot start the {name} thread: {error}")));
    }
}

fn body(question: Question, devices: &Devices, tracing: &Cell<Tracing>, capacity: usize) -> Result<Vec<u8>, String> {
    let (next, capacity) = match (question, tracing.get()) {
        (Question::Status, _) => return serde_json::to_vec(&devices.report()).map_err(|error| error.to_string()),
        (Question::Trace, Tracing::Off) => {
            return Err("it records no trace; use `multirail trace`, or start it with MULTIRAIL_TRACE_DIR set".into());
        }
        (Question::Trace, _) => return trace::events(devices),
        (Question::Record, Tracing::Off) => (Tracing::OnDemand, capacity),
        (Question::Rest, Tracing::OnDemand) => (Tracing::Off, 0),
        (Question::Record | Question::Rest, _) => return Ok(Vec::new()),
    };
    tracing.set(next);
    devices.trace(capacity);
    Ok(Vec::new())
}

fn write_metrics(folder: &Path, interval: Duration, devices: &Devices, stop: &Stop, log: &Logger) {
    let refused =
        |error: &_| warn!(log, "if this process is killed its metrics will stay, since bash cannot run: {error}");
    let janitor = Janitor::start(folder).inspect_err(refused).ok();
    let (mut file, mut failing) = (Textfile::new(folder.into(), janitor), false);
    loop {
        let outcome = file.write(|slot| metrics::encode(&devices.report(), slot));
        if let (Err(error), false) = (&outcome, failing) {
            warn!(log, "cannot write metrics in {}: {error}; it will be tried again", folder.display());
        }
        failing = outcome.is_err();
        if stop.wait(Some(interval)) {
            return;
        }
    }
}

fn save_trace(folder: &str, runtime: u32, devices: &Devices, log: &Logger) {
    if let Err(error) = write_trace(Path::new(folder), runtime, devices, log) {
        warn!(log, "cannot write the trace in {folder}: {error}");
    }
}

fn write_trace(folder: &Path, runtime: u32, devices: &Devices, log: &Logger) -> io::Result<()> {
    let document = trace::document(&trace::events(devices).map_err(io::Error::other)?);
    let report::Identity { host, pid } = report::Identity::own();
    // Containers repeat pids, and an earlier trace must not be lost.
    let mut names =
        (runtime..).map(|number| folder.join(format!("multirail-{}-{pid}-{number}.json", host.replace('/', "_"))));
    let path = names.find(|path| path.symlink_metadata().is_err()).unwrap_or_default();
    std::fs::File::create_new(&path)?.write_all(&document)?;
    info!(log, "the trace is in {}", path.display());
    Ok(())
}
