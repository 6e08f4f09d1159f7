//! What the kernel says about a NIC. Containers may hide any of it.

use std::fs;
use std::path::{Path, PathBuf};

use super::topology::PciAddress;

/// More cores than Linux supports.
const CORES_MAX: usize = 8192;

pub(super) fn speed_mbps(interface: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("/sys/class/net/{interface}/speed")).ok()?;
    // An unknown speed reads as -1, or as that in 32 bits.
    text.trim().parse::<i32>().ok().and_then(|speed| u64::try_from(speed).ok()).filter(|&speed| speed > 0)
}

/// The NIC's directory under `/sys/devices`.
pub(super) fn pci_path(pci_address: Option<&str>, interface: &str) -> Option<PathBuf> {
    let by_address = pci_address.map(|address| format!("/sys/bus/pci/devices/{address}"));
    let by_name = ["net", "infiniband", "cxi"].map(|class| format!("/sys/class/{class}/{interface}/device"));
    let device = by_address.into_iter().chain(by_name).find_map(|link| fs::canonicalize(link).ok())?;
    pci_function(&device).map(Path::to_owned)
}

/// The names of this host's RDMA NICs, whether or not libfabric can use them.
pub(super) fn rdma_nics() -> Vec<String> {
    let classes =
        ["cxi", "infiniband"].into_iter().filter_map(|class| fs::read_dir(format!("/sys/class/{class}")).ok());
    let mut names: Vec<_> = classes.flatten().flatten().map(|nic| nic.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}

/// A virtio interface sits one level below its PCI function, and some have none.
fn pci_function(device: &Path) -> Option<&Path> {
    device.ancestors().find(|path| path.file_name().and_then(|name| PciAddress::parse(name.to_str()?)).is_some())
}

pub(super) fn near_cores(pci_path: &Path) -> Vec<usize> {
    parse_cores(&fs::read_to_string(pci_path.join("local_cpulist")).unwrap_or_default())
}

/// Reads a list such as `0-3,8`.
fn parse_cores(list: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(CORES_MAX))
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn core_lists_have_ranges_and_single_cores() {
        assert_eq!(parse_cores("0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        assert!(parse_cores("\n").is_empty());
    }

    #[test]
    fn the_pci_path_ends_at_a_pci_function() {
        let function = Path::new("/sys/devices/pci0000:00/0000:00:1c.0/0000:3b:00.1");
        assert_eq!(pci_function(function), Some(function));
        assert_eq!(pci_function(&function.join("virtio3")), Some(function));
        assert_eq!(pci_function(Path::new("/sys/devices/platform/virtio-mmio.1/virtio1")), None);
    }
}
