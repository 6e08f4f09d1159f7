//! What the scheduler tells an operator: the sends that wait, and the speed of each path.

use super::Scheduler;
use super::lane::Lane;
use crate::actors::context::Context;
use crate::actors::message::{Msg, PeerMsg};
use crate::actors::survey::Survey;
use crate::telemetry::report::{Kind, Rail, Wait};
use crate::wire::PeerId;

impl Scheduler {
    pub(in crate::actors) fn survey(&self, survey: &mut Survey) {
        for link in self.links.values() {
            let speed = |lane: &Lane| ((link.peer, lane.path), (lane.gauge.capacity(), lane.is_slow()));
            survey.speeds.extend(link.lanes.iter().map(speed));
            link.copies.iter().for_each(|it| survey.add_job(&it.job, Kind::Send, Wait::Data, it.since, it.stream));
        }
        for transfer in self.transfers.iter().filter(|transfer| !transfer.is_answered) {
            let under_way = transfer.lent > 0 || transfer.unconfirmed.iter().any(|stripe| stripe.place.is_some());
            let wait = match (&transfer.error, under_way) {
                (Some(_), _) => Wait::Fence,
                (None, true) => Wait::Data,
                (None, false) => Wait::Path,
            };
            survey.add_job(&transfer.job, Kind::Send, wait, transfer.since, transfer.stream);
        }
    }

    pub(in crate::actors) fn report(&self, rails: &mut [Rail]) {
        rails.iter_mut().zip(self.rails).for_each(|(rail, used)| rail.stripe_bytes_sent = used.bytes_sent);
        self.slow_lanes().for_each(|lane| rails[lane.path.local.index()].paths_slow += 1);
    }

    fn slow_lanes(&self) -> impl Iterator<Item = &Lane> {
        self.links.values().flat_map(|link| &link.lanes).filter(|lane| lane.is_slow())
    }

    /// Logs when the first of a rail's paths falls far behind, and when the last has caught up.
    pub(super) fn judge_speeds(&mut self, peer: PeerId, cx: &mut Context) {
        while let Some(lanes) = self.links.get_mut(peer).map(|link| &mut link.lanes)
            && let Some(at) = lanes.iter().position(|lane| lane.gauge.is_due())
        {
            let path = lanes[at].path;
            let others = lanes.iter().filter(|other| other.up && other.path != path);
            let carried = lanes.iter().map(|lane| lane.gauge.carried()).sum::<u64>() - lanes[at].gauge.carried();
            let average = carried / (lanes.len() as u64 - 1).max(1);
            let best = others.filter_map(|other| other.gauge.capacity()).reduce(f64::max).filter(|_| lanes[at].up);
            let has_changed = lanes[at].gauge.judge(best, average, cx.now);
            let (is_slow, own) = (lanes[at].gauge.is_slow, lanes[at].gauge.capacity());
            let on_rail = || self.slow_lanes().filter(|lane| lane.path.local == path.local).count();
            if has_changed && on_rail() == usize::from(is_slow) {
                let [own, best] = [own, best].map(|rate| rate.unwrap_or_default());
                cx.send(Msg::Peer(peer, PeerMsg::Speed { path, is_slow, own, best }));
            }
        }
    }
}
