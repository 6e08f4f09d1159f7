//! Checks packets and operations against the rail's limits, and hands them to the provider.

use std::sync::Arc;

use libfabric_sys::{self as sys, fi_addr_t};

use super::ledger::Work;
use super::nic::Parts;
use super::offer::TAG_BITS;
use super::port::{Port, Span, Verb};
use super::regions::Regions;
use crate::error::{Error, ErrorKind};
use crate::fabric::{Destination, Endpoint, OpId, Operation, Refusal, Route};
use crate::memory::{Slice, SliceRef};
use crate::wire::{Piece, RemoteKey};

/// The most send buffers of one route. Only the pages that packets have filled take memory.
pub(super) const SENDS_MAX: usize = 4096;

/// With this many in use, the rest are kept for destinations that have none.
pub(super) const SENDS_SHARED_MAX: usize = 1024;

/// The most send buffers that one destination holds on one route.
pub(super) const SENDS_PER_DESTINATION_MAX: u32 = 64;

/// The tcp provider queues injected packets without limit. So after this many, one takes a buffer,
/// whose completion shows that the destination is still taking them.
pub(super) const INJECT_RUN_MAX: u32 = 63;

/// The same on `efa`, where each holds an entry of a queue that all peers share.
pub(super) const EFA_INJECT_RUN_MAX: u32 = 7;

/// About what one entry of that queue carries.
const EFA_PACKET_LEN: usize = 8192;

/// The most fills and flushes in flight. Their buffers come to 4 MiB.
pub(super) const READS_MAX: usize = 256;

/// What the staging buffers are for.
pub(super) const STAGING_ACCESS: u64 = sys::FI_RECV | sys::FI_READ | sys::FI_REMOTE_READ;

/// The most that a flush reads.
const FLUSH_LEN: usize = 4;

#[cold]
fn misuse(what: &str) -> Refusal {
    Refusal::Failed(Error::new(ErrorKind::InvalidInput, what))
}

#[inline(always)]
fn open(ports: &[Option<Port>; 3], endpoint: Endpoint) -> Result<&Port, Refusal> {
    ports[endpoint as usize].as_ref().ok_or_else(|| misuse("the endpoint is closed"))
}

#[inline(always)]
fn port_of<'a>(route: Route, control: &'a Port, ports: &'a [Option<Port>; 3]) -> Result<&'a Port, Refusal> {
    route.endpoint().map_or(Ok(control), |endpoint| open(ports, endpoint))
}

#[inline(always)]
fn span_for(regions: &Regions, slice: SliceRef, endpoint: Endpoint, able: bool) -> Result<Span, Refusal> {
    if !able {
        return Err(misuse("the operation is beyond the rail's abilities"));
    }
    regions.span(slice, endpoint).ok_or_else(|| misuse("the memory is not registered for that"))
}

impl Parts {
    /// A packet that lies in `lent` is not copied. The provider must then need no descriptors.
    #[inline(always)]
    pub(super) fn send_packet(
        &mut self,
        control: &Port,
        route: Route,
        to: Destination,
        packet: &[u8],
        lent: Option<&Arc<Vec<u8>>>,
    ) -> Result<(), Refusal> {
        let (handle, entry) = self.destinations.reach(to, route.endpoint())?;
        let may_inject = packet.len() <= self.inject_max && !entry.doubted;
        entry.doubted = false;
        let backlog = entry.backlog(route);
        if !self.packet_shares[route as usize].admits(backlog.packets) {
            return Err(Refusal::Again);
        } else if !may_inject || backlog.injected >= self.inject_run_max {
            return self.send_in_buffer(control, route, to, packet, lent);
        }
        // SAFETY: the destination is resolved, and the packet is small enough.
        unsafe { port_of(route, control, &self.ports)?.inject(handle, packet) }?;
        backlog.injected += 1;
        Ok(())
    }

    #[inline(never)]
    fn send_in_buffer(
        &mut self,
        control: &Port,
        route: Route,
        to: Destination,
        packet: &[u8],
        lent: Option<&Arc<Vec<u8>>>,
    ) -> Result<(), Refusal> {
        let (port, from, len) = (port_of(route, control, &self.ports)?, route.endpoint(), packet.len());
        if len > self.abilities.packet_max {
            return Err(misuse("the packet is larger than the rail allows"));
        }
        let (handle, entry) = self.destinations.reach(to, from)?;
        let (backlog, shares) = (entry.backlog(route), &mut self.packet_shares[route as usize]);
        let pool = &mut self.send_pools[route as usize];
        let pool_max = if backlog.buffers == 0 { SENDS_MAX } else { SENDS_SHARED_MAX };
        if backlog.buffers == SENDS_PER_DESTINATION_MAX || pool.in_use() >= pool_max {
            return Err(Refusal::Again);
        }
        // A packet that is lent takes one too, untouched, so that the same limits hold.
        let buffer = pool.take(self.domains.of(from), port, sys::FI_SEND).map_err(Refusal::Failed)?;
        let mut span = pool.span(buffer, len);
        let packets = backlog.injected + len.div_ceil(EFA_PACKET_LEN).max(1) as u32;
        let work = || Work::PacketOut { buffer, route, to, packets, _lent: lent.cloned() };
        // SAFETY: either buffer holds `len` bytes, and the work keeps it unchanged until the ledger gives that back.
        // A send only reads.
        unsafe {
            match lent {
                Some(lent) => span.start = lent[..len].as_ptr().cast_mut(),
                None => span.start.copy_from_nonoverlapping(packet.as_ptr(), len),
            }
            self.ledger.post(port, Verb::Send { to: handle }, span, work)
        }
        .inspect_err(|_| pool.give_back(buffer))?;
        backlog.buffers += 1;
        backlog.injected = 0;
        backlog.packets += packets;
        shares.take(packets);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn write(
        &mut self,
        id: OpId,
        to: Destination,
        source: SliceRef,
        pieces: Option<&[Piece]>,
        target: RemoteKey,
        notice: Option<u64>,
    ) -> Result<(), Refusal> {
        let able = if notice.is_some() { self.abilities.write_notice } else { self.abilities.write };
        if let Some(pieces) = pieces {
            let (pieces_max, len) = (self.abilities.pieces_max, pieces.iter().map(|piece| piece.len).sum());
            let fits = |piece: &Piece| source.part(piece.from, piece.len).is_some();
            let able =
                able && pieces_max > 1 && pieces.len() <= pieces_max && pieces.iter().all(fits) && self.takes(len);
            return self.send(id, to, source, able, |to| Verb::Scatter { to, target, notice, pieces }).map(drop);
        }
        let (carried, follows) = if self.quirks.verbs { (None, notice) } else { (notice, None) };
        let index = self.send(id, to, source, able && self.takes(source.len()), |to| Verb::Write {
            to,
            target,
            notice: carried,
        })?;
        if let Some(notice) = follows
            && self.send_notice(to, notice).is_err()
        {
            self.ledger.postpone_notice(index, notice);
        }
        Ok(())
    }

    pub(super) fn post(&mut self, id: OpId, operation: &Operation) -> Result<(), Refusal> {
        let has_tags = self.abilities.tagged;
        let takes_tag = |tag: u64| has_tags && tag >> TAG_BITS == 0;
        match *operation {
            Operation::Write { to, ref source, ref pieces, target, notice } => {
                self.write(id, to, source.borrow(), pieces.as_deref(), target, notice)
            }
            Operation::Send { to, ref source, tag } => {
                self.has_sent_tagged = true;
                self.send(id, to, source.borrow(), takes_tag(tag) && self.takes(source.len()), |to| Verb::SendTagged {
                    to,
                    tag,
                })
                .map(drop)
            }
            Operation::Receive { ref target, tag } => {
                let (endpoint, slice) = (Endpoint::Inbound, target.clone());
                let span =
                    span_for(&self.regions, target.borrow(), endpoint, takes_tag(tag) && self.takes(target.len()))?;
                let work = || Work::Operation { id, endpoint, slice, to: None, late_notice: None };
                // SAFETY: the ability is checked, and the slice keeps the memory valid.
                unsafe { self.ledger.post(open(&self.ports, endpoint)?, Verb::ReceiveTagged { tag }, span, work) }
                    .map(drop)
            }
            Operation::Fill { ref bytes, ref target } => self.read(id, target, Some(bytes)),
            Operation::Flush { ref target } => self.read(id, target, None),
        }
    }

    #[inline(always)]
    fn takes(&self, len: usize) -> bool {
        (1..=self.abilities.operation_max).contains(&len)
    }

    /// Posts on the outbound endpoint. Returns its place in the ledger.
    #[inline(always)]
    fn send<'a>(
        &mut self,
        id: OpId,
        to: Destination,
        source: SliceRef,
        able: bool,
        verb: impl FnOnce(fi_addr_t) -> Verb<'a>,
    ) -> Result<usize, Refusal> {
        let endpoint = Endpoint::Outbound;
        let (handle, entry) = self.destinations.reach(to, Some(endpoint))?;
        let (span, port) = (span_for(&self.regions, source, endpoint, able)?, open(&self.ports, endpoint)?);
        if !self.outbound_shares.admits(entry.operations) {
            return Err(Refusal::Again);
        }
        let work = || Work::Operation { id, endpoint, slice: source.to_slice(), to: Some(to), late_notice: None };
        // SAFETY: ability and destination are checked above, and the slice keeps the memory valid.
        let index = unsafe { self.ledger.post(port, verb(handle), span, work) }?;
        entry.operations += 1;
        self.outbound_shares.take(1);
        Ok(index)
    }

    /// Has the inbound endpoint read from itself: `bytes` into `slice`, or else a little of `slice`.
    fn read(&mut self, id: OpId, slice: &Slice, bytes: Option<&[u8]>) -> Result<(), Refusal> {
        let fits = |bytes: &[u8]| bytes.len() == slice.len() && bytes.len() <= self.abilities.packet_max;
        if !self.abilities.accelerator || !slice.is_on_accelerator() || !bytes.is_none_or(fits) {
            return Err(misuse("the operation is beyond the rail's abilities"));
        }
        let port = open(&self.ports, Endpoint::Inbound)?;
        let (region, offset) = slice.place();
        let registered = self.regions.span(slice.borrow(), Endpoint::Inbound).zip(self.regions.key(region));
        let (span, key) = registered.ok_or_else(|| misuse("the memory is not registered for that"))?;
        if self.staging.in_use() - self.notice_receives == READS_MAX {
            return Err(Refusal::Again);
        }
        let itself = match self.itself {
            Some(itself) => itself,
            None => *self
                .itself
                .insert(self.destinations.resolve(&port.address(), &port.address()).map_err(Refusal::Failed)?),
        };
        let (from, _) = self.destinations.reach(itself, Some(Endpoint::Inbound))?;
        let domain = self.domains.of(Some(Endpoint::Inbound));
        let buffer = self.staging.take(domain, port, STAGING_ACCESS).map_err(Refusal::Failed)?;
        let (span, source) = match bytes {
            Some(bytes) => {
                // SAFETY: the buffer holds that many bytes, and is ours until the ledger gives the work back.
                unsafe {
                    self.staging.span(buffer, bytes.len()).start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
                };
                (span, self.staging.key(buffer).expect("the pool is registered while the endpoint is open"))
            }
            None => {
                (self.staging.span(buffer, slice.len().min(FLUSH_LEN)), RemoteKey { base: key.base + offset, ..key })
            }
        };
        let work = || Work::Read { id, slice: slice.clone(), buffer };
        // SAFETY: accelerator memory is registered only where there is RMA. The work holds both ends of the read.
        unsafe { self.ledger.post(port, Verb::Read { from, source }, span, work) }
            .map(drop)
            .inspect_err(|_| self.staging.give_back(buffer))
    }
}
