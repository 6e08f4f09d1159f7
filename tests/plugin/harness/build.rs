//! Builds the plugin and the `multirail` command. The plugin's tests and those under real NCCL share this file.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

/// Names a command that has been built beforehand, for a child process or a guest that has no cargo.
pub(super) const COMMAND_VARIABLE: &str = "MULTIRAIL_TEST_COMMAND";

static PRODUCTS: LazyLock<Result<Products, String>> = LazyLock::new(build);

#[derive(Clone)]
struct Products {
    nccl_plugin: PathBuf,
    neuron_plugin: PathBuf,
    command: PathBuf,
}

pub(super) fn built_plugin(neuron: bool) -> Result<PathBuf, String> {
    PRODUCTS.clone().map(|built| if neuron { built.neuron_plugin } else { built.nccl_plugin })
}

pub(crate) fn multirail_command() -> Result<PathBuf, String> {
    match env::var_os(COMMAND_VARIABLE) {
        Some(path) => fs::canonicalize(&path).map_err(|error| format!("{COMMAND_VARIABLE} is {path:?}: {error}")),
        None => PRODUCTS.clone().map(|built| built.command),
    }
}

/// `cargo test` builds neither a cdylib nor another package's program, so this does, with the profile of this binary.
fn build() -> Result<Products, String> {
    let program = env::current_exe().unwrap();
    let profile_directory = program.ancestors().nth(2).and_then(Path::file_name).unwrap().to_str().unwrap();
    let profile = if profile_directory == "debug" { "dev" } else { profile_directory };
    // Naming this test too gives dependencies the features that they were just built with.
    let output = Command::new(env!("CARGO"))
        .args([
            "build",
            "--workspace",
            "--lib",
            "--bin=multirail",
            concat!("--test=", env!("CARGO_CRATE_NAME")),
            "--example=neuron",
            "--profile",
            profile,
        ])
        .arg("--message-format=json-render-diagnostics")
        .arg("--target-dir")
        .arg(program.ancestors().nth(3).unwrap())
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .map_err(|error| format!("cannot run cargo: {error}"))?;
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let messages = Vec::from_iter(messages.map_while(Result::ok));
    // The library has the same name as the command.
    let file = |kind, name| {
        let mut artifacts = messages.iter().filter(|it| it["reason"] == "compiler-artifact");
        let artifact = artifacts.find(|it| it["target"]["kind"][0] == kind && it["target"]["name"] == name);
        let path = artifact.and_then(|it| it["filenames"][0].as_str()).filter(|_| output.status.success());
        path.map(PathBuf::from).ok_or_else(|| {
            format!("cannot build the plugin and the command:\n{}", String::from_utf8_lossy(&output.stderr))
        })
    };
    Ok(Products {
        nccl_plugin: file("cdylib", "nccl_net_multirail")?,
        neuron_plugin: file("example", "neuron")?,
        command: file("bin", "multirail")?,
    })
}
