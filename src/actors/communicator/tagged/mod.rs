//! Tagged messaging among a group of ranks, as a service on streams. `docs/tagged.md` has the protocol.
//!
//! Every envelope from one rank to another is a note on one stream, so none overtakes another, and
//! a message is matched when its envelope arrives, wherever its bytes are. A group's state is here,
//! and each of its duties is an `impl` in a file of its own.
//!
//! On the wire a member is known by its listener, and a rank is only a caller's name for one, since
//! MPI processes that meet late each number the others in their own way. Inside, `who` and `from`
//! are places in the list of peers.

mod dropped;
mod links;
mod matching;
mod numbering;
mod peer;
mod receiving;
mod sending;
mod survey;

use rustc_hash::FxHashMap;
use slab::Slab;

use self::dropped::{Heir, Returned};
use self::matching::{Posted, Unexpected};
use self::numbering::Numbering;
use self::peer::{Link, Peer, Transfer};
use self::receiving::{Arrival, Receive};
use crate::actors::context::Context;
use crate::actors::message::{Call, Claim, DeviceMsg, GroupMsg, JobSlot, Loan, Pattern, Rails, Service, StreamEvent};
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::memory::SliceRef;
use crate::request::{Promise, RequestId};
use crate::wire::{Envelope, ListenerId, StreamId};

/// All of a device's groups.
#[derive(Default)]
pub(in crate::actors) struct Groups(Vec<Group>);

impl Groups {
    /// They are in the order of their ids. `Err` is where a new one goes.
    #[inline(always)]
    fn place(&self, id: u32) -> Result<usize, usize> {
        if self.0.first().is_some_and(|group| group.id == id) {
            Ok(0)
        } else {
            self.0.binary_search_by_key(&id, |group| group.id)
        }
    }

    #[inline(always)]
    fn get(&mut self, id: u32) -> Option<&mut Group> {
        self.place(id).ok().map(|at| &mut self.0[at])
    }

    pub(in crate::actors) fn handle(&mut self, GroupMsg(id, call): GroupMsg, cx: &mut Context) {
        if let (Call::Open(..), Err(at)) = (&call, self.place(id)) {
            self.0.insert(at, Group { id, ..Group::default() });
        }
        let Some(group) = self.get(id) else { return };
        group.handle(call, cx);
        self.tidy(id, cx);
    }

    pub(in crate::actors) fn has_receives(&self) -> bool {
        self.0.iter().any(|group| group.posted.len() > 0)
    }

    /// Copies a message into the session, if it may complete so. Returns whether it did.
    #[inline(always)]
    pub(in crate::actors) fn send_small(
        &mut self,
        id: u32,
        to: u32,
        envelope: Envelope,
        bytes: SliceRef,
        rails: Option<&mut impl Rails>,
        cx: &mut Context,
    ) -> bool {
        self.get(id).is_some_and(|group| group.send_small(group.who_is(to), envelope, bytes, rails, cx))
    }

    /// Returns whether a message was waiting for it.
    #[inline(always)]
    pub(in crate::actors) fn receive(
        &mut self,
        id: u32,
        pattern: Pattern,
        loan: impl FnOnce() -> Loan,
        cx: &mut Context,
    ) -> bool {
        let matched = self.get(id).is_some_and(|group| group.receive(pattern, loan, cx));
        if matched {
            self.tidy(id, cx);
        }
        matched
    }

    pub(in crate::actors) fn hear(&mut self, id: u32, event: StreamEvent, cx: &mut Context) {
        match event {
            StreamEvent::Opened { stream, .. } if self.get(id).is_none_or(|group| group.leaving.is_some()) => {
                cx.tell_device(DeviceMsg::Release(stream));
            }
            event => {
                let Some(group) = self.get(id) else { return };
                group.hear(event, cx);
                self.tidy(id, cx);
            }
        }
    }

    #[inline(always)]
    pub(in crate::actors) fn take_note(&mut self, id: u32, stream: StreamId, bytes: &[u8], cx: &mut Context) {
        let Some(group) = self.get(id) else { return };
        group.read_note(stream, bytes, cx);
        if group.needs_tidying() {
            self.tidy(id, cx);
        }
    }

    /// Follows whatever a group has handled.
    #[inline(never)]
    fn tidy(&mut self, id: u32, cx: &mut Context) {
        let Some(group) = self.get(id) else { return };
        if !group.heirs.is_empty() {
            group.pay_heirs(cx);
        }
        if let Some(left) = group.leaving.take_if(|_| group.transfers.is_empty()) {
            self.0.retain(|group| group.id != id);
            left.keep(());
        }
    }
}

/// Where a send that can still be cancelled is. A posted receive has its place in its slot.
#[derive(Clone, Copy, Debug)]
enum Place {
    /// A send to this rank itself, among the unexpected messages.
    Unexpected(usize),
    /// A send that waits for the stream to a rank.
    Queued(usize),
    Offered(usize, u64),
}

/// A member's own place among its peers.
const SELF: usize = 0;

#[derive(Default)]
struct Group {
    id: u32,
    listener: ListenerId,

    posted: Posted<Receive>,
    unexpected: Unexpected<Arrival>,
    claimed: Slab<Arrival>,
    returned: Returned,
    heirs: Vec<Heir>,
    /// With the time at which each came there.
    places: FxHashMap<RequestId, (Place, Time)>,
    /// The cost of the copies that this rank has sent to itself, and not yet received.
    own_cost: u64,
    /// How many of its sends to itself wait for a match.
    own_waiting: usize,

    peers: Vec<Peer>,
    by_listener: FxHashMap<ListenerId, usize>,
    by_rank: Numbering,
    by_stream: Numbering,
    /// Streams that have come to the listener, and not yet said whose they are.
    strangers: FxHashMap<StreamId, Link>,
    /// The requests that streams have jobs for, by token.
    transfers: Slab<Transfer>,
    /// An empty buffer for the next message that comes in parts.
    spare_parts: Vec<u8>,
    leaving: Option<Promise<()>>,
}

impl Group {
    fn service(&self) -> Service {
        Service::Group(self.id)
    }

    #[inline(always)]
    fn needs_tidying(&self) -> bool {
        !self.heirs.is_empty() || self.leaving.is_some()
    }

    fn peer_at(&mut self, listener: ListenerId) -> usize {
        *self.by_listener.entry(listener).or_insert_with(|| {
            self.peers.push(Peer::default());
            self.peers.len() - 1
        })
    }

    fn name(&mut self, who: usize, rank: u32) {
        self.by_rank.insert(rank, who);
        self.peers[who].rank = Some(rank);
    }

    #[inline(always)]
    fn who_is(&self, rank: u32) -> usize {
        self.by_rank.get(rank).expect("the rank has been introduced")
    }

    /// The other member, if any, whose loss would fail a receive.
    #[inline(always)]
    fn source_of(&self, pattern: &Pattern) -> Option<usize> {
        pattern.peer.map(|rank| self.who_is(rank)).filter(|&who| who != SELF)
    }

    fn handle(&mut self, call: Call, cx: &mut Context) {
        match call {
            Call::Open(listener, opened) => {
                self.listener = listener;
                self.peer_at(listener);
                cx.tell_device(DeviceMsg::Serve(listener, self.service()));
                opened.keep(());
            }
            Call::Join(rank) => self.name(SELF, rank),
            Call::Introduce(rank, address) => {
                let who = self.peer_at(address.listener);
                self.peers[who].address = Some(address);
                self.name(who, rank);
            }
            Call::Send(send) => {
                cx.trace(|| send.posted());
                self.send(send, cx);
            }
            Call::Receive(receive) => {
                cx.trace(|| receive.posted());
                self.receive(receive.pattern, || receive.loan, cx);
            }
            Call::Probe { pattern, claim, found } => found.answer(self.probe(&pattern, claim, cx)),
            Call::ReceiveClaimed(Claim(at), loan) => match self.claimed.try_remove(at) {
                Some(arrival) => self.deliver(arrival, loan, cx),
                None => loan.finish(Err(dropped()), cx),
            },
            Call::Cancel(slot) => self.cancel(&slot, cx),
            Call::Dropped(context, receive) => self.take_dropped(context, receive, cx),
            Call::Leave(left) => self.leave(left, cx),
        }
    }

    fn cancel(&mut self, slot: &JobSlot, cx: &mut Context) {
        let (request, at) = (slot.request(), slot.place());
        if self.posted.peek(at).is_some_and(|receive| receive.loan.request() == request) {
            return self.unpost(at, cx).finish(Err(Error::cancelled()), cx);
        }
        match self.places.remove(&request).map(|(place, _)| place) {
            Some(Place::Unexpected(at)) => self.take_unexpected(at).abandon(Error::cancelled(), cx),
            Some(Place::Queued(who)) => self.unqueue(who, request, cx),
            Some(Place::Offered(who, id)) => self.retract(who, id, cx),
            None => {}
        }
    }

    fn leave(&mut self, left: Promise<()>, cx: &mut Context) {
        let error = dropped();
        cx.tell_device(DeviceMsg::Unserve(self.listener));
        self.strangers.drain().for_each(|(stream, _)| cx.tell_device(DeviceMsg::Release(stream)));
        for at in self.posted.places(|_| true) {
            self.unpost(at, cx).finish(Err(error.clone()), cx);
        }
        for at in self.unexpected.places(|_| true) {
            self.take_unexpected(at).abandon(error.clone(), cx);
        }
        self.claimed.drain().for_each(|arrival| arrival.abandon(error.clone(), cx));
        let losses = self.peers.iter().filter_map(|peer| peer.parted.as_ref()?.read(|()| ()).err());
        losses.for_each(|loss| left.split().fail(loss));
        (0..self.peers.len()).for_each(|who| self.part_with(who, &error, &left, cx));
        debug_assert!(self.places.is_empty(), "a finished request could still be cancelled");
        self.leaving = Some(left);
    }
}

fn dropped() -> Error {
    Error::new(ErrorKind::Closed, "the group was dropped with the request open")
}
