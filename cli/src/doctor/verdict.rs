//! What the measured paths say about the network.

use std::collections::BTreeSet;

use multirail::RailInfo;
use serde::{Deserialize, Serialize};

use super::finding::{Check, Finding, Level, short};
use super::host::nic;
use super::probe::{Cause, Fault};

/// A path is slow below this share of the best one that has the same link speed.
const SHARE_OF_BEST: f64 = 0.5;
/// One connection and one thread fall well short of a fast link, so only a far lower share of that means something.
const SHARE_OF_LINK: f64 = 0.1;
const ON_SLOWNESS: &str =
    "look for errors (`ip -s link`), a rate limit (`tc qdisc`), a narrow PCIe link (`lspci -vv`) or other load";

#[derive(Serialize, Deserialize)]
pub(super) struct Rail {
    pub(super) name: String,
    address: String,
    speed_mbps: u64,
}

impl From<&RailInfo> for Rail {
    fn from(rail: &RailInfo) -> Self {
        Self { name: nic(rail).into(), address: rail.address.clone(), speed_mbps: rail.speed_mbps }
    }
}

impl Rail {
    /// For one that another host has described.
    pub(super) fn harmless(self) -> Self {
        Self { name: short(&self.name), address: short(&self.address), ..self }
    }
}

impl std::fmt::Display for Rail {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.address.as_str() {
            "" => f.write_str(&self.name),
            address => write!(f, "{} ({address})", self.name),
        }
    }
}

/// The test of one path.
pub(super) struct Trial<'a> {
    pub(super) local: &'a Rail,
    pub(super) remote: &'a Rail,
    /// A job uses it only once another path has failed.
    pub(super) standby: bool,
    /// Out and in.
    pub(super) gbps: Result<[f64; 2], Fault>,
}

impl Trial<'_> {
    fn link_mbps(&self) -> u64 {
        self.local.speed_mbps.min(self.remote.speed_mbps)
    }

    /// In the slower direction.
    fn rate(&self) -> Option<f64> {
        self.gbps.as_ref().ok().map(|[out, back]| out.min(*back))
    }
}

/// A row of the result.
#[derive(Serialize, Deserialize)]
pub(super) struct Path {
    pub(super) local: String,
    pub(super) remote: String,
    pub(super) standby: bool,
    pub(super) state: State,
    pub(super) send_gbps: Option<f64>,
    pub(super) receive_gbps: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    Ok,
    Slow,
    Dead,
}

/// `rails` are this host's and those of the other, which is called `host`.
pub(super) fn judge(trials: &[Trial<'_>], rails: [&[Rail]; 2], host: &str) -> (Vec<Path>, Vec<Finding>) {
    let (mut paths, mut findings) = (Vec::new(), Vec::new());
    for trial in trials {
        let (state, finding) = judge_one(trial, trials, host);
        let [send_gbps, receive_gbps] = trial.gbps.as_ref().map_or([None; 2], |gbps| gbps.map(Some));
        let (local, remote) = (trial.local.name.clone(), trial.remote.name.clone());
        paths.push(Path { local, remote, standby: trial.standby, state, send_gbps, receive_gbps });
        findings.extend(finding);
    }
    findings.extend(judge_links(trials, host));
    for (side, (owner, other)) in [("this host", host), (host, "this host")].into_iter().enumerate() {
        let is_used = |rail: &&Rail| trials.iter().any(|trial| [trial.local, trial.remote][side].name == rail.name);
        findings.extend(rails[side].iter().filter(|rail| !is_used(rail)).map(|rail| {
            Check::Path.warning(
                format!("{rail} of {owner} would carry nothing: {other} has no rail to pair it with"),
                "if both hosts should have that rail, look on the one that lacks it for a link that is down or left out",
            )
        }));
    }
    let good = paths.iter().filter(|path| path.state != State::Dead).count();
    if good > 0 {
        findings.insert(
            0,
            Check::Path
                .ok(format!("{good} of {} to {host} carried data both ways, and every byte was right", paths.len())),
        );
    }
    (paths, findings)
}

fn judge_one(trial: &Trial<'_>, all: &[Trial<'_>], host: &str) -> (State, Option<Finding>) {
    let name = format!("{} to {} of {host}", trial.local, trial.remote);
    let rate = match &trial.gbps {
        Ok(_) => trial.rate().unwrap_or_default(),
        Err(fault) => return (State::Dead, Some(dead(&name, trial.standby, fault))),
    };
    let best = best_rate(all, trial.link_mbps()).unwrap_or(rate);
    if rate >= best * SHARE_OF_BEST {
        return (State::Ok, None);
    }
    // The scheduler gives a slow path a share to match, so it holds no job back by more than its own loss.
    let message = format!("{name} is slow: it carries {rate:.2} Gbit/s, where the best path like it carries {best:.2}");
    (State::Slow, Some(Check::Path.warning(message, ON_SLOWNESS)))
}

fn best_rate(trials: &[Trial<'_>], link_mbps: u64) -> Option<f64> {
    trials.iter().filter(|trial| trial.link_mbps() == link_mbps).filter_map(Trial::rate).reduce(f64::max)
}

/// Finds paths that are all slow alike.
fn judge_links(trials: &[Trial<'_>], host: &str) -> Vec<Finding> {
    let judge = |link_mbps| {
        let link = link_mbps as f64 / 1e3;
        let best = best_rate(trials, link_mbps).filter(|&best| best < link * SHARE_OF_LINK)?;
        let message = format!("on links of {link} Gbit/s, the best path to {host} carries only {best:.2}");
        Some(Check::Path.warning(message, ON_SLOWNESS))
    };
    BTreeSet::from_iter(trials.iter().map(Trial::link_mbps)).into_iter().filter_map(judge).collect()
}

fn dead(name: &str, standby: bool, fault: &Fault) -> Finding {
    let (level, on_silence) = match standby && fault.cause == Cause::Silence {
        true => (Level::Warning, "only fail-over would use it; this is to be expected if each rail has its own switch"),
        false => (
            Level::Failure,
            "check the cable, switch port, routes, MTU and firewall, or leave the rail out with MULTIRAIL_INTERFACES",
        ),
    };
    Check::Path.finding(level, format!("{name} is dead: {}", fault.reason), fault.advice(on_silence))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A path's link speed in Gbit/s, whether it stands by, and what it gave.
    type Tested = (u64, bool, Result<[f64; 2], Cause>);

    fn judged(paths: &[Tested]) -> (Vec<State>, Vec<Level>) {
        let rail = |(at, path): (usize, &Tested)| Rail {
            name: at.to_string(),
            address: String::new(),
            speed_mbps: path.0 * 1000,
        };
        let rails: Vec<_> = paths.iter().enumerate().map(rail).collect();
        let trials = paths.iter().zip(&rails).map(|(&(_, standby, gbps), rail)| Trial {
            local: rail,
            remote: rail,
            standby,
            gbps: gbps.map_err(|cause| Fault::new(cause, "")),
        });
        let (paths, findings) = judge(&trials.collect::<Vec<_>>(), [&rails, &rails], "there");
        let levels = findings.iter().map(|finding| finding.level).filter(|&level| level != Level::Ok);
        (paths.iter().map(|path| path.state).collect(), levels.collect())
    }

    #[test]
    fn a_path_is_slow_beside_its_like_in_either_direction_and_links_that_are_all_slow_are_warned_of() {
        let paths = [(100, [40.0, 41.0]), (100, [30.0, 35.0]), (100, [40.0, 15.0]), (10, [9.0, 9.0]), (25, [2.0, 2.0])];
        let (states, levels) = judged(&paths.map(|(link, gbps)| (link, false, Ok(gbps))));
        assert_eq!(states, [State::Ok, State::Ok, State::Slow, State::Ok, State::Ok]);
        assert_eq!(levels, [Level::Warning; 2]);
    }

    #[test]
    fn a_dead_path_is_a_failure_unless_it_only_stands_by_and_is_only_silent() {
        let paths = [(false, Cause::Silence), (true, Cause::Silence), (true, Cause::WrongData)];
        let (states, levels) = judged(&paths.map(|(standby, cause)| (10, standby, Err(cause))));
        assert_eq!((states, levels), (vec![State::Dead; 3], vec![Level::Failure, Level::Warning, Level::Failure]));
    }
}
