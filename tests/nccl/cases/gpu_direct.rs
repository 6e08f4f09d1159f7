//! NICs that reach GPU memory, on the strict provider of `tests/provider`. It aborts on a broken rule, the CPU faults
//! on a touch of GPU memory, and the GPU sees what a NIC has written only once that NIC has been flushed.

use super::{EVERY_OPERATION, RELEASES};
use crate::harness::{Case, Job};
use crate::provider::PROVIDERS;

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (release, provider) in RELEASES.into_iter().flat_map(|release| PROVIDERS.map(|it| (release, it))) {
        let name = format!("{}::{provider}", name_of!(every_operation_runs_in_gpu_memory));
        let usual = release == "2.30.7" || (release, provider) == ("2.23.4", "efa");
        cases.push(Case::new(&name, release, |job| every_operation_runs_in_gpu_memory(job, provider)).usual_if(usual));
    }
    let oldest_and_newest = |case: Case| case.usual_on(&["2.23.4", "2.32.7"]);
    cases.extend(on_each!(RELEASES, registered_buffers_move_without_a_copy).map(oldest_and_newest));
    cases.extend(on_each!(["2.23.4"], a_registered_send_is_cut_to_fit_smaller_receives));
    cases.extend(on_each!(["2.23.4"], a_registered_receive_is_filled_by_smaller_sends));
    cases.extend(
        on_each!(RELEASES, flagged_protocols_run_where_writes_land_in_order).map(|it| it.usual_on(&["2.30.7"])),
    );
    cases
}

/// One device of two rails, which NCCL uses for GPU Direct though it is nowhere near the GPU.
fn on_two_rails(job: Job, provider: &str) -> Job {
    job.gpu_direct(provider).variable("MULTIRAIL_DEVICE_RAILS", "2").variable("NCCL_NET_GDR_LEVEL", "SYS")
}

/// NCCL asks for no flush under LL and LL128, since a GPU that polls sees the writes in the end.
fn with_flushes_needed(job: Job) -> Job {
    job.variable("STRICT_FABRIC", "posted-writes").variable("NCCL_PROTO", "Simple")
}

/// The placement makes the plugin's own threads register the memory, and they begin with no CUDA context.
fn every_operation_runs_in_gpu_memory(job: Job, provider: &str) {
    let job = with_flushes_needed(on_two_rails(job, provider)).variable("MULTIRAIL_PLACEMENT", "dedicated");
    job.run(&format!("init {EVERY_OPERATION} destroy")).expect_line(&["via NET/multirail/0/GDRDMA"]);
}

fn registered_buffers_move_without_a_copy(job: Job) {
    let ranks = with_flushes_needed(on_two_rails(job, "efa")).run(&format!("init register {EVERY_OPERATION} destroy"));
    ranks.expect_line(&["via NET/multirail/0/GDRDMA"]);
}

/// The sender offers all that it has left, and moves on by the size that `test` reports.
fn a_registered_send_is_cut_to_fit_smaller_receives(job: Job) {
    on_two_rails(job, "efa").variable("NCCL_PROTO", "Simple").run("init 0@register oneway:5242892 destroy");
}

/// Here the pointer that NCCL gives `iflush` is past the bytes that have just arrived.
fn a_registered_receive_is_filled_by_smaller_sends(job: Job) {
    with_flushes_needed(on_two_rails(job, "efa")).run("init 1@register oneway:5242892 destroy");
}

fn flagged_protocols_run_where_writes_land_in_order(job: Job) {
    for protocol in ["LL", "LL128"] {
        let job = on_two_rails(job.clone(), "efa").variable("NCCL_PROTO", protocol);
        let ranks = job.run(&format!("init {EVERY_OPERATION} destroy"));
        ranks.expect_line(&[&format!("stand-in GPU: protocol {protocol} is in use")]);
    }
}
