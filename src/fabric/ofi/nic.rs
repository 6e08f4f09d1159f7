//! One open NIC: the [`Fabric`] trait's calls, and the life of its endpoints.

use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::Arc;

use libfabric_sys as sys;

use super::buffers::{Buffer, Pages, Pool};
use super::descriptors::Descriptors;
use super::destinations::Destinations;
use super::domain::Domain;
use super::ledger::{Ledger, Work};
use super::offer::{Offer, Quirks, TAG_BITS};
use super::port::{Port, Span, Verb};
use super::queues::Queues;
use super::regions::Regions;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Abilities, Destination, Endpoint, Event, Fabric, OpId, Operation, Refusal, Route};
use crate::memory::Memory;
use crate::wire::{Address, RegionId, RemoteKey};

/// Packet buffers that are kept posted, if the provider takes so many.
const RECEIVES_MAX: usize = 128;

/// The most send buffers of one route: 64 MiB.
pub(super) const SENDS_MAX: usize = 4096;

/// With this many in use, the rest are kept for destinations that have none.
pub(super) const SENDS_SHARED_MAX: usize = 1024;

/// The most send buffers that one destination holds on one route.
pub(super) const SENDS_PER_DESTINATION_MAX: u32 = 64;

/// The tcp provider queues injected packets without limit. So after this many, one takes a buffer,
/// whose completion shows that the destination is still taking them.
pub(super) const INJECT_RUN_MAX: u32 = 63;

/// How many ready sockets one read of the queue is sure to serve.
const SOCKETS_PER_READ: usize = 64;

/// The turns that a broken socket needs to be read to its end, with some to spare.
const READS_PER_SOCKET: usize = 4;

/// The fields drop in this order, which is one that libfabric allows.
pub(super) struct Parts {
    /// Indexed by [`Endpoint`].
    pub(super) ports: [Option<Port>; 3],
    pub(super) ledger: Ledger,
    regions: Regions,
    pub(super) receive_pool: Pool,
    /// What every [`Work::Trap`] receives into. Nothing reads it.
    pub(super) trap_room: Pages,
    /// Indexed by [`Route`].
    pub(super) send_pools: [Pool; 2],
    pub(super) destinations: Destinations,
    pub(super) queues: Queues,
    domain: Domain,

    /// Receive buffers that have yet to be posted again.
    pub(super) idle_receives: Vec<Buffer>,
    /// Endpoints whose [`Work::Trap`] has yet to be posted again.
    pub(super) idle_traps: Vec<Endpoint>,
    pub(super) abilities: Abilities,
    quirks: Quirks,
    descriptors: Descriptors,
    /// Where an injected packet is put together.
    scratch: Vec<u8>,
    inject_max: usize,
    /// Set once something could not be closed, and may therefore still touch memory.
    unfenced: Option<Error>,
}

pub(super) struct Nic {
    control: ManuallyDrop<Port>,
    parts: ManuallyDrop<Parts>,
    owner_pid: u32,
}

impl Nic {
    pub(super) fn new(offer: &Offer, quirks: Quirks, abilities: Abilities) -> Result<Self> {
        let domain = Domain::open(offer)?;
        let mut queues = Queues::open(&domain, quirks)?;
        let destinations = Destinations::open(&domain)?;
        let (ledger, trap_room) = (Ledger::new()?, Pages::new(abilities.packet_max)?);
        let control = ManuallyDrop::new(Port::open(&domain, &destinations, queues.serving(None, &domain)?)?);
        let inject_max = offer.sending().inject_size.min(abilities.packet_max);
        let parts = ManuallyDrop::new(Parts {
            ports: [None, None, None],
            ledger,
            regions: Regions::new(&domain, abilities.write),
            receive_pool: Pool::default(),
            trap_room,
            send_pools: Default::default(),
            descriptors: Descriptors::new(queues.wait_fd().filter(|_| !quirks.runs_alone(offer.options.progress))),
            destinations,
            queues,
            domain,
            idle_receives: Vec::new(),
            idle_traps: Vec::new(),
            abilities,
            quirks,
            scratch: Vec::with_capacity(inject_max),
            inject_max,
            unfenced: None,
        });
        let mut nic = Self { control, parts, owner_pid: std::process::id() };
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
            _ => self.regions.detach(endpoint, &mut self.domain),
        }
    }

    fn fence(&mut self, endpoint: Endpoint, sink: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        let Some(port) = self.ports[endpoint as usize].take() else { return Ok(()) };
        self.shut(endpoint, port, sink)?;
        self.drain(sink)?;
        self.queues.retire(endpoint);
        // A provider may drop an endpoint's work without a word.
        let closed = Error::new(ErrorKind::Cancelled, "the endpoint was closed");
        for work in self.ledger.take_all(endpoint) {
            self.settle(work, Err(closed.clone()), sink);
        }
        self.idle_traps.retain(|&idle| idle != endpoint);
        if endpoint == Endpoint::Spare {
            self.send_pools[Route::Spare as usize] = Pool::default();
        }
        Ok(())
    }
}

#[cold]
fn misuse(what: &str) -> Refusal {
    Refusal::Failed(Error::new(ErrorKind::InvalidInput, what))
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
        let (parts, len) = (&mut *self.parts, head.len() + body.len());
        let port = match route {
            Route::Control => &*self.control,
            Route::Spare => {
                parts.ports[Endpoint::Spare as usize].as_ref().ok_or_else(|| misuse("the endpoint is closed"))?
            }
        };
        if len > parts.abilities.packet_max {
            return Err(misuse("the packet is larger than the rail allows"));
        }
        let entry = parts.destinations.get(to).ok_or_else(|| misuse("the destination is unknown"))?;
        let (handle, backlog) = (entry.handle, entry.backlog(route));

        if len <= parts.inject_max && backlog.injected < INJECT_RUN_MAX {
            parts.scratch.clear();
            parts.scratch.extend_from_slice(head);
            parts.scratch.extend_from_slice(body);
            // SAFETY: the destination is resolved, and the packet is small enough.
            unsafe { port.inject(handle, &parts.scratch) }?;
            backlog.injected += 1;
            return Ok(());
        }

        let pool = &mut parts.send_pools[route as usize];
        let pool_max = if backlog.buffers == 0 { SENDS_MAX } else { SENDS_SHARED_MAX };
        if backlog.buffers == SENDS_PER_DESTINATION_MAX || pool.in_use() >= pool_max {
            return Err(Refusal::Again);
        }
        let buffer = pool.take(&mut parts.domain, port, sys::FI_SEND).map_err(Refusal::Failed)?;
        let span = pool.span(buffer, len);
        // SAFETY: the buffer holds `len` bytes, and is ours until the ledger gives the work back.
        unsafe {
            span.start.copy_from_nonoverlapping(head.as_ptr(), head.len());
            span.start.add(head.len()).copy_from_nonoverlapping(body.as_ptr(), body.len());
            parts.ledger.post(port, Verb::Send { to: handle }, span, Work::PacketOut { buffer, route, to })
        }
        .inspect_err(|_| pool.give_back(buffer))?;
        backlog.buffers += 1;
        backlog.injected = 0;
        Ok(())
    }

    fn post(&mut self, id: OpId, operation: &Operation) -> Result<(), Refusal> {
        let parts = &mut *self.parts;
        let can = &parts.abilities;
        let takes_tag = |tag: u64| can.tagged && tag >> TAG_BITS == 0;
        let mut handle = |to| {
            parts.destinations.get(to).map(|entry| entry.handle).ok_or_else(|| misuse("the destination is unknown"))
        };
        let (endpoint, slice, verb, able) = match *operation {
            Operation::Write { to, ref source, target, notice } => {
                let able = if notice.is_some() { can.write_notice } else { can.write };
                (Endpoint::Outbound, source, Verb::Write { to: handle(to)?, target, notice }, able)
            }
            Operation::Send { to, ref source, tag } => {
                (Endpoint::Outbound, source, Verb::SendTagged { to: handle(to)?, tag }, takes_tag(tag))
            }
            Operation::Receive { ref target, tag } => {
                (Endpoint::Inbound, target, Verb::ReceiveTagged { tag }, takes_tag(tag))
            }
            Operation::Fill { .. } | Operation::Flush { .. } => return Err(misuse("the rail takes host memory only")),
        };
        if !able || !(1..=can.operation_max).contains(&slice.len()) {
            return Err(misuse("the operation is beyond the rail's abilities"));
        }
        let port = parts.ports[endpoint as usize].as_ref().ok_or_else(|| misuse("the endpoint is closed"))?;
        let descriptor = parts.regions.descriptor(slice.place().0, endpoint);
        let descriptor = descriptor.ok_or_else(|| misuse("the memory is not registered"))?;
        let span = Span { start: slice.as_ptr(), len: slice.len(), descriptor };
        // SAFETY: ability and destination are checked above, and the slice keeps the memory valid.
        unsafe { parts.ledger.post(port, verb, span, Work::Operation { id, endpoint, slice: slice.clone() }) }
    }

    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        let read = self.parts.read_batch(sink);
        if let Err(error) = self.parts.repost(&self.control).and(read) {
            sink(Event::Fault(error));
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
        let queue = parts.queues.serving(Some(endpoint), &parts.domain)?;
        let port =
            Port::open(&parts.domain, &parts.destinations, queue).inspect_err(|_| parts.queues.retire(endpoint))?;
        if let Err(error) = parts.regions.attach(endpoint, &port, &mut parts.domain) {
            // There has been no progress, so the endpoint has accepted nothing.
            parts.unfenced = parts.detach(endpoint).and(port.close()).err();
            parts.queues.retire(endpoint);
            return Err(error);
        }
        parts.ports[endpoint as usize] = Some(port);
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
        let mut fenced = parts.unfenced.is_none();
        for endpoint in [Endpoint::Inbound, Endpoint::Outbound, Endpoint::Spare] {
            fenced &= parts.fence(endpoint, &mut |_| ()).is_ok();
        }
        fenced &= parts.hang_up(&self.control, &mut |_| ()).is_ok();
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
