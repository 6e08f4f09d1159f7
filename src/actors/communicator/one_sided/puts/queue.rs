//! The puts to one peer, from their start to their answer.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use super::{ROOMS, STARTED_MAX};
use crate::actors::context::Context;
use crate::actors::message::{
    Backing, Callee, DeviceMsg, Job, Layout, Msg, PeerName, Put, PutData, Remote, Reply, SenderMsg, Service, Signal,
};
use crate::actors::survey::{Survey, Via};
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::memory::Slice;
use crate::request::Promise;
use crate::telemetry::events::Event;
use crate::telemetry::report::{Description, Kind, Wait};
use crate::wire::{AccessNote, Frame, GrantId, Piece, StreamId, Tag};

/// The most puts that may be open to one peer.
const PUTS_MAX: usize = 1 << 16;
/// Puts share a room up to this many bytes. A signal waits for all of its room.
const SHARED_MAX: usize = 256 << 10;
/// Notes all take the session's path. So with more than this in flight, only tiny puts are copied into them.
const COPIED_MAX: usize = 32 << 10;
const TINY_MAX: usize = 256;

/// A stream that the target has accepted.
#[derive(Clone, Copy)]
pub(super) struct Opened {
    pub(super) stream: StreamId,
    pub(super) remote: Remote,
}

impl Opened {
    /// `bytes` follow the note.
    pub(super) fn write(self, note: AccessNote, bytes: Option<&Slice>, cx: &mut Context) {
        let Some(mut writer) = cx.sessions.writer(self.remote.peer) else { return };
        let len = note.len() + bytes.map_or(0, Slice::len);
        let mut room = writer.push(&Frame::Note { stream: self.remote.stream, len: len as u32 }, len, cx.now, cx.now);
        note.encode(&mut room);
        bytes.inspect(|bytes| bytes.copy_to(room));
    }
}

#[derive(Default)]
pub(super) struct Door {
    pub(super) stream: Option<StreamId>,
    /// The target has posted its rooms.
    pub(super) is_ready: bool,
    rooms_used: u64,
    /// For each room that is not known to be posted again: the count of puts that will show that it is.
    marks: VecDeque<u64>,
}

struct Started {
    done: Promise<()>,
    len: usize,
    since: Time,
}

/// What a queue needs next, of those things that take a token.
pub(super) enum Need {
    /// A stream to the window with this grant.
    Door(GrantId),
    /// Word of the end of the send that begins with this put.
    Send(u64),
}

pub(super) struct Queue {
    pub(super) to: Callee,
    pub(super) own: Option<Opened>,
    pub(super) name: PeerName,
    /// The most bytes that may follow a note.
    pub(super) note_room: usize,
    pub(super) doors: FxHashMap<GrantId, Door>,
    waiting: VecDeque<(Put, Time)>,
    started: VecDeque<Started>,
    bytes_started: usize,
    /// Puts are numbered from 0. So many have been answered, and so many confirmed by the target.
    finished: u64,
    landed: u64,
    /// The first put of each send that still holds its source.
    sending: BTreeSet<u64>,
    failure: Option<Error>,
}

impl Queue {
    pub(super) fn new(to: Callee) -> Self {
        let (own, name, note_room, doors, waiting, started) = Default::default();
        let (bytes_started, finished, landed, sending, failure) = Default::default();
        Self { to, own, name, note_room, doors, waiting, started, bytes_started, finished, landed, sending, failure }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.started.is_empty()
    }

    /// The number of the next put that will be taken.
    pub(super) fn end(&self) -> u64 {
        self.next() + self.waiting.len() as u64
    }

    /// Whether all puts before `end` have been answered.
    pub(super) fn is_through(&self, end: u64) -> bool {
        self.finished >= end || self.is_empty()
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = &Slice> {
        self.waiting.iter().filter_map(|(put, _)| Some(&put.data.as_ref()?.source))
    }

    /// The number of the next put that will start.
    fn next(&self) -> u64 {
        self.finished + self.started.len() as u64
    }

    pub(super) fn push(&mut self, put: Put, cx: &mut Context) {
        cx.trace(|| Event::Posted(put.done.request(), describe(len_of(&put)), self.own.map(|own| own.remote.peer)));
        self.waiting.push_back((put, cx.now));
        let full = || Error::new(ErrorKind::Limit, format!("{PUTS_MAX} puts are open to peer {}", self.name));
        if let Some(error) = self.failure.clone().or_else(|| (self.end() - self.finished > PUTS_MAX as u64).then(full))
        {
            self.fail(error, cx);
        }
    }

    /// Starts the puts that can start, in order. `token` names what it needs.
    pub(super) fn advance(&mut self, mut token: impl FnMut(Need) -> u64, cx: &mut Context) {
        let Some(own) = self.own else { return };
        while let Some((put, _)) = self.waiting.front().filter(|_| self.started.len() < STARTED_MAX) {
            match put.data.as_ref().filter(|data| !self.may_copy(data, own, cx)).map(|data| data.grant) {
                None => self.start_in_note(own, cx),
                Some(grant) if self.has_room(grant, &mut token, cx) => {
                    self.start_in_room(own, grant, token(Need::Send(self.next())), cx);
                }
                Some(_) => return,
            }
            own.write(AccessNote::Mark { count: self.next() }, None, cx);
        }
    }

    fn may_copy(&self, data: &PutData, own: Opened, cx: &Context) -> bool {
        let len = data.piece.len;
        data.to_host
            && !data.source.is_on_accelerator()
            && len <= self.note_room.min(cx.eager_limit)
            && (len <= TINY_MAX || self.bytes_started + len <= COPIED_MAX)
            && (len <= TINY_MAX || cx.sessions.all.get(own.remote.peer).is_some_and(|it| it.has_room(len)))
    }

    /// Has the door opened if this is the first put through it.
    fn has_room(&mut self, grant: GrantId, token: &mut impl FnMut(Need) -> u64, cx: &mut Context) -> bool {
        let door = self.doors.entry(grant).or_insert_with(|| {
            let (token, to) = (token(Need::Door(grant)), self.to.clone());
            cx.tell_device(DeviceMsg::Dial { service: Service::PutSource, token, to });
            Door::default()
        });
        door.marks.drain(..door.marks.partition_point(|&mark| mark <= self.landed));
        door.is_ready && door.marks.len() < ROOMS as usize
    }

    fn start_in_note(&mut self, own: Opened, cx: &mut Context) {
        let (data, signal) = self.start_next();
        if let Some(PutData { source, grant, piece, .. }) = data {
            let note = AccessNote::Store { grant, offset: piece.to as u64 };
            own.write(note, source.part(piece.from, piece.len).as_ref(), cx);
        }
        signal.into_iter().for_each(|signal| write_signal(own, signal, cx));
    }

    /// Takes the next put, and those behind it that can share its message.
    fn start_in_room(&mut self, own: Opened, grant: GrantId, token: u64, cx: &mut Context) {
        let door = self.doors.get_mut(&grant).expect("the door has room");
        let (stream, tag) = (door.stream.expect("a door that is ready is open"), Tag(door.rooms_used as u32));
        door.rooms_used += 1;
        own.write(AccessNote::Await { grant, rooms: door.rooms_used }, None, cx);
        self.sending.insert(self.next());
        // The target's CPU can then read the signal while ours is still sending the data.
        cx.frames_lead |= cx.own.costly_packets;

        let buffer = self.sources().next().expect("the next put has data").clone();
        let (mut pieces, mut total) = (Vec::<Piece>::new(), 0);
        while let Some((put, _)) = self.waiting.front().filter(|_| self.started.len() < STARTED_MAX) {
            let fits = |data: &PutData| data.grant == grant && data.source.is_same(&buffer);
            if total > 0 && (total + len_of(put) > SHARED_MAX || !put.data.iter().all(fits)) {
                break;
            }
            let (data, signal) = self.start_next();
            signal.into_iter().for_each(|signal| write_signal(own, signal, cx));
            let Some(PutData { piece, .. }) = data else { continue };
            total += piece.len;
            match pieces.last_mut().filter(|last| last.is_followed_by(&piece)) {
                Some(last) => last.len += piece.len,
                None => pieces.push(piece),
            }
        }
        let mark = self.next();
        self.doors.entry(grant).and_modify(|door| door.marks.push_back(mark));
        let job = Job { buffer, tag, backing: Backing::Registered, reply: Reply::Service(Service::PutSource, token) };
        cx.send(Msg::Sender(stream, SenderMsg::Scatter(job, Box::new(Layout::new(pieces)))));
    }

    fn start_next(&mut self) -> (Option<PutData>, Option<Signal>) {
        let (put, since) = self.waiting.pop_front().expect("a put is waiting");
        let len = len_of(&put);
        self.bytes_started += len;
        self.started.push_back(Started { done: put.done, len, since });
        (put.data, put.signal)
    }

    /// Returns `None` if the target speaks of puts that have not started.
    pub(super) fn take_landed(&mut self, count: u64, cx: &mut Context) -> Option<()> {
        (self.landed..=self.next()).contains(&count).then_some(())?;
        self.landed = count;
        self.answer(cx);
        Some(())
    }

    /// The send that began with put `first` has let go of its source.
    pub(super) fn sent(&mut self, first: u64, cx: &mut Context) {
        self.sending.remove(&first);
        self.answer(cx);
    }

    /// Closes its streams, and returns them. Puts that the target has not confirmed fail once their sources are free.
    pub(super) fn fail(&mut self, error: Error, cx: &mut Context) {
        let error = self.failure.get_or_insert(error);
        for (Put { data, done, .. }, _) in self.waiting.drain(..) {
            drop(data);
            finish(done, Some(error), cx);
        }
        let doors = self.doors.drain().filter_map(|(_, door)| door.stream);
        doors.chain(self.own.take().map(|own| own.stream)).for_each(|it| cx.tell_device(DeviceMsg::Release(it)));
        self.answer(cx);
    }

    fn answer(&mut self, cx: &mut Context) {
        let known = if self.failure.is_some() { self.next() } else { self.landed };
        while self.finished < self.sending.first().map_or(known, |&first| first.min(known)) {
            let Started { done, len, .. } = self.started.pop_front().expect("it has started");
            finish(done, self.failure.as_ref().filter(|_| self.finished >= self.landed), cx);
            (self.finished, self.bytes_started) = (self.finished + 1, self.bytes_started - len);
        }
    }

    /// `dial` is how the peer is known while the queue has no stream.
    pub(super) fn survey(&self, dial: Via, survey: &mut Survey) {
        let (wait, via) = self.own.map_or((Wait::Connection, dial), |own| (Wait::Data, Via::Stream(own.stream)));
        let started = self.started.iter().map(|it| (it.len, it.since));
        for (len, since) in started.chain(self.waiting.iter().map(|(put, since)| (len_of(put), *since))) {
            survey.add(describe(len), wait, since, via);
        }
    }
}

fn len_of(put: &Put) -> usize {
    put.data.as_ref().map_or(0, |data| data.piece.len)
}

fn describe(len: usize) -> Description {
    Description::new(Kind::Write, Some(len as u64))
}

fn write_signal(own: Opened, Signal { grant, offset, amount }: Signal, cx: &mut Context) {
    own.write(AccessNote::Signal { grant, offset: offset as u64, amount }, None, cx);
}

fn finish(done: Promise<()>, error: Option<&Error>, cx: &mut Context) {
    cx.trace(|| Event::Finished { key: done.request(), succeeded: error.is_none() });
    done.answer(error.cloned().map_or(Ok(()), Err));
}
