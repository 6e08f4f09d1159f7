//! Shares out an endpoint's send queue, on a provider where it has a fixed depth and serves all peers.
//!
//! On `efa` a packet to a peer that is dead or stopped keeps its entry for seconds, or for good. So a
//! destination may hold only a fraction of what is still free, and each silent one leaves room for the rest.

/// Entries that are left to the provider's own packets.
const RESERVED: u32 = 32;

#[derive(Clone, Copy)]
pub(super) struct Shares {
    depth: u32,
    held: u32,
    /// A destination may hold the free entries divided by this.
    divisor: u32,
}

impl Shares {
    /// For a provider that keeps a queue for each peer.
    pub(super) const UNLIMITED: Self = Self { depth: u32::MAX, held: 0, divisor: 1 };

    pub(super) fn new(depth: usize, divisor: u32) -> Self {
        Self { depth: u32::try_from(depth).unwrap_or(u32::MAX).saturating_sub(RESERVED), held: 0, divisor }
    }

    /// Whether a destination that holds `own` entries may post more. One that holds none always may.
    #[inline]
    pub(super) fn admits(&self, own: u32) -> bool {
        own == 0 || u64::from(own) * u64::from(self.divisor) + u64::from(self.held) <= self.depth.into()
    }

    pub(super) fn take(&mut self, entries: u32) {
        self.held += entries;
    }

    pub(super) fn give_back(&mut self, entries: u32) {
        self.held -= entries;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lets one destination post until it is refused, and returns what it holds.
    fn fill(shares: &mut Shares) -> u32 {
        let mut own = 0;
        while shares.admits(own) {
            shares.take(1);
            own += 1;
        }
        own
    }

    #[test]
    fn the_ranks_of_two_dead_hosts_leave_room_for_a_live_one() {
        let mut shares = Shares::new(768, 8);
        let silent: Vec<_> = (0..16).map(|_| fill(&mut shares)).collect();
        assert!(silent[0] >= 64, "{silent:?}");
        assert!(fill(&mut shares) >= 8 && shares.held < 768 - RESERVED, "{silent:?}");
    }

    #[test]
    fn entries_that_come_back_can_be_taken_again() {
        let mut shares = Shares::new(256, 2);
        let first = fill(&mut shares);
        shares.give_back(first);
        assert_eq!(fill(&mut shares), first);
    }
}
