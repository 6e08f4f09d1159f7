//! The header of every control packet, and the body of a ping.

use std::fmt;

use super::codec::{Field, Out, fields, put_counted, take_counted};
use super::{Address, Incarnation, MAGIC, PACKET_MIN, PeerId, RAILS_MAX, RailId, VERSION};

/// What a packet's body holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Frames, numbered by `seq`.
    Data = 1,
    /// Nothing: the packet is sent for its `ack`.
    Ack,
    /// A [`Ping`].
    Ping,
    /// A [`Ping`] with the stamp and flags of the one that it answers.
    Pong,
    /// Nothing. The sender has no such session any more, but would start another.
    Forgotten,
    /// Nothing. The sender's device is closing.
    Exited,
}

/// Why a packet could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BadPacket {
    Damaged,
    Version(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    /// The rail that the packet left from.
    pub(crate) rail: RailId,
    pub(crate) from: Incarnation,
    pub(crate) to: Incarnation,
    pub(crate) from_session: PeerId,
    pub(crate) to_session: PeerId,
    /// Counts a session's `Data` packets from 0.
    pub(crate) seq: u64,
    /// Every `Data` packet before this one has been taken in.
    pub(crate) ack: u64,
}
fields!(Header { kind, rail, from, to, from_session, to_session, seq, ack });

impl Field for Kind {
    #[inline(always)]
    fn put(&self, out: &mut impl Out) {
        (*self as u8).put(out);
    }

    #[inline(always)]
    fn take(input: &mut &[u8]) -> Option<Self> {
        Some(match u8::take(input)? {
            1 => Self::Data,
            2 => Self::Ack,
            3 => Self::Ping,
            4 => Self::Pong,
            5 => Self::Forgotten,
            6 => Self::Exited,
            _ => return None,
        })
    }
}

impl Header {
    pub(crate) const LEN: usize = 47;

    /// Fills the room that has been left for it at the start of `packet`.
    #[inline(always)]
    pub(crate) fn write_to(&self, packet: &mut [u8]) {
        let room = &mut &mut packet[..Self::LEN];
        MAGIC.put(room);
        VERSION.put(room);
        self.put(room);
    }

    pub(crate) fn to_bytes(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        self.write_to(&mut bytes);
        bytes
    }

    /// Splits a packet into its header and body.
    #[inline(always)]
    pub(crate) fn decode(packet: &[u8]) -> Result<(Self, &[u8]), BadPacket> {
        let whole = packet.split_first_chunk::<{ Self::LEN }>().and_then(|(head, body)| {
            let mut fields = head.strip_prefix(&MAGIC)?.strip_prefix(&[VERSION])?;
            Some((Self::take(&mut fields)?, body))
        });
        whole.ok_or_else(|| match packet.strip_prefix(&MAGIC) {
            Some(&[version, ..]) if version != VERSION => BadPacket::Version(version),
            _ => BadPacket::Damaged,
        })
    }
}

/// The ways of moving a stripe that a device takes part in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Modes(u8);
fields!(Modes { 0 });

impl Modes {
    pub(crate) const WRITE_NOTICE: Self = Self(1);
    pub(crate) const WRITE: Self = Self(2);
    pub(crate) const TAGGED: Self = Self(4);
    const WIDE_NOTICE: u8 = 8;

    pub(crate) fn new(write_notice: bool, write: bool, tagged: bool, wide_notice: bool) -> Self {
        Self(u8::from(write_notice) | u8::from(write) << 1 | u8::from(tagged) << 2 | u8::from(wide_notice) << 3)
    }

    pub(crate) fn has_writes(self) -> bool {
        self.0 & (Self::WRITE_NOTICE.0 | Self::WRITE.0) != 0
    }

    /// Whether the two write with notices that have room for the length of a message.
    pub(crate) fn agree_on_wide_notices(self, other: Self) -> bool {
        self.agree(other) == Some(Self::WRITE_NOTICE) && self.0 & other.0 & Self::WIDE_NOTICE != 0
    }

    /// The best single mode that both have. Both sides work out the same one.
    pub(crate) fn agree(self, other: Self) -> Option<Self> {
        [Self::WRITE_NOTICE, Self::WRITE, Self::TAGGED].into_iter().find(|mode| self.0 & other.0 & mode.0 != 0)
    }
}

/// Who a peer is, for people. The host is printable ASCII whatever bytes were sent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Process {
    pub(crate) host: String,
    pub(crate) pid: u32,
}

impl Process {
    pub(super) const HOST_MAX: usize = 64;

    pub(crate) fn new(host: &[u8], pid: u32) -> Self {
        let printable = |&byte: &u8| if byte.is_ascii_graphic() { char::from(byte) } else { '?' };
        Self { host: host.iter().take(Self::HOST_MAX).map(printable).collect(), pid }
    }
}

impl Field for Process {
    fn put(&self, out: &mut impl Out) {
        self.pid.put(out);
        put_counted(self.host.as_bytes(), out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let pid = u32::take(input)?;
        Some(Self::new(take_counted(input)?, pid))
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.host, self.pid)
    }
}

/// The control addresses of 1 to [`RAILS_MAX`] rails.
impl Field for Vec<Address> {
    fn put(&self, out: &mut impl Out) {
        (self.len() as u8).put(out);
        self.iter().for_each(|address| address.put(out));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let count = u8::take(input).filter(|&count| (1..=RAILS_MAX).contains(&usize::from(count)))?;
        (0..count).map(|_| Address::take(input)).collect()
    }
}

/// All that a peer needs to know about a device. Fixed for the device's life.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Profile {
    pub(crate) modes: Modes,
    pub(crate) packet_max: u64,
    /// The same for a packet that holds only part of a long tagged message.
    pub(crate) part_max: u64,
    pub(crate) operation_max: u64,
    pub(crate) process: Process,
    pub(crate) rails: Vec<Address>,
}
fields!(Profile { modes, packet_max, part_max, operation_max, process, rails });

impl Profile {
    pub(crate) fn decode(mut bytes: &[u8]) -> Option<Self> {
        Self::take(&mut bytes)
            .filter(|it| it.packet_max.min(it.part_max) >= PACKET_MIN as u64 && it.operation_max >= 128)
    }
}

/// The start of a ping or pong. The sender's [`Profile`] follows, so any ping can open a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ping {
    /// The asker's clock. It means nothing to the other side.
    pub(crate) stamp: u64,
    /// The ping left from the spare endpoint, and so should the pong.
    pub(crate) spare: bool,
    /// The asker has heard nothing for a while, so the spare endpoint may be stuck too.
    pub(crate) renew: bool,
    /// The ping is padded to the size of the largest packet, and so should the pong be.
    pub(crate) full: bool,
}

impl Ping {
    pub(crate) fn encode(&self, profile: &Profile, out: &mut Vec<u8>) {
        self.stamp.put(out);
        out.push(u8::from(self.spare) | u8::from(self.renew) << 1 | u8::from(self.full) << 2);
        profile.put(out);
    }

    /// Also returns the profile's bytes, which need reading only once in a session.
    pub(crate) fn decode(mut body: &[u8]) -> Option<(Self, &[u8])> {
        let (stamp, flags) = (u64::take(&mut body)?, u8::take(&mut body)?);
        Some((Self { stamp, spare: flags & 1 != 0, renew: flags & 2 != 0, full: flags & 4 != 0 }, body))
    }
}
