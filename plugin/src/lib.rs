//! multirail as an NCCL net plugin.
//!
//! The symbols live in a crate of their own so that Rust programs that use `multirail` do not export them.

#[cfg(not(feature = "neuron"))]
mod nccl;
#[cfg(feature = "neuron")]
mod neuron;
