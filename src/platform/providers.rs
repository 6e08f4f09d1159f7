//! What is known about each libfabric provider, and the order in which they are tried.

use crate::fabric::ofi::Quirks;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Provider {
    /// Exactly as libfabric reports it.
    name: &'static str,
    /// May be chosen without being asked for.
    automatic: bool,
    /// The CPU moves every byte, so one thread cannot fill several rails.
    pub(super) burns_cpu: bool,
    /// Uses no interface, so the interface filter does not apply.
    pub(super) host_only: bool,
    /// A rough one-way figure, for NCCL's cost model.
    pub(super) latency_us: f32,
    pub(crate) quirks: Quirks,
}

const CAUTIOUS: Quirks = Quirks {
    write_notice: false,
    offsets_only: false,
    queue_per_endpoint: false,
    hang_up_first: false,
    native_tcp: false,
    offloads: false,
    dmabuf: false,
    efa: false,
    known_writers: false,
    verbs: false,
    cxi: false,
};
const NOTICES: Quirks = Quirks { write_notice: true, ..CAUTIOUS };
const RDMA_CORE: Quirks = Quirks { offloads: true, dmabuf: true, ..NOTICES };
const EFA: Quirks = Quirks { efa: true, ..RDMA_CORE };

const UNKNOWN: Provider =
    Provider { name: "", automatic: false, burns_cpu: false, host_only: false, latency_us: 20.0, quirks: CAUTIOUS };
const HARDWARE: Provider = Provider { automatic: true, latency_us: 2.0, ..UNKNOWN };
const SOFTWARE: Provider = Provider { burns_cpu: true, ..UNKNOWN };
const NATIVE_TCP: Provider =
    Provider { automatic: true, quirks: Quirks { native_tcp: true, hang_up_first: true, ..NOTICES }, ..SOFTWARE };

/// Best first.
const PROVIDERS: [Provider; 10] = [
    Provider { name: "efa", latency_us: 20.0, quirks: EFA, ..HARDWARE },
    // It has no tags, and no RMA on the older NICs. Wherever it is, `efa` is too.
    Provider {
        name: "efa-direct",
        automatic: false,
        latency_us: 20.0,
        quirks: Quirks { known_writers: true, ..EFA },
        ..HARDWARE
    },
    // Immediate data is off unless the site turns it on. It exports a dmabuf from the address by itself.
    Provider { name: "cxi", quirks: Quirks { offloads: true, cxi: true, ..CAUTIOUS }, ..HARDWARE },
    Provider { name: "verbs;ofi_rxm", quirks: Quirks { verbs: true, ..RDMA_CORE }, ..HARDWARE },
    // The native tcp provider is called `net` in libfabric 1.17, and `tcp` from 1.18.
    Provider { name: "tcp", ..NATIVE_TCP },
    Provider { name: "net", ..NATIVE_TCP },
    // It crashes on a write with immediate data that breaks off.
    Provider {
        name: "tcp;ofi_rxm",
        automatic: true,
        quirks: Quirks { queue_per_endpoint: true, hang_up_first: true, ..CAUTIOUS },
        ..SOFTWARE
    },
    Provider {
        name: "shm",
        host_only: true,
        latency_us: 1.0,
        quirks: Quirks { offsets_only: true, ..NOTICES },
        ..SOFTWARE
    },
    Provider { name: "sockets", ..SOFTWARE },
    Provider { name: "udp;ofi_rxd", ..SOFTWARE },
];

impl Provider {
    pub(crate) fn named(name: &str) -> Self {
        let quirks = Quirks { queue_per_endpoint: name.ends_with(";ofi_rxm"), ..CAUTIOUS };
        PROVIDERS.into_iter().find(|provider| provider.name == name).unwrap_or(Provider { quirks, ..UNKNOWN })
    }
}

/// The providers to try, in order. `filter` is the value of `FI_PROVIDER`.
pub(super) fn candidates(wanted: Option<&str>, filter: Option<&str>) -> Vec<String> {
    let named = |list: &str| list.split(',').flat_map(meanings).collect::<Vec<_>>();
    let mut names = match wanted.filter(|list| !list.starts_with('^')) {
        Some(list) => named(list),
        None => automatic(filter),
    };
    let mut passed = wanted.and_then(|list| list.strip_prefix('^')).map(named).unwrap_or_default();
    names.retain(|name| {
        let is_new = !passed.contains(name);
        passed.push(name.clone());
        is_new
    });
    names
}

fn automatic(filter: Option<&str>) -> Vec<String> {
    let mut names: Vec<_> =
        PROVIDERS.iter().filter(|provider| provider.automatic).map(|provider| provider.name.to_owned()).collect();
    // libfabric applies the filter itself. What it lists has been asked for by name.
    let listed = filter.filter(|list| !list.starts_with('^')).unwrap_or_default().split(',').map(str::trim);
    names.extend(listed.filter(|name| !name.is_empty() && !name.starts_with("ofi_")).flat_map(meanings));
    names
}

/// What a person may mean by `name`, best first.
fn meanings(name: &str) -> Vec<String> {
    match name.to_ascii_lowercase().as_str() {
        // The last is all that remains under FI_PROVIDER=tcp in 1.17, or before the native provider existed.
        "tcp" | "net" => ["tcp", "net", "tcp;ofi_rxm"].map(String::from).into(),
        "verbs" => vec!["verbs;ofi_rxm".into()],
        "udp" => vec!["udp;ofi_rxd".into()],
        name => vec![name.into()],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AUTOMATIC: [&str; 6] = ["efa", "cxi", "verbs;ofi_rxm", "tcp", "net", "tcp;ofi_rxm"];

    #[test]
    fn hardware_comes_first_and_slow_or_local_providers_never_by_themselves() {
        for filter in [None, Some(""), Some("^shm,sockets"), Some("tcp,ofi_rxm"), Some("verbs")] {
            assert_eq!(candidates(None, filter), AUTOMATIC);
        }
    }

    #[test]
    fn a_provider_in_fi_provider_counts_as_asked_for() {
        assert_eq!(candidates(None, Some("shm, UDP"))[AUTOMATIC.len()..], ["shm", "udp;ofi_rxd"]);
    }

    #[test]
    fn a_named_provider_is_never_replaced_by_another_kind() {
        assert_eq!(candidates(Some("efa"), Some("tcp")), ["efa"]);
        assert_eq!(candidates(Some("efa-direct,efa"), Some("efa")), ["efa-direct", "efa"]);
        assert_eq!(candidates(Some("tcp;ofi_rxm"), None), ["tcp;ofi_rxm"]);
        assert_eq!(candidates(Some("NET"), None), candidates(Some("tcp"), None));
    }

    #[test]
    fn a_list_is_tried_in_its_own_order_or_left_out() {
        assert_eq!(candidates(Some("net,verbs,tcp"), None), ["tcp", "net", "tcp;ofi_rxm", "verbs;ofi_rxm"]);
        assert_eq!(candidates(Some("^efa,tcp"), None), ["cxi", "verbs;ofi_rxm"]);
        assert_eq!(candidates(Some("^tcp;ofi_rxm,shm"), Some("shm")), AUTOMATIC[..5]);
    }

    #[test]
    fn notices_are_off_where_they_are_unsafe_or_unproven() {
        let notices = |name| Provider::named(name).quirks.write_notice;
        assert!(!notices("tcp;ofi_rxm") && !notices("cxi") && !notices("psm3"));
        assert!(notices("tcp") && notices("net"));
    }
}
