//! Puts and signals under random faults. No signal may come early, twice or never.

use std::panic::catch_unwind;
use std::sync::Arc;
use std::time::Duration;

use super::cluster::{Cluster, NodeSpec};
use super::requests::bytes_of;
use super::tests::check_seeds;
use crate::actors::{
    AccessMsg, Backing, Callee, DeviceMsg, Granted, Msg, Put, PutData, QueueId, QueueMsg, REMOVED, Rights, Safeguard,
    Signal, WindowTerms,
};
use crate::memory::{GpuWords, Kind, Slice};
use crate::request::{Promise, Slot};
use crate::wire::{GrantId, PUT_LISTENER, Piece};
use crate::{ErrorKind, Result};

const QUEUE: QueueId = QueueId(1);
/// The target's windows: two for data, and this one for signals.
const SIGNALS: usize = 2;
const WORDS: usize = 3;

#[derive(Debug)]
struct Words;

impl GpuWords for Words {
    fn add(&self, word: &Slice, amount: u64) -> Result<()> {
        word.by_dma().add(amount);
        Ok(())
    }
}

struct Posted {
    slot: Slot<()>,
    /// The source, the window, and where in both.
    data: Option<(usize, usize, Piece)>,
    /// What the words hold once its signal has been added, if it has one.
    sums: Option<[u64; WORDS]>,
}

/// Node 0 puts into the windows of node 1. No byte is put twice.
struct Test {
    cluster: Cluster,
    sources: [Slice; 2],
    windows: [Slice; 3],
    used: usize,
    sums: [u64; WORDS],
    puts: Vec<Posted>,
    /// How many puts are known to be visible, to have had their signals added, and to have been answered.
    visible: usize,
    signalled: usize,
    answered: usize,
    /// Something has happened after which puts may fail.
    is_broken: bool,
    /// The windows that are being taken back, and have not been yet.
    evicted: Vec<usize>,
}

fn grant(window: usize) -> GrantId {
    GrantId([window as u8; 8])
}

impl Test {
    fn new(mut cluster: Cluster, len: usize) -> Self {
        let sources = [(); 2].map(|()| cluster.registered_buffer(0, len));
        let windows = [len, len, 8 * WORDS].map(|len| cluster.registered_buffer(1, len));
        windows[SIGNALS].by_dma().fill_from(&[0; 8 * WORDS]);
        for (at, region) in windows.iter().enumerate() {
            let (landing, words) = match region.memory().unwrap().kind() {
                Kind::Host => (Backing::Registered, None),
                _ => (Backing::FlushedByRails, Some(Box::new(Words) as _)),
            };
            let (window, region) = (Some(WindowTerms { landing, words }), region.clone());
            let granted = Granted { window, region, rights: Rights::ReadWrite, base: 0, holds: None };
            cluster.send(1, Msg::Access(AccessMsg::Grant(grant(at), granted, Promise::unheeded())));
        }
        let to = Callee::Invited(Box::new(cluster.nodes[1].identity.invitation(PUT_LISTENER, 0)));
        let (used, sums, puts, visible, signalled, answered, is_broken, evicted) = Default::default();
        let mut test =
            Self { cluster, sources, windows, used, sums, puts, visible, signalled, answered, is_broken, evicted };
        test.tell(QueueMsg::Open(to));
        test
    }

    fn calm(rails: &[f64], len: usize) -> Self {
        let (mut cluster, mut spec) = (Cluster::new(1), NodeSpec::plain(rails));
        // As with GPU memory, no put is copied.
        spec.tunables.eager_limit = Some(0);
        (0..2).for_each(|_| _ = cluster.add_node(&spec));
        Self::new(cluster, len)
    }

    fn tell(&mut self, msg: QueueMsg) {
        self.cluster.send(0, Msg::Access(AccessMsg::Queue(QUEUE, msg)));
    }

    /// A `gap` keeps it from merging with the last.
    fn put(&mut self, [source, window]: [usize; 2], len: usize, gap: usize, signals: bool) {
        let (piece, slot) = (Piece { from: self.used, to: self.used + gap, len }, Slot::new());
        self.used += len + gap;
        let to_host = !self.windows[window].is_on_accelerator();
        let data =
            (len > 0).then(|| PutData { source: self.sources[source].clone(), grant: grant(window), piece, to_host });
        let signal = signals.then(|| {
            let (word, amount) = (self.cluster.rng.usize(..WORDS), self.cluster.rng.u64(1..));
            self.sums[word] = self.sums[word].wrapping_add(amount);
            Signal { grant: grant(SIGNALS), offset: 8 * word, amount }
        });
        self.tell(QueueMsg::Put(Put { data, signal, done: slot.promise() }));
        let data = (len > 0).then_some((source, window, piece));
        self.puts.push(Posted { slot, data, sums: signals.then_some(self.sums) });
    }

    /// As a front does before it frees the memory.
    fn evict(&mut self, window: usize) {
        let lease = self.windows[window].lease().unwrap().clone();
        self.cluster.send(1, Msg::Access(AccessMsg::Evict(lease.clone())));
        self.cluster.send(1, Msg::Device(DeviceMsg::Revoke(lease)));
        self.evicted.push(window);
        self.is_broken = true;
    }

    fn expect_visible(&mut self, count: usize) {
        for number in self.visible..count {
            let Some((source, window, Piece { from, to, len })) = self.puts[number].data else { continue };
            let (sent, place) =
                (self.sources[source].part(from, len).unwrap(), self.windows[window].part(to, len).unwrap());
            assert!(bytes_of(&sent) == bytes_of(&place), "put {number} was vouched for before it had landed");
            assert!(!self.cluster.network.lock().take_unflushed(&place), "put {number} was vouched for unflushed");
        }
        self.visible = self.visible.max(count);
    }

    /// Follows every turn.
    fn check(&mut self) {
        let bytes = bytes_of(&self.windows[SIGNALS]);
        let words: [u64; WORDS] = std::array::from_fn(|at| u64::from_ne_bytes(bytes.as_chunks().0[at]));
        if self.signalled > 0 || words != [0; WORDS] {
            let from = self.signalled.saturating_sub(1);
            let last = self.puts[from..].iter().position(|put| put.sums == Some(words));
            self.signalled = 1 + from + last.expect("the words are not the sum of the first so many signals");
            self.expect_visible(self.signalled);
        }
        while let Some(put) = self.puts.get(self.answered).filter(|put| put.slot.is_done()) {
            let (outcome, signals) = (put.slot.read(|()| ()), put.sums.is_some());
            self.answered += 1;
            match outcome {
                Ok(()) => {
                    assert!(!signals || self.signalled >= self.answered, "a put succeeded before its signal");
                    self.expect_visible(self.answered);
                }
                Err(error) => assert!(self.is_broken, "put {}: {error}", self.answered - 1),
            }
        }
        let is_free = |window: &mut usize| Arc::strong_count(self.windows[*window].lease().unwrap()) == 1;
        for window in self.evicted.extract_if(.., is_free) {
            self.cluster.network.lock().lent.remove(&self.windows[window].place().0);
        }
    }

    /// Returns whether `done` came true within `span`.
    fn run(&mut self, span: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let until = self.cluster.now + span;
        while !done(self) {
            let has_stepped = self.cluster.step(until).is_some();
            self.check();
            if !has_stepped {
                return done(self);
            }
        }
        true
    }

    fn finish(&mut self) {
        let is_over = |test: &Self| test.answered == test.puts.len() && test.evicted.is_empty();
        assert!(self.run(Duration::from_secs(120), is_over), "put {} or an eviction hung", self.answered);
    }

    fn wind_up(mut self) {
        self.cluster.calm();
        self.finish();
        // A repeat that is still on its way would show now.
        self.run(Duration::from_secs(2), |_| false);
        if self.cluster.rng.u8(..4) == 0 {
            self.cluster.crash(0);
        }
        self.tell(QueueMsg::Close);
        (0..self.windows.len()).for_each(|window| self.evict(window));
        self.finish();
        for (node, buffers) in [&self.sources[..], &self.windows[..]].into_iter().enumerate() {
            buffers.iter().for_each(|it| _ = self.cluster.ask(node, |done| DeviceMsg::Deregister(it.place().0, done)));
        }
        self.cluster.check_empty();
    }
}

pub(super) fn put_at_random(seed: u64) {
    const LEN: usize = 160 << 10;
    let mut test = Test::new(Cluster::pair(seed), LEN);
    test.cluster.unsettle();
    let mut places = [0; 2];
    for _ in 0..24 {
        for _ in 0..test.cluster.pick([0, 1, 1, 3, 40]) {
            let rng = &mut test.cluster.rng.fork();
            places = if rng.u8(..4) == 0 { places.map(|_| rng.usize(..2)) } else { places };
            // Random bytes tell a put that has landed from one that has not, unless they are very few.
            let len = test.cluster.pick([0, 8, 8, 100, 700, 700, 6000]);
            test.put(places, if test.used + len + 64 < LEN - 2000 { len } else { 0 }, rng.usize(..2), rng.bool());
        }
        match test.cluster.rng.u8(..200) {
            0..70 => test.cluster.tamper(),
            70..76 => test.cluster.nodes[1].paused_until = test.cluster.now + Duration::from_secs(2),
            76 => test.evict(places[1]),
            77 if places[0] == 0 => test.evict(SIGNALS),
            78 => {
                test.tell(QueueMsg::Close);
                test.is_broken = true;
            }
            _ => {}
        }
        let span = Duration::from_micros(test.cluster.pick([0, 30, 2000, 100_000, 500_000]));
        test.run(span, |_| false);
    }
    test.wind_up();
}

#[test]
fn each_signal_is_added_once_and_after_all_earlier_puts_whatever_fails() {
    check_seeds(5, put_at_random);
}

#[test]
fn the_simulation_catches_a_signal_that_does_not_wait() {
    REMOVED.set(Some(Safeguard::SignalOrder));
    let panic = (0..20).find_map(|seed| catch_unwind(|| put_at_random(seed)).err()).unwrap();
    assert!(panic.downcast_ref::<String>().unwrap().contains("before it had landed"));
}

#[test]
fn one_large_put_and_many_small_ones_both_use_every_rail() {
    for (len, count) in [(8 << 20, 1), (7 << 10, 1200)] {
        let mut test = Test::calm(&[1e8; 4], 9 << 20);
        (0..count).for_each(|_| test.put([0; 2], len, 1, true));
        test.finish();
        let net = test.cluster.network.lock();
        let sent = Vec::from_iter(test.cluster.nodes[0].nics.iter().map(|&nic| net.nics[nic].bytes_sent as usize));
        assert!(sent.iter().all(|&bytes| bytes > len * count / 6), "{sent:?}");
    }
}

#[test]
fn a_drain_outlasts_a_pause_and_fails_after_the_linger_time() {
    for (pause, outcome) in [(0, Ok(())), (2, Ok(())), (10, Err(ErrorKind::PeerLost))] {
        let (mut test, drained) = (Test::calm(&[1e6], 2 << 20), Slot::new());
        test.put([0; 2], 1_500_000, 0, true);
        test.run(Duration::from_millis(50), |_| false);
        test.cluster.nodes[1].paused_until = Duration::from_secs(pause);
        test.is_broken = outcome.is_err();
        test.tell(QueueMsg::Drain(drained.promise()));
        assert!(test.run(Duration::from_secs(6), |_| drained.is_done()));
        assert_eq!(drained.read(|()| ()).map_err(|error| error.kind()), outcome);
        assert!(outcome.is_err() || test.answered == 1);
        test.finish();
        assert_eq!(test.puts[0].slot.read(|()| ()).map_err(|error| error.kind()), outcome);
    }
}

#[test]
fn after_a_refused_put_no_signal_is_added() {
    for len in [8, 100_000] {
        let mut test = Test::calm(&[1e8], 1 << 20);
        test.evict(1);
        test.put([0, 0], len, 0, true);
        test.finish();
        test.put([0, 1], len, 0, false);
        test.put([0, 0], len, 0, true);
        test.finish();
        let outcomes = Vec::from_iter(test.puts.iter().map(|put| put.slot.read(|()| ()).map_err(|error| error.kind())));
        assert_eq!((outcomes, test.signalled), (vec![Ok(()), Err(ErrorKind::Denied), Err(ErrorKind::Denied)], 1));
    }
}
