//! The checks of one host.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::command::run;
use crate::{Report, build_library, doctor};

pub(crate) fn limited(resource: Resource, limit: u64) -> Command {
    let mut command = doctor(&[]);
    let lower = move || {
        // This fails only for a user who has no such capability to lose.
        let _ = remove_capability_from_bounding_set(CapabilitySet::IPC_LOCK);
        Ok(setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })?)
    };
    // SAFETY: the closure makes two system calls.
    unsafe { command.pre_exec(lower) };
    command
}

#[test]
fn a_sound_host_passes_every_check_as_json_and_as_text() {
    let report = Report::of(&mut doctor(&[]));
    report.says(&["ok libfabric", ", from /", "libfabric.so"]).says(&["ok interface", "uses lo (127.0.0.1)"]);
    report.says(&["ok provider", "is used"]).says(&["ok rail: lo has sent to itself"]).fails(&[]);
    let text = run(&mut doctor(&[]));
    for check in ["settings", "libfabric", "provider", "interface", "memlock", "descriptors", "nccl", "gpu", "rail"] {
        report.says(&[&format!(" {check}: ")]);
        assert!(text.success().lines().any(|line| line.split_whitespace().nth(1) == Some(check)), "{text:#?}");
    }
    assert!(text.stdout.contains("\n0 failures, "), "{text:#?}");
}

#[test]
fn without_libfabric_it_fails_and_still_makes_the_other_checks() {
    // The loader stops at the first file of that name.
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libfabric.so.1"), "").unwrap();
    let report = Report::of(doctor(&[]).env("LD_LIBRARY_PATH", folder.path()));
    report.says(&["failure libfabric", "libfabric.so.1", "-> install libfabric 1.17 or later"]);
    report.says(&[" memlock: "]).says(&[" nccl: "]).fails(&["libfabric"]);
}

#[test]
fn a_libfabric_that_hangs_or_crashes_is_a_finding() {
    let folder = tempfile::tempdir().unwrap();
    for (deed, timeout, words) in [("pause()", "3s", "no progress for 3s"), ("raise(SIGKILL)", "60s", "SIGKILL")] {
        let start = format!("__attribute__((constructor)) void start(void) {{ {deed}; }}");
        build_library(
            &folder.path().join("libfabric.so.1"),
            &format!("#include <signal.h>\n#include <unistd.h>\n{start}"),
        );
        let report = Report::of(doctor(&["--timeout", timeout]).env("LD_LIBRARY_PATH", folder.path()));
        report.says(&["failure doctor: while loading libfabric", words]).fails(&["doctor"]);
    }
}

#[test]
fn an_absent_provider_fails_unless_another_may_stand_in() {
    let with = |providers| Report::of(doctor(&[]).env("MULTIRAIL_PROVIDER", providers));
    with("pigeon").says(&["failure provider", "finds no device for pigeon", "-> unset"]).fails(&["provider"]);
    with("pigeon,tcp").says(&["note provider", "finds no device for pigeon"]).fails(&[]);
    let hidden = Report::of(doctor(&[]).envs([("MULTIRAIL_PROVIDER", "tcp"), ("FI_PROVIDER", "shm")]));
    hidden.says(&["failure provider", "FI_PROVIDER=shm"]).fails(&["provider"]);
}

#[test]
fn each_rejected_interface_and_each_name_that_matches_nothing_is_shown() {
    let with = |interfaces| Report::of(doctor(&[]).env("MULTIRAIL_INTERFACES", interfaces));
    with("lo,absent7").says(&["warning interface: `absent7`", "matches no interface"]).fails(&[]);
    with("absent7").says(&["note interface", "lo (127.0.0.1)", "left out by the interfaces"]).fails(&["provider"]);
}

#[test]
fn a_low_memlock_limit_fails_only_for_a_provider_that_locks_memory() {
    let with = |provider| Report::of(limited(Resource::Memlock, 64 << 10).env("MULTIRAIL_PROVIDER", provider));
    with("tcp").says(&["memlock: locked memory (ulimit -l) is limited to 64KiB", "LimitMEMLOCK"]).fails(&[]);
    // No verbs device is called `lo`.
    with("verbs").says(&["failure memlock", "64KiB, too little for verbs"]).fails(&["provider", "memlock"]);
}

#[test]
fn a_low_descriptor_limit_says_how_many_peers_fit() {
    Report::of(&mut limited(Resource::Nofile, 256)).says(&["warning descriptors", "to 256", " peers"]).fails(&[]);
    Report::of(&mut limited(Resource::Nofile, 48)).says(&["failure descriptors", "to 48", "-> raise the hard limit"]);
}

#[test]
fn a_bad_configuration_file_fails_with_its_place() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "[transport]\nprotocl = \"rdma\"\n").unwrap();
    let place = format!("{}:2: unknown key `protocl`", file.path().display());
    let report = Report::of(doctor(&[]).env("MULTIRAIL_CONFIG", file.path()));
    report.says(&["failure settings", &place, "did you mean `protocol`?"]).says(&["ok libfabric"]).fails(&["settings"]);

    let text = run(doctor(&[]).env("MULTIRAIL_CONFIG", file.path()));
    assert!(text.code == Some(1) && text.stdout.contains(&place) && text.stderr.contains("1 failure"), "{text:#?}");
}

#[test]
fn misspelt_and_conflicting_settings_are_warned_of() {
    let long = format!("MULTI_RAIL_{}", "\"\u{1b}".repeat(5000));
    let report = Report::of(doctor(&[]).envs([
        ("MULTIRAIL_PROTOCL", "rdma"),
        ("MULTI_RAIL_PIN", "no"),
        (&long, "1"),
        ("MULTIRAIL_PEER_TIMEOUT", "10s"),
        ("MULTIRAIL_PATH_TIMEOUT", "20s"),
        ("NCCL_PROTO", "LL128"),
        ("FI_TCP_IFACE", "lo"),
    ]));
    for words in
        ["`MULTIRAIL_PROTOCOL`?", "MULTIRAIL_PIN?", "timeouts.peer (10s)", "NCCL_PROTO=LL128", "FI_TCP_IFACE=lo"]
    {
        report.says(&["warning settings", words]);
    }
    report.says(&["MULTI_RAIL_\"\u{fffd}\"", "..."]).fails(&[]);
}

#[test]
fn a_nic_that_devices_repeat_is_tested_once() {
    let report = Report::of(doctor(&[]).envs([("MULTIRAIL_DEVICE_RAILS", "3"), ("MULTIRAIL_DEVICE_COPIES", "2")]));
    assert_eq!(report.findings().iter().filter(|finding| finding["check"] == "rail").count(), 1);
    report.fails(&[]);
}

#[test]
fn a_jobs_metrics_and_traces_are_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let settings = ["MULTIRAIL_METRICS_DIR", "MULTIRAIL_TRACE_DIR"].map(|name| (name, folder.path()));
    Report::of(doctor(&[]).envs(settings)).fails(&[]);
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}
