//! What actors note down for `multirail status` and for traces.

use std::collections::VecDeque;
use std::time::Duration;

use crate::actors::context::Context;
use crate::actors::message::{Backing, Job};
use crate::telemetry::events::{Event, Recording};
use crate::telemetry::report::{Description, Kind};
use crate::wire::PeerId;

/// One for each thread. Only that of the router's thread is ever read.
#[derive(Default)]
pub(super) struct Journal {
    /// The most events that it keeps. Zero while tracing is off.
    capacity: usize,
    events: VecDeque<(Duration, Event)>,
    dropped: u64,
    /// When this turn began, in nanoseconds. Unlike `Context::now` it runs on while the process is stopped.
    pub(super) elapsed: u64,
    pub(super) stripe_bytes_received: u64,
}

impl Journal {
    pub(super) fn start_tracing(&mut self, capacity: usize) {
        // At once, so that no turn has to move the events. Pages that stay unused cost nothing.
        (self.capacity, self.events) = (capacity, VecDeque::with_capacity(capacity));
    }

    #[inline(always)]
    pub(super) fn is_tracing(&self) -> bool {
        self.capacity != 0
    }

    pub(super) fn recording(&self) -> Recording {
        let events = self.events.iter().cloned().collect();
        Recording {
            events,
            dropped: self.dropped,
            taken_at: Duration::from_nanos(self.elapsed),
            ..Recording::default()
        }
    }

    #[cold]
    #[inline(never)]
    fn record<E: Into<Option<Event>>>(&mut self, event: impl FnOnce() -> E) {
        let Some(event) = event().into() else { return };
        if self.events.len() == self.capacity {
            self.events.pop_front();
            self.dropped += 1;
        }
        self.events.push_back((Duration::from_nanos(self.elapsed), event));
    }
}

impl Context {
    /// One branch while tracing is off.
    #[inline(always)]
    pub(super) fn trace<E: Into<Option<Event>>>(&mut self, event: impl FnOnce() -> E) {
        if self.journal.is_tracing() {
            self.journal.record(event);
        }
    }
}

/// A job of a service gets `None` from both of these: the service speaks for it.
impl Job {
    pub(super) fn describe(&self, kind: Kind) -> Option<Description> {
        let bytes = (self.backing != Backing::Unsized).then(|| self.buffer.len() as u64);
        self.promise().map(|_| Description { kind, bytes, tag: Some(self.tag.0.into()), rank: None })
    }

    pub(super) fn posted(&self, kind: Kind, peer: PeerId) -> Option<Event> {
        Some(Event::Posted(self.promise()?.request(), self.describe(kind)?, Some(peer)))
    }
}
