//! What NCCL holds as `sendComm`, `recvComm` and `request`.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use once_cell::sync::OnceCell;
use parking_lot::{Mutex, MutexGuard};

use super::abort::{Countdown, Hidden};
use super::flush::Flushing;
use super::neuron::Reaching;
use super::profiler::Profile;
use super::status::{Failure, Outcome};
use super::unflushed::{Span, Unflushed};
use crate::api::{Device, GROUP_MAX, JOBS_MAX, PeerMemory, Pending, Receiver, Sender};
use crate::error::{Error, ErrorKind, Result};
use crate::hint::unlikely;
use crate::table::refill;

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
    /// For an end that sends, if NCCL has a profiler.
    pub(super) profile: Option<Mutex<Profile>>,
    /// Set by the first failure on the data path.
    countdown: OnceCell<Option<Arc<Countdown>>>,
}

pub(super) struct Request {
    comm: *const Comm,
    pending: Pending,
    /// `None` while the request is free.
    work: Option<Work>,
    /// Meaningful for [`Work::DirectReceive`].
    starts: Starts,
    /// What it takes of the comm's room. A flush takes none.
    buffers: usize,
    /// The next that is free, while this one is.
    next_free: Option<NonNull<Request>>,
}

/// Where each buffer of a receive starts, or 0 for one in host memory.
pub(super) type Starts = [usize; GROUP_MAX];

pub(super) enum Work {
    Transfer,
    /// A receive into accelerator memory.
    DirectReceive,
    /// A send, by the number that the comm's profile has for it.
    Profiled(u64),
    Flush(Flushing),
    OneSided(Reaching),
}

/// Grows to the most requests that the comm has had at once, and after that allocates nothing.
#[derive(Default)]
struct Pool {
    /// Boxes, kept as pointers because NCCL holds copies.
    all: Vec<NonNull<Request>>,
    /// The first of those that are not in use.
    free: Option<NonNull<Request>>,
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
            profile: matches!(end, End::Send(_)).then(Profile::if_wanted).flatten().map(Mutex::new),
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
            comm.countdown.get_or_init(|| Countdown::start(cause, Hidden::Transfer));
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
    #[inline(always)]
    pub(super) fn start(
        &self,
        buffers: usize,
        post: impl FnOnce(&mut Pending, &mut Starts) -> Result<Work>,
    ) -> Outcome<*mut Request> {
        let mut pool = self.pool();
        if unlikely(pool.buffers + buffers > JOBS_MAX) {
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
        pool.flushes += 1;
        pool.hold(self, 0, |pending, _| Ok(Work::Flush(post(pending))))
    }

    /// See [`Unflushed::take`].
    pub(super) fn take_unflushed(&self, named: &[Span], cover: impl FnMut(Span)) {
        self.pool().unflushed.take(named, cover);
    }

    #[inline(always)]
    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock()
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
    /// Stands for a send that has completed inside `isend`, with this size. No request has an odd address.
    #[inline(always)]
    pub(super) fn sent(size: usize) -> *mut Self {
        ptr::without_provenance_mut(size << 1 | 1)
    }

    /// The size, if `request` came from [`Self::sent`].
    #[inline(always)]
    pub(super) fn size_if_sent(request: *const Self) -> Option<usize> {
        (request.addr() & 1 == 1).then_some(request.addr() >> 1)
    }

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
    #[inline(always)]
    pub(super) unsafe fn test(request: NonNull<Self>, report: impl FnMut(usize, usize)) -> Outcome<bool> {
        // SAFETY: the caller's promise.
        let this = unsafe { &mut *request.as_ptr() };
        // SAFETY: the same.
        let comm = unsafe { &*this.comm };
        let result = match this.work {
            Some(Work::Transfer) => {
                this.pending.test(report).map(|result| result.map(|()| refill(&mut this.work, None)))
            }
            _ => this.test_other(comm, report)?,
        };
        let Some(result) = result else { return Ok(false) };
        let mut pool = comm.pool();
        result.map_err(|error| pool.failure(error))?;
        pool.buffers -= this.buffers;
        this.next_free = pool.free.replace(request);
        Ok(true)
    }

    /// Ends the work if it has succeeded.
    #[inline(never)]
    fn test_other(&mut self, comm: &Comm, mut report: impl FnMut(usize, usize)) -> Outcome<Option<Result<()>>> {
        let mut sizes = [0; GROUP_MAX];
        let result = match &mut self.work {
            None => return Err(Failure::usage("the request has already been reported done")),
            Some(Work::Transfer | Work::DirectReceive | Work::Profiled(_)) => self.pending.test(|part, size| {
                sizes[part] = size;
                report(part, size);
            }),
            Some(Work::Flush(flushing)) => flushing.test(&self.pending),
            Some(Work::OneSided(reaching)) => reaching.test().map(|result| result.map(|()| report(0, reaching.len))),
        };
        if let (Some(profile), &Some(Work::Profiled(send))) = (&comm.profile, &self.work) {
            // SAFETY: NCCL keeps the handles of a comm's open requests for as long as it tests any of them.
            unsafe { profile.lock().report(result.is_some().then_some(send)) };
        }
        match self.work.take_if(|_| matches!(result, Some(Ok(())))) {
            Some(Work::DirectReceive) => {
                let filled = self.starts.into_iter().zip(sizes).filter(|&(start, size)| start != 0 && size > 0);
                comm.pool().unflushed.note_receive(filled);
            }
            Some(Work::Flush(_)) => comm.pool().flushes -= 1,
            _ => {}
        }
        Ok(result)
    }
}

impl Pool {
    #[inline(always)]
    fn hold(
        &mut self,
        comm: &Comm,
        buffers: usize,
        post: impl FnOnce(&mut Pending, &mut Starts) -> Result<Work>,
    ) -> Outcome<*mut Request> {
        let place = self.free.unwrap_or_else(|| self.grow(comm));
        // SAFETY: the pool keeps the request alive, and nobody else uses a free one.
        let request = unsafe { &mut *place.as_ptr() };
        let work = post(&mut request.pending, &mut request.starts).map_err(|error| self.failure(error))?;
        refill(&mut request.work, Some(work));
        (request.buffers, self.free) = (buffers, request.next_free);
        self.buffers += buffers;
        Ok(place.as_ptr())
    }

    #[cold]
    fn grow(&mut self, comm: &Comm) -> NonNull<Request> {
        let pending = match &comm.end {
            End::Send(sender) => sender.pending(),
            End::Receive(receiver) => receiver.pending(),
        };
        let request = NonNull::from(Box::leak(Box::new(Request {
            comm,
            pending,
            work: None,
            starts: Starts::default(),
            buffers: 0,
            next_free: None,
        })));
        self.all.push(request);
        *self.free.insert(request)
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
