//! Runs cases again on the stand-in for cxi, which aborts on a broken rule. efa and verbs have beds instead.
//!
//! `STRICT_ALL=1` runs every case that does not depend on tcp, which takes some minutes.

use crate::harness::Case;

/// How their names start. The protocols and placements that follow are all run.
const USUAL: [&str; 9] = [
    "connections::one_thread_connects_to_itself::caller",
    "transfers::mixed_sizes_cross_both_ways::dedicated",
    "transfers::a_send_larger_than_its_receive_is_truncated::rdma",
    "transfers::registration_overlaps_traffic_on_the_same_comm::rdma",
    "teardown::an_abort_frees_its_buffers_and_spares_other_communicators::receiver",
    "teardown::an_abort_frees_its_buffers_and_spares_other_communicators::sender::rdma",
    "teardown::messages_sent_before_a_close_arrive_and_later_receives_fail",
    "faults::a_rail_fails_and_returns_and_nothing_is_lost::cut::0::rdma",
    "faults::a_killed_peer_is_named_in_a_remote_error::sender::rdma",
];

const SUBJECTS: [&str; 4] = ["connections::", "transfers::", "teardown::", "faults::"];

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = cases_starting_with(if std::env::var_os("STRICT_ALL").is_some() { &SUBJECTS } else { &USUAL });
    // cxi's addresses have no subnets, so any rail may pair with any.
    cases.retain(|case| !case.name().contains("tcp") && !case.name().contains("different_interfaces"));
    cases.into_iter().map(|case| case.on_provider("cxi")).collect()
}

/// The cases whose names start in one of these ways. Each way must have some, so that none is lost by a renaming.
pub(crate) fn cases_starting_with(starts: &[&str]) -> Vec<Case> {
    let mut cases = crate::cases::all();
    for start in starts {
        assert!(cases.iter().any(|case| case.name().starts_with(start)), "no case is called {start}");
    }
    cases.retain(|case| starts.iter().any(|start| case.name().starts_with(start)));
    cases
}
