//! What the queues of puts are told.

use crate::actors::message::{Backing, Callee};
use crate::memory::{GpuWords, Slice};
use crate::request::Promise;
use crate::wire::{GrantId, Piece};

/// The caller's name for a queue of puts to one peer. It never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct QueueId(pub(crate) u64);

#[derive(Debug)]
pub(crate) enum QueueMsg {
    Open(Callee),
    Put(Put),
    /// Succeeds once the puts so far are over, however they end. After the linger time it fails, and so do they.
    Drain(Promise<()>),
    /// Fails the puts that are open, and gives up the id.
    Close,
}

/// It succeeds once its data is visible at the target and its signal has been added.
#[derive(Debug)]
pub(crate) struct Put {
    pub(crate) data: Option<PutData>,
    pub(crate) signal: Option<Signal>,
    pub(crate) done: Promise<()>,
}

#[derive(Debug)]
pub(crate) struct PutData {
    /// All of the local window, so that puts from it can share a message.
    pub(crate) source: Slice,
    pub(crate) grant: GrantId,
    /// It is not empty, and lies within `source`.
    pub(crate) piece: Piece,
    /// The target's CPU can copy into that grant.
    pub(crate) to_host: bool,
}

/// An addition to a 64-bit word of the target's. It follows the data of its own put and of all earlier ones.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Signal {
    pub(crate) grant: GrantId,
    pub(crate) offset: usize,
    pub(crate) amount: u64,
}

/// What makes a grant a *window*, which takes puts and signals.
#[derive(Debug)]
pub(crate) struct WindowTerms {
    /// That of its receives, which says how they are flushed.
    pub(crate) landing: Backing,
    /// For a window on an accelerator.
    pub(crate) words: Option<Box<dyn GpuWords>>,
}
