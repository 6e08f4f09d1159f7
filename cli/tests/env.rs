//! `multirail env`, as a real shell evaluates it. `scripts/test-install` tries it on real installations.

#[expect(dead_code, reason = "these tests run the command from other places")]
#[path = "cli/command.rs"]
mod command;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use command::{Outcome, run};
use tempfile::TempDir;

const PLUGIN: &str = "lib/multirail/libnccl-net-multirail.so";
const BACKEND: &str = "lib/multirail/nixl/libplugin_MULTIRAIL.so";
const COMPONENT: &str = "lib/openmpi/mca_mtl_multirail.so";
const MPI_PATH: &str = "OMPI_MCA_mca_base_component_path";

/// A directory with the command in `bin`, and empty files in place of libraries.
struct Prefix {
    _parent: TempDir,
    path: PathBuf,
}

impl Prefix {
    fn with(files: &[&str]) -> Self {
        Self::named("it's \"a\" $(exit 1) `prefix` \\ [*]\n\u{e9}", files)
    }

    fn named(name: &str, files: &[&str]) -> Self {
        let parent = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = parent.path().canonicalize().unwrap().join(name);
        fs::create_dir_all(path.join("bin")).unwrap();
        fs::hard_link(env!("CARGO_BIN_EXE_multirail"), path.join("bin/multirail")).unwrap();
        let prefix = Self { _parent: parent, path };
        files.iter().for_each(|file| prefix.add(file));
        prefix
    }

    fn add(&self, file: &str) {
        fs::create_dir_all(self.path.join(file).parent().unwrap()).unwrap();
        fs::write(self.path.join(file), "").unwrap();
    }

    fn at(&self, relative: &str) -> String {
        self.path.join(relative).to_str().unwrap().into()
    }

    /// Runs a script in which `$0` is the command. Unless `variables` has a `PATH`, it finds no other program.
    fn shell(&self, script: &str, variables: &[(&str, &str)]) -> Outcome {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-euc", script, &self.at("bin/multirail")]).current_dir(&self.path);
        run(shell.env_clear().env("PATH", "/nonexistent").envs(variables.iter().copied()))
    }

    /// Gives the variables that the command adds or changes, and its warnings. A second run must change nothing.
    fn evaluate(&self, arguments: &str, variables: &[(&str, &str)]) -> (BTreeMap<String, String>, String) {
        let [before, once, twice] = [0, 1, 2].map(|times| {
            let evaluations = format!("lines=$(\"$0\" env {arguments}); eval \"$lines\"; ").repeat(times);
            let outcome = self.shell(&(evaluations + "/usr/bin/env -0"), variables);
            let pairs = outcome.success().split_terminator('\0').map(|pair| pair.split_once('=').unwrap());
            (BTreeMap::from_iter(pairs.map(|(name, value)| (name.to_owned(), value.to_owned()))), outcome.stderr)
        });
        assert_eq!(once.0, twice.0);
        let (mut changed, warnings) = once;
        changed.retain(|name, value| before.0.get(name) != Some(value));
        (changed, warnings)
    }
}

#[test]
fn a_prefix_with_any_name_gives_the_variables_of_nccl_and_nixl() {
    let prefix = Prefix::with(&[PLUGIN, BACKEND]);
    let expected = BTreeMap::from([
        ("LD_LIBRARY_PATH".into(), prefix.at("lib/multirail")),
        ("NCCL_NET".into(), "multirail".into()),
        ("NCCL_NET_PLUGIN".into(), "multirail".into()),
        ("NIXL_PLUGIN_DIR".into(), prefix.at("lib/multirail/nixl")),
    ]);
    assert_eq!(prefix.evaluate("", &[]), (expected.clone(), String::new()));
    // An empty entry in the search path would stand for the current directory.
    assert_eq!(prefix.evaluate("", &[("LD_LIBRARY_PATH", ""), ("NCCL_NET", "")]).0, expected);
    assert_eq!(Vec::from_iter(prefix.evaluate("nixl", &[]).0.keys()), ["NIXL_PLUGIN_DIR"]);
    assert!(!prefix.evaluate("nccl", &[]).0.contains_key("NIXL_PLUGIN_DIR"));
}

#[test]
fn other_library_directories_are_found_or_can_be_named() {
    let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    for (libdir, arguments) in [("lib64", ""), (&multiarch, ""), ("elsewhere", "--libdir elsewhere")] {
        let prefix = Prefix::with(&[&PLUGIN.replacen("lib", libdir, 1)]);
        assert_eq!(prefix.evaluate(arguments, &[]).0["LD_LIBRARY_PATH"], prefix.at(libdir) + "/multirail");
    }
}

#[test]
fn in_a_checkout_the_plugin_gets_the_name_that_nccl_wants() {
    let prefix = Prefix::with(&["bin/libnccl_net_multirail.so", "bin/nixl/libplugin_MULTIRAIL.so"]);
    let (changed, _) = prefix.evaluate("", &[]);
    let link = Path::new(&changed["LD_LIBRARY_PATH"]).join("libnccl-net-multirail.so");
    assert_eq!(link.canonicalize().unwrap(), prefix.path.join("bin/libnccl_net_multirail.so"));
    assert_eq!(changed["NIXL_PLUGIN_DIR"], prefix.at("bin/nixl"));
}

#[test]
fn search_paths_keep_the_users_entries_and_no_mtl_is_selected() {
    let prefix = Prefix::with(&[PLUGIN, COMPONENT]);
    let ours = prefix.at("lib/multirail");
    let (changed, _) = prefix.evaluate("", &[("LD_LIBRARY_PATH", &format!("/a b:{ours}:/c'd")), (MPI_PATH, "/e:/f")]);
    assert_eq!(changed["LD_LIBRARY_PATH"], ours + ":/a b:/c'd");
    assert_eq!(changed[MPI_PATH], prefix.at("lib/openmpi") + ":/e:/f");
    assert_eq!(Vec::from_iter(changed.keys().filter(|name| name.starts_with("OMPI_"))), [MPI_PATH]);
}

#[test]
fn without_open_mpi_its_search_path_is_not_replaced() {
    let (changed, warnings) = Prefix::with(&[PLUGIN, COMPONENT]).evaluate("", &[]);
    assert!(!changed.contains_key(MPI_PATH) && warnings.contains("ompi_info"), "{changed:?} {warnings}");
}

#[test]
fn the_users_choice_of_network_is_kept_and_never_contradicted() {
    let prefix = Prefix::with(&[PLUGIN]);
    for (name, value, added) in [
        ("NCCL_NET_PLUGIN", "ofi", None),
        ("NCCL_NET_PLUGIN", "none", None),
        ("NCCL_NET", "IB", None),
        ("NCCL_NET", "AWS Libfabric", Some("NCCL_NET_PLUGIN")),
        ("NCCL_NET_PLUGIN", "/opt/libnccl-net-multirail.so", Some("NCCL_NET")),
    ] {
        let (changed, warnings) = prefix.evaluate("", &[(name, value)]);
        assert_eq!(Vec::from_iter(changed.keys().filter(|name| name.starts_with("NCCL_"))), added.as_slice());
        assert_eq!(warnings.contains(&format!("`unset {name}`")), added.is_none(), "{warnings}");
    }
}

#[test]
fn the_users_nixl_directory_is_kept_and_the_advice_for_it_works() {
    let prefix = Prefix::with(&[PLUGIN, BACKEND, "theirs/libplugin_UCX.so"]);
    let variables = [("NIXL_PLUGIN_DIR", &*prefix.at("theirs"))];
    let (changed, warnings) = prefix.evaluate("nixl", &variables);
    assert!(changed.is_empty(), "{changed:?}");
    prefix.shell(warnings.split_once("run: ").unwrap().1, &[("PATH", "/usr/bin:/bin")]).success();
    assert_eq!(prefix.evaluate("nixl", &variables), Default::default());
}

#[test]
fn naming_nixl_sets_its_variable_where_only_our_wheel_has_made_a_plugin_directory() {
    let prefix = Prefix::with(&[PLUGIN, BACKEND, "site/.nixl_cu12.mesonpy.libs/plugins/libplugin_MULTIRAIL.so"]);
    let (path, site) = (std::env::var("PATH").unwrap(), prefix.at("site"));
    let (changed, warnings) = prefix.evaluate("nixl", &[("PATH", &path), ("PYTHONPATH", &site)]);
    assert_eq!((&*changed["NIXL_PLUGIN_DIR"], &*warnings), (&*prefix.at("lib/multirail/nixl"), ""));
}

#[test]
fn the_back_ends_of_a_nixl_wheel_are_hidden_only_with_a_warning_whose_advice_works() {
    let prefix = Prefix::with(&[PLUGIN, BACKEND, "site/.nixl_cu12.mesonpy.libs/plugins/libplugin_UCX.so"]);
    let path = std::env::var("PATH").unwrap();
    let variables = [("PATH", &*path), ("PYTHONPATH", &prefix.at("site"))];
    let (changed, warnings) = prefix.evaluate("nixl", &variables);
    assert_eq!(changed["NIXL_PLUGIN_DIR"], prefix.at("lib/multirail/nixl"));
    assert!(warnings.contains("hides NIXL's own back ends"), "{warnings}");
    prefix.shell(warnings.split_once("run: ").unwrap().1, &variables).success();
    assert_eq!(prefix.evaluate("nixl", &variables), Default::default());
}

#[test]
fn a_failure_says_why_and_gives_the_shell_nothing() {
    for (prefix, arguments, words) in [
        (Prefix::with(&[]), "", "libraries are not installed under"),
        (Prefix::with(&[PLUGIN]), "--libdir /nonexistent", "there is no /nonexistent/multirail/libnccl-net"),
        (Prefix::with(&[PLUGIN]), "nccl nixl", "NIXL back end is not installed"),
        (Prefix::with(&[PLUGIN]), "nccl mpi", "Open MPI component is not installed"),
        (Prefix::with(&["bin/libnccl_net_multirail.so", "bin/nccl"]), "", "cannot make the link"),
        (Prefix::named("a:b", &[PLUGIN]), "", "LD_LIBRARY_PATH cannot hold"),
    ] {
        prefix.shell(&format!("\"$0\" env {arguments}"), &[]).assert_failure(words);
    }
}
