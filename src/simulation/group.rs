//! A group with one rank on each node, and the record of every request that was made of it.

use std::sync::Arc;
use std::time::Duration;

use super::cluster::Cluster;
use crate::actors::{Backing, JobSlot, Msg};
use crate::actors::{Call, Claim, GroupMsg, Incoming, Loan, Outgoing, Pattern, Status};
use crate::error::{ErrorKind, Result};
use crate::memory::Lease;
use crate::request::Slot;
use crate::wire::{Envelope, ListenerId, RegionId};

const POISON: u8 = 0xa5;

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Send { to: usize, envelope: Envelope, synchronous: bool },
    Receive(Pattern),
}

/// A rank's requests reach its actor in the order of the record.
#[derive(Debug)]
pub(super) struct Request {
    pub(super) rank: usize,
    pub(super) kind: Kind,
    pub(super) lease: Arc<Lease>,
    slot: JobSlot,
    /// When it was posted, which for a claimed message is later than its place in the record says.
    pub(super) posted_at: Duration,
    pub(super) done_at: Duration,
    pub(super) result: Option<Result<Status>>,
    pub(super) cancel_asked: bool,
}

impl Request {
    pub(super) fn status(&self) -> Option<Status> {
        self.result.clone()?.ok()
    }

    pub(super) fn failure(&self) -> Option<ErrorKind> {
        Some(self.result.clone()?.err()?.kind())
    }
}

pub(super) struct Ranks {
    pub(super) cluster: Cluster,
    pub(super) requests: Vec<Request>,
    open: Vec<usize>,
    /// By rank, once it has begun to leave.
    leaving: Vec<Option<Slot<()>>>,
}

/// A message's bytes follow from its length, so a receive can check them without knowing its send.
fn content(total: usize) -> Vec<u8> {
    let mut bytes = vec![0; total];
    fastrand::Rng::with_seed(total as u64).fill(&mut bytes);
    bytes
}

impl Ranks {
    pub(super) fn new(cluster: Cluster) -> Self {
        let size = cluster.nodes.len();
        let leaving = (0..size).map(|_| None).collect();
        let mut ranks = Self { cluster, requests: Vec::new(), open: Vec::new(), leaving };
        let (listener, opened) = (|rank| ListenerId([rank as u8; 8]), Slot::new());
        for rank in 0..size {
            ranks.tell(rank, Call::Open(listener(rank), opened.promise()));
            ranks.tell(rank, Call::Join(rank as u32));
        }
        for (rank, other) in (0..size).flat_map(|rank| (0..size).map(move |other| (rank, other))) {
            let address = ranks.cluster.nodes[other].identity.invitation(listener(other), 0);
            ranks.tell(rank, Call::Introduce(other as u32, Box::new(address)));
        }
        assert!(ranks.run(Duration::from_secs(1), |_| opened.is_done()));
        ranks
    }

    pub(super) fn size(&self) -> usize {
        self.leaving.len()
    }

    pub(super) fn is_present(&self, rank: usize) -> bool {
        self.cluster.is_alive(rank) && self.leaving[rank].is_none()
    }

    fn tell(&mut self, rank: usize, call: Call) {
        self.cluster.send(rank, Msg::Group(GroupMsg(0, call)));
    }

    fn record(&mut self, rank: usize, kind: Kind, bytes: Vec<u8>) -> usize {
        let lease = Lease::owned(RegionId(self.requests.len() as u64 + 1), bytes);
        let (posted_at, done_at, slot) = (Duration::MAX, Duration::MAX, Slot::new());
        self.requests.push(Request { rank, kind, lease, slot, posted_at, done_at, result: None, cancel_asked: false });
        self.requests.len() - 1
    }

    fn post(&mut self, id: usize, call: impl FnOnce(Loan) -> Call) -> usize {
        let request = &mut self.requests[id];
        let (rank, buffer) = (request.rank, request.lease.clone().whole());
        request.posted_at = self.cluster.now;
        self.cluster.network.lock().lent.entry(buffer.place().0).or_default().push(0..buffer.len() as u64);
        let loan = Loan { buffer, backing: Backing::Loose, promise: request.slot.promise() };
        self.tell(rank, call(loan));
        self.open.push(id);
        id
    }

    pub(super) fn send(&mut self, from: usize, to: usize, envelope: Envelope, len: usize, synchronous: bool) -> usize {
        let id = self.record(from, Kind::Send { to, envelope, synchronous }, content(len));
        self.post(id, |loan| Call::Send(Outgoing { to: to as u32, envelope, synchronous, loan }))
    }

    pub(super) fn receive(&mut self, rank: usize, pattern: Pattern, room: usize) -> usize {
        let id = self.record(rank, Kind::Receive(pattern), vec![POISON; room]);
        self.post(id, |loan| Call::Receive(Incoming { pattern, loan }))
    }

    pub(super) fn probe(
        &mut self,
        rank: usize,
        pattern: Pattern,
        claim: bool,
    ) -> Result<Option<(Status, Option<Claim>)>> {
        let slot = Slot::new();
        self.tell(rank, Call::Probe { pattern, claim, found: slot.promise() });
        assert!(self.run(Duration::from_secs(60), |_| slot.is_done()), "a probe hung");
        slot.read(Option::take)
    }

    /// Takes the place in the record of a claim that has just been made.
    pub(super) fn record_claim(&mut self, rank: usize, pattern: Pattern, room: usize) -> usize {
        self.record(rank, Kind::Receive(pattern), vec![POISON; room])
    }

    pub(super) fn receive_claimed(&mut self, id: usize, claim: Claim) {
        self.post(id, |loan| Call::ReceiveClaimed(claim, loan));
    }

    /// A rank that has gone can no longer take its messages back.
    pub(super) fn cancel(&mut self, id: usize) {
        if self.is_present(self.requests[id].rank) {
            self.requests[id].cancel_asked = true;
            self.tell(self.requests[id].rank, Call::Cancel(self.requests[id].slot.clone()));
        }
    }

    pub(super) fn leave(&mut self, rank: usize) {
        let left = Slot::new();
        self.tell(rank, Call::Leave(left.promise()));
        self.leaving[rank] = Some(left);
    }

    pub(super) fn left_with(&self, rank: usize) -> Option<ErrorKind> {
        self.leaving[rank].as_ref()?.read(|()| ()).err().map(|error| error.kind())
    }

    pub(super) fn has_left(&self, rank: usize) -> bool {
        self.leaving[rank].as_ref().is_some_and(Slot::is_done)
    }

    pub(super) fn is_done(&self, id: usize) -> bool {
        self.requests[id].result.is_some()
    }

    /// Runs for at most `span`. Returns whether `done` came true first.
    pub(super) fn run(&mut self, span: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let until = self.cluster.now + span;
        loop {
            self.reap();
            if done(self) {
                return true;
            } else if self.cluster.step(until).is_none() {
                return false;
            }
        }
    }

    pub(super) fn run_for(&mut self, span: Duration) {
        self.run(span, |_| false);
    }

    pub(super) fn wait(&mut self, id: usize) -> Result<Status> {
        assert!(self.run(Duration::from_secs(600), |ranks| ranks.is_done(id)), "hung: {:?}", self.requests[id]);
        self.requests[id].result.clone().unwrap()
    }

    /// Checks the buffers of requests that have ended, and takes them back from the network.
    fn reap(&mut self) {
        for id in self.open.extract_if(.., |id| self.requests[*id].slot.is_done()).collect::<Vec<_>>() {
            let request = &mut self.requests[id];
            (request.result, request.done_at) = (Some(request.slot.status()), self.cluster.now);
            if !self.cluster.is_alive(request.rank) {
                continue;
            }
            self.cluster.network.lock().lent.remove(&request.lease.memory().id());
            let (buffer, mut bytes) = (request.lease.clone().whole(), Vec::new());
            buffer.append_to(&mut bytes);
            if let (Kind::Receive(_), Some(Status { len, total, .. })) = (request.kind, request.status()) {
                assert_eq!(len, total.min(bytes.len()), "wrong length: {request:?}");
                assert!(bytes[..len] == content(total)[..len], "wrong bytes: {request:?}");
                assert!(bytes[len..].iter().all(|&byte| byte == POISON), "wrong bytes after the end: {request:?}");
            }
            bytes.fill(POISON);
            buffer.fill_from(&bytes);
        }
    }

    /// Has every rank leave, and checks that in time nothing at all is left.
    pub(super) fn wind_up(&mut self) {
        let alive: Vec<_> = (0..self.size()).filter(|&rank| self.cluster.is_alive(rank)).collect();
        for rank in (0..self.size()).filter(|&rank| self.is_present(rank)).collect::<Vec<_>>() {
            self.leave(rank);
        }
        let left = self.run(Duration::from_secs(600), |ranks| alive.iter().all(|&rank| ranks.has_left(rank)));
        assert!(left && self.open.is_empty(), "leaving hung, or left a request open");
        self.cluster.check_empty();
        assert!(self.requests.iter().all(|it| Arc::strong_count(&it.lease) == 1), "a buffer is still in use");
    }
}
