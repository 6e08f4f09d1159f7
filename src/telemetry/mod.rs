//! What the runtime tells the people who run it.
#![forbid(unsafe_code)]

#[expect(dead_code, reason = "nothing reads a trace yet")]
pub(crate) mod events;
#[expect(dead_code, unreachable_pub, reason = "nothing asks for a report yet")]
pub(crate) mod report;
mod text_drain;

pub(crate) use text_drain::TextDrain;
