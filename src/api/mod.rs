//! What callers use. Each call becomes a message to the actors, and a request slot for the answer.

mod engine;
mod exit;
mod handle;
mod listener;
mod raw;
mod runtime;
mod stream;

pub(crate) use handle::Handle;
pub(crate) use listener::{Connecting, Listener};
pub(crate) use raw::RawRegion;
pub use runtime::{Device, Runtime};
pub(crate) use stream::{Pending, Receiver, Sender};

pub(crate) use crate::actors::{GROUP_MAX, STREAMS_MAX};
