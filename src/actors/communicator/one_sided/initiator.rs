//! The side that asks for one-sided transfers.

mod survey;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{PAGES_MAX, job, send_note};
use crate::actors::buffer::Pool;
use crate::actors::context::Context;
use crate::actors::message::{
    Backing, Callee, DeviceMsg, Job, Msg, Page, ReceiverMsg, SenderMsg, Service, Status, StreamMsg, Transaction, Verb,
    revoked,
};
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Lease, Slice};
use crate::request::RequestId;
use crate::wire::{AccessNote, Denial, GrantId, Process, StreamId};

/// The most transactions that one link may have.
const TRANSACTIONS_MAX: usize = 4096;

struct Running {
    work: Transaction,
    grant: GrantId,
    since: Time,
    /// The bytes of the pages that have left `work`.
    started: u64,
    in_flight: usize,
    error: Option<Error>,
    /// Why its link broke, if only jobs were left by then. It is the error if one of them fails.
    broken: Option<Error>,
}

/// A page, or a notice, that the target has been asked for.
struct Flight {
    link: u64,
    transaction: u64,
    /// Until it is given to a job.
    buffer: Option<Slice>,
    /// `Inline` if the bytes went with the note.
    verb: Verb,
    backing: Backing,
    job_open: bool,
    /// The target has nothing more to say of it.
    answered: bool,
}

#[derive(Default)]
struct Link {
    /// Known once a stream has opened.
    peer: Option<Process>,
    /// Its stream, and the most bytes that go inline.
    stream: Option<(StreamId, usize)>,
    dialling: bool,
    /// Transactions with something to start, oldest first.
    queue: VecDeque<u64>,
    running: BTreeMap<u64, Running>,
    in_flight: usize,
    unlinked: bool,
}

#[derive(Default)]
pub(super) struct Initiator {
    links: FxHashMap<u64, Link>,
    by_stream: FxHashMap<StreamId, u64>,
    flights: FxHashMap<u64, Flight>,
    /// Numbers both transactions and pages.
    serial: u64,
    pool: Pool,
}

impl Initiator {
    pub(super) fn start(
        &mut self,
        id: u64,
        to: impl FnOnce() -> Callee,
        grant: GrantId,
        work: Transaction,
        cx: &mut Context,
    ) {
        let link = self.links.entry(id).or_default();
        if link.running.len() == TRANSACTIONS_MAX {
            drop(work.buffer);
            return work
                .done
                .fail(Error::new(ErrorKind::Limit, format!("a remote takes {TRANSACTIONS_MAX} requests at once")));
        }
        self.serial += 1;
        cx.trace(|| work.posted());
        let running = Running { work, grant, since: cx.now, started: 0, in_flight: 0, error: None, broken: None };
        link.running.insert(self.serial, running);
        link.queue.push_back(self.serial);
        if link.stream.is_none() && !std::mem::replace(&mut link.dialling, true) {
            cx.tell_device(DeviceMsg::Dial { service: Service::Access, token: id, to: to() });
        }
        self.advance(id, cx);
    }

    pub(super) fn opened(&mut self, id: u64, stream: StreamId, peer: Process, note_max: usize, cx: &mut Context) {
        let Some(link) = self.links.get_mut(&id) else { return cx.tell_device(DeviceMsg::Release(stream)) };
        (link.stream, link.dialling) = (Some((stream, note_max - AccessNote::LEN_MAX)), false);
        link.peer = Some(peer);
        self.by_stream.insert(stream, id);
        self.advance(id, cx);
    }

    /// Starts what the window allows, and lets the link go if it is finished with.
    fn advance(&mut self, id: u64, cx: &mut Context) {
        let Some(link) = self.links.get_mut(&id) else { return };
        while let (Some((stream, inline_max)), Some(&transaction), ..PAGES_MAX) =
            (link.stream, link.queue.front(), link.in_flight)
        {
            let Some(running) = link.running.get_mut(&transaction).filter(|it| it.error.is_none()) else {
                link.queue.pop_front();
                continue;
            };
            self.serial += 1;
            let (page, grant, work) = (self.serial, running.grant, &mut running.work);
            let (note, inline, buffer) = if let Some(Page { local, remote, len }) = work.pages.next() {
                running.started += len as u64;
                let (offset, part) = (remote as u64, work.buffer.part(local, len).expect("pages are checked"));
                match work.verb {
                    Verb::Read => {
                        (AccessNote::Read { page, grant, offset, len: len as u64 }, Slice::default(), Some(part))
                    }
                    Verb::Write if len > inline_max.min(cx.note_limit()) || part.is_on_accelerator() => {
                        (AccessNote::Write { page, grant, offset, len: len as u64 }, Slice::default(), Some(part))
                    }
                    Verb::Write | Verb::Inline => {
                        (AccessNote::Inline { page, grant, offset }, part.clone(), Some(part))
                    }
                }
            } else if let Some(value) = work.notice.take_if(|_| running.in_flight == 0) {
                (AccessNote::Notify { page, grant, value }, Slice::default(), None)
            } else {
                link.queue.pop_front();
                continue;
            };
            send_note(&mut self.pool, stream, note, &inline, cx);
            let verb = if matches!(note, AccessNote::Inline { .. }) { Verb::Inline } else { work.verb };
            let backing = if work.verb == Verb::Inline { Backing::Loose } else { Backing::Registered };
            self.flights.insert(
                page,
                Flight { link: id, transaction, buffer, verb, backing, job_open: false, answered: false },
            );
            running.in_flight += 1;
            link.in_flight += 1;
        }
        let over = link.unlinked && link.running.is_empty();
        if let Some((stream, _)) = link.stream {
            let want = Msg::Stream(stream, StreamMsg::Want(link.in_flight > 0));
            cx.send(if over { Msg::Device(DeviceMsg::Release(stream)) } else { want });
        }
        if over && let Some((stream, _)) = self.links.remove(&id).and_then(|link| link.stream) {
            self.by_stream.remove(&stream);
        }
    }

    pub(super) fn take_answer(&mut self, stream: StreamId, note: AccessNote, cx: &mut Context) -> Option<()> {
        let (AccessNote::Go { page } | AccessNote::Landed { page } | AccessNote::Denied { page, .. }) = note else {
            return None;
        };
        let link = *self.by_stream.get(&stream)?;
        let flight = self.flights.get_mut(&page).filter(|flight| flight.link == link && !flight.answered)?;
        let error = match note {
            AccessNote::Go { .. } => {
                let buffer = flight.buffer.take_if(|_| flight.verb != Verb::Read)?;
                let send = SenderMsg::Send(Job { backing: flight.backing, ..job(buffer, page, page) });
                flight.job_open = true;
                cx.send(Msg::Sender(stream, send));
                return Some(());
            }
            AccessNote::Denied { reason, .. } => Some(self.links[&link].denied(reason)),
            _ if flight.buffer.is_some() && flight.verb != Verb::Inline => return None,
            _ => None,
        };
        flight.answered = true;
        self.land(page, error, cx);
        Some(())
    }

    /// Posts the receive for a page that is being read. False if it is not wanted any more.
    pub(super) fn expect(&mut self, page: u64, stream: StreamId, cx: &mut Context) -> bool {
        let Some(flight) = self.flights.get_mut(&page).filter(|flight| flight.verb == Verb::Read) else { return false };
        let Some(buffer) = flight.buffer.take() else { return false };
        (flight.job_open, flight.answered) = (true, true);
        cx.send(Msg::Receiver(stream, ReceiverMsg::Receive(job(buffer, page, page))));
        true
    }

    pub(super) fn job_done(&mut self, page: u64, result: Result<Status>, cx: &mut Context) {
        let Some(flight) = self.flights.get_mut(&page) else { return };
        flight.job_open = false;
        self.land(page, result.err(), cx);
    }

    /// Notes a page's error, and retires the page if both its job and the target are done with it.
    fn land(&mut self, page: u64, error: Option<Error>, cx: &mut Context) {
        let Flight { link: id, transaction, job_open, answered, .. } = self.flights[&page];
        let Some(link) = self.links.get_mut(&id) else { return };
        let Some(running) = link.running.get_mut(&transaction) else { return };
        running.error = running.error.take().or(error.map(|error| running.broken.take().unwrap_or(error)));
        if answered && !job_open {
            self.flights.remove(&page);
            running.in_flight -= 1;
            link.in_flight -= 1;
            link.review(transaction, cx);
            self.advance(id, cx);
        }
    }

    pub(super) fn cancel(&mut self, id: u64, request: RequestId, cx: &mut Context) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let found = link.running.iter_mut().find(|(_, running)| running.work.done.request() == request);
        if let Some((&transaction, running)) =
            found.filter(|(_, it)| it.work.pages.len() > 0 || it.work.notice.is_some())
        {
            running.error.get_or_insert_with(Error::cancelled);
            link.review(transaction, cx);
            self.advance(id, cx);
        }
    }

    pub(super) fn evict(&mut self, lease: &Arc<Lease>, cx: &mut Context) {
        let uses = |link: &Link| link.running.values().any(|running| running.work.buffer.is_of(lease));
        let links = self.links.iter().filter(|(_, link)| uses(link));
        for (id, stream, dialling) in Vec::from_iter(links.map(|(&id, link)| (id, link.stream, link.dialling))) {
            if let Some((stream, _)) = stream {
                self.by_stream.remove(&stream);
                cx.tell_device(DeviceMsg::Release(stream));
            }
            self.break_link(id, &revoked(), cx);
            // A dial that is under way still answers, and a second one would leave a stream with no owner.
            self.links.entry(id).and_modify(|link| link.dialling = dialling);
        }
    }

    pub(super) fn unlink(&mut self, id: u64, cx: &mut Context) {
        self.links.get_mut(&id).into_iter().for_each(|link| link.unlinked = true);
        self.advance(id, cx);
    }

    pub(super) fn ended(&mut self, stream: StreamId, error: &Error, cx: &mut Context) {
        let Some(id) = self.by_stream.remove(&stream) else { return };
        cx.tell_device(DeviceMsg::Release(stream));
        // A target closes the streams of a grant when it revokes that.
        let revoked = (error.kind() == ErrorKind::Closed).then(|| self.links[&id].denied(Denial::UNKNOWN));
        self.break_link(id, revoked.as_ref().unwrap_or(error), cx);
    }

    /// Fails all that still needs the target. The link's next transaction dials again.
    ///
    /// A job's outcome can come after the end of its stream, so where the target has answered every
    /// page, the jobs decide.
    pub(super) fn break_link(&mut self, id: u64, error: &Error, cx: &mut Context) {
        let Some(link) = self.links.get_mut(&id) else { return };
        (link.stream, link.dialling) = (None, false);
        link.queue.clear();
        let unanswered = self.flights.values().filter(|flight| flight.link == id && !flight.answered);
        let unanswered: FxHashSet<_> = unanswered.map(|flight| flight.transaction).collect();
        for transaction in link.running.keys().copied().collect::<Vec<_>>() {
            link.running.entry(transaction).and_modify(|running| {
                let all_asked = running.in_flight > 0 && running.work.pages.len() == 0 && running.work.notice.is_none();
                match all_asked && running.error.is_none() && !unanswered.contains(&transaction) {
                    true => running.broken = Some(error.clone()),
                    false => running.error = Some(error.clone()),
                }
            });
            link.review(transaction, cx);
        }
        let pages: Vec<_> =
            self.flights.iter().filter(|(_, flight)| flight.link == id).map(|(&page, _)| page).collect();
        for page in pages {
            self.flights.entry(page).and_modify(|flight| flight.answered = true);
            self.land(page, None, cx);
        }
        self.advance(id, cx);
    }
}

impl Link {
    /// Answers a transaction that is over, or queues its notice if only that is left.
    fn review(&mut self, transaction: u64, cx: &mut Context) {
        let Some(running) = self.running.get(&transaction).filter(|running| running.in_flight == 0) else { return };
        if running.error.is_none() && (running.work.pages.len() > 0 || running.work.notice.is_some()) {
            return self.queue.push_front(transaction);
        }
        cx.trace(|| running.work.finished(running.error.is_none()));
        if let Some(Running { work: Transaction { buffer, done, .. }, error, .. }) = self.running.remove(&transaction) {
            drop(buffer);
            done.answer(error.map_or(Ok(()), Err));
        }
    }

    fn denied(&self, reason: Denial) -> Error {
        let peer = self.peer.as_ref().map(Process::to_string).unwrap_or_default();
        let message = format!("peer {peer} refused a one-sided request: {}", reason.describe());
        Error::of_peer(peer, Vec::new(), message).with_kind(ErrorKind::Denied)
    }
}
