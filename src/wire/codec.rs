//! How single values are laid out: little-endian, except that a `u64` leaves out its leading zeros.

use super::Address;

/// A value with a place on the wire.
pub(super) trait Field: Sized {
    fn put(&self, out: &mut Vec<u8>);

    /// Consumes the value from the front of `input`. `None` if it is cut short or impossible.
    fn take(input: &mut &[u8]) -> Option<Self>;
}

impl<const N: usize> Field for [u8; N] {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let (bytes, rest) = input.split_first_chunk()?;
        *input = rest;
        Some(*bytes)
    }
}

macro_rules! little_endian {
    ($($int:ty),*) => {$(
        impl Field for $int {
            fn put(&self, out: &mut Vec<u8>) {
                self.to_le_bytes().put(out);
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                Field::take(input).map(Self::from_le_bytes)
            }
        }
    )*};
}
little_endian!(u8, u16, u32);

impl Field for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        u8::take(input).filter(|&byte| byte <= 1).map(|byte| byte == 1)
    }
}

/// A `u64` up to this is one byte. Otherwise that byte is this plus the count of bytes that follow.
const SHORT_MAX: u8 = 247;

// Sizes and counters are mostly small, and a packet that fits the provider's inject size is cheaper.
// Unlike LEB128 this needs no loop, so a job's counters cost no more in its third week than in its first minute.
impl Field for u64 {
    #[inline]
    fn put(&self, out: &mut Vec<u8>) {
        if *self <= u64::from(SHORT_MAX) {
            return out.push(*self as u8);
        }
        let unused = self.leading_zeros() as usize / 8;
        let mut bytes = [SHORT_MAX + 8 - unused as u8; 9];
        bytes[1..].copy_from_slice(&self.to_le_bytes());
        out.extend_from_slice(&bytes);
        out.truncate(out.len() - unused);
    }

    #[inline(always)]
    fn take(input: &mut &[u8]) -> Option<Self> {
        let first = u8::take(input)?;
        let Some(len @ 1..) = first.checked_sub(SHORT_MAX).map(usize::from) else { return Some(first.into()) };
        let value = match input.first_chunk() {
            Some(&word) => u64::from_le_bytes(word) & u64::MAX >> (64 - 8 * len),
            None => input.get(..len)?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)),
        };
        *input = &input[len..];
        Some(value)
    }
}

/// Writes up to 255 bytes after their count.
pub(super) fn put_counted(bytes: &[u8], out: &mut Vec<u8>) {
    debug_assert!(bytes.len() <= 255);
    out.push(bytes.len() as u8);
    out.extend_from_slice(bytes);
}

pub(super) fn take_counted<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = u8::take(input)?;
    input.split_off(..usize::from(len))
}

// Addresses end in padding. Leaving it out lets eight IPv4 rails fit in a handle.
impl Field for Address {
    fn put(&self, out: &mut Vec<u8>) {
        let bytes = self.as_bytes();
        let used = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        out.push(bytes.len() as u8);
        put_counted(&bytes[..used], out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let mut padded = [0; Address::LEN_MAX];
        let bytes = padded.get_mut(..usize::from(u8::take(input)?))?;
        let used = take_counted(input)?;
        bytes.get_mut(..used.len())?.copy_from_slice(used);
        Address::new(bytes)
    }
}

/// Lays a struct out as its fields, in the order given.
macro_rules! fields {
    ($name:ident { $($field:tt),* }) => {
        impl $crate::wire::codec::Field for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::wire::codec::Field::put(&self.$field, out);)*
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: $crate::wire::codec::Field::take(input)?),* })
            }
        }
    };
}
pub(super) use fields;

/// Declares an enum whose variants are laid out as a code byte and then their fields.
macro_rules! messages {
    (
        $(#[$about:meta])* $enum:ident
        $($(#[$doc:meta])* $code:literal $name:ident { $($field:ident: $type:ty),* })*
    ) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $enum {
            $($(#[$doc])* $name { $($field: $type),* },)*
        }

        impl $enum {
            pub(crate) fn encode(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$name { $($field),* } => {
                        out.push($code);
                        $($crate::wire::codec::Field::put($field, out);)*
                    })*
                }
            }

            /// Consumes one from the front of `input`.
            pub(crate) fn decode(input: &mut &[u8]) -> Option<Self> {
                match input.split_off_first()? {
                    $($code => Some(Self::$name { $($field: $crate::wire::codec::Field::take(input)?),* }),)*
                    _ => None,
                }
            }
        }
    };
}
pub(super) use messages;
