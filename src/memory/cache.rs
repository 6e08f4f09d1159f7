//! Finds the registration that a range already has.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

/// Registrations by start and length. Each dies with its last handle, so no memory monitor is needed.
///
/// Only equal ranges share. A part that shared a larger registration could outlive the rest of
/// that memory, and a fence registers all of it again.
pub(crate) struct Cache<T>(FxHashMap<(usize, usize), Weak<T>>);

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> Cache<T> {
    pub(crate) fn find(&self, start: usize, len: usize) -> Option<Arc<T>> {
        self.0.get(&(start, len))?.upgrade()
    }

    pub(crate) fn insert(&mut self, start: usize, len: usize, registration: &Arc<T>) {
        // Clearing out only when the table would grow keeps it in proportion to what is alive.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, registration| registration.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.insert((start, len), Arc::downgrade(registration));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_serves_its_own_range_and_dies_with_its_last_handle() {
        let (mut cache, registration) = (Cache::default(), Arc::new('a'));
        cache.insert(100, 50, &registration);
        (0..10_000).for_each(|start| cache.insert(1000 + start, 1, &Arc::new('b')));
        assert_eq!([cache.find(100, 50), cache.find(100, 49)], [Some(registration.clone()), None]);
        drop(registration);
        assert!(cache.find(100, 50).is_none() && cache.0.len() < 100);
    }
}
