//! `init`: what it says when it cannot work, what it sets, and calling it again.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use libloading::os::unix::{Library, RTLD_NOW};

use super::{MIXED, PROTOCOL, exchange, expect_no_warning, expect_warning};
use crate::harness::{Case, Code, INVALID_USAGE, Net, Rank, SYSTEM_ERROR, lines};

pub(super) fn cases() -> Vec<Case> {
    vec![
        case!(a_wrong_variable_is_explained_and_init_can_be_tried_again),
        case!(a_wrong_file_is_explained_with_its_line).alone().variable("MULTIRAIL_CONFIG", "multirail.toml"),
        case!(a_misspelt_variable_gets_a_suggestion).alone().variable("MULTIRAIL_PROTOCL", "rdma"),
        case!(an_absent_provider_is_named).alone().variable("MULTIRAIL_PROVIDER", "pigeon"),
        case!(an_absent_interface_is_named).alone().variable("MULTIRAIL_INTERFACES", "=nosuch0"),
        case!(a_libfabric_that_cannot_be_loaded_is_named).alone().variable("LD_LIBRARY_PATH", "."),
        case!(nccl_is_kept_to_its_simple_protocol).alone(),
        case!(the_users_choice_of_nccl_protocol_stands).alone().variable("NCCL_PROTO", "LL"),
        case!(send_recv_is_kept_from_ll, false).alone(),
        case!(send_recv_is_kept_from_ll, true).alone().variant("NCCL_ALLOC_P2P_NET_LL_BUFFERS", "1"),
        case!(send_recv_is_kept_from_ll, true).alone().variant("NCCL_NET_SHARED_BUFFERS", "0"),
        case!(a_thread_that_is_reading_the_environment_is_not_disturbed)
            .alone()
            .variable("NCCL_TOPO_FILE", "/proc/1/fd/./999"),
        case!(the_default_name_leads_to_the_plugin_once_nccl_has_forgotten_its_own).version(10),
        case!(the_default_name_leads_to_the_plugin_once_nccl_has_forgotten_its_own).version(11),
        case!(the_default_name_is_left_to_others_where_nccl_remembers).alone(),
        case!(another_plugin_keeps_the_default_name).alone().version(11),
        case!(the_plugin_survives_being_unloaded_and_loaded_again).version(10),
        case!(the_plugin_survives_being_unloaded_and_loaded_again).version(12),
    ]
}

fn failed_init(rank: &Rank) -> Option<Code> {
    Net::load(&rank.library, rank.version).init().err()
}

fn a_wrong_variable_is_explained_and_init_can_be_tried_again(rank: &Rank) {
    rank.set_variable(PROTOCOL, "100%s");
    assert_eq!(failed_init(rank), Some(INVALID_USAGE));
    expect_warning(&["init", PROTOCOL, "100%s", "rdma", "sendrecv"]);
    assert_eq!(env::var_os("NCCL_PROTO"), None, "whatever NCCL falls back to should be left alone");

    rank.set_variable(PROTOCOL, "rdma");
    exchange(rank, &rank.init(), MIXED, 10);
}

fn a_wrong_file_is_explained_with_its_line(rank: &Rank) {
    fs::write("multirail.toml", "[transport]\nprotocl = \"rdma\"\n").unwrap();
    assert_eq!(failed_init(rank), Some(INVALID_USAGE));
    expect_warning(&["multirail.toml:2", "protocl", "`protocol`"]);
}

fn a_misspelt_variable_gets_a_suggestion(rank: &Rank) {
    rank.init();
    expect_warning(&["MULTIRAIL_PROTOCL", PROTOCOL]);
}

fn an_absent_provider_is_named(rank: &Rank) {
    assert_eq!(failed_init(rank), Some(SYSTEM_ERROR));
    expect_warning(&["pigeon"]);
}

fn an_absent_interface_is_named(rank: &Rank) {
    assert_eq!(failed_init(rank), Some(SYSTEM_ERROR));
    expect_warning(&["nosuch0"]);
}

/// The installed library cannot be taken away, but an empty file ahead of it fails `dlopen` just as well.
fn a_libfabric_that_cannot_be_loaded_is_named(rank: &Rank) {
    fs::write("libfabric.so.1", "").unwrap();
    assert_eq!(failed_init(rank), Some(SYSTEM_ERROR));
    expect_warning(&["libfabric.so.1", "file too short"]);
}

fn nccl_is_kept_to_its_simple_protocol(rank: &Rank) {
    rank.init();
    assert_eq!(env::var("NCCL_PROTO").unwrap(), "simple");
    assert!(lines().iter().any(|line| line.contains("NCCL_PROTO=simple")));

    // SAFETY: no device is open, so the rank still has one thread.
    unsafe { env::remove_var("NCCL_PROTO") };
    rank.init();
    assert_eq!(env::var("NCCL_PROTO").unwrap(), "simple", "NCCL reads it again for each communicator");
}

fn the_users_choice_of_nccl_protocol_stands(rank: &Rank) {
    rank.init();
    assert_eq!(env::var("NCCL_PROTO").unwrap(), "LL");
}

fn send_recv_is_kept_from_ll(rank: &Rank, has_ll_buffers: bool) {
    rank.init();
    assert_eq!(env::var("NCCL_P2P_LL_THRESHOLD").ok().as_deref(), has_ll_buffers.then_some("0"));
}

/// `getenv` walks the array with no lock, so the one that it has begun on must be neither changed nor freed.
fn a_thread_that_is_reading_the_environment_is_not_disturbed(rank: &Rank) {
    unsafe extern "C" {
        static mut environ: *const usize;
    }
    // After this the array is on the heap, as it is once NCCL has read its files.
    rank.set_variable("OFI_NCCL_FORCE_PRODUCT_NAME", "p5en.48xlarge");
    // SAFETY: the rank has one thread.
    let (array, len) = (unsafe { environ }, env::vars_os().count() + 1);
    // SAFETY: the array has an entry for each variable, and then NULL. That it stays is what is being tested.
    let read = || Vec::from_iter((0..len).map(|at| unsafe { array.add(at).read_volatile() }));
    let before = read();
    rank.init();
    assert_eq!((env::var("NCCL_PROTO").unwrap(), env::var_os("NCCL_TOPO_FILE")), ("simple".into(), None));
    assert!(read() == before, "the array has been changed or freed");
}

const DEFAULT_NAME: &str = "libnccl-net.so";

fn the_default_name_leads_to_the_plugin_once_nccl_has_forgotten_its_own(rank: &Rank) {
    let mut net = rank.init();
    for _ in 0..3 {
        net.finalize();
        net.unload();
        net = Net::load(Path::new(DEFAULT_NAME), rank.version).init().unwrap();
        exchange(rank, &net, MIXED, 5);
    }
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(maps.lines().any(|line| line.contains(" rw-p ") && line.ends_with("[stack]")), "an executable stack");
    expect_no_warning();
}

fn the_default_name_is_left_to_others_where_nccl_remembers(rank: &Rank) {
    rank.init();
    // SAFETY: with this flag nothing is loaded, so no code runs.
    assert!(unsafe { Library::open(Some(DEFAULT_NAME), RTLD_NOW | libc::RTLD_NOLOAD) }.is_err());
}

fn another_plugin_keeps_the_default_name(rank: &Rank) {
    fs::write("other.c", "const char *ncclNetPlugin_v11 = \"other\";").unwrap();
    let flags = ["-shared", "-fPIC", "-Wl,-soname,libnccl-net.so", "other.c", "-o", "other.so"];
    assert!(Command::new("cc").args(flags).status().unwrap().success());
    Net::load(Path::new("./other.so"), 11);
    rank.init();
    expect_warning(&[DEFAULT_NAME, "another plugin", "NCCL_NET_PLUGIN_REF_COUNT=1"]);
    assert_eq!(Net::load(Path::new(DEFAULT_NAME), 11).name(), c"other");
}

fn the_plugin_survives_being_unloaded_and_loaded_again(rank: &Rank) {
    for _ in 0..3 {
        let net = rank.init();
        exchange(rank, &net, MIXED, 20);
        net.finalize();
        net.unload();
        // SAFETY: with this flag nothing is loaded, so no code runs.
        let resident = unsafe { Library::open(Some(&rank.library), RTLD_NOW | libc::RTLD_NOLOAD) };
        assert!(resident.is_ok(), "the library was unmapped under its threads");
    }
    expect_no_warning();
}
