//! The logger that a plugin is given.
//!
//! NCCL's logger is `void (int level, unsigned long flags, const char *file, int line, const char *format, ...)`, and
//! stable Rust cannot define a variadic function. So [`entry`] does in assembly what a C compiler does for `va_start`,
//! and hands the list to [`receive`]. On both architectures a `va_list` argument is passed as a pointer.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::sync::{LazyLock, OnceLock};

use crate::console;

const LEVEL_WARN: c_int = 2;
const LINE_BYTES_MAX: usize = 4096;

static SPEAKER: OnceLock<&str> = OnceLock::new();
static VERBOSE: LazyLock<bool> = LazyLock::new(|| {
    std::env::var("NCCL_DEBUG").is_ok_and(|level| ["info", "trace"].contains(&level.to_ascii_lowercase().as_str()))
});

unsafe extern "C" {
    fn vsnprintf(buffer: *mut c_char, size: usize, format: *const c_char, arguments: *mut c_void) -> c_int;
}

/// The function pointer for a plugin's `init`. Its lines will begin with `speaker`.
pub(super) fn callback(speaker: &'static str) -> *const c_void {
    SPEAKER.get_or_init(|| speaker);
    entry as *const c_void
}

/// # Safety
///
/// `format` is null or a C string, and `arguments` points to a `va_list` that matches it.
unsafe extern "C" fn receive(
    level: c_int,
    _flags: c_ulong,
    _file: *const c_char,
    _line: c_int,
    format: *const c_char,
    arguments: *mut c_void,
) {
    if format.is_null() || !(level == LEVEL_WARN || *VERBOSE) {
        return;
    }
    let mut line = [0_u8; LINE_BYTES_MAX];
    // SAFETY: the caller vouches for the format and its arguments, and the size is the buffer's.
    unsafe { vsnprintf(line.as_mut_ptr().cast(), line.len(), format, arguments) };
    let text = CStr::from_bytes_until_nul(&line).unwrap_or_default().to_string_lossy();
    let severity = if level == LEVEL_WARN { "warning" } else { "info" };
    console::note(format_args!("{} {severity}: {}", SPEAKER.get().unwrap_or(&"plugin"), text.trim_end()));
}

/// System V ABI, section 3.5.7. The frame holds the `va_list` at 0, integer registers at 32, vector ones at 80.
#[cfg(target_arch = "x86_64")]
// SAFETY: it keeps the stack aligned, touches only scratch registers, and leaves the five named arguments in place.
#[unsafe(naked)]
unsafe extern "C" fn entry() {
    naked_asm!(
        "sub rsp, 216",
        "mov [rsp + 72], r9", // the named arguments fill the other five
        ".irp i, 0, 1, 2, 3, 4, 5, 6, 7",
        r"movaps [rsp + 80 + 16 * \i], xmm\i",
        ".endr",
        "mov dword ptr [rsp], 40",     // gp_offset
        "mov dword ptr [rsp + 4], 48", // fp_offset
        "lea rax, [rsp + 224]",
        "mov [rsp + 8], rax", // overflow_arg_area, above the return address
        "lea rax, [rsp + 32]",
        "mov [rsp + 16], rax", // reg_save_area
        "mov r9, rsp",
        "call {receive}",
        "add rsp, 216",
        "ret",
        receive = sym receive,
    )
}

/// AAPCS64, "Variable argument lists". The frame holds the `va_list` at 16, x5 to x7 at 56, vector registers at 80.
#[cfg(target_arch = "aarch64")]
// SAFETY: it keeps the stack aligned, touches only scratch registers, and leaves the five named arguments in place.
#[unsafe(naked)]
unsafe extern "C" fn entry() {
    naked_asm!(
        "hint #34", // a landing pad, in case branch targets are enforced
        "stp x29, x30, [sp, #-208]!",
        "mov x29, sp",
        "str x5, [sp, #56]",
        "stp x6, x7, [sp, #64]",
        ".irp i, 0, 1, 2, 3, 4, 5, 6, 7",
        r"str q\i, [sp, #(80 + 16 * \i)]",
        ".endr",
        "add x9, sp, #208",
        "add x10, sp, #80",
        "stp x9, x10, [sp, #16]", // __stack, __gr_top
        "str x9, [sp, #32]",      // __vr_top
        "mov w9, #-24",
        "mov w10, #-128",
        "stp w9, w10, [sp, #40]", // __gr_offs, __vr_offs
        "add x5, sp, #16",
        "bl {receive}",
        "ldp x29, x30, [sp], #208",
        "ret",
        receive = sym receive,
    )
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("the multirail command needs x86-64 or AArch64, the architectures that NCCL runs on");
