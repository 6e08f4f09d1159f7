//! One address vector.

use std::ptr;

use libfabric_sys::{self as sys, fi_addr_t, fid, fid_av};

use super::domain::Domain;
use super::object::{Object, check};
use crate::error::{Error, ErrorKind, Result};
use crate::wire::Address;

pub(super) struct Vector(Object<fid_av>);

impl Vector {
    pub(super) fn open(domain: &Domain) -> Result<Self> {
        let parent = domain.object.as_ptr();
        let type_ = domain.offer.query.options.av_type.code().unwrap_or(domain.offer.domain().av_type);
        // SAFETY: zeroes leave every choice to the provider. The domain is open, and outlives this.
        unsafe {
            let mut attributes = sys::fi_av_attr { type_, ..std::mem::zeroed() };
            Object::open("fi_av_open", |out| ((*(*parent).ops).av_open)(parent, &mut attributes, out, ptr::null_mut()))
        }
        .map(Self)
    }

    pub(super) fn fid(&self) -> *mut fid {
        self.0.fid()
    }

    /// # Safety
    /// `address` has the size and shape of the provider's own, and an endpoint is bound to this vector.
    pub(super) unsafe fn insert(&mut self, address: &Address) -> Result<fi_addr_t> {
        // Providers cast the bytes to their own structure, so they have to be aligned.
        #[repr(align(8))]
        struct Aligned([u8; Address::LEN_MAX]);
        let mut bytes = Aligned([0; Address::LEN_MAX]);
        bytes.0[..address.as_bytes().len()].copy_from_slice(address.as_bytes());
        let (vector, mut handle) = (self.0.as_ptr(), sys::FI_ADDR_NOTAVAIL);
        // SAFETY: the vector is open, and the caller vouches for the bytes.
        let inserted =
            unsafe { ((*(*vector).ops).insert)(vector, bytes.0.as_ptr().cast(), 1, &mut handle, 0, ptr::null_mut()) };
        check("fi_av_insert", inserted)?;
        if inserted != 1 || handle == sys::FI_ADDR_NOTAVAIL {
            return Err(unusable(address, "the provider refuses it"));
        }
        Ok(handle)
    }

    /// A failure leaves an idle entry with the provider, which harms nothing.
    ///
    /// # Safety
    /// The vector holds `handle`, and the provider will report no operation that is in flight to it.
    pub(super) unsafe fn remove(&mut self, mut handle: fi_addr_t) {
        let vector = self.0.as_ptr();
        // SAFETY: the vector is open, and the caller vouches for the handle.
        unsafe { ((*(*vector).ops).remove)(vector, &mut handle, 1, 0) };
    }
}

pub(super) fn unusable(address: &Address, why: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("cannot use the address {address:?}: {why}"))
}
