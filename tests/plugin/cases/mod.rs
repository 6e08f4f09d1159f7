//! The cases, by subject.

/// A case named after its function.
macro_rules! case {
    ($function:ident) => {
        $crate::harness::Case::new($crate::cases::name(module_path!(), stringify!($function), &[]), $function)
    };
    ($function:ident, $($argument:expr),+) => {
        $crate::harness::Case::new(
            $crate::cases::name(module_path!(), stringify!($function), &[$($argument.to_string()),+]),
            move |rank| $function(rank, $($argument),+),
        )
    };
}

mod connections;
mod drop_in;
mod faults;
mod gpu;
mod interface;
mod neuron;
mod rma;
mod startup;
mod teardown;
mod topology;
mod transfers;

use crate::harness::{Case, KIB, Lane, Net, Rank, Shape, drive, warnings};

const PROTOCOL: &str = "MULTIRAIL_PROTOCOL";
const PROTOCOLS: [&str; 2] = ["rdma", "sendrecv"];
const PLACEMENT: &str = "MULTIRAIL_PLACEMENT";
const PLACEMENTS: [&str; 3] = ["dedicated", "shared", "caller"];

/// Reaches every way of sending: empty, eager, one stripe and several.
const MIXED: Shape = Shape::varied(512 * KIB);

pub(crate) fn all() -> Vec<Case> {
    let subjects = [
        interface::cases,
        startup::cases,
        drop_in::cases,
        gpu::cases,
        neuron::cases,
        topology::cases,
        connections::cases,
        transfers::cases,
        rma::cases,
        teardown::cases,
        faults::cases,
    ];
    subjects.iter().flat_map(|cases| cases()).collect()
}

fn name(module: &str, function: &str, arguments: &[String]) -> String {
    let subject = module.rsplit("::").next().unwrap();
    arguments.iter().fold(format!("{subject}::{function}"), |name, argument| format!("{name}::{argument}"))
}

/// The whole life of a connection each way, with `count` messages on both at once.
fn exchange(rank: &Rank, net: &Net, shape: Shape, count: usize) {
    let links = [0, 1].map(|from| rank.link(net, from));
    let mut lanes = [0, 1].map(|from| Lane::new(links[from], Shape { tag: from as i32, ..shape }));
    lanes.iter_mut().for_each(|lane| lane.goal = count);
    drive(&mut lanes.each_mut()).expect("transfer");
    lanes.into_iter().for_each(Lane::finish);
    links.into_iter().for_each(|link| link.close());
}

/// Checks that exactly one warning has been logged since the last look, and that it has all of `words`.
#[track_caller]
fn expect_warning(words: &[&str]) {
    let warnings = warnings();
    let right = matches!(&warnings[..], [text] if words.iter().all(|word| text.contains(word)));
    assert!(right, "expected one warning with {words:?}, got {warnings:#?}");
}

#[track_caller]
fn expect_no_warning() {
    assert_eq!(warnings(), [""; 0]);
}
