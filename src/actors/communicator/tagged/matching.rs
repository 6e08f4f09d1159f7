//! The queues of posted receives and unexpected messages. No match scans either.
//!
//! At most four patterns fit an envelope. A receive waits in the list of its own pattern, and a
//! message in the lists of all that fit it, so the oldest match is always at the head of a list.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::actors::message::Pattern;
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

/// Items that each stand in up to `N` lists, oldest first. A key always has the same one of the `N` places.
pub(super) struct Lists<T, const N: usize> {
    nodes: Slab<Node<T, N>>,
    /// By the kind of key: the first and last node of each list that has any.
    ends: [FxHashMap<(u64, u64), (u32, u32)>; KINDS],
    pushed: u64,
}

struct Node<T, const N: usize> {
    item: T,
    age: u64,
    links: [Option<Neighbours>; N],
}

#[derive(Clone, Copy)]
struct Neighbours {
    before: Option<u32>,
    after: Option<u32>,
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
        Self { nodes: Slab::new(), ends: Default::default(), pushed: 0 }
    }
}

impl<T: Keyed<N>, const N: usize> Lists<T, N> {
    pub(super) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(super) fn get(&self, at: usize) -> &T {
        &self.nodes[at].item
    }

    pub(super) fn try_get(&self, at: usize) -> Option<&T> {
        self.nodes.get(at).map(|node| &node.item)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.nodes.iter().map(|(_, node)| &node.item)
    }

    /// The first `count` in the order of their coming. It scans them all.
    pub(super) fn oldest(&self, count: usize) -> impl Iterator<Item = &T> {
        let mut nodes = Vec::from_iter(self.nodes.iter().map(|(_, node)| node));
        nodes.sort_unstable_by_key(|node| node.age);
        nodes.into_iter().take(count).map(|node| &node.item)
    }

    /// The place that the next item will get.
    #[inline(always)]
    pub(super) fn next_place(&self) -> usize {
        self.nodes.vacant_key()
    }

    /// Returns the item's place, which is its own until it is removed.
    #[inline(always)]
    pub(super) fn push(&mut self, item: T) -> usize {
        let (at, mut links) = (self.nodes.vacant_key() as u32, [None; N]);
        for (list, key) in item.keys().into_iter().enumerate() {
            let Some(key) = key else { continue };
            let last = &mut self.ends[key.kind()].entry(key.fields).or_insert((at, at)).1;
            let before = Some(std::mem::replace(last, at)).filter(|&before| before != at);
            self.relink(before, list, |neighbours| neighbours.after = Some(at));
            links[list] = Some(Neighbours { before, after: None });
        }
        self.pushed += 1;
        self.nodes.insert(Node { item, age: self.pushed, links })
    }

    pub(super) fn remove(&mut self, at: usize) -> T {
        let Node { item, links, .. } = self.nodes.remove(at);
        for (list, link) in item.keys().into_iter().zip(links).enumerate() {
            let (Some(key), Some(Neighbours { before, after })) = link else { continue };
            self.relink(before, list, |neighbours| neighbours.after = after);
            self.relink(after, list, |neighbours| neighbours.before = before);
            let Entry::Occupied(mut ends) = self.ends[key.kind()].entry(key.fields) else {
                unreachable!("a list has lost its ends")
            };
            match (before, after) {
                (None, None) => _ = ends.remove(),
                (None, Some(first)) => ends.get_mut().0 = first,
                (Some(last), None) => ends.get_mut().1 = last,
                (Some(_), Some(_)) => {}
            }
        }
        item
    }

    /// Scans, so it is for failures and for leaving.
    pub(super) fn places(&self, wanted: impl Fn(&T) -> bool) -> Vec<usize> {
        self.nodes.iter().filter(|(_, node)| wanted(&node.item)).map(|(at, _)| at).collect()
    }

    #[inline(always)]
    fn relink(&mut self, node: Option<u32>, list: usize, change: impl FnOnce(&mut Neighbours)) {
        node.and_then(|at| self.nodes[at as usize].links[list].as_mut()).map(change);
    }

    fn first(&self, key: Key) -> Option<usize> {
        self.ends[key.kind()].get(&key.fields).map(|&(first, _)| first as usize)
    }
}

impl<T: Keyed<1>> Posted<T> {
    /// The oldest receive that takes this message.
    pub(super) fn find(&self, envelope: Envelope) -> Option<usize> {
        let heads = keys_that_fit(envelope).into_iter().filter_map(|key| self.first(key?));
        heads.min_by_key(|&at| self.nodes[at].age)
    }

    /// Removes that receive. While none has a wildcard, this takes one look-up.
    #[inline(always)]
    pub(super) fn take(&mut self, envelope: Envelope) -> Option<T> {
        let [exact, wildcards @ ..] = &mut self.ends;
        if wildcards.iter().any(|ends| !ends.is_empty()) {
            return self.take_among_wildcards(envelope);
        }
        let key = Key::new(envelope.context, Some(envelope.source), Some(envelope.tag));
        let Entry::Occupied(mut ends) = exact.entry(key.fields) else { return None };
        let Node { item, links: [links], .. } = self.nodes.remove(ends.get().0 as usize);
        match links.and_then(|links| links.after) {
            None => _ = ends.remove(),
            Some(next) => {
                ends.get_mut().0 = next;
                self.relink(Some(next), 0, |neighbours| neighbours.before = None);
            }
        }
        Some(item)
    }

    #[inline(never)]
    fn take_among_wildcards(&mut self, envelope: Envelope) -> Option<T> {
        self.find(envelope).map(|at| self.remove(at))
    }
}

impl<T: Keyed<4>> Unexpected<T> {
    /// The oldest message that this receive takes.
    #[inline(always)]
    pub(super) fn find(&self, pattern: &Pattern) -> Option<usize> {
        (!self.nodes.is_empty()).then(|| self.first(pattern.key())).flatten()
    }
}
