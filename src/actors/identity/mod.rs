//! Who a device is, and which of its rails pair with those of a peer.

mod pairing;

use crate::actors::message::{PathId, PeerName};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::Fabric;
use crate::wire::{
    Address, Incarnation, Invitation, ListenerId, Modes, PACKET_MAX, PACKET_MEDIUM, PACKET_MIN, Process, Profile,
    RailId, Subnet,
};

/// Some four times what a packet costs a sender and a receiver on tcp.
const PART_MICROSECONDS: u64 = 60;

/// Who a device is. Fixed for its life.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub(super) incarnation: Incarnation,
    pub(super) profile: Profile,
    pub(super) costly_packets: bool,
    /// It also has just one rail. So it copies longer messages, and confirms stripes in batches.
    pub(super) batches: bool,
    pub(super) pieces_max: usize,
    pub(super) rails: Vec<RailIdentity>,
    /// Traffic to these would leave through an interface that is not a rail.
    pub(crate) other_subnets: Vec<Subnet>,
}

#[derive(Clone, Debug)]
pub(super) struct RailIdentity {
    pub(super) name: String,
    pub(super) subnet_mask: Address,
    /// In the first epoch.
    pub(super) inbound: Address,
    /// The first outbound endpoint, if peers must know it.
    pub(super) outbound: Option<Address>,
    pub(super) lasting_loss: bool,
}

impl Identity {
    /// Takes what all of the named `rails` can do.
    pub(crate) fn new(
        incarnation: Incarnation,
        process: Process,
        rails: &[(String, Box<impl Fabric + ?Sized>)],
    ) -> Result<Self> {
        let abilities = || rails.iter().map(|(_, fabric)| fabric.abilities());
        let modes = Modes::new(
            abilities().all(|it| it.write_notice),
            abilities().all(|it| it.write),
            abilities().all(|it| it.tagged),
            abilities().all(|it| it.wide_notice),
        );
        // With several rails, a longer message gains more from taking any of them than from sharing a packet.
        let costly_packets = abilities().all(|it| it.costly_packets);
        let batches = costly_packets && rails.len() == 1;
        let packet_max = if batches { PACKET_MAX } else { PACKET_MEDIUM };
        let part_max = abilities().map(|it| it.packet_max).fold(PACKET_MAX, usize::min);
        let packet_max = packet_max.min(part_max);
        if packet_max < PACKET_MIN {
            let message = format!("the provider's messages hold {packet_max} bytes, and multirail needs {PACKET_MIN}");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let operation_max = abilities().map(|it| it.operation_max).fold(usize::MAX, usize::min) as u64;
        let pieces_max = abilities().map(|it| it.pieces_max).min().unwrap_or(1);
        let addresses = rails.iter().map(|(_, fabric)| fabric.control_address()).collect();
        let [packet_max, part_max] = [packet_max, part_max].map(|len| len as u64);
        let profile = Profile { modes, packet_max, part_max, operation_max, process, rails: addresses };
        let rails = rails.iter().map(|(name, fabric)| RailIdentity {
            name: name.clone(),
            subnet_mask: fabric.abilities().subnet_mask,
            inbound: fabric.inbound_address(),
            outbound: fabric.abilities().known_writers.then(|| fabric.outbound_address()),
            lasting_loss: fabric.abilities().lasting_loss,
        });
        Ok(Self {
            incarnation,
            profile,
            costly_packets,
            batches,
            pieces_max,
            rails: rails.collect(),
            other_subnets: Vec::new(),
        })
    }

    /// No message is eager that is longer than this.
    #[inline(always)]
    pub(crate) fn packet_max(&self) -> usize {
        self.profile.packet_max as usize
    }

    /// Keeps each part of a message from taking longer on its rail than sending more parts would take the CPU.
    pub(crate) fn fit_parts_to(&mut self, rail_speed_mbps: u64) {
        let fitting = rail_speed_mbps * PART_MICROSECONDS / 8;
        self.profile.part_max = self.profile.part_max.min(fitting.max(self.profile.packet_max));
    }

    /// Whether a message of up to 16 KiB is copied while its stream is idle, on a rail that otherwise copies half of that.
    pub(crate) fn copies_more_alone(&self) -> bool {
        !self.costly_packets && self.rails.len() == 1 && self.packet_max() == PACKET_MEDIUM
    }

    /// Whether a registration locks memory. The providers that go through the kernel need not.
    pub(crate) fn pins(&self) -> bool {
        !self.costly_packets
    }

    /// Whether long tagged messages are copied into packets that take all rails. A round trip would cost more.
    #[inline(always)]
    pub(crate) fn spreads_packets(&self) -> bool {
        self.costly_packets && !self.batches
    }

    pub(crate) fn name(&self) -> PeerName {
        PeerName { incarnation: self.incarnation, process: self.profile.process.clone().into() }
    }

    /// What a peer needs to reach `listener`.
    pub(crate) fn invitation(&self, listener: ListenerId, family: u8) -> Invitation {
        let (process, rails) = (self.profile.process.clone(), self.profile.rails.clone());
        Invitation { incarnation: self.incarnation, listener, family, process, rails }
    }

    /// The pairs of rails that are worth trying with a peer, each with whether it is preferred.
    pub(crate) fn paths_to(&self, theirs: &[Address]) -> Vec<(PathId, bool)> {
        pairing::candidates(self, theirs)
    }

    pub(super) fn rail_ids(&self) -> impl Iterator<Item = RailId> + use<> {
        RailId::first(self.rails.len())
    }
}
