//! The fabric's own memory for packets.

use std::ptr::{self, NonNull};

use libfabric_sys as sys;

use super::domain::{Domain, Extent, Registration};
use super::port::{Port, Span};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Kind;
use crate::wire::RemoteKey;

/// How many buffers a pool adds at a time.
const CHUNK: usize = 32;
const CACHE_LINE: usize = 64;

/// Whole pages of zeroes, which never move and cost nothing until they are touched.
pub(super) struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping has one owner, and belongs to no thread.
unsafe impl Send for Pages {}

impl Pages {
    pub(super) fn new(len: usize) -> Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        let Some(start) = NonNull::new(start).filter(|_| start != libc::MAP_FAILED) else {
            let cause = std::io::Error::last_os_error();
            return Err(Error::new(ErrorKind::Fabric, format!("cannot map {len} bytes for a rail: {cause}")));
        };
        Ok(Self { start: start.cast(), len })
    }

    #[inline(always)]
    pub(super) fn at(&self, offset: usize) -> *mut u8 {
        assert!(offset < self.len);
        self.start.as_ptr().wrapping_add(offset)
    }

    pub(super) fn extent(&self) -> Extent<'_> {
        Extent { start: self.start.as_ptr(), len: self.len, kind: Kind::Host, dmabuf: None }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its owner outlives the endpoints that were lent it.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Names a buffer within its pool.
#[derive(Clone, Copy)]
pub(super) struct Buffer(u32);

struct Chunk {
    registration: Option<Registration>,
    pages: Pages,
}

/// Buffers for one direction of one endpoint. Its user sets the limit.
pub(super) struct Pool {
    /// Of each buffer, in bytes.
    size: usize,
    chunks: Vec<Chunk>,
    /// The last one back is the first one out, so light traffic touches few pages.
    free: Vec<Buffer>,
}

impl Pool {
    pub(super) fn new(size: usize) -> Self {
        Self { size: size.next_multiple_of(CACHE_LINE), chunks: Vec::new(), free: Vec::new() }
    }

    /// Takes all that it has, and leaves it as new.
    pub(super) fn take_all(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.size))
    }

    pub(super) fn in_use(&self) -> usize {
        self.chunks.len() * CHUNK - self.free.len()
    }

    /// `access` is the same in every call.
    pub(super) fn take(&mut self, domain: &mut Domain, port: &Port, access: u64) -> Result<Buffer> {
        loop {
            match self.free.pop() {
                Some(buffer) => return Ok(buffer),
                None => self.grow(domain, port, access)?,
            }
        }
    }

    #[cold]
    fn grow(&mut self, domain: &mut Domain, port: &Port, access: u64) -> Result<()> {
        let pages = Pages::new(CHUNK * self.size)?;
        // SAFETY: the order of a chunk's fields closes the registration before the pages go.
        let register = |domain: &mut Domain| unsafe { domain.register(pages.extent(), access, Some(port)) };
        let needed = domain.needs_descriptors() || access & sys::FI_REMOTE_READ != 0;
        let registration = needed.then(|| register(domain)).transpose()?;
        let first = self.chunks.len() * CHUNK;
        self.chunks.push(Chunk { registration, pages });
        self.free.extend((first..first + CHUNK).rev().map(|index| Buffer(index as u32)));
        Ok(())
    }

    pub(super) fn give_back(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    /// The first `len` bytes of `buffer`.
    #[inline(always)]
    pub(super) fn span(&self, Buffer(index): Buffer, len: usize) -> Span {
        assert!(len <= self.size);
        let chunk = &self.chunks[index as usize / CHUNK];
        let descriptor = chunk.registration.as_ref().map_or(ptr::null_mut(), Registration::descriptor);
        Span { start: chunk.pages.at(index as usize % CHUNK * self.size), len, descriptor }
    }

    /// How a read names `buffer`, in a pool with remote access.
    pub(super) fn key(&self, Buffer(index): Buffer) -> Option<RemoteKey> {
        let RemoteKey { key, base } = self.chunks[index as usize / CHUNK].registration.as_ref()?.remote_key();
        Some(RemoteKey { key, base: base + (index as usize % CHUNK * self.size) as u64 })
    }

    /// Closes the registrations, after which the pool is fit only to take buffers back.
    pub(super) fn deregister(&mut self, domain: &mut Domain) -> Result<()> {
        self.chunks.iter_mut().filter_map(|chunk| chunk.registration.take()).try_for_each(|open| domain.release(open))
    }
}
