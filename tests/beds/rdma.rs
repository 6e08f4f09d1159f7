//! The RDMA bed that a test program finds itself on, when `scripts/efa-bed` or `scripts/verbs-bed` has started it.
#![allow(dead_code, reason = "each test program uses a part")]

use std::env;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) enum RdmaBed {
    Efa,
    Verbs,
}

impl RdmaBed {
    pub(crate) fn current() -> Option<Self> {
        match env::var("TEST_BED").ok()?.as_str() {
            "efa" => Some(Self::Efa),
            "verbs" => Some(Self::Verbs),
            other => panic!("TEST_BED is {other:?}; expected efa or verbs"),
        }
    }

    /// The provider that multirail should choose there by itself.
    pub(crate) fn provider(self) -> &'static str {
        match self {
            Self::Efa => "efa",
            Self::Verbs => "verbs;ofi_rxm",
        }
    }

    /// What side 0 or 1 calls a rail. On efa the two share a NIC.
    pub(crate) fn rail_name(self, side: usize, rail: usize) -> String {
        match self {
            Self::Efa => format!("rdmap{}s0", 16 + rail),
            Self::Verbs => format!("r{}{rail}", ["a", "b"][side]),
        }
    }
}

/// For runtimes that share one rail and cut nothing: the first NIC of the bed, or loopback if there is no bed.
pub(crate) fn shared_interface() -> String {
    RdmaBed::current().map_or("lo".into(), |bed| bed.rail_name(0, 0))
}

/// A test that fell back to tcp would pass, and show nothing.
#[track_caller]
pub(crate) fn check_provider(in_use: &str) {
    if let Some(bed) = RdmaBed::current() {
        assert_eq!(in_use, bed.provider());
    }
}
