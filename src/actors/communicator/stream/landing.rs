//! Counts the stripes of one large message, which land in any order.

use crate::wire::{Notice, RailId, RailSet};

#[derive(Default)]
pub(super) struct Landing {
    /// Every stripe before this one has landed.
    landed: u64,
    /// Bit `n` is set if stripe `landed + n` has.
    ahead: u32,
    /// The rails that they landed on.
    pub(super) rails: RailSet,
    /// The message's length and its count of stripes, once the sender has said.
    pub(super) sent: Option<(u64, u64)>,
}

impl Landing {
    /// `total` counts if the stripe ends its message. `None` if the stripe is a repeat, or outside the window.
    #[inline(always)]
    pub(super) fn count(&mut self, stripe: Notice, rail: RailId, total: u64) -> Option<()> {
        if stripe.ends_message() && stripe.stripes_after(0) == 0 && self.rails.is_empty() {
            *self = Self { landed: 1, ahead: 0, rails: RailSet::of(rail), sent: Some((total, 1)) };
            return Some(());
        }
        let after = stripe.stripes_after(self.landed);
        self.ahead |= 1u32.checked_shl(after as u32).filter(|bit| self.ahead & bit == 0)?;
        self.rails.insert(rail);
        if stripe.ends_message() {
            self.sent = Some((total, self.landed + after + 1));
        }
        let run = self.ahead.trailing_ones();
        self.landed += u64::from(run);
        self.ahead = self.ahead.unbounded_shr(run);
        Some(())
    }

    pub(super) fn stripes(&self) -> u64 {
        self.landed + u64::from(self.ahead.count_ones())
    }

    /// The message's length, once all of it has landed.
    pub(super) fn whole(&self) -> Option<u64> {
        self.sent.filter(|&(_, stripes)| stripes == self.landed).map(|(total, _)| total)
    }
}
