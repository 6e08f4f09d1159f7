//! The one error type of the crate.

use std::fmt;
use std::sync::Arc;

/// The result of a multirail operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is wrong, or its file cannot be read.
    Config,
    /// libfabric, the provider or the interfaces cannot be used on this host.
    Unavailable,
    /// An argument is wrong: a damaged handle, or a range outside its region.
    InvalidInput,
    /// A libfabric or system call failed.
    Fabric,
    /// A stated limit was reached.
    Limit,
    /// The peer turned the connection down, or cannot work with this build or these settings.
    Refused,
    /// The other end closed the connection.
    Closed,
    /// The peer exited, stopped answering, or broke the protocol.
    PeerLost,
    /// A message was longer than its receive.
    TooLarge {
        /// The message's length in bytes.
        message: usize,
        /// The room that the receive had.
        buffer: usize,
    },
    /// The target of a one-sided request turned it down: its token is revoked, or does not allow it.
    Denied,
    /// Pages of a pool, here or at the target, are being written, or are being read and were to be written.
    Busy,
    /// This end gave the request up.
    Cancelled,
    /// The runtime has stopped.
    Stopped,
}

/// A failure, with a message in the user's terms. Cloning is cheap.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    peer: Option<String>,
    rails: Vec<String>,
    /// The peer is known to be gone, and has not merely been silent.
    is_final: bool,
    /// The peer has said that it was exiting.
    is_exit: bool,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            kind,
            message: message.into(),
            peer: None,
            rails: Vec::new(),
            is_final: false,
            is_exit: false,
        }))
    }

    /// An [`ErrorKind::PeerLost`] that names its peer and the local rails that were tried.
    pub(crate) fn of_peer(peer: String, rails: Vec<String>, message: String) -> Self {
        Self(Arc::new(Details {
            kind: ErrorKind::PeerLost,
            message,
            peer: Some(peer),
            rails,
            is_final: false,
            is_exit: false,
        }))
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the request was cancelled")
    }

    pub(crate) fn stopped() -> Self {
        Self::new(ErrorKind::Stopped, "the multirail runtime has stopped")
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    /// For a peer that is known to be gone.
    /// Puts the caller's name for the peer, such as a rank, before the message.
    pub(crate) fn about(mut self, name: &str) -> Self {
        Arc::make_mut(&mut self.0).message.insert_str(0, &format!("{name}: "));
        self
    }

    pub(crate) fn into_final(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_final = true;
        self
    }

    pub(crate) fn into_exit(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_exit = true;
        self.into_final()
    }

    /// Whether the peer has closed its end or exited, as it may when its work is done.
    pub(crate) fn is_orderly(&self) -> bool {
        self.0.is_exit || self.0.kind == ErrorKind::Closed
    }

    pub(crate) fn is_final(&self) -> bool {
        self.0.is_final
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The peer's host and process id, if the fault lies with a peer.
    pub fn peer(&self) -> Option<&str> {
        self.0.peer.as_deref()
    }

    /// The names of the local rails over which that peer was tried.
    pub fn rails(&self) -> &[String] {
        &self.0.rails
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}
