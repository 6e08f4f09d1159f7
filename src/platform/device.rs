//! A device that has been found, and not yet opened.

use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

use super::cores::Budget;
use super::providers::Provider;
use crate::error::{Error, Result};
use crate::fabric::Fabric;
use crate::fabric::ofi::Offer;
use crate::wire::{Address, Subnet};

/// A group of rails that carries messages as one.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The names of its rails, joined by `+`.
    pub name: String,
    /// The libfabric provider.
    pub provider: String,
    /// How large messages move: `rdma` or `sendrecv`.
    pub protocol: String,
    /// The same in every process on this host that has this device.
    pub guid: u64,
    /// The sysfs directory of the first rail's PCI function.
    pub pci_path: Option<String>,
    /// The sum of the rails' speeds.
    pub speed_mbps: u64,
    /// A typical one-way latency for the provider. It is not measured.
    pub latency_us: f32,
    /// At least one, and at most eight.
    pub rails: Vec<RailInfo>,
}

/// One NIC of a device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RailInfo {
    /// The interface, such as `eth0` or `mlx5_0`.
    pub name: String,
    /// Its IP or link address. Empty if it has neither.
    pub address: String,
    /// The link's nominal speed, or 10,000 if it reports none.
    pub speed_mbps: u64,
}

#[derive(Clone)]
pub(super) struct RailPlan {
    pub(super) info: RailInfo,
    pub(super) offer: Offer,
    pub(super) subnet_mask: Address,
    pub(super) pci_path: Option<PathBuf>,
}

pub(crate) struct DevicePlan {
    pub(crate) info: DeviceInfo,
    pub(super) provider: Provider,
    pub(super) rails: Vec<RailPlan>,
    pub(super) budget: Budget,
    /// An MPI rank's claim on its first rail.
    pub(super) _seat: Option<Arc<UnixDatagram>>,
}

impl DevicePlan {
    /// In the order of `info.rails`.
    pub(crate) fn open_rails(&self) -> Result<Vec<Box<dyn Fabric>>> {
        let open = |rail: &RailPlan| {
            rail.offer.open(self.provider.quirks, rail.subnet_mask).map_err(|cause| {
                let (name, provider) = (&rail.info.name, &self.info.provider);
                Error::new(cause.kind(), format!("cannot open {name} with provider {provider}: {cause}"))
            })
        };
        self.rails.iter().map(open).collect()
    }

    /// The subnets that this host reaches through interfaces other than the device's rails.
    pub(crate) fn other_subnets(&self) -> Vec<Subnet> {
        super::interfaces::other_subnets(&self.info.rails)
    }

    /// The provider, under one name for all releases of libfabric.
    pub(crate) fn family(&self) -> &str {
        if self.provider.quirks.native_tcp { "tcp" } else { &self.info.provider }
    }
}
