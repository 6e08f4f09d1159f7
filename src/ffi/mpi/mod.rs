//! The C functions under the Open MPI component, whose shim is in `openmpi/`.
//!
//! No type of Open MPI's gets here, so one build of this serves all of its versions.

mod abi;
mod context;
mod host;
mod memory;
mod rank;

pub use abi::{TABLE, Table};
