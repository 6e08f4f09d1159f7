//! The tables for Neuron's runtime, and their one-sided transfers.

use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use super::{MIXED, exchange, expect_no_warning, expect_warning};
use crate::harness::{
    Arena, Buffer, Case, Code, INVALID_ARGUMENT, KIB, Link, MIB, Net, Place, Pointer, REMOTE_ERROR, Rank, Vendor,
    wait_for, warnings,
};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        case!(wrong_keys_and_addresses_fail_and_touch_nothing).neuron(6),
        case!(deregistering_one_range_leaves_the_others_alone).neuron(6),
        case!(deregistering_under_transfers_needs_no_peer, "initiator").neuron(6),
        case!(deregistering_under_transfers_needs_no_peer, "target").neuron(6),
    ];
    for version in [5, 6] {
        cases.push(case!(the_tables_are_neurons).neuron(version));
        cases.push(case!(writes_and_reads_land_whole, "host").neuron(version));
    }
    for provider in ["efa", "efa-direct"] {
        cases.push(case!(writes_and_reads_land_whole, "neuron").neuron(6).on_provider(provider));
    }
    let no_eager = case!(writes_and_reads_land_whole, "neuron").neuron(5).on_provider("efa");
    cases.push(no_eager.variant("MULTIRAIL_EAGER_LIMIT", "0"));
    cases
}

fn the_tables_are_neurons(rank: &Rank) {
    let symbols = Command::new("nm").args(["--dynamic", "--defined-only", "--portability"]).arg(&rank.library).output();
    let symbols = String::from_utf8(symbols.unwrap().stdout).unwrap();
    assert!(symbols.lines().filter_map(|line| line.split(' ').next()).eq(["ncclNetPlugin_v5", "ncclNetPlugin_v6"]));

    let net = rank.init();
    let bytes = net.properties(0).unwrap();
    let int = |at: usize| i32::from_ne_bytes(bytes[at..at + 4].try_into().unwrap());
    assert_eq!((net.name(), net.devices()), (c"multirail", Ok(1)));
    assert_eq!([24, 28, 36, 44, 48].map(int), [1, 1, 1, 65536, 1], "ptrSupport, regIsGlobal, port, maxComms, maxRecvs");
    assert_eq!(bytes[56..72], [512_usize, 8].map(usize::to_ne_bytes).concat(), "inline size, key size");
    assert_eq!(int(72), 1, "rma_supported");
    exchange(rank, &net, MIXED, 50);
    net.fini();
    expect_no_warning();
}

/// Slots of registered memory, and where the other rank's are.
struct Window {
    link: Link,
    arena: Arena,
    registration: Pointer,
    theirs: Place,
}

impl Window {
    fn open(rank: &Rank, link: Link, arena: Arena) -> Self {
        let registration = link.net.register_kind(link.comm, arena.start, arena.len, arena.pointer_kind).unwrap();
        let key = link.net.key(registration).unwrap();
        assert_eq!(link.net.key(registration), Ok(key));
        [arena.start.0 as u64, key].into_iter().for_each(|number| rank.tell(number));
        Self { link, arena, registration, theirs: Place { address: rank.hear(), key: rank.hear() } }
    }

    fn own(&self, slot: usize, len: usize) -> Buffer {
        Buffer { start: self.arena.slot(slot), len, tag: 0, registration: self.registration }
    }

    fn their(&self, slot: usize) -> Place {
        Place { address: self.theirs.address + (self.arena.slot(slot).0 - self.arena.start.0) as u64, ..self.theirs }
    }

    /// The sender writes and the receiver reads.
    fn start(&self, slot: usize, len: usize, place: Place) -> Pointer {
        let (Link { net, comm, .. }, own) = (self.link, self.own(slot, len));
        let request = if self.link.sends { net.iwrite(comm, own, place) } else { net.iread(comm, own, place) };
        request.unwrap().expect("there is room")
    }

    fn close(self) -> Arena {
        self.link.net.deregister(self.link.comm, self.registration).unwrap();
        self.arena
    }
}

fn finish(net: &Net, request: Pointer) -> Result<Vec<usize>, Code> {
    wait_for("a one-sided request", || net.test(request).transpose())
}

fn writes_and_reads_land_whole(rank: &Rank, memory: &str) {
    const LENS: [usize; 7] = [0, 1, 512, 8 * KIB, 8 * KIB + 1, 300 * KIB + 7, 2 * MIB];
    let vendor = (memory != "host").then(|| Vendor::load(memory));
    let net = rank.init();
    assert_eq!(net.pointer_kinds(), if vendor.is_some() { 1 | 4 } else { 1 });
    let link = rank.link(&net, 0);
    let mut window = Window::open(rank, link, Arena::on(vendor, LENS.len(), 2 * MIB));
    let slots = || LENS.into_iter().enumerate();

    // Bytes always go from the sender to the receiver: first written, then read, then written inline.
    for (seed, initiator) in [(100, 0), (200, 1), (300, 0)] {
        let (inline, len_max) = (seed == 300, if seed == 300 { 512 } else { usize::MAX });
        let slots = || slots().map(|(slot, len)| (slot, len.min(len_max)));
        window.arena.blank_all();
        slots().filter(|_| rank.sends()).for_each(|(slot, len)| window.arena.fill(slot, len, seed + slot));
        rank.barrier();
        let start = |(slot, len)| match inline {
            false => window.start(slot, len, window.their(slot)),
            true => {
                let mut bytes = window.arena.copy(slot, len);
                let request = net.iwrite_inline(link.comm, &bytes, window.their(slot));
                bytes.fill(0);
                request.unwrap().expect("there is room")
            }
        };
        let requests = Vec::from_iter(slots().filter(|_| rank.index == initiator).map(start));
        for (request, (_, len)) in requests.into_iter().zip(slots()) {
            assert_eq!(finish(&net, request), Ok(vec![len]));
        }
        rank.barrier();
        slots().for_each(|(slot, len)| assert_eq!(window.arena.check(slot, len, seed + slot), Ok(()), "{seed}, {len}"));
    }
    window.close();
    link.transfer(MIXED, 10);
    link.close();
    expect_no_warning();
}

fn wrong_keys_and_addresses_fail_and_touch_nothing(rank: &Rank) {
    let net = rank.init();
    let link = rank.link(&net, 0);
    let stale = Window::open(rank, link, Arena::new(1, KIB));
    let (gone, mut freed) = (stale.their(0), stale.close());
    freed.forbid();
    let mut window = Window::open(rank, link, Arena::new(1, 64 * KIB));
    let Place { address, key } = window.theirs;

    for len in [8, 64 * KIB] {
        for (place, words) in [
            (gone, "revoked"),
            (Place { address, key: key ^ 1 }, "revoked"),
            (Place { address: address - 1, key }, "outside"),
            (Place { address: address + (window.arena.len - len + 1) as u64, key }, "outside"),
            (Place { address: u64::MAX, key }, "outside"),
            (Place { address: 0, key }, "outside"),
        ] {
            window.arena.blank_all();
            let request = window.start(0, len, place);
            assert_eq!([finish(&net, request), finish(&net, request)], [Err(REMOTE_ERROR), Err(REMOTE_ERROR)]);
            assert!(warnings().iter().all(|warning| warning.contains(words)));
        }
    }
    assert_eq!(net.iwrite_inline(link.comm, &[0; 513], window.theirs), Err(INVALID_ARGUMENT));
    expect_warning(&["iwriteInline", "513", "512"]);
    assert_eq!(net.key(Pointer::NULL), Err(INVALID_ARGUMENT));
    expect_warning(&["getMrKey", "NULL"]);
    assert_eq!(finish(&net, window.start(0, 64 * KIB, window.their(0))), Ok(vec![64 * KIB]));
    rank.barrier();
    assert!(window.close().is_blank());
    link.close();
}

/// Each range goes as soon as the read of it has been reported, when its last acks may still be on their way.
fn deregistering_one_range_leaves_the_others_alone(rank: &Rank) {
    let net = rank.init();
    let link = rank.link(&net, 0);
    let lasting = Window::open(rank, link, Arena::new(1, MIB));
    for _ in 0..30 {
        let brief = Window::open(rank, link, Arena::new(1, 64 * KIB));
        if rank.sends() {
            rank.hear();
        } else {
            let first = brief.start(0, 64 * KIB, brief.their(0));
            let others = [(); 4].map(|()| lasting.start(0, MIB, lasting.their(0)));
            finish(&net, first).unwrap();
            rank.tell(0);
            others.into_iter().for_each(|request| _ = finish(&net, request).unwrap());
        }
        brief.close().forbid();
    }
    rank.barrier();
    lasting.close();
    link.close();
    expect_no_warning();
}

/// Rank 1 is stopped while rank 0 frees memory that it is writing from, or that rank 1 is reading.
fn deregistering_under_transfers_needs_no_peer(rank: &Rank, quitter: &str) {
    let net = rank.init();
    let link = rank.link(&net, 0);
    let peer = Pid::from_raw(rank.peer_pid() as i32).unwrap();
    let window = Window::open(rank, link, Arena::new(1, 8 * MIB));
    let initiates = rank.sends() == (quitter == "initiator");
    let requests = Vec::from_iter((0..200).filter(|_| initiates).map(|_| window.start(0, 8 * MIB, window.their(0))));
    requests.first().inspect(|&&first| _ = finish(&net, first).unwrap());
    rank.barrier();
    if rank.sends() {
        kill_process(peer, Signal::STOP).unwrap();
        let mut freed = window.close();
        freed.forbid();
        kill_process(peer, Signal::CONT).unwrap();
        if let Some(&last) = requests.last() {
            assert!(finish(&net, last).is_err());
        }
        rank.barrier();
    } else {
        if let Some(&last) = requests.last() {
            assert_eq!(finish(&net, last), Err(REMOTE_ERROR));
        }
        rank.barrier();
        window.close();
    }
    let window = Window::open(rank, link, Arena::new(1, MIB));
    assert_eq!(finish(&net, window.start(0, MIB, window.their(0))), Ok(vec![MIB]));
    rank.barrier();
    window.close();
    link.close();
}
