//! Everything that has been posted and has not completed.

use std::collections::VecDeque;
use std::ffi::c_void;

use libfabric_sys::fi_context2;
use slab::Slab;

use super::buffers::{Buffer, Pages};
use super::port::{Port, Span, Verb};
use crate::error::Result;
use crate::fabric::{Destination, Endpoint, OpId, Refusal, Route};
use crate::memory::Slice;

/// The most operations in flight on the inbound endpoint, and on the outbound one. They are
/// counted apart so that receives that wait cannot keep out the sends that they wait for.
const OPERATIONS_MAX: usize = 1 << 16;

/// The context of failed work rests until this many others have failed. Before libfabric 2.2, `efa` reports
/// a failure once for each packet of a message, and a repeat must not end whatever has the context by then.
const RESTING_MAX: usize = 1 << 14;

/// Room for all operations and resting contexts, and far more packets than the pools allow.
const ENTRIES_MAX: usize = 3 * OPERATIONS_MAX;

pub(super) enum Work {
    PacketIn(Buffer),
    PacketOut {
        buffer: Buffer,
        route: Route,
        to: Destination,
        /// Itself, and those injected since the last that took a buffer.
        packets: u32,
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
    /// `None` rests.
    entries: Slab<Option<Work>>,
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
        Ok(Self { entries: Slab::new(), resting: VecDeque::new(), contexts, operations: [0; 3] })
    }

    /// Posts `verb`, and keeps `work` until it is taken out again.
    ///
    /// # Safety
    /// As [`Port::post`], with `work` being what keeps `span` valid.
    #[inline(always)]
    pub(super) unsafe fn post(&mut self, port: &Port, verb: Verb<'_>, span: Span, work: Work) -> Result<(), Refusal> {
        let count = match work {
            Work::Operation { endpoint, .. } => Some(&mut self.operations[endpoint as usize]),
            _ => None,
        };
        if count.as_deref() == Some(&OPERATIONS_MAX) {
            return Err(Refusal::Again);
        }
        let context = self.contexts.at(self.entries.vacant_key() * size_of::<fi_context2>());
        // SAFETY: the context is this entry's alone, and the caller vouches for the rest.
        unsafe { port.post(verb, span, context.cast()) }?;
        if let Some(count) = count {
            *count += 1;
        }
        self.entries.insert(Some(work));
        Ok(())
    }

    /// Posts a receive for packets, at the `place` that it had before if it still has one.
    ///
    /// # Safety
    /// As [`Port::post`].
    #[inline(always)]
    pub(super) unsafe fn post_packet_receive(
        &mut self,
        port: &Port,
        span: Span,
        buffer: Buffer,
        place: Option<u32>,
    ) -> Result<(), Refusal> {
        let context = self.contexts.at(place.map_or(self.next_index(), |at| at as usize) * size_of::<fi_context2>());
        // SAFETY: the context is this buffer's alone, and the caller vouches for the rest.
        unsafe { port.post(Verb::Receive, span, context.cast()) }?;
        if place.is_none() {
            self.entries.insert(Some(Work::PacketIn(buffer)));
        }
        Ok(())
    }

    /// The place and the buffer of `context`, if it is a receive for packets. It stays in the ledger.
    #[inline(always)]
    pub(super) fn packet_receive(&self, context: *mut c_void) -> Option<(u32, Buffer)> {
        let index = self.index_of(context)?;
        match self.entries.get(index)? {
            Some(Work::PacketIn(buffer)) => Some((index as u32, *buffer)),
            _ => None,
        }
    }

    /// The context's place for the next [`Self::post`].
    pub(super) fn next_index(&self) -> usize {
        self.entries.vacant_key()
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
        let work = self.entries.get_mut(index)?.take()?;
        self.discount(&work);
        self.resting.push_back(index);
        if let Some(oldest) = (self.resting.len() > RESTING_MAX).then(|| self.resting.pop_front()).flatten() {
            self.entries.remove(oldest);
        }
        Some(work)
    }

    #[inline(always)]
    fn index_of(&self, context: *mut c_void) -> Option<usize> {
        let offset = context.addr().checked_sub(self.contexts.at(0).addr())?;
        (offset % size_of::<fi_context2>() == 0).then_some(offset / size_of::<fi_context2>())
    }

    /// Whether `endpoint` holds a transfer of user memory.
    pub(super) fn has_operations(&self, endpoint: Endpoint) -> bool {
        self.operations[endpoint as usize] > 0
    }

    /// Call only once no completion of `endpoint` can be read any more.
    pub(super) fn take_all(&mut self, endpoint: Endpoint) -> Vec<Work> {
        let own = self.entries.iter().filter(|(_, work)| work.as_ref().and_then(Work::endpoint) == Some(endpoint));
        let indices: Vec<_> = own.map(|(index, _)| index).collect();
        indices.into_iter().filter_map(|index| self.remove(index)).collect()
    }

    #[inline(always)]
    fn remove(&mut self, index: usize) -> Option<Work> {
        self.entries.get(index)?.as_ref()?;
        let work = self.entries.remove(index)?;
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
