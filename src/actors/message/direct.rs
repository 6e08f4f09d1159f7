//! The messages of the data path as calls, for when the recipient is on the same thread.
//!
//! Each method stands for the message that its comment names. A recipient queues that message instead if it has
//! earlier ones waiting, so that they keep their order.

use std::sync::Arc;

use crate::actors::context::Context;
use crate::actors::message::{Job, Msg, ReceiverMsg, Room, SchedulerMsg, TargetId, Ticket, WideNotice, Write};
use crate::memory::SliceRef;
use crate::wire::{Header, PeerId, Piece, RailId, StreamId};

/// The scheduler, as senders see it.
pub(in crate::actors) trait Transfers {
    /// `SchedulerMsg::Transfer`. It leaves the job spent.
    fn start(&mut self, peer: PeerId, stream: StreamId, job: &mut Job, advert: Room, cx: &mut Context);
}

/// A stripe that goes by RMA write.
pub(in crate::actors) struct DirectWrite<'a> {
    pub(in crate::actors) to: TargetId,
    pub(in crate::actors) ticket: Ticket,
    pub(in crate::actors) source: SliceRef<'a>,
    /// As in [`Operation::Write`](crate::fabric::Operation::Write).
    pub(in crate::actors) pieces: Option<&'a [Piece]>,
    pub(in crate::actors) write: Write,
}

/// A device's rails.
pub(in crate::actors) trait Rails {
    /// `RailMsg::Packet`, from where the packet lies. False if it has to go as a message.
    fn try_packet(&mut self, rail: RailId, to: TargetId, packet: &[u8]) -> bool;

    /// The same for the first `len` bytes of a buffer that the rail may keep until they have left.
    fn try_lent_packet(&mut self, rail: RailId, to: TargetId, buffer: &Arc<Vec<u8>>, len: usize) -> bool;

    /// `RailMsg::Stripe`. False if it has to go as a message.
    fn try_write(&mut self, rail: RailId, stripe: &DirectWrite) -> bool;
}

/// Those who hear of a rail's events.
pub(in crate::actors) trait Owners {
    /// `Msg::Packet`, while the packet lies in the provider's buffer.
    fn take_packet(&mut self, rail: RailId, header: Header, body: &[u8], cx: &mut Context);

    /// `ReceiverMsg::Landed`.
    fn landed(&mut self, notice: WideNotice, rail: RailId, cx: &mut Context);

    /// `SchedulerMsg::Returned`.
    fn returned(&mut self, ticket: Ticket, sent: bool, cx: &mut Context);
}

/// Stands for a recipient that is not at hand.
pub(in crate::actors) struct Queue;

impl Queue {
    /// For a packet that is to wait for the end of the turn, in case it gets more frames.
    pub(in crate::actors) const NO_RAILS: Option<&mut Self> = None;
}

impl Transfers for Queue {
    #[inline(never)]
    fn start(&mut self, peer: PeerId, stream: StreamId, job: &mut Job, advert: Room, cx: &mut Context) {
        cx.tell_scheduler(SchedulerMsg::Transfer { peer, stream, job: job.take(), advert, layout: None });
    }
}

impl Rails for Queue {
    fn try_packet(&mut self, _: RailId, _: TargetId, _: &[u8]) -> bool {
        false
    }

    fn try_lent_packet(&mut self, _: RailId, _: TargetId, _: &Arc<Vec<u8>>, _: usize) -> bool {
        false
    }

    fn try_write(&mut self, _: RailId, _: &DirectWrite) -> bool {
        false
    }
}

impl Owners for Queue {
    fn take_packet(&mut self, rail: RailId, header: Header, body: &[u8], cx: &mut Context) {
        let copy = cx.to_rails.pool.copy(body);
        cx.send(Msg::Packet(rail, header, copy));
    }

    fn landed(&mut self, notice: WideNotice, rail: RailId, cx: &mut Context) {
        cx.send(Msg::Receiver(notice.stripe.stream(), ReceiverMsg::Landed(notice, rail)));
    }

    fn returned(&mut self, ticket: Ticket, sent: bool, cx: &mut Context) {
        cx.tell_scheduler(SchedulerMsg::Returned { ticket, sent });
    }
}
