//! `init` and `finalize`, and the one runtime that serves every communicator of the process.

use std::ffi::{c_int, c_void};

use once_cell::sync::OnceCell;

use super::bandwidth::{self, Hash, hash_v6, hash_v10};
use super::devices::{Devices, Labels};
use super::environment::{self, GPUS};
use super::logger::{self, LOG, LogFunction};
use super::setup::{self, Id};
use super::status::{Failure, Outcome, Status, entry, put};
use crate::api::{Device, Runtime};
use crate::config::Config;
use crate::memory::Vendor;

/// Never dropped: NCCL keeps the strings of the properties, and before v11 does not say when it is done.
static PLUGIN: OnceCell<Plugin> = OnceCell::new();

pub(super) struct Plugin {
    runtime: Runtime,
    pub(super) devices: Devices,
}

impl Plugin {
    pub(super) fn get() -> Outcome<&'static Self> {
        PLUGIN.get().ok_or_else(|| Failure::usage("`init` has not succeeded"))
    }

    pub(super) fn device_count(&self) -> usize {
        self.devices.count()
    }

    pub(super) fn device(&self, index: c_int) -> Outcome<(&Device, &Labels)> {
        self.devices.get(index).map(|(device, labels)| (device, labels))
    }

    fn start(vendors: &'static [Vendor], hash: Option<Hash>) -> Outcome<Self> {
        let config = environment::with_vendors(Config::load()?, vendors);
        environment::prepare_libfabric(&config);
        let runtime = Runtime::new(config.clone(), LOG.clone())?;
        environment::prepare_nccl(&config, runtime.devices());
        if let Some(hash) = hash {
            let infos: Vec<_> = runtime.devices().iter().map(Device::info).collect();
            bandwidth::announce(&infos, &config.topology, hash, &environment::log_for(&config));
        }
        Ok(Self { devices: Devices::new(runtime.devices()), runtime })
    }
}

/// `hash` is that of the calling NCCL. Other callers read no topology file.
pub(super) fn init(log: Option<LogFunction>, vendors: &'static [Vendor], hash: Option<Hash>) -> Outcome {
    logger::install(log);
    PLUGIN.get_or_try_init(|| Plugin::start(vendors, hash)).map(drop)
}

pub(super) unsafe extern "C" fn init_v6(log: Option<LogFunction>) -> Status {
    entry("init", || init(log, GPUS, Some(hash_v6)))
}

pub(super) unsafe extern "C" fn init_v10(log: Option<LogFunction>, _profiler: *const c_void) -> Status {
    entry("init", || init(log, GPUS, Some(hash_v10)))
}

pub(super) unsafe extern "C" fn init_v11(
    context: *mut Id,
    _comm_id: u64,
    _config: *const c_void,
    log: Option<LogFunction>,
    _profiler: *const c_void,
) -> Status {
    entry("init", || {
        init(log, GPUS, Some(hash_v10))?;
        let id = Id::fresh();
        // SAFETY: NCCL's contract.
        unsafe { put("ctx", context, id)? };
        Plugin::get()?.devices.enter(id);
        Ok(())
    })
}

pub(super) extern "C" fn finalize(context: Id) -> Status {
    entry("finalize", || {
        setup::reclaim(context);
        if let Some(plugin) = PLUGIN.get() {
            plugin.runtime.flush();
            plugin.devices.leave(context);
        }
        Ok(())
    })
}
