//! The device actor: ids, listeners, peers and registrations, and the watch over all of them.
//!
//! Its state is here, and each of its duties is an `impl` in a file of its own.

mod connect;
mod ends;
mod fence;
mod intake;
mod liveness;
mod offers;
mod output;
mod pairing;
mod path;
mod peer;
mod regions;
mod session;
mod shortage;
mod stats;
mod survey;
mod writers;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use slab::Slab;
use slog::warn;

pub(crate) use self::ends::STREAMS_MAX;
pub(crate) use self::fence::Reopened;
pub(crate) use self::offers::{Condition, OfferId};
pub(super) use self::regions::REGIONS_MAX;
pub use self::stats::{RailStats, Stats};

use self::connect::{Asker, Listener};
use self::ends::End;
use self::fence::Inbound;
use self::output::Linger;
use self::peer::Peer;
use self::regions::{Region, Registrant};
use self::shortage::Shortage;
use super::buffer::{Buffer, Chunk, Pool};
use super::rail::Awaited;
use super::service::{Callee, News, Service};
use super::stream::Remote;
use super::{Context, Job, Msg, Time};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::Fabric;
use crate::memory::{Lease, Memory};
use crate::slot::{Promise, Slot};
use crate::wire::{
    Address, Epoch, Frame, Header, Incarnation, Invitation, ListenerId, Modes, Notice, PACKET_MAX, PACKET_MIN, PeerId,
    Process, Profile, RAILS_MAX, RailId, RegionId, RemoteKey, StreamId, Subnet, VERSION,
};

/// What the device can be told.
#[derive(Debug)]
pub(crate) enum DeviceMsg {
    // From the caller.
    Listen(ListenerId, Promise<()>),
    Unlisten(ListenerId),
    Accept(ListenerId, Promise<StreamId>),
    /// Undoes an `Accept` whose caller has gone.
    Unaccept(ListenerId, Slot<StreamId>),
    /// `opened` is answered at once, and `accepted` when the peer has.
    Connect {
        to: Box<Invitation>,
        opened: Promise<StreamId>,
        accepted: Promise<()>,
    },
    /// A connect that needs a `Confirm`, as `offers.rs` explains. `accepted` is answered when the peer has.
    Offer {
        id: OfferId,
        to: Box<Invitation>,
        condition: Condition,
        accepted: Promise<()>,
    },
    /// The listener takes only offers that have this condition.
    Require(ListenerId, Condition),
    /// Answered with the stream, unless the offer has failed meanwhile.
    Confirm(OfferId, Promise<Option<StreamId>>),
    /// Does nothing to an offer that has been confirmed.
    WithdrawOffer(OfferId),
    /// Closes the stream and gives up its id. Answered like `Flush`, for the stream's peer.
    Drop(StreamId, Promise<()>),
    Register(Arc<Memory>, Promise<()>),
    /// No slice of the region is left.
    Deregister(RegionId, Promise<()>),
    /// Ends every stream that has a request on the lease.
    Revoke(Arc<Lease>),
    /// Answered when peers have acked what completed requests depend on, or after the linger time.
    Flush(Promise<()>),
    /// Tells every peer that this device is closing.
    Farewell(Promise<()>),
    Count(Promise<Stats>),

    // From services, which `service.rs` explains.
    Serve(ListenerId, Service),
    Unserve(ListenerId),
    Dial {
        service: Service,
        token: u64,
        to: Callee,
    },
    /// At most the stream's `note_max` bytes.
    Note(StreamId, Buffer),
    Want(StreamId, bool),
    Release(StreamId),

    // From streams and the scheduler.
    Frame(PeerId, Frame),
    Eager {
        to: Remote,
        floor: u64,
        job: Job,
    },
    /// Sends the frame, after the keys of `region`. If it is `patient`, it waits a moment for company.
    Advertise {
        peer: PeerId,
        region: RegionId,
        frame: Frame,
        patient: bool,
    },
    /// Registers the memory of one of the stream's jobs, and ends the stream if that fails.
    Adopt(Arc<Memory>, StreamId),
    Waiting {
        stream: StreamId,
        waiting: bool,
    },
    /// The stream sends nothing more. It is `exposed` if stripes could still land in its buffers.
    Close {
        stream: StreamId,
        exposed: bool,
    },
    /// The peer broke the protocol in this way.
    Breach(PeerId, &'static str),
    /// The peer answers pings but no stripe reaches it: for this long before, and by now.
    Stuck(PeerId, Range<Duration>),
    Voided(u64),
    /// Fences the rail, to end a read that hangs.
    Reset(RailId),
    /// Something arrived that refers to nothing, or makes no sense.
    Stray,

    // From rails.
    Packet(RailId, Header, Chunk),
    OtherVersion(u8),
    Landed(Notice, RailId),
    Ready(RailId, Awaited),
    ReceiveFailed(RailId, Epoch),
    Registered {
        rail: RailId,
        region: RegionId,
        key: Result<Option<RemoteKey>>,
    },
    Reopened(Box<Reopened>),
    /// The rail has run into a limit of this host.
    Shortage(RailId, Error),
    /// The rail has a new outbound endpoint, which peers must know.
    Relocated(RailId, Epoch, Box<Address>),
}

/// Who a device is. Fixed for its life.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    incarnation: Incarnation,
    profile: Profile,
    rails: Vec<RailIdentity>,
    /// Traffic to these would leave through an interface that is not a rail.
    pub(crate) other_subnets: Vec<Subnet>,
}

#[derive(Clone, Debug)]
struct RailIdentity {
    name: String,
    subnet_mask: Address,
    /// In the first epoch.
    inbound: Address,
    /// The first outbound endpoint, if peers must know it.
    outbound: Option<Address>,
    lasting_loss: bool,
}

impl Identity {
    /// Takes what all of the named `rails` can do.
    pub(crate) fn new(incarnation: Incarnation, process: Process, rails: &[(String, Box<dyn Fabric>)]) -> Result<Self> {
        let abilities = || rails.iter().map(|(_, fabric)| fabric.abilities());
        let modes = Modes::new(
            abilities().all(|it| it.write_notice),
            abilities().all(|it| it.write),
            abilities().all(|it| it.tagged),
        );
        let packet_max = abilities().map(|it| it.packet_max).fold(PACKET_MAX, usize::min);
        if packet_max < PACKET_MIN {
            let message = format!("the provider's messages hold {packet_max} bytes, and multirail needs {PACKET_MIN}");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let operation_max = abilities().map(|it| it.operation_max).fold(usize::MAX, usize::min) as u64;
        let addresses = rails.iter().map(|(_, fabric)| fabric.control_address()).collect();
        let profile = Profile { modes, packet_max: packet_max as u64, operation_max, process, rails: addresses };
        let rails = rails.iter().map(|(name, fabric)| RailIdentity {
            name: name.clone(),
            subnet_mask: fabric.abilities().subnet_mask,
            inbound: fabric.inbound_address(),
            outbound: fabric.abilities().known_writers.then(|| fabric.outbound_address()),
            lasting_loss: fabric.abilities().lasting_loss,
        });
        Ok(Self { incarnation, profile, rails: rails.collect(), other_subnets: Vec::new() })
    }

    /// What a peer needs to reach `listener`.
    pub(crate) fn invitation(&self, listener: ListenerId, family: u8) -> Invitation {
        let (process, rails) = (self.profile.process.clone(), self.profile.rails.clone());
        Invitation { incarnation: self.incarnation, listener, family, process, rails }
    }

    /// The pairs of rails that are worth trying with a peer, each with whether it is preferred.
    pub(crate) fn paths_to(&self, theirs: &[Address]) -> Vec<(super::PathId, bool)> {
        pairing::candidates(self, theirs)
    }

    fn rail_ids(&self) -> impl Iterator<Item = RailId> + use<> {
        RailId::first(self.rails.len())
    }
}

pub(super) struct Device {
    own: Identity,
    /// The totals. A snapshot adds the rest.
    counters: Stats,
    /// By rail: the stripes that a frame announced, which the rail therefore never saw.
    wrote: [u64; RAILS_MAX],

    peers: FxHashMap<PeerId, Peer>,
    by_incarnation: FxHashMap<Incarnation, PeerId>,
    last_peer: PeerId,
    /// Peers that have, or lately had, work.
    watched: Vec<PeerId>,
    ticked_at: Time,
    tick_at: Time,
    sweep_at: Time,

    /// Peers whose session may have something to send.
    touched: Vec<PeerId>,
    flush_timers: BinaryHeap<Reverse<(Time, PeerId)>>,
    /// Callers who are about to wait for the acks of one peer, or of all.
    to_linger: Vec<(Option<PeerId>, Promise<()>)>,
    lingers: Vec<Linger>,
    pool: Pool,

    listeners: FxHashMap<ListenerId, Listener>,
    ends: Slab<End>,
    /// The senders that are not confirmed yet.
    offers: FxHashMap<OfferId, (StreamId, Condition)>,
    regions: FxHashMap<RegionId, Region>,

    /// By rail.
    inbound: Vec<Inbound>,
    outbound: Vec<Option<(Epoch, Address)>>,
    shortages: Vec<Option<Shortage>>,
    /// When to stop waiting for a closed receiver's sender to drain, soonest first.
    drains: VecDeque<(Time, StreamId)>,
    version_warned: bool,
}

impl Device {
    pub(super) fn new(own: Identity) -> Self {
        Self {
            inbound: own.rails.iter().map(|rail| Inbound::first(rail.inbound)).collect(),
            outbound: own.rails.iter().map(|rail| Some((Epoch(0), rail.outbound?))).collect(),
            shortages: vec![None; own.rails.len()],
            counters: Stats::new(&own),
            wrote: [0; RAILS_MAX],
            own,
            peers: FxHashMap::default(),
            by_incarnation: FxHashMap::default(),
            last_peer: PeerId(0),
            watched: Vec::new(),
            ticked_at: Time::default(),
            tick_at: Time::NEVER,
            sweep_at: Time::NEVER,
            touched: Vec::new(),
            flush_timers: BinaryHeap::new(),
            to_linger: Vec::new(),
            lingers: Vec::new(),
            pool: Pool::default(),
            listeners: FxHashMap::default(),
            ends: Slab::new(),
            offers: FxHashMap::default(),
            regions: FxHashMap::default(),
            drains: VecDeque::new(),
            version_warned: false,
        }
    }

    pub(super) fn handle(&mut self, msg: DeviceMsg, cx: &mut Context<'_>) {
        match msg {
            DeviceMsg::Listen(id, done) => {
                self.listen(id, None);
                done.keep(());
            }
            DeviceMsg::Unlisten(id) | DeviceMsg::Unserve(id) => self.unlisten(id, cx),
            DeviceMsg::Unaccept(id, slot) => self.unaccept(id, &slot, cx),
            DeviceMsg::Accept(id, accepted) => self.accept(id, accepted, cx.now),
            DeviceMsg::Connect { to, opened, accepted } => {
                opened.answer(self.connect(Callee::Invited(to), Asker::Caller(accepted), cx));
            }
            DeviceMsg::Offer { id, to, condition, accepted } => self.offer(id, to, condition, accepted, cx),
            DeviceMsg::Require(id, condition) => self.require(id, condition),
            DeviceMsg::Confirm(id, confirmed) => confirmed.keep(self.confirm(id, cx)),
            DeviceMsg::WithdrawOffer(id) => self.withdraw_offer(id, cx),
            DeviceMsg::Drop(stream, flushed) => self.drop_stream(stream, flushed, cx),
            DeviceMsg::Register(memory, done) => self.register(&memory, Registrant::Caller(done), cx),
            DeviceMsg::Deregister(region, done) => self.deregister(region, done, cx),
            DeviceMsg::Revoke(lease) => self.revoke(&lease, cx),
            DeviceMsg::Flush(flushed) => self.to_linger.push((None, flushed)),
            DeviceMsg::Farewell(done) => self.bid_farewell(done, cx),
            DeviceMsg::Count(counted) => self.take_stats(counted, cx),

            DeviceMsg::Serve(id, service) => self.listen(id, Some(service)),
            DeviceMsg::Dial { service, token, to } => {
                if let Err(error) = self.connect(to, Asker::Service(service, token), cx) {
                    cx.send(Msg::Service(service, News::Refused { token, error }));
                }
            }
            DeviceMsg::Note(stream, bytes) => self.send_note(stream, &bytes, cx),
            DeviceMsg::Want(stream, wanted) => self.set_wanted(stream, wanted, cx),
            DeviceMsg::Release(stream) => self.abandon(stream, cx),

            DeviceMsg::Frame(peer, frame) => self.push(peer, &frame, cx),
            DeviceMsg::Eager { to, floor, job } => self.push_eager(to, floor, job, cx),
            DeviceMsg::Advertise { peer, region, frame, patient } => self.advertise(peer, region, &frame, patient, cx),
            DeviceMsg::Adopt(memory, stream) => self.register(&memory, Registrant::Stream(stream), cx),
            DeviceMsg::Waiting { stream, waiting } => self.set_waiting(stream, waiting, cx),
            DeviceMsg::Close { stream, exposed } => self.close(stream, exposed, cx),
            DeviceMsg::Breach(peer, how) => self.give_up(peer, &format!("broke the protocol: {how}"), cx),
            DeviceMsg::Stuck(peer, span) => self.judge_stuck(peer, span, cx),
            DeviceMsg::Voided(stripes) => self.counters.stripes_voided += stripes,
            DeviceMsg::Reset(rail) => self.fence(rail, self.inbound[rail.index()].epoch, cx),
            DeviceMsg::Stray => self.counters.strays += 1,

            DeviceMsg::Packet(rail, header, body) => self.take_packet(rail, header, body, cx),
            DeviceMsg::OtherVersion(version) => {
                self.counters.strays += 1;
                if !std::mem::replace(&mut self.version_warned, true) {
                    warn!(cx.log, "ignoring a peer that speaks wire version {version}; this build speaks {VERSION}");
                }
            }
            DeviceMsg::Landed(stripe, rail) => self.landed(stripe, rail, cx),
            DeviceMsg::Ready(rail, awaited) => self.ready(rail, awaited, cx),
            DeviceMsg::ReceiveFailed(rail, epoch) => self.fence(rail, epoch, cx),
            DeviceMsg::Registered { rail, region, key } => self.registered(rail, region, key, cx),
            DeviceMsg::Reopened(reopened) => self.start_epoch(*reopened, cx),
            DeviceMsg::Shortage(rail, error) => self.note_shortage(rail, &error, cx),
            DeviceMsg::Relocated(rail, life, address) => self.relocate(rail, life, *address, cx),
        }
    }

    pub(super) fn deadline(&self) -> Time {
        let flush = self.flush_timers.peek().map_or(Time::NEVER, |timer| timer.0.0);
        let drain = self.drains.front().map_or(Time::NEVER, |&(at, _)| at);
        self.tick_at.min(self.sweep_at).min(flush).min(drain)
    }

    pub(super) fn on_time(&mut self, cx: &mut Context<'_>) {
        self.fire_flush_timers(cx.now);
        self.end_drains(cx);
        if cx.now >= self.tick_at {
            self.tick(cx);
        }
        if cx.now >= self.sweep_at {
            self.sweep(cx);
        }
    }
}
