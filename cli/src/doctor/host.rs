//! The devices that a job would get, and a way to open any one of their rails alone.

use multirail::{Config, Device, RailInfo, Result, Runtime};

use super::probe::Fault;

/// The doctor must take none of a job's ports or files, and listen nowhere unasked.
const UNWATCHED: [&str; 4] =
    ["monitoring.status", "monitoring.metrics_dir", "monitoring.metrics_address", "monitoring.trace_dir"];

/// Makes a runtime of one rail, with no thread that spins, which gives a silent peer up soon.
const ALONE: [(&str, &str); 6] = [
    ("topology.groups", "auto"),
    ("topology.rails", "auto"),
    ("topology.copies", "1"),
    ("runtime.placement", "caller"),
    ("timeouts.peer", "5s"),
    ("timeouts.linger", "1s"),
];

pub(super) struct Host {
    pub(super) config: Config,
    runtime: Runtime,
}

impl Host {
    pub(super) fn new(config: &Config) -> Result<Self> {
        let mut config = config.clone();
        UNWATCHED.into_iter().try_for_each(|key| config.set(key, "off"))?;
        // It is the rails that are tested, even between two processes on this host.
        config.set("transport.shared_memory", "false")?;
        Ok(Self { runtime: Runtime::builder().config(config.clone()).build()?, config })
    }

    /// Never empty.
    pub(super) fn devices(&self) -> &[Device] {
        self.runtime.devices()
    }

    pub(super) fn provider(&self) -> &str {
        &self.devices()[0].info().provider
    }

    /// Each NIC once, although devices may share or repeat one.
    pub(super) fn rails(&self) -> Vec<&RailInfo> {
        let mut rails = Vec::<&RailInfo>::new();
        for rail in self.devices().iter().flat_map(|device| &device.info().rails) {
            if rails.iter().all(|known| known.name != nic(rail)) {
                rails.push(rail);
            }
        }
        rails
    }

    /// Fail-over would hide a fault, so a rail is tested as the only one of its device.
    pub(super) fn open_alone(&self, nic: &str) -> Result<Runtime, Fault> {
        let mut config = self.config.clone();
        let only = [("transport.provider", self.provider()), ("transport.interfaces", &format!("={nic}"))];
        ALONE.into_iter().chain(only).try_for_each(|(key, value)| config.set(key, value))?;
        Ok(Runtime::builder().config(config).build()?)
    }
}

/// Without the `#2` of a NIC that a device repeats.
pub(super) fn nic(rail: &RailInfo) -> &str {
    rail.name.split('#').next().unwrap_or_default()
}
