//! The shape of the ABI: symbols, layouts, and arguments at and past their limits.

use std::ffi::{CStr, c_char};
use std::process::Command;

use super::{MIXED, exchange, expect_no_warning, expect_warning};
use crate::harness::{
    Arena, Buffer, Case, INVALID_ARGUMENT, INVALID_USAGE, KIB, Link, Net, Pointer, Rank, Shape, wait_for,
};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        case!(only_the_tables_are_exported).alone(),
        case!(calls_before_init_are_refused).alone(),
        case!(wrong_arguments_are_named_and_harm_nothing).version(6),
        case!(wrong_arguments_are_named_and_harm_nothing).version(12),
        // One more rail than a device takes.
        case!(each_device_has_its_own_name_and_registrations).on_bed(9),
        case!(null_is_taken_wherever_nccl_passes_it),
    ];
    for version in 6..=12 {
        cases.push(case!(properties_are_where_the_version_has_them).alone().version(version));
        cases.push(case!(messages_cross_both_ways).version(version));
    }
    cases
}

fn only_the_tables_are_exported(rank: &Rank) {
    let output = Command::new("nm").args(["--dynamic", "--defined-only", "--portability"]).arg(&rank.library).output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    let mut symbols: Vec<_> = text.lines().map(|line| line.split(' ').take(2).collect::<Vec<_>>().join(" ")).collect();
    let tables = [("Net", 6..=12), ("Tuner", 2..=6), ("Rma", 14..=15), ("Gin", 11..=11), ("Gin", 13..=13)];
    let names = |(kind, versions): (_, std::ops::RangeInclusive<u32>)| {
        versions.map(move |it| format!("nccl{kind}Plugin_v{it} D"))
    };
    let mut expected: Vec<_> = tables.into_iter().flat_map(names).collect();
    symbols.sort();
    expected.sort();
    assert_eq!(symbols, expected);
}

fn calls_before_init_are_refused(rank: &Rank) {
    let net = Net::load(&rank.library, rank.version);
    assert_eq!(net.name(), c"multirail");
    assert_eq!(net.devices(), Err(INVALID_USAGE));
    assert_eq!(net.listen().err(), Some(INVALID_USAGE));
}

fn device_name(properties: &[u8]) -> &'static CStr {
    let address = usize::from_ne_bytes(*properties.first_chunk().unwrap());
    // SAFETY: the first field is a C string that lasts as long as the library.
    unsafe { CStr::from_ptr(address as *const c_char) }
}

fn properties_are_where_the_version_has_them(rank: &Rank) {
    let (net, version) = (rank.init(), rank.version);
    assert_eq!((net.name(), net.devices()), (c"multirail", Ok(1)));
    let bytes = net.properties(0).unwrap();
    let int = |at: usize| i32::from_ne_bytes(bytes[at..at + 4].try_into().unwrap());
    let word = |at: usize| usize::from_ne_bytes(bytes[at..at + 8].try_into().unwrap());

    assert_eq!(net.properties(0).unwrap()[..24], bytes[..24], "the strings and the guid stay put");
    assert_eq!(device_name(&bytes), c"lo");
    assert_eq!((word(8), int(24)), (0, 1), "pciPath of lo, ptrSupport");
    let speed_at = match version {
        6 | 7 => 28,
        8 => 32,
        _ => 36,
    };
    assert!(int(speed_at) > 0 && int(speed_at + 4) == 1, "speed, port");
    assert!((0.0..1e4).contains(&f32::from_bits(int(speed_at + 8) as u32)), "latency");
    assert_eq!((int(speed_at + 12), int(speed_at + 16)), (65536, 8), "maxComms, maxRecvs");
    if version >= 7 {
        assert_eq!((int(speed_at + 20), int(speed_at + 24)), (0, 0), "netDeviceType, netDeviceVersion");
    }
    if version >= 8 {
        assert_eq!(int(28), 1, "regIsGlobal");
    }
    let limits_at = if version < 12 { 88 } else { 104 };
    if version >= 9 {
        assert_eq!((int(32), int(64), int(68)), (0, 1, 0), "forceFlush, vProps");
        assert_eq!((word(limits_at), word(limits_at + 8)), (1 << 30, 1 << 30), "maxP2pBytes, maxCollBytes");
    }
    if version >= 11 {
        assert_eq!(int(limits_at + 16), 1, "maxMultiRequestSize");
    }
    if version >= 12 {
        assert_eq!(bytes[124..], [0xff; 4], "railId, planeId");
    }

    for device in [-1, 1] {
        assert_eq!(net.properties(device), Err(INVALID_ARGUMENT));
        expect_warning(&["getProperties", &format!("no device {device}")]);
    }
}

fn messages_cross_both_ways(rank: &Rank) {
    let net = rank.init();
    exchange(rank, &net, MIXED, 100);
    net.finalize();
    expect_no_warning();
}

fn wrong_arguments_are_named_and_harm_nothing(rank: &Rank) {
    let net = rank.init();
    let link = rank.link(&net, 0);
    let arena = Arena::new(1, 4 * KIB);
    let registration = net.register(link.comm, arena.start, KIB).unwrap();
    let good = Buffer { start: arena.start, len: KIB, tag: 0, registration };
    let post = |buffer| link.post(buffer, true);
    let refused = |result: Result<Option<Pointer>, _>, words: &[&str]| {
        assert_eq!(result, Err(INVALID_ARGUMENT));
        expect_warning(words);
    };

    let too_large = if rank.version < 9 { "negative" } else { "too large" };
    refused(post(Buffer { len: 1 << 31, ..good }), &[too_large]);
    refused(post(Buffer { len: KIB + 1, ..good }), &["1025"]);
    refused(post(Buffer { start: Pointer(good.start.0 - 1), ..good }), &["1024"]);
    refused(post(Buffer { registration: Pointer::NULL, ..good }), &["not registered"]);
    refused(Link::new(&net, link.comm, !rank.sends()).post(good, true), &["the comm is one that"]);
    refused(net.isend(Pointer::NULL, good), &["comm", "NULL"]);
    refused(net.register_kind(link.comm, arena.start, KIB, 2).map(Some), &["regMr", "host memory"]);
    refused(net.register(link.comm, Pointer::NULL, KIB).map(Some), &["regMr", "0x0"]);
    refused(net.test(Pointer::NULL).map(|_| None), &["request", "NULL"]);
    if !rank.sends() {
        refused(net.irecv(link.comm, &[], false), &["1 to 8", "not 0"]);
        refused(net.irecv(link.comm, &[good; 9], false), &["1 to 8", "not 9"]);
    }

    net.deregister(link.comm, registration).unwrap();
    link.transfer(Shape { tag: -1, ..MIXED }, 20);
    link.close();
}

fn each_device_has_its_own_name_and_registrations(rank: &Rank) {
    let net = rank.init();
    assert_eq!(net.devices(), Ok(2));
    let [first, second] = [0, 1].map(|device| net.properties(device).unwrap());
    assert_ne!(device_name(&first), device_name(&second));
    assert_ne!(first[16..24], second[16..24], "guid");
    assert_eq!(second[68..72], 1_i32.to_ne_bytes(), "vProps.devs");

    let links = [0, 1].map(|device| rank.link(&net.on_device(device), 0));
    let arena = Arena::new(1, KIB);
    let registration = net.register(links[0].comm, arena.start, KIB).unwrap();
    let buffer = Buffer { start: arena.start, len: KIB, tag: 0, registration };
    assert_eq!(links[1].post(buffer, false), Err(INVALID_ARGUMENT));
    expect_warning(&["another device"]);
    net.deregister(links[0].comm, registration).unwrap();
    for link in links {
        link.transfer(MIXED, 50);
        link.close();
    }
}

fn null_is_taken_wherever_nccl_passes_it(rank: &Rank) {
    let net = rank.init();
    let link = rank.link(&net, 0);
    let empty = net.register(link.comm, Pointer::NULL, 0).unwrap();
    for registration in [Pointer::NULL, empty] {
        let buffer = Buffer { start: Pointer::NULL, len: 0, tag: 0, registration };
        let request = wait_for("a request", || link.post(buffer, false).unwrap());
        wait_for("an empty message", || net.test_without_sizes(request).unwrap().then_some(()));
        if !rank.sends() {
            assert_eq!(net.iflush(link.comm, buffer), Ok(None));
        }
    }
    for registration in [Pointer::NULL, empty] {
        assert_eq!(net.deregister(link.comm, registration), Ok(()));
    }
    link.close();
    expect_no_warning();
}
