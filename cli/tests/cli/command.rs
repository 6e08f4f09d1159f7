//! Runs the built command with a clean environment and a time limit.

use std::io::{Read, Seek};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// Only a hang gets near this.
const RUN_TIME_MAX: Duration = Duration::from_secs(120);

/// How a run ended.
#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Outcome {
    /// The output of a run that must have succeeded.
    #[track_caller]
    pub(crate) fn success(&self) -> &str {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        &self.stdout
    }

    /// The run must have failed, printed no result, and said `words`.
    #[track_caller]
    pub(crate) fn assert_failure(&self, words: &str) {
        assert!(self.code == Some(1) && self.stdout.is_empty() && self.stderr.contains(words), "{words}: {self:#?}");
    }
}

/// The command, without the settings of whoever runs the tests.
pub(crate) fn multirail(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_multirail"));
    for (name, _) in std::env::vars_os() {
        if ["MULTIRAIL_", "NCCL_", "FI_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.args(arguments).stdin(Stdio::null());
    command
}

pub(crate) fn run(command: &mut Command) -> Outcome {
    let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
    let mut child = command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap()).spawn().unwrap();
    let code = exit_code(&mut child);
    let [stdout, stderr] = [stdout, stderr].map(|mut file| {
        let mut text = String::new();
        file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
        text
    });
    Outcome { code, stdout, stderr }
}

pub(crate) fn exit_code(child: &mut Child) -> Option<i32> {
    let status = eventually(|| child.try_wait().unwrap()).unwrap_or_else(|| {
        child.kill().unwrap();
        panic!("the command was still running after {RUN_TIME_MAX:?}")
    });
    status.code()
}

pub(crate) fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match probe() {
            None if start.elapsed() < RUN_TIME_MAX => std::thread::sleep(Duration::from_millis(5)),
            found => return found,
        }
    }
}
