//! Starts a case's ranks, and makes sure that they end.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use super::build::LIBRARIES;
use super::rank::Role;
use super::{Bed, Case};

/// Only a hang gets near this.
const CASE_TIME_MAX: Duration = Duration::from_secs(150);
const OUTPUT_LINES_MAX: usize = 60;

/// Kills the rank if it is still there.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub(super) fn run(case: &Case) -> Result<(), String> {
    // Before the build, which may replace the file that this process runs from.
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| env::current_exe().unwrap());
    let (program, library) = (&*PROGRAM, LIBRARIES.clone()?[usize::from(case.neuron)].clone());
    let scratch = tempfile::tempdir().unwrap();
    let bed = (case.rails > 0).then(|| Bed::up(case.rails)).transpose()?;
    let output_path = |index: usize| scratch.path().join(format!("rank{index}.log"));

    let sockets: [UnixStream; 2] = UnixStream::pair().unwrap().into();
    let mut ranks = Vec::new();
    for (index, socket) in sockets.into_iter().enumerate().take(case.ranks) {
        let mut command = bed.as_ref().map_or_else(|| Command::new(program), |bed| bed.command(index, program));
        let settings = env::vars_os().map(|(name, _)| name);
        for name in settings.filter(|name| is_setting(&name.to_string_lossy())) {
            command.env_remove(name);
        }
        if bed.is_none() {
            command.env("MULTIRAIL_INTERFACES", "=lo");
        }
        if case.strict {
            command.env("LD_LIBRARY_PATH", crate::provider::directory());
        }
        let bed = bed.as_deref().cloned();
        Role { case: case.name.clone(), index, library: library.clone(), bed }.hand_to(&mut command);
        let output = File::create(output_path(index)).unwrap();
        // A backtrace would push the rank's log out of the report.
        command.env("RUST_BACKTRACE", "0");
        command.envs(case.variables.iter().copied()).current_dir(&scratch);
        command.stdin(OwnedFd::from(socket)).stdout(output.try_clone().unwrap()).stderr(output);
        ranks.push(Running(command.spawn().map_err(|error| format!("cannot start rank {index}: {error}"))?));
    }

    let verdict = watch(&mut ranks, case.victim);
    drop(ranks);
    verdict.map_err(|cause| {
        (0..case.ranks).fold(cause, |text, index| format!("{text}\n--- rank {index}\n{}", tail(&output_path(index))))
    })
}

fn is_setting(variable: &str) -> bool {
    ["MULTIRAIL_", "NCCL_", "OFI_NCCL_", "FI_", "STRICT_FABRIC", "VENDOR_QUIRKS"]
        .iter()
        .any(|prefix| variable.starts_with(prefix))
}

fn watch(ranks: &mut [Running], victim: Option<usize>) -> Result<(), String> {
    let deadline = Instant::now() + CASE_TIME_MAX;
    while Instant::now() < deadline {
        let mut running = false;
        for (index, rank) in ranks.iter_mut().enumerate() {
            match rank.0.try_wait().unwrap() {
                None => running = true,
                Some(status) if victim == Some(index) && status.signal() == Some(libc::SIGKILL) => {}
                Some(status) if victim != Some(index) && status.success() => {}
                Some(status) => return Err(format!("rank {index} ended with {status}")),
            }
        }
        if !running {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(10));
    }
    Err(format!("still running after {CASE_TIME_MAX:?}"))
}

fn tail(path: &Path) -> String {
    let text = String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
    let lines: Vec<&str> = text.lines().collect();
    lines[lines.len().saturating_sub(OUTPUT_LINES_MAX)..].join("\n")
}
