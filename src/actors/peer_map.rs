//! A map from a peer's id that needs no hashing: the id's low bits are its place.

use std::ops::{Index, IndexMut};

use crate::hint::{expected, likely};
use crate::wire::PeerId;

pub(super) struct PeerMap<T> {
    /// Its length is a power of two.
    places: Vec<Option<Box<(PeerId, T)>>>,
    /// One less than that length.
    mask: usize,
    len: usize,
}

impl<T> Default for PeerMap<T> {
    fn default() -> Self {
        Self { places: vec![None], mask: 0, len: 0 }
    }
}

impl<T> PeerMap<T> {
    #[inline(always)]
    fn place(&self, id: PeerId) -> usize {
        id.0 as usize & self.mask
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn get(&self, id: PeerId) -> Option<&T> {
        expected(self.places[self.place(id)].as_deref()).filter(|place| likely(place.0 == id)).map(|place| &place.1)
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: PeerId) -> Option<&mut T> {
        let at = self.place(id);
        expected(self.places[at].as_deref_mut()).filter(|place| likely(place.0 == id)).map(|place| &mut place.1)
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &T> {
        self.places.iter().flatten().map(|place| &place.1)
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.places.iter_mut().flatten().map(|place| &mut place.1)
    }

    /// The next id whose place is free. Ids that are chosen so keep every map of them under four places a peer.
    pub(super) fn free_id_after(&mut self, last: PeerId) -> PeerId {
        if 2 * self.len >= self.places.len() {
            self.grow();
        }
        (last.0 + 1..).map(PeerId).find(|&id| self.places[self.place(id)].is_none()).expect("half the places are free")
    }

    pub(super) fn insert(&mut self, id: PeerId, value: T) {
        self.remove(id);
        while self.places[self.place(id)].is_some() {
            self.grow();
        }
        let at = self.place(id);
        self.places[at] = Some(Box::new((id, value)));
        self.len += 1;
    }

    pub(super) fn remove(&mut self, id: PeerId) -> Option<T> {
        let at = self.place(id);
        self.get(id)?;
        self.len -= 1;
        self.places[at].take().map(|place| place.1)
    }

    /// Ids with different places have different ones afterwards too.
    fn grow(&mut self) {
        self.mask = 2 * self.places.len() - 1;
        let empty = (0..2 * self.places.len()).map(|_| None).collect();
        for place in std::mem::replace(&mut self.places, empty).into_iter().flatten() {
            let at = self.place(place.0);
            self.places[at] = Some(place);
        }
    }
}

impl<T> Index<PeerId> for PeerMap<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: PeerId) -> &T {
        self.get(id).expect("the peer exists")
    }
}

impl<T> IndexMut<PeerId> for PeerMap<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: PeerId) -> &mut T {
        self.get_mut(id).expect("the peer exists")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_that_come_and_go_never_share_a_place_nor_make_it_grow() {
        let (mut map, mut last, mut live) = (PeerMap::default(), PeerId(0), Vec::new());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            last = map.free_id_after(last);
            map.insert(last, last.0);
            live.push(last);
            if live.len() == 20 {
                let gone = live.swap_remove(random.usize(..live.len()));
                assert_eq!((map.remove(gone), map.get(gone)), (Some(gone.0), None));
            }
            assert!(live.iter().all(|&id| map[id] == id.0) && map.len() == live.len());
        }
        assert_eq!(map.places.len(), 64);
    }
}
