//! What actors note down for `multirail status` and for traces.

use std::collections::VecDeque;
use std::time::Duration;

use crate::actors::context::Context;
use crate::actors::message::{Backing, Job};
use crate::telemetry::events::{Event, Recording};
use crate::telemetry::report::{Description, Incident, Kind};
use crate::wire::PeerId;

/// How many rare events are kept.
const HISTORY_MAX: usize = 32;

/// One for each thread. Only that of the router's thread is ever read.
#[derive(Default)]
pub(super) struct Journal {
    /// The most events that it keeps. Zero while tracing is off.
    capacity: usize,
    events: VecDeque<(Duration, Event)>,
    dropped: u64,
    /// When tracing began, if requests were open by then.
    late_start: Option<Duration>,
    /// Rare events, which are always kept. The last `untold` have not been logged with an error yet.
    history: VecDeque<(u64, String)>,
    untold: usize,
    /// When this turn began, in nanoseconds. Unlike `Context::now` it runs on while the process is stopped.
    pub(super) elapsed: u64,
    pub(super) stripe_bytes_received: u64,
}

impl Journal {
    /// A `capacity` of zero ends tracing.
    pub(super) fn start_tracing(&mut self, capacity: usize, is_late: bool) {
        // At once, so that no turn has to move the events. Pages that stay unused cost nothing.
        (self.capacity, self.events, self.dropped) = (capacity, VecDeque::with_capacity(capacity), 0);
        self.late_start = is_late.then(|| Duration::from_nanos(self.elapsed));
    }

    #[cold]
    pub(super) fn remember(&mut self, what: String) {
        self.history.drain(..(self.history.len() + 1).saturating_sub(HISTORY_MAX));
        self.history.push_back((self.elapsed, what));
        self.untold = self.history.len().min(self.untold + 1);
    }

    /// For an event that ends what has just been logged, if it `is_told`.
    pub(super) fn remember_told(&mut self, what: String, is_told: bool) {
        self.remember(what);
        self.untold = if is_told { 0 } else { self.untold };
    }

    pub(super) fn history(&self) -> Vec<Incident> {
        let age = |at: u64| Duration::from_nanos(self.elapsed.saturating_sub(at)).as_secs_f64();
        self.history.iter().map(|(at, what)| Incident { age_seconds: age(*at), what: what.clone() }).collect()
    }

    /// The events since the last error that was logged, as one line.
    pub(super) fn untold(&self) -> Option<String> {
        let recent = self.history().split_off(self.history.len() - self.untold);
        let parts = Vec::from_iter(recent.iter().map(|it| format!("{:.1} s ago, {}", it.age_seconds, it.what)));
        (!parts.is_empty()).then(|| parts.join("; "))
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
            late_start: self.late_start,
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
        self.promise().map(|_| Description { tag: Some(self.tag.0.into()), ..Description::new(kind, bytes) })
    }

    pub(super) fn posted(&self, kind: Kind, peer: PeerId) -> Option<Event> {
        Some(Event::Posted(self.promise()?.request(), self.describe(kind)?, Some(peer)))
    }
}
