//! Drives both ends from one thread, so that neither polls while the other works.

use std::time::{Duration, SystemTime};

use crate::watchdog::Watchdog;
use crate::{Result, callgrind, clock};

/// What one visit to an end takes on a real processor, roughly.
pub(crate) const VISIT: Duration = Duration::from_micros(1);
/// After a step in which nothing completed the ends may be waiting for a timer, and polling for it is not their cost.
const LULL: Duration = Duration::from_micros(10);
const LULLS_MAX: u32 = 500;
/// Enough for the devices' threads to see that a caller is at work, and to stand back.
const FREE_MESSAGES: u32 = 64;
/// In real time. By then each of those threads has woken, and has read the clock.
const CATCH_TIME: Duration = Duration::from_millis(200);
const ATTEMPTS_MAX: usize = 50;
const STALLED: &str = "the traffic stalls, as if it needed a thread other than the caller's";

/// Traffic that goes on for as long as it is stepped.
pub(crate) trait Workload {
    /// Visits each end once. Returns how many messages arrived.
    fn step(&mut self, tests: &mut Tests) -> Result<u32>;

    /// The counted steps come next.
    fn warmed_up(&mut self) -> Result<()> {
        Ok(())
    }
}

/// How the tests of requests came out.
#[derive(Default)]
pub(crate) struct Tests {
    done: u64,
    idle: u64,
}

impl Tests {
    pub(crate) fn note<T>(&mut self, outcome: Option<T>) -> Option<T> {
        *if outcome.is_some() { &mut self.done } else { &mut self.idle } += 1;
        outcome
    }
}

/// Counts `messages` messages, after `warm_up` that make connections and fill pools. Gives the tests that said "not yet".
pub(crate) fn count(workload: &mut impl Workload, warm_up: u32, messages: u32, watchdog: &Watchdog) -> Result<u64> {
    watchdog.begin("moving messages");
    clock::held(|| {
        // A thread that is detained in the middle of a turn stalls the traffic. Then it is let go, and caught again.
        for attempt in 1.. {
            clock::detain_others(false);
            while run(workload, FREE_MESSAGES, watchdog)?.is_none() {}
            clock::detain_others(true);
            let (start, mut flowing) = (SystemTime::now(), run(workload, warm_up, watchdog)?.is_some());
            while flowing && start.elapsed().is_ok_and(|time| time < CATCH_TIME) {
                flowing = run(workload, FREE_MESSAGES, watchdog)?.is_some();
            }
            if flowing {
                break;
            } else if attempt == ATTEMPTS_MAX {
                return Err(STALLED.into());
            }
        }
        workload.warmed_up()?;
        let idle_tests = callgrind::counted(|| run(workload, messages, watchdog))?;
        idle_tests.ok_or_else(|| STALLED.into())
    })
}

/// `None` is a stall. Not inlined, because callgrind follows only the calls that begin after it has started.
#[inline(never)]
fn run(workload: &mut impl Workload, messages: u32, watchdog: &Watchdog) -> Result<Option<u64>> {
    let (mut arrived, mut lulls, mut tests) = (0, 0, Tests::default());
    while arrived < messages && lulls < LULLS_MAX {
        let (done, more) = (tests.done, workload.step(&mut tests)?);
        arrived += more;
        if tests.done == done && more == 0 {
            clock::advance(LULL);
            lulls += 1;
        } else {
            watchdog.moved();
            lulls = 0;
        }
    }
    Ok((arrived >= messages).then_some(tests.idle))
}
