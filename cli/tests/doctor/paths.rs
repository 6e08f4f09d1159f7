//! Dead and slow rails, on one host and between two.

use std::io::Write;
use std::net::TcpListener;
use std::process::Command;

use crate::bed::{Bed, OwnedBed};
use crate::command::run;
use crate::{Report, doctor};

pub(crate) fn bed(rails: usize, purpose: &str) -> Option<OwnedBed> {
    let Some(obstacle) = Bed::obstacle() else { return Some(Bed::up(rails).unwrap()) };
    // The test harness would swallow `eprintln!`.
    let mut stderr = std::io::stderr();
    writeln!(stderr, "*** SKIPPED: doctor with {purpose}: {obstacle} ***").unwrap();
    None
}

/// Runs a tool in the namespace of `side`.
pub(crate) fn tool(bed: &Bed, side: usize, line: &str) {
    let (program, arguments) = line.split_once(' ').unwrap();
    run(bed.command(side, program.as_ref()).args(arguments.split(' ')).env_remove("LD_LIBRARY_PATH")).success();
}

pub(crate) fn doctor_in(bed: &Bed, side: usize, arguments: &[&str]) -> Command {
    let plain = doctor(arguments);
    let mut command = bed.command(side, plain.get_program().as_ref());
    for (name, value) in plain.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.args(plain.get_args()).env("MULTIRAIL_INTERFACES", "rail");
    command
}

pub(crate) fn together(mut commands: [Command; 2]) -> [Report; 2] {
    std::thread::scope(|scope| {
        commands.each_mut().map(|command| scope.spawn(|| Report::of(command))).map(|thread| thread.join().unwrap())
    })
}

/// They meet over rail0.
pub(crate) fn pair_in(bed: &Bed) -> [Command; 2] {
    [doctor_in(bed, 0, &["--listen", "10.77.0.1:7000"]), doctor_in(bed, 1, &["--connect", "10.77.0.1:7000"])]
}

pub(crate) fn pair_on_loopback() -> [Command; 2] {
    static HOSTS: std::sync::atomic::AtomicU8 = std::sync::atomic::AtomicU8::new(0);
    // An address of its own keeps the port free, since nothing else binds there.
    let [.., high, low] = std::process::id().to_be_bytes();
    let host = format!("127.{}.{high}.{low}", 1 + HOSTS.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
    let address = TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string();
    [doctor(&["--listen", &address]), doctor(&["--connect", &address])]
}

/// `local remote use state` of each path.
fn table(report: &Report) -> Vec<String> {
    let row = |path: &serde_json::Value| {
        let [local, remote, state] = ["local", "remote", "state"].map(|field| path[field].as_str().unwrap());
        assert_eq!(path["send_gbps"].is_null(), state == "dead");
        format!("{local} {remote} {} {state}", if path["standby"] == true { "standby" } else { "traffic" })
    };
    report.0["paths"].as_array().unwrap().iter().map(row).collect()
}

#[test]
fn two_hosts_both_show_the_dead_rail_and_the_slow_one() {
    let Some(bed) = bed(3, "a dead and a slow rail") else { return };
    bed.apply("cut", 1);
    tool(&bed, 0, "tc qdisc replace dev rail2 root tbf rate 5mbit burst 16k limit 8m");
    let reports = together(pair_in(&bed));
    for report in &reports {
        assert_eq!(table(report)[1..], ["rail1 rail1 traffic dead", "rail2 rail2 traffic slow"]);
        report.says(&["failure path: rail1 (10.77.1.", "is dead", "has not answered on rail1", "-> check the cable"]);
        report.says(&["warning path: rail2", "where the best path like it"]).fails(&["path"]);
    }
    let slow = reports.each_ref().map(|report| &report.0["paths"][2]);
    assert!(slow[0]["send_gbps"].as_f64().unwrap() < 0.006, "{slow:?}");
    assert_eq!((&slow[0]["send_gbps"], &slow[0]["receive_gbps"]), (&slow[1]["receive_gbps"], &slow[1]["send_gbps"]));
}

#[test]
fn rails_on_one_subnet_are_tested_in_every_pairing_and_a_rail_with_no_partner_is_named() {
    let Some(bed) = bed(3, "rails on one subnet") else { return };
    for side in 0..2 {
        tool(&bed, side, "ip address flush dev rail1");
        tool(&bed, side, &format!("ip address add 10.77.0.1{side}/24 dev rail1"));
        tool(&bed, side, "ip route add 10.77.0.0/24 dev rail1 table 7");
        tool(&bed, side, &format!("ip rule add from 10.77.0.1{side} table 7"));
    }
    let [listener, mut connector] = pair_in(&bed);
    connector.env("MULTIRAIL_INTERFACES", "rail0,rail1");
    let [first, second] = together([listener, connector]);
    let pairs: Vec<_> = table(&second).iter().map(|row| row.rsplit_once(' ').unwrap().0.to_owned()).collect();
    assert_eq!(pairs, ["rail0 rail0 traffic", "rail0 rail1 standby", "rail1 rail0 standby", "rail1 rail1 traffic"]);
    first.says(&["warning path: rail2 (10.77.2.1) of this host would carry nothing"]).fails(&[]);
    second.says(&["warning path: rail2 (10.77.2.1) of ", "this host has no rail to pair it with"]).fails(&[]);
}

#[test]
fn one_host_finds_a_link_that_is_down_and_a_rail_that_carries_nothing_and_sends_nothing_out() {
    let Some(bed) = bed(3, "a dead rail on one host") else { return };
    bed.apply("unplug", 2);
    tool(&bed, 0, "nft add table ip t ; add chain ip t in { type filter hook input priority 0 ; }");
    tool(&bed, 0, "nft add rule ip t in ip daddr 10.77.1.1 drop");
    let report = Report::of(&mut doctor_in(&bed, 0, &[]));
    report.says(&["failure interface: the link of rail2 is down"]).says(&["failure rail: rail1 cannot send to itself"]);
    report.says(&["ok rail: rail0"]).fails(&["interface", "rail"]);

    let counters = (0..3).map(|rail| format!("/sys/class/net/rail{rail}/statistics/tx_packets"));
    assert_eq!(run(bed.command(0, "cat".as_ref()).args(counters)).success(), "0\n0\n0\n");
}

#[test]
fn hosts_that_cannot_work_together_are_both_told_why() {
    let [listener, mut connector] = pair_on_loopback();
    connector.env("MULTIRAIL_PROVIDER", "tcp;ofi_rxm");
    for report in together([listener, connector]) {
        report.says(&["failure path", "does not use the provider", "-> run one release"]).fails(&["path"]);
    }

    let [listener, mut connector] = pair_on_loopback();
    connector.env("MULTIRAIL_PROVIDER", "pigeon");
    let [first, second] = together([listener, connector]);
    first.says(&["failure path: the paths could not be tested", "multirail cannot start"]).fails(&["path"]);
    second.fails(&["provider", "path"]);
}

#[test]
fn the_wait_for_the_other_host_is_bounded() {
    let report = Report::of(&mut doctor(&["--listen=127.0.0.1:0", "--timeout=4s"]));
    report.says(&["failure doctor: while waiting for `multirail doctor --connect`", "for 4s", "-> start the other"]);
}
