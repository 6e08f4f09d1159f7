//! GPU memory, on stand-ins for the vendors' libraries and for libfabric. The CPU cannot touch that memory, and under
//! `posted-writes` the GPU sees what a NIC has written only after a flush.

use std::env;
use std::os::fd::AsRawFd;

use super::{MIXED, PROTOCOL, expect_no_warning, expect_warning};
use crate::harness::{
    Arena, Buffer, Case, INVALID_ARGUMENT, KIB, Lane, Link, Pointer, Rank, SYSTEM_ERROR, Shape, Vendor, dmabuf, lines,
    wait_for,
};
use crate::provider;

const FABRIC: &str = "STRICT_FABRIC";
const QUIRKS: &str = "VENDOR_QUIRKS";
const FLUSH: &str = "MULTIRAIL_GPU_FLUSH";

pub(super) fn cases() -> Vec<Case> {
    let offers = |kinds: i32, words: &'static str| case!(what_is_offered, kinds, words).alone();
    let mut cases = vec![
        offers(7, "CUDA, with dmabuf, flushed by a read").on_provider("efa"),
        offers(3, "without dmabuf").on_provider("efa").variant(QUIRKS, "no-dmabuf"),
        offers(1, "needs libfabric 1.18").on_provider("efa").variant(FABRIC, "release-1.17"),
        offers(3, "without dmabuf").on_provider("efa").variant("OFI_NCCL_DISABLE_DMABUF", "1"),
        offers(3, "by a read").on_provider("efa").variable(FLUSH, "cuda").variant(QUIRKS, "old-driver"),
        offers(1, "cuInit gives error 100").on_provider("efa").variant(QUIRKS, "no-device"),
        offers(1, "no GPU here supports").on_provider("efa").variant(QUIRKS, "no-direct"),
        offers(1, "cannot reach CUDA memory").on_provider("efa").variant(FABRIC, "no-hmem"),
        offers(1, "cannot reach CUDA memory").on_provider("efa").variant(FABRIC, "calls-cuda"),
        offers(1, "cannot reach CUDA memory through lo"),
        case!(the_driver_is_left_alone_when_gpu_direct_is_off).alone().on_provider("efa"),
        case!(nccl_keeps_its_protocols_only_where_bytes_land_in_order, true).alone().on_provider("efa"),
        case!(wrong_gpu_memory_is_refused_with_the_reason).on_provider("efa"),
        case!(messages_cross_and_are_seen_after_a_flush, "rocm", "dmabuf").on_provider("verbs"),
        case!(messages_cross_and_are_seen_after_a_flush, "cuda", "plain")
            .on_provider("efa")
            .variant(PROTOCOL, "sendrecv"),
        case!(each_kind_of_flush_does_only_its_own, "cuda").on_provider("efa"),
        case!(each_kind_of_flush_does_only_its_own, "off").on_provider("efa"),
        case!(a_flush_is_not_held_up_by_a_comm_that_is_full_of_receives).on_provider("efa"),
    ];
    let unordered = || case!(nccl_keeps_its_protocols_only_where_bytes_land_in_order, false).alone();
    cases.extend([
        unordered().on_provider("efa").variant(FABRIC, "old-nic"),
        unordered().on_provider("cxi"),
        unordered().on_provider("efa").variant("NCCL_NET_GDR_READ", "0"),
    ]);
    for provider in provider::PROVIDERS {
        cases.push(case!(messages_cross_and_are_seen_after_a_flush, "cuda", "plain").on_provider(provider));
    }
    cases.push(case!(messages_cross_and_are_seen_after_a_flush, "cuda", "dmabuf").on_provider("efa").version(6));
    let old = case!(messages_cross_and_are_seen_after_a_flush, "cuda", "plain").on_provider("efa");
    cases.push(old.variant(FABRIC, "release-1.22"));
    // A read flushes only what its own rail has written.
    cases.push(case!(messages_cross_and_are_seen_after_a_flush, "cuda", "dmabuf").on_provider("efa").on_bed(3));
    for quirk in ["none", "no-flush", "flush-fails"] {
        cases.push(case!(a_flush_whose_rail_has_died, quirk).on_provider("efa").on_bed(1));
    }
    for fault in ["later-slot", "past-the-end", "null"] {
        cases.push(
            case!(a_flush_covers_the_last_receive_whatever_it_names, fault).on_provider("efa").on_bed(3).version(8),
        );
    }
    cases.push(case!(a_flush_with_a_wrong_pointer_reads_only_on_the_rail_that_wrote).on_provider("efa").on_bed(3));
    cases.push(case!(a_registered_buffer_crosses_in_the_pieces_that_sends_report).on_provider("efa").version(8));
    cases.push(case!(deregistering_ends_a_flush_that_hangs).on_provider("efa").on_bed(1));
    cases
}

fn what_is_offered(rank: &Rank, kinds: i32, words: &str) {
    Vendor::load("cuda");
    assert_eq!(rank.init().pointer_kinds(), kinds);
    let lines = lines();
    assert!(lines.iter().any(|line| line.contains(words)), "{lines:#?}");
    assert!(kinds > 1 || env::var("NCCL_PROTO").unwrap() == "simple");
}

fn the_driver_is_left_alone_when_gpu_direct_is_off(rank: &Rank) {
    rank.set_variable("MULTIRAIL_GPU_DIRECT", "off");
    let cuda = Vendor::load("cuda");
    assert_eq!(rank.init().pointer_kinds(), 1);
    assert!(!cuda.is_started());
}

fn nccl_keeps_its_protocols_only_where_bytes_land_in_order(rank: &Rank, ordered: bool) {
    Vendor::load("cuda");
    assert_ne!(rank.init().pointer_kinds(), 1);
    assert_eq!(env::var("NCCL_PROTO").ok().as_deref(), (!ordered).then_some("simple"));
}

/// A link on a host whose GPUs need their flushes.
fn start(rank: &Rank, vendor: &str) -> (Vendor, Link) {
    rank.set_variable(FABRIC, &format!("{} posted-writes", env::var(FABRIC).unwrap_or_default()));
    let vendor = Vendor::load(vendor);
    (vendor, rank.link(&rank.init(), 0))
}

fn messages_cross_and_are_seen_after_a_flush(rank: &Rank, vendor: &str, registration: &str) {
    let (vendor, link) = start(rank, vendor);
    let arena = Arena::on(Some(vendor), MIXED.window, MIXED.len);
    let mut lane = if registration == "dmabuf" {
        // Not from its first byte; and NCCL closes the descriptor at once.
        let (range, fd) = ((Pointer(arena.start.0 + 64), arena.len - 64), dmabuf(arena.start));
        let registration = link.net.register_dmabuf(link.comm, range, 2, (fd.as_raw_fd(), 64)).unwrap();
        Lane::registered(link, MIXED, arena, registration)
    } else {
        Lane::within(link, MIXED, arena)
    };
    lane.transfer(200).unwrap();
    assert_eq!(provider::count(c"dmabufs") > 0, registration == "dmabuf");
    assert_eq!(vendor.flushes(), [0, 0]);
    lane.finish();

    // Host memory at one end, and the GPU's at the other.
    for gpu_at in [0, 1] {
        let arena = Arena::on(Some(vendor).filter(|_| rank.index == gpu_at), MIXED.window, MIXED.len);
        let mut lane = Lane::within(link, MIXED, arena);
        lane.transfer(50).unwrap();
        lane.finish();
    }
    link.close();
    expect_no_warning();
}

fn wrong_gpu_memory_is_refused_with_the_reason(rank: &Rank) {
    let (cuda, Link { net, comm, .. }) = start(rank, "cuda");
    let (host, gpu) = (Arena::new(1, KIB), Arena::on(Some(cuda), 1, KIB));
    let refused = |result: Result<Pointer, _>, words: &[&str]| {
        assert_eq!(result, Err(INVALID_ARGUMENT));
        expect_warning(words);
    };
    refused(net.register_kind(comm, host.start, KIB, 2), &["regMr", "on no GPU"]);
    refused(net.register_kind(comm, gpu.start, gpu.len + 1, 2), &["on no GPU"]);
    refused(net.register_kind(comm, gpu.start, KIB, 4), &["type 4", "CUDA"]);
    refused(net.register_dmabuf(comm, (gpu.start, KIB), 2, (9999, 0)), &["regMrDmaBuf", "descriptor 9999"]);
    refused(net.register_dmabuf(comm, (host.start, KIB), 1, (dmabuf(gpu.start).as_raw_fd(), 0)), &["only for GPU"]);

    let descriptors =
        || std::fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(|fd| fd.path().read_link().ok());
    let dmabufs = || descriptors().filter(|file| file.to_string_lossy().contains("accelerator")).count();
    let before = dmabufs();
    let registration = net.register_dmabuf(comm, (gpu.start, KIB), 2, (dmabuf(gpu.start).as_raw_fd(), 0)).unwrap();
    assert_eq!(dmabufs(), before + 1);
    net.deregister(comm, registration).unwrap();
    assert_eq!(dmabufs(), before);
    rank.barrier();
}

/// Rank 1 gets a buffer that a NIC has filled, and that its GPU cannot see yet.
struct Unflushed {
    link: Link,
    arena: Arena,
    buffer: Buffer,
}

impl Unflushed {
    const LEN: usize = 100 * KIB;

    fn new(rank: &Rank, vendor: Vendor, link: Link) -> Self {
        let mut arena = Arena::on(Some(vendor), 1, Self::LEN);
        let registration = link.net.register_kind(link.comm, arena.start, arena.len, 2).unwrap();
        let buffer = Buffer { start: arena.slot(0), len: Self::LEN, tag: 0, registration };
        if rank.sends() {
            arena.fill(0, Self::LEN, 7);
        }
        let request = wait_for("a request", || link.post(buffer, false).unwrap());
        wait_for("the message", || link.net.test(request).unwrap());
        rank.barrier();
        let mut this = Self { link, arena, buffer };
        assert_eq!(this.is_seen(), rank.sends());
        this
    }

    fn is_seen(&mut self) -> bool {
        self.arena.check(0, Self::LEN, 7).is_ok()
    }

    fn flush(&self) -> Option<Pointer> {
        self.link.net.iflush(self.link.comm, self.buffer).unwrap()
    }
}

fn each_kind_of_flush_does_only_its_own(rank: &Rank, kind: &str) {
    rank.set_variable(FLUSH, kind);
    let (cuda, link) = start(rank, "cuda");
    let mut received = Unflushed::new(rank, cuda, link);
    if !rank.sends() {
        assert_eq!(received.flush(), None);
        let by_cuda = kind == "cuda";
        assert_eq!((received.is_seen(), cuda.flushes(), provider::count(c"reads")), (by_cuda, [0, by_cuda.into()], 0));
    }
    rank.barrier();
}

fn a_flush_is_not_held_up_by_a_comm_that_is_full_of_receives(rank: &Rank) {
    const ROOM: usize = 256;
    let (cuda, link) = start(rank, "cuda");
    let mut received = Unflushed::new(rank, cuda, link);
    let mut filler = Lane::new(link, Shape { window: ROOM, ..Shape::fixed(8) });
    if !rank.sends() {
        filler.goal = ROOM;
        (0..ROOM).for_each(|_| assert_eq!(filler.step(), Ok(true)));
        let flush = received.flush().expect("a request");
        wait_for("the flush", || link.net.test(flush).unwrap());
        assert!(received.is_seen());
    }
    rank.barrier();
    filler.transfer(ROOM - filler.goal).unwrap();
    rank.barrier();
}

/// Each message is one stripe, and a burst of them spreads over the rails.
fn a_flush_covers_the_last_receive_whatever_it_names(rank: &Rank, fault: &str) {
    const SLOTS: usize = 8;
    const LEN: usize = 20 * KIB;
    let (cuda, link) = start(rank, "cuda");
    let (net, mut arena) = (link.net, Arena::on(Some(cuda), SLOTS, LEN));
    let registration = net.register_kind(link.comm, arena.start, arena.len, 2).unwrap();
    let buffer = |start| Buffer { start, len: LEN, tag: 0, registration };
    for round in 0..40 {
        // Sends that find their adverts waiting all leave together.
        if rank.sends() {
            (0..SLOTS).for_each(|slot| arena.fill(slot, LEN, round * SLOTS + slot));
            rank.barrier();
        }
        let requests =
            Vec::from_iter((0..SLOTS).map(|slot| link.post(buffer(arena.slot(slot)), false).unwrap().unwrap()));
        if !rank.sends() {
            rank.barrier();
        }
        for (slot, request) in requests.into_iter().enumerate() {
            wait_for("the message", || net.test(request).unwrap());
            if rank.sends() {
                continue;
            }
            let named = match fault {
                "later-slot" => arena.slot((slot + 1 + round % (SLOTS - 1)) % SLOTS),
                "past-the-end" => Pointer(arena.start.0 + arena.len - 1),
                _ => Pointer::NULL,
            };
            let flush = net.iflush(link.comm, buffer(named)).unwrap().expect("a request");
            wait_for("the flush", || net.test(flush).unwrap());
            assert_eq!(arena.check(slot, LEN, round * SLOTS + slot), Ok(()), "round {round}, slot {slot}");
        }
    }
    rank.barrier();
    expect_no_warning();
}

/// Otherwise one dead rail would hold up every flush.
fn a_flush_with_a_wrong_pointer_reads_only_on_the_rail_that_wrote(rank: &Rank) {
    rank.set_variable("MULTIRAIL_STRIPE_MIN", "1MiB");
    let (cuda, link) = start(rank, "cuda");
    let mut received = Unflushed::new(rank, cuda, link);
    if !rank.sends() {
        received.buffer.start.0 += KIB;
        for reads in [1, 4] {
            let flush = received.flush().expect("a request");
            wait_for("the flush", || link.net.test(flush).unwrap());
            // The second follows no receive, so it has to read on all three.
            assert_eq!((received.is_seen(), provider::count(c"reads")), (true, reads));
        }
    }
    rank.barrier();
}

/// NCCL 2.20 to 2.23 offer all that is left of a registered buffer, and move on by the size that the send reports.
fn a_registered_buffer_crosses_in_the_pieces_that_sends_report(rank: &Rank) {
    let (cuda, link) = start(rank, "cuda");
    for (len, piece) in [(1000, 300), (300 * KIB + 5, 64 * KIB)] {
        let (net, mut arena) = (link.net, Arena::on(Some(cuda), 1, len));
        let registration = net.register_kind(link.comm, arena.start, arena.len, 2).unwrap();
        if rank.sends() {
            arena.fill(0, len, 7);
        }
        let mut done = 0;
        while done < len {
            let size = if rank.sends() { len - done } else { piece.min(len - done) };
            let buffer = Buffer { start: Pointer(arena.slot(0).0 + done), len: size, tag: 0, registration };
            // Each send is posted before its receive.
            if !rank.sends() {
                rank.barrier();
            }
            let request = link.post(buffer, false).unwrap().expect("a request");
            if rank.sends() {
                assert_eq!(net.test(request), Ok(None));
                rank.barrier();
            }
            let moved = wait_for("a piece", || net.test(request).unwrap())[0];
            assert_eq!(moved, piece.min(len - done));
            done += moved;
            if !rank.sends() {
                let flush = net.iflush(link.comm, buffer).unwrap().expect("a request");
                wait_for("the flush", || net.test(flush).unwrap());
            }
        }
        assert_eq!(arena.check(0, len, 7), Ok(()));
        net.deregister(link.comm, registration).unwrap();
    }
    rank.barrier();
}

fn deregistering_ends_a_flush_that_hangs(rank: &Rank) {
    rank.set_variable("MULTIRAIL_LINGER", "0");
    let (cuda, link) = start(rank, "cuda");
    let received = Unflushed::new(rank, cuda, link);
    if !rank.sends() {
        rank.bed().cut_loopback(rank.index);
        let flush = received.flush().expect("a request");
        link.net.deregister(link.comm, received.buffer.registration).unwrap();
        assert!(link.net.test(flush).is_err());
        // Closing a registration makes its writes visible, so only the counts show that nothing flushed.
        assert_eq!((provider::count(c"reads"), cuda.flushes()), (0, [0, 0]));
    }
    rank.barrier();
}

/// A NIC whose link is down cannot even read from itself.
fn a_flush_whose_rail_has_died(rank: &Rank, quirk: &str) {
    rank.set_variable(QUIRKS, quirk);
    rank.set_variable("MULTIRAIL_PEER_TIMEOUT", "3s");
    rank.set_variable("MULTIRAIL_LINGER", "0");
    let (cuda, link) = start(rank, "cuda");
    let mut received = Unflushed::new(rank, cuda, link);
    if !rank.sends() {
        rank.bed().cut_loopback(rank.index);
        let flush = received.flush().expect("a request");
        let outcome = wait_for("the flush", || link.net.test(flush).transpose());
        if quirk == "none" {
            assert!(outcome.is_ok() && received.is_seen() && cuda.flushes() == [0, 1]);
        } else {
            assert_eq!((outcome, link.net.test(flush)), (Err(SYSTEM_ERROR), Err(SYSTEM_ERROR)));
            assert!(lines().iter().any(|line| line.contains("test failed") && line.contains("could not read it back")));
        }
    }
    rank.barrier();
}
