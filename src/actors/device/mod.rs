//! The device actor: stream ids, listeners, registrations, fences and the table of peers.
//!
//! Its state is here, and each of its duties is an `impl` in a file of its own.

mod connect;
mod ends;
mod fence;
mod offers;
mod regions;
mod sessions;
mod survey;
mod writers;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slab::Slab;
use slog::warn;

pub(crate) use self::ends::STREAMS_MAX;

use self::connect::{Asker, Listener};
use self::ends::End;
use self::fence::Inbound;
use self::regions::{Region, Registrant};
use crate::actors::context::Context;
use crate::actors::identity::Identity;
use crate::actors::message::{Callee, Condition, DeviceMsg, Msg, OfferId, RailStats, SchedulerMsg, Stats, StreamEvent};
use crate::actors::peer::Peers;
use crate::actors::session::PATIENCE;
use crate::actors::time::Time;
use crate::wire::{Address, Epoch, ListenerId, RAILS_MAX, RegionId, StreamId, VERSION};

pub(super) struct Device {
    /// The totals. A snapshot adds the rest.
    counters: Stats,
    /// By rail: the stripes that a frame announced, which the rail therefore never saw.
    wrote: [u64; RAILS_MAX],

    pub(super) peers: Peers,
    sweep_at: Time,
    /// It has told its peers that it is closing.
    has_left: bool,

    listeners: FxHashMap<ListenerId, Listener>,
    ends: Slab<End>,
    /// The senders that are not confirmed yet.
    offers: FxHashMap<OfferId, (StreamId, Condition)>,
    regions: FxHashMap<RegionId, Region>,

    /// By rail.
    inbound: Vec<Inbound>,
    outbound: Vec<Option<(Epoch, Address)>>,
    /// When to stop waiting for a closed receiver's sender to drain, soonest first.
    drains: VecDeque<(Time, StreamId)>,
    version_warned: bool,
}

impl Device {
    pub(super) fn new(own: &Identity) -> Self {
        let rails = own.rails.iter().map(|rail| RailStats { name: rail.name.clone(), ..RailStats::default() });
        Self {
            inbound: own.rails.iter().map(|rail| Inbound::first(rail.inbound)).collect(),
            outbound: own.rails.iter().map(|rail| Some((Epoch(0), rail.outbound?))).collect(),
            counters: Stats { rails: rails.collect(), ..Stats::default() },
            wrote: [0; RAILS_MAX],
            peers: Peers::default(),
            sweep_at: Time::NEVER,
            has_left: false,
            listeners: FxHashMap::default(),
            ends: Slab::new(),
            offers: FxHashMap::default(),
            regions: FxHashMap::default(),
            drains: VecDeque::new(),
            version_warned: false,
        }
    }

    pub(super) fn handle(&mut self, msg: DeviceMsg, cx: &mut Context) {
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
            DeviceMsg::Drop(stream, patience, flushed) => self.drop_stream(stream, patience, flushed, cx),
            DeviceMsg::Register(memory, done) => self.register(&memory, Registrant::Caller(done), cx),
            DeviceMsg::Deregister(region, done) => self.deregister(region, done, cx),
            DeviceMsg::Revoke(lease) => self.revoke(&lease, cx),
            DeviceMsg::Flush(patience, flushed) => self.peers.linger(None, patience, flushed),
            DeviceMsg::Farewell(done) => self.bid_farewell(done, cx),
            DeviceMsg::Count(counted) => {
                let peers_sharing_memory = cx.sessions.all.values().filter(|session| session.shares_memory()).count();
                cx.tell_scheduler(SchedulerMsg::Count(
                    Box::new(Stats { peers_sharing_memory, ..self.stats() }),
                    counted,
                ));
            }

            DeviceMsg::Serve(id, service) => self.listen(id, Some(service)),
            DeviceMsg::Dial { service, token, to } => {
                if let Err(error) = self.connect(to, Asker::Service(service, token), cx) {
                    cx.send(Msg::Service(service, StreamEvent::Refused { token, error }));
                }
            }
            DeviceMsg::Note(stream, bytes) => self.send_note(stream, &bytes, cx.now, cx),
            DeviceMsg::PatientNote(stream, bytes) => self.send_note(stream, &bytes, cx.now + PATIENCE, cx),
            DeviceMsg::Release(stream) => self.abandon(stream, cx),
            DeviceMsg::Cut(stream) => {
                self.end(stream).is_cut = true;
                self.abandon(stream, cx);
            }

            DeviceMsg::PeerLost { peer, error, missed } => self.give_up(peer, &error, missed, cx),
            DeviceMsg::HungUp(peer) => self.take_hang_up(peer, cx),
            DeviceMsg::ShareKeys(peer, region) => self.share_keys(peer, region, cx),
            DeviceMsg::Adopt(memory, stream) => self.register(&memory, Registrant::Stream(stream), cx),
            DeviceMsg::Close { stream, exposed } => self.close(stream, exposed, cx),
            DeviceMsg::Voided(stripes) => self.counters.stripes_voided += stripes,
            DeviceMsg::Reset(rail) => self.fence(rail, self.inbound[rail.index()].epoch, cx),
            DeviceMsg::Stray => self.counters.strays += 1,

            DeviceMsg::OtherVersion(version) => {
                self.counters.strays += 1;
                if !std::mem::replace(&mut self.version_warned, true) {
                    warn!(cx.log, "ignoring a peer that speaks wire version {version}; this build speaks {VERSION}");
                }
            }
            DeviceMsg::ReceiveFailed(rail, epoch) => self.fence(rail, epoch, cx),
            DeviceMsg::Registered { rail, region, key } => self.registered(rail, region, key, cx),
            DeviceMsg::Reopened(reopened) => self.start_epoch(*reopened, cx),
            DeviceMsg::Shortage(rail, error) => {
                cx.shortages.note(rail, &cx.own.rails[rail.index()].name, &error, cx.now, &cx.log)
            }
            DeviceMsg::Relocated(rail, life, address) => self.relocate(rail, life, *address, cx),
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        let drain = self.drains.front().map_or(Time::NEVER, |&(at, _)| at);
        self.peers.deadline().min(self.sweep_at).min(drain)
    }

    pub(super) fn on_time(&mut self, cx: &mut Context) {
        self.end_drains(cx);
        self.peers.on_time(cx);
        if cx.now >= self.sweep_at {
            self.sweep(cx);
        }
    }
}
