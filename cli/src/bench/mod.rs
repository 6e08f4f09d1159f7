//! `multirail bench`: a verified latency and bandwidth sweep between two processes, through NCCL's plugin ABI.

mod arena;
mod channel;
mod logger;
mod loopback;
mod plot;
mod plugin;
mod report;
mod round;
mod sweep;
mod watchdog;

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, value_parser};
use multirail::units::{format_size, parse_duration, parse_size};

use self::plugin::Plugin;
use self::report::Report;
use self::watchdog::Watchdog;
use crate::meeting::{self, SecondProcess, endpoint};
use crate::{Result, console};

/// The largest message that NCCL sends.
const SIZE_MAX: usize = 1 << 30;
const DEFAULT_SIZES: (usize, usize) = (8, 8 << 20);
/// What `--plugin` calls the plugin that is part of this program.
const BUILT_IN: &str = "built-in";
/// As many as a plot can tell apart.
const PLUGINS_MAX: usize = plot::COLOURS.len();
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Args)]
pub(crate) struct Options {
    /// Measure this NCCL net plugin in place of the built-in one. Repeat it to compare several, of which one may be `built-in`
    #[arg(long, value_name = "FILE.so")]
    plugin: Vec<PathBuf>,

    /// Wait here for another host's --connect, which chooses the sizes, the time and the window
    #[arg(long, value_name = "ADDR:PORT", value_parser = endpoint, conflicts_with = "connect")]
    listen: Option<String>,

    /// Measure against another host's --listen
    #[arg(long, value_name = "HOST:PORT", value_parser = endpoint)]
    connect: Option<String>,

    /// Which of the plugin's devices to use
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    device: u16,

    /// The first message size; each next one is twice as large [default: 8B]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    min_size: Option<usize>,

    /// The last message size, at most 1GiB [default: 8MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_size: Option<usize>,

    /// How long to spend on each size, for each plugin
    #[arg(long, value_name = "DURATION", default_value = "300ms")]
    #[arg(value_parser = |text: &str| parse_duration(text, Duration::from_millis(1)..=HOUR))]
    time: Duration,

    /// How many messages are in flight while bandwidth is measured
    #[arg(long, value_name = "COUNT", default_value_t = 8, value_parser = value_parser!(u8).range(1..=32))]
    window: u8,

    /// Give up when nothing has moved, or the other host has not come, for this long
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    #[arg(value_parser = |text: &str| parse_duration(text, Duration::from_secs(1)..=24 * HOUR))]
    timeout: Duration,

    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,

    /// Also draw latency and bandwidth against size in this file
    #[arg(long, value_name = "FILE.svg", value_parser = plot::svg_name)]
    plot: Option<PathBuf>,

    #[arg(long, hide = true, conflicts_with_all = ["listen", "connect"])]
    second_process: bool,
}

impl Options {
    fn size_min(&self) -> usize {
        self.min_size.unwrap_or(DEFAULT_SIZES.0.min(self.max_size.unwrap_or(SIZE_MAX)))
    }

    fn size_max(&self) -> usize {
        self.max_size.unwrap_or(DEFAULT_SIZES.1.max(self.size_min()))
    }

    /// `None` stands for the built-in plugin.
    fn plugin_files(&self) -> Vec<Option<&Path>> {
        let files = self.plugin.iter().map(|file| Some(file.as_path()).filter(|file| file.as_os_str() != BUILT_IN));
        if self.plugin.is_empty() { vec![None] } else { files.collect() }
    }

    fn open_plugins(&self, watchdog: &Watchdog) -> Result<Vec<Plugin>> {
        let speaker = if self.second_process { "second process: plugin" } else { "plugin" };
        let open = |file: Option<&Path>| {
            watchdog.begin("starting the plugin");
            Plugin::open(file, self.device, speaker).map_err(|error| match self.plugin.len() {
                0 | 1 => error,
                _ => format!("{}: {error}", file.unwrap_or(BUILT_IN.as_ref()).display()).into(),
            })
        };
        self.plugin_files().into_iter().map(open).collect()
    }
}

fn size(text: &str) -> Result<usize, String> {
    parse_size(text, 0..=SIZE_MAX)
}

/// Must be called before the process starts any thread.
pub(crate) fn run(options: &Options) -> Result<()> {
    if options.size_min() > options.size_max() {
        let (least, most) = (format_size(options.size_min()), format_size(options.size_max()));
        return Err(format!("--min-size {least} is larger than --max-size {most}").into());
    }
    if options.plugin.len() > PLUGINS_MAX {
        return Err(format!("--plugin is given {} times; the limit is {PLUGINS_MAX}", options.plugin.len()).into());
    }
    if options.second_process {
        return as_second_process(options);
    }
    options.plot.as_deref().map_or(Ok(()), plot::check_writable)?;
    // Whatever a plugin prints must stay out of the result.
    let output = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
    // SAFETY: both descriptors are open, and stdout stays so.
    if unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } < 0 {
        return Err(std::io::Error::last_os_error().into());
    }
    let reports = match (&options.listen, &options.connect) {
        (Some(address), _) => as_listener(options, address),
        (_, Some(address)) => as_connector(options, address),
        _ => over_loopback(options),
    }?;
    // The figures come first, so that a full disk does not lose them.
    console::deliver(output, &if options.json { report::to_json(&reports)? } else { report::to_text(&reports) })?;
    options.plot.as_deref().map_or(Ok(()), |file| plot::write(file, &reports))
}

fn over_loopback(options: &Options) -> Result<Vec<Report>> {
    // SAFETY: no thread has been started yet.
    unsafe { loopback::confine(options.plugin_files().iter().any(Option::is_some)) };
    // Forking comes before the plugin is loaded, since not every fabric's memory survives a fork.
    let (child, channel) = SecondProcess::start()?;
    let watchdog = Watchdog::start(options.timeout)?;
    let plugins = options.open_plugins(&watchdog)?;
    match sweep::lead(plugins, &channel, &watchdog, options) {
        Ok(reports) => {
            watchdog.begin("waiting for the second process to exit");
            child.join().map(|()| reports)
        }
        Err(error) => Err(child.explain(channel.explain(error))),
    }
}

fn as_second_process(options: &Options) -> Result<()> {
    // The first process reports a stall, so this one must outlast it.
    let watchdog = Watchdog::start(2 * options.timeout)?;
    let channel = meeting::inherited()?;
    // Once the plan comes the plugin has started there, so a fault in the settings is reported only once.
    let outcome = sweep::await_plan(&channel, &watchdog)
        .and_then(|plan| sweep::follow(options.open_plugins(&watchdog)?, &channel, &watchdog, plan));
    if let Err(error) = outcome {
        channel.explain(error);
        std::process::exit(1);
    }
    Ok(())
}

fn as_listener(options: &Options, address: &str) -> Result<Vec<Report>> {
    let watchdog = Watchdog::start(options.timeout)?;
    let plugins = options.open_plugins(&watchdog)?;
    let channel = meeting::listen(address, |activity| watchdog.begin(activity))?;
    let plan = sweep::await_plan(&channel, &watchdog)?;
    sweep::follow(plugins, &channel, &watchdog, plan).map_err(|error| channel.explain(error))
}

fn as_connector(options: &Options, address: &str) -> Result<Vec<Report>> {
    let watchdog = Watchdog::start(options.timeout)?;
    let plugins = options.open_plugins(&watchdog)?;
    let channel = meeting::connect(address, |activity| watchdog.begin(activity))?;
    sweep::lead(plugins, &channel, &watchdog, options).map_err(|error| channel.explain(error))
}
