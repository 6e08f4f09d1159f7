//! One-sided transfers: the token that names a grant, and the notes that use one.

use super::codec::{Field, fields, messages};
use super::{GrantId, Invitation, ListenerId};
use crate::error::{Error, ErrorKind, Result};

/// Every device takes one-sided requests here.
pub(crate) const ACCESS_LISTENER: ListenerId = ListenerId([0; 8]);

/// Why a target turned a request down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Denial(u8);
fields!(Denial { 0 });

impl Denial {
    pub(crate) const UNKNOWN: Self = Self(1);
    pub(crate) const RANGE: Self = Self(2);
    pub(crate) const RIGHTS: Self = Self(3);
    pub(crate) const NOTICES_FULL: Self = Self(4);
    pub(crate) const BROKEN: Self = Self(5);

    pub(crate) fn describe(self) -> &'static str {
        match self {
            Self::UNKNOWN => "the token has been revoked",
            Self::RANGE => "the range lies outside the granted region",
            Self::RIGHTS => "the grant does not allow that",
            Self::NOTICES_FULL => "the grant has too many notices that nobody has taken",
            Self::BROKEN => "the transfer broke off",
            _ => "for a reason that this build does not know",
        }
    }
}

messages! {
    /// A `page` is a number that the initiator chose. Its low 32 bits tag the page's bytes.
    AccessNote
    1 Write { page: u64, grant: GrantId, offset: u64, len: u64 }
    /// The rest of the note is the bytes.
    2 Inline { page: u64, grant: GrantId, offset: u64 }
    3 Read { page: u64, grant: GrantId, offset: u64, len: u64 }
    4 Notify { page: u64, grant: GrantId, value: u64 }

    /// The receive for a `Write` is posted.
    5 Go { page: u64 }
    /// On a stream that the target has opened to the initiator: the bytes of a `Read` follow.
    6 Coming { page: u64 }
    /// The bytes are in the region, or the notice in its queue.
    7 Landed { page: u64 }
    8 Denied { page: u64, reason: Denial }
}

impl AccessNote {
    /// No note is longer than this, not counting inline bytes.
    pub(crate) const LEN_MAX: usize = 39;
}

/// What a token says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Voucher {
    /// Its `listener` field holds the grant's id instead, which keeps a token near a handle's size.
    pub(crate) device: Invitation,
    pub(crate) len: u64,
}

impl Voucher {
    pub(crate) fn grant(&self) -> GrantId {
        GrantId(self.device.listener.0)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = self.device.encode().to_vec();
        self.len.put(&mut bytes);
        crc32fast::hash(&bytes).put(&mut bytes);
        bytes
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let damaged = || Error::new(ErrorKind::InvalidInput, "the token is damaged, or is not a multirail token");
        let (handle, mut rest) = bytes.split_at_checked(Invitation::LEN).ok_or_else(damaged)?;
        let device =
            Invitation::decode(handle).map_err(|it| if it.kind() == ErrorKind::Refused { it } else { damaged() })?;
        let voucher = Self { device, len: u64::take(&mut rest).ok_or_else(damaged)? };
        if voucher.encode() == bytes { Ok(voucher) } else { Err(damaged()) }
    }
}
