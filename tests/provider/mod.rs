//! Builds the stand-in for libfabric that `strict.h` describes. The library's tests and the plugin's share this file.
#![allow(dead_code, reason = "each of the two uses a part")]

use std::ffi::CStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

/// As the provider setting spells them.
pub(crate) const PROVIDERS: [&str; 4] = ["efa", "efa-direct", "cxi", "verbs"];

/// What `LD_LIBRARY_PATH` must start with.
pub(crate) fn directory() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(build);
    &BUILT
}

/// One of the `strict_*` functions, in a process that has the stand-in.
///
/// # Safety
/// `F` is the type of a pointer to that function.
pub(crate) unsafe fn function<F: Copy>(name: &CStr) -> F {
    // SAFETY: both names are C strings, the library stays open, and the caller vouches for the type.
    unsafe {
        let address = libc::dlsym(libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW), name.as_ptr());
        assert!(!address.is_null(), "this libfabric is not the stand-in");
        std::mem::transmute_copy(&address)
    }
}

/// Reads one of the counters that `accelerator.c` names.
pub(crate) fn count(what: &CStr) -> libc::c_long {
    // SAFETY: that is its type, and it only reads the string.
    unsafe { function::<unsafe extern "C" fn(*const libc::c_char) -> libc::c_long>(c"strict_count")(what.as_ptr()) }
}

/// The result is kept beside the test programs, under a name that changes with the sources.
fn build() -> PathBuf {
    // The command's tests include this file too, and their package is one folder down.
    let mut places = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().map(|folder| folder.join("tests/provider"));
    let sources = places.find(|place| place.exists()).unwrap();
    let mut files: Vec<_> = fs::read_dir(&sources).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let mut hasher = DefaultHasher::new();
    files.iter().for_each(|file| fs::read(file).unwrap().hash(&mut hasher));
    let directory = env::current_exe().unwrap().with_file_name(format!("strict-fabric-{:016x}", hasher.finish()));
    let library = directory.join("libfabric.so.1");
    if !library.exists() {
        fs::create_dir_all(&directory).unwrap();
        // Another test program may be at the same work.
        let draft = directory.join(std::process::id().to_string());
        let output = Command::new(env::var_os("CC").unwrap_or("cc".into()))
            .args(["-std=gnu11", "-g", "-Wall", "-shared", "-fPIC", "-pthread"])
            .args(["-Wl,-soname,libfabric.so.1,-Bsymbolic,--version-script=exports.map", "-o"])
            .arg(&draft)
            .args(files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "c")))
            .current_dir(&sources)
            .env_remove("LD_LIBRARY_PATH")
            .output()
            .expect("this test needs a C compiler");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        _ = std::os::unix::fs::symlink("libfabric.so.1", directory.join("libgdrapi.so.2"));
        fs::rename(draft, library).unwrap();
    }
    directory
}
