//! The edge of every call: result codes, output arguments, and stopping panics.

use std::any::Any;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::abort;
use super::logger::{self, LOG};
use crate::error::{Error, ErrorKind};

/// `ncclResult_t`. It lacks `ncclInProgress`, which most of NCCL takes for success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub(super) enum Status {
    Success = 0,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
}

pub(super) type Outcome<T = ()> = Result<T, Failure>;

/// Why a call fails.
pub(super) struct Failure {
    status: Status,
    /// `None` if the log has it already.
    message: Option<String>,
    of_lost_peer: bool,
}

impl Failure {
    fn new(status: Status, message: String) -> Self {
        Self { status, message: Some(message), of_lost_peer: false }
    }

    pub(super) fn argument(message: impl Into<String>) -> Self {
        Self::new(Status::InvalidArgument, message.into())
    }

    pub(super) fn usage(message: impl Into<String>) -> Self {
        Self::new(Status::InvalidUsage, message.into())
    }

    pub(super) fn null(name: &str) -> Self {
        Self::argument(format!("`{name}` is NULL"))
    }

    /// Keeps the failure out of the log if it says the same as `last`, which it then replaces.
    pub(super) fn unless_repeated(mut self, last: &mut Option<String>) -> Self {
        if self.message == *last {
            self.message = None;
        } else {
            last.clone_from(&self.message);
        }
        self
    }

    fn panicked(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        let message = format!("this is a bug in multirail: {}", text.unwrap_or("a panic with no message"));
        Self::new(Status::InternalError, message)
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::PeerLost | ErrorKind::Closed | ErrorKind::Refused | ErrorKind::Denied => Status::RemoteError,
            ErrorKind::InvalidInput | ErrorKind::TooLarge { .. } => Status::InvalidArgument,
            ErrorKind::Config => Status::InvalidUsage,
            ErrorKind::Unavailable | ErrorKind::Fabric | ErrorKind::Limit => Status::SystemError,
            ErrorKind::Cancelled | ErrorKind::Stopped => Status::InternalError,
        };
        Self { of_lost_peer: error.kind() == ErrorKind::PeerLost, ..Self::new(status, error.to_string()) }
    }
}

/// Runs the body of the entry that NCCL calls `name`. This is the one place that logs a failure.
#[inline]
pub(super) fn entry(name: &str, body: impl FnOnce() -> Outcome) -> Status {
    entry_with(name, body, |_| ())
}

/// The same, and `failed` is told of a failure.
#[inline]
pub(super) fn entry_with(name: &str, body: impl FnOnce() -> Outcome, failed: impl Fn(&str)) -> Status {
    run(body).map_or_else(|failure| report_or_abort(name, failure, &failed), |()| Status::Success)
}

/// Like [`entry`], for one whose failure NCCL can work around, so that it never ends the process.
pub(super) fn entry_that_may_fail(name: &str, body: impl FnOnce() -> Outcome) -> Status {
    run(body).map_or_else(|failure| report(name, failure), |()| Status::Success)
}

#[inline]
fn run(body: impl FnOnce() -> Outcome) -> Outcome {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(Failure::panicked(&*payload)))
}

#[cold]
fn report_or_abort(name: &str, failure: Failure, failed: &dyn Fn(&str)) -> Status {
    let cause = format!("{name} failed: {}", failure.message.as_deref().unwrap_or("as before"));
    let status = report(name, failure);
    abort::abort_if_asked(&cause);
    failed(&cause);
    status
}

#[cold]
fn report(name: &str, failure: Failure) -> Status {
    match failure.message {
        // The runtime warns when it gives a peer up, and then every comm with that peer fails in the same words.
        Some(message) if failure.of_lost_peer && logger::has_warned(&message) => {
            slog::info!(LOG, "{} failed, for the reason that has been logged", name);
        }
        Some(message) => slog::warn!(LOG, "{} failed: {}", name, message),
        None => {}
    }
    failure.status
}

/// Writes an output argument, which may hold anything beforehand.
///
/// # Safety
/// `out` is NULL or valid for a write.
pub(super) unsafe fn put<T>(name: &str, out: *mut T, value: T) -> Outcome {
    if out.is_null() {
        return Err(Failure::null(name));
    }
    // SAFETY: the caller's promise, and the check above.
    unsafe { out.write(value) };
    Ok(())
}

/// A size argument: `int` in the older versions, `size_t` in the newer.
pub(super) trait Size: Copy + Display + TryInto<usize> {
    fn bytes(self) -> Outcome<usize> {
        self.try_into().map_err(|_| Failure::argument(format!("the size {self} is negative")))
    }
}

impl Size for i32 {}
impl Size for usize {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(entry("test", || panic!("on purpose")), Status::InternalError);
    }

    #[test]
    fn only_the_first_of_equal_failures_keeps_its_message() {
        let mut last = None;
        let logged = ["a", "a", "b"].map(|text| Failure::usage(text).unless_repeated(&mut last).message.is_some());
        assert_eq!(logged, [true, false, true]);
    }
}
