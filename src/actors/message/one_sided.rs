//! What callers tell the one-sided communicator.

use std::sync::Arc;

use crate::memory::{Lease, Slice};
use crate::request::{Promise, RequestId, Slot};
use crate::wire::{GrantId, StreamId, Voucher};

/// What callers can tell the service.
#[derive(Debug)]
pub(crate) enum AccessMsg {
    /// `link` names the caller's handle on the token. Its transactions share a stream.
    Start {
        link: u64,
        to: Arc<Voucher>,
        transaction: Transaction,
    },
    /// The same, for a grant of the device at the other end of `stream`.
    StartBeside {
        link: u64,
        stream: StreamId,
        grant: GrantId,
        transaction: Transaction,
    },
    /// Starts no more of the request's pages.
    Cancel {
        link: u64,
        request: RequestId,
    },
    /// The link has no transaction left, and will get none.
    Unlink(u64),

    Grant(GrantId, Slice, Rights, Promise<()>),
    /// A grant to read and write, whose pages are named by their addresses, as a NIC's are.
    Expose(GrantId, Slice, Promise<()>),
    /// Answered once nothing touches the region.
    Revoke(GrantId, Promise<()>),
    TakeNotice(GrantId, Promise<u64>),
    /// Undoes a `TakeNotice` whose caller has gone.
    ReturnNotice(GrantId, Slot<u64>),

    /// Lets go of the memory without waiting for any peer: fails the links that use it, and revokes its grants.
    Evict(Arc<Lease>),
}

/// One piece of a one-sided transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page {
    pub(crate) local: usize,
    pub(crate) remote: usize,
    pub(crate) len: usize,
}

impl Page {
    /// `len` bytes, at offset `local` in the caller's region and `remote` in the granted one.
    pub fn new(local: usize, remote: usize, len: usize) -> Self {
        Self { local, remote, len }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Write,
    /// A write from memory that is not registered. Its pages fit any note.
    Inline,
    Read,
}

/// One request. Its pages lie within `buffer`.
#[derive(Debug)]
pub(crate) struct Transaction {
    pub(crate) verb: Verb,
    pub(crate) buffer: Slice,
    pub(crate) pages: std::vec::IntoIter<Page>,
    /// Sent once every page has landed.
    pub(crate) notice: Option<u64>,
    pub(crate) done: Promise<()>,
}

/// What the holder of a token may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rights {
    /// Only `read`.
    Read,
    /// Only `write` and `write_inline`.
    Write,
    /// All of them.
    ReadWrite,
}
