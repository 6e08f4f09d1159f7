//! A device that is open: its actors, and the ways to call them and wait.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;
use slog::{info, warn};

use super::region::Registration;
use super::{exit, reach};
use crate::actors::{
    AccessMsg, ActorSet, DeviceMsg, Identity, Job, Msg, Patience, ReceiverMsg, SenderMsg, Surroundings,
};
use crate::config::{Config, Placement};
use crate::error::{Error, ErrorKind, Result};
use crate::executor::Executor;
use crate::fabric::ofi::Nic;
use crate::fabric::shared::Broker;
use crate::memory::{Cache, SliceRef};
use crate::platform::{self, DevicePlan};
use crate::request::{Promise, Slot};
use crate::telemetry::{Monitor, Watched};
use crate::wire::{Incarnation, Invitation, Process, RegionId, StreamId, Tag};

/// How long a waiting caller spins before it sleeps. Waking costs about 17 µs, twice.
const SPIN: Duration = Duration::from_micros(200);
/// How long the actors get to stop. They need no peer for that, so only a wedged provider uses it up.
const STOP_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Engine {
    pub(super) executor: Executor<ActorSet<Nic>>,
    pub(super) identity: Identity,
    provider: String,
    pub(super) family: u8,
    pub(super) cache: Mutex<Cache<Registration>>,
    /// Set once the actors have what it takes to stage GPU memory.
    pub(super) staging: OnceCell<()>,
    last_region: AtomicU64,
    pub(super) monitor: Arc<Monitor>,
}

impl Engine {
    pub(super) fn start(
        plan: &DevicePlan,
        config: &Config,
        around: &Surroundings,
        monitor: &Arc<Monitor>,
    ) -> Result<Arc<Self>> {
        monitor.start();
        let (plan, fabrics) = plan.open_rails(&around.log)?;
        let names = || plan.info.rails.iter().map(|rail| rail.name.clone());
        let rails: Vec<_> = names().zip(fabrics).collect();
        let (host, pid) = (rustix::system::uname(), std::process::id());
        let incarnation = Incarnation(random()?);
        let mut identity = Identity::new(incarnation, Process::new(host.nodename().to_bytes(), pid), &rails)?;
        identity.fit_parts_to(plan.info.rails.iter().map(|rail| rail.speed_mbps).min().unwrap_or(0));
        identity.other_subnets = plan.other_subnets();
        let (placement, cores) = platform::place(config.placement, &plan, &around.log);
        let fabrics = rails.into_iter().map(|(_, fabric)| fabric).collect();
        let broker = config.shared_memory.then(|| Broker::new("multirail", incarnation)).and_then(|broker| {
            broker
                .inspect_err(|error| warn!(around.log, "peers on this host are reached through the rails: {error}"))
                .ok()
        });
        let sets = ActorSet::build(&identity, fabrics, broker, placement == Placement::Dedicated, around);
        let opened = Instant::now();
        let engine = Arc::new(Self {
            executor: Executor::start(
                sets,
                cores,
                placement == Placement::Caller,
                config.is_mpi_rank,
                around.log.clone(),
            )?,
            identity,
            provider: plan.info.provider.clone(),
            family: Invitation::family_of(plan.family()),
            cache: Mutex::default(),
            staging: OnceCell::new(),
            last_region: AtomicU64::new(0),
            monitor: monitor.clone(),
        });
        exit::enlist(&engine);
        let weak = Arc::downgrade(&engine);
        monitor.watch(Watched::new(&plan.info, placement, opened, move |inspection| {
            weak.upgrade().inspect(|engine| engine.executor.send(Msg::Inspect(inspection)));
        }));
        let (info, rails) = (&plan.info, names().collect::<Vec<_>>().join(", "));
        info!(
            around.log,
            "device {} is open: {} over {}, on {rails}, placement {placement}", info.name, info.protocol, info.provider
        );
        Ok(engine)
    }

    pub(super) fn new_region_id(&self) -> RegionId {
        RegionId(self.last_region.fetch_add(1, Ordering::Relaxed) + 1)
    }

    /// Refuses a peer that our provider cannot reach.
    pub(super) fn check_provider(&self, peer: &Invitation) -> Result<()> {
        reach::check(&self.identity.invitation(peer.listener, self.family), &self.provider, peer)
    }

    /// False in a forked child, which has this engine's descriptors but not its threads.
    #[inline(always)]
    pub(super) fn is_ours(&self) -> bool {
        self.executor.is_ours()
    }

    /// Starts a send that is too long to be copied, or has been [tried](Self::send_small) already.
    ///
    /// The caller of this, of that and of [`Self::receive`] has to catch a panic of the actors.
    #[inline(always)]
    pub(super) fn send(&self, stream: StreamId, len: usize, job: impl FnOnce() -> Job) {
        // One that completed in a call would have to leave in it too.
        match if len <= self.identity.packet_max() { None } else { self.executor.visit_to_start_send() } {
            Some(visit) => visit.call_uncaught(
                #[inline(always)]
                move |actors| actors.send(stream, job),
            ),
            None => self.executor.send(Msg::Sender(stream, SenderMsg::Send(job()))),
        }
    }

    /// Sends a message with no request, if it can complete now. Returns how much of it fits its receive.
    #[inline(always)]
    pub(super) fn send_small(&self, stream: StreamId, tag: Tag, bytes: SliceRef) -> Option<usize> {
        // One comparison for both ends of the range.
        if bytes.len().wrapping_sub(1) >= self.identity.packet_max() {
            return if bytes.len() == 0 { self.send_empty(stream, tag) } else { None };
        }
        self.executor.visit_to_send()?.call_uncaught(
            #[inline(always)]
            move |actors| actors.send_small(stream, tag, bytes),
        )
    }

    #[inline(never)]
    fn send_empty(&self, stream: StreamId, tag: Tag) -> Option<usize> {
        self.executor.visit_to_send_empty()?.call_uncaught(|actors| actors.send_small(stream, tag, SliceRef::default()))
    }

    #[inline(always)]
    pub(super) fn receive(&self, stream: StreamId, job: impl FnOnce() -> Job) {
        match self.executor.visit() {
            Some(visit) => visit.call_uncaught(
                #[inline(always)]
                move |actors| actors.receive(stream, job),
            ),
            None => self.executor.send(Msg::Receiver(stream, ReceiverMsg::Receive(job()))),
        }
    }

    /// Sends the device a request.
    pub(super) fn ask<T: Default>(&self, request: impl FnOnce(Promise<T>) -> DeviceMsg) -> Slot<T> {
        let slot = Slot::new();
        self.executor.send(Msg::Device(request(slot.promise())));
        slot
    }

    /// For a request that the device answers within a bounded time.
    pub(super) fn call<T: Default>(&self, request: impl FnOnce(Promise<T>) -> DeviceMsg) -> Result<T> {
        self.call_with(|promise| Msg::Device(request(promise)))
    }

    /// The same, for any actor.
    pub(super) fn call_with<T: Default>(&self, request: impl FnOnce(Promise<T>) -> Msg) -> Result<T> {
        if !self.is_ours() {
            return Err(forked());
        } else if self.executor.is_inside() {
            let message = "this call waits for the runtime, so a waker, logger or drop that the runtime is running cannot make it";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let slot = Slot::new();
        self.executor.send(request(slot.promise()));
        self.wait(&slot, None);
        slot.read(std::mem::take)
    }

    /// For a request made by a drop, which may happen anywhere, so it waits only where it can.
    pub(super) fn call_from_drop(&self, request: impl FnOnce(Promise<()>) -> DeviceMsg) {
        if !self.executor.is_inside() {
            _ = self.call(request);
        } else {
            self.ask(request);
        }
    }

    /// Makes progress, and says whether the request is done.
    #[inline(always)]
    pub(super) fn test<T>(&self, slot: &Slot<T>) -> bool {
        slot.is_done() || {
            self.executor.assist();
            slot.is_done()
        }
    }

    /// Like [`Self::test`], but has `waker` woken once the request is done.
    pub(super) fn poll<T>(&self, slot: &Slot<T>, waker: &Waker) -> bool {
        self.test(slot) || slot.is_done_or_wake(waker) || {
            self.executor.hand_over();
            false
        }
    }

    /// Returns false if `limit` passed first, or at once in a forked child.
    pub(super) fn wait<T>(&self, slot: &Slot<T>, limit: Option<Duration>) -> bool {
        let (start, limit) = (Instant::now(), limit.unwrap_or(Duration::MAX));
        while !self.test(slot) {
            let waited = start.elapsed();
            if waited >= limit || !self.is_ours() {
                return false;
            } else if waited < SPIN {
                thread::yield_now();
            } else if !self.poll(slot, &Arc::new(Unpark(thread::current())).into()) {
                thread::park_timeout(limit - waited);
            }
        }
        true
    }

    /// The engines wait side by side, so that together they take no longer than one.
    pub(super) fn flush<'a>(engines: impl Iterator<Item = &'a Arc<Self>>, patience: Patience) {
        let usable = engines.filter(|engine| engine.is_ours() && !engine.executor.is_inside());
        let flushes: Vec<_> =
            usable.map(|engine| (engine, engine.ask(|done| DeviceMsg::Flush(patience, done)))).collect();
        flushes.iter().for_each(|(engine, slot)| engine.wait_while_running(slot));
    }

    /// For a wait that the actors end, so that it is only actors that are wedged that need a limit.
    fn wait_while_running(&self, slot: &Slot<()>) {
        while !self.wait(slot, Some(STOP_PATIENCE)) && self.wait(&self.ask(DeviceMsg::Count), Some(STOP_PATIENCE)) {}
    }

    /// Waits for the notices that the application takes for sent.
    fn settle(&self) {
        let slot = Slot::new();
        self.executor.send(Msg::Access(AccessMsg::Settle(slot.promise())));
        self.wait_while_running(&slot);
    }

    /// `join` is for a caller who will go on running, rather than exit.
    pub(super) fn shut_down(mut engines: Vec<Arc<Self>>, join: bool) {
        engines.retain(|engine| engine.is_ours());
        if engines.iter().any(|engine| engine.executor.is_inside()) {
            // The actors cannot be waited for from within, so another thread sees them out.
            return drop(thread::Builder::new().spawn(move || Self::shut_down(engines, join)));
        }
        engines.iter().for_each(|engine| engine.settle());
        Self::flush(engines.iter(), Patience::Full);
        engines.iter().for_each(|engine| engine.monitor.close(join));
        for engine in engines {
            engine.wait(&engine.ask(DeviceMsg::Farewell), Some(STOP_PATIENCE));
            if engine.executor.stop(STOP_PATIENCE) && join {
                engine.executor.join();
            }
        }
    }
}

#[cold]
pub(super) fn forked() -> Error {
    Error::new(ErrorKind::Stopped, "a forked child cannot use its parent's multirail runtime")
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(super) fn random() -> Result<[u8; 8]> {
    let failed = |error| Error::new(ErrorKind::Fabric, format!("cannot get random bytes from the system: {error}"));
    getrandom::u64().map(u64::to_ne_bytes).map_err(failed)
}
