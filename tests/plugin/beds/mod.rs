//! The cases that run on libfabric's real efa and verbs providers, when `scripts/test-beds` has put this program on
//! one of their beds. Most are those that also run on tcp. With `MULTIRAIL_TEST_ALL=1` there are many more.

mod faults;
pub(crate) mod measure;

use std::env;

use crate::harness::{Case, RdmaBed};

/// How the names of the usual cases start. Of a case's protocols, each that the NIC can serve is run.
const USUAL_ON_EFA: [&str; 10] = [
    "rma::signals_follow_their_data::15::host",
    "connections::one_thread_connects_to_itself::caller",
    "transfers::mixed_sizes_cross_both_ways::dedicated",
    "transfers::a_send_larger_than_its_receive_is_truncated",
    "teardown::an_abort_frees_its_buffers_and_spares_other_communicators::receiver",
    "teardown::messages_sent_before_a_close_arrive_and_later_receives_fail",
    "faults::a_rail_fails_and_returns_and_nothing_is_lost::cut::0",
    "faults::a_sender_that_exits_just_after_a_cut_loses_nothing::0",
    "faults::a_killed_peer_is_named_in_a_remote_error::sender",
    "faults::a_killed_peer_shows_without_a_timeout::receiver",
];

/// Fewer, because the guest is slow.
const USUAL_ON_VERBS: [&str; 6] = [
    "rma::a_put_to_a_window_that_has_gone_fails_and_writes_nothing",
    "connections::one_thread_connects_to_itself::caller",
    "teardown::messages_sent_before_a_close_arrive_and_later_receives_fail",
    "faults::a_rail_fails_and_returns_and_nothing_is_lost::cut::0::rdma",
    "faults::a_killed_peer_is_named_in_a_remote_error::sender::rdma",
    "faults::a_killed_peer_shows_without_a_timeout::receiver",
];

const SUBJECTS: [&str; 5] = ["connections::", "transfers::", "teardown::", "faults::", "rma::"];

/// What an EFA NIC can do.
#[derive(Clone, Copy, PartialEq)]
enum Nic {
    NoWrite,
    /// A write with immediate data consumes a receive.
    EarlyWrite,
    Write,
}

/// One of efa's two providers, on one kind of NIC and network.
#[derive(Clone, Copy, PartialEq)]
struct Efa {
    provider: &'static str,
    nic: Nic,
    /// After this long, work on a cut NIC fails.
    give_up_ms: &'static str,
    reorders: bool,
}

const USUAL_EFAS: [Efa; 4] = [
    Efa { provider: "efa", nic: Nic::Write, give_up_ms: "6000", reorders: true },
    Efa { provider: "efa", nic: Nic::NoWrite, give_up_ms: "500", reorders: false },
    Efa { provider: "efa-direct", nic: Nic::Write, give_up_ms: "6000", reorders: true },
    Efa { provider: "efa-direct", nic: Nic::EarlyWrite, give_up_ms: "500", reorders: false },
];

impl Efa {
    fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for provider in ["efa", "efa-direct"] {
            for nic in [Nic::NoWrite, Nic::EarlyWrite, Nic::Write] {
                for (give_up_ms, reorders) in [("500", false), ("500", true), ("6000", false), ("6000", true)] {
                    all.push(Self { provider, nic, give_up_ms, reorders });
                }
            }
        }
        all
    }

    fn exists(self) -> bool {
        self.provider == "efa" || !release_is_one_of(&["1.22"])
    }

    /// efa-direct has no tags, so it needs RDMA writes. Its first releases offer them only on the newest NICs.
    fn carries_large_messages(self) -> bool {
        let lacks_writes =
            self.nic == Nic::NoWrite || self.nic == Nic::EarlyWrite && release_is_one_of(&["2.1", "2.3"]);
        self.provider == "efa" || !lacks_writes
    }

    fn suits(self, case: &str) -> bool {
        let both_protocols = case.contains("different_protocols");
        let needs_writes = case.ends_with("::rdma") || both_protocols;
        let needs_tags = case.ends_with("::sendrecv") || both_protocols;
        // EFA's addresses have no subnets, so any rail may pair with any.
        let needs_subnets = case.contains("different_interfaces");
        !(needs_subnets || needs_writes && self.nic == Nic::NoWrite || needs_tags && self.provider == "efa-direct")
    }

    fn apply(self, case: Case) -> Case {
        let (nic, generation) = match self.nic {
            Nic::NoWrite => ("no-write", "1"),
            Nic::EarlyWrite => ("early-write", "2"),
            Nic::Write => ("write", "3"),
        };
        let (order, reorder) = if self.reorders { ("reordered", "1") } else { ("ordered", "0") };
        let label = format!("{}::{nic}::{}ms::{order}", self.provider, self.give_up_ms);
        let rails = rails_for(&case, 3);
        let case = case.on_real_provider(&label, self.provider).on_bed(rails);
        // multirail must choose `efa` by itself.
        let case = if self.provider == "efa" { case } else { case.variable("MULTIRAIL_PROVIDER", self.provider) };
        case.variable("FAKE_EFA_GEN", generation)
            .variable("FAKE_EFA_GIVE_UP", self.give_up_ms)
            .variable("FAKE_EFA_REORDER", reorder)
    }
}

fn release_is_one_of(releases: &[&str]) -> bool {
    releases.contains(&env::var("TEST_BED_RELEASE").unwrap().as_str())
}

fn on_verbs(case: Case) -> Case {
    let rails = rails_for(&case, 2);
    case.on_real_provider("verbs", RdmaBed::Verbs.provider()).on_bed(rails)
}

/// Always several, so that every case sees them as one device.
fn rails_for(case: &Case, for_faults: usize) -> usize {
    match case.name() {
        name if name.contains("different_interfaces") => 4,
        name if name.contains("cut::2") => 3,
        name if name.starts_with("faults::") => for_faults,
        _ => 2,
    }
}

/// Those of the cases for tcp whose names start in one of these ways.
fn common_cases(starts: &[&str]) -> Vec<Case> {
    let mut cases = crate::hardware::cases_starting_with(starts);
    // No RDMA bed can take a link down, and only tcp needs a descriptor for each peer.
    cases.retain(|case| !["tcp", "unplug", "lack_of_descriptors"].iter().any(|word| case.name().contains(word)));
    cases
}

fn efa_cases(long: bool) -> Vec<Case> {
    let mut cases = Vec::new();
    let usable = |count| USUAL_EFAS.into_iter().take(count).filter(|efa| efa.exists() && efa.carries_large_messages());
    for efa in if long { Efa::all() } else { USUAL_EFAS.into() }.into_iter().filter(|efa| efa.exists()) {
        if !efa.carries_large_messages() {
            cases.push(efa.apply(faults::without_writes_or_tags()));
            continue;
        }
        let starts: &[_] = if long && USUAL_EFAS.contains(&efa) { &SUBJECTS } else { &USUAL_ON_EFA };
        let suitable = common_cases(starts).into_iter().filter(|case| efa.suits(case.name()));
        cases.extend(suitable.map(|case| efa.apply(case)));
    }
    // These need work to stay on a cut NIC for longer than the test lasts.
    for efa in usable(if long { 4 } else { 3 }) {
        let efa = Efa { give_up_ms: "3600000", ..efa };
        let suitable = faults::with_work_pending().into_iter().filter(|case| efa.suits(case.name()));
        cases.extend(suitable.map(|case| efa.apply(case)));
    }
    for efa in usable(if long { 4 } else { 1 }) {
        let limits: &[_] = if long { &faults::MEMORY_LIMITS } else { &faults::MEMORY_LIMITS[..2] };
        cases.extend(faults::at_start_up(limits).into_iter().map(|case| efa.apply(case)));
    }
    cases
}

fn verbs_cases(long: bool) -> Vec<Case> {
    let mut cases = common_cases(if long { &SUBJECTS } else { &USUAL_ON_VERBS });
    // The guest would need minutes for it.
    cases.retain(|case| !case.name().contains("gibibyte"));
    let is_usual = |case: &Case| case.name().contains("late_write") && case.name().ends_with("::rdma");
    cases.extend(faults::with_work_pending().into_iter().filter(|case| long || is_usual(case)));
    cases.push(faults::with_completions_unread());
    cases.extend(faults::at_start_up(if long { &faults::MEMORY_LIMITS } else { &faults::MEMORY_LIMITS[..1] }));
    cases.into_iter().map(on_verbs).collect()
}

pub(crate) fn cases(bed: RdmaBed) -> Vec<Case> {
    let long = env::var_os("MULTIRAIL_TEST_ALL").is_some();
    match bed {
        RdmaBed::Efa => efa_cases(long),
        RdmaBed::Verbs => verbs_cases(long),
    }
}
