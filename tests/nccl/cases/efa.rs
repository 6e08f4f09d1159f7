//! Real NCCL over libfabric's real efa provider, with none of multirail's settings changed.

use std::process::Command;

use super::RELEASES;
use crate::harness::{Case, Efa, Job, Ranks, Switch, imitate_machine};

/// The NICs of `scripts/efa-bed`, by name and PCI address.
const NICS: [(&str, &str); 4] = [
    ("rdmap16s0", "0000:10:00.0"),
    ("rdmap17s0", "0000:11:00.0"),
    ("rdmap18s0", "0000:12:00.0"),
    ("rdmap19s0", "0000:13:00.0"),
];
const GPU: &str = "0000:20:00.0";

/// Far more than pings and acks add up to in the longest wait.
const DATA_BYTES: u64 = 32 << 20;

/// Loose bounds on memory. At the provider's own queue depths a rail takes over 400 MiB.
const RANK_MIB_MAX: usize = 250;
const RAIL_MIB_MAX: usize = 150;

pub(super) fn cases() -> Vec<Case> {
    // The usual run has each release of NCCL on one bed.
    let usual = [("2.26.2", "2.1", false), ("2.28.9", "2.1", true), ("2.30.7", "2.6", true), ("2.32.7", "2.6", false)];
    let mut cases = Vec::new();
    for release in RELEASES {
        for libfabric in ["1.22", "2.1", "2.3", "2.6"] {
            for rdma_write in [true, false] {
                // As EC2 has them: four NICs for each GPU where they can write, and fewer on the older instances.
                let efa = Efa { libfabric, rdma_write, nics: if rdma_write { 4 } else { 2 } };
                let name = name_of!(collectives_survive_a_cut_rail_and_use_it_again);
                let case =
                    Case::new(name, release, move |job| collectives_survive_a_cut_rail_and_use_it_again(job, efa));
                cases.push(case.on_efa(efa).usual_if(usual.contains(&(release, libfabric, rdma_write))));
            }
        }
    }
    cases
}

fn collectives_survive_a_cut_rail_and_use_it_again(job: Job, efa: Efa) {
    const CUT: usize = 1;
    let all = Vec::from_iter(0..efa.nics);
    let others = Vec::from_iter(all.iter().copied().filter(|&nic| nic != CUT));
    imitate_machine(&[Switch { gpu: GPU, nics: &NICS[..efa.nics] }]);
    let operations = "allreduce+allgather+reducescatter+broadcast+alltoall";
    let mut ranks = job.gpus(&[GPU]).start(&format!("init loop:{operations}:4194308 destroy"));

    wait_for_data(&mut ranks, &all);
    for device in ranks.devices() {
        let provider = device["provider"].as_str().unwrap();
        assert!(["efa", "efa-direct"].contains(&provider), "the provider is {provider}");
        assert_eq!(device["activity"]["rails"].as_array().unwrap().len(), efa.nics, "{device}");
    }
    ranks.expect_no_warning();
    let taken = ranks.pids().into_iter().map(private_mebibytes).max().unwrap();

    rail("cut", CUT);
    ranks.wait_for_rails_down(&[CUT]);
    ranks.expect_line(&["NCCL WARN", NICS[CUT].0, "is down"]);
    wait_for_data(&mut ranks, &others);

    rail("mend", CUT);
    ranks.wait_for_rails_down(&[]);
    wait_for_data(&mut ranks, &all);

    ranks.stop_looping();
    ranks.finish();
    // Last, so that this failure hides no worse one.
    assert!(taken < RANK_MIB_MAX + efa.nics * RAIL_MIB_MAX, "a rank with {} rails takes {taken} MiB", efa.nics);
}

fn private_mebibytes(pid: u32) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kibibytes = status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap();
    kibibytes.parse::<usize>().unwrap() >> 10
}

/// Runs the efa bed's `rail` command.
fn rail(action: &str, nic: usize) -> String {
    let output = Command::new("rail").arg(action).arg(nic.to_string()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Waits until each of these NICs has carried data, by its own count, and every operation has since been verified.
#[track_caller]
fn wait_for_data(ranks: &mut Ranks, nics: &[usize]) {
    let sent = |nic| rail("sent", nic).trim().parse::<u64>().unwrap();
    let goals = Vec::from_iter(nics.iter().map(|&nic| (nic, sent(nic) + DATA_BYTES)));
    ranks.wait_until(&format!("NICs {nics:?} carry data"), |_| goals.iter().all(|&(nic, goal)| sent(nic) >= goal));
    ranks.wait_for_laps(2);
}
