//! Listeners and half-made connections.
//!
//! NCCL abandons both when it aborts, with no call to say so. They are therefore kept here, under
//! their context, and NCCL holds only ids: a stale or damaged id finds nothing.
//!
//! Before 2.27 it also abandons the connects that lose the race for a shared comm. The runtime frees
//! their streams when NCCL closes their listeners, and their entries here go with the comm that won.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use super::protocols::Choice;
use super::status::{Failure, Outcome};
use crate::api::{Condition, Handle, Listener, Offer};

/// Names a context, a listener, a half-made connection, or a window or request of a group. It crosses the ABI as a `void*`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub(super) struct Id(usize);

impl Id {
    /// NULL. Also the context of the versions that have none.
    pub(super) const NONE: Self = Self(0);

    /// An id that this process has never used.
    pub(super) fn fresh() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// An id for a connect. Its upper half is a checksum, so that no other handle or context can claim it.
    pub(super) fn for_attempt(context: Self, handle: &[u8; Handle::LEN]) -> Self {
        Self::fresh().sealed(context, handle)
    }

    pub(super) fn is_for_attempt(self, context: Self, handle: &[u8; Handle::LEN]) -> bool {
        self == self.sealed(context, handle)
    }

    fn sealed(self, context: Self, handle: &[u8; Handle::LEN]) -> Self {
        let serial = self.0 as u32;
        let mut sum = crc32fast::Hasher::new();
        // The handle ends in a CRC of its own, and every block that does so has the same CRC.
        sum.update(&handle[Handle::LEN - 4..]);
        sum.update(&context.0.to_le_bytes());
        sum.update(&serial.to_le_bytes());
        Self((sum.finalize() as usize) << 32 | serial as usize)
    }
}

/// A `connect` that NCCL will call again.
pub(super) struct Attempt {
    pub(super) offer: Offer,
    /// The thread that made the last call.
    pub(super) caller: ThreadId,
}

pub(super) static LISTENERS: Registry<Arc<Listener>> = Registry::new();
pub(super) static ATTEMPTS: Registry<Attempt> = Registry::new();
/// Each context's, under its own id.
pub(super) static CHOICES: Registry<Choice> = Registry::new();

/// What the peers of a context must agree with.
pub(super) fn condition(context: Id) -> Outcome<Condition> {
    CHOICES.get(context).map(Choice::condition).ok_or_else(|| Failure::argument("`ctx` is not an open context"))
}

/// Closes whatever `context` has left behind.
pub(super) fn reclaim(context: Id) {
    drop(ATTEMPTS.remove_all(|owner, _| owner == context));
    drop(LISTENERS.remove_all(|owner, _| owner == context));
    // That of the versions with no contexts is shared by all who have called `init`.
    if context != Id::NONE {
        CHOICES.remove(context);
    }
}

/// For when a sender closes. NCCL makes and closes a communicator's comms on one thread, and closes none until it
/// has stopped connecting. If another caller does go on with such a connect, that starts again.
pub(super) fn reclaim_attempts_of_this_thread() {
    let this = thread::current().id();
    drop(ATTEMPTS.remove_all(|_, attempt| attempt.caller == this));
}

/// Values by id, each with its context. A value leaves before it is used or dropped, so that the
/// lock is never held while the runtime works.
pub(super) struct Registry<T>(Mutex<BTreeMap<Id, (Id, T)>>);

impl<T> Registry<T> {
    const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub(super) fn insert(&self, id: Id, context: Id, value: T) {
        self.lock().insert(id, (context, value));
    }

    pub(super) fn get(&self, id: Id) -> Option<T>
    where
        T: Clone,
    {
        self.lock().get(&id).map(|(_, value)| value.clone())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lock().is_empty()
    }

    pub(super) fn remove(&self, id: Id) -> Option<T> {
        self.lock().remove(&id).map(|(_, value)| value)
    }

    /// `wanted` is given each value and its context.
    fn remove_all(&self, wanted: impl Fn(Id, &T) -> bool) -> Vec<T> {
        let mut entries = self.lock();
        let ids: Vec<Id> = entries.iter().filter(|(_, (owner, it))| wanted(*owner, it)).map(|(id, _)| *id).collect();
        ids.iter().filter_map(|id| entries.remove(id)).map(|(_, value)| value).collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<Id, (Id, T)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
