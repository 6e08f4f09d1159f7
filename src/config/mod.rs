//! One typed schema: defaults, then a TOML file, then the environment.

mod interfaces;
mod schema;

pub(crate) use interfaces::Interfaces;
pub(crate) use schema::{Placement, Protocol, Tunables};

/// The settings of a runtime.
#[derive(Clone, Debug)]
pub struct Config {
    /// `None` picks the best provider of this host.
    pub(crate) provider: Option<String>,
    pub(crate) protocol: Protocol,
    pub(crate) interfaces: Interfaces,
    pub(crate) placement: Placement,
    /// Whether progress threads are bound to one core each.
    pub(crate) pin: bool,
    pub(crate) tunables: Tunables,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            provider: None,
            protocol: Protocol::default(),
            interfaces: Interfaces::default(),
            placement: Placement::default(),
            pin: true,
            tunables: Tunables::default(),
        }
    }
}
