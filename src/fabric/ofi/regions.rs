//! The registrations of user memory.
//!
//! | Provider | Registrations of a region |
//! |---|---|
//! | picks keys, and has one domain for all endpoints | one for both directions, for the region's life |
//! | any other | one that lasts as long as the inbound endpoint, and one for sending if it needs descriptors |
//!
//! Accelerator memory always has descriptors. Read-only memory is registered for sending alone.

use std::sync::Arc;
use std::{mem, ptr};

use libfabric_sys as sys;
use rustc_hash::FxHashMap;

use super::buffers::Pages;
use super::domain::{Extent, Registration};
use super::domains::Domains;
use super::pinning;
use super::port::{Port, Span};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::Endpoint;
use crate::memory::{Kind, Memory, SliceRef};
use crate::wire::{RegionId, RemoteKey};

/// The purpose of one of a region's registrations.
#[derive(Clone, Copy)]
struct Role {
    access: u64,
    /// The endpoint with which it comes and goes.
    tied_to: Option<Endpoint>,
}

const RECEIVING: usize = 0;
const SENDING: usize = 1;

/// What registrations a provider needs.
#[derive(Clone, Copy)]
struct Rules {
    write: bool,
    descriptors: bool,
    /// A registration serves one endpoint.
    bound: bool,
    provider_keys: bool,
}

impl Rules {
    fn sending(self) -> Role {
        let access = sys::FI_SEND | if self.write { sys::FI_WRITE } else { 0 };
        Role { access, tied_to: self.bound.then_some(Endpoint::Outbound) }
    }

    fn roles(self, kind: Kind) -> [Option<Role>; 2] {
        let descriptors = self.descriptors || kind != Kind::Host;
        let reads = if kind == Kind::Host { 0 } else { sys::FI_READ | sys::FI_REMOTE_READ };
        let access = sys::FI_RECV | reads | if self.write { sys::FI_REMOTE_WRITE } else { 0 };
        if !self.write && !descriptors {
            [None, None]
        } else if self.provider_keys && !self.bound {
            [Some(Role { access: access | self.sending().access, tied_to: None }), None]
        } else {
            [Some(Role { access, tied_to: Some(Endpoint::Inbound) }), descriptors.then(|| self.sending())]
        }
    }

    fn read_only_roles(self) -> [Option<Role>; 2] {
        [None, self.descriptors.then(|| self.sending())]
    }
}

/// The fields drop in this order.
struct Region {
    registrations: [Option<Registration>; 2],
    roles: [Option<Role>; 2],
    /// What is sent in place of read-only memory, where the provider registers nothing but for
    /// writing. verbs does that while its cache is on.
    copy: Option<Pages>,
    memory: Arc<Memory>,
}

impl Region {
    fn register(&mut self, slot: usize, rules: Rules, domains: &mut Domains, port: Option<&Port>) -> Result<()> {
        // Hardware refuses an empty range, and no operation can use one.
        let Some(role) = self.roles[slot].filter(|_| self.memory.len() > 0) else { return Ok(()) };
        let (start, len, kind) = (self.memory.as_ptr(), self.memory.len(), self.memory.kind());
        let extent =
            self.copy.as_ref().map_or(Extent { start, len, kind, dmabuf: self.memory.dmabuf() }, Pages::extent);
        // SAFETY: the region holds the memory for longer than its registrations. Peers learn
        // the key only for ranges that are being received into.
        match unsafe { domains.of(role.tied_to).register(extent, role.access, port) } {
            Ok(open) => self.registrations[slot] = Some(open),
            Err(error) if kind != Kind::Host || self.copy.is_some() => return Err(error),
            Err(error) if !pinning::is_read_only(start.addr()..start.addr() + len) => return Err(error),
            Err(_) if slot == RECEIVING => self.roles = rules.read_only_roles(),
            Err(_) => {
                self.copy = Some(Pages::new(len)?);
                return self.register(slot, rules, domains, port);
            }
        }
        Ok(())
    }

    fn tied_to(&self, endpoint: Endpoint) -> Option<usize> {
        self.roles.iter().position(|role| role.is_some_and(|role| role.tied_to == Some(endpoint)))
    }

    fn release(self, domains: &mut Domains) {
        let mut open = self.registrations.into_iter().zip(self.roles).filter_map(|(open, role)| open.zip(role));
        if open.try_for_each(|(open, role)| domains.of(role.tied_to).release(open)).is_err() {
            mem::forget((self.memory, self.copy));
        }
    }
}

pub(super) struct Regions {
    by_id: FxHashMap<RegionId, Region>,
    rules: Rules,
}

impl Regions {
    pub(super) fn new(domains: &Domains, write: bool) -> Self {
        let domain = domains.main();
        let (descriptors, bound) = (domain.needs_descriptors(), domain.binds_to_endpoints() || domains.are_separate());
        let rules = Rules { write, descriptors, bound, provider_keys: domain.provider_picks_keys() };
        Self { by_id: FxHashMap::default(), rules }
    }

    /// `ports` is indexed by [`Endpoint`]. What a closed one needs is left to [`Self::attach`].
    pub(super) fn insert(
        &mut self,
        memory: &Arc<Memory>,
        domains: &mut Domains,
        ports: &[Option<Port>; 3],
    ) -> Result<()> {
        if self.by_id.contains_key(&memory.id()) {
            return Ok(());
        }
        let (kind, domain) = (memory.kind(), domains.main());
        if !domain.reaches(kind) {
            let why = domain.offer.features().obstacle.unwrap_or("the vendor's library was not found at start");
            let message = format!("{} cannot reach memory of {kind:?}: {why}", domain.offer.domain_name());
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let roles = self.rules.roles(kind);
        let mut region = Region { registrations: [None, None], roles, copy: None, memory: memory.clone() };
        for slot in [RECEIVING, SENDING] {
            let port = region.roles[slot].and_then(|role| role.tied_to).map(|tie| ports[tie as usize].as_ref());
            if !matches!(port, Some(None))
                && let Err(error) = region.register(slot, self.rules, domains, port.flatten())
            {
                region.release(domains);
                return Err(error);
            }
        }
        self.by_id.insert(memory.id(), region);
        Ok(())
    }

    pub(super) fn remove(&mut self, id: RegionId, domains: &mut Domains) {
        if let Some(region) = self.by_id.remove(&id) {
            region.release(domains);
        }
    }

    /// Makes the registrations that come with `endpoint`. Memory that is only kept for reuse may have been freed,
    /// so it lapses instead.
    pub(super) fn attach(&mut self, endpoint: Endpoint, port: &Port, domains: &mut Domains) -> Result<()> {
        self.by_id.values_mut().try_for_each(|region| {
            let slot = region.tied_to(endpoint).filter(|_| !region.memory.lapse());
            slot.map_or(Ok(()), |slot| region.register(slot, self.rules, domains, Some(port)))
        })
    }

    /// Closes the registrations that go with `endpoint`.
    pub(super) fn detach(&mut self, endpoint: Endpoint, domains: &mut Domains) -> Result<()> {
        let take = |region: &mut Region| region.tied_to(endpoint).and_then(|slot| region.registrations[slot].take());
        self.by_id.values_mut().filter_map(take).try_for_each(|open| domains.of(Some(endpoint)).release(open))
    }

    pub(super) fn key(&self, id: RegionId) -> Option<RemoteKey> {
        self.by_id.get(&id)?.registrations[RECEIVING].as_ref().map(Registration::remote_key)
    }

    /// What the provider is given for `slice`, which is not empty. `None` if it needs a descriptor,
    /// and the region is not registered for `endpoint`'s direction.
    #[inline(always)]
    pub(super) fn span(&self, slice: SliceRef, endpoint: Endpoint) -> Option<Span> {
        let mut span = Span { start: slice.as_ptr(), len: slice.len(), descriptor: ptr::null_mut() };
        if !self.rules.descriptors && !slice.is_on_accelerator() {
            return Some(span);
        }
        let (id, offset) = slice.place();
        let region = self.by_id.get(&id)?;
        let slot = if endpoint == Endpoint::Outbound && region.roles[SENDING].is_some() { SENDING } else { RECEIVING };
        span.descriptor = region.registrations[slot].as_ref()?.descriptor();
        if let Some(copy) = &region.copy {
            span.start = copy.at(offset as usize);
            // Afresh each time, since a file that is mapped may change between sends.
            // SAFETY: the slice is host memory that is being sent, and the copy is as long as its region.
            // Another send of these bytes that is in flight sees them replaced by the same.
            unsafe { span.start.copy_from_nonoverlapping(slice.as_ptr(), span.len) };
        }
        Some(span)
    }
}
