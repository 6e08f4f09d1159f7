//! The registrations of user memory.
//!
//! | Provider | Registrations of a region |
//! |---|---|
//! | picks keys, which belong to the domain | one for both directions, for the region's life |
//! | any other | one that lasts as long as the inbound endpoint, and one for sending if it needs descriptors |

use std::ffi::c_void;
use std::sync::Arc;
use std::{mem, ptr};

use libfabric_sys as sys;
use rustc_hash::FxHashMap;

use super::domain::{Domain, Registration};
use super::port::Port;
use crate::error::Result;
use crate::fabric::Endpoint;
use crate::memory::Memory;
use crate::wire::{RegionId, RemoteKey};

/// One of the registrations that every region has.
#[derive(Clone, Copy)]
struct Kind {
    access: u64,
    /// The endpoint with which it comes and goes.
    tied_to: Option<Endpoint>,
}

const RECEIVING: usize = 0;
const SENDING: usize = 1;

struct Region {
    registrations: [Option<Registration>; 2],
    memory: Arc<Memory>,
}

impl Region {
    fn register(&mut self, slot: usize, kind: Kind, domain: &mut Domain, port: Option<&Port>) -> Result<()> {
        // Hardware refuses an empty range, and no operation can use one.
        if self.memory.len() > 0 {
            // SAFETY: the region holds the memory for longer than its registrations. Peers learn
            // the key only for ranges that are being received into.
            let open = unsafe { domain.register(self.memory.as_ptr(), self.memory.len(), kind.access, port) }?;
            self.registrations[slot] = Some(open);
        }
        Ok(())
    }

    fn release(self, domain: &mut Domain) {
        if self.registrations.into_iter().flatten().try_for_each(|open| domain.release(open)).is_err() {
            mem::forget(self.memory);
        }
    }
}

pub(super) struct Regions {
    by_id: FxHashMap<RegionId, Region>,
    kinds: [Option<Kind>; 2],
    needs_descriptors: bool,
}

impl Regions {
    pub(super) fn new(domain: &Domain, write: bool) -> Self {
        let receiving = sys::FI_RECV | if write { sys::FI_REMOTE_WRITE } else { 0 };
        let sending = sys::FI_SEND | if write { sys::FI_WRITE } else { 0 };
        let (needs_descriptors, bound) = (domain.needs_descriptors(), domain.binds_to_endpoints());
        let kinds = if !write && !needs_descriptors {
            [None, None]
        } else if domain.provider_picks_keys() && !bound {
            [Some(Kind { access: receiving | sending, tied_to: None }), None]
        } else {
            [
                Some(Kind { access: receiving, tied_to: Some(Endpoint::Inbound) }),
                needs_descriptors.then_some(Kind { access: sending, tied_to: bound.then_some(Endpoint::Outbound) }),
            ]
        };
        Self { by_id: FxHashMap::default(), kinds, needs_descriptors }
    }

    /// `ports` is indexed by [`Endpoint`]. What a closed one needs is left to [`Self::attach`].
    pub(super) fn insert(
        &mut self,
        memory: &Arc<Memory>,
        domain: &mut Domain,
        ports: &[Option<Port>; 3],
    ) -> Result<()> {
        if self.by_id.contains_key(&memory.id()) {
            return Ok(());
        }
        let mut region = Region { registrations: [None, None], memory: memory.clone() };
        for (slot, kind) in self.kinds.into_iter().enumerate() {
            let Some(kind) = kind else { continue };
            let port = kind.tied_to.map(|endpoint| ports[endpoint as usize].as_ref());
            if !matches!(port, Some(None))
                && let Err(error) = region.register(slot, kind, domain, port.flatten())
            {
                region.release(domain);
                return Err(error);
            }
        }
        self.by_id.insert(memory.id(), region);
        Ok(())
    }

    pub(super) fn remove(&mut self, id: RegionId, domain: &mut Domain) {
        if let Some(region) = self.by_id.remove(&id) {
            region.release(domain);
        }
    }

    /// Makes the registrations that come with `endpoint`.
    pub(super) fn attach(&mut self, endpoint: Endpoint, port: &Port, domain: &mut Domain) -> Result<()> {
        let Some((slot, kind)) = self.tied_to(endpoint) else { return Ok(()) };
        self.by_id.values_mut().try_for_each(|region| region.register(slot, kind, domain, Some(port)))
    }

    /// Closes the registrations that go with `endpoint`.
    pub(super) fn detach(&mut self, endpoint: Endpoint, domain: &mut Domain) -> Result<()> {
        let Some((slot, _)) = self.tied_to(endpoint) else { return Ok(()) };
        let mut open = self.by_id.values_mut().filter_map(|region| region.registrations[slot].take());
        open.try_for_each(|registration| domain.release(registration))
    }

    fn tied_to(&self, endpoint: Endpoint) -> Option<(usize, Kind)> {
        let mut kinds = self.kinds.into_iter().enumerate();
        kinds.find_map(|(slot, kind)| kind.filter(|kind| kind.tied_to == Some(endpoint)).map(|kind| (slot, kind)))
    }

    pub(super) fn key(&self, id: RegionId) -> Option<RemoteKey> {
        self.by_id.get(&id)?.registrations[RECEIVING].as_ref().map(Registration::remote_key)
    }

    /// Returns `None` if the provider needs a descriptor and the region is not registered.
    pub(super) fn descriptor(&self, id: RegionId, endpoint: Endpoint) -> Option<*mut c_void> {
        if !self.needs_descriptors {
            return Some(ptr::null_mut());
        }
        let slot = if endpoint == Endpoint::Outbound && self.kinds[SENDING].is_some() { SENDING } else { RECEIVING };
        self.by_id.get(&id)?.registrations[slot].as_ref().map(Registration::descriptor)
    }
}
