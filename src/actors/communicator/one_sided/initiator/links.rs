//! The streams to each target, and which request has which.

use std::collections::{BTreeMap, VecDeque};

use super::super::denied;
use super::super::mover::Mover;
use super::Initiator;
use crate::actors::context::Context;
use crate::actors::message::{Callee, DeviceMsg, LinkId, Msg, PeerName, Service, StreamMsg};
use crate::error::{Error, ErrorKind};
use crate::request::RequestId;
use crate::wire::{AccessNote, Denial, PeerId, StreamId};

/// The most requests to one peer that run at once, and the most channels that are kept for later ones.
const RUNNING_MAX: usize = 64;
const IDLE_MAX: usize = 16;

/// All that is under way to one peer.
pub(super) struct Link {
    to: Callee,
    holders: usize,
    pub(super) requests: usize,
    /// The peer is known to be dead. A new holder may try again.
    pub(super) gone: Option<Error>,
    /// The last promised request failed. A run of such failures gets one warning.
    pub(super) has_lost_a_notice: bool,
    /// The requests that wait for a channel, by their `place`.
    pub(super) waiting: BTreeMap<u64, RequestId>,
    pub(super) moving: Turns,
    /// Those that have only their notice left.
    pub(super) notifying: VecDeque<RequestId>,
    /// What the batches in flight take of the window.
    pub(super) load: usize,
    channels: usize,
    idle: Vec<StreamId>,
    dials: usize,
    /// While a stream that was cut is closing, its stripes could land on those of a later request. So none starts.
    closing: usize,
}

impl Link {
    pub(super) fn forget(&mut self, key: RequestId, place: u64) {
        self.requests -= 1;
        self.waiting.remove(&place);
        for queue in [&mut self.moving.new, &mut self.moving.begun, &mut self.notifying] {
            queue.retain(|&other| other != key);
        }
    }
}

/// The requests that take turns to start a batch. A new one goes next, but never two in a row while older ones wait.
#[derive(Default)]
pub(super) struct Turns {
    new: VecDeque<RequestId>,
    pub(super) begun: VecDeque<RequestId>,
    last_was_new: bool,
}

impl Turns {
    pub(super) fn next(&mut self) -> Option<RequestId> {
        self.last_was_new = !self.new.is_empty() && (!self.last_was_new || self.begun.is_empty());
        if self.last_was_new { self.new.pop_front() } else { self.begun.pop_front() }
    }
}

/// A stream to the target, with the one that it has opened in return for reads.
pub(super) struct Channel {
    link: LinkId,
    pub(super) peer: PeerId,
    name: PeerName,
    /// The most bytes that may follow a note.
    pub(super) room: usize,
    pub(super) back: Option<StreamId>,
    pub(super) request: Option<RequestId>,
}

impl Channel {
    /// A target closes a stream only to take back the memory of a grant.
    pub(super) fn explain(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::Closed { self.denied(Denial::UNKNOWN) } else { error }
    }

    pub(super) fn denied(&self, reason: Denial) -> Error {
        denied(&self.name, reason)
    }
}

impl Initiator {
    pub(in super::super) fn link(&mut self, id: LinkId, to: Callee) {
        let (holders, requests, gone, waiting, moving, notifying, load, channels, idle, dials, closing) =
            Default::default();
        let new = Link {
            to,
            holders,
            requests,
            gone,
            has_lost_a_notice: false,
            waiting,
            moving,
            notifying,
            load,
            channels,
            idle,
            dials,
            closing,
        };
        let link = self.links.entry(id).or_insert(new);
        (link.holders, link.gone) = (link.holders + 1, None);
    }

    pub(in super::super) fn unlink(&mut self, id: LinkId, mover: &mut Mover, cx: &mut Context) {
        self.links.entry(id).and_modify(|link| link.holders -= 1);
        self.advance(id, mover, cx);
    }

    /// Gives requests their channels, starts their batches, and lets go of what is not needed any more.
    pub(super) fn advance(&mut self, id: LinkId, mover: &mut Mover, cx: &mut Context) {
        let Some(link) = self.links.get_mut(&id) else { return };
        while !link.waiting.is_empty() && !link.idle.is_empty() {
            let ((_, key), stream) = link.waiting.pop_first().zip(link.idle.pop()).expect("neither is empty");
            let request = self.requests.get_mut(&key).expect("a request that ends leaves its link's queues");
            request.channel = Some(stream);
            self.channels.entry(stream).and_modify(|channel| channel.request = Some(key));
            cx.send(Msg::Stream(stream, StreamMsg::Want(true)));
            if request.work.runs.is_empty() { link.notifying.push_back(key) } else { link.moving.new.push_back(key) }
        }
        while link.dials < link.waiting.len() && link.channels + link.dials < RUNNING_MAX {
            (self.serial, link.dials) = (self.serial + 1, link.dials + 1);
            self.dials.insert(self.serial, id);
            cx.tell_device(DeviceMsg::Dial { service: Service::Initiator, token: self.serial, to: link.to.clone() });
        }
        let is_unused = link.holders + link.requests == 0;
        let spare = link.idle.split_off(link.idle.len().min(if is_unused { 0 } else { IDLE_MAX }));
        let (may_start, is_over) = (link.closing == 0, is_unused && link.closing + link.dials == 0);
        spare.into_iter().for_each(|stream| self.close(stream, false, mover, cx));
        if is_over {
            self.links.remove(&id);
        } else if may_start {
            self.start_batches(id, cx);
        }
    }

    #[expect(clippy::too_many_arguments, reason = "these are the fields of one event")]
    pub(in super::super) fn dialled(
        &mut self,
        token: u64,
        stream: StreamId,
        peer: PeerId,
        name: PeerName,
        note_max: usize,
        mover: &mut Mover,
        cx: &mut Context,
    ) {
        let Some((id, link)) = self.end_dial(token) else { return };
        link.channels += 1;
        link.idle.push(stream);
        let room = note_max - AccessNote::LEN_MAX;
        self.channels.insert(stream, Channel { link: id, peer, name, room, back: None, request: None });
        self.advance(id, mover, cx);
    }

    pub(in super::super) fn refused(&mut self, token: u64, error: &Error, mover: &mut Mover, cx: &mut Context) {
        if let Some((id, _)) = self.end_dial(token) {
            self.fail_waiting(id, error, mover, cx);
        }
    }

    fn end_dial(&mut self, token: u64) -> Option<(LinkId, &mut Link)> {
        let id = self.dials.remove(&token)?;
        let link = self.links.get_mut(&id)?;
        link.dials -= 1;
        Some((id, link))
    }

    fn fail_waiting(&mut self, id: LinkId, error: &Error, mover: &mut Mover, cx: &mut Context) {
        let Some(link) = self.links.get_mut(&id) else { return };
        link.gone = link.gone.take().or(error.is_final().then(|| error.clone()));
        std::mem::take(&mut link.waiting).into_values().for_each(|key| self.break_off(key, error.clone(), mover, cx));
        self.advance(id, mover, cx);
    }

    /// For a stream that a target has opened. Its first note says which channel it belongs to.
    pub(in super::super) fn welcome(&mut self, stream: StreamId, peer: PeerId) {
        self.backs.insert(stream, (peer, None));
    }

    /// Its request is over.
    pub(super) fn vacate(&mut self, stream: StreamId, cx: &mut Context) {
        let channel = self.channels.get_mut(&stream).expect("a request's channel is open");
        channel.request = None;
        self.links.entry(channel.link).and_modify(|link| link.idle.push(stream));
        cx.send(Msg::Stream(stream, StreamMsg::Want(false)));
    }

    /// Closes both streams of a channel. It is `cut` if it may have batches in flight.
    pub(super) fn close(&mut self, stream: StreamId, cut: bool, mover: &mut Mover, cx: &mut Context) {
        let Some(Channel { link: id, back, .. }) = self.channels.remove(&stream) else { return };
        let link = self.links.get_mut(&id).expect("a link outlasts its channels");
        link.channels -= 1;
        link.idle.retain(|&other| other != stream);
        for stream in [stream].into_iter().chain(back) {
            self.backs.remove(&stream);
            if cut {
                link.closing += 1;
                self.closing.insert(stream, id);
                mover.abandon(stream, cx);
            }
            cx.tell_device(if cut { DeviceMsg::Cut(stream) } else { DeviceMsg::Release(stream) });
        }
    }

    pub(in super::super) fn freed(&mut self, stream: StreamId, mover: &mut Mover, cx: &mut Context) {
        let Some(id) = self.closing.remove(&stream) else { return };
        self.links.entry(id).and_modify(|link| link.closing -= 1);
        self.advance(id, mover, cx);
    }

    pub(in super::super) fn ended(&mut self, stream: StreamId, error: Error, mover: &mut Mover, cx: &mut Context) {
        let stream = match self.backs.get(&stream) {
            Some(&(_, Some(channel))) => channel,
            Some(_) => return self.drop_back(stream, cx),
            None => stream,
        };
        let Some(channel) = self.channels.get(&stream) else { return };
        let (id, request, is_lost) = (channel.link, channel.request, error.kind() == ErrorKind::PeerLost);
        let error = channel.explain(error);
        if is_lost {
            self.fail_waiting(id, &error, mover, cx);
        }
        match request {
            Some(key) => self.break_off(key, error, mover, cx),
            None => self.close(stream, false, mover, cx),
        }
    }

    /// For one that belongs to no channel.
    pub(super) fn drop_back(&mut self, stream: StreamId, cx: &mut Context) {
        self.backs.remove(&stream);
        cx.tell_device(DeviceMsg::Release(stream));
    }
}
