//! Tagged messages through the Rust API, between two runtimes, with many receives posted.

use multirail::{Destination, Failure, Filter, Group, Region, Request, Runtime, Status};

use crate::lockstep::{Tests, VISIT, Workload};
use crate::{Result, clock};

const SIZE: usize = 8;

type Receive = Request<std::result::Result<(Region, Status), Failure<Region>>>;
type Send = Request<std::result::Result<Region, Failure<Region>>>;

enum Phase {
    Ready(Region),
    Sending(Send),
    Arriving(Region),
}

/// One message at a time goes to a tag chosen at random, whose receive is then posted again.
pub(crate) struct Tagged {
    /// By tag.
    receives: Vec<Receive>,
    /// `None` only within a step.
    phase: Option<Phase>,
    tag: usize,
    random: fastrand::Rng,
    sender: Group,
    receiver: Group,
    _runtimes: [Runtime; 2],
}

impl Tagged {
    pub(crate) fn connect(posted: usize, shares_memory: bool) -> Result<Self> {
        let runtime = || Runtime::builder().set("transport.shared_memory", &shares_memory.to_string()).build();
        let runtimes = [runtime()?, runtime()?];
        let [from, to] = runtimes.each_ref().map(|runtime| &runtime.devices()[0]);
        let members = [from.member()?, to.member()?];
        let table: Vec<_> = members.iter().map(|member| member.handle()).collect();
        let [sender, receiver] = members.map(|member| member.join(table.clone()));
        let (sender, receiver) = (sender?, receiver?);

        let rooms = to.register(vec![0; SIZE * posted])?.into_chunks(SIZE);
        let receives = rooms.into_iter().enumerate().map(|(tag, room)| post(&receiver, tag, room)).collect();
        let (phase, random) = (Some(Phase::Ready(from.register(vec![0; SIZE])?)), fastrand::Rng::with_seed(1));
        Ok(Self { receives, phase, tag: 0, random, sender, receiver, _runtimes: runtimes })
    }

    fn advance(&mut self, phase: Phase, tests: &mut Tests) -> Result<Phase> {
        Ok(match phase {
            Phase::Ready(mut source) => {
                // Tag 0 gets no message, so its receive can always be tested.
                self.tag = self.random.usize(1..self.receives.len());
                source.copy_from_slice(&(self.tag as u64).to_ne_bytes());
                let send = self.sender.send(Destination::rank(1).tag(self.tag as i32), source, ..);
                self.advance(Phase::Sending(send), tests)?
            }
            Phase::Sending(mut send) => match tests.note(send.test()) {
                Some(source) => self.advance(Phase::Arriving(source?), tests)?,
                // The sender may be waiting for a connection or for credit, which only the receiver's turn can give.
                None if tests.note(self.receives[0].test()).is_some() => Err("the receive for tag 0 has ended")?,
                None => Phase::Sending(send),
            },
            Phase::Arriving(source) => {
                let Some(outcome) = tests.note(self.receives[self.tag].test()) else {
                    return Ok(Phase::Arriving(source));
                };
                let (room, _) = outcome?;
                if room[..] != source[..] {
                    return Err(format!("the receive for tag {} took another's message", self.tag).into());
                }
                self.receives[self.tag] = post(&self.receiver, self.tag, room);
                Phase::Ready(source)
            }
        })
    }
}

fn post(group: &Group, tag: usize, room: Region) -> Receive {
    group.recv(Filter::any().source(0).tag(tag as i32), room, ..)
}

impl Workload for Tagged {
    fn step(&mut self, tests: &mut Tests) -> Result<u32> {
        let phase = self.phase.take().ok_or("an earlier step failed")?;
        let phase = self.advance(phase, tests)?;
        clock::advance(2 * VISIT);
        Ok(matches!(self.phase.insert(phase), Phase::Ready(_)).into())
    }
}
