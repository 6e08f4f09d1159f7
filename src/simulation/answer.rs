//! How a caller hears how a stream request ended.

use std::sync::Arc;

use crate::actors::{JobSlot, Reply};
use crate::error::Result;

/// A slot for each part.
#[derive(Default)]
pub(super) struct Answer(Vec<JobSlot>);

impl Answer {
    /// For the next part, as a Rust caller asks if it is `counted`, and otherwise as NCCL does.
    pub(super) fn reply(&mut self, counted: bool) -> Reply {
        let mut slot = JobSlot::new();
        let promise = slot.restart();
        self.0.push(slot);
        if counted { Reply::Counted(Arc::default(), promise) } else { Reply::Caller(promise) }
    }

    pub(super) fn is_done(&self) -> bool {
        self.0.iter().all(JobSlot::is_done)
    }

    /// By part: the bytes that moved, and the message's length.
    pub(super) fn read(&self) -> Result<Vec<(usize, usize)>> {
        self.0.iter().map(|slot| slot.status().map(|status| (status.len, status.total))).collect()
    }
}
