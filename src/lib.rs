//! Moves messages over all of a host's NICs through libfabric.

mod config;

mod error;

mod fabric;

mod memory;

mod platform;

mod wire;

pub use config::Config;
#[doc(hidden)]
pub use config::units;
pub use error::{Error, ErrorKind, Result};
pub use platform::{DeviceInfo, RailInfo};
