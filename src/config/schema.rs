//! The typed values of the settings, and their defaults.

use std::fmt;
use std::time::Duration;

use slog::FilterLevel;

/// How the stripes of a large message move.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// `Rdma` where the provider has it.
    #[default]
    Auto,
    Rdma,
    SendRecv,
}

impl Protocol {
    pub(super) const NAMES: &[(&str, Self)] =
        &[("auto", Self::Auto), ("rdma", Self::Rdma), ("sendrecv", Self::SendRecv)];
}

/// Which threads run a device's actors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Placement {
    #[default]
    Auto,
    Dedicated,
    Shared,
    Caller,
}

impl Placement {
    pub(super) const NAMES: &[(&str, Self)] =
        &[("auto", Self::Auto), ("dedicated", Self::Dedicated), ("shared", Self::Shared), ("caller", Self::Caller)];
}

/// Who moves data inside the provider.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Progress {
    /// Only our calls do.
    #[default]
    Manual,
    /// The provider may run a thread of its own.
    Auto,
}

impl Progress {
    pub(super) const NAMES: &[(&str, Self)] = &[("manual", Self::Manual), ("auto", Self::Auto)];
}

/// The kind of address vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum AvType {
    /// Whichever the provider prefers.
    #[default]
    Auto,
    Map,
    Table,
}

impl AvType {
    pub(super) const NAMES: &[(&str, Self)] = &[("auto", Self::Auto), ("map", Self::Map), ("table", Self::Table)];
}

/// The settings that are passed on to libfabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FabricOptions {
    pub(crate) progress: Progress,
    pub(crate) av_type: AvType,
    /// The most completions that one read of a queue takes.
    pub(crate) cq_batch: usize,
}

impl FabricOptions {
    pub(crate) const CQ_BATCH_MAX: usize = 256;
}

impl Default for FabricOptions {
    fn default() -> Self {
        Self { progress: Progress::default(), av_type: AvType::default(), cq_batch: 64 }
    }
}

/// The first of `names` that stands for `value`.
pub(super) fn name_of<T: PartialEq>(names: &[(&'static str, T)], value: &T) -> &'static str {
    names.iter().find(|(_, named)| named == value).expect("every value that can be set has a name").0
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(name_of(Self::NAMES, self))
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(name_of(Self::NAMES, self))
    }
}

/// The settings that running actors consult.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tunables {
    /// The largest message that is copied and sent without an advert. `None` follows the provider.
    pub(crate) eager_limit: Option<usize>,
    /// Never above `stripe_max`.
    pub(crate) stripe_min: usize,
    pub(crate) stripe_max: usize,
    /// How long a peer may be silent on every path before its requests fail.
    pub(crate) peer_timeout: Option<Duration>,
    /// How long one path may be silent, while another answers, before traffic leaves it.
    pub(crate) path_timeout: Duration,
    /// How long close and exit wait for completed sends to be acked.
    pub(crate) linger: Duration,
    pub(crate) log_level: FilterLevel,
}

impl Default for Tunables {
    fn default() -> Self {
        Self {
            eager_limit: None,
            stripe_min: 64 << 10,
            stripe_max: 4 << 20,
            peer_timeout: Some(Duration::from_secs(60)),
            path_timeout: Duration::from_millis(200),
            linger: Duration::from_secs(5),
            log_level: FilterLevel::Info,
        }
    }
}
