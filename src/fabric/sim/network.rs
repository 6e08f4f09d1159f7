//! The simulated network: NICs, the things in flight between them, and what goes wrong.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;

use crate::fabric::{Abilities, OpId};
use crate::memory::{Memory, Slice};
use crate::wire::{Address, Piece, RegionId, RemoteKey};

const BACKOFF_MIN: Duration = Duration::from_millis(200);
const BACKOFF_MAX: Duration = Duration::from_secs(120);

type Lent = FxHashMap<RegionId, Vec<Range<u64>>>;

/// Chances, each per packet or operation, and the most extra delay.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Faults {
    pub(crate) loss: f64,
    pub(crate) duplication: f64,
    pub(crate) again: f64,
    /// The operation reports an error, and its bytes may land all the same.
    pub(crate) cq_error: f64,
    pub(crate) open_failure: f64,
    /// A new endpoint gets the address of the one that it replaces.
    pub(crate) address_reuse: f64,
    /// Unequal delays are what reorders. Opening an endpoint takes this long too, and then so does its first connection.
    pub(crate) delay_max: Duration,
}

/// What a NIC's cable passes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Cable {
    #[default]
    Whole,
    Cut,
    Deaf,
    Mute,
    /// Packets pass and stripes do not, as when only the connection for stripes is blocked.
    PacketsOnly,
    /// Only packets of about a ping's size pass, as with a wrong MTU.
    PingsOnly,
}

pub(super) enum Report {
    Packet(Vec<u8>),
    Landed(u64),
    Completed(OpId, bool),
}

#[derive(Default)]
pub(crate) struct Nic {
    pub(crate) cable: Cable,
    /// Bytes per second, for stripes that leave it.
    pub(crate) rate: f64,
    /// Packets leave at that rate too. This is when the last one has.
    pub(crate) packets_left_at: Option<Duration>,
    /// How long everything that leaves it is on its way.
    pub(crate) delay: Duration,
    pub(crate) bytes_sent: u64,
    /// Registrations fail.
    pub(crate) refuses_memory: bool,
    /// It cannot pin a buffer for any packet.
    pub(crate) short_of_memory: bool,
    /// What it has written to accelerator memory since it last read from there. The accelerator may not see it yet.
    pub(super) unflushed: Vec<(RegionId, u64)>,
    pub(crate) flushes: u64,
    /// Its next stripe is reported as sent, and never arrives.
    pub(crate) loses_stripe: bool,
    /// Its outbound endpoint refuses stripes until then, as while it connects.
    pub(crate) connected_at: Duration,
    pub(super) destinations: Slab<Address>,
    /// It takes stripes only from its destinations.
    known_writers: bool,
    /// After a cut has taken a packet, it delivers no more from that endpoint.
    lasting_loss: bool,
    /// The packets that it holds for that reason.
    pub(crate) withheld: u64,
    /// Every address that it has resolved.
    pub(super) ever_known: FxHashSet<Address>,
    /// The header of the last packet that it was given.
    pub(crate) last_head: Vec<u8>,
    /// NICs reach each other only within one plane.
    pub(super) plane: u8,
    pub(super) free_at: Duration,
    pub(super) reports: VecDeque<Report>,
    pub(super) regions: FxHashMap<RegionId, (Arc<Memory>, RemoteKey)>,
    /// Outbound operations that have not completed, each with its flight.
    pub(super) sends: FxHashMap<OpId, (usize, Slice)>,
    pub(super) receives: FxHashMap<u64, (OpId, Slice)>,
    /// Reads from itself that have not completed.
    pub(super) reads: FxHashMap<OpId, Slice>,
}

impl Nic {
    pub(crate) fn holds_nothing(&self) -> bool {
        self.regions.len() + self.sends.len() + self.receives.len() + self.reads.len() + self.destinations.len() == 0
    }

    /// Whether it would take a stripe from `writer` now.
    pub(super) fn admits(&self, writer: Address) -> bool {
        !self.known_writers || self.destinations.iter().any(|(_, known)| *known == writer)
    }

    fn write(&mut self, lent: &Lent, target: &Slice, offset: usize, bytes: &[u8]) {
        check_lent(lent, target, "wrote to");
        target.part(offset, bytes.len()).expect("a stripe fits its target").by_dma().fill_from(bytes);
    }

    /// Writes those of a stripe's `bytes` that are in `range`, each to the place that its piece gives.
    fn scatter(&mut self, lent: &Lent, target: &Slice, pieces: &[Piece], bytes: &[u8], range: Range<usize>) {
        for (at, piece) in Piece::packed(pieces) {
            let place = target.part(piece.to, piece.len).expect("a stripe fits its target");
            let [start, end] = [range.start, range.end].map(|edge| edge.clamp(at, at + piece.len));
            self.write(lent, &place, start - at, &bytes[start..end]);
        }
    }

    fn note_written(&mut self, target: &Slice) {
        self.unflushed.extend(target.is_on_accelerator().then(|| target.place()));
    }
}

/// One life of an endpoint.
pub(super) struct Port {
    pub(super) nic: usize,
    pub(super) address: Address,
    pub(super) open: bool,
    /// Its address was another's, so stale stripes may come to it.
    pub(super) reused: bool,
}

pub(super) struct Flight {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) cargo: Cargo,
}

pub(super) enum Cargo {
    Packet(Vec<u8>),
    Stripe(Stripe),
    /// A read from a NIC to itself: of these bytes into the operation's slice, or else of that slice.
    Read(OpId, Option<Vec<u8>>),
}

#[derive(Clone, Copy)]
pub(super) enum Aim {
    Write(RemoteKey, Option<u64>),
    Tag(u64),
}

/// It lands in two halves, so that a fault can catch it part-way.
pub(super) struct Stripe {
    /// Until it has completed at the sender.
    pub(super) op: Option<OpId>,
    pub(super) aim: Aim,
    pub(super) pieces: Vec<Piece>,
    /// Read from the source when it is posted, or else as late as can be.
    pub(super) bytes: Option<Vec<u8>>,
    /// Found when the first half lands. Deregistering does not stop the second.
    pub(super) target: Option<Slice>,
}

/// Everything is decided by one seed.
pub(crate) struct Network {
    pub(crate) now: Duration,
    pub(crate) rng: Rng,
    pub(crate) faults: Faults,
    /// As on tcp: what a cut holds up is retried ever more rarely, and blocks its connection.
    /// Otherwise packets are lost in a cut.
    pub(crate) backs_off: bool,
    /// A closed endpoint refuses a fresh attempt, as when a process dies and its host does not.
    pub(crate) refuses: bool,
    /// Otherwise a stripe that goes astray, or a tag that is used twice, may be a peer's doing.
    pub(crate) trusts_peers: bool,
    pub(crate) nics: Vec<Nic>,
    /// NICs that have new reports.
    pub(crate) stirred: Vec<usize>,
    /// The parts of each region that belong to open requests. Touching any other is a failure.
    pub(crate) lent: Lent,
    pub(crate) packets_sent: u64,
    pub(crate) writes_in_pieces: u64,
    pub(super) ports: Vec<Port>,
    pub(super) addresses: FxHashMap<Address, usize>,
    pub(super) flights: Slab<Flight>,
    arrivals: BinaryHeap<Reverse<(Duration, usize)>>,
    /// By pair of ports: when it is next retried, and the pause before that.
    stuck: FxHashMap<(usize, usize), (Duration, Duration)>,
    /// The pairs of ports between which a loss has lasted.
    gaps: FxHashSet<(usize, usize)>,
}

impl Network {
    pub(crate) fn new(seed: u64) -> Self {
        let (now, faults, backs_off, nics, stirred, lent, packets_sent) = Default::default();
        let (rng, (ports, addresses, flights, arrivals, stuck, gaps)) = (Rng::with_seed(seed), Default::default());
        Self {
            now,
            rng,
            faults,
            backs_off,
            refuses: false,
            trusts_peers: true,
            nics,
            stirred,
            lent,
            packets_sent,
            writes_in_pieces: 0,
            ports,
            addresses,
            flights,
            arrivals,
            stuck,
            gaps,
        }
    }

    pub(super) fn add_nic(&mut self, plane: u8, rate: f64, abilities: Abilities) -> usize {
        let Abilities { known_writers, lasting_loss, .. } = abilities;
        self.nics.push(Nic { plane, rate, known_writers, lasting_loss, ..Nic::default() });
        self.nics.len() - 1
    }

    /// Makes room for the record of this many endpoints, which is never cleared, so that a test of memory does not count it.
    #[cfg(test)]
    pub(crate) fn reserve_ports(&mut self, count: usize) {
        self.ports.reserve(count);
        self.addresses.reserve(count);
        self.stuck.reserve(count);
    }

    pub(crate) fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.rng.f64() < probability
    }

    /// Whether any NIC has written to `buffer` and not flushed that. Forgets those writes.
    pub(crate) fn take_unflushed(&mut self, buffer: &Slice) -> bool {
        if !buffer.is_on_accelerator() {
            return false;
        }
        let (region, start) = buffer.place();
        let within = |it: &mut (RegionId, u64)| it.0 == region && (start..start + buffer.len() as u64).contains(&it.1);
        self.nics.iter_mut().map(|nic| nic.unflushed.extract_if(.., within).count()).sum::<usize>() > 0
    }

    /// Hands a NIC a packet from nowhere.
    pub(crate) fn inject(&mut self, nic: usize, packet: Vec<u8>) {
        self.report(nic, Report::Packet(packet));
    }

    pub(super) fn report(&mut self, nic: usize, report: Report) {
        self.nics[nic].reports.push_back(report);
        self.stirred.push(nic);
    }

    pub(super) fn launch(&mut self, flight: Flight, leaves: Duration) -> usize {
        let delay = self.nics[self.ports[flight.from].nic].delay;
        let id = self.flights.insert(flight);
        self.schedule(id, leaves + delay + Duration::from_micros(20));
        id
    }

    fn schedule(&mut self, flight: usize, earliest: Duration) {
        // Mostly short and now and then long, so that both near and far overtaking happen.
        let delay = self.faults.delay_max.mul_f64(self.rng.f64().powi(6));
        self.arrivals.push(Reverse((earliest + delay, flight)));
    }

    pub(crate) fn next_arrival(&self) -> Option<Duration> {
        self.arrivals.peek().map(|next| next.0.0)
    }

    pub(crate) fn deliver_next(&mut self) {
        let Some(Reverse((_, id))) = self.arrivals.pop() else { return };
        let Flight { from, to, ref cargo } = self.flights[id];
        let is_packet = matches!(cargo, Cargo::Packet(_));
        let is_small = matches!(cargo, Cargo::Packet(bytes) if bytes.len() < 200);
        let (source, target) = (&self.nics[self.ports[from].nic], &self.nics[self.ports[to].nic]);
        let passes = |cable, one_way| {
            cable == Cable::Whole
                || cable == one_way
                || (is_packet && cable == Cable::PacketsOnly)
                || (is_small && cable == Cable::PingsOnly)
        };
        let joined = source.plane == target.plane;
        let passes = joined && passes(source.cable, Cable::Deaf) && passes(target.cable, Cable::Mute);
        let stuck = self.stuck.get(&(from, to)).copied();

        if !joined || !self.ports[to].open {
            // Some providers tell the writer, and some leave it waiting.
            let told = self.chance(0.7);
            self.drop_flight(id, told);
        } else if let Some((retry, _)) = stuck.filter(|&(retry, _)| self.now < retry) {
            self.schedule(id, retry);
        } else if !passes && is_packet && !self.backs_off {
            self.gaps.extend(self.nics[self.ports[to].nic].lasting_loss.then_some((from, to)));
            self.flights.remove(id);
        } else if passes && is_packet && self.gaps.contains(&(from, to)) {
            self.nics[self.ports[to].nic].withheld += 1;
            self.flights.remove(id);
        } else if !passes {
            let pause = stuck.filter(|_| self.backs_off).map_or(BACKOFF_MIN, |(_, pause)| (2 * pause).min(BACKOFF_MAX));
            self.stuck.insert((from, to), (self.now + pause, pause));
            self.schedule(id, self.now + pause);
        } else {
            self.stuck.remove(&(from, to));
            self.arrive(id);
        }
    }

    fn drop_flight(&mut self, id: usize, tell_sender: bool) {
        let Flight { from, cargo, .. } = self.flights.remove(id);
        if let Cargo::Stripe(Stripe { op: Some(op), .. }) = cargo {
            let nic = self.ports[from].nic;
            self.nics[nic].sends.entry(op).and_modify(|send| send.0 = usize::MAX);
            if tell_sender {
                self.complete_send(nic, op, false);
            }
        }
    }

    pub(super) fn complete_send(&mut self, nic: usize, op: OpId, succeeded: bool) {
        let (flight, _) = self.nics[nic].sends.remove(&op).expect("an operation completes once");
        if let Some(Flight { cargo: Cargo::Stripe(stripe), .. }) = self.flights.get_mut(flight) {
            stripe.op = None;
        }
        self.report(nic, Report::Completed(op, succeeded));
    }

    fn arrive(&mut self, id: usize) {
        let Flight { from, to, cargo } = &mut self.flights[id];
        let (sender, nic, reused) = (self.ports[*from].nic, self.ports[*to].nic, self.ports[*to].reused);
        let writer = self.ports[*from].address;
        let stripe = match cargo {
            Cargo::Stripe(stripe) => stripe,
            Cargo::Read(op, bytes) => {
                let (op, bytes) = (*op, bytes.take());
                self.flights.remove(id);
                return self.read_self(nic, op, bytes);
            }
            Cargo::Packet(bytes) => {
                let packet = Report::Packet(std::mem::take(bytes));
                self.flights.remove(id);
                return self.report(nic, packet);
            }
        };
        if let (None, Some(op)) = (&stripe.bytes, stripe.op) {
            stripe.bytes = Some(read(&self.lent, &self.nics[sender].sends[&op].1, &stripe.pieces));
        }
        let Some(bytes) = &stripe.bytes else { return self.drop_flight(id, false) };
        let (op, aim, half) = (stripe.op, stripe.aim, bytes.len() / 2);

        let Some(target) = &stripe.target else {
            if !self.nics[nic].admits(writer) {
                return self.drop_flight(id, true);
            }
            let Some(target) = find_target(&self.nics[nic], aim, &stripe.pieces) else {
                assert!(reused || !self.trusts_peers, "a stripe came to memory that was not ready for it");
                return self.drop_flight(id, true);
            };
            self.nics[nic].scatter(&self.lent, &target, &stripe.pieces, bytes, half..bytes.len());
            stripe.target = Some(target);
            return self.schedule(id, self.now);
        };
        self.nics[nic].scatter(&self.lent, target, &stripe.pieces, bytes, 0..half);
        self.nics[nic].note_written(target);
        match aim {
            Aim::Write(_, notice) => notice.into_iter().for_each(|notice| self.report(nic, Report::Landed(notice))),
            Aim::Tag(tag) => {
                let (op, _) = self.nics[nic].receives.remove(&tag).expect("a receive is filled once");
                let succeeded = !self.chance(self.faults.cq_error);
                self.report(nic, Report::Completed(op, succeeded));
            }
        }
        if let Some(op) = op {
            let succeeded = !self.chance(self.faults.cq_error);
            self.complete_send(sender, op, succeeded);
        }
        self.flights.remove(id);
    }

    fn read_self(&mut self, nic: usize, op: OpId, bytes: Option<Vec<u8>>) {
        let succeeded = !self.chance(self.faults.cq_error);
        let place = &mut self.nics[nic];
        let target = place.reads.remove(&op).expect("a read completes once");
        check_lent(&self.lent, &target, "touched");
        match bytes.filter(|_| succeeded) {
            Some(bytes) => {
                place.write(&self.lent, &target, 0, &bytes);
                place.note_written(&target);
            }
            None if succeeded => (place.unflushed, place.flushes) = (Vec::new(), place.flushes + 1),
            None => {}
        }
        self.report(nic, Report::Completed(op, succeeded));
    }
}

fn find_target(nic: &Nic, aim: Aim, pieces: &[Piece]) -> Option<Slice> {
    let len = pieces.iter().map(|piece| piece.to.saturating_add(piece.len)).max()?;
    match aim {
        Aim::Tag(tag) => nic.receives.get(&tag).map(|(_, target)| target.clone()).filter(|target| target.len() == len),
        Aim::Write(at, _) => {
            let (memory, key) = nic.regions.values().find(|(_, key)| key.key == at.key)?;
            memory.lease().slice(at.base.checked_sub(key.base)? as usize, len)
        }
    }
}

fn check_lent(lent: &Lent, slice: &Slice, access: &str) {
    let (region, start) = slice.place();
    let covers = |range: &Range<u64>| range.start <= start && start + slice.len() as u64 <= range.end;
    let is_lent = lent.get(&region).is_some_and(|ranges| ranges.iter().any(covers));
    assert!(is_lent, "the fabric {access} a buffer that was given back: {slice:?}");
}

pub(super) fn read(lent: &Lent, source: &Slice, pieces: &[Piece]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for piece in pieces {
        let part = source.part(piece.from, piece.len).expect("a piece lies within its source");
        check_lent(lent, &part, "read");
        part.by_dma().append_to(&mut bytes);
    }
    bytes
}
