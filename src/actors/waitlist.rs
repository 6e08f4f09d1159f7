//! Things that wait for a caller, or callers who wait for a thing.

use std::collections::VecDeque;

use crate::error::Error;
use crate::request::{Promise, Slot};

/// One of its two queues is always empty.
pub(super) struct Waitlist<T> {
    items: VecDeque<T>,
    takers: VecDeque<Promise<T>>,
}

impl<T> Default for Waitlist<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), takers: VecDeque::new() }
    }
}

impl<T: Clone> Waitlist<T> {
    /// The items that nobody has asked for.
    pub(super) fn len(&self) -> usize {
        self.items.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.items.iter()
    }

    pub(super) fn take_all(&mut self) -> Vec<T> {
        self.items.drain(..).collect()
    }

    /// The callers who wait.
    pub(super) fn takers(&self) -> usize {
        self.takers.len()
    }

    pub(super) fn offer(&mut self, item: T) {
        self.items.push_back(item);
        self.pair();
    }

    pub(super) fn ask(&mut self, taker: Promise<T>) {
        self.takers.push_back(taker);
        self.pair();
    }

    /// Takes out the caller who has waited longest.
    pub(super) fn next_taker(&mut self) -> Option<Promise<T>> {
        self.takers.pop_front()
    }

    /// Undoes the `ask` of a caller who has gone, so that no item is lost with it.
    pub(super) fn take_back(&mut self, slot: &Slot<T>) {
        self.takers.retain(|taker| taker.request() != slot.request());
        if let Ok(item) = slot.read(|item| item.clone()) {
            self.items.push_front(item);
            self.pair();
        }
    }

    /// Fails the callers, and returns the items.
    pub(super) fn close(self, error: &Error) -> VecDeque<T> {
        self.takers.into_iter().for_each(|taker| taker.fail(error.clone()));
        self.items
    }

    fn pair(&mut self) {
        let pairs = self.items.len().min(self.takers.len());
        self.takers.drain(..pairs).zip(self.items.drain(..pairs)).for_each(|(taker, item)| taker.keep(item));
    }
}
