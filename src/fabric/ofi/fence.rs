//! Replacing an endpoint, so that nothing that used the old one touches user memory again.
//!
//! | Provider | What stops late data |
//! |---|---|
//! | tcp, shm, efa-direct, `efa` | Closing the endpoint |
//! | `cxi` | Closing its registrations, whose keys are ours and do not come back |
//! | verbs, and a later `efa` than `efa_close.rs` knows | Closing its registrations. The endpoint closes later |

use std::mem::ManuallyDrop;

use super::buffers::Pool;
use super::features::Features;
use super::fresh::Fresh;
use super::nic::Parts;
use super::port::Port;
use super::retired::Retired;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Endpoint, Event, Refusal, Route};

/// How many ready sockets one read of the queue is sure to serve.
const SOCKETS_PER_READ: usize = 64;

/// The turns that a broken socket needs to be read to its end, with some to spare.
const READS_PER_SOCKET: usize = 4;

impl Parts {
    /// Does what [`Fabric::close`](crate::fabric::Fabric::close) promises. On failure the endpoint may be left open.
    pub(super) fn fence(&mut self, endpoint: Endpoint, sink: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        let Some(port) = self.ports[endpoint as usize].take().map(ManuallyDrop::new) else { return Ok(()) };
        let (unclosed, mid_send) = if self.domains.are_separate() {
            self.drain(sink)?;
            let mid_send = endpoint == Endpoint::Outbound && self.sends_in_software();
            (self.cut_off(endpoint, port)?, mid_send)
        } else {
            self.close_port(endpoint, port, sink)?;
            self.drain(sink)?;
            (None, false)
        };
        // A provider may drop an endpoint's work without a word.
        let closed = Error::new(ErrorKind::Cancelled, "the endpoint was closed");
        for work in self.ledger.take_all(endpoint) {
            self.settle(work, Err(closed.clone()), sink);
        }
        self.idle_traps.retain(|&idle| idle != endpoint);
        if let Some(itself) = self.itself.take_if(|_| endpoint == Endpoint::Inbound) {
            self.destinations.forget(itself);
        }
        self.retire(endpoint, unclosed, mid_send);
        Ok(())
    }

    /// Whether the outbound endpoint may hold a send that the provider cuts into packets by itself.
    fn sends_in_software(&self) -> bool {
        self.ledger.has_operations(Endpoint::Outbound) && (self.has_sent_tagged || !self.nic_writes)
    }

    /// Takes user memory away from an endpoint that has its own domain. Returns it if it has yet to be closed.
    /// Its queue must not be read again here: the provider's work still points to the registrations.
    fn cut_off(&mut self, endpoint: Endpoint, port: ManuallyDrop<Port>) -> Result<Option<Port>> {
        let offer = &self.domains.main().offer;
        let domain_stays = self.domains.are_used_again();
        // Before 2.5 a close that waits also copies user memory, so it has to be waited for. The spare has none.
        let must_wait = offer.is_efa_before(2, 5) && (endpoint != Endpoint::Spare || domain_stays);
        let unclosed = if port.skip_wait(offer) || must_wait {
            if domain_stays && offer.domain_lists_work() && endpoint != Endpoint::Inbound {
                // SAFETY: that is efa, and only those that these endpoints have sent to send to them.
                unsafe { self.destinations.withdraw(endpoint) };
            }
            ManuallyDrop::into_inner(port).close()?;
            None
        } else {
            Some(port)
        };
        self.regions.detach(endpoint, &mut self.domains)?;
        Ok(unclosed.map(ManuallyDrop::into_inner))
    }

    /// Closes an endpoint of the main domain, and the registrations that go with it.
    fn close_port(
        &mut self,
        endpoint: Endpoint,
        port: ManuallyDrop<Port>,
        sink: &mut dyn FnMut(Event<'_>),
    ) -> Result<()> {
        self.hang_up(&port, sink)?;
        if self.domains.main().binds_to_endpoints() {
            self.detach(endpoint)?;
        }
        ManuallyDrop::into_inner(port).close()?;
        self.detach(endpoint)
    }

    /// Breaks the connections that `port` has accepted, and lets the provider clear them away.
    ///
    /// Otherwise the native tcp provider frees the endpoint while sockets that it has not yet heard
    /// from still point to it, and 1.17's `tcp;ofi_rxm` frees a half-received message twice.
    pub(super) fn hang_up(&mut self, port: &Port, sink: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        if !self.quirks.hang_up_first {
            return Ok(());
        }
        let sockets = self.descriptors.hang_up(&port.address());
        (0..(sockets / SOCKETS_PER_READ + 1) * READS_PER_SOCKET).try_for_each(|_| self.drain(sink))
    }

    /// Closes the registrations that go with `endpoint`.
    fn detach(&mut self, endpoint: Endpoint) -> Result<()> {
        let domain = self.domains.of(Some(endpoint));
        match endpoint {
            Endpoint::Spare => self.send_pools[Route::Spare as usize].deregister(domain)?,
            Endpoint::Outbound => {}
            Endpoint::Inbound => self.staging.deregister(domain)?,
        }
        self.regions.detach(endpoint, &mut self.domains)
    }

    /// Closes what `endpoint` had to itself. If that includes a domain, another thread does it.
    fn retire(&mut self, endpoint: Endpoint, port: Option<Port>, mid_send: bool) {
        let buffers = match endpoint {
            Endpoint::Spare => self.send_pools[Route::Spare as usize].take_all(),
            Endpoint::Outbound => Pool::new(0),
            Endpoint::Inbound => self.staging.take_all(),
        };
        let (queue, vector) = (self.queues.retire(endpoint), self.destinations.retire(endpoint));
        match self.domains.retire(endpoint, mid_send) {
            Some(domain) => self.closers.close(Retired { port, _buffers: buffers, _vector: vector, queue, domain }),
            None => drop((port, buffers, vector, queue)),
        }
    }

    /// Opens `endpoint`, which is closed, and registers every region that it needs.
    pub(super) fn reopen(&mut self, endpoint: Endpoint) -> Result<(), Refusal> {
        self.closers.check_room().map_err(Refusal::Failed)?;
        let opened = match self.domains.offer_for_new(endpoint) {
            Some(offer) => {
                let fresh = self.openers.poll(endpoint, offer, self.promised(endpoint))?;
                self.adopt(endpoint, fresh)
            }
            None => self.open_here(endpoint),
        };
        opened.map_err(Refusal::Failed)
    }

    /// The same, on this thread.
    pub(super) fn open_here(&mut self, endpoint: Endpoint) -> Result<()> {
        let port = self.open_port(endpoint).inspect_err(|_| self.retire(endpoint, None, false))?;
        self.put_to_use(endpoint, port)
    }

    fn adopt(&mut self, endpoint: Endpoint, fresh: Fresh) -> Result<()> {
        self.queues.watch(&fresh.queue)?;
        self.queues.adopt(endpoint, fresh.queue);
        self.destinations.adopt(endpoint, fresh.vector);
        self.domains.adopt(endpoint, fresh.domain);
        self.put_to_use(endpoint, fresh.port)
    }

    fn promised(&self, endpoint: Endpoint) -> Features {
        if endpoint == Endpoint::Spare { Features::default() } else { self.domains.main().offer.features() }
    }

    fn put_to_use(&mut self, endpoint: Endpoint, port: Port) -> Result<()> {
        let attached = match port.features() {
            features if features == self.promised(endpoint) => self.regions.attach(endpoint, &port, &mut self.domains),
            // NCCL has chosen its protocols by what was promised.
            _ => Err(Error::new(ErrorKind::Fabric, "the provider refuses an endpoint option that it took before")),
        };
        if let Err(error) = attached {
            // There has been no progress, so the endpoint has accepted nothing.
            self.unfenced = self.detach(endpoint).and(port.close()).err();
            self.retire(endpoint, None, false);
            return Err(error);
        }
        self.ports[endpoint as usize] = Some(port);
        if endpoint == Endpoint::Inbound {
            self.destinations.admit_writers();
        }
        if self.quirks.native_tcp {
            self.idle_traps.push(endpoint);
        }
        self.descriptors.sweep();
        Ok(())
    }

    fn open_port(&mut self, endpoint: Endpoint) -> Result<Port> {
        let wanted = self.promised(endpoint);
        let domain = self.domains.serving(endpoint)?;
        let vector = self.destinations.serving(Some(endpoint), domain)?;
        Port::open(domain, vector, self.queues.serving(Some(endpoint), domain)?, wanted)
    }
}
