//! Closes what a replaced endpoint leaves behind, on a thread of its own.
//!
//! Closing can take long: it unpins buffers, destroys a handle for each peer, and may wait for the
//! network. None of that holds up the fence, because the endpoint's registrations of user memory
//! are closed first, and the NIC checks every packet against them.

use std::thread::JoinHandle;

use super::background::Background;
use super::buffers::Pool;
use super::domain::Domain;
use super::port::Port;
use super::queue::Queue;
use super::vector::Vector;
use crate::error::{Error, ErrorKind, Result};

/// The most endpoints of one NIC that may be closing at once. Beyond that it opens no more.
const CLOSING_MAX: usize = 16;

/// The nice value of a closing thread, since a provider may wait by spinning.
const NICE: i32 = 10;

/// An endpoint that nothing uses any more, and all that it had to itself. The fields drop in this order.
pub(super) struct Retired {
    /// `None` if it is closed already.
    pub(super) port: Option<Port>,
    pub(super) _buffers: Pool,
    pub(super) _vector: Option<Vector>,
    pub(super) queue: Option<Queue>,
    pub(super) domain: Domain,
}

impl Retired {
    fn close(mut self) {
        // Only verbs needs this, and there a poll never touches user memory.
        if let Some(queue) = self.queue.as_mut().filter(|_| self.port.is_some() && self.domain.offer.query.quirks.verbs)
        {
            queue.discard_until_quiet(self.domain.offer.quiet_before_close());
        }
    }
}

/// The threads that are closing one NIC's endpoints. Dropping it waits for them.
pub(super) struct Closers {
    threads: Vec<JoinHandle<()>>,
    background: Background,
}

impl Closers {
    pub(super) fn new(background: Background) -> Self {
        Self { threads: Vec::new(), background }
    }

    pub(super) fn close(&mut self, retired: Retired) {
        // If no thread can be had, the closure is dropped here, which closes everything too.
        let spawned = self.background.spawn("multirail-close", move || {
            // It is only a courtesy to the other threads.
            _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICE);
            retired.close();
        });
        self.threads.extend(spawned);
    }

    pub(super) fn check_room(&mut self) -> Result<()> {
        self.threads.retain(|thread| !thread.is_finished());
        if self.threads.len() < CLOSING_MAX {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Limit, format!("the provider has yet to close {CLOSING_MAX} earlier endpoints")))
    }
}

impl Drop for Closers {
    fn drop(&mut self) {
        // No thread of ours may be inside libfabric when its destructors run at exit.
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
