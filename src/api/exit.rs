//! What happens when the process exits with devices open.
//!
//! A small send completes once it is copied, and on tcp a process that exits with unread data loses
//! what it has sent. So exit waits for acks. It then closes the devices, so that no thread of ours
//! is inside libfabric when that library's destructors run.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Once, PoisonError, Weak};

use super::engine::Engine;

static ENGINES: Mutex<Vec<Weak<Engine>>> = Mutex::new(Vec::new());
/// The process that last opened a device. A forked child must not even take the lock.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub(super) fn enlist(engine: &Arc<Engine>) {
    static HOOK: Once = Once::new();
    // SAFETY: `at_exit` does not unwind, and the C library runs it before unloading its code.
    HOOK.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    OWNER.store(std::process::id(), Ordering::Relaxed);
    let mut engines = ENGINES.lock().unwrap_or_else(PoisonError::into_inner);
    engines.retain(|engine| engine.strong_count() > 0);
    engines.push(Arc::downgrade(engine));
}

/// For a front that is about to return an error, on which its program may abort.
#[cold]
pub(crate) fn note_failure() {
    if OWNER.load(Ordering::Relaxed) == std::process::id() {
        let engines = ENGINES.lock().unwrap_or_else(PoisonError::into_inner).clone();
        engines.iter().filter_map(Weak::upgrade).for_each(|engine| engine.monitor.note_failure());
    }
}

extern "C" fn at_exit() {
    if OWNER.load(Ordering::Relaxed) == std::process::id() {
        let engines = std::mem::take(&mut *ENGINES.lock().unwrap_or_else(PoisonError::into_inner));
        let engines: Vec<_> = engines.iter().filter_map(Weak::upgrade).collect();
        _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| Engine::shut_down(engines, false)));
    }
}
