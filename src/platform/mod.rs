//! What this host has: providers, interfaces and cores.
#![forbid(unsafe_code)]

pub(crate) mod accelerator;
mod cores;
mod device;
mod discovery;
pub(crate) mod ec2;
mod interfaces;
mod providers;
mod routes;
mod spread;
mod subnets;
mod survey;
mod sysfs;
pub(crate) mod topology;

pub(crate) use cores::{Core, place};
pub(crate) use device::DevicePlan;
pub use device::{DeviceInfo, RailInfo};
pub(crate) use discovery::discover;
#[cfg(test)]
pub(crate) use providers::Provider;

/// What the `multirail` command shows of a host. Not part of the API.
pub mod host {
    pub use super::routes::Detour;
    pub use super::survey::{DownInterface, InterfaceReport, ProviderReport, Survey, Verdict, survey};
    pub use super::topology::{Kind, Node, Tree, forecast};
}
