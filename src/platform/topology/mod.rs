//! Where a machine's GPUs and NICs are, and the devices that follow from that.
//!
//! [`Tree`] is filled from sysfs or from an hwloc file. All that comes after is the same for both.

mod forecast;
mod grouping;
mod hwloc;
mod listing;
mod live;
mod outline;
#[cfg(test)]
pub(crate) mod samples;
#[cfg(test)]
mod tests;
mod tree;

pub use forecast::forecast;
pub(super) use grouping::{Group, group, in_one_group, is_named};
pub(super) use listing::{Nic, SPEED_DEFAULT_MBPS, Source, guid, list};
pub use outline::{Kind, Node};
pub use tree::Tree;
pub(crate) use tree::{Function, PciAddress, Place};
