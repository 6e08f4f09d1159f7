//! What the Rust API adds, under random faults: cancelling, unregistered buffers, one-sided transfers.

use std::sync::Arc;
use std::time::Duration;

use super::cluster::Cluster;
use super::tests::{RAIL, check_seeds, spec};
use crate::ErrorKind;
use crate::actors::{
    AccessMsg, Backing, Condition, DeviceMsg, Job, JobSlot, Msg, OfferId, Page, Patience, ReceiverMsg, Reply, Rights,
    SenderMsg, Sizing, Transaction, Verb,
};
use crate::memory::{Kind, Lease, Slice};
use crate::request::{Promise, Slot};
use crate::wire::{GrantId, ListenerId, RegionId, StreamId, Tag, Voucher};

fn bytes_of(slice: &Slice) -> Vec<u8> {
    let mut bytes = Vec::new();
    slice.by_dma().append_to(&mut bytes);
    bytes
}

impl Cluster {
    fn pair(seed: u64) -> Self {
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

    fn random_buffer(&mut self, kind: Kind, len: usize) -> Slice {
        let mut bytes = vec![0; len];
        self.rng.fill(&mut bytes);
        Lease::owned_as(kind, self.lend(), bytes).whole()
    }

    fn registered_buffer(&mut self, node: usize, len: usize) -> Slice {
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

/// Each batch has a part of the granted region to itself, and its pages go there back to front.
struct Batch {
    slot: Slot<()>,
    local: Slice,
    remote: Slice,
    pages: Vec<Page>,
    may_fail: bool,
}

impl Batch {
    fn has_landed(&self) -> bool {
        let (local, remote, base) = (bytes_of(&self.local), bytes_of(&self.remote), self.remote.place().1 as usize);
        self.pages.iter().all(|page| local[page.local..][..page.len] == remote[page.remote - base..][..page.len])
    }
}

pub(super) fn move_pages_at_random(seed: u64) {
    const BATCHES: usize = 10;
    const PART: usize = 16 * 1024;
    let (mut cluster, grant) = (Cluster::pair(seed), GrantId([7; 8]));
    let granted = cluster.registered_buffer(1, BATCHES * PART);
    let locals: Vec<_> = (0..BATCHES).map(|_| cluster.registered_buffer(0, PART)).collect();
    cluster.send(1, Msg::Access(AccessMsg::Grant(grant, granted.clone(), Rights::ReadWrite, Promise::unheeded())));
    let notices = [(); BATCHES].map(|()| Slot::new());
    notices.iter().for_each(|slot| cluster.send(1, Msg::Access(AccessMsg::TakeNotice(grant, slot.promise()))));
    let to = Arc::new(Voucher { device: cluster.nodes[1].identity.invitation(ListenerId(grant.0), 0), len: 0 });

    let (mut batches, revoked, revoke_at) = (Vec::<Batch>::new(), Slot::new(), cluster.rng.usize(..3 * BATCHES));
    let (mut revoking, mut checked) = (Some(revoked.promise()), [[false; BATCHES]; 2]);
    let mut check = |cluster: &mut Cluster, batches: &[Batch]| {
        for (number, batch) in batches.iter().enumerate().filter(|(_, batch)| batch.slot.is_done()) {
            if !std::mem::replace(&mut checked[0][number], true) {
                cluster.network.lock().lent.remove(&batch.local.place().0);
                match batch.slot.read(|()| ()) {
                    Ok(()) => assert!(batch.has_landed(), "batch {number} succeeded before it had landed"),
                    Err(error) => assert!(batch.may_fail || revoke_at < batches.len(), "batch {number}: {error}"),
                }
            }
        }
        for number in notices.iter().filter(|slot| slot.is_done()).filter_map(|slot| slot.read(|it| *it as usize).ok())
        {
            assert!(
                std::mem::replace(&mut checked[1][number], true) || batches[number].has_landed(),
                "an early notice"
            );
        }
        if revoked.is_done() {
            cluster.network.lock().lent.remove(&granted.place().0);
        }
    };

    cluster.unsettle();
    for (number, local) in locals.iter().enumerate() {
        let (len, verb, slot) =
            (cluster.pick([64, 64, 1000, 4096]), cluster.pick([Verb::Write, Verb::Read]), Slot::new());
        let page = |at| Page::new(at * len, (number + 1) * PART - (at + 1) * len, len);
        let pages: Vec<_> = (0..cluster.rng.usize(1..=PART / len)).map(page).collect();
        let (link, notice) = (cluster.rng.u64(..2), (verb == Verb::Write).then_some(number as u64));
        let transaction =
            Transaction { verb, buffer: local.clone(), pages: pages.clone().into_iter(), notice, done: slot.promise() };
        cluster.send(0, Msg::Access(AccessMsg::Start { link, to: to.clone(), transaction }));
        let (request, may_fail) = (slot.request(), cluster.rng.u8(..5) == 0);
        batches.push(Batch {
            slot,
            local: local.clone(),
            remote: granted.part(number * PART, PART).unwrap(),
            pages,
            may_fail,
        });
        cluster.endure(|cluster| check(cluster, &batches));
        if may_fail {
            cluster.send(0, Msg::Access(AccessMsg::Cancel { link, request }));
        }
        if let Some(done) = revoking.take_if(|_| number == revoke_at) {
            cluster.send(1, Msg::Access(AccessMsg::Revoke(grant, done)));
        }
    }
    cluster.recover(|cluster| {
        check(cluster, &batches);
        batches.iter().all(|batch| batch.slot.is_done())
    });

    if cluster.rng.bool() {
        // The grant lives on, and nothing of an initiator that crashed may.
        cluster.idle_for(Duration::from_secs(5));
        cluster.crash(0);
        cluster.idle_for(Duration::from_secs(700));
        assert_eq!(cluster.count(1).streams, 0);
    }
    revoking.into_iter().for_each(|done| cluster.send(1, Msg::Access(AccessMsg::Revoke(grant, done))));
    (0..2).for_each(|link| cluster.send(0, Msg::Access(AccessMsg::Unlink(link))));
    cluster.recover(|_| revoked.is_done());
    for (node, buffer) in locals.iter().map(|local| (0, local)).chain([(1, &granted)]) {
        cluster.ask(node, |done| DeviceMsg::Deregister(buffer.place().0, done));
    }
    cluster.check_empty();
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

#[test]
fn one_sided_batches_survive_faults_cancels_and_revocation() {
    check_seeds(10, move_pages_at_random);
}

#[test]
fn a_write_that_lands_as_its_grant_is_revoked_succeeds() {
    const LEN: usize = 4096;
    let outcomes = (0..100).map(|step| {
        let (mut cluster, grant, slot) = (Cluster::new(step), GrantId([7; 8]), Slot::new());
        (0..2).for_each(|_| _ = cluster.add_node(&spec(&[RAIL])));
        let [local, remote] = [0, 1].map(|node| cluster.registered_buffer(node, LEN));
        cluster.send(1, Msg::Access(AccessMsg::Grant(grant, remote.clone(), Rights::Write, Promise::unheeded())));
        let to = Arc::new(Voucher { device: cluster.nodes[1].identity.invitation(ListenerId(grant.0), 0), len: 0 });
        let (pages, done) = (vec![Page::new(0, 0, LEN)], slot.promise());
        let transaction = Transaction {
            verb: Verb::Write,
            buffer: local.clone(),
            pages: pages.clone().into_iter(),
            notice: None,
            done,
        };
        cluster.send(0, Msg::Access(AccessMsg::Start { link: 0, to, transaction }));
        cluster.idle_for(Duration::from_micros(40 * step));
        cluster.send(1, Msg::Access(AccessMsg::Revoke(grant, Promise::unheeded())));
        cluster.recover(|_| slot.is_done());
        let batch = Batch { slot, local, remote, pages, may_fail: true };
        (batch.has_landed(), batch.slot.read(|()| ()).map_err(|error| error.kind()))
    });
    let mut outcomes = Vec::from_iter(outcomes);
    outcomes.dedup();
    assert_eq!(outcomes, [(false, Err(ErrorKind::Denied)), (true, Ok(()))]);
}
