//! In steady state the data path allocates nothing and logs nothing, on any thread.
//!
//! The NCCL table is linked in, so that it uses this program's allocator, and connects to itself over loopback on real
//! libfabric. What libfabric takes from `malloc` is not counted.

mod counter;
mod table;
mod traffic;

use std::process::Command;
use std::time::{Duration, Instant};

use crate::traffic::Traffic;

const CHILD: &str = "MULTIRAIL_TEST_ALLOCATIONS";
/// The first stretch is long enough for pings, flush timers and housekeeping to come round.
const ROUNDS_MIN: usize = 24;
const TIME_MIN: Duration = Duration::from_millis(500);
const STRETCHES_MAX: usize = 6;
/// More allocations than it takes to fill the pools.
const RECORD_MAX: usize = 1000;

/// Pools grow to the most that was ever in flight, and a busy machine can set a new record late. So traffic goes on
/// until a stretch is clean. Each is as long as all before it, so that nothing passes by growing ever more rarely.
fn steady_state_is_reached() {
    let (mut traffic, start) = (Traffic::connect(), Instant::now());
    let mut rounds = 0;
    let warm_up = counter::during(false, || {
        while rounds < ROUNDS_MIN || start.elapsed() < TIME_MIN {
            traffic.round();
            rounds += 1;
        }
    });
    assert!(warm_up.allocations > 0, "filling the pools was not counted, so the counter is broken");
    assert!(counter::lines_logged() > 0, "opening the device logged nothing, so the logger is broken");
    for _ in 0..STRETCHES_MAX {
        let count = counter::during(false, || (0..rounds).for_each(|_| traffic.round()));
        if count.allocations == 0 && count.lines == 0 {
            return;
        }
        eprintln!("{rounds} rounds: {count:?}");
        // This only saves time: one record can double a pool, but none explains this many.
        if count.allocations.max(count.lines) > rounds.max(RECORD_MAX) {
            break;
        }
        rounds *= 2;
    }
    counter::during(true, || (0..rounds.min(200)).for_each(|_| traffic.round()));
    panic!("no stretch was free of allocations and log lines. Further rounds allocated at:\n{}", counter::sites());
}

/// The plugin reads its settings once, so each test runs again as a process of its own.
fn with_settings(test: &str, protocol: &str, placement: &str) {
    if std::env::var_os(CHILD).is_some() {
        return steady_state_is_reached();
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture", "--test-threads=1"]).env(CHILD, "1");
    command.envs([("MULTIRAIL_PROTOCOL", protocol), ("MULTIRAIL_PLACEMENT", placement)]);
    command.envs([("MULTIRAIL_INTERFACES", "lo"), ("MULTIRAIL_LOG_LEVEL", "debug"), ("MULTIRAIL_PIN", "false")]);
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
}

macro_rules! cases {
    ($($test:ident: $protocol:literal, $placement:literal;)*) => {$(
        #[test]
        fn $test() {
            with_settings(stringify!($test), $protocol, $placement);
        }
    )*};
}

cases! {
    rdma_allocates_nothing_on_the_callers_thread: "rdma", "caller";
    sendrecv_allocates_nothing_on_the_callers_thread: "sendrecv", "caller";
    rdma_allocates_nothing_on_dedicated_threads: "rdma", "dedicated";
    sendrecv_allocates_nothing_on_a_shared_thread: "sendrecv", "shared";
}
