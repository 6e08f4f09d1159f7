//! How a profiler hears of the stripes of one send.

use crossbeam_channel::Sender;

use crate::wire::RailId;

#[derive(Clone, Copy, Debug)]
pub(crate) enum StripeEvent {
    /// It comes again for a stripe that is sent again.
    Started {
        stripe: u64,
        rail: RailId,
        len: usize,
    },
    Confirmed {
        stripe: u64,
    },
}

#[derive(Debug)]
pub(crate) struct StripeWatch {
    /// The watcher's name for the send.
    pub(crate) send: u64,
    /// Events that find it full are lost.
    pub(crate) events: Sender<(u64, StripeEvent)>,
}

impl StripeWatch {
    #[cold]
    #[inline(never)]
    pub(super) fn tell(&self, event: StripeEvent) {
        _ = self.events.try_send((self.send, event));
    }
}
