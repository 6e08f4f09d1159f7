//! Finding the processes that have a status socket, and asking them.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use multirail::monitoring::{self, Question};

use crate::Result;

const CAUSES: &str = "a process shows up once it has opened a device, unless it has MULTIRAIL_STATUS=off";

pub(super) struct Process {
    pub(super) pid: u32,
    /// Its pid in its own namespace, by which its peers know it.
    pub(super) inner_pid: u32,
    pub(super) command: String,
    /// The letter that `ps` shows.
    state: String,
    /// One for each runtime.
    sockets: Vec<PathBuf>,
}

/// Never gives an empty list.
pub(super) fn find(pid: Option<u32>) -> Result<Vec<Process>> {
    if let Some(pid) = pid {
        return Ok(vec![Process::at(pid).map_err(|cause| format!("process {pid} {cause}"))?]);
    }
    let entries = std::fs::read_dir("/proc").map_err(|error| format!("cannot read /proc: {error}"))?;
    let pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let found: Vec<_> = pids.filter_map(|pid| Process::at(pid).ok()).collect();
    match found.is_empty() {
        true => Err(format!("none of your processes on this host uses multirail; {CAUSES}").into()),
        false => Ok(found),
    }
}

impl Process {
    /// An error follows the words "process PID".
    fn at(pid: u32) -> Result<Self, String> {
        let status = std::fs::read(format!("/proc/{pid}/status")).map_err(|_| "does not exist")?;
        let status = String::from_utf8_lossy(&status);
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default().trim();
        let user = field("Uid:").split_whitespace().nth(1).unwrap_or_default();
        if user != rustix::process::geteuid().as_raw().to_string() {
            return Err(format!("belongs to user {user}, and only that user may ask it"));
        }
        let inner_pid = field("NStgid:").split_whitespace().last().and_then(|it| it.parse().ok()).unwrap_or(pid);
        let sockets = monitoring::find(pid, inner_pid).map_err(|error| match error.kind() {
            ErrorKind::NotFound => "does not exist".into(),
            _ => format!("keeps /proc/{pid}/fd closed: {error}. Does it run with another group, or with capabilities?"),
        })?;
        if sockets.is_empty() {
            return Err(format!("has no multirail status socket; {CAUSES}"));
        }
        Ok(Self {
            pid,
            inner_pid,
            command: field("Name:").into(),
            state: field("State:").chars().take(1).collect(),
            sockets,
        })
    }

    /// From the variables that it was started with, since one that is stopped cannot say.
    pub(super) fn rank(&self) -> Option<u32> {
        let variables = std::fs::read(format!("/proc/{}/environ", self.pid)).ok()?;
        let variables = String::from_utf8_lossy(&variables);
        monitoring::launcher_rank(|name| {
            variables.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('=')).map(String::from)
        })
    }

    /// Each runtime's answer. An error follows the words "process PID".
    pub(super) fn ask(&self, question: Question, limit: Duration) -> Vec<Result<Vec<u8>, String>> {
        if self.state == "T" {
            return vec![Err(format!(
                "is stopped by a signal, so its peers get no answer; `kill -CONT {}` resumes it",
                self.pid
            ))];
        }
        let cause = if self.state == "t" { "a debugger has stopped it" } else { "it is frozen, or gets no CPU time" };
        super::at_once(&self.sockets, |socket| {
            monitoring::ask(socket, question, limit).map_err(|error| match error.kind() {
                ErrorKind::TimedOut => format!("has not answered for {} s: {cause}", limit.as_secs()),
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => "has just closed its runtime".into(),
                _ => format!("cannot be asked: {error}"),
            })
        })
    }
}
