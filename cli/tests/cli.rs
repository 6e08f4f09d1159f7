//! `multirail info` and `multirail bench`, run as a user runs them. All traffic stays on loopback.

#[path = "cli/command.rs"]
mod command;
#[path = "cli/topology.rs"]
mod topology;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Command, Stdio};

use command::{Outcome, eventually, exit_code, multirail, run};
use serde_json::Value;
use tempfile::TempDir;

fn json(outcome: &Outcome) -> Value {
    serde_json::from_str(outcome.success()).unwrap()
}

fn on_loopback(arguments: &[&str]) -> Command {
    let mut command = multirail(arguments);
    command.env("MULTIRAIL_INTERFACES", "lo");
    command
}

fn bench(arguments: &[&str]) -> Command {
    let mut command = on_loopback(&["bench", "--time", "10ms"]);
    command.args(arguments);
    command
}

/// The sizes of a sweep, each of which must have been measured.
fn measured_sizes(report: &Value) -> Vec<u64> {
    let size = |row: &Value| {
        let figure = |name: &str| row[name].as_f64().unwrap();
        assert!(figure("latency_us") > 0.0 && figure("latency_p99_us") >= figure("latency_us"), "{row}");
        assert!(figure("messages_per_second") > 0.0 && figure("messages_verified") >= 3.0, "{row}");
        assert_eq!(figure("bandwidth_gbps") > 0.0, figure("size_bytes") > 0.0, "{row}");
        row["size_bytes"].as_u64().unwrap()
    };
    report["results"].as_array().unwrap().iter().map(size).collect()
}

/// A folder with `mock.so`, built for one ABI version.
struct Mock(TempDir);

impl Mock {
    fn new(abi: u32) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/mock_plugin.c");
        let flags = ["-shared", "-fPIC", &format!("-DABI={abi}"), "-o", "mock.so", source];
        run(Command::new("cc").args(flags).current_dir(&folder)).success();
        Self(folder)
    }

    fn bench(&self, fault: &str, arguments: &[&str]) -> Command {
        let mut command = bench(&["--plugin", "mock.so", "--max-size", "512"]);
        command.args(arguments).current_dir(&self.0).env("MULTIRAIL_TEST_FAULT", fault);
        command
    }
}

/// A command that runs while the test goes on.
struct Background {
    child: Child,
    stderr: BufReader<ChildStderr>,
}

impl Background {
    fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { stderr: BufReader::new(child.stderr.take().unwrap()), child }
    }

    /// What follows `words` on the first line of stderr that has them.
    fn wait_for(&mut self, words: &str) -> String {
        let mut lines = (&mut self.stderr).lines().map(Result::unwrap);
        lines.find_map(|line| Some(line.split_once(words)?.1.to_owned())).expect(words)
    }

    fn finish(mut self) -> Outcome {
        let mut outcome = Outcome { code: exit_code(&mut self.child), stdout: String::new(), stderr: String::new() };
        self.child.stdout.take().unwrap().read_to_string(&mut outcome.stdout).unwrap();
        self.stderr.read_to_string(&mut outcome.stderr).unwrap();
        outcome
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

fn listening(command: &mut Command) -> (Background, String) {
    let mut listener = Background::start(command.args(["--listen", "127.0.0.1:0"]));
    let address = listener.wait_for("listening on ");
    (listener, address)
}

/// A loopback port that refuses connections, and that nobody else is given while the socket lives.
fn reserved_port() -> (std::os::fd::OwnedFd, String) {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, getsockname, socket_with, sockopt};
    let socket = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    bind(&socket, &std::net::SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let address = std::net::SocketAddr::try_from(getsockname(&socket).unwrap()).unwrap();
    (socket, address.to_string())
}

#[test]
fn info_lists_devices_and_rails_as_text_and_as_json() {
    let listing = json(&run(&mut on_loopback(&["info", "--json"])));
    let [device] = &listing["devices"].as_array().unwrap()[..] else { panic!("{listing}") };
    let [rail] = &device["rails"].as_array().unwrap()[..] else { panic!("{listing}") };
    assert_eq!(rail["name"], "lo");
    let outcome = run(&mut on_loopback(&["info"]));
    for field in [&device["name"], &device["provider"], &device["protocol"], &rail["address"]] {
        assert!(outcome.success().contains(field.as_str().unwrap()), "{field}: {outcome:?}");
    }
}

#[test]
fn info_and_bench_name_the_cause_of_a_bad_setting() {
    for command in [|| on_loopback(&["info"]), || bench(&["--max-size", "8"])] {
        run(command().env("MULTIRAIL_PROVIDER", "nosuch")).assert_failure("nosuch");
        run(command().env("MULTIRAIL_PROTOCOL", "rmda")).assert_failure("expected one of auto, rdma, sendrecv");
        let outcome = run(command().env("MULTIRAIL_PROTOCL", "rdma"));
        assert!(!outcome.success().is_empty() && outcome.stderr.contains("did you mean `MULTIRAIL_PROTOCOL`?"));
    }
}

#[test]
fn the_built_in_plugin_passes_a_sweep_with_either_protocol() {
    for protocol in ["rdma", "sendrecv"] {
        let report =
            json(&run(bench(&["--json", "--min-size=0", "--max-size=3M"]).env("MULTIRAIL_PROTOCOL", protocol)));
        let doublings = (0..=21).map(|power| 1 << power);
        assert_eq!(measured_sizes(&report), [0].into_iter().chain(doublings).chain([3 << 20]).collect::<Vec<_>>());
        assert_eq!(report["abi"], 12);
    }
}

#[test]
fn a_sweep_on_one_host_sets_aside_groups_that_lack_loopback() {
    let site = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&site, "topology.groups = 'absent1+absent2'").unwrap();
    for (variable, value, device) in [
        ("MULTIRAIL_CONFIG", site.path().to_str().unwrap(), "lo"),
        ("MULTIRAIL_GROUPS", "absent1,absent2", "lo"),
        ("MULTIRAIL_GROUPS", "lo+lo", "lo+lo#2"),
    ] {
        assert_eq!(json(&run(bench(&["--json", "--max-size", "8"]).env(variable, value)))["device"], device);
    }
}

#[test]
fn the_built_in_plugin_gives_both_hosts_the_same_table() {
    let (listener, address) = listening(&mut bench(&[]));
    let outcome = run(&mut bench(&["--connect", &address, "--min-size", "32K", "--max-size", "64K"]));
    let first_cells: Vec<_> = outcome.success().lines().filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(first_cells, ["plugin", "size", "32KiB", "64KiB"]);
    assert_eq!(listener.finish().success(), outcome.stdout);
}

#[test]
fn a_foreign_plugin_is_driven_through_its_newest_abi() {
    for abi in 6..=12 {
        let outcome = run(&mut Mock::new(abi).bench("", &["--json", "--min-size", "100", "--device", "1"]));
        let report = json(&outcome);
        assert_eq!(
            (&report["plugin"], &report["abi"], &report["device"]),
            (&"mock".into(), &abi.into(), &"mock1".into())
        );
        assert_eq!(measured_sizes(&report), [100, 200, 400, 512]);
        assert_eq!(outcome.stderr, "mock chatter on stdout\n".repeat(2), "no progress bar or info off a terminal");
    }
}

#[test]
fn several_plugins_are_compared_in_tables_and_in_a_plot() {
    let mock = Mock::new(12);
    let outcome = run(&mut mock.bench("", &["--plugin", "built-in", "--min-size", "128", "--plot", "both.svg"]));
    let titles: Vec<_> =
        outcome.success().lines().filter(|line| line.contains("multirail") || line.contains("mock")).collect();
    assert!(titles[0].starts_with("plugin mock in mock.so (") && titles[1].starts_with("plugin multirail ("));
    assert_eq!(titles[2..], ["multirail over mock in mock.so"]);
    assert_eq!(outcome.stdout.lines().filter(|line| line.ends_with('x')).count(), 3, "{outcome:?}");

    let svg = std::fs::read_to_string(mock.0.path().join("both.svg")).unwrap();
    let mut reader = quick_xml::Reader::from_str(&svg);
    while reader.read_event().unwrap() != quick_xml::events::Event::Eof {}
    assert_eq!(svg.matches("<circle ").count(), 2 * 2 * 3, "two panels, two plugins, three sizes");
    for text in ["mock in mock.so", "multirail", "Latency, one way (µs)", "Bandwidth (Gbit/s)", "128B", "512B"] {
        assert!(svg.lines().any(|line| line == text), "{text}: {svg}");
    }
}

#[test]
fn two_hosts_compare_the_same_plugins_or_say_that_they_differ() {
    let mock = Mock::new(12);
    let both = ["--json", "--plugin", "built-in", "--min-size", "256"];
    let (listener, address) = listening(&mut mock.bench("", &both));
    let reports = json(&run(mock.bench("", &both).args(["--connect", &address])));
    assert_eq!((&reports[0]["file"], &reports[1]["file"]), (&"mock.so".into(), &Value::Null));
    for reports in [reports, json(&listener.finish())] {
        assert_eq!(reports.as_array().unwrap().iter().map(measured_sizes).collect::<Vec<_>>(), [[256, 512]; 2]);
    }

    let (listener, address) = listening(&mut mock.bench("", &[]));
    run(mock.bench("", &both).args(["--connect", &address])).assert_failure("--connect has 2, and --listen has 1");
    listener.finish().assert_failure("--connect has 2, and --listen has 1");
}

#[test]
fn a_plot_that_fails_loses_neither_the_figures_nor_the_last_plot() {
    let mock = Mock::new(12);
    let path = |name| mock.0.path().join(name);
    std::fs::create_dir(path("folder.svg")).unwrap();
    for name in ["nowhere/plot.svg", "folder.svg"] {
        run(&mut mock.bench("", &["--plot", name])).assert_failure(&format!("cannot write the plot {name}"));
    }
    std::fs::write(path("old.svg"), "old").unwrap();
    run(&mut mock.bench("size", &["--plot", "old.svg"])).assert_failure("wrong size");
    assert_eq!(std::fs::read_to_string(path("old.svg")).unwrap(), "old");

    std::os::unix::fs::symlink("/dev/full", path("full.svg")).unwrap();
    let outcome = run(&mut mock.bench("", &["--plot", "full.svg"]));
    assert!(outcome.code == Some(1) && outcome.stdout.contains("512B"), "{outcome:?}");
    assert!(outcome.stderr.contains("cannot write the plot full.svg: No space left"), "{outcome:?}");
}

#[test]
fn both_local_processes_are_kept_on_loopback() {
    let settings = [("NCCL_DEBUG", "INFO"), ("FI_TCP_IFACE", "rail7"), ("MULTIRAIL_INTERFACES", "rail7")];
    let outcome = run(Mock::new(12).bench("", &[]).envs(settings));
    outcome.success();
    assert_eq!(outcome.stderr.matches(" on lo and lo\n").count(), 2, "{outcome:?}");
    assert!(outcome.stderr.contains("ignoring MULTIRAIL_INTERFACES"));
}

#[test]
fn every_misdeed_of_a_plugin_fails_the_sweep() {
    let mock = Mock::new(11);
    for (fault, words) in [
        ("flip-in-first", "error: wrong data: a message of 256B differs from what was sent at byte 101"),
        (
            "flip-in-second",
            "second process failed: wrong data: a message of 256B differs from what was sent at byte 100",
        ),
        ("unwritten", "differs from what was sent at byte 255"),
        ("repeat", "wrong data"),
        ("size", "a message of 256 bytes was reported as 255"),
        ("crash", "SIGKILL"),
        ("finalize", "the plugin's finalize failed with a system error"),
    ] {
        run(&mut mock.bench(fault, &[])).assert_failure(words);
    }
}

#[test]
fn a_plugins_warning_is_formatted_and_shown_once() {
    let outcome = run(&mut Mock::new(8).bench("init", &[]));
    outcome.assert_failure("the plugin's init failed with a system error");
    let warning = "plugin warning: no fabric 1 2 3 1099511627776 0.5 1.5 2.5 3.5 4.5 5.5 6.5 7.5 8.5 end\u{fffd}\n";
    assert_eq!(outcome.stderr.matches(warning).count(), 1, "{outcome:?}");
}

#[test]
fn a_call_that_never_returns_ends_in_a_timeout() {
    run(&mut Mock::new(12).bench("hang", &["--timeout", "3s"]))
        .assert_failure("no progress for 3s (--timeout) while measuring latency with messages of 256B");
}

#[test]
fn a_stuck_second_process_dies_with_the_first() {
    let mock = Mock::new(12);
    let mut first = Background::start(&mut mock.bench("hang", &["--timeout", "1h"]));
    let second = first.wait_for("hanging ");
    assert_ne!(second, first.child.id().to_string());
    drop(first);
    let is_dead = || std::fs::read_to_string(format!("/proc/{second}/stat")).map_or(true, |stat| stat.contains(") Z "));
    assert!(eventually(|| is_dead().then_some(())).is_some());
}

#[test]
fn wrong_options_are_explained() {
    let mock = Mock::new(6);
    run(&mut bench(&["--plugin", "/nonexistent/net.so"])).assert_failure("cannot load the plugin /nonexistent/net.so");
    run(&mut bench(&["--plugin", "libc.so.6"])).assert_failure("libc.so.6 is not an NCCL net plugin");
    run(&mut mock.bench("", &["--min-size", "1K"])).assert_failure("--min-size 1KiB is larger than --max-size 512B");
    run(&mut mock.bench("", &["--device", "2"])).assert_failure("there is no device 2: the plugin has 2");
    run(&mut mock.bench("", &["--window", "9"])).assert_failure("ABI v6 allows 8 requests");
    run(&mut mock.bench("", &["--plugin=built-in"; 6])).assert_failure("--plugin is given 7 times; the limit is 6");
    run(&mut mock.bench("init", &["--plugin=built-in"])).assert_failure("mock.so: the plugin's init failed");
    for (option, words) in
        [("--max-size=2G", "from 0B to 1GiB"), ("--connect=localhost", "and a port"), ("--plot=net.so", "end in .svg")]
    {
        let outcome = run(&mut bench(&[option]));
        assert!(outcome.code == Some(2) && outcome.stderr.contains(words), "{outcome:?}");
    }
}

#[test]
fn the_two_hosts_may_start_in_either_order() {
    let (mock, (_reserved, address)) = (Mock::new(12), reserved_port());
    let mut connector = Background::start(&mut mock.bench("", &["--json", "--connect", &address]));
    connector.wait_for("refuses connections");
    let listened = run(&mut mock.bench("", &["--json", "--listen", &address]));
    assert_eq!(measured_sizes(&json(&listened)), measured_sizes(&json(&connector.finish())));
}

#[test]
fn waiting_for_the_other_host_is_bounded() {
    let (mock, (_reserved, address)) = (Mock::new(12), reserved_port());
    run(&mut mock.bench("", &["--timeout=2", "--connect", &address]))
        .assert_failure("2s (--timeout) while waiting for");
    run(&mut mock.bench("", &["--timeout=2", "--listen=127.0.0.1:0"]))
        .assert_failure("2s (--timeout) while waiting for");
}

#[test]
fn a_listener_refuses_what_is_not_a_sweep() {
    let mock = Mock::new(12);
    let frame = |body: &str| [&(body.len() as u16).to_be_bytes(), body.as_bytes()].concat();
    let opening = |rest: &[u8]| [b"multirail-bench\x01", rest].concat();
    let hello = frame(&format!(r#"{{"hello":{{"plugin":"other","handle":{:?}}}}}"#, [0; 128]));
    for (bytes, words) in [
        (b"GET /".to_vec(), "is not `multirail bench`"),
        (b"multirail-bench\x09".to_vec(), "speaks version 9"),
        (opening(b"\xff\xff"), "the limit is 4096"),
        (opening(&frame("{")), "cannot be read"),
        (opening(&frame(r#"{"plan":{"size_max":1099511627776,"window":8,"plugins":1}}"#)), "out of range"),
        (
            opening(&[frame(r#"{"plan":{"size_max":8,"window":8,"plugins":1}}"#), hello].concat()),
            "runs the plugin `other`",
        ),
    ] {
        let (listener, address) = listening(&mut mock.bench("", &[]));
        let mut stranger = TcpStream::connect(address).unwrap();
        stranger.write_all(&bytes).unwrap();
        listener.finish().assert_failure(words);
    }
}

#[test]
fn a_closed_stdout_is_no_failure() {
    let mock = Mock::new(12);
    for mut command in [on_loopback(&["info"]), mock.bench("", &[])] {
        let (_, closed) = std::io::pipe().unwrap();
        assert_eq!(exit_code(&mut command.stdout(closed).stderr(Stdio::null()).spawn().unwrap()), Some(0));
    }
}
