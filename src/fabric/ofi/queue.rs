//! One completion queue, and sleeping on it.

use std::ffi::c_int;
use std::mem;
use std::os::fd::RawFd;
use std::ptr;
use std::time::{Duration, Instant};

use libfabric_sys::{self as sys, fi_cq_data_entry, fi_cq_err_entry, fid, fid_cq, fid_wait};

use super::domain::Domain;
use super::object::Object;
use super::quirks::Quirks;
use crate::config::FabricOptions;
use crate::error::Error;

/// The most completions that one poll reports.
pub(super) const BATCH_MAX: usize = FabricOptions::CQ_BATCH_MAX;

const DEPTH_MIN: usize = 1024;
const DEPTH_MAX: usize = 32 * 1024;

/// The longest wait for a queue to fall quiet.
const DISCARD_MAX: Duration = Duration::from_secs(1);

pub(super) struct Queue {
    object: Object<fid_cq>,
    wait_set: Option<Object<fid_wait>>,
    wait_fd: Option<RawFd>,
    /// At most [`BATCH_MAX`].
    batch: usize,
    entries: Box<[fi_cq_data_entry; BATCH_MAX]>,
    /// What the last read returned, if that was not empty and has yet to be taken. Otherwise 0.
    unreported: isize,
}

// SAFETY: the pointers in its entries are only compared, and its objects may move between threads.
unsafe impl Send for Queue {}

impl Queue {
    pub(super) fn open(domain: &Domain, quirks: Quirks) -> Result<Self, Error> {
        // In 1.x the native provider's `fi_trywait` does nothing, so the descriptor stays readable
        // from the first completion on. Waiting on a set does clear it.
        let wait_set = (quirks.native_tcp && domain.offer.release() < (2, 0)).then(|| open_wait_set(domain));
        let wait_set = wait_set.transpose()?;
        let open_waitable = || match &wait_set {
            Some(set) => open_queue(domain, sys::FI_WAIT_SET, set.as_ptr()),
            None => open_queue(domain, sys::FI_WAIT_FD, ptr::null_mut()),
        };
        let batch = domain.offer.query.options.cq_batch.min(BATCH_MAX);
        // SAFETY: an entry is numbers and pointers, for which zeroes are valid.
        let entries = Box::new(unsafe { mem::zeroed() });
        let Some(Ok(object)) = domain.offer.has_sound_descriptors().then(open_waitable) else {
            let object = open_queue(domain, sys::FI_WAIT_NONE, ptr::null_mut())?;
            return Ok(Self { object, wait_set: None, wait_fd: None, batch, entries, unreported: 0 });
        };
        let mut fd: RawFd = -1;
        // SAFETY: the queue is open, and its wait object is a descriptor.
        let status = unsafe { ((*(*object.fid()).ops).control)(object.fid(), sys::FI_GETWAIT, (&raw mut fd).cast()) };
        // A descriptor that cannot be armed would never wake its sleeper.
        let usable = status == 0
            && fd >= 0
            && (wait_set.is_some() || matches!(-try_wait(domain, object.fid()), 0 | sys::FI_EAGAIN));
        Ok(Self { object, wait_set, wait_fd: usable.then_some(fd), batch, entries, unreported: 0 })
    }

    pub(super) fn fid(&self) -> *mut fid {
        self.object.fid()
    }

    pub(super) fn wait_fd(&self) -> Option<RawFd> {
        self.wait_fd
    }

    /// Makes progress, unless it has something for [`Self::read`] already. Returns whether it has now.
    #[inline(always)]
    pub(super) fn fill(&mut self) -> bool {
        if self.unreported == 0 {
            let queue = self.object.as_ptr();
            clear_errno();
            // SAFETY: the queue is open with this format of entry, and there is room for the batch.
            let status = unsafe { ((*(*queue).ops).read)(queue, self.entries.as_mut_ptr().cast(), self.batch) };
            if status == -sys::FI_EAGAIN as isize {
                return false;
            }
            self.unreported = status;
        }
        self.unreported != 0
    }

    /// Makes progress, and takes completions up to the first error. [`Self::entry`] gives as many as it returns.
    ///
    /// `FI_EAVAIL` says that errors are next in line, which [`Self::read_error`] gives. Another code, that the queue is broken.
    #[inline(always)]
    pub(super) fn read(&mut self) -> Result<usize, c_int> {
        self.fill();
        let status = mem::take(&mut self.unreported);
        usize::try_from(status).map_err(|_| -status as c_int)
    }

    /// Of the last batch.
    #[inline(always)]
    pub(super) fn entry(&self, index: usize) -> &fi_cq_data_entry {
        &self.entries[index % BATCH_MAX]
    }

    pub(super) fn read_error(&mut self) -> Option<fi_cq_err_entry> {
        let queue = self.object.as_ptr();
        // SAFETY: the queue is open. Zeroes are a valid entry, and ask for no provider data.
        unsafe {
            let mut entry = mem::zeroed();
            (((*(*queue).ops).readerr)(queue, &mut entry, 0) > 0).then_some(entry)
        }
    }

    /// Throws completions away until none has come for `quiet`, or [`DISCARD_MAX`] has passed.
    pub(super) fn discard_until_quiet(&mut self, quiet: Duration) {
        let start = Instant::now();
        let mut last = start;
        while !quiet.is_zero() && start.elapsed() < DISCARD_MAX {
            // The clock is read first, so that the last thing before the close is an empty read.
            let now = Instant::now();
            match self.read() {
                Ok(0) if now - last >= quiet => return,
                Ok(0) => std::thread::sleep(quiet / 16),
                Ok(_) => last = now,
                Err(sys::FI_EAVAIL) => _ = self.read_error(),
                Err(_) => return,
            }
        }
    }

    /// Arms the descriptor. False if there is work. With no descriptor there is no telling.
    pub(super) fn may_sleep(&mut self, domain: &Domain) -> bool {
        if self.unreported != 0 || self.wait_fd.is_none() {
            return self.unreported == 0;
        }
        clear_errno();
        match self.wait_set.as_ref().map(Object::as_ptr) {
            // SAFETY: the set is open.
            Some(set) => unsafe { ((*(*set).ops).wait)(set, 0) == -sys::FI_ETIMEDOUT },
            None => try_wait(domain, self.fid()) != -sys::FI_EAGAIN,
        }
    }
}

fn try_wait(domain: &Domain, mut queue: *mut fid) -> c_int {
    let fabric = domain.fabric.as_ptr();
    // SAFETY: both callers pass an open queue of this fabric.
    unsafe { ((*(*fabric).ops).trywait)(fabric, &mut queue, 1) }
}

/// When a peer hangs up before its connection request, the tcp provider consults `errno`, which
/// that has not set. A leftover `EAGAIN` makes it forget the socket without closing it.
#[inline(always)]
fn clear_errno() {
    // SAFETY: this is the calling thread's own `errno`.
    unsafe { *libc::__errno_location() = 0 };
}

fn open_wait_set(domain: &Domain) -> Result<Object<fid_wait>, Error> {
    let fabric = domain.fabric.as_ptr();
    let mut attributes = sys::fi_wait_attr { wait_obj: sys::FI_WAIT_FD, flags: 0 };
    // SAFETY: the fabric is open, and outlives the queue.
    unsafe { Object::open("fi_wait_open", |out| ((*(*fabric).ops).wait_open)(fabric, &mut attributes, out)) }
}

fn open_queue(domain: &Domain, wait_obj: c_int, wait_set: *mut fid_wait) -> Result<Object<fid_cq>, Error> {
    // Three endpoints send and two receive, and peers' writes need room as well.
    let depth = domain.offer.sending().size.saturating_add(domain.offer.receiving().size).saturating_mul(3);
    let mut attributes = sys::fi_cq_attr {
        size: depth.clamp(DEPTH_MIN, DEPTH_MAX),
        flags: 0,
        format: sys::FI_CQ_FORMAT_DATA,
        wait_obj,
        signaling_vector: 0,
        wait_cond: 0,
        wait_set,
    };
    let parent = domain.object.as_ptr();
    // SAFETY: the domain and the wait set are open, and outlive the queue.
    unsafe {
        Object::open("fi_cq_open", |out| ((*(*parent).ops).cq_open)(parent, &mut attributes, out, ptr::null_mut()))
    }
}
