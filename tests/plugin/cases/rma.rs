//! Windows, puts, signals and gets. In GPU memory, what a NIC has written shows only once that NIC has been flushed.

use std::thread;

use rustix::process::{Pid, Signal, getpid, kill_process};

use super::{PLACEMENT, PROTOCOL, expect_no_warning, expect_warning};
use crate::harness::{
    Arena, At, Case, INVALID_ARGUMENT, INVALID_USAGE, KIB, Net, Pointer, REMOTE_ERROR, Rank, Rma, Vendor, lines,
    wait_for,
};
use crate::provider;

const FABRIC: &str = "STRICT_FABRIC";
const INCREMENT: u32 = 1;
const ADD: u32 = 2;
const NOWHERE: At = (Pointer::NULL, 0);

/// The lengths of one round's puts: empty, copied, sharing a message, and of several stripes.
const LENS: [usize; 8] = [8, 7 * KIB, 0, 600 * KIB, 1, 7 * KIB, 40 * KIB, 300];
const ROOM: usize = 600 * KIB;

pub(super) fn cases() -> Vec<Case> {
    let declines = |vendor: &'static str, words: &'static str| case!(init_declines, vendor, words).alone();
    let mut cases = vec![
        declines("cuda", "has no GPU Direct"),
        declines("cuda", "cannot open /dev/gdrdrv").on_provider("efa").variant(FABRIC, "no-gdrdrv"),
        declines("rocm", "does not serve ROCm").on_provider("efa"),
        declines("cuda", "nccl.rma is false").on_provider("efa").variable("MULTIRAIL_RMA", "no"),
        case!(init_declines_unless_the_net_plugin_is_in_use).alone(),
        case!(signals_follow_their_data, 14, "host").variant(PROTOCOL, "sendrecv"),
        case!(signals_follow_their_data, 14, "host").variant(PLACEMENT, "dedicated"),
        case!(signals_follow_their_data, 14, "gpu").on_provider("efa").variant("MULTIRAIL_GPU_FLUSH", "cuda"),
        case!(a_wrong_call_is_named_and_writes_nothing),
        case!(the_last_signals_arrive_though_nobody_waits_for_their_requests),
        case!(a_signal_that_cannot_be_added_fails_at_both_ends).on_provider("efa"),
        case!(a_put_to_a_window_that_has_gone_fails_and_writes_nothing),
        case!(a_killed_rank_is_named_to_one_that_only_waits).victim(0),
        case!(a_rank_whose_put_fails_tells_those_that_only_wait),
        case!(a_signal_that_is_given_up_is_named_at_both_ends).variable("MULTIRAIL_LINGER", "100ms"),
        case!(a_rank_that_closes_first_is_no_error),
        case!(a_flush_whose_rail_cannot_read_falls_back_on_the_driver).on_provider("efa").on_bed(1),
        case!(a_rail_fails_and_returns_and_each_signal_counts_once, "host").on_bed(3),
        case!(a_rail_fails_and_returns_and_each_signal_counts_once, "gpu").on_provider("efa-direct").on_bed(3),
    ];
    cases.extend([11, 13, 14, 15].map(|version| case!(signals_follow_their_data, version, "host")));
    cases.extend([13, 15].map(|version| case!(a_flush_shows_earlier_gets, version, "host")));
    for (provider, version) in provider::PROVIDERS.into_iter().zip([11, 13, 14, 15]) {
        cases.push(case!(signals_follow_their_data, version, "gpu").on_provider(provider));
        cases.push(case!(a_flush_shows_earlier_gets, 14, "gpu").on_provider(provider));
    }
    cases
}

/// Memory, and its registration.
struct Window(Arena, Pointer);

impl Window {
    fn at(&self, slot: usize) -> At {
        (self.1, self.0.slot(slot).0 - self.0.start.0)
    }
}

/// One rank's part of a group.
struct Member {
    rma: Rma,
    other: u32,
    source: Window,
    target: Window,
    signals: Window,
    rounds: usize,
    /// How many more times a round sends its longest put.
    repeats: usize,
}

impl Member {
    fn new(rank: &Rank, version: u32, memory: &str) -> Self {
        let vendor = (memory == "gpu").then(|| {
            if std::env::var_os(FABRIC).is_none() {
                rank.set_variable(FABRIC, "posted-writes");
            }
            Vendor::load("cuda")
        });
        let rma = rank.init().rma(version).expect("init").join(rank);
        let [source, target, signals] = [ROOM, ROOM, 64].map(|room| {
            let arena = Arena::on(vendor, LENS.len(), room);
            let handle = rma.register(&arena).expect("regMrSym");
            Window(arena, handle)
        });
        Self { rma, other: 1 - rank.index as u32, source, target, signals, rounds: 0, repeats: 0 }
    }

    fn signal(&self, word: usize, amount: u64) -> Pointer {
        self.rma
            .put_signal(NOWHERE, NOWHERE, 0, self.other, ((self.signals.1, 8 * word), amount, ADD))
            .expect("a signal")
    }

    /// Gives what has been added to the word, once that is at least `sum`.
    fn await_signal(&self, word: usize, sum: u64) -> u64 {
        wait_for("a signal", || {
            self.rma.progress();
            Some(self.signals.0.added_to_word(word)).filter(|&added| added >= sum)
        })
    }

    /// Fills the other's slots, and signals only with the last.
    fn post_round(&mut self) -> Vec<Pointer> {
        self.rounds += 1;
        for (slot, len) in LENS.into_iter().enumerate() {
            self.source.0.fill(slot, len, self.rounds * LENS.len() + slot);
        }
        let post = |(slot, len)| {
            let (from, to) = (self.source.at(slot), self.target.at(slot));
            match slot + 1 == LENS.len() {
                true => self.rma.put_signal(from, to, len, self.other, ((self.signals.1, 0), 99, INCREMENT)),
                false => self.rma.put(from, to, len, self.other),
            }
        };
        let times = |put: (usize, usize)| std::iter::repeat_n(put, if put.1 == ROOM { 1 + self.repeats } else { 1 });
        let puts = Vec::from_iter(LENS.into_iter().enumerate().flat_map(times));
        puts.into_iter().map(post).collect::<Result<_, _>>().expect("a put")
    }

    fn check_round(&mut self) {
        assert_eq!(self.await_signal(0, self.rounds as u64), self.rounds as u64);
        for (slot, len) in LENS.into_iter().enumerate() {
            let checked = self.target.0.check(slot, len, self.rounds * LENS.len() + slot);
            checked.unwrap_or_else(|fault| panic!("put {slot} of round {} {fault}", self.rounds));
        }
    }

    /// Both ways at once. Returns whether either rank has said that it is the `last`.
    fn round(&mut self, last: bool) -> bool {
        let mut requests = self.post_round();
        self.check_round();
        // The other may use the slots again. The high half of the word says that it should not.
        requests.push(self.signal(1, 1 | u64::from(last) << 32));
        requests.into_iter().for_each(|request| self.rma.wait(request).expect("a request"));
        let said = self.await_signal(1, self.rounds as u64);
        assert_eq!(said as u32 as usize, self.rounds);
        last || said >> 32 > 0
    }

    /// Touching the windows afterwards is a crash.
    fn close(mut self) {
        for window in [&mut self.source, &mut self.target, &mut self.signals] {
            self.rma.deregister(window.1).expect("deregMrSym");
            window.0.forbid();
        }
        self.rma.close();
    }
}

fn init_declines(rank: &Rank, vendor: &str, words: &str) {
    Vendor::load(vendor);
    let net = rank.init();
    assert_eq!([11, 13, 14, 15].map(|version| net.rma(version).err()), [Some(INVALID_USAGE); 4]);
    let lines = lines();
    assert!(
        lines.iter().any(|line| line.contains("RMA and GIN are not offered") && line.contains(words)),
        "{lines:#?}"
    );
}

fn init_declines_unless_the_net_plugin_is_in_use(rank: &Rank) {
    assert!(Net::load(&rank.library, 12).rma(14).is_err());
    let net = rank.init();
    let (rma, mut expected) = (net.rma(14).unwrap(), net.properties(0).unwrap());
    // `netDeviceType` is all that differs. Padding follows the first 100 bytes.
    expected[56] = 2;
    assert_eq!((rma.devices(), &rma.properties()[..100]), (net.devices().unwrap(), &expected[..100]));
    assert_eq!(rma.properties()[104..124], expected[104..124]);
    net.finalize();
    assert!(net.rma(14).is_err());
    expect_no_warning();
}

fn signals_follow_their_data(rank: &Rank, version: u32, memory: &str) {
    let mut member = Member::new(rank, version, memory);
    (0..20).for_each(|_| _ = member.round(false));
    // NCCL flushes with a put to itself.
    member.source.0.fill(0, 8, 1);
    member.target.0.blank_all();
    let own = member.rma.put(member.source.at(0), member.target.at(0), 8, rank.index as u32).unwrap();
    assert_eq!((member.rma.wait(own), member.target.0.check(0, 8, 1)), (Ok(()), Ok(())));
    rank.barrier();
    member.close();
    assert!(memory == "host" || provider::count(c"pinnings") == 0);
    expect_no_warning();
}

fn a_flush_shows_earlier_gets(rank: &Rank, version: u32, memory: &str) {
    let mut member = Member::new(rank, version, memory);
    let (rma, other) = (member.rma, member.other);
    LENS.into_iter().enumerate().for_each(|(slot, len)| member.source.0.fill(slot, len, slot + rank.index));
    rank.barrier();
    assert_eq!(rma.flush(other), Ok(None));
    let get = |(slot, len)| rma.get(member.source.at(slot), member.target.at(slot), len, other).unwrap();
    let gets = Vec::from_iter(LENS.into_iter().enumerate().map(get));
    rma.wait(rma.flush(other).unwrap().expect("gets are open")).unwrap();
    for (slot, len) in LENS.into_iter().enumerate() {
        assert_eq!((member.target.0.check(slot, len, slot + other as usize), rma.wait(gets[slot])), (Ok(()), Ok(())));
    }
    rank.barrier();
    member.close();
}

fn a_wrong_call_is_named_and_writes_nothing(rank: &Rank) {
    let mut member = Member::new(rank, 14, "host");
    // Each rank's size of a window is its own.
    let mut uneven = Arena::new(1, KIB << rank.index);
    let (rma, other, handle) = (member.rma, member.other, member.rma.register(&uneven).unwrap());
    let (from, to, words, end) = (member.source.at(0), member.target.at(0), member.signals.1, member.target.0.len);
    let refused = |outcome: Result<Pointer, _>, words: &[&str]| {
        assert_eq!(outcome, Err(INVALID_ARGUMENT), "{words:?}");
        expect_warning(words);
    };
    member.source.0.fill(0, ROOM, 1);
    if rank.index == 1 {
        let (far, signal) = (format!("8 bytes at offset {}", end - 7), ((words, 0), 1, ADD));
        refused(rma.put(from, to, 8, 2), &["no rank 2 in a group of 2"]);
        refused(rma.put_signal(from, (to.0, end - 7), 8, other, signal), &["the destination", &far, "rank 0's window"]);
        refused(rma.put((from.0, end - 7), to, 8, other), &["the source", &far, "the local window"]);
        refused(rma.put(from, (to.0, usize::MAX), 8, other), &["the destination"]);
        refused(rma.put(from, (handle, 0), 2 * KIB, other), &["rank 0's window of 1286 bytes"]);
        refused(rma.put(from, NOWHERE, 8, other), &["remote handle is not a registration"]);
        refused(rma.put_signal(from, to, 8, other, ((words, 1 << 20), 1, ADD)), &["the signal", "offset 1048576"]);
        refused(rma.put_signal(from, to, 8, other, ((words, 4), 1, ADD)), &["multiple of 8"]);
        refused(rma.put_signal(from, to, 8, other, ((words, 0), 1, 3)), &["operation 3"]);
        refused(rma.get((from.0, end - 7), to, 8, other), &["the source", &far, "rank 0's window"]);
        assert_eq!((rma.flush(9), rma.wait(Pointer(1 << 40))), (Err(INVALID_ARGUMENT), Err(INVALID_USAGE)));
        rma.wait(member.signal(1, 1)).unwrap();
    } else {
        member.await_signal(1, 1);
    }
    assert!(member.target.0.is_blank() && uneven.is_blank() && member.signals.0.added_to_word(0) == 0);
    rank.barrier();
    // Closing the group takes back the window that is left.
    member.close();
}

/// A kernel may end with a signal, and the program then destroy its communicator.
fn the_last_signals_arrive_though_nobody_waits_for_their_requests(rank: &Rank) {
    let mut member = Member::new(rank, 14, "host");
    if rank.sends() {
        member.post_round();
    } else {
        member.rounds = 1;
        member.check_round();
    }
    member.close();
    expect_no_warning();
}

fn a_signal_that_cannot_be_added_fails_at_both_ends(rank: &Rank) {
    rank.set_variable(FABRIC, "pin-fails");
    let member = Member::new(rank, 14, "gpu");
    if rank.sends() {
        assert_eq!(member.rma.wait(member.signal(0, 1)), Err(REMOTE_ERROR));
        assert!(member.rma.has_error());
    }
    rank.barrier();
    expect_warning(if rank.sends() {
        &["rank 1: ", "refused"]
    } else {
        &["a signal of peer", "gdr_pin_buffer gives error"]
    });
    member.close();
}

fn a_put_to_a_window_that_has_gone_fails_and_writes_nothing(rank: &Rank) {
    let mut member = Member::new(rank, 14, "host");
    member.round(false);
    if !rank.sends() {
        member.rma.deregister(member.target.1).unwrap();
        member.target.0.forbid();
    }
    rank.barrier();
    if rank.sends() {
        let (from, to, signal) = (member.source.at(3), member.target.at(3), ((member.signals.1, 0), 1, ADD));
        assert_eq!(member.rma.wait(member.rma.put_signal(from, to, ROOM, 1, signal).unwrap()), Err(REMOTE_ERROR));
        expect_warning(&["rank 1: ", "revoked"]);
    }
    rank.barrier();
    assert_eq!(member.signals.0.added_to_word(0), 1);
    member.rma.close();
}

fn a_killed_rank_is_named_to_one_that_only_waits(rank: &Rank) {
    let (member, pid) = (Member::new(rank, 14, "host"), format!("pid {}", rank.peer_pid()));
    assert!(!member.rma.has_error());
    rank.barrier();
    if rank.sends() {
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    wait_for("the error", || member.rma.has_error().then_some(()));
    let is_named = |line: &String| line.contains("may never end: rank 0: ") && line.contains(&pid);
    assert!(lines().iter().any(is_named));
    assert_eq!(member.rma.put(member.source.at(0), member.target.at(0), 8, 0), Err(REMOTE_ERROR));
    assert_eq!(member.rma.register(&Arena::new(1, 8)), Err(REMOTE_ERROR));
    member.close();
}

/// NCCL makes no call after the one that fails, so that one must pass the news on.
fn a_rank_whose_put_fails_tells_those_that_only_wait(rank: &Rank) {
    let member = Member::new(rank, 14, "host");
    if rank.sends() {
        assert_eq!(member.rma.put(member.source.at(0), member.target.at(0), 8, 2), Err(INVALID_ARGUMENT));
    } else {
        wait_for("the error", || member.rma.has_error().then_some(()));
        expect_warning(&["may never end: rank 0 has failed: ", "no rank 2"]);
    }
    rank.barrier();
    member.close();
}

fn a_signal_that_is_given_up_is_named_at_both_ends(rank: &Rank) {
    let (mut member, pid) = (Member::new(rank, 14, "host"), Pid::from_raw(rank.peer_pid() as i32).unwrap());
    rank.barrier();
    if rank.sends() {
        kill_process(pid, Signal::STOP).unwrap();
        member.post_round();
        member.rma.deregister(member.source.1).unwrap();
        kill_process(pid, Signal::CONT).unwrap();
        expect_warning(&["signals to rank 1 may be lost", "timeouts.linger"]);
    } else {
        wait_for("the error", || member.rma.has_error().then_some(()));
        expect_warning(&["may never end: rank 0 has failed: signals to rank 1 may be lost"]);
    }
    rank.barrier();
    member.rma.close();
}

fn a_rank_that_closes_first_is_no_error(rank: &Rank) {
    let mut member = Member::new(rank, 14, "host");
    member.round(false);
    if rank.sends() {
        member.close();
        return rank.barrier();
    }
    rank.barrier();
    // A registration sees the close, so it has come by then.
    assert_eq!((member.rma.register(&Arena::new(1, 8)), member.rma.has_error()), (Err(REMOTE_ERROR), false));
    expect_warning(&["regMrSym failed", "has closed"]);
    member.close();
}

fn a_flush_whose_rail_cannot_read_falls_back_on_the_driver(rank: &Rank) {
    let mut member = Member::new(rank, 14, "gpu");
    member.round(false);
    rank.bed().cut_loopback(rank.index);
    rank.barrier();
    member.round(false);
    member.close();
}

fn a_rail_fails_and_returns_and_each_signal_counts_once(rank: &Rank, memory: &str) {
    let (mut member, bed) = (Member::new(rank, 15, memory), rank.bed());
    // A rail that returns is sure of its share only while the others have a backlog.
    member.repeats = 12;
    let script = || {
        bed.await_data(0..bed.rails());
        bed.apply("cut", 0);
        bed.await_data(1..bed.rails());
        bed.apply("mend", 0);
        bed.await_data([0]);
    };
    thread::scope(|scope| {
        let script = rank.sends().then(|| scope.spawn(script));
        while !member.round(script.as_ref().is_some_and(|script| script.is_finished())) {}
    });
    member.close();
}
