//! A job's settings, and how its ranks are started.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::Command;

use super::{Ranks, bed};

/// How to start some ranks of `tests/beds/nccl/rank`.
#[derive(Clone)]
pub(crate) struct Job {
    hosts: usize,
    gpus_per_host: usize,
    variables: BTreeMap<String, OsString>,
    /// The rank, name and value of those that only one rank has.
    own_variables: Vec<(usize, &'static str, &'static str)>,
    libraries: Vec<PathBuf>,
}

impl Job {
    pub(super) fn new(release: &str) -> Self {
        let libraries = vec![bed::stand_in().join("lib"), bed::nccl(release).unwrap()];
        Self { hosts: 2, gpus_per_host: 1, variables: BTreeMap::new(), own_variables: Vec::new(), libraries }
            .variable("NCCL_NET_PLUGIN", bed::plugin().unwrap())
            .variable("NCCL_NET", "multirail")
            .variable("NCCL_DEBUG", "INFO")
            .variable("NCCL_DEBUG_SUBSYS", "INIT,NET,REG")
            // NCCL's own transports stay off the host's NICs, and so does the host's nccl.conf.
            .variable("NCCL_SOCKET_IFNAME", "=lo")
            .variable("NCCL_IB_DISABLE", "1")
            .variable("NCCL_CONF_FILE", "/dev/null")
            // The stand-in lacks that algorithm.
            .variable("NCCL_PAT_ENABLE", "0")
            .variable("STANDIN_NAP", "100")
    }

    pub(crate) fn hosts(self, hosts: usize) -> Self {
        Self { hosts, ..self }
    }

    /// Each host has a rank on each of these GPUs, given by PCI address.
    pub(crate) fn gpus(self, addresses: &[&str]) -> Self {
        Self { gpus_per_host: addresses.len(), ..self }.variable("STANDIN_GPUS", addresses.join(","))
    }

    pub(crate) fn variable(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(name.into(), value.as_ref().into());
        self
    }

    pub(crate) fn variable_of(mut self, rank: usize, name: &'static str, value: &'static str) -> Self {
        self.own_variables.push((rank, name, value));
        self
    }

    pub(crate) fn without(mut self, variable: &str) -> Self {
        self.variables.remove(variable);
        self
    }

    /// Adds to `LD_LIBRARY_PATH`.
    pub(crate) fn libraries(mut self, folders: impl IntoIterator<Item = PathBuf>) -> Self {
        self.libraries.extend(folders);
        self
    }

    /// Puts the job on one of the strict provider's profiles, with GPU memory that only its NICs can reach.
    pub(crate) fn gpu_direct(self, provider: &str) -> Self {
        self.libraries([crate::provider::directory().into()])
            .variable("MULTIRAIL_PROVIDER", provider)
            .variable("STANDIN_GPU_DIRECT", "1")
            // The stand-in GPU loads libfabric before the plugin can set this, which GPU Direct on verbs needs.
            .variable("FI_MR_CUDA_CACHE_MONITOR_ENABLED", "0")
    }

    /// Runs steps, which spaces separate, to a clean end.
    pub(crate) fn run(&self, steps: &str) -> Ranks {
        let mut ranks = self.start(steps);
        ranks.finish();
        ranks.expect_no_warning();
        ranks
    }

    pub(crate) fn start(&self, steps: &str) -> Ranks {
        let inherited = env::var_os("LD_LIBRARY_PATH");
        let libraries = self.libraries.iter().cloned().chain(inherited.iter().flat_map(env::split_paths));
        let libraries = env::join_paths(libraries).unwrap();
        let count = self.hosts * self.gpus_per_host;
        let mut ranks = Ranks::new();
        for rank in 0..count {
            let mut command = Command::new(bed::stand_in().join("bin/rank"));
            command.args([rank, count].map(|number| number.to_string())).arg(ranks.folder());
            command.args(steps.split_whitespace());
            command.envs(&self.variables).env("LD_LIBRARY_PATH", &libraries);
            command.envs(self.own_variables.iter().filter(|own| own.0 == rank).map(|&(_, name, value)| (name, value)));
            // Ranks with different host ids have only the network between them.
            command.env("NCCL_HOSTID", format!("host{}", rank / self.gpus_per_host));
            command.env("LOCAL_RANK", (rank % self.gpus_per_host).to_string());
            ranks.spawn(command);
        }
        ranks
    }
}
