//! The two ways in which a caller hears how a stream request ended.

use std::sync::Arc;

use crate::actors::{Moved, Reply};
use crate::error::Result;
use crate::size_slot::SizeSlot;
use crate::slot::Slot;

pub(super) enum Answer {
    /// As NCCL does.
    Polled(SizeSlot),
    /// As a Rust caller does. It has one part.
    Awaited(Slot<Moved>),
}

impl Answer {
    /// For the next part.
    pub(super) fn reply(&mut self) -> Reply {
        match self {
            Self::Polled(slot) => Reply::Poller(slot.add()),
            Self::Awaited(slot) => Reply::Caller { ticket: Arc::default(), made: false, promise: slot.promise() },
        }
    }

    pub(super) fn is_done(&self) -> bool {
        match self {
            Self::Polled(slot) => slot.is_done(),
            Self::Awaited(slot) => slot.is_done(),
        }
    }

    /// By part: the bytes that moved, and the message's length if this caller learns it.
    pub(super) fn read(&self) -> Result<Vec<(usize, Option<usize>)>> {
        match self {
            Self::Polled(slot) => Ok(slot.read()?.map(|len| (len, None)).collect()),
            Self::Awaited(slot) => slot.read(|moved| vec![(moved.size.len, Some(moved.size.total))]),
        }
    }
}
