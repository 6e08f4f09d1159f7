//! The transfers of one link that have a stripe to start. Each names the next, so that queueing one moves nothing.

use super::transfer::Transfer;
use crate::table::Table;

#[derive(Default)]
pub(super) struct Backlog {
    first: Option<usize>,
    /// Means nothing while it is empty.
    last: usize,
}

impl Backlog {
    #[inline(always)]
    pub(super) fn first(&self) -> Option<usize> {
        self.first
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    #[inline(always)]
    pub(super) fn push_back(&mut self, id: usize, transfers: &mut Table<Transfer>) {
        (transfers[id].is_queued, transfers[id].next_queued) = (true, None);
        match self.first {
            None => self.first = Some(id),
            Some(_) => transfers[self.last].next_queued = Some(id),
        }
        self.last = id;
    }

    pub(super) fn push_front(&mut self, id: usize, transfers: &mut Table<Transfer>) {
        self.last = if self.is_empty() { id } else { self.last };
        (transfers[id].is_queued, transfers[id].next_queued) = (true, self.first.replace(id));
    }

    /// Takes the `first` out.
    #[inline(always)]
    pub(super) fn pop(&mut self, first: &mut Transfer) {
        (self.first, first.is_queued) = (first.next_queued, false);
    }

    #[cold]
    pub(super) fn remove(&mut self, id: usize, transfers: &mut Table<Transfer>) {
        let earlier =
            std::iter::successors(self.first, |&other| transfers[other].next_queued).take_while(|&it| it != id);
        let Some(before) = earlier.last() else { return self.pop(&mut transfers[id]) };
        (transfers[before].next_queued, transfers[id].is_queued) = (transfers[id].next_queued, false);
        self.last = if self.last == id { before } else { self.last };
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn transfers_keep_their_order_as_they_join_either_end_and_leave_from_anywhere() {
        let (mut backlog, mut transfers, mut model) =
            (Backlog::default(), Table::<Transfer>::default(), VecDeque::new());
        let (ids, mut random) = ([(); 5].map(|()| transfers.add().0), fastrand::Rng::with_seed(1));
        for _ in 0..2000 {
            let id = ids[random.usize(..ids.len())];
            if transfers[id].is_queued {
                backlog.remove(id, &mut transfers);
                model.retain(|&other| other != id);
            } else if random.bool() {
                backlog.push_back(id, &mut transfers);
                model.push_back(id);
            } else {
                backlog.push_front(id, &mut transfers);
                model.push_front(id);
            }
            assert!(std::iter::successors(backlog.first(), |&id| transfers[id].next_queued).eq(model.iter().copied()));
        }
    }
}
