//! A fabric in memory: seeded, in virtual time, and strict. A breach of the trait's rules panics.
#![forbid(unsafe_code)]

mod network;
mod profile;

use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub(crate) use self::network::{Cable, Faults, Network};
pub(crate) use self::profile::{Keys, Profile, plain};

use self::network::{Aim, Cargo, Flight, Port, Report, Stripe};
use super::{Abilities, Destination, Endpoint, Event, Fabric, OpId, Operation, Refusal, Route};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Kind, Memory, Slice};
use crate::wire::{Address, Header, Piece, RegionId, RemoteKey};

/// The most events that one poll reports.
const BATCH_MAX: usize = 8;

#[derive(Clone)]
pub(crate) struct SharedNetwork(Arc<Mutex<Network>>);

impl SharedNetwork {
    pub(crate) fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Network::new(seed))))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Network> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct SimFabric {
    network: SharedNetwork,
    pub(crate) nic: usize,
    abilities: Abilities,
    keys: Keys,
    control: usize,
    /// By [`Endpoint`]: its latest port, open or not.
    ports: [Option<usize>; 3],
    /// By [`Endpoint`]: when it will be ready, if it is being opened.
    opening: [Option<Duration>; 3],
}

impl SimFabric {
    /// The first byte of its addresses is `plane`, which `abilities` may or may not give as the subnet.
    pub(crate) fn new(network: &SharedNetwork, plane: u8, rate: f64, abilities: Abilities, keys: Keys) -> Self {
        let mut net = network.lock();
        let nic = net.add_nic(plane, rate, abilities);
        let [control, outbound, inbound] = [(); 3].map(|()| open_port(&mut net, nic, None));
        let ports = [None, Some(outbound), Some(inbound)];
        Self { network: network.clone(), nic, abilities, keys, control, ports, opening: [None; 3] }
    }

    fn port(&self, net: &Network, endpoint: Endpoint) -> Option<usize> {
        self.ports[endpoint as usize].filter(|&port| net.ports[port].open)
    }

    /// A connection to an endpoint that is not there is never made.
    fn connect(&self, net: &mut Network, to: Destination) -> Result<usize, Refusal> {
        let port = net.addresses.get(&net.nics[self.nic].destinations[to.0 as usize]).copied();
        let refused = net.chance(net.faults.again);
        port.filter(|&port| !refused && (net.ports[port].open || net.rng.bool())).ok_or(Refusal::Again)
    }

    fn address(&self, endpoint: Endpoint) -> Address {
        let net = self.network.lock();
        self.port(&net, endpoint).map_or(Address::NONE, |port| net.ports[port].address)
    }

    fn new_key(&self, net: &mut Network) -> RemoteKey {
        let key = net.rng.u64(..) >> if self.keys.narrow { 32 } else { 0 };
        RemoteKey { key, base: if self.keys.offsets { 0 } else { net.rng.u64(..1 << 47) } }
    }

    /// Starts a read from the inbound endpoint to itself: of `bytes` into `target`, or of `target`.
    fn read_self(&self, net: &mut Network, id: OpId, target: &Slice, bytes: Option<&[u8]>) -> Result<(), Refusal> {
        assert!(self.abilities.accelerator, "the provider cannot read from itself");
        assert!(bytes.is_none_or(|it| it.len() == target.len() && it.len() <= self.abilities.packet_max));
        let port = self.port(net, Endpoint::Inbound).expect("the inbound endpoint is open");
        if net.chance(net.faults.again) {
            return Err(Refusal::Again);
        }
        net.nics[self.nic].reads.insert(id, target.clone());
        net.launch(Flight { from: port, to: port, cargo: Cargo::Read(id, bytes.map(Vec::from)) }, net.now);
        Ok(())
    }

    fn take_reports(&self, most: usize, sink: &mut dyn FnMut(Event<'_>)) {
        for _ in 0..most {
            let Some(report) = self.network.lock().nics[self.nic].reports.pop_front() else { break };
            match report {
                Report::Packet(bytes) => sink(Event::Packet(&bytes)),
                Report::Landed(notice) => sink(Event::Landed(notice)),
                Report::Completed(op, true) => sink(Event::Completed(op, Ok(()))),
                Report::Completed(op, false) => sink(Event::Completed(op, Err(failure()))),
            }
        }
    }
}

fn failure() -> Error {
    Error::new(ErrorKind::Fabric, "a simulated failure")
}

fn open_port(net: &mut Network, nic: usize, reuse: Option<Address>) -> usize {
    let port = net.ports.len();
    let fresh = Address::new(&[&[net.nics[nic].plane][..], &(port as u32).to_le_bytes()].concat());
    let address = reuse.or(fresh).unwrap_or(Address::NONE);
    net.ports.push(Port { nic, address, open: true, reused: reuse.is_some() });
    net.addresses.insert(address, port);
    port
}

impl Fabric for SimFabric {
    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn control_address(&self) -> Address {
        self.network.lock().ports[self.control].address
    }

    fn inbound_address(&self) -> Address {
        self.address(Endpoint::Inbound)
    }

    fn outbound_address(&self) -> Address {
        self.address(Endpoint::Outbound)
    }

    fn resolve(&mut self, address: &Address) -> Result<Destination> {
        let nic = &mut self.network.lock().nics[self.nic];
        nic.ever_known.extend(self.abilities.known_writers.then_some(*address));
        Ok(Destination(nic.destinations.insert(*address) as u64))
    }

    fn forget(&mut self, destination: Destination) {
        self.network.lock().nics[self.nic].destinations.remove(destination.0 as usize);
    }

    fn register(&mut self, memory: &Arc<Memory>) -> Result<()> {
        let mut net = self.network.lock();
        if net.nics[self.nic].refuses_memory || (memory.kind() != Kind::Host && !self.abilities.accelerator) {
            return Err(failure());
        }
        let key = self.new_key(&mut net);
        assert!(net.nics[self.nic].regions.insert(memory.id(), (memory.clone(), key)).is_none());
        Ok(())
    }

    fn key(&self, region: RegionId) -> Option<RemoteKey> {
        let net = self.network.lock();
        self.port(&net, Endpoint::Inbound).filter(|_| self.abilities.write)?;
        net.nics[self.nic].regions.get(&region).map(|&(_, key)| key)
    }

    fn deregister(&mut self, region: RegionId) {
        let nic = &mut self.network.lock().nics[self.nic];
        let transfers = nic.sends.values().map(|it| &it.1).chain(nic.receives.values().map(|it| &it.1));
        let mut in_flight = transfers.chain(nic.reads.values());
        assert!(in_flight.all(|slice| slice.place().0 != region), "a region was deregistered under an operation");
        nic.regions.remove(&region);
    }

    fn send_packet(&mut self, route: Route, to: Destination, packet: &[u8]) -> Result<(), Refusal> {
        let net = &mut *self.network.lock();
        assert!(packet.len() <= self.abilities.packet_max, "a packet is too large");
        let from = match route {
            Route::Control => self.control,
            Route::Spare => self.port(net, Endpoint::Spare).expect("the spare endpoint is open"),
        };
        if net.nics[self.nic].short_of_memory {
            return Err(Refusal::Failed(Error::new(ErrorKind::Limit, "a simulated limit")));
        }
        packet[..packet.len().min(Header::LEN)].clone_into(&mut net.nics[self.nic].last_head);
        let to = self.connect(net, to)?;
        net.packets_sent += 1;
        let nic = &mut net.nics[self.nic];
        let left_at =
            nic.packets_left_at.map(|at| at.max(net.now) + Duration::from_secs_f64(packet.len() as f64 / nic.rate));
        nic.packets_left_at = left_at;
        for _ in 0..usize::from(!net.chance(net.faults.loss)) + usize::from(net.chance(net.faults.duplication)) {
            net.launch(Flight { from, to, cargo: Cargo::Packet(packet.to_vec()) }, left_at.unwrap_or(net.now));
        }
        Ok(())
    }

    fn post(&mut self, id: OpId, operation: &Operation) -> Result<(), Refusal> {
        let net = &mut *self.network.lock();
        let (Operation::Write { source: slice, .. }
        | Operation::Send { source: slice, .. }
        | Operation::Receive { target: slice, .. }
        | Operation::Fill { target: slice, .. }
        | Operation::Flush { target: slice }) = operation;
        let pieces = match operation {
            Operation::Write { pieces: Some(pieces), .. } => pieces.to_vec(),
            _ => vec![Piece { from: 0, to: 0, len: slice.len() }],
        };
        assert!(pieces.len() <= self.abilities.pieces_max && pieces.iter().all(|piece| piece.len > 0), "{pieces:?}");
        let len = pieces.iter().map(|piece| piece.len).sum();
        let is_read = matches!(operation, Operation::Fill { .. } | Operation::Flush { .. });
        assert!(
            (1..=if is_read { usize::MAX } else { self.abilities.operation_max }).contains(&len),
            "an operation of {len} bytes"
        );
        assert!(net.nics[self.nic].regions.contains_key(&slice.place().0), "a buffer is not registered");
        let (to, aim, able) = match *operation {
            Operation::Write { to, target, notice: None, .. } => (to, Aim::Write(target, None), self.abilities.write),
            Operation::Write { to, target, notice, .. } => {
                let fits = self.abilities.wide_notice || notice <= Some(u32::MAX.into());
                (to, Aim::Write(target, notice), self.abilities.write_notice && fits)
            }
            Operation::Send { to, tag, .. } => (to, Aim::Tag(tag), self.abilities.tagged),
            Operation::Fill { ref bytes, .. } => return self.read_self(net, id, slice, Some(bytes)),
            Operation::Flush { .. } => return self.read_self(net, id, slice, None),
            Operation::Receive { tag, .. } => {
                assert!(self.abilities.tagged && tag >> 48 == 0 && self.port(net, Endpoint::Inbound).is_some());
                if net.chance(net.faults.again) {
                    return Err(Refusal::Again);
                }
                if net.nics[self.nic].receives.contains_key(&tag) {
                    assert!(!net.trusts_peers, "a tag is in use twice");
                    return Err(Refusal::Failed(failure()));
                }
                net.nics[self.nic].receives.insert(tag, (id, slice.clone()));
                return Ok(());
            }
        };
        assert!(able, "the provider cannot do {operation:?}");
        let from = self.port(net, Endpoint::Outbound).expect("the outbound endpoint is open");
        if net.now < net.nics[self.nic].connected_at {
            return Err(Refusal::Again);
        }
        let to = self.connect(net, to)?;
        let known = net.nics[net.ports[to].nic].ever_known.contains(&net.ports[from].address);
        assert!(known || !self.abilities.known_writers, "a stripe left before its target knew the writer");

        if std::mem::take(&mut net.nics[self.nic].loses_stripe) {
            net.report(self.nic, Report::Completed(id, true));
            return Ok(());
        }
        // As into a socket's buffer: the bytes then land even if the sender gives up.
        let bytes = net.rng.bool().then(|| network::read(&net.lent, slice, &pieces));
        let completes_early = bytes.is_some() && !matches!(aim, Aim::Write(_, None)) && net.rng.bool();
        net.writes_in_pieces += u64::from(pieces.len() > 1);
        let nic = &mut net.nics[self.nic];
        nic.bytes_sent += len as u64;
        nic.free_at = nic.free_at.max(net.now) + Duration::from_secs_f64(len as f64 / nic.rate);
        let (leaves, cargo) = (nic.free_at, Cargo::Stripe(Stripe { op: Some(id), aim, pieces, bytes, target: None }));
        let flight = net.launch(Flight { from, to, cargo }, leaves);
        assert!(net.nics[self.nic].sends.insert(id, (flight, slice.clone())).is_none());
        let fails = net.chance(net.faults.cq_error);
        if fails || completes_early {
            net.complete_send(self.nic, id, !fails);
        }
        Ok(())
    }

    fn is_refused(&mut self, to: Destination) -> Result<bool> {
        let net = &*self.network.lock();
        let own = &net.nics[self.nic];
        let Some(port) = net.addresses.get(&own.destinations[to.0 as usize]).map(|&port| &net.ports[port]) else {
            return Ok(false);
        };
        let other = &net.nics[port.nic];
        Ok(net.refuses && !port.open && own.plane == other.plane && [own.cable, other.cable] == [Cable::Whole; 2])
    }

    fn has_events(&mut self) -> bool {
        !self.may_sleep()
    }

    fn poll(&mut self, sink: &mut dyn FnMut(Event<'_>)) {
        self.take_reports(BATCH_MAX, sink);
    }

    fn close(&mut self, endpoint: Endpoint, sink: &mut dyn FnMut(Event<'_>)) -> Result<()> {
        let mut net = self.network.lock();
        let Some(port) = self.port(&net, endpoint) else { return Ok(()) };
        net.ports[port].open = false;
        let nic = &mut net.nics[self.nic];
        match endpoint {
            Endpoint::Spare => {}
            Endpoint::Inbound => {
                // A provider may drop the notices of writes that have landed. Those are made again, so
                // their flush no longer matters, and the others cannot be told from them.
                nic.unflushed.clear();
                nic.reports.retain(|report| !matches!(report, Report::Landed(notice) if notice % 2 == 0));
                nic.reports.extend(nic.receives.drain().map(|(_, (op, _))| Report::Completed(op, false)));
                nic.reports.extend(nic.reads.drain().map(|(op, _)| Report::Completed(op, false)));
            }
            Endpoint::Outbound => {
                let ops: Vec<_> = nic.sends.keys().copied().collect();
                ops.into_iter().for_each(|op| net.complete_send(self.nic, op, false));
            }
        }
        drop(net);
        self.take_reports(usize::MAX, sink);
        Ok(())
    }

    fn open(&mut self, endpoint: Endpoint) -> Result<(), Refusal> {
        let net = &mut *self.network.lock();
        assert!(self.port(net, endpoint).is_none(), "the {endpoint:?} endpoint is already open");
        if net.now < *self.opening[endpoint as usize].get_or_insert(net.now + net.faults.delay_max) {
            return Err(Refusal::Again);
        }
        self.opening[endpoint as usize] = None;
        if net.chance(net.faults.open_failure) {
            return Err(Refusal::Failed(failure()));
        }
        if endpoint == Endpoint::Outbound {
            net.nics[self.nic].connected_at = net.nics[self.nic].connected_at.max(net.now + net.faults.delay_max);
        }
        let old = self.ports[endpoint as usize].map(|port| net.ports[port].address);
        // Where keys last, only its new address tells the new endpoint from the old.
        let reuse = old.filter(|_| net.chance(net.faults.address_reuse) && !self.keys.lasting);
        self.ports[endpoint as usize] = Some(open_port(net, self.nic, reuse));
        if endpoint == Endpoint::Inbound && !self.keys.lasting {
            let mut regions = std::mem::take(&mut net.nics[self.nic].regions);
            regions.values_mut().for_each(|(_, key)| *key = self.new_key(net));
            net.nics[self.nic].regions = regions;
        }
        Ok(())
    }

    fn wait_fd(&self) -> Option<RawFd> {
        None
    }

    fn may_sleep(&mut self) -> bool {
        self.network.lock().nics[self.nic].reports.is_empty()
    }
}

impl Drop for SimFabric {
    fn drop(&mut self) {
        for endpoint in [Endpoint::Spare, Endpoint::Outbound, Endpoint::Inbound] {
            _ = self.close(endpoint, &mut |_| {});
        }
        let mut net = self.network.lock();
        net.ports[self.control].open = false;
        net.nics[self.nic].regions.clear();
        net.nics[self.nic].destinations.clear();
    }
}
