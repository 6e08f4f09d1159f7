//! Failures that are this host's own, such as a limit on pinned memory, so that no peer is blamed for them.

use std::time::Duration;

use slog::{Logger, warn};

use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::wire::{RAILS_MAX, RailId};

/// A shortage counts as lasting for this long after a rail last met it. Pings are at most 1 s apart.
const LASTS: Duration = Duration::from_secs(3);
const WARN_EVERY: Duration = Duration::from_secs(60);

/// The limit that a rail last ran into.
#[derive(Clone)]
struct Shortage {
    error: Error,
    met_at: Time,
    warned_at: Time,
}

/// By rail.
#[derive(Default)]
pub(super) struct Shortages([Option<Shortage>; RAILS_MAX]);

impl Shortages {
    pub(super) fn note(&mut self, rail: RailId, name: &str, error: &Error, now: Time, log: &Logger) {
        let message = format!("this process cannot use {name}: {error}");
        let last = &mut self.0[rail.index()];
        let warned_at = last.as_ref().map(|it| it.warned_at).filter(|&at| now.since(at) < WARN_EVERY);
        if warned_at.is_none() {
            warn!(log, "{message}");
        }
        let (error, warned_at) = (Error::new(ErrorKind::Limit, message), warned_at.unwrap_or(now));
        *last = Some(Shortage { error, met_at: now, warned_at });
    }

    /// The shortage that explains a peer's silence, if every rail that leads to it has one.
    pub(super) fn on_all(&self, mut rails: impl Iterator<Item = RailId>, now: Time) -> Option<Error> {
        let lasting = |rail: RailId| self.0[rail.index()].as_ref().filter(|it| now.since(it.met_at) < LASTS);
        let first = lasting(rails.next()?)?;
        rails.all(|rail| lasting(rail).is_some()).then(|| first.error.clone())
    }
}
