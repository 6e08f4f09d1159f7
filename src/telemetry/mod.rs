//! What the runtime tells the people who run it.
#![forbid(unsafe_code)]

mod text_drain;

pub(crate) use text_drain::TextDrain;
