//! Channels of shared memory between two devices on one host.
//!
//! A channel is a ring each way, and a Unix socket. The socket carries the memory's descriptor at the start, wakes a
//! side that sleeps, and hangs up when a side ends, however it ends. Each side copies only between the rings and its own
//! memory, so a channel needs no right over the other process, and no fence.

mod broker;
mod ring;
mod segment;
#[cfg(all(test, not(multirail_loom)))]
mod tests;

pub(crate) use self::broker::Broker;
pub(crate) use self::ring::{Reader, Record, Writer};
pub(crate) use self::segment::Presence;
