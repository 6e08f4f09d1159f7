//! Getting the text of a configuration file, whatever the path names and however it was saved.

use std::fs::OpenOptions;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::units::{format_duration, format_size};

pub(super) const CONFIG_BYTES_MAX: usize = 1 << 20;
/// How long a pipe or a terminal has to deliver the whole file.
const READ_TIME_MAX: Duration = Duration::from_secs(2);

/// The text at `path`.
pub(crate) fn read(path: &Path, bytes_max: usize) -> io::Result<String> {
    // Without O_NONBLOCK, opening a FIFO waits for a writer that may never come.
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let kind = file.metadata()?.file_type();
    if kind.is_dir() {
        return Err(io::Error::other("it is a directory, not a TOML file"));
    }
    let deadline = Instant::now() + READ_TIME_MAX;
    let mut bytes = Vec::new();
    loop {
        // Polling comes first, because a FIFO that has had no writer yet reads as empty.
        let left = deadline.saturating_duration_since(Instant::now());
        let timeout = Timespec::try_from(left).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&file, PollFlags::IN)], Some(&timeout)) {
            Ok(0) => {
                let limit = format_duration(READ_TIME_MAX);
                return Err(io::Error::other(format!("it is a pipe or device that did not end within {limit}")));
            }
            Err(rustix::io::Errno::INTR) => continue,
            polled => polled?,
        };
        // The size in the metadata means nothing for a device, so the limit is on what is read.
        match (&file).take((bytes_max + 1 - bytes.len()) as u64).read_to_end(&mut bytes) {
            Ok(_) => break,
            Err(error) if error.kind() == ErrorKind::WouldBlock && kind.is_file() => return Err(error),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
    if bytes.len() > bytes_max {
        return Err(io::Error::other(format!("it is larger than the limit of {}", format_size(bytes_max))));
    }
    // Of the ranks that share a pipe only the first gets its text. The others must not run on defaults.
    if bytes.is_empty() && kind.is_fifo() {
        return Err(io::Error::other("it is an empty pipe; a pipe can be read only once"));
    }
    decode(&bytes)
}

/// Bytes that are not valid in their encoding become U+FFFD. That is harmless in a comment (saved as Latin-1, say),
/// and no key or value accepts it.
fn decode(bytes: &[u8]) -> io::Result<String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let units = pairs.iter().map(|&pair| unit(pair)).chain(odd.iter().map(|_| 0xfffd));
        String::from_utf16_lossy(&units.collect::<Vec<_>>())
    };
    // TOML and XML begin with an ASCII character, so a zero byte beside it gives away UTF-16 that has no byte-order mark.
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    if text.contains('\0') {
        return Err(io::Error::other("it is not text in UTF-8 or UTF-16"));
    }
    Ok(text)
}
