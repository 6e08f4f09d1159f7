//! Imitates a host's network interfaces and PCI tree, for NCCL and the plugin alike. Only for a case that has
//! namespaces of its own.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use super::bed::output_of;

/// A PCI switch with a GPU and its NICs.
pub(crate) struct Switch<'a> {
    /// Its PCI address.
    pub(crate) gpu: &'a str,
    /// The name and PCI address of each.
    pub(crate) nics: &'a [(&'a str, &'a str)],
}

/// The class and the vendor of a PCI function.
type Kind = [&'static str; 2];
const BRIDGE: Kind = ["0x060400", "0x1000"];
const GPU: Kind = ["0x030200", "0x10de"];
const NIC: Kind = ["0x020000", "0x15b3"];

fn run(command_line: &str) {
    let mut words = command_line.split(' ');
    output_of(Command::new(words.next().unwrap()).args(words)).unwrap();
}

/// Adds an interface on a subnet of its own. All ranks share it, so their traffic never leaves the namespace.
pub(crate) fn add_interface(name: &str, subnet: usize) {
    run(&format!("ip link add {name} up type veth peer name end{subnet}"));
    run(&format!("ip link set end{subnet} up"));
    run(&format!("ip address add 10.78.{subnet}.1/24 dev {name}"));
}

/// Drops all that is sent to the interface on that subnet.
pub(crate) fn cut_interface(subnet: usize) {
    run("nft add table ip cuts");
    run("nft add chain ip cuts input { type filter hook input priority 0 ; }");
    run(&format!("nft add rule ip cuts input ip daddr 10.78.{subnet}.1 drop"));
}

pub(crate) fn mend_interfaces() {
    run("nft delete table ip cuts");
}

/// Replaces `/sys` with that of a host with one CPU and these switches.
pub(crate) fn imitate_machine(switches: &[Switch<'_>]) {
    run("mount -t tmpfs sysfs /sys");
    let cores = std::thread::available_parallelism().map_or(1, usize::from).min(32);
    let node = [("cpulist", &*format!("0-{}", cores - 1)), ("cpumap", &format!("{:08x}", (1_u64 << cores) - 1))];
    write_files("/sys/devices/system/node/node0", &node);

    for (number, switch) in switches.iter().enumerate() {
        // A switch shows as a bridge with another below it for each port.
        let bus = |level: usize| format!("0000:{:02x}", 0x80 + 4 * number + level);
        let root_port = add_function(&format!("/sys/devices/pci{}", bus(0)), &format!("{}:00.0", bus(0)), BRIDGE);
        let upstream = add_function(&root_port, &format!("{}:00.0", bus(1)), BRIDGE);
        let port = |port: usize| add_function(&upstream, &format!("{}:{port:02x}.0", bus(2)), BRIDGE);
        add_function(&port(0), switch.gpu, GPU);
        for (place, (name, address)) in switch.nics.iter().enumerate() {
            link(&format!("/sys/class/net/{name}/device"), &add_function(&port(1 + place), address, NIC));
            write_files(&format!("/sys/class/net/{name}"), &[("speed", "100000")]);
        }
    }
}

/// Gives the function's folder.
fn add_function(parent: &str, address: &str, [class, vendor]: Kind) -> String {
    let folder = format!("{parent}/{address}");
    write_files(&folder, &[("class", class), ("vendor", vendor), ("device", "0x0001"), ("numa_node", "0")]);
    write_files(&folder, &[("subsystem_vendor", "0x0000"), ("subsystem_device", "0x0000")]);
    write_files(&folder, &[("max_link_speed", "16.0 GT/s PCIe"), ("max_link_width", "16")]);
    link(&format!("/sys/bus/pci/devices/{address}"), &folder);
    link(&format!("{folder}/subsystem"), "/sys/bus/pci");

    // NCCL finds a function by way of its bus.
    let (bus, _) = address.rsplit_once(':').unwrap();
    let bus_folder = format!("{parent}/pci_bus/{bus}");
    if !Path::new(&bus_folder).exists() {
        fs::create_dir_all(&bus_folder).unwrap();
        link(&format!("/sys/class/pci_bus/{bus}"), &bus_folder);
    }
    folder
}

fn write_files(folder: &str, files: &[(&str, &str)]) {
    fs::create_dir_all(folder).unwrap();
    for (name, text) in files {
        fs::write(Path::new(folder).join(name), format!("{text}\n")).unwrap();
    }
}

fn link(path: &str, target: &str) {
    fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
    symlink(target, path).unwrap();
}
