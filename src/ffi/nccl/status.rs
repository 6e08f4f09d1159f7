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
pub(super) struct Failure(Box<Details>);

struct Details {
    status: Status,
    /// `None` if the log has it already.
    message: Option<String>,
    of_lost_peer: bool,
}

impl Failure {
    fn new(status: Status, message: String) -> Self {
        Self(Box::new(Details { status, message: Some(message), of_lost_peer: false }))
    }

    #[cold]
    pub(super) fn argument(message: impl Into<String>) -> Self {
        Self::new(Status::InvalidArgument, message.into())
    }

    /// Keeps the making of the message off the data path.
    #[cold]
    #[inline(never)]
    pub(super) fn argument_with(message: impl FnOnce() -> String) -> Self {
        Self::argument(message())
    }

    #[cold]
    pub(super) fn usage(message: impl Into<String>) -> Self {
        Self::new(Status::InvalidUsage, message.into())
    }

    #[cold]
    pub(super) fn null(name: &str) -> Self {
        Self::argument(format!("`{name}` is NULL"))
    }

    /// Keeps the failure out of the log if it says the same as `last`, which it then replaces.
    pub(super) fn unless_repeated(mut self, last: &mut Option<String>) -> Self {
        if self.0.message == *last {
            self.0.message = None;
        } else {
            last.clone_from(&self.0.message);
        }
        self
    }

    #[cold]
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
            ErrorKind::Config | ErrorKind::Busy => Status::InvalidUsage,
            ErrorKind::Unavailable | ErrorKind::Fabric | ErrorKind::Limit => Status::SystemError,
            ErrorKind::Cancelled | ErrorKind::Stopped => Status::InternalError,
        };
        let of_lost_peer = error.kind() == ErrorKind::PeerLost;
        Self(Box::new(Details { status, message: Some(error.to_string()), of_lost_peer }))
    }
}

/// Runs the body of the entry that NCCL calls `name`. This is the one place that logs a failure.
#[inline]
pub(super) fn entry(name: &str, body: impl FnOnce() -> Outcome) -> Status {
    entry_with(name, body, |_| ())
}

/// The same, and `failed` is told of a failure.
#[inline(always)]
pub(super) fn entry_with(name: &str, body: impl FnOnce() -> Outcome, failed: impl FnOnce(&str)) -> Status {
    run(body).map_or_else(|failure| report_or_abort(name, failure, failed), |()| Status::Success)
}

/// Like [`entry`], for one whose failure NCCL can work around, so that it never ends the process.
pub(super) fn entry_that_may_fail(name: &str, body: impl FnOnce() -> Outcome) -> Status {
    run(body).map_or_else(|failure| report(name, failure), |()| Status::Success)
}

#[inline(always)]
fn run(body: impl FnOnce() -> Outcome) -> Outcome {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(Failure::panicked(&*payload)))
}

#[cold]
#[inline(never)]
fn report_or_abort(name: &str, failure: Failure, failed: impl FnOnce(&str)) -> Status {
    let cause = format!("{name} failed: {}", failure.0.message.as_deref().unwrap_or("as before"));
    let status = report(name, failure);
    crate::api::note_failure();
    abort::abort_if_asked(&cause);
    failed(&cause);
    status
}

#[cold]
fn report(name: &str, Failure(failure): Failure) -> Status {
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
#[inline(always)]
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
    /// A negative one stays so when it is read as an `isize`.
    fn widen(self) -> usize;

    fn bytes(self) -> Outcome<usize> {
        self.try_into().map_err(|_| Failure::argument_with(move || format!("the size {self} is negative")))
    }
}

impl Size for i32 {
    fn widen(self) -> usize {
        self as usize
    }
}

impl Size for usize {
    fn widen(self) -> usize {
        self
    }
}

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
        let logged = ["a", "a", "b"].map(|text| Failure::usage(text).unless_repeated(&mut last).0.message.is_some());
        assert_eq!(logged, [true, false, true]);
    }
}
