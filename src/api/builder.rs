//! Putting a runtime's settings together.

use slog::{Discard, Logger, o};

use super::Runtime;
use crate::config::Config;
use crate::error::Result;
use crate::memory::Vendor;

/// Made by [`Runtime::builder`]. Mistakes are reported by [`Self::build`].
#[derive(Debug, Default)]
#[must_use]
pub struct Builder {
    config: Option<Config>,
    settings: Vec<(String, String)>,
    log: Option<Logger>,
    gpu_direct: bool,
}

impl Builder {
    /// Starts from `config`. Without this it starts from [`Config::load`]: the defaults, the user's
    /// file and the environment.
    pub fn config(self, config: Config) -> Self {
        Self { config: Some(config), ..self }
    }

    /// Changes one setting on top of that, as [`Config::set`] does.
    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.settings.push((key.into(), value.into()));
        self
    }

    /// Where warnings of failed rails and silent peers go. Without this, nothing is logged.
    pub fn logger(self, log: Logger) -> Self {
        Self { log: Some(log), ..self }
    }

    /// Starts the CUDA or ROCm driver, and asks the provider to reach [GPU pools](super::Device::gpu_pool) directly.
    pub fn gpu_direct(self) -> Self {
        Self { gpu_direct: true, ..self }
    }

    /// Finds the devices, as [`Runtime::new`] does.
    pub fn build(self) -> Result<Runtime> {
        let mut config = self.config.map_or_else(Config::load, Ok)?;
        self.settings.iter().try_for_each(|(key, value)| config.set(key, value))?;
        if self.gpu_direct {
            config.vendors = Vendor::GPUS;
        }
        Runtime::new(config, self.log.unwrap_or_else(|| Logger::root(Discard, o!())))
    }
}
