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
    DeviceMsg, Job, Layout, Msg, PeerMsg, Remote, Room, SchedulerMsg, SenderMsg, Transfers, revoked,
};
use crate::actors::session::Need;
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::memory::{Lease, Slice};
use crate::telemetry::report::Kind;
use crate::wire::{Advert, Frame, Notice, PeerId, StreamId, Tag, eager_cost};

/// After this many eager messages in a row, the receiver is told to keep its adverts. The next large
/// message then waits a round trip for one, which this many have paid for.
const EAGER_RUN: u32 = 32;

/// What the sender keeps of an advert.
#[derive(Clone, Copy)]
struct Vacancy {
    number: u64,
    tag: Tag,
    room: Room,
}

/// A large send that has taken an advert, and waits to be told where its buffer is.
struct Unplaced {
    job: Job,
    layout: Option<Box<Layout>>,
    slot: Notice,
    since: Time,
}

#[derive(Default)]
pub(in crate::actors) struct Sender {
    id: StreamId,
    remote: Remote,
    eager_max: usize,
    /// Sends with neither an advert nor credit, and since when, oldest first.
    queued: VecDeque<(Job, Time)>,
    /// None of those is shorter, unless there are none.
    shortest_queued: usize,
    /// Adverts with no send yet.
    adverts: VecDeque<Vacancy>,
    adverts_seen: u64,
    /// Eager messages since a send last needed an advert. At [`EAGER_RUN`], none are coming.
    eager_run: u32,
    /// Blind messages that the receiver may not have seen: their tags, and `spent` before each.
    blind: VecDeque<(Tag, u64)>,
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
            (SenderMsg::Send(job), _) => return self.send(job, scheduler, cx),
            (SenderMsg::Scatter(job, _), Some(error)) => return job.fail(error, cx),
            (SenderMsg::Scatter(job, layout), None) => self.scatter(job, layout, cx),
            (SenderMsg::Cancel(_) | SenderMsg::Resume, Some(_)) => return,
            (SenderMsg::Resume, None) => self.blocked = false,
            (SenderMsg::Cancel(request), None) => {
                if let Some((job, _)) = take_first(&mut self.queued, |(job, _)| job.is_part_of(request)) {
                    job.fail(&Error::cancelled(), cx);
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
        (peer == self.remote.peer).then_some(())?;
        match frame {
            _ if self.ended.is_some() => return Some(()),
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
                let (at, room) =
                    (self.unplaced.iter().position(|it| it.slot == slot), Room { slot, region, offset, len });
                match at.map(|at| self.unplaced.swap_remove(at)) {
                    Some(Unplaced { job, layout: Some(layout), .. }) => self.scatter_to(job, layout, room, cx),
                    Some(Unplaced { job, .. }) => self.send_large(job, room, scheduler, cx),
                    None => {}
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

    /// Copies a message into the session, if it may go eager now. Returns how much of it fits its receive.
    #[inline(always)]
    pub(in crate::actors) fn send_small(&mut self, tag: Tag, bytes: &Slice, cx: &mut Context) -> Option<usize> {
        (self.ended.is_none() && self.is_small(bytes, cx)).then_some(())?;
        let vacancy =
            find_first(&mut self.adverts, move |vacancy| vacancy.tag == tag).map(|it| (it.number, it.room.len));
        (vacancy.is_some() || self.may_go_blind(tag, bytes, self.queued.len())).then_some(())?;
        self.copy(tag, bytes, vacancy.map(|(number, _)| number), cx)?;
        let Some((_, room)) = vacancy else { return Some(bytes.len()) };
        self.adverts.pop_front();
        Some(room.min(bytes.len() as u64) as usize)
    }

    #[inline(always)]
    pub(in crate::actors) fn send(&mut self, job: Job, scheduler: &mut impl Transfers, cx: &mut Context) {
        if let Some(error) = &self.ended {
            return job.fail(error, cx);
        }
        cx.trace(|| job.posted(Kind::Send, self.remote.peer));
        let (tag, len) = (job.tag, job.buffer.len());
        if let Some(fitted) = self.send_small(tag, &job.buffer, cx) {
            return job.sent(fitted as u64, cx);
        } else if let Some(vacancy) = take_first(&mut self.adverts, move |vacancy| vacancy.tag == tag) {
            self.send_large(job, vacancy.room, scheduler, cx);
        } else {
            self.demand_adverts(cx);
            self.shortest_queued = if self.queued.is_empty() { len } else { self.shortest_queued.min(len) };
            self.queued.push_back((job, cx.now));
        }
        self.take_stock(cx);
    }

    #[inline(always)]
    fn take_advert(&mut self, advert: Advert, scheduler: &mut impl Transfers, cx: &mut Context) {
        let (tag, number) = (advert.tag, self.adverts_seen);
        self.adverts_seen += 1;
        self.take_credit(advert.arrived, advert.released);
        if take_first(&mut self.blind, move |&(other, _)| other == tag).is_some() {
            // A blind message crossed it, and has filled that receive.
        } else if let Some((job, _)) = take_first(&mut self.queued, move |(job, _)| job.tag == tag) {
            match self.is_small(&job.buffer, cx).then(|| self.copy_queued(&job, Some(number), cx)).flatten() {
                Some(()) => job.sent(advert.len, cx),
                None => self.send_large(job, advert.into(), scheduler, cx),
            }
        } else if self.adverts.len() < Notice::SLOTS {
            self.adverts.push_back(Vacancy { number, tag, room: advert.into() });
        } else {
            cx.send(Msg::Peer(self.remote.peer, PeerMsg::Breach("it advertised too many receives")));
        }
        self.go_on(cx);
    }

    #[inline(always)]
    fn take_credit(&mut self, arrived: u64, released: u64) {
        self.released = released.min(self.spent);
        while self.blind.front().is_some_and(|&(_, before)| before < arrived) {
            self.blind.pop_front();
        }
    }

    /// A send waits only for the `ahead` queued sends that have its tag, so no tag blocks another.
    #[inline(always)]
    fn may_go_blind(&self, tag: Tag, bytes: &Slice, ahead: usize) -> bool {
        self.spent - self.released + eager_cost(bytes.len()) <= self.credit
            && (ahead == 0 || self.queued.iter().take(ahead).all(|(earlier, _)| earlier.tag != tag))
    }

    /// Follows whatever may have let queued sends go blind.
    #[inline(always)]
    fn go_on(&mut self, cx: &mut Context) {
        if !self.queued.is_empty() && self.shortest_queued <= self.eager_limit(cx) {
            self.send_queued_blind(cx);
        }
        self.take_stock(cx);
    }

    #[inline(never)]
    fn send_queued_blind(&mut self, cx: &mut Context) {
        let mut at = 0;
        while let Some((job, _)) = self.queued.get(at) {
            let may_go = self.is_small(&job.buffer, cx) && self.may_go_blind(job.tag, &job.buffer, at);
            let Some((job, since)) = may_go.then(|| self.queued.remove(at)).flatten() else {
                at += 1;
                continue;
            };
            match self.copy_queued(&job, None, cx) {
                Some(()) => job.sent(u64::MAX, cx),
                None => {
                    self.queued.insert(at, (job, since));
                    at += 1;
                }
            }
        }
    }

    #[inline(always)]
    fn eager_limit(&self, cx: &Context) -> usize {
        self.eager_max.min(cx.eager_limit())
    }

    #[inline(always)]
    fn is_small(&self, bytes: &Slice, cx: &Context) -> bool {
        bytes.len() <= self.eager_limit(cx) && !bytes.is_on_accelerator()
    }

    #[inline(never)]
    fn copy_queued(&mut self, job: &Job, advert: Option<u64>, cx: &mut Context) -> Option<()> {
        self.copy(job.tag, &job.buffer, advert, cx)
    }

    /// Copies a small message into the session, which keeps it until it is acked. It fills the `advert` with this
    /// number, or else goes blind. `None` if it has to wait or take another way.
    #[inline(always)]
    fn copy(&mut self, tag: Tag, bytes: &Slice, advert: Option<u64>, cx: &mut Context) -> Option<()> {
        let (len, floor) = (bytes.len(), advert.unwrap_or(self.adverts_seen));
        let mut writer = cx.sessions.writer(self.remote.peer)?;
        let verdict = match len {
            ..MEDIUM_MIN => Verdict::Copy,
            _ => self.medium.judge(len, advert.is_some(), self.transfers, writer.session.acked()),
        };
        if verdict == Verdict::Stripe || !writer.session.has_room(len) {
            // A transfer that ends wakes it too.
            if advert.is_none() && self.transfers == 0 && !std::mem::replace(&mut self.blocked, true) {
                writer.session.block(self.id);
            }
            return None;
        }
        let frame = Frame::Eager { stream: self.remote.stream, tag, floor, len: len as u32 };
        bytes.copy_to(writer.push(&frame, len, cx.now, cx.now));
        if advert.is_none() {
            self.blind.push_back((tag, self.spent));
        }
        self.spent += eager_cost(len);
        if len >= MEDIUM_MIN {
            self.medium.note(len, writer.session);
        }
        if verdict == Verdict::CopyThisOne {
            self.demand_adverts(cx);
        } else if self.eager_run < EAGER_RUN && self.queued.is_empty() {
            self.eager_run += 1;
            if self.eager_run == EAGER_RUN {
                cx.tell_peer(self.remote.peer, Frame::Demand { stream: self.remote.stream, adverts: false });
            }
        }
        Some(())
    }

    #[inline(always)]
    fn send_large(&mut self, mut job: Job, room: Room, scheduler: &mut impl Transfers, cx: &mut Context) {
        if lacks_place(&job, room) {
            return self.ask_place(job, None, room.slot, cx);
        }
        self.demand_adverts(cx);
        self.count_transfer(&mut job, room, cx);
        scheduler.start(self.remote.peer, self.id, job, room, cx);
    }

    #[inline(never)]
    fn ask_place(&mut self, job: Job, layout: Option<Box<Layout>>, slot: Notice, cx: &mut Context) {
        cx.tell_peer(self.remote.peer, Frame::Length { slot, total: job.buffer.len() as u64 });
        self.unplaced.push(Unplaced { job, layout, slot, since: cx.now });
    }

    #[inline(always)]
    fn count_transfer(&mut self, job: &mut Job, room: Room, cx: &mut Context) {
        if !room.wants_copy() {
            job.adopt(self.id, cx);
        }
        self.transfers += 1;
    }

    fn scatter(&mut self, job: Job, layout: Box<Layout>, cx: &mut Context) {
        let vacancy = take_first(&mut self.adverts, |vacancy| vacancy.tag == job.tag);
        let Some(advert) = vacancy.map(|vacancy| vacancy.room).filter(|room| layout.fits(room.len)) else {
            // Its receiver has closed the stream, which we are about to hear.
            return job.fail(&Error::new(ErrorKind::Closed, "the peer has no receive for the pages"), cx);
        };
        self.scatter_to(job, layout, advert, cx);
    }

    fn scatter_to(&mut self, mut job: Job, layout: Box<Layout>, advert: Room, cx: &mut Context) {
        if lacks_place(&job, advert) {
            return self.ask_place(job, Some(layout), advert.slot, cx);
        }
        self.count_transfer(&mut job, advert, cx);
        cx.tell_scheduler(SchedulerMsg::Scatter { peer: self.remote.peer, stream: self.id, job, advert, layout });
    }

    #[inline(always)]
    fn demand_adverts(&mut self, cx: &mut Context) {
        if std::mem::take(&mut self.eager_run) == EAGER_RUN {
            cx.tell_peer(self.remote.peer, Frame::Demand { stream: self.remote.stream, adverts: true });
        }
    }

    pub(super) fn revoke(&mut self, lease: Arc<Lease>, cx: &mut Context) {
        let mut jobs = self.queued.iter().map(|it| &it.0).chain(self.unplaced.iter().map(|it| &it.job));
        if jobs.any(|job| job.buffer.is_of(&lease)) {
            self.end(revoked(), cx);
        } else if self.transfers > 0 {
            cx.tell_scheduler(SchedulerMsg::Revoke(self.id, lease));
        }
    }

    pub(super) fn end(&mut self, error: Error, cx: &mut Context) {
        if self.ended.is_some() {
            return;
        }
        let jobs = self.queued.drain(..).map(|it| it.0).chain(self.unplaced.drain(..).map(|it| it.job));
        jobs.for_each(|job| job.fail(&error, cx));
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
            self.queued.len() + self.unplaced.len() + self.transfers > 0,
            cx,
        );
        if self.ended.is_some() && self.transfers == 0 {
            cx.tell_device(DeviceMsg::Close { stream: self.id, exposed: false });
        }
    }
}

/// Whether the receive has no buffer yet, or one that only the CPU can reach while the send is out of its reach.
#[inline(always)]
fn lacks_place(job: &Job, room: Room) -> bool {
    room.len == Advert::UNSIZED || (room.wants_copy() && job.buffer.is_on_accelerator())
}
