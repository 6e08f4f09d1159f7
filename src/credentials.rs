//! Who is at the other end of a Unix socket.

use std::os::fd::{AsRawFd, OwnedFd};

pub(crate) fn own_user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Root counts as another user too.
// rustix's wrapper takes the pid to be non-zero, and it is 0 for a peer outside this pid namespace.
pub(crate) fn is_own_user(socket: &OwnedFd) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `peer`, and any bytes are a valid `ucred`.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    status == 0 && peer.uid == own_user()
}
