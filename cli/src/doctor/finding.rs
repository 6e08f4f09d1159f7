//! One thing that a check has found.

use serde::{Deserialize, Serialize};

use crate::console;

/// Keeps a message that quotes the user, a library or another host within a frame of the side channel.
const TEXT_BYTES_MAX: usize = 1200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Check {
    Settings,
    Libfabric,
    Provider,
    Interface,
    Gpu,
    Memlock,
    Descriptors,
    Nccl,
    Nixl,
    Mpi,
    Rail,
    Path,
    /// A check could not be brought to its end.
    Doctor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Level {
    Ok,
    /// Worth knowing, and often meant.
    Note,
    /// A job will run, but perhaps not as well as it could, or not on multirail.
    Warning,
    /// A job would stop, or be crippled.
    Failure,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Finding {
    pub(super) check: Check,
    pub(super) level: Level,
    pub(super) message: String,
    /// What to do. All but `Ok` have it.
    pub(super) advice: Option<String>,
}

impl Check {
    pub(super) fn ok(self, message: impl AsRef<str>) -> Finding {
        Finding { check: self, level: Level::Ok, message: one_line(message.as_ref()), advice: None }
    }

    pub(super) fn note(self, message: impl AsRef<str>, advice: impl AsRef<str>) -> Finding {
        self.finding(Level::Note, message, advice)
    }

    pub(super) fn warning(self, message: impl AsRef<str>, advice: impl AsRef<str>) -> Finding {
        self.finding(Level::Warning, message, advice)
    }

    pub(super) fn failure(self, message: impl AsRef<str>, advice: impl AsRef<str>) -> Finding {
        self.finding(Level::Failure, message, advice)
    }

    pub(super) fn finding(self, level: Level, message: impl AsRef<str>, advice: impl AsRef<str>) -> Finding {
        Finding { level, advice: Some(clipped(advice.as_ref(), TEXT_BYTES_MAX / 2)), ..self.ok(message) }
    }
}

/// `text` as one line of limited length, which a terminal only shows.
pub(super) fn one_line(text: &str) -> String {
    clipped(text, TEXT_BYTES_MAX)
}

/// The same, for a name.
pub(super) fn short(text: &str) -> String {
    clipped(text, 128)
}

fn clipped(text: &str, bytes_max: usize) -> String {
    let text = console::harmless(text).replace('\n', " ");
    match text.char_indices().find(|&(at, _)| at >= bytes_max) {
        Some((at, _)) => format!("{}...", &text[..at]),
        None => text,
    }
}
