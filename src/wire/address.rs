//! An endpoint's address, as its provider spells it.

use std::fmt;

/// The opaque bytes that name one endpoint.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    len: u8,
    bytes: [u8; Self::LEN_MAX],
}

impl Address {
    /// libfabric's `FI_NAME_MAX`.
    pub(crate) const LEN_MAX: usize = 64;

    /// Stands for an endpoint that is closed.
    pub(crate) const NONE: Self = Self { len: 0, bytes: [0; Self::LEN_MAX] };

    /// Returns `None` if `bytes` is longer than [`Self::LEN_MAX`].
    pub(crate) fn new(bytes: &[u8]) -> Option<Self> {
        let mut address = Self::NONE;
        address.bytes.get_mut(..bytes.len())?.copy_from_slice(bytes);
        address.len = bytes.len() as u8;
        Some(address)
    }

    #[inline(always)]
    pub(crate) fn is_none(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }

    /// Whether the two addresses agree in every bit that `mask` has set.
    pub(crate) fn matches(&self, other: &Self, mask: &Self) -> bool {
        let differences = self.bytes.iter().zip(&other.bytes).map(|(a, b)| a ^ b);
        differences.zip(&mask.bytes).all(|(difference, mask)| difference & mask == 0)
    }
}

/// The addresses that match `address` under `mask`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Subnet {
    pub(crate) address: Address,
    pub(crate) mask: Address,
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}
