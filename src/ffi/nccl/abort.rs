//! Ends the process where an error would otherwise leave it waiting for ever.
//!
//! After an error NCCL's kernel goes on spinning, and only a program that polls `ncclCommGetAsyncError` learns why.
//! NCCL 2.26 and 2.27 drop the errors of the data path, so there even such a program learns nothing. Every release
//! drops those of `ncclPutSignal` and `ncclSignal`.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use crate::config::{AbortOnError, Config};

/// The version of the table that NCCL 2.26 and 2.27 use, and no other release.
const DROPS_ERRORS: u32 = 10;
/// The least time that a program is given to abort its communicator.
const GRACE_MIN: Duration = Duration::from_secs(10);
/// Comms that fail within this time of each other share a countdown, and its thread.
const SHARED_FOR: Duration = Duration::from_secs(1);

enum Policy {
    AtOnce,
    /// If a comm that has failed is still open after this long.
    After {
        grace: Duration,
        drops_transfers: bool,
    },
}

/// What has failed, of those things whose errors NCCL may keep to itself.
#[derive(Clone, Copy)]
pub(super) enum Hidden {
    Transfer,
    Put,
}

static POLICY: OnceLock<Policy> = OnceLock::new();

/// `version` is that of NCCL's table, if the caller is NCCL.
pub(super) fn configure(config: &Config, version: Option<u32>) {
    let policy = match config.nccl.abort_on_error {
        AbortOnError::Always => Some(Policy::AtOnce),
        AbortOnError::Auto => config.tunables.peer_timeout.map(|timeout| Policy::After {
            grace: timeout.max(GRACE_MIN),
            drops_transfers: version == Some(DROPS_ERRORS),
        }),
        AbortOnError::Never => None,
    };
    policy.into_iter().for_each(|policy| _ = POLICY.set(policy));
}

/// Does not return if the user has asked for every error to end the process.
pub(super) fn abort_if_asked(cause: &str) {
    if let Some(Policy::AtOnce) = POLICY.get() {
        abort(cause, "nccl.abort_on_error is true");
    }
}

fn abort(cause: &str, reason: &str) -> ! {
    // NCCL's log is off unless the user has asked for it.
    _ = writeln!(io::stderr(), "multirail: {cause}\nmultirail: aborting, because {reason}");
    std::process::abort()
}

/// Ends the process unless it is dropped in time.
pub(super) struct Countdown {
    since: Instant,
    _running: mpsc::Sender<()>,
}

impl Countdown {
    /// For a comm that has failed. `None` where NCCL passes the error on.
    pub(super) fn start(cause: &str, what: Hidden) -> Option<Arc<Self>> {
        static LATEST: Mutex<Weak<Countdown>> = Mutex::new(Weak::new());
        let &Policy::After { grace, drops_transfers } = POLICY.get()? else { return None };
        let hider = match what {
            Hidden::Transfer => drops_transfers.then_some("NCCL 2.26 and 2.27 do")?,
            Hidden::Put => "NCCL does",
        };
        // Nobody waits for the lock, which a forked child may find taken for good.
        let mut latest = LATEST.try_lock().ok();
        if let Some(recent) = latest.as_ref().and_then(|it| it.upgrade()).filter(|it| it.since.elapsed() < SHARED_FOR) {
            return Some(recent);
        }
        let ((running, dropped), cause) = (mpsc::channel(), cause.to_owned());
        let count = move || {
            if dropped.recv_timeout(grace) == Err(RecvTimeoutError::Timeout) {
                let reason = format!(
                    "{hider} not report that error, and its communicator is still open after {} s; \
                     MULTIRAIL_ABORT_ON_ERROR=false would leave the process waiting",
                    grace.as_secs()
                );
                abort(&cause, &reason);
            }
        };
        thread::Builder::new().name("multirail-abort".into()).spawn(count).ok()?;
        let countdown = Arc::new(Self { since: Instant::now(), _running: running });
        latest.iter_mut().for_each(|latest| **latest = Arc::downgrade(&countdown));
        Some(countdown)
    }
}
