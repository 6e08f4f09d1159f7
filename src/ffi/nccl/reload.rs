//! Lets NCCL 2.28 and 2.29 find the plugin again, and 2.27 under `NCCL_NET_PLUGIN_REF_COUNT=0`.
//!
//! When their last communicator goes they forget `NCCL_NET_PLUGIN`, and for the next they ask the loader for the
//! default name. The loader answers with any loaded library that has that name as its SONAME. The plugin cannot have
//! that SONAME itself: `ldconfig` would then file it under that name alone, and point another plugin's link at it. So
//! a process that needs it loads an empty library that has the SONAME and depends on the plugin, where `dlsym` looks too.

use std::ffi::{CStr, OsStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use slog::{Logger, warn};

use super::memory_file;

/// NCCL's and RCCL's.
const DEFAULT_NAMES: [&str; 2] = ["libnccl-net.so", "librccl-net.so"];

/// The bytes of an ELF header that say which kind of file it is, and for which machine.
type FileKind = [u8; 24];

/// Has the default names lead to this library for the rest of the process.
pub(super) fn take_default_names(log: &Logger) {
    let Some((path, kind)) = this_library() else { return };
    // There is no table if this code is part of a program, which NCCL has not loaded by name.
    let Some(ours) = table_of_loaded(OsStr::from_bytes(path.to_bytes())) else { return };
    for name in DEFAULT_NAMES {
        let outcome = match table_of_loaded(name.as_ref()) {
            Some(table) if table == ours => Ok(()),
            Some(_) => Err("another plugin is loaded under that name".into()),
            None => load(&alias(kind, name, path)),
        };
        if let Err(cause) = outcome {
            warn!(
                log,
                "cannot answer to {name}, which NCCL 2.28 and 2.29 look for once all communicators have been \
                 destroyed: {cause}; with those releases set NCCL_NET_PLUGIN_REF_COUNT=1"
            );
        }
    }
}

/// The name by which the loader knows the file that holds this code.
fn this_library() -> Option<(&'static CStr, &'static FileKind)> {
    let mut place = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills in `place` when it succeeds. The name, and the ELF header at the base, last as long as
    // this code is mapped.
    unsafe {
        (libc::dladdr(this_library as *const c_void, place.as_mut_ptr()) != 0).then(|| {
            let place = place.assume_init();
            (CStr::from_ptr(place.dli_fname), &*place.dli_fbase.cast())
        })
    }
}

/// Where the library of that name has NCCL's table, if it is loaded already.
fn table_of_loaded(name: &OsStr) -> Option<*mut c_void> {
    // SAFETY: with this flag nothing is loaded, so no code runs. The symbol's address is only taken.
    unsafe {
        let library = Library::open(Some(name), RTLD_NOW | libc::RTLD_NOLOAD).ok()?;
        let symbol = |version| library.get::<*const c_void>(format!("ncclNetPlugin_v{version}").as_bytes()).ok();
        (6..=12).find_map(symbol).map(|table| table.into_raw())
    }
}

fn load(library: &[u8]) -> Result<(), String> {
    let path = memory_file::create("multirail-alias", library).map_err(|error| error.to_string())?;
    // SAFETY: the library has no code, and what it depends on is loaded already.
    let loaded = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
    loaded.map(std::mem::forget).map_err(|error| error.to_string())
}

/// A 64-bit ELF library that has no symbols, is called `soname`, and depends on `target`.
fn alias(kind: &FileKind, soname: &str, target: &CStr) -> Vec<u8> {
    const PAGE_MAX: u64 = 64 << 10;
    const HEADER_LEN: u64 = 64;
    const SEGMENT_LEN: u64 = 56;
    const SYMBOL_LEN: u64 = 24;
    const DYNAMIC_AT: u64 = HEADER_LEN + 3 * SEGMENT_LEN;
    const DYNAMIC_LEN: u64 = 8 * 16;
    const SYMBOLS_AT: u64 = DYNAMIC_AT + DYNAMIC_LEN;
    const HASH_AT: u64 = SYMBOLS_AT + SYMBOL_LEN;
    const STRINGS_AT: u64 = HASH_AT + 16;
    const DT_NULL: u64 = 0;
    const DT_NEEDED: u64 = 1;
    const DT_HASH: u64 = 4;
    const DT_STRTAB: u64 = 5;
    const DT_SYMTAB: u64 = 6;
    const DT_STRSZ: u64 = 10;
    const DT_SYMENT: u64 = 11;
    const DT_SONAME: u64 = 14;

    let strings = [b"\0", soname.as_bytes(), b"\0", target.to_bytes_with_nul()].concat();
    let segments = [
        (libc::PT_LOAD, 0, STRINGS_AT + strings.len() as u64, PAGE_MAX),
        (libc::PT_DYNAMIC, DYNAMIC_AT, DYNAMIC_LEN, 8),
        // Without this one the loader would make every stack executable.
        (libc::PT_GNU_STACK, 0, 0, 16),
    ];
    let dynamic = [
        [DT_SONAME, 1],
        [DT_NEEDED, soname.len() as u64 + 2],
        [DT_HASH, HASH_AT],
        [DT_STRTAB, STRINGS_AT],
        [DT_STRSZ, strings.len() as u64],
        [DT_SYMTAB, SYMBOLS_AT],
        [DT_SYMENT, SYMBOL_LEN],
        [DT_NULL, 0],
    ];

    let mut file = kind.to_vec();
    // The rest of the header: no entry point, where the segments are, no sections, no flags, and then sizes and counts.
    file.extend([0, HEADER_LEN, 0].map(u64::to_ne_bytes).concat());
    file.extend(0_u32.to_ne_bytes());
    file.extend([HEADER_LEN as u16, SEGMENT_LEN as u16, segments.len() as u16, 0, 0, 0].map(u16::to_ne_bytes).concat());
    for (kind, at, len, alignment) in segments {
        file.extend([kind, libc::PF_R | libc::PF_W].map(u32::to_ne_bytes).concat());
        file.extend([at, at, at, len, len, alignment].map(u64::to_ne_bytes).concat());
    }
    file.extend(dynamic.into_iter().flatten().flat_map(u64::to_ne_bytes));
    // The null symbol, and a hash table with one empty bucket and one empty chain.
    file.extend([0; SYMBOL_LEN as usize]);
    file.extend([1_u32, 1, 0, 0].map(u32::to_ne_bytes).concat());
    file.extend(strings);
    file
}
