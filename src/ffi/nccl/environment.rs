//! What the plugin adds to the user's settings, and the variables that it sets for NCCL and libfabric.

use std::env;
use std::ffi::c_int;

use libloading::os::unix::Library;
use slog::{Drain, Logger, info, warn};

use super::logger::LOG;
use crate::api::Device;
use crate::config::Config;
use crate::memory::Vendor;
use crate::platform::ec2::Instance;
use crate::variables;

pub(super) const GPUS: &[Vendor] = Vendor::GPUS;

/// `config` as the NCCL plugin uses it: with GPU memory, and with the defaults of this EC2 instance type.
pub fn as_plugin(config: Config) -> Config {
    with_vendors(config, GPUS)
}

pub(super) fn with_vendors(mut config: Config, vendors: &'static [Vendor]) -> Config {
    if let Some(instance) = Instance::of_this_host(&config) {
        instance.advise(&mut config, env::var("FI_PROVIDER").ok().filter(|list| !list.is_empty()).as_deref());
    }
    // NCCL has shared memory of its own, and gives the plugin a peer on this host only when it wants the NICs used.
    Config { vendors, shared_memory: false, is_polled: true, ..config }
}

/// Must come before libfabric is loaded, which is when it reads its variables.
pub(super) fn prepare_libfabric(config: &Config) {
    // On older kernels EFA otherwise aborts a process that forks, as data loaders do. Neuron's runtime asks to go without.
    if config.vendors == GPUS && Instance::of_this_host(config).is_some() {
        suggest(&log_for(config), "FI_EFA_FORK_SAFE", "1", "so that the process may fork");
    }
}

/// Comes once the start has succeeded, since whatever NCCL falls back to should be left alone.
pub(super) fn prepare_nccl(config: &Config, devices: &[Device]) {
    let (instance, log) = (Instance::of_this_host(config), &log_for(config));
    let expected = instance.as_ref().filter(|instance| instance.should_have_direct() && config.gpu.direct);
    for device in devices {
        let name = &device.info().name;
        match (device.direct(), expected) {
            (Ok(direct), _) => info!(log, "device {name} has GPU Direct: {direct}"),
            (Err(why), Some(Instance { name: instance, .. })) => {
                warn!(log, "device {name} takes only host memory, though {instance} has GPU Direct: {why}");
            }
            (Err(why), None) => info!(log, "device {name} takes only host memory: {why}"),
        }
    }
    if let Some(instance) = instance.filter(|_| config.vendors == GPUS) {
        let reason = format!("which suits {}", instance.name);
        instance.variables(nccl_release()).for_each(|(name, value)| _ = suggest(log, name, value, &reason));
    }
}

pub(super) fn log_for(config: &Config) -> Logger {
    let level = config.tunables.log_level;
    Logger::root(LOG.clone().filter(move |record| level.accepts(record.level())).ignore_res(), slog::o!())
}

/// Sets a variable that the user has not, and says whether it did.
pub(super) fn suggest(log: &Logger, name: &str, value: &str, reason: &str) -> bool {
    let is_set = variables::set_default(name, value);
    if is_set {
        info!(log, "set {name}={value}, {reason}");
    }
    is_set
}

/// Unknown if NCCL is linked statically, or was loaded privately.
fn nccl_release() -> Option<i32> {
    let (program, mut release) = (Library::this(), 0);
    // SAFETY: that is its declaration in `nccl.h`.
    let get = unsafe { program.get::<extern "C" fn(&mut c_int) -> c_int>(b"ncclGetVersion") }.ok()?;
    (get(&mut release) == 0).then_some(release)
}
