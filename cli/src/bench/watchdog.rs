//! The one bound on every wait. It is a thread, because a call into a plugin may never return.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use multirail::units::format_duration;

use crate::{Result, console};

const TICK: Duration = Duration::from_millis(250);

/// Ends the process when nothing has moved for too long. It stays on guard during exit, where a plugin can hang too.
pub(super) struct Watchdog(Arc<Watched>);

#[derive(Default)]
struct Watched {
    moved: AtomicBool,
    activity: Mutex<String>,
}

impl Watchdog {
    pub(super) fn start(timeout: Duration) -> Result<Self> {
        let watched = Arc::new(Watched::default());
        let watchdog = Self(watched.clone());
        std::thread::Builder::new().name("watchdog".into()).spawn(move || {
            // Counting ticks leaves out any time for which this process was suspended.
            let mut still = Duration::ZERO;
            while still < timeout {
                std::thread::sleep(TICK);
                still = if watched.moved.swap(false, Ordering::Relaxed) { Duration::ZERO } else { still + TICK };
            }
            let activity = watched.activity.lock().unwrap_or_else(PoisonError::into_inner);
            console::note(format_args!(
                "error: no progress for {} (--timeout) while {activity}",
                format_duration(timeout)
            ));
            // SAFETY: `_exit` has no preconditions. It skips exit handlers, which might wait for the stuck plugin.
            unsafe { libc::_exit(1) }
        })?;
        Ok(watchdog)
    }

    /// Starts a new wait. `activity` completes "no progress while ...".
    pub(super) fn begin(&self, activity: impl Into<String>) {
        *self.0.activity.lock().unwrap_or_else(PoisonError::into_inner) = activity.into();
        self.moved();
    }

    pub(super) fn moved(&self) {
        self.0.moved.store(true, Ordering::Relaxed);
    }
}
