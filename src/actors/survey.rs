//! Gathers the requests that wait. Each actor has a `survey` module that adds its own.
//!
//! It reads what the actors keep anyway, so all that it costs them is a time beside each request.

use rustc_hash::FxHashMap;

use crate::actors::message::{Job, PathId, Service};
use crate::actors::time::Time;
use crate::telemetry::report::{Description, Kind, Message, REQUESTS_LISTED_MAX, Wait};
use crate::wire::{PeerId, StreamId};

/// How an actor knows the peer that a request waits on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Via {
    Stream(StreamId),
    /// A `Dial`, with its token, that has had no answer.
    Dial(Service, u64),
    Nobody,
}

pub(super) struct Waiter {
    pub(super) what: Description,
    pub(super) wait: Wait,
    pub(super) since: Time,
    pub(super) peer: Option<PeerId>,
}

#[derive(Default)]
pub(super) struct Survey {
    /// The device fills this first.
    pub(super) peers: FxHashMap<Via, PeerId>,
    /// Oldest first.
    pub(super) oldest: Vec<Waiter>,
    pub(super) counts: FxHashMap<Option<PeerId>, usize>,
    pub(super) unmatched: usize,
    /// The first of the tagged ones among them.
    pub(super) messages: Vec<(Message, Via)>,
    pub(super) ranks: FxHashMap<PeerId, u32>,
    /// Each path's capacity in bytes per second, and whether that is far behind.
    pub(super) speeds: FxHashMap<(PeerId, PathId), (Option<f64>, bool)>,
    pub(super) stripes_landed: u64,
}

impl Survey {
    pub(super) fn add(&mut self, what: Description, wait: Wait, since: Time, via: Via) {
        let peer = self.peers.get(&via).copied();
        *self.counts.entry(peer).or_default() += 1;
        let at = self.oldest.partition_point(|other| other.since <= since);
        if at < REQUESTS_LISTED_MAX {
            self.oldest.truncate(REQUESTS_LISTED_MAX - 1);
            self.oldest.insert(at, Waiter { what, wait, since, peer });
        }
    }

    pub(super) fn add_job(&mut self, job: &Job, kind: Kind, wait: Wait, since: Time, stream: StreamId) {
        job.describe(kind).into_iter().for_each(|what| self.add(what, wait, since, Via::Stream(stream)));
    }
}
