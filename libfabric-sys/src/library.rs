//! Finds libfabric and its symbols.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{mem, ptr};

use crate::{FI_PROV_ATTR_ONLY, fi_fabric_attr, fi_info, fid_fabric};

/// The newest API whose structures this crate has room for: 2.6.
const API_VERSION_MAX: u32 = 2 << 16 | 6;

/// The functions that libfabric exports. They stay valid until the process ends.
#[allow(missing_docs)]
pub struct Library {
    /// The release that was loaded, as `major << 16 | minor`.
    pub version: u32,
    /// What to pass to `fi_getinfo`: the newest API that both sides know.
    pub api_version: u32,
    pub fi_getinfo:
        unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int,
    pub fi_dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub fi_freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fi_fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    pub fi_strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// The file that was loaded, as the dynamic loader names it.
    pub fn path(&self) -> Option<PathBuf> {
        // SAFETY: zeroes are a valid `Dl_info`. The name is null, or lasts as long as the library.
        unsafe {
            let mut found: libc::Dl_info = mem::zeroed();
            libc::dladdr(self.fi_getinfo as *const c_void, &mut found);
            found.dli_fname.as_ref().map(|name| OsStr::from_bytes(CStr::from_ptr(name).to_bytes()).into())
        }
    }
}

/// Loads `libfabric.so.1` on the first call, leaving the process's signal handlers as they were.
///
/// # Errors
/// The dynamic loader's reason, if the library or one of its symbols is missing.
pub fn library() -> Result<&'static Library, &'static str> {
    static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
    LOADED.get_or_init(|| keeping_signal_handlers(|| load(FILE))).as_ref().map_err(String::as_str)
}

const FILE: &CStr = c"libfabric.so.1";

/// Whether anything in this process has loaded libfabric.
#[must_use]
pub fn is_loaded() -> bool {
    // SAFETY: the name is a C string, and this loads nothing.
    !unsafe { libc::dlopen(FILE.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null()
}

fn load(file: &CStr) -> Result<Library, String> {
    // Never unloaded: providers leave threads and exit handlers behind.
    // SAFETY: `file` is a C string, and libfabric's constructors ask nothing of the caller.
    let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE) };
    if handle.is_null() {
        return Err(loader_error());
    }
    // An unversioned look-up would give the newest structure layouts, whatever they may be.
    // SAFETY: each type is that of the C function at that symbol version.
    let library = unsafe {
        let version = symbol::<unsafe extern "C" fn() -> u32>(handle, c"fi_version", c"FABRIC_1.0")?();
        Library {
            version,
            api_version: version.min(API_VERSION_MAX),
            fi_getinfo: symbol(handle, c"fi_getinfo", c"FABRIC_1.3")?,
            fi_dupinfo: symbol(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
            fi_freeinfo: symbol(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
            fi_fabric: symbol(handle, c"fi_fabric", c"FABRIC_1.1")?,
            fi_strerror: symbol(handle, c"fi_strerror", c"FABRIC_1.0")?,
        }
    };
    // The first query loads the providers that are libraries of their own. They install signal
    // handlers too, so it has to happen now.
    let (mut list, none) = (ptr::null_mut(), ptr::null());
    // SAFETY: node, service and hints may be null, and the list is freed only if one was made.
    unsafe {
        if (library.fi_getinfo)(library.api_version, none, none, FI_PROV_ATTR_ONLY, ptr::null(), &mut list) == 0 {
            (library.fi_freeinfo)(list);
        }
    }
    Ok(library)
}

/// # Safety
/// `handle` comes from `dlopen`, and `F` is the type of a pointer to that function.
unsafe fn symbol<F: Copy>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F, String> {
    // SAFETY: the handle is open and both names are C strings.
    let address = unsafe { libc::dlvsym(handle, name.as_ptr(), version.as_ptr()) };
    if address.is_null() {
        return Err(format!("{}; this libfabric is too old", loader_error()));
    }
    // SAFETY: the caller vouches for the type.
    Ok(unsafe { mem::transmute_copy(&address) })
}

fn loader_error() -> String {
    // SAFETY: the result is null, or a C string that lasts until this thread's next loader call.
    let reason = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text)) };
    reason.map_or("the dynamic loader gave no reason".into(), |text| text.to_string_lossy().into_owned())
}

/// Libraries that libfabric pulls in take over SIGINT, SIGTERM, SIGSEGV and more as they load.
fn keeping_signal_handlers<T>(work: impl FnOnce() -> T) -> T {
    // Real-time signals are left out: the C library keeps some for itself.
    let before: Vec<_> = (1..32).map(|signal| (signal, action(signal))).collect();
    let result = work();
    for (signal, old) in before {
        if action(signal).sa_sigaction != old.sa_sigaction {
            // SAFETY: this puts back what the kernel reported a moment ago.
            unsafe { libc::sigaction(signal, &old, ptr::null_mut()) };
        }
    }
    result
}

fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_gives_the_loaders_reason() {
        let reason = load(c"libfabric-absent.so.1").err().unwrap();
        assert!(reason.contains("libfabric-absent.so.1") && reason.contains("No such file"), "{reason}");
    }

    #[test]
    fn another_library_is_refused_for_its_missing_symbol() {
        let reason = load(c"libm.so.6").err().unwrap();
        assert!(reason.contains("fi_version"), "{reason}");
    }

    #[test]
    fn loading_agrees_on_a_version_and_leaves_signal_handlers_alone() {
        let handlers = || (1..32).map(|signal| action(signal).sa_sigaction).collect::<Vec<_>>();
        let before = handlers();
        let library = library().unwrap();
        assert_eq!(handlers(), before);
        assert!((1 << 16..=library.version.min(API_VERSION_MAX)).contains(&library.api_version));
        assert!(library.path().is_some_and(|path| path.ends_with("libfabric.so.1") && path.exists()));

        // SAFETY: ignoring a signal that nothing sends is harmless.
        keeping_signal_handlers(|| unsafe { libc::signal(libc::SIGUSR2, libc::SIG_IGN) });
        assert_eq!(handlers(), before);
    }
}
