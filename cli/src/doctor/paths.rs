//! Tests each path to another host by itself. Both hosts run the same steps, and swap the outcome of each.

use std::collections::BTreeMap;
use std::time::Duration;

use multirail::{Device, Handle, Runtime, checkup};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::finding::{Check, short};
use super::host::Host;
use super::probe::{self, Cause, Dialling, Fault, Link, MESSAGE_BYTES, Round};
use super::progress::Progress;
use super::verdict::{self, Rail, Trial};
use crate::Result;
use crate::meeting::{Channel, Dialect};

const DEVICES_MAX: usize = 128;
const RAILS_MAX: usize = 8;
/// A round grows until it takes this long, or has this many messages.
const ROUND_TIME: Duration = Duration::from_millis(60);
const ROUND_COUNT_MAX: usize = 128;
/// The best of these counts, so that a moment's load on either host does not make a path look slow.
const TIMED_ROUNDS: usize = 3;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Message {
    /// What the present step has given on the sender's host.
    Step(serde_json::Value),
    Failed(String),
}

impl Dialect for Message {
    const COMMAND: &str = "doctor";
    /// Covers the steps, the rounds and the byte pattern.
    const VERSION: u8 = 1;

    fn failed(reason: String) -> Self {
        Self::Failed(reason)
    }

    fn failure(&self) -> Option<&str> {
        if let Self::Failed(reason) = self { Some(reason) } else { None }
    }
}

/// `connects` tells the two hosts apart.
pub(super) fn check(channel: Result<Channel<Message>>, connects: bool, host: Option<&Host>, progress: &Progress) {
    let outcome = channel.and_then(|channel| {
        let host = host.ok_or_else(|| "multirail cannot start on this host".into());
        let tested = host.and_then(|host| Partner { channel: &channel, connects, progress }.test(host));
        tested.map_err(|error| channel.explain(error))
    });
    if let Err(error) = outcome {
        let advice = "check the address and the other host's findings, and then run both commands again";
        progress.add(Check::Path.failure(format!("the paths could not be tested: {error}"), advice));
    }
}

struct Partner<'a> {
    channel: &'a Channel<Message>,
    connects: bool,
    progress: &'a Progress,
}

/// Each host's rails, and the pairs of them that a job would use, with whether each only stands by.
#[derive(Default)]
struct Plan {
    local: Vec<Rail>,
    remote: Vec<Rail>,
    pairs: BTreeMap<[usize; 2], bool>,
}

impl Partner<'_> {
    fn test(&self, host: &Host) -> Result<()> {
        self.progress.begin("comparing rails with the other host");
        let name = short(&self.swap(&rustix::system::uname().nodename().to_string_lossy().into_owned())?);
        let plan = self.plan(host.devices())?;
        let mut pairs: Vec<_> = plan.pairs.into_iter().collect();
        // Both hosts must go in the same order.
        pairs.sort_by_key(|&([local, remote], _)| if self.connects { [local, remote] } else { [remote, local] });

        let open = |rail: &Rail| {
            self.progress.begin(format!("opening {}", rail.name));
            host.open_alone(&rail.name)
        };
        let runtimes: Vec<_> = plan.local.iter().map(open).collect();
        // All connect at once, so that many dead paths take no longer than one.
        let diallings = pairs.iter().map(|&([local, _], _)| self.dial(&runtimes[local], &name));
        let diallings: Vec<_> = diallings.collect::<Result<_>>()?;
        let mut trials = Vec::new();
        for (([local, remote], standby), dialling) in pairs.into_iter().zip(diallings) {
            let (local, remote) = (&plan.local[local], &plan.remote[remote]);
            let activity = format!("testing the path from {} to {} of {name}", local.name, remote.name);
            self.progress.begin(&activity);
            let gbps = match self.agree(dialling.and_then(Dialling::finish))? {
                Ok(link) => self.measure_both_ways(&link, &activity)?,
                Err(fault) => Err(fault),
            };
            trials.push(Trial { local, remote, standby, gbps });
        }
        let (paths, findings) = verdict::judge(&trials, [&plan.local, &plan.remote], &name);
        paths.into_iter().for_each(|path| self.progress.add_path(path));
        findings.into_iter().for_each(|finding| self.progress.add(finding));
        Ok(())
    }

    /// Devices pair off in order, the shorter side going round again. The runtime says which of their rails pair.
    fn plan(&self, devices: &[Device]) -> Result<Plan> {
        let count = self.swap(&devices.len())?;
        self.require((1..=DEVICES_MAX).contains(&count))?;
        let mut plan = Plan::default();
        for device in devices.iter().cycle().take(count.max(devices.len())) {
            self.progress.begin(format!("opening {}, and comparing it with the other host's", device.info().name));
            let ours: Vec<_> = device.info().rails.iter().map(Rail::from).collect();
            let theirs = self.swap(&ours)?;
            let addresses = self.swap(&checkup::addresses(device)?)?;
            self.require((1..=RAILS_MAX).contains(&theirs.len()) && addresses.len() == theirs.len())?;
            let seen_here = checkup::paths(device, &addresses)?;
            let seen_there = self.swap(&seen_here)?.into_iter().map(|(remote, local, used)| (local, remote, used));

            let locals: Vec<_> = ours.into_iter().map(|rail| place(&mut plan.local, rail)).collect();
            let remotes: Vec<_> = theirs.into_iter().map(|rail| place(&mut plan.remote, rail.harmless())).collect();
            for (local, remote, preferred) in seen_here.into_iter().chain(seen_there) {
                self.require(local < locals.len() && remote < remotes.len())?;
                *plan.pairs.entry([locals[local], remotes[remote]]).or_insert(true) &= !preferred;
            }
        }
        Ok(plan)
    }

    fn dial(&self, runtime: &Result<Runtime, Fault>, name: &str) -> Result<Result<Dialling, Fault>> {
        self.progress.begin(format!("swapping handles with {name}"));
        let device = runtime.as_ref().map(|runtime| &runtime.devices()[0]).map_err(Fault::clone);
        let ours = device.and_then(|device| Ok((device, device.listen()?)));
        let handle = ours.as_ref().map(|(_, listener)| listener.handle().to_string()).map_err(Fault::clone);
        let theirs = self.swap(&handle)?.map_err(from_there).and_then(|text| Ok(text.parse::<Handle>()?));
        Ok(ours.and_then(|(device, listener)| Ok(Dialling::start(device, listener, &theirs?))))
    }

    /// Gbit/s out and in.
    fn measure_both_ways(&self, link: &Link, activity: &str) -> Result<Result<[f64; 2], Fault>> {
        let mut gbps = [0.0; 2];
        for sends in [self.connects, !self.connects] {
            match self.measure(link, sends, activity)? {
                Ok(rate) => gbps[usize::from(!sends)] = rate,
                Err(fault) => return Ok(Err(fault)),
            }
        }
        Ok(Ok(gbps))
    }

    fn measure(&self, link: &Link, sends: bool, activity: &str) -> Result<Result<f64, Fault>> {
        let (mut round, mut times) = (Round { number: u64::from(sends == self.connects) << 16, count: 1 }, Vec::new());
        while times.len() < TIMED_ROUNDS {
            self.progress.begin(activity);
            round.number += 1;
            let time = match self.run(link, sends, round)? {
                Ok(time) => time.max(Duration::from_micros(1)),
                Err(fault) => return Ok(Err(fault)),
            };
            if times.is_empty() && time < ROUND_TIME && round.count < ROUND_COUNT_MAX {
                let growth = ROUND_TIME.as_micros().div_ceil(time.as_micros()).clamp(2, 8) as usize;
                round.count = ROUND_COUNT_MAX.min(round.count * growth);
            } else {
                times.push(time);
            }
        }
        let best = times.into_iter().min().unwrap_or(Duration::MAX);
        Ok(Ok((round.count * MESSAGE_BYTES * 8) as f64 / best.as_secs_f64() / 1e9))
    }

    /// Both hosts get the sender's time.
    fn run(&self, link: &Link, sends: bool, round: Round) -> Result<Result<Duration, Fault>> {
        let here = match sends {
            true => self.agree(link.load(round))?.and_then(|buffers| link.send(buffers)),
            false => self.agree(link.post(round))?.and_then(|all| probe::verify(all, round)).map(|()| Duration::ZERO),
        };
        let there = self.swap(&here)?.map_err(from_there);
        let (sender, receiver) = if sends { (here, there) } else { (there, here) };
        // A receiver that hears nothing cannot tell why, and the sender often can.
        Ok(match receiver {
            Err(fault) if sender.is_ok() || fault.cause != Cause::Silence => Err(fault),
            _ => sender,
        })
    }

    /// Fails on both hosts if it has failed on either.
    fn agree<T>(&self, here: Result<T, Fault>) -> Result<Result<T, Fault>> {
        let there = self.swap(&here.as_ref().map(drop).map_err(Fault::clone))?.map_err(from_there);
        Ok(here.and_then(|value| there.map(|()| value)))
    }

    fn swap<T: Serialize + DeserializeOwned>(&self, ours: &T) -> Result<T> {
        self.channel.send(&Message::Step(serde_json::to_value(ours)?))?;
        self.channel.expect(|message| match message {
            Message::Step(theirs) => serde_json::from_value(theirs).ok(),
            Message::Failed(_) => None,
        })
    }

    fn require(&self, in_range: bool) -> Result<()> {
        if in_range { Ok(()) } else { Err(self.channel.fault("has described rails that cannot be").into()) }
    }
}

fn from_there(fault: Fault) -> Fault {
    Fault::new(fault.cause, format!("on the other host, {}", fault.reason))
}

/// The index of `rail`, which is added if it is new. Devices may share a NIC.
fn place(rails: &mut Vec<Rail>, rail: Rail) -> usize {
    rails.iter().position(|known| known.name == rail.name).unwrap_or_else(|| {
        rails.push(rail);
        rails.len() - 1
    })
}
