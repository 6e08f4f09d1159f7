//! Starting a row under callgrind, and telling callgrind from within what to count.

use std::arch::asm;
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::Result;
use crate::rows::Row;

/// Client requests, whose numbers valgrind promises never to change.
const START_INSTRUMENTATION: usize = 0x4354_0004;
const STOP_INSTRUMENTATION: usize = 0x4354_0005;

/// Runs this program again for one row, and gives what it printed.
pub(crate) fn run(row: Row, file: &Path) -> Result<String> {
    let mut destination = OsString::from("--callgrind-out-file=");
    destination.push(file);
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet", "--instr-atstart=no", "--collect-systime=yes", "--fair-sched=yes"])
        .args(["--compress-strings=no", "--compress-pos=no"])
        .arg(destination)
        .arg(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .arg(format!("--under-callgrind={}", row.name()))
        .envs([("MULTIRAIL_INTERFACES", "lo"), ("MULTIRAIL_PLACEMENT", "caller")])
        // For another maker's plugin, which would choose a NIC.
        .envs([("FI_TCP_IFACE", "lo"), ("FI_NET_IFACE", "lo"), ("OFI_NCCL_EXCLUDE_TCP_IF", "docker0")])
        .stderr(Stdio::inherit())
        .output()
        .map_err(|error| format!("cannot run valgrind, which this benchmark needs: {error}"))?;
    if !output.status.success() {
        return Err(format!("{} ended badly under valgrind ({})", row.name(), output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// Counts what every thread does during `work`, and nothing outside it.
pub(crate) fn counted<T>(work: impl FnOnce() -> T) -> T {
    request(START_INSTRUMENTATION);
    let outcome = work();
    request(STOP_INSTRUMENTATION);
    outcome
}

/// The rotations add up to whole turns, so a processor does nothing here. valgrind takes them for a call.
fn request(code: usize) {
    let arguments = [code, 0, 0, 0, 0, 0];
    // SAFETY: valgrind reads the arguments, and writes only the register that is declared.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") arguments.as_ptr(), inout("rdx") 0_usize => _);
        #[cfg(target_arch = "aarch64")]
        asm!("ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61", "orr x10, x10, x10",
            in("x4") arguments.as_ptr(), inout("x3") 0_usize => _);
    }
}
