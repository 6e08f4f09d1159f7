//! How NCCL finds the plugin, and finds it again.

use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

use super::{RECENT, RELEASES};
use crate::harness::{Case, Job, multirail_command, plugin};

/// These take no path in `NCCL_NET_PLUGIN`. The stand-in gets them through init, but cannot run their kernels.
const INIT_ONLY: [&str; 2] = ["2.18.3", "2.20.5"];

/// NCCL unloads the plugin with its last communicator.
const TWO_LIVES: &str = "init allreduce:8196 destroy init allreduce:8196 destroy";

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let releases = [&INIT_ONLY[..], &RELEASES].concat();
    cases.extend(on_each!(the_readmes_variables_load_the_plugin, releases, ["2.20.5", "2.32.7"]));
    cases.extend(on_each!(a_plugin_named_by_path_is_found_again, RELEASES, RECENT));
    cases.extend(on_each!(a_plugin_named_by_suffix_is_found_again, RELEASES, ["2.28.9"]));
    cases
}

/// A home folder as `make install PREFIX=$HOME/.local` leaves it, as far as NCCL cares.
fn home_with_plugin() -> TempDir {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join(".local/lib/multirail");
    fs::create_dir_all(&folder).unwrap();
    std::os::unix::fs::symlink(plugin().unwrap(), folder.join("libnccl-net-multirail.so")).unwrap();
    home
}

fn the_readmes_variables_load_the_plugin(job: Job) {
    let line = include_str!("../../../README.md").lines().find(|line| line.starts_with("eval ")).unwrap();
    let home = home_with_plugin();
    let bin = home.path().join(".local/bin");
    fs::create_dir(&bin).unwrap();
    fs::copy(multirail_command().unwrap(), bin.join("multirail")).unwrap();
    let mut shell = Command::new("/bin/sh");
    shell.arg("-ec").arg(format!("{line}\n/usr/bin/env")).env_clear().env("PATH", &bin);
    let variables = String::from_utf8(shell.output().unwrap().stdout).unwrap();

    let mut job = job.without("NCCL_NET_PLUGIN").without("NCCL_NET");
    for (name, value) in variables.lines().filter_map(|line| line.split_once('=')) {
        job =
            if name == "LD_LIBRARY_PATH" { job.libraries(env::split_paths(value)) } else { job.variable(name, value) };
    }
    job.run("init destroy");
}

/// Without `NCCL_NET`, a job that loses the plugin moves to NCCL's Socket transport in silence.
fn a_plugin_named_by_path_is_found_again(job: Job) {
    job.without("NCCL_NET").run(TWO_LIVES);
}

fn a_plugin_named_by_suffix_is_found_again(job: Job) {
    let home = home_with_plugin();
    let job = job.libraries([home.path().join(".local/lib/multirail")]).variable("NCCL_NET_PLUGIN", "multirail");
    job.without("NCCL_NET").run(TWO_LIVES);
}
