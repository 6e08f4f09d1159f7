//! Collections whose items stay in their places, so that the data path fills and empties them where they lie.
//!
//! A place that is given up keeps its item, for its next user to fill. There are no more places than there have been items
//! at once.
#![forbid(unsafe_code)]

use std::iter::successors;
use std::mem::replace;
use std::ops::{Index, IndexMut};

/// Ends the chain of free places.
const END: u32 = u32::MAX;
/// The link of a place that is in use.
const USED: u32 = u32::MAX - 1;

/// Items in no order.
pub(crate) struct Table<T> {
    places: Vec<Place<T>>,
    /// The first of the chain of free places.
    free: u32,
    len: u32,
}

struct Place<T> {
    item: T,
    link: u32,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { places: Vec::new(), free: END, len: 0 }
    }
}

impl<T: Default> Table<T> {
    /// Takes a place. It holds the default, or what its last user has left.
    #[inline(always)]
    pub(crate) fn add(&mut self) -> (usize, &mut T) {
        let at = self.free as usize;
        if at >= self.places.len() {
            return self.grow();
        }
        let place = &mut self.places[at];
        (self.free, self.len) = (replace(&mut place.link, USED), self.len + 1);
        (at, &mut place.item)
    }

    #[cold]
    fn grow(&mut self) -> (usize, &mut T) {
        let at = self.places.len();
        self.places.push(Place { item: T::default(), link: USED });
        self.len += 1;
        (at, &mut self.places[at].item)
    }
}

impl<T> Table<T> {
    /// Gives a place up, and returns its item for the caller to empty.
    #[inline(always)]
    pub(crate) fn remove(&mut self, at: usize) -> &mut T {
        let place = &mut self.places[at];
        debug_assert!(place.link == USED, "a place is given up twice");
        (place.link, self.len) = (replace(&mut self.free, at as u32), self.len - 1);
        &mut place.item
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }

    /// The item at a place that may be free, or may never have existed.
    #[inline(always)]
    pub(crate) fn peek(&mut self, at: usize) -> Option<&mut T> {
        self.places.get_mut(at).map(|place| &mut place.item)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.places.iter().filter(|place| place.link == USED).map(|place| &place.item)
    }

    /// The places of the items that are `wanted`.
    pub(crate) fn find_all(&self, wanted: impl Fn(&T) -> bool) -> Vec<usize> {
        (0..self.places.len()).filter(|&at| self.places[at].link == USED && wanted(&self[at])).collect()
    }
}

impl<T> Index<usize> for Table<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, at: usize) -> &T {
        debug_assert!(self.places[at].link == USED, "the place is free");
        &self.places[at].item
    }
}

impl<T> IndexMut<usize> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, at: usize) -> &mut T {
        debug_assert!(self.places[at].link == USED, "the place is free");
        &mut self.places[at].item
    }
}

/// Items in the order of their coming. Removing one takes time in proportion to those before it.
pub(crate) struct Line<T> {
    /// They are linked in a ring: those in use, and then the free ones.
    places: Vec<Place<T>>,
    first: u32,
    last: u32,
    /// The place after the last.
    free: u32,
    len: u32,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self { places: Vec::new(), first: 0, last: 0, free: 0, len: 0 }
    }
}

impl<T: Default> Line<T> {
    /// As [`Table::add`], at the back.
    #[inline(always)]
    pub(crate) fn push(&mut self) -> (usize, &mut T) {
        if self.len() == self.places.len() {
            self.grow();
        }
        let at = self.free;
        let place = &mut self.places[at as usize];
        (self.last, self.free, self.len) = (at, place.link, self.len + 1);
        (at as usize, &mut place.item)
    }

    #[cold]
    fn grow(&mut self) {
        self.places.push(Place { item: T::default(), link: 0 });
        self.add_free(self.len);
    }
}

impl<T> Line<T> {
    /// As [`Table::remove`].
    #[inline(always)]
    pub(crate) fn remove(&mut self, at: usize) -> &mut T {
        debug_assert!(self.order().any(|other| other == at), "a place is given up twice");
        if at != self.first as usize {
            return self.remove_inside(at as u32);
        }
        let place = &mut self.places[at];
        (self.first, self.len) = (place.link, self.len - 1);
        &mut place.item
    }

    #[cold]
    fn remove_inside(&mut self, at: u32) -> &mut T {
        let before = self.order().find(|&other| self.places[other].link == at).expect("the place is in the line");
        self.places[before].link = self.places[at as usize].link;
        (self.last, self.len) = (if self.last == at { before as u32 } else { self.last }, self.len - 1);
        self.add_free(at);
        &mut self[at as usize]
    }

    /// Links a place into the ring, after the last.
    fn add_free(&mut self, at: u32) {
        self.places[at as usize].link = replace(&mut self.free, at);
        self.places[self.last as usize].link = at;
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// As [`Table::peek`].
    #[inline(always)]
    pub(crate) fn peek(&mut self, at: usize) -> Option<&mut T> {
        self.places.get_mut(at).map(|place| &mut place.item)
    }

    #[inline(always)]
    pub(crate) fn first(&self) -> Option<usize> {
        (self.len > 0).then_some(self.first as usize)
    }

    #[inline(always)]
    pub(crate) fn after(&self, at: usize) -> Option<usize> {
        (at != self.last as usize).then(|| self.places[at].link as usize)
    }

    /// The place of the oldest item that is `wanted`, which nearly always is the very first.
    #[inline(always)]
    pub(crate) fn find(&self, wanted: impl Fn(&T) -> bool) -> Option<usize> {
        let first = self.first()?;
        if wanted(&self[first]) { Some(first) } else { self.search(wanted) }
    }

    #[cold]
    fn search(&self, wanted: impl Fn(&T) -> bool) -> Option<usize> {
        self.order().find(|&at| wanted(&self[at]))
    }

    /// The places of all such items, oldest first.
    pub(crate) fn find_all(&self, wanted: impl Fn(&T) -> bool) -> Vec<usize> {
        self.order().filter(|&at| wanted(&self[at])).collect()
    }

    /// Oldest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.order().map(|at| &self[at])
    }

    fn order(&self) -> impl Iterator<Item = usize> {
        successors(self.first(), |&at| self.after(at))
    }
}

impl<T> Index<usize> for Line<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, at: usize) -> &T {
        &self.places[at].item
    }
}

impl<T> IndexMut<usize> for Line<T> {
    #[inline(always)]
    fn index_mut(&mut self, at: usize) -> &mut T {
        &mut self.places[at].item
    }
}

/// Fills a place whose last user has left nothing that needs dropping. An assignment would check, and copy twice.
#[inline(always)]
pub(crate) fn refill<T>(place: &mut T, item: T) {
    std::mem::forget(replace(place, item));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_that_is_given_up_is_used_again_with_what_was_left_there() {
        let mut table = Table::default();
        (1..=3).for_each(|number| *table.add().1 = number);
        table.remove(1);
        assert_eq!((table.len(), table.find_all(|_| true), table.iter().sum::<i32>()), (2, vec![0, 2], 4));
        assert_eq!(
            [(); 2].map(|()| {
                let (at, item) = table.add();
                (at, *item)
            }),
            [(1, 2), (3, 0)]
        );
    }

    #[test]
    fn items_keep_their_order_and_places_as_others_leave_from_anywhere() {
        let (mut line, mut model, mut random) = (Line::default(), Vec::new(), fastrand::Rng::with_seed(1));
        for number in 0..10_000 {
            if model.len() < 10 && random.bool() {
                let (at, item) = line.push();
                *item = number;
                model.push((at, number));
            } else if !model.is_empty() {
                let (at, number) = model.remove(random.usize(..model.len()));
                assert_eq!((line.find(|&it| it == number), *line.remove(at)), (Some(at), number));
            }
            assert!(line.order().zip(line.iter().copied()).eq(model.iter().copied()));
            assert!(line.len() == model.len() && line.places.len() <= 10);
        }
    }
}
