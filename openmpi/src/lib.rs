//! The Rust half of the Open MPI component.
//!
//! The symbol lives in a crate of its own so that Rust programs that use `multirail` do not export it.

use multirail::ffi::mpi::{TABLE, Table};

// SAFETY: nothing else defines the name, and `exports.map` keeps it inside the component.
#[unsafe(no_mangle)]
static multirail_mpi: Table = TABLE;
