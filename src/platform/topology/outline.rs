//! The part of the tree that a person needs to see: CPUs, GPUs, rails, and the switches where they meet.

use std::collections::BTreeMap;

use serde::Serialize;

use super::tree::{Function, Place, Tree};
use crate::platform::DeviceInfo;

/// What a [`Node`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Kind {
    Cpu,
    Bus,
    Switch,
    Gpu,
    Nic,
}

/// A part of a machine, with all that hangs from it.
#[derive(Clone, Debug, Serialize)]
pub struct Node {
    /// What it is.
    pub kind: Kind,
    /// A NUMA node's number, or a PCI address.
    pub id: String,
    /// A CPU's cores, a GPU's maker or a NIC's name.
    pub label: String,
    /// The devices that a NIC is in, or that are nearest to a GPU.
    pub devices: Vec<usize>,
    /// In order of address.
    pub children: Vec<Node>,
}

impl Tree {
    /// The nodes directly below the machine. Empty if neither a GPU nor a rail of `devices` is on a PCI bus.
    pub fn outline(&self, devices: &[DeviceInfo]) -> Vec<Node> {
        let mut leaves = BTreeMap::new();
        let leaf = |function: &Function, kind, label: &str| Node::new(kind, function.address.to_string(), label);
        for gpu in self.accelerators() {
            leaves.insert(gpu.address, (gpu, leaf(gpu, Kind::Gpu, gpu.accelerator_maker().unwrap_or_default())));
        }
        for (index, device) in devices.iter().enumerate() {
            let gpus = device.gpus.iter().map(|gpu| (Some(gpu), ""));
            for (address, name) in device.rails.iter().map(|rail| (rail.pci_address.as_ref(), &*rail.name)).chain(gpus)
            {
                let Some(function) = self.at(address.map(String::as_str)) else { continue };
                let (_, node) =
                    leaves.entry(function.address).or_insert_with(|| (function, leaf(function, Kind::Nic, name)));
                node.devices.extend(Some(index).filter(|index| node.devices.last() != Some(index)));
            }
        }
        if leaves.is_empty() {
            return Vec::new();
        }
        let mut nodes = self.below(0, leaves.into_values().collect());
        for (number, cores) in &self.cores {
            let id = number.to_string();
            if !cores.is_empty() && !nodes.iter().any(|node| node.kind == Kind::Cpu && node.id == id) {
                nodes.push(Node::new(Kind::Cpu, id, cores));
            }
        }
        nodes.sort_by_key(|node| node.id.parse().unwrap_or(u32::MAX));
        nodes
    }

    /// Arranges `leaves`, which have the same first `depth` places above them.
    fn below(&self, depth: usize, leaves: Vec<(&Function, Node)>) -> Vec<Node> {
        let (mut nodes, mut branches) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (function, node) in leaves {
            match function.above.get(depth) {
                Some(&place) => branches.entry(place).or_default().push((function, node)),
                None => nodes.push(node),
            }
        }
        for (place, leaves) in branches {
            let mut children = self.below(depth + 1, leaves);
            let node = match place {
                Place::Numa(number) => {
                    Node::new(Kind::Cpu, number.to_string(), self.cores.get(&number).map_or("", String::as_str))
                }
                Place::Bus(domain, bus) => Node::new(Kind::Bus, format!("{domain:04x}:{bus:02x}"), ""),
                // A bridge that leads to one thing is only a port.
                Place::Bridge(_) if children.len() == 1 => {
                    nodes.append(&mut children);
                    continue;
                }
                Place::Bridge(address) => Node::new(Kind::Switch, address.to_string(), ""),
            };
            nodes.push(Node { children, ..node });
        }
        nodes.sort_by(|a, b| a.id.cmp(&b.id));
        nodes
    }
}

impl Node {
    fn new(kind: Kind, id: String, label: &str) -> Self {
        Self { kind, id, label: label.into(), devices: Vec::new(), children: Vec::new() }
    }
}
