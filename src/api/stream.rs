//! The two ends of a stream.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;

use super::engine::Engine;
use super::request::Stop;
use super::{Device, Failure, Region, Request};
use crate::actors::{
    Backing, DeviceMsg, Dropped, Job, JobSlot, Msg, Patience, ReceiverMsg, Reply, SenderMsg, Sizing, Status,
};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Exclusive, Lease, Memory, Slice};
use crate::request::{Promise, Slot};
use crate::wire::{Notice, StreamId, Tag};

/// The most buffers that one end may have in flight.
pub(crate) const JOBS_MAX: usize = Notice::SLOTS;

/// Either end. Its requests share it, and the last holder closes the stream.
pub(super) struct End {
    pub(super) device: Device,
    pub(super) engine: Arc<Engine>,
    pub(super) id: StreamId,
    sends: bool,
    /// Each job in flight holds a clone.
    tickets: Arc<()>,
    closed: Arc<AtomicBool>,
}

impl End {
    pub(super) fn new(device: Device, engine: Arc<Engine>, id: StreamId, sends: bool) -> Arc<Self> {
        let (tickets, closed) = Default::default();
        Arc::new(Self { device, engine, id, sends, tickets, closed })
    }

    fn start<T>(
        self: &Arc<Self>,
        buffer: Result<Slice>,
        backing: Backing,
        slot: JobSlot,
        finish: impl FnOnce(Result<(Status, Sizing)>) -> T + Send + Sync + 'static,
    ) -> Request<T> {
        let has_room = Arc::strong_count(&self.tickets) <= JOBS_MAX;
        let full = || Error::new(ErrorKind::Limit, format!("a stream takes {JOBS_MAX} requests at once"));
        let buffer = match buffer.and_then(|buffer| has_room.then_some(buffer).ok_or_else(full)) {
            Ok(buffer) => buffer,
            Err(error) => return Request::over(finish(Err(error))),
        };
        if let Some(len) = self.sends.then(|| self.send_small(&buffer)).flatten() {
            return Request::over(finish(Ok((
                Status { len, total: buffer.len(), ..Status::default() },
                Sizing::default(),
            ))));
        }
        let (end, kept) = (self.clone(), (!self.sends).then(|| buffer.clone()));
        slot.take_number();
        self.post(Job { buffer, tag: Tag(0), backing, reply: Reply::Counted(self.tickets.clone(), slot.promise()) });
        let answered = slot.clone();
        let finish = move |result: Result<Sizing>| finish(result.and_then(|sizing| Ok((answered.status()?, sizing))));
        let cancel = move |request| match end.sends {
            true => Msg::Sender(end.id, SenderMsg::Cancel(request)),
            false => Msg::Receiver(end.id, ReceiverMsg::Cancel(request)),
        };
        let Some(buffer) = kept else { return Request::new(&self.engine, slot, Stop::Ask(Box::new(cancel)), finish) };
        let (id, closed) = (self.id, self.closed.clone());
        let give_back = move |slot| {
            let receive = Box::new(Dropped { slot, buffer: buffer.clone() });
            Msg::Receiver(id, ReceiverMsg::Dropped { receive, closed: closed.clone() })
        };
        Request::new(&self.engine, slot, Stop::AskOrGiveBack(Box::new(cancel), Box::new(give_back)), finish)
    }

    fn send_small(&self, buffer: &Slice) -> Option<usize> {
        self.engine.executor.contain(|| self.engine.send_small(self.id, Tag(0), buffer.borrow()))
    }

    fn post(&self, job: Job) {
        self.engine.executor.contain(|| match self.sends {
            true => self.engine.send(self.id, job.buffer.len(), || job),
            false => self.engine.receive(self.id, || job),
        });
    }

    /// Nothing may be posted afterwards, since the id goes to another stream.
    pub(super) fn close(&self, patience: Patience, flushed: Promise<()>) {
        if !self.closed.swap(true, Ordering::Relaxed) {
            self.engine.executor.send(Msg::Device(DeviceMsg::Drop(self.id, patience, flushed)));
        }
    }

    fn close_request(&self) -> Request<Result<()>> {
        let slot = Slot::new();
        self.close(Patience::Linger, slot.promise());
        Request::new(&self.engine, slot, Stop::Never, |result| result)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.close(Patience::Brief, Promise::unheeded());
    }
}

/// The sending end of a one-way stream. Each send meets the next receive, whichever their kinds.
///
/// An end takes 256 requests at once; more fail with [`ErrorKind::Limit`]. The stream closes when
/// the end and all of its requests have been dropped, which aborts what is still in flight.
pub struct Sender(pub(super) Arc<End>);

impl Sender {
    /// Sends `range` of `region` (`..` for all of it) as one message.
    ///
    /// A large message completes when it has landed, so it waits for its receive. A small one
    /// completes once it is copied, and the runtime then sees it through.
    pub fn send(&self, region: Region, range: impl RangeBounds<usize>) -> Request<Result<Region, Failure<Region>>> {
        // SAFETY: the closure keeps the region until the request is done.
        let buffer = unsafe { region.lend(&self.0.engine, range) };
        self.0.start(buffer, Backing::Registered, Slot::new(), |result| {
            Failure::attach(result, region).map(|(region, _)| region)
        })
    }

    /// Sends a `Vec<u8>`, `Bytes` or the like. A large one is registered for the time that it takes.
    pub fn send_bytes(&self, bytes: impl Into<Bytes>) -> Request<Result<Bytes, Failure<Bytes>>> {
        let bytes = bytes.into();
        let buffer = read_only(&self.0.engine, bytes.clone());
        self.0.start(Ok(buffer), Backing::Loose, Slot::new(), |result| {
            Failure::attach(result, bytes).map(|(bytes, _)| bytes)
        })
    }

    /// Closes the stream now, failing what is in flight. The request succeeds once the peer's runtime
    /// has acknowledged every send that had completed, and fails if it has not within the linger time.
    pub fn close(self) -> Request<Result<()>> {
        self.0.close_request()
    }
}

/// A slice that is only ever sent.
pub(super) fn read_only(engine: &Engine, bytes: Bytes) -> Slice {
    let (start, len) = (bytes.as_ptr().cast_mut(), bytes.len());
    let memory = Memory::held(engine.new_region_id(), start, len, Box::new(bytes));
    // SAFETY: the memory holds the bytes, which never change, and nothing is received into them.
    unsafe { Lease::new(memory, start, len, None) }.whole()
}

/// The receiving end of a one-way stream. Its limits are those of a [`Sender`].
///
/// Once the sender has closed, receives get what it had sent, and then [`ErrorKind::Closed`].
pub struct Receiver(pub(super) Arc<End>);

impl Receiver {
    /// Receives the next message into `range` of `region`, and gives its length.
    ///
    /// One that is too long gives [`ErrorKind::TooLarge`]. What fits is kept, and the stream goes on.
    pub fn recv(
        &self,
        region: Region,
        range: impl RangeBounds<usize>,
    ) -> Request<Result<(Region, usize), Failure<Region>>> {
        // SAFETY: the closure keeps the region until the request is done.
        let buffer = unsafe { region.lend(&self.0.engine, range) };
        let room = buffer.as_ref().map_or(0, Slice::len);
        self.0.start(buffer, Backing::Registered, Slot::new(), move |result| {
            Failure::attach(result.and_then(|(status, _)| fitted(status, room)), region)
        })
    }

    /// Receives the next message into a new buffer of just its length.
    ///
    /// One longer than `limit` is skipped, and gives [`ErrorKind::TooLarge`].
    pub fn recv_bytes(&self, limit: usize) -> Request<Result<Bytes>> {
        let slot = Slot::holding(Sizing { limit, region: self.0.engine.new_region_id(), buffer: Slice::default() });
        self.0.start(Ok(Slice::default()), Backing::Unsized, slot, move |result| {
            let (status, sizing) = result?;
            fitted(status, limit)?;
            // SAFETY: the buffer was made, zeroed, for this receive, which is over.
            Ok(Bytes::from_owner(unsafe { Exclusive::new(sizing.buffer) }))
        })
    }

    /// Closes the stream now, failing what is in flight. Needs no answer from the peer.
    pub fn close(self) {
        self.0.close(Patience::Brief, Promise::unheeded());
    }
}

fn fitted(status: Status, room: usize) -> Result<usize> {
    match status {
        size if size.len == size.total => Ok(size.len),
        size => {
            // If it would have fitted, it was cut by a receive that was then dropped.
            let room = if size.total > room { room } else { size.len };
            let message = format!("a message of {} bytes does not fit a buffer of {room} bytes", size.total);
            Err(Error::new(ErrorKind::TooLarge { message: size.total, buffer: room }, message))
        }
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").finish_non_exhaustive()
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").finish_non_exhaustive()
    }
}
