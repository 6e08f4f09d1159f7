//! The remote endpoints that a NIC knows, and the address vectors that hold them.
//!
//! Providers mishandle an address that is inserted twice, or removed while a send to it is in
//! flight. So each is inserted once, and stays at least until it has neither users nor sends.
//!
//! On efa it stays longer. Removing it starts the numbers of our messages again, and the remote
//! endpoint, which remembers them, throws the next ones away as repeats. So it does on verbs, where
//! removing it closes its connection, and crashes if the peer has just sent something.

use std::collections::BTreeMap;

use libfabric_sys::{self as sys, fi_addr_t};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::domain::Domain;
use super::vector::{Vector, unusable};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Destination, Endpoint, Refusal, Route};
use crate::wire::Address;

/// Counts those that are kept without a user too.
const DESTINATIONS_MAX: usize = 1 << 20;

/// The most addresses without a user that efa and verbs keep. Each fence of a peer leaves one.
pub(super) const IDLE_MAX: usize = 1 << 14;

/// One for the control endpoint, and then one for each [`Endpoint`].
const SLOTS: usize = 4;
const ABSENT: fi_addr_t = sys::FI_ADDR_NOTAVAIL;

/// `None` is the control endpoint.
fn slot(endpoint: Option<Endpoint>) -> usize {
    endpoint.map_or(0, |endpoint| endpoint as usize + 1)
}

/// The packets that one route has sent to one destination.
#[derive(Clone, Copy, Default)]
pub(super) struct Backlog {
    /// Send buffers in flight.
    pub(super) buffers: u32,
    /// Packets injected since the last one that took a buffer.
    pub(super) injected: u32,
    /// The packets that those buffers stand for: each itself, and the injected ones before it.
    pub(super) packets: u32,
}

pub(super) struct Entry {
    /// By slot.
    handles: [fi_addr_t; SLOTS],
    pub(super) address: Address,
    users: usize,
    backlogs: [Backlog; 2],
    /// Writes and sends in flight.
    pub(super) operations: u32,
    /// efa has said of a packet that there is no such endpoint.
    refused: bool,
    /// The next packet is not to be injected, so that its fate is known.
    pub(super) doubted: bool,
    /// Its key in [`Destinations::idle`], if it is there.
    idle_since: Option<u64>,
}

impl Entry {
    pub(super) fn backlog(&mut self, route: Route) -> &mut Backlog {
        &mut self.backlogs[route as usize]
    }

    pub(super) fn take_refusal(&mut self) -> bool {
        self.doubted = true;
        std::mem::take(&mut self.refused)
    }

    fn is_unused(&self) -> bool {
        self.users == 0 && self.operations == 0 && self.backlogs.iter().all(|backlog| backlog.buffers == 0)
    }
}

pub(super) struct Destinations {
    /// By slot. A shared one is the first.
    vectors: [Option<Vector>; SLOTS],
    /// One vector serves all endpoints. Otherwise each has its own, which takes an address at its first use.
    shared: bool,
    /// Beyond this many addresses with no user, the oldest is removed.
    ///
    /// `None` keeps them until their vectors close. That is for efa before libfabric 2.6. There, removing an address
    /// whose queue pair number has been reused drops the look-up of its successor, and removing that one crashes.
    idle_max: Option<usize>,
    entries: Slab<Entry>,
    by_address: FxHashMap<Address, usize>,
    /// The unused entries, oldest first.
    idle: BTreeMap<u64, usize>,
    spelling: Spelling,
    known_writers: bool,
}

#[derive(Clone, Copy)]
enum Spelling {
    Socket,
    Text,
    Opaque,
}

impl Spelling {
    /// A provider reads an address without being told its length, so it must look like our own.
    fn admits(self, own: &[u8], other: &[u8]) -> bool {
        match self {
            Self::Socket => other.len() == own.len() && other.get(..2) == own.get(..2),
            Self::Text => other.split_last().is_some_and(|(&end, text)| {
                let scheme = own.split_inclusive(|&byte| byte == b':').next().unwrap_or_default();
                end == 0 && text.starts_with(scheme) && text.iter().all(u8::is_ascii_graphic)
            }),
            Self::Opaque => other.len() == own.len(),
        }
    }
}

impl Destinations {
    pub(super) fn new(domain: &Domain) -> Self {
        let offer = &domain.offer;
        let (separate, never_removes) = (offer.has_domain_per_endpoint(), offer.is_efa_before(2, 6));
        let shared = !separate && !never_removes;
        let idle_max = (!never_removes).then_some(if separate { IDLE_MAX } else { 0 });
        let spelling = match offer.info().addr_format {
            _ if offer.has_socket_addresses() => Spelling::Socket,
            sys::FI_ADDR_STR => Spelling::Text,
            _ => Spelling::Opaque,
        };
        let (vectors, entries, by_address, idle) = Default::default();
        let known_writers = offer.query.quirks.known_writers;
        Self { vectors, shared, idle_max, entries, by_address, idle, spelling, known_writers }
    }

    /// The vector to which `endpoint` is to be bound. Unless that is done next, call [`Self::retire`].
    pub(super) fn serving(&mut self, endpoint: Option<Endpoint>, domain: &Domain) -> Result<&Vector> {
        match &mut self.vectors[slot(endpoint.filter(|_| !self.shared))] {
            Some(vector) => Ok(vector),
            empty => Ok(empty.insert(Vector::open(domain)?)),
        }
    }

    pub(super) fn adopt(&mut self, endpoint: Endpoint, vector: Vector) {
        self.vectors[slot(Some(endpoint))] = Some(vector);
    }

    /// Gives up the vector that `endpoint` had to itself, which must outlive it.
    pub(super) fn retire(&mut self, endpoint: Endpoint) -> Option<Vector> {
        let slot = slot(Some(endpoint));
        let vector = self.vectors[slot].take()?;
        self.entries.retain(|_, entry| {
            entry.handles[slot] = ABSENT;
            let needless = entry.is_unused() && entry.handles == [ABSENT; SLOTS];
            if needless {
                self.by_address.remove(&entry.address);
                entry.idle_since.inspect(|since| _ = self.idle.remove(since));
            }
            !needless
        });
        Some(vector)
    }

    /// Takes every address out of the vector of `endpoint`, which is about to close.
    ///
    /// The newest goes first, since removing an older one with its queue pair number would drop its look-up.
    ///
    /// # Safety
    /// The provider is `efa`, and the endpoint's queue is not read again. It has heard only from addresses that we gave.
    pub(super) unsafe fn withdraw(&mut self, endpoint: Endpoint) {
        let slot = slot(Some(endpoint));
        let held = self.entries.iter().map(|(_, entry)| entry.handles[slot]);
        let mut handles: Vec<_> = held.filter(|&handle| handle != ABSENT).collect();
        handles.sort_unstable();
        for &handle in handles.iter().rev() {
            // SAFETY: the handle is this vector's, and efa drops the work of an address that is removed.
            self.vectors[slot].iter_mut().for_each(|vector| unsafe { vector.remove(handle) });
        }
    }

    /// Tells a new inbound endpoint of every address that may be a writer's, where it has to know them.
    pub(super) fn admit_writers(&mut self) {
        if self.known_writers && !self.shared {
            let used: Vec<_> = self.entries.iter().filter(|(_, it)| it.users > 0).map(|(index, _)| index).collect();
            // The writes of one that is refused fail, and the fence that follows comes here again.
            used.into_iter().for_each(|index| _ = self.reach(Destination(index as u64), Some(Endpoint::Inbound)));
        }
    }

    /// `own` is the address of any local endpoint.
    pub(super) fn resolve(&mut self, address: &Address, own: &Address) -> Result<Destination> {
        let index = match self.by_address.get(address) {
            Some(&index) => index,
            None => self.add(address, own)?,
        };
        let (entry, inbound) = (&mut self.entries[index], slot(Some(Endpoint::Inbound)));
        (entry.users, entry.refused) = (entry.users + 1, false);
        entry.idle_since.take().inspect(|since| _ = self.idle.remove(since));
        let inserted = if self.shared {
            self.insert(index, 0).map(|handle| self.entries[index].handles.fill(handle))
        } else if self.known_writers && self.vectors[inbound].is_some() {
            self.insert(index, inbound).map(drop)
        } else {
            Ok(())
        };
        let destination = Destination(index as u64);
        inserted.inspect_err(|_| self.forget(destination)).map(|()| destination)
    }

    fn add(&mut self, address: &Address, own: &Address) -> Result<usize> {
        if !self.spelling.admits(own.as_bytes(), address.as_bytes()) {
            return Err(unusable(address, "it belongs to another provider or address family"));
        }
        if self.entries.len() == DESTINATIONS_MAX {
            return Err(Error::new(ErrorKind::Limit, format!("a rail can know at most {DESTINATIONS_MAX} endpoints")));
        }
        let (users, backlogs, operations, refused, doubted, idle_since) = Default::default();
        let (handles, address) = ([ABSENT; SLOTS], *address);
        let index =
            self.entries.insert(Entry { handles, address, users, backlogs, operations, refused, doubted, idle_since });
        self.by_address.insert(address, index);
        Ok(index)
    }

    /// Does nothing if the vector has the address already.
    #[cold]
    fn insert(&mut self, index: usize, slot: usize) -> Result<fi_addr_t> {
        let entry = &mut self.entries[index];
        if entry.handles[slot] == ABSENT {
            let closed = || Error::new(ErrorKind::InvalidInput, "the endpoint is closed");
            let vector = self.vectors[slot].as_mut().ok_or_else(closed)?;
            // SAFETY: `add` has checked the spelling, and a vector is kept only while it has its endpoint.
            entry.handles[slot] = unsafe { vector.insert(&entry.address) }?;
        }
        Ok(entry.handles[slot])
    }

    /// What the local endpoint `from` calls `destination`, and its entry.
    #[inline(always)]
    pub(super) fn reach(
        &mut self,
        destination: Destination,
        from: Option<Endpoint>,
    ) -> Result<(fi_addr_t, &mut Entry), Refusal> {
        let (index, slot) = (destination.0 as usize, slot(from));
        if self.entries.get(index).is_none_or(|entry| entry.users == 0 || entry.handles[slot] == ABSENT) {
            return self.reach_first(index, slot);
        }
        let entry = &mut self.entries[index];
        Ok((entry.handles[slot], entry))
    }

    #[cold]
    fn reach_first(&mut self, index: usize, slot: usize) -> Result<(fi_addr_t, &mut Entry), Refusal> {
        self.entries.get(index).filter(|entry| entry.users > 0).ok_or_else(unknown)?;
        Ok((self.insert(index, slot).map_err(Refusal::Failed)?, &mut self.entries[index]))
    }

    pub(super) fn forget(&mut self, destination: Destination) {
        if let Some(entry) = self.entries.get_mut(destination.0 as usize).filter(|entry| entry.users > 0) {
            entry.users -= 1;
            if entry.is_unused() {
                self.shelve(destination.0 as usize);
            }
        }
    }

    pub(super) fn note_refusal(&mut self, destination: Destination) {
        self.entries[destination.0 as usize].refused = true;
    }

    /// Notes that a send buffer has come back.
    pub(super) fn sent(&mut self, destination: Destination, route: Route, packets: u32) {
        let entry = &mut self.entries[destination.0 as usize];
        entry.backlog(route).buffers -= 1;
        entry.backlog(route).packets -= packets;
        if entry.is_unused() {
            self.shelve(destination.0 as usize);
        }
    }

    /// Notes that a write or a send has ended.
    #[inline(always)]
    pub(super) fn transferred(&mut self, destination: Destination) {
        let entry = &mut self.entries[destination.0 as usize];
        entry.operations -= 1;
        if entry.is_unused() {
            self.shelve(destination.0 as usize);
        }
    }

    /// Keeps or removes an entry that has just become unused.
    #[cold]
    fn shelve(&mut self, index: usize) {
        if self.entries[index].handles == [ABSENT; SLOTS] {
            self.by_address.remove(&self.entries.remove(index).address);
        } else if let Some(idle_max) = self.idle_max {
            let since = self.idle.last_key_value().map_or(0, |(newest, _)| newest + 1);
            self.entries[index].idle_since = Some(since);
            self.idle.insert(since, index);
            if let Some((_, oldest)) = (self.idle.len() > idle_max).then(|| self.idle.pop_first()).flatten() {
                let entry = self.entries.remove(oldest);
                self.by_address.remove(&entry.address);
                for (vector, handle) in self.vectors.iter_mut().zip(entry.handles).filter(|&(_, it)| it != ABSENT) {
                    // SAFETY: the handle is this vector's, and an idle entry has nothing in flight.
                    vector.iter_mut().for_each(|vector| unsafe { vector.remove(handle) });
                }
            }
        }
    }
}

#[cold]
fn unknown() -> Refusal {
    Refusal::Failed(Error::new(ErrorKind::InvalidInput, "the destination is unknown"))
}
