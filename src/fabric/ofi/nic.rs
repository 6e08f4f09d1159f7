//! One open NIC: the [`Fabric`] trait's calls, and the life of its endpoints.

use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::Arc;

use libfabric_sys as sys;

use super::buffers::{Buffer, Pages, Pool};
use super::descriptors::Descriptors;
use super::destinations::Destinations;
use super::domain::Domain;
use super::features::Features;
use super::ledger::Ledger;
use super::offer::Offer;
use super::port::Port;
use super::queues::Queues;
use super::quirks::Quirks;
use super::regions::Regions;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Abilities, Destination, Endpoint, Event, Fabric, OpId, Operation, Refusal, Route};
use crate::memory::Memory;
use crate::wire::{Address, PACKET_MAX, RegionId, RemoteKey};

/// Packet buffers that are kept posted, if the provider takes so many.
const RECEIVES_MAX: usize = 128;

/// How many ready sockets one read of the queue is sure to serve.
const SOCKETS_PER_READ: usize = 64;

/// The turns that a broken socket needs to be read to its end, with some to spare.
const READS_PER_SOCKET: usize = 4;

/// The fields drop in this order, which is one that libfabric allows.
pub(super) struct Parts {
    /// Indexed by [`Endpoint`].
    pub(super) ports: [Option<Port>; 3],
    pub(super) ledger: Ledger,
    pub(super) regions: Regions,
    pub(super) receive_pool: Pool,
    /// What every trap receives into. Nothing reads it.
    pub(super) trap_room: Pages,
    /// Indexed by [`Route`].
    pub(super) send_pools: [Pool; 2],
    /// For fills and flushes. It goes with the inbound endpoint.
    pub(super) staging: Pool,
    pub(super) destinations: Destinations,
    pub(super) queues: Queues,
    pub(super) domain: Domain,

    /// Receive buffers that have yet to be posted again.
    pub(super) idle_receives: Vec<Buffer>,
    /// Endpoints whose trap has yet to be posted again.
    pub(super) idle_traps: Vec<Endpoint>,
    /// The inbound endpoint, once it has read from itself.
    pub(super) itself: Option<Destination>,
    pub(super) abilities: Abilities,
    quirks: Quirks,
    descriptors: Descriptors,
    /// Where an injected packet is put together.
    pub(super) scratch: Vec<u8>,
    pub(super) inject_max: usize,
    /// Set once something could not be closed, and may therefore still touch memory.
    unfenced: Option<Error>,
}

pub(super) struct Nic {
    control: ManuallyDrop<Port>,
    parts: ManuallyDrop<Parts>,
    owner_pid: u32,
    /// The event queue is read each time that this wraps. It holds only what is logged, and has a lock.
    polls: u8,
}

impl Nic {
    pub(super) fn new(offer: &Offer, subnet_mask: Address) -> Result<Self> {
        let (domain, quirks) = (Domain::open(offer)?, offer.query.quirks);
        let mut queues = Queues::open(&domain, quirks)?;
        let mut destinations = Destinations::new(&domain);
        let (ledger, trap_room) = (Ledger::new()?, Pages::new(PACKET_MAX)?);
        let (vector, queue) = (destinations.serving(None, &domain)?, queues.serving(None, &domain)?);
        let control = ManuallyDrop::new(Port::open(&domain, vector, queue, Features::default())?);
        let abilities = offer.abilities(&control, subnet_mask);
        let inject_max = control.size(sys::FI_OPT_INJECT_MSG_SIZE).unwrap_or(usize::MAX);
        let inject_max = inject_max.min(offer.sending().inject_size).min(abilities.packet_max);
        let parts = ManuallyDrop::new(Parts {
            ports: [None, None, None],
            ledger,
            regions: Regions::new(&domain, abilities.write),
            receive_pool: Pool::default(),
            trap_room,
            send_pools: Default::default(),
            staging: Pool::default(),
            descriptors: Descriptors::new(
                queues.wait_fd().filter(|_| !quirks.runs_alone(offer.query.options.progress)),
            ),
            destinations,
            queues,
            domain,
            idle_receives: Vec::new(),
            idle_traps: Vec::new(),
            itself: None,
            abilities,
            quirks,
            scratch: Vec::with_capacity(inject_max),
            inject_max,
            unfenced: None,
        });
        let mut nic = Self { control, parts, owner_pid: std::process::id(), polls: 0 };
        let parts = &mut *nic.parts;
        for _ in 0..offer.receiving().size.clamp(1, RECEIVES_MAX) {
            parts.idle_receives.push(parts.receive_pool.take(&mut parts.domain, &nic.control, sys::FI_RECV)?);
        }
        parts.repost(&nic.control)?;
        nic.open(Endpoint::Outbound)?;
        nic.open(Endpoint::Inbound)?;
        Ok(nic)
    }
}

impl Parts {
    /// Breaks the connections that `port` has accepted, and lets the provider clear them away.
    ///
    /// Otherwise the native tcp provider frees the endpoint while sockets that it has not yet heard
    /// from still point to it, and 1.17's `tcp;ofi_rxm` frees a half-received message twice.
    fn hang_up(&mut self, port: &Port, sink: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        if !self.quirks.hang_up_first {
            return Ok(());
        }
        let sockets = self.descriptors.hang_up(&port.address());
        (0..(sockets / SOCKETS_PER_READ + 1) * READS_PER_SOCKET).try_for_each(|_| self.drain(sink))
    }

    /// Closes `port` and the registrations that go with it. On failure it may be left open.
    fn shut(&mut self, endpoint: Endpoint, port: Port, sink: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        let port = ManuallyDrop::new(port);
        self.hang_up(&port, sink)?;
        if self.domain.binds_to_endpoints() {
            self.detach(endpoint)?;
        }
        ManuallyDrop::into_inner(port).close()?;
        self.detach(endpoint)
    }

    fn detach(&mut self, endpoint: Endpoint) -> Result<()> {
        match endpoint {
            Endpoint::Spare => self.send_pools[Route::Spare as usize].deregister(&mut self.domain),
            Endpoint::Outbound => self.regions.detach(endpoint, &mut self.domain),
            Endpoint::Inbound => {
                self.staging.deregister(&mut self.domain)?;
                self.regions.detach(endpoint, &mut self.domain)
            }
        }
    }

    fn open_port(&mut self, endpoint: Endpoint, wanted: Features) -> Result<Port> {
        let vector = self.destinations.serving(Some(endpoint), &self.domain)?;
        Port::open(&self.domain, vector, self.queues.serving(Some(endpoint), &self.domain)?, wanted)
    }

    /// Closes what a closed endpoint had to itself.
    fn retire(&mut self, endpoint: Endpoint) {
        self.queues.retire(endpoint);
        self.destinations.retire(endpoint);
    }

    fn fence(&mut self, endpoint: Endpoint, sink: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        let Some(port) = self.ports[endpoint as usize].take() else { return Ok(()) };
        self.shut(endpoint, port, sink)?;
        self.drain(sink)?;
        self.retire(endpoint);
        // A provider may drop an endpoint's work without a word.
        let closed = Error::new(ErrorKind::Cancelled, "the endpoint was closed");
        for work in self.ledger.take_all(endpoint) {
            self.settle(work, Err(closed.clone()), sink);
        }
        self.idle_traps.retain(|&idle| idle != endpoint);
        match endpoint {
            Endpoint::Spare => self.send_pools[Route::Spare as usize] = Pool::default(),
            Endpoint::Outbound => {}
            Endpoint::Inbound => {
                self.staging = Pool::default();
                self.itself.take().inspect(|&itself| self.destinations.forget(itself));
            }
        }
        Ok(())
    }
}

impl Fabric for Nic {
    fn abilities(&self) -> Abilities {
        self.parts.abilities
    }

    fn control_address(&self) -> Address {
        self.control.address()
    }

    fn inbound_address(&self) -> Address {
        self.parts.ports[Endpoint::Inbound as usize].as_ref().map_or(Address::NONE, Port::address)
    }

    fn outbound_address(&self) -> Address {
        self.parts.ports[Endpoint::Outbound as usize].as_ref().map_or(Address::NONE, Port::address)
    }

    fn resolve(&mut self, address: &Address) -> Result<Destination> {
        self.parts.destinations.resolve(address, &self.control.address())
    }

    fn forget(&mut self, destination: Destination) {
        self.parts.destinations.forget(destination);
    }

    fn register(&mut self, memory: &Arc<Memory>) -> Result<()> {
        let parts = &mut *self.parts;
        parts.regions.insert(memory, &mut parts.domain, &parts.ports)
    }

    fn key(&self, region: RegionId) -> Option<RemoteKey> {
        let writable = self.parts.abilities.write && self.parts.ports[Endpoint::Inbound as usize].is_some();
        self.parts.regions.key(region).filter(|_| writable)
    }

    fn deregister(&mut self, region: RegionId) {
        let parts = &mut *self.parts;
        if parts.unfenced.is_none() {
            parts.regions.remove(region, &mut parts.domain);
        }
    }

    fn send_packet(&mut self, route: Route, to: Destination, head: &[u8], body: &[u8]) -> Result<(), Refusal> {
        self.parts.send_packet(&self.control, route, to, head, body)
    }

    fn post(&mut self, id: OpId, operation: &Operation) -> Result<(), Refusal> {
        self.parts.post(id, operation)
    }

    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        // Buffers go back at the next poll, so that posting them does not delay what they brought.
        let reposted = self.parts.repost(&self.control);
        if let Err(error) = reposted.and(self.parts.read_batch(sink)) {
            sink(Event::Fault(error));
        }
        self.polls = self.polls.wrapping_add(1);
        if self.polls == 0 {
            self.parts.read_events(sink);
        }
    }

    fn close(&mut self, endpoint: Endpoint, sink: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        if let Err(error) = self.parts.fence(endpoint, sink) {
            self.parts.unfenced = Some(error);
        }
        if let Err(error) = self.parts.repost(&self.control) {
            sink(Event::Fault(error));
        }
        self.parts.unfenced.clone().map_or(Ok(()), Err)
    }

    fn open(&mut self, endpoint: Endpoint) -> Result<()> {
        let parts = &mut *self.parts;
        parts.unfenced.clone().map_or(Ok(()), Err)?;
        if parts.ports[endpoint as usize].is_some() {
            return Ok(());
        }
        let promised = if endpoint == Endpoint::Spare { Features::default() } else { parts.domain.offer.features() };
        let port = parts.open_port(endpoint, promised).inspect_err(|_| parts.retire(endpoint))?;
        let attached = match port.features() {
            features if features == promised => parts.regions.attach(endpoint, &port, &mut parts.domain),
            // NCCL has chosen its protocols by what was promised.
            _ => Err(Error::new(ErrorKind::Fabric, "the provider refuses an endpoint option that it took before")),
        };
        if let Err(error) = attached {
            // There has been no progress, so the endpoint has accepted nothing.
            parts.unfenced = parts.detach(endpoint).and(port.close()).err();
            parts.retire(endpoint);
            return Err(error);
        }
        parts.ports[endpoint as usize] = Some(port);
        if endpoint == Endpoint::Inbound {
            parts.destinations.admit_writers();
        }
        if parts.quirks.native_tcp {
            parts.idle_traps.push(endpoint);
        }
        parts.descriptors.sweep();
        // The next poll tries again, and reports a failure.
        let _ = parts.repost(&self.control);
        Ok(())
    }

    fn wait_fd(&self) -> Option<RawFd> {
        self.parts.queues.wait_fd()
    }

    fn may_sleep(&mut self) -> bool {
        let parts = &mut *self.parts;
        // With no receive posted, an arriving packet might not wake anyone.
        let deaf = parts.idle_receives.len() == parts.receive_pool.in_use();
        let quiet = !deaf && parts.queues.may_sleep(&parts.domain);
        if quiet {
            parts.descriptors.sweep_if_due();
        }
        quiet
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        // A forked child shares the sockets and epoll sets, and would take them from its parent.
        if std::process::id() != self.owner_pid {
            return;
        }
        let parts = &mut *self.parts;
        let mut endpoints = [Endpoint::Inbound, Endpoint::Outbound, Endpoint::Spare].into_iter();
        let failure = parts.unfenced.take().or_else(|| endpoints.find_map(|it| parts.fence(it, &mut |_| ()).err()));
        // Requests fail once their rails are dropped, and that hands their buffers back.
        if let Some(error) = failure {
            let words = "multirail: aborting, because late data could corrupt memory: cannot close an endpoint";
            let _ = writeln!(std::io::stderr(), "{words}: {error}");
            std::process::abort();
        }
        // The control endpoint touches only our own buffers, so if it stays open a leak will do.
        let mut fenced = parts.hang_up(&self.control, &mut |_| ()).is_ok();
        if parts.domain.binds_to_endpoints() {
            for pool in [&mut parts.receive_pool, &mut parts.send_pools[Route::Control as usize]] {
                fenced &= pool.deregister(&mut parts.domain).is_ok();
            }
        }
        // SAFETY: neither field is used again.
        unsafe {
            if ManuallyDrop::take(&mut self.control).close().is_ok() && fenced {
                ManuallyDrop::drop(&mut self.parts);
            }
        }
    }
}
