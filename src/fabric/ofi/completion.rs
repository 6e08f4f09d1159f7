//! Turns completions into events, and keeps receives posted.

use std::ffi::{c_int, c_void};
use std::ptr;

use libfabric_sys as sys;

use super::events::EventQueue;
use super::ledger::{Inbox, Work};
use super::nic::Parts;
use super::object::failure;
use super::port::{Port, Span, Verb};
use super::queue::{BATCH_MAX, Queue};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Destination, Endpoint, Event, Refusal};

/// More reads than it takes to empty a queue of everything that can be in flight.
const DRAIN_READS_MAX: usize = 1 << 20;

const LANDED: u64 = sys::FI_REMOTE_WRITE | sys::FI_REMOTE_CQ_DATA;

/// What an EFA NIC reports when the queue pair that it sent to does not exist.
const EFA_BAD_DESTINATION: i32 = 9;

impl Parts {
    /// Reads each queue once. Returns whether any held something.
    #[inline(always)]
    pub(super) fn read_batch(&mut self, sink: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        let any = self.read_queue(0, sink)?;
        Ok(if self.queues.slots_used() > 1 { self.read_other_queues(sink)? || any } else { any })
    }

    #[inline(never)]
    fn read_other_queues(&mut self, sink: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        (1..self.queues.slots_used()).try_fold(false, |any, slot| Ok(self.read_queue(slot, sink)? || any))
    }

    #[inline(always)]
    fn read_queue(&mut self, slot: usize, sink: &mut dyn FnMut(Event<'_>)) -> Result<bool> {
        let count = match self.queues.get(slot).map_or(Ok(0), Queue::read) {
            Ok(count) => count,
            Err(code) => return self.read_errors(slot, code, sink).map(|()| true),
        };
        for index in 0..count {
            self.take_entry(slot, index, sink);
        }
        Ok(count > 0)
    }

    #[inline(always)]
    fn take_entry(&mut self, slot: usize, index: usize, sink: &mut dyn FnMut(Event<'_>)) {
        let Some(queue) = self.queues.get(slot) else { return };
        let sys::fi_cq_data_entry { op_context, flags, len, data, .. } = *queue.entry(index);
        if flags & LANDED == LANDED {
            return sink(Event::Landed(if self.abilities.wide_notice { data } else { u64::from(data as u32) }));
        }
        match self.ledger.find(op_context) {
            Some((_, Work::PacketIn(inbox))) if len <= inbox.span.len => {
                self.idle_receives.extend_from_slice(std::slice::from_ref(inbox));
                // SAFETY: the provider has filled that much, and is not given the buffer again before the next poll.
                sink(Event::Packet(unsafe { std::slice::from_raw_parts(inbox.span.start, len) }));
            }
            Some((index, &mut Work::Operation { id, to: Some(to), late_notice: None, ref mut slice, .. })) => {
                slice.release();
                self.ledger.end_outbound(index);
                self.note_transferred(to);
                sink(Event::Completed(id, Ok(())));
            }
            _ => self.take_other_entry(op_context, len, sink),
        }
    }

    #[inline(always)]
    fn note_transferred(&mut self, to: Destination) {
        self.outbound_shares.give_back(1);
        self.destinations.transferred(to);
    }

    #[inline(never)]
    fn take_other_entry(&mut self, context: *mut c_void, len: usize, sink: &mut dyn FnMut(Event<'_>)) {
        if let Some(work) = self.ledger.take(context) {
            self.settle(work, Ok(len), sink);
        }
    }

    #[cold]
    fn read_errors(&mut self, slot: usize, code: c_int, sink: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        if code != sys::FI_EAVAIL {
            return Err(failure("fi_cq_read", code));
        }
        for _ in 0..BATCH_MAX {
            let Some(entry) = self.queues.get(slot).and_then(Queue::read_error) else { break };
            // An incoming write has no context of ours, whatever the entry says.
            let work = (entry.flags & LANDED != LANDED).then(|| self.ledger.take_failed(entry.op_context)).flatten();
            let what = match &work {
                Some(Work::PacketIn(_) | Work::NoticeIn(_) | Work::Trap(_)) => "receiving a packet",
                Some(Work::PacketOut { .. }) => "sending a packet",
                Some(Work::Operation { endpoint: Endpoint::Inbound, .. }) => "receiving data",
                Some(Work::Operation { .. }) => "sending data",
                Some(Work::Read { .. }) => "reading through the NIC",
                None if entry.flags & sys::FI_REMOTE_WRITE != 0 => "a peer's write",
                None => "a transfer",
            };
            if let Some(Work::PacketOut { to, .. }) = work
                && self.quirks.efa
                && entry.prov_errno == EFA_BAD_DESTINATION
            {
                self.destinations.note_refusal(to);
            }
            match work {
                Some(work) => self.settle(work, Err(failure(what, entry.err)), sink),
                None => sink(Event::Fault(failure(what, entry.err))),
            }
        }
        Ok(())
    }

    /// Empties the event queue. Only progress adds to it, so this ends.
    #[cold]
    pub(super) fn read_events(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        for endpoint in Endpoint::ALL.map(Some).into_iter().chain([None]) {
            let is_spare = endpoint == Some(Endpoint::Spare) && self.domains.has_own(Endpoint::Spare);
            while let Some(error) = self.domains.of(endpoint).events.as_mut().and_then(EventQueue::read_error) {
                // The rail works without a spare endpoint, so what that lacks is no limit of the rail.
                sink(Event::Fault(if is_spare { Error::new(ErrorKind::Fabric, error.to_string()) } else { error }));
            }
        }
    }

    /// Empties the queue. Nothing is posted meanwhile, so a flood of packets cannot prolong it.
    pub(super) fn drain(&mut self, sink: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        for _ in 0..DRAIN_READS_MAX {
            if !self.read_batch(sink)? {
                return Ok(());
            }
        }
        Err(Error::new(ErrorKind::Fabric, "the completion queue never empties"))
    }

    /// Ends `work`. For a receive, `outcome` holds the length that arrived.
    pub(super) fn settle(&mut self, work: Work, outcome: Result<usize>, sink: &mut dyn FnMut(Event<'_>)) {
        match work {
            // Some providers report a message that was cut short as a success, with its full length.
            Work::PacketIn(inbox) => {
                sink(Event::Fault(
                    outcome.map_or_else(|error| error, |len| wrong_length(len, self.abilities.packet_max)),
                ));
                self.idle_receives.push(self.ledger.add_inbox(inbox.span));
            }
            Work::PacketOut { buffer, route, to, packets, .. } => {
                self.send_pools[route as usize].give_back(buffer);
                self.packet_shares[route as usize].give_back(packets);
                self.destinations.sent(to, route, packets);
                // Whoever closes an endpoint knows that its packets are lost.
                if let Err(error) = outcome
                    && work.endpoint().is_none_or(|endpoint| self.ports[endpoint as usize].is_some())
                {
                    sink(Event::Fault(error));
                }
            }
            Work::NoticeIn(buffer) => self.take_notice(buffer, outcome, sink),
            Work::Trap(endpoint) => {
                if self.ports[endpoint as usize].is_some() {
                    self.idle_traps.push(endpoint);
                    sink(Event::Fault(Error::new(ErrorKind::Fabric, "a packet came to an endpoint that takes none")));
                }
            }
            Work::Read { id, slice, buffer } => {
                drop(slice);
                self.staging.give_back(buffer);
                sink(Event::Completed(id, outcome.map(drop)));
            }
            Work::Operation { id, endpoint, slice, to, late_notice } => {
                let outcome = match to.zip(late_notice) {
                    Some((to, notice)) => outcome.and_then(|len| self.send_late_notice(to, notice).map(|()| len)),
                    None => outcome,
                };
                to.into_iter().for_each(|to| self.note_transferred(to));
                let expected = slice.len();
                drop(slice);
                let outcome = outcome.and_then(|len| match endpoint {
                    Endpoint::Inbound if len != expected => Err(wrong_length(len, expected)),
                    _ => Ok(()),
                });
                sink(Event::Completed(id, outcome));
            }
        }
    }

    /// Posts the receives that have completed. What the provider will not take now stays idle.
    ///
    /// The native tcp provider keeps one line of connections that wait for a receive, for the
    /// whole domain, and serves only its head. A packet that strays to an endpoint with no
    /// receives would stand there for ever, with the control endpoint behind it. Hence the traps.
    #[inline(always)]
    pub(super) fn repost(&mut self, control: &Port) -> Result<()> {
        while let Some(&Inbox { span, context }) = self.idle_receives.last() {
            // SAFETY: the buffer and its context are idle, and outlive the control endpoint.
            match unsafe { control.post(Verb::Receive, span, context) } {
                Ok(()) => self.idle_receives.pop(),
                Err(refusal) => return postponed(refusal),
            };
        }
        if self.lacks_other_receives() { self.repost_others() } else { Ok(()) }
    }

    #[inline(always)]
    pub(super) fn lacks_other_receives(&self) -> bool {
        !self.idle_traps.is_empty() || self.quirks.verbs
    }

    #[inline(never)]
    fn repost_others(&mut self) -> Result<()> {
        while let Some(&endpoint) = self.idle_traps.last() {
            let span =
                Span { start: self.trap_room.at(0), len: self.abilities.packet_max, descriptor: ptr::null_mut() };
            if let Some(port) = &self.ports[endpoint as usize]
                // SAFETY: the room outlives the endpoints, and only the provider touches it.
                && let Err(refusal) = unsafe { self.ledger.post(port, Verb::Receive, span, || Work::Trap(endpoint)) }
            {
                return postponed(refusal);
            }
            self.idle_traps.pop();
        }
        if self.quirks.verbs {
            return self.post_notice_receives().or_else(postponed);
        }
        Ok(())
    }
}

fn postponed(refusal: Refusal) -> Result<()> {
    match refusal {
        Refusal::Again => Ok(()),
        Refusal::Failed(error) => Err(error),
    }
}

#[cold]
fn wrong_length(len: usize, room: usize) -> Error {
    Error::new(ErrorKind::Fabric, format!("{len} bytes arrived for a receive of {room}"))
}
