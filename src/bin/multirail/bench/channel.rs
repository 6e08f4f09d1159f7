//! The side channel, on which the two processes swap handles and agree on each round. No payload crosses it.
//!
//! Each direction begins with [`MAGIC`] and a version byte. Then come frames: a big-endian `u16` length, and that many
//! bytes of JSON.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::time::Duration;

use crossbeam_channel::Receiver;
use serde::{Deserialize, Serialize};

use super::report::Row;
use super::round::Round;
use crate::Result;

const MAGIC: &[u8; 15] = b"multirail-bench";
/// Covers the messages, the rounds and the byte pattern.
const VERSION: u8 = 1;
const FRAME_BYTES_MAX: usize = 4096;
/// The processes take turns, so more than a few messages are never on their way.
const INBOX_MAX: usize = 8;
const REASON_CHARS_MAX: usize = 600;
const LAST_WORDS_WAIT: Duration = Duration::from_millis(500);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    /// From the leader, first: how the sweep will run.
    Plan {
        size_max: usize,
        window: usize,
    },
    /// From both: the plugin's name, and the handle of its listener.
    Hello {
        plugin: String,
        handle: Vec<u8>,
    },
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

/// What the other process did, as opposed to a failure of this one.
#[derive(Debug, thiserror::Error)]
#[error("{peer} {deed}")]
pub(super) struct PeerFault {
    peer: String,
    deed: String,
}

pub(super) struct Channel {
    output: Box<dyn Write>,
    /// A thread fills this, so that a polling loop can notice the peer's end without a system call.
    inbox: Receiver<Result<Message, String>>,
    peer: String,
}

impl Channel {
    /// `peer` names the other process in messages.
    pub(super) fn new(input: impl Read + Send + 'static, output: impl Write + 'static, peer: String) -> Result<Self> {
        let (sender, inbox) = crossbeam_channel::bounded(INBOX_MAX);
        std::thread::Builder::new().name("side channel".into()).spawn(move || {
            let mut input = BufReader::new(input);
            let mut next = read_preamble(&mut input).and_then(|()| read_frame(&mut input));
            while let Ok(message) = next {
                if sender.send(Ok(message)).is_err() {
                    return;
                }
                next = read_frame(&mut input);
            }
            let _ = sender.send(next);
        })?;
        let mut channel = Self { output: Box::new(output), inbox, peer };
        channel.write(&[&MAGIC[..], &[VERSION]].concat())?;
        Ok(channel)
    }

    pub(super) fn send(&mut self, message: &Message) -> Result<()> {
        let body = serde_json::to_vec(message)?;
        self.write(&[&u16::try_from(body.len())?.to_be_bytes(), &body[..]].concat())
    }

    /// The next message, which must be one that `accept` takes.
    pub(super) fn expect<T>(&self, accept: impl FnOnce(Message) -> Option<T>) -> Result<T> {
        let message = self.interpret(self.inbox.recv().unwrap_or_else(|_| Err(GONE.into())))?;
        accept(message).ok_or_else(|| self.fault("sent a message that is out of turn or out of range").into())
    }

    /// Whether a message, or the news that none will come, is waiting.
    pub(super) fn has_news(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// Tells the peer of a failure here. When the peer failed first, that is the likelier cause, so it is added.
    pub(super) fn explain(&mut self, error: crate::Failure) -> crate::Failure {
        if error.is::<PeerFault>() {
            return error;
        }
        let earlier = self.last_words(Duration::from_millis(50));
        // The peer may be gone, which changes nothing about this failure.
        let _ = self.send(&Message::Failed(error.to_string().chars().take(REASON_CHARS_MAX).collect()));
        match earlier {
            Some(fault) => format!("{error}, and {fault}").into(),
            None => error,
        }
    }

    pub(super) fn fault(&self, deed: impl Into<String>) -> PeerFault {
        PeerFault { peer: self.peer.clone(), deed: deed.into() }
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let written = self.output.write_all(bytes);
        written.map_err(|error| self.last_words(LAST_WORDS_WAIT).unwrap_or_else(|| self.fault(lost(error))).into())
    }

    fn last_words(&self, wait: Duration) -> Option<PeerFault> {
        std::iter::from_fn(|| self.inbox.recv_timeout(wait).ok())
            .take(INBOX_MAX)
            .find_map(|news| self.interpret(news).err())
    }

    fn interpret(&self, news: Result<Message, String>) -> Result<Message, PeerFault> {
        match news {
            Ok(Message::Failed(reason)) => Err(self.fault(format!("failed: {reason}"))),
            other => other.map_err(|deed| self.fault(deed)),
        }
    }
}

const GONE: &str = "went away before the sweep was over";

fn lost(error: io::Error) -> String {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => GONE.into(),
        _ => format!("cannot be reached: {error}"),
    }
}

fn read_preamble(input: &mut impl Read) -> Result<(), String> {
    let mut byte = [0];
    // One byte at a time, so that a stranger who says little and then waits is recognised too.
    for &expected in MAGIC {
        input.read_exact(&mut byte).map_err(lost)?;
        if byte != [expected] {
            return Err("is not `multirail bench`".into());
        }
    }
    input.read_exact(&mut byte).map_err(lost)?;
    match byte {
        [VERSION] => Ok(()),
        [other] => {
            Err(format!("speaks version {other} of the side channel, not {VERSION}; use one build on both hosts"))
        }
    }
}

fn read_frame(input: &mut impl Read) -> Result<Message, String> {
    let (mut length, mut buffer) = ([0; 2], [0; FRAME_BYTES_MAX]);
    input.read_exact(&mut length).map_err(lost)?;
    let length = usize::from(u16::from_be_bytes(length));
    let too_long = || format!("sent a message of {length} bytes; the limit is {FRAME_BYTES_MAX}");
    let body = buffer.get_mut(..length).ok_or_else(too_long)?;
    input.read_exact(body).map_err(lost)?;
    serde_json::from_slice(body).map_err(|error| format!("sent a message that cannot be read: {error}"))
}
