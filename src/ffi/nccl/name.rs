//! The name in the tables, which `NCCL_NET` must match.

use std::ffi::c_char;
use std::sync::atomic::{AtomicU8, Ordering};

const OWN: &str = "multirail";

/// The names of aws-ofi-nccl, which job scripts have.
const OTHERS: [&str; 3] = ["Libfabric", "AWS Libfabric", "OFI"];

/// A C string. The tables are constant, so it is the bytes that change.
static BYTES: [AtomicU8; 16] = {
    let (mut bytes, mut at) = ([const { AtomicU8::new(0) }; 16], 0);
    while at < OWN.len() {
        bytes[at] = AtomicU8::new(OWN.as_bytes()[at]);
        at += 1;
    }
    bytes
};

pub(super) const NAME: *const c_char = BYTES.as_ptr().cast();

/// Takes the name that `NCCL_NET` asks for, if that is one of aws-ofi-nccl's. Call it before anything reads a table.
pub extern "C" fn answer_to_nccl_net() {
    let asked = std::env::var_os("NCCL_NET").unwrap_or_default();
    if let Some(name) = OTHERS.into_iter().find(|name| asked.eq_ignore_ascii_case(name)) {
        BYTES.iter().zip(name.bytes().chain([0])).for_each(|(place, byte)| place.store(byte, Ordering::Relaxed));
    }
}
