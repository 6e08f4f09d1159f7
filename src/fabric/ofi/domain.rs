//! A NIC's domain, and registration within it.

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use libfabric_sys::{self as sys, fid_domain, fid_fabric, fid_mr};
use rustix::process::{Resource, getrlimit};

use super::object::Object;
use super::offer::Offer;
use super::port::Port;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::KeyPool;
use crate::wire::RemoteKey;

/// Everything that is made from a domain must be dropped before it.
pub(super) struct Domain {
    pub(super) object: Object<fid_domain>,
    pub(super) fabric: Object<fid_fabric>,
    pub(super) offer: Offer,
    mr_mode: c_int,
    keys: KeyPool,
}

/// Dropping it closes it; [`Domain::release`] also frees its key.
pub(super) struct Registration {
    object: Object<fid_mr>,
    base: u64,
    own_key: Option<u64>,
}

impl Registration {
    pub(super) fn descriptor(&self) -> *mut c_void {
        // SAFETY: the registration is open.
        unsafe { (*self.object.as_ptr()).mem_desc }
    }

    pub(super) fn remote_key(&self) -> RemoteKey {
        // SAFETY: the registration is open.
        RemoteKey { key: unsafe { (*self.object.as_ptr()).key }, base: self.base }
    }
}

impl Domain {
    pub(super) fn open(offer: &Offer) -> Result<Self> {
        let start = getrandom::u64()
            .map_err(|cause| Error::new(ErrorKind::Fabric, format!("cannot draw a random key: {cause}")))?;
        // SAFETY: the offer is libfabric's own, and the order of our fields closes the domain first.
        let (fabric, object) = unsafe {
            let fabric = Object::open("fi_fabric", |out| {
                (offer.library().fi_fabric)(offer.info().fabric_attr, out, ptr::null_mut())
            })?;
            let parent = fabric.as_ptr();
            let open = (*(*parent).ops).domain;
            let object = Object::open("fi_domain", |out| open(parent, offer.as_ptr(), out, ptr::null_mut()))?;
            (fabric, object)
        };
        let attributes = offer.domain();
        let key_bytes = if attributes.mr_key_size == 0 { size_of::<u32>() } else { attributes.mr_key_size };
        let keys = KeyPool::new(key_bytes, start);
        Ok(Self { object, fabric, offer: offer.clone(), mr_mode: attributes.mr_mode, keys })
    }

    /// Whether even buffers that no peer names have to be registered.
    pub(super) fn needs_descriptors(&self) -> bool {
        self.mr_mode & sys::FI_MR_LOCAL != 0
    }

    /// Whether a registration serves one endpoint, and must be closed before it.
    pub(super) fn binds_to_endpoints(&self) -> bool {
        self.mr_mode & sys::FI_MR_ENDPOINT != 0
    }

    pub(super) fn provider_picks_keys(&self) -> bool {
        self.mr_mode & sys::FI_MR_PROV_KEY != 0
    }

    /// `port` is the endpoint that will use the range. It may be absent unless registrations are
    /// bound to endpoints.
    ///
    /// # Safety
    /// While the registration is open, the range must be fit for the remote access that is granted.
    pub(super) unsafe fn register(
        &mut self,
        start: *mut u8,
        len: usize,
        access: u64,
        port: Option<&Port>,
    ) -> Result<Registration> {
        let exhausted = || Error::new(ErrorKind::Limit, "every registration key of the provider is in use");
        let own_key = (!self.provider_picks_keys()).then(|| self.keys.take().ok_or_else(exhausted)).transpose()?;
        let range = libc::iovec { iov_base: start.cast(), iov_len: len };
        let attributes = sys::fi_mr_attr {
            mr_iov: &range,
            iov_count: 1,
            access,
            requested_key: own_key.unwrap_or(0),
            // SAFETY: zero is valid for every field, and means host memory.
            ..unsafe { mem::zeroed() }
        };
        let base = if self.mr_mode & sys::FI_MR_VIRT_ADDR != 0 { start.addr() as u64 } else { 0 };
        self.open_registration(&attributes, port).map(|object| Registration { object, base, own_key }).map_err(
            |cause| {
                own_key.inspect(|&key| self.keys.release(key));
                let limit =
                    getrlimit(Resource::Memlock).current.map_or("unlimited".into(), |n| format!("{} KiB", n >> 10));
                let message = format!("cannot register {len} bytes: {cause}; locked memory (ulimit -l) is {limit}");
                Error::new(ErrorKind::Fabric, message)
            },
        )
    }

    fn open_registration(&self, attributes: &sys::fi_mr_attr, port: Option<&Port>) -> Result<Object<fid_mr>> {
        // SAFETY: the domain is open, and outlives its registrations.
        let object = unsafe {
            let register = (*(*self.object.as_ptr()).mr).regattr;
            Object::open("fi_mr_regattr", |out| register(self.object.fid(), attributes, 0, out))?
        };
        if let Some(port) = port.filter(|_| self.binds_to_endpoints()) {
            object.bind("fi_mr_bind", port.fid(), 0)?;
            object.enable("fi_mr_enable")?;
        }
        Ok(object)
    }

    /// After an error the provider may still reach the memory.
    pub(super) fn release(&mut self, registration: Registration) -> Result<()> {
        registration.object.close()?;
        registration.own_key.inspect(|&key| self.keys.release(key));
        Ok(())
    }
}
