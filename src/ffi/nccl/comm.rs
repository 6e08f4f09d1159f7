//! What NCCL holds as `sendComm`, `recvComm` and `request`.

use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use once_cell::sync::OnceCell;

use super::abort::Countdown;
use super::flush::Flushing;
use super::neuron::Reaching;
use super::status::{Failure, Outcome};
use super::unflushed::{Span, Unflushed};
use crate::api::{Device, GROUP_MAX, JOBS_MAX, PeerMemory, Pending, Receiver, Sender};
use crate::error::{Error, ErrorKind, Result};

// NCCL's own limit is 32 receives, each of which may take a whole group of sends.
const _: () = assert!(JOBS_MAX >= 32 * GROUP_MAX);

/// A flush cannot be refused for the moment, so flushes have room of their own.
const FLUSHES_MAX: usize = 256;

pub(super) enum End {
    Send(Sender),
    Receive(Receiver),
}

/// One end of a connection, with its requests.
pub(super) struct Comm {
    pub(super) end: End,
    /// Only the data path takes this lock, and NCCL drives that from one thread. `regMr` and
    /// `deregMr`, which come from another, never do.
    pool: Mutex<Pool>,
    peer_memory: OnceCell<PeerMemory>,
    /// Set by the first failure on the data path.
    countdown: OnceCell<Option<Arc<Countdown>>>,
}

pub(super) struct Request {
    comm: *const Comm,
    pending: Pending,
    /// `None` while the request is free.
    work: Option<Work>,
    /// What it takes of the comm's room. A flush takes none.
    buffers: usize,
}

pub(super) enum Work {
    Transfer,
    /// A receive into accelerator memory: where each buffer starts, or 0 for one in host memory.
    DirectReceive([usize; GROUP_MAX]),
    Flush(Flushing),
    OneSided(Reaching),
}

impl Work {
    /// If it has succeeded, `report` gets each buffer and the bytes that it moved.
    #[inline]
    fn test(&mut self, pending: &Pending, mut report: impl FnMut(usize, usize)) -> Option<Result<()>> {
        match self {
            Self::Transfer | Self::DirectReceive(_) => pending.test(report),
            Self::Flush(flushing) => flushing.test(pending),
            Self::OneSided(reaching) => reaching.test().map(|result| result.map(|()| report(0, reaching.len))),
        }
    }
}

/// Grows to the most requests that the comm has had at once, and after that allocates nothing.
#[derive(Default)]
struct Pool {
    /// Boxes, kept as pointers because NCCL holds copies.
    all: Vec<NonNull<Request>>,
    free: Vec<NonNull<Request>>,
    /// Of the requests that are in use.
    buffers: usize,
    flushes: usize,
    unflushed: Unflushed,
    /// A broken connection fails every request with the same words, which are worth logging once.
    last_failure: Option<String>,
}

impl Comm {
    /// `Box::from_raw` closes it.
    pub(super) fn open(end: End) -> *mut Self {
        Box::into_raw(Box::new(Self {
            end,
            pool: Mutex::default(),
            peer_memory: OnceCell::new(),
            countdown: OnceCell::new(),
        }))
    }

    /// # Safety
    /// `comm` is NULL, or came from [`Self::open`] and stays open for `'a`.
    pub(super) unsafe fn from_raw<'a>(comm: *const Self) -> Outcome<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe { comm.as_ref() }.ok_or_else(|| Failure::null("comm"))
    }

    /// For a call on the data path that has failed.
    ///
    /// # Safety
    /// `comm` is NULL or open.
    pub(super) unsafe fn note_failure(comm: *const Self, cause: &str) {
        // SAFETY: the caller's promise.
        if let Some(comm) = unsafe { comm.as_ref() } {
            comm.countdown.get_or_init(|| Countdown::start(cause));
        }
    }

    pub(super) fn device(&self) -> &Device {
        match &self.end {
            End::Send(sender) => sender.device(),
            End::Receive(receiver) => receiver.device(),
        }
    }

    pub(super) fn peer_memory(&self) -> &PeerMemory {
        self.peer_memory.get_or_init(|| match &self.end {
            End::Send(sender) => PeerMemory::of_sender(sender),
            End::Receive(receiver) => PeerMemory::of_receiver(receiver),
        })
    }

    /// Wraps what `post` starts, on this many buffers, in a request. NULL is back-pressure.
    #[inline]
    pub(super) fn start(
        &self,
        buffers: usize,
        post: impl FnOnce(&mut Pending) -> Result<Work>,
    ) -> Outcome<*mut Request> {
        let mut pool = self.pool();
        if pool.buffers + buffers > JOBS_MAX {
            // The caller holds requests, and testing them makes the progress that a refusal owes.
            return Ok(ptr::null_mut());
        }
        pool.hold(self, buffers, post)
    }

    /// Never gives NULL, which for a flush would mean that it is done.
    pub(super) fn start_flush(&self, post: impl FnOnce(&mut Pending) -> Flushing) -> Outcome<*mut Request> {
        let mut pool = self.pool();
        if pool.flushes == FLUSHES_MAX {
            let message = format!("a comm takes {FLUSHES_MAX} flushes that are not yet tested");
            return Err(Error::new(ErrorKind::Limit, message).into());
        }
        pool.hold(self, 0, |pending| Ok(Work::Flush(post(pending))))
    }

    /// See [`Unflushed::take`].
    pub(super) fn take_unflushed(&self, named: &[Span], cover: impl FnMut(Span)) {
        self.pool().unflushed.take(named, cover);
    }

    #[inline]
    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        match &self.end {
            End::Send(sender) => sender.close_and_linger(),
            End::Receive(receiver) => receiver.close_and_linger(),
        }
    }
}

impl Request {
    /// # Safety
    /// `request` is NULL, or came from [`Comm::start`] on a comm that is still open.
    pub(super) unsafe fn comm(request: *const Self) -> *const Comm {
        // SAFETY: the caller's promise.
        unsafe { request.as_ref() }.map_or(ptr::null(), |request| request.comm)
    }

    /// If the request has succeeded, reports its sizes, frees it and returns true. One that has failed stays
    /// with the caller until the comm closes, and fails again if it is tested again.
    ///
    /// # Safety
    /// `request` came from [`Comm::start`] on a comm that is still open, and no other thread uses it.
    #[inline]
    pub(super) unsafe fn test(request: NonNull<Self>, report: impl FnMut(usize, usize)) -> Outcome<bool> {
        // SAFETY: the caller's promise.
        let Self { comm, pending, work: place, buffers } = unsafe { &mut *request.as_ptr() };
        // SAFETY: the same.
        let comm = unsafe { &**comm };
        let work = place.as_mut().ok_or_else(|| Failure::usage("the request has already been reported done"))?;
        let Some(result) = work.test(pending, report) else { return Ok(false) };
        result.map_err(|error| comm.pool().failure(error))?;
        let mut pool = comm.pool();
        if let Work::DirectReceive(starts) = work {
            let mut sizes = [0; GROUP_MAX];
            pending.test(|part, size| sizes[part] = size);
            pool.unflushed
                .note_receive(starts.iter().copied().zip(sizes).filter(|&(start, size)| start != 0 && size > 0));
        }
        *place = None;
        pool.buffers -= *buffers;
        pool.flushes -= usize::from(*buffers == 0);
        pool.free.push(request);
        Ok(true)
    }
}

impl Pool {
    #[inline]
    fn hold(
        &mut self,
        comm: &Comm,
        buffers: usize,
        post: impl FnOnce(&mut Pending) -> Result<Work>,
    ) -> Outcome<*mut Request> {
        let place = self.free.pop().unwrap_or_else(|| self.grow(comm));
        // SAFETY: the pool keeps the request alive, and nobody else uses a free one.
        let request = unsafe { &mut *place.as_ptr() };
        match post(&mut request.pending) {
            Ok(work) => (request.work, request.buffers) = (Some(work), buffers),
            Err(error) => {
                self.free.push(place);
                return Err(self.failure(error));
            }
        }
        self.buffers += buffers;
        self.flushes += usize::from(buffers == 0);
        Ok(place.as_ptr())
    }

    #[cold]
    fn grow(&mut self, comm: &Comm) -> NonNull<Request> {
        let pending = match &comm.end {
            End::Send(sender) => sender.pending(),
            End::Receive(receiver) => receiver.pending(),
        };
        let request = NonNull::from(Box::leak(Box::new(Request { comm, pending, work: None, buffers: 0 })));
        self.all.push(request);
        self.free.reserve(self.all.len());
        request
    }

    #[cold]
    fn failure(&mut self, error: Error) -> Failure {
        Failure::from(error).unless_repeated(&mut self.last_failure)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for request in self.all.drain(..) {
            // SAFETY: `grow` leaked it, and NCCL uses no request after closing its comm.
            drop(unsafe { Box::from_raw(request.as_ptr()) });
        }
    }
}
