//! Two sides joined by rails that can be cut. On the efa or verbs bed the rails are that bed's NICs. Anywhere else
//! they are veth pairs between two network namespaces, made by `scripts/railbed`.

#[path = "../../beds/rdma.rs"]
pub(crate) mod rdma;

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs};

use serde::{Deserialize, Serialize};

use self::rdma::RdmaBed;
use super::{MIB, wait_for};

/// Slow enough that the rails, not a busy CPU, set the pace, so that each has data in flight.
const RATE: &str = "300mbit";
/// Names the directory in which the efa bed keeps its NICs.
const EFA_STATE: &str = "FAKE_EFA_STATE";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Bed {
    kind: Kind,
    rails: usize,
}

#[derive(Clone, Serialize, Deserialize)]
enum Kind {
    Namespaces { name: String },
    Efa { state: PathBuf },
    Verbs,
}

/// When it is dropped, it deletes the namespaces, or mends the NICs for the next test.
pub(super) struct OwnedBed(Bed);

fn unique_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("multirail-test-{}-{}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}

impl Bed {
    /// Why no bed can be made here, if none can.
    pub(super) fn obstacle() -> Option<String> {
        if RdmaBed::current().is_some() {
            return None;
        }
        if !rustix::process::geteuid().is_root() {
            return Some("this is not root".into());
        }
        // Root in a container may still lack the right. This namespace ends with the command.
        run(Command::new("unshare").args(["--net", "--mount", "true"])).err()
    }

    /// An RDMA bed has one set of NICs, so tests that call this there must run one at a time.
    pub(super) fn up(rails: usize) -> Result<OwnedBed, String> {
        let kind = match RdmaBed::current() {
            None => Kind::Namespaces { name: unique_name() },
            Some(RdmaBed::Efa) => Kind::Efa { state: env::var_os(EFA_STATE).expect(EFA_STATE).into() },
            Some(RdmaBed::Verbs) => Kind::Verbs,
        };
        let bed = Self { kind, rails };
        if bed.rdma().is_none() {
            run(bed.control("up").args(vec![RATE; rails]))?;
        }
        Ok(OwnedBed(bed))
    }

    /// For sides that are started with [`Self::command`]. On efa they get NICs of their own, which are kept in
    /// `scratch`, so that several tests can run at once.
    pub(super) fn up_for_children(rails: usize, scratch: &Path) -> Result<OwnedBed, String> {
        match RdmaBed::current() {
            Some(RdmaBed::Efa) => Ok(OwnedBed(Self { kind: Kind::Efa { state: scratch.into() }, rails })),
            _ => Self::up(rails),
        }
    }

    pub(crate) fn rdma(&self) -> Option<RdmaBed> {
        match self.kind {
            Kind::Namespaces { .. } => None,
            Kind::Efa { .. } => Some(RdmaBed::Efa),
            Kind::Verbs => Some(RdmaBed::Verbs),
        }
    }

    pub(crate) fn rails(&self) -> usize {
        self.rails
    }

    pub(crate) fn rail_name(&self, side: usize, rail: usize) -> String {
        self.rdma().map_or_else(|| format!("rail{rail}"), |bed| bed.rail_name(side, rail))
    }

    /// The value of the interfaces setting that gives a side these rails.
    pub(crate) fn interfaces(&self, side: usize, rails: impl IntoIterator<Item = usize>) -> String {
        Vec::from_iter(rails.into_iter().map(|rail| self.rail_name(side, rail))).join(",")
    }

    pub(super) fn namespace(&self, side: usize) -> String {
        let Kind::Namespaces { name } = &self.kind else { panic!("an RDMA bed has no namespaces") };
        format!("{name}-{}", ["a", "b"][side])
    }

    /// Runs `program` on one side. `ip` execs it, so the pid stays the same.
    pub(super) fn command(&self, side: usize, program: &Path) -> Command {
        let mut command = Command::new(if self.rdma().is_some() { program } else { Path::new("ip") });
        match &self.kind {
            Kind::Namespaces { .. } => command.args(["netns", "exec", &self.namespace(side)]).arg(program),
            Kind::Efa { state } => command.env(EFA_STATE, state).env("FAKE_EFA_DEVICES", self.rails.to_string()),
            Kind::Verbs => &mut command,
        };
        command
    }

    /// `verb` is `cut`, `mend` or, between namespaces, `narrow` or `unplug`.
    pub(crate) fn apply(&self, verb: &str, rail: usize) {
        eprintln!("bed: {verb} rail {rail}");
        run(self.control(verb).arg(rail.to_string())).unwrap();
    }

    /// Silently loses what a rank sends to its own addresses.
    pub(crate) fn cut_loopback(&self, rank: usize) {
        let arguments = ["-n", &self.namespace(rank), "link", "set", "lo", "down"];
        run(Command::new("ip").args(arguments).env_remove("LD_LIBRARY_PATH")).unwrap();
    }

    /// What the calling rank has sent on a rail so far. On an RDMA bed, what both sides have.
    pub(crate) fn bytes_sent(&self, rail: usize) -> usize {
        let sent_by = |interface: &str| -> usize {
            let path = format!("/sys/class/net/{interface}{rail}/statistics/tx_bytes");
            fs::read_to_string(path).unwrap().trim().parse().unwrap()
        };
        match &self.kind {
            Kind::Namespaces { .. } => sent_by("rail"),
            Kind::Verbs => sent_by("a") + sent_by("b"),
            // The file starts with the count, and is made when the first process looks for NICs.
            Kind::Efa { state } => {
                let link = fs::read(state.join(format!("nic{rail}"))).unwrap_or_default();
                link.first_chunk().map_or(0, |&count| u64::from_ne_bytes(count) as usize)
            }
        }
    }

    /// Waits until each of `rails` has carried more than pings and a socket's backlog could explain.
    #[track_caller]
    pub(crate) fn await_data(&self, rails: impl IntoIterator<Item = usize>) {
        let goals: Vec<_> = rails.into_iter().map(|rail| (rail, self.bytes_sent(rail) + 12 * MIB)).collect();
        for (rail, goal) in goals {
            wait_for(&format!("data on rail {rail}"), || (self.bytes_sent(rail) >= goal).then_some(()));
        }
    }

    /// The start of a command that changes the bed. An RDMA bed has put its `rail` on PATH.
    fn control(&self, verb: &str) -> Command {
        // The command's tests include this file too, and their package is one folder down.
        let mut places = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().map(|folder| folder.join("scripts/railbed"));
        let railbed = places.find(|place| place.exists()).unwrap();
        let mut command = Command::new(if self.rdma().is_some() { Path::new("rail") } else { &railbed });
        // The system's tools should not load the libraries that come with another libfabric.
        command.arg(verb).env_remove("LD_LIBRARY_PATH");
        match &self.kind {
            Kind::Namespaces { name } => command.arg(name),
            Kind::Efa { state } => command.env(EFA_STATE, state),
            Kind::Verbs => &mut command,
        };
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
        let outcome = match self.rdma() {
            None => run(&mut self.control("down")),
            Some(_) => (0..self.rails).try_for_each(|rail| run(self.control("mend").arg(rail.to_string()))),
        };
        if let Err(error) = outcome {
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
