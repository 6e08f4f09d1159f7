//! The C front of the NIXL back end. `nixl/` has the C++ shim over it.

mod abi;
mod agent;
mod release;
mod transfer;

pub use abi::{TABLE, Table};
