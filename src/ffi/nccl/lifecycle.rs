//! `init` and `finalize`, and the one runtime that serves every communicator of the process.

use std::ffi::{CString, c_int, c_void};

use once_cell::sync::OnceCell;

use super::environment::{self, GPUS};
use super::logger::{self, LOG, LogFunction};
use super::setup::{self, Id};
use super::status::{Failure, Outcome, Status, entry, put};
use crate::api::{Device, Runtime};
use crate::config::Config;
use crate::memory::Vendor;

/// The size of NCCL's own device tables.
const DEVICES_MAX: usize = 128;

/// Never dropped: NCCL keeps the strings of the properties, and before v11 does not say when it is done.
static PLUGIN: OnceCell<Plugin> = OnceCell::new();

pub(super) struct Plugin {
    runtime: Runtime,
    labels: Vec<Labels>,
}

/// A device's properties that NCCL takes as C strings.
pub(super) struct Labels {
    pub(super) name: CString,
    pub(super) pci_path: Option<CString>,
}

impl Plugin {
    pub(super) fn get() -> Outcome<&'static Self> {
        PLUGIN.get().ok_or_else(|| Failure::usage("`init` has not succeeded"))
    }

    pub(super) fn device_count(&self) -> usize {
        self.labels.len()
    }

    pub(super) fn device(&self, index: c_int) -> Outcome<(&Device, &Labels)> {
        let mut devices = self.runtime.devices().iter().zip(&self.labels);
        usize::try_from(index).ok().and_then(|index| devices.nth(index)).ok_or_else(|| {
            Failure::argument(format!("there is no device {index}; this host has {}", self.device_count()))
        })
    }

    fn start(vendors: &'static [Vendor]) -> Outcome<Self> {
        let config = environment::with_vendors(Config::load()?, vendors);
        environment::prepare_libfabric(&config);
        let runtime = Runtime::new(config.clone(), LOG.clone())?;
        let c_string = |text: &str| CString::new(text.replace('\0', "")).unwrap_or_default();
        let labels = runtime.devices().iter().take(DEVICES_MAX).map(Device::info);
        let labels =
            labels.map(|info| Labels { name: c_string(&info.name), pci_path: info.pci_path.as_deref().map(c_string) });
        let labels = labels.collect();
        environment::prepare_nccl(&config, runtime.devices());
        Ok(Self { runtime, labels })
    }
}

pub(super) fn init(log: Option<LogFunction>, vendors: &'static [Vendor]) -> Outcome {
    logger::install(log);
    PLUGIN.get_or_try_init(|| Plugin::start(vendors)).map(drop)
}

pub(super) unsafe extern "C" fn init_v6(log: Option<LogFunction>) -> Status {
    entry("init", || init(log, GPUS))
}

pub(super) unsafe extern "C" fn init_v10(log: Option<LogFunction>, _profiler: *const c_void) -> Status {
    entry("init", || init(log, GPUS))
}

pub(super) unsafe extern "C" fn init_v11(
    context: *mut Id,
    _comm_id: u64,
    _config: *const c_void,
    log: Option<LogFunction>,
    _profiler: *const c_void,
) -> Status {
    entry("init", || {
        init(log, GPUS)?;
        // SAFETY: NCCL's contract.
        unsafe { put("ctx", context, Id::fresh()) }
    })
}

pub(super) extern "C" fn finalize(context: Id) -> Status {
    entry("finalize", || {
        setup::reclaim(context);
        if let Some(plugin) = PLUGIN.get() {
            plugin.runtime.flush();
        }
        Ok(())
    })
}
