//! `multirail status --merge`: what a whole job waits for, from the reports of its hosts.

mod job;
mod rails;
mod waits;

use std::io::{IsTerminal, stdin, stdout};

use self::job::Job;
use super::lines;
use crate::{Result, console};

/// The most findings of each kind that are printed.
const FINDINGS_MAX: usize = 5;
const USAGE: &str = "pipe each host's report in, as in `srun multirail status --json | multirail status --merge`";

pub(super) fn run() -> Result<()> {
    if stdin().is_terminal() {
        return Err(USAGE.into());
    }
    let mut job = Job::default();
    let unread = lines::unpack(stdin().lock(), |listing| job.add(listing))?;
    for text in abridge(unread) {
        console::note(format_args!("warning: this is no report of this release: {text}"));
    }
    if job.hosts.is_empty() {
        return Err(format!("the input holds no report; {USAGE}").into());
    }
    if let Some(name) = &job.ambiguous {
        let cure = "give each container a host name of its own";
        console::note(format_args!(
            "warning: several ranks go by {name}, so waits may be blamed on the wrong one; {cure}"
        ));
    }
    let silent = job.silent_hosts();
    let mut lines = vec![job.summary()];
    lines.extend(waits::roots(&job));
    lines.extend(abridge(rails::sick(&job)));
    lines.extend((!silent.is_empty()).then(|| format!("no report came from {}", abridge(silent.clone()).join(", "))));
    let text = String::from_iter(lines.iter().map(|line| console::harmless(line).replace('\n', " ") + "\n"));
    console::deliver(stdout(), &text)?;
    if silent.is_empty() { Ok(()) } else { Err(format!("{} did not answer", count(silent.len(), "host")).into()) }
}

fn abridge(mut items: Vec<String>) -> Vec<String> {
    let more = items.len().saturating_sub(FINDINGS_MAX);
    items.truncate(FINDINGS_MAX);
    items.extend((more > 0).then(|| format!("and {more} more")));
    items
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
