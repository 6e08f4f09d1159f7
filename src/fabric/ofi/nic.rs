//! One open NIC: the [`Fabric`] trait's calls, and all that they work on.

use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::Arc;

use libfabric_sys as sys;

use super::background::Background;
use super::buffers::{Pages, Pool};
use super::descriptors::Descriptors;
use super::destinations::Destinations;
use super::domains::Domains;
use super::features::Features;
use super::fresh::Openers;
use super::knocks::Knocks;
use super::ledger::{Inbox, Ledger};
use super::offer::Offer;
use super::port::Port;
use super::posting::{EFA_INJECT_RUN_MAX, INJECT_RUN_MAX};
use super::queues::Queues;
use super::quirks::Quirks;
use super::regions::Regions;
use super::resolver::Resolver;
use super::retired::Closers;
use super::shares::Shares;
use crate::error::{Error, Result};
use crate::fabric::{Abilities, Destination, Endpoint, Event, Fabric, OpId, Operation, Refusal, Route};
use crate::hint::likely;
use crate::memory::{Memory, SliceRef};
use crate::wire::{Address, PACKET_MAX, Piece, RegionId, RemoteKey};

/// Packet buffers that are kept posted, if the provider takes so many.
const RECEIVES_MAX: usize = 128;
/// How many of those a tcp rail begins with. There a packet can wait in its socket, and since buffers fill in turn, only
/// a few stay in the cache. But a packet that has half arrived holds its receive for as long as its sender is stopped or
/// cut off. So the rail adds one for each address that it learns, and each spare endpoint that it opens.
const TCP_RECEIVES_MIN: usize = 2;

/// What `ofi_rxm` pins for a rail's three endpoints once they have connections: two pools of 17 MiB each.
const VERBS_BUFFERS: usize = 102 << 20;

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
    /// For fills, flushes and notices. It goes with the inbound endpoint.
    pub(super) staging: Pool,
    pub(super) destinations: Destinations,
    pub(super) queues: Queues,
    pub(super) domains: Domains,
    pub(super) openers: Openers,
    pub(super) closers: Closers,

    /// Those that have yet to be posted again.
    pub(super) idle_receives: Vec<Inbox>,
    /// Endpoints whose trap has yet to be posted again.
    pub(super) idle_traps: Vec<Endpoint>,
    /// The receives for notices that are posted.
    pub(super) notice_receives: usize,
    /// The inbound endpoint, once it has read from itself.
    pub(super) itself: Option<Destination>,
    pub(super) abilities: Abilities,
    pub(super) quirks: Quirks,
    pub(super) descriptors: Descriptors,
    pub(super) inject_max: usize,
    pub(super) inject_run_max: u32,
    /// Indexed by [`Route`].
    pub(super) packet_shares: [Shares; 2],
    pub(super) outbound_shares: Shares,
    /// False where the provider imitates writes with sends.
    pub(super) nic_writes: bool,
    pub(super) has_sent_tagged: bool,
    /// Set once something could not be closed, and may therefore still touch memory.
    pub(super) unfenced: Option<Error>,
}

pub(crate) struct Nic {
    control: ManuallyDrop<Port>,
    parts: ManuallyDrop<Parts>,
    resolver: Option<Resolver>,
    knocks: Option<Knocks>,
    owner_pid: u32,
    /// The event queue is read each time that this wraps. It holds only what is logged, and has a lock.
    polls: u8,
    /// Why receives could not be posted again, or the queue read, until a poll has reported it.
    fault: Option<Error>,
}

impl Nic {
    pub(super) fn new(offer: &Offer, subnet_mask: Address) -> Result<Self> {
        let (mut domains, quirks) = (Domains::open(offer)?, offer.query.quirks);
        // A shortage would otherwise show only as connections that the provider turns down in silence.
        if quirks.verbs {
            domains.of(None).check_room_to_pin(VERBS_BUFFERS)?;
        }
        let domain = domains.main();
        let mut queues = Queues::open(domain, quirks)?;
        let mut destinations = Destinations::new(domain);
        let (ledger, trap_room) = (Ledger::new()?, Pages::new(PACKET_MAX)?);
        let (vector, queue) = (destinations.serving(None, domain)?, queues.serving(None, domain)?);
        let control = ManuallyDrop::new(Port::open(domain, vector, queue, Features::default())?);
        let abilities = offer.abilities(&control, subnet_mask);
        let inject_max = control.size(sys::FI_OPT_INJECT_MSG_SIZE).unwrap_or(usize::MAX);
        let inject_max = inject_max.min(offer.sending().inject_size).min(abilities.packet_max);
        let shares = |endpoint, divisor| match offer.is_efa_rdm() {
            true => Shares::new(offer.sized_for(endpoint).sending().size, divisor),
            false => Shares::UNLIMITED,
        };
        let pool = || Pool::new(abilities.packet_max);
        let parts = ManuallyDrop::new(Parts {
            ports: [None, None, None],
            ledger,
            regions: Regions::new(&domains, abilities.write),
            receive_pool: pool(),
            trap_room,
            send_pools: [pool(), pool()],
            staging: pool(),
            descriptors: Descriptors::new(
                queues.wait_fd().filter(|_| !quirks.runs_alone(offer.query.options.progress)),
            ),
            destinations,
            queues,
            domains,
            openers: Openers::new(Background::here()),
            closers: Closers::new(Background::here()),
            idle_receives: Vec::new(),
            idle_traps: Vec::new(),
            notice_receives: 0,
            itself: None,
            abilities,
            quirks,
            inject_max,
            inject_run_max: if offer.is_efa_rdm() { EFA_INJECT_RUN_MAX } else { INJECT_RUN_MAX },
            packet_shares: [shares(None, 8), shares(Some(Endpoint::Spare), 8)],
            outbound_shares: shares(Some(Endpoint::Outbound), 2),
            nic_writes: !offer.is_efa_rdm() || control.flag(sys::FI_OPT_EFA_EMULATED_WRITE) == Some(false),
            has_sent_tagged: false,
            unfenced: None,
        });
        let resolver = Resolver::new(offer, &control.address());
        let (knocks, owner_pid) = (Knocks::new(&parts.quirks), std::process::id());
        let mut nic = Self { control, parts, resolver, knocks, owner_pid, polls: 0, fault: None };
        (0..if quirks.native_tcp { TCP_RECEIVES_MIN } else { RECEIVES_MAX }).try_for_each(|_| nic.add_receive())?;
        let parts = &mut *nic.parts;
        // If there is no room to pin send buffers, that is better known now than at the first connect.
        let sends = &mut parts.send_pools[Route::Control as usize];
        sends.take(parts.domains.of(None), &nic.control, sys::FI_SEND).map(|buffer| sends.give_back(buffer))?;
        parts.open_here(Endpoint::Outbound)?;
        parts.open_here(Endpoint::Inbound)?;
        parts.repost(&nic.control)?;
        // efa pins its receive buffers at the first poll.
        if quirks.efa {
            let mut first_fault = None;
            let sink = &mut |event: Event<'_>| {
                if let Event::Fault(error) = event {
                    first_fault.get_or_insert(error);
                }
            };
            nic.parts.drain(sink)?;
            nic.parts.read_events(sink);
            first_fault.map_or(Ok(()), Err)?;
        }
        Ok(nic)
    }

    /// Has the next poll post one more receive for packets, unless the rail has all that it may.
    fn add_receive(&mut self) -> Result<()> {
        let Parts { receive_pool, domains, ledger, idle_receives, abilities, .. } = &mut *self.parts;
        if receive_pool.in_use() < domains.main().offer.receiving().size.clamp(1, RECEIVES_MAX) {
            let buffer = receive_pool.take(domains.of(None), &self.control, sys::FI_RECV)?;
            idle_receives.push(ledger.add_inbox(receive_pool.span(buffer, abilities.packet_max)));
        }
        Ok(())
    }

    /// Buffers go back at the poll after the one that emptied them, so that posting them does not delay what they brought.
    #[inline(always)]
    fn repost(&mut self) {
        if let Err(error) = self.parts.repost(&self.control) {
            self.note_fault(error);
        }
    }

    /// Has the end of this poll, or of the next, report it.
    #[cold]
    fn note_fault(&mut self, error: Error) {
        (self.fault, self.polls) = (Some(error), u8::MAX);
    }

    #[inline(never)]
    fn repost_and_fill(&mut self) -> bool {
        self.repost();
        self.parts.queues.fill() || self.fault.is_some()
    }

    #[cold]
    fn tidy(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        self.fault.take().into_iter().for_each(|error| sink(Event::Fault(error)));
        self.parts.read_events(sink);
        self.knocks.iter_mut().for_each(Knocks::close_unwanted);
    }

    /// Runs `send`, unless it might block.
    #[inline(never)]
    fn send_promptly(
        &mut self,
        to: Destination,
        from: Option<Endpoint>,
        send: impl FnOnce(&mut Parts, &Port) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        if let Some(resolver) = &mut self.resolver
            && !resolver.admits(to, from, &self.parts.destinations.reach(to, from)?.1.address)
        {
            return Err(Refusal::Again);
        }
        let result = send(&mut self.parts, &self.control);
        self.resolver.iter_mut().for_each(|resolver| resolver.note_send(to, from, result.is_ok()));
        result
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
        self.add_receive()?;
        self.parts.destinations.resolve(address, &self.control.address())
    }

    fn forget(&mut self, destination: Destination) {
        self.resolver.iter_mut().for_each(|resolver| resolver.forget(|to, _| to == destination));
        self.knocks.iter_mut().for_each(|knocks| knocks.forget(destination));
        self.parts.destinations.forget(destination);
    }

    fn register(&mut self, memory: &Arc<Memory>) -> Result<()> {
        let parts = &mut *self.parts;
        parts.regions.insert(memory, &mut parts.domains, &parts.ports)
    }

    fn key(&self, region: RegionId) -> Option<RemoteKey> {
        let writable = self.parts.abilities.write && self.parts.ports[Endpoint::Inbound as usize].is_some();
        self.parts.regions.key(region).filter(|_| writable)
    }

    fn deregister(&mut self, region: RegionId) {
        let parts = &mut *self.parts;
        if parts.unfenced.is_none() {
            parts.regions.remove(region, &mut parts.domains);
        }
    }

    #[inline(always)]
    fn send_packet(&mut self, route: Route, to: Destination, packet: &[u8]) -> Result<(), Refusal> {
        if route == Route::Control && likely(self.resolver.is_none()) {
            return self.parts.send_packet(&self.control, Route::Control, to, packet, None);
        }
        self.send_promptly(to, route.endpoint(), move |parts, control| {
            parts.send_packet(control, route, to, packet, None)
        })
    }

    fn lend_packet(&mut self, to: Destination, buffer: &Arc<Vec<u8>>, len: usize) -> Result<(), Refusal> {
        if self.resolver.is_some() || self.parts.domains.main().needs_descriptors() {
            return self.send_packet(Route::Control, to, &buffer[..len]);
        }
        self.parts.send_packet(&self.control, Route::Control, to, &buffer[..len], Some(buffer))
    }

    fn is_refused(&mut self, to: Destination) -> Result<bool> {
        let parts = &mut *self.parts;
        let Ok((_, entry)) = parts.destinations.reach(to, None) else { return Ok(false) };
        match &mut self.knocks {
            Some(knocks) => knocks.is_refused(to, &self.control.address(), &entry.address),
            None => Ok(parts.quirks.efa && entry.take_refusal()),
        }
    }

    fn post(&mut self, id: OpId, operation: &Operation) -> Result<(), Refusal> {
        match *operation {
            Operation::Write { to, .. } if self.resolver.is_some() => {
                self.send_promptly(to, Some(Endpoint::Outbound), |parts, _| parts.post(id, operation))
            }
            _ => self.parts.post(id, operation),
        }
    }

    #[inline(always)]
    fn write(
        &mut self,
        id: OpId,
        to: Destination,
        source: SliceRef,
        pieces: Option<&[Piece]>,
        target: RemoteKey,
        notice: Option<u64>,
    ) -> Result<(), Refusal> {
        if likely(self.resolver.is_none()) {
            return self.parts.write(id, to, source, pieces, target, notice);
        }
        self.send_promptly(to, Some(Endpoint::Outbound), move |parts, _| {
            parts.write(id, to, source, pieces, target, notice)
        })
    }

    #[inline(always)]
    fn has_events(&mut self) -> bool {
        if !self.parts.idle_receives.is_empty() || self.parts.lacks_other_receives() {
            return self.repost_and_fill();
        }
        self.parts.queues.fill()
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        self.repost();
        if let Err(error) = self.parts.read_batch(sink) {
            self.note_fault(error);
        }
        self.polls = self.polls.wrapping_add(1);
        if self.polls == 0 {
            self.tidy(sink);
        }
    }

    fn close(&mut self, endpoint: Endpoint, sink: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        self.resolver.iter_mut().for_each(|resolver| resolver.forget(|_, from| from == Some(endpoint)));
        if let Err(error) = self.parts.fence(endpoint, sink) {
            self.parts.unfenced = Some(error);
        }
        if let Err(error) = self.parts.repost(&self.control) {
            sink(Event::Fault(error));
        }
        self.parts.unfenced.clone().map_or(Ok(()), Err)
    }

    fn open(&mut self, endpoint: Endpoint) -> Result<(), Refusal> {
        let parts = &mut *self.parts;
        parts.unfenced.clone().map_or(Ok(()), Err).map_err(Refusal::Failed)?;
        if parts.ports[endpoint as usize].is_some() {
            return Ok(());
        }
        parts.reopen(endpoint)?;
        // We cannot see a peer connect from a new spare endpoint. But its ping has us open one too, so count that.
        if endpoint == Endpoint::Spare {
            self.add_receive().unwrap_or_else(|error| self.note_fault(error));
        }
        // The next poll tries again, and reports a failure.
        let _ = self.parts.repost(&self.control);
        Ok(())
    }

    fn wait_fd(&self) -> Option<RawFd> {
        self.parts.queues.wait_fd()
    }

    fn may_sleep(&mut self) -> bool {
        self.repost();
        let parts = &mut *self.parts;
        // With no receive posted, an arriving packet might not wake anyone.
        let deaf = parts.idle_receives.len() == parts.receive_pool.in_use();
        let quiet = !deaf && parts.queues.may_sleep(&mut parts.domains);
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
        if parts.domains.main().binds_to_endpoints() {
            for pool in [&mut parts.receive_pool, &mut parts.send_pools[Route::Control as usize]] {
                fenced &= pool.deregister(parts.domains.of(None)).is_ok();
            }
        }
        let offer = &parts.domains.main().offer;
        parts.queues.get(0).into_iter().for_each(|queue| queue.discard_until_quiet(offer.quiet_before_close()));
        self.control.skip_wait(offer);
        // SAFETY: neither field is used again.
        unsafe {
            if ManuallyDrop::take(&mut self.control).close().is_ok() && fenced {
                ManuallyDrop::drop(&mut self.parts);
            }
        }
    }
}
