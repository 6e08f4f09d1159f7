//! JSON that survives a launcher, which mixes the output of many hosts line by line and cuts long lines.
//!
//! Each document is written as short lines that all end in the same random run of spaces and tabs. JSON ignores
//! those, and a reader sorts the lines by them.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;

/// A line ends at the first comma after this many bytes. Slurm passes 1,024 in one piece.
const LINE_LEN: usize = 512;
const MARK_LEN: u32 = 48;
/// The most bytes of documents that are not whole yet.
const PENDING_MAX: usize = 4 << 30;

pub(super) fn pack(value: &impl Serialize) -> Result<String> {
    let random = RandomState::new().hash_one(std::process::id());
    let end = String::from_iter((0..MARK_LEN).map(|bit| if random >> bit & 1 == 0 { ' ' } else { '\t' })) + "\n";
    let (mut text, mut line_start) = (String::new(), 0);
    // The pretty form breaks lines only outside strings.
    for piece in serde_json::to_string_pretty(value)?.lines() {
        text += piece.trim_start();
        if text.len() - line_start >= LINE_LEN && piece.ends_with(',') {
            text += &end;
            line_start = text.len();
        }
    }
    Ok(text + &end)
}

/// Gives `take` each document, packed or not. Returns the start of each piece of input that is none.
pub(super) fn unpack<T: DeserializeOwned>(mut input: impl BufRead, mut take: impl FnMut(T)) -> Result<Vec<String>> {
    let (mut open, mut pending, mut unread) = (HashMap::<(String, String), String>::new(), 0, Vec::new());
    let start_of = |text: &str| String::from_iter(text.lines().next().unwrap_or_default().chars().take(80));
    loop {
        let mut bytes = Vec::new();
        let read = input.by_ref().take((PENDING_MAX - pending) as u64).read_until(b'\n', &mut bytes);
        if read.map_err(|error| format!("cannot read the input: {error}"))? == 0 {
            break;
        }
        let line = String::from_utf8_lossy(&bytes);
        let (label, rest) = split_label(line.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\r']));
        let (content, mark) = rest.split_at(rest.trim_end().len());
        let key = (label.to_owned(), mark.to_owned());
        if !open.contains_key(&key) && !content.starts_with('{') {
            unread.extend((!content.is_empty()).then(|| start_of(&line)));
            continue;
        }
        open.entry(key.clone()).or_default().extend([content, "\n"]);
        pending += content.len() + 1;
        if pending >= PENDING_MAX {
            return Err(format!("the input has over {} GiB of JSON that does not end", PENDING_MAX >> 30).into());
        } else if content.ends_with('}') && !content.starts_with(' ') {
            let text = open.remove(&key).unwrap_or_default();
            pending -= text.len();
            match serde_json::from_str(&text) {
                Ok(document) => take(document),
                Err(error) => unread.push(format!("{} ({error})", start_of(&text))),
            }
        }
    }
    unread.extend(open.values().map(|text| format!("{} (it is cut short)", start_of(text))));
    Ok(unread)
}

/// Takes off what `pdsh`, `clush` and `srun --label` put before each line.
fn split_label(line: &str) -> (&str, &str) {
    let is_name = |label: &str| label.trim_start().chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    line.split_once(": ").filter(|(label, _)| is_name(label)).unwrap_or(("", line))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(text: &str) -> (Vec<Value>, Vec<String>) {
        let mut documents = Vec::new();
        let unread = unpack(text.as_bytes(), |document| documents.push(document)).unwrap();
        (documents, unread)
    }

    #[test]
    fn packed_documents_are_json_and_come_apart_again_after_their_lines_are_mixed() {
        let documents = [1, 2].map(|host| json!({ "host": host, "all": vec![json!({ "text": "a: \"},\n" }); 300] }));
        let [first, second] = documents.each_ref().map(|document| pack(document).unwrap());
        assert_eq!(serde_json::from_str::<Value>(&first).unwrap(), documents[0]);
        assert!(first.lines().count() > 5 && first.lines().all(|line| line.len() < 1000));
        for [one, other] in [["", ""], [" 9: ", "10: "], ["gpu-1.a: ", "gpu-2.a: "]] {
            let mixed = first.lines().zip(second.lines()).map(|(a, b)| format!("{one}{a}\r\n{other}{b}\r\n"));
            assert_eq!(read(&mixed.collect::<String>()), (documents.to_vec(), Vec::new()));
        }
    }

    #[test]
    fn other_text_and_broken_documents_are_named_and_cost_no_good_one() {
        let good = json!({ "a": { "b": 1 } });
        let (documents, unread) = read(&format!("\u{feff}{good:#}\nsrun: error: gpu-3\n\n{{oops}}\n{good}\n{{\"a\":"));
        assert_eq!((documents, unread.len()), (vec![good; 2], 3));
        assert!(unread[0] == "srun: error: gpu-3" && unread[2].ends_with("(it is cut short)"), "{unread:?}");
    }
}
