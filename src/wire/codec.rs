//! How single values are laid out: little-endian, except that a `u64` is LEB128.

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

// Sizes and counters are mostly small, and a packet that fits the provider's inject size is cheaper.
impl Field for u64 {
    fn put(&self, out: &mut Vec<u8>) {
        let mut rest = *self;
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = u8::take(input)?;
            if shift == 63 && byte > 1 {
                return None;
            }
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
        }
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
