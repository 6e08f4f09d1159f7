//! The rail actor: the only one that touches a [`Fabric`].
//!
//! It posts packets and stripes, queues what the provider refuses (per target, so a dead peer
//! blocks no other), reports completions to their owners, and replaces endpoints.

mod index;
mod ledger;
mod posting;
mod replace;
mod target;
mod writers;

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use self::index::Index;
use self::ledger::{LIVELY_FOR, Ledger, Owner};
use self::replace::Endpoints;
use self::target::{Retry, Target};
use self::writers::Acquaintance;
use crate::actors::context::Context;
use crate::actors::message::{DeviceMsg, DirectWrite, Msg, Owners, PathId, PeerMsg, RailMsg, Rails, TargetId};
use crate::actors::time::Time;
use crate::fabric::{Destination, Fabric, Operation, Route};
use crate::wire::{Address, PeerId, RailId, RegionId};

/// How often a quiet rail is polled while others share its thread. On tcp each poll is a system call.
const QUIET_POLL_PAUSE: Duration = Duration::from_micros(10);

/// The rails that share the router's thread: all of them, or none.
impl<F: Fabric + ?Sized> Rails for Vec<Rail<F>> {
    #[inline(always)]
    fn try_packet(&mut self, rail: RailId, to: TargetId, packet: &[u8]) -> bool {
        let Some(rail) = self.get_mut(rail.index()) else { return false };
        rail.try_packet(
            to,
            packet.len(),
            #[inline(always)]
            |fabric, to| fabric.send_packet(Route::Control, to, packet),
        )
    }

    fn try_lent_packet(&mut self, rail: RailId, to: TargetId, buffer: &Arc<Vec<u8>>, len: usize) -> bool {
        let Some(rail) = self.get_mut(rail.index()) else { return false };
        rail.try_packet(to, len, |fabric, to| fabric.lend_packet(to, buffer, len))
    }

    #[inline(always)]
    fn try_write(&mut self, rail: RailId, stripe: &DirectWrite) -> bool {
        self.get_mut(rail.index()).is_some_and(|rail| rail.try_write(stripe))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Glance {
    Events,
    Nothing,
    PassedOver,
}

pub(super) struct Rail<F: ?Sized> {
    fabric: Box<F>,
    ledger: Ledger,
    endpoints: Endpoints,
    index: Index,
    /// Where the last packet went that did not have to wait.
    recent: Option<(PeerId, RailId, Destination)>,
    /// The targets that have a queue.
    backed_up: Vec<usize>,
    /// What the inbound endpoint has yet to take.
    receives: VecDeque<(Operation, Owner)>,
    receive_retry: Retry,
    regions: FxHashSet<RegionId>,
    /// It keeps no other rail, and no channel, from being read.
    alone: bool,
    /// It is read seldom while it has had no events, so as not to delay the others.
    may_go_quiet: bool,
    /// As of the last turn, events are to be expected, so it is read at every chance.
    is_lively: bool,
    /// What a glance has found since the last turn, if there has been one.
    glanced: Option<Glance>,
    /// When it is read even if it is not lively.
    poll_at: Time,
    /// `None` if the provider takes writes from anyone.
    acquaintances: Option<FxHashMap<PeerId, Acquaintance>>,
}

impl<F: Fabric + ?Sized> Rail<F> {
    pub(super) fn new(id: RailId, fabric: Box<F>, alone: bool) -> Self {
        Self {
            acquaintances: fabric.abilities().known_writers.then(FxHashMap::default),
            fabric,
            ledger: Ledger::new(id),
            endpoints: Endpoints::default(),
            index: Index::default(),
            recent: None,
            backed_up: Vec::new(),
            receives: VecDeque::new(),
            receive_retry: Retry::default(),
            regions: FxHashSet::default(),
            alone,
            may_go_quiet: !alone,
            is_lively: true,
            glanced: None,
            poll_at: Time::default(),
        }
    }

    pub(super) fn handle(&mut self, msg: RailMsg, cx: &mut Context) {
        match msg {
            RailMsg::Packet(to, bytes) => return self.send_packet(to, bytes, cx),
            RailMsg::Stripe(stripe) => return self.send_stripe(stripe, cx),
            RailMsg::Receive(awaited, target) if awaited.epoch == self.endpoints.epoch => {
                return self.receive(Operation::Receive { target, tag: awaited.tag }, Owner::Receiver(awaited), cx);
            }
            // The sender is about to learn that its stripe is void.
            RailMsg::Receive(..) => {}
            RailMsg::Read(errand, operation) if self.endpoints.may_receive() => {
                return self.receive(operation, Owner::Loopback(errand), cx);
            }
            RailMsg::Read(errand, _) => self.ledger.fail(Owner::Loopback(errand), cx),
            RailMsg::Learn(id, address) => self.learn(id, &address, cx),
            RailMsg::Forget(id) => self.forget(id, cx),
            RailMsg::Knock(to) => self.knock(to, cx),
            RailMsg::RenewSpare => self.renew_spare(cx),
            RailMsg::Admit { peer, writer, life, address } => self.admit(peer, writer, life, &address, cx),
            RailMsg::Admitted(to, life) => self.admitted(to, life),
            RailMsg::Dismiss(peer) => self.dismiss(peer),
            RailMsg::Reset => self.reset_inbound(cx),
            RailMsg::Register(memory) => {
                let (region, result) = (memory.id(), self.fabric.register(&memory));
                self.regions.extend(result.is_ok().then_some(region));
                let key = result.map(|()| self.fabric.key(region));
                cx.tell_device(DeviceMsg::Registered { rail: self.ledger.rail, region, key });
            }
            RailMsg::Deregister(region, done) => {
                self.regions.remove(&region);
                self.fabric.deregister(region);
                done.keep(());
            }
            RailMsg::Sync(done) => done.keep(()),
            RailMsg::Report(promise) => self.ledger.add_traffic(promise),
        }
        cx.wake_at(self.deadline());
    }

    #[inline(always)]
    pub(super) fn is_alone(&self) -> bool {
        self.alone
    }

    #[inline(always)]
    pub(super) fn share_thread_with_channels(&mut self) {
        if std::mem::take(&mut self.alone) {
            self.may_go_quiet = self.fabric.abilities().costly_packets;
        }
    }

    /// Lets the provider make progress, if events are to be expected. Returns whether a turn would find some.
    #[inline(always)]
    pub(super) fn glance(&mut self) -> bool {
        if self.is_lively || self.ledger.has_operations() {
            self.glanced = Some(if self.fabric.has_events() { Glance::Events } else { Glance::Nothing });
        }
        self.glanced == Some(Glance::Events)
    }

    /// For when another rail has events. Returns whether it can wait for the next glance, since only spread packets are expected.
    pub(super) fn pass_over(&mut self, cx: &Context) -> bool {
        let can_wait = cx.now < cx.spread_at + LIVELY_FOR && !self.ledger.has_operations() && !self.has_queues();
        if can_wait && self.glanced != Some(Glance::Events) {
            self.glanced = Some(Glance::PassedOver);
        }
        can_wait
    }

    /// The same for a rail that is alone, and so is read in every turn.
    #[inline(always)]
    pub(super) fn has_events(&mut self) -> bool {
        self.fabric.has_events()
    }

    /// Reads the completion queue, then does whatever that or the time has made possible.
    /// `after_glance` says that [`Self::glance`] was called a moment ago.
    #[inline(always)]
    pub(super) fn poll(&mut self, after_glance: bool, owners: &mut impl Owners, cx: &mut Context) {
        let is_due = match self.glanced.take() {
            Some(Glance::Events) => true,
            Some(Glance::Nothing) if after_glance => false,
            // Timers must not judge a silence while its answer lies unread.
            Some(Glance::PassedOver) if after_glance && cx.now < cx.deadline => false,
            _ if self.is_lively || self.ledger.has_operations() || self.has_queues() => true,
            // The caller is waiting for what another rail has brought, and this one can be read once it has that.
            _ if after_glance => {
                cx.has_put_off_poll |= cx.now >= self.poll_at;
                false
            }
            _ => cx.now >= self.poll_at,
        };
        if is_due {
            self.poll_now(owners, cx);
        } else {
            self.catch_up_if_due(cx);
        }
        if self.may_go_quiet {
            self.is_lively = self.ledger.is_lively(cx);
            self.poll_at = if is_due { cx.now.soon(QUIET_POLL_PAUSE) } else { self.poll_at };
        }
    }

    #[inline(always)]
    pub(super) fn poll_now(&mut self, owners: &mut impl Owners, cx: &mut Context) {
        self.fabric.poll(&mut self.ledger.reporter(owners, cx));
        self.catch_up_if_due(cx);
    }

    #[inline(always)]
    fn has_queues(&self) -> bool {
        self.backed_up.len() + self.receives.len() > 0
    }

    #[inline(always)]
    fn catch_up_if_due(&mut self, cx: &mut Context) {
        if self.has_queues() || self.endpoints.need_tending(cx.now) {
            self.catch_up(cx);
        }
    }

    /// Replaces the endpoints that are due, and tries again what the provider has refused.
    #[inline(never)]
    fn catch_up(&mut self, cx: &mut Context) {
        self.tend_endpoints(cx);
        let mut backed_up = std::mem::take(&mut self.backed_up);
        backed_up.retain(|&at| cx.now < self.ledger.targets[at].retry.at || !self.post_queue(at, cx));
        self.backed_up = backed_up;
        if cx.now >= self.receive_retry.at {
            self.post_receives(cx);
        }
        cx.wake_at(self.deadline());
    }

    pub(super) fn deadline(&self) -> Time {
        let retries = self.backed_up.iter().map(|&at| self.ledger.targets[at].retry.at);
        let receives = (!self.receives.is_empty()).then_some(self.receive_retry.at);
        retries.chain(receives).fold(self.endpoints.deadline, Time::min)
    }

    pub(super) fn wait_fd(&self) -> Option<RawFd> {
        self.fabric.wait_fd()
    }

    pub(super) fn may_sleep(&mut self) -> bool {
        self.fabric.may_sleep()
    }

    fn learn(&mut self, id: TargetId, address: &Address, cx: &mut Context) {
        self.forget(id, cx);
        match self.fabric.resolve(address) {
            Ok(destination) => self.index.insert(id, self.ledger.targets.insert(Target::new(id, destination))),
            // Its packets go unanswered and its stripes fail, so the path falls out of use.
            Err(error) => self.ledger.note_failure("an address was refused", error, cx),
        }
    }

    fn forget(&mut self, id: TargetId, cx: &mut Context) {
        let Some(at) = self.index.remove(id) else { return };
        self.recent = None;
        self.backed_up.retain(|&other| other != at);
        for (_, ticket) in std::mem::take(&mut self.ledger.targets[at].stripes) {
            self.ledger.fail(Owner::Scheduler { ticket, target: at }, cx);
        }
        self.ledger.targets[at].doomed = Some(cx.now);
        self.endpoints.doomed.push(at);
        self.tend_endpoints(cx);
    }

    fn knock(&mut self, to: TargetId, cx: &mut Context) {
        let path = PathId { local: self.ledger.rail, remote: to.rail };
        match self.index.get(to).map(|at| self.fabric.is_refused(self.ledger.targets[at].destination)) {
            Some(Ok(true)) => cx.send(Msg::Peer(to.peer, PeerMsg::Refused(path))),
            Some(Err(error)) => self.ledger.note_failure("could not look for a peer", error, cx),
            Some(Ok(false)) | None => {}
        }
    }
}
