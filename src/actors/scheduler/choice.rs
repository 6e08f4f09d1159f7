//! Which path carries the next stripe, and how long that stripe is.

use super::lane::{Bounds, Lane};
use super::transfer::Transfer;
use crate::actors::message::Terms;
use crate::actors::time::Time;
use crate::memory::LL128_LINE;

/// What is to be placed. All are counts of bytes.
#[derive(Clone, Copy)]
pub(super) struct Request {
    total: usize,
    /// What is left, as far as one stripe can reach.
    uncut: usize,
    /// The length of a stripe that is sent again, and cannot be cut anew.
    fixed: Option<usize>,
    least: usize,
    most: usize,
}

impl Request {
    #[inline(always)]
    pub(super) fn new(transfer: &Transfer, voided: Option<usize>, terms: &Terms, bounds: Bounds) -> Self {
        let (fixed, Bounds { least, most }) = (voided.map(|at| transfer.unconfirmed[at].len), bounds);
        Self { total: transfer.len, uncut: transfer.reach(terms.pieces_max), fixed, least, most }
    }

    /// For a message in one piece, of which nothing has been sent.
    #[inline(always)]
    pub(super) fn whole(len: usize, Bounds { least, most }: Bounds) -> Self {
        Self { total: len, uncut: len, fixed: None, least, most }
    }

    #[inline(always)]
    fn may_have_len(self, len: usize) -> bool {
        self.fixed.is_none() && len <= self.uncut.min(self.most)
    }

    /// What [`choose`] comes to when there is no other lane.
    #[inline(always)]
    pub(super) fn len_on_only(self, lane: &Lane, now: Time) -> Option<usize> {
        let needed = self.fixed.filter(|&len| len <= lane.outlook.allowance).unwrap_or(1);
        (!lane.is_held(true, now) && lane.has_room(needed) && !lane.is_full()).then(|| self.len_for(lane, 1.0))
    }

    /// For a lane that has this `fraction` of the rate of all.
    #[inline(always)]
    fn len_for(self, lane: &Lane, fraction: f64) -> usize {
        let share = if fraction < 1.0 { (self.total as f64 * fraction) as usize } else { self.total };
        if self.uncut <= share.min(lane.outlook.stripe_max) {
            return self.fixed.unwrap_or(self.uncut);
        }
        let share = share.max(self.least).min(lane.outlook.stripe_max).next_multiple_of(LL128_LINE);
        let takes_rest = self.uncut < share + self.least / 2 && self.uncut <= self.most;
        self.fixed.unwrap_or(if takes_rest { self.uncut } else { share })
    }
}

#[derive(Clone, Copy)]
struct Bid {
    lane: usize,
    len: usize,
    /// In how many seconds the stripe would have arrived.
    finish: f64,
}

/// Picks the lane on which the stripe would arrive first, and the stripe's length. Each lane's share of a
/// message is in proportion to its rate, so that they finish together. `None` if no lane has room for it.
/// The lanes have been appraised.
#[inline(never)]
pub(super) fn choose(
    lanes: &[Lane],
    is_open: impl Fn(&Lane) -> bool,
    request: Request,
    now: Time,
) -> Option<(usize, usize)> {
    let least = request.least;
    let no_other = lanes.iter().all(|lane| !is_open(lane) || lane.is_held(false, now));
    let usable = lanes.iter().enumerate().filter(|(_, lane)| is_open(lane) && !lane.is_held(no_other, now));
    let total_rate: f64 = usable.clone().map(|(_, lane)| lane.outlook.rate).sum();
    // A stripe that is too long for every lane must go all the same.
    let needed =
        request.fixed.filter(|&len| usable.clone().any(|(_, lane)| len <= lane.outlook.allowance)).unwrap_or(1);

    let (mut best, mut stand_in) = (None::<Bid>, None::<Bid>);
    for (index, lane) in usable.filter(|(_, lane)| needed <= lane.outlook.allowance) {
        if let Some(len) = lane.challenge().filter(|&len| request.may_have_len(len)) {
            return Some((index, len));
        }
        let len = request.len_for(lane, lane.outlook.rate / total_rate);
        let bid =
            Bid { lane: index, len, finish: if lane.wants_trial(len, least, now) { 0.0 } else { lane.finish(len) } };
        if best.is_none_or(|best| bid.finish < best.finish) {
            best = Some(bid);
        }
        // While the best lane proves its rate, another stands in only if that delays nothing much.
        let may_stand_in = lane.has_room(needed) && lane.is_soon(bid.finish);
        if may_stand_in && stand_in.is_none_or(|other| bid.finish < other.finish) {
            stand_in = Some(bid);
        }
    }
    let Bid { lane, len, .. } = best.filter(|bid| lanes[bid.lane].has_room(needed)).or(stand_in)?;
    (!lanes[lane].is_full()).then_some((lane, len))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::actors::message::PathId;
    use crate::wire::RailId;

    const MESSAGE: usize = 2 << 20;
    const LEAST: usize = 64 << 10;
    /// Bytes per second.
    const HOST: f64 = 3e9;

    /// Sends one message at a time over two lanes.
    struct PingPong {
        lanes: [Lane; 2],
        now: Time,
    }

    impl PingPong {
        fn new() -> Self {
            let (path, now) = (PathId { local: RailId::default(), remote: RailId::default() }, Time::default());
            Self { lanes: [(); 2].map(|()| Lane::new(path, now)), now }
        }

        /// The host sees the stripes of both lanes confirmed only once it has copied them all, and the second lane's
        /// take at least as long as its `rate` says. Returns whether that lane is slow at the end.
        fn run(&mut self, seconds: u64, rate: f64) -> bool {
            let end = self.now + Duration::from_secs(seconds);
            while self.now < end {
                let mut request = Request { total: MESSAGE, uncut: MESSAGE, fixed: None, least: LEAST, most: 1 << 20 };
                while request.uncut > 0 {
                    self.send_round(&mut request, rate);
                }
                for at in (0..2).filter(|&at| self.lanes[at].gauge.is_due()).collect::<Vec<_>>() {
                    let other = &self.lanes[1 - at].gauge;
                    let (best, carried) = (other.capacity(), other.carried());
                    self.lanes[at].gauge.judge(best, carried, self.now);
                }
            }
            self.lanes[1].is_slow()
        }

        fn send_round(&mut self, request: &mut Request, rate: f64) {
            let (start, mut stripes) = (self.now, [Vec::new(), Vec::new()]);
            self.lanes.iter_mut().for_each(|lane| lane.appraise(None, Bounds { least: LEAST, most: 1 << 20 }, start));
            while let Some((at, len)) = choose(&self.lanes, |_| true, *request, start).filter(|_| request.uncut > 0) {
                stripes[at].push((len, self.lanes[at].load(len, start)));
                request.uncut -= len;
            }
            let bytes = stripes.each_ref().map(|stripes| stripes.iter().map(|&(len, _)| len as f64).sum::<f64>());
            let copying = (bytes[0] + bytes[1]) / HOST;
            for (at, seconds) in [copying, copying.max(bytes[1] / rate)].into_iter().enumerate() {
                self.now = start + Duration::from_secs_f64(seconds);
                stripes[at].iter().for_each(|&(len, round)| self.lanes[at].confirm(len, round, LEAST, self.now));
            }
        }
    }

    #[test]
    fn a_path_whose_short_stripes_only_wait_for_the_host_is_not_slow() {
        let mut run = PingPong::new();
        assert!(!run.run(1, HOST / 30.0));
        assert!(!run.run(30, HOST));
    }

    #[test]
    fn a_path_that_is_slow_between_single_messages_is_found_and_cleared_once_it_is_mended() {
        let mut run = PingPong::new();
        assert!(run.run(10, HOST / 30.0));
        assert!(!run.run(5, HOST));
    }
}
