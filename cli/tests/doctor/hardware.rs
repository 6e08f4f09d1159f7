//! RDMA providers and GPU Direct, on the stand-ins for libfabric and CUDA.

use rustix::process::Resource;

use crate::host::limited;
use crate::paths::{pair_on_loopback, together};
use crate::{Report, build_library, doctor, provider};

#[test]
fn on_each_rdma_provider_the_rail_works_and_a_low_memlock_limit_fails() {
    for name in provider::PROVIDERS {
        let mut command = limited(Resource::Memlock, 64 << 10);
        let report = Report::of(command.env("LD_LIBRARY_PATH", provider::directory()).env("MULTIRAIL_PROVIDER", name));
        report.says(&[&format!("ok provider: {name}")]).says(&["ok rail: lo"]);
        report.says(&["failure memlock", &format!("64KiB, too little for {name}")]).fails(&["memlock"]);
    }
}

#[test]
fn a_path_is_measured_where_writers_must_be_known() {
    let mut pair = pair_on_loopback();
    for command in &mut pair {
        command.env("LD_LIBRARY_PATH", provider::directory()).env("MULTIRAIL_PROVIDER", "efa-direct");
    }
    for report in together(pair) {
        report.says(&["ok path: 1 of 1"]);
    }
}

#[test]
fn gpu_direct_is_described_or_its_obstacle_is_named() {
    let folder = tempfile::tempdir().unwrap();
    build_library(&folder.path().join("libcuda.so.1"), include_str!("../../../tests/plugin/harness/vendor.c"));
    let libraries = std::env::join_paths([folder.path(), provider::directory()]).unwrap();
    let with = |variables: &[(&str, &str)]| {
        Report::of(doctor(&[]).env("LD_LIBRARY_PATH", &libraries).envs(variables.iter().copied()))
    };
    with(&[]).says(&["ok gpu: GPU Direct (CUDA, with dmabuf"]).says(&["NCCL gets windows"]);
    with(&[("STRICT_FABRIC", "no-gdrdrv")]).says(&["NCCL gets no windows", "/dev/gdrdrv"]);
    with(&[("VENDOR_QUIRKS", "no-direct")]).says(&["warning gpu: no GPU Direct", "driver says"]);
    with(&[("MULTIRAIL_GPU_DIRECT", "off")]).says(&["warning gpu: no GPU Direct", "MULTIRAIL_GPU_DIRECT"]);
    let over_tcp = Report::of(doctor(&[]).env("LD_LIBRARY_PATH", folder.path()));
    over_tcp.says(&["warning gpu", "cannot reach CUDA memory through lo"]).fails(&[]);
}
