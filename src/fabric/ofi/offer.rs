//! One entry of `fi_getinfo`'s answer.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use libfabric_sys::{self as sys, Library, fi_info};

use super::features::Features;
use super::nic::Nic;
use super::object::text;
use super::port::Port;
use super::query::{EFA_DIRECT, InfoList, Query};
use crate::error::Result;
use crate::fabric::{Abilities, Endpoint, PIECES_MAX};
use crate::memory::{Kind, Vendor};
use crate::wire::{Address, PACKET_MAX, PACKET_MEDIUM};

pub(super) const TAG_BITS: u32 = 48;

/// One way to use one NIC.
#[derive(Clone)]
pub(crate) struct Offer {
    // Shared rather than copied: `fi_dupinfo` at our symbol version drops newer fields.
    list: Arc<InfoList>,
    info: NonNull<fi_info>,
    pub(super) query: Query,
    features: Arc<OnceLock<Features>>,
}

// SAFETY: `info` points into the list, which is plain data that nothing writes.
unsafe impl Send for Offer {}
// SAFETY: as above.
unsafe impl Sync for Offer {}

impl Offer {
    /// # Safety
    /// `info` is an entry of `list`.
    pub(super) unsafe fn new(list: Arc<InfoList>, info: NonNull<fi_info>, query: Query) -> Self {
        Self { list, info, query, features: Arc::default() }
    }

    /// The same NIC, also for the memory of `kind`'s vendor if the provider has that.
    ///
    /// It is asked for apart because a provider may be slower with it, or start the vendor's library.
    pub(crate) fn with_accelerator(&self, kind: Kind) -> Self {
        let query = Query { accelerator: kind, ..self.query };
        let wanted = kind != Kind::Host && query.quirks.offloads;
        let answer = wanted.then(|| self.ask_again(query)).flatten();
        answer.unwrap_or_else(|| Self { query, features: Arc::default(), ..self.clone() })
    }

    /// The same NIC, with queues no deeper than `endpoint` needs. `None` is the control endpoint.
    ///
    /// Only `efa` needs this. It pins 9 KB for each entry, over 100 MB an endpoint at its own depths.
    pub(super) fn sized_for(&self, endpoint: Option<Endpoint>) -> Self {
        let depths = match endpoint {
            // `shares.rs` divides the first of each pair among the peers.
            None => (768, 256),
            Some(Endpoint::Spare) => (128, 32),
            Some(Endpoint::Outbound) => (256, 32),
            Some(Endpoint::Inbound) => (128, 512),
        };
        let site_chose = ["FI_EFA_TX_SIZE", "FI_EFA_RX_SIZE"].iter().any(|name| std::env::var_os(name).is_some());
        // The query still names an accelerator that the provider has refused, and would be refused again.
        let accelerator = if self.info().caps & sys::FI_HMEM == 0 { Kind::Host } else { self.query.accelerator };
        let query = Query { depths, accelerator, ..self.query };
        let answer = (self.is_efa_rdm() && !site_chose).then(|| self.ask_again(query)).flatten();
        Self { features: self.features.clone(), query: self.query, ..answer.unwrap_or_else(|| self.clone()) }
    }

    /// What `query` is offered for this NIC.
    fn ask_again(&self, query: Query) -> Option<Self> {
        let identity = |offer: &Self| (offer.fabric_name(), offer.domain_name(), offer.info().addr_format, offer.ip());
        query.ask(&self.provider()).ok()?.into_iter().find(|offer| identity(offer) == identity(self))
    }

    /// What [`Self::open`] will provide, or fail for the lack of. It leaves nothing open.
    pub(crate) fn features(&self) -> Features {
        *self.features.get_or_init(|| Features::probe(self))
    }

    /// Opens the NIC. `subnet_mask` is passed on in [`Abilities`].
    pub(crate) fn open(&self, subnet_mask: Address) -> Result<Box<Nic>> {
        Ok(Box::new(Nic::new(self, subnet_mask)?))
    }

    /// `port` is any endpoint of this offer. Its limits may be lower than the offer's: on
    /// efa-direct `max_msg_size` is that of RMA, and a send has to fit one network packet.
    pub(super) fn abilities(&self, port: &Port, subnet_mask: Address) -> Abilities {
        let Query { needs, quirks, .. } = self.query;
        let limit = |used: bool, option| {
            let stated = used.then(|| port.size(option)).flatten().filter(|&size| size > 0);
            stated.unwrap_or(usize::MAX).min(self.endpoint().max_msg_size)
        };
        let has_immediate_data = self.domain().cq_data_size >= size_of::<u32>()
            && (self.info().mode | self.receiving().mode) & sys::FI_RX_CQ_DATA == 0;
        let write_notice = quirks.write_notice && (has_immediate_data || quirks.verbs);
        let packet_max = match (quirks.native_tcp, quirks.efa) {
            (true, _) => PACKET_MAX,
            (_, true) => PACKET_MEDIUM,
            _ => 16 << 10,
        };
        Abilities {
            packet_max: limit(true, sys::FI_OPT_MAX_MSG_SIZE).min(packet_max),
            costly_packets: quirks.native_tcp,
            operation_max: limit(needs.write, sys::FI_OPT_MAX_RMA_SIZE)
                .min(limit(needs.tagged, sys::FI_OPT_MAX_TAGGED_SIZE)),
            // Elsewhere a write of several pieces is several on the wire, and cannot carry a notice.
            pieces_max: if quirks.native_tcp {
                self.sending().iov_limit.min(self.sending().rma_iov_limit).clamp(1, PIECES_MAX)
            } else {
                1
            },
            write: needs.write,
            write_notice: needs.write && write_notice,
            wide_notice: quirks.verbs || self.domain().cq_data_size >= size_of::<u64>(),
            tagged: needs.tagged,
            accelerator: self.features().accelerator,
            known_writers: quirks.known_writers,
            // efa numbers the messages from each endpoint to each other, and delivers them in that order
            // whether or not order was asked for.
            lasting_loss: self.is_efa_rdm(),
            subnet_mask,
        }
    }

    /// Whether this is `efa`, which has protocols in software. efa-direct adds nothing to what the NIC does.
    pub(super) fn is_efa_rdm(&self) -> bool {
        self.query.quirks.efa && self.fabric_name() != EFA_DIRECT
    }

    pub(super) fn is_efa_before(&self, major: u32, minor: u32) -> bool {
        self.query.quirks.efa && self.release() < (major, minor)
    }

    /// libfabric's major and minor version.
    pub(super) fn release(&self) -> (u32, u32) {
        (self.library().version >> 16, self.library().version & 0xffff)
    }

    /// `domains.rs` says why.
    pub(super) fn has_domain_per_endpoint(&self) -> bool {
        self.is_efa_rdm() || self.query.quirks.verbs
    }

    /// In libfabric 1, `efa` allocates and frees accelerator memory whenever a domain opens, even one for host
    /// memory. Freeing waits for the kernel that waits for our data, so no domain may open while traffic moves.
    pub(super) fn domains_call_accelerator(&self) -> bool {
        self.is_efa_before(2, 0) && (self.query.accelerator != Kind::Host || Vendor::Cuda.is_in_use())
    }

    /// Whether a closed endpoint leaves its sends, and its peers that were not ready, in its domain's lists.
    pub(super) fn domain_lists_work(&self) -> bool {
        self.is_efa_before(2, 2) && self.release() >= (1, 22)
    }

    /// Whether the queues' descriptors turn readable when there is work, and only then.
    ///
    /// `fi_trywait` on `efa` neither arms nor clears one. efa-direct's stays silent before libfabric 2.5, and
    /// that of `cxi` stays ready before 2.1.
    pub(super) fn has_sound_descriptors(&self) -> bool {
        !(self.is_efa_rdm() || self.is_efa_before(2, 5) || self.query.quirks.cxi && self.release() < (2, 1))
    }

    /// How long an endpoint should have had no completion before it is closed.
    pub(super) fn quiet_before_close(&self) -> Duration {
        if self.query.quirks.verbs {
            // For a site that has turned the shared receive queue off. No ping is then likely to land during the close.
            Duration::from_millis(60)
        } else if self.is_efa_rdm() {
            // For the last packets to leave, since the close will not wait for them.
            Duration::from_millis(5)
        } else {
            Duration::ZERO
        }
    }

    pub(super) fn provider(&self) -> String {
        match self.fabric_name() {
            name if name == EFA_DIRECT => name,
            // SAFETY: libfabric fills in every entry's fabric attributes.
            _ => unsafe { text((*self.info().fabric_attr).prov_name) },
        }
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
        socket_address(bytes).map(|address| address.ip())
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

    pub(super) fn has_wide_tags(&self) -> bool {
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

/// Reads a `sockaddr_in` or `sockaddr_in6`.
pub(crate) fn socket_address(bytes: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?);
    match c_int::from(u16::from_ne_bytes(*bytes.first_chunk()?)) {
        libc::AF_INET => Some((*bytes.get(4..)?.first_chunk::<4>()?, port).into()),
        libc::AF_INET6 => {
            let (ip, scope) = (*bytes.get(8..)?.first_chunk::<16>()?, *bytes.get(24..)?.first_chunk()?);
            Some(SocketAddrV6::new(ip.into(), port, 0, u32::from_ne_bytes(scope)).into())
        }
        _ => None,
    }
}
