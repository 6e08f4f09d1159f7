//! Fills the tree from sysfs. Containers may hide any of it, so nothing here fails.

use std::fs;
use std::path::{Path, PathBuf};

use super::tree::{Function, NVIDIA, PciAddress, Place, Tree, guid_byte, hex, parse_bus};

impl Tree {
    /// What this process can see of its machine.
    pub fn of_this_host() -> Self {
        Self::under(Path::new("/"))
    }

    /// `root` holds `sys`, `proc` and `dev`.
    pub(crate) fn under(root: &Path) -> Self {
        let functions = entries(&root.join("sys/bus/pci/devices")).filter_map(|link| function(&link));
        let node = |path: PathBuf| Some((name(&path)?.strip_prefix("node")?.parse().ok()?, read(&path, "cpulist")?));
        let mut tree = Self {
            functions: functions.map(|function| (function.address, function)).collect(),
            cores: entries(&root.join("sys/devices/system/node")).filter_map(node).collect(),
        };
        // A container's sysfs shows all of the host's GPUs, but only its own have device files. Where none has one,
        // the driver may not have made them yet.
        let nvidia = tree.accelerators().filter(|gpu| gpu.vendor == NVIDIA).map(|gpu| gpu.address);
        let (ours, others): (Vec<_>, Vec<_>) = nvidia.partition(|&gpu| has_device_file(root, gpu));
        if !ours.is_empty() {
            tree.functions.retain(|address, _| !others.contains(address));
        }
        tree
    }
}

fn function(link: &Path) -> Option<Function> {
    let number = |file| hex(&read(link, file)?);
    let mut function = Function {
        address: PciAddress::parse(name(link)?)?,
        above: Vec::new(),
        class: (number("class")? >> 8) as u16,
        vendor: number("vendor")? as u16,
        product: number("device")? as u16,
        link: None,
        guid_byte: 0,
    };
    if !function.is_nic() && !function.is_bridge() && function.accelerator_maker().is_none() {
        return None;
    }
    let path = fs::canonicalize(link).ok()?;
    let parent = path.parent()?;
    let bridges: Vec<_> = parent.ancestors().map_while(|folder| PciAddress::parse(name(folder)?)).collect();
    let (domain, bus) = parse_bus(name(parent.ancestors().nth(bridges.len())?)?.strip_prefix("pci")?)?;
    // An unknown node reads as -1.
    function.above.extend(read(&path, "numa_node").and_then(|node| node.parse().ok()).map(Place::Numa));
    function.above.push(Place::Bus(domain, bus));
    function.above.extend(bridges.into_iter().rev().map(Place::Bridge));
    // The top speed of both ends counts, as an idle link slows down to save power.
    function.link = link_rate(&path).map(|rate| rate.min(link_rate(parent).unwrap_or(rate)));
    let guid = entries(&path.join("infiniband")).find_map(|device| read(&device, "node_guid"));
    function.guid_byte = guid.map_or(0, |guid| guid_byte(&guid));
    Some(function)
}

/// In GB/s.
fn link_rate(function: &Path) -> Option<f32> {
    let transfers: f32 = read(function, "max_link_speed")?.split(' ').next()?.parse().ok()?;
    // An unknown width reads as 0 or 255.
    let lanes: u8 = read(function, "max_link_width")?.parse().ok().filter(|lanes| (1..=32).contains(lanes))?;
    let coding = if transfers < 8.0 { 8.0 / 10.0 } else { 128.0 / 130.0 };
    Some(transfers * coding * f32::from(lanes) / 8.0)
}

fn has_device_file(root: &Path, gpu: PciAddress) -> bool {
    let facts = read(&root.join(format!("proc/driver/nvidia/gpus/{gpu}")), "information").unwrap_or_default();
    let minor = facts.lines().find_map(|line| line.strip_prefix("Device Minor:"));
    minor.is_some_and(|minor| root.join(format!("dev/nvidia{}", minor.trim())).exists())
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn name(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}

fn read(folder: &Path, file: &str) -> Option<String> {
    Some(fs::read_to_string(folder.join(file)).ok()?.trim().into())
}
