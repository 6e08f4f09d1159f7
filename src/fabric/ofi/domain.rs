//! A NIC's domain, and registration within it.

use std::ffi::{c_int, c_void};
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::Mutex;

use libfabric_sys::{self as sys, fid_domain, fid_fabric, fid_mr};

use super::buffers::Pages;
use super::events::EventQueue;
use super::object::{Object, reason};
use super::offer::Offer;
use super::pinning;
use super::port::Port;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{DmaBuf, KeyPool, Kind};
use crate::wire::RemoteKey;

/// Everything that is made from a domain must be dropped before it.
pub(super) struct Domain {
    pub(super) object: Listed,
    /// Every endpoint is bound to it, where there is one.
    pub(super) events: Option<EventQueue>,
    pub(super) fabric: Object<fid_fabric>,
    pub(super) offer: Offer,
    mr_mode: c_int,
    keys: KeyPool,
}

/// Before libfabric 2.2, `efa` keeps all domains in one list that has no lock. So they open and close under this.
static LIST: Mutex<()> = Mutex::new(());

/// A domain that closes under [`LIST`].
pub(super) struct Listed(ManuallyDrop<Object<fid_domain>>);

impl Deref for Listed {
    type Target = Object<fid_domain>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let _held = LIST.lock();
        // SAFETY: nothing uses the field after this.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

/// Memory that is to be registered.
#[derive(Clone, Copy)]
pub(super) struct Extent<'a> {
    pub(super) start: *mut u8,
    pub(super) len: usize,
    pub(super) kind: Kind,
    pub(super) dmabuf: Option<&'a DmaBuf>,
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
            let _held = LIST.lock();
            let object = Object::open("fi_domain", |out| open(parent, offer.as_ptr(), out, ptr::null_mut()))?;
            (fabric, Listed(ManuallyDrop::new(object)))
        };
        // SAFETY: the order of our fields closes it before the fabric.
        let events = offer.query.quirks.efa.then(|| unsafe { EventQueue::open(&fabric) }).transpose()?;
        let attributes = offer.domain();
        let key_bytes = if attributes.mr_key_size == 0 { size_of::<u32>() } else { attributes.mr_key_size };
        let keys = KeyPool::new(key_bytes, start);
        Ok(Self { object, events, fabric, offer: offer.clone(), mr_mode: attributes.mr_mode, keys })
    }

    /// Whether memory of this kind can be registered.
    pub(super) fn reaches(&self, kind: Kind) -> bool {
        let vendor = mem::discriminant(&self.offer.query.accelerator);
        kind == Kind::Host || (self.offer.features().accelerator && mem::discriminant(&kind) == vendor)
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
        extent: Extent<'_>,
        access: u64,
        port: Option<&Port>,
    ) -> Result<Registration> {
        let exhausted = || Error::new(ErrorKind::Limit, "every registration key of the provider is in use");
        let own_key = (!self.provider_picks_keys()).then(|| self.keys.take().ok_or_else(exhausted)).transpose()?;
        let base = if self.mr_mode & sys::FI_MR_VIRT_ADDR != 0 { extent.start.addr() as u64 } else { 0 };
        // Providers ask CUDA about the range, and a rail's thread has no context of its own.
        let opened = extent.kind.with_context(|| self.open_registration(extent, access, own_key)).and_then(|object| {
            if let Some(port) = port.filter(|_| self.binds_to_endpoints()) {
                object.bind("fi_mr_bind", port.fid(), 0)?;
                object.enable("fi_mr_enable")?;
            }
            let registration = Registration { object, base, own_key };
            let remote = access & (sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE) != 0;
            if remote && registration.remote_key().key == sys::FI_KEY_NOTAVAIL {
                return Err(Error::new(ErrorKind::Fabric, "the provider gave no key"));
            }
            Ok(registration)
        });
        opened.map_err(|cause| {
            own_key.inspect(|&key| self.keys.release(key));
            let (len, name) = (extent.len, self.offer.domain_name());
            Error::new(cause.kind(), format!("cannot register {len} bytes on {name}: {cause}"))
        })
    }

    fn open_registration(&self, extent: Extent<'_>, access: u64, own_key: Option<u64>) -> Result<Object<fid_mr>> {
        let Extent { start, len, kind, dmabuf } = extent;
        let (iface, device) = match kind {
            Kind::Host => (sys::FI_HMEM_SYSTEM, 0),
            Kind::Cuda(device) => (sys::FI_HMEM_CUDA, device),
            Kind::Rocm(device) => (sys::FI_HMEM_ROCR, device),
            Kind::Neuron(device) => (sys::FI_HMEM_NEURON, device),
        };
        let range = libc::iovec { iov_base: start.cast(), iov_len: len };
        // A provider that takes no dmabuf has its own way to get at the address.
        let dmabuf = dmabuf.filter(|_| kind != Kind::Host && self.offer.features().dmabuf).map(|dmabuf| {
            // Peers address the memory as the base plus the offset.
            let base_addr = start.wrapping_sub(dmabuf.offset as usize).cast();
            sys::fi_mr_dmabuf { fd: dmabuf.fd.as_raw_fd(), offset: dmabuf.offset, len, base_addr }
        });
        let flags = if dmabuf.is_some() { sys::FI_MR_DMABUF } else { 0 }
            | if self.offer.query.quirks.verbs { sys::OFI_MR_NOCACHE } else { 0 };
        let attributes = sys::fi_mr_attr {
            // In C the two share a union.
            mr_iov: dmabuf.as_ref().map_or(&raw const range, |dmabuf| ptr::from_ref(dmabuf).cast()),
            iov_count: 1,
            access,
            requested_key: own_key.unwrap_or(0),
            iface,
            // The union's first four bytes are the number.
            device: u64::from_ne_bytes(std::array::from_fn(|at| *device.to_ne_bytes().get(at).unwrap_or(&0))),
            // SAFETY: zero is valid for every field.
            ..unsafe { mem::zeroed() }
        };
        let mut status = 0;
        // SAFETY: the domain is open, and outlives its registrations.
        let opened = unsafe {
            let register = (*(*self.object.as_ptr()).mr).regattr;
            Object::open("fi_mr_regattr", |out| {
                status = register(self.object.fid(), &attributes, flags, out);
                status
            })
        };
        opened.map_err(|_| {
            let advice = match (kind, dmabuf) {
                (Kind::Host, _) => pinning::limit_advice(status.saturating_abs(), len),
                (_, Some(_)) => format!("; it is a dmabuf of {kind:?}, which the NIC's driver has to support"),
                (_, None) => {
                    format!("; it is memory of {kind:?}, which needs the vendor's peer-memory module or dmabuf")
                }
            };
            let over_limit = kind == Kind::Host && !advice.is_empty();
            Error::new(if over_limit { ErrorKind::Limit } else { ErrorKind::Fabric }, reason(status) + &advice)
        })
    }

    /// Fails if the locked-memory limit leaves no room for `len` more bytes. Only trying tells, since the
    /// limit does not bind every process.
    pub(super) fn check_room_to_pin(&mut self, len: usize) -> Result<()> {
        if !pinning::is_limited() {
            return Ok(());
        }
        let pages = Pages::new(len)?;
        // SAFETY: no remote access is granted, and the registration closes before the pages go.
        let trial = unsafe { self.register(pages.extent(), sys::FI_RECV, None) }?;
        self.release(trial)
    }

    /// After an error the provider may still reach the memory.
    pub(super) fn release(&mut self, registration: Registration) -> Result<()> {
        registration.object.close()?;
        registration.own_key.inspect(|&key| self.keys.release(key));
        Ok(())
    }
}
