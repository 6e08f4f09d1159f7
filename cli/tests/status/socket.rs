//! Who can reach the status socket, and what it costs its process.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::Duration;

use multirail::monitoring::{self, Question};

use crate::command::{multirail, run};
use crate::lacks;
use crate::puppet::Puppet;

const NOBODY: u32 = 65534;

fn socket_of(puppet: &Puppet) -> PathBuf {
    monitoring::find(puppet.pid(), puppet.pid()).unwrap().pop().unwrap()
}

/// Everything that comes back, until the connection ends in any way.
fn exchange(puppet: &Puppet, question: &[u8]) -> String {
    let (mut stream, mut answer) = (UnixStream::connect(socket_of(puppet)).unwrap(), String::new());
    _ = (stream.write_all(question), stream.read_to_string(&mut answer));
    answer
}

#[test]
fn both_ends_refuse_another_user_even_root() {
    if lacks("root", rustix::process::geteuid().is_root()) {
        return;
    }
    let puppet = Puppet::start_with(&[], |command| _ = command.uid(NOBODY).gid(NOBODY));
    puppet.status(&[]).assert_failure("belongs to user 65534, and only that user may ask it");
    assert_eq!(exchange(&puppet, b"status 1\n"), "");
    let refusal = monitoring::ask(&socket_of(&puppet), Question::Status, Duration::from_secs(60)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::PermissionDenied);
}

#[test]
fn its_file_is_private_and_has_no_name_left() {
    let puppet = Puppet::start(&[]);
    let file = fs::metadata(socket_of(&puppet)).unwrap();
    assert_eq!((file.mode() & 0o777, file.nlink()), (0o600, 0));
}

#[test]
fn silent_and_senseless_clients_hold_up_no_other() {
    let puppet = Puppet::start(&[]);
    let _silent: Vec<_> = (0..40).map(|_| UnixStream::connect(socket_of(&puppet)).unwrap()).collect();
    assert!(exchange(&puppet, b"status 99\n").starts_with("it runs multirail "));
    assert_eq!(exchange(&puppet, &[b'x'; 100_000]), "");
    assert!(exchange(&puppet, b"status 1\n").starts_with("ok "));
    puppet.status(&[]).success();
}

#[test]
fn a_process_that_does_not_run_is_given_up_on_in_time() {
    let puppet = Puppet::start(&[]);
    puppet.stop();
    // More than the listener's backlog holds.
    for _ in 0..80 {
        let outcome = monitoring::ask(&socket_of(&puppet), Question::Status, Duration::from_millis(1));
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut);
    }
}

#[test]
fn with_nowhere_to_make_it_the_job_runs_on() {
    if lacks("root, for a mount namespace", crate::can_unshare(&["--mount"])) {
        return;
    }
    // SAFETY: these are system calls with constant strings, and change only the child's own mounts.
    let seal = || unsafe {
        rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS)?;
        let mount = |at: &std::ffi::CStr, flags| match libc::mount(
            c"none".as_ptr(),
            at.as_ptr(),
            c"tmpfs".as_ptr(),
            flags,
            std::ptr::null(),
        ) {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        };
        mount(c"/", libc::MS_REC | libc::MS_PRIVATE)?;
        mount(c"/tmp", libc::MS_RDONLY)?;
        mount(c"/dev/shm", libc::MS_RDONLY)
    };
    // SAFETY: the closure makes only those calls.
    let mut puppet = Puppet::start_with(&[("TMPDIR", "/tmp")], |command| _ = unsafe { command.pre_exec(seal) });
    puppet.hear_itself();
    puppet.say("loop 1 100000");
    assert!(crate::has_line(&puppet.warnings.join("\n"), &["`multirail status` cannot see this process", "Read-only"]));
}

#[test]
fn its_thread_sleeps_while_nobody_asks() {
    let puppet = Puppet::start(&[]);
    puppet.status(&[]).success();
    let state = || {
        let tasks = fs::read_dir(format!("/proc/{}/task", puppet.pid())).unwrap();
        let mut states = tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap());
        let state = states.find(|state| state.contains("multirail-statu")).unwrap();
        state.lines().filter(|line| line.starts_with("State") || line.contains("ctxt_switches")).collect::<String>()
    };
    let before = crate::eventually(|| Some(state()).filter(|state| state.contains("sleeping"))).unwrap();
    std::thread::sleep(Duration::from_millis(1200));
    assert_eq!(state(), before);
}

#[test]
fn a_forked_child_harms_nothing_and_nothing_outlives_the_runtime() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    let everything =
        [("MULTIRAIL_METRICS_DIR", path), ("MULTIRAIL_TRACE_DIR", path), ("MULTIRAIL_METRICS_ADDRESS", "127.0.0.1:0")];
    let mut puppet = Puppet::start(&everything);
    let counts = |pid| ["task", "fd"].map(|what| fs::read_dir(format!("/proc/{pid}/{what}")).unwrap().count());
    puppet.say("close");
    let before = counts(puppet.pid());
    puppet.say("open");
    crate::eventually(|| folder.path().join("multirail-0.prom").exists().then_some(())).unwrap();

    puppet.say("fork close");
    let child = puppet.say("fork stay");
    run(&mut multirail(&["status", &child])).assert_failure("has no multirail status socket");
    let address = puppet.report_when(|_| true)["metrics_address"].as_str().unwrap().to_owned();
    assert!(crate::exports::fetch(&address, "/metrics").contains("multirail_device_up"));
    assert!(folder.path().join("multirail-0.prom").exists());

    puppet.say("close");
    crate::eventually(|| counts(puppet.pid()).iter().zip(before).all(|(now, before)| *now <= before).then_some(()))
        .unwrap();
    let names = crate::exports::names_in(folder.path());
    assert!(names.len() == 2 && names.iter().all(|name| name.contains(&format!("-{}-", puppet.pid()))), "{names:?}");
    // The child still has a copy of each listener.
    let copy = monitoring::find(child.parse().unwrap(), puppet.pid()).unwrap().pop().unwrap();
    assert_eq!(UnixStream::connect(copy).unwrap_err().kind(), ErrorKind::ConnectionRefused);
}
