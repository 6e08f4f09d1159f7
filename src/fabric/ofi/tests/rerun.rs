//! Runs the calling test again, in a process of its own.

use std::env;
use std::process::{Command, Output};

use super::{HARDWARE, Kind, provider};

/// Set in the second process, to what it is to do.
const PART: &str = "OFI_TEST_PART";

pub(super) fn part() -> Option<String> {
    env::var(PART).ok()
}

fn command(part: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]).env(PART, part);
    command
}

/// `words` are the stand-in's, from `strict.h`.
pub(super) fn run_strictly(part: &str, words: &str) -> Output {
    command(part).env("LD_LIBRARY_PATH", provider::directory()).env("STRICT_FABRIC", words).output().unwrap()
}

/// Changes the stand-in's words, in the second process.
pub(super) fn set_words(words: &str) {
    // SAFETY: the harness waits, and the variable exists, so a closing thread sees the old value or the new.
    unsafe { env::set_var("STRICT_FABRIC", words) };
}

pub(super) fn assert_passed(run: &Output) {
    let [report, errors] = [&run.stdout, &run.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(run.status.success() && report.contains(" 1 passed"), "{}\n{report}\n{errors}", run.status);
}

pub(super) fn alone(test: impl FnOnce()) {
    if part().is_some() { test() } else { assert_passed(&command("all").output().unwrap()) }
}

/// Runs `test` on the stand-in, and checks that it leaves nothing open.
pub(super) fn strictly(words: &str, test: impl FnOnce()) {
    if part().is_none() {
        return assert_passed(&run_strictly("all", words));
    }
    test();
    assert_eq!([c"registrations", c"domains"].map(provider::count), [0, 0]);
}

/// Runs `test` as [`strictly`] does, once for each of the stand-in's words for a release.
pub(super) fn in_releases(releases: &[&str], test: impl FnOnce(&str)) {
    match part() {
        Some(release) => strictly("", || test(&release)),
        None => releases.iter().for_each(|release| assert_passed(&run_strictly(release, release))),
    }
}

/// `kinds`, once the test has passed with the hardware providers in their place.
pub(super) fn and_hardware(kinds: &[Kind]) -> impl Iterator<Item = Kind> + use<> {
    if part().is_none() {
        assert_passed(&run_strictly("all", ""));
    }
    Vec::from(if part().is_some() { &HARDWARE } else { kinds }).into_iter()
}
