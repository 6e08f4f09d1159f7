//! The completion queues of one NIC. Nearly always there is one.
//!
//! ofi_rxm leaves a closed endpoint in its queue's wait set, and crashes on it at the next attempt
//! to sleep. There, each replaceable endpoint has a queue that closes with it.
//!
//! So it has on efa-direct before libfabric 2.3, which leaves a closed endpoint's completions in the
//! queue and follows their pointers, and wherever an endpoint has its own domain.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::epoll;

use super::domain::Domain;
use super::domains::Domains;
use super::queue::Queue;
use super::quirks::Quirks;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::Endpoint;

pub(super) struct Queues {
    /// The main queue, and then those of the endpoints, by [`Endpoint`].
    slots: [Option<Queue>; Self::SLOTS],
    /// Watches every queue's descriptor, if there are several.
    merged: Option<OwnedFd>,
    quirks: Quirks,
}

impl Queues {
    const SLOTS: usize = 4;

    pub(super) fn open(domain: &Domain, quirks: Quirks) -> Result<Self> {
        let offer = &domain.offer;
        let queue_per_endpoint =
            quirks.queue_per_endpoint || offer.is_efa_before(2, 3) || offer.has_domain_per_endpoint();
        let quirks = Quirks { queue_per_endpoint, ..quirks };
        let mut queues = Self { slots: Default::default(), merged: None, quirks };
        if quirks.queue_per_endpoint {
            queues.merged = Some(epoll::create(epoll::CreateFlags::CLOEXEC).map_err(cannot_watch)?);
        }
        if queues.serving(None, domain)?.wait_fd().is_none() {
            queues.merged = None;
        }
        Ok(queues)
    }

    /// The queue to which `endpoint` is to be bound. `None` is the control endpoint.
    pub(super) fn serving(&mut self, endpoint: Option<Endpoint>, domain: &Domain) -> Result<&Queue> {
        let slot = endpoint.filter(|_| self.quirks.queue_per_endpoint).map_or(0, |endpoint| endpoint as usize + 1);
        let queue = match self.slots[slot].take() {
            Some(queue) => queue,
            None => Queue::open(domain, self.quirks).and_then(|queue| self.watch(&queue).map(|()| queue))?,
        };
        Ok(self.slots[slot].insert(queue))
    }

    /// Has `queue` wake whoever sleeps on [`Self::wait_fd`].
    pub(super) fn watch(&self, queue: &Queue) -> Result<()> {
        let Some((merged, fd)) = self.merged.as_ref().zip(descriptor(queue)) else { return Ok(()) };
        epoll::add(merged, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN).map_err(cannot_watch)
    }

    /// `queue` is being watched.
    pub(super) fn adopt(&mut self, endpoint: Endpoint, queue: Queue) {
        self.slots[endpoint as usize + 1] = Some(queue);
    }

    /// Gives up the queue that `endpoint` had to itself, which must outlive it.
    pub(super) fn retire(&mut self, endpoint: Endpoint) -> Option<Queue> {
        let queue = self.slots[endpoint as usize + 1].take()?;
        if let Some((merged, fd)) = self.merged.as_ref().zip(descriptor(&queue)) {
            // It can fail only if the descriptor is not being watched.
            let _ = epoll::delete(merged, fd);
        }
        Some(queue)
    }

    pub(super) fn slots_used(&self) -> usize {
        if self.quirks.queue_per_endpoint { Self::SLOTS } else { 1 }
    }

    /// Makes progress on each queue. Returns whether any has something to report.
    #[inline(always)]
    pub(super) fn fill(&mut self) -> bool {
        match &mut self.slots {
            [Some(only), ..] if !self.quirks.queue_per_endpoint => only.fill(),
            slots => fill_each(slots),
        }
    }

    #[inline(always)]
    pub(super) fn get(&mut self, slot: usize) -> Option<&mut Queue> {
        self.slots[slot].as_mut()
    }

    pub(super) fn wait_fd(&self) -> Option<RawFd> {
        self.merged.as_ref().map(AsRawFd::as_raw_fd).or_else(|| self.slots[0].as_ref()?.wait_fd())
    }

    pub(super) fn may_sleep(&mut self, domains: &mut Domains) -> bool {
        let mut queues = self.slots.iter_mut().zip([None].into_iter().chain(Endpoint::ALL.map(Some)));
        queues.all(|(queue, endpoint)| queue.as_mut().is_none_or(|queue| queue.may_sleep(domains.of(endpoint))))
    }
}

#[inline(never)]
fn fill_each(slots: &mut [Option<Queue>]) -> bool {
    slots.iter_mut().flatten().fold(false, |any, queue| queue.fill() | any)
}

fn descriptor(queue: &Queue) -> Option<BorrowedFd<'_>> {
    // SAFETY: the descriptor is open for as long as its queue.
    queue.wait_fd().map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
}

fn cannot_watch(cause: rustix::io::Errno) -> Error {
    Error::new(ErrorKind::Fabric, format!("cannot watch a completion queue: {cause}"))
}
