//! The `multirail` command.

mod console;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use multirail::Config;

/// A failure is only ever shown, so its message is all there is to it.
type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Inspects and measures the multirail transport.
#[derive(Parser)]
#[command(name = "multirail", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print the effective settings as TOML, with the source of each
    Config {
        /// Read this file in place of the one that MULTIRAIL_CONFIG names
        file: Option<PathBuf>,
    },
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Config { file } => show_config(file),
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
