//! The large sends that are on their way.

use super::Scheduler;
use crate::actors::survey::Survey;
use crate::telemetry::report::{Kind, Rail, Wait};

impl Scheduler {
    pub(in crate::actors) fn survey(&self, survey: &mut Survey) {
        for (_, transfer) in &self.transfers {
            let Some(job) = &transfer.job else { continue };
            let under_way = transfer.lent > 0 || transfer.unconfirmed.iter().any(|stripe| stripe.place.is_some());
            let wait = match (&transfer.error, under_way) {
                (Some(_), _) => Wait::Fence,
                (None, true) => Wait::Data,
                (None, false) => Wait::Path,
            };
            survey.add_job(job, Kind::Send, wait, transfer.since, transfer.stream);
        }
    }

    pub(in crate::actors) fn report(&self, rails: &mut [Rail]) {
        rails.iter_mut().zip(self.rails).for_each(|(rail, used)| rail.stripe_bytes_sent = used.bytes_sent);
    }
}
