//! The actors of one thread, and the order of their turn.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Cache};
use slog::Logger;

use crate::actors::context::Context;
use crate::actors::identity::Identity;
use crate::actors::message::{DeviceMsg, Job, Loan, Msg, Pattern, Queue, Service};
use crate::actors::rail::Rail;
use crate::actors::router::Router;
use crate::actors::time::{Clock, Glances, Time};
use crate::config::Tunables;
use crate::executor::{Actors, Rest};
use crate::fabric::Fabric;
use crate::fabric::shared::Broker;
use crate::hint::{expected, likely};
use crate::memory::SliceRef;
use crate::wire::{ACCESS_LISTENER, Envelope, PUT_LISTENER, RETURN_LISTENER, StreamId, Tag};

/// How long a stream of posted messages may keep the rails from being read.
const POLL_DELAY_MAX: Duration = Duration::from_micros(20);

/// What every actor set of a runtime shares.
#[derive(Clone)]
pub(crate) struct Surroundings {
    pub(crate) tunables: Arc<ArcSwap<Tunables>>,
    pub(crate) log: Logger,
}

/// Drive it with [`Actors::post`] and [`Actors::turn`].
pub(crate) struct ActorSet<F: ?Sized> {
    /// They drop first, so that no buffer goes back to its owner before the fabrics have closed.
    rails: Vec<Rail<F>>,
    /// Only a device's first set has it. That has all of the rails or none, and each other set has one.
    router: Option<Box<Router>>,
    cx: Context,
    clock: Clock,
    glances: Glances,
    /// The last glance has found events, and no turn has come since.
    has_events: bool,
    /// The same for the channels alone.
    has_records: bool,
    /// Where a glance begins.
    next_rail: usize,
    /// It has not rested since its last turn, so the context's time is recent. Traces need a better one.
    takes_calls: bool,
    poll_by: Time,
    tunables: Cache<Arc<ArcSwap<Tunables>>, Arc<Tunables>>,
    /// Those of which the context has a copy.
    tunables_seen: Arc<Tunables>,
}

impl<F: Fabric + ?Sized> ActorSet<F> {
    /// One set with all of a device's actors, or if `apart`, one for each rail after one for the rest.
    pub(crate) fn build(
        own: &Identity,
        fabrics: Vec<Box<F>>,
        broker: Option<Broker>,
        apart: bool,
        around: &Surroundings,
    ) -> Vec<Self> {
        let tunables = around.tunables.load_full();
        let set = |rails, router| Self {
            rails,
            router,
            cx: Context::new(own.clone(), *tunables, around.log.clone()),
            clock: Clock::default(),
            glances: Glances::default(),
            has_events: false,
            has_records: false,
            next_rail: 0,
            takes_calls: false,
            poll_by: Time::default(),
            tunables: Cache::new(around.tunables.clone()),
            tunables_seen: tunables.clone(),
        };
        let alone = apart || fabrics.len() == 1;
        let mut rails = own.rail_ids().zip(fabrics).map(|(id, fabric)| Rail::new(id, fabric, alone));
        let mut first =
            set(if apart { Vec::new() } else { rails.by_ref().collect() }, Some(Box::new(Router::new(own, broker))));
        first.post(Msg::Device(DeviceMsg::Serve(ACCESS_LISTENER, Service::Target)));
        first.post(Msg::Device(DeviceMsg::Serve(RETURN_LISTENER, Service::Initiator)));
        first.post(Msg::Device(DeviceMsg::Serve(PUT_LISTENER, Service::PutSink)));
        [first].into_iter().chain(rails.map(|rail| set(vec![rail], None))).collect()
    }

    /// Whoever changes them sends a `Wake`. Timers look too, for a device that was still opening then.
    #[inline(never)]
    fn follow_tunables(&mut self) {
        let latest = self.tunables.load();
        if !Arc::ptr_eq(latest, &self.tunables_seen) {
            self.cx.set_tunables(**latest);
            self.tunables_seen = latest.clone();
        }
    }

    fn deadline(&self) -> Time {
        let router = self.router.as_deref().map_or(Time::NEVER, Router::deadline);
        self.rails.iter().map(Rail::deadline).fold(router, Time::min)
    }

    #[inline(never)]
    fn run_timers(&mut self, elsewhere: &mut dyn FnMut(usize, Msg)) {
        self.follow_tunables();
        self.router.iter_mut().for_each(|router| router.on_time(&mut self.cx));
        self.settle(elsewhere);
        self.cx.deadline = self.deadline();
    }

    #[inline(always)]
    fn has_work(&self) -> bool {
        let queued = self.cx.outbox.len() + self.cx.to_rails.messages.len();
        queued + self.router.as_deref().map_or(0, Router::work) > 0 || self.cx.sessions.has_touched()
    }

    /// Returns whether there was anything to do.
    #[inline(always)]
    fn settle_if_needed(&mut self, elsewhere: &mut dyn FnMut(usize, Msg)) -> bool {
        let needed = self.has_work();
        if needed {
            self.settle(elsewhere);
        }
        needed
    }

    /// Channels come first, since a look at them costs no system call. Spread packets take the rails in turn, so the
    /// next is expected on the rail after that of the last.
    #[inline(never)]
    fn glance_at_all(&mut self) -> bool {
        let Self { rails, router, cx, .. } = self;
        self.has_records = cx.has_neighbours && router.as_ref().is_some_and(|it| it.neighbours.has_events(cx));
        if self.has_records {
            return true;
        }
        let (first, mut has_events) = (self.next_rail.min(rails.len()), false);
        for index in (first..rails.len()).chain(0..first) {
            let is_passed_over = has_events && rails[index].pass_over(cx);
            if !is_passed_over && rails[index].glance() && !has_events {
                (has_events, self.next_rail) = (true, index + 1);
            }
        }
        has_events
    }

    #[inline(never)]
    fn poll_all(&mut self, after_glance: bool) {
        let Self { rails, router, cx, .. } = self;
        let Some(router) = router else {
            return rails.iter_mut().for_each(|rail| rail.poll(after_glance, &mut Queue, cx));
        };
        for rail in rails.iter_mut() {
            rail.poll(after_glance, &mut **router, cx);
        }
        if cx.has_neighbours {
            rails.iter_mut().for_each(Rail::share_thread_with_channels);
            router.poll_channels(cx);
        }
    }

    /// Runs until no actor has anything left to say.
    #[inline(never)]
    fn settle(&mut self, elsewhere: &mut dyn FnMut(usize, Msg)) {
        let Self { rails, router, cx, .. } = self;
        let Some(router) = router else {
            while let Some(msg) = cx.outbox.pop_front() {
                match msg {
                    Msg::Rail(_, msg) => rails[0].handle(msg, cx),
                    msg => elsewhere(0, msg),
                }
            }
            return;
        };
        loop {
            router.run(rails, cx);
            // Stripes leave first, and whatever the rails answer can still share the packets.
            if cx.to_rails.messages.is_empty() {
                router.flush(rails, cx);
                router.start_lingers(cx);
            }
            if cx.to_rails.messages.is_empty() && cx.outbox.is_empty() && !cx.sessions.has_touched() {
                return;
            }
            while let Some((id, msg)) = cx.to_rails.messages.pop_front() {
                match rails.get_mut(id.index()) {
                    Some(rail) => rail.handle(msg, cx),
                    None => elsewhere(1 + id.index(), Msg::Rail(id, msg)),
                }
            }
        }
    }
}

/// What a caller may do in place of posting a message, while the set [takes calls](Actors::takes_calls).
/// It has the router and the rails. A job is made only once it has a place, and not at all if its stream is gone.
impl<F: Fabric + ?Sized> ActorSet<F> {
    /// Sends a message that can complete at once, and so needs no request. Returns how much of it fits its receive.
    #[inline(always)]
    pub(crate) fn send_small(&mut self, stream: StreamId, tag: Tag, bytes: SliceRef) -> Option<usize> {
        let fitted =
            expected(self.router.as_mut())?.send_small(stream, tag, bytes, Some(&mut self.rails), &mut self.cx)?;
        self.flush();
        Some(fitted)
    }

    /// The same for a tagged message in `group`.
    #[inline(never)]
    pub(crate) fn send_tagged(&mut self, group: u32, to: u32, envelope: Envelope, bytes: SliceRef) -> Option<()> {
        self.router
            .as_mut()?
            .send_tagged(group, to, envelope, bytes, Some(&mut self.rails), &mut self.cx)
            .then(|| self.flush())
    }

    /// `SenderMsg::Send`, for a message that is too long to be copied.
    #[inline(always)]
    pub(crate) fn send(&mut self, stream: StreamId, job: impl FnOnce() -> Job) {
        self.glances.end();
        if let Some(router) = expected(self.router.as_mut()) {
            router.send(stream, job, &mut self.cx);
        }
    }

    /// `ReceiverMsg::Receive`.
    #[inline(always)]
    pub(crate) fn receive(&mut self, stream: StreamId, job: impl FnOnce() -> Job) {
        self.glances.end();
        if let Some(router) = expected(self.router.as_mut())
            && router.receive(stream, job, &mut self.cx)
        {
            self.answer_now();
        }
    }

    /// `Call::Receive`.
    #[inline(always)]
    pub(crate) fn receive_tagged(&mut self, group: u32, pattern: Pattern, loan: impl FnOnce() -> Loan) {
        if self.router.as_mut().is_some_and(|router| router.receive_tagged(group, pattern, loan, &mut self.cx)) {
            self.answer_now();
        } else if self.has_work() {
            self.glances.end();
        }
    }

    /// The caller of a receive that is complete may not come back, and its sender may be waiting for an answer.
    #[inline(never)]
    fn answer_now(&mut self) {
        self.settle_if_needed(&mut |_, _| unreachable!("the set has the rails"));
    }

    /// The caller of a send that is complete may not come back, so its packet leaves now.
    #[inline(always)]
    fn flush(&mut self) {
        if self.cx.sessions.has_touched() {
            self.flush_touched();
        }
    }

    #[inline(never)]
    fn flush_touched(&mut self) {
        if let Some(router) = &mut self.router {
            router.flush(&mut self.rails, &mut self.cx);
        }
        if !self.cx.to_rails.messages.is_empty() {
            self.settle(&mut |_, _| unreachable!("the set has the rails"));
            self.glances.end();
        }
    }
}

impl<F: Fabric + ?Sized> Actors for ActorSet<F> {
    type Msg = Msg;

    #[inline(always)]
    fn post(&mut self, msg: Msg) {
        if matches!(msg, Msg::Wake) {
            self.follow_tunables();
        }
        self.cx.outbox.push_back(msg);
        self.glances.end();
    }

    #[inline(always)]
    fn takes_calls(&self) -> bool {
        debug_assert!(!self.takes_calls || self.cx.to_rails.messages.is_empty(), "a turn leaves the rails no messages");
        likely(self.takes_calls) && likely(self.cx.outbox.is_empty())
    }

    #[inline(always)]
    fn glance(&mut self) -> bool {
        if !self.glances.take_one() {
            self.has_records = false;
            return true;
        }
        let has_events = match &mut self.rails[..] {
            [rail] if rail.is_alone() => rail.has_events(),
            _ => self.glance_at_all(),
        };
        if has_events {
            self.has_events = true;
        }
        has_events
    }

    #[inline(always)]
    fn turn_briefly(&mut self) -> bool {
        let Some(router) = (self.has_records && self.takes_calls).then_some(&mut self.router).and_then(Option::as_mut)
        else {
            return false;
        };
        (self.has_records, self.has_events) = (false, false);
        router.poll_channels(&mut self.cx);
        self.settle_if_needed(&mut |_, _| unreachable!("the set has the rails"));
        true
    }

    #[inline(always)]
    fn turn(&mut self, elapsed: u64, elsewhere: &mut dyn FnMut(usize, Msg)) -> bool {
        let (last, after_glance) = (self.cx.now, std::mem::take(&mut self.has_events));
        let now = self.clock.advance(elapsed, last, self.cx.deadline);
        (self.cx.now, self.cx.journal.elapsed) = (now, elapsed);
        // What the caller has posted leaves before the rails are read, which takes system calls. It
        // may well be all that the caller waits for, so the rails can wait for the next turn.
        let mut busy = !after_glance && self.settle_if_needed(elsewhere);
        if !busy || now >= self.poll_by {
            self.poll_by = now.soon(POLL_DELAY_MAX);
            match (&mut self.rails[..], &mut self.router) {
                ([rail], Some(router)) if rail.is_alone() && !self.cx.has_neighbours => {
                    rail.poll_now(&mut **router, &mut self.cx);
                }
                _ => self.poll_all(after_glance),
            }
            busy |= self.settle_if_needed(elsewhere) | std::mem::take(&mut self.cx.heard);
        }
        debug_assert!(self.cx.deadline <= self.deadline(), "an actor has set a timer without `wake_at`");
        // Timers come last, so that they judge no silence while its answer lies unread.
        if self.cx.deadline <= now {
            self.run_timers(elsewhere);
        }
        self.glances.restart(last, now, self.cx.deadline);
        if self.cx.has_put_off_poll {
            self.cx.has_put_off_poll = false;
            self.glances.end();
        }
        self.takes_calls = !self.cx.journal.is_tracing();
        busy
    }

    fn is_awaited(&self) -> bool {
        self.has_work() || self.router.as_ref().is_some_and(|it| it.is_awaited(&self.cx))
    }

    fn wait_fds(&self) -> Vec<Option<RawFd>> {
        let channels = self.router.as_ref().and_then(|router| router.neighbours.wait_fd());
        self.rails.iter().map(Rail::wait_fd).chain(channels.map(Some)).collect()
    }

    fn rest(&mut self) -> Rest {
        let Self { rails, router, cx, .. } = self;
        let channels_rest = |router: &mut Box<Router>| !cx.has_neighbours || router.neighbours.may_sleep(cx);
        if !cx.outbox.is_empty() || !rails.iter_mut().all(Rail::may_sleep) || !router.iter_mut().all(channels_rest) {
            return Rest::Busy;
        }
        self.takes_calls = false;
        self.glances.end();
        self.cx.deadline = self.deadline();
        match self.cx.deadline {
            Time::NEVER => Rest::UntilWoken,
            deadline => Rest::For(deadline.since(self.cx.now)),
        }
    }

    fn refuse_calls(&mut self) {
        self.takes_calls = false;
    }

    fn halt(&mut self) {
        self.refuse_calls();
        self.rails.clear();
    }
}
