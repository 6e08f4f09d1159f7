//! The tests, by subject.

/// A case for each of these releases, named for its module and function.
macro_rules! on_each {
    ($releases:expr, $function:ident) => {
        $releases.iter().map(|release| Case::new(name_of!($function), release, $function))
    };
}

macro_rules! name_of {
    ($function:ident) => {
        concat!(module_path!(), "::", stringify!($function)).trim_start_matches("nccl::cases::")
    };
}

mod collectives;
mod efa;
mod gpu_direct;
mod lifecycle;
mod loading;
mod topology;

use crate::harness::Case;

/// The releases whose kernels the stand-in can run, as `tests/beds/nccl/kernels/layout.cc` lists them.
const RELEASES: [&str; 5] = ["2.23.4", "2.26.2", "2.28.9", "2.30.7", "2.32.7"];
/// Those on which the usual run has the cases that every release should pass alike.
const RECENT: [&str; 4] = ["2.26.2", "2.28.9", "2.30.7", "2.32.7"];

/// Every operation, at sizes from 4 bytes to 1 MiB.
const EVERY_OPERATION: &str =
    "sendrecv:1048576 alltoall:1048576 allreduce:1048576 allgather:1048576 reducescatter:1048576 broadcast:1048576";

pub(crate) fn all() -> Vec<Case> {
    let subjects =
        [collectives::cases, lifecycle::cases, loading::cases, topology::cases, gpu_direct::cases, efa::cases];
    subjects.into_iter().flat_map(|cases| cases()).collect()
}
