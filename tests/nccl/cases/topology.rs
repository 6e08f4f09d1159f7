//! Hosts with several NICs and several GPUs.

use super::{RECENT, RELEASES, since};
use crate::harness::{Case, Job, Switch, add_interface, imitate_machine};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    cases.extend(on_each!(all_to_all_through_pxn_pairs_its_connections, RELEASES, ["2.26.2", "2.30.7"]));
    // 2.23 merges no devices.
    cases.extend(on_each!(nics_with_no_pci_path_can_be_merged_by_force, since("2.26.2"), RECENT));
    cases.into_iter().map(Case::in_namespaces).collect()
}

/// With PXN, a GPU sends through its neighbour's NIC, so that one proxy has connections from several ranks to one
/// receiver, and makes them share a comm. Up to 2.26 it races a connect and an accept for each, and each side keeps the
/// first that ends. So the two sides must end them in the same order, and it takes many starts to show that they do.
fn all_to_all_through_pxn_pairs_its_connections(job: Job) {
    const STARTS: usize = 4;
    let switches = [
        Switch { gpu: "0000:10:00.0", nics: &[("rail0", "0000:11:00.0")] },
        Switch { gpu: "0000:20:00.0", nics: &[("rail1", "0000:21:00.0")] },
    ];
    imitate_machine(&switches);
    add_interface("rail0", 0);
    add_interface("rail1", 1);
    let job = job.gpus(&switches.map(|switch| switch.gpu)).gpu_direct("efa");
    let ranks = job.run(&"init alltoall:300004 destroy ".repeat(STARTS));
    // NCCL names the rank whose proxy a connection uses, if that is not its own.
    ranks.expect_line(&["[send] via NET/multirail/", ")/GDRDMA/Shared"]);
}

fn nics_with_no_pci_path_can_be_merged_by_force(job: Job) {
    add_interface("rail0", 0);
    add_interface("rail1", 1);
    let job = job.variable("MULTIRAIL_PROVIDER", "tcp").variable("MULTIRAIL_GROUPS", "rail0,rail1");
    let ranks = job.variable("NCCL_NET_FORCE_MERGE", "rail0,rail1").run("init allreduce:1048576 destroy");
    ranks.expect_line(&["device rail0+rail1 is open"]);
    for member in ["rail0", "rail1"] {
        ranks.expect_no_line(&[&format!("device {member} is open")]);
    }
}
