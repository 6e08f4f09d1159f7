//! `multirail status`, metrics and traces, as a user sees them. Only processes that a test started are ever asked.

#[path = "../cli/command.rs"]
#[allow(dead_code, reason = "other test binaries use the rest")]
mod command;
mod exports;
mod merge;
mod puppet;
mod socket;

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use command::{eventually, exit_code, multirail, run};
use puppet::Puppet;
use serde_json::{Value, json};

/// Says loudly that a test is skipped, if it is.
fn lacks(what: &str, has: bool) -> bool {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    _ = (!has).then(|| writeln!(std::io::stderr(), "*** SKIPPED: {test}, which needs {what} ***"));
    !has
}

fn can_unshare(options: &[&str]) -> bool {
    std::process::Command::new("unshare").args(options).arg("true").output().is_ok_and(|it| it.status.success())
}

/// Whether one line of `text` has all of `words`.
fn has_line(text: &str, words: &[&str]) -> bool {
    text.lines().any(|line| words.iter().all(|word| line.contains(word)))
}

fn is_silent(activity: &Value) -> bool {
    activity["longest_silence_seconds"].as_f64() > Some(1.0)
}

#[test]
fn a_receive_that_is_stuck_on_a_stopped_peer_names_it() {
    check_stuck_receive("true", "shared memory");
    check_stuck_receive("false", "lo silent");
}

fn check_stuck_receive(shares_memory: &str, way: &str) {
    let settings = [("RANK", "3"), ("MULTIRAIL_PEER_TIMEOUT", "off"), ("MULTIRAIL_SHARED_MEMORY", shares_memory)];
    let (mut receiver, mut sender) = (Puppet::start(&settings), Puppet::start(&[]));
    receiver.hear(&mut sender);
    assert!(receiver.status(&[]).success().contains("no request is waiting"));
    sender.stop();
    receiver.say("receive 1048576");
    receiver.report_when(is_silent);

    let (outcome, peer) = (receiver.status(&[]), format!("(pid {})", sender.pid()));
    let text = outcome.success();
    assert!(has_line(text, &[&format!("process {} ", receiver.pid()), "rank 3"]), "{text}");
    assert!(has_line(text, &[&peer, "SILENT for", way]), "{text}");
    assert!(has_line(text, &["receive", "1MiB", &format!("{peer} to send")]), "{text}");

    let stopped = sender.status(&[]);
    assert!(stopped.code == Some(1) && stopped.stdout.contains("is stopped by a signal"), "{stopped:#?}");
}

#[test]
fn each_kind_of_request_says_what_it_waits_for() {
    let (mut own, mut peer) = (Puppet::start(&[("MULTIRAIL_PEER_TIMEOUT", "off")]), Puppet::start(&[]));
    peer.hear(&mut own);
    let (offer, listener) = (peer.say("offer"), peer.say("listen"));
    own.say("send 100000");
    own.say(&format!("join {offer}"));
    peer.report_when(|activity| activity["unmatched_messages"] == 1);
    peer.stop();
    for order in [&format!("write {offer}"), &format!("dial {listener}"), "listen", "await"] {
        own.say(order);
    }
    let report = own.report_when(|activity| activity["request_count"] == 7);
    let requests = report["devices"][0]["activity"]["requests"].as_array().unwrap();
    let brief =
        |it: &Value| json!([it["kind"], it["bytes"], it["tag"], it["rank"], it["waits_for"], it["peer"]["pid"]]);
    let (listed, pid): (Vec<_>, _) = (requests.iter().map(brief).collect(), peer.pid());
    for expected in [
        json!(["send", 100000, 0, null, "receive", pid]),
        json!(["tagged_send", 1 << 20, 5, 1, "receive", pid]),
        json!(["tagged_receive", 300, 7, 1, "send", pid]),
        json!(["tagged_receive", 400, null, null, "send", null]),
        json!(["write", 5000, null, null, "connection", pid]),
        json!(["connect", null, null, null, "connection", pid]),
        json!(["accept", null, null, null, "connect", null]),
    ] {
        assert!(listed.contains(&expected), "{expected} is not in {listed:#?}");
    }
    assert!(has_line(own.status(&[]).success(), &["tagged receive", "300B", "rank 1 on", "to send"]));
    assert_eq!(report["devices"][0]["activity"]["peers"][0]["rank"], 1);
}

#[test]
fn only_the_oldest_requests_are_listed_and_all_are_counted() {
    let mut puppet = Puppet::start(&[]);
    puppet.hear_itself();
    (1..=200).for_each(|len| _ = puppet.say(&format!("receive {len}")));
    let report = puppet.report_when(|activity| activity["request_count"] == 200);
    let requests = report["devices"][0]["activity"]["requests"].as_array().unwrap();
    assert!(requests.iter().map(|it| it["bytes"].as_u64().unwrap()).eq(1..=64), "{requests:#?}");
    assert!(puppet.status(&[]).success().contains("and 190 more"));
}

#[test]
fn rails_count_what_moves_in_every_placement_and_protocol() {
    for (placement, protocol, provider) in
        [("caller", "rdma", "tcp"), ("dedicated", "sendrecv", "tcp"), ("shared", "rdma", "tcp;ofi_rxm")]
    {
        let mut puppet = Puppet::start(&[
            ("MULTIRAIL_PLACEMENT", placement),
            ("MULTIRAIL_PROTOCOL", protocol),
            ("MULTIRAIL_PROVIDER", provider),
        ]);
        puppet.hear_itself();
        // Each is one stripe. How a longer message is cut depends on the rate that has been measured.
        puppet.say("loop 48 65536");
        puppet.say("loop 100 1000");
        let report = puppet.report_when(|activity| activity["rails"][0]["answered"] == true);
        let activity = &report["devices"][0]["activity"];
        let count = |name| activity["rails"][0][name].as_u64().unwrap();
        assert_eq!((count("stripe_bytes_sent"), count("stripes_received")), (3 << 20, 48), "{activity:#}");
        assert_eq!(activity["stripe_bytes_received"], 3 << 20);
        let path = &activity["peers"][0]["paths"][0];
        assert!(["capacity_bytes_per_second", "round_trip_seconds"].iter().all(|it| path[it].as_f64() > Some(0.0)));
        assert!(
            [count("packet_bytes_sent"), count("packet_bytes_received")]
                .iter()
                .all(|it| (100_000..1 << 20).contains(it))
        );
    }
}

#[test]
fn watching_an_nccl_job_shows_rates_and_ends_with_the_job() {
    let mut bench = multirail(&["bench", "--min-size", "64K", "--max-size", "64K", "--time", "60s"]);
    let mut bench = bench.stdout(Stdio::null()).spawn().unwrap();
    let pid = bench.id().to_string();
    eventually(|| (run(&mut multirail(&["status", &pid])).code == Some(0)).then_some(())).unwrap();
    let mut watch = multirail(&["status", &pid, "--watch", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let is_busy = |line: String| {
        let listing: Value = serde_json::from_str(&line).unwrap();
        let rail = &listing["processes"][0]["runtimes"][0]["devices"][0]["activity"]["rails"][0];
        ["bytes_sent_per_second", "bytes_received_per_second"].iter().all(|name| rail[name].as_f64() > Some(65536.0))
    };
    let busy = (&mut lines).skip(1).map(Result::unwrap).any(is_busy);
    _ = (bench.kill(), bench.wait());
    assert_eq!((busy, exit_code(&mut watch)), (true, Some(0)));
}

#[test]
fn actors_that_do_not_answer_are_reported_and_other_runtimes_still_shown() {
    let (mut receiver, mut sender) = (Puppet::start(&[]), Puppet::start(&[]));
    receiver.hear(&mut sender);
    receiver.say("open");
    receiver.say("trap");
    sender.say("send 10");
    let outcome = eventually(|| Some(receiver.status(&[])).filter(|it| it.code != Some(0))).unwrap();
    let (first, second) = outcome.stdout.split_once("runtime 1, device lo").unwrap();
    assert!(
        first.contains("its actors have not answered for 2 s") && second.contains("no request is waiting"),
        "{outcome:#?}"
    );
    assert!(
        outcome.code == Some(1) && outcome.stderr.contains(&format!("no full answer from process {}", receiver.pid()))
    );
}

#[test]
fn a_process_that_cannot_be_asked_is_an_error_with_the_reason() {
    run(&mut multirail(&["status", "4294967295"])).assert_failure("process 4294967295 does not exist");
    Puppet::start(&[("MULTIRAIL_STATUS", "off")]).status(&[]).assert_failure("has no multirail status socket");
    assert_eq!(run(&mut multirail(&["status", "0"])).code, Some(2));
}

/// In a pid namespace of its own, so that it finds nobody else's.
#[test]
fn with_no_pid_it_finds_this_users_processes() {
    const ISOLATED: [&str; 5] = ["--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"];
    if lacks("a pid namespace", can_unshare(&ISOLATED)) {
        return;
    } else if std::process::id() != 1 {
        let mut again = std::process::Command::new("unshare");
        again.args(ISOLATED).arg(std::env::current_exe().unwrap());
        run(again.args(["--exact", "with_no_pid_it_finds_this_users_processes"])).success();
        return;
    }
    run(&mut multirail(&["status"])).assert_failure("none of your processes on this host uses multirail");
    let (mut running, stopped) = (Puppet::start(&[]), Puppet::start(&[]));
    running.say("fork stay");
    stopped.stop();
    let outcome = run(&mut multirail(&["status", "--json"]));
    let listing: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let brief = |it: &Value| json!([it["pid"], it["runtimes"].as_array().unwrap().len(), it["error"].is_null()]);
    let found: Vec<_> = listing["processes"].as_array().unwrap().iter().map(brief).collect();
    assert_eq!(
        (found, outcome.code),
        (vec![json!([running.pid(), 1, true]), json!([stopped.pid(), 0, false])], Some(1))
    );
}
