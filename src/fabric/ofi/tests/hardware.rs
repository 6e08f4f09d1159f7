//! What the binding makes of each hardware provider, and of memory that a NIC cannot pin.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::super::buffers::Pages;
use super::*;
use crate::error::ErrorKind;
use crate::memory::Memory;

#[test]
fn abilities_follow_each_providers_limits() {
    strictly("", || {
        let found = [Kind::Efa, Kind::EfaDirect, Kind::Cxi, Kind::Verbs].map(|kind| {
            let side = Side::open(kind);
            let can = side.fabric.abilities();
            (can.packet_max, can.operation_max, can.write_notice, can.known_writers, side.fabric.wait_fd().is_some())
        });
        let expected = [
            ((16 << 10) + 256, usize::MAX, true, false, false),
            (8928, 1 << 30, true, true, true),
            (16 << 10, u32::MAX as usize, false, false, true),
            (16 << 10, 1 << 30, true, false, true),
        ];
        assert_eq!(found, expected);
        assert_eq!(HARDWARE.map(|kind| Side::open(kind).fabric.abilities().lasting_loss), [true, false, false, false]);
        for name in ["efa-direct", "verbs;ofi_rxm"] {
            let (tagged, quirks) = (Needs { write: true, tagged: true }, Provider::named(name).quirks);
            assert!(offers(name, tagged, quirks, Default::default()).unwrap().is_empty());
        }
    });
}

#[test]
fn order_in_128_bytes_is_claimed_only_where_every_data_endpoint_has_it() {
    strictly("", || {
        let ordered = HARDWARE.map(|kind| kind.offer().features()).map(|it| (it.ordered_writes, it.ordered_sends));
        assert_eq!(ordered, [(true, false), (true, false), (false, false), (false, false)]);
        let mut side = Side::open(Kind::Efa);
        let before = provider::count(c"ordered endpoints");
        DATA.into_iter().for_each(|endpoint| side.replace(endpoint));
        assert_eq!(provider::count(c"ordered endpoints"), before + 2);

        side.close(Endpoint::Inbound);
        rerun::set_words("old-nic");
        assert!(side.reopen(Endpoint::Inbound).unwrap_err().to_string().contains("refuses an endpoint option"));
    });
}

#[test]
fn an_older_efa_nic_has_no_order_and_on_efa_direct_no_notices() {
    strictly("old-nic", || {
        for kind in [Kind::Efa, Kind::EfaDirect] {
            let mut pair = Pair::open(kind);
            assert!(!kind.offer().features().ordered_writes);
            assert_eq!(pair.a.fabric.abilities().write_notice, kind == Kind::Efa);
            closing::assert_writes_work(&mut pair);
        }
    });
}

#[test]
fn libfabric_1_17_works_without_its_endpoint_options() {
    strictly("release-1.17", || {
        for kind in [Kind::Efa, Kind::Cxi, Kind::Verbs] {
            closing::assert_writes_work(&mut Pair::open(kind));
        }
    });
}

#[test]
fn efa_direct_takes_writes_only_from_an_endpoint_that_it_knows() {
    strictly("", || {
        let mut pair = Pair::open(Kind::EfaDirect);
        let (to, source, target) = (pair.inbound(), pair.a.region(1, vec![1; 64]), pair.b.region(1, vec![0; 64]));
        let write =
            Operation::Write { to, source: whole(&source), pieces: None, target: pair.b.key(&target, 0), notice: None };
        pair.a.close(Endpoint::Outbound);
        assert_eq!(pair.a.fabric.outbound_address(), Address::NONE);
        pair.a.reopen(Endpoint::Outbound).unwrap();
        pair.finish(write.clone()).unwrap_err();
        assert_eq!(contents(&target), [0; 64]);
        pair.b.fabric.resolve(&pair.a.fabric.outbound_address()).unwrap();
        pair.finish(write).unwrap();
        assert_eq!(contents(&target), [1; 64]);
    });
}

#[test]
fn the_stand_in_does_not_keep_packets_in_order() {
    strictly("", || {
        let mut pair = Pair::open(Kind::EfaDirect);
        let to = pair.control();
        (0..20).for_each(|number| pair.send(Route::Control, to, &[number]));
        pair.until(|pair| pair.b.seen.packets.len() == 20);
        assert!(!pair.b.seen.packets.is_sorted());
    });
}

/// Pages of noise with the given protection, and the noise.
fn protected(len: usize, protection: libc::c_int) -> (Pages, Arc<Lease>, Vec<u8>) {
    let (pages, bytes) = (Pages::new(len).unwrap(), noise(len));
    // SAFETY: the pages are ours, and every caller keeps them for longer than the lease.
    let lease = unsafe {
        pages.at(0).copy_from(bytes.as_ptr(), len);
        assert_eq!(libc::mprotect(pages.at(0).cast(), len, protection), 0);
        Lease::new(Memory::foreign(RegionId(1), pages.at(0), len), pages.at(0), len, None)
    };
    (pages, lease, bytes)
}

#[test]
fn read_only_memory_is_sent_whether_endpoints_were_open_or_closed_when_it_came() {
    const LEN: usize = 1 << 16;
    for (kind, while_closed) in and_hardware(&NETWORKED).flat_map(|kind| [(kind, false), (kind, true)]) {
        let (_pages, source, bytes) = protected(LEN, libc::PROT_READ);
        let mut pair = Pair::open(kind);
        if !while_closed {
            pair.a.fabric.register(source.memory()).unwrap();
        }
        DATA.into_iter().for_each(|endpoint| pair.a.close(endpoint));
        pair.a.fabric.register(source.memory()).unwrap();
        DATA.into_iter().for_each(|endpoint| pair.a.reopen(endpoint).unwrap());
        let (to, target) = (pair.inbound(), pair.b.region(1, vec![0; LEN]));
        let (part, key) = (source.slice(100, LEN - 100).unwrap(), pair.b.key(&target, 100));
        pair.finish(Operation::Write { to, source: part, pieces: None, target: key, notice: None }).unwrap();
        if kind.has_tags() {
            let receive = Operation::Receive { target: target.slice(0, 100).unwrap(), tag: 1 };
            assert!(taken(pair.b.fabric.post(OpId(0), &receive)));
            pair.finish(Operation::Send { to, source: source.slice(0, 100).unwrap(), tag: 1 }).unwrap();
            pair.until(|pair| !pair.b.seen.completed.is_empty());
        }
        let from = if kind.has_tags() { 0 } else { 100 };
        assert!(contents(&target)[from..] == bytes[from..]);
    }
}

fn limit_pinning(bytes: usize) {
    let maximum = getrlimit(Resource::Memlock).maximum;
    setrlimit(Resource::Memlock, Rlimit { current: Some(bytes as u64), maximum }).unwrap();
}

#[test]
fn a_rail_that_could_not_pin_what_a_connect_needs_does_not_open() {
    strictly("memlock", || {
        // Each leaves room for the receive buffers, and little more.
        for (kind, limit) in [(Kind::Efa, 2200 << 10), (Kind::EfaDirect, 1200 << 10), (Kind::Verbs, 4 << 20)] {
            limit_pinning(limit);
            let error = kind.offer().open(Address::NONE).err().unwrap();
            assert!(error.kind() == ErrorKind::Limit && error.to_string().contains("ulimit -l"), "{kind:?}: {error}");
        }
    });
}

#[test]
fn a_failed_registration_leaves_nothing_and_blames_the_limit_only_when_it_may_be_the_cause() {
    const LIMIT: usize = 4 << 20;
    strictly("memlock", || {
        limit_pinning(LIMIT);
        for kind in HARDWARE {
            // verbs would not open under this limit.
            rerun::set_words(if kind == Kind::Verbs { "" } else { "memlock" });
            let mut side = Side::open(kind);
            rerun::set_words("memlock");
            let before = provider::count(c"registrations");
            let large = Lease::owned(RegionId(2), vec![0; 2 * LIMIT]);
            let (_pages, unreadable, _) = protected(4096, libc::PROT_NONE);
            for (lease, blamed) in [(&large, true), (&unreadable, false)] {
                let text = side.fabric.register(lease.memory()).unwrap_err().to_string();
                assert_eq!(
                    text.contains("locked-memory limit of 4096 KiB") && text.contains("ulimit -l"),
                    blamed,
                    "{text}"
                );
                assert!(text.contains(&format!("{} bytes on lo", lease.len())), "{text}");
                assert_eq!((Arc::strong_count(lease.memory()), provider::count(c"registrations")), (1, before));
            }
            side.region(3, vec![0; 4096]);
        }
    });
}

#[test]
fn a_queue_can_be_slept_on_after_endpoints_are_replaced() {
    strictly("", || {
        for kind in [Kind::EfaDirect, Kind::Cxi, Kind::Verbs] {
            let mut pair = Pair::open(kind);
            pair.b.replace(Endpoint::Inbound);
            let to = pair.control();
            pair.deliver(Route::Control, to);
            sleeping::fall_asleep(&mut pair.b);
            assert!(taken(pair.a.fabric.send_packet(Route::Control, to, b"wake")));
            eventually(|| {
                pair.a.poll();
                sleeping::readable(&pair.b, Duration::ZERO)
            });
        }
    });
}
