//! The function tables that NCCL looks up.

use std::ffi::c_char;
use std::ptr;

use super::{connection, devices, flush, lifecycle, memory, name, properties, transfer};

/// A function whose signature depends on the version, or NULL.
pub(super) type Entry = *const ();

pub(super) const ABSENT: Entry = ptr::null();

/// `ncclNet_vN_t`. Versions only append, so one layout serves all: NCCL reads as far as its version goes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Table {
    name: *const c_char,
    init: Entry,
    devices: Entry,
    get_properties: Entry,
    listen: Entry,
    connect: Entry,
    accept: Entry,
    reg_mr: Entry,
    reg_mr_dma_buf: Entry,
    dereg_mr: Entry,
    isend: Entry,
    irecv: Entry,
    iflush: Entry,
    test: Entry,
    close_send: Entry,
    close_recv: Entry,
    close_listen: Entry,
    // From v7.
    get_device_mr: Entry,
    irecv_consumed: Entry,
    // From v9.
    make_vdevice: Entry,
    // From v11.
    finalize: Entry,
    set_net_attr: Entry,
}

const _: () = assert!(size_of::<Table>() == 176);

// SAFETY: the pointers lead to code and to the name, and nothing is written through them.
unsafe impl Sync for Table {}

/// `ncclNetPlugin_v6`.
pub static V6: Table = Table {
    name: name::NAME,
    init: lifecycle::init_v6::<6> as Entry,
    devices: properties::devices as Entry,
    get_properties: properties::get_properties::<properties::V6> as Entry,
    listen: connection::listen_v6 as Entry,
    connect: connection::connect_v6 as Entry,
    accept: connection::accept_v6 as Entry,
    reg_mr: memory::reg_mr::<i32> as Entry,
    reg_mr_dma_buf: memory::reg_mr_dma_buf as Entry,
    dereg_mr: memory::dereg_mr as Entry,
    isend: transfer::isend_v6::<i32> as Entry,
    irecv: transfer::irecv_v6::<i32> as Entry,
    iflush: flush::iflush as Entry,
    test: transfer::test as Entry,
    close_send: connection::close as Entry,
    close_recv: connection::close as Entry,
    close_listen: connection::close_listen as Entry,
    get_device_mr: ABSENT,
    irecv_consumed: ABSENT,
    make_vdevice: ABSENT,
    finalize: ABSENT,
    set_net_attr: ABSENT,
};

/// `ncclNetPlugin_v7`.
pub static V7: Table = Table {
    get_properties: properties::get_properties::<properties::V7> as Entry,
    connect: connection::connect_v7 as Entry,
    accept: connection::accept_v7 as Entry,
    ..V6
};

/// `ncclNetPlugin_v8`.
pub static V8: Table = Table {
    get_properties: properties::get_properties::<properties::V8> as Entry,
    reg_mr: memory::reg_mr::<usize> as Entry,
    ..V7
};

/// `ncclNetPlugin_v9`.
pub static V9: Table = Table {
    init: lifecycle::init_v6::<9> as Entry,
    get_properties: properties::get_properties::<properties::V9> as Entry,
    isend: transfer::isend_v6::<usize> as Entry,
    irecv: transfer::irecv_v6::<usize> as Entry,
    make_vdevice: devices::make_vdevice::<4> as Entry,
    ..V8
};

/// `ncclNetPlugin_v10`.
pub static V10: Table = Table {
    init: lifecycle::init_v10 as Entry,
    connect: connection::connect_v10 as Entry,
    isend: transfer::isend_v10 as Entry,
    irecv: transfer::irecv_v10 as Entry,
    ..V9
};

/// `ncclNetPlugin_v11`.
pub static V11: Table = Table {
    init: lifecycle::init_v11::<11> as Entry,
    get_properties: properties::get_properties::<properties::V11> as Entry,
    listen: connection::listen_v11 as Entry,
    connect: connection::connect_v11 as Entry,
    finalize: lifecycle::finalize as Entry,
    ..V10
};

/// `ncclNetPlugin_v12`.
pub static V12: Table = Table {
    init: lifecycle::init_v11::<12> as Entry,
    get_properties: properties::get_properties::<properties::V12> as Entry,
    make_vdevice: devices::make_vdevice::<8> as Entry,
    ..V11
};
