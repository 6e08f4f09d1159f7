//! Joint writes: several whole messages of one stream in one RMA write, where each write is a system call.
//!
//! Only messages that are waiting together are joined, so none waits for another to be posted. They have one length, and
//! fill receives that were advertised in a row. One notice can therefore name them all. Each still has a stripe of its own,
//! which is confirmed, voided and sent again like any other.

use super::choice::Request;
use super::lane::Bounds;
use super::link::{Link, note_start};
use super::transfer::Transfer;
use crate::actors::context::Context;
use crate::actors::message::{BATCH_PATIENCE, DirectWrite, Place, Rails, Ticket, WideNotice, Write};
use crate::fabric::PIECES_MAX;
use crate::table::Table;
use crate::wire::Piece;

/// A longer message gains nothing: its bytes cost far more than its system call.
const MESSAGE_MAX: usize = 256 << 10;

const _: () = assert!(PIECES_MAX <= 1 + WideNotice::JOINED_MAX as usize);

impl Transfer {
    /// Whether it can follow `previous` in a write.
    #[inline(always)]
    fn can_join(&self, previous: &Self) -> bool {
        (self.stream, self.advert.number, self.advert.region)
            == (previous.stream, previous.advert.number + 1, previous.advert.region)
            && (self.len, self.total_in_notice) == (previous.len, previous.total_in_notice)
            && self.is_fresh()
            && previous.job.buffer.lease().is_some_and(|lease| self.job.buffer.is_of(lease))
    }

    /// From its place in its lease to its place in the peer's region.
    #[inline(always)]
    fn as_piece(&self, lease_start: *mut u8) -> Piece {
        let from = self.job.buffer.as_ptr().addr() - lease_start.addr();
        Piece { from, to: self.advert.offset as usize, len: self.len }
    }
}

impl Link {
    /// Starts `first`, which is fresh and heads the backlog, together with those behind it. `None` if it has to go alone.
    #[inline(never)]
    pub(super) fn start_joint_write(
        &mut self,
        first: usize,
        transfers: &mut Table<Transfer>,
        bounds: Bounds,
        rails: &mut impl Rails,
        cx: &mut Context,
    ) -> Option<()> {
        let (leader, [lane]) = (&transfers[first], &self.lanes[..]) else { return None };
        let (len, source) = (leader.len, leader.job.buffer.lease()?.borrow_all());
        let count_max = if len <= MESSAGE_MAX { self.terms.pieces_max.min(self.batch.messages_left()) } else { 1 };
        // The first message lands only with the last. So the write may take only as long as a confirmation may wait.
        let len_max = ((lane.outlook.rate * BATCH_PATIENCE.as_secs_f64()) as usize).min(lane.outlook.stripe_max);
        let (mut pieces, mut count, mut last) = ([leader.as_piece(source.as_ptr()); PIECES_MAX], 1, leader);
        while count < count_max && (count + 1) * len <= len_max {
            let Some(next) = last.next_queued.map(|id| &transfers[id]).filter(|next| next.can_join(last)) else {
                break;
            };
            (pieces[count], count, last) = (next.as_piece(source.as_ptr()), count + 1, next);
        }
        (count > 1 && cx.to_rails.messages.is_empty()).then_some(())?;
        let choice = self.choose(leader.advert.region, Request::whole(count * len, bounds), cx.now)?;
        let lane = &self.lanes[0];
        let target = lane.key.filter(|_| choice.len == count * len && lane.address_given == Some(choice.epoch))?;
        let (rail, place) = (lane.path.local, Place { lane: 0, epoch: choice.epoch, round: lane.round() });

        let (stripe, joined) = (leader.advert.slot.of_whole_message(), count as u8 - 1);
        let batch = self.batch_after(count, count * len, last.next_queued.is_some());
        let notice = WideNotice { stripe, total: leader.total_in_notice?, joined, more: batch.is_open() };
        let write = DirectWrite {
            to: self.target(0),
            ticket: Ticket { transfer: first, stripe, place, joined },
            source,
            pieces: Some(&pieces[..count]),
            write: Write { target, notice: Some(notice.to_bits()) },
        };
        rails.try_write(rail, &write).then_some(())?;

        self.batch = batch;
        self.lanes[0].load(count * len, cx.now);
        self.lanes[0].lent += count;
        for _ in 0..count {
            let transfer = &mut transfers[self.backlog.first().expect("they are in the backlog")];
            let stripe = transfer.cut_whole(place, cx.now);
            self.backlog.pop(transfer);
            (transfer.lent, transfer.next_joined) = (transfer.lent + 1, transfer.next_queued);
            note_start(transfer, stripe.notice, stripe.number, rail, len, cx);
        }
        Some(())
    }
}

impl Ticket {
    /// That of the next message in the same write, if there is one. Its transfer lasts for as long as that is lent.
    #[inline(always)]
    pub(super) fn next_joined(self, transfers: &Table<Transfer>) -> Option<Self> {
        let (joined, transfer) = (self.joined.checked_sub(1)?, transfers[self.transfer].next_joined?);
        Some(Self { transfer, stripe: transfers[transfer].advert.slot.of_whole_message(), joined, ..self })
    }
}
