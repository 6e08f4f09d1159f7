//! Raw libfabric bindings, loaded at run time.
//!
//! Only what multirail uses is here, under its C name, so libfabric's manual pages document it.
//! Most of the C API is inline functions that call through an object's table of operations; users
//! of this crate do the same. The few real symbols are in [`Library`].
#![allow(non_camel_case_types)]

mod constants;
#[cfg(test)]
mod layout;
mod library;
mod types;

pub use constants::*;
pub use library::{Library, is_loaded, library};
pub use types::*;
