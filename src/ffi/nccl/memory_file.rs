//! Files that exist only in this process's memory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::IntoRawFd;

use rustix::fs::{MemfdFlags, memfd_create};

/// In the path of such a file, to tell it from the user's when a child process inherits a variable that names it.
const MARK: &str = "/fd/./";

/// Gives the path of a new file, which lasts as long as the process.
pub(super) fn create(name: &str, bytes: &[u8]) -> io::Result<String> {
    let mut file = File::from(memfd_create(name, MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    // Under `self`, a child or a debugger would read one of its own descriptors.
    let process = fs::read_link("/proc/self")?;
    Ok(format!("/proc/{}{MARK}{}", process.display(), file.into_raw_fd()))
}

/// Whether [`create`] gave this path, in any process.
pub(super) fn is_one(path: &str) -> bool {
    path.starts_with("/proc/") && path.contains(MARK)
}
