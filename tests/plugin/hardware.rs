//! Runs cases again on the stand-ins for the hardware providers, which abort on a broken rule.
//!
//! `STRICT_ALL=1` runs every case that does not depend on tcp, which takes some minutes.

use crate::harness::Case;
use crate::provider::PROVIDERS;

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
    let chosen: &[_] = if std::env::var_os("STRICT_ALL").is_some() { &SUBJECTS } else { &USUAL };
    let mut cases = Vec::new();
    for provider in PROVIDERS {
        let mut all = crate::cases::all();
        for start in chosen {
            assert!(all.iter().any(|case| case.name().starts_with(start)), "no case is called {start}");
        }
        all.retain(|case| chosen.iter().any(|start| case.name().starts_with(start)) && suits(case.name(), provider));
        cases.extend(all.into_iter().map(|case| case.on_provider(provider)));
    }
    // Before 2.2, efa's endpoints can share neither an address vector nor a completion queue.
    for provider in ["efa", "efa-direct"] {
        let usual = |case: &Case| USUAL.iter().any(|start| case.name().starts_with(start));
        let all = crate::cases::all().into_iter().filter(|case| usual(case) && suits(case.name(), provider));
        cases.extend(all.map(|case| case.on_provider(provider).variant("STRICT_FABRIC", "release-2.1")));
    }
    cases
}

fn suits(case: &str, provider: &str) -> bool {
    let needs_tags = case.contains("sendrecv") || case.contains("different_protocols");
    // The others' addresses have no subnets, so any rail may pair with any.
    let needs_subnets = case.contains("different_interfaces");
    !(case.contains("tcp") || needs_tags && provider == "efa-direct" || needs_subnets && provider != "verbs")
}
