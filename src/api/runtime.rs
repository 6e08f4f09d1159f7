//! The runtime and its devices.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use arc_swap::ArcSwap;
use once_cell::sync::OnceCell;
use slog::{Drain, Logger, warn};

use super::engine::Engine;
use crate::actors::Surroundings;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::platform::{self, DeviceInfo, DevicePlan};

/// A host's devices, and the threads that run them. A process may have several.
///
/// Dropping it waits, for at most the linger time, until completed sends have been acknowledged.
/// It then stops the threads, and every request that is still open fails.
#[derive(Debug)]
pub struct Runtime {
    devices: Vec<Device>,
}

impl Runtime {
    /// Finds the devices. Each opens its NICs and starts its threads when it is first used.
    pub fn new(config: Config, log: Logger) -> Result<Self> {
        let tunables = Arc::new(ArcSwap::from_pointee(config.tunables));
        let level = tunables.clone();
        let log =
            Logger::root(log.filter(move |it| level.load().log_level.accepts(it.level())).ignore_res(), slog::o!());
        config.warnings().iter().for_each(|warning| warn!(log, "{warning}"));
        let plans = platform::discover(&config, &log)?;
        let (config, around) = (Arc::new(config), Surroundings { tunables, log });
        let device = |plan| {
            let (engine, opening, stopped) = Default::default();
            Device(Arc::new(Parts { plan, config: config.clone(), around: around.clone(), engine, opening, stopped }))
        };
        Ok(Self { devices: plans.into_iter().map(device).collect() })
    }

    /// Never empty.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// Waits, for at most the linger time, until completed sends have been acknowledged.
    pub(crate) fn flush(&self) {
        Engine::flush(self.devices.iter().filter_map(|device| device.0.engine.get()));
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let engines: Vec<_> = self.devices.iter().filter_map(Device::retire).collect();
        Engine::shut_down(&engines, true);
    }
}

/// A group of rails that carry traffic together. Clones share it.
#[derive(Clone)]
pub struct Device(Arc<Parts>);

struct Parts {
    plan: DevicePlan,
    config: Arc<Config>,
    around: Surroundings,
    engine: OnceCell<Arc<Engine>>,
    /// Keeps an engine from starting while the runtime stops.
    opening: Mutex<()>,
    stopped: AtomicBool,
}

impl Device {
    /// Its name, provider and rails.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.plan.info
    }

    pub(super) fn engine(&self) -> Result<&Arc<Engine>> {
        if let Some(engine) = self.0.engine.get() {
            return Ok(engine);
        }
        let _opening = self.0.opening.lock().unwrap_or_else(PoisonError::into_inner);
        self.0.engine.get_or_try_init(|| match self.0.stopped.load(Ordering::Relaxed) {
            true => Err(Error::stopped()),
            false => Engine::start(&self.0.plan, &self.0.config, &self.0.around),
        })
    }

    fn retire(&self) -> Option<Arc<Engine>> {
        let _opening = self.0.opening.lock().unwrap_or_else(PoisonError::into_inner);
        self.0.stopped.store(true, Ordering::Relaxed);
        self.0.engine.get().cloned()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.info().name).finish()
    }
}
