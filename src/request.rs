//! Requests: how an actor's answer gets back to the caller, for every front.
//!
//! A caller keeps the [`Slot`] and sends one [`Promise`] for each part of its request. The slot is
//! done when every promise has been kept or dropped, so no request is left waiting for nothing.
//!
//! A send or receive that succeeds while its caller polls takes no lock: its [`Status`] is a few atomic words.
#![forbid(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::task::Waker;

use crate::error::{Error, Result};
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, AtomicUsize};
use crate::sync::{Arc, Mutex, lock};

/// Describes a tagged message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it.
    pub source: u32,
    /// The tag that it was sent with.
    pub tag: i32,
    /// The bytes that reached the receive buffer. For a send or a probe, the same as `total`.
    pub len: usize,
    /// The length of the message. More than `len` if it was truncated.
    pub total: usize,
}

/// Set in a slot's state once its [`Answer`] holds something.
const HAS_ANSWER: usize = 1;
/// What each promise that is not yet kept adds to the state.
const PART: usize = 2;

#[derive(Default)]
struct Shared<T> {
    state: AtomicUsize,
    source: AtomicU32,
    tag: AtomicI32,
    len: AtomicUsize,
    total: AtomicUsize,
    /// For a receive: its message's place in line, should that have to go to another.
    number: AtomicU64,
    /// Where the actor keeps the request, so that a cancel need not search for it.
    place: AtomicUsize,
    answer: Mutex<Answer<T>>,
}

#[derive(Default)]
struct Answer<T> {
    value: T,
    error: Option<Error>,
    waker: Option<Waker>,
}

/// Tells requests apart for as long as their slots live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RequestId(usize);

/// The caller's side of a request.
pub(crate) struct Slot<T>(Arc<Shared<T>>);

impl<T> Clone for Slot<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Default> Slot<T> {
    /// A slot with no promises, and so done. Make all of them before looking at it.
    pub(crate) fn new() -> Self {
        Self(Arc::new(Shared::default()))
    }

    /// Starts another request, of one part. The one before must be done.
    #[inline(always)]
    pub(crate) fn restart(&mut self) -> Promise<T> {
        if self.0.state.load(Relaxed) != 0 {
            self.clear();
        }
        let shared = self.0.clone();
        shared.state.store(PART, Relaxed);
        Promise(Some(shared))
    }

    #[cold]
    fn clear(&self) {
        assert!(self.is_done(), "a slot is reused with its request in flight");
        *lock(&self.0.answer) = Answer::default();
    }

    /// A slot that starts out with this value.
    pub(crate) fn holding(value: T) -> Self {
        let slot = Self::new();
        slot.promise().keep(value);
        slot
    }
}

impl<T> Slot<T> {
    pub(crate) fn promise(&self) -> Promise<T> {
        self.0.state.fetch_add(PART, Relaxed);
        Promise(Some(self.0.clone()))
    }

    pub(crate) fn request(&self) -> RequestId {
        RequestId(Arc::as_ptr(&self.0).addr())
    }

    pub(crate) fn number(&self) -> u64 {
        self.0.number.load(Relaxed)
    }

    /// Gives it a number that is higher than any before it.
    #[inline]
    pub(crate) fn take_number(&self) {
        static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        self.0.number.store(NEXT.fetch_add(1, Relaxed), Relaxed);
    }

    /// The last that [`Promise::set_place`] was given, which may have been for an earlier request.
    pub(crate) fn place(&self) -> usize {
        self.0.place.load(Relaxed)
    }

    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.0.state.load(Acquire) < PART
    }

    /// Whether it is done, and holds no value, error or waker.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        self.0.state.load(Acquire) == 0
    }

    /// The `len` of its status, if it [is plain](Self::is_plain).
    #[inline(always)]
    pub(crate) fn plain_len(&self) -> Option<usize> {
        self.is_plain().then(|| self.0.len.load(Relaxed))
    }

    /// Like [`Self::is_done`], but if it is not, `waker` is woken when it is.
    pub(crate) fn is_done_or_wake(&self, waker: &Waker) -> bool {
        let mut answer = lock(&self.0.answer);
        let done = self.0.state.fetch_or(HAS_ANSWER, Acquire) < PART;
        if !done && !answer.waker.as_ref().is_some_and(|old| old.will_wake(waker)) {
            answer.waker = Some(waker.clone());
        }
        done
    }

    /// Reads the value, or gives the first error of any part. Meaningful once done.
    pub(crate) fn read<R>(&self, read: impl FnOnce(&mut T) -> R) -> Result<R> {
        let mut answer = lock(&self.0.answer);
        match &answer.error {
            Some(error) => Err(error.clone()),
            None => Ok(read(&mut answer.value)),
        }
    }

    /// What [`Promise::complete`] was given. Meaningful once done.
    #[inline(always)]
    pub(crate) fn status(&self) -> Result<Status> {
        let Shared { state, source, tag, len, total, .. } = &*self.0;
        if state.load(Acquire) != 0 {
            self.check()?;
        }
        let (len, total) = (len.load(Relaxed), total.load(Relaxed));
        Ok(Status { source: source.load(Relaxed), tag: tag.load(Relaxed), len, total })
    }

    #[cold]
    fn check(&self) -> Result<()> {
        self.read(|_| ())
    }
}

/// The actors' side of one part of a request. Dropping it fails the request.
pub(crate) struct Promise<T>(Option<Arc<Shared<T>>>);

impl<T> Promise<T> {
    /// A promise that nobody waits for.
    pub(crate) fn unheeded() -> Self {
        Self(None)
    }

    /// Leaves one that nobody waits for in its place.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Self {
        Self(self.0.take())
    }

    pub(crate) fn request(&self) -> RequestId {
        RequestId(self.0.as_ref().map_or(0, |shared| Arc::as_ptr(shared).addr()))
    }

    pub(crate) fn set_number(&self, number: u64) {
        self.0.iter().for_each(|shared| shared.number.store(number, Relaxed));
    }

    #[inline]
    pub(crate) fn set_place(&self, place: usize) {
        self.0.iter().for_each(|shared| shared.place.store(place, Relaxed));
    }

    /// Reads or changes the value, and leaves the request open.
    pub(crate) fn with_value<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let shared = self.0.as_ref()?;
        shared.state.fetch_or(HAS_ANSWER, Relaxed);
        Some(work(&mut lock(&shared.answer).value))
    }

    pub(crate) fn answer(self, result: Result<T>) {
        match result {
            Ok(value) => self.keep(value),
            Err(error) => self.fail(error),
        }
    }

    /// Another part of the same request.
    pub(crate) fn split(&self) -> Self {
        self.0.iter().for_each(|shared| _ = shared.state.fetch_add(PART, Relaxed));
        Self(self.0.clone())
    }

    /// Ends a send or a receive that has succeeded.
    #[inline(always)]
    pub(crate) fn complete(self, status: Status) {
        let Some(shared) = ManuallyDrop::new(self).0.take() else { return };
        shared.source.store(status.source, Relaxed);
        shared.tag.store(status.tag, Relaxed);
        shared.len.store(status.len, Relaxed);
        shared.total.store(status.total, Relaxed);
        if shared.state.compare_exchange(PART, 0, Release, Relaxed).is_err() {
            settle(&shared, |_| ());
        }
    }

    pub(crate) fn keep(self, value: T) {
        self.keep_with(|place| *place = value);
    }

    pub(crate) fn keep_with(mut self, write: impl FnOnce(&mut T)) {
        self.0.take().inspect(|shared| settle(shared, |answer| write(&mut answer.value)));
    }

    pub(crate) fn fail(mut self, error: Error) {
        self.0.take().inspect(|shared| settle(shared, |answer| _ = answer.error.get_or_insert(error)));
    }
}

/// Ends one part.
#[inline(never)]
fn settle<T>(shared: &Shared<T>, write: impl FnOnce(&mut Answer<T>)) {
    let mut answer = lock(&shared.answer);
    write(&mut answer);
    shared.state.fetch_or(HAS_ANSWER, Relaxed);
    // Under the lock, so that `is_done_or_wake` either sees this or has left its waker.
    let waker = if shared.state.fetch_sub(PART, AcqRel) < 2 * PART { answer.waker.take() } else { None };
    drop(answer);
    waker.into_iter().for_each(Waker::wake);
}

impl<T> Drop for Promise<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(shared) = &self.0 {
            settle(shared, |answer| _ = answer.error.get_or_insert_with(Error::stopped));
        }
    }
}

impl<T> fmt::Debug for Slot<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").field("done", &self.is_done()).finish()
    }
}

impl<T> fmt::Debug for Promise<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Promise")
    }
}

#[cfg(all(test, multirail_loom))]
mod loom_tests {
    use std::task::Poll;

    use loom::cell::UnsafeCell;

    use super::*;

    const STATUS: Status = Status { source: 1, tag: 2, len: 3, total: 4 };

    fn wait<T>(slot: &Slot<T>) {
        loom::future::block_on(std::future::poll_fn(|context| match slot.is_done_or_wake(context.waker()) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }));
    }

    #[test]
    fn an_awaiter_is_woken_and_sees_every_part() {
        loom::model(|| {
            let slot = Slot::<[u8; 2]>::new();
            for (part, promise) in [slot.promise(), slot.promise()].into_iter().enumerate() {
                loom::thread::spawn(move || promise.keep_with(|value| value[part] = 7));
            }
            wait(&slot);
            assert_eq!(slot.read(|value| *value).unwrap(), [7, 7]);
        });
    }

    #[test]
    fn a_caller_that_polls_or_awaits_sees_the_status_and_the_bytes() {
        for polls in [true, false] {
            loom::model(move || {
                let (mut slot, buffer) = (Slot::<()>::new(), Arc::new(UnsafeCell::new(())));
                let (promise, lent) = (slot.restart(), buffer.clone());
                loom::thread::spawn(move || {
                    lent.with_mut(|_| ());
                    promise.complete(STATUS);
                });
                while !slot.is_done() {
                    if polls { loom::thread::yield_now() } else { wait(&slot) }
                }
                assert_eq!(slot.status().unwrap(), STATUS);
                buffer.with_mut(|_| ());
            });
        }
    }

    #[test]
    fn a_dropped_promise_fails_the_request_and_never_reaches_the_next() {
        loom::model(|| {
            let mut slot = Slot::<()>::new();
            let dropped = slot.restart();
            loom::thread::spawn(move || drop(dropped));
            while !slot.is_done() {
                loom::thread::yield_now();
            }
            assert_eq!(slot.status().unwrap_err().kind(), crate::ErrorKind::Stopped);
            let next = slot.restart();
            loom::thread::spawn(move || next.complete(STATUS));
            wait(&slot);
            assert_eq!(slot.status().unwrap(), STATUS);
        });
    }
}
