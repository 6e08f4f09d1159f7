//! Counts the allocations and log lines of the whole process, and can tell where allocations come from.

use std::alloc::{GlobalAlloc, Layout, System};
use std::backtrace::Backtrace;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

const TRACES_MAX: usize = 2000;
const FRAMES_SHOWN: usize = 3;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LINES: AtomicUsize = AtomicUsize::new(0);
static TRACING: AtomicBool = AtomicBool::new(false);
static TRACES: Mutex<Vec<Backtrace>> = Mutex::new(Vec::new());

thread_local! {
    /// Taking a trace allocates too.
    static IN_TRACE: Cell<bool> = const { Cell::new(false) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator as it came. Zeroing and resizing come through `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        if TRACING.load(SeqCst) && !IN_TRACE.replace(true) {
            if let Some(mut traces) = TRACES.lock().ok().filter(|traces| traces.len() < TRACES_MAX) {
                traces.push(Backtrace::force_capture());
            }
            IN_TRACE.set(false);
        }
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// NCCL's logger. The plugin's format is always `%s`, and on Linux its argument is passed as a sixth one would be.
pub(crate) unsafe extern "C" fn log(
    _: c_int,
    _: c_ulong,
    _: *const c_char,
    _: c_int,
    _: *const c_char,
    text: *const c_char,
) {
    LINES.fetch_add(1, SeqCst);
    // SAFETY: that argument is a C string.
    eprintln!("logged: {:?}", unsafe { CStr::from_ptr(text) });
}

pub(crate) fn lines_logged() -> usize {
    LINES.load(SeqCst)
}

#[derive(Debug)]
pub(crate) struct Count {
    pub(crate) allocations: usize,
    pub(crate) lines: usize,
}

/// With `trace`, the allocations are kept for [`sites`].
pub(crate) fn during(trace: bool, work: impl FnOnce()) -> Count {
    let (allocations, lines) = (ALLOCATIONS.load(SeqCst), lines_logged());
    TRACING.store(trace, SeqCst);
    work();
    TRACING.store(false, SeqCst);
    Count { allocations: ALLOCATIONS.load(SeqCst) - allocations, lines: lines_logged() - lines }
}

/// A line for each place that has allocated: how often, and the innermost frames that are multirail's.
pub(crate) fn sites() -> String {
    let mut sites = BTreeMap::<String, usize>::new();
    for trace in TRACES.lock().unwrap().iter().map(Backtrace::to_string) {
        let functions = trace.lines().filter_map(|line| Some(line.split_once(": ")?.1));
        let frames = functions.filter(|function| function.trim_start_matches('<').starts_with("multirail::"));
        *sites.entry(frames.take(FRAMES_SHOWN).collect::<Vec<_>>().join(" < ")).or_default() += 1;
    }
    sites.iter().map(|(site, count)| format!("{count:>6}  {site}\n")).collect()
}
