//! What a group keeps for another rank, and for each of the two streams that it may have with it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::actors::context::Context;
use crate::actors::message::{
    Callee, DeviceMsg, Job, JobPromise, Loan, Msg, Outgoing, Queue, Rails, ReceiverMsg, Remote, Reply, SenderMsg,
    Service, Status, StreamMsg,
};
use crate::actors::session::Session;
use crate::actors::time::Time;
use crate::error::Error;
use crate::memory::SliceRef;
use crate::request::Slot;
use crate::wire::{Frame, Invitation, Note, Notice, Process, SPREAD_MIN, StreamId, Tag};

#[derive(Default)]
pub(super) struct Peer {
    /// `None` until a caller has named it.
    pub(super) rank: Option<u32>,
    pub(super) address: Option<Box<Invitation>>,
    dialled: bool,
    /// Set for good when either stream ends: a new one could not tell what the old one had lost.
    pub(super) failure: Option<Error>,
    /// Fails if it was lost before it had acknowledged what was sent to it.
    pub(super) parted: Option<Slot<()>>,
    /// The stream on which the device has been told that we are waiting.
    wanted: Option<StreamId>,

    pub(super) outbound: Option<Link>,
    /// Sends that wait for `outbound`, oldest first.
    pub(super) queued: VecDeque<Outgoing>,
    /// Sends that wait for their match, by id.
    pub(super) offers: FxHashMap<u64, Outgoing>,
    pub(super) last_id: u64,
    /// The credit that we have used, and not had back.
    pub(super) spent: u64,

    pub(super) inbound: Option<Link>,
    /// The first bytes of its next message.
    pub(super) parts: Vec<u8>,
    /// The places of its unexpected messages that have ids.
    pub(super) unmatched: FxHashMap<u64, usize>,
    /// Receives that wait for a `Payload`, and since when, oldest first.
    pub(super) awaited: VecDeque<(Loan, Status, Time)>,
    /// The credit that it has used and not had back, and how much of that is free again.
    pub(super) charged: u64,
    pub(super) freed: u64,
    /// How many posted receives name it.
    pub(super) named: usize,
    /// A probe has named it in vain since its last message.
    pub(super) probed: bool,
}

impl Peer {
    /// Does nothing the second time.
    pub(super) fn dial(&mut self, who: usize, service: Service, cx: &mut Context) {
        if let Some(address) = self.address.take_if(|_| !self.dialled) {
            self.dialled = true;
            cx.tell_device(DeviceMsg::Dial { service, token: who as u64, to: Callee::Invited(address) });
        }
    }

    /// Keeps the stream told whether anything waits on this rank. Dials and jobs say so themselves.
    #[inline(always)]
    pub(super) fn review(&mut self, cx: &mut Context) {
        let waiting = self.named > 0 || self.probed || !self.offers.is_empty() || !self.awaited.is_empty();
        if waiting != self.wanted.is_some() {
            self.set_wanted(waiting, cx);
        }
    }

    #[inline(never)]
    fn set_wanted(&mut self, waiting: bool, cx: &mut Context) {
        if !waiting {
            self.wanted.take().into_iter().for_each(|stream| cx.send(Msg::Stream(stream, StreamMsg::Want(false))));
        } else if let Some(link) = self.inbound.as_ref().or(self.outbound.as_ref()) {
            self.wanted = Some(link.stream);
            cx.send(Msg::Stream(link.stream, StreamMsg::Want(true)));
        }
    }

    pub(super) fn take_links(&mut self) -> impl Iterator<Item = Link> + use<> {
        self.wanted = None;
        [self.outbound.take(), self.inbound.take()].into_iter().flatten()
    }

    pub(super) fn link_mut(&mut self, stream: StreamId) -> Option<&mut Link> {
        [&mut self.outbound, &mut self.inbound].into_iter().flatten().find(|link| link.stream == stream)
    }

    /// Follows a long message. Ranks that exchange such messages then need no packets for credit alone.
    #[inline(never)]
    pub(super) fn add_credit_to_packet(&mut self, cx: &mut Context) {
        let session = self.inbound.as_ref().and_then(|link| link.spreading_session(cx));
        self.return_credit(session.is_some_and(Session::has_unsent), cx);
    }

    /// Credit goes back rarely, unless it can share a packet with a note that is `going` anyway.
    #[inline(always)]
    pub(super) fn return_credit(&mut self, going: bool, cx: &mut Context) {
        if let Some(link) = self.inbound.as_ref().filter(|_| self.freed >= if going { 1 } else { Note::CREDIT / 4 }) {
            link.tell(Note::Credit { cost: self.freed }, cx);
            self.charged -= std::mem::take(&mut self.freed);
        }
    }
}

pub(super) struct Link {
    pub(super) stream: StreamId,
    pub(super) remote: Remote,
    pub(super) process: Process,
    /// The longest message that fits a note.
    pub(super) message_max: usize,
    /// How many jobs the stream has.
    pub(super) jobs: usize,
    /// Matched messages that wait for a job to end, oldest first.
    pub(super) backlog: VecDeque<Matched>,
}

/// One end of a message that has been matched, and moves as a job.
pub(super) struct Matched {
    pub(super) who: usize,
    pub(super) loan: Loan,
    pub(super) status: Status,
    /// At the receiving end, the note that has the sender post its job.
    pub(super) go: Option<Note>,
    pub(super) since: Time,
}

/// A request whose buffer is with a stream.
pub(super) struct Transfer {
    pub(super) who: usize,
    pub(super) stream: StreamId,
    pub(super) status: Status,
    pub(super) promise: JobPromise,
    pub(super) sends: bool,
    pub(super) since: Time,
}

impl Link {
    #[inline(never)]
    pub(super) fn tell(&self, note: Note, cx: &mut Context) {
        self.tell_with(note, SliceRef::default(), cx);
    }

    pub(super) fn tell_with(&self, note: Note, payload: SliceRef, cx: &mut Context) {
        self.send_note(note, payload, Queue::NO_RAILS, cx);
    }

    /// Given `rails`, it may leave at once.
    #[inline(always)]
    fn send_note(&self, note: Note, payload: SliceRef, rails: Option<&mut impl Rails>, cx: &mut Context) {
        let Some(mut writer) = cx.sessions.writer(self.remote.peer) else { return };
        let spreads = payload.len() >= SPREAD_MIN && cx.own.spreads_packets() && writer.session.channel.is_none();
        let len = note.len() + payload.len();
        let frame = Frame::Note { stream: self.remote.stream, len: len as u32 };
        if spreads {
            writer.trim();
        }
        writer.send(
            &frame,
            len,
            #[inline(always)]
            move |room| {
                let (mut head, room) = room.split_at_mut(note.len());
                note.encode(&mut head);
                payload.copy_to(room);
            },
            rails.filter(|_| !spreads),
            cx.now,
        );
        if spreads {
            writer.session.spread_last();
            cx.spread_at = cx.now;
        }
    }

    /// Whether a message of `len` bytes may travel in notes, given the credit.
    #[inline(always)]
    pub(super) fn copies(&self, len: usize, cx: &Context) -> bool {
        len <= cx.tagged_limit() || self.spreads(len, cx)
    }

    #[inline(never)]
    fn spreads(&self, len: usize, cx: &Context) -> bool {
        cx.tunables.eager_limit.is_none() && len <= Note::COPIED_MAX && self.spreading_session(cx).is_some()
    }

    /// Its session, if the packets of a long message take all rails there.
    fn spreading_session<'a>(&self, cx: &'a Context) -> Option<&'a Session> {
        cx.sessions.all.get(self.remote.peer).filter(|session| cx.own.spreads_packets() && session.channel.is_none())
    }

    /// Like [`Self::send_note`], for a message of any length.
    #[inline(always)]
    pub(super) fn tell_message(&self, note: Note, bytes: SliceRef, rails: Option<&mut impl Rails>, cx: &mut Context) {
        if bytes.len() <= self.message_max {
            self.send_note(note, bytes, rails, cx)
        } else {
            self.tell_in_parts(note, bytes, cx)
        }
    }

    #[inline(never)]
    fn tell_in_parts(&self, last: Note, bytes: SliceRef, cx: &mut Context) {
        let extra = self.spreading_session(cx).map_or(0, |it| it.part_max.saturating_sub(it.packet_max()));
        let room = self.message_max + extra;
        let part_max = bytes.len().div_ceil(bytes.len().div_ceil(room));
        for at in (0..bytes.len()).step_by(part_max) {
            let len = part_max.min(bytes.len() - at);
            let note = if at + len == bytes.len() { last } else { Note::Part {} };
            self.tell_with(note, bytes.part(at, len).expect("it lies within the message"), cx);
        }
    }

    /// Posts the jobs that there is room for. A send is posted only after its receive, and both ends
    /// keep one order, so no job waits for one that is behind it, and one tag serves for all.
    pub(super) fn post(&mut self, service: Service, transfers: &mut Slab<Transfer>, cx: &mut Context) {
        while self.jobs < Notice::SLOTS
            && let Some(Matched { who, loan, status, go, since }) = self.backlog.pop_front()
        {
            let (Loan { buffer, backing, promise }, sends) = (loan, go.is_none());
            self.jobs += 1;
            let token = transfers.insert(Transfer { who, stream: self.stream, status, promise, sends, since });
            let job = Job { buffer, tag: Tag(0), backing, reply: Reply::Service(service, token as u64) };
            match go {
                Some(go) => {
                    cx.send(Msg::Receiver(self.stream, ReceiverMsg::Receive(job)));
                    self.tell(go, cx);
                }
                None => cx.send(Msg::Sender(self.stream, SenderMsg::Send(job))),
            }
        }
    }
}
