//! Replacing a rail's endpoints: the only way to make a provider let go.

use std::time::Duration;

use slog::{debug, error, warn};

use super::Rail;
use crate::actors::context::Context;
use crate::actors::message::{DeviceMsg, Queue, Reopened};
use crate::actors::safeguard::Safeguard;
use crate::actors::time::Time;
use crate::fabric::{Endpoint, Fabric, Refusal};
use crate::wire::Epoch;

/// How long the stripes of a forgotten target may take to come back by themselves.
const GRACE: Duration = Duration::from_millis(20);
/// How long after that the stripes of other targets have to finish. Any that are cut off cost
/// their receivers a fence.
const DRAIN_MAX: Duration = Duration::from_millis(80);
/// Long enough for a connection to be made, and shorter than the back-off that it gets round.
const SPARE_LIFE_MIN: Duration = Duration::from_millis(1500);
/// Between attempts to open an endpoint, and between looks at one that is being opened.
const REOPEN_PAUSE: Duration = Duration::from_secs(1);
const OPENING_PAUSE: Duration = Duration::from_millis(1);

pub(super) struct Endpoints {
    pub(super) epoch: Epoch,
    /// Counted only where peers must know the outbound endpoint.
    pub(super) outbound_life: Epoch,
    /// Forgotten targets that still have operations posted, oldest first.
    pub(super) doomed: Vec<usize>,
    pub(super) deadline: Time,
    draining: bool,
    spare_opened: Option<Time>,
    /// When to try again to open the outbound and the inbound endpoint. Never, while they are open.
    outbound_retry: Time,
    inbound_retry: Time,
    /// It has warned that one of those two will not open.
    warned: bool,
}

impl Default for Endpoints {
    fn default() -> Self {
        let (epoch, outbound_life, doomed, draining, spare_opened, warned) = Default::default();
        let never = Time::NEVER;
        Self {
            epoch,
            outbound_life,
            doomed,
            deadline: never,
            draining,
            spare_opened,
            outbound_retry: never,
            inbound_retry: never,
            warned,
        }
    }
}

impl Endpoints {
    #[inline(always)]
    pub(super) fn need_tending(&self, now: Time) -> bool {
        !self.doomed.is_empty() || now >= self.deadline
    }

    pub(super) fn may_receive(&self) -> bool {
        self.inbound_retry == Time::NEVER
    }

    pub(super) fn may_send(&self) -> bool {
        !self.draining && self.outbound_retry == Time::NEVER
    }
}

impl<F: Fabric + ?Sized> Rail<F> {
    pub(super) fn tend_endpoints(&mut self, cx: &mut Context) {
        if !self.endpoints.need_tending(cx.now) {
            return;
        }
        if cx.now >= self.endpoints.inbound_retry {
            self.endpoints.inbound_retry = self.reopen(Endpoint::Inbound, cx);
            if self.endpoints.may_receive() {
                self.start_epoch(cx);
            }
        }
        if cx.now >= self.endpoints.outbound_retry {
            self.endpoints.outbound_retry = self.reopen(Endpoint::Outbound, cx);
        }
        let recall_at = self.recall_doomed(cx);
        self.endpoints.deadline = recall_at.min(self.endpoints.outbound_retry).min(self.endpoints.inbound_retry);
    }

    /// Takes back the operations of forgotten targets. Returns when it next needs to run.
    fn recall_doomed(&mut self, cx: &mut Context) -> Time {
        self.bury_finished();
        let oldest = self.endpoints.doomed.first().and_then(|&at| self.ledger.targets[at].doomed);
        let drain_from = oldest.map_or(Time::NEVER, |since| since + GRACE);
        self.endpoints.draining = cx.now >= drain_from;
        if !self.endpoints.draining {
            return drain_from;
        }
        let stuck: usize = self.endpoints.doomed.iter().map(|&at| self.ledger.targets[at].posted).sum();
        if stuck < self.ledger.posted && cx.now < drain_from + DRAIN_MAX {
            return drain_from + DRAIN_MAX;
        }
        debug!(cx.log, "replacing an outbound endpoint to take back {stuck} stripes");
        self.close(Endpoint::Outbound, cx);
        self.endpoints.outbound_retry = self.reopen(Endpoint::Outbound, cx);
        self.endpoints.draining = false;
        self.bury_finished();
        Time::NEVER
    }

    fn bury_finished(&mut self) {
        self.endpoints.doomed.retain(|&at| {
            let finished = self.ledger.targets[at].posted == 0;
            if finished {
                self.fabric.forget(self.ledger.targets.remove(at).destination);
            }
            !finished
        });
    }

    /// Everything that landed in the old epoch is reported before the new one is. If the new endpoint is not open
    /// yet, that epoch has no address, and another follows.
    pub(super) fn reset_inbound(&mut self, cx: &mut Context) {
        if Safeguard::Fence.is_on() {
            self.close(Endpoint::Inbound, cx);
            self.endpoints.inbound_retry = self.reopen(Endpoint::Inbound, cx);
        }
        self.endpoints.deadline = self.endpoints.deadline.min(self.endpoints.inbound_retry);
        self.start_epoch(cx);
    }

    fn start_epoch(&mut self, cx: &mut Context) {
        while let Some((_, owner)) = self.receives.pop_front() {
            self.ledger.fail(owner, cx);
        }
        self.endpoints.epoch.0 += 1;
        let keys = self.regions.iter().map(|&region| (region, self.fabric.key(region))).collect();
        let (rail, epoch, address) = (self.ledger.rail, self.endpoints.epoch, self.fabric.inbound_address());
        cx.tell_device(DeviceMsg::Reopened(Box::new(Reopened { rail, epoch, address, keys })));
    }

    pub(super) fn renew_spare(&mut self, cx: &mut Context) {
        if self.endpoints.spare_opened.take_if(|opened| cx.now.since(*opened) >= SPARE_LIFE_MIN).is_some() {
            self.close(Endpoint::Spare, cx);
        }
    }

    /// Does nothing if it is open.
    pub(super) fn open_spare(&mut self, now: Time) -> Result<(), Refusal> {
        if self.endpoints.spare_opened.is_none() {
            self.fabric.open(Endpoint::Spare)?;
            self.endpoints.spare_opened = Some(now);
        }
        Ok(())
    }

    fn close(&mut self, endpoint: Endpoint, cx: &mut Context) {
        // With no fence no buffer is safe, and the only honest thing left is to stop: even failing
        // the requests would hand their buffers back.
        let closed = self.fabric.close(endpoint, &mut self.ledger.reporter(&mut Queue, cx));
        if let Err(error) = closed {
            error!(
                cx.log,
                "aborting, because late data could corrupt memory: cannot close the {endpoint:?} endpoint: {error}"
            );
            std::process::abort();
        }
    }

    /// Returns when to try again.
    fn reopen(&mut self, endpoint: Endpoint, cx: &mut Context) -> Time {
        self.endpoints.warned &= self.endpoints.outbound_retry.min(self.endpoints.inbound_retry) != Time::NEVER;
        match self.fabric.open(endpoint) {
            Ok(()) if endpoint == Endpoint::Outbound => {
                self.introduce(cx);
                self.backed_up.iter().for_each(|&at| self.ledger.targets[at].retry.reset());
                Time::NEVER
            }
            Ok(()) => Time::NEVER,
            Err(Refusal::Again) => cx.now + OPENING_PAUSE,
            Err(Refusal::Failed(error)) => {
                if !std::mem::replace(&mut self.endpoints.warned, true) {
                    warn!(cx.log, "a rail is out of use until its {endpoint:?} endpoint can be opened again: {error}");
                }
                cx.now + REOPEN_PAUSE
            }
        }
    }
}
