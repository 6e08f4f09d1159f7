//! The loop of a seat's own thread: spin while there is work, and sleep when there is none.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use super::{Actors, Rest, Shared};
use crate::platform::Core;

/// How long a thread with a core of its own spins after its last work. Waking costs about 17 µs.
const SPIN: Duration = Duration::from_micros(500);
/// How often it yields meanwhile. A yield takes longer than a message between two cores.
const YIELD_PAUSE: Duration = Duration::from_micros(20);
/// How often the thread of a borrowed seat looks whether callers are still coming.
const STAND_BACK: Duration = Duration::from_millis(1);
/// Each look interrupts a caller that computes. So while none finds a request waiting, the pause doubles up to this.
const STAND_BACK_MAX: Duration = Duration::from_millis(8);
/// Callers who take fewer turns than this in that time would starve the rails.
const VISITS_MIN: u64 = 4;
/// A yield that takes this long, with no caller coming meanwhile, has given the core to other work. Each such yield
/// costs a time slice, so the thread of a borrowed seat then makes none for a while.
const YIELD_WASTED: Duration = Duration::from_micros(500);
const YIELD_RESPITE: Duration = Duration::from_millis(200);
/// With a rail that has no descriptor, a sleep is this share of the idle time so far, up to a limit.
const BLIND_SHARE: u32 = 8;
/// That limit while a request may be waiting, and when none is.
const BLIND_SLEEP_WAITING_MAX: Duration = Duration::from_micros(500);
const BLIND_SLEEP_MAX: Duration = Duration::from_millis(10);
/// While a request waits, its peer is pinged on every rail at least each second. A longer lull means that none does.
const NOTHING_WAITS_AFTER: Duration = Duration::from_millis(1500);

struct Worker<'a, A: Actors> {
    shared: &'a Shared<A>,
    index: usize,
    fds: Vec<RawFd>,
    blind: bool,
    visits_seen: u64,
    stand_back: Duration,
    worked_at: Instant,
    /// `None` if it may share its core, and so yields at every chance.
    yield_at: Option<Instant>,
    keeps_core_until: Instant,
}

pub(super) fn run<A: Actors>(shared: &Shared<A>, index: usize, core: &Core) {
    /// Whatever ends the loop, the other threads stop too and the requests fail.
    struct Leave<'a, A: Actors>(&'a Shared<A>);
    impl<A: Actors> Drop for Leave<'_, A> {
        fn drop(&mut self) {
            self.0.request_stop();
            self.0.leave();
        }
    }
    let _leave = Leave(shared);

    super::process::block_signals();
    let yield_at = core.enter().then(Instant::now);
    let sources = shared.seat(index).occupant.lock().as_ref().map(|it| it.actors.wait_fds()).unwrap_or_default();
    let (fds, blind) = (sources.iter().flatten().copied().collect(), sources.contains(&None));
    let now = Instant::now();
    let mut worker = Worker {
        shared,
        index,
        fds,
        blind,
        visits_seen: 0,
        stand_back: STAND_BACK,
        worked_at: now,
        yield_at,
        keeps_core_until: now,
    };
    while !shared.stopping.load(Ordering::SeqCst) {
        worker.step();
    }
}

impl<A: Actors> Worker<'_, A> {
    fn step(&mut self) {
        let (shared, seat) = (self.shared, self.shared.seat(self.index));
        let visits = shared.visits.load(Ordering::Relaxed);
        let callers_active = visits - std::mem::replace(&mut self.visits_seen, visits) >= VISITS_MIN;
        let mut occupant = match shared.borrowable {
            true if shared.handed_over.swap(false, Ordering::SeqCst) => seat.occupant.lock(),
            true => match (!callers_active).then(|| seat.occupant.try_lock()).flatten() {
                Some(occupant) => occupant,
                None => return self.stand_back(),
            },
            false => seat.occupant.lock(),
        };
        if occupant.as_mut().is_some_and(|occupant| shared.turn_for_thread(seat, occupant)) {
            self.worked_at = Instant::now();
            drop(occupant);
            if shared.borrowable {
                self.yield_to_callers(self.worked_at);
            }
            return;
        }
        let now = Instant::now();
        let idle = now - self.worked_at;
        let spin = if shared.borrowable { Duration::ZERO } else { SPIN };
        let rest = occupant.as_mut().filter(|_| idle >= spin).map_or(Rest::Busy, |it| it.actors.rest());
        if rest != Rest::Busy {
            seat.mailbox.wakeup.announce();
        }
        drop(occupant);

        let blind_limit = self.blind.then(|| blind_sleep(idle));
        let limit = match rest {
            Rest::Busy => return self.pause(now),
            Rest::For(limit) => Some(blind_limit.map_or(limit, |blind| blind.min(limit))),
            Rest::UntilWoken => blind_limit,
        };
        let has_work = || !seat.mailbox.is_empty();
        // SAFETY: the rails own these descriptors, and are dropped only after this thread has left.
        seat.mailbox.wakeup.sleep_unless(has_work, |notifier| unsafe { notifier.wait(&self.fds, limit) });
    }

    /// Two threads that spin on one core without yielding take 8 ms to exchange a message.
    fn pause(&mut self, now: Instant) {
        if self.shared.borrowable {
            self.yield_to_callers(now);
        } else if self.yield_at.is_none_or(|at| now >= at) {
            thread::yield_now();
            self.yield_at = self.yield_at.map(|_| now + YIELD_PAUSE);
        }
    }

    /// A caller on this core has to run to see what a turn did.
    fn yield_to_callers(&mut self, now: Instant) {
        if now >= self.keeps_core_until {
            let visits = self.shared.visits.load(Ordering::Relaxed);
            thread::yield_now();
            if now.elapsed() >= YIELD_WASTED && self.shared.visits.load(Ordering::Relaxed) == visits {
                self.keeps_core_until = now + YIELD_RESPITE;
            }
        }
    }

    fn stand_back(&mut self) {
        let seat = self.shared.seat(self.index);
        if let Some(occupant) = self.shared.callers_compute.then(|| seat.occupant.try_lock()).flatten() {
            let is_awaited = seat.mailbox.has_mail() || occupant.as_ref().is_some_and(|it| it.actors.is_awaited());
            self.stand_back = if is_awaited { STAND_BACK } else { STAND_BACK_MAX.min(2 * self.stand_back) };
        }
        // SAFETY: there are no other descriptors.
        unsafe { seat.mailbox.wakeup.notifier.wait(&[], Some(self.stand_back)) };
        self.worked_at = Instant::now();
    }
}

/// How long to sleep, after being `idle` so long, when an event might not end the sleep.
fn blind_sleep(idle: Duration) -> Duration {
    (idle / BLIND_SHARE).min(if idle < NOTHING_WAITS_AFTER { BLIND_SLEEP_WAITING_MAX } else { BLIND_SLEEP_MAX })
}

#[cfg(all(test, not(multirail_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_rail_with_no_descriptor_is_polled_often_for_as_long_as_pings_come() {
        let sleeps = [1, 100, 1000, 5000].map(|idle| blind_sleep(Duration::from_millis(idle)).as_micros());
        assert_eq!(sleeps, [125, 500, 500, 10_000]);
    }
}
