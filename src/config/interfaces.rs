//! Which network interfaces may become rails, in the notation of `NCCL_SOCKET_IFNAME`.

use std::fmt;
use std::str::FromStr;

const NAMES_MAX: usize = 256;
const NAME_LEN_MAX: usize = 64;

/// A filter on interface names. The default admits everything and leaves the choice to discovery.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Interfaces {
    exclude: bool,
    exact: bool,
    names: Vec<String>,
}

impl Interfaces {
    /// Whether the user has expressed no wish.
    pub(crate) fn is_default(&self) -> bool {
        self.names.is_empty()
    }

    /// Whether the user asked for this interface, as opposed to merely not excluding it.
    pub(crate) fn names_explicitly(&self, name: &str) -> bool {
        !self.exclude && self.lists(name)
    }

    /// Whether this interface may be used.
    pub(crate) fn admits(&self, name: &str) -> bool {
        self.is_default() || self.lists(name) != self.exclude
    }

    /// What the user asked for that none of `present` answers to.
    pub(crate) fn unmatched(&self, present: &[&str]) -> impl Iterator<Item = &String> {
        self.names.iter().filter(|listed| !self.exclude && !present.iter().any(|name| self.means(listed, name)))
    }

    fn lists(&self, name: &str) -> bool {
        self.names.iter().any(|listed| self.means(listed, name))
    }

    fn means(&self, listed: &str, name: &str) -> bool {
        if self.exact { listed == name } else { is_prefix(listed, name) }
    }
}

/// A prefix never stops in the middle of a number, so `eth1` does not pick `eth10`. `lo` is the one common full name
/// that has no number.
fn is_prefix(prefix: &str, name: &str) -> bool {
    let digit = |c: char| c.is_ascii_digit();
    let Some(rest) = name.strip_prefix(prefix) else { return false };
    if prefix == "lo" { rest.is_empty() } else { !(prefix.ends_with(digit) && rest.starts_with(digit)) }
}

/// Splits `^=name` into whether it excludes, whether it is exact, and the name.
fn split_marks(word: &str) -> (bool, bool, &str) {
    let name = word.trim_start_matches(['^', '=']);
    let marks = &word[..word.len() - name.len()];
    (marks.contains('^'), marks.contains('='), name)
}

impl FromStr for Interfaces {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("auto") {
            return Ok(Self::default());
        }
        let (exclude, exact, list) = split_marks(text);
        let mut names = Vec::new();
        for word in list.split(|c: char| c == ',' || c == ';' || c.is_whitespace()).filter(|word| !word.is_empty()) {
            // `^docker,^lo` can mean only one thing, but `eth,^eth1` is not something that this notation can say.
            let (excluded, exactly, name) = split_marks(word);
            if (excluded && !exclude) || (exactly && !exact) {
                return Err("`^` and `=` apply to the whole list, so they go before the first name".into());
            }
            if name.contains(['*', '?']) {
                return Err("there are no wildcards; a name is a prefix, so `eth` picks eth0 and eth1".into());
            }
            let fits = |c: char| c.is_ascii_alphanumeric() || "-_.:@+".contains(c);
            if name.is_empty() || name.len() > NAME_LEN_MAX || !name.chars().all(fits) {
                return Err(EXPECTED.into());
            }
            if names.len() == NAMES_MAX {
                return Err(format!("the list may hold at most {NAMES_MAX} names"));
            }
            names.push(name.to_owned());
        }
        if names.is_empty() {
            return Err(EXPECTED.into());
        }
        Ok(Self { exclude, exact, names })
    }
}

const EXPECTED: &str = "expected auto, or interface names such as `eth0,eth1`, `^docker` or `=ib0`";

impl fmt::Display for Interfaces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_default() {
            return f.write_str("auto");
        }
        let list = self.names.join(",");
        // An interface that is really called `auto` must not read back as the default.
        let comma = if list.eq_ignore_ascii_case("auto") { "," } else { "" };
        write!(f, "{}{}{list}{comma}", if self.exclude { "^" } else { "" }, if self.exact { "=" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: [&str; 9] = ["lo", "lowpan0", "docker0", "eth0", "eth1", "eth10", "enP2p1s0", "mlx5_0", "mlx5_1"];

    fn picked(text: &str) -> Vec<&'static str> {
        let filter: Interfaces = text.parse().unwrap();
        assert_eq!(filter.to_string().parse(), Ok(filter.clone()));
        HOST.into_iter().filter(|name| filter.admits(name)).collect()
    }

    #[test]
    fn names_are_prefixes() {
        assert_eq!(picked("eth"), ["eth0", "eth1", "eth10"]);
        assert_eq!(picked("mlx5"), ["mlx5_0", "mlx5_1"]);
    }

    #[test]
    fn a_full_name_does_not_pick_a_longer_one() {
        assert_eq!(picked("eth1"), ["eth1"]);
        assert_eq!(picked("lo"), ["lo"]);
        assert!(picked("^eth1").contains(&"eth10"));
    }

    #[test]
    fn leading_marks_apply_to_the_whole_list() {
        assert_eq!(picked("=eth,eth0"), ["eth0"]);
        for text in ["^lo,docker,e,m", "^lo,^docker,^e,^m", "^ lo docker e m"] {
            assert_eq!(picked(text), ["lowpan0"]);
        }
        assert_eq!(picked("^=eth,eth0").len(), HOST.len() - 1);
    }

    #[test]
    fn commas_and_spaces_both_separate() {
        for text in ["eth0,eth1", "eth0 eth1", "eth0, eth1,", "eth0;eth1"] {
            assert_eq!(picked(text), ["eth0", "eth1"]);
        }
    }

    #[test]
    fn names_keep_their_case() {
        assert_eq!(picked("enP2"), ["enP2p1s0"]);
        assert!(picked("enp2").is_empty());
    }

    #[test]
    fn only_a_positive_list_names_an_interface_explicitly() {
        let names = |text: &str| text.parse::<Interfaces>().unwrap().names_explicitly("docker0");
        assert!(names("docker"));
        assert!(!names("AUTO") && !names("^eth") && !names("^docker") && !names("eth"));
        assert_eq!(picked("auto"), HOST);
        assert!(picked("auto,").is_empty());
    }

    #[test]
    fn lists_that_cannot_mean_what_they_say_are_refused() {
        for text in ["", "eth,^eth1", "eth,=ib0", "eth*", "^", ",", "10.0.0.0/8", &"a,".repeat(NAMES_MAX + 1)] {
            assert!(text.parse::<Interfaces>().is_err(), "{text}");
        }
    }
}
