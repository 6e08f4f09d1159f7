//! Asks libfabric what a provider can do on this host.

use std::ffi::{CString, c_int};
use std::net::IpAddr;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use libfabric_sys::{self as sys, Library, fi_info};

use super::nic::Nic;
use super::object::{check, failure, text};
use crate::config::{AvType, FabricOptions, Progress};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Abilities, Fabric};
use crate::wire::{Address, PACKET_MAX};

pub(super) const TAG_BITS: u32 = 48;

/// What is asked of a provider besides packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Needs {
    pub(crate) write: bool,
    pub(crate) tagged: bool,
}

/// What a provider does not say about itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quirks {
    /// A write with immediate data works, even when either end closes under it.
    pub(crate) write_notice: bool,
    /// Given virtual addresses, a writer copies straight into the target process, and closing the
    /// target's endpoint does not stop it.
    pub(crate) offsets_only: bool,
    /// A queue cannot be slept on once one of its endpoints has closed.
    pub(crate) queue_per_endpoint: bool,
    /// Closing an endpoint whose TCP connections are still up can crash.
    pub(crate) hang_up_first: bool,
    /// This is the native tcp provider, in which the endpoints of a domain share one progress
    /// engine. Its faults are described where they are worked round.
    pub(crate) native_tcp: bool,
}

impl Quirks {
    /// Whether the provider may open and close its sockets on a thread of its own. The native tcp
    /// provider starts none for a domain that one thread at a time calls.
    pub(super) fn runs_alone(self, progress: Progress) -> bool {
        progress == Progress::Auto && !self.native_tcp
    }

    /// Hanging up needs the provider's sockets to hold still.
    pub(crate) fn allow(self, progress: Progress) -> bool {
        !(self.hang_up_first && self.runs_alone(progress))
    }
}

impl AvType {
    pub(super) fn code(self) -> Option<c_int> {
        match self {
            Self::Auto => None,
            Self::Map => Some(sys::FI_AV_MAP),
            Self::Table => Some(sys::FI_AV_TABLE),
        }
    }
}

/// A list that libfabric allocated.
struct InfoList {
    library: &'static Library,
    head: NonNull<fi_info>,
}

impl Drop for InfoList {
    fn drop(&mut self) {
        // SAFETY: libfabric made the list, and no entry is borrowed any more.
        unsafe { (self.library.fi_freeinfo)(self.head.as_ptr()) }
    }
}

/// One way to use one NIC: an entry of `fi_getinfo`'s answer.
#[derive(Clone)]
pub(crate) struct Offer {
    // Shared rather than copied: `fi_dupinfo` at our symbol version drops newer fields.
    list: Arc<InfoList>,
    info: NonNull<fi_info>,
    needs: Needs,
    pub(super) options: FabricOptions,
}

// SAFETY: the list is plain data that nothing writes once `offers` has returned it.
unsafe impl Send for InfoList {}
// SAFETY: as above.
unsafe impl Sync for InfoList {}
// SAFETY: `info` points into the list.
unsafe impl Send for Offer {}
// SAFETY: as above.
unsafe impl Sync for Offer {}

fn library() -> Result<&'static Library> {
    sys::library().map_err(|cause| {
        let advice = "install it (libfabric1 on Debian and Ubuntu), or add its directory to LD_LIBRARY_PATH";
        Error::new(ErrorKind::Unavailable, format!("cannot load libfabric: {cause}; {advice}"))
    })
}

/// Loads libfabric, and gives its version as a person would write it.
pub(crate) fn release() -> Result<String> {
    library().map(|library| format!("{}.{}", library.version >> 16, library.version & 0xffff))
}

/// What the provider with exactly this name offers. Empty if it is absent or cannot meet `needs`.
pub(crate) fn offers(provider: &str, needs: Needs, quirks: Quirks, options: FabricOptions) -> Result<Vec<Offer>> {
    let library = library()?;
    let Ok(name) = CString::new(provider) else { return Ok(Vec::new()) };
    // SAFETY: given null, `fi_dupinfo` allocates an empty entry.
    let head = NonNull::new(unsafe { (library.fi_dupinfo)(ptr::null()) });
    let hints = InfoList { library, head: head.ok_or_else(|| failure("fi_allocinfo", sys::FI_ENOMEM))? };
    let mut answer = ptr::null_mut();
    // SAFETY: the entry and its attributes are allocated, and ours alone. `fi_freeinfo` frees the name.
    let status = unsafe {
        let hints = &mut *hints.head.as_ptr();
        hints.caps =
            sys::FI_MSG | if needs.write { sys::FI_RMA } else { 0 } | if needs.tagged { sys::FI_TAGGED } else { 0 };
        hints.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2 | sys::FI_RX_CQ_DATA;
        (*hints.ep_attr).type_ = sys::FI_EP_RDM;
        (*hints.fabric_attr).prov_name = libc::strdup(name.as_ptr());
        let domain = &mut *hints.domain_attr;
        domain.threading = sys::FI_THREAD_DOMAIN;
        domain.data_progress = match options.progress {
            Progress::Manual => sys::FI_PROGRESS_MANUAL,
            Progress::Auto => sys::FI_PROGRESS_AUTO,
        };
        domain.control_progress = domain.data_progress;
        domain.av_type = options.av_type.code().unwrap_or_default();
        domain.resource_mgmt = sys::FI_RM_ENABLED;
        domain.mr_mode = sys::FI_MR_LOCAL | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY | sys::FI_MR_ENDPOINT;
        if !quirks.offsets_only {
            domain.mr_mode |= sys::FI_MR_VIRT_ADDR;
        }
        (library.fi_getinfo)(library.api_version, ptr::null(), ptr::null(), 0, hints, &mut answer)
    };
    if status != -sys::FI_ENODATA {
        check("fi_getinfo", status)?;
    }
    let Some(head) = NonNull::new(answer) else { return Ok(Vec::new()) };
    let list = Arc::new(InfoList { library, head });
    // SAFETY: each entry belongs to the list, which is alive.
    let entries = std::iter::successors(Some(head), |info| NonNull::new(unsafe { info.as_ref() }.next));
    // Asking for `tcp` also yields `tcp;ofi_rxm`, and the like.
    Ok(entries
        .map(|info| Offer { list: list.clone(), info, needs, options })
        .filter(|offer| offer.provider().eq_ignore_ascii_case(provider) && (!needs.tagged || offer.has_wide_tags()))
        .collect())
}

impl Offer {
    /// Opens the NIC. `subnet_mask` is passed on in [`Abilities`].
    pub(crate) fn open(&self, quirks: Quirks, subnet_mask: Address) -> Result<Box<dyn Fabric>> {
        let write_notice = quirks.write_notice
            && self.domain().cq_data_size >= size_of::<u32>()
            && (self.info().mode | self.receiving().mode) & sys::FI_RX_CQ_DATA == 0;
        let abilities = Abilities {
            packet_max: self.endpoint().max_msg_size.min(PACKET_MAX),
            operation_max: self.endpoint().max_msg_size,
            write: self.needs.write,
            write_notice: self.needs.write && write_notice,
            tagged: self.needs.tagged,
            accelerator: false,
            known_writers: false,
            subnet_mask,
        };
        Ok(Box::new(Nic::new(self, quirks, abilities)?))
    }

    fn provider(&self) -> String {
        // SAFETY: libfabric fills in every entry's fabric attributes.
        unsafe { text((*self.info().fabric_attr).prov_name) }
    }

    pub(crate) fn fabric_name(&self) -> String {
        // SAFETY: libfabric fills in every entry's fabric attributes.
        unsafe { text((*self.info().fabric_attr).name) }
    }

    /// The interface or device, such as `eth0` or `mlx5_0`.
    pub(crate) fn domain_name(&self) -> String {
        // SAFETY: the name is null or a C string.
        unsafe { text(self.domain().name) }
    }

    /// The local address, if the provider's addresses are IP socket addresses.
    pub(crate) fn ip(&self) -> Option<IpAddr> {
        let info = self.info();
        if !self.has_socket_addresses() || info.src_addr.is_null() {
            return None;
        }
        // SAFETY: `src_addr` holds `src_addrlen` bytes.
        let bytes = unsafe { std::slice::from_raw_parts(info.src_addr.cast::<u8>(), info.src_addrlen) };
        match c_int::from(u16::from_ne_bytes(*bytes.first_chunk()?)) {
            libc::AF_INET => Some(IpAddr::from(*bytes.get(4..)?.first_chunk::<4>()?)),
            libc::AF_INET6 => Some(IpAddr::from(*bytes.get(8..)?.first_chunk::<16>()?)),
            _ => None,
        }
    }

    /// The link's address as the provider prints it, and its speed in bits per second or 0.
    pub(crate) fn link(&self) -> Option<(String, u64)> {
        // SAFETY: each pointer is null or belongs to the entry.
        unsafe {
            let link = self.info().nic.as_ref()?.link_attr.as_ref()?;
            Some((text(link.address), link.speed as u64))
        }
    }

    /// The NIC's PCI address, as sysfs spells it.
    pub(crate) fn pci_address(&self) -> Option<String> {
        // SAFETY: each pointer is null or belongs to the entry.
        let bus = unsafe { self.info().nic.as_ref()?.bus_attr.as_ref()? };
        let sys::fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr;
        (bus.bus_type == sys::FI_BUS_PCI)
            .then(|| format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}"))
    }

    fn has_wide_tags(&self) -> bool {
        // A provider that states no format has 64 bits.
        let format = self.endpoint().mem_tag_format;
        format == 0 || format.ilog2() + 1 >= TAG_BITS
    }

    pub(super) fn has_socket_addresses(&self) -> bool {
        matches!(self.info().addr_format, sys::FI_SOCKADDR | sys::FI_SOCKADDR_IN | sys::FI_SOCKADDR_IN6)
    }

    pub(super) fn library(&self) -> &'static Library {
        self.list.library
    }

    /// For the calls that take a mutable entry, and only read it.
    pub(super) fn as_ptr(&self) -> *mut fi_info {
        self.info.as_ptr()
    }

    pub(super) fn info(&self) -> &fi_info {
        // SAFETY: `self.list` keeps the entry alive.
        unsafe { self.info.as_ref() }
    }

    pub(super) fn domain(&self) -> &sys::fi_domain_attr {
        // SAFETY: libfabric fills in every entry's attributes.
        unsafe { &*self.info().domain_attr }
    }

    fn endpoint(&self) -> &sys::fi_ep_attr {
        // SAFETY: libfabric fills in every entry's attributes.
        unsafe { &*self.info().ep_attr }
    }

    pub(super) fn sending(&self) -> &sys::fi_tx_attr {
        // SAFETY: libfabric fills in every entry's attributes.
        unsafe { &*self.info().tx_attr }
    }

    pub(super) fn receiving(&self) -> &sys::fi_rx_attr {
        // SAFETY: libfabric fills in every entry's attributes.
        unsafe { &*self.info().rx_attr }
    }
}
