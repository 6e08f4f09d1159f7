//! Two network namespaces joined by rails that can be cut, made by `scripts/railbed`.

use std::fs;
use std::ops::Deref;
use std::path::Path;
use std::process::{self, Command};
use std::sync::atomic::{AtomicU32, Ordering};

use serde::{Deserialize, Serialize};

use super::{MIB, wait_for};

/// Slow enough that the rails, not a busy CPU, set the pace, so that each has data in flight.
const RATE: &str = "300mbit";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Bed {
    name: String,
}

/// Deletes the namespaces when it is dropped.
pub(super) struct OwnedBed(Bed);

impl Bed {
    /// Why no bed can be made here, if none can.
    pub(super) fn obstacle() -> Option<String> {
        if !rustix::process::geteuid().is_root() {
            return Some("this is not root".into());
        }
        // Root in a container may still lack the right. This namespace ends with the command.
        run(Command::new("unshare").args(["--net", "--mount", "true"])).err()
    }

    pub(super) fn up(rails: usize) -> Result<OwnedBed, String> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let bed = Self { name: format!("multirail-test-{}-{}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed)) };
        run(bed.railbed("up").args(vec![RATE; rails]))?;
        Ok(OwnedBed(bed))
    }

    pub(super) fn namespace(&self, rank: usize) -> String {
        format!("{}-{}", self.name, ["a", "b"][rank])
    }

    /// Runs `program` in the namespace of a rank. `ip` execs it, so the pid stays the same.
    pub(super) fn command(&self, rank: usize, program: &Path) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.namespace(rank)]).arg(program);
        command
    }

    /// `verb` is `cut`, `unplug` or `mend`.
    pub(crate) fn apply(&self, verb: &str, rail: usize) {
        eprintln!("bed: {verb} rail{rail}");
        run(self.railbed(verb).arg(rail.to_string())).unwrap();
    }

    /// Silently loses what a rank sends to its own addresses.
    pub(crate) fn cut_loopback(&self, rank: usize) {
        let arguments = ["-n", &self.namespace(rank), "link", "set", "lo", "down"];
        run(Command::new("ip").args(arguments).env_remove("LD_LIBRARY_PATH")).unwrap();
    }

    /// What the calling rank has sent on a rail so far.
    pub(crate) fn bytes_sent(&self, rail: usize) -> usize {
        fs::read_to_string(format!("/sys/class/net/rail{rail}/statistics/tx_bytes")).unwrap().trim().parse().unwrap()
    }

    /// Waits until each of `rails` has carried more than pings and a socket's backlog could explain.
    #[track_caller]
    pub(crate) fn await_data(&self, rails: impl IntoIterator<Item = usize>) {
        let goals: Vec<_> = rails.into_iter().map(|rail| (rail, self.bytes_sent(rail) + 12 * MIB)).collect();
        for (rail, goal) in goals {
            wait_for(&format!("data on rail{rail}"), || (self.bytes_sent(rail) >= goal).then_some(()));
        }
    }

    fn railbed(&self, verb: &str) -> Command {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/railbed"));
        // The system's tools should not load the libraries that come with another libfabric.
        command.args([verb, &self.name]).env_remove("LD_LIBRARY_PATH");
        command
    }
}

impl Deref for OwnedBed {
    type Target = Bed;

    fn deref(&self) -> &Bed {
        &self.0
    }
}

impl Drop for OwnedBed {
    fn drop(&mut self) {
        if let Err(error) = run(&mut self.railbed("down")) {
            eprintln!("{error}");
        }
    }
}

fn run(command: &mut Command) -> Result<(), String> {
    match command.output() {
        Ok(output) if output.status.success() => Ok(()),
        Ok(output) => Err(format!("{command:?} failed: {}", String::from_utf8_lossy(&output.stderr).trim())),
        Err(error) => Err(format!("cannot run {command:?}: {error}")),
    }
}
