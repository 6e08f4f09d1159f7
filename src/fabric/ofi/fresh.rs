//! Opens a replacement endpoint that has its own domain, on a thread of its own.
//!
//! That creates queues on the NIC and pins megabytes of buffers, which would hold up every rail of the caller's thread.

use std::thread::JoinHandle;

use super::background::Background;
use super::domain::Domain;
use super::features::Features;
use super::offer::Offer;
use super::port::Port;
use super::queue::Queue;
use super::vector::Vector;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Endpoint, Refusal};

/// An endpoint that nothing has used yet, and all that it has to itself. The fields drop in this order.
pub(super) struct Fresh {
    pub(super) port: Port,
    pub(super) vector: Vector,
    pub(super) queue: Queue,
    pub(super) domain: Domain,
}

impl Fresh {
    fn open(offer: &Offer, wanted: Features) -> Result<Self> {
        let domain = Domain::open(offer)?;
        let (vector, queue) = (Vector::open(&domain)?, Queue::open(&domain, offer.query.quirks)?);
        Ok(Self { port: Port::open(&domain, &vector, &queue, wanted)?, vector, queue, domain })
    }
}

/// The threads that are opening one NIC's endpoints. Dropping it waits for them.
pub(super) struct Openers {
    /// By [`Endpoint`].
    threads: [Option<JoinHandle<Result<Fresh>>>; 3],
    background: Background,
}

impl Openers {
    pub(super) fn new(background: Background) -> Self {
        Self { threads: Default::default(), background }
    }

    /// Starts to open `endpoint`, or gives the result once there is one.
    pub(super) fn poll(&mut self, endpoint: Endpoint, offer: &Offer, wanted: Features) -> Result<Fresh, Refusal> {
        let failed = |why: String| Refusal::Failed(Error::new(ErrorKind::Fabric, why));
        let thread = &mut self.threads[endpoint as usize];
        if let Some(finished) = thread.take_if(|thread| thread.is_finished()) {
            return finished.join().map_err(|_| failed("opening it panicked".into()))?.map_err(Refusal::Failed);
        }
        if thread.is_none() {
            let offer = offer.clone();
            let spawned = self.background.spawn("multirail-open", move || Fresh::open(&offer, wanted));
            *thread = Some(spawned.map_err(|cause| failed(format!("cannot start a thread: {cause}")))?);
        }
        Err(Refusal::Again)
    }
}

impl Drop for Openers {
    fn drop(&mut self) {
        // No thread of ours may be inside libfabric when its destructors run at exit.
        self.threads.iter_mut().filter_map(Option::take).for_each(|thread| _ = thread.join());
    }
}
