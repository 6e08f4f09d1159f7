//! The Rust half of the Open MPI component.
//!
//! The symbol lives in a crate of its own so that Rust programs that use `multirail` do not export it.

use multirail::ffi::mpi::{TABLE, Table};

#[unsafe(no_mangle)]
static multirail_mpi: Table = TABLE;
