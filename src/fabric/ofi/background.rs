//! Threads for the calls that would hold a rail up.

use std::io;
use std::thread::{self, JoinHandle};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The cores of whoever opened the NIC. A new thread would inherit the one core that the rail is pinned to.
#[derive(Clone, Copy)]
pub(super) struct Background(Option<CpuSet>);

impl Background {
    pub(super) fn here() -> Self {
        Self(sched_getaffinity(None).ok())
    }

    pub(super) fn spawn<T: Send + 'static>(
        self,
        name: &str,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<JoinHandle<T>> {
        thread::Builder::new().name(name.into()).spawn(move || {
            // It is only a courtesy to the rail.
            _ = self.0.map(|cores| sched_setaffinity(None, &cores));
            work()
        })
    }
}
