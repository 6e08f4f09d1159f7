//! The variant of NCCL's ABI that AWS's Neuron runtime loads, versions 5 and 6.
//!
//! It is NCCL's v6 with other properties and with one-sided transfers. Version 4 has no room for our handles.

mod one_sided;

use std::ffi::{c_char, c_int};
use std::mem::offset_of;

pub(super) use self::one_sided::Reaching;
use super::lifecycle::Caller;
use super::logger::LogFunction;
use super::setup::Id;
use super::status::{Status, entry_that_may_fail};
use super::table::Entry;
use super::{connection, flush, lifecycle, memory, name, properties, transfer};
use crate::api::Remote;

/// Neuron's `ncclNet_v5_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TableV5 {
    name: *const c_char,
    init: Entry,
    rest: [Entry; 19],
}

/// Neuron's `ncclNet_v6_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TableV6 {
    name: *const c_char,
    init: Entry,
    fini: Entry,
    rest: [Entry; 19],
}

// SAFETY: the pointers lead to code and to the name, and nothing is written through them.
unsafe impl Sync for TableV5 {}
// SAFETY: as above.
unsafe impl Sync for TableV6 {}

const REST: [Entry; 19] = [
    properties::devices as Entry,
    get_properties as Entry,
    connection::listen_v6 as Entry,
    connection::connect_v6 as Entry,
    connection::accept_v6 as Entry,
    memory::reg_mr::<usize> as Entry,
    memory::reg_mr_dma_buf as Entry,
    memory::dereg_mr as Entry,
    transfer::isend_v6::<i32> as Entry,
    transfer::irecv_v6::<i32> as Entry,
    flush::iflush as Entry,
    transfer::test as Entry,
    connection::close as Entry,
    connection::close as Entry,
    connection::close_listen as Entry,
    one_sided::get_mr_key as Entry,
    one_sided::iwrite as Entry,
    one_sided::iwrite_inline as Entry,
    one_sided::iread as Entry,
];

/// Neuron's `ncclNetPlugin_v5`.
pub static V5: TableV5 = TableV5 { name: name::NAME, init: init as Entry, rest: REST };

/// Neuron's `ncclNetPlugin_v6`.
pub static V6: TableV6 = TableV6 { name: name::NAME, init: init as Entry, fini: fini as Entry, rest: REST };

/// Both versions' `ncclNetProperties`.
#[repr(C)]
struct Properties {
    /// From `name` to `maxComms` it is NCCL's v8.
    _shared: [u64; 6],
    max_recvs: c_int,
    max_write_inline_size: usize,
    max_mr_key_size: usize,
    rma_supported: c_int,
}

const _: () = assert!(size_of::<Properties>() == 80 && offset_of!(Properties, max_write_inline_size) == 56);
const _: () = assert!(size_of::<properties::V8>() <= size_of::<Properties>());

unsafe extern "C" fn init(log: Option<LogFunction>) -> Status {
    entry_that_may_fail("init", || lifecycle::init(log, Caller::Neuron, Id::NONE))
}

extern "C" fn fini() -> Status {
    lifecycle::finalize(Id::NONE)
}

unsafe extern "C" fn get_properties(index: c_int, out: *mut Properties) -> Status {
    // SAFETY: by NCCL's contract `out` is NULL, which fails, or has room for `Properties`, and so for the smaller type.
    unsafe {
        let status = properties::get_properties::<properties::V8>(index, out.cast());
        if status == Status::Success {
            // Neuron's runtime does not group receives.
            (&raw mut (*out).max_recvs).write(1);
            (&raw mut (*out).max_write_inline_size).write(Remote::INLINE_MAX);
            (&raw mut (*out).max_mr_key_size).write(size_of::<u64>());
            (&raw mut (*out).rma_supported).write(1);
        }
        status
    }
}
