//! Installs and builds what a job needs, and says where it is.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, thread};

use super::build::built_plugin;

/// Names a plugin to test in place of this checkout's.
pub(super) const PLUGIN_VARIABLE: &str = "MULTIRAIL_TEST_PLUGIN";

pub(super) fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn target_directory() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap()
}

/// Gives what a command prints, or why it failed.
pub(super) fn output_of(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    let [printed, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    match output.status.success() {
        true => Ok(printed.trim_end().into()),
        false => Err(format!("{command:?} ended with {}:\n{printed}{errors}", output.status)),
    }
}

/// The file of the plugin under test.
pub(crate) fn plugin() -> Result<PathBuf, String> {
    match env::var_os(PLUGIN_VARIABLE) {
        Some(path) => fs::canonicalize(&path).map_err(|error| format!("{PLUGIN_VARIABLE}={}: {error}", path.display())),
        None => built_plugin(false),
    }
}

/// The folder of that release's `libnccl.so.2`. The first call downloads it.
pub(super) fn nccl(release: &str) -> Result<PathBuf, String> {
    let mut install = Command::new(in_checkout("tests/beds/nccl/install"));
    output_of(install.arg(release).env("CARGO_TARGET_DIR", target_directory())).map(PathBuf::from)
}

/// Where `build_stand_in` leaves `bin/rank` and the libraries in `lib`.
pub(crate) fn stand_in() -> PathBuf {
    target_directory().join("nccl-bed")
}

pub(super) fn build_stand_in() -> Result<(), String> {
    static BUILT: LazyLock<Result<String, String>> = LazyLock::new(|| {
        let jobs = format!("--jobs={}", thread::available_parallelism().map_or(1, usize::from));
        let mut make = Command::new("make");
        make.args(["--silent", &jobs]).current_dir(in_checkout("tests/beds/nccl")).env_remove("MAKEFLAGS");
        output_of(make.env("CARGO_TARGET_DIR", target_directory()))
    });
    BUILT.clone().map(drop)
}
