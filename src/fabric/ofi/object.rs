//! Ownership of libfabric's objects, and its error numbers.

use std::ffi::{CStr, c_char, c_int};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use libfabric_sys::{FI_ENABLE, FI_ENOMEM, fid};

use super::pinning;
use crate::error::{Error, ErrorKind, Result};

/// An open libfabric object, closed on drop. `T` starts with a [`fid`].
pub(super) struct Object<T>(NonNull<T>);

// SAFETY: under FI_THREAD_DOMAIN any thread may use a domain's objects, one thread at a time. They
// all belong to one `Nic`, which is not `Sync`.
unsafe impl<T> Send for Object<T> {}

impl<T> Object<T> {
    /// # Safety
    /// `open` is a libfabric call that stores a new object in its argument when it returns 0.
    /// The result must be dropped before the objects that it was made from.
    pub(super) unsafe fn open(call: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        let mut object = ptr::null_mut();
        check(call, open(&raw mut object))?;
        NonNull::new(object).map(Self).ok_or_else(|| Error::new(ErrorKind::Fabric, format!("{call} gave nothing")))
    }

    pub(super) fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }

    pub(super) fn fid(&self) -> *mut fid {
        self.as_ptr().cast()
    }

    pub(super) fn bind(&self, call: &str, other: *mut fid, flags: u64) -> Result<()> {
        // SAFETY: this object is open, and `other` is the `fid()` of another that is.
        check(call, unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other, flags) })
    }

    pub(super) fn enable(&self, call: &str) -> Result<()> {
        // SAFETY: the object is open, and FI_ENABLE takes no argument.
        check(call, unsafe { ((*(*self.fid()).ops).control)(self.fid(), FI_ENABLE, ptr::null_mut()) })
    }

    /// After an error the object is in an unknown state, and is left alone.
    pub(super) fn close(self) -> Result<()> {
        let object = ManuallyDrop::new(self).fid();
        // SAFETY: the object is open, and its only owner is gone.
        check("fi_close", unsafe { ((*(*object).ops).close)(object) })
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // Where a failure matters, the owner calls `close` itself.
        let _ = Self(self.0).close();
    }
}

pub(super) fn check(call: &str, status: c_int) -> Result<()> {
    if status < 0 { Err(failure(call, status)) } else { Ok(()) }
}

/// `code` may have either sign.
#[cold]
pub(super) fn failure(what: &str, code: c_int) -> Error {
    // A NIC's queues are pinned too.
    let (kind, advice) = match code.saturating_abs() {
        FI_ENOMEM => (ErrorKind::Limit, pinning::limit_advice(FI_ENOMEM, 0)),
        libc::EMFILE | libc::ENFILE => (ErrorKind::Limit, "; raise the limit on descriptors, `ulimit -n`".into()),
        _ => (ErrorKind::Fabric, String::new()),
    };
    Error::new(kind, format!("{what} failed: {}{advice}", reason(code)))
}

/// `code` may have either sign.
pub(super) fn reason(code: c_int) -> String {
    let code = code.saturating_abs();
    // SAFETY: `fi_strerror` gives a C string for any number.
    let words = libfabric_sys::library().map(|library| unsafe { text((library.fi_strerror)(code)) });
    format!("{} (error {code})", words.unwrap_or_default())
}

/// # Safety
/// `string` is null or a C string.
pub(super) unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
