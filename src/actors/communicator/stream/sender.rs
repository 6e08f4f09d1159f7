//! The sending end of a stream.
//!
//! A small message goes eager: into the advert that is at hand, or else *blind*, on credit. A blind
//! message and the advert of the receive that it fills may cross on the wire, so the sender
//! remembers it until the receiver has seen it. A large message waits for its advert, and so does
//! one in accelerator memory, which the CPU cannot copy. Those must never complete blind in any case:
//! NCCL 2.20 to 2.23 send more from there than the receive holds, and need to hear how much fitted.
//!
//! While the session is full no message goes eager, and `medium.rs` has other reasons. A small one then waits, or moves as a large one does.

mod survey;

use std::collections::VecDeque;
use std::sync::Arc;

use super::medium::{MEDIUM_MIN, MediumMessages, Verdict};
use super::{Waiting, find_first, take_first};
use crate::actors::context::Context;
use crate::actors::message::{
    Backing, DeviceMsg, Job, Layout, Msg, PeerMsg, Queue, Rails, Remote, Room, SchedulerMsg, SenderMsg, Transfers,
    revoked,
};
use crate::actors::session::{Need, Writer};
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::hint::{likely, unlikely};
use crate::memory::{Lease, SliceRef};
use crate::table::Line;
use crate::telemetry::report::Kind;
use crate::wire::{Advert, Frame, Notice, PeerId, StreamId, Tag, eager_cost};

/// After this many eager messages in a row, the receiver is told to keep its adverts. The next large
/// message then waits a round trip for one, which this many have paid for.
const EAGER_RUN: u32 = 32;

/// What the sender keeps of an advert.
#[derive(Clone, Copy)]
struct Vacancy {
    tag: Tag,
    room: Room,
}

/// A send with neither an advert nor credit.
#[derive(Default)]
struct Queued {
    job: Job,
    since: Time,
}

/// A large send that has taken an advert, and waits to be told where its buffer is.
struct Unplaced {
    job: Job,
    layout: Option<Box<Layout>>,
    advert: Room,
    since: Time,
}

#[derive(Default)]
pub(in crate::actors) struct Sender {
    id: StreamId,
    remote: Remote,
    eager_max: usize,
    queued: Line<Queued>,
    /// None of those is shorter, unless there are none.
    shortest_queued: usize,
    /// Adverts with no send yet.
    adverts: VecDeque<Vacancy>,
    adverts_seen: u64,
    /// Eager messages since a send last needed an advert. At [`EAGER_RUN`], none are coming.
    eager_run: u32,
    /// It has had a small send from accelerator memory. The next must not wait for an advert, however many go eager between.
    needs_adverts: bool,
    /// Blind messages that the receiver may not have seen: their tags, and `spent` before each.
    blind: Vec<(Tag, u64)>,
    credit: u64,
    spent: u64,
    released: u64,
    medium: MediumMessages,
    unplaced: Vec<Unplaced>,
    /// How many the scheduler has.
    transfers: usize,
    /// The session knows that it waits for an ack.
    blocked: bool,
    ended: Option<Error>,
    waiting: Waiting,
}

impl Sender {
    pub(super) fn new(id: StreamId) -> Self {
        Self { id, ..Self::default() }
    }

    pub(in crate::actors) fn handle(&mut self, msg: SenderMsg, scheduler: &mut impl Transfers, cx: &mut Context) {
        match (msg, &self.ended) {
            (SenderMsg::Accepted { remote, eager_max, credit }, _) => {
                self.medium = MediumMessages::new(&cx.own);
                return (self.remote, self.eager_max, self.credit) = (remote, eager_max, credit);
            }
            (SenderMsg::Send(job) | SenderMsg::Scatter(job, _), Some(error)) => return job.fail(error, cx),
            (SenderMsg::Send(mut job), None) => {
                cx.trace(|| job.posted(Kind::Send, self.remote.peer));
                return match self.send_small(job.tag, job.buffer.borrow(), Queue::NO_RAILS, cx) {
                    Some(fitted) => job.sent(fitted as u64, cx),
                    None => self.send(|| job, scheduler, cx),
                };
            }
            (SenderMsg::Scatter(job, layout), None) => self.scatter(job, layout, cx),
            (SenderMsg::Cancel(_) | SenderMsg::Resume, Some(_)) => return,
            (SenderMsg::Resume, None) => self.blocked = false,
            (SenderMsg::Cancel(request), None) => {
                if let Some(at) = self.queued.find(|it| it.job.is_part_of(request)) {
                    self.queued.remove(at).job.take().fail(&Error::cancelled(), cx);
                }
            }
        }
        self.go_on(cx);
    }

    /// Returns `None` if `peer` is not the other end.
    #[inline(always)]
    pub(in crate::actors) fn take_frame(
        &mut self,
        peer: PeerId,
        frame: Frame,
        scheduler: &mut impl Transfers,
        cx: &mut Context,
    ) -> Option<()> {
        likely(peer == self.remote.peer).then_some(())?;
        match frame {
            _ if unlikely(self.ended.is_some()) => return Some(()),
            Frame::Advert { advert, .. } => {
                self.take_advert(advert, scheduler, cx);
                return Some(());
            }
            Frame::Credit { arrived, released, .. } => self.take_credit(arrived, released),
            Frame::Withdraw { slot, .. } => {
                if take_first(&mut self.adverts, |vacancy| vacancy.room.slot == slot).is_some() {
                    cx.tell_peer(peer, Frame::Withdrawn { slot });
                }
            }
            Frame::Place { slot, region, offset, len, .. } => {
                let at = self.unplaced.iter().position(|it| it.advert.slot == slot);
                if let Some(Unplaced { job, layout, advert, .. }) = at.map(|at| self.unplaced.swap_remove(at)) {
                    self.start_or_ask_place(job, layout, Room { region, offset, len, ..advert }, cx);
                }
            }
            _ => return None,
        }
        self.go_on(cx);
        Some(())
    }

    /// A transfer is over, and has no stripe left that could still land.
    #[inline(always)]
    pub(in crate::actors) fn settle(&mut self, cx: &mut Context) {
        self.transfers -= 1;
        self.go_on(cx);
    }

    pub(super) fn want(&mut self, wanted: bool, cx: &mut Context) {
        if self.ended.is_none() {
            self.waiting.wanted = wanted;
            self.take_stock(cx);
        }
    }

    /// Copies a message into the session, if it may go eager now. Given `rails`, it may leave at once.
    /// Returns how much of it fits its receive.
    #[inline(always)]
    pub(in crate::actors) fn send_small(
        &mut self,
        tag: Tag,
        bytes: SliceRef,
        rails: Option<&mut impl Rails>,
        cx: &mut Context,
    ) -> Option<usize> {
        likely(self.ended.is_none() && self.is_small(bytes, cx)).then_some(())?;
        let vacancy =
            find_first(&mut self.adverts, move |vacancy| vacancy.tag == tag).map(|it| (it.room.number, it.room.len));
        likely(vacancy.is_some() || self.may_go_blind(tag, bytes.len(), None)).then_some(())?;
        self.copy(tag, bytes, vacancy.map(|(number, _)| number), self.queued.is_empty(), rails, cx)?;
        let Some((_, room)) = vacancy else { return Some(bytes.len()) };
        self.adverts.pop_front();
        Some(room.min(bytes.len() as u64) as usize)
    }

    /// For a message that cannot go eager now.
    #[inline(always)]
    pub(in crate::actors) fn send(
        &mut self,
        job: impl FnOnce() -> Job,
        scheduler: &mut impl Transfers,
        cx: &mut Context,
    ) {
        if let Some(error) = &self.ended {
            return job().fail(error, cx);
        }
        let is_first = self.queued.is_empty();
        let (at, send) = self.queued.push();
        send.job.refill(job());
        send.since = cx.now;
        let (tag, len) = (send.job.tag, send.job.buffer.len());
        if len <= self.eager_max && send.job.buffer.is_on_accelerator() {
            self.needs_adverts = true;
        }
        if let Some(vacancy) = take_first(&mut self.adverts, move |vacancy| vacancy.tag == tag) {
            self.send_large(at, vacancy.room, scheduler, cx);
        } else {
            self.demand_adverts(cx);
            self.shortest_queued = if is_first { len } else { self.shortest_queued.min(len) };
        }
        self.waiting.set(self.remote.peer, Need::Send, true, cx);
    }

    #[inline(always)]
    fn take_advert(&mut self, advert: Advert, scheduler: &mut impl Transfers, cx: &mut Context) {
        let (tag, number) = (advert.tag, self.adverts_seen);
        self.adverts_seen += 1;
        self.take_credit(advert.arrived, advert.released);
        if let Some(at) = self.blind.iter().position(|&(other, _)| other == tag) {
            // A blind message crossed it, and has filled that receive.
            self.blind.remove(at);
        } else if let Some(at) = self.queued.find(move |it| it.job.tag == tag) {
            if !(self.is_small(self.queued[at].job.buffer.borrow(), cx)
                && self.copy_queued(at, Some((number, advert.len)), cx))
            {
                self.send_large(at, Room::new(number, advert), scheduler, cx);
            }
        } else if self.adverts.len() < Notice::SLOTS {
            self.adverts.push_back(Vacancy { tag, room: Room::new(number, advert) });
        } else {
            cx.send(Msg::Peer(self.remote.peer, PeerMsg::Breach("it advertised too many receives")));
        }
        self.go_on(cx);
    }

    #[inline(always)]
    fn take_credit(&mut self, arrived: u64, released: u64) {
        self.released = released.min(self.spent);
        if self.blind.first().is_some_and(|&(_, before)| before < arrived) {
            self.forget_blind(arrived);
        }
    }

    #[cold]
    fn forget_blind(&mut self, arrived: u64) {
        self.blind.drain(..self.blind.partition_point(|&(_, before)| before < arrived));
    }

    /// A send waits only for earlier ones that have its tag, so no tag blocks another. It is `queued` there, or is new.
    #[inline(always)]
    fn may_go_blind(&self, tag: Tag, len: usize, queued: Option<usize>) -> bool {
        self.spent - self.released + eager_cost(len) <= self.credit
            && self.queued.find(move |it| it.job.tag == tag) == queued
    }

    /// Follows whatever may have let queued sends go blind.
    #[inline(always)]
    fn go_on(&mut self, cx: &mut Context) {
        if !self.queued.is_empty() && self.is_short(self.shortest_queued, cx) {
            self.send_queued_blind(cx);
        }
        self.take_stock(cx);
    }

    #[inline(never)]
    fn send_queued_blind(&mut self, cx: &mut Context) {
        let mut next = self.queued.first();
        while let Some(at) = next {
            let Job { ref buffer, tag, .. } = self.queued[at].job;
            next = self.queued.after(at);
            if self.is_small(buffer.borrow(), cx) && self.may_go_blind(tag, buffer.len(), Some(at)) {
                self.copy_queued(at, None, cx);
            }
        }
    }

    #[inline(always)]
    fn is_short(&self, len: usize, cx: &Context) -> bool {
        len <= cx.eager_limit && len <= self.eager_max
    }

    #[inline(always)]
    fn is_small(&self, bytes: SliceRef, cx: &Context) -> bool {
        self.is_short(bytes.len(), cx) && !bytes.is_on_accelerator()
    }

    /// Returns whether the send has completed. An `advert` is its number and its room.
    #[inline(never)]
    fn copy_queued(&mut self, at: usize, advert: Option<(u64, u64)>, cx: &mut Context) -> bool {
        let (mut job, is_last) = (self.queued[at].job.take(), self.queued.len() == 1);
        let is_copied = self
            .copy(job.tag, job.buffer.borrow(), advert.map(|(number, _)| number), is_last, Queue::NO_RAILS, cx)
            .is_some();
        if is_copied {
            self.queued.remove(at);
            job.sent(advert.map_or(u64::MAX, |(_, room)| room), cx);
        } else {
            self.queued[at].job.refill(job);
        }
        is_copied
    }

    /// Copies a small message into the session, which keeps it until it is acked. It fills the `advert` with this
    /// number, or else goes blind. It `is_last` if no other send is queued. `None` if it has to wait or take another way.
    #[inline(always)]
    fn copy(
        &mut self,
        tag: Tag,
        bytes: SliceRef,
        advert: Option<u64>,
        is_last: bool,
        rails: Option<&mut impl Rails>,
        cx: &mut Context,
    ) -> Option<()> {
        let (len, floor) = (bytes.len(), advert.unwrap_or(self.adverts_seen));
        let mut writer = cx.sessions.writer(self.remote.peer)?;
        let verdict = match len {
            ..MEDIUM_MIN => Verdict::Copy,
            _ => self.medium.judge(len, advert.is_some(), self.transfers, writer.session.acked()),
        };
        if unlikely(verdict == Verdict::Stripe || !writer.session.has_room(len)) {
            // A transfer that ends wakes it too.
            if advert.is_none() && self.transfers == 0 && !std::mem::replace(&mut self.blocked, true) {
                writer.session.block(self.id);
            }
            return None;
        }
        if verdict == Verdict::CopyThisOne {
            if std::mem::take(&mut self.eager_run) == EAGER_RUN {
                push_demand(writer.reborrow(), self.remote.stream, true, cx.now);
            }
        } else if self.eager_run < EAGER_RUN && is_last && !self.needs_adverts {
            self.eager_run += 1;
            if self.eager_run == EAGER_RUN {
                push_demand(writer.reborrow(), self.remote.stream, false, cx.now);
            }
        }
        if advert.is_none() {
            self.blind.push((tag, self.spent));
        }
        self.spent += eager_cost(len);
        let frame = Frame::Eager { stream: self.remote.stream, tag, floor, len: len as u32 };
        writer.send(
            &frame,
            len,
            #[inline(always)]
            move |room| bytes.copy_to(room),
            rails,
            cx.now,
        );
        if len >= MEDIUM_MIN {
            self.medium.note(len, writer.session);
        }
        Some(())
    }

    /// For the send that is queued there.
    #[inline(always)]
    fn send_large(&mut self, at: usize, room: Room, scheduler: &mut impl Transfers, cx: &mut Context) {
        self.demand_adverts(cx);
        let job = &mut self.queued.remove(at).job;
        if unlikely(job.backing == Backing::Loose || lacks_place(job, room)) {
            let job = job.take();
            return self.start_or_ask_place(job, None, room, cx);
        }
        self.transfers += 1;
        scheduler.start(self.remote.peer, self.id, job, room, cx);
    }

    /// For a send that needs more than its advert: a layout, a registration or a place.
    #[inline(never)]
    fn start_or_ask_place(&mut self, mut job: Job, layout: Option<Box<Layout>>, advert: Room, cx: &mut Context) {
        let (peer, slot) = (self.remote.peer, advert.slot);
        if lacks_place(&job, advert) {
            cx.tell_peer(peer, Frame::Length { slot, total: job.buffer.len() as u64 });
            return self.unplaced.push(Unplaced { job, layout, advert, since: cx.now });
        } else if !advert.wants_copy() {
            job.adopt(self.id, cx);
        }
        self.transfers += 1;
        cx.tell_scheduler(SchedulerMsg::Transfer { peer, stream: self.id, job, advert, layout });
    }

    fn scatter(&mut self, job: Job, layout: Box<Layout>, cx: &mut Context) {
        let vacancy = take_first(&mut self.adverts, |vacancy| vacancy.tag == job.tag);
        let Some(advert) = vacancy.map(|vacancy| vacancy.room).filter(|room| layout.fits(room.len)) else {
            // Its receiver has closed the stream, which we are about to hear.
            return job.fail(&Error::new(ErrorKind::Closed, "the peer has no receive for the pages"), cx);
        };
        self.start_or_ask_place(job, Some(layout), advert, cx);
    }

    #[inline(always)]
    fn demand_adverts(&mut self, cx: &mut Context) {
        if std::mem::take(&mut self.eager_run) == EAGER_RUN {
            cx.tell_peer(self.remote.peer, Frame::Demand { stream: self.remote.stream, adverts: true });
        }
    }

    pub(super) fn revoke(&mut self, lease: Arc<Lease>, cx: &mut Context) {
        let is_used = self
            .queued
            .iter()
            .map(|it| &it.job)
            .chain(self.unplaced.iter().map(|it| &it.job))
            .any(|job| job.buffer.is_of(&lease));
        if is_used {
            self.end(revoked(), cx);
        } else if self.transfers > 0 {
            cx.tell_scheduler(SchedulerMsg::Revoke(self.id, lease));
        }
    }

    pub(super) fn end(&mut self, error: Error, cx: &mut Context) {
        if self.ended.is_some() {
            return;
        }
        while let Some(at) = self.queued.first() {
            self.queued.remove(at).job.take().fail(&error, cx);
        }
        self.unplaced.drain(..).for_each(|it| it.job.fail(&error, cx));
        if self.transfers > 0 {
            cx.tell_scheduler(SchedulerMsg::Cancel(self.id, error.clone()));
        }
        (self.ended, self.waiting.wanted) = (Some(error), false);
        self.take_stock(cx);
    }

    /// The receiver frees its buffers on `Close`, so no stripe may be under way by then. Until
    /// then even a cancelled transfer counts as waiting: only pings can find that its path has died.
    #[inline(always)]
    fn take_stock(&mut self, cx: &mut Context) {
        self.waiting.set(
            self.remote.peer,
            Need::Send,
            self.transfers > 0 || !self.queued.is_empty() || !self.unplaced.is_empty(),
            cx,
        );
        if self.ended.is_some() && self.transfers == 0 {
            cx.tell_device(DeviceMsg::Close { stream: self.id, exposed: false });
        }
    }
}

/// It shares the packet of the message that follows.
#[cold]
fn push_demand(mut writer: Writer, stream: StreamId, adverts: bool, now: Time) {
    writer.push(&Frame::Demand { stream, adverts }, 0, now, now);
}

/// Whether the receive has no buffer yet, or one that only the CPU can reach while the send is out of its reach.
#[inline(always)]
fn lacks_place(job: &Job, room: Room) -> bool {
    room.len == Advert::UNSIZED || (room.wants_copy() && job.buffer.is_on_accelerator())
}
