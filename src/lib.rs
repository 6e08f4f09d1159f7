//! Moves messages over all of a host's NICs through libfabric, and survives the loss of one.
//!
//! Start with [`Runtime::builder`]. A [`Device`] makes streams ([`Device::listen`], [`Device::connect`]),
//! registers memory ([`Region`], [`Pool`]) and reaches a peer's ([`Remote`]). Every operation gives a [`Request`].

/// Runs the README's program as a test.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

mod actors;

mod api;

mod config;

mod credentials;

mod variables;

mod error;

mod executor;

mod fabric;

#[doc(hidden)]
pub mod ffi;

mod memory;

mod netlink;
mod platform;
mod request;
#[cfg(all(any(test, fuzzing), not(multirail_loom)))]
mod simulation;

mod hint;
mod sync;
mod table;

mod telemetry;

mod wire;

#[doc(hidden)]
pub use api::checkup;
pub use api::{
    Builder, Device, Failure, Grant, Handle, Listener, Notice, Page, PeerName, Pool, PoolGrant, RailStats, Receiver,
    Region, Remote, Request, Rights, Runtime, Sender, Stats, Token, View, ViewMut,
};
pub use api::{Claimed, Destination, Filter, Group, Member, Status};
pub use config::Config;
#[doc(hidden)]
pub use config::units;
pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use platform::host;
pub use platform::{DeviceInfo, RailInfo};
#[doc(hidden)]
pub use telemetry::monitoring;
#[doc(no_inline)]
pub use {bytes::Bytes, slog};

/// The bodies of the fuzz targets.
#[cfg(fuzzing)]
pub mod fuzz {
    pub use crate::simulation::fuzz::{configuration, frames, handles};
}
