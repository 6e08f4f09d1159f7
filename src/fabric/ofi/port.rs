//! One open libfabric endpoint, and the calls that post work on it.

use std::ffi::{c_int, c_void};
use std::ptr;

use libfabric_sys::{self as sys, fi_addr_t, fid, fid_ep};

use super::domain::Domain;
use super::efa_close;
use super::features::Features;
use super::object::{Object, check, failure};
use super::offer::Offer;
use super::queue::Queue;
use super::vector::Vector;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{PIECES_MAX, Refusal};
use crate::wire::{Address, Piece, RemoteKey};

/// Local memory, as the provider takes it.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) start: *mut u8,
    pub(super) len: usize,
    /// Null unless the provider needs one.
    pub(super) descriptor: *mut c_void,
}

/// Work that ends with a completion.
#[derive(Clone, Copy)]
pub(super) enum Verb<'a> {
    Send {
        to: fi_addr_t,
    },
    Receive,
    SendTagged {
        to: fi_addr_t,
        tag: u64,
    },
    ReceiveTagged {
        tag: u64,
    },
    Write {
        to: fi_addr_t,
        target: RemoteKey,
        notice: Option<u64>,
    },
    /// A write of up to [`PIECES_MAX`] pieces, which lie within the span.
    Scatter {
        to: fi_addr_t,
        target: RemoteKey,
        notice: Option<u64>,
        pieces: &'a [Piece],
    },
    Read {
        from: fi_addr_t,
        source: RemoteKey,
    },
}

pub(super) struct Port {
    object: Object<fid_ep>,
    address: Address,
    features: Features,
}

impl Port {
    /// What the provider refuses of `wanted` is no error; [`Self::features`] has the rest.
    pub(super) fn open(domain: &Domain, vector: &Vector, queue: &Queue, wanted: Features) -> Result<Self> {
        let parent = domain.object.as_ptr();
        // SAFETY: the domain is open, and `Parts` drops its ports before all that they are bound to.
        let object = unsafe {
            let open = (*(*parent).ops).endpoint;
            Object::open("fi_endpoint", |out| open(parent, domain.offer.as_ptr(), out, ptr::null_mut()))?
        };
        object.bind("fi_ep_bind", vector.fid(), 0)?;
        object.bind("fi_ep_bind", queue.fid(), sys::FI_SEND | sys::FI_RECV)?;
        domain.events.iter().try_for_each(|events| object.bind("fi_ep_bind", events.fid(), 0))?;
        let features = wanted.request(&object, &domain.offer);
        object.enable("fi_enable")?;

        let (mut name, mut len) = ([0u8; Address::LEN_MAX], Address::LEN_MAX);
        // SAFETY: the endpoint is enabled, and `name` has room for `len` bytes.
        check("fi_getname", unsafe {
            ((*(*object.as_ptr()).cm).getname)(object.fid(), name.as_mut_ptr().cast(), &mut len)
        })?;
        let too_long = || Error::new(ErrorKind::Limit, format!("the provider's addresses are too long: {len} bytes"));
        Ok(Self { object, address: name.get(..len).and_then(Address::new).ok_or_else(too_long)?, features })
    }

    pub(super) fn features(&self) -> Features {
        self.features
    }

    /// One of the endpoint's size limits, if the provider states it.
    pub(super) fn size(&self, option: c_int) -> Option<usize> {
        self.object.get::<usize>(option)
    }

    /// One of the endpoint's boolean options, if the provider has it.
    pub(super) fn flag(&self, option: c_int) -> Option<bool> {
        self.object.get::<u8>(option).map(|value| value != 0)
    }

    pub(super) fn address(&self) -> Address {
        self.address
    }

    pub(super) fn fid(&self) -> *mut fid {
        self.object.fid()
    }

    /// Readies an `efa` endpoint for [`Self::close`], which must come next. Returns whether that will be prompt.
    pub(super) fn skip_wait(&self, offer: &Offer) -> bool {
        offer.is_efa_rdm() && efa_close::skip_wait(&self.object, &self.address, offer)
    }

    pub(super) fn close(self) -> Result<()> {
        self.object.close()
    }

    /// Sends a packet that the provider copies at once. There is no completion.
    ///
    /// # Safety
    /// `to` is in the address vector, and `packet` is within the inject limit.
    #[inline(always)]
    pub(super) unsafe fn inject(&self, to: fi_addr_t, packet: &[u8]) -> Result<(), Refusal> {
        let endpoint = self.object.as_ptr();
        // SAFETY: the endpoint is open, and the caller vouches for the rest.
        accepted("fi_inject", unsafe {
            ((*(*endpoint).msg).inject)(endpoint, packet.as_ptr().cast(), packet.len(), to)
        })
    }

    /// # Safety
    /// The endpoint has the capability for `verb`, whose destination is in the address vector.
    /// `span` and `context`, an `fi_context2`, are the provider's until the completion is read or
    /// the endpoint is closed.
    #[inline(always)]
    pub(super) unsafe fn post(&self, verb: Verb<'_>, span: Span, context: *mut c_void) -> Result<(), Refusal> {
        let (endpoint, anyone) = (self.object.as_ptr(), sys::FI_ADDR_UNSPEC);
        let (start, len, descriptor) = (span.start.cast::<c_void>(), span.len, span.descriptor);
        // SAFETY: the endpoint is open, and the caller vouches for the rest.
        let (call, status) = unsafe {
            let sys::fid_ep { msg, tagged, rma, .. } = *endpoint;
            match verb {
                Verb::Send { to } => ("fi_send", ((*msg).send)(endpoint, start, len, descriptor, to, context)),
                Verb::Receive => ("fi_recv", ((*msg).recv)(endpoint, start, len, descriptor, anyone, context)),
                Verb::SendTagged { to, tag } => {
                    ("fi_tsend", ((*tagged).send)(endpoint, start, len, descriptor, to, tag, context))
                }
                Verb::ReceiveTagged { tag } => {
                    ("fi_trecv", ((*tagged).recv)(endpoint, start, len, descriptor, anyone, tag, 0, context))
                }
                Verb::Read { from, source } => {
                    ("fi_read", ((*rma).read)(endpoint, start, len, descriptor, from, source.base, source.key, context))
                }
                Verb::Write { to, target, notice } => (
                    "fi_writemsg",
                    self.write::<1>(to, span, &[Piece { from: 0, to: 0, len }], target, notice, context),
                ),
                Verb::Scatter { to, target, notice, pieces } => {
                    ("fi_writemsg", self.write::<PIECES_MAX>(to, span, pieces, target, notice, context))
                }
            }
        };
        accepted(call, status)
    }

    /// # Safety
    /// As [`Self::post`], for at most `N` pieces.
    #[inline(always)]
    unsafe fn write<const N: usize>(
        &self,
        to: fi_addr_t,
        span: Span,
        pieces: &[Piece],
        target: RemoteKey,
        notice: Option<u64>,
        context: *mut c_void,
    ) -> isize {
        let (endpoint, mut descriptors) = (self.object.as_ptr(), [span.descriptor; N]);
        let all: [Piece; N] = std::array::from_fn(|at| pieces.get(at).copied().unwrap_or_default());
        let local = all.map(|it| libc::iovec { iov_base: span.start.wrapping_add(it.from).cast(), iov_len: it.len });
        let remote = all.map(|it| sys::fi_rma_iov {
            addr: target.base.wrapping_add(it.to as u64),
            len: it.len,
            key: target.key,
        });
        let message = sys::fi_msg_rma {
            msg_iov: local.as_ptr(),
            desc: descriptors.as_mut_ptr(),
            iov_count: pieces.len(),
            addr: to,
            rma_iov: remote.as_ptr(),
            rma_iov_count: pieces.len(),
            context,
            data: notice.unwrap_or(0),
        };
        let flag = if notice.is_some() { sys::FI_REMOTE_CQ_DATA } else { sys::FI_DELIVERY_COMPLETE };
        // SAFETY: the endpoint is open, and the caller vouches for the rest.
        unsafe { ((*(*endpoint).rma).writemsg)(endpoint, &message, sys::FI_COMPLETION | flag) }
    }
}

#[inline(always)]
fn accepted(call: &str, status: isize) -> Result<(), Refusal> {
    if status == 0 { Ok(()) } else { Err(refusal(call, -status as c_int)) }
}

#[cold]
fn refusal(call: &str, code: c_int) -> Refusal {
    if code == sys::FI_EAGAIN { Refusal::Again } else { Refusal::Failed(failure(call, code)) }
}
