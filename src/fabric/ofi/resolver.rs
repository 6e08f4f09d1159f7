//! Keeps verbs of libfabric 1.20 and older from blocking on a host that cannot be reached.
//!
//! There a send to an endpoint with no connection looks up its host's link address, and waits up to 2 s for that.
//! So a send that may have to connect is held back until another thread has just made the same look-up, which
//! leaves the answer in the kernel's cache. The kernel also answers from an entry that it is about to give up, and
//! that does not count.

use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::offer::{Offer, socket_address};
use super::rdma_cm::{RdmaCm, Sockaddr};
use crate::fabric::{Destination, Endpoint};
use crate::netlink::is_next_hop_in_doubt;
use crate::wire::Address;

/// How long a look-up vouches for its host. It outlasts the longest pause between a rail's retries.
const FRESH_FOR: Duration = Duration::from_millis(200);
/// The most look-ups of one NIC that run at once.
const LOOKUPS_MAX: usize = 64;

/// `None` if the kernel does not say.
fn is_in_doubt(from: Sockaddr, to: Sockaddr) -> Option<bool> {
    let (from, to) = (socket_address(&from.0)?.ip(), socket_address(&to.0)?.ip());
    let interface = if_addrs::get_if_addrs().ok()?.into_iter().find(|interface| interface.ip() == from)?;
    is_next_hop_in_doubt(interface.index?, from, to)
}

/// Returns when it succeeded. Having no id counts too, since the provider then fails at once and says why.
fn look_up(calls: RdmaCm, from: Sockaddr, to: Sockaddr) -> Option<Instant> {
    calls.look_up(from, to).is_none_or(|found| found && is_in_doubt(from, to) != Some(true)).then(Instant::now)
}

/// Dropping it waits for the look-ups that are running.
pub(super) struct Resolver {
    calls: RdmaCm,
    own: Sockaddr,
    /// Those that took the last send from a local endpoint, and so have a connection. `None` is the control endpoint.
    connected: FxHashSet<(Destination, Option<Endpoint>)>,
    running: FxHashMap<Sockaddr, JoinHandle<Option<Instant>>>,
    found: FxHashMap<Sockaddr, Instant>,
}

impl Resolver {
    /// `None` where the provider needs none.
    pub(super) fn new(offer: &Offer, own: &Address) -> Option<Self> {
        let blocks = offer.query.quirks.verbs && offer.release() < (1, 21) && offer.ip().is_some();
        let (calls, (connected, running, found)) = (blocks.then(RdmaCm::find)??, Default::default());
        Some(Self { calls, own: Sockaddr::without_port(own), connected, running, found })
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
        let (host, calls, own) = (Sockaddr::without_port(address), self.calls, self.own);
        let is_found = self.found.contains_key(&host);
        if !is_found && !self.running.contains_key(&host) && self.running.len() < LOOKUPS_MAX {
            match thread::Builder::new().name("multirail-arp".into()).spawn(move || look_up(calls, own, host)) {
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
