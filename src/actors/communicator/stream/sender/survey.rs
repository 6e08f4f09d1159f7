//! The sends that have not reached the scheduler.

use super::Sender;
use crate::actors::survey::Survey;
use crate::telemetry::report::{Kind, Wait};

impl Sender {
    pub(in crate::actors) fn survey(&self, survey: &mut Survey) {
        self.queued.iter().for_each(|it| survey.add_job(&it.job, Kind::Send, Wait::Receive, it.since, self.id));
        self.unplaced.iter().for_each(|it| survey.add_job(&it.job, Kind::Send, Wait::Data, it.since, self.id));
    }
}
