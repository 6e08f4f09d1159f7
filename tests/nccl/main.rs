//! Runs NVIDIA's own NCCL through the plugin, on the stand-in GPU of `tests/beds/nccl`. Its README has the commands.
//!
//! Each case runs in a child process of this program, inside whatever namespaces and beds it asks for. There it starts
//! the ranks of one or more jobs, which check every word that they receive.

mod cases;
mod harness;
#[path = "../provider/mod.rs"]
mod provider;

use std::process::ExitCode;

fn main() -> ExitCode {
    harness::main(cases::all())
}
