//! Listeners and half-made connections.
//!
//! NCCL abandons both when it aborts, with no call to say so. They are therefore kept here, under
//! their context, and NCCL holds only ids: a stale or damaged id finds nothing.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::api::{Handle, Listener, Request, Sender};

/// Names a context, a listener or a half-made connection. It crosses the ABI as a `void*`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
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
}

/// A `connect` that NCCL will call again.
pub(super) struct Attempt {
    /// What the handle said, so that an id in another handle cannot claim this connection.
    pub(super) handle: [u8; Handle::LEN],
    pub(super) connecting: Request<crate::Result<Sender>>,
}

pub(super) static LISTENERS: Registry<Arc<Listener>> = Registry::new();
pub(super) static ATTEMPTS: Registry<Attempt> = Registry::new();

/// Closes whatever `context` has left behind.
pub(super) fn reclaim(context: Id) {
    drop(ATTEMPTS.remove_context(context));
    drop(LISTENERS.remove_context(context));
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

    pub(super) fn remove_if(&self, id: Id, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let mut entries = self.lock();
        entries.get(&id).filter(|(_, value)| wanted(value))?;
        entries.remove(&id).map(|(_, value)| value)
    }

    fn remove_context(&self, context: Id) -> Vec<T> {
        let mut entries = self.lock();
        let ids: Vec<Id> = entries.iter().filter(|(_, (owner, _))| *owner == context).map(|(id, _)| *id).collect();
        ids.iter().filter_map(|id| entries.remove(id)).map(|(_, value)| value).collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<Id, (Id, T)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
