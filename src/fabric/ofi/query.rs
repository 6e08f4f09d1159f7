//! Asks libfabric what a provider can do on this host.

use std::ffi::{CString, c_int};
use std::path::PathBuf;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Once};

use libfabric_sys::{self as sys, Library, fi_info};

use super::object::{check, failure};
use super::offer::Offer;
use super::quirks::Quirks;
use crate::config::{AvType, FabricOptions, Progress};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Kind;
use crate::variables;

/// To libfabric this is a fabric of the provider `efa`. Its rules differ so much that here it is a provider.
pub(super) const EFA_DIRECT: &str = "efa-direct";

/// libfabric hides a provider from a caller that asks for a newer API than the provider states, and in 1.22 and
/// 2.3 `cxi` states an older one than its library. These are tried after the library's own.
const CXI_OLDER_APIS: [u32; 2] = [2 << 16 | 2, 1 << 16 | 20];

/// What is asked of a provider besides packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Needs {
    pub(crate) write: bool,
    pub(crate) tagged: bool,
}

/// All that decides what `fi_getinfo` is asked.
#[derive(Clone, Copy)]
pub(super) struct Query {
    pub(super) needs: Needs,
    pub(super) quirks: Quirks,
    pub(super) options: FabricOptions,
    /// The vendor whose memory is wanted besides the host's.
    pub(super) accelerator: Kind,
    /// How many sends and receives an endpoint is to have room for. 0 leaves it to the provider.
    pub(super) depths: (usize, usize),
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
pub(super) struct InfoList {
    pub(super) library: &'static Library,
    head: NonNull<fi_info>,
}

impl Drop for InfoList {
    fn drop(&mut self) {
        // SAFETY: libfabric made the list, and no entry is borrowed any more.
        unsafe { (self.library.fi_freeinfo)(self.head.as_ptr()) }
    }
}

// SAFETY: the list is plain data that nothing writes once it has been returned.
unsafe impl Send for InfoList {}
// SAFETY: as above.
unsafe impl Sync for InfoList {}

/// The variable that turns off libfabric's cache of registrations for this kind of memory, if it has one.
pub(super) fn cache_switch(kind: Kind) -> Option<&'static str> {
    match kind {
        Kind::Cuda(_) => Some("FI_MR_CUDA_CACHE_MONITOR_ENABLED"),
        Kind::Rocm(_) => Some("FI_MR_ROCR_CACHE_MONITOR_ENABLED"),
        Kind::Host | Kind::Neuron(_) => None,
    }
}

/// The settings of the `tcp` provider that `net` has too, which is the one that multirail uses in 1.17.
const TCP_SETTINGS: [&str; 9] = [
    "IFACE",
    "PORT_LOW_RANGE",
    "PORT_HIGH_RANGE",
    "TX_SIZE",
    "RX_SIZE",
    "NODELAY",
    "STAGING_SBUF_SIZE",
    "PREFETCH_RBUF_SIZE",
    "ZEROCOPY_SIZE",
];

fn library() -> Result<&'static Library> {
    // libfabric reads its variables once. Setting them only before that keeps them true to what it does.
    static DEFAULTS: Once = Once::new();
    DEFAULTS.call_once(|| {
        if !sys::is_loaded() {
            let switches = [Kind::Cuda(0), Kind::Rocm(0)].into_iter().filter_map(cache_switch);
            switches.for_each(|name| _ = variables::set_default(name, "0"));
        }
        for name in TCP_SETTINGS {
            if let Ok(value) = std::env::var(format!("FI_TCP_{name}")) {
                variables::set_default(&format!("FI_NET_{name}"), &value);
            }
        }
    });
    sys::library().map_err(|cause| {
        let advice = "install it (libfabric1 on Debian and Ubuntu), or add its directory to LD_LIBRARY_PATH";
        Error::new(ErrorKind::Unavailable, format!("cannot load libfabric: {cause}; {advice}"))
    })
}

/// Loads libfabric, and gives its version as a person would write it.
pub(crate) fn release() -> Result<String> {
    library().map(|library| format!("{}.{}", library.version >> 16, library.version & 0xffff))
}

/// Loads libfabric, and gives the file that it came from.
pub(crate) fn location() -> Result<PathBuf> {
    library()?.path().ok_or_else(|| Error::new(ErrorKind::Unavailable, "the loader does not say where libfabric is"))
}

/// What the provider with exactly this name offers. Empty if it is absent or cannot meet `needs`.
pub(crate) fn offers(provider: &str, needs: Needs, quirks: Quirks, options: FabricOptions) -> Result<Vec<Offer>> {
    Query { needs, quirks, options, accelerator: Kind::Host, depths: (0, 0) }.ask(provider)
}

impl Query {
    pub(super) fn ask(self, provider: &str) -> Result<Vec<Offer>> {
        if self.quirks.verbs && self.needs.tagged {
            return Ok(Vec::new());
        }
        let newest = library()?.api_version;
        let older = CXI_OLDER_APIS.into_iter().filter(|&api| self.quirks.cxi && api < newest);
        // efa-direct takes FI_RX_CQ_DATA whenever it is offered, and that costs the notices. Only
        // its older NICs insist on it.
        let modes: &[u64] =
            if self.caps() & sys::FI_RMA != 0 { &[0, sys::FI_RX_CQ_DATA] } else { &[sys::FI_RX_CQ_DATA] };
        for api in [newest].into_iter().chain(older) {
            for &mode in modes {
                let offers = self.ask_with(provider, api, mode)?;
                if !offers.is_empty() {
                    return Ok(offers);
                }
            }
        }
        Ok(Vec::new())
    }

    fn caps(&self) -> u64 {
        let wanted = [
            (self.needs.write, sys::FI_RMA),
            (self.needs.tagged, sys::FI_TAGGED),
            // Fills and flushes are RMA reads.
            (self.accelerator != Kind::Host, sys::FI_HMEM | sys::FI_RMA),
            // Without FI_LOCAL_COMM beside it, efa reaches this host through the NIC too. Unlike the
            // endpoint option this works in 1.17, and early enough for the queue to have a descriptor.
            (self.quirks.efa, sys::FI_REMOTE_COMM),
        ];
        wanted.into_iter().filter(|&(wanted, _)| wanted).fold(sys::FI_MSG, |all, (_, caps)| all | caps)
    }

    fn ask_with(self, provider: &str, api: u32, mode: u64) -> Result<Vec<Offer>> {
        let library = library()?;
        let Ok(name) = CString::new(if provider == EFA_DIRECT { "efa" } else { provider }) else {
            return Ok(Vec::new());
        };
        // SAFETY: given null, `fi_dupinfo` allocates an empty entry.
        let head = NonNull::new(unsafe { (library.fi_dupinfo)(ptr::null()) });
        let hints = InfoList { library, head: head.ok_or_else(|| failure("fi_allocinfo", sys::FI_ENOMEM))? };
        let mut answer = ptr::null_mut();
        // SAFETY: the entry and its attributes are allocated, and ours alone. `fi_freeinfo` frees the name.
        let status = unsafe {
            let hints = &mut *hints.head.as_ptr();
            hints.caps = self.caps();
            hints.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2 | mode;
            ((*hints.tx_attr).size, (*hints.rx_attr).size) = self.depths;
            // `notices.rs` depends on it.
            let order = if self.quirks.verbs { sys::FI_ORDER_SAW } else { 0 };
            ((*hints.tx_attr).msg_order, (*hints.rx_attr).msg_order) = (order, order);
            (*hints.ep_attr).type_ = sys::FI_EP_RDM;
            (*hints.fabric_attr).prov_name = libc::strdup(name.as_ptr());
            self.describe_domain(&mut *hints.domain_attr);
            (library.fi_getinfo)(api, ptr::null(), ptr::null(), 0, hints, &mut answer)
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
            // SAFETY: as above.
            .map(|info| unsafe { Offer::new(list.clone(), info, self) })
            .filter(|offer| offer.provider().eq_ignore_ascii_case(provider))
            .filter(|offer| !self.needs.tagged || offer.has_wide_tags())
            .collect())
    }

    fn describe_domain(&self, domain: &mut sys::fi_domain_attr) {
        domain.threading = sys::FI_THREAD_DOMAIN;
        domain.data_progress = match self.options.progress {
            Progress::Manual => sys::FI_PROGRESS_MANUAL,
            Progress::Auto => sys::FI_PROGRESS_AUTO,
        };
        domain.control_progress = domain.data_progress;
        domain.av_type = self.options.av_type.code().unwrap_or_default();
        domain.resource_mgmt = sys::FI_RM_ENABLED;
        domain.mr_mode = sys::FI_MR_LOCAL | sys::FI_MR_ALLOCATED | sys::FI_MR_ENDPOINT;
        if !self.quirks.cxi {
            domain.mr_mode |= sys::FI_MR_PROV_KEY;
        }
        if !self.quirks.offsets_only {
            domain.mr_mode |= sys::FI_MR_VIRT_ADDR;
        }
        if self.accelerator != Kind::Host {
            domain.mr_mode |= sys::FI_MR_HMEM;
        }
    }
}
