//! Counts the instructions that a message costs, with callgrind. `docs/performance.md` gives the method.

// These are the `multirail bench` command's, of which only a part is needed here.
#[allow(dead_code)]
#[path = "../../cli/src/bench/arena.rs"]
mod arena;
#[allow(dead_code)]
#[path = "../../cli/src/console.rs"]
mod console;
#[path = "../../cli/src/bench/logger.rs"]
mod logger;
#[allow(dead_code)]
#[path = "../../cli/src/bench/plugin.rs"]
mod plugin;
#[path = "../../cli/src/bench/watchdog.rs"]
mod watchdog;

mod callgrind;
mod clock;
mod lockstep;
mod profile;
mod rows;
mod streams;
mod tagged;

use std::io::stdout;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use clap::{Parser, ValueEnum, value_parser};

use crate::profile::Profile;
use crate::rows::{HEADING, Row};

/// A failure is only ever shown, so its message is all there is to it.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Each end loads a copy of the plugin, so that it has a runtime of its own and its costs can be told apart.
const ENDS: [&str; 2] = ["sender.so", "receiver.so"];

/// Counts the instructions that a message costs in steady state. Needs valgrind.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench instructions --")]
struct Options {
    /// Which rows to count [default: all]
    #[arg(long, value_name = "ROW,...", value_delimiter = ',', ignore_case = true)]
    rows: Vec<Row>,

    /// How many messages are counted in each row, after as many to warm up
    #[arg(long, value_name = "COUNT", default_value_t = 2048, value_parser = value_parser!(u32).range(16..=1 << 20))]
    messages: u32,

    /// Count this NCCL net plugin, in place of building multirail's. The tagged rows do not use it
    #[arg(long, value_name = "FILE.so")]
    plugin: Option<PathBuf>,

    /// Where to leave callgrind's files
    #[arg(long, value_name = "FOLDER", default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/instructions"))]
    output: PathBuf,

    /// `cargo bench` passes this, and `cargo test` does not.
    #[arg(long, hide = true)]
    bench: bool,

    #[arg(long, hide = true)]
    under_callgrind: Option<Row>,
}

fn main() -> ExitCode {
    if !std::env::args().any(|argument| argument == "--bench") {
        console::note("instructions are counted only by `cargo bench`, or with --bench");
        return ExitCode::SUCCESS;
    }
    let options = Options::parse();
    match options.under_callgrind.map_or_else(|| count(&options), |row| row.run(&options)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            console::note(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

fn count(options: &Options) -> Result<()> {
    let (plugin, output) = (options.plugin.clone().map_or_else(build_plugin, Ok)?, &options.output);
    std::fs::create_dir_all(output).map_err(|error| format!("cannot make {}: {error}", output.display()))?;
    let library = std::fs::read(&plugin).map_err(|error| format!("cannot read {}: {error}", plugin.display()))?;
    ENDS.iter().try_for_each(|end| std::fs::write(output.join(end), &library))?;

    let build = if cfg!(debug_assertions) { "; A DEBUG BUILD" } else { "" };
    console::deliver(stdout(), &format!("for each of {} messages{build}\n{HEADING}", options.messages))?;
    for &row in if options.rows.is_empty() { Row::value_variants() } else { &options.rows } {
        let file = output.join(format!("{}.callgrind", row.name()));
        let idle_tests = callgrind::run(row, &file)?.trim().parse()?;
        console::deliver(stdout(), &row.line(&Profile::read(&file)?, idle_tests, options.messages)?)?;
    }
    console::deliver(stdout(), &format!("for the details: callgrind_annotate {}/ROW.callgrind\n", output.display()))
}

/// With the profile that this program was built with.
fn build_plugin() -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    let folder = program.ancestors().nth(2).ok_or("cannot find the target folder; give --plugin")?;
    let profile = folder.file_name().filter(|&name| name != "debug").unwrap_or("dev".as_ref());
    // Naming this benchmark too gives dependencies the features that they were just built with.
    let status = Command::new(env!("CARGO"))
        .args(["build", "--quiet", "--lib", "--bench=instructions", "--profile"])
        .arg(profile)
        .arg("--target-dir")
        .arg(folder.parent().unwrap_or(Path::new(".")))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .status()?;
    if status.success() { Ok(folder.join("libnccl_net_multirail.so")) } else { Err("cannot build the plugin".into()) }
}
