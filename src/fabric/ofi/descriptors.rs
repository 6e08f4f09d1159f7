//! The file descriptors that a provider has opened for one domain.
//!
//! libfabric does not list them. But a queue's wait descriptor is an epoll set that leads to all
//! of its domain's sockets, and procfs shows what is in such a set. They open and close only
//! during calls on that domain, so none of them can change hands while its owner looks.

use std::fmt::Write;
use std::fs::File;
use std::io::Read;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Instant;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{Shutdown, getsockname, shutdown};

use crate::wire::Address;

/// Sweeps take at most one part in this many of the time.
const SWEEP_RARITY: u32 = 1000;

pub(super) struct Descriptors {
    root: Option<RawFd>,
    next_sweep: Instant,
    /// Kept for their memory, so that sweeps allocate nothing beside steady traffic.
    all: Vec<RawFd>,
    text: String,
}

impl Descriptors {
    /// `root` must stay open for as long as the result is used.
    pub(super) fn new(root: Option<RawFd>) -> Self {
        Self { root, next_sweep: Instant::now(), all: Vec::new(), text: String::new() }
    }

    /// Marks every descriptor close-on-exec, which libfabric does not. A socket that lives on in a
    /// child hides this process's death from its peers.
    pub(super) fn sweep(&mut self) {
        let start = Instant::now();
        for fd in self.list() {
            let _ = fcntl_setfd(fd, FdFlags::CLOEXEC);
        }
        self.next_sweep = start + start.elapsed() * SWEEP_RARITY;
    }

    /// Connections come without notice, so they are picked up now and then.
    pub(super) fn sweep_if_due(&mut self) {
        if self.root.is_some() && Instant::now() >= self.next_sweep {
            self.sweep();
        }
    }

    /// Shuts down the socket that listens at `address`, and all that it has accepted.
    /// Returns how many descriptors the domain has in all.
    pub(super) fn hang_up(&mut self, address: &Address) -> usize {
        for fd in self.list() {
            let Ok(name) = getsockname(fd) else { continue };
            // SAFETY: the name holds that many bytes, which the kernel wrote.
            let name = unsafe { std::slice::from_raw_parts(name.as_ptr().cast::<u8>(), name.addr_len() as usize) };
            if name == address.as_bytes() {
                let _ = shutdown(fd, Shutdown::Both);
            }
        }
        self.all.len()
    }

    fn list(&mut self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.all.clear();
        self.all.extend(self.root);
        let mut next = 0;
        while let Some(&fd) = self.all.get(next) {
            next += 1;
            // SAFETY: an epoll set lists open descriptors, and see the top of this file.
            let is_socket = getsockname(unsafe { BorrowedFd::borrow_raw(fd) }).is_ok();
            if !is_socket && !self.all[..next - 1].contains(&fd) {
                self.add_members(fd);
            }
        }
        // SAFETY: as above.
        self.all.iter().map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    /// Adds what the epoll set `fd` watches. Nothing if it is no such set, or procfs is missing.
    fn add_members(&mut self, fd: RawFd) {
        self.text.clear();
        _ = write!(self.text, "/proc/thread-self/fdinfo/{fd}");
        let file = File::open(&self.text);
        self.text.clear();
        if file.and_then(|mut file| file.read_to_string(&mut self.text)).is_ok() {
            self.all.extend(self.text.lines().filter_map(member));
        }
    }
}

/// Reads a line such as `tfd: 7 events: 19 data: 5583 pos:0 ino:2b3e sdev:8`.
fn member(line: &str) -> Option<RawFd> {
    let mut words = line.strip_prefix("tfd:")?.split_whitespace();
    let fd = words.next()?.parse().ok()?;
    // A set goes on listing a socket that was closed here while a child holds a copy. By then the
    // number may be somebody else's.
    let inode = u64::from_str_radix(words.find_map(|word| word.strip_prefix("ino:"))?, 16).ok()?;
    let mut status = std::mem::MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` takes any number, and fills in `status` when it succeeds.
    unsafe { libc::fstat(fd, status.as_mut_ptr()) == 0 && status.assume_init().st_ino == inode }.then_some(fd)
}
