//! Loads the built plugin and drives it as NCCL does, in real processes over real providers.
//!
//! Each case runs as one or two child processes of this binary, called ranks, and passes if all of
//! them do. Nothing here imports `multirail`: the ABI is declared anew, so a slip on either side shows.
//!
//! On the efa or verbs bed it has that bed's cases instead, and `--measure RUNS` prints figures.

mod beds;
mod cases;
mod hardware;
mod harness;
#[path = "../provider/mod.rs"]
mod provider;

use std::env;
use std::process::ExitCode;

use harness::RdmaBed;

fn main() -> ExitCode {
    let Some(bed) = RdmaBed::current() else {
        return harness::main(cases::all().into_iter().chain(hardware::cases()).collect());
    };
    if harness::is_rank() {
        return harness::main(beds::cases(bed).into_iter().chain(beds::measure::cases(bed)).collect());
    }
    harness::check_libfabric_release();
    match &Vec::from_iter(env::args().skip(1))[..] {
        [flag, runs] if flag == "--measure" => beds::measure::main(bed, runs.parse().expect("a number of runs")),
        _ => harness::main(beds::cases(bed)),
    }
}
