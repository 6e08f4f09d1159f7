//! The one-sided requests that wait, each as one row.

use rustc_hash::FxHashMap;

use super::{Initiator, Request};
use crate::actors::message::{Service, Verb};
use crate::actors::survey::{Survey, Via};
use crate::request::RequestId;
use crate::telemetry::events::Event;
use crate::telemetry::report::{Description, Kind, Wait};

impl Request {
    fn describe(&self) -> Description {
        let kind = if self.work.verb == Verb::Read { Kind::Read } else { Kind::Write };
        Description::new(kind, Some(self.bytes))
    }

    pub(super) fn posted(&self) -> Event {
        Event::Posted(self.work.done.request(), self.describe(), None)
    }
}

pub(super) fn finished(key: RequestId, succeeded: bool) -> Event {
    Event::Finished { key, succeeded }
}

impl Initiator {
    pub(in super::super) fn survey(&self, survey: &mut Survey) {
        let dials = self.dials.iter().map(|(&token, &link)| (link, Via::Dial(Service::Initiator, token)));
        let running = self.requests.values().filter_map(|it| Some((it.link, Via::Stream(it.channel?))));
        let closing = self.closing.iter().map(|(&stream, &link)| (link, Via::Stream(stream)));
        let vias = FxHashMap::from_iter(closing.chain(dials).chain(running));
        for request in self.requests.values() {
            let wait = match (request.channel, request.batches.is_empty()) {
                (Some(_), _) => Wait::Data,
                (None, true) => Wait::Connection,
                (None, false) => Wait::Fence,
            };
            survey.add(
                request.describe(),
                wait,
                request.since,
                vias.get(&request.link).copied().unwrap_or(Via::Nobody),
            );
        }
    }
}
