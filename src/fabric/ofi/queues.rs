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
    main: Queue,
    /// By [`Endpoint`].
    own: [Option<Queue>; 3],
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
        let (main, flags) = (Queue::open(domain, quirks)?, epoll::CreateFlags::CLOEXEC);
        let merged = (queue_per_endpoint && main.wait_fd().is_some())
            .then(|| epoll::create(flags))
            .transpose()
            .map_err(cannot_watch)?;
        let queues = Self { own: Default::default(), main, merged, quirks };
        queues.watch(&queues.main)?;
        Ok(queues)
    }

    /// The queue to which `endpoint` is to be bound. `None` is the control endpoint.
    pub(super) fn serving(&mut self, endpoint: Option<Endpoint>, domain: &Domain) -> Result<&Queue> {
        let Some(endpoint) = endpoint.filter(|_| self.quirks.queue_per_endpoint) else { return Ok(&self.main) };
        let queue = match self.own[endpoint as usize].take() {
            Some(queue) => queue,
            None => Queue::open(domain, self.quirks).and_then(|queue| self.watch(&queue).map(|()| queue))?,
        };
        Ok(self.own[endpoint as usize].insert(queue))
    }

    /// Has `queue` wake whoever sleeps on [`Self::wait_fd`].
    pub(super) fn watch(&self, queue: &Queue) -> Result<()> {
        let Some((merged, fd)) = self.merged.as_ref().zip(descriptor(queue)) else { return Ok(()) };
        epoll::add(merged, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN).map_err(cannot_watch)
    }

    /// `queue` is being watched.
    pub(super) fn adopt(&mut self, endpoint: Endpoint, queue: Queue) {
        self.own[endpoint as usize] = Some(queue);
    }

    /// Gives up the queue that `endpoint` had to itself, which must outlive it.
    pub(super) fn retire(&mut self, endpoint: Endpoint) -> Option<Queue> {
        let queue = self.own[endpoint as usize].take()?;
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
        self.main.fill() | (self.quirks.queue_per_endpoint && fill_each(&mut self.own))
    }

    /// The main queue has slot 0, and those of the endpoints follow.
    #[inline(always)]
    pub(super) fn get(&mut self, slot: usize) -> Option<&mut Queue> {
        slot.checked_sub(1).map_or(Some(&mut self.main), |endpoint| self.own[endpoint].as_mut())
    }

    pub(super) fn wait_fd(&self) -> Option<RawFd> {
        self.merged.as_ref().map(AsRawFd::as_raw_fd).or_else(|| self.main.wait_fd())
    }

    pub(super) fn may_sleep(&mut self, domains: &mut Domains) -> bool {
        let mut own = self.own.iter_mut().zip(Endpoint::ALL);
        self.main.may_sleep(domains.of(None))
            && own
                .all(|(queue, endpoint)| queue.as_mut().is_none_or(|queue| queue.may_sleep(domains.of(Some(endpoint)))))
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
