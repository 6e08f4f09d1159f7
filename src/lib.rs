//! Moves messages over all of a host's NICs through libfabric.

mod error;

mod fabric;

mod memory;

mod wire;

pub use error::{Error, ErrorKind, Result};
