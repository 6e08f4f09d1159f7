//! The [`Fabric`](super::Fabric) trait on libfabric.
//!
//! [`offers`] asks what a provider has, and [`Offer::open`] turns one answer into a rail.

mod background;
mod buffers;
mod completion;
mod descriptors;
mod destinations;
mod domain;
mod domains;
mod efa_close;
mod events;
mod features;
mod fence;
mod fresh;
mod knocks;
mod ledger;
mod nic;
mod notices;
mod object;
mod offer;
mod pinning;
mod port;
mod posting;
mod query;
mod queue;
mod queues;
mod quirks;
mod rdma_cm;
mod regions;
mod resolver;
mod retired;
mod shares;
#[cfg(test)]
mod tests;
mod vector;

pub(crate) use features::Features;
pub(crate) use nic::Nic;
pub(crate) use offer::{Offer, socket_address};
pub(crate) use query::{Needs, location, offers, release};
pub(crate) use quirks::Quirks;
