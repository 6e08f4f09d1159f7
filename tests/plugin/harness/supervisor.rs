//! Starts a case's ranks, and makes sure that they end.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use tempfile::TempDir;

use super::build::{COMMAND_VARIABLE, built_plugin, multirail_command};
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

/// `MULTIRAIL_TEST_PLUGIN` names one that has been built beforehand, for a guest that has no cargo.
fn library_for(case: &Case) -> Result<PathBuf, String> {
    match env::var_os("MULTIRAIL_TEST_PLUGIN").filter(|_| !case.neuron) {
        Some(path) => fs::canonicalize(&path).map_err(|error| format!("MULTIRAIL_TEST_PLUGIN is {path:?}: {error}")),
        None => built_plugin(case.neuron),
    }
}

/// The efa bed maps files in it, which should not be written to a disk.
fn scratch_directory() -> TempDir {
    env::var_os("FAKE_EFA_STATE").map_or_else(TempDir::new, TempDir::new_in).unwrap()
}

/// Gives what the ranks have printed, or why the case has failed.
pub(crate) fn run(case: &Case) -> Result<String, String> {
    // Before the build, which may replace the file that this process runs from.
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| env::current_exe().unwrap());
    let (program, library) = (&*PROGRAM, library_for(case)?);
    let scratch = scratch_directory();
    let bed = (case.rails > 0).then(|| Bed::up_for_children(case.rails, scratch.path())).transpose()?;
    let output_path = |index: usize| scratch.path().join(format!("rank{index}.log"));

    let sockets: [UnixStream; 2] = UnixStream::pair().unwrap().into();
    let mut ranks = Vec::new();
    for (index, socket) in sockets.into_iter().enumerate().take(case.ranks) {
        let mut command = bed.as_ref().map_or_else(|| Command::new(program), |bed| bed.command(index, program));
        let settings = env::vars_os().map(|(name, _)| name);
        for name in settings.filter(|name| is_setting(&name.to_string_lossy())) {
            command.env_remove(name);
        }
        match bed.as_deref() {
            None => _ = command.env("MULTIRAIL_INTERFACES", "=lo"),
            Some(bed) if bed.rdma().is_some() => {
                command.env("MULTIRAIL_INTERFACES", bed.interfaces(index, 0..bed.rails()));
                // The verbs bed cannot work without it.
                command.envs(env::vars().filter(|(name, _)| name == "FI_UNIVERSE_SIZE"));
            }
            Some(_) => {}
        }
        if case.strict {
            command.env("LD_LIBRARY_PATH", crate::provider::directory());
        }
        command.env(COMMAND_VARIABLE, multirail_command()?);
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
    let read = |index| String::from_utf8_lossy(&fs::read(output_path(index)).unwrap()).into_owned();
    let outputs = Vec::from_iter((0..case.ranks).map(read));
    match verdict.and_then(|()| outputs.iter().try_for_each(|output| check_provider(case, output))) {
        Ok(()) => Ok(outputs.concat()),
        Err(cause) => {
            Err((0..case.ranks)
                .fold(cause, |text, index| format!("{text}\n--- rank {index}\n{}", tail(&outputs[index]))))
        }
    }
}

/// A case that fell back to tcp, or to one rail, would pass and show nothing.
fn check_provider(case: &Case, output: &str) -> Result<(), String> {
    let Some(provider) = case.real_provider else { return Ok(()) };
    let openings = Vec::from_iter(output.lines().filter(|line| line.contains(" is open: ")));
    if openings.is_empty() && !case.may_not_open {
        return Err("a rank has logged no open device".into());
    }
    let is_right = |line: &str| {
        let rails = line.split_once(&format!(" over {provider}, on ")).map(|(_, rest)| rest.split(", "));
        rails.is_some_and(|rails| rails.take_while(|word| !word.starts_with("placement")).count() > 1)
    };
    match openings.into_iter().find(|line| !is_right(line)) {
        Some(line) => Err(format!("expected several rails of {provider}, but the log says: {line}")),
        None => Ok(()),
    }
}

/// On an RDMA bed, checks that the libfabric which the plugin will find is the one that the bed was asked for.
pub(crate) fn check_libfabric_release() {
    // SAFETY: libfabric does nothing when it is loaded, and that is the type of `fi_version`.
    let version = unsafe {
        let library = libloading::Library::new("libfabric.so.1").unwrap();
        library.get::<extern "C" fn() -> u32>(b"fi_version").unwrap()()
    };
    let (found, wanted) = (format!("{}.{}", version >> 16, version & 0xffff), env::var("TEST_BED_RELEASE").unwrap());
    assert!(wanted == found || wanted == "system", "libfabric is {found}, not {wanted}");
}

fn is_setting(variable: &str) -> bool {
    let prefixes = ["MULTIRAIL_", "NCCL_", "OFI_NCCL_", "FI_", "STRICT_FABRIC", "VENDOR_QUIRKS"];
    // A rank finds its case in the same list as the supervisor.
    variable != "MULTIRAIL_TEST_ALL" && prefixes.iter().any(|prefix| variable.starts_with(prefix))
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

fn tail(text: &str) -> String {
    let lines: Vec<&str> = text.lines().collect();
    lines[lines.len().saturating_sub(OUTPUT_LINES_MAX)..].join("\n")
}
