//! The side channel, on which two processes agree on what to do. No payload crosses it.
//!
//! Each direction begins with `multirail-`, the command and a version byte. Then come frames: a big-endian `u16`
//! length, and that many bytes of JSON.

use std::cell::RefCell;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;

const FRAME_BYTES_MAX: usize = 4096;
/// The processes take turns, so more than a few messages are never on their way.
const INBOX_MAX: usize = 8;
const REASON_CHARS_MAX: usize = 600;
const LAST_WORDS_WAIT: Duration = Duration::from_millis(500);

/// The messages of one command.
pub(crate) trait Dialect: Serialize + DeserializeOwned + Send + 'static {
    const COMMAND: &str;
    const VERSION: u8;

    /// The message that tells the peer why this process gives up.
    fn failed(reason: String) -> Self;
    /// The reason, if this is such a message.
    fn failure(&self) -> Option<&str>;
}

/// What the other process did, as opposed to a failure of this one.
#[derive(Debug, thiserror::Error)]
#[error("{peer} {deed}")]
pub(crate) struct PeerFault {
    peer: String,
    deed: String,
}

pub(crate) struct Channel<M> {
    output: RefCell<Box<dyn Write>>,
    /// A thread fills this, so that a polling loop can notice the peer's end without a system call.
    inbox: Receiver<Result<M, String>>,
    peer: String,
}

impl<M: Dialect> Channel<M> {
    /// `peer` names the other process in messages.
    pub(crate) fn new(input: impl Read + Send + 'static, output: impl Write + 'static, peer: String) -> Result<Self> {
        let (sender, inbox) = crossbeam_channel::bounded(INBOX_MAX);
        std::thread::Builder::new().name("side channel".into()).spawn(move || {
            let mut input = BufReader::new(input);
            let mut next = read_preamble::<M>(&mut input).and_then(|()| read_frame(&mut input));
            while let Ok(message) = next {
                if sender.send(Ok(message)).is_err() {
                    return;
                }
                next = read_frame(&mut input);
            }
            let _ = sender.send(next);
        })?;
        let channel = Self { output: RefCell::new(Box::new(output)), inbox, peer };
        channel.write(&magic::<M>().chain([M::VERSION]).collect::<Vec<_>>())?;
        Ok(channel)
    }

    pub(crate) fn send(&self, message: &M) -> Result<()> {
        let body = serde_json::to_vec(message)?;
        self.write(&[&u16::try_from(body.len())?.to_be_bytes(), &body[..]].concat())
    }

    /// The next message, which must be one that `accept` takes.
    pub(crate) fn expect<T>(&self, accept: impl FnOnce(M) -> Option<T>) -> Result<T> {
        let message = self.interpret(self.inbox.recv().unwrap_or_else(|_| Err(GONE.into())))?;
        accept(message).ok_or_else(|| self.fault("sent a message that is out of turn or out of range").into())
    }

    /// The next message, or `None` if none comes within `wait`.
    pub(crate) fn receive(&self, wait: Duration) -> Result<Option<M>> {
        match self.inbox.recv_timeout(wait) {
            Err(RecvTimeoutError::Timeout) => Ok(None),
            news => Ok(Some(self.interpret(news.unwrap_or_else(|_| Err(GONE.into())))?)),
        }
    }

    /// Whether a message, or the news that none will come, is waiting.
    pub(crate) fn has_news(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// Tells the peer of a failure here. When the peer failed first, that is the likelier cause, so it is added.
    pub(crate) fn explain(&self, error: crate::Failure) -> crate::Failure {
        if error.is::<PeerFault>() {
            return error;
        }
        let earlier = self.last_words(Duration::from_millis(50));
        // The peer may be gone, which changes nothing about this failure.
        let _ = self.send(&M::failed(error.to_string().chars().take(REASON_CHARS_MAX).collect()));
        match earlier {
            Some(fault) => format!("{error}, and {fault}").into(),
            None => error,
        }
    }

    pub(crate) fn fault(&self, deed: impl Into<String>) -> PeerFault {
        PeerFault { peer: self.peer.clone(), deed: deed.into() }
    }

    fn write(&self, bytes: &[u8]) -> Result<()> {
        let written = self.output.borrow_mut().write_all(bytes);
        written.map_err(|error| self.last_words(LAST_WORDS_WAIT).unwrap_or_else(|| self.fault(lost(error))).into())
    }

    fn last_words(&self, wait: Duration) -> Option<PeerFault> {
        std::iter::from_fn(|| self.inbox.recv_timeout(wait).ok())
            .take(INBOX_MAX)
            .find_map(|news| self.interpret(news).err())
    }

    fn interpret(&self, news: Result<M, String>) -> Result<M, PeerFault> {
        let message = news.map_err(|deed| self.fault(deed))?;
        match message.failure() {
            Some(reason) => Err(self.fault(format!("failed: {reason}"))),
            None => Ok(message),
        }
    }
}

const GONE: &str = "went away before the end";

fn lost(error: io::Error) -> String {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => GONE.into(),
        _ => format!("cannot be reached: {error}"),
    }
}

fn magic<M: Dialect>() -> impl Iterator<Item = u8> {
    "multirail-".bytes().chain(M::COMMAND.bytes())
}

fn read_preamble<M: Dialect>(input: &mut impl Read) -> Result<(), String> {
    let mut byte = [0];
    // One byte at a time, so that a stranger who says little and then waits is recognised too.
    for expected in magic::<M>() {
        input.read_exact(&mut byte).map_err(lost)?;
        if byte != [expected] {
            return Err(format!("is not `multirail {}`", M::COMMAND));
        }
    }
    input.read_exact(&mut byte).map_err(lost)?;
    match byte {
        [version] if version == M::VERSION => Ok(()),
        [other] => {
            Err(format!("speaks version {other} of the side channel, not {}; use one build on both hosts", M::VERSION))
        }
    }
}

fn read_frame<M: Dialect>(input: &mut impl Read) -> Result<M, String> {
    let (mut length, mut buffer) = ([0; 2], [0; FRAME_BYTES_MAX]);
    input.read_exact(&mut length).map_err(lost)?;
    let length = usize::from(u16::from_be_bytes(length));
    let too_long = || format!("sent a message of {length} bytes; the limit is {FRAME_BYTES_MAX}");
    let body = buffer.get_mut(..length).ok_or_else(too_long)?;
    input.read_exact(body).map_err(lost)?;
    serde_json::from_slice(body).map_err(|error| format!("sent a message that cannot be read: {error}"))
}
