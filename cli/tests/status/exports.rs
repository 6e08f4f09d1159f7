//! Metrics and traces.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use serde_json::Value;

use crate::command::{eventually, multirail};
use crate::puppet::Puppet;
use crate::{can_unshare, has_line, is_silent, lacks};

pub(crate) fn fetch(address: &str, path: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

pub(crate) fn names_in(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.collect::<BTreeSet<_>>().into_iter().collect()
}

/// The series and their values. Each must follow its `TYPE` line.
fn samples(text: &str) -> Vec<(String, f64)> {
    let sample = |line: &str| {
        let (series, value) = line.rsplit_once(' ').unwrap();
        let name = series.split('{').next().unwrap();
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        assert!(text.contains(&format!("# TYPE {name} {kind}\n")), "{text}");
        (series.to_owned(), value.parse().unwrap())
    };
    text.lines().filter(|line| !line.starts_with('#')).map(sample).collect()
}

fn value_of(name: &str, samples: &[(String, f64)]) -> Option<f64> {
    samples.iter().find(|(series, _)| series.starts_with(&format!("multirail_{name}{{"))).map(|(_, value)| *value)
}

#[test]
fn eight_ranks_share_one_folder_and_one_address_setting() {
    let (folder, taken) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let first = taken.local_addr().unwrap().to_string();
    let settings = [
        ("MULTIRAIL_METRICS_DIR", folder.path().to_str().unwrap()),
        ("MULTIRAIL_METRICS_INTERVAL", "100ms"),
        ("MULTIRAIL_METRICS_ADDRESS", &first),
    ];
    let start = |rank| {
        let mut puppet = Puppet::start(&settings);
        puppet.hear_itself();
        puppet.say(&format!("loop {} 100000", rank + 1));
        let address = puppet.report_when(|_| true)["metrics_address"].as_str().unwrap().to_owned();
        (puppet, address)
    };
    let mut ranks = std::thread::scope(|scope| {
        [0, 1, 2, 3, 4, 5, 6, 7]
            .map(|rank| scope.spawn(move || start(rank)))
            .map(|it| it.join().unwrap())
            .into_iter()
            .collect::<Vec<_>>()
    });
    let brief = |samples: &[_]| {
        ["pid", "rail_stripe_sent_bytes_total"].map(|name| value_of(name, samples).unwrap_or(0.0) as u32)
    };
    let expected: Vec<_> = (1..).zip(&ranks).map(|(count, (puppet, _))| [puppet.pid(), count * 100000]).collect();

    for ((_, address), expected) in ranks.iter().zip(&expected) {
        let _silent = TcpStream::connect(address).unwrap();
        let answer = fetch(address, "/metrics");
        assert!(answer.starts_with("HTTP/1.1 200 OK\r\n") && fetch(address, "/").starts_with("HTTP/1.1 404"));
        assert_eq!(brief(&samples(answer.split_once("\r\n\r\n").unwrap().1)), *expected);
    }

    let files =
        || names_in(folder.path()).into_iter().filter(|name| name.ends_with(".prom")).map(|it| folder.path().join(it));
    let read_all = || files().map(|file| samples(&fs::read_to_string(file).unwrap())).collect::<Vec<_>>();
    let whole = |all: &Vec<Vec<_>>| expected.iter().all(|it| all.iter().any(|samples| brief(samples) == *it));
    let all = eventually(|| Some(read_all()).filter(whole)).unwrap();
    let series: Vec<_> = all.iter().flatten().map(|(series, _)| series).collect();
    assert_eq!(
        (all.len(), series.len()),
        (8, series.iter().collect::<BTreeSet<_>>().len()),
        "node_exporter refuses a repeat"
    );
    assert!(files().all(|file| fs::metadata(file).unwrap().mode() & 0o777 == 0o644));
    assert!((0..200).all(|_| whole(&read_all())), "a file was seen half written");

    // The others clear what a killed rank leaves, and a rank that exits takes its own away.
    ranks.truncate(1);
    eventually(|| (files().count() == 1).then_some(())).unwrap();
    ranks.remove(0).0.exit();
    assert_eq!(names_in(folder.path()), [""; 0]);
}

#[test]
fn the_last_rank_of_a_host_leaves_no_metrics_when_it_is_killed() {
    let folder = tempfile::Builder::new().prefix("it's $odd ").tempdir().unwrap();
    let puppet = Puppet::start(&[("MULTIRAIL_METRICS_DIR", folder.path().to_str().unwrap())]);
    let file = folder.path().join("multirail-0.prom");
    eventually(|| fs::read_to_string(&file).ok().filter(|text| text.contains("multirail_pid"))).unwrap();
    drop(puppet);
    eventually(|| names_in(folder.path()).is_empty().then_some(())).unwrap();
}

#[test]
fn what_cannot_be_set_up_is_a_warning_and_the_job_runs() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (folder, last_port) = (format!("{}/within", file.path().display()), TcpListener::bind("127.0.0.1:65535"));
    let mut puppet = Puppet::start(&[
        ("MULTIRAIL_METRICS_DIR", &folder),
        ("MULTIRAIL_TRACE_DIR", &folder),
        ("MULTIRAIL_METRICS_ADDRESS", "127.0.0.1:65535"),
    ]);
    puppet.hear_itself();
    puppet.say("loop 1 100000");
    puppet.status(&[]).success();
    puppet.say("close");
    let warnings = puppet.warnings.join("\n");
    assert!(last_port.is_err() || warnings.contains("cannot serve metrics on 127.0.0.1:65535"), "{warnings}");
    assert!(
        ["cannot write metrics in", "cannot write the trace in"].iter().all(|it| has_line(&warnings, &[it, &folder])),
        "{warnings}"
    );
}

/// Each span's name, the arguments of its beginning, and its outcome if it has ended.
fn spans(file: &Path) -> Vec<(String, Value, Value)> {
    let document: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let phase = |letter| document["traceEvents"].as_array().unwrap().iter().filter(move |event| event["ph"] == letter);
    let pair = |a: &Value, b: &Value| ["cat", "name", "id2", "pid"].iter().all(|field| a[field] == b[field]);
    assert!(
        phase("e")
            .all(|end| phase("b").filter(|it| pair(it, end) && it["ts"].as_u64() <= end["ts"].as_u64()).count() == 1)
    );
    let outcome =
        |begin| phase("e").find(|end| pair(begin, end)).map_or(Value::Null, |end| end["args"]["outcome"].clone());
    phase("b").map(|begin| (begin["name"].as_str().unwrap().into(), begin["args"].clone(), outcome(begin))).collect()
}

#[test]
fn a_trace_is_written_at_exit_with_every_request_and_stripe() {
    let folder = tempfile::tempdir().unwrap();
    let mut puppet =
        Puppet::start(&[("MULTIRAIL_TRACE_DIR", folder.path().to_str().unwrap()), ("MULTIRAIL_STRIPE_MAX", "64K")]);
    puppet.hear_itself();
    let offer = puppet.say("offer");
    for order in ["loop 3 262144", &format!("write {offer}"), &format!("join {offer}")] {
        puppet.say(order);
    }
    puppet.report_when(|activity| activity["request_count"] == 3);
    puppet.exit();
    let spans = spans(&folder.path().join(&names_in(folder.path())[0]));
    let count = |name, bytes: u64, outcome: Option<&str>| {
        spans.iter().filter(|it| it.0 == name && it.1["bytes"] == bytes && it.2.as_str() == outcome).count()
    };
    assert_eq!(
        [count("lo: send", 262144, Some("done")), count("lo: receive", 262144, Some("done"))],
        [3, 3],
        "{spans:#?}"
    );
    assert_eq!(count("lo: stripe on lo", 65536, Some("confirmed")), 12);
    assert_eq!([count("lo: one-sided write", 5000, Some("done")), count("lo: tagged receive", 300, None)], [1, 1]);
}

#[test]
fn a_running_process_gives_a_bounded_trace_that_keeps_what_is_stuck() {
    let folder = tempfile::tempdir().unwrap();
    let (path, file) = (folder.path().to_str().unwrap(), folder.path().join("now.json"));
    let save = ["--trace", file.to_str().unwrap()];
    Puppet::start(&[]).status(&save).assert_failure("start it with MULTIRAIL_TRACE_DIR set");
    let mut puppet = Puppet::start(&[("MULTIRAIL_TRACE_DIR", path), ("MULTIRAIL_TRACE_EVENTS", "40")]);
    puppet.hear_itself();
    let offer = puppet.say("offer");
    puppet.say(&format!("join {offer}"));
    puppet.say("loop 100 10");
    puppet.status(&save).success();
    let spans = spans(&file);
    assert!((19..=23).contains(&spans.len()), "{spans:#?}");
    assert!(
        spans.iter().any(|(name, args, outcome)| name == "lo: tagged receive" && args["tag"] == 7 && outcome.is_null())
    );
}

#[test]
fn a_process_that_was_not_tracing_is_recorded_on_demand_and_then_left_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("now.json");
    let mut puppet = Puppet::start(&[]);
    puppet.hear_itself();
    let offer = puppet.say("offer");
    puppet.say(&format!("join {offer}"));
    let mut trace = multirail(&["trace", &puppet.pid().to_string(), "--time", "1s", "--output"]);
    let mut trace = trace.arg(&file).spawn().unwrap();
    let status = eventually(|| (puppet.say("loop 1 77"), trace.try_wait().unwrap()).1);
    assert!(status.unwrap().success());
    let spans = spans(&file);
    assert!(spans.iter().any(|(name, args, outcome)| name == "lo: send" && args["bytes"] == 77 && outcome == "done"));
    assert!(spans.iter().any(|(_, args, outcome)| args["tag"] == 7 && outcome.is_null()), "{spans:#?}");
    puppet.status(&["--trace", file.to_str().unwrap()]).assert_failure("it records no trace");
}

#[test]
fn a_host_name_is_text_everywhere_whatever_bytes_it_holds() {
    if lacks("root, for a UTS namespace", can_unshare(&["--uts"])) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let (path, file) = (folder.path().to_str().unwrap(), folder.path().join("now.json"));
    let rename = || {
        // SAFETY: a new UTS namespace changes nothing that Rust relies on.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWUTS) }?;
        Ok(rustix::system::sethostname(b"a\"\\\n\x1b[2J\xff}")?)
    };
    // SAFETY: the closure makes two system calls and nothing else.
    let mut sender = Puppet::start_with(&[], |command| _ = unsafe { command.pre_exec(rename) });
    let mut receiver = Puppet::start(&[
        ("MULTIRAIL_TRACE_DIR", path),
        ("MULTIRAIL_METRICS_ADDRESS", "127.0.0.1:0"),
        ("MULTIRAIL_PEER_TIMEOUT", "off"),
    ]);
    receiver.hear(&mut sender);
    sender.stop();
    receiver.say("receive 100");
    let (report, shown) = (receiver.report_when(is_silent), format!(r#"a"\??[2J?}} (pid {})"#, sender.pid()));
    assert!(has_line(receiver.status(&[]).success(), &["receive", &shown]));
    let metrics = fetch(report["metrics_address"].as_str().unwrap(), "/metrics");
    assert!(has_line(&metrics, &["multirail_peer_silence_seconds{", r#"host="a\"\\??[2J?}"} "#]), "{metrics}");
    receiver.status(&["--trace", file.to_str().unwrap()]).success();
    assert_eq!(spans(&file)[0].1["peer"], shown);
}
