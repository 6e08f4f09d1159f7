//! The two ends of a stream, and their requests.

use std::sync::{Arc, Mutex};

use super::engine::Engine;
use super::{Device, GROUP_MAX};
use crate::actors::{Backing, DeviceMsg, Job, Moved, Msg, ReceiverMsg, Reply, SenderMsg};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Slice;
use crate::slot::Slot;
use crate::wire::{Notice, StreamId, Tag};

/// The most buffers that one end may have in flight.
const JOBS_MAX: usize = Notice::SLOTS;

/// What an end shares with its requests, which may outlive it.
struct Shared {
    engine: Arc<Engine>,
    /// Slots of finished requests, so that steady traffic allocates none.
    spare: Mutex<Vec<Slot<Moved>>>,
}

/// Either end. Dropping it closes the stream.
pub(super) struct End {
    device: Device,
    id: StreamId,
    shared: Arc<Shared>,
    /// Each job in flight holds a clone.
    tickets: Arc<()>,
}

impl End {
    pub(super) fn new(device: Device, engine: Arc<Engine>, id: StreamId) -> Self {
        Self { device, id, shared: Arc::new(Shared { engine, spare: Mutex::default() }), tickets: Arc::default() }
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.shared.engine
    }

    /// Returns `None`, having taken nothing, if the end has no room.
    fn post(
        &self,
        parts: impl ExactSizeIterator<Item = (Slice, u32)>,
        wrap: fn(StreamId, Job) -> Msg,
    ) -> Option<Pending> {
        let count = parts.len();
        if Arc::strong_count(&self.tickets) - 1 + count > JOBS_MAX {
            // NCCL tests nothing while it holds no request.
            self.engine().executor.assist();
            return None;
        }
        let spare = self.shared.spare.try_lock().ok().and_then(|mut spare| spare.pop());
        let slot = spare.and_then(|mut slot| slot.recycle().then_some(slot)).unwrap_or_else(Slot::new);
        for (part, (buffer, tag)) in (0..).zip(parts) {
            let reply = Reply::Caller { ticket: self.tickets.clone(), part, made: false, promise: slot.promise() };
            let job = Job { buffer, tag: Tag(tag), backing: Backing::Registered, reply };
            self.engine().executor.send(wrap(self.id, job));
        }
        Some(Pending { shared: self.shared.clone(), slot: Some(slot), parts: count })
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.engine().call_from_drop(|flushed| DeviceMsg::Drop(self.id, flushed));
    }
}

/// The sending end of a stream.
pub(crate) struct Sender(pub(super) End);

impl Sender {
    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    /// `None` is back-pressure: try again.
    pub(crate) fn post(&self, source: Slice, tag: u32) -> Result<Option<Pending>> {
        Ok(self.0.post([(source, tag)].into_iter(), |id, job| Msg::Sender(id, SenderMsg::Send(job))))
    }
}

/// The receiving end of a stream.
pub(crate) struct Receiver(pub(super) End);

impl Receiver {
    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    /// One request for all of `parts`. A message is cut to fit. `None` is back-pressure: try again.
    pub(crate) fn post(&self, parts: impl ExactSizeIterator<Item = (Slice, u32)>) -> Result<Option<Pending>> {
        if !(1..=GROUP_MAX).contains(&parts.len()) {
            let message = format!("a receive takes 1 to {GROUP_MAX} buffers, not {}", parts.len());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(self.0.post(parts, |id, job| Msg::Receiver(id, ReceiverMsg::Receive(job))))
    }
}

/// A send or receive that has been posted. Dropping it does not stop it.
pub(crate) struct Pending {
    shared: Arc<Shared>,
    /// `None` only while dropping.
    slot: Option<Slot<Moved>>,
    parts: usize,
}

impl Pending {
    /// Makes progress. `Some` once the request is over and its buffers are free.
    pub(crate) fn test(&self) -> Option<Result<()>> {
        self.slot.as_ref().filter(|slot| self.shared.engine.test(slot)).map(|slot| slot.read(|_| ()))
    }

    /// The bytes that one part moved, once the request has succeeded.
    pub(crate) fn size(&self, part: usize) -> usize {
        self.slot.as_ref().and_then(|slot| slot.read(|moved| moved.sizes[part].len).ok()).unwrap_or(0)
    }

    pub(crate) fn parts(&self) -> usize {
        self.parts
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some(mut spare) = self.shared.spare.try_lock().ok().filter(|spare| spare.len() < JOBS_MAX) {
            spare.extend(self.slot.take());
        }
    }
}
