//! A monotonic clock that moves only when it is told to.
//!
//! callgrind runs a program some 50 times slower. By the real clock every timer that lets frames share a packet would
//! run out first, and the count would be that of traffic which a real run never has. A device's own thread
//! would also take the driver for gone and poll in its place, so other threads can be detained when they read the clock.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::Result;

const SECOND: u64 = 1_000_000_000;

/// In nanoseconds, or 0 while the real clock holds.
static NOW: AtomicU64 = AtomicU64::new(0);
static DETAINING: Mutex<bool> = Mutex::new(false);
static RELEASE: Condvar = Condvar::new();

thread_local! {
    static IS_DRIVER: Cell<bool> = const { Cell::new(false) };
}

/// Takes the place of the C library's function, for the whole process.
///
/// # Safety
///
/// `time` may be written.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> libc::c_int {
    // SAFETY: the caller vouches for `time`.
    unsafe {
        match NOW.load(Relaxed) {
            now @ 1.. if clock == libc::CLOCK_MONOTONIC => {
                let now = if IS_DRIVER.get() { now } else { await_release().max(now) };
                time.write(libc::timespec { tv_sec: (now / SECOND) as _, tv_nsec: (now % SECOND) as _ });
                0
            }
            _ => libc::syscall(libc::SYS_clock_gettime, clock, time) as _,
        }
    }
}

#[cold]
fn await_release() -> u64 {
    drop(RELEASE.wait_while(DETAINING.lock().unwrap(), |detaining| *detaining));
    NOW.load(Relaxed)
}

/// Whether threads other than the one in [`held`] wait when they read the clock.
pub(crate) fn detain_others(detain: bool) {
    *DETAINING.lock().unwrap() = detain;
    RELEASE.notify_all();
}

/// Runs `work`, during which only [`advance`] moves the clock.
pub(crate) fn held<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the name is a C string, and the answer is only compared.
    if unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"clock_gettime".as_ptr()) }.cast_const().cast()
        != clock_gettime as *const ()
    {
        return Err("the linker has not exported this program's clock, so the plugin would read the real one".into());
    }
    let mut real = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `real` may be written.
    unsafe { clock_gettime(libc::CLOCK_MONOTONIC, &mut real) };
    NOW.store(real.tv_sec as u64 * SECOND + real.tv_nsec as u64, Relaxed);
    IS_DRIVER.set(true);
    let outcome = work();
    NOW.store(0, Relaxed);
    detain_others(false);
    outcome
}

pub(crate) fn advance(span: Duration) {
    NOW.fetch_add(span.as_nanos() as u64, Relaxed);
}
