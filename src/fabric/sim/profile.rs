//! What the hardware providers can do, from libfabric's manual and source.

use crate::fabric::{Abilities, PIECES_MAX};
use crate::wire::Address;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Profile {
    Efa,
    EfaDirect,
    Cxi,
    Verbs,
}

/// How a provider names a place in a peer's memory.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Keys {
    /// Keys have 4 bytes, and not 8.
    pub(super) narrow: bool,
    /// Addresses count from the start of the registration.
    pub(super) offsets: bool,
    /// A registration belongs to the domain, so its key outlives a fence.
    pub(super) lasting: bool,
}

/// A provider that can do everything with host memory, whose first address byte is its subnet.
pub(crate) fn plain() -> Abilities {
    Abilities {
        packet_max: 16 << 10,
        costly_packets: false,
        operation_max: usize::MAX,
        pieces_max: PIECES_MAX,
        write: true,
        write_notice: true,
        wide_notice: true,
        tagged: true,
        accelerator: false,
        known_writers: false,
        lasting_loss: false,
        subnet_mask: Address::new(&[255]).unwrap_or(Address::NONE),
    }
}

impl Profile {
    pub(crate) fn abilities(self) -> Abilities {
        let hardware =
            Abilities { accelerator: true, pieces_max: 1, wide_notice: false, subnet_mask: Address::NONE, ..plain() };
        match self {
            Self::Efa => Abilities { packet_max: (16 << 10) + 256, lasting_loss: true, ..hardware },
            Self::EfaDirect => Abilities {
                packet_max: 8 << 10,
                operation_max: 1 << 30,
                tagged: false,
                known_writers: true,
                ..hardware
            },
            Self::Cxi => Abilities { operation_max: u32::MAX as usize, write_notice: false, ..hardware },
            Self::Verbs => {
                Abilities { operation_max: 1 << 30, wide_notice: true, subnet_mask: plain().subnet_mask, ..hardware }
            }
        }
    }

    pub(crate) fn keys(self) -> Keys {
        let bound_to_endpoint = self == Self::Cxi;
        Keys { narrow: true, offsets: bound_to_endpoint, lasting: !bound_to_endpoint }
    }
}
