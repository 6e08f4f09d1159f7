//! Everything that has been posted and has not completed.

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

/// Room for all operations, and far more packets than the pools allow.
const ENTRIES_MAX: usize = 3 * OPERATIONS_MAX;

pub(super) enum Work {
    PacketIn(Buffer),
    PacketOut {
        buffer: Buffer,
        route: Route,
        to: Destination,
    },
    /// A receive on an endpoint that expects no packets.
    Trap(Endpoint),
    Operation {
        id: OpId,
        endpoint: Endpoint,
        slice: Slice,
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
            Self::Read { .. } => Some(Endpoint::Inbound),
            Self::Trap(endpoint) | Self::Operation { endpoint, .. } => Some(endpoint),
        }
    }
}

pub(super) struct Ledger {
    entries: Slab<Work>,
    /// An `fi_context2` for each entry. Its address gives the index, so a context that the
    /// provider hands back is never dereferenced.
    contexts: Pages,
    operations: [usize; 3],
}

impl Ledger {
    pub(super) fn new() -> Result<Self> {
        let contexts = Pages::new(ENTRIES_MAX * size_of::<fi_context2>())?;
        Ok(Self { entries: Slab::new(), contexts, operations: [0; 3] })
    }

    /// Posts `verb`, and keeps `work` until it is taken out again.
    ///
    /// # Safety
    /// As [`Port::post`], with `work` being what keeps `span` valid.
    pub(super) unsafe fn post(&mut self, port: &Port, verb: Verb, span: Span, work: Work) -> Result<(), Refusal> {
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
        self.entries.insert(work);
        Ok(())
    }

    /// Returns `None` for a context that is null or not ours.
    pub(super) fn take(&mut self, context: *mut c_void) -> Option<Work> {
        let offset = context.addr().checked_sub(self.contexts.at(0).addr())?;
        if offset % size_of::<fi_context2>() != 0 {
            return None;
        }
        self.remove(offset / size_of::<fi_context2>())
    }

    /// Call only once `endpoint` is closed and the queue is empty.
    pub(super) fn take_all(&mut self, endpoint: Endpoint) -> Vec<Work> {
        let own = self.entries.iter().filter(|(_, work)| work.endpoint() == Some(endpoint));
        let indices: Vec<_> = own.map(|(index, _)| index).collect();
        indices.into_iter().filter_map(|index| self.remove(index)).collect()
    }

    fn remove(&mut self, index: usize) -> Option<Work> {
        let work = self.entries.try_remove(index)?;
        if let Work::Operation { endpoint, .. } = work {
            self.operations[endpoint as usize] -= 1;
        }
        Some(work)
    }
}
