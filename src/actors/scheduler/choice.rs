//! Which path carries the next stripe, and how long that stripe is.

use super::lane::Lane;
use super::transfer::Transfer;
use crate::actors::message::Terms;
use crate::actors::time::Time;
use crate::config::Tunables;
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
    pub(super) fn new(transfer: &Transfer, voided: Option<usize>, terms: &Terms, tunables: &Tunables) -> Self {
        // A line must not span two rails, or its flag could land before its data.
        let most = (tunables.stripe_max.min(terms.operation_max) / LL128_LINE).max(1) * LL128_LINE;
        let (fixed, least) = (voided.map(|at| transfer.unconfirmed[at].len), tunables.stripe_min.min(most));
        Self { total: transfer.len, uncut: transfer.reach(terms.pieces_max), fixed, least, most }
    }

    /// For a lane that has this `fraction` of the rate of all.
    #[inline(always)]
    fn len_for(self, lane: &Lane, fraction: f64, now: Time) -> usize {
        let share = if fraction < 1.0 { (self.total as f64 * fraction) as usize } else { self.total };
        let share = share.min(lane.allowance(self.least) / 2);
        let share = if share > self.least { share.min(lane.stripe_max(now)) } else { share };
        let share = share.max(self.least).min(self.most).next_multiple_of(LL128_LINE);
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
#[inline(always)]
pub(super) fn choose(
    lanes: &[Lane],
    is_open: impl Fn(&Lane) -> bool,
    request: Request,
    now: Time,
) -> Option<(usize, usize)> {
    let least = request.least;
    if let [lane] = lanes {
        let needed = request.fixed.filter(|&len| len <= lane.allowance(least)).unwrap_or(1);
        let fits = is_open(lane) && !lane.is_held(true, now) && lane.has_room(needed, least);
        return (fits && !lane.is_full(least, now)).then(|| (0, request.len_for(lane, 1.0, now)));
    }
    choose_among(lanes, is_open, request, now)
}

#[inline(never)]
fn choose_among(
    lanes: &[Lane],
    is_open: impl Fn(&Lane) -> bool,
    request: Request,
    now: Time,
) -> Option<(usize, usize)> {
    let least = request.least;
    let no_other = lanes.iter().all(|lane| !is_open(lane) || lane.is_held(false, now));
    let usable = lanes.iter().enumerate().filter(|(_, lane)| is_open(lane) && !lane.is_held(no_other, now));
    let total_rate: f64 = usable.clone().map(|(_, lane)| lane.rate(now)).sum();
    // A stripe that is too long for every lane must go all the same.
    let needed = request.fixed.filter(|&len| usable.clone().any(|(_, lane)| len <= lane.allowance(least))).unwrap_or(1);

    let (mut best, mut stand_in) = (None::<Bid>, None::<Bid>);
    for (index, lane) in usable.filter(|(_, lane)| needed <= lane.allowance(least)) {
        let len = request.len_for(lane, lane.rate(now) / total_rate, now);
        let bid = Bid {
            lane: index,
            len,
            finish: if lane.wants_trial(len, least, now) { 0.0 } else { lane.finish(len, now) },
        };
        if best.is_none_or(|best| bid.finish < best.finish) {
            best = Some(bid);
        }
        // While the best lane proves its rate, another stands in only if that delays nothing much.
        let may_stand_in = lane.has_room(needed, least) && lane.is_soon(bid.finish);
        if may_stand_in && stand_in.is_none_or(|other| bid.finish < other.finish) {
            stand_in = Some(bid);
        }
    }
    let Bid { lane, len, .. } = best.filter(|bid| lanes[bid.lane].has_room(needed, least)).or(stand_in)?;
    (!lanes[lane].is_full(least, now)).then_some((lane, len))
}
