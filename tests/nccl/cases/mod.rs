//! The tests, by subject.

/// A case for each release, named for its module and function. The usual run has those on the second list.
macro_rules! on_each {
    ($function:ident, $releases:expr, $usual:expr) => {
        $releases.iter().map(|it| Case::new(name_of!($function), it, $function).usual_if($usual.contains(it)))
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
mod rma;
mod topology;
mod tuner;

use crate::harness::Case;

/// The releases whose kernels the stand-in can run, as `tests/beds/nccl/kernels/layout.cc` lists them.
const RELEASES: [&str; 7] = ["2.23.4", "2.26.2", "2.27.7", "2.28.9", "2.29.7", "2.30.7", "2.32.7"];
/// Those on which the usual run has the cases that every release should pass alike.
const RECENT: [&str; 4] = ["2.26.2", "2.28.9", "2.30.7", "2.32.7"];

/// `RELEASES` from this one on.
fn since(first: &str) -> &'static [&'static str] {
    &RELEASES[RELEASES.iter().position(|&release| release == first).unwrap()..]
}

/// Every operation, at sizes from 4 bytes to 1 MiB.
const EVERY_OPERATION: &str =
    "sendrecv:1048576 alltoall:1048576 allreduce:1048576 allgather:1048576 reducescatter:1048576 broadcast:1048576";

pub(crate) fn all() -> Vec<Case> {
    let subjects = [
        collectives::cases,
        lifecycle::cases,
        loading::cases,
        topology::cases,
        gpu_direct::cases,
        rma::cases,
        tuner::cases,
        efa::cases,
    ];
    subjects.into_iter().flat_map(|cases| cases()).collect()
}
