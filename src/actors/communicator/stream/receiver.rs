//! The receiving end of a stream. Each posted buffer takes a slot and is advertised, unless
//! the sender has said that it sends only small messages.

mod dropped;
mod survey;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use self::dropped::Handover;
use super::landing::Landing;
use super::{Waiting, take_first};
use crate::actors::buffer::Pool;
use crate::actors::context::Context;
use crate::actors::early::Early;
use crate::actors::message::{
    Awaited, BATCH_PATIENCE, Backing, Delivery, DeviceMsg, Job, LoopbackMsg, Msg, PeerMsg, RailMsg, ReceiverMsg,
    Remote, WideNotice, revoked,
};
use crate::actors::session::{Need, PATIENCE, Session};
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::hint::{expected, likely, unlikely};
use crate::memory::Lease;
use crate::request::RequestId;
use crate::table::Line;
use crate::telemetry::report::Kind;
use crate::wire::{Advert, Frame, Notice, PeerId, RailId, RailSet, RegionId, StreamId, Tag, eager_cost};

/// The number of a receive that is not advertised, and of a free slot. Any eager message may fill such a receive.
const HELD: u64 = u64::MAX;

/// A posted receive.
#[derive(Default)]
struct Slot {
    job: Job,
    since: Time,
    /// That of its advert, or [`HELD`]. The other fields are of the slot's last advert.
    number: u64,
    name: Notice,
    landing: Landing,
    withdrawal: Option<Withdrawal>,
}

impl Slot {
    #[inline(always)]
    fn is_held(&self) -> bool {
        self.number == HELD
    }
}

/// Why the sender has been asked for an advert back.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Withdrawal {
    Cancel,
    /// A dropped receive may have a message for it.
    Recall,
}

/// Puts eager messages into their buffers.
#[derive(Default)]
struct EagerDelivery {
    /// The cost of those that it has.
    released: u64,
    /// The rail of the last one to arrive, which was working then.
    via: RailId,
    /// For those on their way to an accelerator.
    pool: Pool,
}

impl EagerDelivery {
    #[inline(always)]
    fn deliver(&mut self, job: &mut Job, bytes: &[u8], cx: &mut Context) {
        self.released += eager_cost(bytes.len());
        if unlikely(job.backing == Backing::Unsized || job.buffer.is_on_accelerator()) {
            return self.deliver_elsewhere(job.take(), bytes, cx);
        }
        job.buffer.fill_from(bytes);
        job.received(bytes.len(), cx);
    }

    /// For a receive whose buffer is yet to be made, or out of the CPU's reach.
    #[inline(never)]
    fn deliver_elsewhere(&mut self, mut job: Job, bytes: &[u8], cx: &mut Context) {
        job.size_for(bytes.len());
        if job.buffer.is_on_accelerator() && !bytes.is_empty() {
            let (total, fitting) = (bytes.len(), &bytes[..bytes.len().min(job.buffer.len())]);
            let bytes = self.pool.copy(fitting);
            return cx.send(Msg::Loopback(LoopbackMsg::Fill { job, bytes, total, rail: self.via }));
        }
        job.buffer.fill_from(bytes);
        job.received(bytes.len(), cx);
    }
}

#[derive(Default)]
pub(in crate::actors) struct Receiver {
    id: StreamId,
    remote: Remote,
    /// Those that are held come after all that are advertised.
    slots: Line<Slot>,
    adverts_sent: u64,
    /// How many adverts may still be waiting for a packet, and by when they have left.
    untold: usize,
    untold_at: Time,
    /// A region whose keys the sender is known to have.
    keyed: Option<RegionId>,
    /// New receives are not advertised.
    holds: bool,
    /// While there is one, new receives wait in it.
    handover: Option<Box<Handover>>,
    early: Early,
    /// The most that the sender may have sent blind, and we not delivered.
    credit: u64,
    arrived: u64,
    delivery: EagerDelivery,
    released_told: u64,
    /// False after an empty message, since those also come between messages that need adverts.
    last_was_eager: bool,
    /// The last stripe has said that another is right behind it.
    expects_more: bool,
    ended: Option<Error>,
    waiting: Waiting,
}

impl Receiver {
    pub(super) fn new(id: StreamId, remote: Remote, credit: u64) -> Self {
        Self { id, remote, credit, ..Self::default() }
    }

    pub(in crate::actors) fn handle(&mut self, msg: ReceiverMsg, cx: &mut Context) {
        let mut understood = Some(());
        match msg {
            ReceiverMsg::Receive(job) => {
                cx.trace(|| job.posted(Kind::Receive, self.remote.peer));
                self.receive(|| job, cx);
                return;
            }
            ReceiverMsg::Landed(notice, rail) => return self.take_stripe(notice, rail, cx),
            ReceiverMsg::Posted(rail, Awaited { stripe, epoch, .. }) => {
                cx.tell_peer(self.remote.peer, Frame::Ready { stream: self.remote.stream, stripe, rail, epoch });
            }
            ReceiverMsg::Cancel(request) => self.withdraw(request, cx),
            ReceiverMsg::Dropped { closed, .. } if closed.load(Ordering::Relaxed) => {}
            ReceiverMsg::Dropped { receive, .. } => self.take_dropped(*receive, cx),
            ReceiverMsg::Fenced => understood = self.give_back(cx),
        }
        self.take_stock(understood, cx);
    }

    pub(in crate::actors) fn is_fed_by(&self, peer: PeerId) -> bool {
        likely(self.remote.peer == peer)
    }

    /// For a frame from its sender, which came on `via` with `payload`.
    #[inline(always)]
    pub(in crate::actors) fn take_frame(&mut self, frame: Frame, payload: &[u8], via: RailId, cx: &mut Context) {
        let understood = match frame {
            Frame::Eager { tag, floor, .. } => {
                self.delivery.via = via;
                self.take_eager(tag, floor, payload, cx)
            }
            Frame::Sent { slot, total, stripes } => self.take_sent(slot, total, stripes, cx),
            Frame::Wrote { stripe, rail, .. } => self.count_stripe(WideNotice::of(stripe), rail, cx),
            Frame::Demand { adverts, .. } => {
                self.holds = !adverts;
                let mut next = self.slots.find(Slot::is_held).filter(|_| adverts);
                while let Some(index) = next {
                    self.advertise(index, cx.now, cx);
                    next = self.slots.after(index);
                }
                Some(())
            }
            Frame::Withdrawn { slot } => self.take_withdrawn(slot, cx),
            Frame::Length { slot, total } => self.place(slot, total, cx),
            Frame::Expect { stripe, rail, epoch, offset, len } => self.expect(
                rail,
                Awaited { stripe, epoch, tag: stripe.tag(cx.own.incarnation, epoch) },
                offset,
                len,
                cx,
            ),
            _ => None,
        };
        self.take_stock(understood, cx);
    }

    pub(super) fn want(&mut self, wanted: bool, cx: &mut Context) {
        self.waiting.wanted = wanted && self.ended.is_none();
        self.take_stock(Some(()), cx);
    }

    #[inline(always)]
    fn take_stock(&mut self, understood: Option<()>, cx: &mut Context) {
        if self.handover.is_some() {
            self.hand_over(cx);
        }
        // After the end, the sender may still speak of slots that a fence has freed.
        if self.ended.is_none() {
            if understood.is_none() {
                cx.tell_device(DeviceMsg::Stray);
            }
            self.return_credit(cx);
            self.waiting.set(self.remote.peer, Need::Receive, !self.slots.is_empty(), cx);
        }
    }

    /// Sends a frame that names `region`, and has its keys follow if the sender lacks them.
    #[inline(always)]
    fn offer_region(&mut self, frame: &Frame, region: RegionId, flush_at: Time, cx: &mut Context) {
        let Some(mut writer) = cx.sessions.writer(self.remote.peer) else { return };
        writer.push(frame, 0, flush_at, cx.now);
        if self.keyed != Some(region) {
            self.share_keys(region, cx);
        }
    }

    #[cold]
    fn share_keys(&mut self, region: RegionId, cx: &mut Context) {
        match cx.sessions.lacks_keys(self.remote.peer, region) {
            true => cx.tell_device(DeviceMsg::ShareKeys(self.remote.peer, region)),
            false => self.keyed = Some(region),
        }
    }

    /// Returns whether it may have completed, with a message that was waiting for it.
    #[inline(always)]
    pub(in crate::actors) fn receive(&mut self, job: impl FnOnce() -> Job, cx: &mut Context) -> bool {
        if self.early.len() > 0 || self.handover.is_some() || self.ended.is_some() || self.is_full() {
            self.receive_with_care(job(), cx);
            return true;
        }
        self.add_slot(job, cx);
        self.waiting.set(self.remote.peer, Need::Receive, true, cx);
        false
    }

    #[cold]
    fn receive_with_care(&mut self, job: Job, cx: &mut Context) {
        match &mut self.handover {
            Some(handover) => handover.waiting.push_back((job, cx.now)),
            None => self.post(job, cx),
        }
        self.take_stock(Some(()), cx);
    }

    #[inline(always)]
    pub(in crate::actors) fn take_stripe(&mut self, notice: WideNotice, rail: RailId, cx: &mut Context) {
        let understood =
            if notice.joined == 0 { self.count_stripe(notice, rail, cx) } else { self.count_joined(notice, rail, cx) };
        self.take_stock(understood, cx);
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.slots.len() == Notice::SLOTS
    }

    #[inline(always)]
    fn post(&mut self, mut job: Job, cx: &mut Context) {
        // Messages that were sent before an orderly close are still delivered after it.
        if let Some(bytes) = self.early.take(job.tag) {
            self.delivery.deliver(&mut job, bytes, cx);
            self.early.tidy(&mut cx.spares);
        } else if let Some(error) = &self.ended {
            job.fail(error, cx);
        } else if self.is_full() {
            job.fail(&too_many(), cx);
        } else {
            self.add_slot(|| job, cx);
        }
    }

    #[inline(always)]
    fn add_slot(&mut self, job: impl FnOnce() -> Job, cx: &mut Context) {
        let (index, slot) = self.slots.push();
        slot.job.refill(job());
        (slot.since, slot.number) = (cx.now, HELD);
        if !self.holds {
            let flush_at = self.advert_due(cx);
            self.advertise(index, flush_at, cx);
        }
    }

    /// An advert can wait for a stripe that is on its way. It can ride on a reply while small messages are what
    /// comes, since they need none, or where packets are costly and the sender still has half of the adverts.
    #[inline(always)]
    fn advert_due(&mut self, cx: &Context) -> Time {
        if cx.now > self.untold_at {
            (self.untold, self.untold_at) = (0, cx.now.soon(PATIENCE));
        }
        self.untold += 1;
        match (self.slots.len() - 1, self.expects_more) {
            (1.., true) => cx.now.soon(BATCH_PATIENCE),
            (1.., false) if self.last_was_eager => cx.now.soon(PATIENCE),
            (others @ 1.., false) if cx.own.costly_packets && 2 * self.untold <= others => cx.now.soon(PATIENCE),
            _ => {
                self.untold = 0;
                cx.now
            }
        }
    }

    #[inline(always)]
    fn advertise(&mut self, index: usize, flush_at: Time, cx: &mut Context) {
        let Slot { job, number, name, landing, withdrawal, .. } = &mut self.slots[index];
        (*number, *landing, *withdrawal) = (self.adverts_sent, Landing::default(), None);
        *name = Notice::new(self.id, index as u8, !name.generation());
        self.adverts_sent += 1;
        let (region, offset) = expose(job, self.id, self.remote.peer, cx);
        let len = if job.backing == Backing::Unsized { Advert::UNSIZED } else { job.buffer.len() as u64 };
        let (arrived, released) = (self.arrived, self.delivery.released);
        let advert = Advert { tag: job.tag, slot: *name, region, offset, len, arrived, released };
        self.released_told = released;
        self.offer_region(&Frame::Advert { stream: self.remote.stream, advert }, region, flush_at, cx);
    }

    fn withdraw(&mut self, request: RequestId, cx: &mut Context) {
        for queue in self.handover.iter_mut().flat_map(|it| [&mut it.recalled, &mut it.waiting]) {
            while let Some((job, _)) = take_first(queue, |(job, _)| job.is_part_of(request)) {
                job.fail(&Error::cancelled(), cx);
            }
        }
        for index in self.slots.find_all(|slot| slot.job.is_part_of(request)) {
            let slot = &mut self.slots[index];
            if slot.is_held() {
                self.vacate(index).fail(&Error::cancelled(), cx);
            } else if slot.withdrawal.replace(Withdrawal::Cancel).is_none() && self.ended.is_none() {
                cx.tell_peer(self.remote.peer, Frame::Withdraw { stream: self.remote.stream, slot: slot.name });
            }
        }
    }

    fn take_withdrawn(&mut self, name: Notice, cx: &mut Context) -> Option<()> {
        let Slot { since, withdrawal, .. } = *self.slot(name)?;
        let job = self.vacate(name.slot());
        match &mut self.handover {
            Some(handover) if withdrawal == Some(Withdrawal::Recall) => handover.recalled.push_back((job, since)),
            _ => job.fail(&Error::cancelled(), cx),
        }
        Some(())
    }

    fn place(&mut self, slot: Notice, total: u64, cx: &mut Context) -> Option<()> {
        let (id, remote, open) = (self.id, self.remote, self.ended.is_none());
        let job = &mut self.slot(slot).filter(|_| open)?.job;
        let (region, offset) = if job.backing == Backing::Unsized {
            job.size_for(total as usize);
            expose(job, id, remote.peer, cx)
        } else {
            job.adopt(id, cx);
            job.buffer.place()
        };
        let frame = Frame::Place { stream: remote.stream, slot, region, offset, len: job.buffer.len() as u64 };
        self.offer_region(&frame, region, cx.now, cx);
        Some(())
    }

    #[inline(always)]
    fn take_eager(&mut self, tag: Tag, floor: u64, bytes: &[u8], cx: &mut Context) -> Option<()> {
        self.arrived += eager_cost(bytes.len());
        (self.last_was_eager, self.expects_more) = (!bytes.is_empty(), false);
        let Some(index) = self.slots.find(move |slot| slot.job.tag == tag && slot.number >= floor) else {
            return self.keep_early(tag, bytes, cx);
        };
        self.delivery.deliver(free(&mut self.slots, index), bytes, cx);
        Some(())
    }

    #[inline(never)]
    fn keep_early(&mut self, tag: Tag, bytes: &[u8], cx: &mut Context) -> Option<()> {
        if self.ended.is_some() {
            return None;
        } else if self.arrived - self.delivery.released <= self.credit {
            self.early.push(tag, bytes, &mut cx.spares);
        } else {
            cx.send(Msg::Peer(self.remote.peer, PeerMsg::Breach("it sent more than its credit")));
            return None;
        }
        Some(())
    }

    /// Adverts carry credit too, so this frame is needed only while the sender runs ahead.
    #[inline(always)]
    fn return_credit(&mut self, cx: &mut Context) {
        if unlikely(self.delivery.released - self.released_told >= self.credit / 4) {
            self.released_told = self.delivery.released;
            let frame =
                Frame::Credit { stream: self.remote.stream, arrived: self.arrived, released: self.delivery.released };
            cx.tell_peer(self.remote.peer, frame);
        }
    }

    #[inline(always)]
    fn slot(&mut self, notice: Notice) -> Option<&mut Slot> {
        expected(self.slots.peek(notice.slot()))
            .filter(|slot| likely(slot.name == notice.slot_name() && !slot.is_held()))
    }

    fn take_sent(&mut self, name: Notice, total: u64, stripes: u64, cx: &mut Context) -> Option<()> {
        self.slot(name)?.landing.sent = Some((total, stripes));
        self.complete_if_whole(name.slot(), stripes > 0, cx);
        Some(())
    }

    /// For part of a message that comes through shared memory. `None` if it does not fit an open receive.
    pub(in crate::actors) fn take_chunk(&mut self, name: Notice, offset: u64, bytes: &[u8]) -> Option<()> {
        let has_ended = self.ended.is_some();
        let Some(slot) = self.slot(name) else { return has_ended.then_some(()) };
        let place = slot.job.buffer.part(offset.try_into().ok()?, bytes.len())?;
        (!place.is_on_accelerator()).then(|| _ = place.fill_in_any_order(bytes))
    }

    /// For a write that has brought several messages. Their adverts were used, not withdrawn, so their slots are still adjacent.
    #[inline(never)]
    fn count_joined(&mut self, mut notice: WideNotice, rail: RailId, cx: &mut Context) -> Option<()> {
        let (first, joined) = (self.slot(notice.stripe)?.number, u64::from(notice.joined));
        for count in 1..=joined + 1 {
            let next = self.slots.after(notice.stripe.slot());
            self.count_stripe(WideNotice { more: notice.more || count <= joined, ..notice }, rail, cx)?;
            if count <= joined {
                notice.stripe =
                    Some(&self.slots[next?]).filter(|it| it.number == first + count)?.name.of_whole_message();
            }
        }
        Some(())
    }

    /// A rail reports a stripe before the end of its epoch, so the `Got` is in the session before the next `Inbound`.
    #[inline(always)]
    fn count_stripe(
        &mut self,
        WideNotice { stripe, total, more, .. }: WideNotice,
        rail: RailId,
        cx: &mut Context,
    ) -> Option<()> {
        self.expects_more = more;
        if let Some(mut writer) = cx.sessions.writer(self.remote.peer) {
            let flush_at = if more { cx.now.soon(BATCH_PATIENCE) } else { cx.now.soon(PATIENCE) };
            writer.push(&Frame::Got { stream: self.remote.stream, stripe }, 0, flush_at, cx.now);
        }
        let slot = self.slot(stripe)?;
        slot.landing.count(stripe, rail, if total == 0 { slot.job.buffer.len() as u64 } else { total.into() })?;
        self.complete_if_whole(stripe.slot(), true, cx);
        Some(())
    }

    #[inline(always)]
    fn complete_if_whole(&mut self, index: usize, is_striped: bool, cx: &mut Context) {
        let slot = &self.slots[index];
        if let Some(total) = slot.landing.whole() {
            cx.journal.stripe_bytes_received += if is_striped { total.min(slot.job.buffer.len() as u64) } else { 0 };
            self.last_was_eager = false;
            if slot.job.buffer.is_on_accelerator() {
                let rails = slot.landing.rails;
                return complete_on_accelerator(self.vacate(index), total as usize, rails, cx);
            }
            free(&mut self.slots, index).received(total as usize, cx);
        }
    }

    #[inline(never)]
    fn vacate(&mut self, index: usize) -> Job {
        free(&mut self.slots, index).take()
    }

    fn expect(&mut self, rail: RailId, awaited: Awaited, offset: u64, len: u64, cx: &mut Context) -> Option<()> {
        let target = self.slot(awaited.stripe)?.job.buffer.part(offset as usize, len as usize).filter(|_| len > 0)?;
        cx.tell_rail(rail, RailMsg::Receive(awaited, target));
        Some(())
    }

    pub(super) fn revoke(&mut self, lease: &Arc<Lease>, cx: &mut Context) {
        if self.slots.iter().any(|slot| slot.job.buffer.is_of(lease)) {
            self.end(revoked(), cx);
        }
    }

    pub(super) fn end(&mut self, error: Error, cx: &mut Context) {
        if self.ended.is_none() {
            self.slots.find_all(Slot::is_held).into_iter().for_each(|index| self.vacate(index).fail(&error, cx));
            (self.ended, self.waiting.wanted) = (Some(error), false);
            self.waiting.set(self.remote.peer, Need::Receive, false, cx);
            cx.tell_device(DeviceMsg::Close { stream: self.id, exposed: !self.slots.is_empty() });
        }
    }

    fn give_back(&mut self, cx: &mut Context) -> Option<()> {
        let error = self.ended.clone()?;
        if !self.slots.is_empty() {
            // These may have come after a message that is now lost, and must not take its place.
            self.early = Early::default();
        }
        while let Some(index) = self.slots.first() {
            self.vacate(index).fail(&error, cx);
        }
        Some(())
    }
}

/// Gives up a slot, and leaves its job for the caller to end.
#[inline(always)]
fn free(slots: &mut Line<Slot>, index: usize) -> &mut Job {
    let slot = slots.remove(index);
    slot.number = HELD;
    &mut slot.job
}

/// Where the sender is to put the message: in a region, or through shared memory, which needs no registration.
#[inline(always)]
fn expose(job: &mut Job, stream: StreamId, peer: PeerId, cx: &mut Context) -> (RegionId, u64) {
    let is_shared = cx.has_neighbours && cx.sessions.all.get_mut(peer).is_some_and(Session::is_shared);
    if is_shared && !job.buffer.is_on_accelerator() {
        return (RegionId::NONE, 0);
    }
    job.adopt(stream, cx);
    job.buffer.place()
}

#[inline(never)]
fn complete_on_accelerator(mut job: Job, total: usize, rails: RailSet, cx: &mut Context) {
    if matches!(job.backing, Backing::FlushedByRails | Backing::FlushedByDriver) {
        return cx.send(Msg::Loopback(LoopbackMsg::Settle { job, total, rails }));
    }
    cx.send(Msg::Loopback(LoopbackMsg::Delivered(Delivery::to(&job.buffer, total), rails)));
    job.received(total, cx);
}

#[cold]
fn too_many() -> Error {
    Error::new(ErrorKind::Limit, format!("a connection takes {} receives at once", Notice::SLOTS))
}
