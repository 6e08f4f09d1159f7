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
mod peer;
mod receiving;
mod sending;
mod survey;

use rustc_hash::FxHashMap;
use slab::Slab;

use self::dropped::{Heir, Returned};
use self::matching::{Posted, Unexpected};
use self::peer::{Link, Peer, Transfer};
use self::receiving::Arrival;
use crate::actors::buffer::Pool;
use crate::actors::context::Context;
use crate::actors::message::{Call, Claim, DeviceMsg, GroupMsg, Incoming, Pattern, Service, StreamEvent};
use crate::actors::time::Time;
use crate::error::{Error, ErrorKind};
use crate::slot::{Promise, RequestId};
use crate::wire::{ListenerId, StreamId};

/// All of a device's groups.
#[derive(Default)]
pub(in crate::actors) struct Groups(FxHashMap<u32, Group>);

impl Groups {
    pub(in crate::actors) fn handle(&mut self, GroupMsg(id, call): GroupMsg, cx: &mut Context<'_>) {
        if matches!(call, Call::Open(..)) {
            self.0.insert(id, Group { id, ..Group::default() });
        }
        self.visit(id, cx, |group, cx| group.handle(call, cx));
    }

    pub(in crate::actors) fn hear(&mut self, id: u32, event: StreamEvent, cx: &mut Context<'_>) {
        match event {
            StreamEvent::Opened { stream, .. } if self.0.get(&id).is_none_or(|group| group.leaving.is_some()) => {
                cx.tell_device(DeviceMsg::Release(stream));
            }
            event => self.visit(id, cx, |group, cx| group.hear(event, cx)),
        }
    }

    pub(in crate::actors) fn take_note(&mut self, id: u32, stream: StreamId, bytes: &[u8], cx: &mut Context<'_>) {
        self.visit(id, cx, |group, cx| group.read_note(stream, bytes, cx));
    }

    fn visit(&mut self, id: u32, cx: &mut Context<'_>, work: impl FnOnce(&mut Group, &mut Context<'_>)) {
        let Some(group) = self.0.get_mut(&id) else { return };
        work(group, cx);
        if !group.heirs.is_empty() {
            group.pay_heirs(cx);
        }
        if let Some(left) = group.leaving.take_if(|_| group.transfers.is_empty()) {
            self.0.remove(&id);
            left.keep(());
        }
    }
}

/// Where a request that can still be cancelled is.
#[derive(Clone, Copy, Debug)]
enum Place {
    Posted(usize),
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

    posted: Posted<Incoming>,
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
    by_rank: FxHashMap<u32, usize>,
    by_stream: FxHashMap<StreamId, usize>,
    /// Streams that have come to the listener, and not yet said whose they are.
    strangers: FxHashMap<StreamId, Link>,
    /// The requests that streams have jobs for, by token.
    transfers: Slab<Transfer>,
    pool: Pool,
    leaving: Option<Promise<()>>,
}

impl Group {
    fn service(&self) -> Service {
        Service::Group(self.id)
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

    /// The other member, if any, whose loss would fail a receive.
    fn source_of(&self, pattern: &Pattern) -> Option<usize> {
        pattern.peer.map(|rank| self.by_rank[&rank]).filter(|&who| who != SELF)
    }

    fn handle(&mut self, call: Call, cx: &mut Context<'_>) {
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
            Call::Receive(receive) => self.receive(receive, cx),
            Call::Probe { pattern, claim, found } => found.answer(self.probe(&pattern, claim, cx)),
            Call::ReceiveClaimed(Claim(at), loan) => match self.claimed.try_remove(at) {
                Some(arrival) => self.deliver(arrival, loan, cx),
                None => loan.finish(Err(dropped()), cx),
            },
            Call::Cancel(request) => self.cancel(request, cx),
            Call::Dropped(context, receive) => self.take_dropped(context, receive, cx),
            Call::Leave(left) => self.leave(left, cx),
        }
    }

    fn cancel(&mut self, request: RequestId, cx: &mut Context<'_>) {
        match self.places.remove(&request).map(|(place, _)| place) {
            Some(Place::Posted(at)) => self.unpost(at, cx).finish(Err(Error::cancelled()), cx),
            Some(Place::Unexpected(at)) => self.take_unexpected(at).abandon(Error::cancelled(), cx),
            Some(Place::Queued(who)) => self.unqueue(who, request, cx),
            Some(Place::Offered(who, id)) => self.retract(who, id, cx),
            None => {}
        }
    }

    fn leave(&mut self, left: Promise<()>, cx: &mut Context<'_>) {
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
