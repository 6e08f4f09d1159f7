//! One typed schema: defaults, then a TOML file, then the environment.

#![forbid(unsafe_code)]

mod aws_ofi_nccl;
mod document;
mod environment;
mod file;
mod gpu;
mod interfaces;
mod monitoring;
mod nccl;
mod nesting;
mod schema;
mod settings;
#[cfg(test)]
mod tests;
mod topology;
pub mod units;
mod wording;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use environment::Environment;
pub(crate) use file::read as read_text;
pub(crate) use gpu::{Flush, GpuOptions, InstanceType};
pub(crate) use interfaces::Interfaces;
pub(crate) use monitoring::Monitoring;
pub(crate) use nccl::{AbortOnError, COLLECTIVES, NcclOptions, PROTOCOLS, Rule, Rules};
pub(crate) use schema::{AvType, FabricOptions, Placement, Progress, Protocol, Tunables};
use settings::{LOG_LEVEL, SETTINGS, STRIPE_MAX, STRIPE_MIN, Setting};
pub(crate) use topology::TopologyOptions;
use wording::{closest_setting, list, lookalike};
pub(crate) use wording::{echo, printable};

use crate::memory::Vendor;
use crate::{Error, ErrorKind, Result};

/// The settings of a runtime.
///
/// [`Config::load`] gives what the user has asked for, and [`Config::default`] ignores the environment. Displaying a
/// `Config` gives a TOML file of every setting, with the source of each in a comment.
///
/// ```
/// let mut config = multirail::Config::default();
/// config.set("transport.interfaces", "eth0,eth1")?;
/// config.set("timeouts.peer", "2min")?;
/// assert!(config.to_string().contains(r#"peer = "2min""#));
/// # Ok::<(), multirail::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    /// Names in lower case with commas between, after a `^` if they are to be left out. `None` picks the best.
    pub(crate) provider: Option<String>,
    pub(crate) protocol: Protocol,
    pub(crate) interfaces: Interfaces,
    /// Whether peers on this host are reached through shared memory.
    pub(crate) shared_memory: bool,
    pub(crate) placement: Placement,
    /// Whether progress threads are bound to one core each.
    pub(crate) pin: bool,
    pub(crate) tunables: Tunables,
    pub(crate) fabric: FabricOptions,
    pub(crate) topology: TopologyOptions,
    pub(crate) gpu: GpuOptions,
    pub(crate) monitoring: Monitoring,
    pub(crate) instance_type: InstanceType,
    pub(crate) nccl: NcclOptions,
    /// Not a setting: the vendors whose memory this process's front can be given, best first.
    pub(crate) vendors: &'static [Vendor],
    /// How many times the Open MPI component opens its device.
    pub(crate) mpi_contexts: usize,
    /// Not a setting: this process is an MPI rank. It gets one device, chosen with the host's other ranks in mind.
    pub(crate) is_mpi_rank: bool,
    /// Not a setting: one thread of the application polls for as long as it waits, and so can run the actors.
    pub(crate) is_polled: bool,
    /// By key. A setting that is absent has its default.
    pub(crate) sources: BTreeMap<&'static str, Source>,
    pub(crate) warnings: Vec<String>,
}

/// Where a value came from.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    Default,
    /// A default that had to give way to the setting with this key.
    Follows(&'static str),
    File {
        name: String,
        line: usize,
    },
    Variable(&'static str),
    /// A variable of aws-ofi-nccl.
    Alias(&'static str),
    /// The default on this EC2 instance type.
    Instance(String),
    Program,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            provider: None,
            protocol: Protocol::default(),
            interfaces: Interfaces::default(),
            shared_memory: true,
            placement: Placement::default(),
            pin: true,
            tunables: Tunables::default(),
            fabric: FabricOptions::default(),
            topology: TopologyOptions::default(),
            gpu: GpuOptions::default(),
            monitoring: Monitoring::default(),
            instance_type: InstanceType::default(),
            nccl: NcclOptions::default(),
            vendors: &[],
            mpi_contexts: 1,
            is_mpi_rank: false,
            is_polled: false,
            sources: BTreeMap::new(),
            warnings: Vec::new(),
        }
    }
}

impl Config {
    /// The defaults, overridden by the TOML file that `MULTIRAIL_CONFIG` names, overridden by `MULTIRAIL_*` variables.
    /// The `OFI_NCCL_*` variables of aws-ofi-nccl fill in what neither of those sets.
    ///
    /// # Errors
    ///
    /// The file cannot be read, a key is unknown or a value is wrong. The message gives the place and the choices.
    pub fn load() -> Result<Self> {
        Self::layered(None, &Environment::new(std::env::vars_os()))
    }

    /// Like [`Config::load`], with `path` in place of the file that `MULTIRAIL_CONFIG` names.
    pub fn load_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::layered(Some(path.as_ref()), &Environment::new(std::env::vars_os()))
    }

    /// Remarks on variables that mean nothing, such as misspelt ones, or that could not be followed exactly.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Changes one setting. `key` is `section.name`, and `value` is written as in a variable.
    ///
    /// # Errors
    ///
    /// The key is unknown, or the value is wrong or contradicts another. Nothing has changed then.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let setting = SETTINGS.iter().find(|setting| setting.key == key).ok_or_else(|| {
            let guess = closest_setting(key).map_or(String::new(), |meant| format!(" did you mean `{}`?", meant.key));
            let keys = list(SETTINGS.iter().map(|setting| setting.key));
            invalid(format!("unknown setting {};{guess} valid settings: {keys}", echo(key)))
        })?;
        let mut changed = self.clone();
        changed.assign(setting, value, Source::Program)?;
        *self = changed.reconciled()?;
        Ok(())
    }

    /// Like [`Config::load`], less the `OFI_NCCL_*` variables: in an MPI job or a NIXL agent those are meant for NCCL alone.
    pub(crate) fn load_own() -> Result<Self> {
        let own = std::env::vars_os().filter(|(name, _)| !name.to_string_lossy().starts_with(aws_ofi_nccl::PREFIX));
        Self::layered(None, &Environment::new(own))
    }

    /// Gives a setting the value that suits an EC2 instance type, unless something has set it.
    pub(crate) fn suggest(&mut self, key: &str, value: &str, instance: &str) {
        if let (Source::Default, Some(setting)) = (self.source(key), SETTINGS.iter().find(|it| it.key == key)) {
            _ = self.assign(setting, value, Source::Instance(instance.into()));
        }
    }

    /// These settings as an MPI rank uses them. Its log goes to the job's terminal, so the default level is lower.
    pub(crate) fn for_mpi_rank(self) -> Self {
        Self { is_mpi_rank: true, is_polled: self.mpi_contexts == 1, ..self.quiet() }
    }

    /// For a front that logs to the program's standard error: only warnings, unless the user has asked for more.
    pub(crate) fn quiet(mut self) -> Self {
        if matches!(self.source(LOG_LEVEL), Source::Default) {
            self.tunables.log_level = slog::FilterLevel::Warning;
        }
        self
    }

    /// The defaults, overridden by `text` alone. `name` stands for the file in messages.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn from_toml(text: &str, name: &str) -> Result<Self> {
        let mut config = Self::default();
        document::read(&mut config, text, name)?;
        config.reconciled()
    }

    fn layered(path: Option<&Path>, environment: &Environment) -> Result<Self> {
        let mut config = Self::default();
        let named = || environment.file().map(|(path, variable)| (path, format!(" (named by {variable})")));
        if let Some((path, origin)) = path.map(|path| (path, String::new())).or_else(named) {
            let name = path.to_string_lossy();
            let unreadable = |cause| invalid(format!("cannot read {}{origin}: {cause}", printable(&name)));
            document::read(&mut config, &file::read(path, file::CONFIG_BYTES_MAX).map_err(unreadable)?, &name)?;
        }
        environment.apply(&mut config)?;
        aws_ofi_nccl::apply(environment, &mut config)?;
        config.reconciled()
    }

    fn assign(&mut self, setting: &Setting, text: &str, source: Source) -> Result<()> {
        (setting.read)(self, text.trim()).map_err(|expected| {
            invalid(format!(
                "{source}: invalid value {}{} for {}; {expected}",
                echo(text),
                lookalike(text),
                setting.key
            ))
        })?;
        self.sources.insert(setting.key, source);
        Ok(())
    }

    fn source(&self, key: &str) -> &Source {
        self.sources.get(key).unwrap_or(&Source::Default)
    }

    /// Applies the rules that span settings. It runs after the last layer, since a later one may mend an earlier one.
    fn reconciled(mut self) -> Result<Self> {
        // A bound that gave way earlier may have no more need to.
        let default = Tunables::default();
        for (key, bound, default) in [
            (STRIPE_MIN, &mut self.tunables.stripe_min, default.stripe_min),
            (STRIPE_MAX, &mut self.tunables.stripe_max, default.stripe_max),
        ] {
            if matches!(self.sources.get(key), Some(Source::Follows(_))) {
                self.sources.remove(key);
                *bound = default;
            }
        }
        let Tunables { stripe_min, stripe_max, .. } = self.tunables;
        if stripe_min <= stripe_max {
            return Ok(self);
        }
        match (self.source(STRIPE_MIN), self.source(STRIPE_MAX)) {
            (Source::Default, _) | (Source::Alias(_), Source::File { .. } | Source::Variable(_) | Source::Program) => {
                self.tunables.stripe_min = stripe_max;
                self.sources.insert(STRIPE_MIN, Source::Follows(STRIPE_MAX));
            }
            (_, Source::Default) => {
                self.tunables.stripe_max = stripe_min;
                self.sources.insert(STRIPE_MAX, Source::Follows(STRIPE_MIN));
            }
            (min_source, max_source) => {
                let (min, max) = (units::format_size(stripe_min), units::format_size(stripe_max));
                return Err(invalid(format!(
                    "{min_source}: {STRIPE_MIN} is {min}, but must not exceed {STRIPE_MAX}, \
                     which is {max} ({max_source})"
                )));
            }
        }
        Ok(self)
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&document::write(self))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Follows(key) => write!(f, "default, adjusted to fit {key}"),
            Self::File { name, line } => write!(f, "{name}:{line}"),
            Self::Variable(name) | Self::Alias(name) => f.write_str(name),
            Self::Instance(name) => write!(f, "default on {name}"),
            Self::Program => f.write_str("Config::set"),
        }
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Config, message)
}
