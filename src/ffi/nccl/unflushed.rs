//! Where a comm's receives have put bytes in accelerator memory that no flush has covered.
//!
//! The pointers that `iflush` is given cannot be trusted. NCCL 2.18 and 2.19 name a later slot of the buffer, and 2.20
//! to 2.23 the part of a registered buffer that is still to come. But every release flushes the receive that `test`
//! has just reported, so that one is always covered.

use std::collections::VecDeque;

use crate::api::JOBS_MAX;

/// An address and a length.
pub(super) type Span = (usize, usize);

#[derive(Default)]
pub(super) struct Unflushed {
    /// Oldest first. Most receives need no flush, so only as many are kept as a comm can have in flight.
    spans: VecDeque<Span>,
    /// How many of them the last receive added.
    latest: usize,
}

impl Unflushed {
    pub(super) fn note_receive(&mut self, spans: impl Iterator<Item = Span>) {
        self.latest = 0;
        for span in spans {
            if self.spans.len() == JOBS_MAX {
                self.spans.pop_front();
            }
            self.spans.push_back(span);
            self.latest += 1;
        }
    }

    /// Passes on what a flush of the `named` spans must cover, and forgets it: the last receive, and the earlier
    /// ones that it names.
    pub(super) fn take(&mut self, named: &[Span], mut cover: impl FnMut(Span)) {
        let earlier = self.spans.len() - std::mem::take(&mut self.latest);
        for span in named {
            let newest = self.spans.iter().rposition(|known| known == span);
            if newest.is_some_and(|at| at < earlier) {
                cover(*span);
            }
        }
        self.spans.drain(earlier..).for_each(cover);
        self.spans.retain(|span| !named.contains(span));
    }
}
