//! Running one side of a transfer on its side of a bed.

use std::fs::File;
use std::os::fd::AsFd;
use std::thread::{Scope, ScopedJoinHandle};

use multirail::Runtime;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::bed::Bed;

/// Gives `work` a runtime with all the rails of side 0 or 1. No other thread may use that runtime, since a caller's
/// thread may open its sockets, and only this one is in the side's network namespace.
pub(crate) fn spawn_on_side<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    bed: &'scope Bed,
    side: usize,
    work: impl FnOnce(Runtime) -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    scope.spawn(move || {
        if bed.rdma().is_none() {
            let file = File::open(format!("/run/netns/{}", bed.namespace(side))).expect("cannot open the namespace");
            move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network)).expect("cannot enter it");
        }
        let runtime = super::runtime(&[("transport.interfaces", &bed.interfaces(side, 0..bed.rails()))]);
        assert_eq!(runtime.devices()[0].info().rails.len(), bed.rails());
        work(runtime)
    })
}
