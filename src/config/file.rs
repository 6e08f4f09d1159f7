//! Getting the text of a configuration file.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

use super::units::{format_duration, format_size};

pub(super) const CONFIG_BYTES_MAX: usize = 1 << 20;
/// How long a pipe or a terminal has to deliver the whole file.
const READ_TIME_MAX: Duration = Duration::from_secs(2);

/// The text at `path`. Bytes that are not valid in their encoding become U+FFFD, which is harmless in a comment and
/// which no key or value accepts.
pub(crate) fn read(path: &Path, bytes_max: usize) -> io::Result<String> {
    let kind = path.metadata()?.file_type();
    if kind.is_dir() {
        return Err(io::Error::other("it is a directory, not a TOML file"));
    }
    let bytes = if kind.is_file() { read_bytes(path, bytes_max)? } else { read_in_time(path, bytes_max)? };
    // Of the ranks that share a pipe only the first gets its text. The others must not run on defaults.
    if bytes.is_empty() && kind.is_fifo() {
        return Err(io::Error::other("it is an empty pipe; a pipe can be read only once"));
    }
    // A byte-order mark overrules this. Version 1 of the format takes UTF-16 without one too.
    let encoding = match bytes[..] {
        [1..=0x7f, 0, ..] => UTF_16LE,
        [0, 1..=0x7f, ..] => UTF_16BE,
        _ => UTF_8,
    };
    let text = encoding.decode(&bytes).0;
    if text.contains('\0') {
        return Err(io::Error::other("it is not text in UTF-8 or UTF-16"));
    }
    Ok(text.into_owned())
}

fn read_bytes(path: &Path, bytes_max: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match File::open(path)?.take(bytes_max as u64 + 1).read_to_end(&mut bytes)? > bytes_max {
        true => Err(io::Error::other(format!("it is larger than the limit of {}", format_size(bytes_max)))),
        false => Ok(bytes),
    }
}

fn read_in_time(path: &Path, bytes_max: usize) -> io::Result<Vec<u8>> {
    let ((sender, result), path) = (mpsc::channel(), path.to_owned());
    thread::Builder::new().spawn(move || sender.send(read_bytes(&path, bytes_max)))?;
    let late = |_| format!("it is a pipe or device that did not end within {}", format_duration(READ_TIME_MAX));
    result.recv_timeout(READ_TIME_MAX).map_err(late).map_err(io::Error::other)?
}
