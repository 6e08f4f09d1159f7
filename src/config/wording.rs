//! The parts of messages that answer what a user wrote: safe echoes and suggestions.

use super::settings::{SETTINGS, Setting};

const ECHO_CHARS_MAX: usize = 100;
const LIKENESS_MIN: f64 = 0.6;

/// `text` on one line, with invisible characters spelt out.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        match c {
            '"' | '\'' | '\\' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    shown
}

/// `text` in backticks, cut short if it is long.
pub(crate) fn echo(text: &str) -> String {
    match text.char_indices().nth(ECHO_CHARS_MAX) {
        Some((end, _)) => format!("`{}...`", printable(&text[..end])),
        None => format!("`{}`", printable(text)),
    }
}

/// A remark on the first character that may only look like the ASCII one, or nothing.
pub(super) fn lookalike(text: &str) -> String {
    text.chars().find(|c| !c.is_ascii()).map_or(String::new(), |c| format!(" (U+{:04X} is not ASCII)", u32::from(c)))
}

/// The candidate whose name is most like `word`, if any is close.
pub(super) fn closest<'a, T>(word: &str, candidates: impl IntoIterator<Item = (&'a str, T)>) -> Option<T> {
    if word.len() > ECHO_CHARS_MAX {
        return None;
    }
    let plain = |text: &str| text.to_ascii_lowercase().replace(['.', '-', ' '], "_");
    let likeness = |name| strsim::normalized_damerau_levenshtein(&plain(word), &plain(name));
    let scored = candidates.into_iter().map(|(name, candidate)| (likeness(name), candidate));
    scored.filter(|&(score, _)| score >= LIKENESS_MIN).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, best)| best)
}

/// The setting that `word` most likely stands for, under any of its names: `timeouts.peer`, `peer` or `PEER_TIMEOUT`.
pub(super) fn closest_setting(word: &str) -> Option<&'static Setting> {
    let names = |setting: &'static Setting| {
        let short_variable = setting.variable.trim_start_matches(super::environment::PREFIX);
        [setting.key, setting.section_and_name().1, setting.variable, short_variable].map(|name| (name, setting))
    };
    closest(word, SETTINGS.iter().flat_map(names))
}

/// `names`, separated by commas, with adjacent repeats left out.
pub(super) fn list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names: Vec<_> = names.into_iter().collect();
    names.dedup();
    names.join(", ")
}
