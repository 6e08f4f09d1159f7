//! The sending end of a stream.
//!
//! A small message goes eager: into the advert that is at hand, or else *blind*, on credit. A blind
//! message and the advert of the receive that it fills may cross on the wire, so the sender
//! remembers it until the receiver has seen it. A large message waits for its advert, and so does
//! one in accelerator memory, which the CPU cannot copy. Those must never complete blind in any case:
//! NCCL 2.20 to 2.23 send more from there than the receive holds, and need to hear how much fitted.
//!
//! While the session is full no message goes eager. A small one then waits, or moves as a large one does.

mod survey;

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Waiting, take_first};
use crate::actors::context::Context;
use crate::actors::message::{DeviceMsg, Job, Msg, PeerMsg, Remote, SchedulerMsg, SenderMsg, revoked};
use crate::actors::session::{Need, Payload};
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::memory::Lease;
use crate::telemetry::report::Kind;
use crate::wire::{Advert, EAGER_CREDIT, Frame, Notice, PeerId, StreamId, Tag, eager_cost};

/// After this many eager messages in a row, the receiver is told to keep its adverts. The next large
/// message then waits a round trip for one, which this many have paid for.
const EAGER_RUN: u32 = 32;

#[derive(Default)]
pub(in crate::actors) struct Sender {
    id: StreamId,
    remote: Remote,
    eager_max: usize,
    /// Sends with neither an advert nor credit, and since when, oldest first.
    queued: VecDeque<(Job, Time)>,
    /// Adverts with no send yet, and their numbers.
    adverts: VecDeque<(u64, Advert)>,
    adverts_seen: u64,
    /// Eager messages since a send last needed an advert. At [`EAGER_RUN`], none are coming.
    eager_run: u32,
    /// Blind messages that the receiver may not have seen: their tags, and `spent` before each.
    blind: VecDeque<(Tag, u64)>,
    spent: u64,
    released: u64,
    /// Large sends that have taken an unsized advert, and wait for its buffer.
    unplaced: Vec<(Job, Advert, Time)>,
    /// How many the scheduler has.
    transfers: usize,
    /// The session knows that it waits for room.
    blocked: bool,
    ended: Option<Error>,
    waiting: Waiting,
}

impl Sender {
    pub(super) fn new(id: StreamId) -> Self {
        Self { id, ..Self::default() }
    }

    #[inline]
    pub(in crate::actors) fn handle(&mut self, msg: SenderMsg, cx: &mut Context<'_>) {
        match (msg, &self.ended) {
            (SenderMsg::Accepted { remote, eager_max }, _) => {
                return (self.remote, self.eager_max) = (remote, eager_max);
            }
            (SenderMsg::Send(job), Some(error)) => return job.fail(error, cx),
            (SenderMsg::Cancel(_) | SenderMsg::Resume, Some(_)) => return,
            (SenderMsg::Settled, _) => self.transfers -= 1,
            (SenderMsg::Send(job), None) => self.send(job, cx),
            (SenderMsg::Resume, None) => {
                self.blocked = false;
                self.send_queued_blind(cx);
            }
            (SenderMsg::Cancel(request), None) => {
                if let Some((job, _)) = take_first(&mut self.queued, |(job, _)| job.is_part_of(request)) {
                    job.fail(&Error::cancelled(), cx);
                }
                self.send_queued_blind(cx);
            }
        }
        self.take_stock(cx);
    }

    /// Returns `None` if `peer` is not the other end.
    #[inline]
    pub(in crate::actors) fn take_frame(&mut self, peer: PeerId, frame: Frame, cx: &mut Context<'_>) -> Option<()> {
        (peer == self.remote.peer).then_some(())?;
        match frame {
            _ if self.ended.is_some() => return Some(()),
            Frame::Advert { advert, .. } => self.take_advert(advert, cx),
            Frame::Credit { arrived, released, .. } => {
                self.take_credit(arrived, released);
                self.send_queued_blind(cx);
            }
            Frame::Withdraw { slot, .. } => {
                if take_first(&mut self.adverts, |(_, advert)| advert.slot == slot).is_some() {
                    cx.tell_peer(peer, Frame::Withdrawn { slot });
                }
            }
            Frame::Place { slot, region, len, .. } => {
                if let Some(at) = self.unplaced.iter().position(|(_, advert, _)| advert.slot == slot) {
                    let (job, advert, _) = self.unplaced.swap_remove(at);
                    self.transfer(job, Advert { region, offset: 0, len, ..advert }, cx);
                }
            }
            _ => return None,
        }
        self.take_stock(cx);
        Some(())
    }

    pub(super) fn want(&mut self, wanted: bool, cx: &mut Context<'_>) {
        if self.ended.is_none() {
            self.waiting.wanted = wanted;
            self.take_stock(cx);
        }
    }

    fn send(&mut self, job: Job, cx: &mut Context<'_>) {
        cx.trace(|| job.posted(Kind::Send, self.remote.peer));
        if let Some((number, advert)) = take_first(&mut self.adverts, |(_, advert)| advert.tag == job.tag) {
            self.send_into(job, number, advert, cx);
        } else if self.may_go_blind(&job, self.queued.len(), cx) {
            self.send_blind(job, cx);
        } else {
            self.demand_adverts(cx);
            self.queued.push_back((job, cx.now));
        }
    }

    fn take_advert(&mut self, advert: Advert, cx: &mut Context<'_>) {
        let number = self.adverts_seen;
        self.adverts_seen += 1;
        self.take_credit(advert.arrived, advert.released);
        if take_first(&mut self.blind, |&(tag, _)| tag == advert.tag).is_some() {
            // A blind message crossed it, and has filled that receive.
        } else if let Some((job, _)) = take_first(&mut self.queued, |(job, _)| job.tag == advert.tag) {
            self.send_into(job, number, advert, cx);
        } else if self.adverts.len() < Notice::SLOTS {
            self.adverts.push_back((number, advert));
        } else {
            cx.send(Msg::Peer(self.remote.peer, PeerMsg::Breach("it advertised too many receives")));
        }
        self.send_queued_blind(cx);
    }

    fn take_credit(&mut self, arrived: u64, released: u64) {
        self.released = released.min(self.spent);
        while self.blind.front().is_some_and(|&(_, before)| before < arrived) {
            self.blind.pop_front();
        }
    }

    /// A send waits only for the `ahead` queued sends that have its tag, so no tag blocks another.
    fn may_go_blind(&self, job: &Job, ahead: usize, cx: &Context<'_>) -> bool {
        self.is_small(job, cx)
            && self.spent - self.released + eager_cost(job.buffer.len()) <= EAGER_CREDIT
            && self.queued.iter().take(ahead).all(|(earlier, _)| earlier.tag != job.tag)
    }

    fn is_small(&self, job: &Job, cx: &Context<'_>) -> bool {
        job.buffer.len() <= self.eager_max.min(cx.tunables.eager_limit)
            && !job.buffer.is_on_accelerator()
            && cx.local.sessions.has_room(self.remote.peer)
    }

    #[inline]
    fn send_queued_blind(&mut self, cx: &mut Context<'_>) {
        let mut at = 0;
        while let Some((job, _)) = self.queued.get(at) {
            match self.may_go_blind(job, at, cx).then(|| self.queued.remove(at)).flatten() {
                Some((job, _)) => self.send_blind(job, cx),
                None => at += 1,
            }
        }
    }

    fn send_blind(&mut self, job: Job, cx: &mut Context<'_>) {
        self.blind.push_back((job.tag, self.spent));
        self.send_eager(job, self.adverts_seen, cx);
    }

    fn send_into(&mut self, mut job: Job, number: u64, advert: Advert, cx: &mut Context<'_>) {
        job.meet(advert.len);
        if self.is_small(&job, cx) {
            self.send_eager(job, number, cx);
        } else if advert.len == Advert::UNSIZED {
            cx.tell_peer(self.remote.peer, Frame::Length { slot: advert.slot, total: job.buffer.len() as u64 });
            self.unplaced.push((job, advert, cx.now));
        } else {
            self.transfer(job, advert, cx);
        }
    }

    fn transfer(&mut self, mut job: Job, advert: Advert, cx: &mut Context<'_>) {
        self.demand_adverts(cx);
        job.adopt(self.id, cx);
        self.transfers += 1;
        cx.tell_scheduler(SchedulerMsg::Transfer {
            peer: self.remote.peer,
            stream: self.id,
            job,
            advert: advert.into(),
        });
    }

    /// The send is complete once it has been copied: the session keeps the copy until it is acked.
    fn send_eager(&mut self, job: Job, floor: u64, cx: &mut Context<'_>) {
        self.spent += eager_cost(job.buffer.len());
        let frame = Frame::Eager { stream: self.remote.stream, tag: job.tag, floor, len: job.buffer.len() as u16 };
        match cx.local.sessions.push_with(self.remote.peer, &frame, Payload::User(&job.buffer), false, cx.now) {
            true => job.sent(cx),
            false => job.fail(&Error::new(ErrorKind::PeerLost, "the peer was lost as the send began"), cx),
        }
        if self.eager_run < EAGER_RUN && self.queued.is_empty() {
            self.eager_run += 1;
            if self.eager_run == EAGER_RUN {
                cx.tell_peer(self.remote.peer, Frame::Demand { stream: self.remote.stream, adverts: false });
            }
        }
    }

    fn demand_adverts(&mut self, cx: &mut Context<'_>) {
        if std::mem::take(&mut self.eager_run) == EAGER_RUN {
            cx.tell_peer(self.remote.peer, Frame::Demand { stream: self.remote.stream, adverts: true });
        }
    }

    pub(super) fn revoke(&mut self, lease: Arc<Lease>, cx: &mut Context<'_>) {
        let mut jobs = self.queued.iter().map(|it| &it.0).chain(self.unplaced.iter().map(|it| &it.0));
        if jobs.any(|job| job.buffer.is_of(&lease)) {
            self.end(revoked(), cx);
        } else if self.transfers > 0 {
            cx.tell_scheduler(SchedulerMsg::Revoke(self.id, lease));
        }
    }

    pub(super) fn end(&mut self, error: Error, cx: &mut Context<'_>) {
        if self.ended.is_some() {
            return;
        }
        let jobs = self.queued.drain(..).map(|it| it.0).chain(self.unplaced.drain(..).map(|it| it.0));
        jobs.for_each(|job| job.fail(&error, cx));
        if self.transfers > 0 {
            cx.tell_scheduler(SchedulerMsg::Cancel(self.id, error.clone()));
        }
        (self.ended, self.waiting.wanted) = (Some(error), false);
        self.take_stock(cx);
    }

    /// The receiver frees its buffers on `Close`, so no stripe may be under way by then. Until
    /// then even a cancelled transfer counts as waiting: only pings can find that its path has died.
    #[inline]
    fn take_stock(&mut self, cx: &mut Context<'_>) {
        self.waiting.set(
            self.remote.peer,
            Need::Send,
            self.queued.len() + self.unplaced.len() + self.transfers > 0,
            cx,
        );
        if !self.queued.is_empty() && !self.blocked && !cx.local.sessions.has_room(self.remote.peer) {
            self.blocked = true;
            cx.session(self.remote.peer).block(self.id);
        }
        if self.ended.is_some() && self.transfers == 0 {
            cx.tell_device(DeviceMsg::Close { stream: self.id, exposed: false });
        }
    }
}
