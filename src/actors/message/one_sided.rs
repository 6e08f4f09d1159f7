//! What the one-sided communicator is told.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::actors::message::{Backing, Callee, QueueId, QueueMsg, WindowTerms};
use crate::error::Result;
use crate::memory::{Hold, Holds, Lease, Slice};
use crate::request::{Promise, Slot};
use crate::wire::{GrantId, Incarnation, Piece, Process, StreamId};

#[derive(Debug)]
pub(crate) enum AccessMsg {
    // From a caller who reaches a peer's memory.
    /// Adds a holder to the link, and makes it if it is new.
    Link(LinkId, Callee),
    /// Takes a holder away. Requests that are open go on.
    Unlink(LinkId),
    Start(LinkId, Box<Transaction>),
    /// Ends the request soon, whatever the peer does.
    Abort(Slot<()>),
    /// Answered once no promised request is open.
    Settle(Promise<()>),
    Queue(QueueId, QueueMsg),

    // From a caller who owns memory.
    Grant(GrantId, Granted, Promise<()>),
    /// Answered once nothing touches the region, which is soon whatever peers do. Puts can still land in a window
    /// after that, until its lease has no slice left.
    Revoke(GrantId, Promise<()>),
    TakeNotice(GrantId, Promise<Notice>),
    /// Undoes a `TakeNotice` whose caller has gone.
    ReturnNotice(GrantId, Slot<Notice>),
    /// Answered at once, with all that have come.
    TakeNotices(GrantId, Promise<Vec<Notice>>),
    /// Lets go of the memory without waiting for any peer: fails the requests that use it, and revokes its grants.
    Evict(Arc<Lease>),
    /// Comes before the first use of staged memory.
    Stage(Staging),

    /// From whoever makes the copies: that with this ticket is over, and its slices have been dropped.
    Copied(usize, Result<()>),
    /// From the device: a stream that was [cut](super::DeviceMsg::Cut) is closed at both ends.
    Freed(StreamId),
    /// From its own mover: the pages of a batch have left or arrived, and their memory is free.
    Moved(Side, Result<()>),
}

/// Names all requests to one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LinkId {
    Device(Incarnation),
    /// For a peer that is known only as the other end of a stream. The caller picks the number.
    Beside(u64),
}

/// A batch, by the number that one of its two sides has for it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Side {
    Initiator(u64),
    Target(usize),
}

/// One piece of a one-sided transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page {
    pub(crate) local: usize,
    pub(crate) remote: usize,
    pub(crate) len: usize,
}

impl Page {
    /// `len` bytes, at offset `local` in the caller's memory and `remote` in the granted one.
    pub fn new(local: usize, remote: usize, len: usize) -> Self {
        Self { local, remote, len }
    }

    /// Its offset in the caller's memory.
    pub fn local(self) -> usize {
        self.local
    }

    /// Its offset in the granted memory.
    pub fn remote(self) -> usize {
        self.remote
    }

    /// Its length in bytes.
    pub fn size(self) -> usize {
        self.len
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Write,
    /// A write from memory that is not registered. Its one page fits any note.
    Inline,
    Read,
}

/// One request.
#[derive(Debug)]
pub(crate) struct Transaction {
    pub(crate) verb: Verb,
    /// Those that have pieces left to start. The last goes first.
    pub(crate) runs: Vec<Run>,
    /// Goes to this grant once every page has landed.
    pub(crate) notice: Option<(GrantId, Bytes)>,
    /// It is given up before the request is done.
    pub(crate) hold: Option<Hold>,
    /// The application has been told that it is done, so exit waits for it.
    pub(crate) is_promised: bool,
    /// That of the receives of a read, which says how they are flushed.
    pub(crate) landing: Backing,
    pub(crate) done: Promise<()>,
}

/// The pages of a request that join one buffer and one grant.
#[derive(Debug)]
pub(crate) struct Run {
    pub(in crate::actors) buffer: Slice,
    pub(in crate::actors) grant: GrantId,
    /// Never empty. The last goes first.
    pub(in crate::actors) pieces: Vec<Piece>,
}

impl Run {
    /// Merges the `pages`, which lie within `buffer`, that follow each other at both ends.
    pub(crate) fn new(verb: Verb, buffer: Slice, grant: GrantId, pages: impl Iterator<Item = Page>) -> Self {
        let piece = |Page { local, remote, len }| match verb {
            Verb::Read => Piece { from: remote, to: local, len },
            Verb::Write | Verb::Inline => Piece { from: local, to: remote, len },
        };
        let mut pieces = Vec::from_iter(pages.map(piece));
        // Even a run with nothing to move asks the target, so that a bad token is never a success.
        let empty = Piece { len: 0, ..pieces.first().copied().unwrap_or_default() };
        pieces.retain(|piece| piece.len > 0);
        pieces.sort_unstable_by_key(|piece| piece.to);
        pieces.dedup_by(|next, last| {
            let follows = last.is_followed_by(next);
            last.len += if follows { next.len } else { 0 };
            follows
        });
        pieces.extend(pieces.is_empty().then_some(empty));
        pieces.reverse();
        Self { buffer, grant, pieces }
    }

    /// An offset to which two of its pages go, if there is one.
    pub(crate) fn collision(&self) -> Option<usize> {
        self.pieces.windows(2).find(|pair| pair[1].to + pair[1].len > pair[0].to).map(|pair| pair[0].to)
    }
}

/// What the holder of a token may do. Any holder may leave a notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rights {
    /// Only read.
    Read,
    /// Only write.
    Write,
    /// Both.
    ReadWrite,
}

/// Memory that peers may reach.
#[derive(Debug)]
pub(crate) struct Granted {
    /// It drops first, since it may map the region.
    pub(crate) window: Option<WindowTerms>,
    pub(crate) region: Slice,
    pub(crate) rights: Rights,
    /// What peers call its first byte: 0, or its address.
    pub(crate) base: usize,
    /// A pool's record of the bytes in use, which peers' batches must respect too.
    pub(crate) holds: Option<Holds>,
}

/// Says which device of which process a peer is. No two that were ever opened are equal.
#[derive(Clone, Debug, Default, Eq)]
pub struct PeerName {
    pub(crate) incarnation: Incarnation,
    pub(crate) process: Arc<Process>,
}

// A token may hold only the start of the host's name.
impl PartialEq for PeerName {
    fn eq(&self, other: &Self) -> bool {
        self.incarnation == other.incarnation
    }
}

impl Hash for PeerName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.incarnation.hash(state);
    }
}

/// As in errors: `gpu-17 (pid 4121)`.
impl fmt::Display for PeerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.process.fmt(f)
    }
}

/// What a peer has said to the owner of a grant, after all pages of its request had moved.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Notice {
    /// Equal to the sender's [`Device::peer_name`](crate::Device::peer_name), and to the owner of its tokens.
    pub sender: PeerName,
    /// What it has said.
    pub bytes: Bytes,
}

/// The way to and from accelerator memory that the rails cannot reach.
#[derive(Debug)]
pub(crate) struct Staging {
    /// Registered host memory. Each holds a batch, and there are at least two.
    pub(crate) chunks: Vec<Slice>,
    /// Takes at most one for each chunk at a time, and answers `Copied`.
    pub(crate) copies: crossbeam_channel::Sender<StagedCopy>,
    pub(crate) gate: Gate,
}

/// Whoever makes the copies holds it through each, and makes none once it is shut. A drop of any clone shuts it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Gate(Arc<Mutex<bool>>);

impl Gate {
    pub(crate) fn if_open<T>(&self, copy: impl FnOnce() -> T) -> Option<T> {
        let is_shut = self.0.lock();
        (!*is_shut).then(copy)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        *self.0.lock() = true;
    }
}

/// Between a chunk and accelerator memory, either way.
#[derive(Debug)]
pub(crate) struct StagedCopy {
    pub(crate) ticket: usize,
    pub(crate) from: Slice,
    pub(crate) to: Slice,
    pub(crate) pieces: Vec<Piece>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(pages: &[(usize, usize, usize)]) -> Run {
        let pages = pages.iter().map(|&(local, remote, len)| Page::new(local, remote, len));
        Run::new(Verb::Write, Slice::default(), GrantId::default(), pages)
    }

    #[test]
    fn pages_merge_in_any_order_but_only_if_they_touch_at_both_ends() {
        let pieces = run(&[(10, 110, 10), (0, 100, 10), (5, 105, 0), (20, 130, 5), (40, 135, 5)]).pieces;
        let found = Vec::from_iter(pieces.iter().rev().map(|it| (it.from, it.to, it.len)));
        assert_eq!(found, [(0, 100, 20), (20, 130, 5), (40, 135, 5)]);
    }

    #[test]
    fn two_pages_with_one_destination_collide() {
        assert_eq!([9, 10].map(|remote| run(&[(0, 0, 10), (50, remote, 1)]).collision()), [Some(9), None]);
    }
}
