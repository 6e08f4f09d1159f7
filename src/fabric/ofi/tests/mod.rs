//! Two fabrics in one process, over loopback. `LD_LIBRARY_PATH` selects another libfabric.
//!
//! The hardware providers are those of `tests/provider`, which aborts on a broken rule. A process has
//! one libfabric, so a test that wants them runs itself again.

mod accelerator;
mod breaches;
mod closing;
mod cxi;
mod efa;
mod hardware;
mod packets;
mod process;
#[path = "../../../../tests/provider/mod.rs"]
mod provider;
mod rerun;
mod sleeping;
mod transfers;

use std::sync::Arc;
use std::time::{Duration, Instant};

use libfabric_sys as sys;

use self::rerun::{and_hardware, strictly};
use super::{Needs, Offer, offers};
use crate::error::{Error, Result};
use crate::fabric::{Destination, Endpoint, Event, Fabric, OpId, Operation, Refusal, Route};
use crate::memory::{Lease, Slice};
use crate::platform::Provider;
use crate::wire::{Address, RegionId, RemoteKey};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Native,
    /// Native tcp, told to use descriptors and virtual addresses.
    Virtual,
    /// The same, with keys of the provider's choosing, as on most hardware.
    ProviderKeys,
    Rxm,
    Shm,
    Efa,
    EfaDirect,
    Cxi,
    Verbs,
}

impl Kind {
    fn has_tags(self) -> bool {
        !matches!(self, Self::EfaDirect | Self::Verbs)
    }

    fn has_notices(self) -> bool {
        !matches!(self, Self::Rxm | Self::Cxi)
    }

    fn offer(self) -> Offer {
        self.offer_for(Needs { write: true, tagged: self.has_tags() })
    }

    fn offer_for(self, needs: Needs) -> Offer {
        let names: &[_] = match self {
            Self::Native | Self::Virtual | Self::ProviderKeys => &["tcp", "net"],
            Self::Rxm => &["tcp;ofi_rxm"],
            Self::Shm => &["shm"],
            Self::Efa => &["efa"],
            Self::EfaDirect => &["efa-direct"],
            Self::Cxi => &["cxi"],
            Self::Verbs => &["verbs;ofi_rxm"],
        };
        let quirks = Provider::named(names[0]).quirks;
        (names.iter().flat_map(|name| offers(name, needs, quirks, Default::default()).unwrap()))
            .find(|offer| self == Self::Shm || offer.domain_name() == "lo" && offer.ip().is_none_or(|ip| ip.is_ipv4()))
            .unwrap_or_else(|| panic!("libfabric has no {names:?} on loopback"))
    }
}

/// Changes what the provider has said. No other offer refers to the entry.
fn edit_domain(offer: &mut Offer, edit: impl FnOnce(&mut sys::fi_domain_attr)) {
    // SAFETY: the entry is alive, and ours alone.
    edit(unsafe { &mut *offer.info().domain_attr });
}

const TCP: [Kind; 2] = [Kind::Native, Kind::Rxm];
const NETWORKED: [Kind; 4] = [Kind::Native, Kind::Virtual, Kind::ProviderKeys, Kind::Rxm];
const ALL: [Kind; 5] = [Kind::Native, Kind::Virtual, Kind::ProviderKeys, Kind::Rxm, Kind::Shm];
const HARDWARE: [Kind; 4] = [Kind::Efa, Kind::EfaDirect, Kind::Cxi, Kind::Verbs];

const DATA: [Endpoint; 2] = [Endpoint::Inbound, Endpoint::Outbound];

/// What a fabric has reported.
#[derive(Default)]
struct Seen {
    packets: Vec<Vec<u8>>,
    landed: Vec<u64>,
    completed: Vec<(u32, Result<()>)>,
    faults: Vec<Error>,
}

impl Seen {
    fn note(&mut self, event: Event<'_>) {
        match event {
            Event::Packet(bytes) => self.packets.push(bytes.into()),
            Event::Landed(notice) => self.landed.push(notice),
            Event::Completed(OpId(id), outcome) => self.completed.push((id, outcome)),
            Event::Fault(error) => self.faults.push(error),
        }
    }
}

struct Side {
    fabric: Box<dyn Fabric>,
    seen: Seen,
}

impl Side {
    fn open(kind: Kind) -> Self {
        Self::of(kind, kind.offer())
    }

    fn of(kind: Kind, mut offer: Offer) -> Self {
        edit_domain(&mut offer, |domain| match kind {
            Kind::Virtual => domain.mr_mode |= sys::FI_MR_LOCAL | sys::FI_MR_VIRT_ADDR,
            Kind::ProviderKeys => domain.mr_mode |= sys::FI_MR_LOCAL | sys::FI_MR_VIRT_ADDR | sys::FI_MR_PROV_KEY,
            _ => {}
        });
        Self { fabric: offer.open(Address::NONE).unwrap(), seen: Seen::default() }
    }

    fn poll(&mut self) {
        self.fabric.poll(&mut |event| self.seen.note(event));
    }

    fn close(&mut self, endpoint: Endpoint) {
        self.fabric.close(endpoint, &mut |event| self.seen.note(event)).unwrap();
    }

    fn reopen(&mut self, endpoint: Endpoint) -> Result<()> {
        let mut answer = Err(Refusal::Again);
        eventually(|| {
            answer = self.fabric.open(endpoint);
            !matches!(answer, Err(Refusal::Again))
        });
        if let Err(Refusal::Failed(error)) = answer { Err(error) } else { Ok(()) }
    }

    fn replace(&mut self, endpoint: Endpoint) {
        self.close(endpoint);
        eventually(|| match self.reopen(endpoint) {
            Err(error) if error.to_string().contains("yet to close") => false,
            opened => opened.map(|()| true).unwrap(),
        });
    }

    fn region(&mut self, id: u64, bytes: Vec<u8>) -> Arc<Lease> {
        let lease = Lease::owned(RegionId(id), bytes);
        self.fabric.register(lease.memory()).unwrap();
        lease
    }

    fn key(&self, lease: &Lease, offset: usize) -> RemoteKey {
        let key = self.fabric.key(lease.memory().id()).unwrap();
        RemoteKey { base: key.base + offset as u64, ..key }
    }
}

/// `a` sends, and `b` receives.
struct Pair {
    a: Side,
    b: Side,
}

impl Pair {
    fn open(kind: Kind) -> Self {
        Self::of(kind, || kind.offer())
    }

    fn of(kind: Kind, offer: impl Fn() -> Offer) -> Self {
        println!("with {kind:?}");
        Self { a: Side::of(kind, offer()), b: Side::of(kind, offer()) }
    }

    fn control(&mut self) -> Destination {
        self.a.fabric.resolve(&self.b.fabric.control_address()).unwrap()
    }

    fn inbound(&mut self) -> Destination {
        if self.b.fabric.abilities().known_writers {
            self.b.fabric.resolve(&self.a.fabric.outbound_address()).unwrap();
        }
        self.a.fabric.resolve(&self.b.fabric.inbound_address()).unwrap()
    }

    fn run(&mut self, rounds: usize) {
        for _ in 0..rounds {
            self.a.poll();
            self.b.poll();
        }
    }

    #[track_caller]
    fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        eventually(|| {
            done(self) || {
                self.run(1);
                false
            }
        });
    }

    #[track_caller]
    fn send(&mut self, route: Route, to: Destination, packet: &[u8]) {
        self.until(|pair| taken(pair.a.fabric.send_packet(route, to, packet)));
    }

    /// Sends a packet that differs from all before it, and waits for it.
    #[track_caller]
    fn deliver(&mut self, route: Route, to: Destination) {
        let packet = fastrand::u128(..).to_ne_bytes().to_vec();
        self.send(route, to, &packet);
        self.until(|pair| pair.b.seen.packets.contains(&packet));
    }

    #[track_caller]
    fn post(&mut self, id: u32, operation: Operation) {
        self.until(|pair| taken(pair.a.fabric.post(OpId(id), &operation)));
    }

    /// Posts `operation` as number 0, and waits for its outcome.
    #[track_caller]
    fn finish(&mut self, operation: Operation) -> Result<()> {
        self.a.seen.completed.clear();
        self.post(0, operation);
        self.until(|pair| pair.a.seen.completed.iter().any(|&(id, _)| id == 0));
        self.a.seen.completed.drain(..).find(|&(id, _)| id == 0).unwrap().1
    }
}

#[track_caller]
fn eventually(mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !done() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::yield_now();
    }
}

fn taken(answer: Result<(), Refusal>) -> bool {
    match answer {
        Ok(()) => true,
        Err(Refusal::Again) => false,
        Err(Refusal::Failed(error)) => panic!("{error}"),
    }
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::new().fill(&mut bytes);
    bytes
}

fn whole(lease: &Arc<Lease>) -> Slice {
    lease.slice(0, lease.len()).unwrap()
}

fn contents(lease: &Arc<Lease>) -> Vec<u8> {
    let mut bytes = Vec::new();
    whole(lease).append_to(&mut bytes);
    bytes
}
