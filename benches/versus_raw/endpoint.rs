//! One libfabric endpoint, set up as a program that cares only for speed would: one thread, manual progress, no wait
//! object, memory registered once.
//!
//! Nothing here closes on drop, because after a failure the process is about to end.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::IpAddr;
use std::ptr::{null, null_mut};
use std::{mem, slice};

use libfabric_sys::{self as sys, fi_addr_t, fi_cq_data_entry, fi_info, fid, fid_av, fid_cq, fid_domain, fid_ep};
use multirail::RailInfo;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::arena::Arena;

const ADDRESS_BYTES_MAX: usize = 256;

/// The table of tagged calls, as far as `fi_tinject`, which multirail itself has no use for.
#[repr(C)]
struct TaggedCalls {
    known: sys::fi_ops_tagged,
    _other_sends: [usize; 2],
    inject: unsafe extern "C" fn(*mut fid_ep, *const c_void, usize, fi_addr_t, u64) -> isize,
}

/// What the peer must know to reach an endpoint, and to write to its inbound arena.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Card {
    address: Vec<u8>,
    key: u64,
    base: u64,
}

pub(crate) struct Endpoint {
    endpoint: *mut fid_ep,
    queue: *mut fid_cq,
    vector: *mut fid_av,
    /// In the order of opening.
    objects: Vec<*mut fid>,
    outbound_descriptor: *mut c_void,
    inbound_descriptor: *mut c_void,
    peer: fi_addr_t,
    theirs: Card,
    pub(crate) card: Card,
    pub(crate) inject_max: usize,
}

impl Endpoint {
    /// Opens the NIC that multirail knows as `rail`.
    pub(crate) fn open(provider: &str, rail: &RailInfo, outbound: &Arena, inbound: &Arena) -> Result<Self> {
        let (library, info) = (sys::library()?, find(provider, rail)?);
        let mut objects = Vec::new();
        // SAFETY: each call has libfabric's signature, and is given only objects that were opened before it. Zeroed
        // attributes leave the choice to the provider. An arena is never unmapped.
        unsafe {
            let (attributes, none) = (*(*info).domain_attr, null_mut());
            let fabric = open(&mut objects, "fi_fabric", |out| (library.fi_fabric)((*info).fabric_attr, out, none))?;
            let domain = open(&mut objects, "fi_domain", |out| ((*(*fabric).ops).domain)(fabric, info, out, none))?;
            let calls = (*domain).ops;
            let mut wanted = sys::fi_av_attr { type_: attributes.av_type, ..mem::zeroed() };
            let vector = open(&mut objects, "fi_av_open", |out| ((*calls).av_open)(domain, &mut wanted, out, none))?;
            let mut wanted =
                sys::fi_cq_attr { format: sys::FI_CQ_FORMAT_DATA, wait_obj: sys::FI_WAIT_NONE, ..mem::zeroed() };
            let queue = open(&mut objects, "fi_cq_open", |out| ((*calls).cq_open)(domain, &mut wanted, out, none))?;
            let endpoint = open(&mut objects, "fi_endpoint", |out| ((*calls).endpoint)(domain, info, out, none))?;
            bind(endpoint.cast(), vector.cast(), 0)?;
            bind(endpoint.cast(), queue.cast(), sys::FI_SEND | sys::FI_RECV)?;
            enable(endpoint.cast())?;

            let (mut address, mut len) = (vec![0; ADDRESS_BYTES_MAX], ADDRESS_BYTES_MAX);
            check("fi_getname", ((*(*endpoint).cm).getname)(endpoint.cast(), address.as_mut_ptr().cast(), &mut len))?;
            address.truncate(len);

            let bound_to = (attributes.mr_mode & sys::FI_MR_ENDPOINT != 0).then_some(endpoint);
            let source = register(&mut objects, domain, bound_to, outbound, sys::FI_SEND | sys::FI_WRITE)?;
            let target = register(&mut objects, domain, bound_to, inbound, sys::FI_RECV | sys::FI_REMOTE_WRITE)?;
            let base = if attributes.mr_mode & sys::FI_MR_VIRT_ADDR != 0 { inbound.address(0, 0).addr() } else { 0 };
            Ok(Self {
                endpoint,
                queue,
                vector,
                objects,
                outbound_descriptor: source.mem_desc,
                inbound_descriptor: target.mem_desc,
                peer: sys::FI_ADDR_NOTAVAIL,
                theirs: Card::default(),
                card: Card { address, key: target.key, base: base as u64 },
                inject_max: (*(*info).tx_attr).inject_size,
            })
        }
    }

    pub(crate) fn meet(&mut self, theirs: Card) -> Result<()> {
        let address = theirs.address.as_ptr().cast();
        // SAFETY: the vector is open, and the address is one that the same provider gave.
        let inserted =
            unsafe { ((*(*self.vector).ops).insert)(self.vector, address, 1, &mut self.peer, 0, null_mut()) };
        self.theirs = theirs;
        if inserted == 1 { Ok(()) } else { Err("fi_av_insert refused the peer's address".into()) }
    }

    /// Has no completion. Like the other posts, it returns false when there is no room yet.
    ///
    /// # Safety
    ///
    /// `data` lies in the outbound arena, and is no longer than `inject_max`.
    pub(crate) unsafe fn inject(&self, data: libc::iovec, tag: u64) -> Result<bool> {
        // SAFETY: every release's table has this entry, and the caller vouches for the rest.
        posted("fi_tinject", unsafe {
            let inject = (*(*self.endpoint).tagged.cast::<TaggedCalls>()).inject;
            inject(self.endpoint, data.iov_base, data.iov_len, self.peer, tag)
        })
    }

    /// # Safety
    ///
    /// `data` lies in the outbound arena. `context` is an `fi_context2` that is left alone until the completion.
    pub(crate) unsafe fn send(&self, data: libc::iovec, tag: u64, context: *mut c_void) -> Result<bool> {
        // SAFETY: the endpoint is open, and the caller vouches for the rest.
        posted("fi_tsend", unsafe {
            let send = (*(*self.endpoint).tagged).send;
            send(self.endpoint, data.iov_base, data.iov_len, self.outbound_descriptor, self.peer, tag, context)
        })
    }

    /// # Safety
    ///
    /// As for [`Self::send`], but `room` lies in the inbound arena.
    pub(crate) unsafe fn receive(&self, room: libc::iovec, tag: u64, context: *mut c_void) -> Result<bool> {
        // SAFETY: the endpoint is open, and the caller vouches for the rest.
        posted("fi_trecv", unsafe {
            let (receive, anyone) = ((*(*self.endpoint).tagged).recv, sys::FI_ADDR_UNSPEC);
            receive(self.endpoint, room.iov_base, room.iov_len, self.inbound_descriptor, anyone, tag, 0, context)
        })
    }

    /// `fi_writedata` to `offset` in the peer's inbound arena. It completes once `data` may be used again.
    ///
    /// # Safety
    ///
    /// As for [`Self::send`].
    pub(crate) unsafe fn write(
        &self,
        data: libc::iovec,
        offset: usize,
        notice: u64,
        context: *mut c_void,
    ) -> Result<bool> {
        let mut descriptor = self.outbound_descriptor;
        let target =
            sys::fi_rma_iov { addr: self.theirs.base + offset as u64, len: data.iov_len, key: self.theirs.key };
        let message = sys::fi_msg_rma {
            msg_iov: &data,
            desc: &mut descriptor,
            iov_count: 1,
            addr: self.peer,
            rma_iov: &target,
            rma_iov_count: 1,
            context,
            data: notice,
        };
        // SAFETY: the endpoint is open, and the caller vouches for the rest.
        posted("fi_writemsg", unsafe {
            ((*(*self.endpoint).rma).writemsg)(self.endpoint, &message, sys::FI_COMPLETION | sys::FI_REMOTE_CQ_DATA)
        })
    }

    /// Makes progress, and returns the part of `room` that it has filled.
    pub(crate) fn poll<'a>(&self, room: &'a mut [fi_cq_data_entry]) -> Result<&'a [fi_cq_data_entry]> {
        // SAFETY: the queue is open with this format of entry. Zeroes are a valid error entry.
        unsafe {
            let calls = (*self.queue).ops;
            match ((*calls).read)(self.queue, room.as_mut_ptr().cast(), room.len()) as c_int {
                count @ 0.. => Ok(&room[..count as usize]),
                status if status == -sys::FI_EAGAIN => Ok(&[]),
                status => {
                    let mut entry = sys::fi_cq_err_entry { err: status, ..mem::zeroed() };
                    ((*calls).readerr)(self.queue, &mut entry, 0);
                    Err(failure("a raw transfer", entry.err).into())
                }
            }
        }
    }

    pub(crate) fn close(self) -> Result<()> {
        // SAFETY: each object is open, and those that were made from it have been closed.
        self.objects.iter().rev().try_for_each(|&object| check("fi_close", unsafe { ((*(*object).ops).close)(object) }))
    }
}

/// The answer of `fi_getinfo` is never freed, since some providers keep pointers into it.
fn find(provider: &str, rail: &RailInfo) -> Result<*mut fi_info> {
    let (library, name, mut entry) = (sys::library()?, CString::new(provider)?, null_mut());
    // SAFETY: given null, `fi_dupinfo` allocates an entry with all its attributes, and `fi_freeinfo` frees the name.
    // The entries of the answer have all their attributes too.
    unsafe {
        let hints = (library.fi_dupinfo)(null()).as_mut().ok_or("fi_allocinfo failed")?;
        hints.caps = sys::FI_TAGGED | sys::FI_RMA;
        hints.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2;
        (*hints.ep_attr).type_ = sys::FI_EP_RDM;
        (*hints.fabric_attr).prov_name = libc::strdup(name.as_ptr());
        let domain = &mut *hints.domain_attr;
        domain.threading = sys::FI_THREAD_DOMAIN;
        (domain.control_progress, domain.data_progress) = (sys::FI_PROGRESS_MANUAL, sys::FI_PROGRESS_MANUAL);
        domain.resource_mgmt = sys::FI_RM_ENABLED;
        domain.mr_mode =
            sys::FI_MR_LOCAL | sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY | sys::FI_MR_ENDPOINT;
        let status = (library.fi_getinfo)(library.api_version, null(), null(), 0, hints, &mut entry);
        (library.fi_freeinfo)(hints);
        check(&format!("asking {provider} for tagged messages and RMA"), status)?;
        while let Some(info) = entry.as_ref() {
            let named = |ours: &str, theirs: *const c_char| text(theirs).eq_ignore_ascii_case(ours);
            if named(provider, (*info.fabric_attr).prov_name)
                && named(&rail.name, (*info.domain_attr).name)
                && has_address(info, &rail.address)
            {
                return Ok(entry);
            }
            entry = info.next;
        }
    }
    Err(format!("{provider} does not offer tagged messages and RMA on {}", rail.name).into())
}

/// An interface has an entry for each of its IP addresses.
fn has_address(info: &fi_info, address: &str) -> bool {
    if !matches!(info.addr_format, sys::FI_SOCKADDR | sys::FI_SOCKADDR_IN | sys::FI_SOCKADDR_IN6)
        || info.src_addr.is_null()
    {
        return true;
    }
    // SAFETY: `src_addr` holds `src_addrlen` bytes.
    let socket = unsafe { slice::from_raw_parts(info.src_addr.cast::<u8>(), info.src_addrlen) };
    match address.parse() {
        Ok(IpAddr::V4(ip)) => socket.get(4..8) == Some(&ip.octets()),
        Ok(IpAddr::V6(ip)) => socket.get(8..24) == Some(&ip.octets()),
        Err(_) => true,
    }
}

fn open<T>(objects: &mut Vec<*mut fid>, call: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<*mut T> {
    let mut object = null_mut();
    check(call, open(&raw mut object))?;
    objects.push(object.cast());
    Ok(object)
}

/// # Safety
///
/// The domain and the endpoint are open.
unsafe fn register(
    objects: &mut Vec<*mut fid>,
    domain: *mut fid_domain,
    bound_to: Option<*mut fid_ep>,
    arena: &Arena,
    access: u64,
) -> Result<sys::fid_mr> {
    let range = libc::iovec { iov_base: arena.address(0, 0).cast(), iov_len: arena.len() };
    let requested_key = objects.len() as u64;
    // SAFETY: the caller vouches for the objects, an arena is never unmapped, and zeroes mean host memory.
    unsafe {
        let wanted = sys::fi_mr_attr { mr_iov: &range, iov_count: 1, access, requested_key, ..mem::zeroed() };
        let region = open(objects, "fi_mr_regattr", |out| ((*(*domain).mr).regattr)(domain.cast(), &wanted, 0, out))?;
        if let Some(endpoint) = bound_to {
            bind(region.cast(), endpoint.cast(), 0)?;
            enable(region.cast())?;
        }
        Ok(*region)
    }
}

/// # Safety
///
/// Both objects are open.
unsafe fn bind(object: *mut fid, other: *mut fid, flags: u64) -> Result<()> {
    // SAFETY: the caller vouches for them.
    check("fi_bind", unsafe { ((*(*object).ops).bind)(object, other, flags) })
}

/// # Safety
///
/// The object is open.
unsafe fn enable(object: *mut fid) -> Result<()> {
    // SAFETY: the caller vouches for it, and FI_ENABLE takes no argument.
    check("fi_enable", unsafe { ((*(*object).ops).control)(object, sys::FI_ENABLE, null_mut()) })
}

fn posted(call: &str, status: isize) -> Result<bool> {
    if status == -sys::FI_EAGAIN as isize { Ok(false) } else { check(call, status as c_int).map(|()| true) }
}

fn check(call: &str, status: c_int) -> Result<()> {
    if status < 0 { Err(failure(call, status).into()) } else { Ok(()) }
}

#[cold]
fn failure(what: &str, code: c_int) -> String {
    // SAFETY: `fi_strerror` gives a C string for any number.
    let reason = sys::library().map(|library| unsafe { text((library.fi_strerror)(code.abs())) });
    format!("{what} failed: {}", reason.unwrap_or_default())
}

/// # Safety
///
/// `string` is null or a C string.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller vouches for it.
    unsafe { string.as_ref().map(|_| CStr::from_ptr(string).to_string_lossy().into_owned()) }.unwrap_or_default()
}
