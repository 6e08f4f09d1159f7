//! What cxi does in some releases only. `closing.rs` checks that its fence takes keys back.

use super::rerun::in_releases;
use super::*;

#[test]
fn it_is_found_where_it_states_an_older_api_than_its_library() {
    in_releases(&["release-1.22", "release-2.3"], |_| closing::assert_writes_work(&mut Pair::open(Kind::Cxi)));
}

#[test]
fn a_descriptor_that_is_always_ready_is_not_slept_on() {
    in_releases(&["release-2.0", "release-2.1"], |release| {
        let mut side = Side::open(Kind::Cxi);
        assert_eq!(side.fabric.wait_fd().is_some(), release == "release-2.1");
        side.fabric.wait_fd().inspect(|_| sleeping::fall_asleep(&mut side));
    });
}
