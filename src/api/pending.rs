//! Stream requests for the C fronts: borrowed slices, tags and groups, and no allocation.
//!
//! The front keeps count: an end takes [`JOBS_MAX`](super::JOBS_MAX) sends or receive buffers at once, and fails more.

use std::sync::Arc;

use super::engine::{Engine, forked};
use super::stream::End;
use super::{Device, Receiver, Sender};
use crate::actors::{Backing, Job, LoopbackMsg, Msg, Patience, ReceiverMsg, Reply, SenderMsg};
use crate::error::Result;
use crate::memory::Slice;
use crate::size_slot::SizeSlot;
use crate::slot::Slot;
use crate::wire::{PACKET_MAX, Tag};

impl End {
    fn close_and_linger(&self) {
        let slot = Slot::new();
        self.close(Patience::Brief, slot.promise());
        self.engine.wait(&slot, None);
    }
}

impl Sender {
    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn pending(&self) -> Pending {
        Pending::new(&self.0)
    }

    #[inline]
    pub(crate) fn post(&self, pending: &mut Pending, source: Slice, tag: u32) {
        pending.slot.clear();
        // A large message would gain too little to pay for a turn of its own.
        let prompt = source.len() <= PACKET_MAX;
        self.0.engine.executor.send_as(prompt, Msg::Sender(self.0.id, SenderMsg::Send(pending.job(source, tag))));
    }

    /// Fails what is in flight, and waits for the peer's ack while that answers. Post nothing after it.
    pub(crate) fn close_and_linger(&self) {
        self.0.close_and_linger();
    }
}

impl Receiver {
    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn pending(&self) -> Pending {
        Pending::new(&self.0)
    }

    /// One request for all of `parts`, at most [`GROUP_MAX`](super::GROUP_MAX). A message is cut to fit.
    #[inline]
    pub(crate) fn post(&self, pending: &mut Pending, parts: impl Iterator<Item = (Slice, u32)>) {
        pending.slot.clear();
        for (target, tag) in parts {
            self.0.engine.executor.send(Msg::Receiver(self.0.id, ReceiverMsg::Receive(pending.job(target, tag))));
        }
    }

    /// Done once the accelerator sees what receives have delivered to `parts`, of which there are as
    /// many at most. Unless it is `patient`, a dead rail fails it soon.
    pub(crate) fn flush(&self, pending: &mut Pending, parts: impl Iterator<Item = Slice>, patient: bool) {
        pending.slot.clear();
        for part in parts {
            self.0.engine.executor.send(Msg::Loopback(LoopbackMsg::Flush { job: pending.job(part, 0), patient }));
        }
    }

    /// The same for whatever any rail has delivered to the accelerators that `parts` are on.
    pub(crate) fn flush_all(&self, pending: &mut Pending, parts: impl Iterator<Item = Slice>, patient: bool) {
        pending.slot.clear();
        for part in parts {
            self.0.engine.executor.send(Msg::Loopback(LoopbackMsg::FlushAll { job: pending.job(part, 0), patient }));
        }
    }

    /// As for a sender: the peer's last sends complete only when our acks have reached it.
    pub(crate) fn close_and_linger(&self) {
        self.0.close_and_linger();
    }
}

/// Follows a request, and once that is over can follow another. Dropping it stops nothing.
pub(crate) struct Pending {
    engine: Arc<Engine>,
    slot: SizeSlot,
}

impl Pending {
    fn new(end: &End) -> Self {
        Self { engine: end.engine.clone(), slot: SizeSlot::new() }
    }

    #[inline]
    fn job(&mut self, buffer: Slice, tag: u32) -> Job {
        Job { buffer, tag: Tag(tag), backing: Backing::Registered, reply: Reply::Poller(self.slot.add()) }
    }

    /// Makes progress. `Some` once the request is over and its buffers are free. If it has
    /// succeeded, `report` gets each part and the bytes that it moved.
    #[inline]
    pub(crate) fn test(&self, mut report: impl FnMut(usize, usize)) -> Option<Result<()>> {
        if !self.engine.is_ours() {
            return Some(Err(forked()));
        }
        let done = self.slot.is_done() || {
            self.engine.executor.assist();
            self.slot.is_done()
        };
        done.then(|| self.slot.read().map(|sizes| sizes.enumerate().for_each(|(part, size)| report(part, size))))
    }
}
