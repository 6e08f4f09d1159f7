//! The hub's answers to those who look in from outside.

use super::Hub;
use crate::actors::Context;
use crate::actors::rail::RailMsg;
use crate::actors::stream::Stream;
use crate::actors::survey::Survey;
pub(crate) use crate::telemetry::events::Inspection;
use crate::wire::RailId;

impl Hub {
    #[cold]
    pub(super) fn inspect(&self, inspection: Inspection, cx: &mut Context<'_>) {
        match inspection {
            Inspection::Report(promise) => {
                let mut activity = self.device.report(self.survey(), cx.now);
                self.scheduler.report(&mut activity.rails);
                activity.stripe_bytes_received = cx.journal.stripe_bytes_received;
                activity.stripe_max = cx.tunables.stripe_max as u64;
                RailId::first(activity.rails.len()).for_each(|id| cx.tell_rail(id, RailMsg::Report(promise.split())));
                promise.keep(activity);
            }
            Inspection::StartTracing(capacity) => cx.journal.start_tracing(capacity),
            Inspection::Recording(promise) => promise.keep(self.device.with_names(cx.journal.recording())),
        }
    }

    fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        self.device.survey(&mut survey);
        for stream in self.streams.iter().flatten() {
            match stream {
                Stream::Sender(sender) => sender.survey(&mut survey),
                Stream::Receiver(receiver) => receiver.survey(&mut survey),
            }
        }
        self.scheduler.survey(&mut survey);
        self.loopback.survey(&mut survey);
        self.access.survey(&mut survey);
        self.groups.survey(&mut survey);
        survey
    }
}
