//! Sends slog records to the logger that NCCL passes to `init`.

use std::collections::VecDeque;
use std::ffi::{CString, c_char, c_int, c_ulong};
use std::sync::Mutex;

use arc_swap::ArcSwapOption;
use once_cell::sync::Lazy;
use slog::{Level, Logger, Record};

use crate::telemetry::TextDrain;

/// `ncclDebugLogger_t`: level, subsystems, file, line, and a printf format with its arguments.
pub(super) type LogFunction = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

const LEVEL_WARN: c_int = 2;
const LEVEL_INFO: c_int = 3;
const SUBSYSTEM_INIT: c_ulong = 0x1;
const SUBSYSTEM_NET: c_ulong = 0x10;

const WARNINGS_KEPT: usize = 64;

/// The latest warnings, oldest first. Nobody waits for the lock, which a forked child may find taken for good.
static WARNINGS: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());

static FUNCTION: ArcSwapOption<LogFunction> = ArcSwapOption::const_empty();

/// Drops its records until [`install`] has been given a function.
pub(super) static LOG: Lazy<Logger> = Lazy::new(|| Logger::root(TextDrain(write), slog::o!()));

/// Each `init` brings a function, and the newest is the likeliest to be still loaded.
pub(super) fn install(function: Option<LogFunction>) {
    if let Some(function) = function {
        FUNCTION.store(Some(function.into()));
    }
}

/// Whether a recent warning had these words.
pub(super) fn has_warned(words: &str) -> bool {
    WARNINGS.try_lock().is_ok_and(|warnings| warnings.iter().any(|warning| warning.contains(words)))
}

fn remember(warning: &str) {
    if let Ok(mut warnings) = WARNINGS.try_lock() {
        if warnings.len() == WARNINGS_KEPT {
            warnings.pop_front();
        }
        warnings.push_back(warning.into());
    }
}

fn write(record: &Record<'_>, text: &str) {
    let is_warning = record.level().is_at_least(Level::Warning);
    if is_warning {
        remember(text);
    }
    let Some(function) = FUNCTION.load_full() else { return };
    let (Ok(file), Ok(text)) = (CString::new(record.file()), CString::new(format!("NET/multirail: {text}"))) else {
        return;
    };
    // Debug lines go out as INFO, since NCCL's TRACE level would bury them. INIT is there because
    // NCCL_DEBUG=INFO shows that subsystem by default, and NET only on request.
    let (level, subsystems) =
        if is_warning { (LEVEL_WARN, c_ulong::MAX) } else { (LEVEL_INFO, SUBSYSTEM_INIT | SUBSYSTEM_NET) };
    // SAFETY: NCCL's logger may be called from any thread, and the format takes exactly one C string.
    unsafe { function(level, subsystems, file.as_ptr(), record.line() as c_int, c"%s".as_ptr(), text.as_ptr()) };
}
