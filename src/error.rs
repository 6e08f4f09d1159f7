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
    /// This end gave the request up.
    Cancelled,
    /// The runtime has stopped.
    Stopped,
}

/// A failure, with a message in the user's terms. Cloning is cheap.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into() }))
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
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
