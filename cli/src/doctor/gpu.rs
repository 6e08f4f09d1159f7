//! GPU Direct, and what depends on it: NCCL's protocols, and its windows.

use std::collections::BTreeMap;

use multirail::checkup;
use multirail::ffi::nccl::{gpu_direct, has_gpu, rma_obstacle};

use super::finding::Check;
use super::host::Host;
use super::progress::Progress;
use super::settings::variable;

pub(super) fn check(host: &Host, progress: &Progress) {
    progress.begin("asking the GPU's driver and the provider about GPU Direct");
    if has_gpu() {
        let mut devices = BTreeMap::<_, Vec<_>>::new();
        host.devices()
            .iter()
            .for_each(|device| devices.entry(gpu_direct(device)).or_default().push(&*device.info().name));
        for (direct, names) in devices {
            progress.add(match direct {
                Ok(how) => Check::Gpu.ok(format!("GPU Direct ({how}) is offered by {}", names.join(", "))),
                Err(why) => Check::Gpu.warning(
                    format!(
                        "no GPU Direct, so data goes through host memory: {why}. That holds for {}",
                        names.join(", ")
                    ),
                    "it takes an RDMA NIC, a libfabric built for this GPU, and dmabuf or the peer-memory kernel module",
                ),
            });
        }
        // Most jobs have no use for them, so going without is no warning.
        progress.add(Check::Gpu.ok(match rma_obstacle(&host.config, host.devices()) {
            None => "NCCL gets windows, puts and signals (RMA and GIN)".into(),
            Some(why) => format!("NCCL gets no windows, puts or signals (RMA and GIN) from multirail: {why}"),
        }));
    } else if multirail::host::Tree::of_this_host().gpus().count() > 0 {
        progress.add(Check::Gpu.warning(
            "this host has a GPU, but neither CUDA nor ROCm finds one",
            "check `nvidia-smi` or `rocm-smi`, CUDA_VISIBLE_DEVICES, and that a container is given the GPUs",
        ));
    } else {
        progress.add(Check::Gpu.ok("this host has no GPU, so it needs no GPU Direct"));
    }

    let chosen = variable("NCCL_PROTO").filter(|protocols| !protocols.eq_ignore_ascii_case("simple"));
    if let Some(protocols) = chosen.filter(|_| !host.devices().iter().all(checkup::writes_in_order)) {
        progress.add(Check::Settings.warning(
            format!(
                "NCCL_PROTO={protocols}, but bytes may land out of order here, and LL or LL128 would read wrong data"
            ),
            "unset it, and the plugin chooses what is safe",
        ));
    }
}
