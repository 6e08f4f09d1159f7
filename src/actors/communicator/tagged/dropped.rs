//! Passes the message of a receive that its caller has dropped on to the next receive that takes it.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::Group;
use super::matching::{Key, keys_that_fit};
use super::receiving::{Arrival, Body};
use crate::actors::context::Context;
use crate::actors::message::{Dropped, Loan, Pattern, Status};
use crate::request::RequestId;
use crate::wire::Envelope;

/// Messages of dropped receives, by their numbers. They come before the unexpected ones.
#[derive(Default)]
pub(super) struct Returned {
    all: FxHashMap<u64, Arrival>,
    by_key: BTreeSet<(Key, u64)>,
}

impl Returned {
    fn insert(&mut self, number: u64, arrival: Arrival) {
        self.by_key.extend(keys_that_fit(arrival.envelope).into_iter().flatten().map(|key| (key, number)));
        self.all.insert(number, arrival);
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn find(&self, pattern: &Pattern) -> Option<(u64, &Arrival)> {
        let &(_, number) = self.by_key.range((pattern.key(), 0)..=(pattern.key(), u64::MAX)).next()?;
        Some((number, &self.all[&number]))
    }

    pub(super) fn take(&mut self, pattern: &Pattern) -> Option<Arrival> {
        let (number, _) = self.find(pattern)?;
        let arrival = self.all.remove(&number)?;
        keys_that_fit(arrival.envelope).into_iter().flatten().for_each(|key| _ = self.by_key.remove(&(key, number)));
        Some(arrival)
    }
}

/// A receive that has matched such a message, which is still on its way into the dropped buffer.
pub(super) struct Heir {
    pub(super) loan: Loan,
    pub(super) status: Status,
    pub(super) dropped: Box<Dropped>,
}

impl Group {
    pub(super) fn take_dropped(&mut self, context: u64, dropped: Box<Dropped>, cx: &mut Context) {
        let request = dropped.slot.request();
        self.cancel(&dropped.slot, cx);
        let (status, dropped) = match self.heirs.iter().position(|heir| heir.loan.request() == request) {
            Some(at) => {
                let Heir { status, dropped, .. } = self.heirs.remove(at);
                (Some(status), dropped)
            }
            None if dropped.slot.is_done() => (dropped.slot.status().ok(), dropped),
            None => (self.status_in_transit(request), dropped),
        };
        let Some(Status { source, tag, total, .. }) = status else { return };
        let (envelope, number) = (Envelope { context, source, tag }, dropped.slot.number());
        let arrival = Arrival { envelope, body: Body::Returned { total, dropped } };
        match self.unpost_for(envelope, cx) {
            Some(loan) => self.deliver(arrival, loan, cx),
            None => self.returned.insert(number, arrival),
        }
    }

    fn status_in_transit(&self, request: RequestId) -> Option<Status> {
        let moving = self.transfers.iter().map(|(_, it)| (it.promise.request(), it.status));
        let awaited = self.peers.iter().flat_map(|peer| &peer.awaited).map(|(loan, status, _)| (loan, *status));
        let links = self.peers.iter().filter_map(|peer| peer.inbound.as_ref());
        let queued = links.flat_map(|link| &link.backlog).map(|it| (&it.loan, it.status));
        let mut all = moving.chain(awaited.chain(queued).map(|(loan, status)| (loan.request(), status)));
        all.find(|&(other, _)| other == request).map(|(_, status)| status)
    }

    /// Completes the heirs whose messages have come, or never will.
    #[cold]
    pub(super) fn pay_heirs(&mut self, cx: &mut Context) {
        for Heir { loan, dropped, .. } in self.heirs.extract_if(.., |heir| heir.dropped.slot.is_done()) {
            let result = dropped.slot.status();
            let result = result.map(|it| Status { len: loan.buffer.copy_from(&dropped.buffer, it.len), ..it });
            loan.promise.set_number(dropped.slot.number());
            loan.finish(result, cx);
        }
    }
}
