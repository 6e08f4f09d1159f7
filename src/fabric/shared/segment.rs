//! The memory that two devices share, and its layout. `docs/wire.md` describes it too.

use std::cell::UnsafeCell;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::{self, SendFlags, Shutdown};
use rustix::process::{Resource, getrlimit};

/// How many records a ring holds, and how many bytes of those that do not fit their slots.
pub(super) const SLOTS: usize = 256;
pub(super) const BYTES: usize = 256 << 10;
/// What a slot holds itself.
pub(super) const INLINE: usize = 56;

/// Whether a side uses the channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    /// It has not taken the channel yet, or could not.
    Absent,
    /// A side that is killed stays so.
    Joined,
    /// Its device has closed.
    Exited,
    /// It no longer has the session.
    Left,
}

/// One cache line, so that a short record takes one transfer between two cores.
#[repr(C, align(64))]
pub(super) struct Slot {
    pub(super) header: AtomicU64,
    pub(super) inline: UnsafeCell<[u8; INLINE]>,
}

/// What changes seldom, and is read often. Some CPUs fetch cache lines in pairs, hence the alignment.
#[repr(C, align(128))]
pub(super) struct Flags {
    /// The writer's [`Presence`].
    pub(super) presence: AtomicU8,
    pub(super) reader_sleeps: AtomicBool,
    pub(super) writer_sleeps: AtomicBool,
    /// Once the writer has ended: its last ack for packets that came by the rails.
    pub(super) last_ack: AtomicU64,
}

/// How much the reader has given back, since the start.
#[repr(C, align(128))]
pub(super) struct Taken {
    pub(super) records: AtomicU64,
    pub(super) bytes: AtomicU64,
}

/// All zeros make an empty one.
#[repr(C)]
pub(super) struct Ring {
    pub(super) flags: Flags,
    pub(super) taken: Taken,
    pub(super) slots: [Slot; SLOTS],
    pub(super) bytes: UnsafeCell<[u8; BYTES]>,
}

const LEN: usize = size_of::<[Ring; 2]>();

pub(super) struct Segment {
    rings: NonNull<[Ring; 2]>,
    pub(super) socket: OwnedFd,
    owner_pid: u32,
}

// SAFETY: the mapping belongs to no thread, and `ring.rs` orders every access to it.
unsafe impl Send for Segment {}
// SAFETY: the same.
unsafe impl Sync for Segment {}

/// A file for one segment. It has no name, so nothing is left when both sides are killed.
pub(super) fn new_file() -> io::Result<OwnedFd> {
    // The kernel would kill the process for it.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < LEN as u64) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let file = fs::memfd_create("multirail", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, LEN as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file)
}

impl Segment {
    pub(super) fn map(file: &OwnedFd, socket: OwnedFd) -> io::Result<Self> {
        if fs::fstat(file)?.st_size as u64 != LEN as u64 || !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the peer's memory has another layout"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free address, and the file can never be shorter than the mapping.
        let start = unsafe { mm::mmap(ptr::null_mut(), LEN, access, MapFlags::SHARED, file, 0) }?;
        let rings = NonNull::new(start.cast()).expect("a mapping is not at address 0");
        Ok(Self { rings, socket, owner_pid: std::process::id() })
    }

    /// The side that made the segment writes ring 0.
    pub(super) fn ring(&self, index: usize) -> &Ring {
        // SAFETY: the mapping lasts as long as `self`, and a ring is all atomics and cells.
        unsafe { &self.rings.as_ref()[index] }
    }

    #[cold]
    pub(super) fn wake_peer(&self) {
        // It fails only if the peer has ended, or has earlier wake-ups to read.
        _ = net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
    }

    /// Both sides see this, even while a forked child holds the socket.
    pub(super) fn hang_up(&self) {
        _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if std::process::id() == self.owner_pid {
            self.hang_up();
        }
        // SAFETY: the reader and the writer, which alone refer to the mapping, are gone.
        _ = unsafe { mm::munmap(self.rings.as_ptr().cast(), LEN) };
    }
}
