//! Finds a registration that already covers a range.

use std::collections::BTreeMap;

/// The ranges of live handles, each with its registration.
///
/// It lists handles rather than registrations. One that outlives its first handle may cover memory
/// that has since been unmapped, and only a live handle vouches for a range. So no entry goes
/// stale, and no memory monitor is needed.
pub(crate) struct Cache<T> {
    /// From start and serial number to end.
    entries: BTreeMap<CacheKey, (usize, T)>,
    serial: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CacheKey(usize, u64);

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), serial: 0 }
    }
}

impl<T> Cache<T> {
    /// How many of the nearest ranges a look-up tries. A miss costs only another registration.
    const SEARCH_MAX: usize = 32;

    pub(crate) fn find(&self, start: usize, end: usize) -> Option<&T> {
        let nearest = self.entries.range(..=CacheKey(start, u64::MAX)).rev().take(Self::SEARCH_MAX);
        nearest.map(|(_, entry)| entry).find(|entry| entry.0 >= end).map(|entry| &entry.1)
    }

    pub(crate) fn insert(&mut self, start: usize, end: usize, registration: T) -> CacheKey {
        self.serial += 1;
        self.entries.insert(CacheKey(start, self.serial), (end, registration));
        CacheKey(start, self.serial)
    }

    pub(crate) fn remove(&mut self, key: CacheKey) -> Option<T> {
        self.entries.remove(&key).map(|entry| entry.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_live_handle_vouches_for_a_range() {
        let mut cache = Cache::default();
        let whole = cache.insert(100, 200, 'a');
        assert_eq!([cache.find(120, 200), cache.find(99, 110), cache.find(150, 201)], [Some(&'a'), None, None]);
        cache.insert(120, 140, 'a');
        cache.remove(whole);
        assert_eq!([cache.find(120, 130), cache.find(150, 160)], [Some(&'a'), None]);
    }
}
