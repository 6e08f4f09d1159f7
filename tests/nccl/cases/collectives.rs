//! Data, over tcp on loopback.

use super::{EVERY_OPERATION, RECENT, RELEASES};
use crate::harness::{Case, Job};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    cases.extend(on_each!(every_operation_delivers_every_word, RELEASES, RECENT));
    cases.extend(on_each!(three_hosts_reduce_on_a_tree, RELEASES, RECENT));
    cases.extend(on_each!(no_flagged_protocol_runs_where_bytes_land_in_any_order, RELEASES, ["2.26.2", "2.32.7"]));
    cases.extend(on_each!(ranks_with_different_protocols_refuse_each_other, RELEASES, ["2.30.7"]));
    cases.extend(on_each!(the_bootstrap_can_use_the_plugin_too, RELEASES, ["2.30.7"]));
    cases
}

fn every_operation_delivers_every_word(job: Job) {
    job.run(&format!("init {EVERY_OPERATION} sendrecv allreduce destroy")).expect_line(&["via NET/multirail/"]);
}

fn three_hosts_reduce_on_a_tree(job: Job) {
    job.hosts(3).variable("NCCL_ALGO", "Tree").run("init allreduce:1048576 alltoall:300004 destroy");
}

/// `NCCL_PROTO` does not govern send/recv, which uses LL for small messages once it has buffers for that.
fn no_flagged_protocol_runs_where_bytes_land_in_any_order(job: Job) {
    let ranks = job.variable("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "1").run("init allreduce:65536 sendrecv:65536 destroy");
    ranks.expect_line(&["stand-in GPU: protocol Simple"]);
    ranks.expect_no_line(&["stand-in GPU: protocol LL"]);
}

/// NCCL does not compare them, and each rank would wait for data in a form that the other never sends.
fn ranks_with_different_protocols_refuse_each_other(job: Job) {
    let mut ranks = job.variable_of(1, "NCCL_PROTO", "LL").start("init allreduce:4");
    for status in ranks.wait_for_ends() {
        assert_eq!(status.code(), Some(1));
    }
    ranks.expect_line(&["NCCL WARN NET/multirail", "NCCL_PROTO"]);
    ranks.expect_no_line(&["WRONG DATA"]);
}

fn the_bootstrap_can_use_the_plugin_too(job: Job) {
    job.hosts(3).variable("NCCL_OOB_NET_ENABLE", "1").run("init allreduce:65536 destroy");
}
