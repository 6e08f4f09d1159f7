//! Connections, and verified runs of messages over them.

use std::collections::VecDeque;

use super::arena::hash;
use super::{Arena, Buffer, Code, Handle, Net, Pointer, wait_for};

/// One end of a connection.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub(crate) net: Net,
    pub(crate) comm: Pointer,
    pub(crate) sends: bool,
}

impl Link {
    pub(crate) fn new(net: &Net, comm: Pointer, sends: bool) -> Self {
        Self { net: *net, comm, sends }
    }

    #[track_caller]
    pub(crate) fn connect(net: &Net, handle: &mut Handle) -> Result<Self, Code> {
        Ok(Self::new(net, wait_for("connect", || net.connect(handle).transpose())?, true))
    }

    #[track_caller]
    pub(crate) fn accept(net: &Net, listener: Pointer) -> Self {
        Self::new(net, wait_for("accept", || net.accept(listener).expect("accept")), false)
    }

    /// `isend` or `irecv`, whichever this end does. A receive's completion may be called `optional`.
    pub(crate) fn post(self, buffer: Buffer, optional: bool) -> Result<Option<Pointer>, Code> {
        if self.sends { self.net.isend(self.comm, buffer) } else { self.net.irecv(self.comm, &[buffer], optional) }
    }

    /// Moves `count` messages through buffers that last as long as that takes.
    #[track_caller]
    pub(crate) fn transfer(self, shape: Shape, count: usize) {
        let mut lane = Lane::new(self, shape);
        lane.transfer(count).expect("transfer");
        lane.finish();
    }

    pub(crate) fn close(self) {
        if self.sends { self.net.close_send(self.comm) } else { self.net.close_recv(self.comm) }.expect("close");
    }
}

/// What both ends know about a run of messages.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Shape {
    pub(crate) tag: i32,
    /// The size of each message or, if they vary, of the largest.
    pub(crate) len: usize,
    pub(crate) varied: bool,
    /// The size of each receive.
    pub(crate) room: usize,
    /// The most requests in flight.
    pub(crate) window: usize,
}

impl Shape {
    pub(crate) const fn fixed(len: usize) -> Self {
        Self { tag: 3, len, varied: false, room: len, window: 8 }
    }

    /// Sizes from 0 to `len`, about as many in each power of two.
    pub(crate) const fn varied(len: usize) -> Self {
        Self { varied: true, ..Self::fixed(len) }
    }

    fn seed(&self, message: usize) -> usize {
        hash((self.tag, self.len, self.room, message))
    }

    fn sent(&self, message: usize) -> usize {
        if !self.varied {
            return self.len;
        }
        let seed = self.seed(message);
        (seed % (self.len + 1)) >> (hash(seed) % self.len.ilog2() as usize)
    }
}

/// The messages of one tag at one end of a link, with their registered buffers.
pub(crate) struct Lane {
    link: Link,
    shape: Shape,
    arena: Arena,
    registration: Pointer,
    requests: VecDeque<Pointer>,
    /// How many messages have had their buffer made ready.
    prepared: usize,
    /// [`Self::step`] posts no more than this many in all.
    pub(crate) goal: usize,
    pub(crate) done: usize,
    /// How often the plugin has answered with no request.
    pub(crate) refusals: usize,
}

impl Lane {
    pub(crate) fn new(link: Link, shape: Shape) -> Self {
        Self::within(link, shape, Arena::new(shape.window, shape.len.max(shape.room)))
    }

    pub(crate) fn within(link: Link, shape: Shape, arena: Arena) -> Self {
        let registration = link.net.register_kind(link.comm, arena.start, arena.len, arena.pointer_kind);
        Self::registered(link, shape, arena, registration.expect("regMr"))
    }

    pub(crate) fn registered(link: Link, shape: Shape, arena: Arena, registration: Pointer) -> Self {
        Self { link, shape, arena, registration, requests: VecDeque::new(), prepared: 0, goal: 0, done: 0, refusals: 0 }
    }

    pub(crate) fn posted(&self) -> usize {
        self.done + self.requests.len()
    }

    /// Makes a message's buffer ready to be posted.
    pub(crate) fn buffer(&mut self, message: usize) -> Buffer {
        let Shape { tag, room, window, .. } = self.shape;
        let (slot, len) = (message % window, if self.link.sends { self.shape.sent(message) } else { room });
        if message == self.prepared {
            self.prepared += 1;
            if self.link.sends {
                self.arena.fill(slot, len, self.shape.seed(message));
            } else {
                assert!(self.arena.slot_is_blank(slot), "a late write into the buffer for message {message}");
            }
        }
        Buffer { start: self.arena.slot(slot), len, tag, registration: self.registration }
    }

    /// Checks the oldest message, which `test` has reported with `size`, and takes its buffer back.
    pub(crate) fn complete(&mut self, size: usize) {
        let (message, shape) = (self.done, self.shape);
        let (slot, sent) = (message % shape.window, shape.sent(message));
        let received = sent.min(shape.room);
        if self.link.sends {
            // Whether a truncated send reports what it was given or what arrived is left open.
            assert!(size == sent || size == received, "send {message} of {sent} bytes reported {size}");
        } else {
            assert_eq!(size, received, "the size of message {message}, tag {}", shape.tag);
            if let Err(fault) = self.arena.check(slot, size, shape.seed(message)) {
                panic!("message {message}, tag {}, {fault}", shape.tag);
            }
        }
        // At the sender too, so that a plugin that still reads the buffer sends wrong bytes.
        self.arena.blank(slot, sent);
        self.done += 1;
    }

    /// Posts a request if it can, or else tests the oldest. Says whether either came to anything.
    pub(crate) fn step(&mut self) -> Result<bool, Code> {
        let (link, next) = (self.link, self.posted());
        if next < self.goal && self.requests.len() < self.shape.window {
            if let Some(request) = link.post(self.buffer(next), next % 3 == 1)? {
                self.requests.push_back(request);
                return Ok(true);
            }
            self.refusals += 1;
        }
        let Some(&oldest) = self.requests.front() else { return Ok(false) };
        let Some(sizes) = link.net.test(oldest)? else { return Ok(false) };
        assert_eq!(sizes.len(), 1, "test wrote the sizes {sizes:?}");
        self.requests.pop_front();
        if !link.sends && self.arena.pointer_kind != 1 {
            self.flush(sizes[0])?;
        }
        self.complete(sizes[0]);
        Ok(true)
    }

    /// For the oldest message.
    fn flush(&mut self, len: usize) -> Result<(), Code> {
        let (Link { net, comm, .. }, start) = (self.link, self.arena.slot(self.done % self.shape.window));
        let request = net.iflush(comm, Buffer { start, len, tag: 0, registration: self.registration })?;
        let is_done = |request| net.test_without_sizes(request).map(|done| done.then_some(())).transpose();
        request.map_or(Ok(()), |request| wait_for("a flush", || is_done(request)))
    }

    #[track_caller]
    pub(crate) fn transfer(&mut self, count: usize) -> Result<(), Code> {
        self.goal += count;
        drive(&mut [self])
    }

    /// Goes on until a call fails, and returns its code.
    #[track_caller]
    pub(crate) fn run_to_failure(&mut self) -> Code {
        self.goal = usize::MAX;
        drive(&mut [self]).unwrap_err()
    }

    pub(crate) fn oldest_request(&self) -> Option<Pointer> {
        self.requests.front().copied()
    }

    /// Deregisters, whatever is in flight, and gives the memory back.
    pub(crate) fn abort(self) -> Arena {
        self.link.net.deregister(self.link.comm, self.registration).expect("deregMr");
        self.arena
    }

    pub(crate) fn finish(self) {
        assert!(self.abort().is_blank(), "a stray or late write");
    }
}

/// Steps the lanes in turn, as NCCL's proxy does, until each has reached its goal.
#[track_caller]
pub(crate) fn drive(lanes: &mut [&mut Lane]) -> Result<(), Code> {
    while lanes.iter().any(|lane| lane.done < lane.goal) {
        wait_for("a request to be taken or to complete", || {
            let moved = lanes.iter_mut().try_fold(false, |moved, lane| Ok::<_, Code>(lane.step()? | moved));
            moved.map(|moved| moved.then_some(())).transpose()
        })?;
    }
    Ok(())
}
