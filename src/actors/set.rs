//! The actors of one thread, and the order of their turn.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Cache};
use slog::Logger;

use crate::actors::context::{Context, Local};
use crate::actors::identity::Identity;
use crate::actors::message::{DeviceMsg, Msg, Service};
use crate::actors::rail::{Copies, Rail};
use crate::actors::router::Router;
use crate::actors::time::{Clock, Time};
use crate::config::Tunables;
use crate::executor::{Actors, Rest};
use crate::fabric::Fabric;
use crate::wire::ACCESS_LISTENER;

/// How long a stream of posted messages may keep the rails from being read.
const POLL_DELAY_MAX: Duration = Duration::from_micros(20);

/// What every actor set of a runtime shares.
#[derive(Clone)]
pub(crate) struct Surroundings {
    pub(crate) tunables: Arc<ArcSwap<Tunables>>,
    pub(crate) log: Logger,
}

struct Members {
    /// They drop first, so that no buffer goes back to its owner before the fabrics have closed.
    rails: Vec<Rail>,
    /// Only a device's first set has it. That has all of the rails or none, and each other set has one.
    router: Option<Router>,
}

/// Drive it with [`Actors::post`] and [`Actors::turn`].
pub(crate) struct ActorSet {
    members: Members,
    local: Local,
    own: Identity,
    clock: Clock,
    deadline: Time,
    poll_by: Time,
    tunables: Cache<Arc<ArcSwap<Tunables>>, Arc<Tunables>>,
    log: Logger,
}

impl ActorSet {
    /// One set with all of a device's actors, or if `apart`, one for each rail after one for the rest.
    pub(crate) fn build(
        own: &Identity,
        fabrics: Vec<Box<dyn Fabric>>,
        apart: bool,
        around: &Surroundings,
    ) -> Vec<Self> {
        let set = |rails, router| Self {
            members: Members { rails, router },
            local: Local::default(),
            own: own.clone(),
            clock: Clock::default(),
            deadline: Time::NEVER,
            poll_by: Time::default(),
            tunables: Cache::new(around.tunables.clone()),
            log: around.log.clone(),
        };
        let alone = apart || fabrics.len() == 1;
        let mut rails = own.rail_ids().zip(fabrics).map(|(id, fabric)| Rail::new(id, fabric, alone));
        let mut first = set(if apart { Vec::new() } else { rails.by_ref().collect() }, Some(Router::new(own)));
        first.post(Msg::Device(DeviceMsg::Serve(ACCESS_LISTENER, Service::Access)));
        [first].into_iter().chain(rails.map(|rail| set(vec![rail], None))).collect()
    }
}

impl Actors for ActorSet {
    type Msg = Msg;

    #[inline]
    fn post(&mut self, msg: Msg) {
        self.local.outbox.push_back(msg);
    }

    #[inline]
    fn turn(&mut self, elapsed: Duration, elsewhere: &mut dyn FnMut(usize, Msg)) -> bool {
        let now = self.clock.advance(elapsed, self.deadline);
        self.local.journal.elapsed = elapsed;
        let cx = &mut Context {
            now,
            own: &self.own,
            tunables: self.tunables.load(),
            log: &self.log,
            local: &mut self.local,
        };
        // What the caller has posted leaves before the rails are read, which takes system calls. It
        // may well be all that the caller waits for, so the rails can wait for the next turn.
        let mut busy = self.members.settle_if_needed(cx, elsewhere);
        if !busy || now >= self.poll_by {
            self.poll_by = now + POLL_DELAY_MAX;
            self.members.poll(cx);
            busy |= self.members.settle_if_needed(cx, elsewhere);
        }
        // Timers come last, so that they judge no silence while its answer lies unread.
        self.deadline = self.members.deadline();
        if let Some(router) = self.members.router.as_mut().filter(|_| self.deadline <= now) {
            router.on_time(cx);
            self.members.settle(cx, elsewhere);
            self.deadline = self.members.deadline();
        }
        busy
    }

    fn wait_fds(&self) -> Vec<Option<RawFd>> {
        self.members.rails.iter().map(Rail::wait_fd).collect()
    }

    fn rest(&mut self) -> Rest {
        if !self.local.outbox.is_empty() || !self.members.rails.iter_mut().all(Rail::may_sleep) {
            Rest::Busy
        } else if self.deadline == Time::NEVER {
            Rest::UntilWoken
        } else {
            Rest::For(self.deadline.since(self.clock.now()))
        }
    }

    fn halt(&mut self) {
        self.members.rails.clear();
    }
}

impl Members {
    #[inline]
    fn deadline(&self) -> Time {
        self.rails
            .iter()
            .map(Rail::deadline)
            .fold(self.router.as_ref().map_or(Time::NEVER, Router::deadline), Time::min)
    }

    #[inline]
    fn poll(&mut self, cx: &mut Context<'_>) {
        match &mut self.router {
            Some(router) => self.rails.iter_mut().for_each(|rail| rail.poll(router, cx)),
            None => self.rails.iter_mut().for_each(|rail| rail.poll(&mut Copies, cx)),
        }
    }

    /// Returns whether there was anything to do.
    #[inline]
    fn settle_if_needed(&mut self, cx: &mut Context<'_>, elsewhere: &mut dyn FnMut(usize, Msg)) -> bool {
        let needed = !cx.local.outbox.is_empty()
            || !cx.local.to_rails.is_empty()
            || cx.local.sessions.has_touched()
            || self.router.as_ref().is_some_and(Router::has_work);
        if needed {
            self.settle(cx, elsewhere);
        }
        needed
    }

    /// Runs until no actor has anything left to say.
    fn settle(&mut self, cx: &mut Context<'_>, elsewhere: &mut dyn FnMut(usize, Msg)) {
        let Some(router) = &mut self.router else {
            while let Some(msg) = cx.local.outbox.pop_front() {
                match msg {
                    Msg::Rail(_, msg) => self.rails[0].handle(msg, cx),
                    msg => elsewhere(0, msg),
                }
            }
            return;
        };
        loop {
            router.run(cx);
            // Stripes leave first, and whatever the rails answer can still share the packets.
            if cx.local.to_rails.is_empty() {
                router.flush(cx);
            }
            if cx.local.to_rails.is_empty() {
                return;
            }
            while let Some((id, msg)) = cx.local.to_rails.pop_front() {
                match self.rails.get_mut(id.index()) {
                    Some(rail) => rail.handle(msg, cx),
                    None => elsewhere(1 + id.index(), Msg::Rail(id, msg)),
                }
            }
        }
    }
}
