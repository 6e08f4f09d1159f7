//! The function tables that NCCL looks up.

use std::ffi::c_char;

use super::super::properties::{self, get_proxy_properties};
use super::super::table::{ABSENT, Entry};
use super::super::{connection, name};
use super::entries;

/// The entries that every version begins with.
#[derive(Clone, Copy)]
#[repr(C)]
struct SetUp {
    name: *const c_char,
    init: Entry,
    devices: Entry,
    get_properties: Entry,
    listen: Entry,
    connect: Entry,
    create_context: Entry,
    reg_mr_sym: Entry,
    reg_mr_sym_dma_buf: Entry,
    dereg_mr_sym: Entry,
    destroy_context: Entry,
    close_coll: Entry,
    close_listen: Entry,
}

/// Those that every version ends with.
#[derive(Clone, Copy)]
#[repr(C)]
struct Progress {
    test: Entry,
    progress: Entry,
    query_last_error: Entry,
    finalize: Entry,
}

/// `ncclRma_v14_t`, `ncclRma_v15_t` and `ncclGin_v13_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RmaTable {
    set_up: SetUp,
    iput: Entry,
    iput_signal: Entry,
    iget: Entry,
    iflush: Entry,
    progress: Progress,
}

/// `ncclGin_v11_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct GinTableV11 {
    set_up: SetUp,
    iput: Entry,
    iput_signal: Entry,
    progress: Progress,
}

const _: () = assert!(size_of::<RmaTable>() == 168 && size_of::<GinTableV11>() == 152);

// SAFETY: the pointers lead to code and to the name, and nothing is written through them.
unsafe impl Sync for RmaTable {}
// SAFETY: the same.
unsafe impl Sync for GinTableV11 {}

/// `ncclRmaPlugin_v14`.
pub static RMA_V14: RmaTable = RmaTable {
    set_up: SetUp {
        name: name::NAME,
        init: entries::init as Entry,
        devices: entries::devices as Entry,
        get_properties: get_proxy_properties::<properties::V12> as Entry,
        listen: entries::listen as Entry,
        connect: entries::connect as Entry,
        create_context: entries::create_context_v14 as Entry,
        reg_mr_sym: entries::register_v14 as Entry,
        reg_mr_sym_dma_buf: entries::register_dmabuf_v14 as Entry,
        dereg_mr_sym: entries::deregister as Entry,
        destroy_context: entries::destroy_context as Entry,
        close_coll: entries::close_group as Entry,
        close_listen: connection::close_listen as Entry,
    },
    iput: entries::put_v13 as Entry,
    iput_signal: entries::put_signal_v14 as Entry,
    iget: entries::get_v13 as Entry,
    iflush: entries::flush as Entry,
    progress: Progress {
        test: entries::test as Entry,
        progress: entries::progress as Entry,
        query_last_error: entries::query_last_error as Entry,
        finalize: entries::finalize as Entry,
    },
};

/// `ncclRmaPlugin_v15`.
pub static RMA_V15: RmaTable = RmaTable {
    iput: entries::put_v15 as Entry,
    iput_signal: entries::put_signal_v15 as Entry,
    iget: entries::get_v15 as Entry,
    ..RMA_V14
};

/// `ncclGinPlugin_v13`. Its releases would call `queryLastError` with a context of their own, and not with ours.
pub static GIN_V13: RmaTable = RmaTable {
    set_up: SetUp {
        create_context: entries::create_context_v13 as Entry,
        reg_mr_sym: entries::register_v11 as Entry,
        reg_mr_sym_dma_buf: entries::register_dmabuf_v11 as Entry,
        ..RMA_V14.set_up
    },
    iput_signal: entries::put_signal_v13 as Entry,
    progress: Progress { query_last_error: ABSENT, ..RMA_V14.progress },
    ..RMA_V14
};

/// `ncclGinPlugin_v11`. In proxy mode its contexts are NCCL's own.
pub static GIN_V11: GinTableV11 = GinTableV11 {
    set_up: SetUp {
        get_properties: get_proxy_properties::<properties::V11> as Entry,
        create_context: ABSENT,
        destroy_context: ABSENT,
        ..GIN_V13.set_up
    },
    iput: entries::put_v11 as Entry,
    iput_signal: entries::put_signal_v11 as Entry,
    progress: GIN_V13.progress,
};
