//! What callers use. Each call becomes a message to the actors, and a request slot for the answer.

mod engine;
mod exit;
mod group;
mod handle;
mod listener;
mod raw;
mod runtime;
mod stream;

pub(crate) use group::{Claimed, Group, Member, RawRequest};
pub(crate) use handle::Handle;
pub(crate) use listener::{Connecting, Listener};
pub(crate) use raw::RawRegion;
pub use runtime::{Device, Runtime};
pub(crate) use stream::{Pending, Receiver, Sender};

pub(crate) use crate::actors::group::{Pattern, Status};
pub(crate) use crate::actors::{GROUP_MAX, STREAMS_MAX};
pub(crate) use crate::wire::Envelope;
