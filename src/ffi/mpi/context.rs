//! One context: a group with endpoints of its own, and the requests that are open on it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use crossbeam_channel::{Receiver, Sender};
use rustc_hash::FxHashMap;

use crate::api::{Group, Pattern, RawRequest, Status};
use crate::error::{Error, Result};

/// The address of the shim's request. It is not used again before it has been reported.
pub(super) type Cookie = usize;

pub(super) struct Finished {
    pub(super) cookie: Cookie,
    pub(super) peer: u32,
    pub(super) result: Result<Status>,
}

pub(super) struct Context {
    /// Each with its peer. A cancel looks here, so it cannot meet a request that is being reported.
    open: Mutex<FxHashMap<Cookie, (RawRequest, u32)>>,
    /// The size of `open`, for those who need no lock.
    open_count: AtomicUsize,
    /// Holds each open request at most once.
    done: (Sender<Cookie>, Receiver<Cookie>),
    pub(super) group: Group,
}

/// Any thread may finish a request, but only one that is inside MPI may tell Open MPI so.
struct Notice {
    cookie: Cookie,
    done: Sender<Cookie>,
}

impl Wake for Notice {
    fn wake(self: Arc<Self>) {
        // It fails only when the context is gone.
        _ = self.done.send(self.cookie);
    }
}

impl Context {
    pub(super) fn new(group: Group) -> Self {
        Self { open: Mutex::default(), open_count: AtomicUsize::new(0), done: crossbeam_channel::unbounded(), group }
    }

    /// Keeps `request` until [`Self::take_finished`] gives it.
    pub(super) fn watch(&self, request: RawRequest, peer: u32, cookie: Cookie) {
        let waker = Waker::from(Arc::new(Notice { cookie, done: self.done.0.clone() }));
        let mut open = self.lock();
        if request.notify(&waker) {
            waker.wake();
        }
        open.insert(cookie, (request, peer));
        self.open_count.store(open.len(), Ordering::Relaxed);
    }

    /// Returns once the group has taken the cancel in. Unless a peer has a say, programs expect the
    /// very next test to show how it went.
    pub(super) fn cancel(&self, cookie: Cookie) -> Result<()> {
        if let Some((request, _)) = self.lock().get(&cookie) {
            request.cancel();
        }
        // The group answers its calls in order, and no communicator has this id.
        self.group.probe_now(Pattern { context: u64::MAX, source: None, tag: None, peer: None }).map(drop)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.open_count.load(Ordering::Relaxed) == 0
    }

    pub(super) fn take_finished(&self) -> Option<Finished> {
        let cookie = self.done.1.try_recv().ok()?;
        let mut open = self.lock();
        let (request, peer) = open.remove(&cookie)?;
        self.open_count.store(open.len(), Ordering::Relaxed);
        drop(open);
        Some(Finished { cookie, peer, result: request.result().unwrap_or_else(|| Err(Error::stopped())) })
    }

    fn lock(&self) -> MutexGuard<'_, FxHashMap<Cookie, (RawRequest, u32)>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
