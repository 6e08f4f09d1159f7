//! Addresses and routes that cannot serve, and libfabric's variables for them.

use crate::Report;
use crate::command::run;
use crate::paths::{bed, doctor_in, pair_in, together, tool};

#[test]
fn a_rail_that_leaves_by_another_is_named_with_a_cure_that_works() {
    let Some(bed) = bed(2, "rails with no source routing") else { return };
    tool(&bed, 0, "ip address flush dev rail1");
    tool(&bed, 0, "ip address add 10.77.0.10/24 dev rail1");
    Report::of(&mut doctor_in(&bed, 0, &[])).says(&["warning interface: rail1 is no rail of its own", "by rail0"]);

    let text = run(&mut doctor_in(&bed, 0, &[])).success().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(text.contains("ok rail rail0") && !text.contains("ok rail rail1"), "{text}");
    let cure = text.split_once("or run `").unwrap().1.split_once('`').unwrap().0;
    cure.split("; ").for_each(|line| tool(&bed, 0, line));
    assert!(!run(&mut doctor_in(&bed, 0, &[])).success().contains("no rail of its own"));
}

#[test]
fn an_address_that_cannot_be_bound_does_not_stop_the_other_rails() {
    let Some(bed) = bed(2, "an address that cannot be bound") else { return };
    tool(&bed, 0, "ip address flush dev rail1");
    // The address stays tentative for as long as the kernel looks for a duplicate.
    tool(&bed, 0, "sysctl net.ipv6.conf.rail1.disable_ipv6=0 net.ipv6.conf.rail1.dad_transmits=1000");
    tool(&bed, 0, "ip address add fd00:9::1/64 dev rail1");
    Report::of(&mut doctor_in(&bed, 0, &[])).says(&["rail1", "cannot be bound"]).says(&["ok rail: rail0"]).fails(&[]);
}

#[test]
fn hosts_with_no_family_in_common_are_shown_both_addresses() {
    let Some(bed) = bed(2, "IPv4 against IPv6") else { return };
    tool(&bed, 0, "ip address flush dev rail1");
    tool(&bed, 0, "sysctl net.ipv6.conf.rail1.disable_ipv6=0");
    tool(&bed, 0, "ip address add fd00:9::1/64 dev rail1 nodad");
    let mut pair = pair_in(&bed);
    pair.iter_mut().for_each(|doctor| _ = doctor.env("MULTIRAIL_INTERFACES", "rail1"));
    for report in together(pair) {
        report.says(&["failure path", "fd00:9::1", "10.77.1.2", "IPv4 cannot reach IPv6"]);
    }
}

#[test]
fn the_port_range_of_the_tcp_provider_is_heeded() {
    let Some(bed) = bed(1, "a firewall") else { return };
    for side in 0..2 {
        tool(&bed, side, "nft add table ip t ; add chain ip t in { type filter hook input priority 0 ; }");
        tool(&bed, side, "nft add rule ip t in tcp flags & (syn|ack) == syn tcp dport != { 7000, 20100-20200 } drop");
    }
    let mut pair = pair_in(&bed);
    for doctor in &mut pair {
        doctor.env("FI_TCP_PORT_LOW_RANGE", "20100").env("FI_TCP_PORT_HIGH_RANGE", "20200");
    }
    for report in together(pair) {
        report.says(&["ok path"]).fails(&[]);
    }
}
