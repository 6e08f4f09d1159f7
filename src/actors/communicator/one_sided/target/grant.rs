//! One grant: which batches it admits, and the notices that it holds.

use std::ops::Range;

use crate::actors::message::{Granted, Notice, Rights};
use crate::actors::waitlist::Waitlist;
use crate::memory::Hold;
use crate::request::Promise;
use crate::wire::{BATCH_BYTES_MAX, Denial, Piece};

/// The most notices that a grant holds for its owner, and the most bytes in them.
const NOTICES_MAX: usize = 1 << 16;
const NOTICE_BYTES_MAX: usize = 64 << 20;

pub(super) struct Grant {
    pub(super) granted: Granted,
    /// Its batches that are under way.
    pub(super) errands: usize,
    pub(super) revoked: Option<Promise<()>>,
    pub(super) notices: Waitlist<Notice>,
    /// At least the bytes of those.
    notice_bytes: usize,
}

impl Grant {
    pub(super) fn new(granted: Granted) -> Self {
        if granted.rights != Rights::Read && granted.holds.is_none() {
            granted.region.open_to_peers();
        }
        Self { granted, errands: 0, revoked: None, notices: Waitlist::default(), notice_bytes: 0 }
    }

    /// Checks a batch, and makes this end's places of its `pieces` offsets into the region.
    pub(super) fn admit(&self, writes: bool, pieces: &mut [Piece]) -> Result<Option<Hold>, Denial> {
        let Granted { region, rights, base, holds, .. } = &self.granted;
        if *rights == if writes { Rights::Read } else { Rights::Write } {
            return Err(Denial::RIGHTS);
        }
        let mut room = BATCH_BYTES_MAX;
        for piece in &mut *pieces {
            let place = if writes { &mut piece.to } else { &mut piece.from };
            let fits = |offset: &usize| offset.checked_add(piece.len).is_some_and(|end| end <= region.len());
            *place = place.checked_sub(*base).filter(fits).ok_or(Denial::RANGE)?;
            room = room.checked_sub(piece.len).ok_or(Denial::RANGE)?;
        }
        let range = |piece: &Piece| -> Range<usize> {
            let start = if writes { piece.to } else { piece.from };
            start..start + piece.len
        };
        holds.as_ref().map(|holds| holds.take(pieces.iter().map(range), writes)).transpose().map_err(|_| Denial::BUSY)
    }

    pub(super) fn take_notice(&mut self, notice: Notice) -> Result<(), Denial> {
        let len = notice.bytes.len();
        if self.notice_bytes + len > NOTICE_BYTES_MAX {
            self.notice_bytes = self.notices.iter().map(|notice| notice.bytes.len()).sum();
        }
        if self.notice_bytes + len > NOTICE_BYTES_MAX || self.notices.len() >= NOTICES_MAX {
            return Err(Denial::NOTICES_FULL);
        }
        self.notice_bytes += len;
        self.notices.offer(notice);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{Holds, Lease};
    use crate::wire::{NOTICE_MAX, RegionId};

    fn grant(rights: Rights) -> Grant {
        let region = Lease::owned(RegionId(1), vec![0; 100]).whole();
        Grant::new(Granted { window: None, region, rights, base: 1000, holds: Some(Holds::default()) })
    }

    #[test]
    fn a_batch_needs_the_right_and_all_of_its_pieces_inside_and_free() {
        let write = |grant: &Grant, to, len| {
            grant.admit(true, &mut [Piece { from: 0, to: 1000, len: 0 }, Piece { from: 0, to, len }])
        };
        let (open, read_only) = (grant(Rights::ReadWrite), grant(Rights::Read));
        assert_eq!(write(&read_only, 1000, 1).err(), Some(Denial::RIGHTS));
        for (to, len) in [(999, 1), (1099, 2), (usize::MAX, 2), (1001, usize::MAX)] {
            assert_eq!(write(&open, to, len).err(), Some(Denial::RANGE));
        }
        let held = write(&open, 1090, 10).unwrap();
        assert_eq!([1089, 1090].map(|to| write(&open, to, 1).err()), [None, Some(Denial::BUSY)]);
        drop(held);
        assert!(write(&open, 1090, 1).is_ok());
    }

    #[test]
    fn only_notices_that_are_still_held_count_towards_the_limit() {
        let (mut grant, notice) =
            (grant(Rights::Read), Notice { bytes: vec![0; NOTICE_MAX].into(), ..Notice::default() });
        for _ in 0..2 {
            let taken = (0..NOTICES_MAX).take_while(|_| grant.take_notice(notice.clone()).is_ok()).count();
            assert_eq!([taken, grant.notices.take_all().len()], [NOTICE_BYTES_MAX / NOTICE_MAX; 2]);
        }
    }
}
