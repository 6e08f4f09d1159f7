//! One context: a group with endpoints of its own, and the requests that are open on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::api::{Group, Pattern, RawRequest, Reuse, Status};
use crate::error::{Error, Result};

/// How many requests each poll looks at. Any further one says when it is over, which costs it an allocation.
const POLLED_MAX: usize = 32;

/// The address of the shim's request. It is not used again before it has been reported.
pub(super) type Cookie = usize;

pub(super) struct Finished {
    pub(super) cookie: Cookie,
    pub(super) peer: u32,
    pub(super) result: Result<Status>,
}

struct Open {
    request: RawRequest,
    peer: u32,
    cookie: Cookie,
}

#[derive(Default)]
struct Requests {
    /// Oldest first.
    polled: Vec<Open>,
    waking: FxHashMap<Cookie, Open>,
}

pub(super) struct Context {
    /// A cancel looks here, so it cannot meet a request that is being reported.
    open: Mutex<Requests>,
    /// Whether there are any, for those who take no lock.
    is_busy: AtomicBool,
    /// Holds each of the `waking` at most once.
    done: (Sender<Cookie>, Receiver<Cookie>),
    pub(super) group: Group,
    pub(super) reuse: Reuse,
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
    pub(super) fn new(group: Group, reuse: Reuse) -> Self {
        Self {
            open: Mutex::default(),
            is_busy: AtomicBool::new(false),
            done: crossbeam_channel::unbounded(),
            group,
            reuse,
        }
    }

    /// Keeps `request` until [`Self::take_finished`] gives it.
    #[inline(always)]
    pub(super) fn watch(&self, request: RawRequest, peer: u32, cookie: Cookie) {
        let mut open = self.open.lock();
        if open.polled.len() == POLLED_MAX {
            self.stop_polling_oldest(&mut open);
        }
        open.polled.push(Open { request, peer, cookie });
        self.is_busy.store(true, Ordering::Relaxed);
    }

    /// The oldest may well stay open for the whole job.
    #[inline(never)]
    fn stop_polling_oldest(&self, open: &mut Requests) {
        for oldest in open.polled.drain(..POLLED_MAX / 2) {
            let waker = Waker::from(Arc::new(Notice { cookie: oldest.cookie, done: self.done.0.clone() }));
            if oldest.request.notify(&waker) {
                waker.wake();
            }
            open.waking.insert(oldest.cookie, oldest);
        }
    }

    /// Returns once the group has taken the cancel in. Unless a peer has a say, programs expect the
    /// very next test to show how it went.
    pub(super) fn cancel(&self, cookie: Cookie) -> Result<()> {
        let open = self.open.lock();
        open.waking
            .get(&cookie)
            .or(open.polled.iter().find(|it| it.cookie == cookie))
            .inspect(|it| it.request.cancel());
        drop(open);
        // The group answers its calls in order.
        self.group.probe_now(Pattern { context: 0, source: None, tag: None, peer: None }).map(drop)
    }

    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        !self.is_busy.load(Ordering::Relaxed)
    }

    /// The oldest request that is over, roughly.
    #[inline(always)]
    pub(super) fn take_finished(&self) -> Option<Finished> {
        (!self.is_idle()).then_some(())?;
        let Requests { polled, waking } = &mut *self.open.lock();
        let woken = if waking.is_empty() { None } else { self.take_woken(waking) };
        let Open { request, peer, cookie } =
            woken.or_else(|| polled.iter().position(|it| it.request.is_done()).map(|at| polled.remove(at)))?;
        self.is_busy.store(polled.len() + waking.len() > 0, Ordering::Relaxed);
        Some(Finished { cookie, peer, result: request.result().unwrap_or_else(|| Err(Error::stopped())) })
    }

    #[inline(never)]
    fn take_woken(&self, waking: &mut FxHashMap<Cookie, Open>) -> Option<Open> {
        waking.remove(&self.done.1.try_recv().ok()?)
    }
}
