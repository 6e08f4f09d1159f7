//! Accelerators that are not there: `vendor.c` for their libraries, and the stand-in for libfabric for their memory.

use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};
use std::process::{self, Command};

use libloading::os::unix::{Library, RTLD_NOW};

use super::Pointer;
use crate::provider;

/// Not the first, so that a number that was never looked up shows.
const GPU: c_int = 1;

#[derive(Clone, Copy)]
pub(crate) struct Vendor {
    library: &'static Library,
    /// libfabric's number for its memory.
    interface: c_int,
    /// NCCL's.
    pub(crate) pointer_kind: c_int,
}

impl Vendor {
    /// Loads `cuda`, `rocm` or `neuron`, as the application would have before it starts the plugin.
    pub(crate) fn load(name: &str) -> Self {
        let (files, interface, pointer_kind): (&[_], _, _) = match name {
            "cuda" => (&["libcuda.so.1"], 1, 2),
            "rocm" => (&["libhsa-runtime64.so.1", "libamdhip64.so.6"], 2, 2),
            _ => (&["libnrt.so.1"], 4, 4),
        };
        let mut libraries = Vec::from_iter(files.iter().map(|file| build(file)));
        Self { library: libraries.pop().unwrap(), interface, pointer_kind }
    }

    /// Whether the plugin has started the driver.
    pub(crate) fn is_started(self) -> bool {
        // SAFETY: that is its type.
        unsafe { self.library.get::<extern "C" fn() -> c_int>(b"vendor_started") }.unwrap()() != 0
    }

    /// How often CUDA has been asked to flush each GPU.
    pub(crate) fn flushes(self) -> [c_int; 2] {
        // SAFETY: that is its type.
        let count = unsafe { self.library.get::<extern "C" fn(c_int) -> c_int>(b"vendor_flushes") }.unwrap();
        [count(0), count(1)]
    }

    /// Memory that faults when the CPU touches it, and the address of its bytes as the accelerator sees them.
    pub(super) fn allocate(self, len: usize) -> (Pointer, Pointer) {
        // SAFETY: those are their types.
        unsafe {
            let allocate = provider::function::<extern "C" fn(usize, c_int, c_int) -> Pointer>(c"strict_gpu_alloc");
            let start = allocate(len, self.interface, GPU);
            (start, provider::function::<extern "C" fn(Pointer) -> Pointer>(c"strict_gpu_view")(start))
        }
    }
}

/// For all of the allocation that holds `address`.
pub(crate) fn dmabuf(address: Pointer) -> OwnedFd {
    // SAFETY: that is its type, and it gives a new descriptor.
    unsafe {
        OwnedFd::from_raw_fd(provider::function::<extern "C" fn(Pointer) -> c_int>(c"strict_gpu_dmabuf")(address))
    }
}

/// Once it is loaded, `dlopen` finds it by the name `file`.
fn build(file: &str) -> &'static Library {
    let (source, path) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/plugin/harness/vendor.c"), format!("./{}-{file}", process::id()));
    let flags = ["-shared", "-fPIC", &format!("-Wl,-Bsymbolic,-soname,{file}"), "-o", &path, source, "-ldl"];
    assert!(Command::new("cc").args(flags).env_remove("LD_LIBRARY_PATH").status().expect("cc").success());
    // SAFETY: it has no constructor.
    Box::leak(Box::new(unsafe { Library::open(Some(&path), RTLD_NOW) }.unwrap()))
}
