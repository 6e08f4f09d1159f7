//! The settings for accelerator memory, and for the hosts that have it.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GpuOptions {
    /// Whether NICs may reach accelerator memory.
    pub(crate) direct: bool,
    pub(crate) dmabuf: bool,
    pub(crate) flush: Flush,
}

impl Default for GpuOptions {
    fn default() -> Self {
        Self { direct: true, dmabuf: true, flush: Flush::Read }
    }
}

/// How an accelerator is made to see what NICs have written to its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flush {
    /// Each NIC reads some of it back, which cannot overtake that NIC's writes.
    Read,
    Cuda,
    Off,
}

impl Flush {
    pub(super) const NAMES: &[(&str, Self)] = &[("read", Self::Read), ("cuda", Self::Cuda), ("off", Self::Off)];
}

/// Which EC2 instance type's advice applies.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum InstanceType {
    #[default]
    Auto,
    None,
    Named(String),
}

impl FromStr for InstanceType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fits = |c: char| c.is_ascii_alphanumeric() || ".-".contains(c);
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "none" => Ok(Self::None),
            name if name.len() <= 64 && name.contains('.') && name.chars().all(fits) => Ok(Self::Named(name.into())),
            _ => Err("expected auto, none, or an EC2 instance type such as p5.48xlarge".into()),
        }
    }
}

impl fmt::Display for InstanceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::None => "none",
            Self::Named(name) => name,
        })
    }
}
