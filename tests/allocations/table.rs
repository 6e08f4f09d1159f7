//! The calls of NCCL's ABI v12 that the test makes. None of this allocates.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use multirail::ffi::nccl::V12;

/// Only a hang gets near this.
const PATIENCE: Duration = Duration::from_secs(45);
pub(crate) const GROUP_MAX: usize = 8;

pub(crate) type Pointer = *mut c_void;

/// Calls the entry at an index of the table, with the signature that the arguments imply.
macro_rules! call {
    ($index:literal, $($argument:expr),+) => {{
        let function: extern "C" fn($(call!(@any $argument)),+) -> c_int =
            // SAFETY: each use passes the types that NCCL's header has for this entry, and memory that outlives its use.
            unsafe { std::mem::transmute((&raw const V12).cast::<Pointer>().add($index).read()) };
        assert_eq!(function($($argument),+), 0, "entry {} failed", $index);
    }};
    (@any $argument:expr) => { _ };
}

const NONE: Pointer = null_mut();

/// One end of a connection, and its memory, which is never freed.
#[derive(Clone, Copy)]
pub(crate) struct End {
    comm: Pointer,
    registration: Pointer,
    pub(crate) memory: *mut u8,
}

/// Where a message lies in an end's memory.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub(crate) offset: usize,
    pub(crate) len: usize,
    pub(crate) tag: c_int,
}

/// The sending and the receiving end, with `len` bytes each.
pub(crate) fn connect(len: usize) -> [End; 2] {
    let [mut context, mut listener, mut sender, mut receiver, mut offload] = [NONE; 5];
    let (mut handle, traffic_class) = ([0_u8; 128], -1 as c_int);
    call!(1, &raw mut context, 1_u64, &raw const traffic_class, crate::counter::log as *const (), NONE);
    call!(4, context, 0 as c_int, &raw mut handle, &raw mut listener);
    until(|| {
        if sender.is_null() {
            call!(5, context, 0 as c_int, &raw mut handle, &raw mut sender, &raw mut offload);
        }
        if receiver.is_null() {
            call!(6, listener, &raw mut receiver, &raw mut offload);
        }
        !sender.is_null() && !receiver.is_null()
    });
    [sender, receiver].map(|comm| {
        let (memory, mut registration) = (vec![0_u8; len].leak().as_mut_ptr(), NONE);
        call!(7, comm, memory, len, 1 as c_int, &raw mut registration);
        End { comm, registration, memory }
    })
}

impl End {
    pub(crate) fn send(self, Part { offset, len, tag }: Part) -> Pointer {
        let mut request = NONE;
        until(|| {
            call!(10, self.comm, self.memory.wrapping_add(offset), len, tag, self.registration, NONE, &raw mut request);
            !request.is_null()
        });
        request
    }

    pub(crate) fn receive(self, parts: &[Part]) -> Pointer {
        let all: [Part; GROUP_MAX] = std::array::from_fn(|index| parts[index % parts.len()]);
        let starts = all.map(|part| self.memory.wrapping_add(part.offset));
        let (lens, tags, keys) = (all.map(|part| part.len), all.map(|part| part.tag), [self.registration; GROUP_MAX]);
        let (count, mut request) = (parts.len() as c_int, NONE);
        until(|| {
            call!(
                11,
                self.comm,
                count,
                starts.as_ptr(),
                lens.as_ptr(),
                tags.as_ptr(),
                keys.as_ptr(),
                NONE,
                &raw mut request
            );
            !request.is_null()
        });
        request
    }
}

/// Gives the size of each buffer of the request.
pub(crate) fn wait(request: Pointer) -> [c_int; GROUP_MAX] {
    let (mut done, mut sizes): (c_int, _) = (0, [0; GROUP_MAX]);
    until(|| {
        call!(13, request, &raw mut done, sizes.as_mut_ptr());
        done != 0
    });
    sizes
}

fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "nothing has moved for {PATIENCE:?}");
        std::thread::yield_now();
    }
}
