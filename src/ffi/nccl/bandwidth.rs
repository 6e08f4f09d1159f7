//! Lets NCCL see the whole bandwidth of a device that has several NICs.
//!
//! NCCL caps a device at the PCI link of its `pciPath`, which is one NIC's. `makeVDevice` cannot lift that for our
//! groups: NCCL chooses what to merge, and adds up the members' links only from 2.28. So in every version it gets a
//! topology file in which that link is as wide as those of the whole group. It fills in the rest itself.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_char;
use std::path::{Path, PathBuf};
use std::{env, fs, iter};

use slog::{Logger, info, warn};

use super::environment::suggest;
use super::memory_file;
use crate::config::TopologyOptions;
use crate::platform::DeviceInfo;
use crate::platform::topology::{Function, PciAddress, Place, Tree};
use crate::variables;

pub(super) const MERGE_LEVEL: &str = "NCCL_NET_MERGE_LEVEL";
const FILE_VARIABLE: &str = "NCCL_TOPO_FILE";
/// What NCCL reads if that is not set.
const SITE_FILE: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";

/// In GB/s, a lane at 16 GT/s. Every release of NCCL knows that speed, and takes any width.
const LANE: f32 = 2.0 * 128.0 / 130.0;
/// What NCCL assumes of a link that does not say.
const LINK_DEFAULT: f32 = 8.0 * LANE;

/// Sets the variables through which NCCL learns of `devices`. Call it before any of them is opened.
pub(super) fn announce(devices: &[&DeviceInfo], options: &TopologyOptions, hash: Hash, log: &Logger) {
    // By default NCCL merges the ports of a card, and all devices that have no PCI path.
    let is_arranged = !options.groups.0.is_empty() || options.copies > 1 || devices.iter().any(|it| it.rails.len() > 1);
    if devices.len() > 1 && is_arranged {
        suggest(log, MERGE_LEVEL, "LOC", "because the NICs are grouped already");
    }
    // A parent process may have left its own.
    if env::var(FILE_VARIABLE).is_ok_and(|path| memory_file::is_one(&path)) {
        variables::replace(FILE_VARIABLE, None);
    }
    let Some(text) = describe(&Tree::of_this_host(), devices, hash(&host_identity())) else { return };
    if let Some(theirs) = users_file() {
        return info!(
            log,
            "NCCL takes PCI links from {}, and so may see one NIC's bandwidth for a device",
            theirs.display()
        );
    }
    match memory_file::create("multirail-topology", text.as_bytes()) {
        Ok(path) => _ = suggest(log, FILE_VARIABLE, &path, "so that NCCL sees each device's whole bandwidth"),
        Err(cause) => {
            warn!(log, "cannot make a topology file, so NCCL may see one NIC's bandwidth for a device: {cause}")
        }
    }
}

/// The topology file that NCCL reads if it is given none of ours.
pub(super) fn users_file() -> Option<PathBuf> {
    let named = env::var_os(FILE_VARIABLE).filter(|path| !memory_file::is_one(&path.to_string_lossy()));
    named.map(PathBuf::from).or(Path::new(SITE_FILE).exists().then(|| SITE_FILE.into()))
}

/// An element of the file, by its opening tag.
#[derive(Default)]
struct Elements(BTreeMap<String, Elements>);

impl Elements {
    fn add(&mut self, path: impl IntoIterator<Item = String>) {
        path.into_iter().fold(self, |parent, tag| parent.0.entry(tag).or_default());
    }

    fn write(&self, depth: usize, text: &mut String) {
        for (tag, inside) in &self.0 {
            let (margin, name) = ("  ".repeat(depth), tag.split(' ').next().unwrap_or(tag));
            *text += &format!("{margin}<{tag}>\n");
            inside.write(depth + 1, text);
            *text += &format!("{margin}</{name}>\n");
        }
    }
}

/// The file, unless NCCL finds all that matters without one.
fn describe(tree: &Tree, devices: &[&DeviceInfo], host_hash: u64) -> Option<String> {
    let nics = |device: &DeviceInfo| {
        Vec::from_iter(device.rails.iter().filter_map(|rail| tree.at(rail.pci_address.as_deref())))
    };
    let groups = devices.iter().filter(|device| device.pci_path.is_some()).map(|device| nics(device));
    let groups: Vec<_> = groups.filter(|nics| !nics.is_empty()).collect();
    let widths = widths(tree, &groups);

    let cpu = |node: Option<u32>| format!(r#"cpu numaid="{}" host_hash="{host_hash:#x}""#, node.map_or(-1, i64::from));
    let pci = |address: PciAddress| match widths.get(&address) {
        Some(lanes) => format!(r#"pci busid="{address}" link_speed="16 GT/s" link_width="{lanes}""#),
        None => format!(r#"pci busid="{address}""#),
    };
    let mut cpus = Elements::default();
    for nic in groups.iter().map(|nics| nics[0]) {
        let top = cpu(nic.numa_node());
        if let Some((switch, gpus)) = hidden_switch(tree, nic) {
            gpus.into_iter().chain([nic.address]).for_each(|it| cpus.add([top.clone(), switch.clone(), pci(it)]));
        } else if widths.contains_key(&nic.address) {
            cpus.add(iter::once(top).chain(switches(nic).into_iter().chain([nic.address]).map(pci)));
        }
    }
    if cpus.0.is_empty() {
        return None;
    }
    let mut text = String::from("<system version=\"1\">\n");
    cpus.write(1, &mut text);
    Some(text + "</system>\n")
}

/// The lanes of each link that must stand for others: those from a group's first NIC up to where the group meets.
fn widths(tree: &Tree, groups: &[Vec<&Function>]) -> BTreeMap<PciAddress, u32> {
    let mut carried = BTreeMap::<_, BTreeSet<_>>::new();
    // The functions of a card share its link.
    for nics in groups.iter().filter(|nics| nics.iter().any(|nic| nic.address.card() != nics[0].address.card())) {
        let has_all = |switch: &PciAddress| nics.iter().all(|nic| nic.above.contains(&Place::Bridge(*switch)));
        for link in switches(nics[0]).into_iter().filter(|switch| !has_all(switch)).chain([nics[0].address]) {
            carried.entry(link).or_default().extend(nics.iter().map(|nic| nic.address));
        }
    }
    let rate = |address: &PciAddress| tree.functions.get(address).and_then(|it| it.link).unwrap_or(LINK_DEFAULT);
    let lanes = |(link, nics): (PciAddress, BTreeSet<PciAddress>)| {
        let cards: BTreeMap<_, _> = nics.iter().map(|nic| (nic.card(), rate(nic))).collect();
        (link, (cards.values().sum::<f32>().max(rate(&link)) / LANE).round() as u32)
    };
    carried.into_iter().map(lanes).collect()
}

/// The bridges above `nic` that NCCL's own tree has, from the top. It steps two at a time, over each switch's port.
fn switches(nic: &Function) -> Vec<PciAddress> {
    let bridges = nic.above.iter().filter_map(|place| if let Place::Bridge(it) = place { Some(*it) } else { None });
    let bridges: Vec<_> = bridges.collect();
    bridges.rchunks_exact(2).rev().map(|pair| pair[0]).collect()
}

/// EC2's p4d shows each PCI switch as a root bus, across which NCCL would not use GPU Direct. Bus 0 is the real one.
/// Gives a tag for the switch, and the GPUs on it.
fn hidden_switch(tree: &Tree, nic: &Function) -> Option<(String, Vec<PciAddress>)> {
    let &Place::Bus(0, bus @ 1..) = nic.above.last().filter(|_| nic.efa_generation().is_some())? else { return None };
    let gpus: Vec<_> = tree.accelerators().filter(|gpu| gpu.above == nic.above).map(|gpu| gpu.address).collect();
    let tag = format!(r#"pci busid="ffff:{bus:02x}:00.0" class="0x060400" link_speed="8 GT/s" link_width="16""#);
    (!gpus.is_empty()).then_some((tag, gpus))
}

/// How NCCL turns a host's identity into a number. Before 2.27 it believes the file as to which host a CPU is in, so
/// the file must have the same number.
pub(super) type Hash = fn(&[u8]) -> u64;

fn host_identity() -> Vec<u8> {
    env::var_os("NCCL_HOSTID").map(|id| id.into_encoded_bytes()).unwrap_or_else(|| {
        let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        [rustix::system::uname().nodename().to_bytes(), boot.trim_ascii()].concat()
    })
}

/// That of the releases that use tables up to v9.
pub(super) fn hash_v6(bytes: &[u8]) -> u64 {
    bytes.iter().fold(5381, |sum: u64, &byte| sum.wrapping_mul(33) ^ byte as c_char as u64)
}

/// That of 2.26 and later.
pub(super) fn hash_v10(bytes: &[u8]) -> u64 {
    let stir = |word: u64, shift: u32, factor: u64| (word ^ word >> shift).wrapping_mul(factor);
    let (low, high) = bytes.chunks(8).fold((1 ^ bytes.len() as u64, 1_u64), |(low, high), chunk| {
        let sum = low.wrapping_add(high);
        let word = chunk.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        (stir(sum, 31, 0x9de6_2bbc_8cef_3ce3).wrapping_add(word), stir(high ^ sum, 32, 0x485c_d631_1b59_9e79))
    });
    stir(stir(low, 31, 0xbac3_bd56_2846_de6b).wrapping_add(high), 32, 0x995a_187a_14e7_b445)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::topology::samples::{SWITCHED, Sample};

    /// The file's opening tags below `system`, each after a dot for each level.
    fn outline(machine: &str, settings: &[(&str, &str)]) -> Vec<String> {
        let (tree, devices) = Sample(machine).devices(settings);
        let text = describe(&tree, &devices.iter().collect::<Vec<_>>(), 0xab).unwrap_or_default();
        let brief = |line: &str| {
            let values: Vec<_> = line.split('"').skip(1).step_by(2).collect();
            format!("{}{}", ".".repeat(line.find('<').unwrap() / 2 - 1), values.join(" "))
        };
        text.lines().skip(1).filter(|line| !line.contains("</")).map(brief).collect()
    }

    #[test]
    fn the_first_nic_of_a_group_gets_the_lanes_of_all() {
        let expected = [
            "0 0xab",
            ".0000:11:00.0",
            "..0000:13:00.0 16 GT/s 16",
            "1 0xab",
            ".0000:81:00.0",
            "..0000:83:00.0 16 GT/s 16",
        ];
        assert_eq!(outline(SWITCHED, &[]), expected);
        assert_eq!(outline(SWITCHED, &[("topology.copies", "3"), ("topology.rails", "4")]), expected);
    }

    #[test]
    fn a_switch_that_has_only_part_of_a_group_is_widened_too() {
        let expected = ["1 0xab", ".0000:81:00.0 16 GT/s 24", "..0000:83:00.0 16 GT/s 24"];
        assert_eq!(outline(SWITCHED, &[("topology.groups", "a+b+c")]), expected);
    }

    #[test]
    fn no_file_is_made_where_each_device_has_one_link() {
        assert!(outline(SWITCHED, &[("topology.rails", "1")]).is_empty());
        assert!(outline("bus 10\n bridge 10:00.0\n  mlx 11:00.0 a\n  mlx 11:00.1 b", &[]).is_empty());
        assert!(outline("bus 00\n gpu 00:01.0\n efa 00:02.0 a", &[]).is_empty());
    }

    #[test]
    fn a_switch_that_ec2_shows_as_a_bus_is_put_back() {
        let machine = "bus 10\n efa 10:1b.0 a\n gpu 10:1c.0\n gpu 10:1d.0";
        let switch = ".ffff:10:00.0 0x060400 8 GT/s 16";
        assert_eq!(outline(machine, &[]), ["-1 0xab", switch, "..0000:10:1b.0", "..0000:10:1c.0", "..0000:10:1d.0"]);
        assert!(outline(&machine.replace("efa", "mlx"), &[]).is_empty());
    }

    /// The values are those that `getHash` of NCCL 2.25.1 and 2.26.2 gave.
    #[test]
    fn hosts_are_hashed_as_nccl_does_it() {
        assert_eq!(hash_v6(b"gpu-17.cluster.example"), 0x5e10b6dbf4d7c18e);
        assert_eq!([&b"host0"[..], b"gpu-17.cluster.example"].map(hash_v10), [0x2c4666bb259e0ba1, 0x44b5a3e2f06a2319]);
    }
}
