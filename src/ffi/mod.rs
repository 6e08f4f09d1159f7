//! The C fronts. They call the Rust API and hold no protocol. Not part of the Rust API.

pub mod mpi;
pub mod nccl;
pub mod nixl;
