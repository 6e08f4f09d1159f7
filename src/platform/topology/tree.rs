//! The model of a machine: its PCI functions, each with the way down to it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

pub(super) const NVIDIA: u16 = 0x10de;
const AMD: u16 = 0x1002;
const INTEL: u16 = 0x8086;
const HABANA: u16 = 0x1da3;
const AMAZON: u16 = 0x1d0f;

/// A machine's GPUs, NICs and PCI bridges.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tree {
    pub(crate) functions: BTreeMap<PciAddress, Function>,
    /// The cores of each NUMA node, as in `0-3,8`.
    pub(crate) cores: BTreeMap<u32, String>,
}

impl Tree {
    /// The PCI addresses of the GPUs and other accelerators.
    pub fn gpus(&self) -> impl Iterator<Item = String> {
        self.accelerators().map(|gpu| gpu.address.to_string())
    }

    pub(crate) fn accelerators(&self) -> impl Iterator<Item = &Function> {
        self.functions.values().filter(|function| function.accelerator_maker().is_some())
    }

    /// The function at an address as sysfs spells it.
    pub(crate) fn at(&self, address: Option<&str>) -> Option<&Function> {
        self.functions.get(&PciAddress::parse(address?)?)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PciAddress {
    pub(super) domain: u32,
    pub(super) bus: u8,
    device: u8,
    function: u8,
}

impl PciAddress {
    /// Reads `0000:3b:00.1`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (rest, function) = text.split_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = parse_bus(rest)?;
        let below = |text, limit| u8::try_from(hex(text)?).ok().filter(|&number| number < limit);
        Some(Self { domain, bus, device: below(device, 32)?, function: below(function, 8)? })
    }

    /// The same for all functions of one card.
    pub(crate) fn card(self) -> Self {
        Self { function: 0, ..self }
    }
}

/// Reads `0000:3b`.
pub(super) fn parse_bus(text: &str) -> Option<(u32, u8)> {
    let (domain, bus) = text.split_once(':')?;
    Some((hex(domain)?, hex(bus)?.try_into().ok()?))
}

pub(super) fn hex(text: &str) -> Option<u32> {
    u32::from_str_radix(text.strip_prefix("0x").unwrap_or(text), 16).ok()
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{:x}", self.domain, self.bus, self.device, self.function)
    }
}

/// Something that PCI functions hang from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    Numa(u32),
    /// A root bus, by domain and number.
    Bus(u32, u8),
    Bridge(PciAddress),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Function {
    pub(crate) address: PciAddress,
    /// From the top down: its NUMA node if that is known, its root bus, and any bridges.
    pub(crate) above: Vec<Place>,
    /// The class and the subclass.
    pub(super) class: u16,
    pub(super) vendor: u16,
    pub(super) product: u16,
    /// What its link to the parent can carry, in GB/s.
    pub(crate) link: Option<f32>,
    /// The last byte of an RDMA device's node GUID.
    pub(super) guid_byte: u8,
}

impl Function {
    /// Who made it, if it computes. That leaves out the display adapter of a server's console.
    pub(super) fn accelerator_maker(&self) -> Option<&'static str> {
        match (self.vendor, self.class, self.product) {
            (NVIDIA, 0x0300 | 0x0302, _) => Some("NVIDIA"),
            // ATI's chips from before the Radeon HD, such as the ES1000 and the Rage XL.
            (AMD, 0x0300, 0x4000..0x6000) => None,
            (AMD, 0x0300 | 0x0302 | 0x0380 | 0x1200, _) => Some("AMD"),
            (INTEL, 0x0380, _) | (HABANA, 0x1200, _) => Some("Intel"),
            (AMAZON, _, 0x7064 | 0x7164 | 0x7264 | 0x7364) => Some("Neuron"),
            _ => None,
        }
    }

    pub(super) fn is_nic(&self) -> bool {
        self.class >> 8 == 0x02 || self.class == 0x0c06
    }

    pub(super) fn is_bridge(&self) -> bool {
        self.class == 0x0604
    }

    /// 0 for the first generation of EFA.
    pub(crate) fn efa_generation(&self) -> Option<u16> {
        (self.vendor == AMAZON && self.product >> 4 == 0xefa).then_some(self.product & 0xf)
    }

    /// Which of its card's functions an EFA NIC is. The hypervisor gives those their addresses in either order.
    pub(super) fn place_on_card(&self) -> u8 {
        self.efa_generation().map_or(0, |_| self.guid_byte)
    }

    pub(crate) fn numa_node(&self) -> Option<u32> {
        if let Some(&Place::Numa(node)) = self.above.first() { Some(node) } else { None }
    }

    /// How many places lie above both. More is nearer.
    pub(crate) fn closeness(&self, other: &Self) -> usize {
        self.above.iter().zip(&other.above).take_while(|(ours, theirs)| ours == theirs).count()
    }

    /// Where Linux has it on most machines.
    pub(super) fn sysfs_path(&self) -> PathBuf {
        let folders = self.above.iter().filter_map(|place| match place {
            Place::Numa(_) => None,
            Place::Bus(domain, bus) => Some(format!("pci{domain:04x}:{bus:02x}")),
            Place::Bridge(address) => Some(address.to_string()),
        });
        ["/sys/devices".into()].into_iter().chain(folders).chain([self.address.to_string()]).collect()
    }
}

/// The last byte of a GUID such as `0a1b:2c3d:0000:4f01`.
pub(super) fn guid_byte(guid: &str) -> u8 {
    guid.rsplit(':').next().and_then(hex).map_or(0, |word| word as u8)
}
