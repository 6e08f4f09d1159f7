//! Starts the ranks of a job, watches their logs, and makes sure that they end.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, thread};

use tempfile::TempDir;

use super::bed;

/// Only a hang gets near these: a wait in which no rank prints anything, and any wait.
const SILENCE_MAX: Duration = Duration::from_secs(45);
const WAIT_MAX: Duration = Duration::from_secs(180);
const REPORT_LINES_MAX: usize = 25;

/// How to start some ranks of `tests/beds/nccl/rank`.
#[derive(Clone)]
pub(crate) struct Job {
    hosts: usize,
    gpus_per_host: usize,
    variables: BTreeMap<String, OsString>,
    libraries: Vec<PathBuf>,
}

impl Job {
    pub(super) fn new(release: &str) -> Self {
        let libraries = vec![bed::stand_in().join("lib"), bed::nccl(release).unwrap()];
        Self { hosts: 2, gpus_per_host: 1, variables: BTreeMap::new(), libraries }
            .variable("NCCL_NET_PLUGIN", bed::plugin().unwrap())
            .variable("NCCL_NET", "multirail")
            .variable("NCCL_DEBUG", "INFO")
            .variable("NCCL_DEBUG_SUBSYS", "INIT,NET,REG")
            // NCCL's own transports stay off the host's NICs, and so does the host's nccl.conf.
            .variable("NCCL_SOCKET_IFNAME", "=lo")
            .variable("NCCL_IB_DISABLE", "1")
            .variable("NCCL_CONF_FILE", "/dev/null")
            // The stand-in lacks that algorithm.
            .variable("NCCL_PAT_ENABLE", "0")
            .variable("STANDIN_NAP", "100")
    }

    pub(crate) fn hosts(self, hosts: usize) -> Self {
        Self { hosts, ..self }
    }

    /// Each host has a rank on each of these GPUs, given by PCI address.
    pub(crate) fn gpus(self, addresses: &[&str]) -> Self {
        Self { gpus_per_host: addresses.len(), ..self }.variable("STANDIN_GPUS", addresses.join(","))
    }

    pub(crate) fn variable(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(name.into(), value.as_ref().into());
        self
    }

    pub(crate) fn without(mut self, variable: &str) -> Self {
        self.variables.remove(variable);
        self
    }

    /// Adds to `LD_LIBRARY_PATH`.
    pub(crate) fn libraries(mut self, folders: impl IntoIterator<Item = PathBuf>) -> Self {
        self.libraries.extend(folders);
        self
    }

    /// Puts the job on one of the strict provider's profiles, with GPU memory that only its NICs can reach.
    pub(crate) fn gpu_direct(self, provider: &str) -> Self {
        self.libraries([crate::provider::directory().into()])
            .variable("MULTIRAIL_PROVIDER", provider)
            .variable("STANDIN_GPU_DIRECT", "1")
    }

    /// Runs steps, which spaces separate, to a clean end.
    pub(crate) fn run(&self, steps: &str) -> Ranks {
        let mut ranks = self.start(steps);
        ranks.finish();
        ranks.expect_no_warning();
        ranks
    }

    pub(crate) fn start(&self, steps: &str) -> Ranks {
        let inherited = env::var_os("LD_LIBRARY_PATH");
        let libraries = self.libraries.iter().cloned().chain(inherited.iter().flat_map(env::split_paths));
        let libraries = env::join_paths(libraries).unwrap();
        let count = self.hosts * self.gpus_per_host;
        let mut ranks = Ranks { folder: tempfile::tempdir().unwrap(), processes: Vec::new(), doomed: Vec::new() };
        for rank in 0..count {
            let log = File::create(ranks.log_path(rank)).unwrap();
            let mut command = Command::new(bed::stand_in().join("bin/rank"));
            command.args([rank, count].map(|number| number.to_string())).arg(ranks.folder.path());
            command.args(steps.split_whitespace()).current_dir(&ranks.folder);
            command.envs(&self.variables).env("LD_LIBRARY_PATH", &libraries);
            // Ranks with different host ids have only the network between them.
            command.env("NCCL_HOSTID", format!("host{}", rank / self.gpus_per_host));
            command.env("LOCAL_RANK", (rank % self.gpus_per_host).to_string());
            ranks.processes.push(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        }
        ranks
    }
}

/// A job that has been started. Dropping it kills what is left, and after a failure prints the ends of the logs.
pub(crate) struct Ranks {
    folder: TempDir,
    processes: Vec<Child>,
    /// The ranks that may end in failure.
    doomed: Vec<usize>,
}

impl Ranks {
    pub(crate) fn pids(&self) -> Vec<u32> {
        self.processes.iter().map(Child::id).collect()
    }

    fn log_path(&self, rank: usize) -> PathBuf {
        self.folder.path().join(format!("rank{rank}.log"))
    }

    /// All that a rank has printed so far: its own lines, NCCL's and the plugin's.
    pub(crate) fn log(&self, rank: usize) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path(rank)).unwrap()).into_owned()
    }

    fn logs(&self) -> Vec<String> {
        (0..self.processes.len()).map(|rank| self.log(rank)).collect()
    }

    /// A line of any rank that has all of these words.
    fn find_line(&self, words: &[&str]) -> Option<String> {
        self.logs().join("\n").lines().find(|line| words.iter().all(|word| line.contains(word))).map(String::from)
    }

    #[track_caller]
    pub(crate) fn expect_line(&self, words: &[&str]) {
        assert!(self.find_line(words).is_some(), "no rank has logged a line with {words:?}");
    }

    #[track_caller]
    pub(crate) fn expect_no_line(&self, words: &[&str]) {
        if let Some(line) = self.find_line(words) {
            panic!("a rank has logged: {line}");
        }
    }

    #[track_caller]
    pub(crate) fn expect_no_warning(&self) {
        self.expect_no_line(&["NCCL WARN", "NET/multirail"]);
    }

    /// Fails as soon as a rank does, unless that rank is doomed.
    #[track_caller]
    pub(crate) fn wait_until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        let began = Instant::now();
        let (mut printed, mut printed_at) = (0, began);
        loop {
            let held = holds(self);
            for rank in 0..self.processes.len() {
                if let Some(status) = self.status(rank).filter(|it| !it.success() && !self.doomed.contains(&rank)) {
                    panic!("rank {rank} ended with {status} during the wait until {what}");
                }
            }
            if held {
                return;
            }
            let total = (0..self.processes.len()).map(|rank| fs::metadata(self.log_path(rank)).unwrap().len()).sum();
            if total > printed {
                (printed, printed_at) = (total, Instant::now());
            }
            assert!(printed_at.elapsed() < SILENCE_MAX, "the job hung for {SILENCE_MAX:?} in the wait until {what}");
            assert!(began.elapsed() < WAIT_MAX, "waited for {WAIT_MAX:?} in vain until {what}");
            thread::sleep(Duration::from_millis(50));
        }
    }

    /// Waits until every rank has been round its `loop` step this many more times.
    #[track_caller]
    pub(crate) fn wait_for_laps(&mut self, more: usize) {
        let laps = |ranks: &Self| Vec::from_iter(ranks.logs().iter().map(|log| log.matches("verified a lap").count()));
        let goal = laps(self).into_iter().max().unwrap() + more;
        self.wait_until("the ranks have verified more laps", |ranks| laps(ranks).iter().all(|&done| done >= goal));
    }

    pub(crate) fn stop_looping(&self) {
        File::create(self.folder.path().join("stop")).unwrap();
    }

    fn status(&mut self, rank: usize) -> Option<ExitStatus> {
        self.processes[rank].try_wait().unwrap()
    }

    pub(crate) fn kill(&mut self, rank: usize) {
        self.doomed.push(rank);
        self.processes[rank].kill().unwrap();
    }

    /// Waits until a rank ends, in whatever way.
    #[track_caller]
    pub(crate) fn wait_for_end_of(&mut self, rank: usize) -> ExitStatus {
        self.doomed.push(rank);
        self.wait_until(&format!("rank {rank} ends"), |ranks| ranks.status(rank).is_some());
        self.status(rank).unwrap()
    }

    /// Waits until all have ended well, and checks that none of their communicators used another network.
    #[track_caller]
    pub(crate) fn finish(&mut self) {
        self.wait_until("the ranks end", |ranks| (0..ranks.processes.len()).all(|rank| ranks.status(rank).is_some()));
        for (rank, log) in self.logs().iter().enumerate() {
            let networks = Vec::from_iter(log.lines().filter_map(|line| Some(line.split_once("Using network ")?.1)));
            let only_ours = !networks.is_empty() && networks.iter().all(|&name| name == "multirail");
            assert!(only_ours, "the communicators of rank {rank} used {networks:?}");
        }
    }

    /// NCCL's own notes are left out, since there are hundreds.
    fn report(&self, rank: usize) -> String {
        let log = self.log(rank);
        let is_of_interest = |line: &&str| {
            let routine = line.contains("NCCL INFO") && !line.contains("NET/multirail:");
            !line.is_empty() && !routine
        };
        let mut lines = Vec::from_iter(log.lines().filter(is_of_interest));
        lines.dedup();
        lines[lines.len().saturating_sub(REPORT_LINES_MAX)..].join("\n")
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for process in &mut self.processes {
            let _ = process.kill();
            let _ = process.wait();
        }
        if thread::panicking() {
            (0..self.processes.len()).for_each(|rank| eprintln!("--- rank {rank}\n{}", self.report(rank)));
            self.folder.disable_cleanup(true);
            eprintln!("--- the whole logs are in {}", self.folder.path().display());
        }
    }
}
