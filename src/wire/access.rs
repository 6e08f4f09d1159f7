//! One-sided transfers: the token that names a grant, and the notes that use one.

use super::codec::{Field, fields, messages};
use super::{GrantId, Invitation, ListenerId, StreamId};
use crate::error::{Error, ErrorKind, Result};

/// Every device takes one-sided requests here.
pub(crate) const ACCESS_LISTENER: ListenerId = ListenerId([0; 8]);
/// And here the streams that targets open in return, for reads.
pub(crate) const RETURN_LISTENER: ListenerId = ListenerId([0, 0, 0, 0, 0, 0, 0, 1]);
/// And here the streams of puts.
pub(crate) const PUT_LISTENER: ListenerId = ListenerId([0, 0, 0, 0, 0, 0, 0, 2]);

/// The most bytes in the pieces of one batch, and in one notice.
pub(crate) const BATCH_BYTES_MAX: usize = 1 << 20;
pub(crate) const NOTICE_MAX: usize = 64 << 10;

/// Bytes that go from an offset at their source to an offset at their destination.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) len: usize,
}

impl Piece {
    pub(crate) const LEN: usize = 24;

    /// Whether `next` begins where it ends, at both ends.
    pub(crate) fn is_followed_by(&self, next: &Self) -> bool {
        (self.from.checked_add(self.len), self.to.checked_add(self.len)) == (Some(next.from), Some(next.to))
    }

    /// Each with the offset that it has if they are laid end to end.
    pub(crate) fn packed(pieces: &[Self]) -> impl Iterator<Item = (usize, &Self)> {
        pieces.iter().scan(0, |end, piece| Some((std::mem::replace(end, *end + piece.len), piece)))
    }

    pub(crate) fn encode_all(pieces: &[Self], out: &mut Vec<u8>) {
        pieces.iter().flat_map(|piece| [piece.from, piece.to, piece.len]).for_each(|field| (field as u64).put(out));
    }

    /// `None` unless `bytes` is a whole number of them.
    pub(crate) fn decode_all(bytes: &[u8]) -> Option<Vec<Self>> {
        let one = |mut bytes| {
            let mut field = || usize::try_from(u64::take(&mut bytes)?).ok();
            Some(Self { from: field()?, to: field()?, len: field()? })
        };
        bytes.chunks(Self::LEN).map(one).collect()
    }
}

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
    pub(crate) const BUSY: Self = Self(6);

    pub(crate) fn describe(self) -> &'static str {
        match self {
            Self::UNKNOWN => "the token has been revoked",
            Self::RANGE => "the range lies outside the granted region",
            Self::RIGHTS => "the grant does not allow that",
            Self::NOTICES_FULL => "the grant has too many notices that nobody has taken",
            Self::BROKEN => "the transfer broke off",
            Self::BUSY => "some of its pages are being used there",
            _ => "for a reason that this build does not know",
        }
    }
}

messages! {
    /// A `batch` is a number that the initiator chose. Its low 32 bits tag the message that carries the pieces.
    AccessNote
    /// The rest of the note is the pieces.
    1 Write { batch: u64, grant: GrantId }
    /// The rest of the note is the bytes.
    2 Inline { batch: u64, grant: GrantId, offset: u64 }
    /// The rest of the note is the pieces.
    3 Read { batch: u64, grant: GrantId }
    /// The rest of the note ends a notice.
    4 Notify { batch: u64, grant: GrantId }
    /// The rest of the note comes before that of the next `Notify`.
    9 Part {}

    /// From the end that receives the pieces, after its advert. They go end to end if `packed`. Otherwise each goes
    /// to its destination, less the lowest of those.
    5 Go { batch: u64, packed: bool }
    /// On a stream that the target has opened in return: it will send the pieces of a `Read` there.
    6 Coming { batch: u64 }
    /// The target is done with the batch, or has queued the notice.
    7 Landed { batch: u64 }
    8 Denied { batch: u64, reason: Denial }

    /// Makes its stream a door to this window, for the queue that has this stream at the target. Answered by `Go`.
    10 Door { queue: StreamId, grant: GrantId }
    /// The rest of the note is the bytes of a put.
    11 Store { grant: GrantId, offset: u64 }
    /// Later notes of the queue wait until the door to this window has had so many rooms filled.
    12 Await { grant: GrantId, rooms: u64 }
    13 Signal { grant: GrantId, offset: u64, amount: u64 }
    /// The notes so far hold this many puts. Answered by a `Landed` with that count, or a later one.
    14 Mark { count: u64 }
}

impl AccessNote {
    /// No note is longer than this, not counting what follows it.
    pub(crate) const LEN_MAX: usize = 25;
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
