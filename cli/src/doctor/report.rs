//! The findings, as text or as JSON.

use std::io::stdout;

use serde::Serialize;

use super::finding::{Finding, Level};
use super::verdict::Path;
use crate::Result;
use crate::console::{self, Align};

#[derive(Serialize)]
pub(super) struct Report {
    #[serde(skip)]
    json: bool,
    /// No finding is a failure.
    ok: bool,
    findings: Vec<Finding>,
    paths: Vec<Path>,
}

impl Report {
    pub(super) fn new(json: bool) -> Self {
        Self { json, ok: true, findings: Vec::new(), paths: Vec::new() }
    }

    /// As text, it is shown at once.
    pub(super) fn add(&mut self, finding: Finding) -> Result<()> {
        if !self.json {
            let Finding { check, level, message, advice } = &finding;
            let advice = advice.as_ref().map_or(String::new(), |advice| format!("{:22}-> {advice}\n", ""));
            console::deliver(stdout(), &format!("{:9}{:13}{message}\n{advice}", word(level), word(check)))?;
        }
        self.ok &= finding.level != Level::Failure;
        self.findings.push(finding);
        Ok(())
    }

    pub(super) fn add_path(&mut self, path: Path) {
        self.paths.push(path);
    }

    /// Fails if any finding is a failure.
    pub(super) fn finish(self) -> Result<()> {
        let [failures, warnings] = [Level::Failure, Level::Warning].map(|level| {
            let count = self.findings.iter().filter(|finding| finding.level == level).count();
            format!("{count} {}{}", word(&level), if count == 1 { "" } else { "s" })
        });
        let text = match self.json {
            true => serde_json::to_string_pretty(&self)? + "\n",
            false => format!("{}\n{failures}, {warnings}\n", self.path_table()),
        };
        console::deliver(stdout(), &text)?;
        if self.ok { Ok(()) } else { Err(format!("{failures} would stop or cripple a job").into()) }
    }

    fn path_table(&self) -> String {
        if self.paths.is_empty() {
            return String::new();
        }
        let heading = ["here", "there", "use", "state", "Gbit/s out", "Gbit/s in"].map(String::from);
        let rate = |gbps: Option<f64>| gbps.map_or("-".into(), |gbps| format!("{gbps:.2}"));
        let rows = self.paths.iter().map(|path| {
            let role = if path.standby { "standby" } else { "traffic" }.into();
            let (local, remote) = (path.local.clone(), path.remote.clone());
            [local, remote, role, word(&path.state), rate(path.send_gbps), rate(path.receive_gbps)]
        });
        format!("\n{}", console::table(&[heading].into_iter().chain(rows).collect::<Vec<_>>(), Align::Left))
    }
}

/// The name of a variant, which is one word.
fn word(variant: &impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}
