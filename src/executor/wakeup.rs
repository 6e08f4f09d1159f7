//! Waking a thread only if it sleeps, so that a busy one costs its senders no system call.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::sync::atomic::{AtomicBool, Ordering, fence};

/// The descriptors that one thread sleeps on: its rails', and that of the channels.
const SOURCES_MAX: usize = crate::wire::RAILS_MAX + 1;

/// A wake-up that is remembered until the sleeper has seen it.
pub(super) trait Notifier {
    fn notify(&self);
}

pub(super) struct Wakeup<C> {
    sleeping: AtomicBool,
    pub(super) notifier: C,
}

impl<C: Notifier> Wakeup<C> {
    pub(super) fn new(notifier: C) -> Self {
        Self { sleeping: AtomicBool::new(false), notifier }
    }

    /// Call after making work for the sleeper.
    pub(super) fn wake(&self) {
        // With the fence in `sleep_unless`: either it sees the work, or this sees it sleeping.
        fence(Ordering::SeqCst);
        self.wake_under_lock();
    }

    /// For work that is made under the lock that the sleeper held for [`Self::announce`], which stands in for the fence.
    #[inline]
    pub(super) fn wake_under_lock(&self) {
        if self.sleeping.load(Ordering::Relaxed) && self.sleeping.swap(false, Ordering::Relaxed) {
            self.notifier.notify();
        }
    }

    /// Also ends a wait on the notifier that was not announced.
    pub(super) fn wake_always(&self) {
        self.notifier.notify();
    }

    /// Comes before each [`Self::sleep_unless`].
    pub(super) fn announce(&self) {
        // Swaps, because loom does not order a plain store against another thread's swap.
        self.sleeping.swap(true, Ordering::Relaxed);
    }

    /// Runs `sleep`, which must end when the notifier is notified, unless there is work.
    pub(super) fn sleep_unless(&self, has_work: impl FnOnce() -> bool, sleep: impl FnOnce(&C)) {
        fence(Ordering::SeqCst);
        if !has_work() {
            sleep(&self.notifier);
        }
        self.sleeping.swap(false, Ordering::Relaxed);
    }
}

/// A notifier that can be waited for together with the rails' descriptors.
pub(super) struct EventFd(OwnedFd);

impl EventFd {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Returns when notified, when one of `others` is readable, on a signal, or after `limit`.
    ///
    /// # Safety
    /// `others` must stay open until it returns.
    pub(super) unsafe fn wait(&self, others: &[RawFd], limit: Option<Duration>) {
        let mut fds: [_; 1 + SOURCES_MAX] = std::array::from_fn(|_| PollFd::new(&self.0, PollFlags::IN));
        for (place, &fd) in fds[1..].iter_mut().zip(others) {
            // SAFETY: the caller keeps it open.
            *place = PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(fd) }, PollFlags::IN);
        }
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        // Whatever the outcome, the thread takes a turn and so finds out.
        _ = poll(&mut fds[..=others.len()], limit.as_ref());
        if !fds[0].revents().is_empty() {
            _ = rustix::io::read(&self.0, &mut [0; 8]);
        }
    }
}

impl Notifier for EventFd {
    fn notify(&self) {
        // It fails only if the count is already at its maximum, which wakes the sleeper too.
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

#[cfg(all(test, multirail_loom))]
mod loom_tests {
    use loom::sync::{Arc, Condvar, Mutex};

    use super::*;
    use crate::sync::atomic::AtomicUsize;

    #[derive(Default)]
    struct Latch(Mutex<bool>, Condvar);

    impl Notifier for Latch {
        fn notify(&self) {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }
    }

    impl Latch {
        fn wait(&self) {
            let mut notified = self.0.lock().unwrap();
            while !std::mem::take(&mut *notified) {
                notified = self.1.wait(notified).unwrap();
            }
        }
    }

    /// A lost wake-up shows as a deadlock.
    #[test]
    fn the_sleeper_never_misses_work() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(4);
        model.check(|| {
            let shared = Arc::new((Wakeup::new(Latch::default()), AtomicUsize::new(0)));
            for _ in 0..2 {
                let shared = shared.clone();
                loom::thread::spawn(move || {
                    shared.1.fetch_add(1, Ordering::Relaxed);
                    shared.0.wake();
                });
            }
            let (wakeup, work) = &*shared;
            let mut done = 0;
            while done < 2 {
                wakeup.announce();
                wakeup.sleep_unless(|| work.load(Ordering::Relaxed) > done, Latch::wait);
                done = work.load(Ordering::Relaxed);
            }
            assert_eq!(done, 2);
        });
    }

    #[test]
    fn the_sleeper_never_misses_work_that_is_made_under_its_lock() {
        loom::model(|| {
            let shared = Arc::new((Wakeup::new(Latch::default()), Mutex::new(false)));
            let other = shared.clone();
            loom::thread::spawn(move || {
                let mut work = other.1.lock().unwrap();
                *work = true;
                other.0.wake_under_lock();
            });
            loop {
                let work = shared.1.lock().unwrap();
                if *work {
                    break;
                }
                shared.0.announce();
                drop(work);
                shared.0.sleep_unless(|| false, Latch::wait);
            }
        });
    }
}
