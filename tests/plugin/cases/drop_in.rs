//! Job scripts that were written for aws-ofi-nccl, and applications that fork.

use std::os::fd::IntoRawFd;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::{
    DumpableBehavior, Pid, Signal, WaitOptions, getpid, kill_process, set_dumpable_behavior,
    set_parent_process_death_signal, waitpid,
};

use super::{MIXED, PLACEMENT, exchange, expect_no_warning, expect_warning};
use crate::harness::{
    Arena, Case, INVALID_ARGUMENT, INVALID_USAGE, Lane, Link, Net, REMOTE_ERROR, Rank, SYSTEM_ERROR, drive, lines,
    wait_for,
};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        case!(its_variables_are_followed_below_ours_and_the_rest_are_named_once),
        case!(a_wrong_value_in_one_of_its_variables_is_named).alone().variable("OFI_NCCL_PROTOCOL", "RMDA"),
        case!(fi_provider_is_never_passed_over).alone().variable("FI_PROVIDER", "pigeon"),
        case!(an_instance_type_gets_its_tuning_but_not_over_the_users).alone(),
        case!(the_script_for_real_nccl_accepts_only_a_log_of_our_plugin).alone(),
        case!(a_dead_peer_ends_the_process, "is true").variable("OFI_NCCL_ABORT_ON_ERROR", "1").victim(0),
        case!(a_dead_peer_ends_the_process, "do not report").version(10).victim(0),
        case!(a_program_that_closes_what_has_failed_lives_on).version(10),
        case!(a_failure_that_nccl_works_around_never_ends_the_process).variable("MULTIRAIL_ABORT_ON_ERROR", "true"),
    ];
    for (asked, name) in [
        ("libfabric", "Libfabric"),
        ("AWS Libfabric", "AWS Libfabric"),
        ("ofi", "OFI"),
        ("MULTIRAIL", "multirail"),
        ("Socket", "multirail"),
    ] {
        cases.push(case!(every_table_answers_to, name).alone().variant("NCCL_NET", asked));
    }
    for placement in ["dedicated", "caller"] {
        cases.push(case!(forked_children_harm_nothing).variant(PLACEMENT, placement));
    }
    cases
}

fn every_table_answers_to(rank: &Rank, name: &str) {
    for version in 6..=12 {
        assert_eq!(Net::load(&rank.library, version).name().to_str(), Ok(name));
    }
}

fn its_variables_are_followed_below_ours_and_the_rest_are_named_once(rank: &Rank) {
    for (name, value) in [
        ("OFI_NCCL_PROTOCOL", "SENDRECV"),
        ("OFI_NCCL_NIC_DUP_CONNS", "3"),
        ("OFI_NCCL_NET_LATENCY", "150"),
        ("MULTIRAIL_LATENCY", "35us"),
        ("OFI_NCCL_TUNER_TYPE", "INTERNAL"),
        ("OFI_NCCL_ROUND_ROBIN_THRESHOLD", "8192"),
        ("FI_PROVIDER", "tcp,net"),
    ] {
        rank.set_variable(name, value);
    }
    rank.init();
    let net = rank.init();
    expect_warning(&["OFI_NCCL_ROUND_ROBIN_THRESHOLD, OFI_NCCL_TUNER_TYPE"]);
    assert_eq!(net.devices(), Ok(3));
    assert_eq!(net.properties(0).unwrap()[44..48], 35_f32.to_ne_bytes(), "latency");
    exchange(rank, &net, MIXED, 20);
    assert!(lines().iter().any(|line| line.contains("rdma over")));
}

fn a_wrong_value_in_one_of_its_variables_is_named(rank: &Rank) {
    assert_eq!(Net::load(&rank.library, rank.version).init().err(), Some(INVALID_USAGE));
    expect_warning(&["OFI_NCCL_PROTOCOL", "RMDA", "RDMA, SENDRECV"]);
}

fn fi_provider_is_never_passed_over(rank: &Rank) {
    assert_eq!(Net::load(&rank.library, rank.version).init().err(), Some(SYSTEM_ERROR));
    expect_warning(&["FI_PROVIDER=pigeon"]);
}

fn an_instance_type_gets_its_tuning_but_not_over_the_users(rank: &Rank) {
    rank.set_variable("OFI_NCCL_FORCE_PRODUCT_NAME", "p5en.48xlarge");
    rank.set_variable("NCCL_BUFFSIZE", "1048576");
    rank.init();
    for (name, value) in [
        ("NCCL_BUFFSIZE", "1048576"),
        ("NCCL_P2P_NET_CHUNKSIZE", "524288"),
        ("NCCL_NET_FORCE_FLUSH", "0"),
        ("NCCL_NETDEVS_POLICY", "max:1"),
        ("FI_EFA_FORK_SAFE", "1"),
    ] {
        assert_eq!(env::var(name).as_deref(), Ok(value), "{name}");
    }
    expect_warning(&["only host memory", "p5en.48xlarge has GPU Direct"]);
}

/// The receiver runs in a child, so that its end can be seen.
fn a_dead_peer_ends_the_process(rank: &Rank, reason: &str) {
    rank.set_variable("MULTIRAIL_PEER_TIMEOUT", "10s");
    if rank.sends() {
        rank.link(&rank.init(), 0).transfer(MIXED, 5);
        rank.barrier();
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    // SAFETY: the rank has one thread, since it has not loaded the plugin.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        // SAFETY: both descriptors are open.
        unsafe { libc::dup2(fs::File::create("stderr").unwrap().into_raw_fd(), libc::STDERR_FILENO) };
        let mut lane = Lane::new(rank.link(&rank.init(), 0), MIXED);
        lane.transfer(5).unwrap();
        rank.barrier();
        let code = lane.run_to_failure();
        // As a program does that NCCL has told nothing.
        thread::sleep(Duration::from_secs(25));
        process::exit(code);
    }
    let (_, status) = wait_for("the child", || waitpid(Pid::from_raw(pid), WaitOptions::NOHANG).unwrap());
    let said = fs::read_to_string("stderr").unwrap();
    assert_eq!(status.terminating_signal(), Some(libc::SIGABRT), "{status:?}: {said}");
    assert!(["aborting", reason, "is gone"].iter().all(|words| said.contains(words)), "{said}");
}

/// On the table of the releases that drop errors, where a failed comm may stay open for 10 s.
fn a_program_that_closes_what_has_failed_lives_on(rank: &Rank) {
    rank.set_variable("MULTIRAIL_PEER_TIMEOUT", "2s");
    let net = rank.init();
    let link = rank.link(&net, 0);
    if !rank.sends() {
        let mut lane = Lane::new(link, MIXED);
        assert_eq!(lane.run_to_failure(), REMOTE_ERROR);
        lane.abort();
    }
    link.close();
    thread::sleep(Duration::from_secs(11));
    exchange(rank, &net, MIXED, 5);
}

fn a_failure_that_nccl_works_around_never_ends_the_process(rank: &Rank) {
    let Link { net, comm, .. } = rank.link(&rank.init(), 0);
    expect_no_warning();
    assert_eq!(net.make_vdevice(2, &[0, 7]), Err(INVALID_ARGUMENT));
    assert_eq!(net.register_kind(comm, Arena::new(1, 64).start, 64, 2), Err(INVALID_ARGUMENT));
    rank.barrier();
}

/// One child exits, one runs another program, and one first tidies up as an application's exit handler might.
fn forked_children_harm_nothing(rank: &Rank) {
    let net = rank.init();
    let link = rank.link(&net, 0);
    let mut lane = Lane::new(link, MIXED);
    for child in ["exits", "execs", "tidies"] {
        lane.goal += 60;
        while lane.done + 30 < lane.goal {
            wait_for("the stream to move", || lane.step().unwrap().then_some(()));
        }
        // SAFETY: the child calls only the plugin and the allocator, which glibc keeps usable, and never returns.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            if child == "tidies" {
                lane.abort();
                link.close();
                net.finalize();
            }
            let program = c"true";
            // SAFETY: the arguments are C strings that end with NULL. `exit` runs every library's handlers.
            unsafe {
                if child == "execs" {
                    libc::execlp(program.as_ptr(), program.as_ptr(), std::ptr::null::<libc::c_char>());
                }
                libc::exit(i32::from(child == "execs"));
            }
        }
        let (_, status) = wait_for("the child", || waitpid(Pid::from_raw(pid), WaitOptions::NOHANG).unwrap());
        assert_eq!(status.exit_status(), Some(0), "the child that {child}");
        drive(&mut [&mut lane]).unwrap();
    }
    lane.finish();
    link.close();
    exchange(rank, &net, MIXED, 10);
    expect_no_warning();
}

/// NCCL's lines are written here from its format strings, since NCCL itself needs a GPU.
fn the_script_for_real_nccl_accepts_only_a_log_of_our_plugin(rank: &Rank) {
    let run = |arguments: &[&str]| {
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/real-nccl"));
        let output = script.args(arguments).env("CUDA_VISIBLE_DEVICES", "").env_remove("LD_LIBRARY_PATH").output();
        let output = output.expect("this test needs python3");
        if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
    };
    let check = |log: String| fs::write("nccl.log", log).map(|()| run(&["--check-log", "nccl.log"])).unwrap();
    let communicator = |network: &str, via: &str| {
        let channel = |way| format!("host:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [{way}] via {via}\n");
        format!("host:7:7 [0] NCCL INFO Using network {network}\n{}{}", channel("send"), channel("receive"))
    };
    rank.init();
    let (started, ours) = (lines().join("\n") + "\n", communicator("multirail", "NET/multirail/0/Shared"));

    assert_eq!(check([&*started, &ours, &ours].concat()), Ok(()));
    for (log, words) in [
        (String::new(), "logged nothing"),
        (ours.repeat(2), "logged nothing"),
        ([&*started, &ours].concat(), "1 communicators"),
        ([&*started, &ours, "Using network multirail\n"].concat(), "1 communicators"),
        ([&*started, &ours, &ours, &communicator("Socket", "NET/Socket/0")].concat(), "NCCL used Socket"),
        ([&*started, &ours, &ours, &communicator("multirail", "P2P/CUMEM")].concat(), "NCCL used P2P"),
    ] {
        let complaint = check(log).unwrap_err();
        assert!(complaint.contains(words), "{complaint}");
    }
    let complaint = run(&["--plugin", rank.library.to_str().unwrap()]).unwrap_err();
    assert!(complaint.contains("NOT RUN: it needs an NVIDIA GPU"), "{complaint}");
}
