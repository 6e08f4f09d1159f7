//! `init` and `finalize`, and the one runtime that serves every communicator of the process.

use std::ffi::{c_int, c_void};

use once_cell::sync::OnceCell;
use slog::Logger;

use super::abort;
use super::bandwidth::{self, hash_v6, hash_v10};
use super::devices::{Devices, Labels};
use super::environment::{self, GPUS};
use super::listing::{self, Namer};
use super::logger::{self, LOG, LogFunction};
use super::profiler::{self, Callback};
use super::protocols::{self, Choice};
use super::reload;
use super::rma::rma_obstacle;
use super::setup::{self, CHOICES, Id};
use super::status::{Failure, Outcome, Status, entry, entry_that_may_fail, put};
use crate::api::{Device, Runtime};
use crate::config::Config;
use crate::memory::Vendor;

/// Who has loaded the plugin.
#[derive(Clone, Copy)]
pub(super) enum Caller {
    /// With the version of the table that it uses, or of the first that is initialised alike.
    Nccl(u32),
    Neuron,
}

/// Never dropped: NCCL keeps the strings of the properties, and before v11 does not say when it is done.
static PLUGIN: OnceCell<Plugin> = OnceCell::new();

pub(super) struct Plugin {
    runtime: Runtime,
    pub(super) devices: Devices,
    pub(super) config: Config,
    log: Logger,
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

    /// False once NCCL has passed on to another network, where the table has a way to say so.
    pub(super) fn is_in_use(&self) -> bool {
        !CHOICES.is_empty()
    }

    pub(super) fn rma_obstacle(&self) -> Option<String> {
        match self.is_in_use() {
            true => rma_obstacle(&self.config, self.runtime.devices()),
            false => Some("NCCL uses another network".into()),
        }
    }

    fn start(caller: Caller) -> Outcome<Self> {
        let vendors = if let Caller::Neuron = caller { &[Vendor::Neuron] } else { GPUS };
        let config = environment::with_vendors(Config::load()?, vendors);
        environment::prepare_libfabric(&config);
        let (runtime, log) = (Runtime::new(config.clone(), LOG.clone())?, environment::log_for(&config));
        environment::prepare_nccl(&config, runtime.devices());
        abort::configure(&config, if let Caller::Nccl(version) = caller { Some(version) } else { None });
        let Caller::Nccl(version) = caller else {
            return Ok(Self { devices: Devices::new(runtime.devices(), Namer::default()), runtime, config, log });
        };
        let namer = Namer::new(version);
        let shown = listing::arrange(runtime.devices(), version, &namer, &log);
        let infos: Vec<_> = shown.iter().map(Device::info).collect();
        bandwidth::announce(&infos, &config.topology, if version < 10 { hash_v6 } else { hash_v10 }, &log);
        // The tables of 2.26 to 2.29.
        if let 10 | 11 = version {
            reload::take_default_names(&log);
        }
        Ok(Self { devices: Devices::new(&shown, namer), runtime, config, log })
    }
}

pub(super) fn init(log: Option<LogFunction>, caller: Caller, context: Id) -> Outcome {
    logger::install(log);
    let plugin = PLUGIN.get_or_try_init(|| Plugin::start(caller))?;
    // NCCL reads these variables for each communicator, and the program may have changed them since the last.
    protocols::restrict(plugin.runtime.devices(), &plugin.log);
    super::tuner::prepare(&plugin.config.nccl.rules, &plugin.log);
    CHOICES.insert(context, context, Choice::of_this_process(&plugin.config.nccl.rules));
    Ok(())
}

pub(super) unsafe extern "C" fn init_v6<const VERSION: u32>(log: Option<LogFunction>) -> Status {
    entry_that_may_fail("init", || init(log, Caller::Nccl(VERSION), Id::NONE))
}

pub(super) unsafe extern "C" fn init_v10(log: Option<LogFunction>, profiler: Option<Callback>) -> Status {
    profiler::install(profiler);
    // SAFETY: the same contract.
    unsafe { init_v6::<10>(log) }
}

pub(super) unsafe extern "C" fn init_v11<const VERSION: u32>(
    context: *mut Id,
    _comm_id: u64,
    _config: *const c_void,
    log: Option<LogFunction>,
    profiler: Option<Callback>,
) -> Status {
    profiler::install(profiler);
    entry_that_may_fail("init", || {
        let id = Id::fresh();
        init(log, Caller::Nccl(VERSION), id)?;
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
