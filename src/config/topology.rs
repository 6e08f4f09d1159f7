//! The settings that overrule how NICs are grouped into devices.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::wire::RAILS_MAX;

/// The size of NCCL's own device tables.
const GROUPS_MAX: usize = 128;
const NAME_LEN_MAX: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TopologyOptions {
    pub(crate) groups: Groups,
    /// Each device's list of NICs is cut, or repeated, to this length.
    pub(crate) rails: Option<usize>,
    /// How many times each device is listed.
    pub(crate) copies: usize,
    /// In place of the provider's typical figure.
    pub(crate) latency: Option<Duration>,
}

impl Default for TopologyOptions {
    fn default() -> Self {
        Self { groups: Groups::default(), rails: None, copies: 1, latency: None }
    }
}

/// The NICs of each device, by name or PCI address. Empty leaves the choice to the PCI tree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Groups(pub(crate) Vec<Vec<String>>);

const EXPECTED: &str = "expected auto, or devices with commas between, each with `+` between its NICs, such as \
                        `eth0+eth1,eth2+eth3`";

impl FromStr for Groups {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("auto") {
            return Ok(Self::default());
        }
        // Semicolons and spaces are refused, since other tools give them either meaning.
        let name = |word: &str| {
            let word = word.trim();
            let fits = |c: char| c.is_ascii_alphanumeric() || "-_.:@".contains(c);
            let good = (1..=NAME_LEN_MAX).contains(&word.len()) && word.chars().all(fits);
            if good && !word.eq_ignore_ascii_case("auto") { Ok(word.to_owned()) } else { Err(EXPECTED) }
        };
        let groups = text.strip_suffix(',').unwrap_or(text).split(',');
        let groups: Vec<Vec<_>> = groups.map(|group| group.split('+').map(name).collect()).collect::<Result<_, _>>()?;
        if groups.len() > GROUPS_MAX || groups.iter().any(|group| group.len() > RAILS_MAX) {
            return Err(format!("there may be at most {GROUPS_MAX} devices, of at most {RAILS_MAX} NICs each"));
        }
        Ok(Self(groups))
    }
}

impl fmt::Display for Groups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("auto");
        }
        f.write_str(&self.0.iter().map(|group| group.join("+")).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use crate::Config;

    fn read(value: &str) -> Result<String, String> {
        let config = Config::from_toml(&format!("topology.groups = {value}"), "site.toml");
        config.map(|config| config.topology.groups.to_string()).map_err(|error| error.to_string())
    }

    #[test]
    fn every_way_to_write_groups_means_the_same() {
        for value in ["'a+b,c'", "' a + b, c,'", "['a+b', 'c']", "[['a', 'b'], ['c']]", "[['a', 'b'], 'c']"] {
            assert_eq!(read(value).as_deref(), Ok("a+b,c"), "{value}");
        }
    }

    #[test]
    fn groups_that_could_mean_two_things_are_refused() {
        for value in ["'a,b;c,d'", "'a b'", "['a,b', 'c,d']", "[['a,b']]", "'a+'", "[[]]", "[]", "'auto,a'", "[[1]]"] {
            assert!(read(value).unwrap_err().contains("topology.groups"), "{value}");
        }
        assert!(read(&format!("'{}a'", "a+".repeat(8))).unwrap_err().contains("at most 8 NICs"));
    }
}
