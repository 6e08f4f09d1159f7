//! What the cases are written with.

mod abi;
mod arena;
mod bed;
mod build;
mod lane;
mod log;
mod rank;
mod stream;
mod supervisor;
mod vendor;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

pub(crate) use abi::{
    At, Buffer, Code, Handle, INVALID_ARGUMENT, INVALID_USAGE, Net, Place, Pointer, REMOTE_ERROR, Rma, SYSTEM_ERROR,
};
pub(crate) use arena::Arena;
pub(crate) use bed::Bed;
pub(crate) use bed::rdma::RdmaBed;
pub(crate) use build::multirail_command;
pub(crate) use lane::{Lane, Link, Shape, drive};
pub(crate) use log::{lines, warnings};
pub(crate) use rank::{Rank, pause, wait_for};
pub(crate) use stream::{stream_during, stream_shape_during};
pub(crate) use supervisor::{check_libfabric_release, run};
pub(crate) use vendor::{Vendor, dmabuf};

pub(crate) const KIB: usize = 1024;
pub(crate) const MIB: usize = 1024 * KIB;

/// A test: a function that every rank runs, and the surroundings that it runs in.
pub(crate) struct Case {
    name: String,
    body: Box<dyn Fn(&Rank) + Send>,
    version: u32,
    variables: Vec<(&'static str, &'static str)>,
    ranks: usize,
    /// 0 for loopback.
    rails: usize,
    victim: Option<usize>,
    /// libfabric is the stand-in of `tests/provider`.
    strict: bool,
    /// On an RDMA bed: the provider that each rank's device must be open on.
    real_provider: Option<&'static str>,
    /// A rank may end without having opened a device.
    may_not_open: bool,
    /// The library is Neuron's build, and `version` is that of its table.
    neuron: bool,
}

impl Case {
    /// Two ranks over loopback, with the newest ABI.
    pub(crate) fn new(name: impl Into<String>, body: impl Fn(&Rank) + Send + 'static) -> Self {
        let (name, body) = (name.into(), Box::new(body));
        Self {
            name,
            body,
            version: 12,
            variables: Vec::new(),
            ranks: 2,
            rails: 0,
            victim: None,
            strict: false,
            real_provider: None,
            may_not_open: false,
            neuron: false,
        }
    }

    pub(crate) fn version(self, version: u32) -> Self {
        Self { name: format!("{}::v{version}", self.name), version, ..self }
    }

    pub(crate) fn neuron(self, version: u32) -> Self {
        Self { neuron: true, ..self.version(version) }
    }

    pub(crate) fn variable(mut self, name: &'static str, value: &'static str) -> Self {
        self.variables.push((name, value));
        self
    }

    /// Like [`Self::variable`], and the value tells this case from its siblings.
    pub(crate) fn variant(self, name: &'static str, value: &'static str) -> Self {
        Self { name: format!("{}::{value}", self.name), ..self }.variable(name, value)
    }

    /// Runs on the stand-in for one of `provider::PROVIDERS`.
    pub(crate) fn on_provider(self, provider: &'static str) -> Self {
        let name = format!("strict::{provider}::{}", self.name);
        Self { name, strict: true, ..self }.variable("MULTIRAIL_PROVIDER", provider)
    }

    /// Runs on the RDMA bed that this program is on. `label` tells its settings from others.
    pub(crate) fn on_real_provider(self, label: &str, provider: &'static str) -> Self {
        Self { name: format!("{label}::{}", self.name), real_provider: Some(provider), ..self }
    }

    pub(crate) fn may_not_open(self) -> Self {
        Self { may_not_open: true, ..self }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn alone(self) -> Self {
        Self { ranks: 1, ..self }
    }

    /// Joins the ranks by rails that can be cut. Unless those are an RDMA bed's, it needs root.
    pub(crate) fn on_bed(self, rails: usize) -> Self {
        Self { rails, ..self }
    }

    /// This rank must end by SIGKILL.
    pub(crate) fn victim(self, rank: usize) -> Self {
        Self { victim: Some(rank), ..self }
    }
}

/// Whether the supervisor has started this process.
pub(crate) fn is_rank() -> bool {
    rank::Role::inherited().is_some()
}

pub(crate) fn main(cases: Vec<Case>) -> ExitCode {
    if let Some(role) = rank::Role::inherited() {
        let case = cases.iter().find(|case| case.name == role.case).expect("the supervisor named a case");
        (case.body)(&Rank::new(role, case.version, case.neuron));
        return ExitCode::SUCCESS;
    }
    let arguments = Arguments::from_args();
    let obstacle = Bed::obstacle();
    let skipped = cases.iter().filter(|case| case.rails > 0 && obstacle.is_some()).count();
    let trials = cases.into_iter().map(|case| {
        let ignored = case.rails > 0 && obstacle.is_some();
        Trial::test(case.name.clone(), move || Ok(run(&case).map(drop)?)).with_ignored_flag(ignored)
    });
    let conclusion = libtest_mimic::run(&arguments, trials.collect());
    if let Some(obstacle) = obstacle.filter(|_| !arguments.list) {
        eprintln!(
            "*** SKIPPED: {skipped} tests, those of faults among them, which need root and network namespaces: {obstacle} ***\n"
        );
    }
    conclusion.exit_code()
}
