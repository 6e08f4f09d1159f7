//! Loads the built plugin and drives it as NCCL does, in real processes over real providers.
//!
//! Each case runs as one or two child processes of this binary, called ranks, and passes if all of
//! them do. Nothing here imports `multirail`: the ABI is declared anew, so a slip on either side shows.

mod cases;
mod hardware;
mod harness;
#[path = "../provider/mod.rs"]
mod provider;

use std::process::ExitCode;

fn main() -> ExitCode {
    harness::main(cases::all().into_iter().chain(hardware::cases()).collect())
}
