//! Registered ranges, and the right to use them.

use std::any::Any;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::{DmaBuf, Kind};
use crate::wire::RegionId;

/// Something that is kept only to be dropped at the right time.
type Held = Box<dyn Any + Send + Sync>;

/// A range that is registered with the rails as a whole.
#[derive(Debug)]
pub(crate) struct Memory {
    id: RegionId,
    start: usize,
    len: usize,
    kind: Kind,
    dmabuf: Option<DmaBuf>,
    owner: Option<Held>,
    /// It is an accelerator's that the rails cannot reach, and is not registered with them.
    pub(super) is_staged: bool,
    /// Peers have been allowed to write to it, so it may change while it is being sent.
    pub(super) open_to_peers: AtomicBool,
    /// For a registration that is kept between requests, the count of those that use it, or [`LAPSED`]. Otherwise 1.
    users: AtomicUsize,
}

/// The memory may have been freed, so its registration serves no further request.
const LAPSED: usize = usize::MAX;

impl Memory {
    /// Describes the caller's memory. Nothing may touch it without a [`Lease`].
    pub(crate) fn foreign(id: RegionId, start: *mut u8, len: usize) -> Arc<Self> {
        Self::foreign_on(Kind::Host, None, id, start, len)
    }

    /// The same, for memory that may be an accelerator's.
    pub(crate) fn foreign_on(
        kind: Kind,
        dmabuf: Option<DmaBuf>,
        id: RegionId,
        start: *mut u8,
        len: usize,
    ) -> Arc<Self> {
        Self::new(id, start, len, kind, dmabuf, None)
    }

    fn new(
        id: RegionId,
        start: *mut u8,
        len: usize,
        kind: Kind,
        dmabuf: Option<DmaBuf>,
        owner: Option<Held>,
    ) -> Arc<Self> {
        let open_to_peers = AtomicBool::new(false);
        Arc::new(Self {
            id,
            start: start.expose_provenance(),
            len,
            kind,
            dmabuf,
            owner,
            is_staged: false,
            open_to_peers,
            users: AtomicUsize::new(1),
        })
    }

    /// A lease on all of it, for the simulated fabric, which reaches memory as a NIC does: by key.
    #[cfg(all(any(test, fuzzing), not(multirail_loom)))]
    pub(crate) fn lease(self: &Arc<Self>) -> Arc<Lease> {
        assert!(self.is_owned(), "only memory that it keeps alive is safe to reach");
        Lease::of(self.clone(), self.start, self.len, None)
    }

    /// Describes memory that lasts as long as `owner`.
    pub(crate) fn held(id: RegionId, start: *mut u8, len: usize, owner: Held) -> Arc<Self> {
        Self::new(id, start, len, Kind::Host, None, Some(owner))
    }

    /// Describes accelerator memory. With an `owner`, it lasts as long as that.
    pub(crate) fn on_accelerator(
        kind: Kind,
        is_staged: bool,
        id: RegionId,
        start: *mut u8,
        len: usize,
        owner: Option<Held>,
    ) -> Arc<Self> {
        let (start, open_to_peers) = (start.expose_provenance(), AtomicBool::new(false));
        Arc::new(Self {
            id,
            start,
            len,
            kind,
            dmabuf: None,
            owner,
            is_staged,
            open_to_peers,
            users: AtomicUsize::new(1),
        })
    }

    /// Counts one more request. False if the registration has lapsed.
    pub(crate) fn add_user(&self) -> bool {
        self.users.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |users| users.checked_add(1)).is_ok()
    }

    /// With no user left, its owner may free the memory although it is registered.
    pub(crate) fn remove_user(&self) {
        self.users.fetch_sub(1, Ordering::Relaxed);
    }

    /// Rules out further requests, unless one uses it now. Returns whether it has.
    pub(crate) fn lapse(&self) -> bool {
        let before = self.users.compare_exchange(0, LAPSED, Ordering::Relaxed, Ordering::Relaxed);
        matches!(before, Ok(_) | Err(LAPSED))
    }

    pub(crate) fn is_owned(&self) -> bool {
        self.owner.is_some()
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn dmabuf(&self) -> Option<&DmaBuf> {
        self.dmabuf.as_ref()
    }

    pub(crate) fn id(&self) -> RegionId {
        self.id
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

/// One holder's right to use part of a [`Memory`]. Several may share a cached registration.
#[derive(Debug)]
pub(crate) struct Lease {
    memory: Arc<Memory>,
    start: usize,
    len: usize,
    /// As its memory says. The data path asks often.
    is_on_accelerator: bool,
    _registration: Option<Held>,
}

impl Lease {
    fn of(memory: Arc<Memory>, start: usize, len: usize, registration: Option<Held>) -> Arc<Self> {
        Arc::new(Self { is_on_accelerator: memory.kind != Kind::Host, memory, start, len, _registration: registration })
    }

    /// `registration` is dropped with the last slice.
    ///
    /// # Safety
    /// The range must stay valid for as long as a slice of the lease exists, and writable if it is
    /// received into. Unless it is [open to peers](super::Slice::open_to_peers), nothing else may write a part that is
    /// being sent, or touch one that is being received into.
    pub(crate) unsafe fn new(memory: Arc<Memory>, start: *mut u8, len: usize, registration: Option<Held>) -> Arc<Self> {
        let start = start.expose_provenance();
        assert!(start >= memory.start && len <= memory.len && start - memory.start <= memory.len - len);
        Self::of(memory, start, len, registration)
    }

    /// A lease on `bytes`, which are freed once the lease and every rail have let go.
    pub(crate) fn owned(id: RegionId, bytes: Vec<u8>) -> Arc<Self> {
        Self::owned_as(Kind::Host, id, bytes)
    }

    /// The simulation has host memory stand in for an accelerator's.
    pub(crate) fn owned_as(kind: Kind, id: RegionId, mut bytes: Vec<u8>) -> Arc<Self> {
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        let memory = Memory::new(id, start, len, kind, None, Some(Box::new(bytes)));
        Self::of(memory, start.addr(), len, None)
    }

    pub(crate) fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    pub(crate) fn start(&self) -> usize {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_on_accelerator(&self) -> bool {
        self.is_on_accelerator
    }
}
