//! What the cases are written with.

mod bed;
#[path = "../../plugin/harness/build.rs"]
mod build;
mod job;
mod machine;
mod ranks;
mod status;
mod supervisor;

pub(crate) use bed::{plugin, stand_in};
pub(crate) use build::multirail_command;
pub(crate) use job::Job;
pub(crate) use machine::{Switch, add_interface, cut_interface, imitate_machine, mend_interfaces};
pub(crate) use ranks::Ranks;
pub(crate) use supervisor::main;

/// A test: a function, the release of NCCL that it is given, and the surroundings that it runs in.
pub(crate) struct Case {
    name: String,
    body: Box<dyn Fn(Job) + Send>,
    release: &'static str,
    /// Otherwise it runs only in the long matrix.
    usual: bool,
    own_namespaces: bool,
    efa: Option<Efa>,
}

/// A bed that `scripts/efa-bed` sets up.
#[derive(Clone, Copy)]
pub(crate) struct Efa {
    pub(crate) libfabric: &'static str,
    pub(crate) nics: usize,
    pub(crate) rdma_write: bool,
}

impl Case {
    /// `body` is given a job of two ranks over loopback, to adjust and run.
    pub(crate) fn new(name: &str, release: &'static str, body: impl Fn(Job) + Send + 'static) -> Self {
        let name = format!("{name}::{release}");
        Self { name, body: Box::new(body), release, usual: true, own_namespaces: false, efa: None }
    }

    pub(crate) fn usual_if(self, usual: bool) -> Self {
        Self { usual, ..self }
    }

    /// Gives it mounts and a network of its own, with only loopback at first.
    pub(crate) fn in_namespaces(self) -> Self {
        Self { own_namespaces: true, ..self }
    }

    /// The namespaces keep a plugin that fails to find these NICs away from the host's own.
    pub(crate) fn on_efa(self, efa: Efa) -> Self {
        let write = if efa.rdma_write { "write" } else { "no_write" };
        let name = format!("{}::libfabric_{}::{write}::{}_rails", self.name, efa.libfabric, efa.nics);
        Self { name, efa: Some(efa), ..self }.in_namespaces()
    }
}
