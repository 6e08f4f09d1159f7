//! `multirail doctor`: checks this host, and the paths to another, for what would stop or slow a job.
//!
//! The checks run in a second process. The first only waits for each step and prints, so a library that hangs or
//! crashes becomes a finding like any other.

mod fabric;
mod finding;
mod gpu;
mod host;
mod limits;
mod mpi;
mod nccl;
mod nccl_conf;
mod nixl;
mod paths;
mod probe;
mod progress;
mod report;
mod settings;
mod verdict;

use std::time::Duration;

use clap::Args;
use multirail::units::{format_duration, parse_duration};

use self::finding::Check;
use self::progress::{News, Progress};
use self::report::Report;
use crate::Result;
use crate::meeting::{self, Channel, SecondProcess, endpoint};

#[derive(Args)]
pub(crate) struct Options {
    /// Also test every path to another host, which runs --connect
    #[arg(long, value_name = "ADDR:PORT", value_parser = endpoint, conflicts_with = "connect")]
    listen: Option<String>,

    /// Also test every path to another host, which runs --listen
    #[arg(long, value_name = "HOST:PORT", value_parser = endpoint)]
    connect: Option<String>,

    /// Give up when one step, or the wait for the other host, takes this long
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    #[arg(value_parser = |text: &str| parse_duration(text, Duration::from_secs(1)..=Duration::from_secs(24 * 3600)))]
    timeout: Duration,

    /// Print JSON in place of text
    #[arg(long)]
    json: bool,

    #[arg(long, hide = true)]
    second_process: bool,
}

/// Must be called before the process starts any thread.
pub(crate) fn run(options: &Options) -> Result<()> {
    if options.second_process {
        return examine(options);
    }
    let (child, channel) = SecondProcess::start()?;
    channel.send(&News::Start)?;
    let mut report = Report::new(options.json);
    let mut activity = "starting".to_owned();
    let trouble = loop {
        match channel.receive(options.timeout) {
            Ok(Some(News::Step(next))) => activity = next,
            Ok(Some(News::Finding(finding))) => report.add(finding)?,
            Ok(Some(News::Path(path))) => report.add_path(path),
            Ok(Some(News::Start | News::Failed(_))) => {}
            Ok(Some(News::Done)) => break None,
            Ok(None) => {
                // Waiting for a process that is stuck in a driver would be stuck too. It dies with this one.
                std::mem::forget(child);
                break Some(format!("no progress for {} (--timeout)", format_duration(options.timeout)));
            }
            Err(error) => break Some(child.explain(error).to_string()),
        }
    };
    if let Some(trouble) = trouble {
        let advice = match activity.starts_with("waiting for") || activity.starts_with("connecting") {
            true => "start the other host's command within --timeout, and check that no firewall blocks the port",
            false => "a job would meet the same; run again with FI_LOG_LEVEL=warn, and look at `dmesg`",
        };
        report.add(Check::Doctor.failure(format!("while {activity}: {trouble}"), advice))?;
    }
    report.finish()
}

fn examine(options: &Options) -> Result<()> {
    // SAFETY: no thread has been started yet.
    let (from_files, wishes) = unsafe { (nccl_conf::apply(), nccl::Wishes::take()) };
    let progress = Progress::new(meeting::inherited()?)?;
    from_files.into_iter().for_each(|finding| progress.add(finding));

    let config = settings::check(&progress);
    let host = fabric::check(config.as_ref(), &progress);
    limits::check(config.as_ref(), host.as_ref(), &progress);
    nccl::check(&wishes, &progress);
    nixl::check(&progress);
    mpi::check(&progress);
    if let Some(host) = &host {
        gpu::check(host, &progress);
        probe::check_rails(host, &progress);
    }

    let begin = |activity| progress.begin(activity);
    let meeting: Option<Result<Channel<_>>> = match (&options.listen, &options.connect) {
        (Some(address), _) => Some(meeting::listen(address, begin)),
        (_, Some(address)) => Some(meeting::connect(address, begin)),
        _ => None,
    };
    if let Some(channel) = meeting {
        paths::check(channel, options.connect.is_some(), host.as_ref(), &progress);
    }
    progress.begin("closing the devices");
    drop(host);
    progress.finish();
    Ok(())
}
