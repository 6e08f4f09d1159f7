//! One random run of a group under faults: first in rounds that the model can follow, then racing.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;

use super::cluster::Cluster;
use super::group::{Kind, Ranks};
use super::group_model::{History, Model};
use crate::actors::DeviceMsg;
use crate::actors::{Claim, Pattern};
use crate::error::ErrorKind;
use crate::fabric::sim::Cable;
use crate::wire::Envelope;

const PEER_TIMEOUT: Duration = Duration::from_secs(60);
/// No pattern but a round's own marker names this context.
const MARKERS: u64 = 1;

struct Scenario {
    ranks: Ranks,
    rng: Rng,
    models: Vec<Model>,
    lengths: BTreeSet<(usize, usize)>,
    claims: Vec<(usize, Claim)>,
    /// The rank that has crashed or left.
    gone: Option<usize>,
}

/// Panics if a rule is broken. Returns how many messages were received, and how many requests cancelled.
pub(super) fn run(seed: u64) -> (usize, usize) {
    let mut rng = Rng::with_seed(seed.wrapping_mul(0x2545_f491_4f6c_dd1d));
    let (mut cluster, size) = (Cluster::new(seed), rng.usize(2..5));
    cluster.populate(size, PEER_TIMEOUT);
    cluster.unsettle();
    let (ranks, models) = (Ranks::new(cluster), (0..size).map(|_| Model::default()).collect());
    let mut it = Scenario { ranks, rng, models, lengths: BTreeSet::new(), claims: Vec::new(), gone: None };
    (0..it.rng.u8(..6)).for_each(|_| it.round());
    it.compare_with_models();
    it.race();
    it.drain();
    for rank in (0..size).filter(|&rank| it.ranks.is_present(rank)) {
        History::of(rank, &it.ranks.requests).check(it.gone);
    }
    it.ranks.wind_up();
    let requests = || it.ranks.requests.iter();
    let received = requests().filter(|it| matches!(it.kind, Kind::Receive(_)) && it.status().is_some()).count();
    (received, requests().filter(|it| it.failure() == Some(ErrorKind::Cancelled)).count())
}

/// The rank that a source stands for. Sources are not ranks, as in a communicator of MPI.
fn rank_of(source: u32) -> u32 {
    !source
}

fn naming(envelope: Envelope) -> Pattern {
    let Envelope { context, source, tag } = envelope;
    Pattern { context, source: Some(source), tag: Some(tag), peer: Some(rank_of(source)) }
}

impl Scenario {
    /// Lets some time pass, and now and then harms a cable or stops a process.
    fn dawdle(&mut self) {
        let (rng, cluster) = (&mut self.rng, &mut self.ranks.cluster);
        let node = rng.usize(..cluster.nodes.len());
        match rng.u8(..50) {
            0..2 => cluster.tamper(),
            2 => cluster.nodes[node].paused_until = cluster.now + Duration::from_millis(rng.u64(..100)),
            _ => {}
        }
        let pause = Duration::from_micros(cluster.pick([0, 0, 0, 20, 1000, 50_000]));
        self.ranks.run_for(pause);
    }

    /// Failover gets its chance first, but a cut may have left no path at all.
    fn wait(&mut self, request: usize) -> Result<usize, ErrorKind> {
        if !self.ranks.run(Duration::from_secs(1), |ranks| ranks.is_done(request)) {
            self.ranks.cluster.network.lock().nics.iter_mut().for_each(|nic| nic.cable = Cable::Whole);
        }
        self.ranks.wait(request).map(|status| status.total).map_err(|error| error.kind())
    }

    fn envelope(&mut self, from: usize) -> Envelope {
        let (context, tag) =
            (self.ranks.cluster.pick([0, 0, 0, u64::MAX]), self.ranks.cluster.pick([0, 0, i32::MAX, -7]));
        Envelope { context, source: !(from as u32), tag }
    }

    fn pattern(&mut self, likely: usize) -> Pattern {
        let from = if self.rng.u8(..4) > 0 { likely } else { self.rng.usize(..self.ranks.size()) };
        let named = naming(self.envelope(from));
        let source = named.source.filter(|_| self.rng.u8(..3) > 0);
        Pattern { source, tag: named.tag.filter(|_| self.rng.u8(..3) > 0), peer: source.map(rank_of), ..named }
    }

    fn length(&mut self) -> usize {
        self.rng.usize(..12_000) >> self.ranks.cluster.pick([0, 2, 4, 6, 20])
    }

    fn room(&mut self) -> usize {
        if self.rng.bool() { 12_000 } else { self.length() }
    }

    fn send(&mut self, from: usize, to: usize, envelope: Envelope, least: usize, synchronous: bool) -> usize {
        let len = (least..).find(|&len| self.lengths.insert((to, len))).unwrap();
        let send = self.ranks.send(from, to, envelope, len, synchronous);
        self.models[to].send(send, envelope);
        send
    }

    fn send_any(&mut self, from: usize, to: usize) {
        let (envelope, least, synchronous) = (self.envelope(from), self.length(), self.rng.u8(..4) == 0);
        self.send(from, to, envelope, least, synchronous);
    }

    fn receive(&mut self, rank: usize, pattern: Pattern) -> usize {
        let room = self.room();
        let receive = self.ranks.receive(rank, pattern, room);
        self.models[rank].receive(receive, pattern);
        receive
    }

    /// Probes or claims, and returns the length of what was found.
    fn probe(&mut self, rank: usize, pattern: Pattern) -> Option<usize> {
        let claim = self.rng.bool();
        let found = self.ranks.probe(rank, pattern, claim);
        assert!(found.is_ok() || pattern.peer.map(|peer| peer as usize) == self.gone, "a probe failed: {found:?}");
        let (status, claim) = found.ok()??;
        if let Some(claim) = claim {
            let room = self.room();
            let receive = self.ranks.record_claim(rank, pattern, room);
            self.models[rank].receive(receive, pattern);
            self.claims.push((receive, claim));
        }
        Some(status.total)
    }

    fn receive_claims(&mut self) {
        for (receive, claim) in std::mem::take(&mut self.claims) {
            if self.ranks.is_present(self.ranks.requests[receive].rank) {
                self.ranks.receive_claimed(receive, claim);
            }
        }
    }

    /// With one sender, timing cannot change what matches. A marker then shows that all its envelopes have come.
    fn round(&mut self) {
        let (from, to) = (self.rng.usize(..self.ranks.size()), self.rng.usize(..self.ranks.size()));
        if self.rng.u8(..40) == 0 {
            // Enough to use up the credit, where the eager limit lets them.
            let envelope = self.envelope(from);
            (0..135).for_each(|_| _ = self.send(from, to, envelope, 7900, false));
        }
        let sends_in_4 = self.rng.u8(1..4);
        for _ in 0..self.rng.u8(..20) {
            let pattern = self.pattern(from);
            match self.rng.u8(..4) < sends_in_4 {
                true => self.send_any(from, to),
                false => _ = self.receive(to, pattern),
            }
            self.dawdle();
        }
        let marker = Envelope { context: MARKERS, ..self.envelope(from) };
        self.send(from, to, marker, 0, false);
        let marker = self.receive(to, naming(marker));
        self.wait(marker).unwrap();
        self.receive_claims();

        for _ in 0..self.rng.u8(..4) {
            let pattern = self.pattern(from);
            let expected = self.models[to].probe(pattern).map(|send| self.ranks.requests[send].lease.len());
            assert_eq!(self.probe(to, pattern), expected, "a probe of {pattern:?} differs from the model");
            let request = self.rng.usize(..self.ranks.requests.len());
            self.cancel_in_step(request);
        }
    }

    fn cancel_in_step(&mut self, id: usize) {
        let request = &self.ranks.requests[id];
        let rank = if let Kind::Send { to, .. } = request.kind { to } else { request.rank };
        if !self.ranks.is_done(id) {
            self.ranks.cancel(id);
            if self.models[rank].cancel(id) {
                assert_eq!(self.wait(id), Err(ErrorKind::Cancelled), "an unmatched request was not cancelled");
            }
        }
    }

    fn compare_with_models(&mut self) {
        self.receive_claims();
        for rank in 0..self.ranks.size() {
            for (receive, send) in self.models[rank].pairs.clone() {
                let sent = Ok(self.ranks.requests[send].lease.len());
                assert_eq!([self.wait(receive), self.wait(send)], [sent; 2], "a match differs from the model");
            }
            assert_eq!(History::of(rank, &self.ranks.requests).pairs, self.models[rank].pairs);
        }
    }

    /// All ranks at once, with cancels that race their matches. The models mean nothing from here on.
    fn race(&mut self) {
        for _ in 0..self.rng.u8(..100) {
            let (rank, other) = (self.rng.usize(..self.ranks.size()), self.rng.usize(..self.ranks.size()));
            let (pattern, count) = (self.pattern(other), self.ranks.requests.len());
            match self.rng.u8(..100) {
                _ if !self.ranks.is_present(rank) => {}
                0..40 => self.send_any(rank, other),
                40..72 => _ = self.receive(rank, pattern),
                72..80 => _ = self.probe(rank, pattern),
                80..84 => self.receive_claims(),
                84..99 if count > 0 => self.ranks.cancel(count - 1 - self.rng.usize(..count.min(6))),
                99 if self.gone.is_none() => {
                    self.gone = Some(rank);
                    if self.rng.bool() { self.ranks.leave(rank) } else { self.ranks.cluster.crash(rank) }
                }
                _ => {}
            }
            self.dawdle();
        }
    }

    /// Ends the faults, and receives whatever has not been.
    fn drain(&mut self) {
        self.ranks.cluster.calm();
        self.receive_claims();
        let left = self.gone.filter(|&rank| self.ranks.cluster.is_alive(rank));
        if let Some(rank) = left.filter(|_| self.rng.bool()) {
            assert!(self.ranks.run(2 * PEER_TIMEOUT, |ranks| ranks.has_left(rank)), "leaving hung");
            let farewell = self.ranks.cluster.ask(rank, DeviceMsg::Farewell);
            assert!(self.ranks.run(PEER_TIMEOUT, |_| farewell.is_done()));
            self.ranks.cluster.crash(rank);
        }
        self.ranks.run_for(Duration::from_secs(3));
        let present: Vec<_> = (0..self.ranks.size()).filter(|&rank| self.ranks.is_present(rank)).collect();
        for &rank in &present {
            let untaken: Vec<_> = History::of(rank, &self.ranks.requests).untaken().collect();
            untaken.into_iter().for_each(|(_, envelope)| _ = self.receive(rank, naming(envelope)));
        }
        let gone = self.gone.map(|rank| rank as u32);
        let settled = |ranks: &Ranks| {
            ranks.requests.iter().filter(|it| it.result.is_none() && ranks.is_present(it.rank)).all(|it| {
                match it.kind {
                    Kind::Send { .. } => false,
                    Kind::Receive(pattern) => !it.cancel_asked && (gone.is_none() || pattern.peer != gone),
                }
            })
        };
        assert!(self.ranks.run(3 * PEER_TIMEOUT, settled), "a request hung");
        // Small messages may still be on their way, and a wildcard receive on its way to timing out.
        self.ranks.run_for(if gone.is_some() { 2 * PEER_TIMEOUT } else { PEER_TIMEOUT / 4 });
        for &rank in present.iter().filter(|_| left.is_some()) {
            let lost = History::of(rank, &self.ranks.requests)
                .untaken()
                .map(|(send, _)| &self.ranks.requests[send])
                .find(|send| send.status().is_some());
            assert!(lost.is_none(), "a rank left in good order, and its completed send is lost: {lost:?}");
        }
    }
}
