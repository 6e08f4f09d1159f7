//! The target's side of puts: keeps rooms posted, and takes each queue's steps in order.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slog::warn;

use super::super::target::Target;
use super::super::{encode_note, say};
use super::{ROOMS, STARTED_MAX};
use crate::actors::context::Context;
use crate::actors::message::{Backing, DeviceMsg, Job, Msg, ReceiverMsg, Reply, Service, StreamEvent};
use crate::actors::safeguard::Safeguard;
use crate::error::{Error, ErrorKind};
use crate::memory::Slice;
use crate::wire::{AccessNote, Denial, GrantId, Process, StreamId, Tag};

/// A stream that an initiator has opened to us, and that is no door.
struct Queue {
    peer: Process,
    /// `Await`, `Signal` and `Mark` notes, of which the first waits for its rooms.
    steps: VecDeque<AccessNote>,
    doors: FxHashMap<GrantId, StreamId>,
    has_failed: bool,
}

struct Door {
    queue: StreamId,
    grant: GrantId,
    window: Slice,
    landing: Backing,
    /// Tells it from later doors with the same stream id.
    serial: u32,
    /// Rooms are numbered from 0. All before `filled` are, and `filled + n` is if bit `n` of `ahead` is set.
    posted: u64,
    filled: u64,
    ahead: u64,
}

impl Door {
    fn post_room(&mut self, stream: StreamId, cx: &mut Context) {
        let token = u64::from(self.serial) << 32 | u64::from(stream.0) << 16 | u64::from(self.posted as u16);
        let (tag, reply) = (Tag(self.posted as u32), Reply::Service(Service::PutSink, token));
        let job = Job { buffer: self.window.clone(), tag, backing: self.landing, reply };
        cx.send(Msg::Receiver(stream, ReceiverMsg::Receive(job)));
        self.posted += 1;
    }

    /// `None` if no initiator could have used that room yet.
    fn count(&mut self, room: u16) -> Option<()> {
        self.ahead |= 1_u64.checked_shl(room.wrapping_sub(self.filled as u16).into())?;
        let run = self.ahead.trailing_ones();
        (self.filled, self.ahead) = (self.filled + u64::from(run), self.ahead.unbounded_shr(run));
        Some(())
    }
}

#[derive(Default)]
pub(in super::super) struct Inbound {
    queues: FxHashMap<StreamId, Queue>,
    doors: FxHashMap<StreamId, Door>,
    serial: u32,
}

impl Inbound {
    pub(in super::super) fn hear(&mut self, event: StreamEvent, target: &Target, cx: &mut Context) {
        match event {
            StreamEvent::Opened { stream, process, .. } => {
                let (steps, doors, has_failed) = Default::default();
                self.queues.insert(stream, Queue { peer: process, steps, doors, has_failed });
            }
            StreamEvent::Refused { .. } => unreachable!("it dials nobody"),
            StreamEvent::Done { token, result } => {
                let stream = StreamId((token >> 16) as u16);
                let Some(door) = self.doors.get_mut(&stream).filter(|it| it.serial == (token >> 32) as u32) else {
                    return;
                };
                let queue = door.queue;
                if result.is_ok() && door.count(token as u16).is_some() {
                    door.post_room(stream, cx);
                } else {
                    result.err().into_iter().for_each(|error| self.warn_if_ours(queue, &error, cx));
                    self.shut(stream, cx);
                }
                self.advance(queue, target, cx);
            }
            StreamEvent::Ended { stream, .. } => match self.doors.get(&stream).map(|door| door.queue) {
                Some(queue) => {
                    self.shut(stream, cx);
                    self.advance(queue, target, cx);
                }
                None if self.queues.contains_key(&stream) => {
                    self.abandon(stream, cx);
                    self.queues.remove(&stream);
                    cx.tell_device(DeviceMsg::Release(stream));
                }
                None => {}
            },
        }
    }

    /// `rest` is what follows the note. Returns `None` if the note is out of place.
    pub(in super::super) fn take_note(
        &mut self,
        stream: StreamId,
        note: AccessNote,
        rest: &[u8],
        target: &Target,
        cx: &mut Context,
    ) -> Option<()> {
        let queue = self.queues.get_mut(&stream)?;
        match note {
            _ if queue.has_failed => {}
            AccessNote::Door { queue, grant } => return self.open_door(stream, queue, grant, target, cx),
            AccessNote::Store { grant, offset } => match store(grant, offset, rest, target) {
                Ok(()) => {}
                Err(reason) => self.fail(stream, reason, cx),
            },
            _ if queue.steps.len() >= 3 * STARTED_MAX => self.fail(stream, Denial::BROKEN, cx),
            AccessNote::Await { .. } | AccessNote::Signal { .. } | AccessNote::Mark { .. } => {
                queue.steps.push_back(note);
                self.advance(stream, target, cx);
            }
            _ => return None,
        }
        Some(())
    }

    fn open_door(
        &mut self,
        stream: StreamId,
        queue: StreamId,
        grant: GrantId,
        target: &Target,
        cx: &mut Context,
    ) -> Option<()> {
        let new = self.queues.get(&stream).filter(|new| new.doors.is_empty() && stream != queue)?;
        let owner = self.queues.get(&queue).filter(|it| it.peer == new.peer && !it.doors.contains_key(&grant));
        let admitted = owner.filter(|it| !it.has_failed).ok_or(Denial::BROKEN).and_then(|_| target.window(grant));
        let (window, landing) = match admitted {
            Ok((window, terms)) => (window.clone(), terms.landing),
            Err(reason) => {
                self.fail(stream, reason, cx);
                return Some(());
            }
        };
        self.queues.remove(&stream);
        self.queues.get_mut(&queue)?.doors.insert(grant, stream);
        self.serial = self.serial.wrapping_add(1);
        let mut door = Door { queue, grant, window, landing, serial: self.serial, posted: 0, filled: 0, ahead: 0 };
        (0..ROOMS).for_each(|_| door.post_room(stream, cx));
        self.doors.insert(stream, door);
        say(stream, AccessNote::Go { batch: 0, packed: false }, cx);
        Some(())
    }

    /// Takes the steps whose turn has come.
    fn advance(&mut self, stream: StreamId, target: &Target, cx: &mut Context) {
        let Some(queue) = self.queues.get_mut(&stream) else { return };
        let (mut reached, mut outcome) = (None, Ok(()));
        while let (Some(&step), Ok(())) = (queue.steps.front(), outcome) {
            match step {
                AccessNote::Await { grant, rooms } => match queue.doors.get(&grant).map(|door| &self.doors[door]) {
                    Some(door) if door.filled < rooms && Safeguard::SignalOrder.is_on() => break,
                    Some(_) => {}
                    None => outcome = Err(Denial::UNKNOWN),
                },
                AccessNote::Signal { grant, offset, amount } => {
                    outcome = add(grant, offset, amount, target).and_then(|added| {
                        let failed = |error| warn!(cx.log, "a signal of peer {} has failed here: {error}", queue.peer);
                        added.map_err(failed).or(Err(Denial::BROKEN))
                    });
                }
                AccessNote::Mark { count } => reached = Some(count),
                _ => unreachable!("no other note is a step"),
            }
            queue.steps.pop_front();
        }
        // Through the device's queue, so that it follows the adverts of the rooms that it gives back.
        if let Some(count) = reached {
            let note = encode_note(AccessNote::Landed { batch: count }, |_| (), cx);
            cx.tell_device(DeviceMsg::PatientNote(stream, note));
        }
        outcome.unwrap_or_else(|reason| self.fail(stream, reason, cx));
    }

    fn fail(&mut self, stream: StreamId, reason: Denial, cx: &mut Context) {
        say(stream, AccessNote::Denied { batch: 0, reason }, cx);
        self.abandon(stream, cx);
    }

    /// The queue takes no more steps.
    fn abandon(&mut self, stream: StreamId, cx: &mut Context) {
        let Some(queue) = self.queues.get_mut(&stream) else { return };
        let lost = queue.steps.drain(..).filter(|step| matches!(step, AccessNote::Signal { .. })).count();
        if lost > 0 {
            warn!(cx.log, "{lost} signals of peer {} will never be added, as puts before them broke off", queue.peer);
        }
        queue.has_failed = true;
        Vec::from_iter(queue.doors.values().copied()).into_iter().for_each(|door| self.shut(door, cx));
    }

    fn shut(&mut self, stream: StreamId, cx: &mut Context) {
        let Some(door) = self.doors.remove(&stream) else { return };
        self.queues.entry(door.queue).and_modify(|queue| _ = queue.doors.remove(&door.grant));
        cx.tell_device(DeviceMsg::Release(stream));
    }

    /// Shuts the doors whose grant and window are `unwanted`.
    pub(in super::super) fn shut_all(
        &mut self,
        unwanted: impl Fn(GrantId, &Slice) -> bool,
        target: &Target,
        cx: &mut Context,
    ) {
        let doors = self.doors.iter().filter(|(_, door)| unwanted(door.grant, &door.window));
        for (stream, queue) in Vec::from_iter(doors.map(|(&stream, door)| (stream, door.queue))) {
            self.shut(stream, cx);
            self.advance(queue, target, cx);
        }
    }

    /// The initiator only hears that its put broke off.
    fn warn_if_ours(&self, queue: StreamId, error: &Error, cx: &Context) {
        if let Some(queue) = self.queues.get(&queue).filter(|_| error.kind() == ErrorKind::Fabric) {
            warn!(cx.log, "a put of peer {} has failed here: {error}", queue.peer);
        }
    }
}

fn store(grant: GrantId, offset: u64, bytes: &[u8], target: &Target) -> Result<(), Denial> {
    let place = target.window(grant)?.0.part(offset as usize, bytes.len()).ok_or(Denial::RANGE)?;
    (!place.is_on_accelerator()).then(|| _ = place.fill_in_any_order(bytes)).ok_or(Denial::RIGHTS)
}

/// The inner error is this host's fault.
fn add(grant: GrantId, offset: u64, amount: u64, target: &Target) -> Result<crate::Result<()>, Denial> {
    let (window, terms) = target.window(grant)?;
    let word = window.part(offset as usize, size_of::<u64>()).filter(Slice::is_word).ok_or(Denial::RANGE)?;
    match &terms.words {
        Some(words) => Ok(words.add(&word, amount)),
        None if word.is_on_accelerator() => Err(Denial::RIGHTS),
        None => {
            word.add(amount);
            Ok(Ok(()))
        }
    }
}
