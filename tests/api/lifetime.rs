//! Requests, ends and runtimes that go away at awkward moments.

use std::pin::Pin;
use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;
use std::{env, fs, mem};

use multirail::{Device, ErrorKind, Handle, Region, Request, Rights, Runtime};

use super::{MIB, PATIENCE, Pair, finish, pattern, patterned, runtime, wait_for};

/// Small stripes make a transfer of this size last long enough to be caught in the middle.
pub(crate) const LEN: usize = 2 * MIB;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    Unmatched,
    Moving,
    Landed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fate {
    Drop,
    Forget,
    Cancel,
}

impl Fate {
    /// Gives the request back if it can still tell its outcome.
    pub(crate) fn befall<T>(self, mut request: Request<T>) -> Option<Request<T>> {
        match self {
            Self::Drop => drop(request),
            Self::Forget => mem::forget(request),
            Self::Cancel => return Some((request.cancel(), request).1),
        }
        None
    }
}

pub(crate) fn each_stage_and_fate() -> impl Iterator<Item = (u64, (Stage, Fate))> {
    let stages = [Stage::Unmatched, Stage::Moving, Stage::Landed].into_iter();
    (0..).zip(stages.flat_map(|stage| [Fate::Drop, Fate::Forget, Fate::Cancel].map(|fate| (stage, fate))))
}

impl Pair {
    pub(crate) fn slow_down(&self) {
        self.runtimes.iter().for_each(|runtime| runtime.set("transport.stripe_max", "4K").unwrap());
    }

    pub(crate) fn delivered(&self) -> usize {
        let stats = self.devices[0].stats().unwrap();
        (stats.rails[0].bytes_sent + stats.bytes_copied) as usize
    }

    /// Waits for the transfer that began when `before` bytes had been delivered.
    pub(crate) fn reach(&self, stage: Stage, before: usize) {
        let goal = before + [0, 1, LEN][stage as usize];
        wait_for("the transfer", || (self.delivered() >= goal).then_some(()));
    }
}

/// A region, and a way to tell when its memory has been freed.
pub(crate) fn watched(device: &Device, mut bytes: Vec<u8>) -> (Region, impl Fn() -> Option<()> + use<>) {
    let (start, len, alive) = (bytes.as_mut_ptr(), bytes.len(), Arc::new(()));
    // SAFETY: the owner holds the vector, and nothing else can reach it.
    let region = unsafe { device.register_foreign(start, len, (bytes, alive.clone())) }.unwrap();
    (region, move || (Arc::strong_count(&alive) == 1).then_some(()))
}

#[test]
fn a_send_may_be_dropped_forgotten_or_cancelled_at_any_stage() {
    for pair in Pair::of_each_kind() {
        pair.slow_down();
        for (seed, (stage, fate)) in each_stage_and_fate() {
            let (before, (region, freed)) = (pair.delivered(), watched(&pair.devices[0], pattern(seed, LEN)));
            let send = pair.sender.send(region, ..);
            let receive = (stage != Stage::Unmatched).then(|| pair.receiver.recv_bytes(LEN));
            pair.reach(stage, before);
            match fate.befall(send).map(finish) {
                Some(Err(failure)) => {
                    assert_eq!((stage, failure.error.kind()), (Stage::Unmatched, ErrorKind::Cancelled));
                    assert!(*failure.buffer == pattern(seed, LEN));
                }
                outcome => {
                    assert!(outcome.is_none() || stage != Stage::Unmatched);
                    assert!(
                        finish(receive.unwrap_or_else(|| pair.receiver.recv_bytes(LEN))).unwrap() == pattern(seed, LEN)
                    );
                    // Or its last stripes would be taken for the start of the next transfer.
                    pair.reach(Stage::Landed, before);
                }
            }
            pair.check_next_message(seed);
            if fate != Fate::Forget {
                wait_for("the buffer to be freed", freed);
            }
        }
    }
}

#[test]
fn a_receive_may_be_dropped_forgotten_or_cancelled_at_any_stage() {
    for pair in Pair::of_each_kind() {
        pair.slow_down();
        for (seed, (stage, fate)) in each_stage_and_fate() {
            let (before, (region, freed)) = (pair.delivered(), watched(&pair.devices[1], vec![0; LEN]));
            let (receive, start) = (pair.receiver.recv(region, ..), || pair.sender.send_bytes(pattern(seed, LEN)));
            let send = (stage != Stage::Unmatched).then(start);
            pair.reach(stage, before);
            match fate.befall(receive).map(finish) {
                Some(Err(failure)) => {
                    assert_eq!((stage, failure.error.kind()), (Stage::Unmatched, ErrorKind::Cancelled))
                }
                Some(Ok((region, _))) => assert!(*region == pattern(seed, LEN) && finish(send.unwrap()).is_ok()),
                None if fate == Fate::Drop => {
                    let (next, send) = (pair.receiver.recv_bytes(LEN), send.unwrap_or_else(start));
                    assert!(finish(next).unwrap() == pattern(seed, LEN) && finish(send).is_ok());
                }
                None => {
                    assert!(stage != Stage::Unmatched || freed().is_none(), "freed while it could still be written");
                    finish(send.unwrap_or_else(start)).unwrap();
                }
            }
            pair.check_next_message(seed);
            if fate != Fate::Forget {
                wait_for("the buffer to be freed", freed);
            }
        }
    }
}

#[test]
fn receives_that_time_out_and_are_dropped_lose_no_message_and_keep_the_order() {
    const COUNT: u64 = 300;
    let message = |seed: u64| pattern(seed, [0, 8, 3000, 100_000][seed as usize % 4]);
    for pair in Pair::of_each_kind() {
        let (mut random, mut next) = (fastrand::Rng::with_seed(1), 0);
        std::thread::scope(|scope| {
            scope.spawn(|| (0..COUNT).for_each(|seed| _ = finish(pair.sender.send_bytes(message(seed))).unwrap()));
            while next < COUNT {
                let region = || pair.devices[1].register(vec![0; 100_000]).unwrap();
                let mut receives = Vec::from_iter((0..random.usize(1..4)).map(|_| pair.receiver.recv(region(), ..)));
                if let Some(outcome) = receives[0].wait_timeout(Duration::from_micros(random.u64(..2000))) {
                    let (region, len) = outcome.unwrap();
                    assert!(region[..len] == message(next), "message {next}");
                    next += 1;
                }
                random.shuffle(&mut receives);
            }
        });
        pair.check_next_message(0);
    }
}

#[test]
fn the_message_of_a_dropped_receive_goes_to_one_that_is_already_waiting() {
    let pair = Pair::new(&[]);
    let (first, second) = (pair.receiver.recv_bytes(LEN), pair.receiver.recv_bytes(LEN));
    finish(pair.sender.send_bytes(pattern(1, LEN))).unwrap();
    drop(first);
    assert!(finish(second).unwrap() == pattern(1, LEN));
    pair.check_next_message(2);
}

#[test]
fn an_accept_that_is_dropped_or_cancelled_loses_no_connection() {
    let Pair { devices, runtimes: _runtimes, .. } = Pair::new(&[]);
    let listener = devices[1].listen().unwrap();
    let (mut cancelled, dropped) = (listener.accept(), listener.accept());
    cancelled.cancel();
    assert_eq!(finish(cancelled).unwrap_err().kind(), ErrorKind::Cancelled);
    let sender = finish(devices[0].connect(&listener.handle())).unwrap();
    drop(dropped);
    finish(sender.send_bytes("kept")).unwrap();
    assert_eq!(finish(finish(listener.accept()).unwrap().recv_bytes(9)).unwrap(), "kept");

    drop(devices[0].connect(&listener.handle()));
    assert_eq!(finish(finish(listener.accept()).unwrap().recv_bytes(9)).unwrap_err().kind(), ErrorKind::Closed);
    let orphan = listener.accept();
    drop(listener);
    assert_eq!(finish(orphan).unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn dropping_a_runtime_fails_its_work_and_gives_every_buffer_back() {
    for (quitter, pair) in [0, 1, 0].into_iter().zip(Pair::of_each_kind()) {
        pair.slow_down();
        pair.runtimes.iter().for_each(|runtime| runtime.set("timeouts.peer", "3s").unwrap());
        let sends = [1, 2, 3, 4].map(|seed| pair.sender.send(patterned(&pair.devices[0], seed, LEN), ..));
        let receives = [1, 2, 3].map(|_| pair.receiver.recv(patterned(&pair.devices[1], 0, LEN), ..));
        let grant = patterned(&pair.devices[quitter], 9, 10).grant(Rights::Write).unwrap();
        let notice = grant.notice();
        pair.reach(Stage::Moving, 0);
        let mut runtimes = Vec::from(pair.runtimes);
        drop(runtimes.remove(quitter));

        let expected = |side| if side == quitter { ErrorKind::Stopped } else { ErrorKind::PeerLost };
        for (seed, outcome) in (1..).zip(sends.map(finish)) {
            assert!(seed < 4 || outcome.is_err());
            let region =
                outcome.unwrap_or_else(|failure| (assert_eq!(failure.error.kind(), expected(0)), failure.buffer).1);
            assert!(*region == pattern(seed, LEN));
        }
        for (seed, outcome) in (1..).zip(receives.map(finish)) {
            match outcome {
                Ok((region, _)) => assert!(*region == pattern(seed, LEN)),
                Err(failure) => assert_eq!((failure.error.kind(), failure.buffer.len()), (expected(1), LEN)),
            }
        }
        assert!(finish(notice).is_err() && *finish(grant.revoke()) == pattern(9, 10));
        assert_eq!(pair.devices[quitter].listen().unwrap_err().kind(), ErrorKind::Stopped);
    }
}

/// With small stripes in flood, more land between the runtime's last poll and the close of its endpoint.
#[test]
fn dropping_a_runtime_with_completions_unread_harms_nothing() {
    for _ in 0..6 {
        let pair = Pair::new(&[("runtime.placement", "dedicated"), ("timeouts.linger", "100ms")]);
        pair.slow_down();
        let _sends = [1, 2, 3, 4].map(|seed| pair.sender.send(patterned(&pair.devices[0], seed, LEN), ..));
        let receives = [1, 2, 3, 4].map(|_| pair.receiver.recv(patterned(&pair.devices[1], 0, LEN), ..));
        pair.reach(Stage::Moving, 0);
        let [_sending, receiving] = pair.runtimes;
        drop(receiving);
        for (seed, outcome) in (1..).zip(receives.map(finish)) {
            match outcome {
                Ok((region, _)) => assert!(*region == pattern(seed, LEN)),
                Err(failure) => assert_eq!(failure.error.kind(), ErrorKind::Stopped),
            }
        }
    }
}

/// Runs the named test in a process of its own, unless this is that process.
fn in_child(test: &str, argument: &str) -> Option<String> {
    env::var("MULTIRAIL_TEST_CHILD").ok().or_else(|| {
        let mut command = Command::new(env::current_exe().unwrap());
        let mut child = command.args(["--exact", test]).env("MULTIRAIL_TEST_CHILD", argument).spawn().unwrap();
        assert!(wait_for("the child", || child.try_wait().unwrap()).success());
        None
    })
}

#[test]
fn dropping_a_runtime_ends_its_threads_and_closes_its_descriptors() {
    if in_child("lifetime::dropping_a_runtime_ends_its_threads_and_closes_its_descriptors", "").is_some() {
        let counts = || ["task", "fd"].map(|what| fs::read_dir(format!("/proc/self/{what}")).unwrap().count());
        Pair::new(&[]).check_next_message(1);
        std::thread::sleep(Duration::from_millis(100));
        let before = counts();
        Pair::of_each_kind().for_each(|pair| pair.check_next_message(2));
        wait_for("the counts to fall", || (counts() == before).then_some(()));
    }
}

#[test]
fn a_process_that_exits_without_dropping_anything_loses_nothing() {
    let runtime = runtime(&[]);
    let listener = runtime.devices()[0].listen().unwrap();
    let name = "lifetime::a_process_that_exits_without_dropping_anything_loses_nothing";
    if let Some(handle) = in_child(name, &listener.handle().to_string()) {
        let sender = finish(runtime.devices()[0].connect(&handle.parse::<Handle>().unwrap())).unwrap();
        (0..64).for_each(|seed| _ = finish(sender.send_bytes(pattern(seed, 500))).unwrap());
        std::process::exit(0);
    }
    let receiver = listener.accept().wait_timeout(PATIENCE).unwrap().unwrap();
    assert!((0..64).all(|seed| finish(receiver.recv_bytes(500)).unwrap() == pattern(seed, 500)));
}

#[test]
fn a_forked_child_gets_errors_and_leaves_its_parents_traffic_alone() {
    if in_child("lifetime::a_forked_child_gets_errors_and_leaves_its_parents_traffic_alone", "").is_none() {
        return;
    }
    let pair = Pair::new(&[("runtime.placement", "caller")]);
    let receive = pair.receiver.recv_bytes(MIB);
    // SAFETY: the child only calls multirail and the allocator, which glibc keeps usable, and exits.
    match unsafe { libc::fork() } {
        0 => {
            let kinds =
                [receive.wait().unwrap_err().kind(), pair.sender.send_bytes("child").wait().unwrap_err().error.kind()];
            drop(pair);
            std::process::exit(i32::from(kinds != [ErrorKind::Stopped; 2]));
        }
        child => {
            let (pid, options) = (rustix::process::Pid::from_raw(child), rustix::process::WaitOptions::NOHANG);
            let (_, status) = wait_for("the child", || rustix::process::waitpid(pid, options).unwrap());
            assert_eq!(status.exit_status(), Some(0));
            finish(pair.sender.send_bytes("parent")).unwrap();
            assert_eq!(finish(receive).unwrap(), "parent");
        }
    }
}

#[test]
fn a_waker_may_drop_the_runtime_and_is_refused_a_call_that_would_deadlock() {
    struct Reckless(Mutex<Option<Runtime>>, mpsc::Sender<ErrorKind>);
    impl Wake for Reckless {
        fn wake(self: Arc<Self>) {
            let runtime = self.0.lock().unwrap().take().unwrap();
            self.1.send(runtime.devices()[0].stats().unwrap_err().kind()).unwrap();
        }
    }
    let Pair { sender, receiver, runtimes: [_sending, receiving], .. } = Pair::new(&[]);
    let ((kinds, kind), mut receive) = (mpsc::channel(), receiver.recv_bytes(9));
    let waker = Waker::from(Arc::new(Reckless(Mutex::new(Some(receiving)), kinds)));
    assert!(Pin::new(&mut receive).poll(&mut Context::from_waker(&waker)).is_pending());
    finish(sender.send_bytes("wake")).unwrap();
    assert_eq!(kind.recv_timeout(PATIENCE), Ok(ErrorKind::InvalidInput));
    assert_eq!(finish(receiver.recv_bytes(9)).unwrap_err().kind(), ErrorKind::Stopped);
}
