//! A leaner [request slot](crate::slot), for a caller that only polls and wants only sizes.
//!
//! Each part has a word of its own, so a part that succeeds takes no lock and counts nothing down.
#![forbid(unsafe_code)]

use std::fmt;

use crate::error::{Error, Result};
use crate::slot::RequestId;
use crate::sync::atomic::{AtomicUsize, Ordering};
use crate::sync::{Arc, Mutex, lock};

/// The most buffers in one grouped receive.
pub(crate) const GROUP_MAX: usize = 8;

/// What a part's word holds in place of a size.
const OPEN: usize = usize::MAX;
const FAILED: usize = usize::MAX - 1;

struct Shared {
    sizes: [AtomicUsize; GROUP_MAX],
    error: Mutex<Option<Error>>,
}

/// The caller's side. It serves one request after another.
pub(crate) struct SizeSlot {
    shared: Arc<Shared>,
    parts: u8,
}

impl SizeSlot {
    pub(crate) fn new() -> Self {
        let sizes = std::array::from_fn(|_| AtomicUsize::new(0));
        Self { shared: Arc::new(Shared { sizes, error: Mutex::new(None) }), parts: 0 }
    }

    /// Starts a request with no parts. The one before must be done.
    #[inline(always)]
    pub(crate) fn clear(&mut self) {
        if self.sizes().any(|size| size >= FAILED) {
            assert!(self.is_done(), "a slot is reused with its request in flight");
            *lock(&self.shared.error) = None;
        }
        self.parts = 0;
    }

    /// Adds a part, of which there are at most [`GROUP_MAX`].
    #[inline]
    pub(crate) fn add(&mut self) -> SizePromise {
        self.shared.sizes[usize::from(self.parts)].store(OPEN, Ordering::Relaxed);
        self.parts += 1;
        SizePromise { shared: Some(self.shared.clone()), part: self.parts - 1, limit: u32::MAX }
    }

    #[inline]
    fn sizes(&self) -> impl Iterator<Item = usize> {
        self.shared.sizes[..usize::from(self.parts)].iter().map(|size| size.load(Ordering::Acquire))
    }

    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.sizes().all(|size| size != OPEN)
    }

    /// The size of each part, or the first error of any. Meaningful once done.
    #[inline(always)]
    pub(crate) fn read(&self) -> Result<impl Iterator<Item = usize>> {
        match self.sizes().any(|size| size == FAILED) {
            true => Err(lock(&self.shared.error).clone().expect("a part stores its error before it fails")),
            false => Ok(self.sizes()),
        }
    }
}

/// The actors' side of one part. Dropping it fails the request.
pub(crate) struct SizePromise {
    shared: Option<Arc<Shared>>,
    part: u8,
    /// The most that it reports. A C front moves less than 4 GiB in one buffer.
    limit: u32,
}

impl SizePromise {
    pub(crate) fn request(&self) -> RequestId {
        self.shared.as_ref().map_or(RequestId::NONE, RequestId::of)
    }

    pub(crate) fn part(&self) -> u8 {
        self.part
    }

    /// Has a later answer report at most `size`.
    #[inline]
    pub(crate) fn limit_to(&mut self, size: u64) {
        self.limit = size.try_into().unwrap_or(u32::MAX);
    }

    #[inline]
    pub(crate) fn answer(mut self, result: Result<usize>) {
        self.settle(result.map(|size| size.min(self.limit as usize)));
    }

    #[inline]
    fn settle(&mut self, result: Result<usize>) {
        let Some(shared) = self.shared.take() else { return };
        let size = result.unwrap_or_else(|error| {
            lock(&shared.error).get_or_insert(error);
            FAILED
        });
        shared.sizes[usize::from(self.part)].store(size, Ordering::Release);
    }
}

impl Drop for SizePromise {
    #[inline]
    fn drop(&mut self) {
        if self.shared.is_some() {
            self.settle(Err(Error::stopped()));
        }
    }
}

impl fmt::Debug for SizePromise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SizePromise").field("part", &self.part).finish()
    }
}

#[cfg(all(test, multirail_loom))]
mod loom_tests {
    use loom::cell::UnsafeCell;

    use super::*;

    fn wait(slot: &SizeSlot) -> Result<Vec<usize>> {
        while !slot.is_done() {
            loom::thread::yield_now();
        }
        slot.read().map(Iterator::collect)
    }

    #[test]
    fn a_caller_that_sees_it_done_sees_every_part_and_its_bytes() {
        loom::model(|| {
            let (mut slot, buffers) = (SizeSlot::new(), Arc::new([UnsafeCell::new(()), UnsafeCell::new(())]));
            for part in 0..2 {
                let (promise, buffers) = (slot.add(), buffers.clone());
                loom::thread::spawn(move || {
                    buffers[part].with_mut(|_| ());
                    promise.answer(Ok(7 + part));
                });
            }
            assert_eq!(wait(&slot).unwrap(), [7, 8]);
            buffers.iter().for_each(|buffer| buffer.with_mut(|_| ()));
        });
    }

    #[test]
    fn a_dropped_promise_fails_the_request_and_never_reaches_the_next() {
        loom::model(|| {
            let mut slot = SizeSlot::new();
            let (kept, dropped) = (slot.add(), slot.add());
            loom::thread::spawn(move || drop(dropped));
            kept.answer(Ok(1));
            assert_eq!(wait(&slot).unwrap_err().kind(), crate::ErrorKind::Stopped);
            slot.clear();
            let promises = [slot.add(), slot.add()];
            assert!(!slot.is_done());
            promises.into_iter().for_each(|promise| promise.answer(Err(Error::cancelled())));
            assert_eq!(wait(&slot).unwrap_err().kind(), crate::ErrorKind::Cancelled);
        });
    }
}
