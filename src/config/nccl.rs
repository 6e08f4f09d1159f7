//! The settings of the NCCL plugin alone, among them a site's rules for its tuner.

use std::fmt;
use std::str::FromStr;

use super::settings::count;
use super::units::{format_size, parse_size};
use super::wording::{closest, echo, list};

/// As NCCL names and numbers them.
pub(crate) const COLLECTIVES: [&str; 5] = ["Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce"];
pub(crate) const PROTOCOLS: [&str; 3] = ["LL", "LL128", "Simple"];
const ALGORITHMS: [&str; 7] = ["Tree", "Ring", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree", "PAT"];

const KEYS: [&str; 8] =
    ["collective", "min_bytes", "max_bytes", "min_ranks", "max_ranks", "algorithm", "protocol", "channels"];
const RULES_MAX: usize = 256;
const BYTES_MAX: usize = 1 << 40;
const RANKS_MAX: usize = 1 << 24;
/// NCCL's own limit.
const CHANNELS_MAX: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct NcclOptions {
    pub(crate) abort_on_error: AbortOnError,
    /// Whether NCCL is offered the RMA and GIN tables.
    pub(crate) rma: bool,
    pub(crate) rules: Rules,
}

impl Default for NcclOptions {
    fn default() -> Self {
        Self { abort_on_error: AbortOnError::Auto, rma: true, rules: Rules::default() }
    }
}

/// When an error in the NCCL plugin ends the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AbortOnError {
    /// Only if NCCL would keep it from the program.
    Auto,
    Always,
    Never,
}

impl AbortOnError {
    pub(super) const NAMES: &[(&str, Self)] = &[
        ("auto", Self::Auto),
        ("true", Self::Always),
        ("false", Self::Never),
        ("yes", Self::Always),
        ("no", Self::Never),
        ("on", Self::Always),
        ("off", Self::Never),
        ("1", Self::Always),
        ("0", Self::Never),
    ];
}

/// What some collectives are to use. A part that is absent means any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rule {
    collective: Option<usize>,
    /// The least and the most, both included.
    bytes: [Option<usize>; 2],
    ranks: [Option<usize>; 2],
    pub(crate) algorithm: Option<usize>,
    pub(crate) protocol: Option<usize>,
    pub(crate) channels: Option<usize>,
}

impl Rule {
    pub(crate) fn covers(&self, collective: usize, bytes: usize, ranks: usize) -> bool {
        let has =
            |[least, most]: [Option<usize>; 2], it| (least.unwrap_or(0)..=most.unwrap_or(usize::MAX)).contains(&it);
        self.is_for(collective) && has(self.bytes, bytes) && has(self.ranks, ranks)
    }

    pub(crate) fn is_for(&self, collective: usize) -> bool {
        self.collective.is_none_or(|own| own == collective)
    }

    pub(crate) fn allows(&self, algorithm: usize, protocol: usize) -> bool {
        self.algorithm.is_none_or(|own| own == algorithm) && self.protocol.is_none_or(|own| own == protocol)
    }

    pub(super) fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        let (text, size) = (text.trim(), |text| parse_size(text, 0..=BYTES_MAX));
        let (place, value) = match key {
            "collective" => (&mut self.collective, number_of(text, &COLLECTIVES)),
            "min_bytes" => (&mut self.bytes[0], size(text)),
            "max_bytes" => (&mut self.bytes[1], size(text)),
            "min_ranks" => (&mut self.ranks[0], count(text, RANKS_MAX)),
            "max_ranks" => (&mut self.ranks[1], count(text, RANKS_MAX)),
            "algorithm" => (&mut self.algorithm, number_of(text, &ALGORITHMS)),
            "protocol" => (&mut self.protocol, number_of(text, &PROTOCOLS)),
            "channels" => (&mut self.channels, count(text, CHANNELS_MAX)),
            _ => {
                let guess = closest(key, KEYS.map(|key| (key, key)));
                let guess = guess.map_or(String::new(), |meant| format!(" did you mean `{meant}`?"));
                return Err(format!("unknown key {} in a rule;{guess} valid keys: {}", echo(key), list(KEYS)));
            }
        };
        let value = value.map_err(|expected| format!("invalid value {} for a rule's {key}; {expected}", echo(text)))?;
        place.replace(value).map_or(Ok(()), |_| Err(format!("a rule has {key} twice")))
    }

    /// Refuses one that could never do anything.
    pub(super) fn checked(self) -> Result<Self, String> {
        for (what, range) in [("bytes", self.bytes), ("ranks", self.ranks)] {
            if matches!(range, [Some(least), Some(most)] if least > most) {
                return Err(format!("a rule's min_{what} must not exceed its max_{what}"));
            }
        }
        let acts = self.algorithm.or(self.protocol).or(self.channels).is_some();
        acts.then_some(self).ok_or_else(|| "a rule needs an algorithm, a protocol or channels".into())
    }
}

/// Case does not matter, nor the `_` of nccl-tests' `all_reduce`.
fn number_of(text: &str, names: &[&str]) -> Result<usize, String> {
    let number = names.iter().position(|name| name.eq_ignore_ascii_case(&text.replace(['_', '-'], "")));
    number.ok_or_else(|| format!("expected one of {}", names.join(", ")))
}

/// As in a variable: `key=value`, with commas between.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = |number: Option<usize>, names: &[&str]| number.map(|number| names[number].to_owned());
        let ([min_bytes, max_bytes], [min_ranks, max_ranks, channels]) = (
            self.bytes.map(|bytes| bytes.map(format_size)),
            [self.ranks[0], self.ranks[1], self.channels].map(|count| count.map(|count| count.to_string())),
        );
        let (collective, algorithm, protocol) = (
            named(self.collective, &COLLECTIVES),
            named(self.algorithm, &ALGORITHMS),
            named(self.protocol, &PROTOCOLS),
        );
        let values = [collective, min_bytes, max_bytes, min_ranks, max_ranks, algorithm, protocol, channels];
        let parts = KEYS.into_iter().zip(values).filter_map(|(key, value)| Some(format!("{key}={}", value?)));
        f.write_str(&Vec::from_iter(parts).join(","))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rules(pub(crate) Vec<Rule>);

impl Rules {
    /// The same for rules that mean the same, however they were written.
    pub(crate) fn digest(&self) -> u32 {
        crc32fast::hash(self.to_string().as_bytes())
    }
}

impl FromStr for Rules {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rule = |text: &str| {
            let mut rule = Rule::default();
            for part in text.split(',').filter(|part| !part.trim().is_empty()) {
                let (key, value) = part.split_once('=').ok_or(
                    "expected none, or rules with `;` between, such as `collective=AllReduce,max_bytes=1MiB,algorithm=Tree`",
                )?;
                rule.set(key.trim(), value)?;
            }
            rule.checked()
        };
        let texts = text.split(';').filter(|rule| !rule.trim().is_empty() && !text.eq_ignore_ascii_case("none"));
        let rules = texts.map(rule).collect::<Result<Vec<_>, _>>()?;
        (rules.len() <= RULES_MAX)
            .then_some(Self(rules))
            .ok_or_else(|| format!("there may be at most {RULES_MAX} rules"))
    }
}

impl fmt::Display for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules = Vec::from_iter(self.0.iter().map(Rule::to_string));
        f.write_str(&if rules.is_empty() { "none".into() } else { rules.join("; ") })
    }
}

#[cfg(test)]
mod tests {
    use crate::Config;

    fn read(text: &str) -> Result<String, String> {
        let config = Config::from_toml(text, "site.toml");
        config.map(|config| config.nccl.rules.to_string()).map_err(|error| error.to_string())
    }

    #[test]
    fn every_way_to_write_rules_means_the_same() {
        let meaning = "collective=AllReduce,max_bytes=64KiB,algorithm=Tree; min_ranks=16,channels=4";
        for text in [
            "[[nccl.rules]]\ncollective = 'all_reduce'\nmax_bytes = 65536\nalgorithm = 'tree'\n\n\
             [[nccl.rules]]\nchannels = 4\nmin_ranks = '16'\n[nccl]\nrma = true",
            "[nccl]\nrules = [\n{ algorithm = 'TREE', max_bytes = '64 kb', collective = 'allreduce' },\n\
             { min_ranks = 16, channels = 4 },\n]",
            "nccl.rules = ' collective = allreduce, max_bytes=64K,algorithm=Tree,;min_ranks=16,channels=4; '",
            &format!("nccl.rules = '{meaning}'"),
        ] {
            assert_eq!(read(text).as_deref(), Ok(meaning), "{text}");
        }
        assert_eq!(
            [read("nccl.rules = []"), read("[nccl.rules]\nchannels = 2")],
            [Ok("none".into()), Ok("channels=2".into())]
        );
    }

    #[test]
    fn a_wrong_rule_is_refused_with_its_line() {
        for (body, line, cause) in [
            ("channels = 2\nalgorythm = 'ring'", 5, "did you mean `algorithm`?"),
            ("collective = 'alltoall'", 4, "expected one of Broadcast, Reduce"),
            ("channels = 65", 4, "from 1 to 64"),
            ("protocol = ['LL', 'Simple']", 4, "a single value"),
            ("protocol = 'LL,channels=2'", 4, "expected one of LL"),
            ("min_bytes = '2M'\nmax_bytes = '1M'\nchannels = 2", 3, "must not exceed"),
            ("max_ranks = 8", 3, "needs an algorithm"),
            ("", 3, "needs an algorithm"),
        ] {
            let error = read(&format!("[[nccl.rules]]\nchannels = 1\n[[nccl.rules]]\n{body}")).unwrap_err();
            assert!(error.starts_with(&format!("site.toml:{line}: ")) && error.contains(cause), "{error}");
        }
        assert!(read(&"[[nccl.rules]]\nchannels = 1\n".repeat(257)).unwrap_err().contains("at most 256 rules"));
    }
}
