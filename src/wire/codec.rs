//! How single values are laid out. Numbers are little-endian and of fixed width, so that with the variant
//! known, a frame compiles to a few moves.

use super::Address;

/// Where values are written.
pub(crate) trait Out {
    fn write(&mut self, bytes: &[u8]);
}

impl Out for Vec<u8> {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

/// Writes to its front, which it then leaves out.
impl Out for &mut [u8] {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        let (front, rest) = std::mem::take(self).split_at_mut(bytes.len());
        front.copy_from_slice(bytes);
        *self = rest;
    }
}

/// Only counts the bytes.
pub(super) struct Length(pub(super) usize);

impl Out for Length {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) {
        self.0 += bytes.len();
    }
}

/// A value with a place on the wire.
pub(super) trait Field: Sized {
    /// It takes at least this many bytes.
    const LEN_MIN: usize = 1;

    fn put(&self, out: &mut impl Out);

    /// Consumes the value from the front of `input`. `None` if it is cut short or impossible.
    fn take(input: &mut &[u8]) -> Option<Self>;
}

impl<const N: usize> Field for [u8; N] {
    const LEN_MIN: usize = N;

    #[inline(always)]
    fn put(&self, out: &mut impl Out) {
        out.write(self);
    }

    #[inline(always)]
    fn take(input: &mut &[u8]) -> Option<Self> {
        let (bytes, rest) = input.split_first_chunk()?;
        *input = rest;
        Some(*bytes)
    }
}

macro_rules! little_endian {
    ($($int:ty),*) => {$(
        impl Field for $int {
            const LEN_MIN: usize = size_of::<Self>();

            #[inline(always)]
            fn put(&self, out: &mut impl Out) {
                self.to_le_bytes().put(out);
            }

            #[inline(always)]
            fn take(input: &mut &[u8]) -> Option<Self> {
                Field::take(input).map(Self::from_le_bytes)
            }
        }
    )*};
}
little_endian!(u8, u16, u32, u64, i32);

impl Field for bool {
    fn put(&self, out: &mut impl Out) {
        u8::from(*self).put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        u8::take(input).filter(|&byte| byte <= 1).map(|byte| byte == 1)
    }
}

/// Writes up to 255 bytes after their count.
pub(super) fn put_counted(bytes: &[u8], out: &mut impl Out) {
    debug_assert!(bytes.len() <= 255);
    (bytes.len() as u8).put(out);
    out.write(bytes);
}

pub(super) fn take_counted<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = u8::take(input)?;
    input.split_off(..usize::from(len))
}

// Addresses end in padding. Leaving it out lets eight IPv4 rails fit in a handle.
impl Field for Address {
    fn put(&self, out: &mut impl Out) {
        let bytes = self.as_bytes();
        let used = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        (bytes.len() as u8).put(out);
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

/// The least length of the field that a function picks.
pub(super) const fn len_min<T, F: Field>(_: fn(&T) -> &F) -> usize {
    F::LEN_MIN
}

/// Lays a struct out as its fields, in the order given.
macro_rules! fields {
    ($name:ident { $($field:tt),* }) => {
        impl $crate::wire::codec::Field for $name {
            const LEN_MIN: usize = 0 $(+ $crate::wire::codec::len_min(|it: &Self| &it.$field))*;

            #[inline(always)]
            fn put(&self, out: &mut impl $crate::wire::codec::Out) {
                $($crate::wire::codec::Field::put(&self.$field, out);)*
            }

            #[inline(always)]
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
            #[inline(always)]
            pub(crate) fn encode(&self, out: &mut impl $crate::wire::codec::Out) {
                match self {
                    $(Self::$name { $($field),* } => {
                        out.write(&[$code]);
                        $($crate::wire::codec::Field::put($field, out);)*
                    })*
                }
            }

            /// On the wire, without the bytes that follow it.
            #[inline(always)]
            pub(crate) fn len(&self) -> usize {
                let mut length = $crate::wire::codec::Length(0);
                self.encode(&mut length);
                length.0
            }

            /// Consumes the fields that follow `code` from the front of `input`.
            #[inline(always)]
            pub(crate) fn decode(code: u8, input: &mut &[u8]) -> Option<Self> {
                match code {
                    $($code => {
                        // After this check the compiler drops those of the fields.
                        $crate::hint::expected(input.get(..0 $(+ <$type as $crate::wire::codec::Field>::LEN_MIN)*))?;
                        Some(Self::$name { $($field: $crate::wire::codec::Field::take(input)?),* })
                    })*
                    _ => None,
                }
            }
        }
    };
}
pub(super) use messages;
