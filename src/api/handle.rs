//! Handles and tokens: small values that name something on another host.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::PeerName;
use crate::error::{Error, ErrorKind, Result};
use crate::wire::{GrantId, Invitation, Voucher};

/// Names a listener. Get it to the other side by any means: as bytes, as text (`to_string` and
/// `parse`) or with serde. A checksum catches damage on the way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle(pub(super) Invitation);

impl Handle {
    /// The length of a handle as bytes.
    pub const LEN: usize = Invitation::LEN;

    /// For a side channel that carries bytes.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        self.0.encode()
    }

    /// Refuses bytes that are damaged, or come from another wire version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Invitation::decode(bytes).map(Self)
    }
}

/// Names a [`Grant`](super::Grant) or a [`PoolGrant`](super::PoolGrant), and lets whoever has it use that. Pass it as text or with serde.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token(pub(super) Arc<Voucher>);

impl Token {
    /// The length of the granted region.
    pub fn region_len(&self) -> usize {
        self.0.len as usize
    }

    /// Whose memory it is.
    pub fn owner(&self) -> PeerName {
        PeerName { incarnation: self.0.device.incarnation, process: self.0.device.process.clone().into() }
    }

    pub(crate) fn grant(&self) -> GrantId {
        self.0.grant()
    }
}

fn decode_text(text: &str, what: &str) -> Result<Vec<u8>> {
    /// Far more than either takes.
    const LEN_MAX: usize = 1024;
    let invalid =
        |why: String| Error::new(ErrorKind::InvalidInput, format!("the text is not a multirail {what}: {why}"));
    match text.trim() {
        text if text.len() > LEN_MAX => Err(invalid(format!("it has {} bytes", text.len()))),
        text => URL_SAFE_NO_PAD.decode(text).map_err(|error| invalid(error.to_string())),
    }
}

macro_rules! as_text {
    ($type:ident, $what:literal, $decode:expr) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&URL_SAFE_NO_PAD.encode(self.0.encode()))
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                $decode(&decode_text(text, $what)?).map(|decoded| Self(decoded.into()))
            }
        }

        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
as_text!(Handle, "handle", Invitation::decode);
as_text!(Token, "token", Voucher::decode);
