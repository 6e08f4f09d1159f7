//! Keeps the registrations of a caller's buffers from one large message to the next.
//!
//! A registration pins the pages that an address had, so it must not serve that address once they are unmapped. The caller
//! reports each unmapping of host memory, and numbers each allocation on a GPU.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use slog::debug;

use crate::api::Device;
use crate::api::region::Registration;
use crate::error::Result;
use crate::memory::{Kind, Lease, Memory, Slice};

const ENTRIES_MAX: usize = 128;
/// The most that is kept registered. Where providers pin memory, it is at most a quarter of the limit on that too.
const BYTES_MAX: usize = 4 << 30;

/// A buffer that its caller vouches for.
#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) is_written: bool,
    /// For GPU memory: a number that no other allocation of this process has had.
    pub(crate) allocation: Option<u64>,
}

struct Entry {
    registration: Arc<Registration>,
    /// Read-only memory can be registered for sends, and may turn writable later.
    takes_writes: bool,
    allocation: Option<u64>,
    used_at: u64,
}

/// What [`Reuse::unmapped`] needs of an entry.
#[derive(Default)]
struct Watch {
    start: AtomicUsize,
    end: AtomicUsize,
    is_stale: AtomicBool,
}

struct Table {
    /// Each has the watch at the same place.
    entries: [Option<Entry>; ENTRIES_MAX],
    clock: u64,
}

pub(crate) struct Reuse {
    device: Device,
    table: Mutex<Table>,
    watches: [Watch; ENTRIES_MAX],
    has_stale: AtomicBool,
    bytes_max: usize,
}

/// One request's use of a registration.
struct User(Arc<Registration>);

impl Drop for User {
    fn drop(&mut self) {
        self.0.memory.remove_user();
    }
}

impl Watch {
    fn range(&self) -> Range<usize> {
        self.start.load(Relaxed)..self.end.load(Relaxed)
    }

    fn set(&self, range: Range<usize>) {
        self.start.store(range.start, Relaxed);
        self.end.store(range.end, Relaxed);
        self.is_stale.store(false, Relaxed);
    }

    fn overlaps(&self, other: &Range<usize>) -> bool {
        let own = self.range();
        own.start < other.end && other.start < own.end
    }
}

impl Reuse {
    /// For one of so many `shares` of the process's limits.
    pub(crate) fn new(device: &Device, shares: usize) -> Result<Self> {
        let pins = device.engine()?.identity.pins();
        let pin_max = getrlimit(Resource::Memlock).current.filter(|_| pins);
        // Each rail pins a region by itself, and may do so once for each direction.
        let pinnable = pin_max.map_or(usize::MAX, |limit| limit as usize / 4 / (2 * device.info().rails.len()));
        Ok(Self {
            device: device.clone(),
            table: Mutex::new(Table { entries: std::array::from_fn(|_| None), clock: 0 }),
            watches: std::array::from_fn(|_| Watch::default()),
            has_stale: AtomicBool::new(false),
            bytes_max: BYTES_MAX.min(pinnable) / shares,
        })
    }

    /// Call before, or just as, these addresses lose their pages. It takes no lock and no memory, so `malloc` may call it.
    pub(crate) fn unmapped(&self, range: Range<usize>) {
        for watch in self.watches.iter().filter(|watch| watch.overlaps(&range)) {
            watch.is_stale.store(true, Relaxed);
            self.has_stale.store(true, Release);
        }
    }

    /// Lets go of the pages that have been unmapped.
    #[inline(always)]
    pub(crate) fn tidy(&self) {
        if self.has_stale.load(Relaxed) && self.has_stale.swap(false, Acquire) {
            self.evict(|_, watch| watch.is_stale.load(Relaxed));
        }
    }

    /// Deregistering waits for the actors, so it comes after the lock.
    #[inline(never)]
    fn evict(&self, is_unwanted: impl Fn(&Entry, &Watch) -> bool) {
        let mut table = self.table.lock();
        let places = table.entries.iter_mut().zip(&self.watches);
        let take = |(place, watch): (&mut Option<Entry>, &Watch)| {
            place.take_if(|it| is_unwanted(it, watch)).inspect(|_| watch.set(0..0))
        };
        let evicted: Vec<_> = places.filter_map(take).collect();
        drop(table);
        drop(evicted);
    }

    /// A registered slice of `buffer`. `None` if the rails will not take it, or if it is host memory too large to keep.
    ///
    /// # Safety
    /// The buffer must be fit for a request for as long as the slice lives.
    pub(crate) unsafe fn lend(&self, buffer: Buffer) -> Option<Slice> {
        let (start, end) = (buffer.start.addr(), buffer.start.addr().checked_add(buffer.len)?);
        // Only buffers that have the same pages share. Part of a wider registration could be unmapped under a request.
        let page = if buffer.allocation.is_some() { 1 } else { rustix::param::page_size() };
        let pages = start / page * page..end.checked_next_multiple_of(page)?;
        let user = self.find(&pages, buffer).or_else(|| self.add(pages, buffer))?;
        // SAFETY: the caller's promise.
        Some(unsafe { Lease::new(user.0.memory.clone(), buffer.start, buffer.len, Some(Box::new(user))) }.whole())
    }

    fn find(&self, pages: &Range<usize>, buffer: Buffer) -> Option<User> {
        let Table { entries, clock } = &mut *self.table.lock();
        let fresh = self.watches.iter().map(|watch| watch.range() == *pages && !watch.is_stale.load(Relaxed));
        let mut candidates =
            entries.iter_mut().zip(fresh).filter_map(|(entry, is_fresh)| entry.as_mut().filter(|_| is_fresh));
        let entry = candidates.find(|it| {
            it.allocation == buffer.allocation
                && (it.takes_writes || !buffer.is_written)
                && it.registration.memory.add_user()
        })?;
        *clock += 1;
        entry.used_at = *clock;
        Some(User(entry.registration.clone()))
    }

    #[cold]
    fn add(&self, pages: Range<usize>, Buffer { start, is_written, allocation, .. }: Buffer) -> Option<User> {
        let (engine, is_kept) = (self.device.engine().ok()?, pages.len() <= self.bytes_max / 2);
        let kind = match allocation {
            Some(_) => self.device.direct().ok()?.driver.locate_range(pages.start, pages.len()).ok()?,
            None => is_kept.then_some(Kind::Host)?,
        };
        self.tidy();
        self.evict(|it, watch| watch.range() == pages || (it.allocation != allocation && watch.overlaps(&pages)));
        let memory = Memory::foreign_on(kind, None, engine.new_region_id(), start.with_addr(pages.start), pages.len());
        let registration = Registration::new(engine, memory).inspect_err(|error| {
            debug!(self.device.log(), "cannot keep a buffer registered: {error}");
            // What is kept may be why.
            self.evict(|_, _| true);
        });
        let registration = Arc::new(registration.ok()?);
        debug!(self.device.log(), "registered {} bytes of {kind:?} for reuse", pages.len());
        if is_kept {
            self.keep(
                pages,
                Entry { registration: registration.clone(), takes_writes: is_written, allocation, used_at: 0 },
            );
        }
        Some(User(registration))
    }

    /// Makes room by evicting those that have gone unused for longest.
    fn keep(&self, pages: Range<usize>, entry: Entry) {
        loop {
            let mut table = self.table.lock();
            let bytes: usize = self.watches.iter().map(|watch| watch.range().len()).sum();
            if let Some(at) =
                table.entries.iter().position(Option::is_none).filter(|_| bytes + pages.len() <= self.bytes_max)
            {
                table.clock += 1;
                table.entries[at] = Some(Entry { used_at: table.clock, ..entry });
                return self.watches[at].set(pages);
            }
            let oldest = table.entries.iter().flatten().map(|it| it.used_at).min();
            drop(table);
            self.evict(|it, _| Some(it.used_at) == oldest);
        }
    }
}

#[cfg(all(test, not(multirail_loom)))]
mod tests {
    use super::*;
    use crate::wire::RegionId;
    use crate::{Config, Runtime};

    const MIB: usize = 1 << 20;

    /// Runs `test` with the address of 4 MiB, and a way to lend a part of them.
    fn with_reuse(bytes_max: usize, test: impl FnOnce(&Reuse, usize, &dyn Fn(Range<usize>, bool) -> Option<Slice>)) {
        let runtime = Runtime::builder().config(Config::default()).set("transport.interfaces", "lo").build().unwrap();
        let mut bytes = vec![0u8; 5 * MIB];
        let base = bytes.as_mut_ptr().map_addr(|address| address.next_multiple_of(MIB));
        let reuse = Reuse { bytes_max, ..Reuse::new(&runtime.devices()[0], 1).unwrap() };
        // SAFETY: the bytes outlive the test, which moves none.
        test(&reuse, base.addr(), &|part, is_written| unsafe {
            reuse.lend(Buffer { start: base.add(part.start), len: part.len(), is_written, allocation: None })
        });
    }

    fn region(slice: Option<Slice>) -> RegionId {
        slice.unwrap().place().0
    }

    #[test]
    fn the_same_pages_share_a_registration_until_one_of_them_is_unmapped() {
        with_reuse(BYTES_MAX, |reuse, base, lend| {
            let first = region(lend(0..MIB, true));
            reuse.unmapped(base + MIB..base + 2 * MIB);
            assert_eq!(lend(8..MIB - 8, false).unwrap().place(), (first, 8));
            assert_ne!(region(lend(0..MIB / 2, true)), first);
            reuse.unmapped(base + MIB - 1..base + MIB);
            assert_ne!(region(lend(0..MIB, true)), first);
        });
    }

    #[test]
    fn what_was_registered_for_a_send_serves_no_receive() {
        with_reuse(BYTES_MAX, |_, _, lend| {
            let regions = [false, true, false, true].map(|is_written| region(lend(0..MIB, is_written)));
            assert!(regions[0] != regions[1] && regions[1..] == [regions[1]; 3]);
        });
    }

    #[test]
    fn a_registration_lapses_only_while_no_request_uses_it() {
        with_reuse(BYTES_MAX, |_, _, lend| {
            let slice = lend(0..MIB, true).unwrap();
            let memory = slice.memory().unwrap().clone();
            assert!(!memory.lapse() && region(lend(0..MIB, true)) == memory.id());
            drop(slice);
            assert!(memory.lapse() && region(lend(0..MIB, true)) != memory.id());
        });
    }

    #[test]
    fn the_longest_unused_make_room() {
        with_reuse(2 * MIB, |reuse, _, lend| {
            let [a, b, a_again, _, a_at_last, b_again] =
                [0, 1, 0, 2, 0, 1].map(|at| region(lend(at * MIB..(at + 1) * MIB, true)));
            assert!([a_again, a_at_last] == [a; 2] && b_again != b);
            assert!(lend(0..MIB + 1, true).is_none());
            (0..3 * ENTRIES_MAX).for_each(|at| _ = region(lend(at * 4096..at * 4096 + 9, true)));
            assert!(reuse.watches.iter().map(|watch| watch.range().len()).sum::<usize>() <= 2 * MIB);
        });
    }
}
