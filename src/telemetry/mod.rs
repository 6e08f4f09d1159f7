//! What the runtime tells the people who run it: its log, status, metrics and traces.
#![deny(unsafe_code)]

mod devices;
pub(crate) mod events;
mod http;
mod janitor;
mod metrics;
mod monitor;
pub mod report;
mod server;
mod socket;
mod text_drain;
mod textfile;
mod trace;

pub(crate) use devices::Watched;
pub(crate) use monitor::Monitor;
pub(crate) use text_drain::TextDrain;

/// What `multirail status` needs.
pub mod monitoring {
    pub use super::monitor::launcher_rank;
    pub use super::report;
    pub use super::socket::{Question, ask, find};
    pub use super::trace::document as trace_document;
}
