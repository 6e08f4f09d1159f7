//! Why the kernel may refuse to pin memory for a NIC.

use std::ffi::c_int;
use std::fs::read_to_string;
use std::ops::Range;

use rustix::process::{Resource, getrlimit};

/// A limit this high leaves room for the providers' own buffers on any host.
const AMPLE: u64 = 4 << 30;

pub(super) fn is_limited() -> bool {
    getrlimit(Resource::Memlock).current.is_some_and(|limit| limit < AMPLE)
}

/// The words to add to an error, if the locked-memory limit is the likely reason why pinning `len`
/// more bytes failed with `code`. Providers do not agree on the code, so the sum counts too.
pub(super) fn limit_advice(code: c_int, len: usize) -> String {
    let Some(limit) = getrlimit(Resource::Memlock).current else { return String::new() };
    let status = read_to_string("/proc/self/status").unwrap_or_default();
    let kib = |line: &str| line.strip_prefix("VmPin:")?.split_whitespace().next()?.parse::<u64>().ok();
    let pinned = status.lines().find_map(kib).unwrap_or(0) << 10;
    if !matches!(code, libc::ENOMEM | libc::EPERM) && pinned.saturating_add(len as u64) <= limit {
        return String::new();
    }
    format!(
        "; the likely cause is the locked-memory limit of {} KiB: raise it with `ulimit -l unlimited`, or \
         `--ulimit memlock=-1` for a container",
        limit >> 10
    )
}

/// Whether all of `range` may be read, and some of it may not be written.
pub(super) fn is_read_only(range: Range<usize>) -> bool {
    read_only_in(&read_to_string("/proc/self/maps").unwrap_or_default(), range)
}

fn read_only_in(maps: &str, mut range: Range<usize>) -> bool {
    let mut read_only = false;
    for (mapped, rights) in maps.lines().filter_map(mapping) {
        if !range.is_empty() && mapped.contains(&range.start) && rights.starts_with('r') {
            read_only |= !rights.starts_with("rw");
            range.start = mapped.end;
        }
    }
    read_only && range.is_empty()
}

/// Reads a line such as `7f10-7f20 r--p 00000000 fe:00 12 /usr/lib/libc.so.6`.
fn mapping(line: &str) -> Option<(Range<usize>, &str)> {
    let (range, rest) = line.split_once(' ')?;
    let (start, end) = range.split_once('-')?;
    Some((usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_range_that_is_readable_throughout_counts_as_read_only() {
        let maps = "10-20 rw-p 0\n20-30 r--p 0\n30-40 ---p 0\n40-50 r-xp 0\n60-70 r--s 0\n";
        let ranges = [0x10..0x20, 0x18..0x28, 0x20..0x30, 0x28..0x31, 0x48..0x68, 0x60..0x70, 0x60..0x71];
        assert_eq!(ranges.map(|range| read_only_in(maps, range)), [false, true, true, false, false, true, false]);
    }
}
