//! Chooses the cases, and runs each in a child process with the surroundings that it asks for.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use libtest_mimic::{Arguments, Trial};

use super::bed::{self, output_of};
use super::build::{COMMAND_VARIABLE, multirail_command};
use super::{Case, Job};

/// Tells a child which case it is.
const CASE_VARIABLE: &str = "MULTIRAIL_TEST_CASE";
/// The status with which the beds' scripts say that they lack a tool.
const SKIPPED: i32 = 77;

pub(crate) fn main(mut cases: Vec<Case>) -> ExitCode {
    if let Ok(name) = env::var(CASE_VARIABLE) {
        run_here(cases.iter().find(|case| case.name == name).expect("the supervisor named a case"));
        return ExitCode::SUCCESS;
    }
    let mut arguments = Arguments::from_args();
    // A job keeps several threads spinning in each rank.
    arguments
        .test_threads
        .get_or_insert(std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)));
    let everything = env::var_os("MULTIRAIL_TEST_ALL").is_some_and(|value| value == "1");
    cases.retain(|case| case.usual || everything);

    // Read before the plugin's build, which may replace the file that this process runs from.
    let program = env::current_exe().unwrap();
    let namespaces = output_of(&mut command(unshare().into_iter().chain(["true".into()]))).map(drop);
    let mut obstacles = Vec::new();
    let mut trials = Vec::new();
    for case in cases {
        let (name, program) = (case.name.clone(), program.clone());
        let selected = !arguments.list && !arguments.is_filtered_out(&Trial::test(&name, || Ok(())));
        let obstacle = if selected { obstacle(&case, &namespaces) } else { None };
        trials
            .push(Trial::test(name, move || Ok(run_in_child(&case, &program)?)).with_ignored_flag(obstacle.is_some()));
        obstacles.extend(obstacle);
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    obstacles.sort();
    for alike in obstacles.chunk_by(PartialEq::eq) {
        eprintln!("*** SKIPPED: {} tests under real NCCL, which need {} ***\n", alike.len(), alike[0]);
    }
    conclusion.exit_code()
}

/// What the case needs and this host lacks.
fn obstacle(case: &Case, namespaces: &Result<(), String>) -> Option<String> {
    if !cfg!(target_arch = "x86_64") {
        return Some("an x86-64 host".into());
    }
    if let (true, Err(why)) = (case.own_namespaces, namespaces) {
        return Some(format!("root or user namespaces: {why}"));
    }
    let mut install = Command::new(bed::in_checkout("scripts/conda-libfabric"));
    let status = install.arg(case.efa?.libfabric).stdout(Stdio::null()).stderr(Stdio::null()).status().ok()?;
    (status.code() == Some(SKIPPED)).then(|| "micromamba on PATH, to install libfabric's efa provider".into())
}

/// What to put before a program to give it namespaces of its own.
fn unshare() -> Vec<OsString> {
    let as_root = (!rustix::process::geteuid().is_root()).then_some("--map-root-user");
    ["unshare", "--mount", "--net"].into_iter().chain(as_root).map(OsString::from).collect()
}

fn command(words: impl IntoIterator<Item = OsString>) -> Command {
    let mut words = words.into_iter();
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

fn run_in_child(case: &Case, program: &Path) -> Result<(), String> {
    // The child may have no network to download with.
    bed::nccl(case.release)?;
    bed::build_stand_in()?;

    let efa_bed = case.efa.map(|efa| [bed::in_checkout("scripts/efa-bed").into(), efa.libfabric.into()]);
    let namespaces = case.own_namespaces.then(unshare);
    let mut child =
        command(efa_bed.into_iter().flatten().chain(namespaces.into_iter().flatten()).chain([program.into()]));
    for (name, _) in env::vars_os().filter(|(name, _)| is_setting(&name.to_string_lossy())) {
        child.env_remove(name);
    }
    if let Some(efa) = case.efa {
        // EFA delivers in any order.
        child.env("FAKE_EFA_REORDER", "1");
        child.env("FAKE_EFA_DEVICES", efa.nics.to_string()).env("FAKE_EFA_GEN", if efa.rdma_write { "3" } else { "1" });
    }
    child.env(CASE_VARIABLE, &case.name).env(bed::PLUGIN_VARIABLE, bed::plugin()?).env("RUST_BACKTRACE", "0");
    child.env(COMMAND_VARIABLE, multirail_command()?);
    let output = child.output().map_err(|error| format!("cannot run {child:?}: {error}"))?;
    output.status.success().then_some(()).ok_or_else(|| String::from_utf8_lossy(&output.stderr).into())
}

fn is_setting(variable: &str) -> bool {
    ["MULTIRAIL_", "NCCL_", "OFI_NCCL_", "FI_", "STRICT_FABRIC", "STANDIN_", "FAKE_EFA_"]
        .iter()
        .any(|prefix| variable.starts_with(prefix))
}

fn run_here(case: &Case) {
    let mut job = Job::new(case.release);
    if case.own_namespaces {
        output_of(Command::new("ip").args(["link", "set", "lo", "up"])).unwrap();
    } else {
        job = job.variable("MULTIRAIL_INTERFACES", "=lo");
    }
    (case.body)(job);
}
