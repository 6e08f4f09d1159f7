//! The baseline: messages straight on libfabric, with no protocol around them.

use std::ffi::c_void;
use std::mem;

use libfabric_sys::{FI_REMOTE_CQ_DATA, fi_context2, fi_cq_data_entry};
use multirail::DeviceInfo;

use crate::Result;
use crate::arena::Arena;
use crate::endpoint::Endpoint;
use crate::exchange::{Link, WINDOW, check_size};
use crate::processes::Channel;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verb {
    /// Injected where the provider allows it.
    Tagged,
    /// The writer does not wait for the receiver to post, so no real protocol can do better.
    Writedata,
}

impl Verb {
    pub(crate) fn name(self) -> &'static str {
        ["tagged", "writedata"][self as usize]
    }
}

/// One endpoint on each of multirail's rails.
pub(crate) struct Raw {
    rails: Vec<Endpoint>,
    /// Those of the sends, and then those of the receives, by slot. Leaked, like the arenas.
    contexts: *mut fi_context2,
    completions: [fi_cq_data_entry; 2 * WINDOW],
    sent: [bool; WINDOW],
    /// The size that a tagged receive has completed with.
    received: [Option<usize>; WINDOW],
    /// How many writes have landed in a slot, and have not been asked about.
    landed: [usize; WINDOW],
}

impl Raw {
    pub(crate) fn connect(channel: &Channel, device: &DeviceInfo, outbound: &Arena, inbound: &Arena) -> Result<Self> {
        let open = |rail| Endpoint::open(&device.provider, rail, outbound, inbound);
        let mut rails = device.rails.iter().map(open).collect::<Result<Vec<_>>>()?;
        let cards = channel.trade(&rails.iter().map(|rail| rail.card.clone()).collect::<Vec<_>>(), || Ok(()))?;
        if cards.len() != rails.len() {
            return Err(format!("this side has {} rails, and the other has {}", rails.len(), cards.len()).into());
        }
        rails.iter_mut().zip(cards).try_for_each(|(rail, card)| rail.meet(card))?;
        // SAFETY: both hold only numbers and raw pointers.
        let (contexts, completions) = unsafe { (mem::zeroed::<[fi_context2; 2 * WINDOW]>(), mem::zeroed()) };
        let contexts = Box::into_raw(Box::new(contexts)).cast();
        Ok(Self { rails, contexts, completions, sent: [false; WINDOW], received: [None; WINDOW], landed: [0; WINDOW] })
    }

    /// Whole messages go over the first `rails_max` rails in turn.
    ///
    /// # Safety
    ///
    /// The arenas are those that `connect` was given.
    pub(crate) unsafe fn link<'a>(
        &'a mut self,
        verb: Verb,
        rails_max: usize,
        outbound: &'a Arena,
        inbound: &'a Arena,
    ) -> RawLink<'a> {
        RawLink { rails: rails_max.min(self.rails.len()), raw: self, verb, outbound, inbound }
    }

    pub(crate) fn close(self) -> Result<()> {
        self.rails.into_iter().try_for_each(Endpoint::close)
    }
}

pub(crate) struct RawLink<'a> {
    raw: &'a mut Raw,
    verb: Verb,
    rails: usize,
    outbound: &'a Arena,
    inbound: &'a Arena,
}

impl RawLink<'_> {
    fn rail(&self, number: usize) -> &Endpoint {
        // A division would show in the figures for shared memory.
        &self.raw.rails[if self.rails == 1 { 0 } else { number % self.rails }]
    }

    fn context(&self, index: usize) -> *mut c_void {
        self.raw.contexts.wrapping_add(index).cast()
    }

    fn poll(&mut self) -> Result<()> {
        let raw = &mut *self.raw;
        for rail in &raw.rails[..self.rails] {
            for entry in rail.poll(&mut raw.completions)? {
                let index = entry.op_context.addr().wrapping_sub(raw.contexts.addr()) / size_of::<fi_context2>();
                // Only a write that has landed comes without one of our contexts.
                match index {
                    ..WINDOW => raw.sent[index] = true,
                    _ if index < 2 * WINDOW => raw.received[index - WINDOW] = Some(entry.len),
                    _ if entry.flags & FI_REMOTE_CQ_DATA != 0 => raw.landed[entry.data as usize] += 1,
                    _ => return Err(format!("a raw completion with flags {:#x} is unknown", entry.flags).into()),
                }
            }
        }
        Ok(())
    }

    /// A provider that has refused a post finds room only by making progress.
    fn unless_full(&mut self, posted: bool) -> Result<bool> {
        if posted { Ok(true) } else { self.poll().map(|()| false) }
    }
}

impl Link for RawLink<'_> {
    fn try_send(&mut self, number: usize, size: usize) -> Result<bool> {
        let (slot, rail) = (number % WINDOW, self.rail(number));
        let data = libc::iovec { iov_base: self.outbound.address(size, slot).cast(), iov_len: size };
        let inject = self.verb == Verb::Tagged && size <= rail.inject_max;
        // SAFETY: the slot lies in the outbound arena, and its context is free until the window comes round.
        let posted = unsafe {
            match self.verb {
                _ if inject => rail.inject(data, slot as u64),
                Verb::Tagged => rail.send(data, slot as u64, self.context(slot)),
                Verb::Writedata => {
                    let offset = data.iov_base.addr() - self.outbound.address(0, 0).addr();
                    rail.write(data, offset, slot as u64, self.context(slot))
                }
            }
        }?;
        self.raw.sent[slot] = posted && inject;
        self.unless_full(posted)
    }

    fn try_receive(&mut self, number: usize, room: usize) -> Result<bool> {
        if self.verb == Verb::Writedata {
            return Ok(true);
        }
        let slot = number % WINDOW;
        let room = libc::iovec { iov_base: self.inbound.address(room, slot).cast(), iov_len: room };
        // SAFETY: the slot lies in the inbound arena, and its context is free until the window comes round.
        let posted = unsafe { self.rail(number).receive(room, slot as u64, self.context(WINDOW + slot)) }?;
        self.unless_full(posted)
    }

    fn sent(&mut self, number: usize) -> Result<bool> {
        let slot = number % WINDOW;
        if !self.raw.sent[slot] {
            self.poll()?;
        }
        Ok(self.raw.sent[slot])
    }

    fn received(&mut self, number: usize, size: usize) -> Result<bool> {
        let slot = number % WINDOW;
        if self.raw.received[slot].is_none() && self.raw.landed[slot] == 0 {
            self.poll()?;
        }
        // Not every provider gives the size of a write that has landed.
        if self.raw.landed[slot] > 0 {
            self.raw.landed[slot] -= 1;
            return Ok(true);
        }
        self.raw.received[slot].take().map_or(Ok(false), |seen| check_size(seen, size).map(|()| true))
    }

    fn idle(&mut self) -> Result<()> {
        self.poll()
    }
}
