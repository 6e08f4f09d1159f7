//! The primitives of the code that loom checks: loom's when it is checking, otherwise std's.

use std::sync::PoisonError;

#[cfg(all(test, multirail_loom))]
pub(crate) use loom::sync::{Arc, Mutex, MutexGuard, atomic};
#[cfg(not(all(test, multirail_loom)))]
pub(crate) use std::sync::{Arc, Mutex, MutexGuard, atomic};

/// Takes a lock even if a holder panicked: what these locks guard is whole between statements.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
