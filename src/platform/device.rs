//! A device that has been found, and not yet opened.

use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use serde::Serialize;
use slog::{Logger, warn};

use super::cores::Budget;
use super::providers::Provider;
use super::topology::{Nic, guid};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::ofi;
use crate::fabric::ofi::Offer;
use crate::wire::{Address, RAILS_MAX, Subnet};

/// A group of rails that carries messages as one.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The names of its rails, joined by `+`. A device that is listed again has `/2` and so on after that.
    pub name: String,
    /// The libfabric provider.
    pub provider: String,
    /// How large messages move: `rdma` or `sendrecv`.
    pub protocol: String,
    /// The same in every process on this host that has this device.
    pub guid: u64,
    /// The sysfs directory of the first rail's PCI function.
    pub pci_path: Option<String>,
    /// The sum of the rails' speeds. A NIC that is listed several times gives each listing an equal share.
    pub speed_mbps: u64,
    /// A typical one-way latency for its kind of NIC. It is not measured.
    pub latency_us: f32,
    /// The PCI addresses of the GPUs that have no nearer device.
    pub gpus: Vec<String>,
    /// At least one, and at most eight.
    pub rails: Vec<RailInfo>,
}

/// One NIC of a device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RailInfo {
    /// The interface, such as `eth0` or `mlx5_0`. One that a device has again has `#2` and so on after that.
    pub name: String,
    /// Its IP or link address. Empty if it has neither.
    pub address: String,
    /// The link's nominal speed, or 10,000 if it reports none.
    pub speed_mbps: u64,
    /// Its PCI function, such as `0000:3b:00.1`.
    pub pci_address: Option<String>,
}

#[derive(Clone)]
pub(super) struct RailPlan {
    pub(super) nic: Nic,
    pub(super) offer: Offer,
    pub(super) subnet_mask: Address,
}

#[derive(Clone)]
pub(crate) struct DevicePlan {
    pub(crate) info: DeviceInfo,
    pub(super) provider: Provider,
    pub(super) rails: Vec<RailPlan>,
    pub(super) budget: Budget,
    /// An MPI rank's claim on its first rail.
    pub(super) _seat: Option<Arc<UnixDatagram>>,
}

impl DevicePlan {
    /// One device with the rails of `first` and then those of `others`.
    pub(crate) fn merged(first: &Self, others: &[&Self]) -> Result<Self> {
        let (mut info, mut rails) = (first.info.clone(), first.rails.clone());
        for other in others {
            let is_taken = |new: &&RailPlan| rails.iter().any(|rail| rail.nic.info.name == new.nic.info.name);
            let cause = match other.rails.iter().find(is_taken) {
                Some(rail) => Some(format!("both have {}", rail.nic.info.name)),
                None => (rails.len() + other.rails.len() > RAILS_MAX)
                    .then(|| format!("a device has at most {RAILS_MAX} rails")),
            };
            if let Some(cause) = cause {
                let message = format!("cannot merge {} with {}: {cause}", info.name, other.info.name);
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            info.name = format!("{}+{}", info.name, other.info.name);
            info.speed_mbps += other.info.speed_mbps;
            info.latency_us = info.latency_us.max(other.info.latency_us);
            info.gpus.extend_from_slice(&other.info.gpus);
            info.rails.extend_from_slice(&other.info.rails);
            rails.extend_from_slice(&other.rails);
        }
        info.guid = guid(rustix::system::uname().nodename().to_bytes(), &info.name);
        Ok(Self { info, rails, provider: first.provider, budget: first.budget.clone(), _seat: None })
    }

    /// The plan of the rails that have opened, and those in the same order. One that fails is left out, unless a limit
    /// of this process is the cause, which the others would soon meet too.
    #[expect(clippy::vec_box, reason = "each goes to its rail in its box")]
    pub(crate) fn open_rails(&self, log: &Logger) -> Result<(Self, Vec<Box<ofi::Nic>>)> {
        let (mut plan, mut fabrics, mut failures) = (self.clone(), Vec::new(), Vec::new());
        for rail in &self.rails {
            let (name, provider, place) = (&rail.nic.info.name, &self.info.provider, fabrics.len());
            match rail.offer.open(rail.subnet_mask) {
                Ok(fabric) => fabrics.push(fabric),
                Err(cause) => {
                    let error =
                        Error::new(cause.kind(), format!("cannot open {name} with provider {provider}: {cause}"));
                    if error.kind() == ErrorKind::Limit {
                        return Err(error);
                    }
                    failures.push(error);
                    _ = (plan.rails.remove(place), plan.info.rails.remove(place));
                }
            }
        }
        if fabrics.is_empty() {
            return Err(failures.remove(0));
        }
        failures.iter().for_each(|error| warn!(log, "{error}; device {} goes on without it", self.info.name));
        Ok((plan, fabrics))
    }

    /// The subnets that this host reaches through interfaces other than the device's rails.
    pub(crate) fn other_subnets(&self) -> Vec<Subnet> {
        super::subnets::other_subnets(&self.info.rails)
    }

    /// The provider, under one name for all releases of libfabric.
    pub(crate) fn family(&self) -> &str {
        if self.provider.quirks.native_tcp { "tcp" } else { &self.info.provider }
    }
}
