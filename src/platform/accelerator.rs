//! Whether a device moves accelerator memory itself (GPU Direct), and why not if it does not.

use std::fmt;

use super::DevicePlan;
use crate::config::{Config, Flush, Protocol};
use crate::fabric::ofi::Features;
use crate::memory::{Driver, Kind, Vendor};

/// What a device can do with accelerator memory.
#[derive(Clone, Copy)]
pub(crate) struct Direct {
    pub(crate) driver: &'static dyn Driver,
    pub(crate) dmabuf: bool,
    /// Each aligned 128 bytes appear at once or in order, as NCCL's LL128 needs.
    pub(crate) ordered: bool,
    /// As set, unless that is CUDA's flush and there is none.
    pub(crate) flush: Flush,
}

/// The library of the first of `vendors` that has an accelerator here.
pub(crate) fn find(vendors: &[Vendor]) -> Result<&'static dyn Driver, String> {
    // With two vendors installed, the one that the process has loaded is the one whose memory will come.
    let in_use = Vec::from_iter(vendors.iter().copied().filter(|vendor| vendor.is_in_use()));
    let mut faults = Vec::new();
    let in_use_first = in_use.iter().chain(vendors.iter().filter(|vendor| !in_use.contains(vendor)));
    for vendor in in_use_first {
        match vendor.driver() {
            Ok(driver) => return Ok(driver),
            Err(why) => faults.push(format!("{vendor}: {why}")),
        }
    }
    Err(match faults.is_empty() {
        true => "the program has not asked for GPU Direct".into(),
        false => format!("no accelerator was found ({})", faults.join("; ")),
    })
}

fn usable(config: &Config) -> Result<&'static dyn Driver, String> {
    if !config.gpu.direct {
        return Err("the gpu.direct setting (MULTIRAIL_GPU_DIRECT) is off".into());
    }
    let driver = find(config.vendors)?;
    let refusal = || format!("the {} driver says that no GPU here supports GPU Direct RDMA", driver.vendor());
    driver.allows_direct().then_some(driver).ok_or_else(refusal)
}

/// The memory to ask providers for. Its device number means nothing.
pub(crate) fn kind(config: &Config) -> Kind {
    match usable(config).map(Driver::vendor) {
        Ok(Vendor::Cuda) => Kind::Cuda(0),
        Ok(Vendor::Rocm) => Kind::Rocm(0),
        Ok(Vendor::Neuron) => Kind::Neuron(0),
        Err(_) => Kind::Host,
    }
}

impl DevicePlan {
    /// Every rail must be able, since any stripe may take any rail. The first call may open an endpoint on each.
    pub(crate) fn direct(&self, config: &Config) -> Result<Direct, String> {
        let driver = usable(config)?;
        let rails = Vec::from_iter(self.rails.iter().map(|rail| (&rail.nic.info.name, rail.offer.features())));
        if let Some((rail, Features { obstacle, .. })) = rails.iter().find(|(_, features)| !features.accelerator) {
            let (provider, vendor) = (&self.info.provider, driver.vendor());
            let why = obstacle.map_or(String::new(), |why| format!(": {why}"));
            return Err(format!("provider {provider} cannot reach {vendor} memory through {rail}{why}"));
        }
        let all = |has: &dyn Fn(&Features) -> bool| rails.iter().all(|(_, features)| has(features));
        let writes = self.info.protocol == Protocol::Rdma.to_string();
        Ok(Direct {
            driver,
            dmabuf: config.gpu.dmabuf && driver.exports_dmabuf() && all(&|it| it.dmabuf),
            ordered: all(&|it| if writes { it.ordered_writes } else { it.ordered_sends }),
            flush: if config.gpu.flush == Flush::Cuda && !driver.can_flush() { Flush::Read } else { config.gpu.flush },
        })
    }
}

impl fmt::Display for Direct {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dmabuf = if self.dmabuf { "with" } else { "without" };
        let flush = match self.flush {
            Flush::Read => "flushed by a read",
            Flush::Cuda => "flushed by CUDA",
            Flush::Off => "not flushed",
        };
        write!(f, "{}, {dmabuf} dmabuf, {flush}", self.driver.vendor())
    }
}
