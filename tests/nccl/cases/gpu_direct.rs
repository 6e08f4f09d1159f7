//! NICs that reach GPU memory, on the strict provider of `tests/provider`. It aborts on a broken rule, the CPU faults
//! on a touch of GPU memory, and the GPU sees what a NIC has written only once that NIC has been flushed.

use super::{EVERY_OPERATION, RELEASES};
use crate::harness::{Case, Job, Ranks, add_interface, cut_interface, imitate_machine, mend_interfaces};
use crate::provider::PROVIDERS;

const USES_GPU_DIRECT: &[&str] = &["via NET/multirail/", "/GDRDMA"];
const USES_REGISTERED: &[&str] = &["stand-in GPU: a registered buffer is in use"];

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (release, provider) in RELEASES.into_iter().flat_map(|release| PROVIDERS.map(|it| (release, it))) {
        let name = format!("{}::{provider}", name_of!(every_operation_runs_in_gpu_memory));
        let usual = release == "2.30.7" || (release, provider) == ("2.23.4", "efa");
        cases.push(Case::new(&name, release, |job| every_operation_runs_in_gpu_memory(job, provider)).usual_if(usual));
    }
    for provider in PROVIDERS {
        let name = format!("{}::{provider}", name_of!(gpu_memory_survives_a_cut_rail));
        let case = Case::new(&name, "2.30.7", |job| gpu_memory_survives_a_cut_rail(job, provider));
        cases.push(case.in_namespaces().usual_if(provider == "efa-direct"));
    }
    cases.extend(on_each!(registered_buffers_move_without_a_copy, RELEASES, ["2.23.4", "2.32.7"]));
    cases.extend(on_each!(a_registered_send_is_cut_to_fit_smaller_receives, ["2.23.4"], RELEASES));
    cases.extend(on_each!(a_registered_receive_is_filled_by_smaller_sends, ["2.23.4"], RELEASES));
    cases.extend(on_each!(flagged_protocols_run_where_writes_land_in_order, RELEASES, ["2.30.7"]));
    cases
}

/// One device of two rails, which NCCL uses for GPU Direct though it is nowhere near the GPU.
pub(super) fn on_two_rails(job: Job, provider: &str) -> Job {
    job.gpu_direct(provider).variable("MULTIRAIL_DEVICE_RAILS", "2").variable("NCCL_NET_GDR_LEVEL", "SYS")
}

/// NCCL asks for no flush under LL and LL128, since a GPU that polls sees the writes in the end.
pub(super) fn with_flushes_needed(job: Job) -> Job {
    job.variable("STRICT_FABRIC", "posted-writes").variable("NCCL_PROTO", "Simple")
}

/// The placement makes the plugin's own threads register the memory, and they begin with no CUDA context.
fn every_operation_runs_in_gpu_memory(job: Job, provider: &str) {
    let job = with_flushes_needed(on_two_rails(job, provider)).variable("MULTIRAIL_PLACEMENT", "dedicated");
    job.run(&format!("init {EVERY_OPERATION} destroy")).expect_line(USES_GPU_DIRECT);
}

/// The fence that follows a cut registers the memory again, long after the call of NCCL's that had a context.
fn gpu_memory_survives_a_cut_rail(job: Job, provider: &str) {
    through_a_cut_rail(job, provider, "init loop:allreduce+sendrecv:4194308 destroy");
}

/// Cuts and mends one of two rails while the loop in `steps` runs.
pub(super) fn through_a_cut_rail(job: Job, provider: &str, steps: &str) {
    add_interface("rail0", 0);
    add_interface("rail1", 1);
    // With no GPU in sysfs, the two are one device.
    imitate_machine(&[]);
    let job = with_flushes_needed(job.gpu_direct(provider)).variable("NCCL_NET_GDR_LEVEL", "SYS");
    let mut ranks = job.variable("MULTIRAIL_PLACEMENT", "shared").start(steps);
    ranks.wait_for_laps(2);
    cut_interface(1);
    ranks.wait_for_rails_down(&[1]);
    ranks.wait_for_laps(2);
    mend_interfaces();
    ranks.wait_for_rails_down(&[]);
    let sent = |ranks: &mut Ranks| ranks.devices()[0]["activity"]["rails"][1]["stripe_bytes_sent"].as_u64().unwrap();
    let before = sent(&mut ranks);
    ranks.wait_until("the mended rail carries data", |ranks| sent(ranks) > before);
    ranks.wait_for_laps(2);
    ranks.stop_looping();
    ranks.finish();
    ranks.expect_line(USES_GPU_DIRECT);
}

fn registered_buffers_move_without_a_copy(job: Job) {
    let ranks = with_flushes_needed(on_two_rails(job, "efa")).run(&format!("init register {EVERY_OPERATION} destroy"));
    ranks.expect_line(USES_REGISTERED);
}

/// The sender offers all that it has left, and moves on by the size that `test` reports.
fn a_registered_send_is_cut_to_fit_smaller_receives(job: Job) {
    on_two_rails(job, "efa")
        .variable("NCCL_PROTO", "Simple")
        .run("init 0@register oneway:5242892 destroy")
        .expect_line(USES_REGISTERED);
}

/// Here the pointer that NCCL gives `iflush` is past the bytes that have just arrived.
fn a_registered_receive_is_filled_by_smaller_sends(job: Job) {
    with_flushes_needed(on_two_rails(job, "efa"))
        .run("init 1@register oneway:5242892 destroy")
        .expect_line(USES_REGISTERED);
}

fn flagged_protocols_run_where_writes_land_in_order(job: Job) {
    for protocol in ["LL", "LL128"] {
        let job = on_two_rails(job.clone(), "efa").variable("NCCL_PROTO", protocol);
        let ranks = job.run(&format!("init {EVERY_OPERATION} destroy"));
        ranks.expect_line(&[&format!("stand-in GPU: protocol {protocol} is in use")]);
    }
}
