//! Changes the process's environment while other threads may be reading it.
//!
//! A plugin is started on one thread of a program that has many, and C's `getenv` takes no lock. `setenv` frees the
//! array that such a reader is walking, and `unsetenv` shifts its entries. So a change here makes a new array, and
//! publishes that with one store. Arrays and strings are never freed, which suits a few changes at start-up.

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

unsafe extern "C" {
    /// C's `char **environ`, which has the same layout.
    safe static environ: AtomicPtr<*const c_char>;
}

/// Sets a variable unless it is set, and says whether it did.
pub(crate) fn set_default(name: &str, value: &str) -> bool {
    change(name, Some(value), false)
}

/// Sets a variable, or with `None` unsets it.
pub(crate) fn replace(name: &str, value: Option<&str>) {
    change(name, value, true);
}

fn change(name: &str, value: Option<&str>, overwrite: bool) -> bool {
    let prefix = format!("{name}=");
    let entry = value.map(|value| CString::new(prefix.clone() + value).expect("a variable has no NUL"));
    // SAFETY: each entry of the environment is a C string, which glibc never frees.
    let is_named = |entry: &*const c_char| unsafe { CStr::from_ptr(*entry) }.to_bytes().starts_with(prefix.as_bytes());
    loop {
        let old = environ.load(Ordering::Acquire);
        // SAFETY: unless it is NULL the array ends with NULL. This reads it just as `getenv` does.
        let read = |at| (!old.is_null()).then(|| unsafe { old.add(at).read() }).filter(|entry| !entry.is_null());
        let mut new: Vec<_> = (0..).map_while(read).collect();
        if !overwrite && new.iter().any(is_named) {
            return false;
        }
        new.retain(|entry| !is_named(entry));
        new.extend(entry.as_deref().map(CStr::as_ptr).into_iter().chain([ptr::null()]));
        if environ.compare_exchange(old, new.as_mut_ptr(), Ordering::Release, Ordering::Relaxed).is_ok() {
            std::mem::forget((new, entry));
            return true;
        }
    }
}
