//! `multirail config`, and through it how files are found, read and decoded.

#[path = "cli/command.rs"]
mod command;

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use command::{Outcome, exit_code, multirail, run};

const SAMPLE: &str = "# r\u{e9}seau\n[transport]\nprotocol = \"rdma\"\n\n[timeouts]\npeer = 90\n";

fn show(path: impl AsRef<Path>) -> Outcome {
    run(multirail(&["config"]).arg(path.as_ref()))
}

fn show_bytes(bytes: &[u8]) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    show(&file)
}

fn settings(outcome: &Outcome) -> toml::Table {
    outcome.success().parse().unwrap()
}

#[test]
fn every_example_loads_and_prints_a_file_that_loads_the_same() {
    let examples = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../config")).unwrap();
    let examples: Vec<_> = examples.map(|entry| entry.unwrap().path()).collect();
    assert!(!examples.is_empty());
    for example in examples {
        let first = show(&example);
        assert!(first.success().contains(&format!("# {}:", example.display())));
        assert_eq!(settings(&show_bytes(first.stdout.as_bytes())), settings(&first));
    }
}

#[test]
fn each_setting_is_printed_with_its_source() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(OsStr::from_bytes(b"odd\n\xff.toml"));
    std::fs::write(&path, SAMPLE).unwrap();
    let outcome = run(multirail(&["config"]).env("MULTIRAIL_CONFIG", &path).env("MULTIRAIL_PEER_TIMEOUT", "OFF"));
    assert_eq!(settings(&outcome)["timeouts"]["peer"].as_str(), Some("off"));
    let line = |key| outcome.stdout.lines().find(|line| line.starts_with(key)).unwrap();
    assert!(line("protocol").ends_with("odd\\n\u{fffd}.toml:3"));
    assert!(line("peer").ends_with("# MULTIRAIL_PEER_TIMEOUT"));
    assert!(line("linger").ends_with("# default"));
}

#[test]
fn a_file_given_as_an_argument_replaces_the_one_in_the_environment() {
    let missing = [("MULTIRAIL_CONFIG", "/nonexistent/site.toml")];
    run(multirail(&["config", "/dev/null"]).envs(missing)).success();
    run(multirail(&["config"]).envs(missing))
        .assert_failure("cannot read /nonexistent/site.toml (named by MULTIRAIL_CONFIG): No such file");
}

#[test]
fn a_misspelt_variable_warns_on_stderr_and_does_not_fail() {
    let outcome = run(multirail(&["config"]).env("MULTIRAIL_PROTOCL", "rdma"));
    assert_eq!(settings(&outcome)["transport"]["protocol"].as_str(), Some("auto"));
    assert!(outcome.stderr.contains("did you mean `MULTIRAIL_PROTOCOL`?"));
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let expected = settings(&show_bytes(SAMPLE.as_bytes()));
    assert_eq!(expected["timeouts"]["peer"].as_str(), Some("90s"));
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let saved: [Vec<u8>; 8] = [
        windows.clone().into(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        utf16(SAMPLE, u16::to_le_bytes),
        utf16(SAMPLE, u16::to_be_bytes),
        SAMPLE.chars().map(|latin1| latin1 as u8).collect(),
        SAMPLE.replace('\n', "\r").into(),
        SAMPLE.replace(' ', "\u{a0}").into(),
    ];
    for bytes in saved {
        assert_eq!(settings(&show_bytes(&bytes)), expected, "{bytes:?}");
    }
}

#[test]
fn the_size_limit_is_exactly_one_mebibyte() {
    show_bytes(&[b'#'; 1 << 20]).success();
    show_bytes(&[b'#'; (1 << 20) + 1]).assert_failure("larger than the limit of 1MiB");
    show("/dev/zero").assert_failure("larger than the limit of 1MiB");
}

#[test]
fn what_is_not_a_text_file_is_refused_with_the_reason() {
    let folder = tempfile::tempdir().unwrap();
    show(&folder).assert_failure("it is a directory");
    show_bytes(b"\x7fELF\x02\x01\x01\0\0").assert_failure("not text in UTF-8 or UTF-16");
    let fifo = folder.path().join("fifo");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
    show(&fifo).assert_failure("did not end within 2s");
}

#[test]
fn a_pipe_is_read_once_and_only_if_it_ends() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let from_pipe = || run(multirail(&["config", "/dev/stdin"]).stdin(reader.try_clone().unwrap()));
    writer.write_all(SAMPLE.as_bytes()).unwrap();
    from_pipe().assert_failure("did not end within 2s");
    writer.write_all(SAMPLE.as_bytes()).unwrap();
    drop(writer);
    assert_eq!(settings(&from_pipe())["transport"]["protocol"].as_str(), Some("rdma"));
    from_pipe().assert_failure("a pipe can be read only once");
}

#[test]
fn a_closed_pipe_is_no_failure_but_a_full_disk_is() {
    let (_, closed) = std::io::pipe().unwrap();
    assert_eq!(exit_code(&mut multirail(&["config"]).stdout(closed).spawn().unwrap()), Some(0));
    let full = || std::fs::File::options().write(true).open("/dev/full").unwrap();
    assert_eq!(exit_code(&mut multirail(&["config"]).stdout(full()).stderr(full()).spawn().unwrap()), Some(1));
}
