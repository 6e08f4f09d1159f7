//! Sizes and durations as people write them. The command line reads its options with the same rules.

use std::ops::RangeInclusive;
use std::time::Duration;

/// Each unit's printed name, its other spellings and its worth, smallest first.
type Units = [(&'static str, &'static [&'static str], u64)];

/// `K` and `KB` are binary too, as they are for NCCL's tools and for memory in general.
const BYTES: &Units = &[
    ("B", &["", "byte", "bytes"], 1),
    ("KiB", &["k", "kb", "ki"], 1 << 10),
    ("MiB", &["m", "mb", "mi"], 1 << 20),
    ("GiB", &["g", "gb", "gi"], 1 << 30),
    ("TiB", &["t", "tb", "ti"], 1 << 40),
];

const MICROSECONDS: &Units = &[
    ("us", &["\u{b5}s", "\u{3bc}s", "usec"], 1),
    ("ms", &["msec", "millisecond", "milliseconds"], 1_000),
    ("s", &["", "sec", "secs", "second", "seconds"], 1_000_000),
    ("min", &["m", "mins", "minute", "minutes"], 60_000_000),
    ("h", &["hr", "hour", "hours"], 3_600_000_000),
];

/// Reads `128K`, `128 KiB`, `1.5M` or `131072`. The error says what was expected.
pub fn parse_size(text: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    // A fraction of a byte is more likely a thousands separator, as in `1.024`, than something to round.
    let fractional = |unit| unit == 1 && text.contains('.');
    let bytes = quantity(text, BYTES).filter(|&(_, unit)| !fractional(unit)).map(|(bytes, _)| bytes as usize);
    bytes.filter(|bytes| range.contains(bytes)).ok_or_else(|| {
        let (least, most) = (format_size(*range.start()), format_size(*range.end()));
        format!("expected a size from {least} to {most}, in bytes or with a unit (K, KiB, M, MiB, G, GiB)")
    })
}

/// Reads `500ms`, `2 s`, `1.5min` or a bare number of seconds. The error says what was expected.
pub fn parse_duration(text: &str, range: RangeInclusive<Duration>) -> Result<Duration, String> {
    let duration = quantity(text, MICROSECONDS).map(|(micros, _)| Duration::from_micros(micros as u64));
    duration.filter(|duration| range.contains(duration)).ok_or_else(|| {
        let (least, most) = (format_duration(*range.start()), format_duration(*range.end()));
        format!("expected a duration from {least} to {most}, in seconds or with a unit (ms, s, min, h)")
    })
}

/// The size in the largest unit that loses nothing.
pub fn format_size(bytes: usize) -> String {
    in_largest_unit(bytes as u64, BYTES)
}

/// The duration in the largest unit that loses no microsecond.
pub fn format_duration(duration: Duration) -> String {
    let micros = u64::try_from(duration.as_micros()).unwrap_or(u64::MAX);
    match duration.as_secs() {
        _ if micros == 0 => "0s".into(),
        0..=60 => in_largest_unit(micros, &MICROSECONDS[..3]),
        _ => in_largest_unit(micros, MICROSECONDS),
    }
}

/// The amount in the smallest unit, and the worth of the unit that was written. Every range ends far below 2^53, so a
/// float is exact within it, and a cast of anything larger saturates and so falls outside.
fn quantity(text: &str, units: &Units) -> Option<(f64, u64)> {
    let text = text.trim().to_lowercase();
    let text = text.strip_prefix('+').unwrap_or(&text);
    let (number, unit) = text.split_at(text.find(|c| !matches!(c, '0'..='9' | '.' | '_')).unwrap_or(text.len()));
    let unit = unit.trim_start();
    let &(_, _, worth) =
        units.iter().find(|(name, others, _)| name.eq_ignore_ascii_case(unit) || others.contains(&unit))?;
    let number: f64 = number.replace('_', "").parse().ok()?;
    Some(((number * worth as f64).round(), worth))
}

fn in_largest_unit(amount: u64, units: &Units) -> String {
    let fitting = units.iter().rfind(|&&(_, _, worth)| amount >= worth && amount.is_multiple_of(worth));
    let (name, _, worth) = fitting.unwrap_or(&units[0]);
    format!("{}{name}", amount / worth)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(text: &str) -> Option<usize> {
        parse_size(text, 0..=1 << 30).ok()
    }

    fn millis(text: &str) -> Option<u128> {
        parse_duration(text, Duration::ZERO..=Duration::from_secs(3600)).ok().map(|duration| duration.as_millis())
    }

    #[test]
    fn every_spelling_of_a_size_means_the_same() {
        for text in ["131072", "131_072", "+131072", "128K", "128k", "128KB", "128KiB", " 128 kib ", "0.125M"] {
            assert_eq!(size(text), Some(131072), "{text}");
        }
    }

    #[test]
    fn every_spelling_of_a_duration_means_the_same() {
        for text in ["90", "90.0", "90s", "90 S", "90 seconds", "90000ms", "1.5min", "1.5m", "0.025h"] {
            assert_eq!(millis(text), Some(90_000), "{text}");
        }
    }

    #[test]
    fn huge_numbers_never_wrap_into_the_range() {
        for text in ["18446744073709551617", "17179869184G", "18446744073709552ms", &"9".repeat(400)] {
            assert_eq!((size(text), millis(text)), (None, None), "{text}");
        }
    }

    #[test]
    fn doubtful_numbers_are_refused() {
        for text in ["", "K", "s", "-1", "1,024", "1,5s", "1 024", "1.2.3", "nan", "inf", "1e3", "1x", "1m30s"] {
            assert_eq!((size(text), millis(text)), (None, None), "{text}");
        }
        assert_eq!((size("1.024"), size("1.000")), (None, None));
    }

    #[test]
    fn printing_picks_the_largest_exact_unit() {
        assert_eq!([0, 1000, 1024, 3 << 19].map(format_size), ["0B", "1000B", "1KiB", "1536KiB"]);
        let printed = [0, 200, 1500, 60_000, 600_000].map(|millis| format_duration(Duration::from_millis(millis)));
        assert_eq!(printed, ["0s", "200ms", "1500ms", "60s", "10min"]);
    }
}
