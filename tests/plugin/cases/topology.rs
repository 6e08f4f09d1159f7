//! Several devices: grouping by the PCI tree, virtual devices, and what NCCL is told of their bandwidth.

use std::ffi::{CStr, c_char};
use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, fs};

use super::{MIXED, exchange, expect_no_warning, expect_warning};
use crate::harness::{Case, INVALID_ARGUMENT, MIB, Net, Rank};

const GROUPS: &str = "MULTIRAIL_GROUPS";
const FORCE_MERGE: &str = "NCCL_NET_FORCE_MERGE";
const BOOTSTRAP_DEVICE: &str = "NCCL_OOB_NET_IFNAME";
const FILE: &str = "NCCL_TOPO_FILE";

pub(super) fn cases() -> Vec<Case> {
    let merging = || case!(a_virtual_device_moves_messages_over_its_members).variable(GROUPS, "rail0,rail1,rail2");
    vec![
        merging().on_bed(3).version(9),
        merging().on_bed(3).version(12),
        case!(a_forced_merge_of_nics_with_no_pci_path_is_made_at_once)
            .variable(GROUPS, "rail0,rail1,rail2")
            .variable(FORCE_MERGE, "rail2:1,rail0")
            .variable(BOOTSTRAP_DEVICE, "rail2")
            .on_bed(3),
        case!(nics_with_no_pci_path_are_not_merged_by_distance)
            .variable(GROUPS, "rail0,rail1")
            .variable("NCCL_NET_MERGE_LEVEL", "PIX")
            .on_bed(2),
        case!(a_name_that_nccl_may_have_too_is_marked, "-mr").on_provider("verbs").on_bed(4).version(11),
        case!(a_name_that_nccl_may_have_too_is_marked, "").on_provider("verbs").on_bed(4).version(10),
        case!(a_name_that_nccl_may_have_too_is_marked, "").on_provider("efa").on_bed(4).version(12),
        case!(a_device_that_the_users_topology_file_describes_keeps_its_name).on_provider("verbs").on_bed(2),
        case!(what_cannot_be_merged_is_refused_in_a_way_that_nccl_survives).alone().version(9),
        case!(virtual_devices_are_not_counted_after_a_reload).alone(),
        case!(a_nic_can_be_several_rails_and_several_devices)
            .variable("MULTIRAIL_DEVICE_RAILS", "3")
            .variable("MULTIRAIL_DEVICE_COPIES", "2"),
        case!(each_gpu_gets_a_device_and_nccl_its_whole_bandwidth).on_bed(4).version(8),
        case!(each_gpu_gets_a_device_and_nccl_its_whole_bandwidth)
            .on_bed(4)
            .variable(FILE, "/proc/1/fd/./999")
            .version(12),
        case!(the_users_topology_file_and_merge_level_stand)
            .on_bed(4)
            .variable(FILE, "site.xml")
            .variable("NCCL_NET_MERGE_LEVEL", "PIX"),
    ]
}

#[derive(Debug, PartialEq)]
struct Properties {
    name: String,
    pci_path: Option<String>,
    guid: usize,
    speed: i32,
    members: Vec<i32>,
}

fn properties(rank: &Rank, net: &Net, device: i32) -> Properties {
    let bytes = net.properties(device).unwrap();
    let int = |at: usize| i32::from_ne_bytes(*bytes[at..].first_chunk().unwrap());
    let word = |at: usize| usize::from_ne_bytes(*bytes[at..].first_chunk().unwrap());
    // SAFETY: the first two fields are NULL, or C strings that last as long as the library.
    let text =
        |at| (word(at) != 0).then(|| unsafe { CStr::from_ptr(word(at) as *const c_char) }.to_string_lossy().into());
    let (speed, count) = if rank.version < 9 { (int(32), 0) } else { (int(36), int(64) as usize) };
    let members = (0..count).map(|place| int(68 + 4 * place)).collect();
    Properties { name: text(0).unwrap(), pci_path: text(8), guid: word(16), speed, members }
}

fn a_virtual_device_moves_messages_over_its_members(rank: &Rank) {
    let net = rank.init();
    assert_eq!((net.devices(), net.make_vdevice(2, &[2, 0])), (Ok(3), Ok(3)));
    // Old releases hide every physical device, and ask for each of the rest again by itself.
    assert_eq!((net.make_vdevice(1, &[1]), net.devices()), (Ok(4), Ok(5)));
    let [first, second, third, merged, alone] = [0, 1, 2, 3, 4].map(|device| properties(rank, &net, device));
    assert_eq!((&*merged.name, merged.speed, merged.members), ("rail2+rail0", first.speed + third.speed, vec![2, 0]));
    assert!(merged.guid != first.guid && merged.guid != third.guid);
    assert_eq!(alone, second);
    assert_eq!(net.make_vdevice(3, &[0, 2, 3]).map(|again| properties(rank, &net, again).members), Ok(vec![0, 2]));

    exchange(rank, &net.on_device(3), MIXED, 200);
    let sent = [0, 1, 2].map(|rail| rank.bed().bytes_sent(rail));
    assert!(sent[0] > MIB / 4 && sent[2] > MIB / 4 && sent[1] < MIB / 4, "{sent:?}");
    exchange(rank, &net.on_device(4), MIXED, 10);
    net.finalize();
    expect_no_warning();
}

fn names(rank: &Rank, net: &Net) -> Vec<String> {
    (0..net.devices().unwrap()).map(|device| properties(rank, net, device).name).collect()
}

fn a_forced_merge_of_nics_with_no_pci_path_is_made_at_once(rank: &Rank) {
    let net = rank.init();
    assert_eq!(names(rank, &net), ["rail0+rail2", "rail1"]);
    assert_eq!(properties(rank, &net, 0).speed, 2 * properties(rank, &net, 1).speed);
    assert_eq!((env::var_os(FORCE_MERGE), env::var(BOOTSTRAP_DEVICE).unwrap()), (None, "=rail0+rail2".into()));
    exchange(rank, &net, MIXED, 200);
    let sent = [0, 1, 2].map(|rail| rank.bed().bytes_sent(rail));
    assert!(sent[0] > MIB / 4 && sent[2] > MIB / 4 && sent[1] < MIB / 4, "{sent:?}");
    expect_no_warning();
}

fn nics_with_no_pci_path_are_not_merged_by_distance(rank: &Rank) {
    let net = rank.init();
    assert_eq!((net.make_vdevice(2, &[0, 1]), net.make_vdevice(1, &[0])), (Err(INVALID_ARGUMENT), Ok(2)));
    expect_warning(&["rail0 has no PCI path", "topology.groups"]);
}

fn a_name_that_nccl_may_have_too_is_marked(rank: &Rank, mark: &str) {
    pretend_to_have_gpus(rank);
    rank.set_variable(GROUPS, "rail0,rail1");
    rank.set_variable(FORCE_MERGE, "rail0:1,rail1");
    rank.set_variable(BOOTSTRAP_DEVICE, "^=rail0");
    let net = rank.init();
    assert_eq!(net.make_vdevice(2, &[0, 1]), Ok(2));
    assert_eq!(names(rank, &net), ["rail0", "rail1", "rail0+rail1"].map(|name| format!("{name}{mark}")));
    assert_eq!(env::var(FORCE_MERGE).unwrap(), format!("rail0{mark}:1,rail1{mark}"));
    assert_eq!(env::var(BOOTSTRAP_DEVICE).unwrap(), if mark.is_empty() { "^=rail0" } else { "=rail1-mr" });
}

fn a_device_that_the_users_topology_file_describes_keeps_its_name(rank: &Rank) {
    let file = format!("site{}.xml", rank.index);
    fs::write(&file, r#"<system><cpu><nic><net name="rail1" speed="400000"/></nic></cpu></system>"#).unwrap();
    rank.set_variable(FILE, &file);
    rank.set_variable(GROUPS, "rail0,rail1");
    rank.set_variable(BOOTSTRAP_DEVICE, "rail0");
    assert_eq!(names(rank, &rank.init()), ["rail0-mr", "rail1"]);
    assert_eq!(env::var(BOOTSTRAP_DEVICE).unwrap(), "rail0", "a prefix still matches");
}

fn what_cannot_be_merged_is_refused_in_a_way_that_nccl_survives(rank: &Rank) {
    rank.set_variable("MULTIRAIL_DEVICE_COPIES", "2");
    let net = rank.init();
    assert_eq!(env::var("NCCL_NET_MERGE_LEVEL").unwrap(), "LOC");
    for (count, members, words) in [
        (2, [0, 1], "cannot merge lo with lo/2: both have lo"),
        (2, [0, 2], "no device 2"),
        (0, [0, 1], "1 to 4 members, not 0"),
        (5, [0, 1], "1 to 4 members, not 5"),
        (-1, [0, 1], "not -1"),
    ] {
        assert_eq!(net.make_vdevice(count, &members), Err(INVALID_ARGUMENT));
        expect_warning(&["makeVDevice", words]);
    }
    assert_eq!(net.devices(), Ok(2));
    assert_eq!((0..).take_while(|_| net.make_vdevice(1, &[0]).is_ok()).count(), 128);
    expect_warning(&["128 virtual devices"]);
}

fn virtual_devices_are_not_counted_after_a_reload(rank: &Rank) {
    for _ in 0..3 {
        let [net, other] = [(); 2].map(|()| rank.init());
        assert_eq!((net.devices(), net.make_vdevice(1, &[0])), (Ok(1), Ok(1)));
        other.finalize();
        assert_eq!(net.devices(), Ok(2));
        net.finalize();
        assert_eq!(properties(rank, &net, 1).name, "lo", "NCCL may have kept the plugin loaded");
    }
    assert_eq!([FILE, "NCCL_NET_MERGE_LEVEL"].map(env::var_os), [None, None]);
}

fn a_nic_can_be_several_rails_and_several_devices(rank: &Rank) {
    let net = rank.init();
    let [first, second] = [0, 1].map(|device| properties(rank, &net, device));
    assert_eq!((&*first.name, &*second.name), ("lo+lo#2+lo#3", "lo+lo#2+lo#3/2"));
    assert_ne!(first.guid, second.guid);
    // The two ends of a connection need not be on devices of one number.
    exchange(rank, &net.on_device(rank.index as i32), MIXED, 100);
    net.finalize();
    expect_no_warning();
}

/// Mounts another `/sys`, in which rails 0 and 2 share a switch with one GPU, and rails 1 and 3 with another.
/// `ip netns exec` has given the rank mounts of its own.
fn pretend_to_have_gpus(rank: &Rank) {
    let root = env::current_dir().unwrap().join(format!("sys{}", rank.index));
    let link = |from: String, to: &str| {
        fs::create_dir_all(root.join(&from).parent().unwrap()).unwrap();
        symlink(format!("/sys/{to}"), root.join(from)).unwrap();
    };
    for (node, port) in [0, 1].into_iter().flat_map(|node| [0, 1, 2].map(|port| (node, port))) {
        let (bus, address) = (node + 1, format!("0000:{}{}:00.0", node + 1, port + 3));
        let path = format!("devices/pci0000:{bus}0/0000:{bus}0:00.0/0000:{bus}1:00.0/0000:{bus}2:0{port}.0/{address}");
        let [class, vendor] = if port == 2 { ["0x030200", "0x10de"] } else { ["0x020000", "0x15b3"] };
        let files = ["class", "vendor", "device", "numa_node", "max_link_speed", "max_link_width"];
        fs::create_dir_all(root.join(&path)).unwrap();
        for (file, text) in files.into_iter().zip([class, vendor, "0x1", &node.to_string(), "32.0 GT/s PCIe", "8"]) {
            fs::write(root.join(&path).join(file), text).unwrap();
        }
        link(format!("bus/pci/devices/{address}"), &path);
        if port < 2 {
            link(format!("class/net/rail{}/device", node + 2 * port), &path);
        }
    }
    let mut mount = Command::new("mount");
    assert!(mount.arg("--bind").arg(root).arg("/sys").env_remove("LD_LIBRARY_PATH").status().unwrap().success());
}

fn each_gpu_gets_a_device_and_nccl_its_whole_bandwidth(rank: &Rank) {
    pretend_to_have_gpus(rank);
    let net = rank.init();
    assert_eq!(net.devices(), Ok(2));
    let file = fs::read_to_string(env::var(FILE).unwrap()).unwrap();
    for (device, name, first_nic) in [(0, "rail0+rail2", "0000:13:00.0"), (1, "rail1+rail3", "0000:23:00.0")] {
        let found = properties(rank, &net, device);
        assert_eq!((&*found.name, found.speed), (name, 20_000));
        assert!(found.pci_path.is_some_and(|path| path.starts_with("/sys/devices/pci") && path.ends_with(first_nic)));
        assert!(file.contains(&format!(r#"<pci busid="{first_nic}" link_speed="16 GT/s" link_width="32">"#)), "{file}");
        exchange(rank, &net.on_device(device), MIXED, 20);
    }
    net.finalize();
    expect_no_warning();
}

fn the_users_topology_file_and_merge_level_stand(rank: &Rank) {
    pretend_to_have_gpus(rank);
    assert_eq!(rank.init().devices(), Ok(2));
    assert_eq!([FILE, "NCCL_NET_MERGE_LEVEL"].map(|name| env::var(name).unwrap()), ["site.xml", "PIX"]);
}
