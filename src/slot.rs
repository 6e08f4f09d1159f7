//! Request slots: how an actor's answer gets back to the caller.
//!
//! A caller keeps the [`Slot`] and sends one [`Promise`] for each part of its request. The slot is
//! done when every promise has been kept or dropped, so no request is left waiting for nothing.
#![forbid(unsafe_code)]

use std::fmt;
use std::task::Waker;

use crate::error::{Error, Result};
use crate::sync::atomic::{AtomicUsize, Ordering};
use crate::sync::{Arc, Mutex, lock};

struct Shared<T> {
    /// Promises not yet kept. Polling reads only this, so the lock is never contended by it.
    open: AtomicUsize,
    answer: Mutex<Answer<T>>,
}

struct Answer<T> {
    value: T,
    error: Option<Error>,
    waker: Option<Waker>,
    /// For a receive: its message's place in line, should that have to go to another.
    number: u64,
}

impl<T: Default> Default for Answer<T> {
    fn default() -> Self {
        Self { value: T::default(), error: None, waker: None, number: 0 }
    }
}

/// Tells requests apart for as long as their slots live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RequestId(usize);

impl RequestId {
    pub(crate) const NONE: Self = Self(0);

    pub(crate) fn of<T>(shared: &Arc<T>) -> Self {
        Self(Arc::as_ptr(shared).addr())
    }
}

/// The caller's side of a request.
pub(crate) struct Slot<T>(Arc<Shared<T>>);

impl<T: Default> Slot<T> {
    /// A slot with no promises, and so done. Make all of them before looking at it.
    pub(crate) fn new() -> Self {
        Self::numbered(0)
    }

    pub(crate) fn numbered(number: u64) -> Self {
        Self(Arc::new(Shared { open: AtomicUsize::new(0), answer: Mutex::new(Answer { number, ..Answer::default() }) }))
    }

    /// Empties the slot for another request. False if a promise still refers to it.
    pub(crate) fn recycle(&mut self) -> bool {
        let Some(shared) = Arc::get_mut(&mut self.0) else { return false };
        *lock(&shared.answer) = Answer::default();
        true
    }
}

impl<T> Slot<T> {
    pub(crate) fn promise(&self) -> Promise<T> {
        self.0.open.fetch_add(1, Ordering::Relaxed);
        Promise(Some(self.0.clone()))
    }

    pub(crate) fn request(&self) -> RequestId {
        RequestId::of(&self.0)
    }

    pub(crate) fn number(&self) -> u64 {
        lock(&self.0.answer).number
    }

    pub(crate) fn is_done(&self) -> bool {
        self.0.open.load(Ordering::Acquire) == 0
    }

    /// Like [`Self::is_done`], but if it is not, `waker` is woken when it is.
    pub(crate) fn is_done_or_wake(&self, waker: &Waker) -> bool {
        let mut answer = lock(&self.0.answer);
        let done = self.is_done();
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
}

/// The actors' side of one part of a request. Dropping it fails the request.
pub(crate) struct Promise<T>(Option<Arc<Shared<T>>>);

impl<T> Promise<T> {
    /// A promise that nobody waits for.
    pub(crate) fn unheeded() -> Self {
        Self(None)
    }

    pub(crate) fn request(&self) -> RequestId {
        self.0.as_ref().map_or(RequestId::NONE, RequestId::of)
    }

    pub(crate) fn set_number(&self, number: u64) {
        self.0.iter().for_each(|shared| lock(&shared.answer).number = number);
    }

    pub(crate) fn answer(self, result: Result<T>) {
        match result {
            Ok(value) => self.keep(value),
            Err(error) => self.fail(error),
        }
    }

    /// Another part of the same request.
    pub(crate) fn split(&self) -> Self {
        self.0.iter().for_each(|shared| _ = shared.open.fetch_add(1, Ordering::Relaxed));
        Self(self.0.clone())
    }

    pub(crate) fn keep(self, value: T) {
        self.keep_with(|place| *place = value);
    }

    pub(crate) fn keep_with(mut self, write: impl FnOnce(&mut T)) {
        self.settle(|answer| write(&mut answer.value));
    }

    pub(crate) fn fail(mut self, error: Error) {
        self.settle(|answer| _ = answer.error.get_or_insert(error));
    }

    fn settle(&mut self, write: impl FnOnce(&mut Answer<T>)) {
        let Some(shared) = self.0.take() else { return };
        let mut answer = lock(&shared.answer);
        write(&mut answer);
        // Under the lock, so that `is_done_or_wake` either sees this or has left its waker.
        let waker = if shared.open.fetch_sub(1, Ordering::AcqRel) == 1 { answer.waker.take() } else { None };
        drop(answer);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        self.settle(|answer| _ = answer.error.get_or_insert_with(Error::stopped));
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

    use super::*;

    #[test]
    fn an_awaiter_is_woken_and_sees_every_part() {
        loom::model(|| {
            let slot = Slot::<[u8; 2]>::new();
            for (part, promise) in [slot.promise(), slot.promise()].into_iter().enumerate() {
                loom::thread::spawn(move || promise.keep_with(|value| value[part] = 7));
            }
            loom::future::block_on(std::future::poll_fn(|context| match slot.is_done_or_wake(context.waker()) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }));
            assert_eq!(slot.read(|value| *value).unwrap(), [7, 7]);
        });
    }

    #[test]
    fn a_dropped_promise_fails_the_request_and_never_reaches_the_next() {
        loom::model(|| {
            let mut slot = Slot::<u8>::new();
            let (kept, dropped) = (slot.promise(), slot.promise());
            let other = loom::thread::spawn(move || drop(dropped));
            kept.keep(1);
            if slot.is_done() {
                assert_eq!(slot.read(|_| ()).unwrap_err().kind(), crate::ErrorKind::Stopped);
            }
            let recycled = slot.recycle();
            other.join().unwrap();
            assert_eq!(slot.read(|value| *value).ok(), recycled.then_some(0));
        });
    }
}
