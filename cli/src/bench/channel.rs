//! What the two processes say on the side channel, where they swap handles and agree on each round.

use serde::{Deserialize, Serialize};

use super::report::Row;
use super::round::Round;
use crate::meeting::{self, Dialect};

pub(super) type Channel = meeting::Channel<Message>;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    /// From the leader, first: how the sweep will run.
    Plan {
        size_max: usize,
        window: usize,
        plugins: usize,
    },
    /// From both, for each plugin: the plugin's name, and the handle of its listener.
    Hello {
        plugin: String,
        handle: Vec<u8>,
    },
    /// From the leader: the plugin that the next rounds and rows are for.
    Use(usize),
    /// From the leader. The follower answers `Ready`, runs the round, and after `Verify` answers `Verified`.
    Round(Round),
    Ready,
    Verify,
    Verified,
    /// From the leader: the result for one size.
    Row(Row),
    /// From the leader, and echoed once the follower has closed its connections.
    Done,
    Failed(String),
}

impl Dialect for Message {
    const COMMAND: &str = "bench";
    /// Covers the messages, the rounds and the byte pattern.
    const VERSION: u8 = 1;

    fn failed(reason: String) -> Self {
        Self::Failed(reason)
    }

    fn failure(&self) -> Option<&str> {
        if let Self::Failed(reason) = self { Some(reason) } else { None }
    }
}
