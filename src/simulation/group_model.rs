//! MPI's rules of matching, written as plainly as can be, to judge the real thing by.
//!
//! Requests are named by their place in the record. No two messages for a rank have the same length.

use std::collections::BTreeMap;

use super::group::{Kind, Request};
use crate::actors::Pattern;
use crate::error::ErrorKind;
use crate::wire::Envelope;

fn fits(pattern: Pattern, envelope: Envelope) -> bool {
    pattern.context == envelope.context
        && pattern.source.is_none_or(|source| source == envelope.source)
        && pattern.tag.map_or(envelope.tag >= 0, |tag| tag == envelope.tag)
}

/// One rank's two queues. It says exactly what must match, where the order of arrival is known.
#[derive(Default)]
pub(super) struct Model {
    posted: Vec<(usize, Pattern)>,
    unexpected: Vec<(usize, Envelope)>,
    /// The send of each receive that has one.
    pub(super) pairs: BTreeMap<usize, usize>,
}

impl Model {
    pub(super) fn send(&mut self, send: usize, envelope: Envelope) {
        match self.posted.iter().position(|&(_, pattern)| fits(pattern, envelope)) {
            Some(at) => _ = self.pairs.insert(self.posted.remove(at).0, send),
            None => self.unexpected.push((send, envelope)),
        }
    }

    pub(super) fn receive(&mut self, receive: usize, pattern: Pattern) {
        match self.probe(pattern) {
            Some(send) => {
                self.cancel(send);
                self.pairs.insert(receive, send);
            }
            None => self.posted.push((receive, pattern)),
        }
    }

    pub(super) fn probe(&self, pattern: Pattern) -> Option<usize> {
        self.unexpected.iter().find(|&&(_, envelope)| fits(pattern, envelope)).map(|&(send, _)| send)
    }

    /// Returns whether the request was still unmatched.
    pub(super) fn cancel(&mut self, request: usize) -> bool {
        let before = self.posted.len() + self.unexpected.len();
        self.posted.retain(|&(other, _)| other != request);
        self.unexpected.retain(|&(other, _)| other != request);
        self.posted.len() + self.unexpected.len() < before
    }
}

/// What happened at one rank. Its rules hold for every order of arrival, and when a rank goes away.
pub(super) struct History<'a> {
    requests: &'a [Request],
    /// In the order of posting.
    sends: Vec<(usize, Envelope)>,
    receives: Vec<(usize, Pattern)>,
    /// The send of each receive that has succeeded.
    pub(super) pairs: BTreeMap<usize, usize>,
    takers: BTreeMap<usize, usize>,
}

impl<'a> History<'a> {
    pub(super) fn of(rank: usize, requests: &'a [Request]) -> Self {
        let (mut sends, mut receives, mut pairs, mut takers) = (vec![], vec![], BTreeMap::new(), BTreeMap::new());
        for (id, request) in requests.iter().enumerate() {
            match request.kind {
                Kind::Send { to, envelope, .. } if to == rank => sends.push((id, envelope)),
                Kind::Receive(pattern) if request.rank == rank => receives.push((id, pattern)),
                _ => {}
            }
        }
        for &(receive, pattern) in &receives {
            let Some(status) = requests[receive].status() else { continue };
            let sent = sends.iter().find(|&&(send, _)| requests[send].lease.len() == status.total);
            let &(send, envelope) = sent.expect("a message came that nobody sent");
            assert!(fits(pattern, envelope), "{pattern:?} took {envelope:?}");
            assert_eq!((status.source, status.tag), (envelope.source, envelope.tag));
            assert!(takers.insert(send, receive).is_none(), "a message came twice");
            pairs.insert(receive, send);
        }
        Self { requests, sends, receives, pairs, takers }
    }

    /// Messages that have been neither received nor taken back.
    pub(super) fn untaken(&self) -> impl Iterator<Item = (usize, Envelope)> {
        self.sends.iter().copied().filter(|&(send, _)| !self.takers.contains_key(&send) && !self.may_be_retracted(send))
    }

    fn may_be_retracted(&self, send: usize) -> bool {
        self.requests[send].cancel_asked && self.requests[send].failure().is_some()
    }

    fn is_broken(&self, request: usize) -> bool {
        self.requests[request].failure().is_some_and(|kind| kind != ErrorKind::Cancelled)
    }

    /// `gone` is the rank that has crashed or left, if one has, and it is not this one.
    pub(super) fn check(&self, gone: Option<usize>) {
        let is_gone = |request: usize| Some(self.requests[request].rank) == gone;
        for (&receive, &send) in &self.pairs {
            self.check_order(receive, send);
            let (sent, received) = (&self.requests[send], &self.requests[receive]);
            assert!(sent.status().is_some() || is_gone(send), "a message came, but its send says {:?}", sent.result);
            assert!(sent.failure() != Some(ErrorKind::Cancelled), "a cancelled message came");
            let synchronous = matches!(sent.kind, Kind::Send { synchronous: true, .. }) && sent.status().is_some();
            assert!(!synchronous || sent.done_at >= received.posted_at, "a synchronous send completed too soon");
        }
        for (send, _) in self.untaken() {
            assert!(is_gone(send), "a message is lost: {:?}", self.requests[send]);
        }
        for &(receive, pattern) in &self.receives {
            let names_gone = pattern.peer.is_some() && pattern.peer.map(|peer| peer as usize) == gone;
            // A crash loses completed sends too. The scenario checks that leaving in good order does not.
            let unfinished = |send| is_gone(send) && !self.takers.contains_key(&send);
            let took_unfinished =
                self.sends.iter().any(|&(send, envelope)| unfinished(send) && fits(pattern, envelope));
            let request = &self.requests[receive];
            match &request.result {
                None => assert!(!names_gone && !request.cancel_asked, "a receive hung: {request:?}"),
                Some(Err(error)) if error.kind() == ErrorKind::Cancelled => assert!(request.cancel_asked),
                Some(Err(error)) => {
                    assert!(names_gone || took_unfinished, "a receive failed for no reason: {request:?}");
                    assert!(error.to_string().contains(&format!("node{}", gone.unwrap())), "no peer in: {error}");
                }
                Some(Ok(_)) => {}
            }
        }
    }

    fn check_order(&self, receive: usize, send: usize) {
        let (Kind::Receive(pattern), Kind::Send { envelope, .. }) =
            (self.requests[receive].kind, self.requests[send].kind)
        else {
            unreachable!()
        };
        let older_receives = || self.receives.iter().copied().filter(|&(other, _)| other < receive);
        for (other, _) in older_receives().filter(|&(_, pattern)| fits(pattern, envelope)) {
            assert!(self.requests[other].result.is_some(), "receive {receive} overtook receive {other}");
        }
        let from_same = |other: usize| other < send && self.requests[other].rank == self.requests[send].rank;
        for &(other, older) in self.sends.iter().filter(|&&(other, older)| from_same(other) && fits(pattern, older)) {
            let went_first = match self.takers.get(&other) {
                Some(&taker) => taker < receive,
                None => {
                    self.may_be_retracted(other)
                        || older_receives().any(|(taker, pattern)| self.is_broken(taker) && fits(pattern, older))
                }
            };
            assert!(went_first, "send {send} overtook send {other}");
        }
    }
}
