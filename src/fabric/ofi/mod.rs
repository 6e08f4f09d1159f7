//! The [`Fabric`](super::Fabric) trait on libfabric, for host memory.
//!
//! [`offers`] asks what a provider has, and [`Offer::open`] turns one answer into a rail.

mod buffers;
mod completion;
mod descriptors;
mod destinations;
mod domain;
mod ledger;
mod nic;
mod object;
mod offer;
mod port;
mod queue;
mod queues;
mod regions;
#[cfg(test)]
mod tests;

pub(crate) use offer::{Needs, Offer, Quirks, offers, release};
