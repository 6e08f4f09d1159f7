//! Small machines for tests, described once and written both as hwloc XML and as sysfs.

use std::fmt::Write;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::Tree;

/// One part on each line, indented by a space for each level:
///
/// | Line | Part |
/// |---|---|
/// | `cpu 0` | a NUMA node with four cores |
/// | `bus 10` | a root bus |
/// | `bridge 10:00.0`, `gpu 13:00.0`, `vga 00:03.0` | a PCI function |
/// | `efa 12:00.0 rdma0 1` | an EFA NIC with its name, and perhaps its place on the card |
/// | `mlx 12:00.0 mlx5_0`, `eth 12:00.0 eth0` | other NICs |
pub(crate) struct Sample<'a>(pub(crate) &'a str);

struct Part<'a> {
    depth: usize,
    kind: &'a str,
    id: &'a str,
    name: &'a str,
    place_on_card: &'a str,
}

impl Part<'_> {
    /// The class, vendor, product, and lanes at 16 GT/s.
    fn hardware(&self) -> (&str, &str, &str, u8) {
        match self.kind {
            "bridge" => ("0604", "1000", "c030", 16),
            "gpu" => ("0302", "10de", "2330", 16),
            "vga" => ("0300", "1002", "515e", 1),
            "efa" => ("0200", "1d0f", "efa1", 8),
            "mlx" => ("0207", "15b3", "101b", 16),
            "eth" => ("0200", "8086", "1572", 4),
            other => panic!("unknown part {other}"),
        }
    }

    fn guid(&self) -> String {
        format!("0a1b:2c3d:0000:4f0{}", self.place_on_card)
    }
}

impl Sample<'_> {
    fn parts(&self) -> Vec<Part<'_>> {
        let lines = || self.0.lines().filter(|line| !line.trim().is_empty());
        let indent = |line: &str| line.len() - line.trim_start().len();
        let margin = lines().map(indent).min().unwrap_or(0);
        let parts = lines().map(|line| {
            let mut words = line.split_whitespace();
            let [kind, id, name, place_on_card] = [(); 4].map(|()| words.next().unwrap_or("0"));
            Part { depth: indent(line) - margin, kind, id, name, place_on_card }
        });
        parts.collect()
    }

    /// As hwloc writes it in format 1 or 2.
    pub(crate) fn xml(&self, format: u8) -> String {
        let version = if format == 2 { r#" version="2.0""# } else { "" };
        let mut xml = format!(
            "<?xml version=\"1.0\"?>\n<!DOCTYPE topology SYSTEM \"hwloc.dtd\">\n<topology{version}>\n\
             <object type=\"Machine\" nodeset=\"0x00000003\">\n"
        );
        let mut depth = 0;
        for part in self.parts() {
            xml += &"</object>\n".repeat(depth - part.depth);
            depth = part.depth + 1;
            let Part { kind, id, name, .. } = part;
            if kind == "cpu" {
                let number: u32 = id.parse().unwrap();
                let node = format!(r#"<object type="NUMANode" os_index="{id}" cpuset="{:#x}""#, 0xf << (4 * number));
                match format {
                    1 => writeln!(xml, r#"{node}><object type="Socket"/>"#),
                    _ => writeln!(xml, r#"<object type="Package" nodeset="{:#x}">{node}/>"#, 1 << number),
                }
            } else if kind == "bus" {
                writeln!(xml, r#"<object type="Bridge" bridge_type="0-1" bridge_pci="0000:[{id}-ff]">"#)
            } else {
                let (class, vendor, product, lanes) = part.hardware();
                let object = if kind == "bridge" { "Bridge" } else { "PCIDev" };
                let (rate, guid) = (16.0 * (128.0 / 130.0) * f32::from(lanes) / 8.0, part.guid());
                let inside = match kind {
                    "efa" | "mlx" => format!(
                        r#"<object type="OSDev" name="{name}" osdev_type="3"><info name="NodeGUID" value="{guid}"/></object>"#
                    ),
                    "eth" => format!(r#"<object type="OSDev" name="{name}" osdev_type="2"/>"#),
                    _ => String::new(),
                };
                let pci_type = format!("{class} [{vendor}:{product}] [0000:0000] 00");
                writeln!(
                    xml,
                    r#"<object type="{object}" pci_busid="0000:{id}" pci_type="{pci_type}" pci_link_speed="{rate}">{inside}"#
                )
            }
            .unwrap();
        }
        xml + &"</object>\n".repeat(depth + 1) + "</topology>\n"
    }

    /// Makes `sys` under `root`.
    pub(crate) fn write_sysfs(&self, root: &Path) {
        let write = |path: &Path, file: &str, text: &str| {
            let path = path.join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        let (devices, links) = (root.join("sys/devices"), root.join("sys/bus/pci/devices"));
        fs::create_dir_all(&links).unwrap();
        let mut open = vec![(devices.clone(), "-1")];
        for part in self.parts() {
            open.truncate(part.depth + 1);
            let ((parent, node), id) = (open[part.depth].clone(), part.id);
            if part.kind == "cpu" {
                let first = 4 * id.parse::<u32>().unwrap();
                write(&devices, &format!("system/node/node{id}/cpulist"), &format!("{first}-{}", first + 3));
                open.push((parent, id));
            } else if part.kind == "bus" {
                open.push((parent.join(format!("pci0000:{id}")), node));
            } else {
                let ((class, vendor, product, lanes), path) = (part.hardware(), parent.join(format!("0000:{id}")));
                write(&path, "class", &format!("0x{class}00"));
                write(&path, "vendor", &format!("0x{vendor}"));
                write(&path, "device", &format!("0x{product}"));
                write(&path, "numa_node", node);
                write(&path, "max_link_speed", "16.0 GT/s PCIe");
                write(&path, "max_link_width", &lanes.to_string());
                if ["efa", "mlx"].contains(&part.kind) {
                    write(&path, &format!("infiniband/{}/node_guid", part.name), &part.guid());
                }
                symlink(&path, links.join(format!("0000:{id}"))).unwrap();
                open.push((path, node));
            }
        }
    }

    /// The tree, and the devices that it gives under `settings`.
    pub(crate) fn devices(&self, settings: &[(&str, &str)]) -> (Tree, Vec<crate::DeviceInfo>) {
        let mut config = crate::Config::default();
        settings.iter().for_each(|(key, value)| config.set(key, value).unwrap());
        let machine = super::hwloc::parse(&self.xml(2)).unwrap();
        let devices = super::forecast::devices(&machine, &config).unwrap();
        (machine.tree, devices)
    }
}

/// Two GPUs, each on a switch with two NICs, and a NIC for management. Names do not follow addresses.
pub(crate) const SWITCHED: &str = "
cpu 0
 bus 00
  vga 00:03.0
  eth 00:05.0 eth0
 bus 10
  bridge 10:00.0
   bridge 11:00.0
    bridge 12:00.0
     efa 13:00.0 d
    bridge 12:01.0
     efa 14:00.0 c
    bridge 12:02.0
     gpu 15:00.0
cpu 1
 bus 80
  bridge 80:00.0
   bridge 81:00.0
    bridge 82:00.0
     efa 83:00.0 a
    bridge 82:01.0
     efa 84:00.0 b
    bridge 82:02.0
     gpu 85:00.0
";
