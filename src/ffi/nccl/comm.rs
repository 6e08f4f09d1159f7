//! What NCCL holds as `sendComm`, `recvComm` and `request`.

use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError};

use once_cell::sync::OnceCell;

use super::flush::Flushing;
use super::neuron::Reaching;
use super::status::{Failure, Outcome};
use crate::api::{Device, GROUP_MAX, PeerMemory, Pending, Receiver, Sender};
use crate::error::{Error, ErrorKind, Result};

/// NCCL's own limit: 32 receives, each of which may take a whole group of sends.
const REQUESTS_MAX: usize = 32 * GROUP_MAX;

/// A flush cannot be refused for the moment, so flushes have as much room again.
const WITH_FLUSHES_MAX: usize = 2 * REQUESTS_MAX;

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
}

pub(super) struct Request {
    comm: *const Comm,
    /// `None` while the request is free.
    work: Option<Work>,
}

pub(super) enum Work {
    Transfer(Pending),
    Flush(Flushing),
    OneSided(Reaching),
}

impl Work {
    /// If it has succeeded, `report` gets each buffer and the bytes that it moved.
    #[inline]
    fn test(&mut self, end: &End, mut report: impl FnMut(usize, usize)) -> Option<Result<()>> {
        match self {
            Self::Transfer(pending) => pending.test(report),
            Self::Flush(flushing) => flushing.test(end),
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
    /// A broken connection fails every request with the same words, which are worth logging once.
    last_failure: Option<String>,
}

impl Comm {
    /// `Box::from_raw` closes it.
    pub(super) fn open(end: End) -> *mut Self {
        Box::into_raw(Box::new(Self { end, pool: Mutex::default(), peer_memory: OnceCell::new() }))
    }

    /// # Safety
    /// `comm` is NULL, or came from [`Self::open`] and stays open for `'a`.
    pub(super) unsafe fn from_raw<'a>(comm: *const Self) -> Outcome<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe { comm.as_ref() }.ok_or_else(|| Failure::null("comm"))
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

    /// Wraps what `post` starts in a request. NULL is back-pressure.
    pub(super) fn start(&self, post: impl FnOnce() -> Result<Option<Work>>) -> Outcome<*mut Request> {
        let mut pool = self.pool();
        if pool.in_use() >= REQUESTS_MAX {
            // The caller holds requests, and testing them makes the progress that a refusal owes.
            return Ok(ptr::null_mut());
        }
        let work = post().map_err(|error| pool.failure(error))?;
        Ok(work.map_or(ptr::null_mut(), |work| pool.hold(self, work)))
    }

    /// Never gives NULL, which for a flush would mean that it is done.
    pub(super) fn start_flush(&self, post: impl FnOnce() -> Flushing) -> Outcome<*mut Request> {
        let mut pool = self.pool();
        if pool.in_use() == WITH_FLUSHES_MAX {
            let message = format!("a comm takes {WITH_FLUSHES_MAX} receives and flushes that are not yet tested");
            return Err(Error::new(ErrorKind::Limit, message).into());
        }
        Ok(pool.hold(self, Work::Flush(post())))
    }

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
    /// If the request has succeeded, reports its sizes, frees it and returns true. One that has failed stays
    /// with the caller until the comm closes, and fails again if it is tested again.
    ///
    /// # Safety
    /// `request` came from [`Comm::start`] on a comm that is still open, and no other thread uses it.
    pub(super) unsafe fn test(request: NonNull<Self>, report: impl FnMut(usize, usize)) -> Outcome<bool> {
        // SAFETY: the caller's promise.
        let (comm, slot) = unsafe { (&*(*request.as_ptr()).comm, &mut (*request.as_ptr()).work) };
        let work = slot.as_mut().ok_or_else(|| Failure::usage("the request has already been reported done"))?;
        let Some(result) = work.test(&comm.end, report) else { return Ok(false) };
        result.map_err(|error| comm.pool().failure(error))?;
        *slot = None;
        comm.pool().free.push(request);
        Ok(true)
    }
}

impl Pool {
    fn in_use(&self) -> usize {
        self.all.len() - self.free.len()
    }

    fn hold(&mut self, comm: &Comm, work: Work) -> *mut Request {
        let request = self.free.pop().unwrap_or_else(|| self.grow(comm)).as_ptr();
        // SAFETY: the pool keeps the request alive, and nobody else uses a free one.
        unsafe { (*request).work = Some(work) };
        request
    }

    #[cold]
    fn grow(&mut self, comm: &Comm) -> NonNull<Request> {
        let request = NonNull::from(Box::leak(Box::new(Request { comm, work: None })));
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
