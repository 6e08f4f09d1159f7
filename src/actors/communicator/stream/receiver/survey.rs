//! The receives that are posted.

use super::Receiver;
use crate::actors::survey::Survey;
use crate::telemetry::report::{Kind, Wait};

impl Receiver {
    pub(in crate::actors) fn survey(&self, survey: &mut Survey) {
        survey.unmatched += self.early.len();
        for slot in self.slots.iter().filter(|slot| !slot.is_held()) {
            let landed = slot.landing.stripes();
            survey.stripes_landed += landed;
            let wait = match (&self.ended, slot.landing.sent.is_some() || landed > 0) {
                (Some(_), _) => Wait::Fence,
                (None, true) => Wait::Data,
                (None, false) => Wait::Send,
            };
            survey.add_job(&slot.job, Kind::Receive, wait, slot.since, self.id);
        }
        let others = self.handover.iter().flat_map(|it| it.recalled.iter().chain(&it.waiting));
        let held = self.slots.iter().filter(|slot| slot.is_held()).map(|slot| (&slot.job, slot.since));
        for (job, since) in held.chain(others.map(|(job, since)| (job, *since))) {
            survey.add_job(job, Kind::Receive, Wait::Send, since, self.id);
        }
    }
}
