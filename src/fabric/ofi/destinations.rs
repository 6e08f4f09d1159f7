//! The address vector.
//!
//! Providers mishandle an address that is inserted twice, or removed while a send to it is in
//! flight. So each is inserted once, and stays until it has neither users nor sends.

use std::ptr;

use libfabric_sys::{self as sys, fi_addr_t, fid, fid_av};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::domain::Domain;
use super::object::{Object, check};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Destination, Route};
use crate::wire::Address;

const DESTINATIONS_MAX: usize = 1 << 20;

/// The packets that one route has sent to one destination.
#[derive(Clone, Copy, Default)]
pub(super) struct Backlog {
    /// Send buffers in flight.
    pub(super) buffers: u32,
    /// Packets injected since the last one that took a buffer.
    pub(super) injected: u32,
}

pub(super) struct Entry {
    pub(super) handle: fi_addr_t,
    address: Address,
    users: usize,
    backlogs: [Backlog; 2],
}

impl Entry {
    pub(super) fn backlog(&mut self, route: Route) -> &mut Backlog {
        &mut self.backlogs[route as usize]
    }
}

pub(super) struct Destinations {
    object: Object<fid_av>,
    entries: Slab<Entry>,
    by_address: FxHashMap<Address, usize>,
    spelling: Spelling,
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
    pub(super) fn open(domain: &Domain) -> Result<Self> {
        let parent = domain.object.as_ptr();
        let type_ = domain.offer.query.options.av_type.code().unwrap_or(domain.offer.domain().av_type);
        // SAFETY: zeroes leave every choice to the provider. The domain is open, and outlives this.
        let object = unsafe {
            let mut attributes = sys::fi_av_attr { type_, ..std::mem::zeroed() };
            Object::open("fi_av_open", |out| ((*(*parent).ops).av_open)(parent, &mut attributes, out, ptr::null_mut()))?
        };
        let spelling = match domain.offer.info().addr_format {
            _ if domain.offer.has_socket_addresses() => Spelling::Socket,
            sys::FI_ADDR_STR => Spelling::Text,
            _ => Spelling::Opaque,
        };
        Ok(Self { object, entries: Slab::new(), by_address: FxHashMap::default(), spelling })
    }

    pub(super) fn fid(&self) -> *mut fid {
        self.object.fid()
    }

    /// `own` is the address of any local endpoint.
    pub(super) fn resolve(&mut self, address: &Address, own: &Address) -> Result<Destination> {
        if let Some(&index) = self.by_address.get(address) {
            self.entries[index].users += 1;
            return Ok(Destination(index as u64));
        }
        let invalid = |why| Error::new(ErrorKind::InvalidInput, format!("cannot use the address {address:?}: {why}"));
        if !self.spelling.admits(own.as_bytes(), address.as_bytes()) {
            return Err(invalid("it belongs to another provider or address family"));
        }
        if self.entries.len() == DESTINATIONS_MAX {
            return Err(Error::new(ErrorKind::Limit, format!("a rail can know at most {DESTINATIONS_MAX} endpoints")));
        }
        // Providers cast the bytes to their own structure, so they have to be aligned.
        #[repr(align(8))]
        struct Aligned([u8; Address::LEN_MAX]);
        let mut bytes = Aligned([0; Address::LEN_MAX]);
        bytes.0[..address.as_bytes().len()].copy_from_slice(address.as_bytes());
        let (vector, mut handle) = (self.object.as_ptr(), sys::FI_ADDR_NOTAVAIL);
        // SAFETY: the vector is open, and the bytes have the size and shape of one address.
        let inserted =
            unsafe { ((*(*vector).ops).insert)(vector, bytes.0.as_ptr().cast(), 1, &mut handle, 0, ptr::null_mut()) };
        check("fi_av_insert", inserted)?;
        if inserted != 1 || handle == sys::FI_ADDR_NOTAVAIL {
            return Err(invalid("the provider refuses it"));
        }
        let index = self.entries.insert(Entry { handle, address: *address, users: 1, backlogs: Default::default() });
        self.by_address.insert(*address, index);
        Ok(Destination(index as u64))
    }

    pub(super) fn get(&mut self, destination: Destination) -> Option<&mut Entry> {
        self.entries.get_mut(destination.0 as usize).filter(|entry| entry.users > 0)
    }

    pub(super) fn forget(&mut self, destination: Destination) {
        if let Some(entry) = self.get(destination) {
            entry.users -= 1;
            self.remove_if_unused(destination.0 as usize);
        }
    }

    /// Notes that a send buffer has come back.
    pub(super) fn sent(&mut self, destination: Destination, route: Route) {
        self.entries[destination.0 as usize].backlog(route).buffers -= 1;
        self.remove_if_unused(destination.0 as usize);
    }

    fn remove_if_unused(&mut self, index: usize) {
        let entry = &self.entries[index];
        if entry.users == 0 && entry.backlogs.iter().all(|backlog| backlog.buffers == 0) {
            let (vector, mut entry) = (self.object.as_ptr(), self.entries.remove(index));
            self.by_address.remove(&entry.address);
            // A failure leaves an idle entry with the provider, which harms nothing.
            // SAFETY: the vector is open and holds the handle.
            unsafe { ((*(*vector).ops).remove)(vector, &mut entry.handle, 1, 0) };
        }
    }
}
