//! Decides which of a provider's interfaces become rails.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::topology::is_named;
use crate::config::{Interfaces, TopologyOptions};

/// Name prefixes of bridges and dummies that lead only to containers and guests on this host.
const HOST_INTERNAL: [&str; 15] = [
    "docker",
    "br-",
    "virbr",
    "podman",
    "lxcbr",
    "lxdbr",
    "cni",
    "cali",
    "cilium_",
    "flannel",
    "kube-",
    "nodelocaldns",
    "vmnet",
    "vboxnet",
    "tunl",
];

/// Name prefixes of VPNs, which are far slower than the links that carry them.
const TUNNELS: [&str; 5] = ["tun", "wg", "tailscale", "zt", "ppp"];

/// One address of one interface.
pub(super) struct Candidate {
    pub(super) name: String,
    pub(super) ip: Option<IpAddr>,
    pub(super) pci_address: Option<String>,
    /// Whether the kernel refuses to bind to `ip`.
    pub(super) unbindable: bool,
}

pub(super) const UNBINDABLE: &str = "its address cannot be bound (`ip address` may show it as tentative or dadfailed)";

/// The index of a candidate, and why it is not a rail if it is not.
pub(super) type Ruling = (usize, Option<&'static str>);

/// Only the best class that a host has is used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Ordinary,
    Tunnel,
    Loopback,
}

impl Candidate {
    /// Without the label of a secondary address, as in `eth0:1`.
    pub(super) fn interface(&self) -> &str {
        self.name.split(':').next().filter(|_| self.ip.is_some()).unwrap_or(&self.name)
    }

    pub(super) fn is_named(&self, word: &str) -> bool {
        is_named(word, &self.name, self.pci_address.as_deref())
    }

    fn class(&self, filter: &Interfaces, groups: &[Vec<String>]) -> Result<Class, &'static str> {
        let class = self.wanted_class(filter, groups)?;
        if self.unbindable { Err(UNBINDABLE) } else { Ok(class) }
    }

    fn wanted_class(&self, filter: &Interfaces, groups: &[Vec<String>]) -> Result<Class, &'static str> {
        let among = |prefixes: &[&str]| prefixes.iter().any(|prefix| self.name.starts_with(prefix));
        match self.ip {
            _ if !filter.admits(&self.name) => Err("left out by the interfaces setting"),
            // Its scope is a local interface number, which means nothing to a peer.
            Some(IpAddr::V6(ip)) if ip.is_unicast_link_local() => Err("only a link-local IPv6 address"),
            _ if groups.iter().flatten().any(|word| self.is_named(word)) => Ok(Class::Ordinary),
            _ if !groups.is_empty() => Err("left out by the groups setting"),
            _ if filter.names_explicitly(&self.name) => Ok(Class::Ordinary),
            _ if among(&HOST_INTERNAL) => Err("internal to this host, so used only when named"),
            _ if among(&TUNNELS) => Ok(Class::Tunnel),
            _ if self.interface() == "lo" => Ok(Class::Loopback),
            _ => Ok(Class::Ordinary),
        }
    }

    /// Lower is better, among the addresses of one interface.
    fn rank(&self) -> (u8, bool) {
        let kind = match self.ip {
            Some(IpAddr::V4(ip)) if ip.is_link_local() => 2,
            Some(IpAddr::V6(_)) => 1,
            _ => 0,
        };
        (kind, self.name != self.interface())
    }
}

/// One ruling for each interface, in natural order of names. Among equal addresses the first wins.
pub(super) fn judge(candidates: &[Candidate], filter: &Interfaces, topology: &TopologyOptions) -> Vec<Ruling> {
    let class = |index: usize| (index, candidates[index].class(filter, &topology.groups.0));
    let mut order: Vec<_> = (0..candidates.len()).map(class).collect();
    order.sort_by_key(|&(index, class)| {
        let candidate = &candidates[index];
        (natural_key(candidate.interface()), candidate.interface(), class.is_err(), candidate.rank())
    });
    order.dedup_by_key(|&mut (index, _)| candidates[index].interface());
    let best = order.iter().filter_map(|(_, class)| class.ok()).min();
    let objection = |class| match class {
        Ok(class) if Some(class) == best => None,
        Ok(Class::Tunnel) => Some("a tunnel, so used only when named or when there is nothing better"),
        Ok(_) => Some("used only when named or when there is nothing else"),
        Err(reason) => Some(reason),
    };
    order.into_iter().map(|(index, class)| (index, objection(class))).collect()
}

/// Whether an interface that libfabric does not offer would be a rail if it did.
pub(super) fn is_missed(name: &str, filter: &Interfaces, topology: &TopologyOptions) -> bool {
    Candidate { name: name.into(), ip: None, pci_address: None, unbindable: false }.class(filter, &topology.groups.0)
        == Ok(Class::Ordinary)
}

/// The indices of the candidates to use. If there are none, the error says why not.
pub(super) fn chosen(candidates: &[Candidate], rulings: &[Ruling]) -> Result<Vec<usize>, String> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    rulings.iter().for_each(|&(index, reason)| by_reason.entry(reason).or_default().push(index));
    by_reason.remove(&None).ok_or_else(|| {
        let line = |(reason, indices): (Option<&str>, Vec<usize>)| {
            let names: Vec<_> = indices.iter().map(|&index| candidates[index].name.as_str()).collect();
            format!("{}: {}", names.join(", "), reason.unwrap_or_default())
        };
        by_reason.into_iter().map(line).collect::<Vec<_>>().join("; ")
    })
}

/// Sorts `eth2` before `eth10`.
fn natural_key(name: &str) -> Vec<(usize, &[u8])> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word of `host` is `name=address`, or only a name.
    fn chosen(host: &str, filter: &str) -> Result<String, String> {
        let words: Vec<_> = host.split(' ').collect();
        let candidate = |word: &&str| {
            let (name, ip) = word.split_once('=').unwrap_or((word, ""));
            Candidate { name: name.into(), ip: ip.parse().ok(), pci_address: None, unbindable: false }
        };
        let candidates: Vec<_> = words.iter().map(candidate).collect();
        let picks = super::chosen(&candidates, &judge(&candidates, &filter.parse().unwrap(), &Default::default()))?;
        Ok(picks.into_iter().map(|index| words[index]).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn rails_come_once_each_in_natural_order() {
        assert_eq!(chosen("ib0 eth10 eth2 eth2 eth1", "auto").unwrap(), "eth1 eth2 eth10 ib0");
    }

    #[test]
    fn the_first_routable_ipv4_address_stands_for_an_interface() {
        let host = "a=fe80::1 a=fd00::1 a=169.254.0.1 a:1=10.0.0.9 a=10.0.0.2 a=10.0.0.1 b=fe80::2 b=fd00::2 c=fe80::3";
        assert_eq!(chosen(host, "auto").unwrap(), "a=10.0.0.2 b=fd00::2");
    }

    #[test]
    fn loopback_and_tunnels_are_last_resorts_and_bridges_none_at_all() {
        assert_eq!(chosen("lo docker0 wg0 eth0", "auto").unwrap(), "eth0");
        assert_eq!(chosen("lo docker0 wg0 eth0", "^eth").unwrap(), "wg0");
        assert_eq!(chosen("lo docker0", "auto").unwrap(), "lo");
        assert_eq!(chosen("lo docker0 wg0 eth0", "lo,docker,eth").unwrap(), "docker0 eth0 lo");
    }

    #[test]
    fn a_bridge_with_no_link_is_missed_only_if_it_was_named() {
        let missed = |name, filter: &str| is_missed(name, &filter.parse().unwrap(), &Default::default());
        assert!(missed("eth1", "auto") && missed("docker0", "docker"));
        assert!(!missed("docker0", "auto") && !missed("wg0", "auto") && !missed("eth1", "ib"));
    }

    #[test]
    fn with_nothing_usable_each_interface_gets_its_reason() {
        assert_eq!(
            chosen("lo=127.0.0.1 lo=::1 docker0 eth0=fe80::1 eth1", "^lo,eth1").unwrap_err(),
            "docker0: internal to this host, so used only when named; eth1, lo: left out by the interfaces setting; \
             eth0: only a link-local IPv6 address"
        );
    }
}
