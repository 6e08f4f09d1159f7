//! NCCL's tuner, versions 2 to 6. It keeps communicators that leave the host from unsafe protocols, and applies the
//! site's rules. It has no opinion of its own.
//!
//! Ranks that answer differently hang, so an answer depends only on what is the same on all of them.

mod neighbours;
mod table;

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use slog::{Logger, info};

pub use self::table::{TUNER_V2, TUNER_V3, TUNER_V4, TUNER_V5, TUNER_V6, TunerTable};

use self::neighbours::Claim;
use super::environment::suggest;
use super::lifecycle::Plugin;
use super::logger::LOG;
use super::protocols::{self, Enforcer};
use super::status::{Failure, Outcome};
use crate::config::{PROTOCOLS, Rule, Rules};

const ALL_GATHER: c_int = 2;
const ALL_REDUCE: c_int = 4;
const TREE: usize = 0;
const RING: usize = 1;
const SIMPLE: usize = 2;
const FUSES_BROADCASTS: &str = "NCCL_ALLGATHERV_ENABLE";
/// A cost that NCCL never chooses. It marks pairs that are unavailable with -1, but 2.32 would take ours for the cheapest.
const FORBIDDEN: f32 = f32::INFINITY;

/// What NCCL holds as the tuner's context, one for each communicator.
struct Tuner {
    ranks: usize,
    only_simple: bool,
    /// The user has overruled [`prepare`].
    fuses_broadcasts: bool,
    rules: &'static [Rule],
    /// Rules wait for the first collective to make its connections, over which hosts compare them. Ranks that chose
    /// different algorithms would wait for each other before they had any.
    are_rules_compared: AtomicBool,
    _enforcer: Option<Enforcer>,
    _claim: Option<Claim>,
}

impl Tuner {
    /// NCCL gives a `comm_id` from the version in which it starts the tuner before it reads `NCCL_PROTO`.
    fn new(comm_id: Option<u64>, ranks: usize, hosts: usize) -> Outcome<Self> {
        // Without our network the hosts have no way to compare rules.
        let rules = Plugin::get().ok().filter(|plugin| plugin.is_in_use()).map(|plugin| &plugin.config.nccl.rules);
        let claim = comm_id.zip(rules).map(|(comm_id, rules)| Claim::new(comm_id, rules.digest())).transpose()?;
        let enforcer = comm_id.map(|_| Enforcer::new());
        let (only_simple, rules) = (hosts > 1 && protocols::is_restricted(), rules.map_or(&[][..], |rules| &rules.0));
        let protocols = if only_simple { "only Simple" } else { "what NCCL allows" };
        info!(LOG, "tuner: {ranks} ranks on {hosts} hosts use {protocols}, with {} rules", rules.len());
        let are_rules_compared = AtomicBool::new(hosts == 1);
        let fuses_broadcasts = protocols::number(FUSES_BROADCASTS) != Some(0);
        Ok(Self { ranks, only_simple, fuses_broadcasts, rules, are_rules_compared, _enforcer: enforcer, _claim: claim })
    }

    /// Those that cover a collective, in the order of the file.
    fn rules_for(&self, collective: c_int, bytes: usize) -> impl Iterator<Item = &Rule> {
        let rules = if self.are_rules_compared.load(Ordering::Relaxed) { self.rules } else { &[] };
        rules.iter().filter(move |rule| rule.covers(collective as usize, bytes, self.ranks))
    }

    fn note_connected(&self) {
        self.are_rules_compared.store(true, Ordering::Relaxed);
    }

    /// For the protocol that NCCL has chosen. A release that reads costs in a new way must not move wrong data.
    fn check(&self, protocol: c_int) -> Outcome {
        let ignored = "NCCL has chosen LL or LL128 against the tuner, and they are unsafe here; set NCCL_PROTO=simple";
        if self.only_simple && protocol != SIMPLE as c_int { Err(Failure::usage(ignored)) } else { Ok(()) }
    }

    /// `costs` has a row for each algorithm. Returns the number of channels, if a rule sets that.
    ///
    /// The first rule that leaves NCCL a choice applies. Within what it allows, NCCL still takes the cheapest.
    fn tune(&self, collective: c_int, bytes: usize, costs: &mut [f32], protocols: usize) -> Option<usize> {
        let keep = |costs: &mut [f32], is_kept: &dyn Fn(usize, usize) -> bool| {
            let others = costs.iter_mut().enumerate().filter(|(at, _)| !is_kept(at / protocols, at % protocols));
            others.filter(|(_, cost)| is_available(**cost)).for_each(|(_, cost)| *cost = FORBIDDEN);
        };
        if self.only_simple {
            keep(costs, &|_, protocol| protocol == SIMPLE);
        }
        let is_open = |rule: &Rule, at: usize| is_available(costs[at]) && rule.allows(at / protocols, at % protocols);
        let rule = self.rules_for(collective, bytes).find(|rule| (0..costs.len()).any(|at| is_open(rule, at)))?;
        keep(costs, &|algorithm, protocol| rule.allows(algorithm, protocol));
        rule.channels.filter(|_| collective != ALL_GATHER || !self.fuses_broadcasts)
    }

    /// Version 2 can only force an algorithm together with a protocol, and does not say which pairs it offers.
    fn choose(&self, collective: c_int, bytes: usize) -> Option<&Rule> {
        self.rules_for(collective, bytes).find(|rule| match (rule.algorithm, rule.protocol) {
            (None, None) | (Some(RING), Some(SIMPLE)) => true,
            (Some(TREE), Some(SIMPLE)) => collective == ALL_REDUCE,
            _ => false,
        })
    }
}

/// Keeps NCCL from running a group of broadcasts as one all-gather, if a rule could give that its channels. It would use
/// them all, even if the communicator has fewer.
pub(super) fn prepare(rules: &Rules, log: &Logger) {
    if rules.0.iter().any(|rule| rule.channels.is_some() && rule.is_for(ALL_GATHER as usize)) {
        suggest(log, FUSES_BROADCASTS, "0", "because a rule sets the channels of AllGather");
    }
}

fn is_available(cost: f32) -> bool {
    (0.0..FORBIDDEN).contains(&cost)
}

const _: () = assert!(PROTOCOLS.len() == SIMPLE + 1);

#[cfg(test)]
mod tests {
    use super::*;

    fn tuner(rules: &str, only_simple: bool) -> Tuner {
        let (rules, are_rules_compared) = (rules.parse::<Rules>().unwrap().0.leak(), AtomicBool::new(true));
        Tuner {
            ranks: 16,
            only_simple,
            fuses_broadcasts: true,
            rules,
            are_rules_compared,
            _enforcer: None,
            _claim: None,
        }
    }

    /// The costs of Tree and Ring afterwards, and the channels. NCCL offers all but Ring with LL128.
    fn tune(rules: &str, only_simple: bool, bytes: usize) -> (Vec<usize>, Option<usize>) {
        let mut costs = [1.0, 2.0, 3.0, 4.0, -1.0, 6.0];
        let channels = tuner(rules, only_simple).tune(ALL_REDUCE, bytes, &mut costs, 3);
        assert!(
            costs.iter().enumerate().all(|(at, &cost)| (cost < 0.0) == (at == 4)),
            "only NCCL's own may be negative"
        );
        (costs.iter().filter(|&&cost| is_available(cost)).map(|&cost| cost as usize).collect(), channels)
    }

    #[test]
    fn with_no_rule_only_unsafe_protocols_are_taken_away() {
        assert_eq!([false, true].map(|safe| tune("none", safe, 8).0), [vec![1, 2, 3, 4, 6], vec![3, 6]]);
    }

    #[test]
    fn the_first_rule_that_covers_a_collective_applies() {
        let rules = "collective=broadcast,channels=1; max_ranks=15,channels=2; max_bytes=1K,algorithm=ring,channels=3; \
                     min_ranks=16,protocol=LL";
        assert_eq!([1024, 1025].map(|bytes| tune(rules, false, bytes)), [(vec![4, 6], Some(3)), (vec![1, 4], None)]);
    }

    #[test]
    fn an_unsafe_protocol_that_nccl_takes_all_the_same_is_an_error() {
        assert_eq!([0, 1, 2].map(|protocol| tuner("none", true).check(protocol).is_ok()), [false, false, true]);
        assert!(tuner("none", false).check(0).is_ok());
    }

    #[test]
    fn version_2_gets_only_rules_that_it_can_force() {
        let rules = "algorithm=tree; algorithm=ring,protocol=LL128; algorithm=nvls,protocol=simple; \
                     algorithm=tree,protocol=simple; algorithm=ring,protocol=simple";
        let chosen = [ALL_REDUCE, ALL_GATHER].map(|it| tuner(rules, false).choose(it, 8).unwrap().to_string());
        assert_eq!(chosen, ["algorithm=Tree,protocol=Simple", "algorithm=Ring,protocol=Simple"]);
    }

    #[test]
    fn channels_are_kept_from_what_may_be_a_group_of_broadcasts() {
        let channels = [ALL_REDUCE, ALL_GATHER].map(|it| tuner("channels=64", false).tune(it, 8, &mut [1.0; 3], 3));
        assert_eq!(channels, [Some(64), None]);
    }

    #[test]
    fn a_rule_never_revives_what_is_unsafe_or_unavailable() {
        let rules = "algorithm=ring,protocol=LL128,channels=1; algorithm=pat; protocol=LL,channels=2";
        assert_eq!([false, true].map(|safe| tune(rules, safe, 8)), [(vec![1, 4], Some(2)), (vec![3, 6], None)]);
    }
}
