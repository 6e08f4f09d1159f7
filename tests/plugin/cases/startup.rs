//! `init`: what it says when it cannot work, what it sets, and calling it again.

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
}

fn the_users_choice_of_nccl_protocol_stands(rank: &Rank) {
    rank.init();
    assert_eq!(env::var("NCCL_PROTO").unwrap(), "LL");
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
