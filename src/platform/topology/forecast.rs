//! The devices of a machine that is known only from its hwloc file.

use std::path::Path;

use slog::{Logger, warn};

use super::grouping::{group, is_named};
use super::hwloc::{self, Machine};
use super::listing::{Nic, SPEED_DEFAULT_MBPS, Source, list};
use super::tree::{Function, PciAddress, Tree};
use crate::config::{Config, Protocol, printable};
use crate::error::{Error, ErrorKind, Result};
use crate::platform::interfaces::{self, Candidate};
use crate::platform::{DeviceInfo, RailInfo, providers};

/// The vendors and products of Slingshot's NICs.
const CASSINI: [(u16, u16); 2] = [(0x17db, 0x0501), (0x1590, 0x0371)];

/// The tree in the file at `path`, and the devices that `config` would give there. It does not load libfabric.
pub fn forecast(path: &Path, config: &Config, log: &Logger) -> Result<(Tree, Vec<DeviceInfo>)> {
    config.warnings().iter().for_each(|warning| warn!(log, "{warning}"));
    let machine = hwloc::load(path)?;
    let devices = devices(&machine, config).map_err(|cause| {
        Error::new(ErrorKind::Unavailable, format!("{}: {cause}", printable(&path.to_string_lossy())))
    })?;
    let rails = || devices.iter().flat_map(|device| &device.rails);
    for word in config.topology.groups.0.iter().flatten() {
        if !rails().any(|rail| is_named(word, &rail.name, rail.pci_address.as_deref())) {
            warn!(log, "topology.groups names {word}, which is not a rail of that machine");
        }
    }
    Ok((machine.tree, devices))
}

pub(super) fn devices(machine: &Machine, config: &Config) -> Result<Vec<DeviceInfo>, String> {
    let mut reasons = Vec::new();
    for provider in providers::candidates(config.provider.as_deref(), None) {
        let found = nics_of(&provider, machine);
        let candidate = |nic: &Nic| Candidate {
            name: nic.info.name.clone(),
            ip: None,
            unbindable: false,
            pci_address: nic.info.pci_address.clone(),
        };
        let candidates: Vec<_> = found.iter().map(candidate).collect();
        let rulings = interfaces::judge(&candidates, &config.interfaces, &config.topology);
        let nics: Vec<_> = match interfaces::chosen(&candidates, &rulings) {
            Ok(indices) => indices.into_iter().map(|index| found[index].clone()).collect(),
            Err(reason) => {
                reasons.extend(Some(reason).filter(|reason| !found.is_empty() && !reasons.contains(reason)));
                continue;
            }
        };
        let protocol = if config.protocol == Protocol::Auto { Protocol::Rdma } else { config.protocol };
        let source =
            Source { host: machine.host.as_bytes(), provider: &provider, protocol, tree: &machine.tree, nics: &nics };
        let groups = group(&machine.tree, &nics, &config.topology);
        return Ok(list(&source, &groups, &config.topology).into_iter().map(|(device, _)| device).collect());
    }
    Err(match &config.provider {
        _ if !reasons.is_empty() => format!("no NIC can be used ({})", reasons.join("; ")),
        Some(provider) => format!("it has no NIC for the provider setting `{provider}`"),
        None => "it has no NIC; lstopo leaves them out under --no-io".into(),
    })
}

/// The NICs that a provider would offer, under the kernel's names for them.
fn nics_of(provider: &str, machine: &Machine) -> Vec<Nic> {
    let names_in = |names: &[(PciAddress, String)], nic: &Function| -> Vec<String> {
        names.iter().filter(|(address, _)| *address == nic.address).map(|(_, name)| name.clone()).collect()
    };
    let is_cassini = |nic: &Function| CASSINI.contains(&(nic.vendor, nic.product));
    let mut found = Vec::new();
    for nic in machine.tree.functions.values().filter(|function| function.is_nic()) {
        let (interfaces, rdma_devices) = (names_in(&machine.interfaces, nic), names_in(&machine.rdma_devices, nic));
        let is_efa = nic.efa_generation().is_some();
        // A file made before the driver was loaded has no names.
        let or_address = |names: Vec<String>| if names.is_empty() { vec![nic.address.to_string()] } else { names };
        let names = match provider.split([';', '-']).next() {
            Some("efa") if is_efa => or_address(rdma_devices),
            Some("cxi") if is_cassini(nic) => {
                let unit = interfaces.iter().find_map(|name| name.strip_prefix("cxi").or(name.strip_prefix("hsn")));
                or_address(unit.map(|unit| format!("cxi{unit}")).into_iter().collect())
            }
            Some("verbs") if !is_efa => rdma_devices,
            Some("tcp" | "net") => interfaces,
            _ => continue,
        };
        let speed_mbps = likely_speed_mbps(nic);
        found.extend(names.into_iter().map(|name| Nic {
            info: RailInfo { name, address: String::new(), speed_mbps, pci_address: Some(nic.address.to_string()) },
            pci_path: Some(nic.sysfs_path()),
        }));
    }
    found
}

/// hwloc does not record the speed of a network, so this is the fastest usual one that fits the NIC's PCI link.
fn likely_speed_mbps(nic: &Function) -> u64 {
    let fitting = |link: f32| [800, 400, 200, 100, 50, 25, 10, 1].into_iter().find(|&gbps| gbps as f32 <= link * 8.0);
    // The first EFA NICs show no link.
    let gbps = nic.link.and_then(fitting).or(nic.efa_generation().map(|_| 100));
    gbps.map_or(SPEED_DEFAULT_MBPS, |gbps: u64| gbps * 1000)
}
