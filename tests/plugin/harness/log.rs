//! The logger that a rank gives the plugin.

use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::Mutex;

const WARN: c_int = 2;
const INFO: c_int = 3;
const SUBSYSTEM_NET: c_ulong = 0x10;

static LINES: Mutex<Vec<(c_int, String)>> = Mutex::new(Vec::new());

/// Stable Rust cannot define a variadic function. On Linux a first variadic pointer is passed as a
/// sixth argument would be, and the format is checked to ask for no more.
pub(super) unsafe extern "C" fn record(
    level: c_int,
    subsystems: c_ulong,
    _file: *const c_char,
    _line: c_int,
    format: *const c_char,
    text: *const c_char,
) {
    // SAFETY: a format is a C string.
    assert_eq!(unsafe { CStr::from_ptr(format) }, c"%s");
    assert!(matches!(level, WARN | INFO) && subsystems & SUBSYSTEM_NET != 0, "level {level}, flags {subsystems:#x}");
    // SAFETY: that format takes one C string.
    let text = unsafe { CStr::from_ptr(text) }.to_str().unwrap();
    eprintln!("{} {text}", if level == WARN { "WARN" } else { "INFO" });
    LINES.lock().unwrap().push((level, text.to_owned()));
}

/// Takes what has been logged since the last call of this or [`warnings`].
pub(crate) fn lines() -> Vec<String> {
    LINES.lock().unwrap().drain(..).map(|(_, text)| text).collect()
}

/// Like [`lines`], without the information.
pub(crate) fn warnings() -> Vec<String> {
    LINES.lock().unwrap().drain(..).filter(|(level, _)| *level == WARN).map(|(_, text)| text).collect()
}
