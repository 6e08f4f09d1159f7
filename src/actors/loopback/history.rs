//! Which rails filled each recent receive, so that its flush reads on no others.

use rustc_hash::FxHashMap;

use crate::actors::message::Delivery;
use crate::wire::RailSet;

/// Between one and two times this many deliveries are remembered.
const DELIVERIES_MIN: usize = 16 * 1024;

#[derive(Default)]
pub(super) struct History {
    newer: FxHashMap<Delivery, RailSet>,
    older: FxHashMap<Delivery, RailSet>,
}

impl History {
    pub(super) fn remember(&mut self, delivery: Delivery, rails: RailSet) {
        if self.newer.len() == DELIVERIES_MIN {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(delivery, rails);
    }

    /// `None` if it is too old, or never was.
    pub(super) fn rails_of(&self, delivery: Delivery) -> Option<RailSet> {
        self.newer.get(&delivery).or_else(|| self.older.get(&delivery)).copied()
    }
}
