//! Builds the plugin. The plugin's tests and those under real NCCL share this file.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// NCCL's and Neuron's.
pub(super) static LIBRARIES: LazyLock<Result<[PathBuf; 2], String>> = LazyLock::new(build_libraries);

/// `cargo test` does not build a cdylib, so this does, with the profile of this binary.
fn build_libraries() -> Result<[PathBuf; 2], String> {
    let program = env::current_exe().unwrap();
    let profile_directory = program.ancestors().nth(2).and_then(Path::file_name).unwrap().to_str().unwrap();
    let profile = if profile_directory == "debug" { "dev" } else { profile_directory };
    // Naming this test too gives dependencies the features that they were just built with.
    let output = Command::new(env!("CARGO"))
        .args([
            "build",
            "--workspace",
            "--lib",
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
    let file = |name| {
        let message = messages.iter().find(|it| it["reason"] == "compiler-artifact" && it["target"]["name"] == name)?;
        message["filenames"][0].as_str().map(PathBuf::from)
    };
    file("nccl_net_multirail")
        .zip(file("neuron"))
        .map(Into::into)
        .filter(|_| output.status.success())
        .ok_or_else(|| format!("cannot build the plugin:\n{}", String::from_utf8_lossy(&output.stderr)))
}
