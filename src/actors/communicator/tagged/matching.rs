//! The queues of posted receives and unexpected messages. No match scans either.
//!
//! At most four patterns fit an envelope. A receive waits in the list of its own pattern, and a
//! message in the lists of all that fit it, so the oldest match is always at the head of a list.

use rustc_hash::FxHashMap;

use crate::actors::message::Pattern;
use crate::table::{Table, refill};
use crate::wire::Envelope;

/// A pattern without its `peer`. Its kind says which of source and tag it leaves open, and those are then zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    kind: u8,
    fields: (u64, u64),
}

const KINDS: usize = 4;

impl Key {
    #[inline(always)]
    fn new(context: u64, source: Option<u32>, tag: Option<i32>) -> Self {
        let both = u64::from(source.unwrap_or(0)) << 32 | u64::from(tag.unwrap_or(0).cast_unsigned());
        Self { kind: u8::from(source.is_none()) | u8::from(tag.is_none()) << 1, fields: (context, both) }
    }

    #[inline(always)]
    fn kind(self) -> usize {
        usize::from(self.kind) % KINDS
    }
}

impl Pattern {
    #[inline(always)]
    pub(super) fn key(&self) -> Key {
        Key::new(self.context, self.source, self.tag)
    }
}

pub(super) fn keys_that_fit(Envelope { context, source, tag }: Envelope) -> [Option<Key>; KINDS] {
    let key = |source, tag| Key::new(context, source, tag);
    let any_tag = |source| (tag >= 0).then(|| key(source, None));
    [Some(key(Some(source), Some(tag))), Some(key(None, Some(tag))), any_tag(Some(source)), any_tag(None)]
}

/// An empty list is kept, since most programs use a tag again and again. They are swept out when the lists of one kind
/// number this many more than twice the items.
const EMPTY_LISTS_MAX: usize = 1024;

/// Stands for no node.
const END: u32 = u32::MAX;

/// Items that each stand in up to `N` lists, oldest first. A key always has the same one of the `N` places.
pub(super) struct Lists<T, const N: usize> {
    nodes: Table<Node<T, N>>,
    /// By the kind of key.
    lists: [FxHashMap<(u64, u64), Ends>; KINDS],
    /// How often a node stands under a key that leaves something open.
    wildcards: usize,
    pushed: u64,
}

struct Node<T, const N: usize> {
    item: T,
    age: u64,
    links: [Neighbours; N],
}

impl<T: Default, const N: usize> Default for Node<T, N> {
    fn default() -> Self {
        Self { item: T::default(), age: 0, links: [Neighbours { before: END, after: END }; N] }
    }
}

#[derive(Clone, Copy)]
struct Neighbours {
    before: u32,
    after: u32,
}

struct Ends {
    first: u32,
    last: u32,
}

/// What stands in [`Lists`] under `N` keys.
pub(super) trait Keyed<const N: usize> {
    fn keys(&self) -> [Option<Key>; N];
}

impl Keyed<1> for super::Receive {
    #[inline(always)]
    fn keys(&self) -> [Option<Key>; 1] {
        [Some(self.pattern.key())]
    }
}

impl Keyed<4> for super::Arrival {
    fn keys(&self) -> [Option<Key>; 4] {
        keys_that_fit(self.envelope)
    }
}

pub(super) type Posted<T> = Lists<T, 1>;
pub(super) type Unexpected<T> = Lists<T, 4>;

impl<T, const N: usize> Default for Lists<T, N> {
    fn default() -> Self {
        Self { nodes: Table::default(), lists: Default::default(), wildcards: 0, pushed: 0 }
    }
}

impl<T: Keyed<N> + Default, const N: usize> Lists<T, N> {
    pub(super) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(super) fn get(&self, at: usize) -> &T {
        &self.nodes[at].item
    }

    /// What is left at a place that may be free.
    pub(super) fn peek(&mut self, at: usize) -> Option<&T> {
        self.nodes.peek(at).map(|node| &node.item)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.nodes.iter().map(|node| &node.item)
    }

    /// The first `count` in the order of their coming. It scans them all.
    pub(super) fn oldest(&self, count: usize) -> impl Iterator<Item = &T> {
        let mut nodes = Vec::from_iter(self.nodes.iter());
        nodes.sort_unstable_by_key(|node| node.age);
        nodes.into_iter().take(count).map(|node| &node.item)
    }

    /// Makes an item, given its place, which is its own until it is removed. Returns that place.
    #[inline(always)]
    pub(super) fn push(&mut self, item: impl FnOnce(usize) -> T) -> usize {
        let (at, node) = self.nodes.add();
        refill(&mut node.item, item(at));
        self.pushed += 1;
        node.age = self.pushed;
        for (list, key) in node.item.keys().into_iter().enumerate() {
            let Some(key) = key else { continue };
            self.wildcards += usize::from(key.kind != 0);
            let ends = match self.lists[key.kind()].get_mut(&key.fields) {
                Some(ends) => ends,
                None => add_list(&mut self.lists[key.kind()], key, self.nodes.len()),
            };
            let before = std::mem::replace(&mut ends.last, at as u32);
            self.nodes[at].links[list] = Neighbours { before, after: END };
            match before {
                END => ends.first = at as u32,
                _ => self.nodes[before as usize].links[list].after = at as u32,
            }
        }
        at
    }

    pub(super) fn remove(&mut self, at: usize) -> T {
        std::mem::take(self.unlink(at))
    }

    /// Removes an item, and leaves it for the caller to empty.
    #[inline(never)]
    fn unlink(&mut self, at: usize) -> &mut T {
        let Node { ref item, links, .. } = self.nodes[at];
        for (list, (key, Neighbours { before, after })) in item.keys().into_iter().zip(links).enumerate() {
            let Some(key) = key else { continue };
            self.wildcards -= usize::from(key.kind != 0);
            let ends = self.lists[key.kind()].get_mut(&key.fields).expect("a list with a node is kept");
            *links_of(&mut self.nodes, before, list).map_or(&mut ends.first, |it| &mut it.after) = after;
            *links_of(&mut self.nodes, after, list).map_or(&mut ends.last, |it| &mut it.before) = before;
        }
        &mut self.nodes.remove(at).item
    }

    /// Scans, so it is for failures and for leaving.
    pub(super) fn places(&self, wanted: impl Fn(&T) -> bool) -> Vec<usize> {
        self.nodes.find_all(|node| wanted(&node.item))
    }

    fn first(&self, key: Key) -> Option<usize> {
        self.lists[key.kind()].get(&key.fields).filter(|ends| ends.first != END).map(|ends| ends.first as usize)
    }
}

/// `None` at the end of the list.
#[inline(always)]
fn links_of<T, const N: usize>(nodes: &mut Table<Node<T, N>>, at: u32, list: usize) -> Option<&mut Neighbours> {
    nodes.peek(at as usize).map(|node| &mut node.links[list])
}

#[inline(never)]
fn add_list(lists: &mut FxHashMap<(u64, u64), Ends>, key: Key, items: usize) -> &mut Ends {
    if lists.len() >= 2 * items + EMPTY_LISTS_MAX {
        lists.retain(|_, ends| ends.first != END);
        lists.shrink_to(2 * items + EMPTY_LISTS_MAX);
    }
    lists.entry(key.fields).or_insert(Ends { first: END, last: END })
}

impl<T: Keyed<1> + Default> Posted<T> {
    /// The oldest receive that takes this message.
    #[inline(never)]
    pub(super) fn find(&self, envelope: Envelope) -> Option<usize> {
        let heads = keys_that_fit(envelope).into_iter().filter_map(|key| self.first(key?));
        heads.min_by_key(|&at| self.nodes[at].age)
    }

    /// Removes that receive, and leaves it for the caller to empty. While none has a wildcard, this takes one look-up.
    #[inline(always)]
    pub(super) fn take(&mut self, envelope: Envelope) -> Option<&mut T> {
        if self.wildcards > 0 {
            return self.find(envelope).map(|at| self.unlink(at));
        }
        let key = Key::new(envelope.context, Some(envelope.source), Some(envelope.tag));
        let ends = self.lists[key.kind()].get_mut(&key.fields)?;
        let at = Some(ends.first).filter(|&first| first != END)? as usize;
        ends.first = self.nodes[at].links[0].after;
        match ends.first {
            END => ends.last = END,
            next => self.nodes[next as usize].links[0].before = END,
        }
        Some(&mut self.nodes.remove(at).item)
    }
}

impl<T: Keyed<4> + Default> Unexpected<T> {
    /// The oldest message that this receive takes.
    #[inline(always)]
    pub(super) fn find(&self, pattern: &Pattern) -> Option<usize> {
        (self.len() > 0).then(|| self.first(pattern.key())).flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Keyed<1> for (Pattern, usize) {
        fn keys(&self) -> [Option<Key>; 1] {
            [Some(self.0.key())]
        }
    }

    #[test]
    fn the_oldest_receive_that_fits_is_taken_and_tags_that_are_used_once_leave_no_trace() {
        let (mut posted, mut model, mut random) = (Posted::default(), Vec::new(), fastrand::Rng::with_seed(1));
        for number in 0..50_000 {
            let envelope = Envelope { context: 0, source: 0, tag: number as i32 / 8 + random.i32(0..2) };
            let fits = |(pattern, _): &(Pattern, usize)| pattern.tag.is_none_or(|tag| tag == envelope.tag);
            if random.bool() {
                let pattern = Pattern {
                    source: Some(0),
                    tag: (random.u8(..16) > 0).then_some(envelope.tag),
                    ..Pattern::default()
                };
                model.push((posted.push(|_| (pattern, number)), (pattern, number)));
            } else if model.len() > 20 {
                let (at, receive) = model.remove(random.usize(..model.len()));
                assert_eq!(posted.remove(at), receive);
            } else {
                let oldest = model.iter().position(|(_, receive)| fits(receive)).map(|at| model.remove(at).1);
                assert_eq!(posted.take(envelope).copied(), oldest);
            }
            assert!(posted.lists[0].len() < 2 * EMPTY_LISTS_MAX);
        }
    }
}
