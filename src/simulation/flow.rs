//! An application's use of one stream, which checks every byte that it gets.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::answer::Answer;
use super::cluster::Cluster;
use crate::actors::{Backing, DeviceMsg, Job, LoopbackMsg, Msg, Patience, ReceiverMsg, SenderMsg};
use crate::error::Error;
use crate::memory::{Kind, Lease, Slice};
use crate::request::Slot;
use crate::wire::{ListenerId, RegionId, StreamId, Tag};

pub(super) const POISON: u8 = 0xa5;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Message {
    pub(crate) tag: u32,
    pub(crate) len: usize,
    /// The size of its receive.
    pub(crate) room: usize,
    /// It shares a request with the receive before it.
    pub(crate) grouped: bool,
}

/// A request, and each of its messages with the buffer that it has.
struct Request {
    answer: Answer,
    parts: Vec<(usize, usize)>,
    /// As with NCCL, a receive into accelerator memory is flushed before it is read.
    flush: Option<Answer>,
}

impl Request {
    fn is_done(&self) -> bool {
        self.answer.is_done() && self.flush.as_ref().is_none_or(Answer::is_done)
    }
}

/// One end. Its memory is a few buffers that are used again and again.
pub(crate) struct Side {
    pub(crate) node: usize,
    pub(super) lease: Arc<Lease>,
    free: Vec<usize>,
    registered: Slot<()>,
    id: Slot<StreamId>,
    /// Messages that it has yet to post.
    todo: VecDeque<usize>,
    requests: Vec<Request>,
    pub(crate) succeeded: usize,
    pub(crate) error: Option<Error>,
    dropped: Option<Slot<()>>,
    deregistered: bool,
}

pub(crate) struct Flow {
    number: u64,
    pub(crate) messages: Vec<Message>,
    stride: usize,
    listener: ListenerId,
    accepted: Slot<()>,
    /// The sender, and the receiver.
    pub(crate) sides: [Side; 2],
    /// When each side begins to post.
    pub(crate) starts: [Duration; 2],
    /// How many messages the sender may have posted.
    pub(crate) allowed: usize,
    pub(crate) bytes_received: u64,
}

impl Flow {
    /// `depths` are the counts of buffers. A receiver needs enough for its largest group.
    pub(crate) fn open(cluster: &mut Cluster, nodes: [usize; 2], depths: [usize; 2], messages: Vec<Message>) -> Self {
        let kinds = nodes.map(|node| cluster.kind_for(node));
        Self::open_on(cluster, nodes, kinds, depths, messages)
    }

    pub(crate) fn open_on(
        cluster: &mut Cluster,
        nodes: [usize; 2],
        kinds: [Kind; 2],
        depths: [usize; 2],
        messages: Vec<Message>,
    ) -> Self {
        let stride = messages.iter().map(|it| it.len.max(it.room)).max().unwrap_or(0) + 9;
        let number = cluster.rng.u64(..);
        let (listener, accepted) = (ListenerId(number.to_le_bytes()), Slot::new());
        cluster.ask(nodes[1], |done| DeviceMsg::Listen(listener, done));
        let to = Box::new(cluster.nodes[nodes[1]].identity.invitation(listener, 0));
        let opened = cluster.ask(nodes[0], |opened| DeviceMsg::Connect { to, opened, accepted: accepted.promise() });
        let ids = [(0, opened), (1, cluster.ask(nodes[1], |it| DeviceMsg::Accept(listener, it)))];
        let sides = ids.map(|(side, id)| {
            let lease =
                Lease::owned_as(kinds[side], RegionId(number ^ side as u64), vec![POISON; depths[side] * stride]);
            let registered = cluster.ask(nodes[side], |done| DeviceMsg::Register(lease.memory().clone(), done));
            let (node, free, todo) = (nodes[side], (0..depths[side]).collect(), (0..messages.len()).collect());
            let (requests, succeeded, error, dropped, deregistered) = Default::default();
            Side { node, lease, free, registered, id, todo, requests, succeeded, error, dropped, deregistered }
        });
        let (starts, allowed) = (Default::default(), usize::MAX);
        Self { number, messages, stride, listener, accepted, sides, starts, allowed, bytes_received: 0 }
    }

    /// Differs from message to message, and from place to place within one.
    fn content(&self, message: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(self.number ^ (message as u64) << 20).fill(&mut bytes);
        bytes
    }

    fn buffer(&self, side: usize, buffer: usize, len: usize) -> Slice {
        self.sides[side].lease.slice(buffer * self.stride, len).unwrap()
    }

    /// Does what the application on `node` would, having been scheduled.
    pub(crate) fn tend(&mut self, cluster: &mut Cluster, node: usize) {
        for side in (0..2).filter(|&side| self.sides[side].node == node).collect::<Vec<_>>() {
            while let Some(at) = self.sides[side].requests.iter().position(Request::is_done) {
                let mut request = self.sides[side].requests.remove(at);
                match side == 1 && request.flush.is_none() && self.flush(cluster, &mut request) {
                    true => self.sides[side].requests.insert(at, request),
                    false => self.check(cluster, side, request),
                }
            }
            if side == 0 && self.accepted.is_done() {
                self.sides[0].error = self.sides[0].error.take().or(self.accepted.read(|()| ()).err());
            }
            // A connect that is retried in a new session would otherwise wait in the backlog for good.
            if side == 1 && self.sides[1].error.is_some() && self.sides[1].requests.is_empty() {
                self.close(cluster, 1);
            }
            while self.is_ready(cluster, side) && self.post(cluster, side) {}
            let end = &mut self.sides[side];
            if end.dropped.is_some() && end.registered.is_done() && end.requests.is_empty() && !end.deregistered {
                end.deregistered = true;
                cluster.ask(node, |done| DeviceMsg::Deregister(end.lease.memory().id(), done));
            }
        }
    }

    fn is_ready(&self, cluster: &Cluster, side: usize) -> bool {
        let end = &self.sides[side];
        let open = end.registered.is_done() && end.id.is_done() && (side == 1 || self.accepted.is_done());
        open && cluster.now >= self.starts[side]
            && end.error.is_none()
            && end.dropped.is_none()
            && cluster.is_alive(end.node)
    }

    fn post(&mut self, cluster: &mut Cluster, side: usize) -> bool {
        let (end, messages) = (&mut self.sides[side], &self.messages);
        let group = end.todo.iter().skip(1).take_while(|&&message| side == 1 && messages[message].grouped).count() + 1;
        let held_back = side == 0 && messages.len() - end.todo.len() >= self.allowed;
        if end.todo.is_empty() || end.free.len() < group || held_back {
            return false;
        }
        // A tag's sender may run ahead of the others, as long as it leaves them a buffer.
        let ahead = if side == 0 && end.free.len() > 1 { cluster.rng.usize(..end.todo.len().min(6)) } else { 0 };
        let tag = messages[end.todo[ahead]].tag;
        let first = end.todo.iter().position(|&message| messages[message].tag == tag).unwrap();
        let taken = end.todo.drain(first..first + group).collect::<Vec<_>>();
        let parts: Vec<_> = taken.into_iter().map(|message| (message, end.free.pop().unwrap())).collect();
        let (id, node) = (end.id.read(|id| *id).unwrap(), end.node);
        let (mut answer, counted) = (Answer::default(), matches!(parts[..], [(message, _)] if message % 2 == 1));
        for &(message, buffer) in &parts {
            let Message { tag, len, room, .. } = self.messages[message];
            self.check_poison(side, buffer);
            let buffer = self.buffer(side, buffer, [len, room][side]);
            if side == 0 {
                buffer.by_dma().fill_from(&self.content(message, len));
            }
            let (region, start) = buffer.place();
            cluster.network.lock().lent.entry(region).or_default().push(start..start + buffer.len() as u64);
            let job = Job { buffer, tag: Tag(tag), backing: Backing::Registered, reply: answer.reply(counted) };
            let msg = if side == 0 {
                Msg::Sender(id, SenderMsg::Send(job))
            } else {
                Msg::Receiver(id, ReceiverMsg::Receive(job))
            };
            cluster.send(node, msg);
        }
        self.sides[side].requests.push(Request { answer, parts, flush: None });
        true
    }

    /// Starts the flush of a receive that is done. False if it needs none.
    fn flush(&self, cluster: &mut Cluster, request: &mut Request) -> bool {
        let on_accelerator = self.sides[1].lease.memory().kind() != Kind::Host;
        let Some(sizes) = request.answer.read().ok().filter(|_| on_accelerator) else { return false };
        let answer = request.flush.insert(Answer::default());
        for (&(_, buffer), (len, _)) in request.parts.iter().zip(sizes) {
            let buffer = self.buffer(1, buffer, len);
            let job = Job { buffer, tag: Tag(0), backing: Backing::Registered, reply: answer.reply(false) };
            cluster.send(self.sides[1].node, Msg::Loopback(LoopbackMsg::Flush { job, patient: true }));
        }
        true
    }

    fn check(&mut self, cluster: &mut Cluster, side: usize, request: Request) {
        let flushed = request.flush.map_or(Ok(()), |answer| answer.read().map(drop));
        let outcome = flushed.and(request.answer.read());
        for (part, &(message, buffer)) in request.parts.iter().enumerate() {
            let Message { len, room, .. } = self.messages[message];
            let whole = self.buffer(side, buffer, self.stride);
            let unflushed = cluster.network.lock().take_unflushed(&whole);
            if let (1, Ok(sizes)) = (side, &outcome) {
                assert!(!unflushed, "message {message} was not flushed on a rail that carried it");
                let (mut actual, mut expected) = (Vec::new(), self.content(message, len));
                whole.by_dma().append_to(&mut actual);
                expected.truncate(room);
                assert_eq!(sizes[part], (expected.len(), len), "wrong size of message {message}");
                self.bytes_received += expected.len() as u64;
                expected.resize(self.stride, POISON);
                assert!(actual == expected, "wrong bytes in message {message}");
            }
            let (region, start) = whole.place();
            cluster.network.lock().lent.entry(region).or_default().retain(|range| range.start != start);
            whole.by_dma().fill_from(&vec![POISON; self.stride]);
            self.sides[side].free.push(buffer);
        }
        match outcome {
            Ok(_) => self.sides[side].succeeded += request.parts.len(),
            Err(error) => _ = self.sides[side].error.get_or_insert(error),
        }
    }

    fn check_poison(&self, side: usize, buffer: usize) {
        let mut bytes = Vec::new();
        self.buffer(side, buffer, self.stride).by_dma().append_to(&mut bytes);
        assert!(bytes == vec![POISON; self.stride], "a buffer was written to after it was given back");
    }

    /// Whether the side has nothing open, and will post nothing more.
    pub(crate) fn is_over(&self, side: usize) -> bool {
        let end = &self.sides[side];
        let unaccepted = side == 1 && !end.id.is_done() && self.is_over(0) && self.sides[0].succeeded == 0;
        let stopped = end.todo.is_empty() || end.error.is_some() || end.dropped.is_some() || unaccepted;
        stopped && end.requests.is_empty()
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.sides.iter().all(|end| end.succeeded == self.messages.len())
    }

    /// Posts nothing more than what the sender already has.
    pub(crate) fn wind_down(&mut self) {
        let unsent = self.sides[0].todo.front().copied().unwrap_or(usize::MAX);
        let last = unsent.max(self.sides[1].todo.front().copied().unwrap_or(usize::MAX)).min(self.messages.len());
        self.messages.truncate(last);
        self.sides.iter_mut().for_each(|end| end.todo.retain(|&message| message < last));
    }

    /// As NCCL aborts: the memory goes first.
    pub(crate) fn revoke(&mut self, cluster: &mut Cluster, side: usize) {
        cluster.send(self.sides[side].node, Msg::Device(DeviceMsg::Revoke(self.sides[side].lease.clone())));
    }

    /// Closes the side, with whatever it has in flight. False if it has no stream yet to close.
    pub(crate) fn close(&mut self, cluster: &mut Cluster, side: usize) -> bool {
        let (end, listener) = (&mut self.sides[side], self.listener);
        if end.dropped.is_some() || (side == 0 && !end.id.is_done()) {
            return end.dropped.is_some();
        }
        let id = std::mem::replace(&mut end.id, Slot::new());
        if let Some(stream) = id.is_done().then(|| id.read(|id| *id).ok()).flatten() {
            end.dropped = Some(cluster.ask(end.node, |flushed| DeviceMsg::Drop(stream, Patience::Linger, flushed)));
        }
        if side == 1 {
            cluster.send(end.node, Msg::Device(DeviceMsg::Unlisten(listener)));
            if end.dropped.is_none() {
                cluster.send(end.node, Msg::Device(DeviceMsg::Unaccept(listener, id)));
            }
        }
        end.dropped.get_or_insert_with(Slot::new);
        true
    }

    pub(crate) fn is_closed(&self, side: usize) -> bool {
        self.sides[side].deregistered && self.sides[side].dropped.as_ref().is_some_and(Slot::is_done)
    }

    /// For when everything has settled.
    pub(crate) fn check_released(&self) {
        for (side, end) in self.sides.iter().enumerate() {
            assert_eq!(Arc::strong_count(&end.lease), 1, "a slice was kept");
            end.free.iter().for_each(|&buffer| self.check_poison(side, buffer));
        }
    }
}
