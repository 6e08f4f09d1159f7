//! `devices` and `getProperties`. The properties have a different layout in almost every version.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::ptr;

use super::devices::Members;
use super::lifecycle::Plugin;
use super::memory::pointer_kinds;
use super::status::{Status, entry, put};
use crate::api::{GROUP_MAX, STREAMS_MAX};

/// The size that NCCL is asked to keep its messages to. It is also the most that NCCL ever sends.
const MESSAGE_BYTES: usize = 1 << 30;

/// The fields that every version begins with.
#[repr(C)]
pub(super) struct Identity {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
}

#[repr(C)]
pub(super) struct Link {
    speed_mbps: c_int,
    port: c_int,
    latency_us: f32,
    max_comms: c_int,
    max_recvs: c_int,
}

/// `netDeviceType` and `netDeviceVersion`. Zeros mean that the host drives the network.
#[derive(Clone, Copy)]
#[repr(C)]
struct Offload([c_int; 2]);

impl Offload {
    const NONE: Self = Self([0, 0]);
    /// For the RMA and GIN tables: a thread of NCCL's posts what the GPU asks for.
    const GIN_PROXY: Self = Self([2, 0]);
}

#[repr(C)]
pub(super) struct V6 {
    identity: Identity,
    ptr_support: c_int,
    link: Link,
}

#[repr(C)]
pub(super) struct V7 {
    base: V6,
    offload: Offload,
}

#[repr(C)]
pub(super) struct V8 {
    identity: Identity,
    ptr_support: c_int,
    reg_is_global: c_int,
    link: Link,
    offload: Offload,
}

/// Also v10's, and the start of the later ones. A virtual device has room for `MEMBERS` devices.
#[repr(C)]
pub(super) struct V9<const MEMBERS: usize = 4> {
    identity: Identity,
    ptr_support: c_int,
    reg_is_global: c_int,
    force_flush: c_int,
    link: Link,
    offload: Offload,
    members: Members<MEMBERS>,
    max_p2p_bytes: usize,
    max_coll_bytes: usize,
}

#[repr(C)]
pub(super) struct V11 {
    base: V9,
    max_multi_request_size: c_int,
}

#[repr(C)]
pub(super) struct V12 {
    base: V9<8>,
    max_multi_request_size: c_int,
    rail_id: i16,
    plane_id: i16,
}

const _: () = {
    assert!(size_of::<V6>() == 48 && offset_of!(V6, link) == 28);
    assert!(size_of::<V7>() == 56 && offset_of!(V7, offload) == 48);
    assert!(size_of::<V8>() == 64 && offset_of!(V8, offload) == 52);
    assert!(size_of::<V9>() == 104 && offset_of!(V9, members) == 64 && offset_of!(V9, max_p2p_bytes) == 88);
    assert!(size_of::<V11>() == 112 && offset_of!(V11, max_multi_request_size) == 104);
    assert!(size_of::<V12>() == 128 && offset_of!(V12, rail_id) == 124);
};

/// What is known of a device, in no version's layout.
pub(super) struct Facts<'a> {
    identity: Identity,
    ptr_support: c_int,
    link: Link,
    offload: Offload,
    members: &'a [c_int],
}

/// One version's `ncclNetProperties`.
pub(super) trait Layout {
    fn new(facts: Facts<'_>) -> Self;
}

impl Layout for V6 {
    fn new(Facts { identity, ptr_support, link, .. }: Facts<'_>) -> Self {
        Self { identity, ptr_support, link }
    }
}

impl Layout for V7 {
    fn new(facts: Facts<'_>) -> Self {
        Self { offload: facts.offload, base: V6::new(facts) }
    }
}

impl Layout for V8 {
    fn new(Facts { identity, ptr_support, link, offload, .. }: Facts<'_>) -> Self {
        Self { identity, ptr_support, reg_is_global: 1, link, offload }
    }
}

impl<const MEMBERS: usize> Layout for V9<MEMBERS> {
    fn new(facts: Facts<'_>) -> Self {
        let members = Members::new(facts.members);
        let V8 { identity, ptr_support, reg_is_global, link, offload } = V8::new(facts);
        Self {
            identity,
            ptr_support,
            reg_is_global,
            // NCCL knows which GPUs need a flush.
            force_flush: 0,
            link,
            offload,
            members,
            max_p2p_bytes: MESSAGE_BYTES,
            max_coll_bytes: MESSAGE_BYTES,
        }
    }
}

impl Layout for V11 {
    fn new(facts: Facts<'_>) -> Self {
        Self { base: V9::new(facts), max_multi_request_size: 1 }
    }
}

impl Layout for V12 {
    fn new(facts: Facts<'_>) -> Self {
        const UNKNOWN: i16 = -1;
        Self { base: V9::new(facts), max_multi_request_size: 1, rail_id: UNKNOWN, plane_id: UNKNOWN }
    }
}

pub(super) unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    // SAFETY: NCCL's contract.
    entry("devices", || unsafe { put("ndev", count, Plugin::get()?.device_count() as c_int) })
}

pub(super) unsafe extern "C" fn get_properties<P: Layout>(index: c_int, properties: *mut P) -> Status {
    // SAFETY: the same contract.
    unsafe { describe(index, Offload::NONE, properties) }
}

/// The names and indices are those of the net table, since NCCL gives both one place in its topology.
pub(super) unsafe extern "C" fn get_proxy_properties<P: Layout>(index: c_int, properties: *mut P) -> Status {
    // SAFETY: the same contract.
    unsafe { describe(index, Offload::GIN_PROXY, properties) }
}

/// # Safety
/// NCCL's contract.
unsafe fn describe<P: Layout>(index: c_int, offload: Offload, properties: *mut P) -> Status {
    entry("getProperties", || {
        let (device, labels) = Plugin::get()?.device(index)?;
        let info = device.info();
        let identity = Identity {
            name: labels.name.as_ptr(),
            pci_path: labels.pci_path.as_ref().map_or(ptr::null(), |path| path.as_ptr()),
            guid: info.guid,
        };
        let link = Link {
            speed_mbps: info.speed_mbps.try_into().unwrap_or(c_int::MAX),
            port: 1,
            latency_us: info.latency_us,
            max_comms: STREAMS_MAX as c_int,
            max_recvs: GROUP_MAX as c_int,
        };
        let facts = Facts { identity, ptr_support: pointer_kinds(device), link, offload, members: &labels.members };
        // SAFETY: NCCL's contract; each table names the layout of its version.
        unsafe { put("props", properties, P::new(facts)) }
    })
}
