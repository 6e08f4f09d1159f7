//! The router's answers to those who look in from outside.

use super::Router;
use crate::actors::communicator::stream::Stream;
use crate::actors::context::Context;
use crate::actors::message::{Inspection, RailMsg};
use crate::actors::survey::Survey;
use crate::wire::RailId;

impl Router {
    #[cold]
    pub(super) fn inspect(&self, inspection: Inspection, cx: &mut Context) {
        match inspection {
            Inspection::Report(promise) => {
                let mut activity = self.device.report(self.survey(), cx);
                self.scheduler.report(&mut activity.rails);
                activity.stripe_bytes_received = cx.journal.stripe_bytes_received;
                activity.stripe_max = cx.tunables.stripe_max as u64;
                RailId::first(activity.rails.len()).for_each(|id| cx.tell_rail(id, RailMsg::Report(promise.split())));
                promise.keep(activity);
            }
            Inspection::Trace { capacity, is_late } => cx.journal.start_tracing(capacity, is_late),
            Inspection::Recording(promise) => promise.keep(self.device.with_names(cx.journal.recording())),
        }
    }

    fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        self.device.survey(&mut survey);
        for stream in self.streams.iter() {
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
