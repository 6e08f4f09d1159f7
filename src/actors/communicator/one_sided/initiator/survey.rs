//! The one-sided requests that wait.

use super::Initiator;
use crate::actors::message::{Service, Transaction, Verb};
use crate::actors::survey::{Survey, Via};
use crate::telemetry::events::{Event, Key};
use crate::telemetry::report::{Description, Kind, Wait};

impl Transaction {
    /// Counts the pages that have not started.
    fn describe(&self) -> Description {
        let kind = if self.verb == Verb::Read { Kind::Read } else { Kind::Write };
        let bytes = self.pages.as_slice().iter().map(|page| page.len as u64).sum();
        Description { kind, bytes: Some(bytes), tag: None, rank: None }
    }

    pub(super) fn posted(&self) -> Event {
        Event::Posted(Key::Caller(self.done.request()), self.describe(), None)
    }

    pub(super) fn finished(&self, succeeded: bool) -> Event {
        Event::Finished { key: Key::Caller(self.done.request()), succeeded }
    }
}

impl Initiator {
    pub(in crate::actors::communicator::one_sided) fn survey(&self, survey: &mut Survey) {
        for (&id, link) in &self.links {
            let (wait, via) = match link.stream {
                Some((stream, _)) => (Wait::Data, Via::Stream(stream)),
                None if link.dialling => (Wait::Connection, Via::Dial(Service::Access, id)),
                None => (Wait::Fence, Via::Nobody),
            };
            for running in link.running.values() {
                let what = running.work.describe();
                survey.add(
                    Description { bytes: what.bytes.map(|it| it + running.started), ..what },
                    wait,
                    running.since,
                    via,
                );
            }
        }
    }
}
