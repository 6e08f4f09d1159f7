//! One large message on its way, and its stripes.

use crate::actors::context::Context;
use crate::actors::message::{Job, Layout, Place, Room, WideNotice};
use crate::actors::time::Time;
use crate::error::Error;
use crate::wire::{Notice, PeerId, Piece, StreamId};

/// A stripe that the receiver has not confirmed.
#[derive(Clone, Copy)]
pub(super) struct Stripe {
    pub(super) number: u64,
    pub(super) notice: Notice,
    pub(super) offset: usize,
    pub(super) len: usize,
    /// `None` once a fence has voided it, until it is sent again.
    pub(super) place: Option<Place>,
    pub(super) sent_at: Time,
    /// It moves by tagged send, and its receive is not yet known to be posted.
    pub(super) awaits_ready: bool,
}

#[derive(Default)]
pub(super) struct Transfer {
    pub(super) peer: PeerId,
    pub(super) stream: StreamId,
    /// Spent once the caller has its answer.
    pub(super) job: Job,
    pub(super) is_answered: bool,
    pub(super) advert: Room,
    /// For a message in pieces. Offsets then count along the message, and not along either buffer.
    pub(super) layout: Option<Box<Layout>>,
    pub(super) since: Time,
    /// What is to be moved: the message, less what does not fit the receive.
    pub(super) len: usize,
    /// The `total` of its last stripe's notice, if that can tell the length. Otherwise a `Sent` frame does.
    pub(super) total_in_notice: Option<u32>,
    /// The bytes and the stripes that have been cut so far.
    pub(super) cut: usize,
    pub(super) stripes_cut: u64,
    /// Oldest first.
    pub(super) unconfirmed: Vec<Stripe>,
    /// Stripes that a rail holds, confirmed or not.
    pub(super) lent: usize,
    pub(super) error: Option<Error>,
    /// When to take the buffer back by force. Never, unless it is cancelled.
    pub(super) recall_at: Time,
    /// It is in its link's backlog, and this one comes after it.
    pub(super) is_queued: bool,
    pub(super) next_queued: Option<usize>,
    /// The one after it in a joint write, if the write's ticket says that there is one.
    pub(super) next_joined: Option<usize>,
}

impl Transfer {
    /// Fills one that is new or has [ended](Self::end), and has been given its layout. It leaves the job spent.
    #[inline(always)]
    pub(super) fn begin(&mut self, job: &mut Job, advert: Room, has_wide_notices: bool, now: Time) {
        let total = self.layout.as_deref().map_or(job.buffer.len(), Layout::len);
        self.total_in_notice = match total as u64 {
            total if total.min(advert.len) == 0 => None,
            total if total == advert.len => Some(0),
            total => (has_wide_notices && total <= WideNotice::TOTAL_MAX.into()).then_some(total as u32),
        };
        self.len = if self.layout.is_some() { total } else { total.min(advert.len as usize) };
        (self.advert, self.since, self.recall_at) = (advert, now, Time::NEVER);
        (self.cut, self.stripes_cut, self.is_answered) = (0, 0, false);
        std::mem::swap(&mut self.job, job);
    }

    /// For one that is answered, and has no stripe left.
    #[inline(always)]
    pub(super) fn end(&mut self) {
        self.is_queued = false;
        if self.layout.is_some() || self.error.is_some() {
            (self.layout, self.error) = (None, None);
        }
    }

    /// Whether it is one piece, which its notice describes, and nothing has happened to it.
    #[inline(always)]
    pub(super) fn is_fresh(&self) -> bool {
        self.stripes_cut == 0 && self.layout.is_none() && self.error.is_none() && self.total_in_notice.is_some()
    }

    /// Adds the next stripe, which is leaving now.
    #[inline(always)]
    pub(super) fn cut_stripe(&mut self, len: usize, place: Place, now: Time) -> Stripe {
        self.add_stripe(self.stripes_cut, self.cut, len, place, now)
    }

    /// The same for all of one that [is fresh](Self::is_fresh).
    #[inline(always)]
    pub(super) fn cut_whole(&mut self, place: Place, now: Time) -> Stripe {
        self.add_stripe(0, 0, self.len, place, now)
    }

    #[inline(always)]
    fn add_stripe(&mut self, number: u64, offset: usize, len: usize, place: Place, now: Time) -> Stripe {
        (self.stripes_cut, self.cut) = (number + 1, offset + len);
        let notice = self.advert.slot.with_stripe(number, self.total_in_notice.is_some() && self.cut == self.len);
        let stripe = Stripe { number, notice, offset, len, place: Some(place), sent_at: now, awaits_ready: false };
        self.unconfirmed.push(stripe);
        stripe
    }

    /// The most that the next stripe can take, if it may have so many pieces.
    #[inline(always)]
    pub(super) fn reach(&self, pieces_max: usize) -> usize {
        self.layout.as_ref().map_or(self.len - self.cut, |layout| layout.reach(self.cut, pieces_max))
    }

    /// The first piece of a stripe, which mostly is all of it.
    #[inline(always)]
    pub(super) fn first_piece(&self, offset: usize, len: usize) -> Piece {
        match &self.layout {
            Some(layout) => layout.part(offset, len).next().expect("a stripe is not empty"),
            None => Piece { from: offset, to: offset, len },
        }
    }

    #[inline(always)]
    pub(super) fn find(&self, notice: Notice) -> Option<usize> {
        self.unconfirmed.iter().position(|stripe| stripe.notice == notice)
    }

    #[inline(always)]
    pub(super) fn is_delivered(&self) -> bool {
        self.cut == self.len && self.unconfirmed.is_empty() && self.error.is_none()
    }

    #[inline(always)]
    pub(super) fn may_cut(&self) -> bool {
        let is_in_window = |oldest: &Stripe| self.stripes_cut - oldest.number < Notice::STRIPE_WINDOW;
        self.cut < self.len && self.error.is_none() && self.unconfirmed.first().is_none_or(is_in_window)
    }

    #[inline(always)]
    pub(super) fn has_stripe_to_start(&self) -> bool {
        self.may_cut() || self.voided().is_some()
    }

    /// The first stripe that must be sent again.
    #[inline(always)]
    pub(super) fn voided(&self) -> Option<usize> {
        self.unconfirmed.iter().position(|stripe| stripe.place.is_none())
    }

    /// Sends nothing more. Stripes that are under way stay, since they can still land.
    pub(super) fn cancel(&mut self, error: &Error) {
        if !self.is_delivered() {
            self.error.get_or_insert_with(|| error.clone());
            self.drop_voided_if_cancelled();
        }
    }

    pub(super) fn drop_voided_if_cancelled(&mut self) {
        if self.error.is_some() {
            self.unconfirmed.retain(|stripe| stripe.place.is_some());
        }
    }

    /// Whether a rail is reading the buffer, or is about to because a receive has been asked for.
    #[inline(always)]
    pub(super) fn needs_buffer(&self) -> bool {
        self.lent > 0 || self.unconfirmed.iter().any(|stripe| stripe.awaits_ready)
    }

    /// Whether its outcome is known.
    #[inline(always)]
    pub(super) fn may_end(&self) -> bool {
        self.error.is_some() || self.is_delivered()
    }

    /// Gives the caller its answer, if that is known and the buffer is free.
    #[inline(always)]
    pub(super) fn answer(&mut self, cx: &mut Context) {
        if self.may_end() && !self.needs_buffer() && !std::mem::replace(&mut self.is_answered, true) {
            match &self.error {
                Some(error) => self.job.take().fail(error, cx),
                None => self.job.sent(self.advert.len, cx),
            }
        }
    }
}
