//! The actors of one thread, and the queue between them.

mod inspect;

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Cache};
use slog::Logger;

pub(crate) use self::inspect::Inspection;

use super::access::Access;
use super::device::Device;
use super::group::Groups;
use super::journal::Journal;
use super::loopback::Loopback;
use super::rail::Rail;
use super::scheduler::Scheduler;
use super::service::Service;
use super::stream::{Spares, Stream};
use super::time::Clock;
use super::{Context, DeviceMsg, Identity, Msg, Time};
use crate::config::Tunables;
use crate::executor::{Actors, Rest};
use crate::fabric::Fabric;
use crate::wire::{ACCESS_LISTENER, RailId, StreamId};

/// How long a stream of posted messages may keep the rails from being read.
const POLL_DELAY_MAX: Duration = Duration::from_micros(20);

/// What every stage of a runtime shares.
#[derive(Clone)]
pub(crate) struct Surroundings {
    pub(crate) tunables: Arc<ArcSwap<Tunables>>,
    pub(crate) log: Logger,
}

/// The actors that always share a thread, on stage 0.
struct Hub {
    device: Device,
    scheduler: Scheduler,
    streams: Vec<Option<Stream>>,
    loopback: Loopback,
    access: Access,
    groups: Groups,
}

struct Cast {
    /// By rail, and `None` for those on other stages. They drop first, so that no buffer goes back
    /// to its owner before the fabrics have closed.
    rails: Vec<Option<Rail>>,
    hub: Option<Hub>,
}

/// Drive it with [`Actors::post`] and [`Actors::turn`].
pub(crate) struct Stage {
    cast: Cast,
    queue: VecDeque<Msg>,
    clock: Clock,
    journal: Journal,
    spares: Spares,
    deadline: Time,
    poll_by: Time,
    tunables: Cache<Arc<ArcSwap<Tunables>>, Arc<Tunables>>,
    log: Logger,
}

impl Stage {
    /// One stage with all of a device's actors, or if `apart`, the hub and then one for each rail.
    pub(crate) fn build(own: Identity, fabrics: Vec<Box<dyn Fabric>>, apart: bool, around: &Surroundings) -> Vec<Self> {
        let count = fabrics.len();
        let empty = |_| Self {
            cast: Cast { rails: (0..count).map(|_| None).collect(), hub: None },
            queue: VecDeque::new(),
            clock: Clock::default(),
            journal: Journal::default(),
            spares: Spares::default(),
            deadline: Time::NEVER,
            poll_by: Time::default(),
            tunables: Cache::new(around.tunables.clone()),
            log: around.log.clone(),
        };
        let mut stages: Vec<_> = (0..=if apart { count } else { 0 }).map(empty).collect();
        stages[0].cast.hub = Some(Hub {
            device: Device::new(own),
            scheduler: Scheduler::default(),
            streams: Vec::new(),
            loopback: Loopback::new(count),
            access: Access::default(),
            groups: Groups::default(),
        });
        stages[0].post(Msg::Device(DeviceMsg::Serve(ACCESS_LISTENER, Service::Access)));
        for (id, fabric) in RailId::first(count).zip(fabrics) {
            stages[if apart { 1 + id.index() } else { 0 }].cast.rails[id.index()] =
                Some(Rail::new(id, fabric, apart || count == 1));
        }
        stages
    }
}

impl Actors for Stage {
    type Msg = Msg;

    #[inline]
    fn post(&mut self, msg: Msg) {
        self.queue.push_back(msg);
    }

    fn turn(&mut self, elapsed: Duration, elsewhere: &mut dyn FnMut(usize, Msg)) -> bool {
        let now = self.clock.advance(elapsed, self.deadline);
        self.journal.elapsed = elapsed;
        let (outbox, journal, spares) = (&mut self.queue, &mut self.journal, &mut self.spares);
        let cx = &mut Context { now, tunables: self.tunables.load(), log: &self.log, outbox, journal, spares };
        // What the caller has posted leaves before the rails are read, which takes system calls. It
        // may well be all that the caller waits for, so the rails can wait for the next turn.
        let mut busy = !cx.outbox.is_empty() && self.cast.settle(cx, elsewhere);
        if !busy || now >= self.poll_by {
            self.poll_by = now + POLL_DELAY_MAX;
            self.cast.rails.iter_mut().flatten().for_each(|rail| rail.poll(cx));
            busy |= !cx.outbox.is_empty() && self.cast.settle(cx, elsewhere);
        }
        // Timers come last, so that they judge no silence while its answer lies unread.
        self.deadline = self.cast.deadline();
        if let Some(hub) = self.cast.hub.as_mut().filter(|_| self.deadline <= now) {
            hub.device.on_time(cx);
            hub.scheduler.on_time(cx);
            hub.loopback.on_time(cx);
            self.cast.settle(cx, elsewhere);
            self.deadline = self.cast.deadline();
        }
        busy
    }

    fn wait_fds(&self) -> Vec<Option<RawFd>> {
        self.cast.rails.iter().flatten().map(Rail::wait_fd).collect()
    }

    fn rest(&mut self) -> Rest {
        if !self.queue.is_empty() || !self.cast.rails.iter_mut().flatten().all(Rail::may_sleep) {
            Rest::Busy
        } else if self.deadline == Time::NEVER {
            Rest::UntilWoken
        } else {
            Rest::For(self.deadline.since(self.clock.now()))
        }
    }

    fn halt(&mut self) {
        self.cast.rails.clear();
    }
}

impl Cast {
    fn deadline(&self) -> Time {
        let hub = self.hub.as_ref().map_or(Time::NEVER, |hub| {
            hub.device.deadline().min(hub.scheduler.deadline()).min(hub.loopback.deadline())
        });
        self.rails.iter().flatten().map(Rail::deadline).fold(hub, Time::min)
    }

    /// Runs until no actor has anything left to say. Returns whether any message was handled.
    fn settle(&mut self, cx: &mut Context<'_>, elsewhere: &mut dyn FnMut(usize, Msg)) -> bool {
        let mut busy = false;
        loop {
            while let Some(msg) = cx.outbox.pop_front() {
                self.deliver(msg, cx, elsewhere);
                busy = true;
            }
            if let Some(hub) = &mut self.hub {
                if hub.scheduler.has_ready() {
                    hub.scheduler.dispatch(cx);
                }
                if cx.outbox.is_empty() && hub.device.has_output() {
                    hub.device.flush(cx);
                }
            }
            if cx.outbox.is_empty() {
                return busy;
            }
        }
    }

    #[inline(always)]
    fn deliver(&mut self, msg: Msg, cx: &mut Context<'_>, elsewhere: &mut dyn FnMut(usize, Msg)) {
        match msg {
            Msg::Rail(id, msg) => match &mut self.rails[id.index()] {
                Some(rail) => rail.handle(msg, cx),
                None => elsewhere(1 + id.index(), Msg::Rail(id, msg)),
            },
            msg => match &mut self.hub {
                Some(hub) => hub.deliver(msg, cx),
                None => elsewhere(0, msg),
            },
        }
    }
}

impl Hub {
    /// Takes every message that is not for a rail.
    #[inline(always)]
    fn deliver(&mut self, msg: Msg, cx: &mut Context<'_>) {
        match msg {
            Msg::Rail(..) => unreachable!("rails are not in the hub"),
            // Every small message takes these two, and gains by passing the device's long `handle` by.
            Msg::Device(DeviceMsg::Packet(rail, header, body)) => self.device.take_packet(rail, header, body, cx),
            Msg::Device(DeviceMsg::Eager { to, floor, job }) => self.device.push_eager(to, floor, job, cx),
            Msg::Device(msg) => self.device.handle(msg, cx),
            Msg::Scheduler(msg) => self.scheduler.handle(msg, cx),
            Msg::Inspect(inspection) => self.inspect(inspection, cx),
            Msg::Loopback(msg) => self.loopback.handle(msg, cx),
            Msg::Group(msg) => self.groups.handle(msg, cx),
            Msg::Service(Service::Group(id), news) => self.groups.hear(id, news, cx),
            Msg::Access(msg) => self.access.handle(msg, cx),
            Msg::Service(Service::Access, news) => self.access.hear(news, cx),
            Msg::Stream(id, msg) => Stream::handle(self.stream(id), id, msg, cx),
            Msg::Sender(id, msg) => {
                if let Some(Some(Stream::Sender(sender))) = self.streams.get_mut(usize::from(id.0)) {
                    sender.handle(msg, cx);
                }
            }
            Msg::Receiver(id, msg) => {
                if let Some(Some(Stream::Receiver(receiver))) = self.streams.get_mut(usize::from(id.0)) {
                    receiver.handle(msg, cx);
                }
            }
        }
    }

    fn stream(&mut self, id: StreamId) -> &mut Option<Stream> {
        let at = usize::from(id.0);
        if at >= self.streams.len() {
            self.streams.resize_with(at + 1, || None);
        }
        &mut self.streams[at]
    }
}
