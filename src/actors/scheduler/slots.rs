//! Finds the transfer that a frame speaks of, with no hashing.

use crate::wire::{Notice, StreamId};

/// By our stream and its receiver's slot: the last transfer into that slot, which may have ended since.
#[derive(Default)]
pub(super) struct Slots(Vec<Vec<u32>>);

impl Slots {
    #[inline(always)]
    pub(super) fn get(&self, stream: StreamId, slot: Notice) -> Option<usize> {
        self.0.get(usize::from(stream.0))?.get(slot.slot()).map(|&id| id as usize)
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, stream: StreamId, slot: Notice, id: usize) {
        match self.0.get_mut(usize::from(stream.0)).and_then(|slots| slots.get_mut(slot.slot())) {
            Some(place) => *place = id as u32,
            None => self.append(usize::from(stream.0), slot.slot(), id),
        }
    }

    #[cold]
    fn append(&mut self, stream: usize, slot: usize, id: usize) {
        self.0.resize_with(self.0.len().max(stream + 1), Vec::new);
        self.0[stream].resize(slot + 1, id as u32);
    }
}
