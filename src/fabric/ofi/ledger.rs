//! Everything that has been posted and has not completed.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;

use libfabric_sys::fi_context2;

use super::buffers::{Buffer, Pages};
use super::port::{Port, Span, Verb};
use crate::error::Result;
use crate::fabric::{Destination, Endpoint, OpId, Refusal, Route};
use crate::memory::Slice;
use crate::table::{Table, refill};

/// The most operations in flight on the inbound endpoint, and on the outbound one. They are
/// counted apart so that receives that wait cannot keep out the sends that they wait for.
const OPERATIONS_MAX: usize = 1 << 16;

/// The context of failed work rests until this many others have failed. Before libfabric 2.2, `efa` reports
/// a failure once for each packet of a message, and a repeat must not end whatever has the context by then.
const RESTING_MAX: usize = 1 << 14;

/// Room for all operations and resting contexts, and far more packets than the pools allow.
const ENTRIES_MAX: usize = 3 * OPERATIONS_MAX;

/// A receive for packets. It keeps its place in the ledger until it fails.
#[derive(Clone, Copy)]
pub(super) struct Inbox {
    pub(super) span: Span,
    pub(super) context: *mut c_void,
}

// SAFETY: both point into pages of the same rail, which belong to no thread.
unsafe impl Send for Inbox {}

pub(super) enum Work {
    PacketIn(Inbox),
    PacketOut {
        buffer: Buffer,
        route: Route,
        to: Destination,
        /// Itself, and those injected since the last that took a buffer.
        packets: u32,
        /// What the provider reads in place of `buffer`.
        _lent: Option<Arc<Vec<u8>>>,
    },
    /// A receive on the inbound endpoint, into a staging buffer. `notices.rs` explains it.
    NoticeIn(Buffer),
    /// A receive on an endpoint that expects no packets.
    Trap(Endpoint),
    Operation {
        id: OpId,
        endpoint: Endpoint,
        slice: Slice,
        /// `None` for a receive.
        to: Option<Destination>,
        /// To be sent when the write has succeeded.
        late_notice: Option<u64>,
    },
    /// A fill or a flush: a read between `slice` and a staging buffer.
    Read {
        id: OpId,
        slice: Slice,
        buffer: Buffer,
    },
}

impl Work {
    /// `None` is the control endpoint.
    pub(super) fn endpoint(&self) -> Option<Endpoint> {
        match *self {
            Self::PacketIn(_) | Self::PacketOut { route: Route::Control, .. } => None,
            Self::PacketOut { route: Route::Spare, .. } => Some(Endpoint::Spare),
            Self::Read { .. } | Self::NoticeIn(_) => Some(Endpoint::Inbound),
            Self::Trap(endpoint) | Self::Operation { endpoint, .. } => Some(endpoint),
        }
    }
}

pub(super) struct Ledger {
    /// `None` is free, or rests.
    entries: Table<Option<Work>>,
    /// Oldest first.
    resting: VecDeque<usize>,
    /// An `fi_context2` for each entry. Its address gives the index, so a context that the
    /// provider hands back is never dereferenced.
    contexts: Pages,
    operations: [usize; 3],
}

impl Ledger {
    pub(super) fn new() -> Result<Self> {
        let contexts = Pages::new(ENTRIES_MAX * size_of::<fi_context2>())?;
        Ok(Self { entries: Table::default(), resting: VecDeque::new(), contexts, operations: [0; 3] })
    }

    /// Posts `verb`, and keeps the `work` that it makes until that is taken out again. Returns its place.
    ///
    /// # Safety
    /// As [`Port::post`], with `work` being what keeps `span` valid.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        port: &Port,
        verb: Verb<'_>,
        span: Span,
        work: impl FnOnce() -> Work,
    ) -> Result<usize, Refusal> {
        let (index, entry) = self.entries.add();
        refill(entry, Some(work()));
        if let Some(Work::Operation { endpoint, .. }) = *entry {
            self.operations[endpoint as usize] += 1;
            if self.operations[endpoint as usize] > OPERATIONS_MAX {
                return Err(self.refuse(index, Refusal::Again));
            }
        }
        // SAFETY: the context is this entry's alone, and the caller vouches for the rest.
        unsafe { port.post(verb, span, self.context(index)) }.map_err(|refusal| self.refuse(index, refusal))?;
        Ok(index)
    }

    #[cold]
    fn refuse(&mut self, index: usize, refusal: Refusal) -> Refusal {
        self.remove(index);
        refusal
    }

    #[inline(always)]
    fn context(&self, index: usize) -> *mut c_void {
        self.contexts.at(index * size_of::<fi_context2>()).cast()
    }

    /// For a buffer that is to be posted again and again.
    pub(super) fn add_inbox(&mut self, span: Span) -> Inbox {
        let (index, _) = self.entries.add();
        let inbox = Inbox { span, context: self.context(index) };
        self.entries[index] = Some(Work::PacketIn(inbox));
        inbox
    }

    /// The work of `context` and its place, unless that is null or not ours.
    #[inline(always)]
    pub(super) fn find(&mut self, context: *mut c_void) -> Option<(usize, &mut Work)> {
        let index = self.index_of(context)?;
        Some((index, self.entries.peek(index)?.as_mut()?))
    }

    /// Forgets an operation of the outbound endpoint that has let go of its slice.
    #[inline(always)]
    pub(super) fn end_outbound(&mut self, index: usize) {
        self.operations[Endpoint::Outbound as usize] -= 1;
        refill(self.entries.remove(index), None);
    }

    /// For the write at `index`.
    pub(super) fn postpone_notice(&mut self, index: usize, notice: u64) {
        if let Some(Work::Operation { late_notice, .. }) = &mut self.entries[index] {
            *late_notice = Some(notice);
        }
    }

    /// Returns `None` for a context that is null or not ours.
    #[inline(always)]
    pub(super) fn take(&mut self, context: *mut c_void) -> Option<Work> {
        self.remove(self.index_of(context)?)
    }

    /// Like [`Self::take`], for work that has failed.
    pub(super) fn take_failed(&mut self, context: *mut c_void) -> Option<Work> {
        let index = self.index_of(context)?;
        let work = self.entries.peek(index)?.take()?;
        self.discount(&work);
        self.resting.push_back(index);
        if let Some(oldest) = (self.resting.len() > RESTING_MAX).then(|| self.resting.pop_front()).flatten() {
            self.entries.remove(oldest);
        }
        Some(work)
    }

    #[inline(always)]
    fn index_of(&self, context: *mut c_void) -> Option<usize> {
        let offset = context.addr().wrapping_sub(self.contexts.extent().start.addr());
        offset.is_multiple_of(size_of::<fi_context2>()).then_some(offset / size_of::<fi_context2>())
    }

    /// Whether `endpoint` holds a transfer of user memory.
    pub(super) fn has_operations(&self, endpoint: Endpoint) -> bool {
        self.operations[endpoint as usize] > 0
    }

    /// Call only once no completion of `endpoint` can be read any more.
    pub(super) fn take_all(&mut self, endpoint: Endpoint) -> Vec<Work> {
        let own = self.entries.find_all(|work| work.as_ref().and_then(Work::endpoint) == Some(endpoint));
        own.into_iter().filter_map(|index| self.remove(index)).collect()
    }

    #[inline(always)]
    fn remove(&mut self, index: usize) -> Option<Work> {
        let work = self.entries.peek(index)?.take()?;
        self.entries.remove(index);
        self.discount(&work);
        Some(work)
    }

    #[inline(always)]
    fn discount(&mut self, work: &Work) {
        if let Work::Operation { endpoint, .. } = work {
            self.operations[*endpoint as usize] -= 1;
        }
    }
}
