//! The hub's answers to those who look in from outside.

use super::Hub;
use crate::actors::Context;
use crate::actors::rail::RailMsg;
use crate::actors::stream::Stream;
use crate::actors::survey::Survey;
use crate::slot::Promise;
use crate::telemetry::events::Recording;
use crate::telemetry::report::Activity;
use crate::wire::RailId;

/// None of these changes what the actors do.
#[derive(Debug)]
#[expect(dead_code, reason = "nothing sends these yet")]
pub(crate) enum Inspection {
    /// The slot can be read before it is done: it then lacks only the traffic of rails that have not answered.
    Report(Promise<Activity>),
    /// Keeps this many of the latest events from now on.
    StartTracing(usize),
    Recording(Promise<Recording>),
}

impl Hub {
    #[cold]
    pub(super) fn inspect(&self, inspection: Inspection, cx: &mut Context<'_>) {
        match inspection {
            Inspection::Report(promise) => {
                let mut activity = self.device.report(self.survey(), cx.now);
                self.scheduler.report(&mut activity.rails);
                activity.stripe_bytes_received = cx.journal.stripe_bytes_received;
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
