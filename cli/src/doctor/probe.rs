//! Verified transfers over one rail.

use std::time::{Duration, Instant};

use multirail::{Device, ErrorKind, Failure, Listener, Receiver, Region, Request, Runtime, Sender};
use serde::{Deserialize, Serialize};

use super::finding::{Check, one_line};
use super::host::Host;
use super::progress::Progress;
use crate::pattern;

pub(super) const MESSAGE_BYTES: usize = 256 << 10;
/// Small enough to go as a packet, so that both ways of moving a message are tested.
const LAST_BYTES: usize = 64;
/// Longer than the runtime takes to give a peer up, since its own error says more.
const PATIENCE: Duration = Duration::from_secs(15);

/// Why a transfer failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Fault {
    pub(super) cause: Cause,
    pub(super) reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Cause {
    Silence,
    /// The two ends cannot work together.
    Mismatch,
    WrongData,
    /// One end could not do its part.
    Host,
}

impl Fault {
    pub(super) fn new(cause: Cause, reason: impl AsRef<str>) -> Self {
        Self { cause, reason: one_line(reason.as_ref()) }
    }

    /// `on_silence` is for when nothing got through.
    pub(super) fn advice<'a>(&self, on_silence: &'a str) -> &'a str {
        match self.cause {
            Cause::Silence => on_silence,
            Cause::Mismatch => "run one release with the same provider and protocol on both hosts",
            Cause::WrongData => "take the host out of service, and report this with the output of `multirail info`",
            Cause::Host => "mend any limit that is marked above; FI_LOG_LEVEL=warn shows the provider's own reason",
        }
    }
}

impl From<multirail::Error> for Fault {
    fn from(error: multirail::Error) -> Self {
        let cause = match error.kind() {
            ErrorKind::PeerLost | ErrorKind::Closed => Cause::Silence,
            ErrorKind::Refused => Cause::Mismatch,
            _ => Cause::Host,
        };
        Self::new(cause, error.to_string())
    }
}

/// `count` large messages, and a small one that ends them.
#[derive(Clone, Copy)]
pub(super) struct Round {
    pub(super) number: u64,
    pub(super) count: usize,
}

impl Round {
    fn buffers(self, device: &Device, write: fn(&mut [u8], u64)) -> Result<Vec<Region>, Fault> {
        let mut buffers = device.register(vec![0; self.count * MESSAGE_BYTES + LAST_BYTES])?.into_chunks(MESSAGE_BYTES);
        buffers.iter_mut().zip(self.messages()).for_each(|(buffer, message)| write(buffer, message));
        Ok(buffers)
    }

    fn messages(self) -> impl Iterator<Item = u64> {
        self.number << 32..
    }
}

type Receive = Request<Result<(Region, usize), Failure<Region>>>;

/// A stream each way between one rail here and one rail elsewhere, or the same.
pub(super) struct Link {
    device: Device,
    sender: Sender,
    receiver: Receiver,
}

/// A link whose connect is under way.
pub(super) struct Dialling {
    device: Device,
    listener: Listener,
    connect: Request<multirail::Result<Sender>>,
}

impl Dialling {
    pub(super) fn start(device: &Device, listener: Listener, theirs: &multirail::Handle) -> Self {
        Self { device: device.clone(), listener, connect: device.connect(theirs) }
    }

    pub(super) fn finish(self) -> Result<Link, Fault> {
        let sender = wait(self.connect)??;
        Ok(Link { device: self.device, sender, receiver: wait(self.listener.accept())?? })
    }
}

impl Link {
    pub(super) fn load(&self, round: Round) -> Result<Vec<Region>, Fault> {
        round.buffers(&self.device, pattern::fill)
    }

    /// Gives the time until the large messages had landed. The last one follows, which keeps the receiver answering
    /// until then.
    pub(super) fn send(&self, mut buffers: Vec<Region>) -> Result<Duration, Fault> {
        let send_all = |buffers: Vec<Region>| {
            let sends: Vec<_> = buffers.into_iter().map(|buffer| self.sender.send(buffer, ..)).collect();
            sends
                .into_iter()
                .map(|send| Ok(wait(send)?.map_err(|failure| failure.error)?))
                .collect::<Result<Vec<_>, Fault>>()
        };
        let (last, start) = (buffers.split_off(buffers.len() - 1), Instant::now());
        send_all(buffers)?;
        let time = start.elapsed();
        send_all(last).map(|_| time)
    }

    pub(super) fn post(&self, round: Round) -> Result<Vec<Receive>, Fault> {
        let buffers = round.buffers(&self.device, pattern::spoil)?;
        Ok(buffers.into_iter().map(|buffer| self.receiver.recv(buffer, ..)).collect())
    }
}

/// Checking waits until all have landed, so that it costs the sender's figure nothing.
pub(super) fn verify(receives: Vec<Receive>, round: Round) -> Result<(), Fault> {
    let landed = receives.into_iter().map(|receive| Ok(wait(receive)?.map_err(|failure| failure.error)?));
    let landed: Vec<_> = landed.collect::<Result<_, Fault>>()?;
    landed.iter().zip(round.messages()).try_for_each(|((buffer, len), message)| {
        let wrong = pattern::first_wrong(buffer, message).or((*len != buffer.len()).then_some(*len));
        let reason =
            |at| format!("wrong data: a message of {} bytes differs from what was sent at byte {at}", buffer.len());
        wrong.map_or(Ok(()), |at| Err(Fault::new(Cause::WrongData, reason(at))))
    })
}

fn wait<T>(mut request: Request<T>) -> Result<T, Fault> {
    let silence = || Fault::new(Cause::Silence, format!("nothing has arrived for {} s", PATIENCE.as_secs()));
    request.wait_timeout(PATIENCE).ok_or_else(silence)
}

/// Has each rail send to its own address, so that nothing leaves the host.
pub(super) fn check_rails(host: &Host, progress: &Progress) {
    for rail in host.rails() {
        let name = &rail.name;
        progress.begin(format!("sending from {name} to itself"));
        progress.add(match host.open_alone(name).and_then(|runtime| send_to_itself(&runtime)) {
            Ok(()) => Check::Rail.ok(format!("{name} has sent to itself, and every byte was right")),
            Err(fault) => {
                let on_silence = format!(
                    "check that `lo` is up and that no firewall keeps the host from its own address, or leave the \
                     rail out with MULTIRAIL_INTERFACES=^={name}"
                );
                Check::Rail
                    .failure(format!("{name} cannot send to itself: {}", fault.reason), fault.advice(&on_silence))
            }
        });
    }
    // Rails that work one by one may still exceed a limit together.
    for device in host.devices() {
        let name = &device.info().name;
        progress.begin(format!("opening device {name}"));
        if let Err(fault) = device.stats().map_err(Fault::from) {
            progress.add(
                Check::Rail
                    .failure(format!("device {name} does not open: {}", fault.reason), fault.advice("run this again")),
            );
        }
    }
}

fn link_to_itself(runtime: &Runtime) -> Result<Link, Fault> {
    let device = &runtime.devices()[0];
    let listener = device.listen()?;
    let handle = listener.handle();
    Dialling::start(device, listener, &handle).finish()
}

fn send_to_itself(runtime: &Runtime) -> Result<(), Fault> {
    let (link, round) = (link_to_itself(runtime)?, Round { number: 0, count: 4 });
    let receives = link.post(round)?;
    link.send(link.load(round)?)?;
    verify(receives, round)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_byte_in_any_message_fails_the_round() {
        let builder = Runtime::builder().config(Default::default()).set("transport.interfaces", "lo");
        let (runtime, round) = (builder.build().unwrap(), Round { number: 1, count: 2 });
        let link = link_to_itself(&runtime).unwrap();
        for message in 0..=round.count {
            let (receives, mut buffers) = (link.post(round).unwrap(), link.load(round).unwrap());
            buffers[message][63] ^= 1;
            link.send(buffers).unwrap();
            let fault = verify(receives, round).unwrap_err();
            assert!(fault.cause == Cause::WrongData && fault.reason.ends_with("at byte 63"), "{fault:?}");
        }
        assert_eq!(runtime.devices()[0].stats().unwrap().rails[0].bytes_sent, 6 * MESSAGE_BYTES as u64);
    }
}
