use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::samples::{SWITCHED, Sample};
use super::*;
use crate::config::{Config, TopologyOptions};

/// The names of the devices, with spaces between.
fn names(machine: &str, settings: &[(&str, &str)]) -> String {
    Sample(machine).devices(settings).1.into_iter().map(|device| device.name).collect::<Vec<_>>().join(" ")
}

fn without(machine: &str, words: &[&str]) -> String {
    machine.lines().filter(|line| !words.iter().any(|word| line.contains(word))).collect::<Vec<_>>().join("\n")
}

/// `gpus` GPUs and `nics` NICs on one bus.
fn flat(gpus: usize, nics: usize) -> String {
    let gpus = (0..gpus).map(|n| format!(" gpu 20:{n:02x}.0\n"));
    format!("bus 10\n{}", gpus.chain((0..nics).map(|n| format!(" mlx 10:{n:02x}.0 n{n}\n"))).collect::<String>())
}

fn sizes(machine: &str) -> Vec<usize> {
    Sample(machine).devices(&[]).1.iter().map(|device| device.rails.len()).collect()
}

#[test]
fn sysfs_and_both_formats_of_hwloc_give_one_tree() {
    for machine in [SWITCHED, "bus 00\n gpu 00:01.0\n efa 00:02.0 a 1"] {
        let root = tempfile::tempdir().unwrap();
        Sample(machine).write_sysfs(root.path());
        let live = Tree::under(root.path());
        assert!(live.functions.len() >= 2);
        for format in [1, 2] {
            assert_eq!(hwloc::parse(&Sample(machine).xml(format)).unwrap().tree, live, "format {format}");
        }
    }
}

#[test]
fn each_gpu_gets_the_nics_on_its_switch_in_order_of_address() {
    let (_, devices) = Sample(SWITCHED).devices(&[]);
    let [first, second] = &devices[..] else { panic!("{devices:#?}") };
    assert_eq!((&*first.name, &*second.name), ("d+c", "a+b"));
    assert_eq!([&first.gpus, &second.gpus], [&["0000:15:00.0"], &["0000:85:00.0"]]);
    assert_eq!((&*first.provider, first.speed_mbps, first.latency_us), ("efa", 200_000, 75.0));
    let path = "/sys/devices/pci0000:10/0000:10:00.0/0000:11:00.0/0000:12:00.0/0000:13:00.0";
    assert_eq!(first.pci_path.as_deref(), Some(path));
    assert_ne!(first.guid, second.guid);
}

#[test]
fn gpus_at_one_place_share_out_its_nics() {
    assert_eq!(names(&flat(2, 4), &[]), "n0+n1 n2+n3");
    assert_eq!([sizes(&flat(2, 3)), sizes(&flat(8, 1)), sizes(&flat(1, 9))], [vec![2, 1], vec![1], vec![5, 4]]);
    let (_, devices) = Sample(&flat(4, 2)).devices(&[]);
    assert_eq!(devices.iter().map(|device| device.gpus.len()).collect::<Vec<_>>(), [2, 2]);
}

#[test]
fn with_no_gpu_the_nics_make_as_few_devices_as_can_hold_them() {
    assert_eq!(names(&without(SWITCHED, &["gpu"]), &[]), "a+b+c+d");
    assert_eq!([1, 8, 9, 17].map(|nics| sizes(&flat(0, nics))), [vec![1], vec![8], vec![5, 4], vec![6, 6, 5]]);
}

#[test]
fn a_nearer_gpu_comes_first_and_a_nic_near_none_stays_alone() {
    let machine = "
        cpu 0
         bus 10
          gpu 10:01.0
         bus 20
          gpu 20:01.0
          mlx 20:02.0 beside
         bus 30
          mlx 30:01.0 spare
        cpu 1
         bus 01
          mlx 01:01.0 far0
          mlx 01:02.0 far1";
    let (_, devices) = Sample(machine).devices(&[]);
    let served: Vec<_> = devices.iter().map(|device| format!("{}:{}", device.name, device.gpus.concat())).collect();
    assert_eq!(served, ["beside:0000:20:01.0", "spare:0000:10:01.0", "far0:", "far1:"]);
}

#[test]
fn rail_order_is_the_same_whichever_address_a_cards_first_function_has() {
    let host = |places: [u8; 4]| {
        let nic = |(n, place)| format!(" efa 10:0{n}.0 card{}f{place} {place}\n", n / 2);
        format!("bus 10\n gpu 10:1f.0\n{}", places.into_iter().enumerate().map(nic).collect::<String>())
    };
    for places in [[0, 1, 0, 1], [1, 0, 0, 1], [1, 0, 1, 0]] {
        assert_eq!(names(&host(places), &[]), "card0f0+card0f1+card1f0+card1f1");
    }
    // Other NICs' GUIDs are serial numbers.
    assert_eq!(names("bus 10\n gpu 10:1f.0\n mlx 10:00.0 a 7\n mlx 10:01.0 b 3", &[]), "a+b");
}

#[test]
fn a_host_short_of_nics_keeps_its_other_devices_whole() {
    assert_eq!(names(&without(SWITCHED, &["13:00.0"]), &[]), "c a+b");
    let (_, devices) = Sample(SWITCHED).devices(&[("transport.interfaces", "=a,b")]);
    assert!(matches!(&devices[..], [only] if only.name == "a+b" && only.gpus.len() == 2), "{devices:#?}");
}

#[test]
fn a_container_counts_only_the_gpus_that_it_can_open() {
    let root = tempfile::tempdir().unwrap();
    assert_eq!(Tree::under(root.path()), Tree::default());
    Sample(SWITCHED).write_sysfs(root.path());
    for (minor, gpu) in ["0000:15:00.0", "0000:85:00.0"].iter().enumerate() {
        let folder = root.path().join("proc/driver/nvidia/gpus").join(gpu);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("information"), format!("Model: \t H100\nDevice Minor: \t {minor}\n")).unwrap();
    }
    assert_eq!(Tree::under(root.path()).gpus().count(), 2, "no device file has been made yet");
    fs::create_dir(root.path().join("dev")).unwrap();
    fs::write(root.path().join("dev/nvidia1"), "").unwrap();
    assert_eq!(Tree::under(root.path()).gpus().collect::<Vec<_>>(), ["0000:85:00.0"]);
}

#[test]
fn interfaces_with_no_place_stay_together_and_an_mpi_rank_gets_one_device() {
    let (tree, devices) = Sample(SWITCHED).devices(&[]);
    let placed = devices.iter().map(|device| device.rails[0].clone());
    let unplaced = ["bond0", "bond1"].map(|name| crate::RailInfo {
        name: name.into(),
        pci_address: None,
        ..devices[0].rails[0].clone()
    });
    let nics: Vec<_> = unplaced.into_iter().chain(placed).map(|info| Nic { info, pci_path: None }).collect();
    let rails = |groups: Vec<Group>| groups.into_iter().map(|group| group.rails).collect::<Vec<_>>();
    let mut options = TopologyOptions::default();
    assert_eq!(rails(group(&tree, &nics, &options)), [vec![2], vec![3], vec![0, 1]]);
    assert_eq!(rails(in_one_group(&tree, &nics, &options, |order| order.reverse())), [[3, 2, 1, 0]]);
    options.groups = "a+bond1,a+d".parse().unwrap();
    options.rails = Some(2);
    assert_eq!(rails(in_one_group(&tree, &nics, &options, |order| order.reverse())), [[3, 2]]);
}

#[test]
fn settings_overrule_the_tree() {
    let with = |key, value| names(SWITCHED, &[(key, value)]);
    assert_eq!(with("topology.groups", "b+0000:13:00.0,gone,a-rdm+gone"), "b+d a");
    assert_eq!(with("topology.groups", "eth0"), "eth0");
    assert_eq!(with("transport.provider", "tcp"), "eth0");
    assert_eq!(with("topology.rails", "1"), "d a");
    assert_eq!(with("topology.rails", "3"), "d+c+d#2 a+b+a#2");
    assert_eq!(with("topology.copies", "2"), "d+c d+c/2 a+b a+b/2");
    assert_eq!(Sample(SWITCHED).devices(&[("topology.latency", "9us")]).1[1].latency_us, 9.0);
}

#[test]
fn a_nic_that_is_listed_again_adds_no_speed() {
    let speeds =
        |settings| Sample(SWITCHED).devices(settings).1.iter().map(|it| it.speed_mbps / 1000).collect::<Vec<_>>();
    assert_eq!(speeds(&[("topology.groups", "a+a,b+c,c")]), [100, 150, 50]);
    assert_eq!(speeds(&[("topology.copies", "2")]), [100; 4]);
}

#[test]
fn a_guid_is_stable_and_tells_hosts_and_devices_apart() {
    assert_eq!(guid(b"a", "b"), 0xe8b7_be43_71be_eff9);
    assert!(guid(b"a", "eth0") != guid(b"a", "eth1") && guid(b"a", "eth0") != guid(b"b", "eth0"));
}

#[test]
fn each_kind_of_broken_file_is_refused_with_its_line() {
    let good = Sample(SWITCHED).xml(2);
    let many = (0..5000).map(|n| format!("<object type='NUMANode' os_index='{n}'/>")).collect::<String>();
    let functions = |kind: &str| {
        let function = |n| format!("<object type='PCIDev' pci_busid='{n}:00:00.0' pci_type='{kind}'/>");
        format!("<topology>{}", (0..5000).map(function).collect::<String>())
    };
    for (text, line, words) in [
        (String::new(), 1, "describes no machine"),
        ("Machine (2048GB total)\n  Package L#0".into(), 2, "describes no machine"),
        ("<topology/>".into(), 1, "describes no machine"),
        ("\n<system version='1'/>".into(), 2, "a topology file of NCCL's"),
        ("<svg/>".into(), 1, "begins with `svg`"),
        (good.replace("2.0\"", "3.0\""), 3, "format `3.0`"),
        (good.replace("</topology>\n", ""), good.lines().count(), "ends early"),
        (good.replace("</topology>", "</object>"), good.lines().count(), "not valid XML"),
        (good.repeat(2), good.lines().count() + 3, "more after the end"),
        (good.replace("00:05.0", "00:05"), 9, "`0000:00:05` is not a valid pci_busid"),
        (good.replace("14:00.0", "13:00.0"), 20, "0000:13:00.0 appears twice"),
        (good.replace("name=\"eth0\"", "name=\"&#27;[2J\""), 9, "`\\u{1b}[2J` is not a valid name"),
        (good.replace("type=\"Package\"", "type=\"&a;\""), 5, "not valid XML"),
        (good.replace(".dtd\">", ".dtd\" [<!ENTITY a \"aa\"><!ENTITY b \"&a;&a;\">]>"), 2, "defines entities"),
        (format!("<topology>{}", "<a>".repeat(1 << 20)), 1, "more than 64 deep"),
        (format!("<topology>{many}"), 1, "more than 256 NUMA nodes"),
        (functions("0302 [10de:2330]"), 1, "more than 128 GPUs"),
        (functions("0200 [1d0f:efa1]"), 1, "more than 4096 GPUs, NICs and bridges"),
        (good.replace("os_index=\"1\"", "os_index=\"0\""), 31, "NUMA node 0 appears twice"),
        (format!("<topology></{}>", "a".repeat(1 << 20)), 1, "not valid XML"),
    ] {
        let (at, cause) = hwloc::parse(&text).expect_err(words);
        assert!(at == line && cause.contains(words) && cause.len() < 300, "{words}: line {at}: {cause}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn on_any_machine_each_nic_is_one_rail_and_each_gpu_has_one_device(
        parts in proptest::collection::vec((0..4_usize, 0..2_usize, 0..3_usize), 0..30),
    ) {
        let mut machine = String::from("bus 00\n mlx 00:00.0 first\n");
        for cpu in 0..2 {
            machine += &format!("cpu {cpu}\n");
            for (n, &(kind, _, bus)) in parts.iter().enumerate().filter(|(_, part)| part.1 == cpu) {
                let kind = if kind == 0 { "gpu" } else { "mlx" };
                machine += &format!(" bus {cpu}{bus}\n  {kind} a0:{n:02x}.0 n{n}\n");
            }
        }
        let (_, devices) = Sample(&machine).devices(&[]);
        let mut rails: Vec<_> = devices.iter().flat_map(|device| &device.rails).map(|rail| &rail.name).collect();
        let gpus = parts.iter().filter(|part| part.0 == 0).count();
        prop_assert_eq!(rails.len(), 1 + parts.len() - gpus);
        rails.sort();
        prop_assert!(rails.windows(2).all(|pair| pair[0] != pair[1]));
        prop_assert!(devices.iter().all(|device| (1..=8).contains(&device.rails.len())));
        prop_assert_eq!(devices.iter().map(|device| device.gpus.len()).sum::<usize>(), gpus);
    }

    #[test]
    fn a_damaged_file_never_causes_a_panic(at in 0..3000_usize, cut in 0..40_usize, junk in "[<>/\"'&;=0-9a-f,:. ]{0,6}") {
        let mut text = Sample(SWITCHED).xml(2);
        text.replace_range(at.min(text.len())..(at + cut).min(text.len()), &junk);
        if let Ok(machine) = hwloc::parse(&text) {
            machine.tree.outline(&forecast::devices(&machine, &Config::default()).unwrap_or_default());
        }
    }
}
