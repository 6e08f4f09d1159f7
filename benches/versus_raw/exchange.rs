//! The timed loops. Every contender runs these same ones.

use std::time::{Duration, Instant};

use crate::Result;
use crate::processes::Side;

/// How many messages are in flight, and how many receives are posted ahead. NCCL's proxy has as many steps.
pub(crate) const WINDOW: usize = 8;
/// The size of the message with which the receiver ends a stream.
const RECEIPT_BYTES: usize = 8;

/// A way to move numbered messages both ways. Message `n` uses slot `n % WINDOW` of its direction's arena.
pub(crate) trait Link {
    /// False means that there is no room yet.
    fn try_send(&mut self, number: usize, size: usize) -> Result<bool>;
    /// False means that there is no room yet.
    fn try_receive(&mut self, number: usize, room: usize) -> Result<bool>;
    /// Makes progress. It is not asked again once it has said yes.
    fn sent(&mut self, number: usize) -> Result<bool>;
    /// Makes progress. It is not asked again once it has said yes. Fails if the size is seen not to be `size`.
    fn received(&mut self, number: usize, size: usize) -> Result<bool>;
    /// Does what the peer may still need of a side that has no requests left.
    fn idle(&mut self) -> Result<()>;
}

/// Messages of `size` bytes go into receives of `room` bytes.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) size: usize,
    pub(crate) room: usize,
}

/// `count` messages in one direction.
#[derive(Clone, Copy)]
pub(crate) struct Traffic {
    pub(crate) shape: Shape,
    pub(crate) count: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Exchange {
    /// Each message is answered by one like it before the next is sent.
    PingPong,
    /// A window of messages is kept in flight, and only the last is answered.
    Stream,
}

impl Exchange {
    /// What `side` sends, and what it receives.
    pub(crate) fn traffic(self, forth: Traffic, side: Side) -> (Traffic, Traffic) {
        let back = match self {
            Self::PingPong => forth,
            Self::Stream => Traffic { shape: Shape { size: RECEIPT_BYTES, room: RECEIPT_BYTES }, count: 1 },
        };
        if side == Side::First { (forth, back) } else { (back, forth) }
    }

    /// Returns with no request in flight. On the first side, the time is that until the last answer came.
    pub(crate) fn run(self, link: &mut impl Link, forth: Traffic, side: Side) -> Result<Duration> {
        let (outbound, inbound) = self.traffic(forth, side);
        let (mut outbound, mut inbound) = (Flow::new(outbound), Flow::new(inbound));
        let start = Instant::now();
        while inbound.done < inbound.count {
            let due = match (self, side) {
                (Self::PingPong, Side::First) => inbound.done + 1,
                (Self::PingPong, Side::Second) => inbound.done,
                (Self::Stream, Side::First) => outbound.count,
                (Self::Stream, Side::Second) => 0,
            };
            // Sending comes first, so that replacing a receive does not delay the answer.
            outbound.send(link, due)?;
            inbound.post_receives(link)?;
            // The receipt cannot come before the last send, so polling for it would only slow the stream.
            if outbound.posted == due {
                inbound.reap(|number, size| link.received(number, size))?;
            }
        }
        let elapsed = start.elapsed();
        while outbound.done < outbound.count {
            outbound.send(link, outbound.count)?;
        }
        Ok(elapsed)
    }
}

struct Flow {
    shape: Shape,
    count: usize,
    posted: usize,
    done: usize,
}

impl Flow {
    fn new(Traffic { shape, count }: Traffic) -> Self {
        Self { shape, count, posted: 0, done: 0 }
    }

    /// Posts sends until `due` have been posted or the window is full, and takes those that have completed.
    fn send(&mut self, link: &mut impl Link, due: usize) -> Result<()> {
        while self.posted < due.min(self.done + WINDOW) && link.try_send(self.posted, self.shape.size)? {
            self.posted += 1;
        }
        while self.reap(|number, _| link.sent(number))? {}
        Ok(())
    }

    fn post_receives(&mut self, link: &mut impl Link) -> Result<()> {
        while self.posted < self.count.min(self.done + WINDOW) && link.try_receive(self.posted, self.shape.room)? {
            self.posted += 1;
        }
        Ok(())
    }

    /// Tests the oldest request, as NCCL's proxy does.
    fn reap(&mut self, test: impl FnOnce(usize, usize) -> Result<bool>) -> Result<bool> {
        let finished = self.done < self.posted && test(self.done, self.shape.size)?;
        self.done += usize::from(finished);
        Ok(finished)
    }
}

/// How many messages take about `time`. These runs also warm up, and check the bytes before any figure is taken.
pub(crate) fn calibrate(time: Duration, mut run: impl FnMut(usize) -> Result<Duration>) -> Result<usize> {
    let mut count = WINDOW;
    loop {
        // Making connections, or a hiccup of the machine, must not make every later run too short.
        let elapsed = run(count)?.min(run(count)?);
        if elapsed >= time / 8 {
            return Ok(((count as f64 * time.div_duration_f64(elapsed)) as usize).max(1).next_multiple_of(WINDOW));
        }
        count *= 4;
    }
}

pub(crate) fn check_size(seen: usize, size: usize) -> Result<()> {
    if seen == size { Ok(()) } else { Err(format!("a message of {size} bytes arrived with {seen}").into()) }
}
