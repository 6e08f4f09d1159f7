//! NCCL's protocols: keeping it from those that need bytes to land in order, and noticing ranks that differ.
//!
//! Under LL and LL128 the GPU reads a buffer while it fills. Each rank chooses its protocols by its own variables, and
//! NCCL never compares them: two ranks that choose differently hang, or take flags for data.
//!
//! The variable `NCCL_PROTO` holds back every communicator, and our tuner only those that leave the host. So the variable
//! is set from the start, and taken away only while NCCL is seen to use our tuner.

use std::env;
use std::ffi::CString;

use parking_lot::Mutex;
use slog::Logger;

use super::environment::suggest;
use crate::api::{Condition, Device};
use crate::config::{COLLECTIVES, PROTOCOLS, Rules};
use crate::variables;

const VARIABLE: &str = "NCCL_PROTO";
const SAFE: &str = "simple";
const THRESHOLD: &str = "NCCL_P2P_LL_THRESHOLD";
const THRESHOLD_DEFAULT: i64 = 16384;
/// The bits that the threshold, and the digest of the rules, each have in a condition.
const FIELD: u32 = (1 << 24) - 1;

static RESTRICTION: Mutex<Restriction> = Mutex::new(Restriction { is_needed: false, is_set: false, enforcers: 0 });

struct Restriction {
    is_needed: bool,
    /// It was we who set the variable.
    is_set: bool,
    enforcers: usize,
}

impl Restriction {
    /// Whether the variable says what we set, and not what the program has set since.
    fn is_in_variable(&self) -> bool {
        self.is_set && env::var(VARIABLE).is_ok_and(|value| value == SAFE)
    }
}

/// Whether communicators that leave the host must keep to Simple, by our choice and not the user's.
pub(super) fn is_restricted() -> bool {
    let restriction = RESTRICTION.lock();
    restriction.is_in_variable() || (restriction.is_needed && env::var_os(VARIABLE).is_none())
}

/// A communicator of our tuner's. While there is one NCCL loads no other tuner, so the variable can go.
pub(super) struct Enforcer(());

impl Enforcer {
    pub(super) fn new() -> Self {
        let mut restriction = RESTRICTION.lock();
        if restriction.is_in_variable() {
            variables::replace(VARIABLE, None);
        }
        (restriction.is_set, restriction.enforcers) = (false, restriction.enforcers + 1);
        Self(())
    }
}

impl Drop for Enforcer {
    fn drop(&mut self) {
        let mut restriction = RESTRICTION.lock();
        restriction.enforcers -= 1;
        restriction.is_set =
            restriction.is_needed && restriction.enforcers == 0 && variables::set_default(VARIABLE, SAFE);
    }
}

/// Turns LL and LL128 off unless every device keeps the order that they need, or the user has chosen.
pub(super) fn restrict(devices: &[Device], log: &Logger) {
    // No promise covers the reads that deliver eager messages, which LL128 makes only if it sends from host memory.
    let sends_from_host = number("NCCL_NET_GDR_READ") == Some(0);
    if sends_from_host || !devices.iter().all(|device| device.direct().is_ok_and(|direct| direct.ordered)) {
        let reason = "because the provider does not promise that bytes land in order";
        let mut restriction = RESTRICTION.lock();
        restriction.is_needed = true;
        restriction.is_set |= restriction.enforcers == 0 && suggest(log, VARIABLE, SAFE, reason);
        // The threshold also applies within a host, so it is left alone unless it matters to the network.
        if has_ll_buffers() {
            suggest(log, THRESHOLD, "0", reason);
        }
    }
}

/// Whether send/recv can use LL over the network. It pays no heed to `NCCL_PROTO`.
fn has_ll_buffers() -> bool {
    number("NCCL_ALLOC_P2P_NET_LL_BUFFERS").is_some_and(|value| value != 0)
        || number("NCCL_NET_SHARED_BUFFERS") == Some(0)
}

/// Reads a variable as NCCL does.
pub(super) fn number(name: &str) -> Option<i64> {
    let text = CString::new(env::var(name).ok().filter(|text| !text.is_empty())?).ok()?;
    // SAFETY: the text is a C string, and its end is not asked for.
    Some(unsafe { libc::strtoll(text.as_ptr(), std::ptr::null_mut(), 0) })
}

/// What a rank's variables and rules let NCCL use between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Choice {
    /// For each collective, a bit for each protocol.
    allowed: [u8; COLLECTIVES.len()],
    /// The most bytes for each channel that send/recv moves by LL.
    ll_threshold: u32,
    rules_digest: u32,
}

impl Choice {
    pub(super) fn of_this_process(rules: &Rules) -> Self {
        let threshold = if has_ll_buffers() { number(THRESHOLD).unwrap_or(THRESHOLD_DEFAULT) } else { 0 };
        let allowed = parse(&if is_restricted() { SAFE.into() } else { env::var(VARIABLE).unwrap_or_default() });
        Self { allowed, ll_threshold: threshold.clamp(0, FIELD.into()) as u32, rules_digest: rules.digest() & FIELD }
    }

    /// Holds between two ranks if they have made the same choice.
    pub(super) fn condition(self) -> Condition {
        let allowed = self.allowed.iter().rev().fold(0, |bits, &set| bits << PROTOCOLS.len() | u64::from(set));
        Condition { code: u64::from(self.rules_digest) << 40 | u64::from(self.ll_threshold) << 16 | allowed, explain }
    }

    fn from_code(code: u64) -> Self {
        let allowed = std::array::from_fn(|at| (code >> (at * PROTOCOLS.len())) as u8 & 0b111);
        Self { allowed, ll_threshold: (code >> 16) as u32 & FIELD, rules_digest: (code >> 40) as u32 }
    }

    /// As a value of `NCCL_PROTO`.
    fn protocols(&self) -> String {
        let list = |set: u8| {
            let names = PROTOCOLS.into_iter().enumerate().filter(|(bit, _)| set >> bit & 1 == 1);
            Vec::from_iter(names.map(|(_, name)| name)).join(",")
        };
        let others = COLLECTIVES.into_iter().zip(self.allowed).filter(|&(_, set)| set != self.allowed[0]);
        others.fold(list(self.allowed[0]), |text, (collective, set)| format!("{text};{collective}:{}", list(set)))
    }
}

/// Reads a value such as `LL,Simple;allreduce:^LL`. NCCL itself refuses names that it does not know.
fn parse(text: &str) -> [u8; COLLECTIVES.len()] {
    let mut allowed = [0b111; COLLECTIVES.len()];
    for rule in text.split(';').filter(|rule| !rule.is_empty()) {
        let (only, list) = rule.split_once(':').map_or((None, rule), |(collective, list)| (Some(collective), list));
        let (inverse, list) = list.strip_prefix('^').map_or((0, list), |list| (0b111, list));
        let bit = |name: &str| PROTOCOLS.iter().position(|known| known.eq_ignore_ascii_case(name));
        let set = list.split(',').filter_map(bit).fold(0, |set, bit| set | 1 << bit) ^ inverse;
        for (collective, place) in COLLECTIVES.into_iter().zip(&mut allowed) {
            if only.is_none_or(|name| name.eq_ignore_ascii_case(collective)) {
                *place = set;
            }
        }
    }
    allowed
}

fn explain(ours: u64, theirs: u64) -> String {
    let (ours, theirs) = (Choice::from_code(ours), Choice::from_code(theirs));
    if ours.allowed != theirs.allowed {
        let (ours, theirs) = (ours.protocols(), theirs.protocols());
        return format!(
            "lets NCCL use the protocols {theirs}, and this process {ours}; set NCCL_PROTO=simple on every rank"
        );
    } else if ours.rules_digest != theirs.rules_digest {
        return "has other nccl.rules than this process; give every rank the same".into();
    }
    let (ours, theirs) = (ours.ll_threshold, theirs.ll_threshold);
    format!(
        "lets send/recv use LL for up to {theirs} bytes, and this process for up to {ours}; \
         set {THRESHOLD}=0 on every rank"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_that_mean_the_same_are_equal_and_survive_the_wire() {
        for (text, meaning) in [
            ("", "LL,LL128,Simple"),
            ("SIMPLE", "Simple"),
            ("^ll,LL128", "Simple"),
            ("Simple;allreduce:simple", "Simple"),
            ("LL,Simple;allreduce:^LL", "LL,Simple;AllReduce:LL128,Simple"),
            ("reduce:LL", "LL,LL128,Simple;Reduce:LL"),
        ] {
            let choice = Choice { allowed: parse(text), ll_threshold: FIELD, rules_digest: 0xab_cdef };
            assert_eq!((&*choice.protocols(), Choice::from_code(choice.condition().code)), (meaning, choice));
        }
    }
}
