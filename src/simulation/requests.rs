//! What the Rust API adds, under random faults: cancelling, unregistered buffers and offers.

use std::time::Duration;

use super::cluster::Cluster;
use super::tests::{RAIL, check_seeds, spec};
use crate::ErrorKind;
use crate::actors::{
    Backing, Condition, DeviceMsg, Job, JobSlot, Msg, OfferId, Patience, ReceiverMsg, Reply, SenderMsg, Sizing,
};
use crate::memory::{Kind, Lease, Slice};
use crate::request::Slot;
use crate::wire::{ListenerId, RegionId, StreamId, Tag};

pub(super) fn bytes_of(slice: &Slice) -> Vec<u8> {
    let mut bytes = Vec::new();
    slice.by_dma().append_to(&mut bytes);
    bytes
}

impl Cluster {
    pub(super) fn pair(seed: u64) -> Self {
        let mut cluster = Self::new(seed);
        cluster.populate(2, Duration::from_secs(60));
        cluster
    }

    /// A stream from node 0 to node 1.
    fn connect(&mut self) -> (StreamId, StreamId) {
        let (listener, accepted) = (ListenerId([1; 8]), Slot::new());
        self.call(1, |done| DeviceMsg::Listen(listener, done));
        let to = Box::new(self.nodes[1].identity.invitation(listener, 0));
        let sender = self.call(0, |opened| DeviceMsg::Connect { to, opened, accepted: accepted.promise() });
        let receiver = self.call(1, |stream| DeviceMsg::Accept(listener, stream));
        self.recover(|_| accepted.is_done());
        (sender, receiver)
    }

    /// A region that the fabric may touch until it is taken out of `lent`.
    fn lend(&mut self) -> RegionId {
        let region = RegionId(self.rng.u64(1..));
        self.network.lock().lent.entry(region).or_default().push(0..u64::MAX);
        region
    }

    pub(super) fn random_buffer(&mut self, kind: Kind, len: usize) -> Slice {
        let mut bytes = vec![0; len];
        self.rng.fill(&mut bytes);
        Lease::owned_as(kind, self.lend(), bytes).whole()
    }

    pub(super) fn registered_buffer(&mut self, node: usize, len: usize) -> Slice {
        let kind = self.kind_for(node);
        let buffer = self.random_buffer(kind, len);
        self.call(node, |done| DeviceMsg::Register(buffer.memory().unwrap().clone(), done));
        buffer
    }

    /// A short while of random faults. `check` runs after every turn.
    fn endure(&mut self, mut check: impl FnMut(&mut Self)) {
        if self.rng.u8(..3) == 0 {
            self.tamper();
        }
        let until = self.now + Duration::from_micros(self.pick([0, 30, 2000, 100_000]));
        while self.step(until).is_some() {
            check(self);
        }
    }

    fn recover(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        self.calm();
        let until = self.now + Duration::from_secs(50);
        while !done(self) {
            assert!(self.step(until).is_some(), "a request hung");
        }
    }
}

struct Posted {
    slot: JobSlot,
    buffer: Slice,
    region: RegionId,
}

impl Posted {
    /// Returns `None` if it was cancelled.
    fn outcome(&self) -> Option<Vec<u8>> {
        let cancelled = |error: &crate::Error| assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");
        let len = self.slot.status().inspect_err(cancelled).ok()?.len;
        let made = self.slot.read(|sizing| sizing.buffer.clone()).unwrap();
        Some(bytes_of(&if self.buffer.memory().is_some() { &self.buffer } else { &made }.part(0, len).unwrap()))
    }
}

pub(super) fn cancel_at_random(seed: u64) {
    const LEN_MAX: usize = 9000;
    let mut cluster = Cluster::pair(seed);
    let (sender, receiver) = cluster.connect();

    let post = |cluster: &mut Cluster, side: usize| {
        let len = if side == 0 { cluster.rng.usize(..=LEN_MAX) >> cluster.pick([0, 0, 5]) } else { LEN_MAX };
        let (mut buffer, mut backing, mut slot) = (cluster.random_buffer(Kind::Host, len), Backing::Loose, Slot::new());
        let (region, made) = (buffer.place().0, side == 1 && cluster.rng.bool());
        if made {
            (buffer, backing) = (Slice::default(), Backing::Unsized);
            slot = Slot::holding(Sizing { limit: LEN_MAX, region, buffer: Slice::default() });
        }
        let reply = Reply::Caller(slot.promise());
        let job = Job { buffer: buffer.clone(), tag: Tag(0), backing, reply };
        let msg = if side == 0 {
            Msg::Sender(sender, SenderMsg::Send(job))
        } else {
            Msg::Receiver(receiver, ReceiverMsg::Receive(job))
        };
        cluster.send(side, msg);
        Posted { slot, buffer, region }
    };
    let take_back = |cluster: &mut Cluster, posted: &[Vec<Posted>; 2]| {
        let mut net = cluster.network.lock();
        posted.iter().flatten().filter(|it| it.slot.is_done()).for_each(|it| _ = net.lent.remove(&it.region));
    };

    let mut posted: [Vec<Posted>; 2] = Default::default();
    cluster.unsettle();
    for _ in 0..30 {
        let side = cluster.rng.usize(..2);
        posted[side].push(post(&mut cluster, side));
        cluster.endure(|cluster| take_back(cluster, &posted));
        if cluster.rng.bool() {
            let request = posted[side].iter().rev().take(cluster.rng.usize(1..4)).next_back().unwrap().slot.request();
            let [send, receive] = [
                Msg::Sender(sender, SenderMsg::Cancel(request)),
                Msg::Receiver(receiver, ReceiverMsg::Cancel(request)),
            ];
            cluster.send(side, if side == 0 { send } else { receive });
        }
    }
    // Once one side has nothing open, the cancels that can still win are the other's.
    cluster.calm();
    loop {
        let live =
            posted.each_ref().map(|side| side.iter().filter(|it| !it.slot.is_done() || it.outcome().is_some()).count());
        let Some(short) = (0..2).find(|&side| live[side] < live[1 - side]) else {
            if posted.iter().flatten().all(|it| it.slot.is_done()) {
                break;
            }
            assert!(cluster.step(Duration::from_secs(60)).is_some(), "a request hung");
            take_back(&mut cluster, &posted);
            continue;
        };
        posted[short].push(post(&mut cluster, short));
    }
    let [sent, received] = posted.each_ref().map(|side| side.iter().filter_map(Posted::outcome).collect::<Vec<_>>());
    assert!(sent == received, "what arrived is not what was sent and not cancelled");

    cluster.call(0, |flushed| DeviceMsg::Drop(sender, Patience::Linger, flushed));
    cluster.call(1, |flushed| DeviceMsg::Drop(receiver, Patience::Linger, flushed));
    cluster.check_empty();
}

#[test]
fn a_cancelled_request_takes_no_message_and_loses_none() {
    check_seeds(10, cancel_at_random);
}

#[test]
fn a_registration_that_fails_after_its_stream_has_closed_harms_nothing() {
    check_seeds(4, |seed| {
        let (mut cluster, mut spec) = (Cluster::new(seed), spec(&[RAIL; 2]));
        spec.apart = true;
        (0..2).for_each(|_| _ = cluster.add_node(&spec));
        let (sender, receiver) = cluster.connect();
        cluster.network.lock().nics.iter_mut().for_each(|nic| nic.refuses_memory = true);
        cluster.sloth = Duration::from_millis(1);
        let (buffer, slot) = (cluster.random_buffer(Kind::Host, 1000), Slot::new());
        let reply = Reply::Caller(slot.promise());
        let job = Job { buffer, tag: Tag(0), backing: Backing::Loose, reply };
        cluster.send(1, Msg::Receiver(receiver, ReceiverMsg::Receive(job)));
        cluster.ask(0, |flushed| DeviceMsg::Drop(sender, Patience::Linger, flushed));
        cluster.ask(1, |flushed| DeviceMsg::Drop(receiver, Patience::Linger, flushed));
        cluster.check_empty();
        assert!(slot.is_done() && slot.read(|_| ()).is_err());
    });
}

/// Several offers race, each to its own listener. Nobody asks after the losers again, nor withdraws all of them.
fn race_offers(seed: u64) {
    let mut cluster = Cluster::pair(seed);
    let condition = Condition { code: 7, explain: |_, _| String::new() };
    let attempts = Vec::from_iter((1..=cluster.rng.u8(1..=8)).map(|number| {
        let (listener, id) = (ListenerId([number; 8]), OfferId(number.into()));
        cluster.call(1, |done| DeviceMsg::Listen(listener, done));
        cluster.send(1, Msg::Device(DeviceMsg::Require(listener, condition)));
        let accept = cluster.ask(1, |stream| DeviceMsg::Accept(listener, stream));
        let to = Box::new(cluster.nodes[1].identity.invitation(listener, 0));
        let offer = cluster.ask(0, |accepted| DeviceMsg::Offer { id, to, condition, accepted });
        cluster.endure(|_| ());
        (listener, id, offer, accept)
    }));
    let winner = cluster.rng.usize(..attempts.len());
    let (_, id, offer, accept) = &attempts[winner];
    cluster.recover(|_| offer.is_done());
    assert!(attempts.iter().all(|(.., accept)| !accept.is_done()), "an accept has chosen before the sender");

    let sender = cluster.call(0, |confirmed| DeviceMsg::Confirm(*id, confirmed)).expect("the offer stands");
    cluster.endure(|_| ());
    cluster.recover(|_| accept.is_done());
    assert_eq!(attempts.iter().filter(|(.., accept)| accept.is_done()).count(), 1);
    for (listener, id, ..) in &attempts {
        if cluster.rng.bool() {
            cluster.send(0, Msg::Device(DeviceMsg::WithdrawOffer(*id)));
        }
        cluster.send(1, Msg::Device(DeviceMsg::Unlisten(*listener)));
        cluster.endure(|_| ());
    }
    cluster.calm();
    cluster.idle_for(Duration::from_secs(50));
    assert_eq!([0, 1].map(|node| cluster.count(node).streams), [1, 1]);

    cluster.ask(0, |done| DeviceMsg::Drop(sender, Patience::Linger, done));
    cluster.ask(1, |done| DeviceMsg::Drop(accept.read(|stream| *stream).unwrap(), Patience::Linger, done));
    cluster.check_empty();
}

#[test]
fn only_the_confirmed_one_of_racing_offers_is_accepted_and_the_rest_are_freed() {
    check_seeds(10, race_offers);
}
