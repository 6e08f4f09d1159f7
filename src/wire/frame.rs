//! The messages of a session. They arrive once each, in the order sent.

use super::codec::{fields, messages};
use super::{Address, Epoch, ListenerId, Notice, RailId, RegionId, RemoteKey, StreamId, Tag};

/// A posted receive, as its sender sees it. The adverts of a stream are numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Advert {
    pub(crate) tag: Tag,
    pub(crate) slot: Notice,
    /// [`RegionId::NONE`] asks for the message through shared memory.
    pub(crate) region: RegionId,
    pub(crate) offset: u64,
    pub(crate) len: u64,
    /// The cost of all eager messages that had arrived. Later ones may have filled this receive.
    pub(crate) arrived: u64,
    /// The cost of all eager messages that had been delivered.
    pub(crate) released: u64,
}
fields!(Advert { tag, slot, region, offset, len, arrived, released });

impl Advert {
    /// The `len` of a receive whose buffer will be made to fit its message.
    pub(crate) const UNSIZED: u64 = u64::MAX;
}

/// Why a connection was turned down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Refusal(u8);
fields!(Refusal { 0 });

impl Refusal {
    pub(crate) const NO_LISTENER: Self = Self(1);
    pub(crate) const BACKLOG_FULL: Self = Self(2);
    pub(crate) const STREAMS_FULL: Self = Self(3);

    pub(crate) fn describe(self) -> &'static str {
        match self {
            Self::NO_LISTENER => "its listener is closed",
            Self::BACKLOG_FULL => "its listener has too many connections waiting to be accepted",
            Self::STREAMS_FULL => "its device has too many open connections",
            _ => "for a reason that this build does not know",
        }
    }
}

messages! {
    /// A `stream` field is always the id that the frame's recipient chose.
    Frame
    /// Asks for a stream from `sender` to whoever accepts on `listener`.
    1 Connect { listener: ListenerId, sender: StreamId }
    2 Accept { stream: StreamId, receiver: StreamId }
    3 Refuse { stream: StreamId, reason: Refusal }
    /// The last frame for `stream`. From a sender it promises that no stripe can still land.
    4 Close { stream: StreamId }

    5 Advert { stream: StreamId, advert: Advert }
    /// A whole message, whose `len` bytes follow. It fills the oldest receive with its tag whose
    /// advert is numbered `floor` or later or has not been sent, or waits for one.
    6 Eager { stream: StreamId, tag: Tag, floor: u64, len: u32 }
    7 Credit { stream: StreamId, arrived: u64, released: u64 }
    /// A message of `total` bytes, less what does not fit `slot`, comes in this many stripes.
    8 Sent { slot: Notice, total: u64, stripes: u64 }
    /// The stripe has landed and been counted.
    9 Got { stream: StreamId, stripe: Notice }
    /// Stands in for the notice of a write, where the provider cannot carry one.
    10 Wrote { stripe: Notice, rail: RailId, epoch: Epoch }
    /// Asks for a tagged receive of this part of the slot.
    11 Expect { stripe: Notice, rail: RailId, epoch: Epoch, offset: u64, len: u64 }
    /// That receive is posted.
    12 Ready { stream: StreamId, stripe: Notice, rail: RailId, epoch: Epoch }

    /// Stripes sent to this epoch are in doubt: asks for the inbound endpoint to be replaced.
    13 Fence { rail: RailId, epoch: Epoch }
    /// Where `rail` takes data now. Its earlier keys are void, and a stripe sent to an earlier
    /// epoch that has had no `Got` will never land. This is the only leave to send one again.
    14 Inbound { rail: RailId, epoch: Epoch, address: Address }
    /// How to reach `region` on `rail` in its present epoch.
    15 Key { region: RegionId, rail: RailId, key: RemoteKey }
    /// `region` is no longer registered.
    16 Forget { region: RegionId }

    /// Asks for an advert back. There is no answer if a message has taken it.
    17 Withdraw { stream: StreamId, slot: Notice }
    18 Withdrawn { slot: Notice }
    /// A large message has taken an advert that is unsized, or lacks the region that its rails need. It waits for `Place`.
    19 Length { slot: Notice, total: u64 }
    /// Where that receive's buffer is.
    20 Place { stream: StreamId, slot: Notice, region: RegionId, offset: u64, len: u64 }
    /// `len` bytes follow, for the service that owns the stream.
    21 Note { stream: StreamId, len: u32 }

    /// Where the stripes of `rail` come from now, for a provider that takes writes only from known addresses.
    22 Outbound { rail: RailId, life: Epoch, address: Address }
    /// `rail` knows that address of the recipient's rail `writer`.
    23 Admitted { rail: RailId, writer: RailId, life: Epoch }

    /// Whether the sender has a use for adverts from now on. At first it has.
    24 Demand { stream: StreamId, adverts: bool }

    /// Like `Connect`, but the stream is kept from whoever accepts until its `Confirm` comes.
    25 Offer { listener: ListenerId, sender: StreamId, condition: u64 }
    /// The sender's caller has taken the stream.
    26 Confirm { stream: StreamId }
    /// Refuses an offer, because the listener requires this other condition.
    27 Mismatch { stream: StreamId, condition: u64 }

    /// The frame's sender has offered a channel of shared memory.
    28 Share {}
    /// Ping and pong for a session that runs on such a channel.
    29 Probe {}
    30 Alive {}
}

impl Frame {
    /// No frame is longer than this, not counting the bytes that follow it.
    pub(crate) const LEN_MAX: usize = 80;

    /// The codes of the frames that every message costs.
    pub(crate) const ADVERT: u8 = 5;
    pub(crate) const EAGER: u8 = 6;
    pub(crate) const GOT: u8 = 9;
    pub(crate) const NOTE: u8 = 21;

    /// Consumes the rest of a frame that began with `code`, and the bytes that follow it, if any do.
    #[inline(always)]
    pub(crate) fn read<'a>(code: u8, input: &mut &'a [u8]) -> Option<(Self, &'a [u8])> {
        let frame = Self::decode(code, input)?;
        let len = if let Self::Eager { len, .. } | Self::Note { len, .. } = frame { len as usize } else { 0 };
        Some((frame, input.split_off(..len)?))
    }

    /// The frames of a packet's body, and whether they reach to its end.
    #[cfg(test)]
    pub(crate) fn read_all(mut body: &[u8]) -> (Vec<(Self, &[u8])>, bool) {
        let mut frames = Vec::new();
        while let Some(&code) = body.split_off_first() {
            let Some(frame) = Self::read(code, &mut body) else { return (frames, false) };
            frames.push(frame);
        }
        (frames, true)
    }
}
