//! User memory: what is registered, who may touch it, and for how long.
//!
//! The runtime and the fabric touch user memory only while they hold a [`Slice`] of it, and every
//! slice keeps its [`Lease`] alive. So a lease with no slices left is safe to give back.

mod cache;
mod exclusive;
mod holds;
mod keys;
mod kind;
mod lease;
mod slice;
mod vendor;

pub(crate) use cache::Cache;
pub(crate) use exclusive::Exclusive;
pub(crate) use holds::{Hold, Holds};
pub(crate) use keys::KeyPool;
pub(crate) use kind::{DmaBuf, GpuWords, Kind};
pub(crate) use lease::{Lease, Memory};
pub(crate) use slice::{LL128_LINE, Slice, SliceRef};
pub(crate) use vendor::{Driver, GdrCopy, Pinned, Vendor};
