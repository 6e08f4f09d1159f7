//! Passes the message of a receive that its caller has dropped on to the next receive.
//!
//! The dropped receive is cancelled, and the others are called back from the sender. Once no advert is out it is known
//! which of the dropped ones got a message. Those messages go to the receives in order, and the rest are posted again.

use std::collections::{BTreeMap, VecDeque};

use super::{Receiver, Withdrawal};
use crate::actors::context::Context;
use crate::actors::message::{Dropped, Job};
use crate::actors::time::Time;
use crate::wire::Frame;

#[derive(Default)]
pub(super) struct Handover {
    /// By the order of their messages. Each receive that is posted takes one away, so they cannot pile up.
    dropped: BTreeMap<u64, Dropped>,
    /// The receives that the sender has given back, and then those that were never advertised. Oldest first.
    pub(super) recalled: VecDeque<(Job, Time)>,
    pub(super) waiting: VecDeque<(Job, Time)>,
}

impl Receiver {
    pub(super) fn take_dropped(&mut self, dropped: Dropped, cx: &mut Context) {
        self.withdraw(dropped.slot.request(), cx);
        if dropped.has_failed() {
            return;
        }
        let handover = self.handover.get_or_insert_default();
        handover.dropped.insert(dropped.slot.number(), dropped);
        for index in self.slots.find_all(|_| true) {
            let slot = &mut self.slots[index];
            if slot.is_held() {
                handover.waiting.push_back((slot.job.take(), slot.since));
                self.slots.remove(index);
            } else if self.ended.is_none() && slot.withdrawal.is_none() {
                slot.withdrawal = Some(Withdrawal::Recall);
                cx.tell_peer(self.remote.peer, Frame::Withdraw { stream: self.remote.stream, slot: slot.name });
            }
        }
    }

    #[cold]
    pub(super) fn hand_over(&mut self, cx: &mut Context) {
        let Some(mut handover) = self.handover.take_if(|_| self.slots.is_empty()) else { return };
        handover.dropped.retain(|_, dropped| !dropped.has_failed());
        while let Some(entry) = handover.dropped.first_entry() {
            let Some((job, _)) = handover.recalled.pop_front().or_else(|| handover.waiting.pop_front()) else {
                return self.handover = Some(handover);
            };
            job.inherit(entry.remove(), cx);
        }
        handover.recalled.into_iter().chain(handover.waiting).for_each(|(job, _)| self.post(job, cx));
    }
}
