//! The runtime and its devices.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use arc_swap::ArcSwap;
use once_cell::sync::OnceCell;
use slog::{Drain, Logger, warn};

use super::engine::Engine;
use super::{Builder, Stats};
use crate::actors::{DeviceMsg, Msg, Patience, Surroundings};
use crate::config::{Config, Tunables};
use crate::error::{Error, ErrorKind, Result};
use crate::platform::accelerator::Direct;
use crate::platform::{self, DeviceInfo, DevicePlan};
use crate::telemetry::Monitor;

/// A host's devices, and the threads that run them. A process may have several.
///
/// Dropping it waits until each peer has acknowledged the completed sends, or is dead.
/// It then stops the threads, and every request that is still open fails.
pub struct Runtime {
    devices: Vec<Device>,
    siblings: Siblings,
    /// As [`Self::set`] has changed it.
    config: Mutex<Config>,
    tunables: Arc<ArcSwap<Tunables>>,
    monitor: Arc<Monitor>,
}

/// Devices beyond the listed ones, which stop with the runtime too. `None` once it has stopped.
type Siblings = Arc<Mutex<Option<Vec<Device>>>>;

impl Runtime {
    /// For a runtime with the user's settings, a few of the program's own, and a logger or none.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Finds the devices. Each opens its NICs and starts its threads when it is first used.
    pub fn new(config: Config, log: Logger) -> Result<Self> {
        let tunables = Arc::new(ArcSwap::from_pointee(config.tunables));
        let level = tunables.clone();
        let log =
            Logger::root(log.filter(move |it| level.load().log_level.accepts(it.level())).ignore_res(), slog::o!());
        config.warnings().iter().for_each(|warning| warn!(log, "{warning}"));
        let plans = platform::discover(&config, &log)?;
        let (shared, siblings) = (Arc::new(config.clone()), Arc::new(Mutex::new(Some(Vec::new()))));
        let monitor = Arc::new(Monitor::new(config.monitoring.clone(), log.clone()));
        let around = Surroundings { tunables: tunables.clone(), log };
        let devices =
            plans.into_iter().map(|plan| Device::new(Arc::new(plan), &shared, &around, &siblings, &monitor)).collect();
        Ok(Self { devices, siblings, config: Mutex::new(config), tunables, monitor })
    }

    /// Changes a setting while traffic runs. That works for those under `timeouts` and `log`, and for
    /// `transport.eager_limit`, `transport.stripe_min` and `transport.stripe_max`.
    pub fn set(&self, key: &str, value: &str) -> Result<()> {
        let mut config = self.config.lock().unwrap_or_else(PoisonError::into_inner);
        let mut changed = config.clone();
        changed.set(key, value)?;
        if !["timeouts.", "log.", "transport.eager_limit", "transport.stripe_"].iter().any(|it| key.starts_with(it)) {
            return Err(Error::new(ErrorKind::Config, format!("`{key}` cannot be changed while the runtime runs")));
        }
        self.tunables.store(Arc::new(changed.tunables));
        self.engines().iter().for_each(|engine| engine.executor.send(Msg::Wake));
        *config = changed;
        Ok(())
    }

    /// Never empty.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// Waits for the peers that answer to acknowledge the completed sends.
    pub(crate) fn flush(&self) {
        Engine::flush(self.engines().iter(), Patience::Brief);
    }

    /// Those that have started.
    fn engines(&self) -> Vec<Arc<Engine>> {
        let siblings = self.siblings.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let devices = self.devices.iter().chain(siblings.iter().flatten());
        devices.filter_map(|device| device.0.engine.get().cloned()).collect()
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let siblings = self.siblings.lock().unwrap_or_else(PoisonError::into_inner).take();
        let engines: Vec<_> = self.devices.iter().chain(siblings.iter().flatten()).filter_map(Device::retire).collect();
        // Otherwise the engines close it, once they have flushed.
        if engines.is_empty() {
            self.monitor.close(true);
        }
        Engine::shut_down(engines, true);
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("devices", &self.devices).finish_non_exhaustive()
    }
}

/// A group of rails that carry traffic together. Clones share it.
#[derive(Clone)]
pub struct Device(Arc<Parts>);

struct Parts {
    plan: Arc<DevicePlan>,
    siblings: Siblings,
    config: Arc<Config>,
    around: Surroundings,
    monitor: Arc<Monitor>,
    engine: OnceCell<Arc<Engine>>,
    direct: OnceCell<Result<Direct, String>>,
    /// Keeps an engine from starting while the runtime stops.
    opening: Mutex<()>,
    stopped: AtomicBool,
}

impl Device {
    fn new(
        plan: Arc<DevicePlan>,
        config: &Arc<Config>,
        around: &Surroundings,
        siblings: &Siblings,
        monitor: &Arc<Monitor>,
    ) -> Self {
        let (config, around, siblings, monitor) = (config.clone(), around.clone(), siblings.clone(), monitor.clone());
        let (engine, direct, opening, stopped) = Default::default();
        Self(Arc::new(Parts { plan, siblings, config, around, monitor, engine, direct, opening, stopped }))
    }

    /// Another device on the same NICs, with endpoints, completion queues and threads of its own.
    pub(crate) fn sibling(&self) -> Self {
        self.sibling_on(self.0.plan.clone())
    }

    /// A sibling that has the rails of `others` after this one's.
    pub(crate) fn merged_with(&self, others: &[&Self]) -> Result<Self> {
        let others: Vec<_> = others.iter().map(|other| &*other.0.plan).collect();
        Ok(self.sibling_on(Arc::new(DevicePlan::merged(&self.0.plan, &others)?)))
    }

    fn sibling_on(&self, plan: Arc<DevicePlan>) -> Self {
        let Parts { config, around, siblings, monitor, .. } = &*self.0;
        let sibling = Self::new(plan, config, around, siblings, monitor);
        match &mut *siblings.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(siblings) => siblings.push(sibling.clone()),
            None => _ = sibling.retire(),
        }
        sibling
    }

    /// Its counters and the health of its rails, at this moment. This opens the device.
    pub fn stats(&self) -> Result<Stats> {
        self.engine()?.call(DeviceMsg::Count)
    }

    /// Its name, provider and rails, as they were found. [`Self::stats`] lists the rails that have opened.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.plan.info
    }

    /// Whether the two are clones.
    #[inline(always)]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// What it can do with accelerator memory, or why nothing.
    pub(crate) fn direct(&self) -> Result<Direct, &str> {
        self.0.direct.get_or_init(|| self.0.plan.direct(&self.0.config)).as_ref().copied().map_err(String::as_str)
    }

    pub(super) fn log(&self) -> &Logger {
        &self.0.around.log
    }

    pub(super) fn engine(&self) -> Result<&Arc<Engine>> {
        if let Some(engine) = self.0.engine.get() {
            return Ok(engine);
        }
        let _opening = self.0.opening.lock().unwrap_or_else(PoisonError::into_inner);
        self.0.engine.get_or_try_init(|| match self.0.stopped.load(Ordering::Relaxed) {
            true => Err(Error::stopped()),
            false => Engine::start(&self.0.plan, &self.0.config, &self.0.around, &self.0.monitor),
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
