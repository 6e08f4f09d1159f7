//! The bytes that a listener hands out so that others can connect to it.

use super::codec::{Field, fields};
use super::{Address, Incarnation, ListenerId, MAGIC, Process, VERSION};
use crate::error::{Error, ErrorKind, Result};

/// What a handle says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Invitation {
    pub(crate) incarnation: Incarnation,
    pub(crate) listener: ListenerId,
    /// See [`Self::family_of`].
    pub(crate) family: u8,
    pub(crate) process: Process,
    /// The first rails, as many as fit. A pong names the rest.
    pub(crate) rails: Vec<Address>,
}
fields!(Invitation { incarnation, listener, family, process, rails });

impl Invitation {
    /// NCCL allows 128 bytes, and the plugin needs 8 of them.
    pub(crate) const LEN: usize = 120;
    const CHECKED_LEN: usize = Self::LEN - 4;

    /// Enough of a host's name to tell which it is. Rails come before the rest of it.
    const HOST_MIN: usize = 8;

    /// Tells providers apart, so that an address is never read as one of another format.
    pub(crate) fn family_of(provider: &str) -> u8 {
        crc32fast::hash(provider.as_bytes()) as u8
    }

    pub(crate) fn encode(&self) -> [u8; Self::LEN] {
        let mut fitted = self.clone();
        let mut bytes = loop {
            let mut bytes = MAGIC.to_vec();
            VERSION.put(&mut bytes);
            fitted.put(&mut bytes);
            let (excess, host) = (bytes.len().saturating_sub(Self::CHECKED_LEN), fitted.process.host.len());
            if excess == 0 {
                break bytes;
            } else if host >= excess + Self::HOST_MIN || fitted.rails.len() == 1 {
                fitted.process.host.truncate(host - excess);
            } else {
                fitted.rails.pop();
            }
        };
        bytes.resize(Self::CHECKED_LEN, 0);
        crc32fast::hash(&bytes).put(&mut bytes);
        std::array::from_fn(|at| bytes[at])
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let invalid = |why: &str| Error::new(ErrorKind::InvalidInput, format!("the connection handle {why}"));
        let mut input = bytes;
        if Field::take(&mut input) != Some(MAGIC) {
            return Err(invalid("was not made by multirail; both ends must use it"));
        }
        if let Some(version) = u8::take(&mut input).filter(|&version| version != VERSION) {
            let message = format!(
                "the peer speaks multirail wire version {version}, and this build speaks {VERSION}; \
                 run the same release at both ends"
            );
            return Err(Error::new(ErrorKind::Refused, message));
        }
        if bytes.len() != Self::LEN {
            return Err(invalid(&format!("has {} bytes instead of {}", bytes.len(), Self::LEN)));
        }
        let (checked, mut sum) = bytes.split_at(Self::CHECKED_LEN);
        if u32::take(&mut sum) != Some(crc32fast::hash(checked)) {
            return Err(invalid("is damaged: its checksum is wrong"));
        }
        Self::take(&mut &checked[Self::LEN - input.len()..]).ok_or_else(|| invalid("is damaged"))
    }
}
