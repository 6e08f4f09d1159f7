//! What it costs to have the application and the actors on separate cores, measured with two cores.
//!
//! Two such processes would need four. So one process connects to itself: one thread posts and tests both ends, and one
//! device carries the message. Under `shared` a message crosses between the cores once at each end, as it does between
//! two processes. Under `caller` it takes the same steps, but for those crossings.

use std::io::stdout;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Pid;
use rustix::thread::sched_getaffinity;

use crate::exchange::{Traffic, WINDOW, calibrate};
use crate::nccl::Nccl;
use crate::processes::{self, Side};
use crate::rows::Row;
use crate::session::OVERRUN_MAX;
use crate::watchdog::Watchdog;
use crate::{Options, Result, console, pattern};

const ROW: Row = Row::Handoff;
const PLACEMENTS: [&str; 2] = ["shared", "caller"];

/// The plugin reads its placement once, so each run is a process.
pub(crate) fn compare(options: &Options, arguments: &[String]) -> Result<()> {
    let (mut figures, mut order) = ([Vec::new(), Vec::new()], [0, 1]);
    for _ in 0..options.pairs {
        for index in order {
            let mut command = processes::command(options, arguments, Side::First)?;
            command.arg("--alone").env("MULTIRAIL_PLACEMENT", PLACEMENTS[index]).stderr(Stdio::inherit());
            let output = command.output()?;
            if !output.status.success() {
                return Err(format!("the run under `{}` ended badly ({})", PLACEMENTS[index], output.status).into());
            }
            figures[index].push(String::from_utf8(output.stdout)?.parse()?);
        }
        order.reverse();
    }
    console::deliver(stdout(), &ROW.line(PLACEMENTS[1], &figures[0], &figures[1]))
}

/// Prints the figure of one run.
pub(crate) fn run_alone(options: &Options) -> Result<()> {
    let watchdog = Watchdog::start(OVERRUN_MAX + 8 * options.time)?;
    watchdog.begin(format!("measuring {}", ROW.name()));
    // multirail places its thread on the cores that it was started with.
    let mut nccl = Nccl::connect("plugin", ROW.shape().room, Ok)?;
    Side::First.pin()?;
    if options.bench && std::env::var("MULTIRAIL_PLACEMENT")? == PLACEMENTS[0] && !actors_are_apart()? {
        return Err("the actors have not got a core of their own; another process of multirail may hold it".into());
    }
    let mut runs = 0;
    let mut run = |count| {
        runs += 1;
        checked_run(&mut nccl, count, runs)
    };
    let count = calibrate(options.time, &mut run)?;
    let figure = ROW.figure(count, run(count)?);
    nccl.close()?;
    console::deliver(stdout(), &figure.to_string())
}

/// Whether the device's thread is barred from the core that this one is pinned to.
fn actors_are_apart() -> Result<bool> {
    for task in std::fs::read_dir("/proc/self/task")? {
        let task = task?;
        if std::fs::read_to_string(task.path().join("comm"))? == "multirail-0\n" {
            let thread = Pid::from_raw(task.file_name().to_string_lossy().parse()?);
            return Ok(!sched_getaffinity(thread)?.is_set(rustix::thread::sched_getcpu()));
        }
    }
    Err("multirail has no thread of the expected name".into())
}

/// Each message is sent once the last has arrived.
fn checked_run(nccl: &mut Nccl, count: usize, run: u64) -> Result<Duration> {
    let (shape, slots) = (ROW.shape(), (0..WINDOW).zip(run * WINDOW as u64..));
    for (slot, message) in slots.clone() {
        // SAFETY: no request is in flight before the run.
        pattern::fill(unsafe { nccl.outbound.arena.slot(shape.size, slot) }, message);
    }
    let elapsed = ROW.exchange().run(nccl, Traffic { shape, count }, Side::First)?;
    for (slot, message) in slots {
        // SAFETY: nor is any after it.
        if let Some(offset) = pattern::first_wrong(unsafe { nccl.inbound.arena.slot(shape.room, slot) }, message) {
            return Err(format!("byte {offset} of slot {slot} is wrong").into());
        }
    }
    Ok(elapsed)
}
