//! The `multirail` command.

mod bench;
mod console;
mod doctor;
mod env;
mod generate;
mod info;
mod installation;
mod meeting;
mod pattern;
mod status;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use multirail::Config;

/// A failure is only ever shown, so its message is all there is to it.
type Failure = Box<dyn std::error::Error + Send + Sync>;
type Result<T, E = Failure> = std::result::Result<T, E>;

/// Inspects and measures the multirail transport.
#[derive(Parser)]
#[command(name = "multirail", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the devices and rails that a job would get with the present settings
    Info {
        /// Print JSON in place of text
        #[arg(long)]
        json: bool,
        /// Show the machine that this hwloc file describes (from `lstopo FILE.xml`) in place of this one
        #[arg(long, value_name = "FILE.xml")]
        topology: Option<PathBuf>,
    },
    /// Print the effective settings as TOML, with the source of each
    Config {
        /// Read this file in place of the one that MULTIRAIL_CONFIG names
        file: Option<PathBuf>,
    },
    /// Print the variables that let NCCL, NIXL and Open MPI find multirail, for `eval "$(multirail env)"`
    Env(env::Options),
    /// Check this host, and the paths to another, for what would stop or slow a job
    Doctor(doctor::Options),
    /// Show the rails, peers and oldest waiting requests of running processes
    Status(status::Options),
    /// Record the requests and stripes of a running process, for Perfetto
    Trace(status::trace::Options),
    /// Measure latency and bandwidth with verified messages, over loopback or between two hosts
    Bench(bench::Options),
    /// Write man pages, and completions for bash, zsh and fish
    Generate {
        /// A `share` directory, such as ~/.local/share
        directory: PathBuf,
    },
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Info { json, topology } => info::run(json, topology.as_deref()),
        Command::Config { file } => show_config(file),
        Command::Env(options) => env::run(&options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Status(options) => status::run(&options),
        Command::Trace(options) => status::trace::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::Generate { directory } => generate::run(Arguments::command(), &directory),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            console::note(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

fn show_config(file: Option<PathBuf>) -> Result<()> {
    let config = file.map_or_else(Config::load, Config::load_file)?;
    for warning in config.warnings() {
        console::note(format_args!("warning: {warning}"));
    }
    console::deliver(std::io::stdout(), &config.to_string())
}
