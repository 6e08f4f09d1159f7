//! Tagged messages through the Rust API, between two runtimes, with many receives posted.

use multirail::{Destination, Failure, Filter, Group, Region, Request, Runtime, Status};

use crate::lockstep::{Tests, VISIT, Workload};
use crate::{Result, clock};

const SIZE: usize = 8;

type Receive = Request<std::result::Result<(Region, Status), Failure<Region>>>;
type Send = Request<std::result::Result<Region, Failure<Region>>>;

/// One message at a time goes to a tag chosen at random, whose receive is then posted again.
pub(crate) struct Tagged {
    /// By tag.
    receives: Vec<Receive>,
    /// One of these two has the buffer that is sent from.
    source: Option<Region>,
    send: Option<Send>,
    /// Of the message that is under way, or 0. That gets no message, so its receive can always be tested.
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
        let (source, random) = (Some(from.register(vec![0; SIZE])?), fastrand::Rng::with_seed(1));
        Ok(Self { receives, source, send: None, tag: 0, random, sender, receiver, _runtimes: runtimes })
    }

    /// Returns whether a message has arrived.
    fn advance(&mut self, tests: &mut Tests) -> Result<bool> {
        if let Some(mut source) = self.source.take_if(|_| self.tag == 0) {
            self.tag = self.random.usize(1..self.receives.len());
            source.copy_from_slice(&self.tag.to_ne_bytes());
            self.send = Some(self.sender.send(Destination::rank(1).tag(self.tag as i32), source, ..));
        }
        if let Some(send) = &mut self.send {
            let Some(source) = tests.note(send.test()) else { return self.serve_sender(tests) };
            (self.source, self.send) = (Some(source?), None);
        }
        let receive = &mut self.receives[self.tag];
        let Some(outcome) = tests.note(receive.test()) else { return Ok(false) };
        let (room, _) = outcome?;
        if room[..] != self.tag.to_ne_bytes() {
            return Err(format!("the receive for tag {} took another's message", self.tag).into());
        }
        *receive = post(&self.receiver, std::mem::take(&mut self.tag), room);
        Ok(true)
    }

    /// The sender may be waiting for a connection or for credit, which only the receiver's turn can give.
    #[cold]
    fn serve_sender(&mut self, tests: &mut Tests) -> Result<bool> {
        tests.note(self.receives[0].test()).map_or(Ok(false), |_| Err("the receive for tag 0 has ended".into()))
    }
}

fn post(group: &Group, tag: usize, room: Region) -> Receive {
    group.recv(Filter::any().source(0).tag(tag as i32), room, ..)
}

impl Workload for Tagged {
    fn step(&mut self, tests: &mut Tests) -> Result<u32> {
        let has_arrived = self.advance(tests)?;
        clock::advance(2 * VISIT);
        Ok(has_arrived.into())
    }
}
