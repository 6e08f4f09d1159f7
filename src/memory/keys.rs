//! Registration keys, for providers that let the application choose them.

use rustc_hash::FxHashSet;

/// Hands keys out in turn, so a key comes round again only after every other has.
/// With 8-byte keys that is never.
pub(crate) struct KeyPool {
    next: u64,
    mask: u64,
    live: FxHashSet<u64>,
}

impl KeyPool {
    /// `start` should be random, so that a key meant for another process matches nothing here.
    pub(crate) fn new(key_bytes: usize, start: u64) -> Self {
        // The top bit stays clear: all ones is FI_KEY_NOTAVAIL.
        let mask = u64::MAX >> (64 - (8 * key_bytes).clamp(1, 63));
        Self { next: start & mask, mask, live: FxHashSet::default() }
    }

    /// Returns `None` when every key is in use.
    pub(crate) fn take(&mut self) -> Option<u64> {
        while self.live.len() as u64 <= self.mask {
            let key = self.next;
            self.next = (key + 1) & self.mask;
            if self.live.insert(key) {
                return Some(key);
            }
        }
        None
    }

    /// Call only once the registration that had `key` is closed.
    pub(crate) fn release(&mut self, key: u64) {
        self.live.remove(&key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_key_is_the_last_to_come_back() {
        let mut pool = KeyPool::new(1, 250);
        let first = pool.take().unwrap();
        pool.release(first);
        let rest: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
        assert_eq!(rest.len(), 256);
        assert_eq!(rest.iter().position(|&key| key == first), Some(255));
    }

    #[test]
    fn wide_keys_wrap_without_reaching_the_reserved_value() {
        let mut pool = KeyPool::new(8, u64::MAX);
        assert_eq!([pool.take(), pool.take()], [Some(u64::MAX >> 1), Some(0)]);
    }
}
