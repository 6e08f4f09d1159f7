//! Stream requests for the C fronts: borrowed slices, tags and groups, and no allocation.

use std::sync::Arc;

use super::engine::forked;
use super::stream::{End, JOBS_MAX};
use super::{Device, GROUP_MAX, Receiver, Sender};
use crate::actors::{Backing, Job, LoopbackMsg, Moved, Msg};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Slice;
use crate::slot::Slot;
use crate::wire::Tag;

impl End {
    /// Returns `None`, having taken nothing, if the end has no room.
    fn post(self: &Arc<Self>, parts: impl ExactSizeIterator<Item = (Slice, u32)>) -> Option<Pending> {
        self.post_as(parts, |job| self.transfer(job))
    }

    fn post_as(
        self: &Arc<Self>,
        parts: impl ExactSizeIterator<Item = (Slice, u32)>,
        address: impl Fn(Job) -> Msg,
    ) -> Option<Pending> {
        let count = parts.len();
        if !self.has_room(count) {
            // NCCL tests nothing while it holds no request.
            self.engine.executor.assist();
            return None;
        }
        let slot = self.spare.try_lock().ok().and_then(|mut spare| spare.pop()).unwrap_or_else(Slot::new);
        for (part, (buffer, tag)) in (0..).zip(parts) {
            self.engine.executor.send(address(self.job(&slot, part, buffer, Tag(tag), Backing::Registered)));
        }
        Some(Pending { end: self.clone(), slot: Some(slot), parts: count })
    }

    fn close_and_linger(&self) {
        let slot = Slot::new();
        self.close(slot.promise());
        self.engine.wait(&slot, None);
    }
}

impl Sender {
    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    /// `None` is back-pressure: try again.
    pub(crate) fn post(&self, source: Slice, tag: u32) -> Result<Option<Pending>> {
        Ok(self.0.post([(source, tag)].into_iter()))
    }

    /// Fails what is in flight, and waits a bounded time for the peer's ack. Post nothing after it.
    pub(crate) fn close_and_linger(&self) {
        self.0.close_and_linger();
    }
}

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
        Ok(self.0.post(parts))
    }

    /// Done once the accelerator sees what receives have delivered to `parts`, of which there are at
    /// most [`GROUP_MAX`]. Unless it is `patient`, a dead rail fails it soon. `None` is back-pressure.
    pub(crate) fn flush(&self, parts: impl ExactSizeIterator<Item = Slice>, patient: bool) -> Option<Pending> {
        assert!(parts.len() <= GROUP_MAX, "a flush takes {GROUP_MAX} buffers");
        self.0.post_as(parts.map(|part| (part, 0)), |job| Msg::Loopback(LoopbackMsg::Flush { job, patient }))
    }

    /// As for a sender: the peer's last sends complete only when our acks have reached it.
    pub(crate) fn close_and_linger(&self) {
        self.0.close_and_linger();
    }
}

/// A send or receive that has been posted. Dropping it does not stop it.
pub(crate) struct Pending {
    end: Arc<End>,
    /// `None` once it has succeeded.
    slot: Option<Slot<Moved>>,
    parts: usize,
}

impl Pending {
    /// Makes progress. `Some` once the request is over and its buffers are free. If it has
    /// succeeded, `report` gets each part and the bytes that it moved, the first time.
    #[inline]
    pub(crate) fn test(&mut self, mut report: impl FnMut(usize, usize)) -> Option<Result<()>> {
        let (engine, Some(slot)) = (&self.end.engine, &self.slot) else { return Some(Ok(())) };
        if !engine.is_ours() {
            return Some(Err(forked()));
        }
        let sizes = |moved: &mut Moved| (0..self.parts).for_each(|part| report(part, moved.sizes[part].len));
        let result = engine.test(slot).then(|| slot.read(sizes))?;
        // With no error in it, a slot is fit for another request as it is: that writes all that it reads.
        if let Some(slot) = self.slot.take_if(|_| result.is_ok())
            && let Some(mut spare) = self.end.spare.try_lock().ok().filter(|spare| spare.len() < JOBS_MAX)
        {
            spare.push(slot);
        }
        Some(result)
    }
}
