//! Writing to stdout and stderr, neither of which may still have a reader.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use crate::Result;

/// Writes a command's result. A reader that has seen enough, such as `head`, is no failure.
pub(crate) fn deliver(mut output: impl Write, text: &str) -> Result<()> {
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(format!("cannot write the output: {error}").into()),
        _ => Ok(()),
    }
}

/// Writes a line to stderr, in one piece so that the lines of two processes do not mix.
pub(crate) fn note(message: impl Display) {
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(format!("multirail: {message}\n").as_bytes());
}
