//! Running one side of a transfer in a network namespace.

use std::fs::File;
use std::os::fd::AsFd;
use std::thread::{Scope, ScopedJoinHandle};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// A runtime must be made and used by `work` alone, since a caller's thread may open its sockets.
pub(crate) fn spawn_in<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    namespace: &str,
    work: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    let file = File::open(format!("/run/netns/{namespace}")).unwrap_or_else(|error| panic!("{namespace}: {error}"));
    scope.spawn(move || {
        move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network)).expect("cannot enter the namespace");
        work()
    })
}
