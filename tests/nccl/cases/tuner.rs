//! The tuner and the profiler's events, over tcp, where LL and LL128 are unsafe.

use std::fs;

use super::{RECENT, RELEASES, since};
use crate::harness::{Case, Job, stand_in};

const TWO_GPUS: &[&str] = &["0000:fd:00.0", "0000:fe:00.0"];
const USES_LL: &[&str] = &["stand-in GPU: protocol LL"];
const RULES: &str = "MULTIRAIL_RULES";
const LATEST: [&str; 2] = ["2.30.7", "2.32.7"];

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    cases.extend(on_each!(only_communicators_within_a_host_get_flagged_protocols, since("2.28.9"), RECENT));
    cases.extend(on_each!(an_older_release_keeps_to_simple_within_a_host_too, ["2.23.4", "2.26.2"], RECENT));
    cases.extend(on_each!(a_host_whose_gpus_meet_over_the_network_keeps_to_simple, since("2.28.9"), ["2.32.7"]));
    cases.extend(on_each!(another_tuner_or_none_leaves_every_communicator_on_simple, since("2.28.9"), ["2.32.7"]));
    cases.extend(on_each!(a_rule_takes_effect, since("2.26.2"), RECENT));
    cases.extend(on_each!(a_group_of_broadcasts_gets_no_more_channels_than_there_are, LATEST, ["2.30.7"]));
    cases.extend(on_each!(hosts_with_different_rules_get_an_error, RELEASES, ["2.26.2", "2.32.7"]));
    cases.extend(on_each!(ranks_of_one_host_with_different_rules_get_an_error, since("2.28.9"), ["2.30.7"]));
    cases.extend(on_each!(a_profiler_sees_every_stripe, since("2.27.7"), LATEST));
    cases
}

fn only_communicators_within_a_host_get_flagged_protocols(job: Job) {
    let job = job.gpus(TWO_GPUS);
    // The third has no tuner alive before it, and the second has.
    let across = job.run("init allreduce:8192 init allreduce:8192 destroy destroy init allreduce:8192 destroy");
    across.expect_line(&["TUNER/Plugin: Using multirail"]);
    across.expect_no_line(USES_LL);
    job.run("init split-by-host allreduce:8192 destroy destroy").expect_line(USES_LL);
}

/// It reads `NCCL_PROTO` before it loads a tuner.
fn an_older_release_keeps_to_simple_within_a_host_too(job: Job) {
    job.gpus(TWO_GPUS).run("init split-by-host allreduce:8192 destroy destroy").expect_no_line(USES_LL);
}

fn a_host_whose_gpus_meet_over_the_network_keeps_to_simple(job: Job) {
    let job = job.hosts(1).gpus(TWO_GPUS).variable("NCCL_P2P_DISABLE", "1").variable("NCCL_SHM_DISABLE", "1");
    let ranks = job.run("init allreduce:8192 destroy");
    ranks.expect_line(&["via NET/multirail/"]);
    ranks.expect_no_line(USES_LL);
}

fn another_tuner_or_none_leaves_every_communicator_on_simple(job: Job) {
    for tuner in [stand_in().join("lib/libplugins.so"), "none".into()] {
        let ranks = job.clone().variable("NCCL_TUNER_PLUGIN", tuner).run("init allreduce:8192 destroy");
        ranks.expect_no_line(&["TUNER/Plugin: Using multirail"]);
        ranks.expect_no_line(USES_LL);
    }
}

/// The first rule would be unsafe, and the second is for more ranks.
fn a_rule_takes_effect(job: Job) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let rules = [
        "protocol = 'LL'",
        "min_ranks = 3\nalgorithm = 'ring'",
        "collective = 'allreduce'\nmin_bytes = '1M'\nalgorithm = 'tree'\nchannels = 1",
        "algorithm = 'ring'",
    ];
    fs::write(&file, rules.map(|rule| format!("[[nccl.rules]]\n{rule}\n")).concat()).unwrap();
    let job = job.variable("MULTIRAIL_CONFIG", file.path()).variable("NCCL_DEBUG_SUBSYS", "INIT,TUNING");
    let ranks = job.run("init allreduce:1048576 destroy");
    ranks.expect_line(&["AllReduce: 1000 Bytes -> Algo RING proto SIMPLE"]);
    ranks.expect_line(&["AllReduce: 1048576 Bytes -> Algo TREE proto SIMPLE", "={0..0}"]);
    ranks.expect_no_line(USES_LL);
}

fn a_group_of_broadcasts_gets_no_more_channels_than_there_are(job: Job) {
    let ranks = job.variable(RULES, "channels=64").run("init allreduce:4 broadcasts:8192 destroy");
    ranks.expect_line(&["set NCCL_ALLGATHERV_ENABLE=0"]);
}

/// The rank that fails first may exit before the other has heard why. That one then fails by the peer timeout.
fn hosts_with_different_rules_get_an_error(job: Job) {
    let job = job.variable("MULTIRAIL_PEER_TIMEOUT", "8s");
    let mut ranks = job.variable_of(1, RULES, "algorithm=tree").start("init allreduce:4");
    assert!(ranks.wait_for_ends().iter().all(|status| status.code() == Some(1)));
    ranks.expect_line(&["NCCL WARN NET/multirail", "other nccl.rules"]);
}

/// The other rank waits in NCCL's `init`, until its launcher ends it.
fn ranks_of_one_host_with_different_rules_get_an_error(job: Job) {
    let mut ranks = job.hosts(1).gpus(TWO_GPUS).variable_of(1, RULES, "algorithm=tree").start("init allreduce:4");
    ranks.wait_for_failure();
    ranks.expect_line(&["FAILED at init", "other nccl.rules"]);
}

/// Rank 0 sends the sizes of the sweep, up to 1 MiB, and none of them goes eager.
fn a_profiler_sees_every_stripe(job: Job) {
    let job = job.variable("NCCL_PROFILER_PLUGIN", stand_in().join("lib/libplugins.so"));
    let ranks = job.variable("MULTIRAIL_EAGER_LIMIT", "0").run("init oneway:1048576 destroy");
    let bytes = 4 + 1000 + 8192 + 8196 + 65536 + 300_004 + 1_048_576;
    ranks.expect_line(&[&format!("stand-in profiler: {bytes} bytes in stripes, 0 events open")]);
}
