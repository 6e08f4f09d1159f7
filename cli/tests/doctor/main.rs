//! `multirail doctor`, run as a user runs it. All traffic stays on loopback, or in namespaces that a test has made.

mod addresses;
#[allow(dead_code)]
#[path = "../../../tests/plugin/harness/bed.rs"]
mod bed;
#[allow(dead_code)]
#[path = "../cli/command.rs"]
mod command;
mod hardware;
mod host;
mod nccl;
mod others;
mod paths;
#[path = "../../../tests/provider/mod.rs"]
mod provider;

use std::path::Path;
use std::process::Command;

use command::{multirail, run};
use serde_json::Value;

const MIB: usize = 1 << 20;

/// For the bed.
fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    command::eventually(probe).expect(what)
}

fn doctor(arguments: &[&str]) -> Command {
    let mut command = multirail(&["doctor"]);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("OFI_NCCL_")) {
        command.env_remove(name);
    }
    command.args(arguments).env("MULTIRAIL_INTERFACES", "lo").env("NCCL_CONF_FILE", "/dev/null");
    command
}

/// The JSON of a run, whose exit status agrees with it.
#[derive(Debug)]
struct Report(Value);

impl Report {
    #[track_caller]
    fn of(command: &mut Command) -> Self {
        let outcome = run(command.arg("--json"));
        let report = Self(serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:#?}")));
        let healthy = report.failures().is_empty();
        assert_eq!((outcome.code, &report.0["ok"]), (Some(i32::from(!healthy)), &healthy.into()), "{outcome:#?}");
        for finding in report.findings() {
            assert_eq!(finding["advice"].is_string(), finding["level"] != "ok", "{finding}");
        }
        report
    }

    fn findings(&self) -> &[Value] {
        self.0["findings"].as_array().unwrap()
    }

    /// The checks that failed.
    fn failures(&self) -> Vec<&str> {
        let failures = self.findings().iter().filter(|finding| finding["level"] == "failure");
        failures.map(|finding| finding["check"].as_str().unwrap()).collect()
    }

    /// There must be a finding which, written as `LEVEL CHECK: MESSAGE -> ADVICE`, has all of `words`.
    #[track_caller]
    fn says(&self, words: &[&str]) -> &Self {
        let line = |finding: &Value| {
            let [level, check, message, advice] =
                ["level", "check", "message", "advice"].map(|field| finding[field].as_str().unwrap_or_default());
            format!("{level} {check}: {message} -> {advice}")
        };
        let lines: Vec<_> = self.findings().iter().map(line).collect();
        assert!(lines.iter().any(|line| words.iter().all(|word| line.contains(word))), "{words:?} in {lines:#?}");
        self
    }

    /// Exactly these checks must have failed. With none, the exit status is 0, and otherwise 1.
    #[track_caller]
    fn fails(&self, checks: &[&str]) {
        assert_eq!(self.failures(), checks, "{:#}", self.0);
    }
}

fn build_library(file: &Path, source: &str) {
    let c = file.with_extension("c");
    std::fs::write(&c, source).unwrap();
    run(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([file, &c])).success();
}
