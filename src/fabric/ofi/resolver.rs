//! Keeps verbs of libfabric 1.20 and older from blocking on a host that cannot be reached.
//!
//! There a send to an endpoint with no connection looks up its host's link address, and waits up to 2 s for that.
//! So a send that may have to connect is held back until another thread has just made the same look-up, which
//! leaves the answer in the kernel's cache. The kernel also answers from an entry that it is about to give up, and
//! that does not count.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use libloading::os::unix::{Library, RTLD_NOW};
use rustc_hash::{FxHashMap, FxHashSet};

use super::offer::{Offer, socket_address};
use crate::fabric::{Destination, Endpoint};
use crate::netlink::is_next_hop_in_doubt;
use crate::wire::Address;

const LOOKUP_TIMEOUT_MS: c_int = 500;
/// How long a look-up vouches for its host. It outlasts the longest pause between a rail's retries.
const FRESH_FOR: Duration = Duration::from_millis(200);
/// The most look-ups of one NIC that run at once.
const LOOKUPS_MAX: usize = 64;
const RDMA_PS_TCP: c_int = 0x106;

/// A socket address with no port, aligned as C expects.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(align(8))]
struct Host([u8; Address::LEN_MAX]);

impl Host {
    fn of(address: &Address) -> Self {
        let mut bytes = [0; Address::LEN_MAX];
        bytes[..address.as_bytes().len()].copy_from_slice(address.as_bytes());
        // IPv4 and IPv6 both have the port here.
        bytes[2..4].fill(0);
        Self(bytes)
    }

    /// `None` if the kernel does not say.
    fn doubts(self, to: Self) -> Option<bool> {
        let (from, to) = (socket_address(&self.0)?.ip(), socket_address(&to.0)?.ip());
        let interface = if_addrs::get_if_addrs().ok()?.into_iter().find(|interface| interface.ip() == from)?;
        is_next_hop_in_doubt(interface.index?, from, to)
    }
}

/// The calls of librdmacm. With no event channel they wait for their result.
#[derive(Clone, Copy)]
struct Calls {
    create: unsafe extern "C" fn(*mut c_void, *mut *mut c_void, *mut c_void, c_int) -> c_int,
    resolve: unsafe extern "C" fn(*mut c_void, *const Host, *const Host, c_int) -> c_int,
    destroy: unsafe extern "C" fn(*mut c_void) -> c_int,
}

impl Calls {
    /// From the library that the provider has loaded.
    fn find() -> Option<Self> {
        // SAFETY: this loads nothing, the library stays mapped, and the types are those of `rdma_cma.h`.
        unsafe {
            let library =
                Library::open(Some("librdmacm.so.1"), RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE).ok()?;
            Some(Self {
                create: *library.get(b"rdma_create_id").ok()?,
                resolve: *library.get(b"rdma_resolve_addr").ok()?,
                destroy: *library.get(b"rdma_destroy_id").ok()?,
            })
        }
    }

    /// Returns when it succeeded. Having no id counts too, since the provider then fails at once and says why.
    fn look_up(self, from: Host, to: Host) -> Option<Instant> {
        let mut id = ptr::null_mut();
        // SAFETY: both hosts are socket addresses, and the id is used only between its making and its end.
        let found = unsafe {
            (self.create)(ptr::null_mut(), &mut id, ptr::null_mut(), RDMA_PS_TCP) != 0 || {
                let status = (self.resolve)(id, &from, &to, LOOKUP_TIMEOUT_MS);
                (self.destroy)(id);
                status == 0 && from.doubts(to) != Some(true)
            }
        };
        found.then(Instant::now)
    }
}

/// Dropping it waits for the look-ups that are running.
pub(super) struct Resolver {
    calls: Calls,
    own: Host,
    /// Those that took the last send from a local endpoint, and so have a connection. `None` is the control endpoint.
    connected: FxHashSet<(Destination, Option<Endpoint>)>,
    running: FxHashMap<Host, JoinHandle<Option<Instant>>>,
    found: FxHashMap<Host, Instant>,
}

impl Resolver {
    /// `None` where the provider needs none.
    pub(super) fn new(offer: &Offer, own: &Address) -> Option<Self> {
        let blocks = offer.query.quirks.verbs && offer.release() < (1, 21) && offer.ip().is_some();
        let (calls, (connected, running, found)) = (blocks.then(Calls::find)??, Default::default());
        Some(Self { calls, own: Host::of(own), connected, running, found })
    }

    /// Whether a send would be prompt. If not, this sees to it that one may be soon.
    pub(super) fn admits(&mut self, to: Destination, from: Option<Endpoint>, address: &Address) -> bool {
        if self.connected.contains(&(to, from)) {
            return true;
        }
        for (host, thread) in self.running.extract_if(|_, thread| thread.is_finished()) {
            self.found.extend(thread.join().ok().flatten().map(|at| (host, at)));
        }
        self.found.retain(|_, at| at.elapsed() < FRESH_FOR);
        let (host, calls, own) = (Host::of(address), self.calls, self.own);
        let is_found = self.found.contains_key(&host);
        if !is_found && !self.running.contains_key(&host) && self.running.len() < LOOKUPS_MAX {
            match thread::Builder::new().name("multirail-arp".into()).spawn(move || calls.look_up(own, host)) {
                Ok(thread) => _ = self.running.insert(host, thread),
                // A send that may be slow is better than none.
                Err(_) => return true,
            }
        }
        is_found
    }

    pub(super) fn note_send(&mut self, to: Destination, from: Option<Endpoint>, taken: bool) {
        if taken {
            self.connected.insert((to, from));
        } else {
            self.connected.remove(&(to, from));
        }
    }

    /// For an endpoint or a destination that is gone.
    pub(super) fn forget(&mut self, is_gone: impl Fn(Destination, Option<Endpoint>) -> bool) {
        self.connected.retain(|&(to, from)| !is_gone(to, from));
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        self.running.drain().for_each(|(_, thread)| _ = thread.join());
    }
}
