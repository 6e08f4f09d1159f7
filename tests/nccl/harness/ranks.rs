//! Watches the ranks of a running job, and makes sure that they end.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

/// Only a hang gets near these: a wait in which no rank prints anything, and any wait.
const SILENCE_MAX: Duration = Duration::from_secs(45);
const WAIT_MAX: Duration = Duration::from_secs(180);
const REPORT_LINES_MAX: usize = 25;

/// A job that has been started. Dropping it kills what is left, and after a failure prints the ends of the logs.
pub(crate) struct Ranks {
    folder: TempDir,
    processes: Vec<Child>,
    /// The ranks that may end in failure.
    doomed: Vec<usize>,
}

impl Ranks {
    pub(super) fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), processes: Vec::new(), doomed: Vec::new() }
    }

    /// Where the ranks meet, and leave their logs.
    pub(super) fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Starts the next rank.
    pub(super) fn spawn(&mut self, mut command: Command) {
        let log = File::create(self.log_path(self.processes.len())).unwrap();
        command.current_dir(&self.folder).stdout(log.try_clone().unwrap()).stderr(log);
        self.processes.push(command.spawn().unwrap());
    }

    pub(crate) fn pids(&self) -> Vec<u32> {
        self.processes.iter().map(Child::id).collect()
    }

    fn log_path(&self, rank: usize) -> PathBuf {
        self.folder.path().join(format!("rank{rank}.log"))
    }

    /// All that a rank has printed so far: its own lines, NCCL's and the plugin's.
    fn log(&self, rank: usize) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path(rank)).unwrap()).into_owned()
    }

    fn logs(&self) -> Vec<String> {
        (0..self.processes.len()).map(|rank| self.log(rank)).collect()
    }

    /// A line of any rank that has all of these words.
    pub(crate) fn find_line(&self, words: &[&str]) -> Option<String> {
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

    #[track_caller]
    fn wait_until_all_end(&mut self) {
        self.wait_until("the ranks end", |ranks| (0..ranks.processes.len()).all(|rank| ranks.status(rank).is_some()));
    }

    /// Waits until all have ended, in whatever way.
    #[track_caller]
    pub(crate) fn wait_for_ends(&mut self) -> Vec<ExitStatus> {
        self.doomed = (0..self.processes.len()).collect();
        self.wait_until_all_end();
        (0..self.processes.len()).filter_map(|rank| self.status(rank)).collect()
    }

    #[track_caller]
    pub(crate) fn wait_for_failure(&mut self) {
        self.doomed = (0..self.processes.len()).collect();
        let has_failed = |ranks: &mut Self, rank| ranks.status(rank).is_some_and(|status| !status.success());
        self.wait_until("a rank fails", |ranks| (0..ranks.processes.len()).any(|rank| has_failed(ranks, rank)));
    }

    /// Waits until all have ended well, and checks that none of their communicators used another network.
    #[track_caller]
    pub(crate) fn finish(&mut self) {
        self.wait_until_all_end();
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
