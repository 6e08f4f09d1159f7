//! What callers use. Each call becomes a message to the actors, and a request slot for the answer.

mod builder;
pub mod checkup;
mod engine;
mod exit;
mod gpu;
mod grant;
mod group;
mod handle;
mod link;
mod listener;
mod offer;
mod pending;
mod pool;
mod raw;
mod reach;
mod region;
mod remote;
mod rendezvous;
mod request;
mod runtime;
mod stream;

pub use builder::Builder;
pub(crate) use exit::note_failure;
pub use grant::Grant;
pub(crate) use grant::Permit;
pub(crate) use group::RawRequest;
pub use group::{Claimed, Destination, Filter, Group, Member};
pub use handle::{Handle, Token};
pub(crate) use link::{Link, Order, PeerMemory, check_pages};
pub use listener::Listener;
pub(crate) use offer::Offer;
pub(crate) use pending::{GROUP_MAX, Pending};
pub use pool::{Pool, PoolGrant, View, ViewMut};
pub(crate) use raw::RawRegion;
pub use region::Region;
pub use remote::Remote;
pub use request::{Failure, Request};
pub use runtime::{Device, Runtime};
pub(crate) use stream::JOBS_MAX;
pub use stream::{Receiver, Sender};

pub(crate) use crate::actors::Pattern;
pub use crate::actors::Status;
pub(crate) use crate::actors::{Condition, Run, STREAMS_MAX, Verb};
pub use crate::actors::{Notice, Page, PeerName, RailStats, Rights, Stats};
pub(crate) use crate::wire::Envelope;
