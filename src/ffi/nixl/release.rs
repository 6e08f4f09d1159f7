//! Which release of NIXL has loaded the back end.
//!
//! NIXL calls a back end through C++ classes, whose layout it has changed without raising its plugin version. No call
//! gives its release, but `libnixl_common.so` has that as text, for its log.

use std::fs;
use std::ops::RangeInclusive;

use crate::error::{Error, ErrorKind, Result};

/// The minor releases of NIXL 1 whose layout `nixl/layout.h` declares.
const KNOWN: RangeInclusive<u32> = 0..=5;
const OVERRIDE: &str = "NIXL_MULTIRAIL_ANY_RELEASE";
const MARK: &[u8] = b"NIXL version: \0";

pub(super) fn check() -> Result<()> {
    if std::env::var_os(OVERRIDE).is_some_and(|value| value == "1") {
        return Ok(());
    }
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mut files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let library = files.find(|file| file.contains("/libnixl_common")).and_then(|file| fs::read(file).ok());
    judge(library.as_deref().and_then(release_in))
}

fn release_in(library: &[u8]) -> Option<[u32; 3]> {
    let at = library.windows(MARK.len()).position(|window| window == MARK)?;
    // Padding may come between.
    let text = library[at + MARK.len()..].split(|&byte| byte == 0).find(|text| !text.is_empty())?;
    let numbers: Option<Vec<u32>> = str::from_utf8(text).ok()?.split('.').map(|number| number.parse().ok()).collect();
    numbers?.try_into().ok()
}

fn judge(release: Option<[u32; 3]>) -> Result<()> {
    let known = format!("NIXL 1.{} to 1.{}", KNOWN.start(), KNOWN.end());
    let risk = format!("{OVERRIDE}=1 tries it all the same, and may crash");
    let message = match release {
        Some([1, minor, _]) if KNOWN.contains(&minor) => return Ok(()),
        Some([0, minor, patch]) => format!("NIXL 0.{minor}.{patch} lays its back ends out differently; use {known}"),
        Some([major, minor, patch]) => {
            format!("NIXL {major}.{minor}.{patch} is newer than this build, which knows {known}; {risk}")
        }
        None => format!("cannot tell which release of NIXL this is, and this build knows only {known}; {risk}"),
    };
    Err(Error::new(ErrorKind::Unavailable, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_release_that_is_found_and_known_is_taken() {
        let verdict = |text: &str| judge(release_in(text.as_bytes())).map_err(|error| error.to_string());
        assert_eq!(verdict("x\0NIXL version: \0\0\x001.5.2\0 (git"), Ok(()));
        assert!(verdict("NIXL version: \x001.6.0\0").unwrap_err().starts_with("NIXL 1.6.0 is newer"));
        assert!(verdict("NIXL version: \x000.10.1\0").unwrap_err().starts_with("NIXL 0.10.1 lays"));
        assert!(
            ["", "NIXL version: \0", "NIXL version: \0main\0"]
                .iter()
                .all(|it| verdict(it).unwrap_err().starts_with("cannot"))
        );
    }
}
