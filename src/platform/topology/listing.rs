//! Turns groups of NICs into the devices that users see: their names, speeds and identities.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::grouping::{Group, is_named};
use super::tree::{Function, Tree};
use crate::config::{Protocol, TopologyOptions};
use crate::platform::providers::Provider;
use crate::platform::{DeviceInfo, RailInfo};

/// For links that report no speed, such as loopback and most virtual ones.
pub(crate) const SPEED_DEFAULT_MBPS: u64 = 10_000;

/// A NIC that can be a rail.
#[derive(Clone, Debug)]
pub(crate) struct Nic {
    pub(crate) info: RailInfo,
    pub(crate) pci_path: Option<PathBuf>,
}

impl Nic {
    pub(super) fn function<'a>(&self, tree: &'a Tree) -> Option<&'a Function> {
        tree.at(self.info.pci_address.as_deref()).filter(|function| function.is_nic())
    }

    pub(crate) fn is_named(&self, word: &str) -> bool {
        is_named(word, &self.info.name, self.info.pci_address.as_deref())
    }
}

/// Where a host's devices come from.
pub(crate) struct Source<'a> {
    pub(crate) host: &'a [u8],
    pub(crate) provider: &'a str,
    pub(crate) protocol: Protocol,
    pub(crate) tree: &'a Tree,
    pub(crate) nics: &'a [Nic],
}

/// Each device with its group. The copies of one device are adjacent.
pub(crate) fn list<'g>(
    source: &Source<'_>,
    groups: &'g [Group],
    options: &TopologyOptions,
) -> Vec<(DeviceInfo, &'g Group)> {
    let listed: Vec<_> = groups.iter().flat_map(|group| std::iter::repeat_n(group, options.copies)).collect();
    // Listing a NIC again adds no bandwidth, so its listings share what it has.
    let mut listings = vec![0; source.nics.len()];
    listed.iter().flat_map(|group| &group.rails).for_each(|&index| listings[index] += 1);
    let share = |&index: &usize| source.nics[index].info.speed_mbps as f64 / f64::from(listings[index]);

    let mut device_names = Numbering::default();
    let describe = |group: &'g Group| {
        let mut rail_names = Numbering::default();
        let rail = |&index: &usize| {
            let info = &source.nics[index].info;
            RailInfo { name: rail_names.distinct(&info.name, '#'), ..info.clone() }
        };
        let rails: Vec<_> = group.rails.iter().map(rail).collect();
        let name = device_names.distinct(&rails.iter().map(|rail| &*rail.name).collect::<Vec<_>>().join("+"), '/');
        let first = &source.nics[group.rails[0]];
        let info = DeviceInfo {
            guid: guid(source.host, &name),
            name,
            provider: source.provider.into(),
            protocol: source.protocol.to_string(),
            pci_path: first.pci_path.as_ref().map(|path| path.display().to_string()),
            speed_mbps: (group.rails.iter().map(share).sum::<f64>().round() as u64).max(1),
            latency_us: options.latency.map_or_else(|| latency_us(source, first), |set| set.as_micros() as f32),
            gpus: group.gpus.iter().map(ToString::to_string).collect(),
            rails,
        };
        (info, group)
    };
    listed.into_iter().map(describe).collect()
}

/// EFA's are the figures that NCCL's choice of algorithm has been tuned with there.
fn latency_us(source: &Source<'_>, nic: &Nic) -> f32 {
    match nic.function(source.tree).and_then(Function::efa_generation) {
        Some(0 | 1) => 75.0,
        Some(_) => 35.0,
        None => Provider::named(source.provider).latency_us,
    }
}

/// NCCL takes devices with one guid for ports of one NIC, even across hosts.
pub(crate) fn guid(host: &[u8], device: &str) -> u64 {
    u64::from(crc32fast::hash(host)) << 32 | u64::from(crc32fast::hash(device.as_bytes()))
}

/// NCCL and the counters both take things with one name for one thing.
#[derive(Default)]
struct Numbering(BTreeMap<String, usize>);

impl Numbering {
    fn distinct(&mut self, name: &str, mark: char) -> String {
        match *self.0.entry(name.into()).and_modify(|count| *count += 1).or_insert(1) {
            1 => name.into(),
            count => format!("{name}{mark}{count}"),
        }
    }
}
