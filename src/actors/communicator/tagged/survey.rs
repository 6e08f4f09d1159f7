//! The tagged sends and receives that wait.

use super::peer::Matched;
use super::receiving::{Body, Receive};
use super::{Group, Groups, Place};
use crate::actors::message::{Incoming, Loan, Outgoing, Pattern, Status};
use crate::actors::survey::{Survey, Via};
use crate::telemetry::events::Event;
use crate::telemetry::report::{Description, Kind, MESSAGES_LISTED_MAX, Message, Wait};
use crate::wire::Envelope;

impl Outgoing {
    fn describe(&self) -> Description {
        let communicator = Some(self.envelope.context);
        Description { communicator, ..describe(Kind::TaggedSend, self.status(), Some(self.to)) }
    }

    pub(super) fn posted(&self) -> Event {
        Event::Posted(self.loan.request(), self.describe(), None)
    }
}

impl Incoming {
    pub(super) fn posted(&self) -> Event {
        Event::Posted(self.loan.request(), describe_receive(&self.pattern, &self.loan), None)
    }
}

fn describe_receive(pattern: &Pattern, loan: &Loan) -> Description {
    let (bytes, tag) = (Some(loan.buffer.len() as u64), pattern.tag.map(i64::from));
    Description { kind: Kind::TaggedReceive, bytes, tag, rank: pattern.peer, communicator: Some(pattern.context) }
}

fn describe(kind: Kind, status: Status, rank: Option<u32>) -> Description {
    Description { kind, bytes: Some(status.len as u64), tag: Some(status.tag.into()), rank, communicator: None }
}

impl Groups {
    pub(in crate::actors) fn survey(&self, survey: &mut Survey) {
        for group in &self.0 {
            survey.unmatched += group.unexpected.len();
            group.survey_ranks(survey);
            group.survey_messages(survey);
            group.survey_unmatched(survey);
            group.survey_matched(survey);
        }
    }
}

impl Group {
    fn via(&self, who: usize) -> Via {
        let peer = &self.peers[who];
        let link = peer.inbound.as_ref().or(peer.outbound.as_ref());
        link.map_or(Via::Dial(self.service(), who as u64), |link| Via::Stream(link.stream))
    }

    fn survey_ranks(&self, survey: &mut Survey) {
        for (who, peer) in self.peers.iter().enumerate() {
            survey.ranks.extend(survey.peers.get(&self.via(who)).copied().zip(peer.rank));
        }
    }

    fn survey_messages(&self, survey: &mut Survey) {
        for arrival in self.unexpected.oldest(MESSAGES_LISTED_MAX - survey.messages.len()) {
            let (Envelope { context, source, tag }, bytes) = (arrival.envelope, arrival.status().total as u64);
            let via = match arrival.body {
                Body::Copy { from, .. } | Body::Offered { from, .. } => self.via(from),
                _ => Via::Nobody,
            };
            survey.messages.push((Message { source, tag, communicator: context, bytes, peer: None }, via));
        }
    }

    fn survey_unmatched(&self, survey: &mut Survey) {
        for Receive { pattern, loan, source, since } in self.posted.iter() {
            let via = source.map_or(Via::Nobody, |who| self.via(who));
            survey.add(describe_receive(pattern, loan), Wait::Send, *since, via);
        }
        for &(place, since) in self.places.values() {
            match place {
                Place::Unexpected(at) => {
                    if let Body::Own(send) = &self.unexpected.get(at).body {
                        survey.add(send.describe(), Wait::Receive, since, Via::Nobody);
                    }
                }
                Place::Offered(who, id) => {
                    survey.add(self.peers[who].offers[&id].describe(), Wait::Receive, since, self.via(who));
                }
                Place::Queued(_) => {}
            }
        }
        for (who, peer) in self.peers.iter().enumerate() {
            for send in &peer.queued {
                let place = self.places.get(&send.loan.request());
                place.inspect(|&&(_, since)| survey.add(send.describe(), Wait::Connection, since, self.via(who)));
            }
        }
    }

    fn survey_matched(&self, survey: &mut Survey) {
        let mut add = |who: usize, sends, status, since| {
            let kind = if sends { Kind::TaggedSend } else { Kind::TaggedReceive };
            survey.add(describe(kind, status, self.peers[who].rank), Wait::Data, since, self.via(who));
        };
        for (who, peer) in self.peers.iter().enumerate() {
            peer.awaited.iter().for_each(|&(_, status, since)| add(who, false, status, since));
            for Matched { status, go, since, .. } in
                peer.outbound.iter().chain(&peer.inbound).flat_map(|it| &it.backlog)
            {
                add(who, go.is_none(), *status, *since);
            }
        }
        self.transfers.iter().for_each(|(_, it)| add(it.who, it.sends, it.status, it.since));
    }
}
