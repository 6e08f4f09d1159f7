//! Finds a peer by its rank or its stream with no hashing, since both are small numbers.

/// Takes four bytes for each number up to the highest that it has been given.
#[derive(Default)]
pub(super) struct Numbering(Vec<u32>);

const NOBODY: u32 = u32::MAX;

impl Numbering {
    #[inline(always)]
    pub(super) fn get(&self, number: u32) -> Option<usize> {
        self.0.get(number as usize).filter(|&&who| who != NOBODY).map(|&who| who as usize)
    }

    pub(super) fn insert(&mut self, number: u32, who: usize) {
        self.0.resize(self.0.len().max(number as usize + 1), NOBODY);
        self.0[number as usize] = who as u32;
    }

    pub(super) fn remove(&mut self, number: u32) {
        self.0.get_mut(number as usize).into_iter().for_each(|who| *who = NOBODY);
    }
}
