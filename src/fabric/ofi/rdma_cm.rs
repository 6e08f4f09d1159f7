//! What we ask of librdmacm ourselves, because the verbs provider blocks in it or keeps its answer.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr;

use libloading::os::unix::{Library, RTLD_NOW};

use crate::wire::Address;

const RESOLVE_TIMEOUT_MS: c_int = 500;
const RDMA_PS_TCP: c_int = 0x106;
const EVENT_ADDR_RESOLVED: c_int = 0;
const EVENT_ROUTE_RESOLVED: c_int = 2;
const EVENT_REJECTED: c_int = 8;
/// The reason that a host's kernel gives when nothing listens. A listener that refuses gives another.
const INVALID_SERVICE_ID: c_int = 8;
/// A length, then a request of version 0, which `ofi_rxm` refuses. It would read past an empty one.
static REQUEST: [u8; 33] = {
    let mut bytes = [0; 33];
    bytes[0] = 32;
    bytes
};

/// A socket address, aligned as C expects.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(align(8))]
pub(super) struct Sockaddr(pub(super) [u8; Address::LEN_MAX]);

impl Sockaddr {
    fn of(address: &Address) -> Self {
        let mut bytes = [0; Address::LEN_MAX];
        bytes[..address.as_bytes().len()].copy_from_slice(address.as_bytes());
        Self(bytes)
    }

    pub(super) fn without_port(address: &Address) -> Self {
        let mut host = Self::of(address);
        // IPv4 and IPv6 both have the port here.
        host.0[2..4].fill(0);
        host
    }
}

/// `struct rdma_event_channel`, which is its descriptor.
type Channel = *mut c_int;
type Id = *mut c_void;

/// The start of `struct rdma_cm_event`.
#[repr(C)]
struct Event {
    ids: [Id; 2],
    kind: c_int,
    status: c_int,
}

/// `struct rdma_conn_param`.
#[repr(C)]
struct Parameters {
    data: *const u8,
    data_len: u8,
    options: [u8; 6],
    queue_pair: u32,
}

#[derive(Clone, Copy)]
pub(super) struct RdmaCm {
    create_channel: unsafe extern "C" fn() -> Channel,
    destroy_channel: unsafe extern "C" fn(Channel),
    create_id: unsafe extern "C" fn(Channel, *mut Id, *mut c_void, c_int) -> c_int,
    destroy_id: unsafe extern "C" fn(Id) -> c_int,
    resolve_address: unsafe extern "C" fn(Id, *const Sockaddr, *const Sockaddr, c_int) -> c_int,
    resolve_route: unsafe extern "C" fn(Id, c_int) -> c_int,
    connect: unsafe extern "C" fn(Id, *const Parameters) -> c_int,
    get_event: unsafe extern "C" fn(Channel, *mut *mut Event) -> c_int,
    ack_event: unsafe extern "C" fn(*mut Event) -> c_int,
}

impl RdmaCm {
    /// From the library that the provider has loaded.
    pub(super) fn find() -> Option<Self> {
        // SAFETY: this loads nothing, the library stays mapped, and the types are those of `rdma_cma.h`.
        unsafe {
            let library =
                Library::open(Some("librdmacm.so.1"), RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE).ok()?;
            Some(Self {
                create_channel: *library.get(b"rdma_create_event_channel").ok()?,
                destroy_channel: *library.get(b"rdma_destroy_event_channel").ok()?,
                create_id: *library.get(b"rdma_create_id").ok()?,
                destroy_id: *library.get(b"rdma_destroy_id").ok()?,
                resolve_address: *library.get(b"rdma_resolve_addr").ok()?,
                resolve_route: *library.get(b"rdma_resolve_route").ok()?,
                connect: *library.get(b"rdma_connect").ok()?,
                get_event: *library.get(b"rdma_get_cm_event").ok()?,
                ack_event: *library.get(b"rdma_ack_cm_event").ok()?,
            })
        }
    }

    /// Waits for the link address of `to`, and says whether it was found. `None` if there is no id to ask with.
    pub(super) fn look_up(self, from: Sockaddr, to: Sockaddr) -> Option<bool> {
        let mut id = ptr::null_mut();
        // SAFETY: both are socket addresses, and the id is used only between its making and its end.
        unsafe {
            ((self.create_id)(ptr::null_mut(), &mut id, ptr::null_mut(), RDMA_PS_TCP) == 0).then(|| {
                let status = (self.resolve_address)(id, &from, &to, RESOLVE_TIMEOUT_MS);
                (self.destroy_id)(id);
                status == 0
            })
        }
    }

    /// Starts a request that no listener takes. Nothing in it blocks.
    pub(super) fn request(self, own: &Address, to: &Address) -> Option<Request> {
        // SAFETY: the call has no conditions.
        let channel = ptr::NonNull::new(unsafe { (self.create_channel)() })?.as_ptr();
        let mut request = Request { calls: self, channel, id: ptr::null_mut() };
        let (from, to) = (Sockaddr::without_port(own), Sockaddr::of(to));
        // SAFETY: the channel and its descriptor are open, both are socket addresses, and the id is used once it is made.
        let started = unsafe {
            rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw(*channel), true).is_ok()
                && (self.create_id)(channel, &mut request.id, ptr::null_mut(), RDMA_PS_TCP) == 0
                && (self.resolve_address)(request.id, &from, &to, RESOLVE_TIMEOUT_MS) == 0
        };
        started.then_some(request)
    }
}

/// A request for a connection, whose only use is the reason that it is refused for.
pub(super) struct Request {
    calls: RdmaCm,
    channel: Channel,
    id: Id,
}

// SAFETY: librdmacm ties neither a channel nor an id to a thread, and nothing else refers to these.
unsafe impl Send for Request {}

impl Request {
    /// Takes it a step further. Once it is over, says whether nothing listens there.
    pub(super) fn outcome(&mut self) -> Option<bool> {
        // No connection has queue pair 0. A host ends the one that it has with the queue pair that a request names.
        let parameters =
            Parameters { data: REQUEST.as_ptr(), data_len: REQUEST.len() as u8, options: [0; 6], queue_pair: 0 };
        loop {
            let mut event = ptr::null_mut();
            // SAFETY: the channel and the id are open, and the event is read before it is given back.
            let status = unsafe {
                ((self.calls.get_event)(self.channel, &mut event) == 0).then_some(())?;
                let Event { kind, status, .. } = *event;
                (self.calls.ack_event)(event);
                match kind {
                    EVENT_ADDR_RESOLVED => (self.calls.resolve_route)(self.id, RESOLVE_TIMEOUT_MS),
                    EVENT_ROUTE_RESOLVED => (self.calls.connect)(self.id, &parameters),
                    _ => return Some((kind, status) == (EVENT_REJECTED, INVALID_SERVICE_ID)),
                }
            };
            if status != 0 {
                return Some(false);
            }
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // SAFETY: every event has been given back, and neither is used again.
        unsafe {
            if !self.id.is_null() {
                (self.calls.destroy_id)(self.id);
            }
            (self.calls.destroy_channel)(self.channel);
        }
    }
}
