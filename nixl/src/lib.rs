//! The Rust half of the NIXL back end.
//!
//! The symbol lives in a crate of its own so that Rust programs that use `multirail` do not export it.

use multirail::ffi::nixl::{TABLE, Table};

// SAFETY: nothing else defines the name, and `exports.map` keeps it inside the back end.
#[unsafe(no_mangle)]
static multirail_nixl: Table = TABLE;
