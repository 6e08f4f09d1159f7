//! Pools under random faults: pages, notices, aborts, revocation, and memory that is staged.

use std::ops::Range;
use std::time::Duration;

use crossbeam_channel::Receiver;

use super::cluster::Cluster;
use super::requests::bytes_of;
use super::tests::{RAIL, check_seeds, spec};
use crate::ErrorKind;
use crate::actors::{
    AccessMsg, Backing, Callee, DeviceMsg, Gate, Granted, LinkId, Msg, Notice, Page, Rights, Run, StagedCopy, Staging,
    Transaction, Verb,
};
use crate::memory::{Holds, Kind, Memory, Slice};
use crate::request::{Promise, Slot};
use crate::wire::{ACCESS_LISTENER, GrantId};

const GRANT: GrantId = GrantId([7; 8]);
const LINK: LinkId = LinkId::Beside(0);
/// Each pool has so many parts. A part serves one request after another.
const PARTS: usize = 4;
const PART: usize = 16 * 1024;
/// How long an abort or a revocation may take, whatever the peer and the network do.
const PROMPT: Duration = Duration::from_secs(1);

struct Request {
    slot: Slot<()>,
    part: Range<usize>,
    pages: Vec<Page>,
    notice: Option<Vec<u8>>,
    notices_seen: usize,
    aborted_at: Option<Duration>,
    is_checked: bool,
}

/// Node 0 moves pages between its pool and that of node 1.
struct Test {
    cluster: Cluster,
    pools: [Slice; 2],
    /// By node, if its pool is staged: its chunks, and the copies that it asks for.
    stages: [Option<(Slice, Receiver<StagedCopy>)>; 2],
    holds: Holds,
    requests: Vec<Request>,
    notice: Slot<Notice>,
    revoked: Option<(Slot<()>, Duration)>,
}

impl Test {
    fn new(mut cluster: Cluster, staged: [bool; 2], len: usize) -> Self {
        let mut stages = [None, None];
        let pools = [0, 1].map(|node| {
            if !staged[node] {
                return cluster.registered_buffer(node, len);
            }
            let (count, (copies, asked)) = (cluster.pick([2, 16]), crossbeam_channel::unbounded());
            let host = cluster.random_buffer(Kind::Host, count * PART);
            cluster.call(node, |done| DeviceMsg::Register(host.memory().unwrap().clone(), done));
            let chunks = (0..count).map(|at| host.part(at * PART, PART).unwrap()).collect();
            cluster.send(node, Msg::Access(AccessMsg::Stage(Staging { chunks, copies, gate: Gate::default() })));
            stages[node] = Some((host, asked));
            let bytes = cluster.random_buffer(Kind::Host, len);
            let (id, start) = (bytes.place().0, bytes.as_ptr());
            Memory::on_accelerator(Kind::Cuda(0), true, id, start, len, Some(Box::new(bytes))).lease().whole()
        });
        cluster.network.lock().lent.entry(pools[0].place().0).or_default().clear();
        let (holds, notice) = (Holds::default(), Slot::new());
        // A copy may outlast its stream, so such a pool takes no holds.
        let peers_hold = (!staged[1]).then(|| holds.clone());
        let granted =
            Granted { window: None, region: pools[1].clone(), rights: Rights::ReadWrite, base: 0, holds: peers_hold };
        cluster.send(1, Msg::Access(AccessMsg::Grant(GRANT, granted, Promise::unheeded())));
        cluster.send(1, Msg::Access(AccessMsg::TakeNotice(GRANT, notice.promise())));
        let to = Callee::Invited(Box::new(cluster.nodes[1].identity.invitation(ACCESS_LISTENER, 0)));
        cluster.send(0, Msg::Access(AccessMsg::Link(LINK, to)));
        Self { cluster, pools, stages, holds, requests: Vec::new(), notice, revoked: None }
    }

    fn calm(rails: &[f64], len: usize) -> Self {
        let mut cluster = Cluster::new(1);
        (0..2).for_each(|_| _ = cluster.add_node(&spec(rails)));
        Self::new(cluster, [false; 2], len)
    }

    /// Its pages of `len` bytes go back to front. Returns its number.
    fn start(&mut self, verb: Verb, part: Range<usize>, len: usize, count: usize, notice_len: Option<usize>) -> usize {
        let (number, slot, mut bytes) = (self.requests.len(), Slot::new(), vec![0; part.len()]);
        self.cluster.rng.fill(&mut bytes);
        self.pools[0].part(part.start, part.len()).unwrap().by_dma().fill_from(&bytes);
        let lent = part.start as u64..part.end as u64;
        self.cluster.network.lock().lent.entry(self.pools[0].place().0).or_default().push(lent);
        let pages =
            Vec::from_iter((0..count).map(|at| Page::new(part.start + at * len, part.end - (at + 1) * len, len)));
        let notice = notice_len.map(|len| [&[number as u8], &bytes[..len]].concat());
        let runs = vec![Run::new(verb, self.pools[0].clone(), GRANT, pages.iter().copied())];
        let (addressed, done) = (notice.clone().map(|bytes| (GRANT, bytes.into())), slot.promise());
        let work = Transaction {
            verb,
            runs,
            notice: addressed,
            hold: None,
            is_promised: false,
            landing: Backing::Registered,
            done,
        };
        self.cluster.send(0, Msg::Access(AccessMsg::Start(LINK, Box::new(work))));
        self.requests.push(Request { slot, part, pages, notice, notices_seen: 0, aborted_at: None, is_checked: false });
        number
    }

    fn abort(&mut self, number: usize) {
        self.requests[number].aborted_at.get_or_insert(self.cluster.now);
        self.cluster.send(0, Msg::Access(AccessMsg::Abort(self.requests[number].slot.clone())));
    }

    fn revoke(&mut self) {
        if self.revoked.is_none() {
            let (slot, _) = self.revoked.insert((Slot::new(), self.cluster.now));
            self.cluster.send(1, Msg::Access(AccessMsg::Revoke(GRANT, slot.promise())));
        }
    }

    fn outcome(&self, number: usize) -> Option<Result<(), ErrorKind>> {
        let slot = &self.requests[number].slot;
        slot.is_done().then(|| slot.read(|()| ()).map_err(|error| error.kind()))
    }

    fn has_landed(&self, number: usize) -> bool {
        let bytes = |side: usize, at, len| bytes_of(&self.pools[side].part(at, len).unwrap());
        self.requests[number].pages.iter().all(|page| bytes(0, page.local, page.len) == bytes(1, page.remote, page.len))
    }

    /// The last request that has used the part.
    fn last_in(&self, part: &Range<usize>) -> Option<usize> {
        self.requests.iter().rposition(|request| request.part == *part)
    }

    fn make_copies(&mut self) {
        for node in 0..2 {
            while let Some(copy) = self.stages[node].as_ref().and_then(|(_, asked)| asked.try_recv().ok()) {
                for piece in &copy.pieces {
                    let bytes = bytes_of(&copy.from.part(piece.from, piece.len).unwrap());
                    copy.to.part(piece.to, piece.len).unwrap().by_dma().fill_from(&bytes);
                }
                self.cluster.send(node, Msg::Access(AccessMsg::Copied(copy.ticket, Ok(()))));
            }
        }
    }

    /// Follows every turn.
    fn check(&mut self) {
        self.make_copies();
        if let Some(Ok(Notice { sender, bytes })) = self.notice.is_done().then(|| self.notice.read(std::mem::take)) {
            let number = usize::from(bytes[0]);
            assert!(
                sender == self.cluster.nodes[0].identity.name()
                    && self.requests[number].notice.as_deref() == Some(&bytes)
            );
            assert!(
                self.last_in(&self.requests[number].part) != Some(number) || self.has_landed(number),
                "an early notice"
            );
            self.requests[number].notices_seen += 1;
            self.cluster.send(1, Msg::Access(AccessMsg::TakeNotice(GRANT, self.notice.restart())));
        }
        for number in 0..self.requests.len() {
            let Request { is_checked, aborted_at, ref part, .. } = self.requests[number];
            match self.outcome(number) {
                _ if is_checked => continue,
                None => {
                    assert!(
                        aborted_at.is_none_or(|at| self.cluster.now < at + PROMPT),
                        "the abort of {number} is slow"
                    );
                    continue;
                }
                Some(Ok(())) => assert!(self.has_landed(number), "request {number} succeeded before it had landed"),
                Some(Err(ErrorKind::Cancelled)) if aborted_at.is_some() => {}
                Some(Err(ErrorKind::Denied)) if self.revoked.is_some() => {}
                Some(Err(_)) => panic!("request {number}: {:?}", self.requests[number].slot.read(|()| ())),
            }
            let (mut net, region) = (self.cluster.network.lock(), self.pools[0].place().0);
            net.lent.entry(region).or_default().retain(|lent| lent.start != part.start as u64);
            self.requests[number].is_checked = true;
        }
        match &self.revoked {
            Some((slot, _)) if slot.is_done() => _ = self.cluster.network.lock().lent.remove(&self.pools[1].place().0),
            Some((_, at)) => assert!(self.cluster.now < *at + PROMPT, "the revocation is slow"),
            None => {}
        }
    }

    /// Returns whether `done` came true within `span`.
    fn run(&mut self, span: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let until = self.cluster.now + span;
        self.check();
        while !done(self) {
            let has_stepped = self.cluster.step(until).is_some();
            self.check();
            if !has_stepped {
                return false;
            }
        }
        true
    }

    fn finish(&mut self, number: usize) -> Result<(), ErrorKind> {
        assert!(self.run(Duration::from_secs(50), |test| test.outcome(number).is_some()), "request {number} hung");
        self.outcome(number).unwrap()
    }

    fn wind_up(mut self) {
        self.cluster.calm();
        (0..self.requests.len()).for_each(|number| _ = self.finish(number));
        self.run(Duration::from_secs(5), |_| false);
        for (number, request) in self.requests.iter().enumerate() {
            let succeeded = self.outcome(number) == Some(Ok(()));
            let is_owed = succeeded && request.notice.is_some() && self.revoked.is_none();
            assert!((usize::from(is_owed)..=1).contains(&request.notices_seen), "the notice of request {number}");
            assert!(
                !succeeded || self.last_in(&request.part) != Some(number) || self.has_landed(number),
                "a late write"
            );
        }
        if self.cluster.rng.bool() {
            // The grant lives on, and nothing of an initiator that crashed may.
            self.cluster.crash(0);
            self.run(Duration::from_secs(700), |_| false);
            assert_eq!(self.cluster.count(1).streams, 0);
        }
        self.revoke();
        self.cluster.send(0, Msg::Access(AccessMsg::Unlink(LINK)));
        self.run(PROMPT, |_| false);
        assert!(self.holds.take(std::iter::once(0..self.pools[1].len()), true).is_ok(), "a peer still holds pages");
        for node in 0..2 {
            let registered = self.stages[node].as_ref().map_or(&self.pools[node], |(host, _)| host).place().0;
            self.cluster.ask(node, |done| DeviceMsg::Deregister(registered, done));
        }
        self.cluster.check_empty();
    }
}

pub(super) fn move_pages_at_random(seed: u64) {
    let mut cluster = Cluster::pair(seed);
    let staged = [(); 2].map(|()| cluster.rng.u8(..4) == 0);
    let mut test = Test::new(cluster, staged, PARTS * PART);
    test.cluster.unsettle();
    for _ in 0..24 {
        let (rng, start) = (&mut test.cluster.rng.fork(), test.cluster.rng.usize(..PARTS) * PART);
        let (part, (verb, len)) =
            (start..start + PART, (test.cluster.pick([Verb::Write, Verb::Read]), test.cluster.pick([64, 1000, 4096])));
        match test.last_in(&part).map(|last| (last, test.outcome(last))) {
            Some((last, None)) if rng.bool() => test.abort(last),
            Some((_, None)) => {}
            last => {
                assert!(
                    last.is_none_or(|(last, outcome)| outcome != Some(Ok(())) || test.has_landed(last)),
                    "a late write"
                );
                let (count, notice_len) = (rng.usize(..=PART / len), test.cluster.pick([None, Some(0), Some(3000)]));
                test.start(verb, part, len, count, notice_len);
            }
        }
        match rng.u8(..100) {
            0..30 => test.cluster.tamper(),
            30..35 if test.revoked.is_none() => test.cluster.nodes[1].paused_until = test.cluster.now + 2 * PROMPT,
            35 if test.cluster.nodes[1].paused_until < test.cluster.now => test.revoke(),
            _ => {}
        }
        let span = Duration::from_micros(test.cluster.pick([0, 30, 2000, 100_000, 500_000]));
        test.run(span, |_| false);
    }
    test.wind_up();
}

#[test]
fn pools_survive_faults_aborts_and_revocation() {
    check_seeds(5, move_pages_at_random);
}

#[test]
fn a_write_that_races_a_revocation_succeeds_just_if_it_lands() {
    let mut outcomes = Vec::from_iter((0..100).map(|step| {
        let mut test = Test::calm(&[RAIL], PART);
        let write = test.start(Verb::Write, 0..PART, PART / 4, 4, None);
        test.run(Duration::from_micros(40 * step), |_| false);
        test.revoke();
        (test.finish(write), test.has_landed(write))
    }));
    outcomes.dedup();
    assert_eq!(outcomes, [(Err(ErrorKind::Denied), false), (Ok(()), true)]);
}

#[test]
fn aborting_one_request_to_a_stopped_peer_spares_the_others() {
    for verb in [Verb::Write, Verb::Read] {
        let mut test = Test::calm(&[1e6; 2], 2 * PART);
        let [doomed, spared] = [0, PART].map(|at| test.start(verb, at..at + PART, 1024, 16, Some(9)));
        test.run(Duration::from_millis(5), |_| false);
        test.cluster.nodes[1].paused_until = test.cluster.now + 5 * PROMPT;
        test.abort(doomed);
        assert_eq!((test.finish(doomed), test.outcome(spared)), (Err(ErrorKind::Cancelled), None));
        assert_eq!(test.finish(spared), Ok(()));
        test.wind_up();
    }
}

#[test]
fn a_small_request_does_not_wait_for_a_large_one() {
    const LARGE: usize = 64 << 20;
    let mut test = Test::calm(&[1e9], LARGE + PART);
    let large = test.start(Verb::Write, PART..PART + LARGE, 64 << 10, LARGE >> 16, None);
    test.run(Duration::from_millis(10), |_| false);
    let (small, since) = (test.start(Verb::Write, 0..PART, PART / 4, 4, None), test.cluster.now);
    assert_eq!((test.finish(small), test.outcome(large)), (Ok(()), None));
    assert!(test.cluster.now - since < Duration::from_millis(6), "{:?}", test.cluster.now - since);
}

#[test]
fn no_request_starves_while_new_ones_keep_coming() {
    const SMALL: usize = 256 << 10;
    const OPEN: usize = 100;
    let mut test = Test::calm(&[1e9], (OPEN + 32) * SMALL);
    let large = test.start(Verb::Write, OPEN * SMALL..(OPEN + 32) * SMALL, SMALL, 32, None);
    let start = |test: &mut Test, at: usize| test.start(Verb::Write, at * SMALL..(at + 1) * SMALL, SMALL, 1, None);
    let mut open = Vec::from_iter((0..OPEN).map(|at| start(&mut test, at)));
    while test.requests.len() < 3 * OPEN {
        test.cluster.idle_for(Duration::from_micros(100));
        for (at, number) in open.iter_mut().enumerate() {
            if test.outcome(*number).is_some() {
                *number = start(&mut test, at);
            }
        }
    }
    assert!((large..=OPEN).all(|number| test.outcome(number) == Some(Ok(()))));
}

#[test]
fn small_pages_use_every_rail_and_cost_far_less_than_a_packet_each() {
    const PAGES: usize = 4096;
    let mut test = Test::calm(&[1e8; 4], PAGES << 12);
    let write = test.start(Verb::Write, 0..PAGES << 12, 1 << 12, PAGES, None);
    assert_eq!(test.finish(write), Ok(()));
    let net = test.cluster.network.lock();
    let sent = Vec::from_iter(test.cluster.nodes[0].nics.iter().map(|&nic| net.nics[nic].bytes_sent as usize));
    assert!(sent.iter().all(|&bytes| bytes > (PAGES << 12) / 5), "{sent:?}");
    assert!(net.packets_sent < PAGES as u64 / 3, "{}", net.packets_sent);
}

#[test]
fn a_peer_that_is_known_to_be_dead_fails_later_requests_at_once() {
    let mut test = Test::calm(&[RAIL], PART);
    test.cluster.network.lock().refuses = true;
    let first = test.start(Verb::Write, 0..PART, 64, 1, None);
    assert_eq!(test.finish(first), Ok(()));
    test.cluster.crash(1);
    for _ in 0..3 {
        let later = test.start(Verb::Read, 0..PART, 64, 1, None);
        test.cluster.idle_for(PROMPT);
        assert_eq!(test.outcome(later), Some(Err(ErrorKind::PeerLost)));
    }
}
